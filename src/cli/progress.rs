//! Shows a pull or a build on stderr: a bar for each layer on a terminal, and plain lines
//! elsewhere.

use std::collections::HashMap;
use std::io::{self, Write};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::engine::Progress;
use crate::text::escape;

#[derive(Default)]
pub struct Display {
    bars: MultiProgress,
    layers: HashMap<String, ProgressBar>,
}

impl Display {
    pub fn show(&mut self, progress: Progress) {
        match progress {
            Progress::Line(line) if line.trim().is_empty() => {}
            Progress::Line(line) => self.line(&line),
            Progress::Layer { id, status, bytes } => {
                let id = escape(&id);
                let status = escape(&status);
                let bar = self
                    .layers
                    .entry(id.clone())
                    .or_insert_with(|| self.bars.add(new_bar(&id)))
                    .clone();
                if let Some((done, all)) = bytes {
                    bar.set_length(all);
                    bar.set_position(done);
                }
                if ["Pull complete", "Already exists"].contains(&status.as_str()) {
                    bar.finish_and_clear();
                    self.line(&format!("{id}: {status}"));
                }
                bar.set_message(status);
            }
        }
    }

    fn line(&self, text: &str) {
        self.bars
            .suspend(|| drop(writeln!(io::stderr(), "{}", escape(text.trim_end()))));
    }
}

fn new_bar(id: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {msg:18} [{bar:28}] {bytes}/{total_bytes}");
    ProgressBar::new(0).with_prefix(id.to_owned()).with_style(
        style
            .unwrap_or(ProgressStyle::default_bar())
            .progress_chars("=> "),
    )
}
