//! The steps of a turn that has been planned: from its container's start to what becomes of its changes.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::sync::mpsc;

use super::afterwards::{self, Afterwards, Job};
use super::container::{self, Facts, Ground, Shape, Started};
use super::plan::Plan;
use super::sessions::TurnEnd;
use super::setup::{self, Provided};
use super::supervise::Guest;
use super::{
    Control, Io, Report, blocking, images, next_stop, remote, rescue, sent, stdio, sweep, transfers,
};
use crate::engine::Engine;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Name, Policy};
use crate::state::lease::Lease;
use crate::state::{State, files};
use crate::workspace::{Destination, Pending, Review, Selection, Snapshot, Style};

/// A failure to write the output belongs in the receipt, but a slow reader must not hold that up.
const OUTPUT_SETTLES_WITHIN: Duration = Duration::from_millis(250);
const MAX_CHANGES: u64 = 2 << 30;

pub struct Turn<'a> {
    pub state: &'a State,
    pub lease: &'a Lease,
    pub plan: &'a Plan,
    pub report: &'a mut Report,
    /// False while the engine may hold something of this turn's.
    pub cleaned_up: bool,
    pub left: Option<Left>,
}

/// A container in which nothing runs any more, and which another process is to remove.
pub struct Left {
    job: Job,
    guest: Guest,
    as_spare: Option<Lease>,
}

impl Left {
    /// The wire is closed this late, since the engine's work would slow the receipt down.
    pub async fn hand_over(mut self, state: &State, own: Lease) {
        if self.job.delay_ms > 0 {
            self.guest.linger(self.job.delay_ms).await;
        }
        // If it can't be started, the engine still removes the container, and the next sweep the lease.
        let _ = self
            .job
            .hand_over(state, self.as_spare.as_ref().unwrap_or(&own));
        self.guest.close().await;
        if self.as_spare.is_some() {
            sweep::release(state, own);
        }
    }
}

async fn snapshot(state: &State, lease: &Lease, plan: &Plan) -> Result<Option<Snapshot>> {
    let Some(selection) = Selection::of(&plan.policy, state)? else {
        return Ok(None);
    };
    let (session, scratch, limit) = (
        plan.session.clone(),
        sweep::scratch_dir(state, &lease.turn)?,
        plan.policy.limits.disk_bytes,
    );
    let take = move || {
        let earlier = match session {
            Some(session) => session.earlier()?,
            None => sent::empty(&scratch)?,
        };
        Snapshot::take(&selection, &scratch, limit, Some(earlier))
    };
    blocking::run(take)
        .await
        .inspect(|_| tracing::debug!("snapshot taken"))
        .map(Some)
}

/// Where a turn's changes are stored. Temporary files go with `lease`.
pub(super) fn destination(
    state: &State,
    turn: &Name,
    lease: &Name,
    session: Option<Name>,
    policy: &Policy,
) -> Result<Destination> {
    Ok(Destination {
        place: Pending::place_for(state, turn),
        scratch: sweep::scratch_dir(state, lease)?,
        session,
        max_bytes: policy.limits.disk_bytes.min(MAX_CHANGES),
    })
}

fn as_file(state: &State, turn: &Name, content: &[u8]) -> Result<File> {
    let scratch = sweep::scratch_dir(state, turn)?;
    let write = || {
        let mut file = tempfile::tempfile_in(scratch)?;
        file.write_all(content)?;
        file.rewind().map(|()| file)
    };
    write().context(Code::StateFailed, || "cannot write a temporary file")
}

/// Returns its hash.
fn write_patch(state: &State, turn: &Name, path: &Path) -> Result<Option<String>> {
    let pending = Pending::of_turn(state, turn)?;
    let review = pending.as_ref().map(Review::of).transpose()?;
    let (scratch, mut hash) = (sweep::scratch_dir(state, turn)?, None);
    let write = |file: &mut File| {
        let mut patch = tempfile::tempfile_in(scratch)?;
        let written = review.map(|review| {
            review.write_diff(
                None,
                Style::Exact { with_binary: true },
                &mut BufWriter::new(&patch),
            )
        });
        written.transpose().map_err(io::Error::other)?;
        patch.rewind()?;
        files::copy_hashing(&mut patch, file).map(|(_, sha256)| hash = Some(sha256))
    };
    files::write_for_user(path, write).context(Code::OutputFailed, || {
        format!("cannot write `{}`", path.display())
    })?;
    Ok(hash)
}

impl Turn<'_> {
    /// Returns the pumps that may still be writing the command's output.
    pub async fn carry_out(
        &mut self,
        mut io: Io,
    ) -> Option<(stdio::Pumps, mpsc::Receiver<Control>)> {
        let engine = self.report.note(Engine::connect(self.state).await)?;
        let mut controls = io.take_controls();
        if let Some(prompt) = &self.plan.stdin {
            io.stdin = Some(
                self.report
                    .note(as_file(self.state, &self.lease.turn, prompt))?,
            );
            io.terminal = None;
        }
        if io.is_remote || self.plan.session.is_some() {
            controls = self
                .report
                .note(remote::listen(self.state, &self.lease.turn, controls))?;
        }
        let setup = self.plan.policy.setup.as_ref().map(|setup| {
            setup::provide(
                self.state,
                (&self.lease.turn, self.plan),
                setup,
                &io.stderr,
                &mut controls,
            )
        });
        let provided = self
            .report
            .note(OptionFuture::from(setup).await.transpose())?;
        let prepared = tokio::select! {
            prepared = self.prepare(&engine, provided) => prepared,
            signal = next_stop(&mut controls) => {
                self.report.interrupted_by = Some(signal);
                Err(Error::new(Code::Interrupted, "interrupted before the command started"))
            }
        };
        let Some((
            Started {
                id,
                mut guest,
                as_spare,
                ..
            },
            shape,
            snapshot,
        )) = self.report.note(prepared)
        else {
            if self.report.interrupted_by.is_some() && !self.cleaned_up {
                sweep::let_requests_land(self.lease).await;
            }
            self.cleaned_up = self.cleaned_up || engine.clean_up(&self.lease.turn).await.is_ok();
            if let Some(unused) = self
                .plan
                .session
                .as_ref()
                .map(|session| session.record().clone())
                .filter(|it| it.turns == 0)
            {
                let _ = engine.remove_session(&unused.id).await;
            }
            return None;
        };

        // A cluster answers at once, and removes the pod afterwards by itself.
        let afterwards = self
            .plan
            .extras
            .afterwards
            .filter(|_| engine.docker().is_some());
        let strays = afterwards
            .is_none()
            .then(|| sweep::stray_containers(self.state, &engine));
        let (mut pumps, _) = tokio::join!(
            self.run_command(&mut guest, snapshot, io, &mut controls),
            OptionFuture::from(strays)
        );
        let lease = as_spare.as_ref().unwrap_or(self.lease).turn.clone();
        if !self.report.lost_changes {
            rescue::settle(self.state, &lease);
        }
        let written = self.write_patch().await;
        self.report.note(written);
        // Only once the guest has said that no process of the command is left.
        let is_over = self.report.receipt.outcome.exit_code.is_some() && !self.report.lost_changes;
        if is_over && let Some(Afterwards(spares)) = afterwards {
            let delay_ms = afterwards::delay_ms(self.state, &shape);
            self.left = Some(Left {
                job: Job {
                    container: id,
                    shape,
                    spares,
                    lease,
                    delay_ms,
                },
                guest,
                as_spare,
            });
        } else {
            guest.close().await;
            self.explain_loss(&engine, &id).await;
            self.remove_container(&engine, &id, as_spare).await;
        }
        if let Some(pumps) = &mut pumps
            && let Ok(written) = tokio::time::timeout(OUTPUT_SETTLES_WITHIN, pumps.finish()).await
        {
            self.report.note(written);
        }
        if self.plan.handling.apply && self.report.asked_to_stop {
            self.report
                .notices
                .push("nothing was applied, since the turn was interrupted".into());
        } else if self.plan.handling.apply && self.report.exit_status() == 0 {
            let applied = self.apply().await;
            self.report.note(applied);
        }
        Some((pumps?, controls))
    }

    async fn explain_loss(&mut self, engine: &Engine, container: &str) {
        if let Some(lost) = self
            .report
            .errors
            .iter_mut()
            .find(|error| error.code == Code::GuestFailed)
            && let Some(cause) = engine.cause_of_loss(container).await
        {
            *lost = Error::new(lost.code, format!("the container failed: {cause}"))
                .fix("the turn was not run again; do that if it is safe to");
        }
    }

    /// Its wire is closed, which ends it. A failure here must not make the turn's work count as failed.
    async fn remove_container(
        &mut self,
        engine: &Engine,
        container: &str,
        as_spare: Option<Lease>,
    ) {
        // The lease is left too, so that the next command gathers the changes.
        if rescue::is_owed(self.state, &as_spare.as_ref().unwrap_or(self.lease).turn) {
            self.cleaned_up = false;
            return;
        }
        let removed = engine.remove_container(container).await;
        self.cleaned_up = removed.is_ok();
        if let Err(error) = removed {
            self.report
                .notices
                .push(format!("{error}; the next command tries again"));
        } else if let Some(spare) = as_spare {
            sweep::release(self.state, spare);
        }
    }

    /// Gets a container, and copies the files in.
    async fn prepare(
        &mut self,
        engine: &Engine,
        provided: Option<Provided>,
    ) -> Result<(Started, Shape, Option<Snapshot>)> {
        let (plan, mut facts) = (self.plan, Facts::default());
        let (image, session) = (
            images::pin_of(self.state, Some(&plan.image)),
            plan.session.as_ref().map(|it| it.record().id.clone()),
        );
        let shape = Shape {
            image: image?,
            limits: plan.policy.limits,
            boundary: plan.policy.boundary.clone(),
            tree: plan.extras.tree.clone(),
            session,
        };
        let (state, lease, cleaned_up) = (self.state, self.lease, &mut self.cleaned_up);
        let starting = async {
            if let Some(started) = container::from_spare(state, engine, &shape, &mut facts).await {
                return Ok(started);
            }
            let ground = Ground::check(state, engine, &plan.image, &shape, &mut facts).await?;
            OptionFuture::from(
                plan.session
                    .as_ref()
                    .map(|session| session.check_volumes(engine)),
            )
            .await
            .transpose()?;
            sweep::note_engine(state, lease, engine)?;
            *cleaned_up = false;
            ground.start(engine, lease, &shape, &mut facts).await
        };
        let (started, snapshot) = tokio::join!(starting, snapshot(state, lease, plan));
        self.report.receipt.place(&shape, facts);
        let (mut started, snapshot) = (started?, snapshot?);
        tracing::debug!(spare = started.as_spare.is_some(), "the container is ready");
        let was_refilled = started.was_refilled;
        self.report.notices.extend(was_refilled.then(|| {
            "the package's volume was gone or had changed, so it was filled again".into()
        }));
        if let Some(snapshot) = &snapshot {
            self.report.secrets_kept_out = snapshot
                .secrets_kept_out
                .iter()
                .map(ToString::to_string)
                .collect();
            self.report.held_back = snapshot.held_back.iter().map(ToString::to_string).collect();
            self.report.receipt.files_sent = Some(snapshot.files_sent());
        }
        let (key, built) = provided.map(|it| (it.key, it.deliveries)).unzip();
        let snapshot = started
            .guest
            .copy_in(snapshot, built.unwrap_or_default(), plan)
            .await?;

        let mut note = rescue::Note::new(state, &lease.turn, &shape, engine, &plan.policy);
        note.lease = started.as_spare.as_ref().unwrap_or(lease).turn.clone();
        note.session = self.report.receipt.session.clone();
        let gathers = snapshot.is_some() && !plan.policy.read_only;
        if gathers && let Some(spare) = &started.as_spare {
            sweep::note_engine(state, spare, engine)?;
        }
        if gathers && note.session.is_none() {
            started.guest.hold_files_for_rescue();
        }
        if !gathers && plan.session.is_none() {
            return Ok((started, shape, snapshot));
        }
        let (state, session) = (state.clone(), plan.session.clone());
        let conversation = plan.conversation;
        let remembering = blocking::run(move || {
            if let Some(session) = session {
                session.begin_turn(snapshot.as_ref(), key, conversation)?;
            }
            if gathers && let Some(snapshot) = &snapshot {
                note.leave(&state, snapshot)?;
            }
            Ok(snapshot)
        });
        Ok((started, shape, remembering.await?))
    }

    async fn run_command(
        &mut self,
        guest: &mut Guest,
        snapshot: Option<Snapshot>,
        io: Io,
        controls: &mut mpsc::Receiver<Control>,
    ) -> Option<stdio::Pumps> {
        let (plan, over) = (self.plan, tokio_util::sync::CancellationToken::new());
        let running = async { (guest.run(plan, io, controls).await, over.cancel()).0 };
        let calls = plan
            .connectors
            .as_ref()
            .map(|it| it.work(self.state, &self.lease.turn, plan, &over));
        let ((pumps, ended), notices) = tokio::join!(running, OptionFuture::from(calls));
        self.report.notices.extend(notices.into_iter().flatten());
        self.report.receipt.model = self.plan.governor.close().await;
        self.report.receipt.egress = self.plan.egress.record();
        self.report.receipt.approvals = self.plan.egress.asker.record();
        let (snapshot, mut gathered) = (snapshot.filter(|_| !self.plan.policy.read_only), None);
        let gathers = snapshot.is_some();
        let mut own_status = None;
        if let Some(ended) = self.report.note(ended) {
            if ended.limit.is_none() && ended.stopped_by.is_none() {
                own_status = Some(ended.status);
            }
            self.report.receipt.end(&ended);
            self.report.asked_to_stop = ended.stopped_by.is_some();
            self.report.note(ended.not_started.map_or(Ok(()), Err));
            let gathering =
                OptionFuture::from(snapshot.map(|snapshot| self.gather(guest, snapshot))).await;
            gathered = self.report.note(gathering.transpose()).flatten();
            let collected = self.collect(guest, ended.status).await;
            self.report.note(collected);
        }
        self.report.lost_changes = gathers && gathered.is_none();
        if let Some(session) = self.plan.session.clone() {
            let end = TurnEnd {
                turn: self.lease.turn.clone(),
                gathered,
                lost_changes: self.report.lost_changes,
                conversation: self.plan.conversation,
                own_status,
                called_a_model: self
                    .report
                    .receipt
                    .model
                    .calls
                    .is_some_and(|calls| calls > 0),
            };
            let saved = blocking::run(move || session.end_turn(&end)).await;
            let notice = self.report.note(saved).flatten();
            self.report.notices.extend(notice);
        }
        pumps
    }

    async fn gather(&mut self, guest: &mut Guest, snapshot: Snapshot) -> Result<Snapshot> {
        let (policy, turn) = (&self.plan.policy, &self.lease.turn);
        let Some(selection) = Selection::of(policy, self.state)? else {
            return Ok(snapshot);
        };
        let destination = destination(
            self.state,
            turn,
            turn,
            self.report.receipt.session.clone(),
            policy,
        )?;
        let (gathered, snapshot) = guest.gather(snapshot, selection, destination).await?;
        tracing::debug!("changes gathered");
        (self.report.receipt.changes.counts, self.report.gathered) = (gathered.counts, gathered);
        Ok(snapshot)
    }

    /// Outputs come out however the command ended, since a report matters most after a failure.
    async fn collect(&mut self, guest: &mut Guest, status: u8) -> Result<()> {
        const STEP: &str = "cannot copy the results out";
        if status == 0 && !self.plan.extras.collections.is_empty() {
            let extras = Arc::clone(&self.plan.extras);
            let collect = move |files: &mut blocking::BlockingStream| {
                extras
                    .collections
                    .iter()
                    .try_for_each(|it| it.collect(&mut *files))
            };
            guest.with_files(STEP, collect).await?;
        }
        for output in &self.plan.policy.copying.outputs {
            let scratch = sweep::scratch_dir(self.state, &self.lease.turn)?;
            let collection =
                transfers::collection_for(output, &scratch, self.plan.policy.limits.disk_bytes)?;
            let collection = guest
                .with_files(STEP, move |files| {
                    collection.collect(files).map(|()| collection)
                })
                .await?;
            let guarded = self
                .plan
                .policy
                .workspace
                .as_deref()
                .filter(|_| !self.plan.handling.applies_sensitive);
            let (output, guarded) = (output.clone(), guarded.map(Path::to_owned));
            match blocking::run(move || {
                transfers::write_out(&output, &collection, guarded.as_deref())
            })
            .await
            {
                Ok(path) => self.report.outputs.push(path),
                Err(error) if status != 0 => self.report.notices.push(error.message),
                failed => drop(self.report.note(failed)),
            }
        }
        Ok(())
    }

    async fn write_patch(&mut self) -> Result<()> {
        let has_result =
            self.report.receipt.outcome.exit_code.is_some() && !self.report.lost_changes;
        let Some(path) = self.plan.handling.patch.clone().filter(|_| has_result) else {
            return Ok(());
        };
        let (state, turn) = (self.state.clone(), self.lease.turn.clone());
        if self.report.gathered.over_limit.count > 0 {
            return Err(Error::new(
                Code::OutputFailed,
                "no patch was written, since some changes were left out",
            )
            .fix(format!("`agentnode diff --binary {turn}` prints the rest")));
        }
        // A long diff must not hold up the heartbeats of a batch's other turns.
        self.report.receipt.changes.patch_sha256 =
            blocking::run(move || write_patch(&state, &turn, &path)).await?;
        Ok(())
    }

    async fn apply(&mut self) -> Result<()> {
        let turn = self.lease.turn.clone();
        if self.report.gathered.over_limit.count > 0 {
            return Err(Error::new(
                Code::ApplyFailed,
                "nothing was applied, since some changes were left out",
            )
            .fix(format!("review the rest with `agentnode diff {turn}`")));
        }
        let Some(pending) = Pending::of_turn(self.state, &turn)? else {
            return Ok(());
        };
        let (state, applies_sensitive) = (self.state.clone(), self.plan.handling.applies_sensitive);
        let applying = blocking::run(move || {
            let review = Review::of(&pending)?;
            if !applies_sensitive {
                review.refuse_sensitive()?;
            }
            super::applying::apply(&state, &review)
        });
        let merged = applying.await?.merged;
        self.report.notices.extend(
            merged
                .iter()
                .map(|path| format!("merged with your own edit: {path}")),
        );
        self.report.receipt.changes.applied = true;
        Ok(())
    }
}
