//! A trigger's file: a policy, a prompt, and when to run them.

use std::str::FromStr;

use jiff::Timestamp;
use serde::Deserialize;

use super::Layer;
use super::value::{FromText, Text};
use crate::error::{Code, Error, Result};

pub const SUMMARY_EXAMPLE: &str = include_str!("../../policies/triggers/summary.toml");
const UNLESS_SET: &str = "model.budget_usd = 1\nbreakers.rounds = 30";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trigger {
    #[serde(rename = "version")]
    _version: Option<u32>,
    pub prompt: String,
    pub cron: Option<Text<Schedule>>,
    #[serde(default)]
    pub after_turn: bool,
    pub policy: Layer,
}

impl Trigger {
    pub fn parse(source: &str, origin: &str) -> Result<Self> {
        let mut trigger: Self = super::file::parse_toml(source, origin)?;
        trigger.policy.fold_packages();
        trigger.check(origin)?;
        // Not stacked whole, since an agent of the user's own has yet to be read.
        let usual = Self::usual_limits()?;
        let policy = &mut trigger.policy;
        policy.model = usual.model.stack(policy.model.clone());
        policy.breakers = usual.breakers.stack(policy.breakers);
        Ok(trigger)
    }

    fn check(&self, origin: &str) -> Result<()> {
        let refuse = |cause: &str, fix: &str| {
            Err(Error::new(Code::PolicyInvalid, format!("{origin} {cause}")).fix(fix))
        };
        if self.cron.is_some() == self.after_turn {
            return refuse(
                "needs one time to run",
                "give either `cron` or `after_turn = true`",
            );
        }
        if self.policy.agent.is_none() || self.prompt.trim().is_empty() {
            return refuse("needs an agent and a prompt", "give both");
        }
        if self.policy.extends.is_some() {
            return refuse(
                "extends a policy, which could change while it is armed",
                "write its grants out",
            );
        }
        let workspace = &self.policy.workspace;
        if workspace.enabled != Some(false)
            && workspace.dir.as_ref().is_none_or(|dir| dir.is_relative())
        {
            return refuse(
                "would work wherever it is started",
                "give the workspace's whole path, or turn it off",
            );
        }
        Ok(())
    }

    pub fn usual_limits() -> Result<Layer> {
        super::parse(UNLESS_SET, "a trigger's defaults")
    }
}

/// In UTC, which has no hour twice.
#[derive(Clone)]
pub struct Schedule {
    pub text: String,
    cron: croner::Cron,
}

impl FromText for Schedule {
    fn from_text(text: &str) -> Result<Self> {
        let words: Vec<_> = text.split_whitespace().collect();
        let is_by_minute = words.len() == 5 || (words.len() == 1 && words[0].starts_with('@'));
        let text = words.join(" ");
        if is_by_minute && let Ok(cron) = croner::Cron::from_str(&text) {
            let schedule = Self {
                text: text.clone(),
                cron,
            };
            if schedule.next_after(Timestamp::UNIX_EPOCH).is_some() {
                return Ok(schedule);
            }
        }
        Err(Error::usage(
            format!("`{text}` is not a schedule that ever comes"),
            "write minute, hour, day, month and weekday in UTC, as in `30 3 * * MON-FRI`",
        ))
    }
}

impl Schedule {
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let time = chrono::DateTime::from_timestamp(time.as_second(), 0)?;
        Timestamp::from_second(
            self.cron
                .find_next_occurrence(&time, false)
                .ok()?
                .timestamp(),
        )
        .ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schedules_are_crons_own_and_each_time_comes_once() {
        let next = |text, after: &str| {
            Schedule::from_text(text)
                .unwrap()
                .next_after(after.parse().unwrap())
                .unwrap()
                .to_string()
        };
        assert_eq!(
            next(" 30  3 * * mon-fri", "2026-12-25T03:30:00Z"),
            "2026-12-28T03:30:00Z"
        );
        assert_eq!(
            next("0 0 * * 0", "2026-12-25T00:00:00Z"),
            "2026-12-27T00:00:00Z"
        );
        assert_eq!(
            next("@hourly", "2026-12-25T00:59:59.9Z"),
            "2026-12-25T01:00:00Z"
        );
        for bad in ["", "* * * *", "* * * * * *", "61 * * * *", "0 0 30 2 *"] {
            assert!(Schedule::from_text(bad).is_err(), "{bad}");
        }
        assert!(
            Trigger::parse(SUMMARY_EXAMPLE, "the example")
                .unwrap()
                .after_turn
        );
    }
}
