//! What each release stored must open, whole, in this one. `tests/stack/write_state.sh` wrote the fixtures.

use serde_json::Value;

use crate::harness::{Node, Ran};

#[test]
fn the_state_directory_of_every_release_opens() {
    let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").read_dir().unwrap();
    let fixtures: Vec<_> =
        fixtures.map(|it| it.unwrap().path()).filter(|it| it.join("files.tar.gz").exists()).collect();
    assert!(!fixtures.is_empty());
    for fixture in fixtures {
        let (node, month) = (Node::bare(), std::fs::read_to_string(fixture.join("month")).unwrap());
        node.host(&format!("tar -C .. --no-same-owner -xzf {}/files.tar.gz", fixture.display()));
        // It was written at /mnt, and names that place.
        let at_its_place = |words: &str| {
            let mut unshare = node.program("unshare");
            unshare.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
            let script =
                format!("mount --bind .. /mnt; cd /mnt/project; AGENTNODE_CONFIG=/mnt/state $AGENTNODE {words} 2>&1");
            Ran::of(unshare.args(["--mount", "bash", "-ec", &script])).ok()
        };
        for (words, expected) in [
            ("audit verify", "verified "),
            ("receipt verify spent", "verified the receipt"),
            ("receipt show spent --json", "\"calls\": 1"),
            (&format!("spend --month {}", month.trim()), "claude-haiku-4-5"),
            ("config get permissions.network", "deny"),
            ("auth status", "anthropic      the key store"),
            ("policy show mine", "pids = \"400\""),
            ("run --agent parrot --dry-run hello", "agent = \"parrot\""),
            ("trigger list", " armed"),
            ("trust list", "otter"),
            ("key show", "="),
            ("lock verify", "otter"),
            ("inspect planner", "status verified"),
            ("logs", "planner"),
            ("logs detached", "from the background"),
            ("ps", "kept"),
            ("run --session kept --dry-run -- true", "dir = \"/mnt/project\""),
            ("diff kept", "b/made"),
            ("batch tasks.jsonl --resume", "1 succeeded"),
            ("apply edited --branch taken && git log --format=%s taken && git show taken:file", "second\nfirst\nnew\n"),
        ] {
            let said = at_its_place(words);
            assert!(said.contains(expected), "{words}: {said}");
        }
        // The one that it holds ends after 30 days.
        assert!(
            serde_json::from_str::<Value>(&at_its_place("approvals list --json")).unwrap()["remembered"].is_array()
        );
    }
}
