//! Carries out the steps of one stage, in its sandbox.

use std::fs::File;
use std::sync::Arc;

use super::context::BuildContext;
use super::copying::{self, Origin};
use super::steps::{Action, Copy, Line, Step};
use super::words::{self, Variables};
use crate::blocking;
use crate::engine::Image;
use crate::error::{Code, Context, Error, Result};
use crate::sandbox::{Command, ExecOptions, Handle, Spawned};
use crate::state::pins::ImageConfig;
use crate::terminal::{Output, Pumps};
use crate::text;
use crate::wire::bundle::{self, Export};
use crate::wire::etc::MAX_TABLE;

const ROOT: Account = Account {
    ids: None,
    home: String::new(),
};

struct Account {
    /// `None` is root.
    ids: Option<(u32, u32)>,
    home: String,
}

pub struct Building<'a> {
    sandbox: Handle,
    /// Its variables lead to the granted indexes, and are not kept in the image.
    command: Command,
    context: &'a Arc<BuildContext>,
    output: &'a Output,
    pub config: ImageConfig,
    images_env: Variables,
    /// What the steps have set.
    pub env: Variables,
    arguments: Variables,
    shell: Vec<String>,
}

impl<'a> Building<'a> {
    pub fn new(
        sandbox: Handle,
        mut command: Command,
        image: Image,
        context: &'a Arc<BuildContext>,
        output: &'a Output,
    ) -> Self {
        command
            .env
            .retain(|name, _| !["HOME", "USER", "LOGNAME", "PWD"].contains(&name.as_str()));
        command.inherited.clear();
        let pairs = image.env.iter().filter_map(|pair| pair.split_once('='));
        Self {
            sandbox,
            command,
            context,
            output,
            images_env: pairs
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            config: image.config.unwrap_or_default(),
            env: Variables::new(),
            arguments: Variables::new(),
            shell: vec!["/bin/sh".into(), "-c".into()],
        }
    }

    fn variables(&self) -> Variables {
        let all = self
            .images_env
            .iter()
            .chain(&self.arguments)
            .chain(&self.env);
        all.map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }

    fn expand(&self, text: &str) -> Result<String> {
        words::expand(text.trim(), &self.variables())
    }

    /// From the working directory. A slash at its end stays.
    fn whole_path(&self, text: &str) -> Result<String> {
        let path = self.expand(text)?;
        if path.contains(char::is_control) {
            return Err(Error::new(
                Code::BuildFailed,
                "a path has a control character in it",
            ));
        }
        Ok(if path.starts_with('/') {
            path
        } else {
            format!("{}/{path}", self.config.workdir.trim_end_matches('/'))
        })
    }

    fn words_of(&self, line: &Line) -> Vec<String> {
        match line {
            Line::Words(words) => words.clone(),
            Line::ForShell(script) => {
                [self.shell.as_slice(), std::slice::from_ref(script)].concat()
            }
        }
    }

    /// `fetched` has the files of a `COPY --from`.
    pub async fn carry_out(&mut self, step: &Step, fetched: Option<File>) -> Result<()> {
        if step.shown.is_empty() {
            return self.act(&step.action, fetched).await;
        }
        self.output.note(&text::escape(&step.shown));
        self.act(&step.action, fetched)
            .await
            .map_err(|error| Error {
                code: Code::BuildFailed,
                message: format!("the environment's step `{}` failed: {error}", step.shown),
                ..error
            })
    }

    async fn act(&mut self, action: &Action, fetched: Option<File>) -> Result<()> {
        match action {
            Action::Arg(_, None) => {}
            Action::Arg(name, Some(value)) => {
                drop(self.arguments.insert(name.clone(), self.expand(value)?))
            }
            Action::Env(text) => self
                .env
                .extend(words::assignments(text, &self.variables())?),
            Action::User(name) => {
                self.config.user = self.expand(name)?.replace(char::is_whitespace, "")
            }
            Action::Shell(words) => self.shell = words.clone(),
            Action::Entrypoint(line) => self.config.entrypoint = self.words_of(line),
            Action::Command(line) => self.config.command = self.words_of(line),
            Action::Run(line) => {
                self.run(self.words_of(line), &self.account().await?)
                    .await?
            }
            Action::Workdir(dir) => {
                let dir = self.whole_path(dir)?;
                let is_new = self.with_files({
                    let dir = dir.clone();
                    move |files| copying::make_directory(&dir, files)
                });
                let is_new = is_new.await?;
                self.config.workdir = dir.clone();
                if is_new && let Some((user, group)) = self.account().await?.ids {
                    self.run(vec!["chown".into(), format!("{user}:{group}"), dir], &ROOT)
                        .await?;
                }
            }
            Action::Copy(copy) => self.copy(copy, fetched).await?,
            Action::CopyMatching(globs) => {
                let (context, globs, dir) = (
                    Arc::clone(self.context),
                    globs.clone(),
                    self.config.workdir.clone(),
                );
                self.with_files(move |files| copying::copy_matching(&context, &globs, &dir, files))
                    .await?;
            }
        }
        Ok(())
    }

    async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut crate::sandbox::BlockingStream) -> std::io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut files = self.sandbox.blocking_files(false)?;
        blocking::run(move || work(&mut files).context(Code::BuildFailed, || "its files")).await
    }

    async fn copy(&self, copy: &Copy, fetched: Option<File>) -> Result<()> {
        let origin = match (&copy.inline, fetched) {
            (Some((text, true)), _) => {
                Origin::Text(words::expand_document(text, &self.variables())?)
            }
            (Some((text, false)), _) => Origin::Text(text.clone()),
            (None, Some(bundle)) => Origin::Image(bundle),
            (None, None) => Origin::Context(Arc::clone(self.context)),
        };
        let (sources, destination) = (copy.sources.clone(), self.whole_path(&copy.destination)?);
        let made = self
            .with_files(move |files| copying::copy(&origin, &sources, &destination, files))
            .await?;
        for (program, value) in [("chown", &copy.owner), ("chmod", &copy.mode)] {
            if let Some(value) = value {
                let words = [program.into(), "-R".into(), self.expand(value)?];
                self.run([&words[..], &made].concat(), &ROOT).await?;
            }
        }
        Ok(())
    }

    async fn run(&self, argv: Vec<String>, account: &Account) -> Result<()> {
        let mut command = self.command.clone();
        command.argv = argv.into_iter().map(Into::into).collect();
        command.workdir = format!("/{}", self.config.workdir.trim_start_matches('/'));
        let mut variables = self.variables();
        // The image's own settings must not lead away from the granted indexes, or from their certificates.
        variables.retain(|name, _| !command.env.contains_key(name) || self.env.contains_key(name));
        variables
            .entry("HOME".into())
            .or_insert(if account.home.is_empty() {
                "/root".into()
            } else {
                account.home.clone()
            });
        command.env.extend(
            variables
                .into_iter()
                .map(|(name, value)| (name, value.into())),
        );
        let options = ExecOptions {
            user: account.ids,
            ..ExecOptions::default()
        };
        let (mut joined, streams) = match self.sandbox.exec(&command, options).await? {
            Spawned::Started(started) => started,
            Spawned::NotStarted { cause, .. } => {
                return Err(cause.fix("build on an image that has it"));
            }
        };
        let mut pumps = Pumps::start(
            None,
            self.output.again(),
            self.output.again(),
            false,
            streams,
        );
        let status = joined.wait().await?;
        pumps.finish().await?;
        match status {
            0 => Ok(()),
            _ => Err(Error::new(Code::BuildFailed, format!("it exited {status}"))
                .fix("mend that step; its output is above")),
        }
    }

    /// That of the current `USER`.
    async fn account(&self) -> Result<Account> {
        let named = self.config.user.clone();
        let (user, group) = named.split_once(':').unwrap_or((&named, ""));
        if ["", "0", "root"].contains(&user) {
            return Ok(ROOT);
        }
        let tables = self.with_files(|files| {
            let only = [b"passwd".to_vec(), b"group".to_vec()];
            let export = Export {
                from: b"/etc",
                only: &only,
                except: &[],
                keeps_times: false,
                max_bytes: 2 * MAX_TABLE as u64,
            };
            let mut tables = [String::new(), String::new()];
            bundle::receive(&export, files, |member, content| {
                content
                    .read_to_string(&mut tables[usize::from(member.name == b"group")])
                    .map(drop)
            })?;
            Ok(tables)
        });
        let [users, groups] = tables.await?;
        let entry = entry_for(&users, user);
        let id = |entry: &[&str], place: usize, typed: &str| {
            entry.get(place).unwrap_or(&typed).parse::<u32>().ok()
        };
        let group_id = if group.is_empty() {
            id(&entry, 3, "0")
        } else {
            id(&entry_for(&groups, group), 2, group)
        };
        match id(&entry, 2, user).zip(group_id) {
            Some(ids) => Ok(Account {
                ids: Some(ids),
                home: entry.get(5).unwrap_or(&"/").to_string(),
            }),
            None => Err(Error::new(
                Code::BuildFailed,
                format!("the image has no user `{named}`"),
            )
            .fix("add it in an earlier step")),
        }
    }
}

/// The fields of the line that has this name or this id. Empty if none has.
fn entry_for<'a>(table: &'a str, wanted: &str) -> Vec<&'a str> {
    let mut entries = table
        .lines()
        .map(|line| line.split(':').collect::<Vec<_>>());
    entries
        .find(|fields| [fields.first(), fields.get(2)].contains(&Some(&wanted)))
        .unwrap_or_default()
}
