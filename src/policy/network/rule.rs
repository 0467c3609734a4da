//! Rules for the HTTP requests to a host, git's among them.

use std::fmt;

use globset::{GlobBuilder, GlobMatcher};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Denial, Pattern};
use crate::error::{Error, Result};
use crate::policy::value::with_fix;
use crate::policy::{FromText, Text};
use crate::text;

const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
const FETCH_SERVICE: &str = "git-upload-pack";
const PUSH_SERVICE: &str = "git-receive-pack";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, remote = "Self", expecting = "a table")]
pub struct Rule {
    /// The rule is for this host, and the key is required. A host without a port means every
    /// allowed port.
    pub host: Text<Pattern>,
    /// A request must have one of these methods: `GET`, `HEAD`, `POST`, `PUT`, `PATCH`, `DELETE` or
    /// `OPTIONS`. By default it may have any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    methods: Option<Vec<Text<Method>>>,
    /// A request's path must match one of these, in which `*` is part of one segment and `**` is
    /// any number of segments. By default any path matches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    paths: Option<Vec<Text<PathGlob>>>,
    /// If `true`, a request that matches may open a WebSocket, through which anything can be sent.
    /// The default is `false`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    websocket: bool,
    /// With `fetch` or `push`, the rule is for git alone, and `paths` names repositories. `push`
    /// allows fetching too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    git: Option<Text<Git>>,
    /// A rule with `git = "push"` may create or move only these branches, in which `*` is any text.
    /// By default it may push to any branch, and it may never delete one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    branches: Option<Vec<Text<BranchGlob>>>,
}

impl<'de> Deserialize<'de> for Rule {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let rule = Self::deserialize(input)?;
        let mistake = match rule.git {
            Some(_) if rule.methods.is_some() => Error::usage(
                "a rule for git has no `methods`",
                "put them in a rule of their own",
            ),
            Some(_) if rule.websocket => Error::usage(
                "a rule for git has no `websocket`",
                "put that in a rule of its own",
            ),
            _ if rule.websocket && !any_or_absent(&rule.methods, |method| method.0 == "GET") => {
                Error::usage(
                    "a WebSocket is opened with GET",
                    "add that to the rule's `methods`",
                )
            }
            None | Some(Text(Git::Fetch)) if rule.branches.is_some() => Error::usage(
                "`branches` limits pushes",
                "add `git = \"push\"` to the rule",
            ),
            _ => return Ok(rule),
        };
        Err(serde::de::Error::custom(with_fix(&mistake)))
    }
}

impl Serialize for Rule {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, out)
    }
}

/// A request, as rules see it.
pub struct Request {
    method: String,
    /// Decoded, so that no spelling of a path gets another verdict. `None` if it has dot segments.
    path: Option<String>,
    git: Option<GitRequest>,
    pub opens_websocket: bool,
}

struct GitRequest {
    access: Git,
    /// `None` if the request mentions a push and is not laid out as one.
    repository: Option<String>,
}

impl Request {
    pub fn new(method: &str, path: &str, query: &str) -> Self {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let path = decode(path);
        let query = decode(query);
        // Servers differ: some decode twice, split at backslashes, or drop `;parameters`.
        let twice = decode(&path);
        let climbs = twice
            .split(['/', '\\'])
            .any(|segment| matches!(segment.split(';').next().map(str::trim), Some("." | "..")));
        let is_plain = path.starts_with('/') && !climbs && !twice.contains(['\0', '\u{fffd}']);

        let repository = |service: &str| {
            match method {
                "GET" if query == format!("service={service}") => path.strip_suffix("/info/refs"),
                "POST" => path.strip_suffix(&format!("/{service}")),
                _ => None,
            }
            .map(String::from)
        };
        let git = if format!("{twice}?{query}")
            .to_ascii_lowercase()
            .contains(PUSH_SERVICE)
        {
            Some(GitRequest {
                access: Git::Push,
                repository: repository(PUSH_SERVICE),
            })
        } else {
            repository(FETCH_SERVICE).map(|repository| GitRequest {
                access: Git::Fetch,
                repository: Some(repository),
            })
        };
        Self {
            method: method.into(),
            path: is_plain.then_some(path),
            git,
            opens_websocket: false,
        }
    }

    fn is_push(&self) -> bool {
        self.git.as_ref().is_some_and(|git| git.access == Git::Push)
    }
}

/// The rules under which a push goes ahead. Each of its updates must pass `check`.
#[derive(Default)]
pub struct PushLimits(
    /// The matching rules of the turn, and those of each bound on it.
    Vec<Vec<Rule>>,
);

impl PushLimits {
    pub fn apply(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn check(&self, reference: &str, deletes: bool) -> Result<(), Denial> {
        if !self.apply() {
            return Ok(());
        }
        let Some(branch) = reference.strip_prefix("refs/heads/") else {
            return Err(Denial::Push);
        };
        if deletes || branch.contains("..") || branch.contains(['\\', ' ']) {
            return Err(Denial::Push);
        }
        for rules in &self.0 {
            if !rules.iter().any(|rule| rule.allows_branch(branch)) {
                return Err(Denial::Push);
            }
        }
        Ok(())
    }

    /// Adds the verdict of one policy's rules for a host. With none, anything goes.
    pub(super) fn require(&mut self, rules: &[&Rule], request: &Request) -> Result<(), Denial> {
        if rules.is_empty() {
            return Ok(());
        }
        // Otherwise a broad rule for the API would undo the limits on pushes.
        let git_decides = request.is_push() && rules.iter().any(|rule| rule.git.is_some());
        let matching = rules
            .iter()
            .filter(|rule| (rule.git.is_some() || !git_decides) && rule.matches(request));
        let matching: Vec<_> = matching.map(|rule| (*rule).clone()).collect();
        if matching.is_empty() {
            return Err(if git_decides {
                Denial::Push
            } else {
                Denial::NoRuleMatches
            });
        }
        if request.opens_websocket && !matching.iter().any(|rule| rule.websocket) {
            return Err(Denial::WebSocket);
        }
        if git_decides && request.method == "POST" {
            self.0.push(matching);
        }
        Ok(())
    }
}

fn any_or_absent<T>(list: &Option<Vec<Text<T>>>, test: impl Fn(&T) -> bool) -> bool {
    list.as_ref()
        .is_none_or(|list| list.iter().any(|entry| test(&entry.0)))
}

impl Rule {
    fn allows_branch(&self, name: &str) -> bool {
        any_or_absent(&self.branches, |glob| glob.0.matcher.is_match(name))
    }

    fn matches(&self, request: &Request) -> bool {
        let Some(path) = &request.path else {
            return false;
        };
        let has_path = |path: &str| any_or_absent(&self.paths, |glob| glob.matches(path));
        match (&self.git, &request.git) {
            (None, _) => {
                any_or_absent(&self.methods, |method| method.0 == request.method) && has_path(path)
            }
            (
                Some(Text(allowed)),
                Some(GitRequest {
                    access,
                    repository: Some(repository),
                }),
            ) => {
                let bare = repository.strip_suffix(".git").unwrap_or(repository);
                access <= allowed && (has_path(bare) || has_path(&format!("{bare}.git")))
            }
            (Some(_), _) => false,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
struct Method(String);

impl FromText for Method {
    fn from_text(text: &str) -> Result<Self> {
        let method = text.trim().to_ascii_uppercase();
        if METHODS.contains(&method.as_str()) {
            return Ok(Self(method));
        }
        Err(Error::usage(
            format!("`{text}` is not a method that a rule can name"),
            text::suggest(text, METHODS),
        ))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Git {
    Fetch,
    Push,
}

impl FromText for Git {
    fn from_text(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "fetch" => Ok(Self::Fetch),
            "push" => Ok(Self::Push),
            _ => Err(Error::usage(
                format!("`{text}` is not a kind of git access"),
                text::suggest(text, ["fetch", "push"]),
            )),
        }
    }
}

/// Stars are its only special characters.
#[derive(Clone, Debug)]
struct Glob {
    written: String,
    matcher: GlobMatcher,
}

impl Glob {
    fn new(written: &str, meaning: &str, star_stops_at_slash: bool) -> Result<Self> {
        let escaped: Vec<_> = meaning.split('*').map(globset::escape).collect();
        let glob = GlobBuilder::new(&escaped.join("*"))
            .literal_separator(star_stops_at_slash)
            .backslash_escape(false)
            .build();
        let glob = glob.map_err(|cause| {
            Error::usage(
                format!("that is not a valid pattern: {}", cause.kind()),
                "use `*` and `**` alone",
            )
        })?;
        Ok(Self {
            written: written.into(),
            matcher: glob.compile_matcher(),
        })
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.written)
    }
}

crate::policy::serialize_as_text!(Glob);

#[derive(Clone, Debug, Serialize)]
struct PathGlob(Glob);

impl PathGlob {
    fn matches(&self, path: &str) -> bool {
        // `/a/**` takes in `/a` itself.
        self.0.matcher.is_match(path)
            || (self.0.written.ends_with("/**") && self.0.matcher.is_match(format!("{path}/x")))
    }
}

impl FromText for PathGlob {
    fn from_text(text: &str) -> Result<Self> {
        let text = text.trim();
        let splits_a_segment = text
            .split('/')
            .any(|segment| segment.contains("**") && segment != "**");
        match Request::new("", text, "").path {
            Some(decoded) if !text.contains(['?', '#']) && !splits_a_segment => {
                Glob::new(text, &decoded, true).map(Self)
            }
            _ => Err(Error::usage(
                "a path starts with `/`, and has no query, no dot segment and no `**` within a segment",
                "write one such as `/repos/acme/**`",
            )),
        }
    }
}

#[derive(Clone, Debug, Serialize)]
struct BranchGlob(Glob);

impl FromText for BranchGlob {
    fn from_text(text: &str) -> Result<Self> {
        let name = text
            .trim()
            .strip_prefix("refs/heads/")
            .unwrap_or(text.trim());
        if name.is_empty()
            || name.starts_with("refs/")
            || name.contains([' ', '?', '[', '\\', '^', '~', ':'])
        {
            return Err(Error::usage(
                format!("`{text}` is not a pattern of branch names"),
                "write one such as `agent/*`",
            ));
        }
        Glob::new(name, name, false).map(Self)
    }
}
