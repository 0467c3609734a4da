//! The docs, held to the code.
//!
//! A `console` block is run, and must print what it shows. Each page gets one shell, in a fresh
//! copy of the project that `docs/README.md` describes, with the scripted provider as its model. A
//! block with `title="PATH"` is a file, which is written when the page reaches it. In shown output,
//! `...` is any text within a line, or any number of lines if it stands alone. An `sh` block is for
//! what can't be run here, and a unit test of the command line parses it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::provider::Provider;
use crate::harness::{AGENTNODE, Node, Ran};

/// Printed after each command, to tell its output from the next one's.
const END_OF_OUTPUT: &str = "<end of output>";

fn path_of(page: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(page)
}

fn read(page: impl AsRef<Path>) -> String {
    fs::read_to_string(path_of(page)).unwrap()
}

/// The README, and every page under `docs/`.
fn pages() -> Vec<PathBuf> {
    let mut pages = vec![PathBuf::from("README.md")];
    let mut dirs = vec![PathBuf::from("docs")];
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(path_of(&dir)).unwrap() {
            let path = dir.join(entry.unwrap().file_name());
            if path_of(&path).is_dir() {
                dirs.push(path);
            } else if path.extension().is_some_and(|ending| ending == "md") {
                pages.push(path);
            }
        }
    }
    pages.sort();
    pages
}

struct Block {
    language: String,
    /// The file that the reader is told to save it as.
    file: Option<String>,
    text: String,
}

struct Page {
    prose: String,
    blocks: Vec<Block>,
}

impl Page {
    fn read(path: impl AsRef<Path>) -> Self {
        let mut prose = String::new();
        let mut blocks = Vec::new();
        let mut open: Option<Block> = None;
        for line in read(path).lines() {
            match (line.trim_start().strip_prefix("```"), &mut open) {
                (Some(_), Some(_)) => blocks.extend(open.take()),
                (Some(info), None) => {
                    open = Some(Block {
                        language: info.split(' ').next().unwrap().to_owned(),
                        file: info.split('"').nth(1).map(String::from),
                        text: String::new(),
                    });
                }
                (None, Some(block)) => block.text += &format!("{line}\n"),
                (None, None) => prose += &format!("{line}\n"),
            }
        }
        assert!(open.is_none(), "a block is never closed");
        Self { prose, blocks }
    }

    /// The script that the page tells its reader to start, or else one that mends `calc.py`.
    fn provider(&self) -> Provider {
        for block in &self.blocks {
            if block.text.contains("scripted_provider.py") {
                let quoted_after = |option| {
                    let rest = block.text.split_once(option).unwrap().1;
                    rest.split('\'').nth(1).unwrap()
                };
                return Provider::with(&[
                    "--run",
                    quoted_after("--run"),
                    "--say",
                    quoted_after("--say"),
                ]);
            }
        }
        Provider::with(&[
            "--run",
            "sed -i 's/a - b/a + b/' calc.py",
            "--say",
            "add() subtracted its arguments. I corrected it, and the test passes.",
        ])
    }

    /// As GitHub makes them from the headings.
    fn anchors(&self) -> Vec<String> {
        let headings = self.prose.lines().filter(|line| line.starts_with('#'));
        headings
            .map(|heading| {
                heading
                    .trim_start_matches(['#', ' '])
                    .to_lowercase()
                    .replace(' ', "-")
                    .replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
            })
            .collect()
    }
}

struct Example {
    command: String,
    shown: Vec<String>,
}

fn examples_in(console: &str) -> Vec<Example> {
    let mut examples: Vec<Example> = Vec::new();
    for line in console.replace("\\\n", "").lines() {
        match line.strip_prefix("$ ") {
            Some(command) => examples.push(Example {
                command: command.to_owned(),
                shown: Vec::new(),
            }),
            None => {
                let example = examples.last_mut().expect("a block starts with a prompt");
                example.shown.push(steady(line));
            }
        }
    }
    examples
}

/// The line without what differs between runs: ids, hashes, dates, seconds, and columns' widths.
fn steady(line: &str) -> String {
    let mut masked = String::new();
    for piece in line.split_inclusive(|c: char| !c.is_ascii_hexdigit()) {
        let rest = piece.trim_start_matches(|c: char| c.is_ascii_hexdigit());
        if piece.len() - rest.len() >= 12 {
            masked += &format!("ID{rest}");
        } else {
            masked += piece;
        }
    }
    let mut words: Vec<_> = masked.split_whitespace().collect();
    for index in 0..words.len() {
        let shape = words[index].replace(|c: char| c.is_ascii_digit(), "0");
        if shape == "0000-00-00" {
            words[index] = "DATE";
        } else if shape.parse::<f64>().is_ok() && words.get(index + 1) == Some(&"s") {
            words[index] = "SOME";
        }
    }
    words.join(" ")
}

fn line_matches(shown: &str, printed: &str) -> bool {
    let Some((start, rest)) = shown.split_once("...") else {
        return shown == printed;
    };
    let Some(printed) = printed.strip_prefix(start) else {
        return false;
    };
    (0..=printed.len())
        .filter_map(|skipped| printed.get(skipped..))
        .any(|printed| line_matches(rest, printed))
}

fn output_matches(shown: &[String], printed: &[String]) -> bool {
    match shown {
        [] => printed.is_empty(),
        [first, rest @ ..] if first == "..." => {
            (0..=printed.len()).any(|skipped| output_matches(rest, &printed[skipped..]))
        }
        [first, rest @ ..] => {
            printed
                .first()
                .is_some_and(|line| line_matches(first, line))
                && output_matches(rest, &printed[1..])
        }
    }
}

/// The reader's machine: the example project, `agentnode` on the `PATH`, and `~/.agentnode`.
fn readers_machine(provider: &Provider) -> Node {
    let binaries = Path::new(AGENTNODE).parent().unwrap().display();
    let path = format!("{binaries}:{}", std::env::var("PATH").unwrap());
    let node = Node::new()
        .with_provider(&provider.url)
        .with_env("PATH", path)
        .with_env("PYTHONPATH", path_of("python").to_str().unwrap())
        .with_env("AGENTNODE_BINARY", AGENTNODE)
        // Python's cache misses an edit of the same length within the same second.
        .with_env("PYTHONDONTWRITEBYTECODE", "1");
    for block in Page::read("docs/README.md").blocks {
        node.write(&block.file.unwrap(), &block.text);
    }
    std::os::unix::fs::symlink(node.path("state"), node.path("home/.agentnode")).unwrap();
    node.with_repository(&[])
}

/// Follows the page from top to bottom, and describes each example that printed something else.
fn wrong_examples(page: &Page) -> Vec<String> {
    let mut script = String::from("exec 2>&1\n");
    let mut examples = Vec::new();
    for Block {
        language,
        file,
        text,
    } in &page.blocks
    {
        if let Some(file) = file {
            script += &format!("mkdir -p $(dirname {file}); cat > {file} <<'EOF'\n{text}EOF\n");
        } else if language == "console" {
            for example in examples_in(text) {
                // The status is passed on, for an `echo $?` that follows.
                script += &format!(
                    "{}\nstatus=$?; printf '{END_OF_OUTPUT}'; (exit $status)\n",
                    example.command
                );
                examples.push(example);
            }
        }
    }

    let provider = page.provider();
    let node = readers_machine(&provider);
    let transcript = Ran::of(node.program("timeout").args(["300", "bash", "-c", &script]))
        .stdout
        .replace(node.path("project").to_str().unwrap(), "/home/you/calc")
        .replace(node.path("state").to_str().unwrap(), "/home/you/.agentnode");
    let outputs: Vec<_> = transcript.split(END_OF_OUTPUT).collect();
    assert_eq!(outputs.len(), examples.len() + 1, "{transcript}");

    let mut wrong = Vec::new();
    for (example, output) in examples.iter().zip(outputs) {
        let printed: Vec<_> = output.lines().map(steady).collect();
        // A `...` must not hide a refusal that the page doesn't mean to show.
        let has_error = |lines: &[String]| {
            lines
                .iter()
                .any(|line| line.starts_with("agentnode: error") || line.starts_with("error:"))
        };
        if !output_matches(&example.shown, &printed)
            || has_error(&printed) != has_error(&example.shown)
        {
            wrong.push(format!("$ {}\n{output}", example.command));
        }
    }
    wrong
}

#[test]
fn every_console_example_prints_what_it_shows() {
    let mut followed = 0;
    let mut report = String::new();
    for path in pages() {
        let page = Page::read(&path);
        if page.blocks.iter().any(|block| block.language == "console") {
            followed += 1;
            for wrong in wrong_examples(&page) {
                report += &format!("\n{} shows other output for:\n{wrong}", path.display());
            }
        }
    }
    assert!(report.is_empty(), "{report}");
    assert!(followed > 15, "only {followed} pages have examples");
}

#[test]
fn shown_output_may_differ_only_in_ids_times_and_what_it_leaves_out() {
    let matches = |shown: &str, printed: &str| {
        let lines = |text: &str| text.lines().map(steady).collect::<Vec<_>>();
        output_matches(&lines(shown), &lines(printed))
    };
    let summary = "turn 4c9c0044566f exited 0 after 1.4 s";
    assert!(matches(summary, "turn 7be2a41c09d3 exited 0 after 12 s"));
    assert!(!matches(summary, "turn 4c9c0044566f exited 1 after 1.4 s"));
    assert!(matches("a\n...\nd ... f", "a\nb\nc\nd e f"));
    assert!(!matches("a\n...\nd", "a\nd\ne"));
    assert!(!matches("a ... c", "a b\nc"));
    assert!(!matches("", "a"));
}

#[test]
fn every_policy_in_the_docs_is_valid() {
    let node = Node::bare();
    let mut checked = 0;
    for path in pages() {
        for block in Page::read(&path).blocks {
            let is_agent = block.file.is_some_and(|file| file.contains("/agents/"));
            if block.language == "toml" && !is_agent {
                node.write("p.toml", &block.text);
                let ran = node.agentnode("policy check p.toml");
                assert_eq!(ran.status, 0, "{}: {ran:#?}", path.display());
                checked += 1;
            }
        }
    }
    assert!(checked > 5);
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut checked = 0;
    let mut broken = Vec::new();
    for path in pages() {
        for after_text in Page::read(&path).prose.split("](").skip(1) {
            let link = after_text.split(')').next().unwrap();
            if link.contains("://") {
                continue;
            }
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => path.clone(),
                file => path.with_file_name(file),
            };
            let resolves = path_of(&target).exists()
                && (anchor.is_empty() || Page::read(&target).anchors().contains(&anchor.into()));
            if !resolves {
                broken.push(format!("{}: {link}", path.display()));
            }
            checked += 1;
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    assert!(checked > 100);
}

#[test]
fn the_index_lists_every_page() {
    let index = read("docs/README.md");
    for path in pages() {
        if let Ok(page) = path.strip_prefix("docs")
            && page != Path::new("README.md")
        {
            let link = format!("]({})", page.display());
            assert!(index.contains(&link), "{}", page.display());
        }
    }
}

#[test]
fn every_claim_of_the_threat_model_names_a_test_that_exists() {
    let model = read("docs/concepts/threat-model.md");
    let is_claim = |line: &&str| {
        line.strip_prefix("| ")
            .is_some_and(|row| row.starts_with(|first: char| first.is_ascii_digit()))
    };
    let claims: Vec<_> = model.lines().filter(is_claim).collect();
    assert!(claims.len() > 10);
    for claim in claims {
        let tests: Vec<_> = claim
            .split('`')
            .filter_map(|word| word.split_once("::"))
            .collect();
        assert!(!tests.is_empty(), "{claim}");
        for (file, name) in tests {
            if file.starts_with("test_") {
                let source = read(format!("python/tests/{file}.py"));
                assert!(source.contains(&format!("def {name}(")), "{file}::{name}");
                continue;
            }
            let is_test = read(format!("tests/e2e/{file}.rs")).contains(&format!("]\nfn {name}()"));
            assert!(
                is_test || read("tests/e2e/conformance.rs").contains(&format!(" {file}::{name}")),
                "{file}::{name}"
            );
        }
    }
}

#[test]
fn the_auditing_page_names_real_files_and_functions_with_their_sizes() {
    let page = read("docs/auditing.md");
    let mut checked = 0;
    for row in page.lines().filter(|line| line.contains("](../src/")) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let file = cells[2].split('`').nth(1).unwrap();
        let source = read(file);
        let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();

        let name = cells[4].trim_matches('`');
        let is_defined = ["fn", "struct"]
            .iter()
            .any(|kind| code.contains(&format!("{kind} {name}")));
        assert!(is_defined, "{file} has no `{name}`");

        let stated: usize = cells[3].parse().unwrap();
        let lines = code.lines().count();
        assert!(
            lines.abs_diff(stated) <= 10 + stated / 5,
            "{file} has {lines} lines, not {stated}"
        );
        checked += 1;
    }
    assert!(checked > 20);
}
