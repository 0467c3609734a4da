//! Network presets, from `policies/presets.toml`, which describes their keys.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use url::Url;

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
}

static BUILT_IN: LazyLock<BTreeMap<String, Preset>> =
    LazyLock::new(|| toml::from_str(include_str!("../../policies/presets.toml")).expect("built in, and tested"));

impl Preset {
    pub fn all() -> &'static BTreeMap<String, Self> {
        &BUILT_IN
    }

    /// The indexes that a package manager's output names, without logins or queries.
    pub fn indexes_in(&self, output: &str) -> Vec<Url> {
        let (output, most) = match &self.after {
            Some(marker) => (output.split_once(marker.as_str()).map_or("", |(_, rest)| rest), 1),
            None => (output, 32),
        };
        let words = output.split(|it: char| it.is_whitespace() || "`,|()".contains(it));
        let urls = words.filter_map(|word| {
            let word = self.trim.iter().find_map(|ending| word.strip_suffix(ending.as_str())).unwrap_or(word);
            without_secrets(Url::parse(word).ok()?)
        });
        let mut indexes = Vec::new();
        urls.for_each(|url| indexes.extend((!indexes.contains(&url)).then_some(url)));
        indexes.truncate(most);
        indexes
    }

    /// The downloads that the index's answer to the probe links to.
    pub fn links_in(&self, page: &str, page_url: &Url) -> Vec<Url> {
        let links = self.link.iter().flat_map(|marker| page.split(marker.as_str()).skip(1));
        links.filter_map(|rest| page_url.join(rest.trim_start().split(['"', '\'']).nth(1)?).ok()).collect()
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
    fn each_managers_answer_is_read_without_its_login() {
        for (preset, output, indexes) in [
            (
                "pip",
                "see https://docs.test\n -i, --index-url <url> Base (default https://me:****@a.test/simple). More",
                "https://a.test/simple",
            ),
            ("npm", "https://a.test/npm/?token=x\n", "https://a.test/npm/"),
            ("go", "https://a.test,https://b.test|direct\n", "https://a.test/"),
            ("go", "off\n", ""),
            ("cargo", "error:\n  failed to download from `https://a.test/i/config.json`", "https://a.test/i"),
            (
                "apt",
                "http://a.test/d/\nhttp://a.test/d/\nfile:/x\nhttps://u:p@b.test/\n",
                "http://a.test/d/ https://b.test/",
            ),
        ] {
            let found: Vec<_> = Preset::all()[preset].indexes_in(output).into_iter().map(String::from).collect();
            assert_eq!(found.join(" "), indexes);
        }
    }
}
