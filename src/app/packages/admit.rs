//! The gate itself: it records each decision, asks where it must, and fails closed.

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};

use super::{Assessment, Call, Dispatcher, Outcome, interrupted};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::Registry;
use crate::package::consent::LIFETIMES;
use crate::package::gate::{Decision, Verdict};
use crate::package::trust::TrustStore;

const STANDING_KEPT: SignedDuration = SignedDuration::from_hours(7 * 24);
const RETRY_AFTER: SignedDuration = SignedDuration::from_hours(1);
const STANDING_WITHIN: Duration = Duration::from_secs(5);

impl Dispatcher {
    pub(super) async fn admit(&self, call: &Call) -> Result<Assessment, Box<Outcome>> {
        let mut assessed = self.assess(call).await;
        if let Ok(assessment) = &assessed
            && self
                .renew_standing(&assessment.found.package.fingerprint)
                .await
                .is_some()
        {
            assessed = self.assess(call).await;
        }
        if let Err(refusal) = &assessed {
            let reason = refusal
                .error
                .as_ref()
                .map(|error| error.code.name())
                .unwrap_or_default();
            let denial = Decision::new(Verdict::Deny, refusal.mode_used, reason);
            // The call is refused whether or not that can be recorded.
            let _ = self.record("run_tool", call, None, &denial, ()).await;
        }
        let mut assessment = assessed?;
        call.has_known_tool.set(
            call.tool
                .as_deref()
                .is_some_and(|tool| assessment.found.tool_names().contains(&tool)),
        );
        let passed = tokio::select! {
            passed = self.pass(call, &mut assessment) => passed,
            () = call.cancel.cancelled() => Err(interrupted()),
        };
        let Err(error) = passed else {
            return Ok(assessment);
        };
        let (source, mut policy) = (assessment.worst().source, assessment.policy());
        let mode = match source.as_str() {
            "lock_integrity" => {
                let mut integrity = Json::of(&assessment.found.seals);
                integrity.set("strict", Json::Bool(assessment.settings.strict));
                integrity.set("allowed", Json::Bool(false));
                integrity.set("reason", policy.get("reason").clone());
                policy = Json::object([("integrity", integrity)]);
                "integrity_denied"
            }
            _ if error.code == Code::NeedsConfirmation
                && !source.starts_with("guard")
                && source != "input_guard" =>
            {
                "policy_prompt"
            }
            _ => "policy_denied",
        };
        Err(Box::new(Outcome {
            policy: Some(policy),
            ..Outcome::new(mode, Err(error))
        }))
    }

    async fn pass(&self, call: &Call, assessment: &mut Assessment) -> Result<()> {
        let (slug, trust) = (&call.slug, Some(assessment.found.trust));
        if assessment.worst().action != Verdict::Deny {
            let exceeded = self.count_against_rates(call, assessment).await;
            assessment
                .decisions
                .extend(exceeded.map(|decision| ("guard_rate_limit", decision)));
        }
        let worst = assessment.worst();
        if !self.person.is_there() {
            let asking = assessment
                .decisions
                .iter_mut()
                .filter(|(_, decision)| decision.action == Verdict::Prompt);
            asking.for_each(|(_, decision)| decision.action = Verdict::Deny);
        }
        for (event, decision) in &assessment.decisions {
            self.record(event, call, trust, decision, ()).await?;
        }
        let objections = assessment
            .decisions
            .iter()
            .map(|(_, decision)| decision)
            .filter(|it| it.action != Verdict::Allow);
        let refuse = |code, cause: String| {
            let others = objections
                .clone()
                .filter(|it| it.reason != worst.reason)
                .map(|it| format!("also: {}", it.reason));
            Err(Error {
                fix: worst.fix.clone(),
                ..Error::new(code, cause).details(others)
            })
        };
        match worst.action {
            Verdict::Deny => {
                return refuse(
                    Code::PackageDenied,
                    format!("{slug} is denied: {}", worst.reason),
                );
            }
            Verdict::Prompt if !self.person.is_there() => {
                return refuse(
                    Code::NeedsConfirmation,
                    format!(
                        "{slug} needs a yes, and nobody can be asked: {}",
                        worst.reason
                    ),
                );
            }
            _ => {}
        }
        let tampering = assessment
            .found
            .tampering
            .iter()
            .map(|fault| format!("{fault}; it runs as it was installed"));
        tampering
            .chain(assessment.warnings.clone())
            .for_each(|warning| self.person.tell(&format!("warning: {slug}: {warning}")));
        assessment
            .grants
            .notices
            .iter()
            .for_each(|notice| self.person.tell(notice));
        if worst.action == Verdict::Allow {
            return Ok(());
        }

        // One question with every reason, so that a yes covers nothing unseen.
        let reasons: Vec<_> = objections
            .map(|decision| format!("{slug}: {}", decision.reason))
            .collect();
        let agreed = self.person.confirms(&reasons, "Run it?").await;
        let answer = Decision::new(
            agreed.into(),
            "guard.user",
            if agreed { "confirmed" } else { "declined" },
        );
        self.record("guard_confirmation", call, trust, &answer, ())
            .await?;
        if !agreed {
            return Err(Error::new(
                Code::PackageDenied,
                format!("{slug} was not run"),
            ));
        }
        assessment.decisions = vec![("guard_confirmation", answer)];
        if let Some(consent) = assessment.consent.take() {
            let question = format!(
                "Remember that for its secrets? [{}, or Enter for this run alone]",
                LIFETIMES.join(", ")
            );
            let answer = self.person.ask(&[], &question).await;
            let lifetime = if answer.starts_with('y') {
                "90d".into()
            } else {
                answer
            };
            if LIFETIMES.contains(&lifetime.as_str()) {
                self.runner
                    .state
                    .on_own_thread(move |state| consent.give(state, &lifetime))
                    .await?;
            }
        }
        Ok(())
    }

    /// A burst waits for its turn. Past the longer limits, a call is denied.
    async fn count_against_rates(&self, call: &Call, assessment: &Assessment) -> Option<Decision> {
        let [burst, minute, hour] = assessment
            .settings
            .rates(&call.slug, assessment.found.terms.agent().is_some());
        loop {
            {
                let mut recent = self.recent.borrow_mut();
                let times = recent.entry(call.slug.clone()).or_default();
                while times
                    .pop_front_if(|time| time.elapsed().as_secs() >= 3600)
                    .is_some()
                {}
                let within = |seconds| {
                    times
                        .iter()
                        .rev()
                        .take_while(|time| time.elapsed().as_secs() < seconds)
                        .count()
                };
                if burst == 0 || within(60) >= minute || times.len() >= hour {
                    let reason =
                        format!("it is past its rate of {minute} runs a minute or {hour} an hour");
                    return Some(
                        Decision::new(Verdict::Deny, "guard.rate_limit", reason)
                            .fix("raise `guard.rate_limits` in config.json"),
                    );
                }
                if within(1) < burst {
                    times.push_back(Instant::now());
                    return None;
                }
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Asks the registry again about a package that it vouched for a week ago. `Some` if it answered.
    async fn renew_standing(&self, fingerprint: &str) -> Option<()> {
        let now = Timestamp::now();
        let mut word = TrustStore::load(&self.runner.state)
            .ok()?
            .packages
            .remove(fingerprint)?;
        word.registry
            .as_ref()
            .filter(|_| word.checked_at + STANDING_KEPT < now)?;
        let registry = Registry::configured(&self.runner.state)
            .ok()
            .filter(|it| Some(it.name()) == word.registry)?;
        let standing = tokio::time::timeout(STANDING_WITHIN, registry.standing(&word.slug))
            .await
            .ok()
            .and_then(Result::ok);
        (word.level, word.checked_at) = standing.map_or(
            (word.level, now - STANDING_KEPT + RETRY_AFTER),
            |(level, _)| (level, now),
        );
        let fingerprint = fingerprint.to_owned();
        let vouch = move |store: &mut TrustStore| {
            store.vouch(&fingerprint, word);
            Ok(())
        };
        self.runner
            .state
            .on_own_thread(|state| TrustStore::update(state, vouch))
            .await
            .ok()
    }
}
