//! A turn's changes, so far or pending. A turn that changed nothing is no error.

use std::io::{BufWriter, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use super::protocol::Apply;
use crate::app::review::{self, ApplyOptions, Selection, Unattended};
use crate::error::{Code, Context, Result};
use crate::sandbox::Runner;
use crate::turn::join::Client;
use crate::workspace::{Review, Style};

fn selection(client: &Client) -> Selection {
    Selection {
        name: Some(client.turn.to_string()),
        paths: Vec::new(),
        part: None,
        tell: |_| {},
    }
}

fn unless_none<T: Default>(found: Result<T>) -> Result<T> {
    match found {
        Err(error) if error.code == Code::NothingPending => Ok(T::default()),
        found => found,
    }
}

pub fn list(client: &Client) -> Result<Value> {
    match unless_none(selection(client).to_show(&client.state))? {
        Some(shown) => Ok(json!(Review::of(&shown.pending)?.summaries_by_path()?)),
        None => Ok(json!([])),
    }
}

pub fn diff(client: &Client, with_binary: bool, [to]: [UnixStream; 1]) -> Result<()> {
    let Some(shown) = unless_none(selection(client).to_show(&client.state))? else {
        return Ok(());
    };
    let mut to = BufWriter::new(to);
    Review::of(&shown.pending)?.write_diff(Style::Exact { with_binary }, &mut to)?;
    to.flush()
        .context(Code::OutputFailed, || "cannot pass the patch on")
}

pub async fn apply(client: &Client, order: Apply) -> Result<()> {
    let selection = Selection {
        paths: order.paths,
        ..selection(client)
    };
    // A running turn applies what it last showed, and a program means the files as they are now.
    unless_none(selection.to_show(&client.state))?;
    let options = ApplyOptions {
        branch: order.branch,
        skips_sensitive: order.skip_sensitive,
        applies_sensitive: order.sensitive,
        ..ApplyOptions::default()
    };
    let applied = review::apply(&client.state, &selection, &options, &Unattended).await;
    if selection.paths.is_empty() && options.branch.is_none() {
        return unless_none(applied.map(drop));
    }
    applied.map(drop)
}

pub async fn discard(runner: &Runner, client: &Client) -> Result<()> {
    let discarded = review::discard(runner, &selection(client), &Unattended).await;
    unless_none(discarded.map(drop))
}
