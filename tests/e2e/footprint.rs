//! Holds the table in `docs/reference/state.md` to what the binary really touches, as strace
//! sees it.

use globset::{Glob, GlobMatcher};

use crate::harness::Node;
use crate::harness::native::shared_state;
use crate::harness::packages::Site;
use crate::harness::provider::Provider;

const DAY_OF_WORK: &str = "
    a() { $AGENTNODE \"$@\"; }
    a run --agent claude --session s --share instructions,settings,hooks,mcp,transcripts --allow @pip --policy ../state/policies/p.toml go
    a diff; a apply -- hello; a undo; a apply -- hello; a apply --branch b; a ps; a spend; a collect s
    a run --agent codex --share instructions,settings,hooks,mcp,transcripts --apply go
    a attach $(a run --detach -- true)
    echo secret | a auth set token; a config set guard.read allow; a key new; a shim claude
    a install ./otter --trust verified; a run otter --input {}; a remove otter -y; a gc --all; a sandbox doctor";
/// What any program reads in order to start.
const SYSTEM: [&str; 6] = ["/usr/", "/lib", "/proc/", "/sys/", "/dev/", "/etc/ld.so"];

/// Each row's paths, and whether they may be written.
fn table() -> Vec<(GlobMatcher, bool)> {
    let page = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/docs/reference/state.md"
    ))
    .unwrap();
    let rows = page
        .lines()
        .map(|line| line.split('|').map(str::trim).collect::<Vec<_>>());
    let rows = rows.filter(|cells| {
        cells
            .get(2)
            .is_some_and(|access| ["reads", "writes"].contains(access))
    });
    let globs = |cells: Vec<&str>| {
        let paths = cells[1]
            .split('`')
            .skip(1)
            .step_by(2)
            .map(|path| path.replace("TURN", "*").replace("NAME", "*"));
        let globs = paths.map(|path| {
            path.strip_suffix('/')
                .map_or(path.clone(), |dir| format!("{dir}{{,/**}}"))
        });
        let matcher = |glob: String| {
            globset::GlobBuilder::new(&glob)
                .empty_alternates(true)
                .literal_separator(true)
                .build()
        };
        globs
            .map(|glob| {
                (
                    matcher(glob).as_ref().map(Glob::compile_matcher).unwrap(),
                    cells[2] == "writes",
                )
            })
            .collect::<Vec<_>>()
    };
    rows.flat_map(globs).collect()
}

#[test]
fn agentnode_touches_nothing_that_its_table_leaves_out() {
    let provider = Provider::running("touch hello other");
    let node = Site::start()
        .as_index_of(Node::new())
        .with_provider(&provider.url)
        .with_repository(&[("a", "")]);
    node.write_package(
        "otter",
        "package_type: agent\nagent: {goal: g}",
        "def run(context): pass",
    );
    node.write("../state/policies/p.toml", "setup.run = 'touch ~/made'");
    for file in [
        ".claude/CLAUDE.md",
        ".claude/settings.json",
        ".claude/.credentials.json",
        ".codex/auth.json",
        ".ssh/id_rsa",
    ] {
        node.write(&format!("../home/{file}"), "{}");
    }
    // It stops following at `exec`: what git and pip read is their own affair.
    node.write(
        "../traced",
        "#!/bin/sh\nexec strace -ffqq -b execve -y -e trace=%file -o ../trace.$$ $REAL \"$@\"",
    );
    node.host(&format!(
        "chmod +x ../traced; export REAL=$AGENTNODE AGENTNODE=../traced; {DAY_OF_WORK}"
    ));

    let (table, root, mut unlisted, mut written) = (
        table(),
        node.path("").to_str().unwrap().to_owned(),
        Vec::new(),
        0,
    );
    for call in node
        .host("cat ../trace.*")
        .lines()
        .filter(|call| !call.starts_with(['+', '-']) && !call.starts_with("execve"))
    {
        let (name, rest) = call.split_once('(').unwrap();
        let writes = ["O_WRONLY", "O_RDWR"]
            .iter()
            .any(|flag| rest.contains(flag))
            || [
                "mkdir", "rename", "unlink", "rmdir", "link", "symlink", "chmod", "mknod",
            ]
            .iter()
            .any(|start| name.starts_with(start));
        // Asking whether a thing exists reads nothing of it.
        let Some(path) = rest
            .split('"')
            .nth(if name == "symlink" { 3 } else { 1 })
            .filter(|_| writes || name.starts_with("open"))
        else {
            continue;
        };
        let dir = rest
            .split('"')
            .next()
            .unwrap()
            .split(['<', '>'])
            .nth(1)
            .map_or(node.path("project"), Into::into);
        let is_within_dir = rest.contains("RESOLVE_IN_ROOT");
        let path = dir
            .join(path.trim_start_matches(|letter| is_within_dir && letter == '/'))
            .components()
            .collect::<std::path::PathBuf>()
            .display()
            .to_string()
            .replace("project/../", "")
            // The node's images are links to these.
            .replace(shared_state().to_str().unwrap(), "STATE");
        let places = [("state", "STATE"), ("project", "WORKSPACE"), ("home", "~")];
        let path = places.iter().fold(path, |path, (dir, name)| {
            path.replace(&format!("{root}{dir}"), name)
        });
        let is_listed = table
            .iter()
            .any(|(glob, may_write)| glob.is_match(&path) && (*may_write || !writes));
        written += usize::from(writes);
        if !is_listed
            && (writes || !SYSTEM.iter().any(|start| path.starts_with(start)))
            && path != "/dev/null"
        {
            unlisted.push(format!("{name} {path}"));
        }
    }
    unlisted.sort();
    unlisted.dedup();
    assert!(
        written > 100 && unlisted.is_empty(),
        "{written} writes, and not in the table: {unlisted:#?}"
    );
    assert!(!table.iter().any(|(glob, _)| {
        [
            "~/.claude/.credentials.json",
            "~/.codex/auth.json",
            "~/.ssh/id_rsa",
        ]
        .iter()
        .any(|it| glob.is_match(it))
    }));
}
