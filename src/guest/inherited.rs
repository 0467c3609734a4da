//! Fits the host's locale and terminal type to the image, which may not have them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::wire::message::HOME;

const GLIBC_LOADERS: [&str; 2] = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"];
const LOCALES: &str = "/usr/lib/locale";
const USUAL_LOCALES: [&str; 3] = ["C.UTF-8", "en_US.UTF-8", "C"];
const MAX_ARCHIVED_NAMES: u32 = 1 << 20;
const TERMINFO_DIRS: [&str; 4] = [
    "/etc/terminfo",
    "/lib/terminfo",
    "/usr/lib/terminfo",
    "/usr/share/terminfo",
];
const USUAL_TERMINALS: [&str; 3] = ["xterm-256color", "xterm", "vt100"];

/// The value itself if the image can use it, or if it has nothing better.
pub fn fit<'a>(variable: &str, value: &'a str) -> &'a str {
    let fitting = match variable {
        "TERM" if value == "dumb" => None,
        "TERM" => [value]
            .into_iter()
            .chain(USUAL_TERMINALS)
            .find(|name| has_terminal(name)),
        // Other C libraries take any name.
        _ if !GLIBC_LOADERS
            .iter()
            .any(|loader| Path::new(loader).exists()) =>
        {
            None
        }
        _ => [value]
            .into_iter()
            .chain(USUAL_LOCALES)
            .find(|name| has_locale(name)),
    };
    fitting.unwrap_or(value)
}

fn has_terminal(name: &str) -> bool {
    let Some(initial) = name.chars().next() else {
        return false;
    };
    let own = format!("{HOME}/.terminfo");
    let mut dirs = TERMINFO_DIRS.into_iter().chain([own.as_str()]);
    dirs.any(|dir| Path::new(&format!("{dir}/{initial}/{name}")).is_file())
}

fn has_locale(name: &str) -> bool {
    if name == "C" || name == "POSIX" {
        return true;
    }
    let stored = stored_name(name);
    let has_dir = |name: &str| fs::metadata(format!("{LOCALES}/{name}/LC_CTYPE")).is_ok();
    let is_archived = |names: Vec<u8>| {
        names
            .split(|byte| *byte == 0)
            .any(|known| known == stored.as_bytes())
    };
    has_dir(name) || has_dir(&stored) || archived_names().is_some_and(is_archived)
}

/// glibc stores `de_DE.UTF-8@euro` as `de_DE.utf8@euro`.
fn stored_name(name: &str) -> String {
    let Some((language, rest)) = name.split_once('.') else {
        return name.into();
    };
    let (codeset, modifier) = rest.split_at(rest.find('@').unwrap_or(rest.len()));
    let codeset: String = codeset
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .collect();
    format!("{language}.{}{modifier}", codeset.to_ascii_lowercase())
}

/// The names in glibc's archive of locales, each ended by a zero. Its header gives their place and length.
fn archived_names() -> Option<Vec<u8>> {
    let archive = File::open(format!("{LOCALES}/locale-archive")).ok()?;
    let header_word = |index: u64| {
        let mut word = [0; 4];
        archive.read_exact_at(&mut word, index * 4).ok()?;
        Some(u32::from_ne_bytes(word))
    };
    let offset = header_word(5)?;
    let mut names = vec![0; header_word(6)?.min(MAX_ARCHIVED_NAMES) as usize];
    archive.read_exact_at(&mut names, offset.into()).ok()?;
    Some(names)
}
