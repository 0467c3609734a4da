//! The calls on a sandbox's files that carry no content: look, list, make, move, remove and watch.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::connect::{self, Messages};
use super::lock;
use super::reply::{self, Answer, Fault, Request, read_json};
use crate::app::joining::errands::{self, Entry, Errand};
use crate::policy::Name;
use crate::turn::join::Client;
use crate::wire::errand::Change;

const MAX_WATCHERS: usize = 32;
/// For one watcher. Further ones wait in the sandbox.
const MAX_UNREAD_CHANGES: usize = 1024;

pub struct Watchers {
    /// Those whose client asks for their changes.
    polled: Mutex<BTreeMap<String, Watcher>>,
    places: Arc<Semaphore>,
}

struct Watcher {
    changes: mpsc::Receiver<Answer<Value>>,
    _reading: AbortOnDropHandle<()>,
    _place: OwnedSemaphorePermit,
}

/// Each call has the fields that it needs.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Call {
    path: String,
    depth: u32,
    source: String,
    destination: String,
    recursive: bool,
    watcher_id: String,
}

impl Default for Watchers {
    fn default() -> Self {
        Self {
            polled: Mutex::default(),
            places: Arc::new(Semaphore::new(MAX_WATCHERS)),
        }
    }
}

pub async fn answer(client: &Client, watchers: &Watchers, call: &str, request: Request) -> Answer {
    connect::refuse_binary(&request)?;
    if call == "WatchDir" {
        return stream_changes(client, watchers, request).await;
    }
    let asked: Call = read_json(request).await?;
    let path = &asked.path;
    let one = |entry| json!({"entry": described(&entry)});
    let no_watcher = || Fault::not_found("the watcher");
    reply::ok(&match call {
        "Stat" => one(errands::look(client, path).await?),
        "MakeDir" => one(errands::make_directory(client, path).await?),
        "Move" => one(errands::rename(client, &asked.source, &asked.destination).await?),
        // It would mean the whole workspace.
        "Remove" if path.is_empty() => return Err(Fault::invalid("`path` is missing")),
        "Remove" => errands::remove(client, path).await.map(|()| json!({}))?,
        "ListDir" => {
            let entries = errands::list(client, path, asked.depth.max(1)).await?;
            json!({"entries": Vec::from_iter(entries.iter().map(described))})
        }
        "CreateWatcher" => {
            let watcher = Watcher::start(client, watchers, &asked).await?;
            let id = Name::random().to_string();
            lock(&watchers.polled).insert(id.clone(), watcher);
            json!({"watcherId": id})
        }
        "GetWatcherEvents" => {
            let mut polled = lock(&watchers.polled);
            let watcher = polled.get_mut(&asked.watcher_id).ok_or_else(no_watcher)?;
            let unread = std::iter::from_fn(|| watcher.changes.try_recv().ok());
            json!({"events": unread.collect::<Answer<Vec<_>>>()?})
        }
        "RemoveWatcher" => {
            let removed = lock(&watchers.polled).remove(&asked.watcher_id);
            removed.map(|_| json!({})).ok_or_else(no_watcher)?
        }
        _ => return Err(Fault::unsupported(format!("the call `{call}`"))),
    })
}

async fn stream_changes(client: &Client, watchers: &Watchers, request: Request) -> Answer {
    let limit = connect::time_limit(&request);
    let watcher = Watcher::start(client, watchers, &Messages::of(request).only().await?).await;
    let keepalive = json!({"keepalive": {}});
    Ok(connect::stream(
        limit,
        Some(keepalive),
        |events| async move {
            let mut watcher = watcher?;
            events.send(&json!({"start": {}})).await;
            while let Some(change) = watcher.changes.recv().await {
                events.send(&json!({"filesystem": change?})).await;
            }
            Ok(())
        },
    ))
}

impl Watcher {
    async fn start(client: &Client, watchers: &Watchers, asked: &Call) -> Answer<Self> {
        let place = Arc::clone(&watchers.places).try_acquire_owned();
        let place = place.map_err(|_| Fault::too_many(MAX_WATCHERS, "watchers"))?;
        let errand = errands::watch(client, &asked.path, asked.recursive).await?;
        let (sender, changes) = mpsc::channel(MAX_UNREAD_CHANGES);
        Ok(Self {
            changes,
            _reading: AbortOnDropHandle::new(tokio::spawn(read_changes(errand, sender))),
            _place: place,
        })
    }
}

async fn read_changes(mut errand: Errand, changes: mpsc::Sender<Answer<Value>>) {
    let error = loop {
        let (name, change) = match errand.next_change().await {
            Ok(changed) => changed,
            Err(error) => break error,
        };
        let kind = match change {
            Change::Created => "EVENT_TYPE_CREATE",
            Change::Written => "EVENT_TYPE_WRITE",
            Change::Removed => "EVENT_TYPE_REMOVE",
            Change::Renamed => "EVENT_TYPE_RENAME",
            Change::ModeChanged => "EVENT_TYPE_CHMOD",
        };
        let _ = changes.send(Ok(json!({"name": name, "type": kind}))).await;
    };
    let _ = changes.send(Err(error.into())).await;
}

pub fn name_of(entry: &Entry) -> &str {
    let path = entry.path.trim_end_matches('/');
    path.rsplit('/').next().unwrap_or_default()
}

fn described(entry: &Entry) -> Value {
    let mut permissions = String::from(match (&entry.target, entry.is_directory) {
        (Some(_), _) => "L",
        (None, true) => "d",
        (None, false) => "-",
    });
    for (place, letter) in "rwxrwxrwx".chars().enumerate() {
        let is_set = entry.mode & (0o400 >> place) != 0;
        permissions.push(if is_set { letter } else { '-' });
    }
    let name_for = |id| match id {
        0 => "root".into(),
        1000 => "agent".into(),
        id => u32::to_string(&id),
    };
    json!({
        "name": name_of(entry),
        "path": entry.path,
        "type": if entry.is_directory { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
        "size": entry.size.to_string(),
        "mode": entry.mode & 0o777,
        "permissions": permissions,
        "owner": name_for(entry.user),
        "group": name_for(entry.group),
        "modifiedTime": entry.modified,
        "symlinkTarget": entry.target,
    })
}
