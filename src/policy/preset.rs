//! Network presets, from `policies/presets.toml`, which describes their keys.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use url::Url;

const MAX_INDEXES: usize = 32;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Preset {
    pub hosts: Vec<String>,
    pub ask: Vec<Vec<String>>,
    after: Option<String>,
    trim: Vec<String>,
    pub depends_on: Vec<String>,
    pub probe: Option<String>,
    link: Option<String>,
    pub env: BTreeMap<String, String>,
    pub files: BTreeMap<String, String>,
    pub files_if: String,
    pub list: Vec<Vec<String>>,
    pub settings: Vec<Setting>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Setting {
    keys: Vec<String>,
    names: Option<Names>,
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Names {
    Indexes,
    Server,
}

/// A setting as the user has it, without any login.
#[derive(Default)]
pub struct Chosen {
    pub value: String,
    pub indexes: Vec<Url>,
    pub server: Option<Url>,
}

impl Setting {
    /// `None` if the manager's list of its settings leaves it unset.
    pub fn chosen_in(&self, list: &str) -> Option<Chosen> {
        let value_of = |key: &String| {
            list.lines()
                .find_map(|line| line.strip_prefix(key)?.strip_prefix('='))
        };
        // pip writes the line breaks of a long value as `\n`.
        let value = self
            .keys
            .iter()
            .find_map(value_of)?
            .trim()
            .trim_matches(['\'', '"'])
            .replace("\\n", " ");
        let words: Vec<_> = value.split_whitespace().collect();
        let url = |word: &str| without_secrets(Url::parse(word).ok()?);
        let chosen = match (&self.names, &words[..]) {
            (Some(Names::Indexes), _) => {
                let indexes: Vec<_> = words
                    .iter()
                    .filter_map(|word| url(word))
                    .take(MAX_INDEXES)
                    .collect();
                let value = indexes
                    .iter()
                    .map(Url::as_str)
                    .collect::<Vec<_>>()
                    .join(" ");
                Chosen {
                    value,
                    indexes,
                    server: None,
                }
            }
            // Go's forms are `off`, `HOST`, `HOST+KEY` and `NAME+KEY URL`.
            (Some(Names::Server), [name]) if *name != "off" => {
                let host = name.split('+').next()?;
                Chosen {
                    value: (*name).into(),
                    server: url(&format!("https://{host}")),
                    indexes: Vec::new(),
                }
            }
            (Some(Names::Server), [name, address]) => {
                let server = url(address)?;
                let value = format!("{name} {}", server.as_str().trim_end_matches('/'));
                Chosen {
                    value,
                    server: Some(server),
                    indexes: Vec::new(),
                }
            }
            _ => Chosen {
                value: words.join(" "),
                ..Chosen::default()
            },
        };
        (!chosen.value.is_empty()).then_some(chosen)
    }
}

static BUILT_IN: LazyLock<BTreeMap<String, Preset>> = LazyLock::new(|| {
    toml::from_str(include_str!("../../policies/presets.toml")).expect("built in, and tested")
});

impl Preset {
    pub fn all() -> &'static BTreeMap<String, Self> {
        &BUILT_IN
    }

    /// The indexes that a package manager's output names, without logins or queries.
    pub fn indexes_in(&self, output: &str) -> Vec<Url> {
        let (output, most) = match &self.after {
            Some(marker) => (
                output
                    .split_once(marker.as_str())
                    .map_or("", |(_, rest)| rest),
                1,
            ),
            None => (output, MAX_INDEXES),
        };
        let words = output.split(|next: char| next.is_whitespace() || "`,|()".contains(next));
        let urls = words.filter_map(|word| {
            let word = self
                .trim
                .iter()
                .find_map(|ending| word.strip_suffix(ending.as_str()))
                .unwrap_or(word);
            without_secrets(Url::parse(word).ok()?)
        });
        let mut indexes = Vec::new();
        for url in urls {
            if !indexes.contains(&url) {
                indexes.push(url);
            }
        }
        indexes.truncate(most);
        indexes
    }

    /// The downloads that the index's answer to the probe links to.
    pub fn links_in(&self, page: &str, page_url: &Url) -> Vec<Url> {
        let links = self
            .link
            .iter()
            .flat_map(|marker| page.split(marker.as_str()).skip(1));
        links
            .filter_map(|rest| {
                page_url
                    .join(rest.trim_start().split(['"', '\'']).nth(1)?)
                    .ok()
            })
            .collect()
    }
}

fn without_secrets(mut url: Url) -> Option<Url> {
    url.set_username("").ok()?;
    url.set_password(None).ok()?;
    url.set_query(None);
    url.set_fragment(None);
    matches!(url.scheme(), "http" | "https").then_some(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_gos_checksum_database_names_its_server() {
        for (line, value, server) in [
            ("GOSUMDB='sum.a.test'", "sum.a.test", "https://sum.a.test/"),
            (
                "GOSUMDB=\"sum.a.test+1f+Az/9\"",
                "sum.a.test+1f+Az/9",
                "https://sum.a.test/",
            ),
            (
                "GOSUMDB='sum+key https://me:secret@b.test/db'",
                "sum+key https://b.test/db",
                "https://b.test/db",
            ),
            ("GOSUMDB='off'", "off", ""),
        ] {
            let chosen = Preset::all()["go"].settings[0]
                .chosen_in(&format!("GONOSUMDB=''\n{line}\n"))
                .unwrap();
            assert_eq!(
                (
                    chosen.value,
                    chosen.server.map(String::from).unwrap_or_default()
                ),
                (value.into(), server.into())
            );
        }
    }

    #[test]
    fn each_managers_answer_is_read_without_its_login() {
        for (preset, output, indexes) in [
            (
                "pip",
                "see https://docs.test\n -i, --index-url <url> Base (default https://me:****@a.test/simple). More",
                "https://a.test/simple",
            ),
            (
                "npm",
                "https://a.test/npm/?token=x\n",
                "https://a.test/npm/",
            ),
            (
                "go",
                "https://a.test,https://b.test|direct\n",
                "https://a.test/",
            ),
            ("go", "off\n", ""),
            (
                "cargo",
                "error:\n  failed to download from `https://a.test/i/config.json`",
                "https://a.test/i",
            ),
            (
                "apt",
                "http://a.test/d/\nhttp://a.test/d/\nfile:/x\nhttps://u:p@b.test/\n",
                "http://a.test/d/ https://b.test/",
            ),
        ] {
            let found: Vec<_> = Preset::all()[preset]
                .indexes_in(output)
                .into_iter()
                .map(String::from)
                .collect();
            assert_eq!(found.join(" "), indexes);
        }
    }
}
