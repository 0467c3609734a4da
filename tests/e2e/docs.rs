//! The docs, held to the code.

use std::fs;
use std::path::Path;

use crate::harness::Node;
use crate::harness::provider::Provider;

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

#[test]
fn every_claim_of_the_threat_model_names_a_test_that_exists() {
    let model = read("docs/threat-model.md");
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
            let is_test =
                read(&format!("tests/e2e/{file}.rs")).contains(&format!("]\nfn {name}()"));
            assert!(
                is_test || read("tests/e2e/conformance.rs").contains(&format!(" {file}::{name}")),
                "{file}::{name}"
            );
        }
    }
}

fn blocks(page: &str, language: &str) -> Vec<String> {
    read(page)
        .split("```")
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .map(String::from)
        .collect()
}

#[test]
fn the_readmes_first_screen_runs_and_prints_what_it_shows() {
    let provider = Provider::with(&[
        "--run",
        "sed -i 's/a - b/a + b/' calc.py",
        "--say",
        "add() subtracted its arguments. I corrected it, and the test passes.",
    ]);
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[("calc.py", "def add(a, b):\n    return a - b\n")]);
    let shown = blocks("README.md", "console").remove(0);
    // `make test` has built the image, and the key is set.
    let typed = shown
        .lines()
        .filter_map(|line| line.strip_prefix("$ agentnode "))
        .filter(|line| !line.contains("# once"));
    let printed = node.host(
        &typed
            .map(|line| format!("$AGENTNODE {line} 2>&1\n"))
            .collect::<String>(),
    );
    let steady = |line: &str| {
        line.split(' ')
            .filter(|word| !word.contains(|it: char| it.is_ascii_digit()) && *word != "turn")
            .collect::<Vec<_>>()
            .join(" ")
    };
    let printed: Vec<_> = printed.lines().map(steady).collect();
    for line in shown.lines().filter(|line| !line.starts_with(['$', '.'])) {
        assert!(
            printed.contains(&steady(line)),
            "`{line}` is not in {printed:#?}"
        );
    }
    assert!(node.read("calc.py").unwrap().contains("a + b"));
}

#[test]
fn the_docs_policies_package_and_batch_work_as_written() {
    let provider = Provider::running("touch made");
    let node = Node::new()
        .with_provider(&provider.url)
        .with_repository(&[]);
    for page in ["policies", "connectors", "engines", "workspace"] {
        node.write("../p.toml", &blocks(&format!("docs/{page}.md"), "toml")[0]);
        node.agentnode("policy check ../p.toml").ok();
    }
    for file in ["yaml", "python"].map(|language| blocks("docs/packages.md", language).remove(0)) {
        node.write(file.lines().next().unwrap().trim_start_matches("# "), &file);
    }
    node.agentnode("install ./word-count --trust verified --yes")
        .ok();
    assert_eq!(node.result("word-count", r#"{"text": "a b"}"#)["words"], 2);

    node.write("../site/index.html", "");
    node.write("tasks.jsonl", &blocks("docs/batch.md", "json")[0]);
    node.host(&format!(
        "agentnode() {{ $AGENTNODE \"$@\"; }}\n{}",
        blocks("docs/batch.md", "sh")[0]
    ));
    assert!(
        node.read("made").is_some()
            && node
                .read("tasks.results/site.patch")
                .unwrap()
                .contains("made")
    );
}
