//! All that a front end can tell the user about a turn that is over.

use std::path::PathBuf;

use crate::error::{Code, Error, Result};
use crate::events::{Event, name_of};
use crate::policy::Policy;
use crate::receipt::{Kind, Limit, Receipt};
use crate::sandbox::{Exit, Placement, Signal};
use crate::workspace::Gathered;

/// The exit status for a refusal, or a failure of agentnode or the engine.
pub const OUR_FAILURE: u8 = 125;
pub const LIMIT_REACHED: u8 = 124;

pub struct Report {
    pub receipt: Receipt,
    pub errors: Vec<Error>,
    pub notices: Vec<String>,
    pub secrets_kept_out: Vec<String>,
    /// The user's edits that a session didn't get, since it has pending changes there.
    pub held_back: Vec<String>,
    /// The paths whose changes were dropped, as `--protect` names them.
    pub protected: Vec<String>,
    pub outputs: Vec<PathBuf>,
    pub gathered: Gathered,
    /// Hosts that the agent calls for its own ends, which the user needn't allow.
    pub chatter: Vec<String>,
    /// Whether the workspace still has the changes, as gathering them failed.
    pub lost_changes: bool,
    /// Whether a signal asked the running command to end.
    pub asked_to_stop: bool,
    /// A signal that came before the command started, or after it ended.
    pub(super) interrupted_by: Option<Signal>,
}

fn is_ours(error: &Error) -> bool {
    !matches!(
        error.code,
        Code::CommandNotFound | Code::CommandNotExecutable
    )
}

impl Report {
    pub(super) fn new(receipt: Receipt) -> Self {
        Self {
            receipt,
            errors: Vec::new(),
            notices: Vec::new(),
            secrets_kept_out: Vec::new(),
            held_back: Vec::new(),
            protected: Vec::new(),
            outputs: Vec::new(),
            gathered: Gathered::default(),
            chatter: Vec::new(),
            lost_changes: false,
            asked_to_stop: false,
            interrupted_by: None,
        }
    }

    pub fn exit_status(&self) -> u8 {
        if let Some(signal) = self.interrupted_by {
            return signal.exit_status();
        }
        let check = self
            .receipt
            .check
            .as_ref()
            .filter(|_| self.ran_undisturbed());
        if let Some(check) = check {
            return u8::from(!check.passed);
        }
        if self.receipt.outcome.kind == Kind::Limit {
            return LIMIT_REACHED;
        }
        match self.receipt.outcome.exit_code {
            Some(status) if !self.errors.iter().any(is_ours) => status,
            _ => OUR_FAILURE,
        }
    }

    /// Whether the command came to an end, with no failure of ours and no signal.
    pub fn ran_undisturbed(&self) -> bool {
        self.has_result() && !self.was_stopped() && !self.errors.iter().any(is_ours)
    }

    pub fn was_stopped(&self) -> bool {
        self.asked_to_stop || self.interrupted_by.is_some()
    }

    /// A check that was stopped, or could not be run, has said nothing of the changes.
    pub fn take_trouble_of_check(&mut self, check: Self) {
        if check.was_stopped() {
            self.interrupted_by = check.interrupted_by.or(Some(Signal::Interrupt));
            return;
        }
        for error in check.errors.into_iter().filter(is_ours) {
            let message = format!("the check could not be run: {error}");
            self.add_error(Error { message, ..error });
        }
    }

    /// The first error, if there was any.
    pub fn as_result(&self) -> Result<()> {
        match self.errors.first() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Whether the command ran to an end, and its changes were stored.
    pub(super) fn has_result(&self) -> bool {
        self.receipt.outcome.exit_code.is_some() && !self.lost_changes
    }

    pub(super) fn add_error(&mut self, error: Error) {
        self.receipt.outcome.note(error.code);
        self.errors.push(error);
    }

    /// For a step whose failure doesn't stop the later ones.
    pub fn note(&mut self, step: Result<()>) {
        if let Err(error) = step {
            self.add_error(error);
        }
    }

    pub(super) fn set_placement(&mut self, policy: &Policy, placement: Placement) {
        let receipt = &mut self.receipt;
        receipt.engine = placement.engine;
        receipt.image = placement.image;
        receipt.image_id = placement.image_id;
        receipt.waived = placement.confinement.waived;
        receipt.sealed_by = placement.confinement.network;
        if let Some(cpus) = placement.cpus {
            let mut applied = policy.clone();
            applied.limits.cpus = cpus;
            receipt.set_grants(&applied);
        }
    }

    pub(super) fn set_exit(&mut self, exit: &Exit) {
        let outcome = &mut self.receipt.outcome;
        outcome.limit = exit
            .limit
            .or(exit.ran_out_of_memory.then_some(Limit::Memory));
        outcome.kind = if outcome.limit.is_some() {
            Kind::Limit
        } else {
            Kind::Exited
        };
        outcome.exit_code = Some(exit.status);
        outcome.code = None;
        self.receipt.resources = exit.resources.clone();
        if let Some(signal) = exit.stopped_by {
            self.asked_to_stop = true;
            outcome.code = Some(Code::Interrupted);
            // Agents exit 0 when they are interrupted half-way, and `run && apply` would land that half.
            if exit.status == 0 {
                outcome.exit_code = Some(signal.exit_status());
            }
        }
    }

    pub(super) fn end_event(&self) -> Event {
        let outcome = &self.receipt.outcome;
        let error = self.errors.first();
        Event::End {
            exit_status: self.exit_status(),
            outcome: name_of(outcome.kind),
            code: error
                .map(|error| error.code)
                .or(outcome.code)
                .map(Code::name),
            message: error.map(|error| error.message.clone()),
            retryable: error.is_some_and(|error| !error.code.is_refusal()),
        }
    }
}
