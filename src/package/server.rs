//! The pinned program of an MCP server, and the command line that starts it.

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Server {
    pub manager: String,
    package: String,
    version: String,
}

impl Server {
    pub(super) fn of(install: &Value) -> Result<Self, String> {
        let mut server = Self::deserialize(install).map_err(
            |_| "an MCP server must be pinned: mcp_server.install needs a manager, a package and a version, as text",
        )?;
        let made_of = |text: &str, marks: &str| {
            text.starts_with(|letter: char| letter.is_ascii_alphanumeric())
                && text
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || marks.contains(letter))
        };
        let (is_name, is_exact) = match server.manager.as_str() {
            "pypi" => {
                let parts: Vec<_> = server
                    .package
                    .split(['-', '_', '.'])
                    .filter(|part| !part.is_empty())
                    .collect();
                server.package = parts.join("-").to_ascii_lowercase();
                let is_number = server
                    .version
                    .starts_with(|letter: char| letter.is_ascii_digit());
                (
                    made_of(&server.package, "-"),
                    is_number && made_of(&server.version, ".!+"),
                )
            }
            "npm" => {
                let scoped = server
                    .package
                    .strip_prefix('@')
                    .and_then(|name| name.split_once('/'));
                let (scope, name) = scoped.unwrap_or(("none", &server.package));
                (
                    made_of(scope, "._-") && made_of(name, "._-"),
                    super::names::check_version(&server.version).is_ok(),
                )
            }
            _ => return Err("mcp_server.install.manager must be npm or pypi".into()),
        };
        if is_name && is_exact {
            return Ok(server);
        }
        Err("mcp_server.install needs a plain package name and one exact version: no range, tag, extra or URL".into())
    }

    pub(super) fn is_named_in(&self, command: &[String]) -> bool {
        command.iter().any(|word| {
            ["==", "@"].iter().any(|mark| {
                word.eq_ignore_ascii_case(&format!("{}{mark}{}", self.package, self.version))
            })
        })
    }

    /// Chooses among the package's `programs`, and keeps the arguments that `command` gives it.
    pub fn command_line(&self, programs: &[String], command: &[String]) -> Option<Vec<String>> {
        let short = self.package.rsplit('/').next().unwrap_or_default();
        let named = programs.iter().find(|program| command.contains(program));
        let like = || {
            programs
                .iter()
                .find(|program| *program == short)
                .or(programs.iter().find(|program| program.contains(short)))
        };
        let program = named.or_else(like).or(programs.first())?;
        let names_program = |word: &&String| {
            let word = word.to_ascii_lowercase().replace('_', "-");
            let rest = word.strip_prefix(&self.package.replace('_', "-"));
            word == program.replace('_', "-")
                || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['@', '=']))
        };
        let arguments = command
            .iter()
            .skip_while(|word| !names_program(word))
            .skip_while(names_program);
        Some([program].into_iter().chain(arguments).cloned().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_keeps_its_own_arguments_and_loses_its_launchers() {
        let words = |line: &str| line.split(' ').map(String::from).collect::<Vec<_>>();
        let server = Server::of(
            &serde_json::json!({"manager": "pypi", "package": "Toy_MCP", "version": "1.0"}),
        )
        .unwrap();
        for (command, expected) in [
            ("uvx toy-mcp==1.0 --zone UTC", "toy-mcp --zone UTC"),
            ("uvx --from toy-mcp@1.0 other -v", "other -v"),
            ("python -m toy_mcp", "toy-mcp"),
            ("docker run something", "toy-mcp"),
        ] {
            assert_eq!(
                server.command_line(&words("other toy-mcp"), &words(command)),
                Some(words(expected)),
                "{command}"
            );
        }
    }
}
