//! When, and why, the host ends the command.

use std::time::Duration;

use tokio::time::Instant;

use super::control::{Control, Signal};
use super::guest::{self, ANSWERS_WITHIN};
use crate::clock::PauseWatch;
use crate::error::Result;
use crate::receipt::Limit;
use crate::wire::link::Link;
use crate::wire::message::{FROZEN_AFTER_SECONDS, HostMessage};

/// How long a command has to end after SIGTERM or SIGHUP.
const GRACE: Duration = Duration::from_secs(10);

/// And what still runs in an idle turn, which may be a daemon that nobody waits for.
const GRACE_WHEN_IDLE: Duration = Duration::from_secs(2);

pub struct Deadlines {
    is_idle: bool,
    time_up: Option<Instant>,
    grace_over: Option<Instant>,
    /// By when the guest must have obeyed the order to kill the command.
    dead_by: Option<Instant>,
    pauses: PauseWatch,
    was_interrupted: bool,
    /// The first signal that asked for an end.
    pub stopped_by: Option<Signal>,
    pub limit: Option<Limit>,
}

impl Deadlines {
    pub fn new(time_limit: Option<Duration>, is_idle: bool) -> Self {
        Self {
            is_idle,
            time_up: time_limit.map(|limit| Instant::now() + limit),
            grace_over: None,
            dead_by: None,
            pauses: PauseWatch::start(),
            was_interrupted: false,
            stopped_by: None,
            limit: None,
        }
    }

    pub fn has_killed(&self) -> bool {
        self.dead_by.is_some()
    }

    pub fn obey(&mut self, link: &Link, control: Control) {
        let is_proper_end = self.is_idle && matches!(control, Control::Stop);
        if !is_proper_end {
            self.stopped_by = self.stopped_by.or(control.as_stop());
        }
        if self.is_idle && control.as_stop().is_some() {
            self.grace_over
                .get_or_insert(Instant::now() + GRACE_WHEN_IDLE);
        }
        match control {
            Control::Stop => self.signal(link, Signal::Terminate),
            Control::Resize(size) => link.send(&HostMessage::Resize { size }),
            Control::Kill => self.kill(link, None),
            Control::Signal(Signal::Interrupt) if self.was_interrupted => self.kill(link, None),
            Control::Signal(signal) => self.signal(link, signal),
        }
    }

    fn signal(&mut self, link: &Link, signal: Signal) {
        self.was_interrupted |= signal == Signal::Interrupt;
        if matches!(signal, Signal::Terminate | Signal::Hangup) {
            self.grace_over.get_or_insert(Instant::now() + GRACE);
        }
        link.send(&HostMessage::Signal {
            number: signal as u8,
        });
    }

    pub fn kill(&mut self, link: &Link, limit: Option<Limit>) {
        if !self.has_killed() {
            self.dead_by = Some(Instant::now() + ANSWERS_WITHIN);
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
        let deadlines = [&mut self.time_up, &mut self.grace_over, &mut self.dead_by];
        for deadline in deadlines.into_iter().flatten() {
            *deadline += frozen;
        }
    }

    /// Waits until `enforce` may have work. The time limit is longer by `extra_time`.
    pub async fn next(&self, extra_time: Duration) {
        let deadlines = if self.has_killed() {
            [self.dead_by, None]
        } else {
            [
                self.time_up.map(|time_up| time_up + extra_time),
                self.grace_over,
            ]
        };
        let earliest = deadlines
            .into_iter()
            .flatten()
            .fold(self.pauses.next_look(), Instant::min);
        tokio::time::sleep_until(earliest).await;
    }

    pub fn enforce(&mut self, link: &Link, extra_time: Duration) -> Result<()> {
        self.allow_for_pause();
        if is_past(self.dead_by) {
            return Err(guest::failed("it did not end the command when told to"));
        }
        if is_past(self.time_up.map(|time_up| time_up + extra_time)) {
            self.kill(link, Some(Limit::Time));
        } else if is_past(self.grace_over) {
            self.kill(link, None);
        }
        Ok(())
    }
}

fn is_past(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}
