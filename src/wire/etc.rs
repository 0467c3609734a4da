//! What a turn's `/etc` has beyond the image's: its user, its host names, and two settings.

use super::message::HOME;

pub const USER_ID: u32 = 1000;
pub const HOSTNAME: &str = "agentnode";
/// Each table of accounts, and what stands in for one that the image lacks.
pub const ACCOUNT_TABLES: [(&str, &str); 2] = [
    ("passwd", "root:x:0:0:root:/root:/bin/sh"),
    ("group", "root:x:0:"),
];
pub const MAX_TABLE: usize = 4 << 20;

/// Each file's path under `/etc`, and its content. One that the image has stays as it is.
pub const SETTINGS: [(&str, &str); 2] = [
    ("profile.d/00-agentnode.sh", KEEP_PATH),
    ("xdg/pip/pip.conf", PIP_INTO_HOME),
];

/// `/etc/profile` replaces `PATH`, and some agents run each command in a login shell.
const KEEP_PATH: &str = r#"# Puts the PATH that this shell was started with before the one that /etc/profile set.
PATH=$(
  given=$({ tr '\0\n' '\n ' </proc/$$/environ | sed -n 's/^PATH=//p'; } 2>/dev/null) || true
  set -f
  IFS=:
  for dir in $PATH; do
    case ":$given:" in *":$dir:"*) ;; *) given=${given:+$given:}$dir ;; esac
  done
  printf %s "$given"
)
"#;

/// The root is read-only, so pip can't harm the system's packages, and installs into `HOME`.
const PIP_INTO_HOME: &str = "[install]\nbreak-system-packages = true\n";

/// The guest listens on IPv4, and some programs try only the first address of `localhost`.
pub fn hosts() -> String {
    format!("127.0.0.1 localhost {HOSTNAME}\n::1 ip6-localhost\n")
}

/// Replaces the image's entries that have our name or our id. Some agents need the user's shell to be bash.
pub fn with_our_user(table: &str, existing: &str, has_bash: bool) -> String {
    let entry = match table {
        "passwd" => format!(
            "agent:x:{USER_ID}:{USER_ID}:agent:{HOME}:/bin/{}",
            if has_bash { "bash" } else { "sh" }
        ),
        _ => format!("agent:x:{USER_ID}:"),
    };
    let field = |line: &'_ str, index| line.split(':').nth(index).map(String::from);
    let others = existing.lines().filter(|line| {
        [0, 2]
            .iter()
            .all(|index| field(line, *index) != field(&entry, *index))
    });
    others
        .chain([entry.as_str()])
        .map(|line| format!("{line}\n"))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_images_own_user_1000_gives_way() {
        let table = "root:x:0:\nnode:x:1000:\nagent:x:7:\nother:x:1001:";
        assert_eq!(
            super::with_our_user("group", table, true),
            "root:x:0:\nother:x:1001:\nagent:x:1000:\n"
        );
    }
}
