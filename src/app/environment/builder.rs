//! Gives each stage of a build a turn of its own: root, a writable root, and only the hosts that the build may reach.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::context::{BuildContext, plain};
use super::recipe::Recipe;
use super::stage::Building;
use super::steps::{Action, Copy, Source, Stage};
use crate::app::{grants, own_turns, presets};
use crate::blocking;
use crate::engine::Engine;
use crate::error::{Code, Context, Error, Result};
use crate::policy::network::{Host, Pattern};
use crate::policy::{Granted, ImageChoice, Layer, Limits, Name, Pin, Policy, Preset, Text};
use crate::sandbox::{Command, Control, Handle, Runner, image};
use crate::terminal::Output;
use crate::turn::{Io, Main, Recording, Request};
use crate::wire::bundle::Collection;
use crate::wire::message::HOME;

const USUAL_HOSTS: &str = "@apt";
/// apt reads no variable that names certificates.
const APT_SETTINGS: &str = ".agentnode/apt.conf";

pub struct Builder<'a> {
    pub runner: &'a Runner,
    pub engine: &'a Engine,
    pub parent: Option<&'a Name>,
    pub of_turn: &'a Granted,
    /// The hosts that it may reach. `None` is the usual ones.
    pub allow: Option<Vec<String>>,
    pub context: &'a Arc<BuildContext>,
    pub output: &'a Output,
}

impl Builder<'_> {
    pub async fn build(
        &self,
        recipe: &Recipe,
        controls: &mut mpsc::Receiver<Control>,
    ) -> Result<Pin> {
        let mut images = Vec::new();
        let built = async {
            for stage in &recipe.stages {
                images.push(self.build_stage(stage, &images, controls).await?);
            }
            images
                .pop()
                .ok_or_else(|| Error::new(Code::BuildFailed, "the Dockerfile has no stage"))
        };
        let built = built.await;
        for image in images.iter().rev() {
            self.engine.forget_committed(image).await;
        }
        built
    }

    async fn build_stage(
        &self,
        stage: &Stage,
        earlier: &[Pin],
        controls: &mut mpsc::Receiver<Control>,
    ) -> Result<Pin> {
        let image_of = |source: &Source| match source {
            Source::Image(pin) => pin.clone(),
            Source::Stage(place) => earlier[*place].clone(),
        };
        let mut fetched = BTreeMap::new();
        for (place, step) in stage.steps.iter().enumerate() {
            if let Action::Copy(Copy {
                from: Some(source),
                sources,
                ..
            }) = &step.action
            {
                fetched.insert(
                    place,
                    self.fetch(&image_of(source), sources, controls).await?,
                );
            }
        }
        let base = image_of(&stage.from);
        let (_, described) = image::find(
            &self.runner.state,
            self.engine,
            &ImageChoice::Pinned(base.clone()),
        )
        .await?;
        let request = self.request(&base, self.hosts(&base).await?).await?;
        let work = async |sandbox: Handle, command: Command| {
            let mut building = Building::new(
                sandbox.clone(),
                command,
                described,
                self.context,
                self.output,
            );
            for (place, step) in stage.steps.iter().enumerate() {
                building.carry_out(step, fetched.remove(&place)).await?;
            }
            self.output.note("making an image of it");
            self.engine
                .commit(
                    &sandbox.container,
                    &building.config,
                    &Vec::from_iter(building.env),
                )
                .await
        };
        self.in_turn(request, work, controls).await
    }

    /// The files of another image, for `COPY --from`.
    async fn fetch(
        &self,
        image: &Pin,
        sources: &[String],
        controls: &mut mpsc::Receiver<Control>,
    ) -> Result<File> {
        let step = || format!("cannot copy {} from another stage", sources.join(", "));
        let into =
            tempfile::tempfile_in(self.runner.state.root()).context(Code::StateFailed, step)?;
        let mut collection = Collection::new("/".into(), into, self.of_turn.limits.disk_bytes);
        let before_globs = |source: &String| {
            plain(source)
                .split('/')
                .take_while(|part| !part.contains(['*', '?', '[']))
                .collect::<Vec<_>>()
                .join("/")
        };
        let mut tops: Vec<_> = sources.iter().map(before_globs).collect();
        if tops.iter().any(String::is_empty) {
            return Err(Error::new(
                Code::BuildFailed,
                format!("{}: that is its whole root", step()),
            )
            .fix("name the directories"));
        }
        tops.sort();
        tops.dedup_by(|later, earlier| std::path::Path::new(later).starts_with(earlier));
        collection.only = tops.into_iter().map(Into::into).collect();
        let work = async |sandbox: Handle, _| {
            let files = sandbox.blocking_files(false)?;
            let failure = step();
            blocking::run(move || {
                collection
                    .collect(files)
                    .map(|()| collection.into)
                    .context(Code::BuildFailed, || failure)
            })
            .await
        };
        self.in_turn(self.request(image, Vec::new()).await?, work, controls)
            .await
    }

    /// `@apt` is the host's own sources. An image has others, which are taken on its word, and so must be public.
    async fn hosts(&self, image: &Pin) -> Result<Vec<String>> {
        let mut hosts = self.allow.clone().unwrap_or(vec![USUAL_HOSTS.into()]);
        if !hosts
            .iter()
            .any(|grant| grant.eq_ignore_ascii_case(USUAL_HOSTS))
        {
            return Ok(hosts);
        }
        let apt = &Preset::all()["apt"];
        let printed = presets::ask_in_image(
            self.runner,
            &self.of_turn.in_image(image.clone()),
            &apt.ask[0],
        )
        .await;
        for url in apt.indexes_in(&printed.unwrap_or_default()) {
            if let Some(Ok(host)) = url.host_str().map(Host::parse)
                && let Some(port) = url.port_or_known_default()
                && host.looks_public()
            {
                hosts.push(Pattern::exact(host, port).to_string());
            }
        }
        Ok(hosts)
    }

    /// It has the turn's limits and denials, and no model, secret, variable or workspace.
    async fn request(&self, image: &Pin, hosts: Vec<String>) -> Result<Request> {
        let of_turn = self.of_turn;
        let mut layer = Layer {
            image: Some(Text(ImageChoice::Pinned(image.clone()))),
            ..Layer::default()
        };
        layer.network.allow = Some(hosts.iter().map(Text::parse).collect::<Result<_>>()?);
        let as_build = |policy: &mut Policy| {
            // A ceiling that names an agent takes this for a step of that agent's.
            policy.agent = of_turn.agent.clone();
            policy.is_build = true;
            policy.network.deny = of_turn.network.deny.clone();
            policy.network.resolve = of_turn.network.resolve.clone();
            // A short limit for the turn must not cut a long build off.
            let timeout_ms = of_turn
                .limits
                .timeout_ms
                .and(policy.limits.timeout_ms.max(of_turn.limits.timeout_ms));
            policy.limits = Limits {
                timeout_ms,
                ..of_turn.limits
            };
        };
        let mut request =
            Request::new(grants::resolve_layer(self.runner, layer, false, &as_build).await?);
        request.main = Main::Nothing;
        request
            .contents
            .env
            .push(("APT_CONFIG".into(), format!("{HOME}/{APT_SETTINGS}")));
        let mut settings = format!("Acquire::https::CaInfo \"{HOME}/.agentnode/ca.pem\";\n");
        if self.engine.capabilities().has_one_user {
            // apt checks that its change of user worked.
            settings += "APT::Sandbox::User \"root\";\n";
        }
        request
            .contents
            .home_files
            .push((APT_SETTINGS.into(), settings.into()));
        Ok(request)
    }

    async fn in_turn<T>(
        &self,
        request: Request,
        work: impl AsyncFnOnce(Handle, Command) -> Result<T>,
        controls: &mut mpsc::Receiver<Control>,
    ) -> Result<T> {
        let (orders, own_controls) = mpsc::channel(1);
        let (on_handle, handle) = oneshot::channel();
        let mut io = Io::default().controlled_by(own_controls);
        io.on_handle = Some(on_handle);
        let recording = Recording {
            parent: self.parent.cloned(),
            ..Recording::default()
        };
        let working = async {
            let started = async {
                let (sandbox, command) = handle
                    .await
                    .context(Code::BuildFailed, || "the build never started")?;
                work(sandbox, command).await
            };
            let done = own_turns::unless_stopped(started, controls).await.flatten();
            let _ = orders.try_send(Control::Stop);
            done
        };
        let (report, done) = tokio::join!(
            Box::pin(own_turns::run(self.runner, recording, Ok(request), io)),
            Box::pin(working)
        );
        let error = match done {
            Err(error) if error.code != Code::Interrupted => error,
            done => return done,
        };
        report.as_result()?;
        if report.receipt.outcome.limit.is_some() {
            return Err(Error::new(
                Code::BuildFailed,
                format!("the build {}", report.receipt.ending()),
            )
            .fix("raise that limit, which the build shares with the turn"));
        }
        let denials = own_turns::denials_of(&report.receipt);
        Err(if denials.is_empty() {
            error
        } else {
            error
                .details(denials)
                .fix("add the hosts that it needs to `allow` under [environment]; a private one also needs `resolve` under [network]")
        })
    }
}
