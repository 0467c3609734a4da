//! The settings of the user's git, above all those that decide how a file on disk relates to what
//! is committed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::process::Command;

use super::git::{git, output, output_given};

#[derive(Clone, Default, Hash)]
pub struct Settings {
    /// The last value of each key. A key without a value is true.
    values: BTreeMap<String, String>,
}

impl Settings {
    pub fn of(dir: &Path) -> io::Result<Self> {
        let listing = output(git(dir).args(["config", "-z", "--list"]))?;
        let mut values = BTreeMap::new();
        for setting in String::from_utf8_lossy(&listing).split('\0') {
            let (key, value) = setting.split_once('\n').unwrap_or((setting, "true"));
            values.insert(key.to_owned(), value.to_owned());
        }
        Ok(Self { values })
    }

    /// `key` is in lower case.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    pub fn is(&self, key: &str, word: &str) -> bool {
        self.get(key)
            .is_some_and(|value| value.eq_ignore_ascii_case(word))
    }

    pub fn is_off(&self, key: &str) -> bool {
        ["false", "no", "off", "0", ""]
            .iter()
            .any(|word| self.is(key, word))
    }

    pub fn autocrlf(&self) -> &'static str {
        const KEY: &str = "core.autocrlf";
        if self.get(KEY).is_none() || self.is_off(KEY) {
            "false"
        } else if self.is(KEY, "input") {
            "input"
        } else {
            "true"
        }
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.get(key).is_some() && !self.is_off(key)
    }

    pub fn is_partial_clone(&self) -> bool {
        let is_promisor = |name: &&str| self.is_on(&format!("remote.{name}.promisor"));
        self.get("extensions.partialclone").is_some()
            || self.names_under("remote.").iter().any(is_promisor)
    }

    /// The `NAME` of each key `section.NAME.key`. `section` ends with its dot.
    pub fn names_under(&self, section: &str) -> BTreeSet<&str> {
        self.values
            .keys()
            .filter_map(|key| Some(key.strip_prefix(section)?.rsplit_once('.')?.0))
            .collect()
    }

    pub fn has_filters(&self) -> bool {
        !self.names_under("filter.").is_empty()
    }

    fn filter_command(&self, name: &str, step: &str) -> Option<&str> {
        self.get(&format!("filter.{name}.{step}"))
            .map(str::trim)
            .filter(|command| !["", "cat"].contains(command))
    }

    /// Whether the user's git would run a program on a file whose `filter` attribute is this.
    pub fn runs_filter(&self, name: &str) -> bool {
        self.cleans(name) || self.smudges(name)
    }

    pub fn cleans(&self, name: &str) -> bool {
        self.filter_command(name, "clean")
            .or(self.filter_command(name, "process"))
            .is_some()
    }

    /// Whether what this filter stores is unfit to be checked out as it is.
    pub fn smudges(&self, name: &str) -> bool {
        self.filter_command(name, "smudge")
            .or(self.filter_command(name, "process"))
            .is_some()
    }

    /// For a command that reads the files' contents, and so would run their filters.
    pub fn git_without_filters(&self, dir: &Path) -> io::Result<Command> {
        let mut command = git(dir);
        for name in self.names_under("filter.") {
            // `-c` could not name it.
            if name.contains(['=', char::REPLACEMENT_CHARACTER]) {
                return Err(io::Error::other(format!(
                    "git's filter `{name}` can't be switched off; rename it"
                )));
            }
            for setting in ["clean=", "smudge=", "process=", "required=false"] {
                command.args(["-c", &format!("filter.{name}.{setting}")]);
            }
        }
        Ok(command)
    }
}

pub struct Attribute {
    pub path: Vec<u8>,
    pub name: String,
    pub value: String,
}

/// The attributes that are set for these paths. `check_attr` is that command of git's, with the names to ask for.
pub fn attributes<'a>(
    check_attr: &mut Command,
    paths: impl Iterator<Item = &'a [u8]>,
    scratch: &Path,
) -> io::Result<Vec<Attribute>> {
    let input: Vec<u8> = paths
        .flat_map(|path| [path, b"\0"])
        .flatten()
        .copied()
        .collect();
    let answer = output_given(check_attr.args(["-z", "--stdin"]), &input, scratch)?;
    let mut fields = answer.split(|byte| *byte == 0);
    let mut found = Vec::new();
    while let (Some(path), Some(name), Some(value)) = (fields.next(), fields.next(), fields.next())
    {
        if value != b"unspecified" && value != b"unset" {
            let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
            found.push(Attribute {
                path: path.into(),
                name: text(name),
                value: text(value),
            });
        }
    }
    Ok(found)
}
