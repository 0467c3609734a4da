//! The gate itself: it records each decision, asks where it must, and fails closed.

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};

use super::{Assessment, Call, Dispatcher, Outcome, interrupted};
use crate::error::{Code, Error, Result};
use crate::json::Json;
use crate::package::Registry;
use crate::package::consent::{Consent, LIFETIMES};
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
        Err(Box::new(refusal(&assessment, error)))
    }

    async fn pass(&self, call: &Call, assessment: &mut Assessment) -> Result<()> {
        let slug = &call.slug;
        if assessment.worst().action != Verdict::Deny
            && let Some(exceeded) = self.count_against_rates(call, assessment).await
        {
            assessment.decisions.push(("guard_rate_limit", exceeded));
        }
        let worst = assessment.worst();
        let can_confirm = self.person.can_confirm(assessment);
        for (_, decision) in &mut assessment.decisions {
            if decision.action == Verdict::Prompt && !can_confirm {
                decision.action = Verdict::Deny;
            }
        }
        for (event, decision) in &assessment.decisions {
            self.record(event, call, Some(assessment.found.trust), decision, ())
                .await?;
        }

        if worst.action == Verdict::Deny {
            let cause = format!("{slug} is denied: {}", worst.reason);
            return Err(explained(
                Error::new(Code::PackageDenied, cause),
                &worst,
                assessment,
            ));
        }
        if worst.action == Verdict::Prompt && !can_confirm {
            let cause = format!(
                "{slug} needs a yes, and nobody can be asked: {}",
                worst.reason
            );
            return Err(explained(
                Error::new(Code::NeedsConfirmation, cause),
                &worst,
                assessment,
            ));
        }
        self.tell_warnings(slug, assessment);
        if worst.action == Verdict::Prompt {
            self.confirm(call, assessment).await?;
        }
        Ok(())
    }

    fn tell_warnings(&self, slug: &str, assessment: &Assessment) {
        if let Some(fault) = &assessment.found.tampering {
            self.person.tell(&format!(
                "warning: {slug}: {fault}; it runs as it was installed"
            ));
        }
        for warning in &assessment.warnings {
            self.person.tell(&format!("warning: {slug}: {warning}"));
        }
        for notice in &assessment.grants.notices {
            self.person.tell(notice);
        }
    }

    async fn confirm(&self, call: &Call, assessment: &mut Assessment) -> Result<()> {
        let slug = &call.slug;
        let agreed = self.person.confirms_call(assessment).await;
        let answer = Decision::new(
            agreed.into(),
            "guard.user",
            if agreed { "confirmed" } else { "declined" },
        );
        self.record(
            "guard_confirmation",
            call,
            Some(assessment.found.trust),
            &answer,
            (),
        )
        .await?;
        if !agreed {
            return Err(Error::new(
                Code::PackageDenied,
                format!("{slug} was not run"),
            ));
        }
        assessment.decisions = vec![("guard_confirmation", answer)];
        if let Some(consent) = assessment.consent.take() {
            self.offer_to_remember(consent).await?;
        }
        Ok(())
    }

    async fn offer_to_remember(&self, consent: Consent) -> Result<()> {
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
        if !LIFETIMES.contains(&lifetime.as_str()) {
            return Ok(());
        }
        self.runner
            .state
            .on_own_thread(move |state| consent.give(state, &lifetime))
            .await
    }

    /// A burst waits for its turn. Past the longer limits, a call is denied.
    async fn count_against_rates(&self, call: &Call, assessment: &Assessment) -> Option<Decision> {
        let [burst, minute, hour] = assessment
            .settings
            .rates(&call.slug, assessment.found.metadata.agent().is_some());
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

    /// Asks the registry again about a package that it vouched for a week ago. Returns whether the
    /// stored word on it has changed.
    async fn renew_standing(&self, fingerprint: &str) -> bool {
        let state = &self.runner.state;
        let now = Timestamp::now();
        let stored = TrustStore::load(state)
            .ok()
            .and_then(|mut store| store.packages.remove(fingerprint));
        let Some(mut word) = stored else {
            return false;
        };
        if word.registry.is_none() || word.checked_at + STANDING_KEPT >= now {
            return false;
        }
        let registry = match Registry::configured(state) {
            Ok(registry) if Some(registry.name()) == word.registry => registry,
            _ => return false,
        };
        match tokio::time::timeout(STANDING_WITHIN, registry.standing(&word.slug)).await {
            Ok(Ok((level, _))) => {
                word.level = level;
                word.checked_at = now;
            }
            _ => word.checked_at = now - STANDING_KEPT + RETRY_AFTER,
        }
        let fingerprint = fingerprint.to_owned();
        let vouch = move |store: &mut TrustStore| {
            store.vouch(&fingerprint, word);
            Ok(())
        };
        state
            .on_own_thread(|state| TrustStore::update(state, vouch))
            .await
            .is_ok()
    }
}

/// Adds the fix for the `worst` objection, and the reasons of the others.
fn explained(error: Error, worst: &Decision, assessment: &Assessment) -> Error {
    let others = assessment
        .objections()
        .filter(|other| other.reason != worst.reason);
    Error {
        fix: worst.fix.clone(),
        ..error.details(others.map(|other| format!("also: {}", other.reason)))
    }
}

/// The outcome of a call that did not pass, as the SDK lays it out.
fn refusal(assessment: &Assessment, error: Error) -> Outcome {
    let source = assessment.worst().source;
    let is_by_guard = source.starts_with("guard") || source == "input_guard";
    let mut policy = assessment.policy();
    let mode = if source == "lock_integrity" {
        let mut integrity = Json::of(&assessment.found.seals);
        integrity.set("strict", Json::Bool(assessment.settings.strict));
        integrity.set("allowed", Json::Bool(false));
        integrity.set("reason", policy.get("reason").clone());
        policy = Json::object([("integrity", integrity)]);
        "integrity_denied"
    } else if error.code == Code::NeedsConfirmation && !is_by_guard {
        "policy_prompt"
    } else {
        "policy_denied"
    };
    Outcome {
        policy: Some(policy),
        ..Outcome::new(mode, Err(error))
    }
}
