//! Triggers, each in a directory: its file, what was armed, the turns that it has yet to follow,
//! and its answers.

use std::fs;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{State, audit, files};
use crate::error::{Code, Context, Error, Result};
use crate::policy::{Name, Trigger};

const DIR: &str = "triggers";
const FILE: &str = "trigger.toml";
const ARMED: &str = "armed.json";
const QUEUE: &str = "queue";
const VERSION: u32 = 1;
const LONGEST_QUEUE: usize = 100;

#[derive(Clone)]
pub struct Stored {
    state: State,
    pub name: Name,
}

#[derive(Serialize, Deserialize)]
struct Armed {
    version: u32,
    /// Of the file, as it was armed.
    sha256: String,
    /// Its schedule is done up to here. This never goes back, whatever the clock does.
    done_until: Timestamp,
}

/// Why it runs.
pub enum Cause {
    Asked,
    Schedule,
    After(Name),
}

/// Tells the armed triggers that follow turns.
pub fn note_ended(state: &State, turn: &Name) {
    for queue in Stored::all(state)
        .iter()
        .map(|stored| stored.dir().join(QUEUE))
    {
        if files::names_in(&queue).len() < LONGEST_QUEUE {
            let _ = fs::File::create(queue.join(turn.as_str()));
        }
    }
}

impl Stored {
    pub fn all(state: &State) -> Vec<Self> {
        let mut names = files::names_in(&state.root().join(DIR));
        names.sort();
        names
            .into_iter()
            .map(|name| Self {
                state: state.clone(),
                name,
            })
            .filter(|stored| stored.path().exists())
            .collect()
    }

    pub fn find(state: &State, name: &str) -> Result<Self> {
        Self::all(state)
            .into_iter()
            .find(|stored| stored.name.as_str() == name.trim())
            .ok_or_else(|| {
                Error::new(
                    Code::NothingPending,
                    format!("there is no trigger `{name}`"),
                )
                .fix("`agentnode trigger list` shows them")
            })
    }

    pub fn add(state: &State, name: &str, source: &str) -> Result<Self> {
        let stored = Self {
            state: state.clone(),
            name: Name::parse(name.trim())?,
        };
        Trigger::parse(source, "the trigger")?;
        state.dir(stored.dir())?;
        files::create_atomically(&stored.path(), source.as_bytes())
            .context(Code::Usage, || format!("cannot add the trigger `{name}`"))
            .map_err(|error| {
                error.fix(format!("if it exists, edit {}", stored.path().display()))
            })?;
        stored.disarm()?;
        stored.record("added")?;
        Ok(stored)
    }

    /// Replaces the trigger, and the settings, with those that a CronJob carries.
    pub fn take_from(state: &State, name: &str, dir: &Path) -> Result<Self> {
        let stored = Self {
            state: state.clone(),
            name: Name::parse(name.trim())?,
        };
        for (file, place) in [
            (FILE, state.dir(stored.dir())?),
            ("config.json", state.root().into()),
        ] {
            let step = || format!("cannot take {file} from `{}`", dir.display());
            let content = files::read_text(&dir.join(file))?;
            let content = content.ok_or_else(|| {
                Error::new(Code::ConfigInvalid, format!("{}: it isn't there", step()))
            })?;
            files::write_atomically(&place.join(file), content.as_bytes())
                .context(Code::StateFailed, step)?;
        }
        Ok(stored)
    }

    pub fn dir(&self) -> PathBuf {
        self.state.root().join(DIR).join(self.name.as_str())
    }

    pub fn path(&self) -> PathBuf {
        self.dir().join(FILE)
    }

    /// And the hash of just that text.
    pub fn load(&self) -> Result<(Trigger, String)> {
        let source = files::read_text(&self.path())?.unwrap_or_default();
        let sha256 = files::sha256_of(&mut source.as_bytes()).unwrap_or_default();
        Ok((
            Trigger::parse(&source, &self.path().display().to_string())?,
            sha256,
        ))
    }

    fn armed(&self, sha256: &str) -> Result<Option<Armed>> {
        Ok(files::read_json::<Armed>(&self.dir().join(ARMED), VERSION)?
            .filter(|armed| armed.sha256 == sha256))
    }

    pub fn is_armed(&self) -> Result<bool> {
        Ok(self.armed(&self.load()?.1)?.is_some())
    }

    pub fn record(&self, what: &str) -> Result<()> {
        let subject = audit::Subject::Turn(&self.name);
        let details = ();
        audit::append(
            &self.state,
            &audit::Record {
                event: "trigger",
                subject,
                action: true.into(),
                reason: what.into(),
                details,
            },
        )
    }

    /// `sha256` is that of the text which the user was shown.
    pub fn arm(&self, trigger: &Trigger, sha256: String) -> Result<()> {
        let _lock = self.state.lock("triggers")?;
        if self.armed(&sha256)?.is_none() {
            self.clear()?;
            if trigger.after_turn {
                self.state.dir(self.dir().join(QUEUE))?;
            }
            self.record("armed")?;
            files::write_json(
                &self.dir().join(ARMED),
                &Armed {
                    version: VERSION,
                    sha256,
                    done_until: Timestamp::now(),
                },
            )?;
        }
        Ok(())
    }

    pub fn disarm(&self) -> Result<()> {
        let _lock = self.state.lock("triggers")?;
        self.clear()
    }

    fn clear(&self) -> Result<()> {
        let _ = fs::remove_dir_all(self.dir().join(QUEUE));
        let path = self.dir().join(ARMED);
        if path.exists() {
            fs::remove_file(&path).context(Code::StateFailed, || {
                format!("cannot remove `{}`", path.display())
            })?;
            self.record("disarmed")?;
        }
        Ok(())
    }

    pub fn remove(self) -> Result<()> {
        self.disarm()?;
        fs::remove_dir_all(self.dir()).context(Code::StateFailed, || {
            format!("cannot remove `{}`", self.dir().display())
        })?;
        self.record("removed")
    }

    /// It is held for a whole run. `None` while another has it.
    pub fn hold(&self) -> Result<Option<fs::File>> {
        self.state.try_lock(&format!("trigger-{}", self.name))
    }

    /// Marks what is due as done before it runs, so that a crash can't make it run twice.
    pub fn take_due(&self, now: Timestamp) -> Result<Option<(Trigger, Cause)>> {
        let _lock = self.state.lock("triggers")?;
        if !self.dir().join(ARMED).exists() {
            return Ok(None);
        }
        let (trigger, sha256) = match self.load() {
            Ok(loaded) => loaded,
            Err(error) => {
                let _ = self.clear();
                return Err(error);
            }
        };
        // A file that was edited after it was armed is disarmed.
        let Some(armed) = self.armed(&sha256)? else {
            self.clear()?;
            return Ok(None);
        };
        if let Some(schedule) = &trigger.cron {
            if schedule
                .0
                .next_after(armed.done_until)
                .is_none_or(|due| due > now)
            {
                return Ok(None);
            }
            files::write_json(
                &self.dir().join(ARMED),
                &Armed {
                    done_until: now,
                    ..armed
                },
            )?;
            return Ok(Some((trigger, Cause::Schedule)));
        }
        let path = |turn: &Name| self.dir().join(QUEUE).join(turn.as_str());
        let queued = files::names_in(&self.dir().join(QUEUE)).into_iter();
        let queued_at = |turn: &Name| path(turn).metadata().ok()?.modified().ok();
        let Some(oldest) = queued.min_by_key(queued_at) else {
            return Ok(None);
        };
        if fs::remove_file(path(&oldest)).is_err() {
            return Ok(None);
        }
        Ok(Some((trigger, Cause::After(oldest))))
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;

    #[test]
    fn a_time_fires_once_whatever_the_clock_does_and_an_edit_disarms() {
        let scratch = tempfile::tempdir().unwrap();
        let source = "cron = '@hourly'\nprompt = 'go'\n[policy]\nagent = 'claude'\nworkspace.enabled = false\n";
        let stored = Stored::add(&State::open(scratch.path()).unwrap(), "hourly", source).unwrap();
        let start = Timestamp::now();
        let fires = |hours| {
            stored
                .take_due(start + SignedDuration::from_hours(hours))
                .unwrap()
                .is_some()
        };
        assert!(!fires(1));
        let (trigger, sha256) = stored.load().unwrap();
        stored.arm(&trigger, sha256).unwrap();
        assert_eq!(
            [0, 2, 2, 1, 2, 50, 50, 51].map(fires),
            [false, true, false, false, false, true, false, true]
        );
        fs::write(stored.path(), source.replace("go", "stop")).unwrap();
        assert!(!fires(60));
        fs::write(stored.path(), source).unwrap();
        assert!(!fires(60) && !stored.is_armed().unwrap());
    }
}
