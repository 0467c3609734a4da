//! The attributes and ignore rules that reach a workspace from outside it: from the user's own
//! files, from `.git/info`, and from the directories above.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::workspace::ignore_rules::read_file;
use crate::workspace::repository::Repository;
use crate::workspace::settings::Settings;

/// Each is written as it would be at the top of the workspace.
#[derive(Hash)]
pub struct OuterRules {
    /// The workspace's own attributes override these.
    pub attributes: Vec<u8>,
    /// These override the workspace's.
    pub info_attributes: Vec<u8>,
    pub excludes: Vec<u8>,
}

impl OuterRules {
    pub fn of(repository: &Repository, settings: &Settings) -> io::Result<Self> {
        let root = &repository.dir;
        let top = &repository.top;
        let mut attributes = Vec::new();
        if let Some(file) = repository.users_file(settings, "core.attributesfile", "attributes")? {
            attributes = seen_from(root, top, &read_file(&file)?);
        }
        let mut excludes = seen_from(root, top, &repository.excludes(settings)?);
        let above: Vec<_> = root
            .ancestors()
            .skip(1)
            .take_while(|dir| dir.starts_with(top))
            .collect();
        for dir in above.into_iter().rev() {
            attributes.extend(seen_from(
                root,
                dir,
                &read_file(&dir.join(".gitattributes"))?,
            ));
            excludes.extend(seen_from(root, dir, &read_file(&dir.join(".gitignore"))?));
        }
        let info_attributes = read_file(&repository.git_dir.join("info/attributes"))?;
        Ok(Self {
            attributes,
            info_attributes: seen_from(root, top, &info_attributes),
            excludes,
        })
    }
}

/// The lines of a file of rules in `dir`, as they would be written in `root`, which is at or
/// beneath it. Those about other directories are dropped.
fn seen_from(root: &Path, dir: &Path, text: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = root
        .strip_prefix(dir)
        .unwrap_or(root)
        .iter()
        .map(|part| part.as_bytes())
        .collect();
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    let mut lines = Vec::new();
    for line in text.split(|byte| *byte == b'\n') {
        if line.trim_ascii().is_empty() || line.starts_with(b"#") {
            continue;
        }
        let (sign, rule) = line.split_at(usize::from(line.starts_with(b"!")));
        let pattern = rule
            .split(u8::is_ascii_whitespace)
            .next()
            .unwrap_or_default();
        let is_anchored = pattern
            .strip_suffix(b"/")
            .unwrap_or(pattern)
            .contains(&b'/');
        if parts.is_empty() || !is_anchored || pattern.starts_with(b"**/") {
            lines.extend([line, b"\n"].concat());
        } else if let Some(rest) = beneath(rule.strip_prefix(b"/").unwrap_or(rule), &parts) {
            lines.extend([sign, b"/", rest, b"\n"].concat());
        }
    }
    lines
}

/// What is left of a rule after these directories, if it starts with them.
fn beneath<'a>(mut rule: &'a [u8], parts: &[&[u8]]) -> Option<&'a [u8]> {
    for part in parts {
        if rule.starts_with(b"**/") {
            break;
        }
        let after_name = rule.strip_prefix(*part).or(rule.strip_prefix(b"*"))?;
        rule = after_name.strip_prefix(b"/")?;
    }
    Some(rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_from_above_are_rewritten_for_the_subdirectory() {
        let text =
            b"*.log\nout/\n/apps/web/dist\n!apps/*/keep.log\napps/**/gen\napps/other/x\n/top\n";
        let seen = seen_from(Path::new("/r/apps/web"), Path::new("/r"), text);
        assert_eq!(
            String::from_utf8_lossy(&seen),
            "*.log\nout/\n/dist\n!/keep.log\n/**/gen\n"
        );
    }
}
