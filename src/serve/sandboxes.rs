//! The life of a sandbox: a turn on a thread of its own, until it is killed or its time is up.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::StatusCode;
use jiff::Timestamp;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::filesystem::Watchers;
use super::inside::Inside;
use super::interpreter::Contexts;
use super::processes::Processes;
use super::rate::Rate;
use super::reply::{Answer, Fault};
use super::secret::Secret;
use super::templates::{self, Order, Terms};
use super::{Server, lock};
use crate::app;
use crate::blocking;
use crate::events::name_of;
use crate::policy::{Layer, Name};
use crate::sandbox::{Control, Runner};
use crate::terminal::Output;
use crate::turn::join::Client;
use crate::turn::{Io, Recording, Report};

/// More would only slow each other, until the engine's answers came too late.
const STARTING_AT_ONCE: usize = 16;

pub struct Sandbox {
    pub inside: Arc<Inside>,
    pub order: Order,
    pub terms: Terms,
    pub access_token: Secret,
    pub traffic_token: Secret,
    /// The client's name for its request, which it may send again.
    pub idempotency_key: Option<String>,
    pub started_at: Timestamp,
    pub ends_at: watch::Sender<Timestamp>,
    pub rate: Rate,
    /// Apart, so that visitors can't lock its owner out.
    pub rate_of_ports: Rate,
    pub processes: Arc<Processes>,
    pub watchers: Watchers,
    pub contexts: Contexts,
    stopping: CancellationToken,
    ended: CancellationToken,
}

pub struct Sandboxes {
    live: Mutex<BTreeMap<String, Arc<Sandbox>>>,
    /// One for each that starts, runs or ends.
    places: Arc<Semaphore>,
    starting: Semaphore,
    lives: TaskTracker,
    stopping: CancellationToken,
}

/// All that is known of a sandbox before its turn.
struct Birth {
    id: Name,
    template: Layer,
    bound: Layer,
    order: Order,
    idempotency_key: Option<String>,
    tokens: [Secret; 2],
}

impl Sandbox {
    pub fn id(&self) -> &str {
        self.inside.client.turn.as_str()
    }

    /// Returns once nothing of it is left.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.ended.cancelled().await;
    }

    async fn time_up(&self) {
        let mut ends_at = self.ends_at.subscribe();
        loop {
            let left = Timestamp::now().duration_until(*ends_at.borrow_and_update());
            let left = Duration::try_from(left).unwrap_or_default();
            if tokio::time::timeout(left, ends_at.changed()).await.is_err() {
                return;
            }
        }
    }
}

impl Sandboxes {
    pub fn new(most: usize) -> Self {
        let lives = TaskTracker::new();
        // So that `wait` returns whenever there is none.
        lives.close();
        Self {
            live: Mutex::default(),
            places: Arc::new(Semaphore::new(most)),
            starting: Semaphore::new(STARTING_AT_ONCE),
            lives,
            stopping: CancellationToken::new(),
        }
    }

    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        lock(&self.live).values().cloned().collect()
    }

    pub fn named(&self, id: &str) -> Option<Arc<Sandbox>> {
        lock(&self.live).get(id).cloned()
    }

    pub fn find(&self, is_it: impl Fn(&Sandbox) -> bool) -> Option<Arc<Sandbox>> {
        lock(&self.live).values().find(|one| is_it(one)).cloned()
    }

    pub fn stop_all(&self) {
        self.stopping.cancel();
    }

    pub async fn all_ended(&self) {
        self.lives.wait().await;
    }
}

/// If the caller stops waiting, the sandbox is ended.
pub async fn start(
    server: &Arc<Server>,
    order: Order,
    idempotency_key: Option<String>,
) -> Answer<Arc<Sandbox>> {
    let sandboxes = &server.sandboxes;
    let birth = Birth {
        // Whoever knows it can reach the public ports, so it can't be guessed.
        id: Name::parse(Secret::random()?.expose())?,
        template: order.layer(&server.runner.state, &server.settings.templates)?,
        bound: order.bound()?,
        order,
        idempotency_key,
        tokens: [Secret::random()?, Secret::random()?],
    };
    if server.draining.is_cancelled() {
        return Err(Fault::draining());
    }
    let place = Arc::clone(&sandboxes.places).try_acquire_owned();
    let place = place.map_err(|_| {
        let cause = format!(
            "the server has its most, {} sandboxes; kill one, or raise its `--max-sandboxes`",
            server.settings.max_sandboxes
        );
        Fault::final_one(StatusCode::TOO_MANY_REQUESTS, cause)
    })?;
    let (ready, answer) = oneshot::channel();
    let server = Arc::clone(server);
    sandboxes.lives.spawn(async move {
        let ended = CancellationToken::new();
        let _on_any_end = ended.clone().drop_guard();
        live(&server, birth, ready, ended).await;
        // Before a `kill` returns, so that its caller can make another.
        drop(place);
    });
    answer.await.unwrap_or_else(|_| Err(Fault::draining()))
}

async fn live(
    server: &Server,
    birth: Birth,
    mut ready: oneshot::Sender<Answer<Arc<Sandbox>>>,
    ended: CancellationToken,
) {
    let (sandboxes, tell) = (&server.sandboxes, server.settings.tell);
    let asked_at = Instant::now();
    let starting = sandboxes.starting.acquire().await;
    if ready.is_closed() || sandboxes.stopping.is_cancelled() {
        return;
    }
    let (orders, controls) = mpsc::channel(1);
    let (started, on_start) = oneshot::channel();
    let (runner, id) = (server.runner.clone(), birth.id.clone());
    let (template, bound) = (birth.template, birth.bound);
    let turn =
        blocking::run_apart(move || run_turn(runner, id, template, bound, started, controls));
    tokio::pin!(turn);
    let terms = tokio::select! {
        terms = on_start => terms.ok(),
        () = ready.closed() => None,
        () = sandboxes.stopping.cancelled() => None,
    };
    drop(starting);
    let Some(terms) = terms else {
        let _ = orders.try_send(Control::Kill);
        if let Err(error) = turn.await.and_then(|report| report.as_result()) {
            server.metrics.count_failure();
            tell(&format!("sandbox {} did not start: {error}", birth.id));
            let _ = ready.send(Err(error.into()));
        }
        return;
    };

    let [access_token, traffic_token] = birth.tokens;
    let started_at = Timestamp::now();
    let sandbox = Arc::new(Sandbox {
        inside: Arc::new(Inside {
            client: Client {
                state: server.runner.state.clone(),
                turn: birth.id,
                tell,
            },
            variables: birth.order.env_vars.clone(),
        }),
        ends_at: watch::Sender::new(terms.first_end(&birth.order, started_at)),
        order: birth.order,
        terms,
        access_token,
        traffic_token,
        idempotency_key: birth.idempotency_key,
        started_at,
        rate: Rate::new(server.settings.max_rate),
        rate_of_ports: Rate::new(server.settings.max_rate),
        processes: Arc::default(),
        watchers: Watchers::default(),
        contexts: Contexts::default(),
        stopping: sandboxes.stopping.child_token(),
        ended,
    });
    let id = sandbox.id();
    lock(&sandboxes.live).insert(id.into(), Arc::clone(&sandbox));
    server.metrics.count_start(asked_at.elapsed());
    tell(&format!(
        "sandbox {id} started, from {}",
        sandbox.order.template()
    ));
    if ready.send(Ok(Arc::clone(&sandbox))).is_err() {
        sandbox.stopping.cancel();
    }
    let (report, why) = tokio::select! {
        report = &mut turn => (Some(report), "stopped"),
        () = sandbox.stopping.cancelled() => (None, "killed"),
        () = sandbox.time_up() => (None, "timeout"),
    };
    lock(&sandboxes.live).remove(id);
    let report = match report {
        Some(report) => report,
        None => {
            let _ = orders.try_send(Control::Stop);
            turn.await
        }
    };
    let limit = report.as_ref().ok().and_then(|it| it.receipt.outcome.limit);
    let why = limit.map_or(why.into(), |limit| format!("{}_limit", name_of(limit)));
    match report.and_then(|report| report.as_result()) {
        Ok(()) => tell(&format!("sandbox {id} ended: {why}")),
        Err(error) => tell(&format!("sandbox {id} ended: {why}; {error}")),
    }
    server.metrics.count_end(why);
}

async fn run_turn(
    runner: Runner,
    id: Name,
    template: Layer,
    bound: Layer,
    started: oneshot::Sender<Terms>,
    controls: mpsc::Receiver<Control>,
) -> Report {
    // An environment's build and a setup step are the operator's to see.
    let mut io = Io::detached(Output::default(), Output::to(std::io::stderr()));
    let request = match templates::request(&runner, template, &bound).await {
        Ok((request, terms)) => {
            io.on_start = Some(Box::new(move || drop(started.send(terms))));
            Ok(request)
        }
        Err(error) => Err(error),
    };
    let recording = Recording {
        id: Some(id.to_string()),
        ..Recording::default()
    };
    app::run::run(&runner, recording, request, io.controlled_by(controls)).await
}
