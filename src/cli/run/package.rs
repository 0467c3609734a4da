//! The form of `run` that calls a package.

use super::options::Options;
use crate::cli::packages::CallRequest;
use crate::cli::startup;
use crate::error::{Error, Result};
use crate::events::Events;
use crate::package::Lockfile;

impl Options {
    pub(super) fn is_for_package(&self) -> bool {
        if self.package.any_given() {
            return true;
        }
        let is_for_turn = self.session.is_some() || self.from.is_some() || self.check.is_some();
        if self.grants.may_name_agent() || !self.command.is_empty() || is_for_turn {
            return false;
        }
        let Some(word) = self.words.first() else {
            return false;
        };
        // No package's name has a space, and the project's own policy may name an agent.
        let is_sentence = word.as_encoded_bytes().contains(&b' ');
        (!self.grants.file.is_empty() && !is_sentence) || word.to_str().is_some_and(is_in_lockfile)
    }

    pub(super) async fn run_package(&mut self, events: Events) -> Result<u8> {
        let runner = self.open_runner()?;
        startup::make_ready(&runner).await?;
        let files = self.package.take_input_files(&mut self.grants.file);
        self.words.extend(self.prompt.take());
        self.words.extend(self.prompt_file.take().map(Into::into));
        let is_plain = self.command.is_empty() && self.session.is_none() && !self.detach;
        if self.words.len() != 1 || !is_plain || self.from.is_some() || self.check.is_some() {
            return Err(Error::usage(
                "a package is called with its name and its input, and with no session, `--from` or `--check`",
                "write `agentnode run SLUG[:TOOL] --input JSON`",
            ));
        }
        let request = CallRequest {
            target: &self.words[0].to_string_lossy(),
            files: &files,
            layer: self.grants.for_package()?,
            recording: self.recording(events),
            handling: self.handling(),
            dry_run: self.dry_run,
        };
        self.package.run(&runner, request).await
    }
}

fn is_in_lockfile(target: &str) -> bool {
    let slug = target.split(':').next().unwrap_or_default();
    let lockfile = Lockfile::read(&Lockfile::path()).ok().flatten();
    lockfile.is_some_and(|lockfile| lockfile.entry(slug).is_some())
}
