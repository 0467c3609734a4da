//! The docs, held to the code.

use std::fs;
use std::path::Path;

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

#[test]
fn every_claim_of_the_threat_model_names_a_test_that_exists() {
    let model = read("docs/threat-model.md");
    let is_claim =
        |line: &&str| line.strip_prefix("| ").is_some_and(|row| row.starts_with(|first: char| first.is_ascii_digit()));
    let claims: Vec<_> = model.lines().filter(is_claim).collect();
    assert!(claims.len() > 10);
    for claim in claims {
        let tests: Vec<_> = claim.split('`').filter_map(|word| word.split_once("::")).collect();
        assert!(!tests.is_empty(), "{claim}");
        for (file, name) in tests {
            let is_test = read(&format!("tests/e2e/{file}.rs")).contains(&format!("]\nfn {name}()"));
            assert!(
                is_test || read("tests/e2e/conformance.rs").contains(&format!(" {file}::{name}")),
                "{file}::{name}"
            );
        }
    }
}
