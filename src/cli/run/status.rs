//! A line at the foot of the terminal for each turn that works unseen: its time, calls, cost and action.

use std::io::{self, IsTerminal};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use crate::events::{Event, Events};
use crate::policy::Name;
use crate::state::{State, switched_on, variable};
use crate::terminal::status;
use crate::text::duration;
use crate::turn::Progress;

const DRAWN_EVERY: Duration = Duration::from_millis(200);

/// Dropping it clears the lines.
#[derive(Default)]
pub struct StatusLines(Arc<Mutex<Vec<Line>>>);

struct Line {
    /// Without one, the line is shown only once the turn has called a model.
    label: Option<String>,
    started: Option<(Name, Instant)>,
    is_being_checked: bool,
}

fn lock(lines: &Mutex<Vec<Line>>) -> MutexGuard<'_, Vec<Line>> {
    lines.lock().unwrap_or_else(PoisonError::into_inner)
}

impl StatusLines {
    /// Adds a line for the turn that has these events.
    pub fn listen(&self, state: &State, label: Option<String>, events: Events) -> Events {
        if !io::stderr().is_terminal()
            || switched_on("CI")
            || variable("TERM").as_deref() == Some("dumb")
        {
            return events;
        }
        let mut lines = lock(&self.0);
        let place = lines.len();
        lines.push(Line {
            label,
            started: None,
            is_being_checked: false,
        });
        let lines = Arc::downgrade(&self.0);
        if place == 0 {
            let (state, lines) = (state.clone(), lines.clone());
            // Without a thread, the turn only goes unseen.
            let _ = std::thread::Builder::new().spawn(move || keep_drawing(&state, &lines));
        }
        events.heard_by(move |turn, event| {
            if let Event::Start { .. } = event
                && let Some(lines) = lines.upgrade()
                && let Some(line) = lock(&lines).get_mut(place)
            {
                line.started = Name::parse(turn).ok().map(|id| (id, Instant::now()));
            }
        })
    }

    pub fn note_check(&self, place: usize) {
        if let Some(line) = lock(&self.0).get_mut(place) {
            line.is_being_checked = true;
        }
    }
}

impl Drop for StatusLines {
    fn drop(&mut self) {
        lock(&self.0).clear();
        status::draw(&[]);
    }
}

fn keep_drawing(state: &State, lines: &Weak<Mutex<Vec<Line>>>) {
    loop {
        std::thread::sleep(DRAWN_EVERY);
        let Some(lines) = lines.upgrade() else {
            return;
        };
        // Held while it draws, so that nothing is drawn after the end.
        let lines = lock(&lines);
        status::draw(&Vec::from_iter(
            lines.iter().filter_map(|line| line.text(state)),
        ));
    }
}

impl Line {
    fn text(&self, state: &State) -> Option<String> {
        let (turn, since) = self.started.as_ref()?;
        let doing = match Progress::of(state, turn) {
            _ if self.is_being_checked => "it has ended, and its check has begun".into(),
            Some(progress) => progress.to_string(),
            None => self.label.as_ref().map(|_| "running".to_owned())?,
        };
        let label = self.label.as_deref().unwrap_or("agentnode");
        let time = duration(since.elapsed().as_millis() as u64);
        Some(format!("{label}: {time}, {doing}"))
    }
}
