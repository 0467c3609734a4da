//! What each release stored must open, whole, in this one. `tests/stack/write_state.sh` wrote the fixtures.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::engine::docker;
use crate::harness::{Node, Ran};

const RELEASED: &str = "state-89c0870";

/// A fixture, unpacked. It was written at /mnt and names that place, so each command sees it there.
struct Stored {
    node: Node,
    month: String,
    session_volumes: Vec<String>,
    has_used_engine: bool,
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

impl Stored {
    fn unpack(fixture: &Path) -> Self {
        let node = Node::bare();
        node.host(&format!(
            "tar -C .. --no-same-owner -xzf {}/files.tar.gz",
            fixture.display()
        ));
        let month = fs::read_to_string(fixture.join("month"))
            .unwrap()
            .trim()
            .to_owned();
        Self {
            node,
            month,
            session_volumes: Vec::new(),
            has_used_engine: false,
        }
    }

    /// The release's state, with this machine's base image in place of the one that it was written with.
    fn released() -> Self {
        let mut stored = Self::unpack(&fixtures().join(RELEASED));
        let written_with = stored.node.pin("base");
        let here = Node::new().pin("base");
        stored.node.host(&format!(
            "sed -i s/{written_with}/{here}/ ../state/images.json ../state/packages/*/*.json"
        ));
        stored.has_used_engine = true;
        stored
    }

    /// Puts the session's volumes back on the engine, under an id that no other test run has.
    fn restore_session(&mut self) {
        let record = self.node.path("state/sessions/kept/session.json");
        let text = fs::read_to_string(&record).unwrap();
        let old_id = serde_json::from_str::<Value>(&text).unwrap()["id"]
            .as_str()
            .unwrap()
            .to_owned();
        let new_id = self.node.host("od -An -N6 -tx1 /dev/urandom | tr -d ' \n'");
        fs::write(&record, text.replace(&old_id, &new_id)).unwrap();
        let image = self.node.pin("base");
        for part in ["workspace", "home"] {
            let volume = format!("agentnode-session-{new_id}-{part}");
            docker(&format!("volume create {volume}"));
            self.node.host(&format!(
                "docker run --rm -i --network none -v {volume}:/volume {image} tar -C /volume -x \
                    < ../volumes/agentnode-session-{old_id}-{part}.tar"
            ));
            self.session_volumes.push(volume);
        }
    }

    /// In the script, `agentnode` is the binary.
    fn command(&self, script: &str) -> Command {
        let mut unshare = self.node.program("unshare");
        if !rustix::process::geteuid().is_root() {
            unshare.arg("--map-root-user");
        }
        let prelude = r#"mount --bind .. /mnt; cd /mnt/project; export AGENTNODE_CONFIG=/mnt/state CI=1
            agentnode() { "$AGENTNODE" "$@"; }"#;
        unshare.args(["--mount", "bash", "-ec", &format!("{prelude}\n{script}")]);
        unshare
    }

    fn run(&self, script: &str) -> Ran {
        Ran::of(&mut self.command(script))
    }

    #[track_caller]
    fn says(&self, script: &str, expected: &str) {
        let said = self.run(&format!("exec 2>&1; {script}")).ok();
        assert!(said.contains(expected), "{script}: {said}");
    }
}

impl Drop for Stored {
    /// Its owner label is that of /mnt, which the node doesn't know.
    fn drop(&mut self) {
        if self.has_used_engine {
            let remove = "for slug in planner otter courier; do agentnode remove $slug --yes; done";
            let _ = self
                .command(&format!("set +e; {remove}; agentnode gc --all --unapplied"))
                .output();
        }
        for volume in &self.session_volumes {
            let _ = Command::new("docker")
                .args(["volume", "rm", volume])
                .output();
        }
    }
}

#[test]
fn the_state_directory_of_every_release_opens() {
    let all = fixtures()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let states: Vec<_> = all
        .filter(|fixture| fixture.join("files.tar.gz").exists())
        .collect();
    assert!(states.contains(&fixtures().join(RELEASED)));
    for fixture in states {
        let stored = Stored::unpack(&fixture);
        for (words, expected) in [
            ("audit verify", "verified "),
            ("receipt verify spent", "verified the receipt"),
            ("receipt show spent --json", "\"calls\": 1"),
            (
                &format!("spend --month {}", stored.month),
                "claude-haiku-4-5",
            ),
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
            (
                "run --session kept --dry-run -- true",
                "dir = \"/mnt/project\"",
            ),
            ("diff kept", "b/made"),
            ("batch tasks.jsonl --resume", "1 succeeded"),
            (
                "apply edited --branch taken && git log --format=%s taken && git show taken:file",
                "second\nfirst\nnew\n",
            ),
        ] {
            stored.says(&format!("agentnode {words}"), expected);
        }
        // The answer that it holds ends after 30 days, so it is put off.
        stored
            .node
            .host(r#"sed -i 's/"until": "2/"until": "3/' ../state/approvals.json"#);
        stored.says("agentnode approvals list", "reach localhost:29901");
    }
}

#[test]
fn the_releases_pending_changes_and_patch_apply_whole() {
    let outcome = "cat merged | tr '\\n' ' '; readlink link; od -An -tx1 'a b/é'; test -x script; test ! -e doomed";
    let pending = Stored::unpack(&fixtures().join(RELEASED));
    pending
        .run("echo mine >> merged; agentnode apply untidy")
        .ok();
    assert_eq!(
        pending.run(outcome).ok(),
        "theirs 1 2 3 4 5 6 7 8 9 mine file\n 00 ff\n"
    );
    pending.run("agentnode apply edited").ok();
    assert_eq!(pending.node.read("file").unwrap(), "new\n");
    pending.says(
        "agentnode discard kept; agentnode audit verify",
        "verified ",
    );

    let patched = Stored::unpack(&fixtures().join(RELEASED));
    patched.run("agentnode receipt verify untidy --patch ../untidy.patch; agentnode apply ../untidy.patch").ok();
    assert_eq!(
        patched.run(outcome).ok(),
        "theirs 1 2 3 4 5 6 7 8 9 file\n 00 ff\n"
    );
}

#[test]
fn the_releases_records_and_settings_are_whole() {
    let stored = Stored::unpack(&fixtures().join(RELEASED));
    let lines = stored.node.audit().len();
    assert_eq!(
        stored.run("agentnode audit verify --json").json()["lines"],
        lines
    );
    stored
        .run("for receipt in ../state/receipts/*.json; do agentnode receipt verify $receipt; done")
        .ok();

    let spend = stored
        .run(&format!("agentnode spend --month {} --json", stored.month))
        .json();
    let booked = stored.node.receipt("spent")["model"]["cost_usd"]
        .as_f64()
        .unwrap();
    assert!(
        booked > 0.0 && (spend["total"]["cost_usd"].as_f64().unwrap() - booked).abs() < 1e-9,
        "{spend}"
    );

    stored.says("agentnode trust list", "friend");
    stored.says("agentnode mcp grants", "PARCEL_TOKEN");
    stored.says("agentnode auth list", "parcel_token");
    stored.says("agentnode guard policy --json", "otter/run");
    assert_eq!(
        stored.run("agentnode inspect courier --json").json()["signature"]["status"],
        "valid"
    );
    stored.run("agentnode lock verify --strict").ok();
}

#[test]
fn the_releases_session_goes_on() {
    let mut stored = Stored::released();
    stored.restore_session();
    let turn =
        "agentnode run --session kept -- sh -c 'cat made ~/note; echo $WORD; echo second >> made'";
    assert_eq!(stored.run(turn).ok(), "first\nnote\nlasting\n");
    stored
        .run("agentnode collect kept; agentnode apply kept")
        .ok();
    assert_eq!(
        stored
            .run("cat made; git status --short --untracked-files=no")
            .ok(),
        "first\nsecond\n"
    );
}

#[test]
fn the_releases_packages_and_trigger_run_and_its_log_goes_on() {
    let stored = Stored::released();
    assert_eq!(
        stored.run("agentnode run planner --input {} --raw").json(),
        json!("stored")
    );
    stored
        .run("agentnode run courier --input {}")
        .fails(1, "courier is denied");
    let allowed =
        "agentnode config set permissions.network allow; agentnode guard set unknown allow";
    stored.run(allowed).ok();
    assert_eq!(
        stored.run("agentnode run courier --input {} --raw").json(),
        json!("stored")
    );

    stored.run("agentnode trigger run nightly").ok();
    let receipt = stored.node.last_receipt();
    assert!(
        receipt["grants"]["agent"] == "parrot" && receipt["outcome"]["exit_code"] == 0,
        "{receipt}"
    );
    assert_eq!(
        receipt["signed_by"],
        stored.node.receipt("spent")["signed_by"]
    );
    assert_eq!(
        stored.run("agentnode audit verify --json").json()["lines"],
        stored.node.audit().len()
    );
}
