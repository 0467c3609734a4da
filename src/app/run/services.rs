//! A turn's services. Each is a turn of its own, which is granted nothing, and to one port of which a relay leads.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::service_log::ServiceLog;
use crate::app::own_turns;
use crate::clock;
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Name, Policy, ServiceTable, Text};
use crate::sandbox::relay::Relay;
use crate::sandbox::{Command, Control, ExecOptions, Handle, Runner, Spawned, image};
use crate::state::pins::{self, ImageConfig};
use crate::turn::{Grants, Io, Plan, Recording, Report, Request};

const READY_WITHIN: Duration = Duration::from_secs(60);
const ASKED_EVERY: Duration = Duration::from_millis(50);
const ONE_CHECK_WITHIN: Duration = Duration::from_secs(10);

pub struct Services(Vec<(String, Arc<Relay>)>);

struct Service<'a> {
    runner: &'a Runner,
    parent: &'a Name,
    plan: &'a Plan,
    name: String,
    table: &'a ServiceTable,
    relay: Arc<Relay>,
}

impl Services {
    /// Also returns the relays, for the turn's request.
    pub fn of(policy: &Policy) -> (Self, Vec<(String, Arc<Relay>)>) {
        let mut relays = Vec::new();
        for (name, table) in &policy.services {
            let relay = Relay {
                port: table.port.get(),
                to: OnceLock::new(),
            };
            relays.push((name.clone(), Arc::new(relay)));
        }
        (Self(relays.clone()), relays)
    }

    /// The first future runs them until `stop`, and gives what to tell the user. The second ends when all are
    /// ready, or one can't be.
    pub fn start<'a>(
        self,
        runner: &'a Runner,
        parent: &'a Name,
        plan: &'a Plan,
        stop: CancellationToken,
    ) -> (
        impl Future<Output = Vec<String>> + 'a,
        impl Future<Output = Result<()>> + use<>,
    ) {
        let mut lives = Vec::new();
        let mut answers = Vec::new();
        for (name, relay) in self.0 {
            let (ready, answer) = oneshot::channel();
            let table = &plan.policy.services[&name];
            lives.push(
                Service {
                    runner,
                    parent,
                    plan,
                    name,
                    table,
                    relay,
                }
                .live(ready, stop.clone()),
            );
            answers.push(async {
                answer
                    .await
                    .context(Code::ServiceFailed, || "a service never started")?
            });
        }
        (async { join_all(lives).await.concat() }, async {
            try_join_all(answers).await.map(drop)
        })
    }
}

impl Service<'_> {
    async fn live(
        self,
        ready: oneshot::Sender<Result<()>>,
        stop: CancellationToken,
    ) -> Vec<String> {
        let (request, log, io) = match self.prepare().await {
            Ok(prepared) => prepared,
            Err(error) => {
                let _ = ready.send(Err(self.about(error)));
                return Vec::new();
            }
        };
        let (orders, controls) = mpsc::channel(1);
        let (on_handle, handle) = oneshot::channel();
        let mut io = io.controlled_by(controls);
        io.on_handle = Some(on_handle);
        let recording = Recording {
            parent: Some(self.parent.clone()),
            ..Recording::default()
        };
        let mut running = Box::pin(own_turns::run(self.runner, recording, Ok(request), io));
        tokio::select! {
            biased;
            report = &mut running => {
                let _ = ready.send(Err(self.ended_early(&report, &log)));
                return Vec::new();
            }
            waited = self.until_ready(handle) => drop(ready.send(waited.map_err(|error| error.details(log.last_lines())))),
            () = stop.cancelled() => {}
        }
        tokio::select! {
            report = &mut running => return self.tell_of_end(&report, &log),
            () = stop.cancelled() => {}
        }
        // What a session keeps must be left in order.
        let _ = orders.try_send(if self.plan.session.is_some() {
            Control::Stop
        } else {
            Control::Kill
        });
        running.await;
        Vec::new()
    }

    async fn prepare(&self) -> Result<(Request, ServiceLog, Io)> {
        let dir = self.runner.state.scratch_dir(self.parent)?;
        let (log, io) = ServiceLog::open(&dir, &self.name)
            .context(Code::StateFailed, || "cannot make a file for its output")?;
        Ok((self.request().await?, log, io))
    }

    async fn request(&self) -> Result<Request> {
        let table = self.table;
        let config = self.image_config().await?;
        let words = if table.command.is_empty() {
            &config.command
        } else {
            &table.command
        };
        let argv = [config.entrypoint.as_slice(), words].concat();
        if argv.is_empty() {
            return Err(Error::new(
                Code::ServiceFailed,
                "its image names no command, or this engine can't tell which",
            )
            .fix("give it a `command`"));
        }
        let declared = || {
            config
                .volumes
                .iter()
                .filter_map(|dir| Text::parse(dir).ok())
                .collect()
        };
        let writable = table.writable.clone().unwrap_or_else(declared);
        let mut request = Request::for_command(
            Grants::new(self.plan.policy.for_service(&self.name, table, &writable)?),
            argv,
        );
        request.extra_env = table
            .env
            .iter()
            .map(|(name, value)| (name.0.0.clone(), value.0.0.clone().into()))
            .collect();
        request.cwd = Some(config.workdir).filter(|dir| dir.starts_with('/'));
        request.models.keys = self.plan.models.keys.clone();
        if let Some(session) = &self.plan.session {
            request.contents.kept_as = Some(session.record().id_for_service(&self.name)?);
        }
        Ok(request)
    }

    /// A cluster can't describe an image, so there the pin's own record is used.
    async fn image_config(&self) -> Result<ImageConfig> {
        let state = &self.runner.state;
        let runner = match self.plan.session {
            Some(_) => self.runner.clone(),
            None => self
                .runner
                .for_images(&[image::pin_of(state, Some(&self.table.image.0))?]),
        };
        let (pin, image) =
            image::find(state, &runner.connect().await?, &self.table.image.0).await?;
        let recorded = pins::load(state)?
            .into_values()
            .filter(|pinned| pinned.image == pin)
            .find_map(|pinned| pinned.config);
        Ok(image.config.or(recorded).unwrap_or_default())
    }

    async fn until_ready(&self, handle: oneshot::Receiver<(Handle, Command)>) -> Result<()> {
        // If it never starts, its report says why.
        let Ok((handle, mut check)) = handle.await else {
            return std::future::pending().await;
        };
        let _ = self.relay.to.set(handle.clone());
        check.argv = self.table.ready.iter().map(Into::into).collect();
        let limit = match &self.table.ready_within {
            Some(limit) => limit.0.0.map_or(Duration::MAX, Duration::from_millis),
            None => READY_WITHIN,
        };
        let mut lacking = format!("nothing listens on its port {}", self.relay.port);
        let waiting = async {
            while handle.dial(self.relay.port).await.is_err() {
                tokio::time::sleep(ASKED_EVERY).await;
            }
            lacking = "its `ready` command keeps failing".into();
            while !check.argv.is_empty()
                && !succeeds(&handle, &check)
                    .await
                    .map_err(|error| self.about(error))?
            {
                tokio::time::sleep(ASKED_EVERY * 4).await;
            }
            Ok(())
        };
        clock::timeout(limit, waiting).await.unwrap_or_else(|_| {
            let cause = format!(
                "the service `{}` was not ready in {} s: {lacking}",
                self.name,
                limit.as_secs_f64()
            );
            Err(Error::new(Code::ServiceFailed, cause)
                .fix("check its `port` and `ready`, or raise `ready_within`"))
        })
    }

    fn about(&self, mut error: Error) -> Error {
        if error.code == Code::CommandNotFound {
            error = error.fix("correct its `command` or its `image`");
        }
        Error {
            message: format!("the service `{}` can't start: {error}", self.name),
            ..error
        }
    }

    fn ended_early(&self, report: &Report, log: &ServiceLog) -> Error {
        if let Err(error) = report.as_result() {
            return self.about(error);
        }
        let cause = format!(
            "the service `{}` {} before it was ready",
            self.name,
            report.receipt.ending()
        );
        Error::new(Code::ServiceFailed, cause)
            .details(log.last_lines())
            .fix("check its `command` and `env`; it runs as uid 1000, and can write only in `writable`, its home and /tmp")
    }

    fn tell_of_end(&self, report: &Report, log: &ServiceLog) -> Vec<String> {
        let ending = report.errors.first().map_or_else(
            || report.receipt.ending(),
            |error| format!("failed ({error})"),
        );
        let news = format!("the service `{}` {ending} while the turn ran", self.name);
        let _ = self.plan.news.send(news.clone());
        let lines = log
            .last_lines()
            .into_iter()
            .map(|line| format!("{}: {line}", self.name));
        [news].into_iter().chain(lines).collect()
    }
}

/// An error means that it never could.
async fn succeeds(service: &Handle, check: &Command) -> Result<bool> {
    match service.exec(check, ExecOptions::default()).await {
        Ok(Spawned::Started((mut joined, _streams))) => Ok(matches!(
            clock::timeout(ONE_CHECK_WITHIN, joined.wait()).await,
            Ok(Ok(0))
        )),
        Ok(Spawned::NotStarted { cause, .. }) if cause.code == Code::CommandNotFound => {
            Err(Error {
                code: Code::ServiceFailed,
                ..cause.fix("correct its `ready`")
            })
        }
        // It may have just ended, and then its report says more.
        _ => Ok(false),
    }
}
