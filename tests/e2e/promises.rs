//! What the last release promised to scripts and programs. Anything may be added, and nothing changed or taken away.

mod command_lines;
mod json_fields;
mod rust_api;

/// The lines of a file in the release's fixture, without its comments.
fn promised(file: &str) -> Vec<String> {
    let path = format!(
        "{}/tests/fixtures/interface-89c0870/{file}",
        env!("CARGO_MANIFEST_DIR")
    );
    let text = std::fs::read_to_string(path).unwrap();
    let lines: Vec<_> = text
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(String::from)
        .collect();
    assert!(!lines.is_empty());
    lines
}
