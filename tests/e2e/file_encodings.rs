//! Each file that people write, saved as they and Windows save it, reads as the clean one does.

use crate::harness::Node;

fn as_saved(clean: &str) -> [(&'static str, Vec<u8>); 6] {
    let windows = clean.replace('\n', "\r\n");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{windows}")
            .encode_utf16()
            .flat_map(bytes)
            .collect()
    };
    [
        ("a byte-order mark", format!("\u{feff}{clean}").into()),
        ("CRLF", windows.clone().into()),
        ("UTF-16", utf16(u16::to_le_bytes)),
        ("big-endian UTF-16", utf16(u16::to_be_bytes)),
        (
            "stray spaces and lines",
            format!("\n{}\n\n", clean.replace('\n', " \t\n")).into(),
        ),
        ("no last newline", clean.trim_end().into()),
    ]
}

/// `script` must print `expected` for each way of saving the file.
#[track_caller]
fn reads_alike(node: &Node, (path, clean): (&str, &str), script: &str, expected: &str) {
    node.write(path, clean);
    let usual = node.host(script);
    assert!(usual.contains(expected), "{usual}");
    for (way, bytes) in as_saved(clean) {
        std::fs::write(node.path("project").join(path), bytes).unwrap();
        assert_eq!(
            node.host(&format!("({script}) || echo failed")),
            usual,
            "{path} with {way}"
        );
    }
    let in_a_code_page: Vec<_> = clean.chars().map(|letter| letter as u8).collect();
    std::fs::write(node.path("project").join(path), in_a_code_page).unwrap();
    assert!(
        clean.is_ascii()
            || node
                .host(&format!("({script}) 2>&1 || true"))
                .contains("UTF-8"),
        "{path} in a code page"
    );
    std::fs::remove_file(node.path("project").join(path)).unwrap();
}

#[test]
fn policies_settings_keys_and_lockfiles() {
    let node = Node::new();
    let policy = "# café\n[limits]\nmemory = '1 GB'\n[network]\nallow = ['Example.COM']\n[setup]\nrun = 'make'\n";
    reads_alike(
        &node,
        ("p.toml", policy),
        "$AGENTNODE policy show p.toml",
        "example.com",
    );
    reads_alike(
        &node,
        ("../state/policy.toml", "# café\nlimits.pids = 99\n"),
        "$AGENTNODE run --dry-run -- true",
        "99",
    );
    let settings = "{\n\"note\": \"café\",\n\"permissions\": {\"network\": \" Deny \"}\n}\n";
    reads_alike(
        &node,
        ("../state/config.json", settings),
        "$AGENTNODE config get permissions.network",
        "deny",
    );
    reads_alike(
        &node,
        (
            "../state/.env",
            "# café\nANTHROPIC_API_KEY=sk-fake-0123456789\n",
        ),
        "$AGENTNODE auth status --json",
        ".env",
    );
    reads_alike(
        &node,
        (
            "agentnode.lock",
            include_str!("../fixtures/agentnode/non-ascii-raw-utf8.lock"),
        ),
        "$AGENTNODE lock verify --json",
        "\"ok\": true",
    );
}

#[test]
fn manifests_inputs_and_batches() {
    let node = Node::new();
    node.install("otter", "", "def run(**given): return given");
    reads_alike(
        &node,
        ("in.json", "{\n\"word\": \"café\"\n}\n"),
        "$AGENTNODE run otter --file in.json --raw",
        "caf",
    );
    let own = node.read("otter/agentnode.yaml").unwrap() + "# café\n";
    reads_alike(
        &node,
        ("otter/agentnode.yaml", &own),
        "$AGENTNODE pack otter -o ../o.tar.gz >&2 && echo packed",
        "packed",
    );
    node.write("otter/agentnode.yaml", &(own + "Permissions: {}\n"));
    for command in ["pack otter", "install ./otter --trust verified --yes"] {
        node.agentnode(command)
            .fails(0, "did you mean `permissions`?");
    }
    let lines = "{\"id\": \"a\", \"command\": [\"echo\", \"café\"]}\n";
    reads_alike(
        &node,
        ("b.jsonl", lines),
        "rm -rf b.results; $AGENTNODE batch b.jsonl && cat b.results/a.stdout",
        "café\n",
    );
}
