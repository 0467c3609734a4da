//! The `[share]` table: the parts of the user's own set-up that an agent gets.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::value::{FromText, Text};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    Instructions,
    Settings,
    Hooks,
    Mcp,
    Transcripts,
}

/// Whether it is `host`, and not `own`.
#[derive(Clone, Debug)]
pub struct FromHost(bool);

impl FromText for FromHost {
    fn from_text(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            side @ ("own" | "host") => Ok(Self(side == "host")),
            _ => Err(Error::usage(
                format!("`{text}` is neither `own` nor `host`"),
                "`host` copies yours in",
            )),
        }
    }
}

/// Which parts of your own set-up of the agent are copied into the turn.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Share {
    /// `host` copies in your instructions, skills, commands and subagents. The default is `own`,
    /// which copies nothing.
    instructions: Option<Text<FromHost>>,
    /// `host` copies in your settings, without hooks, MCP servers, variables or anything that
    /// fetches a credential. The default is `own`, which copies nothing.
    settings: Option<Text<FromHost>>,
    /// `host` copies in your hooks. The default is `own`, which copies nothing.
    hooks: Option<Text<FromHost>>,
    /// `host` copies in the entries of your MCP servers, without their variables and headers. The
    /// default is `own`, which copies nothing.
    mcp: Option<Text<FromHost>>,
    /// `host` copies in this project's earlier conversations, to resume from. The default is `own`,
    /// which copies nothing.
    transcripts: Option<Text<FromHost>>,
}

impl Share {
    fn switches(&mut self) -> [(Part, &mut Option<Text<FromHost>>); 5] {
        let Self {
            instructions,
            settings,
            hooks,
            mcp,
            transcripts,
        } = self;
        [
            (Part::Instructions, instructions),
            (Part::Settings, settings),
            (Part::Hooks, hooks),
            (Part::Mcp, mcp),
            (Part::Transcripts, transcripts),
        ]
    }

    pub fn of(parts: &[Part]) -> Self {
        let mut share = Self::default();
        for (part, switch) in share.switches() {
            if parts.contains(&part) {
                *switch = Some(Text(FromHost(true)));
            }
        }
        share
    }

    pub(super) fn stack(self, above: Self) -> Self {
        Self {
            instructions: above.instructions.or(self.instructions),
            settings: above.settings.or(self.settings),
            hooks: above.hooks.or(self.hooks),
            mcp: above.mcp.or(self.mcp),
            transcripts: above.transcripts.or(self.transcripts),
        }
    }

    /// The parts that are set to `host`; or, with `false`, to `own`.
    pub(super) fn parts(&self, from_host: bool) -> BTreeSet<Part> {
        let mut parts = BTreeSet::new();
        for (part, switch) in self.clone().switches() {
            if let Some(Text(FromHost(is_host))) = switch
                && *is_host == from_host
            {
                parts.insert(part);
            }
        }
        parts
    }
}
