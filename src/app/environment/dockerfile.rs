//! Reads a Dockerfile into stages. What it can't do faithfully is an error, and never passed over.

use parse_dockerfile::{Command, Flag, Instruction, RunInstruction, Source as Written};

use super::steps::{Action, Copy, Line, Source, Stage, Step};
use super::words::{self, Variables};
use crate::error::{Code, Error, Result};
use crate::policy::{ImageChoice, Pin, PullTarget};
use crate::sandbox::image;
use crate::state::{State, pins};

const MAX_STEPS: usize = 1000;
const MAX_SHOWN: usize = 100;
/// `ADD` would unpack these.
const ARCHIVES: [&str; 7] = [
    ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".txz", ".tar.zst",
];

fn unsupported(what: &str, fix: &str) -> Error {
    Error::new(Code::BuildFailed, format!("{what} is not supported")).fix(fix)
}

/// The pin of that name, or the one that was made from that tag. Nothing is pulled.
pub fn pin_for(state: &State, reference: &str) -> Result<Pin> {
    if let Ok(choice) = ImageChoice::parse(reference)
        && let Ok(pin) = image::pin_of(state, Some(&choice))
    {
        return Ok(pin);
    }
    if reference == "scratch" {
        return Err(unsupported(
            "`FROM scratch`",
            "set `target` to a stage that has a shell",
        ));
    }
    let tag = PullTarget::parse(reference)?.to_string();
    let short = |tag: &str| {
        tag.trim_start_matches("docker.io/")
            .trim_start_matches("library/")
            .to_owned()
    };
    let made_from_it = pins::load(state)?
        .into_values()
        .find(|pinned| short(&pinned.source) == short(&tag));
    made_from_it.map(|pinned| pinned.image).ok_or_else(|| {
        Error::new(Code::ImageNotPinned, format!("the image {tag} is not pinned"))
            .fix(format!("run `agentnode sandbox pull {tag} --as NAME`; if the engine has it already, `agentnode sandbox pin {tag} --as NAME`"))
    })
}

/// Those that its last stage needs, as they are written. None if it can't be read.
pub fn images_named_in(text: &str) -> Vec<String> {
    let mut named = Vec::new();
    let _ = read(text, None, &mut |reference| {
        named.push(reference.to_owned());
        any_pin()
    });
    named
}

/// False if it can't be read.
pub fn copies_whole_context(text: &str) -> bool {
    let stages = read(text, None, &mut |_| any_pin()).unwrap_or_default();
    stages
        .iter()
        .flat_map(|stage| &stage.steps)
        .any(Step::copies_whole_context)
}

fn any_pin() -> Result<Pin> {
    Pin::parse(&format!("sha256:{:064}", 0))
}

/// Those that `target` needs, in order. `origin` names the file in errors.
pub fn stages(state: &State, text: &str, origin: &str, target: Option<&str>) -> Result<Vec<Stage>> {
    read(text, target, &mut |reference| pin_for(state, reference)).map_err(|error| Error {
        message: format!("{origin}: {error}"),
        ..error
    })
}

fn read(
    text: &str,
    target: Option<&str>,
    pin_for: &mut dyn FnMut(&str) -> Result<Pin>,
) -> Result<Vec<Stage>> {
    let text = text.replace("\r\n", "\n");
    let file = parse_dockerfile::parse(&text).map_err(|cause| {
        Error::new(Code::BuildFailed, cause.to_string()).fix("correct the Dockerfile")
    })?;
    if file.instructions.len() > MAX_STEPS {
        return Err(unsupported(
            "a Dockerfile of more than 1,000 steps",
            "join some of them",
        ));
    }
    if file
        .parser_directives
        .escape
        .as_ref()
        .is_some_and(|escape| escape.value.value != '\\')
    {
        return Err(unsupported("another escape character", "use `\\`"));
    }
    let architecture = if cfg!(target_arch = "aarch64") {
        "arm64"
    } else {
        "amd64"
    };
    let mut globals = Variables::new();
    for side in ["TARGET", "BUILD"] {
        globals.insert(format!("{side}ARCH"), architecture.into());
        globals.insert(format!("{side}OS"), "linux".into());
        globals.insert(format!("{side}PLATFORM"), format!("linux/{architecture}"));
    }
    for argument in file
        .global_args()
        .flat_map(|line| words::split(&line.arguments.value))
    {
        if let Some((name, value)) = argument.split_once('=') {
            globals.insert(name.into(), words::expand(value, &globals)?);
        }
    }
    let written: Vec<_> = file.stages().collect();
    let mut reader = Reader {
        text: &text,
        places: vec![None; written.len()],
        written,
        globals,
        pin_for,
        stages: Vec::new(),
    };
    let last = match target {
        Some(name) => reader.position_of(name, usize::MAX).ok_or_else(|| {
            Error::new(Code::PolicyInvalid, format!("it has no stage `{name}`"))
                .fix("correct `target` under [environment]")
        })?,
        None => reader.written.len().saturating_sub(1),
    };
    reader.stage(last)?;
    Ok(reader.stages.into_iter().map(|(stage, _)| stage).collect())
}

struct Reader<'a, 'b> {
    text: &'a str,
    written: Vec<parse_dockerfile::Stage<'a, 'b>>,
    /// Where each of those is in `stages`, once it is needed.
    places: Vec<Option<usize>>,
    globals: Variables,
    pin_for: &'b mut dyn FnMut(&str) -> Result<Pin>,
    /// Each with the variables that the Dockerfile itself has set by its end.
    stages: Vec<(Stage, Variables)>,
}

impl Reader<'_, '_> {
    /// Among the stages before the one at `before`.
    fn position_of(&self, name: &str, before: usize) -> Option<usize> {
        let is_named = |stage: &parse_dockerfile::Stage<'_, '_>| {
            stage
                .from
                .as_
                .as_ref()
                .is_some_and(|(_, own)| own.value.eq_ignore_ascii_case(name.trim()))
        };
        self.written.iter().take(before).position(is_named).or(name
            .parse()
            .ok()
            .filter(|number| *number < before.min(self.written.len())))
    }

    fn source(&mut self, written: &str, position: usize) -> Result<Source> {
        let name = words::expand(written, &self.globals)?;
        match self.position_of(&name, position) {
            Some(earlier) => self.stage(earlier).map(Source::Stage),
            None => (self.pin_for)(&name).map(Source::Image),
        }
    }

    fn stage(&mut self, position: usize) -> Result<usize> {
        if let Some(place) = self.places[position] {
            return Ok(place);
        }
        let parse_dockerfile::Stage {
            from, instructions, ..
        } = self.written[position];
        let from = self.source(&from.image.value, position)?;
        let mut variables = match from {
            Source::Stage(place) => self.stages[place].1.clone(),
            Source::Image(_) => Variables::new(),
        };
        let mut steps = Vec::new();
        for instruction in instructions {
            let (line, shown) = self.place_of(instruction);
            let actions = self
                .actions(instruction, position, &mut variables)
                .map_err(|error| Error {
                    message: format!("line {line}: {error}"),
                    ..error
                })?;
            steps.extend(actions.into_iter().map(|action| Step {
                shown: shown.clone(),
                action,
            }));
        }
        self.stages.push((Stage { from, steps }, variables));
        self.places[position] = Some(self.stages.len() - 1);
        Ok(self.stages.len() - 1)
    }

    /// Its line's number, and the start of that line if the step takes any time.
    fn place_of(&self, instruction: &Instruction<'_>) -> (usize, String) {
        let (keyword, is_shown) = match instruction {
            Instruction::Add(add) => (&add.add, true),
            Instruction::Copy(copy) => (&copy.copy, true),
            Instruction::Run(run) => (&run.run, true),
            Instruction::Arg(arg) => (&arg.arg, false),
            Instruction::Env(env) => (&env.env, false),
            _ => return (0, String::new()),
        };
        let (before, rest) = self
            .text
            .split_at_checked(keyword.span.start)
            .unwrap_or_default();
        let line = rest.lines().next().filter(|_| is_shown).unwrap_or_default();
        (
            before.matches('\n').count() + 1,
            line.chars().take(MAX_SHOWN).collect(),
        )
    }

    fn actions(
        &mut self,
        instruction: &Instruction<'_>,
        position: usize,
        variables: &mut Variables,
    ) -> Result<Vec<Action>> {
        let action = match instruction {
            Instruction::Arg(line) => return self.arguments(&line.arguments.value, variables),
            Instruction::Env(line) => {
                variables.extend(words::assignments(&line.arguments.value, variables)?);
                Action::Env(line.arguments.value.to_string())
            }
            Instruction::Workdir(line) => Action::Workdir(line.arguments.value.to_string()),
            Instruction::User(line) => Action::User(line.arguments.value.to_string()),
            Instruction::Shell(line) => Action::Shell(
                line.arguments
                    .iter()
                    .map(|word| word.value.to_string())
                    .collect(),
            ),
            Instruction::Entrypoint(line) => Action::Entrypoint(line_of(&line.arguments)),
            Instruction::Cmd(line) => Action::Command(line_of(&line.arguments)),
            Instruction::Run(run) => Action::Run(self.run(run)?),
            Instruction::Copy(copy) => Action::Copy(self.copy(
                &copy.options,
                &copy.src,
                &copy.dest.value,
                position,
                variables,
            )?),
            Instruction::Add(add) => {
                let copy =
                    self.copy(&add.options, &add.src, &add.dest.value, position, variables)?;
                let needs_more = |source: &String| {
                    source.contains(':') || ARCHIVES.iter().any(|ending| source.ends_with(ending))
                };
                if copy.sources.iter().any(needs_more) {
                    return Err(unsupported(
                        "`ADD` of a URL or an archive",
                        "fetch or unpack it in a `RUN`",
                    ));
                }
                Action::Copy(copy)
            }
            // They say how the image is to be run, which a turn decides for itself.
            _ => return Ok(Vec::new()),
        };
        Ok(vec![action])
    }

    fn arguments(&self, text: &str, variables: &mut Variables) -> Result<Vec<Action>> {
        let mut actions = Vec::new();
        for argument in words::split(text) {
            let (name, value) = match argument.split_once('=') {
                Some((name, value)) => (name, Some(value.to_owned())),
                None => (
                    argument,
                    self.globals
                        .get(argument)
                        .map(|value| format!("'{}'", value.replace('\'', r"'\''"))),
                ),
            };
            if let Some(value) = &value {
                variables.insert(name.into(), words::expand(value, variables)?);
            }
            actions.push(Action::Arg(name.into(), value));
        }
        Ok(actions)
    }

    fn run(&self, run: &RunInstruction<'_>) -> Result<Line> {
        for option in &run.options {
            // A cache only makes a build faster.
            let is_cache = option.name.value == "mount"
                && value_of(option).split(',').any(|part| part == "type=cache");
            if !is_cache && option.name.value != "network" {
                let fix = "`COPY` the files that it needs; a build gets no secret and no privilege";
                return Err(unsupported(
                    &format!("`RUN --{}={}`", option.name.value, value_of(option)),
                    fix,
                ));
            }
        }
        match (&run.here_docs[..], &run.arguments) {
            ([], line) => Ok(line_of(line)),
            ([script], Command::Shell(line))
                if line.value.is_empty() && !script.value.starts_with("#!") =>
            {
                Ok(Line::ForShell(script.value.to_string()))
            }
            _ => Err(unsupported(
                "a here-document that is not a whole shell script",
                "write the script in a file, and `COPY` it",
            )),
        }
    }

    fn copy(
        &mut self,
        options: &[Flag<'_>],
        sources: &[Written<'_>],
        destination: &str,
        position: usize,
        variables: &Variables,
    ) -> Result<Copy> {
        let mut copy = Copy {
            destination: destination.into(),
            ..Copy::default()
        };
        for option in options {
            match option.name.value.as_ref() {
                "from" => copy.from = Some(self.source(value_of(option), position)?),
                "chown" => copy.owner = Some(value_of(option).into()),
                "chmod" => copy.mode = Some(value_of(option).into()),
                "link" => {}
                other => return Err(unsupported(&format!("`--{other}`"), "leave it out")),
            }
        }
        for source in sources {
            match source {
                Written::Path(path) => copy.sources.push(words::expand(&path.value, variables)?),
                Written::HereDoc(document) if sources.len() == 1 && !destination.ends_with('/') => {
                    copy.inline = Some((document.value.to_string(), document.expand));
                }
                _ => {
                    return Err(unsupported(
                        "a here-document that is not copied alone, to a file's name",
                        "give it a `COPY` of its own",
                    ));
                }
            }
        }
        Ok(copy)
    }
}

fn value_of<'a>(option: &'a Flag<'_>) -> &'a str {
    option.value.as_ref().map_or("", |value| &value.value)
}

fn line_of(command: &Command<'_>) -> Line {
    match command {
        Command::Exec(words) => Line::Words(
            words
                .value
                .iter()
                .map(|word| word.value.to_string())
                .collect(),
        ),
        Command::Shell(line) => Line::ForShell(joined(line.value)),
        _ => Line::Words(Vec::new()),
    }
}

/// Docker joins continued lines before the shell sees them, and drops the comments between.
fn joined(text: &str) -> String {
    let mut whole = String::new();
    for (number, line) in text.lines().enumerate() {
        if number == 0 || !line.trim_start().starts_with('#') {
            whole += line.trim_end().strip_suffix('\\').unwrap_or(line);
        }
    }
    whole
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_images_that_the_last_stage_needs_are_named() {
        let text = "ARG V=3.12\nFROM node:20 AS web\nFROM python:${V} AS deps\nFROM golang AS tool\nFROM deps\nCOPY --from=tool /a /a\n";
        assert_eq!(images_named_in(text), ["python:3.12", "golang"]);
    }

    #[test]
    fn continued_lines_are_joined_without_their_comments() {
        assert_eq!(
            joined("apt-get install \\ \n  # why\n\n  a \\\n  b"),
            "apt-get install   a   b"
        );
    }

    #[test]
    fn what_would_be_built_wrongly_is_refused_with_its_line() {
        for step in [
            "ADD https://a.test/x /x",
            "ADD x.tar.gz /",
            "RUN --mount=type=secret,id=a true",
            "COPY --parents a b",
            "ENV A=\"1",
        ] {
            let read = read(&format!("FROM a\n\n{step}\n"), None, &mut |_| {
                Pin::parse(&format!("sha256:{:064}", 0))
            });
            assert!(
                read.err().unwrap().message.starts_with("line 3: "),
                "{step}"
            );
        }
    }
}
