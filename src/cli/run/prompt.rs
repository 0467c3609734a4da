//! Where an agent's prompt comes from: a word of the command line, a file, or stdin.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::CommandFactory;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::options::Options;
use crate::error::{Code, Context, Error, Result};
use crate::text;
use crate::turn::MAX_PROMPT;

/// The name of stdin, as a prompt or as its file.
const STDIN: &str = "-";
/// A CI job may leave stdin open for ever, with nothing on it.
const STDIN_STARTS_WITHIN: Timespec = Timespec {
    tv_sec: 5,
    tv_nsec: 0,
};

/// Makes `--prompt=TEXT` of each word of `run` that starts with a dash and can't be an option, as
/// `- [ ] a task`. A mistyped option stays one, and so is still reported.
pub fn mark_dashed_text(mut words: Vec<OsString>) -> Vec<OsString> {
    if !words
        .iter()
        .any(|word| word != "--" && is_dashed_text(word.as_bytes()))
    {
        return words;
    }
    let run = Options::command();
    let takes_value = |word: &OsString| {
        let Some(name) = word.to_str().and_then(|word| word.strip_prefix("--")) else {
            return false;
        };
        run.get_arguments()
            .any(|option| option.get_long() == Some(name) && option.get_action().takes_values())
    };
    let mut is_value = false;
    for word in words.iter_mut().take_while(|word| *word != "--") {
        if !is_value && is_dashed_text(word.as_bytes()) {
            *word = OsString::from_iter(["--prompt=".into(), word.clone()]);
        }
        is_value = !is_value && takes_value(word);
    }
    words
}

fn is_dashed_text(word: &[u8]) -> bool {
    let Some(rest) = word.strip_prefix(b"--").or(word.strip_prefix(b"-")) else {
        return false;
    };
    let name = rest.split(|byte| *byte == b'=').next().unwrap_or_default();
    let is_name = name.first().is_some_and(u8::is_ascii_alphabetic)
        && name
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
    !is_name && word != STDIN.as_bytes()
}

impl Options {
    pub(super) async fn read_prompt(&self) -> Result<Option<OsString>> {
        let given: Vec<_> = self.words.iter().chain(&self.prompt).collect();
        if given.len() + usize::from(self.prompt_file.is_some()) > 1
            && (self.grants.may_name_agent()
                || self.from.is_some()
                || crate::app::project::find().is_some())
        {
            return Err(Error::usage(
                "the prompt is in several pieces",
                "give one, and put quotes around it",
            ));
        }
        let file = match (given.first(), &self.prompt_file) {
            (Some(word), _) if *word != STDIN => return Ok(Some(OsString::clone(word))),
            // The command that detached this runner has read the prompt, and hands it over on
            // stdin.
            (None, Some(file)) if self.in_background.is_none() => file.as_path(),
            (None, None) if self.command.is_empty() && !self.shim && !self.dry_run => {
                return read_piped().await;
            }
            (None, None) => return Ok(None),
            _ => Path::new(STDIN),
        };
        read_file(file).await.map(Some)
    }
}

async fn read_file(path: &Path) -> Result<OsString> {
    let path = path.to_owned();
    let reading = tokio::task::spawn_blocking(move || {
        if path == Path::new(STDIN) {
            return read(io::stdin(), "stdin");
        }
        let name = format!("`{}`", path.display());
        let file = File::open(&path).context(Code::Usage, || {
            format!("cannot read the prompt from {name}")
        });
        read(file.map_err(|error| error.fix("check the path"))?, &name)
    });
    reading
        .await
        .context(Code::Usage, || "cannot read the prompt")?
}

/// `None` if stdin is a terminal, is empty, or stays silent.
async fn read_piped() -> Result<Option<OsString>> {
    let stdin = io::stdin();
    if stdin.is_terminal() {
        return Ok(None);
    }
    let mut watched = [PollFd::new(&stdin, PollFlags::IN)];
    if poll(&mut watched, Some(&STDIN_STARTS_WITHIN)) != Ok(1) {
        return Ok(None);
    }
    let prompt = read_file(Path::new(STDIN)).await?;
    Ok(Some(prompt).filter(|prompt| !prompt.is_empty()))
}

fn read(source: impl Read, name: &str) -> Result<OsString> {
    let mut bytes = Vec::new();
    let read = source.take(MAX_PROMPT as u64 + 1).read_to_end(&mut bytes);
    read.context(Code::Usage, || {
        format!("cannot read the prompt from {name}")
    })?;
    if bytes.len() > MAX_PROMPT {
        return Err(crate::turn::prompt_too_long());
    }
    match text::decode(&bytes) {
        Some(prompt) => Ok(prompt.replace("\r\n", "\n").into()),
        None => Err(Error::usage(
            format!("the prompt in {name} is not UTF-8 text"),
            "save it as UTF-8",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_with_a_dash_is_a_prompt_and_an_option_or_its_value_is_not() {
        let marked = |words: &[&str]| mark_dashed_text(words.iter().map(Into::into).collect());
        for text in [
            "- [ ] a task",
            "---\ntitle: x",
            "--help is broken",
            "-1 is returned",
            "-- note",
            "-\ta",
        ] {
            assert_eq!(marked(&["-q", text]), ["-q", &format!("--prompt={text}")]);
        }
        for words in [
            &["--bugdet", "2"][..],
            &["--budget", "-1"],
            &["--env=A=b c"],
            &["-"],
            &["--", "- a"],
        ] {
            assert_eq!(marked(words), words);
        }
    }
}
