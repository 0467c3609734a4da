//! Writes a turn's record: each call, its reply, its tools' results, its hosts, and the files while it waits.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use crate::broker::{Begun, CallNews, Ended, Hold};
use crate::egress::{self, Egress};
use crate::events::{Events, name_of};
use crate::net::mask::Mask;
use crate::record::{self, Call, Header, Host, Line, Reply, Returned, Summary, ToolCall, Writer};
use crate::sandbox::{Handle, Runner};
use crate::state::State;
use crate::turn::join::Workspace;
use crate::turn::plan::Plan;
use crate::turn::report::Report;
use crate::turn::session::{Session, pending_of_session};
use crate::workspace::steps::{Delta, Tracker};
use crate::workspace::{Pending, is_disk_full};

/// Tool calls that wait for their results. Past this, the oldest gets none.
const MAX_UNANSWERED: usize = 4096;

pub(super) struct Recorder {
    state: State,
    header: Header,
    mask: Mask,
    events: Events,
    started: Instant,
    /// It is made at the first call.
    writer: Option<Writer>,
    /// Why the recording has ended.
    failure: Option<String>,
    files: Files,
    egress: Arc<Egress>,
    egress_so_far: egress::Record,
    last_step: u64,
    /// Each has its id, its step and its place there.
    unanswered: VecDeque<(String, u64, usize)>,
    /// The hashes of the prompts since the last reply that had no error. A retry repeats one.
    prompts: HashSet<u64>,
    hasher: RandomState,
}

struct Files {
    sandbox: Handle,
    workspace: Workspace,
    tracker: Tracker,
    on_top_of: Option<Arc<Pending>>,
    session: Option<Arc<Session>>,
    conversation: Vec<String>,
}

impl Recorder {
    /// `None` for a turn that is not to be recorded.
    pub fn new(
        runner: &Runner,
        plan: &Plan,
        report: &Report,
        sandbox: Handle,
        workspace: Workspace,
    ) -> Option<Self> {
        let to_record = plan.to_record.as_ref()?;
        let grants = to_record.grants.clone();
        let mut env_values = grants
            .clone()
            .map(|grants| grants.env_values)
            .unwrap_or_default();
        env_values.retain(|_, value| !plan.mask.finds(value.as_bytes()));
        let directory = plan
            .policy
            .workspace
            .as_ref()
            .filter(|_| !plan.policy.read_only);
        let header = Header {
            version: record::VERSION,
            id: report.receipt.id.clone(),
            started_at: jiff::Timestamp::now(),
            agent: plan.policy.agent.clone(),
            prompt: to_record.prompt.clone(),
            directory: directory.map(|dir| dir.as_os_str().as_encoded_bytes().to_vec().into()),
            session: report.receipt.session.clone(),
            session_id: (plan.session.as_ref()).map(|session| session.record().id.clone()),
            policy: grants.map(|grants| grants.policy),
            env_values,
            engine: runner.engine.name.clone(),
        };
        Some(Self {
            state: runner.state.clone(),
            header,
            mask: plan.mask.clone(),
            events: plan.events.clone(),
            started: Instant::now(),
            writer: None,
            failure: None,
            files: Files {
                sandbox,
                workspace,
                tracker: Tracker::default(),
                on_top_of: plan.on_top_of.clone(),
                session: plan.session.clone(),
                conversation: to_record.conversation.clone(),
            },
            egress: Arc::clone(&plan.egress),
            egress_so_far: egress::Record::default(),
            last_step: 0,
            unanswered: VecDeque::new(),
            prompts: HashSet::new(),
            hasher: RandomState::new(),
        })
    }

    pub fn note(&mut self, news: Vec<CallNews>) {
        if self.failure.is_none()
            && !news.is_empty()
            && let Err(error) = self.write_news(news)
        {
            let failure = self.give_up(&error);
            self.events.warn(&failure);
        }
    }

    /// Also returns what the user should know.
    pub fn finish(mut self, has_sandbox: bool) -> (Option<Summary>, Vec<String>) {
        if self.failure.is_none()
            && self.writer.is_some()
            && let Err(error) = self.write_end(has_sandbox)
        {
            self.give_up(&error);
        }
        let warning = self.failure.map(|failure| format!("warning: {failure}"));
        (self.writer.map(Writer::finish), Vec::from_iter(warning))
    }

    fn give_up(&mut self, error: &io::Error) -> String {
        let cause = if is_disk_full(error) {
            "the disk is full, or the record has reached 1 GiB".into()
        } else {
            error.to_string()
        };
        let failure = format!("the recording ends at step {}, as {cause}", self.last_step);
        self.failure.insert(failure).clone()
    }

    fn elapsed_ms(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    fn write(&mut self, line: &Line) -> io::Result<()> {
        let writer = match &mut self.writer {
            Some(writer) => writer,
            None => {
                let writer = Writer::create(&self.state, &self.header, self.mask.clone())?;
                let writer = self.writer.insert(writer);
                if let Some(delta) = self.files.at_start(&self.state, writer)? {
                    writer.write(&Line::Start(delta))?;
                }
                writer
            }
        };
        writer.write(line)
    }

    fn write_news(&mut self, news: Vec<CallNews>) -> io::Result<()> {
        let first_step = self.last_step + 1;
        let mut holds = Vec::new();
        for item in news {
            match item {
                CallNews::Begun(begun) => holds.push(self.write_call(begun)?),
                CallNews::Ended(ended) => self.write_reply(*ended)?,
            }
        }
        if holds.is_empty() {
            return Ok(());
        }
        let delta = self.look()?;
        let is_late = holds.iter().any(Hold::is_over);
        drop(holds);
        if delta.is_empty() && !is_late {
            return Ok(());
        }
        self.write(&Line::Files {
            step: first_step,
            delta,
            is_late,
        })
    }

    fn write_call(&mut self, begun: Begun) -> io::Result<Hold> {
        for result in begun.results {
            let found = self.unanswered.iter().position(|(id, ..)| *id == result.id);
            if let Some((_, step, place)) = found.and_then(|found| self.unanswered.remove(found)) {
                self.write(&Line::Returned(Returned {
                    step,
                    place,
                    output: result.output,
                    is_error: result.is_error,
                }))?;
            }
        }
        // Hosts that come before the first call count as its own.
        if self.last_step > 0 {
            self.write_hosts()?;
        }
        let mut prompt = begun.prompt;
        if let Some(text) = &prompt
            && (!self.prompts.insert(self.hasher.hash_one(text)) || prompt == self.header.prompt)
        {
            prompt = None;
        }
        self.last_step = begun.number;
        self.write(&Line::Call(Call {
            step: begun.number,
            at_ms: self.elapsed_ms(),
            provider: begun.provider,
            model: begun.model,
            prompt,
        }))?;
        Ok(begun.hold)
    }

    fn write_reply(&mut self, ended: Ended) -> io::Result<()> {
        let Ended {
            number,
            said,
            spent,
            error,
        } = ended;
        let tool_calls = Vec::from_iter(said.calls.values().map(ToolCall::from));
        for (place, call) in tool_calls.iter().enumerate() {
            if self.unanswered.len() == MAX_UNANSWERED {
                self.unanswered.pop_front();
            }
            self.unanswered.push_back((call.id.clone(), number, place));
        }
        if error.is_none() {
            self.prompts.clear();
        }
        let inputs = [
            spent.input_tokens,
            spent.cache_read_tokens,
            spent.cache_write_tokens,
        ];
        self.write(&Line::Reply(Reply {
            step: number,
            at_ms: self.elapsed_ms(),
            text: said.text,
            reasoning: said.reasoning,
            tool_calls,
            input_tokens: inputs
                .into_iter()
                .try_fold(0, |sum: u64, count| sum.checked_add(count?)),
            output_tokens: spent.output_tokens,
            cost_usd: spent.cost_usd,
            error,
        }))
    }

    fn write_hosts(&mut self) -> io::Result<()> {
        let now = self.egress.record();
        let hosts = new_hosts(&self.egress_so_far, &now);
        self.egress_so_far = now;
        if hosts.is_empty() {
            return Ok(());
        }
        self.write(&Line::Hosts {
            step: self.last_step,
            hosts,
        })
    }

    fn look(&mut self) -> io::Result<Delta> {
        let Files {
            sandbox,
            workspace,
            tracker,
            ..
        } = &mut self.files;
        match &mut self.writer {
            Some(writer) if self.header.directory.is_some() => {
                workspace.look(sandbox, tracker, &mut writer.store)
            }
            _ => Ok(Delta::default()),
        }
    }

    fn write_end(&mut self, has_sandbox: bool) -> io::Result<()> {
        self.write_hosts()?;
        if !has_sandbox {
            return Ok(());
        }
        let at_ms = self.elapsed_ms();
        let delta = self.look()?;
        let mut conversation = Vec::new();
        if let Some(writer) = &mut self.writer
            && !self.files.conversation.is_empty()
        {
            let guest = self.files.sandbox.blocking_files(false);
            let guest = guest.map_err(io::Error::other)?;
            // Its last files matter more than a conversation that is too large, or gone.
            let saved = writer
                .store
                .save_home_files(&self.files.conversation, guest);
            conversation = saved.unwrap_or_default();
        }
        self.write(&Line::End {
            at_ms,
            delta,
            conversation,
        })
    }
}

impl Files {
    /// `None` unless the turn began with changes.
    fn at_start(&mut self, state: &State, writer: &mut Writer) -> io::Result<Option<Delta>> {
        let mut pending = self.on_top_of.take();
        if let Some(session) = self.session.take().filter(|_| pending.is_none()) {
            let record = session.record().clone();
            let mut all = pending_of_session(state, &record).map_err(io::Error::other)?;
            pending = all.pop().map(Arc::new);
        }
        let Some(pending) = pending else {
            return Ok(None);
        };
        self.tracker
            .begin_with(&pending, &mut writer.store)
            .map(Some)
    }
}

/// Those that were reached or denied between two records of a turn's egress.
fn new_hosts(earlier: &egress::Record, now: &egress::Record) -> Vec<Host> {
    let mut hosts = Vec::new();
    for reached in now
        .allowed
        .iter()
        .filter(|own| !earlier.allowed.contains(own))
    {
        hosts.push(Host {
            host: reached.host.to_string(),
            port: Some(reached.port),
            allowed: true,
            reason: None,
        });
    }
    for denied in &now.denied {
        if now.times_denied.get(denied) != earlier.times_denied.get(denied) {
            hosts.push(Host {
                host: denied.host.clone(),
                port: denied.port,
                allowed: false,
                reason: Some(name_of(denied.reason)),
            });
        }
    }
    hosts
}
