//! Copies the parts of the user's own agent set-up that the policy shares. Nothing is copied back.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Code, Context, Result};
use crate::policy::{Agent, Part, SettingsFile};
use crate::state::files;
use crate::wire::message::HOME;
use crate::workspace::Delivery;
use crate::workspace::transfer::Packer;

const MAX_SHARED: u64 = 1 << 30;
const MAX_SETTINGS: u64 = 64 << 20;
/// Where an MCP server's entry holds its tokens.
const SERVER_SECRETS: [&str; 5] = ["env", "headers", "http_headers", "bearer_token", "oauth"];
const TOKEN_WORDS: [&str; 5] = ["token", "key", "secret", "password", "authorization"];

/// Returns the files, and adds the settings to the agent's own, which win.
pub(super) fn share(
    agent: &mut Agent,
    parts: &BTreeSet<Part>,
    workspace: Option<&Path>,
    scratch: &Path,
    notices: &mut Vec<String>,
) -> Result<Option<Delivery>> {
    let Some(home) = std::env::home_dir().filter(|_| !parts.is_empty()) else {
        return Ok(None);
    };
    for file in &agent.share.settings {
        match shared_settings(&home, file, parts, agent.files.get(&file.path), notices) {
            Ok(merged) => agent
                .files
                .extend(merged.map(|text| (file.path.clone(), text))),
            Err(cause) => notices.push(format!("~/{} was not shared: {cause}", file.path)),
        }
    }
    let pack = || {
        let mut packer = Packer::new(scratch, MAX_SHARED)?;
        let plain = [
            (Part::Instructions, &agent.share.instructions),
            (Part::Hooks, &agent.share.hooks),
        ];
        for name in plain
            .iter()
            .filter(|(part, _)| parts.contains(part))
            .flat_map(|(_, names)| *names)
            .filter(|name| home.join(name).exists())
        {
            // People keep these as links into a repository of dotfiles.
            packer.add_path(&home.join(name), Path::new(name), true, |_| true)?;
        }
        if let (Some(transcripts), Some(dir)) = (
            agent
                .share
                .transcripts
                .as_ref()
                .filter(|_| parts.contains(&Part::Transcripts)),
            workspace,
        ) {
            let named_for = |dir: &str| {
                transcripts.dir.replace(
                    "{project}",
                    &dir.replace(|it: char| !it.is_ascii_alphanumeric(), "-"),
                )
            };
            let (from, quoted) = (
                home.join(named_for(&dir.to_string_lossy())),
                Value::from(dir.to_string_lossy()).to_string(),
            );
            let is_this_projects = |file: &Path| {
                transcripts.dir.contains("{project}") || starts_by_naming(file, &quoted)
            };
            from.exists()
                .then(|| {
                    packer.add_path(
                        &from,
                        Path::new(&named_for(crate::wire::message::WORKSPACE)),
                        false,
                        is_this_projects,
                    )
                })
                .transpose()?;
        }
        Ok::<_, io::Error>(Delivery {
            bundle: packer.finish()?,
            dir: HOME.into(),
            is_built: false,
        })
    };
    pack().map(Some).context(Code::WorkspaceInvalid, || {
        format!("cannot share your set-up of {}", agent.name)
    })
}

fn starts_by_naming(transcript: &Path, quoted_dir: &str) -> bool {
    let mut start = Vec::new();
    let _ =
        std::fs::File::open(transcript).and_then(|file| file.take(4096).read_to_end(&mut start));
    String::from_utf8_lossy(&start)
        .lines()
        .next()
        .is_some_and(|line| line.contains(&format!("\"cwd\":{quoted_dir}")))
}

/// `None` if there is nothing to share. The error never quotes the file.
fn shared_settings(
    home: &Path,
    file: &SettingsFile,
    parts: &BTreeSet<Part>,
    own: Option<&String>,
    notices: &mut Vec<String>,
) -> Result<Option<String>, String> {
    if ![Part::Settings, Part::Hooks, Part::Mcp]
        .iter()
        .any(|part| parts.contains(part))
    {
        return Ok(None);
    }
    let is_toml = file.path.ends_with(".toml");
    let parse = |text: &str| -> Option<Map<String, Value>> {
        if is_toml {
            toml::from_str(text).ok()
        } else {
            serde_json::from_str(text).ok()
        }
    };
    let Some(text) = files::read_text_within(&home.join(&file.path), MAX_SETTINGS)
        .map_err(|error| error.message)?
    else {
        return Ok(None);
    };
    let mut settings = parse(&text).ok_or(if is_toml {
        "it is not valid TOML"
    } else {
        "it is not valid JSON"
    })?;
    settings.retain(|key, _| file.part_of(key).is_some_and(|part| parts.contains(&part)));
    let servers = settings
        .iter_mut()
        .filter(|(key, _)| file.part_of(key) == Some(Part::Mcp))
        .filter_map(|(_, it)| it.as_object_mut());
    let mut servers: Vec<_> = servers.collect();
    for listed in &mut servers {
        listed.retain(|name, server| {
            let has_token = may_hold_token(server);
            notices.extend(has_token.then(|| {
                format!(
                    "the MCP server {name} is not shared, as its URL or arguments may hold a token"
                )
            }));
            !has_token
        });
    }
    for (name, server) in servers
        .into_iter()
        .flatten()
        .filter_map(|(name, server)| Some((name, server.as_object_mut()?)))
    {
        let removed = SERVER_SECRETS.into_iter().filter(|key| {
            server
                .shift_remove(*key)
                .is_some_and(|it| it != Value::Object(Map::new()))
        });
        notices.extend(removed.map(|key| {
            format!("the MCP server {name} is shared without its `{key}`, which may hold a token")
        }));
    }
    if settings.is_empty() {
        return Ok(None);
    }
    overlay(
        &mut settings,
        own.and_then(|own| parse(own)).unwrap_or_default(),
    );
    Ok(if is_toml {
        toml::to_string(&settings).ok()
    } else {
        serde_json::to_string_pretty(&settings).ok()
    })
}

fn may_hold_token(server: &Value) -> bool {
    let arguments = server["args"].as_array().into_iter().flatten();
    arguments
        .chain([&server["url"]])
        .filter_map(Value::as_str)
        .map(str::to_ascii_lowercase)
        .any(|word| {
            let after_scheme = word
                .split_once("://")
                .map(|(_, rest)| rest)
                .unwrap_or_default();
            let is_setting =
                word.starts_with('-') || word.contains(['=', ':']) && after_scheme.is_empty();
            after_scheme.contains('?')
                || after_scheme
                    .split('/')
                    .next()
                    .is_some_and(|authority| authority.contains('@'))
                || (is_setting && TOKEN_WORDS.iter().any(|part| word.contains(part)))
        })
}

fn overlay(below: &mut Map<String, Value>, above: Map<String, Value>) {
    for (key, value) in above {
        match (below.get_mut(&key), value) {
            (Some(Value::Object(inner)), Value::Object(table)) => overlay(inner, table),
            (_, value) => drop(below.insert(key, value)),
        }
    }
}
