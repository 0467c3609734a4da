//! Paths inside a workspace.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Leaves room for the workspace's own path within the kernel's 4,096 bytes.
const MAX_PATH: usize = 4000;
const MAX_NAME: usize = 255;
/// Starts the name of the directory that `apply` works in. An agent must not be able to forge one.
pub const STAGING_PREFIX: &str = ".agentnode-apply-";

/// Relative, with no `.`, `..` or empty part, and never in or named like a `.git` directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "StoredPath", into = "StoredPath")]
pub struct RelPath(Vec<u8>);

impl RelPath {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Option<Self> {
        let bytes = bytes.into();
        let plain = |name: &[u8]| {
            let staging = name
                .get(..STAGING_PREFIX.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(STAGING_PREFIX.as_bytes()));
            !matches!(name, b"" | b"." | b"..")
                && name.len() <= MAX_NAME
                && !staging
                && !could_be_dot_git(name)
        };
        (bytes.len() <= MAX_PATH
            && !bytes.contains(&0)
            && bytes.split(|byte| *byte == b'/').all(plain))
        .then_some(Self(bytes))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub fn name(&self) -> &OsStr {
        self.as_path().file_name().unwrap_or_default()
    }

    pub fn parent(&self) -> Option<Self> {
        self.0
            .iter()
            .rposition(|byte| *byte == b'/')
            .map(|slash| Self(self.0[..slash].to_vec()))
    }

    /// The directories above it, nearest first.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(self.parent(), Self::parent)
    }

    /// With `prefix` before it, in git's quoting. The result is printable ASCII.
    pub fn quoted(&self, prefix: &str) -> String {
        quoted(&[prefix.as_bytes(), &self.0].concat())
    }
}

/// As git writes a path. The result is printable ASCII.
pub fn quoted(path: &[u8]) -> String {
    let escaped: String = path
        .iter()
        .map(|&byte| match byte {
            b'"' | b'\\' => format!("\\{}", byte as char),
            b' '..=b'~' => (byte as char).to_string(),
            _ => format!("\\{byte:03o}"),
        })
        .collect();
    if escaped.len() == path.len() {
        escaped
    } else {
        format!("\"{escaped}\"")
    }
}

/// Some file systems fold case, ignore certain characters, or know short names and streams.
fn could_be_dot_git(name: &[u8]) -> bool {
    let ignorable = |letter: &char| matches!(letter, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    if !name.iter().any(|byte| byte.eq_ignore_ascii_case(&b'g')) {
        return false;
    }
    let folded: String = String::from_utf8_lossy(name)
        .chars()
        .filter(|letter| !ignorable(letter))
        .collect();
    folded.to_ascii_lowercase().split('\\').any(|part| {
        let stem = part.split(':').next().unwrap_or_default();
        matches!(stem.trim_end_matches(['.', ' ']), ".git" | "git~1")
    })
}

impl fmt::Display for RelPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_path().display().fmt(formatter)
    }
}

/// JSON can't hold a name that isn't UTF-8.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum StoredPath {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<Vec<u8>> for StoredPath {
    fn from(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map_or_else(|error| Self::Bytes(error.into_bytes()), Self::Text)
    }
}

impl StoredPath {
    pub fn as_path(&self) -> &Path {
        match self {
            Self::Text(text) => Path::new(text),
            Self::Bytes(bytes) => Path::new(OsStr::from_bytes(bytes)),
        }
    }
}

impl From<RelPath> for StoredPath {
    fn from(path: RelPath) -> Self {
        path.0.into()
    }
}

impl TryFrom<StoredPath> for RelPath {
    type Error = &'static str;

    fn try_from(stored: StoredPath) -> Result<Self, Self::Error> {
        Self::new(stored.as_path().as_os_str().as_bytes())
            .ok_or("a path that leaves the workspace, or enters .git")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_leaves_the_workspace_or_enters_dot_git() {
        for path in [
            "",
            "/etc/passwd",
            "../x",
            "a/../../x",
            "a//b",
            "a/",
            "./a",
            "a\0b",
            ".git",
            ".git/hooks/pre-commit",
            "sub/.GIT/config",
            ".git./config",
            ".git /x",
            "GIT~1/config",
            ".g\u{200c}it/config",
            ".git::$INDEX_ALLOCATION/x",
            "a\\.git\\config",
            ".agentnode-apply-x/journal",
        ] {
            assert_eq!(RelPath::new(path), None, "{path:?}");
        }
        for path in [".gitignore", ".github/x", "a.git/b", "...", "a b\n\\c"] {
            assert!(RelPath::new(path).is_some(), "{path:?}");
        }
    }

    #[test]
    fn any_name_is_stored_exactly_and_checked_again_when_read() {
        let odd = RelPath::new(b"caf\xe9\n".to_vec()).unwrap();
        assert_eq!(
            serde_json::from_str::<RelPath>(&serde_json::to_string(&odd).unwrap()).unwrap(),
            odd
        );
        assert_eq!(odd.quoted("a/"), r#""a/caf\351\012""#);
        assert!(serde_json::from_str::<RelPath>(r#""../x""#).is_err());
    }
}
