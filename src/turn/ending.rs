//! When, and why, the host ends the command.

use std::time::Duration;

use tokio::time::Instant;

use super::receipt::Limit;
use super::{Control, Signal};
use crate::clock::PauseWatch;
use crate::error::{Code, Error, Result};
use crate::wire::link::Link;
use crate::wire::message::{FROZEN_AFTER_SECONDS, HostMessage};

/// How long the guest may take over a step that involves no work of the command's.
pub const GUEST_ANSWERS_WITHIN: Duration = Duration::from_secs(30);
/// How long a command has to end after SIGTERM or SIGHUP.
const GRACE: Duration = Duration::from_secs(10);

pub fn guest_failed(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::GuestFailed, format!("the container failed: {cause}"))
        .fix("run `agentnode sandbox doctor`")
}

pub struct Ending {
    time_up: Option<Instant>,
    grace_over: Option<Instant>,
    killed_at: Option<Instant>,
    pauses: PauseWatch,
    interrupted: bool,
    /// The first signal that asked for an end.
    pub stopped_by: Option<Signal>,
    pub limit: Option<Limit>,
}

impl Ending {
    pub fn new(time_limit: Option<Duration>) -> Self {
        Self {
            time_up: time_limit.map(|limit| Instant::now() + limit),
            grace_over: None,
            killed_at: None,
            pauses: PauseWatch::start(),
            interrupted: false,
            stopped_by: None,
            limit: None,
        }
    }

    pub fn has_killed(&self) -> bool {
        self.killed_at.is_some()
    }

    pub fn obey(&mut self, link: &Link, control: Control) {
        match control {
            Control::Resize(size) => link.send(&HostMessage::Resize { size }),
            Control::Kill => {
                self.stopped_by.get_or_insert(Signal::Terminate);
                self.kill(link, None);
            }
            Control::Signal(Signal::Interrupt) if self.interrupted => self.kill(link, None),
            Control::Signal(signal) => {
                if !matches!(signal, Signal::User1 | Signal::User2) {
                    self.stopped_by.get_or_insert(signal);
                }
                self.interrupted |= signal == Signal::Interrupt;
                if matches!(signal, Signal::Terminate | Signal::Hangup) {
                    self.grace_over.get_or_insert(Instant::now() + GRACE);
                }
                link.send(&HostMessage::Signal {
                    number: signal as u8,
                });
            }
        }
    }

    pub fn kill(&mut self, link: &Link, limit: Option<Limit>) {
        if self.killed_at.is_none() {
            self.killed_at = Some(Instant::now());
            self.limit = limit;
            link.send(&HostMessage::Kill);
        }
    }

    /// While the runner was stopped the guest held the command still, so that time is given back.
    pub fn allow_for_pause(&mut self) {
        let frozen = self
            .pauses
            .look()
            .saturating_sub(Duration::from_secs(FROZEN_AFTER_SECONDS));
        for deadline in [&mut self.time_up, &mut self.grace_over, &mut self.killed_at]
            .into_iter()
            .flatten()
        {
            *deadline += frozen;
        }
    }

    /// The clock was stopped for `waited`, and may still be.
    pub async fn next_deadline(&self, waited: Duration) {
        let to_kill = [
            self.time_up.map(|time_up| time_up + waited),
            self.grace_over,
        ]
        .into_iter()
        .flatten()
        .min();
        let deadline = self
            .killed_at
            .map(|killed| killed + GUEST_ANSWERS_WITHIN)
            .or(to_kill);
        let next_look = self.pauses.next_look();
        tokio::time::sleep_until(deadline.map_or(next_look, |deadline| deadline.min(next_look)))
            .await;
    }

    pub fn on_deadline(&mut self, link: &Link, waited: Duration) -> Result<()> {
        self.allow_for_pause();
        let is_past =
            |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= Instant::now());
        if is_past(self.killed_at.map(|killed| killed + GUEST_ANSWERS_WITHIN)) {
            return Err(guest_failed("it did not end the command when told to"));
        }
        if is_past(self.time_up.map(|time_up| time_up + waited)) {
            self.kill(link, Some(Limit::Time));
        } else if is_past(self.grace_over) {
            self.kill(link, None);
        }
        Ok(())
    }
}
