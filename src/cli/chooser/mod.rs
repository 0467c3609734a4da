//! Bare `agentnode` on a terminal: builds a turn step by step, then runs it or saves it as a
//! profile.
//!
//! The answers become options of `run`, and are checked as those are. Start reading at [`run`].

mod widgets;

use std::io;
use std::path::PathBuf;

use super::{INTERRUPTED, console, run};
use crate::app::shim;
use crate::error::{Code, Context, Result};
use crate::policy::{self, Preset};
use crate::sandbox::Runner;
use crate::state::{agents, policies};
use widgets::Move;

#[derive(Clone, Copy)]
enum Step {
    Start,
    Agent,
    Directory,
    Network,
    Budget,
    Review,
    Name,
}

struct Profile {
    name: String,
    has_agent: bool,
}

/// The places of the last question's answers.
const RUN_IT: usize = 0;
const SAVE_IT: usize = 1;

struct Chooser<'a> {
    runner: &'a Runner,
    agents: Vec<String>,
    profiles: Vec<Profile>,
    labels: Vec<String>,
    /// Among the agents and then the profiles.
    start: usize,
    agent: usize,
    directory: String,
    presets: Vec<(String, bool)>,
    budget: String,
    action: usize,
    name: String,
}

pub async fn run(runner: &Runner) -> Result<u8> {
    let mut chooser = Chooser::new(runner);
    console::say(
        "arrows choose, Enter goes on, Escape goes back; `agentnode --help` lists the commands",
    );
    let mut path = vec![Step::Start];
    while let Some(&step) = path.last() {
        match chooser
            .ask(step)
            .context(Code::OutputFailed, || "cannot use the terminal")?
        {
            Move::Quit => return Ok(INTERRUPTED),
            Move::Back => drop(path.pop()),
            Move::Forward => match chooser.after(step).await {
                Ok(Some(next)) => path.push(next),
                Ok(None) if chooser.action == RUN_IT => {
                    let words: Vec<_> = chooser
                        .words()
                        .iter()
                        .map(|word| shim::quoted(word))
                        .collect();
                    console::say(&format!("this is `agentnode run {}`", words.join(" ")));
                    return Ok(run::run(run::Options::of_words(&chooser.words())?).await);
                }
                Ok(None) => return Ok(0),
                Err(error) => console::report(&error),
            },
        }
    }
    Ok(0)
}

impl<'a> Chooser<'a> {
    fn new(runner: &'a Runner) -> Self {
        let state = &runner.state;
        let agents = agents::names(state);
        let mut profiles = Vec::new();
        let mut labels = agents
            .iter()
            .map(|name| format!("{name:14} agent"))
            .collect::<Vec<_>>();
        for name in policies::profile_names(state)
            .into_iter()
            .chain(policy::built_in_names().map(String::from))
        {
            let layer = match policies::load(state, &name) {
                Ok(layer) => layer,
                Err(error) => {
                    console::say(&format!("not listed: {error}"));
                    continue;
                }
            };
            labels.push(format!(
                "{name:14} profile  {}",
                layer.description.unwrap_or_default()
            ));
            profiles.push(Profile {
                name,
                has_agent: layer.agent.is_some(),
            });
        }
        let presets = Preset::all()
            .keys()
            .map(|name| (format!("@{name}"), false))
            .collect();
        Self {
            runner,
            agents,
            profiles,
            labels,
            start: 0,
            agent: 0,
            directory: String::new(),
            presets,
            budget: String::new(),
            action: RUN_IT,
            name: String::new(),
        }
    }

    fn ask(&mut self, step: Step) -> io::Result<Move> {
        match step {
            Step::Start => {
                widgets::one_of("Which agent or profile?", &self.labels, &mut self.start)
            }
            Step::Agent => widgets::one_of("Which agent?", &self.agents, &mut self.agent),
            Step::Directory => widgets::text(
                "Which directory? Leave it empty for this one, or the profile's",
                &mut self.directory,
            ),
            Step::Network => {
                widgets::some_of("What else may it reach? Space ticks", &mut self.presets)
            }
            Step::Budget => widgets::text(
                "Its budget in US dollars? Leave it empty for none, or the profile's",
                &mut self.budget,
            ),
            Step::Review => widgets::one_of(
                "What now?",
                &["Run it".into(), "Save it as a profile".into()],
                &mut self.action,
            ),
            Step::Name => widgets::text("The profile's name?", &mut self.name),
        }
    }

    /// Checks the answer, and returns the next step. `None` if there is none.
    async fn after(&self, step: Step) -> Result<Option<Step>> {
        Ok(Some(match step {
            Step::Start if self.profile().is_some_and(|profile| !profile.has_agent) => Step::Agent,
            Step::Start | Step::Agent => Step::Directory,
            Step::Directory => {
                if let Some(dir) = self.directory() {
                    crate::workspace::check_directory(&dir, self.runner.state.root())?;
                }
                Step::Network
            }
            Step::Network => Step::Budget,
            Step::Budget => {
                let policy = run::Options::of_words(&self.words())?
                    .check(self.runner)
                    .await?;
                console::say("that grants:");
                for line in policy::to_toml(&policy).lines().skip(1) {
                    if !line.is_empty() {
                        console::print(&format!("  {line}"));
                    }
                }
                Step::Review
            }
            Step::Review if self.action == SAVE_IT => Step::Name,
            Step::Review => return Ok(None),
            Step::Name => {
                let path =
                    policies::save(&self.runner.state, self.name.trim(), &self.as_profile())?;
                console::say(&format!(
                    "saved {}; run it with `agentnode run --policy {}`",
                    path.display(),
                    self.name.trim()
                ));
                return Ok(None);
            }
        }))
    }

    fn profile(&self) -> Option<&Profile> {
        self.profiles
            .get(self.start.checked_sub(self.agents.len())?)
    }

    fn agent(&self) -> Option<&String> {
        match self.profile() {
            None => self.agents.get(self.start),
            Some(profile) if profile.has_agent => None,
            Some(_) => self.agents.get(self.agent),
        }
    }

    fn directory(&self) -> Option<PathBuf> {
        let typed = self.directory.trim();
        let in_home = typed
            .strip_prefix("~/")
            .or((typed == "~").then_some(""))
            .and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        std::path::absolute(in_home.unwrap_or(typed.into())).ok()
    }

    fn allowed(&self) -> impl Iterator<Item = String> {
        self.presets
            .iter()
            .filter(|(_, is_on)| *is_on)
            .map(|(name, _)| name.clone())
    }

    fn budget(&self) -> Option<String> {
        Some(self.budget.trim().to_owned()).filter(|budget| !budget.is_empty())
    }

    fn words(&self) -> Vec<String> {
        let single = [
            ("policy", self.profile().map(|profile| profile.name.clone())),
            ("agent", self.agent().cloned()),
            (
                "workspace",
                self.directory().map(|dir| dir.to_string_lossy().into()),
            ),
            ("budget", self.budget()),
        ];
        let options = single
            .into_iter()
            .filter_map(|(option, value)| Some((option, value?)))
            .chain(self.allowed().map(|preset| ("allow", preset)));
        options
            .map(|(option, value)| format!("--{option}={value}"))
            .collect()
    }

    fn as_profile(&self) -> String {
        policy::write_toml(serde_json::json!({
            "version": 1,
            "extends": self.profile().map(|profile| &profile.name),
            "agent": self.agent(),
            "workspace": {"dir": self.directory().map(|dir| dir.to_string_lossy().into_owned())},
            "model": {"budget_usd": self.budget()},
            "network": {"allow": self.allowed().collect::<Vec<_>>()},
        }))
    }
}
