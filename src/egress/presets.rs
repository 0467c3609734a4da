//! Finds a package manager's hosts by asking it, and its index, and remembers the answer.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use url::Url;

use crate::error::Result;
use crate::net::{self, dial};
use crate::policy::Preset;
use crate::policy::network::{Class, Host, Pattern, classify};
use crate::state::{State, files, variable};

const FILE: &str = "presets.json";
const VERSION: u32 = 1;
const KEPT: SignedDuration = SignedDuration::from_hours(24 * 7);
/// For an answer with something missing, such as an index that was out of reach.
const KEPT_IF_PARTIAL: SignedDuration = SignedDuration::from_mins(10);
const STEP_WITHIN: Duration = Duration::from_secs(10);
const MAX_PAGE: usize = 1 << 20;
const MAX_REDIRECTS: usize = 5;
const MAX_HOSTS: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    /// Without any login. `None` if no package manager answered.
    pub index: Option<String>,
    /// Each is `HOST:PORT`.
    pub hosts: BTreeSet<String>,
    /// The names among them that may be at private addresses.
    pub mirrors: BTreeSet<String>,
    /// Whether the preset's `files` are to be written.
    #[serde(default)]
    pub needs_files: bool,
    /// The manager's other settings, as variables for the container.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    depends_on: String,
    #[serde(default)]
    expires: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    presets: BTreeMap<String, Answer>,
}

impl Answer {
    pub fn patterns(&self) -> Vec<Pattern> {
        self.hosts
            .iter()
            .filter_map(|host| Pattern::parse(host).ok())
            .collect()
    }

    fn grant(&mut self, places: &[Url], reach: Class) {
        for (host, port) in places.iter().filter_map(endpoint).take(MAX_HOSTS) {
            if reach == Class::Private {
                self.mirrors.insert(host.to_string());
            }
            self.hosts.insert(format!("{host}:{port}"));
        }
    }
}

fn load(state: &State) -> Result<BTreeMap<String, Answer>> {
    Ok(
        files::read_json::<Stored>(&state.root().join(FILE), VERSION)?
            .map(|stored| stored.presets)
            .unwrap_or_default(),
    )
}

/// What is known without asking. `image` names the image that would be asked if the host can't say.
pub fn remembered(
    state: &State,
    name: &str,
    preset: &Preset,
    image: &str,
) -> Result<Option<Answer>> {
    if preset.ask.is_empty() {
        return Ok(Some(Answer {
            hosts: preset
                .hosts
                .iter()
                .map(|host| format!("{host}:443"))
                .collect(),
            ..Answer::default()
        }));
    }
    let current = [fingerprint(preset, ""), fingerprint(preset, image)];
    Ok(load(state)?
        .remove(name)
        .filter(|answer| answer.expires > Timestamp::now() && current.contains(&answer.depends_on)))
}

/// `in_image` runs a command in a sealed turn, and returns its output.
pub async fn discover(
    state: &State,
    (name, preset): (&str, &Preset),
    image: &str,
    in_image: impl AsyncFn(&[String]) -> Option<String>,
) -> Result<Answer> {
    let (printed, asked_image) = match first_answer(preset, on_host).await {
        Some(printed) => (printed, ""),
        None => (
            first_answer(preset, in_image).await.unwrap_or_default(),
            image,
        ),
    };
    let is_users_word = asked_image.is_empty();
    let mut indexes = preset.indexes_in(&printed.index);
    let mut answer = Answer {
        index: indexes
            .first()
            .map(|index| index.as_str().trim_end_matches('/').into()),
        ..Answer::default()
    };
    answer.needs_files = printed.index.contains(&preset.files_if);
    let mut whole = !indexes.is_empty();
    for setting in &preset.settings {
        let Some(chosen) = setting.chosen_in(&printed.settings) else {
            continue;
        };
        for (variable, template) in &setting.env {
            answer
                .env
                .insert(variable.clone(), template.replace("{value}", &chosen.value));
        }
        indexes.extend(chosen.indexes);
        if let Some(server) = chosen.server
            && let Some(reach) = granted_reach(&server, is_users_word).await
        {
            answer.grant(&[server], reach);
        }
    }
    for index in &indexes {
        let Some(reach) = granted_reach(index, is_users_word).await else {
            continue;
        };
        let mut found = vec![index.clone()];
        whole &= probe(preset, index, reach, &mut found).await.is_some();
        answer.grant(&found, reach);
    }
    answer.depends_on = fingerprint(preset, asked_image);
    answer.expires = Timestamp::now() + if whole { KEPT } else { KEPT_IF_PARTIAL };
    let name = name.to_owned();
    state
        .on_own_thread(move |state| {
            remember(state, name, &answer)?;
            Ok(answer)
        })
        .await
}

fn remember(state: &State, name: String, answer: &Answer) -> Result<()> {
    let _lock = state.lock("presets")?;
    let mut presets = load(state)?;
    presets.insert(name, answer.clone());
    files::write_json(
        &state.root().join(FILE),
        &Stored {
            version: VERSION,
            presets,
        },
    )
}

/// An image's word is not the user's, so it opens nothing on their machine or their network.
async fn granted_reach(url: &Url, is_users_word: bool) -> Option<Class> {
    let reach = reach_of(url).await?;
    if reach != Class::Public && !is_users_word {
        return None;
    }
    Some(reach)
}

/// What a package manager printed for a preset's `ask`, and for its `list`.
#[derive(Default)]
struct Printed {
    index: String,
    settings: String,
}

async fn first_answer(
    preset: &Preset,
    run: impl AsyncFn(&[String]) -> Option<String>,
) -> Option<Printed> {
    for (number, command) in preset.ask.iter().enumerate() {
        let Some(index) = run(command)
            .await
            .filter(|output| !preset.indexes_in(output).is_empty())
        else {
            continue;
        };
        let settings = match preset.list.get(number) {
            Some(list) => run(list).await.unwrap_or_default(),
            None => String::new(),
        };
        return Some(Printed { index, settings });
    }
    None
}

async fn on_host(command: &[String]) -> Option<String> {
    // Empty, so that no repository's settings are read; and wide, so that no URL is wrapped.
    let dir = tempfile::tempdir().ok()?;
    let (program, arguments) = command.split_first()?;
    let mut manager = tokio::process::Command::new(program);
    manager
        .args(arguments)
        .current_dir(dir.path())
        .env("PWD", dir.path())
        .env("COLUMNS", "2000")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = tokio::time::timeout(STEP_WITHIN, manager.output())
        .await
        .ok()?
        .ok()?;
    Some(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

fn endpoint(url: &Url) -> Option<(Host, u16)> {
    let host = if net::is_loopback(url) {
        Host::localhost()
    } else {
        Host::parse(url.host_str()?).ok()?
    };
    Some((host, url.port_or_known_default()?))
}

/// `None` for a place that no turn could reach. A name that doesn't resolve here is left to the
/// proxy.
async fn reach_of(url: &Url) -> Option<Class> {
    let (host, _) = endpoint(url)?;
    if host.is_localhost() {
        return Some(Class::Loopback);
    }
    let addresses = tokio::time::timeout(STEP_WITHIN, dial::look_up(&host))
        .await
        .ok()
        .and_then(Result::ok)
        .unwrap_or_default();
    let classes: Vec<_> = addresses.into_iter().map(classify).collect();
    if classes.contains(&Class::Forbidden) || classes.contains(&Class::Loopback) {
        None
    } else if classes.contains(&Class::Private) {
        Some(Class::Private)
    } else {
        Some(Class::Public)
    }
}

/// Adds the places that the index sends downloads to. `None` if it couldn't be asked.
async fn probe(preset: &Preset, index: &Url, reach: Class, found: &mut Vec<Url>) -> Option<()> {
    let Some(path) = &preset.probe else {
        return Some(());
    };
    let start = Url::parse(&format!("{}{path}", index.as_str().trim_end_matches('/'))).ok()?;
    let mut reply = follow(start, reach, found).await?;
    let mut page = Vec::new();
    while let Ok(Some(chunk)) = reply.chunk().await
        && page.len() < MAX_PAGE
    {
        page.extend(chunk);
    }
    let mut origins = BTreeMap::new();
    for link in preset.links_in(&String::from_utf8_lossy(&page), reply.url()) {
        origins.insert(endpoint(&link), link);
    }
    for link in origins.into_values().take(4) {
        follow(link, reach, found).await;
    }
    Some(())
}

/// A public index can't send the user into their own network.
async fn follow(mut url: Url, reach: Class, found: &mut Vec<Url>) -> Option<reqwest::Response> {
    for _ in 0..MAX_REDIRECTS {
        let next = reach_of(&url).await?;
        if next != Class::Public && next != reach {
            return None;
        }
        found.push(url.clone());
        let reply = net::http_client(&url)
            .ok()?
            .get(url.clone())
            .timeout(STEP_WITHIN)
            .send()
            .await
            .ok()?;
        match reply.headers().get(hyper::header::LOCATION) {
            Some(location) if reply.status().is_redirection() => {
                url = url.join(location.to_str().ok()?).ok()?
            }
            _ => return Some(reply),
        }
    }
    None
}

/// Changes when the manager's settings do. A hash, since a variable may hold a login.
fn fingerprint(preset: &Preset, image: &str) -> String {
    let mut hash = Sha256::new_with_prefix(image);
    for setting in &preset.depends_on {
        let in_home = setting
            .strip_prefix("~/")
            .and_then(|path| Some(std::env::home_dir()?.join(path)));
        let changed = in_home
            .unwrap_or(PathBuf::from(setting))
            .metadata()
            .and_then(|file| file.modified())
            .ok();
        hash.update(if setting.contains('/') {
            format!("{changed:?}")
        } else {
            format!("{:?}", variable(setting))
        });
    }
    hex::encode(&hash.finalize()[..8])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_thread_goes_on_while_another_run_holds_the_lock() {
        let scratch = tempfile::tempdir().unwrap();
        let state = State::open(scratch.path()).unwrap();
        let held = state.lock("presets").unwrap();
        let (release, released) = std::sync::mpsc::channel();
        let holder = std::thread::spawn(move || {
            let was_told = released.recv_timeout(Duration::from_secs(20)).is_ok();
            drop(held);
            was_told
        });
        let preset = Preset::default();
        let discovery = discover(&state, ("none", &preset), "", async |_: &[String]| None);
        let (answer, _) = tokio::join!(biased; discovery, async { release.send(()) });
        assert!(answer.is_ok() && holder.join().unwrap());
    }
}
