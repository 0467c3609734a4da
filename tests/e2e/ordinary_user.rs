//! Real agents on the native engine, for a user who is not root and can reach no daemon.

use std::fs::File;
use std::process::Command;

use crate::harness::engines::machine_dir;
use crate::harness::native::shared_state;
use crate::harness::provider::{Provider, key};
use crate::harness::{AGENTNODE, Node, Ran};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stack/ordinary_user.sh");
const FIX: &str = "sed -i 's/a - b/a + b/' calc.py";
const SEEN: &str = r#"no root, no daemon
sandbox: ready
claude: "engine": "native return a + b
codex: "engine": "native return a + b
fits
status 124
50000
77
calc.py
built
"#;

/// As the one user that root hands a subtree of control groups to, and takes it back from.
const AS_ORDINARY_USER: &str = r#"
user=$((1800000000 + $$))
groups=$(echo /sys/fs/cgroup/{memory,cpu,pids}/agentnode-$user)
joined=
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  top=/sys/fs/cgroup/agentnode-$user groups="$top/shell $top/turns $top" joined=$top/shell/cgroup.procs
  export AGENTNODE_CGROUP=/agentnode-$user/turns
fi
trap 'rmdir $groups' EXIT
mkdir -p ../home/bin ../home/.agentnode/native/images
cp "$AGENTNODE" "$SCRIPT" ../home/bin
cp ../state/images.json ../home/.agentnode
cp -a $IMAGES ../home/.agentnode/native/images
chmod 755 ..
chown -R $user:$user ../home
as_user() (
  [ -z "$joined" ] || echo $BASHPID > "$joined"
  cd; unset AGENTNODE_CONFIG DOCKER_HOST
  PATH=$HOME/bin:/usr/bin:/bin setpriv --reuid=$user --regid=$user --clear-groups "$@"
)
if [ -z "$joined" ]; then
  as_user agentnode run --image claude -- true 2>&1 | grep -qF "sudo install -d -o $user /sys/fs/cgroup/{memory,cpu,pids}/agentnode-$user"
  install -d -o $user $groups
else
  mkdir -p $groups; chown -R $user $top
fi
as_user ordinary_user.sh
"#;

#[test]
fn claude_code_and_codex_edit_a_repository_in_a_subtree_that_root_handed_over() {
    assert!(
        rustix::process::geteuid().is_root(),
        "this test needs root, to become another user"
    );
    let provider = Provider::running(FIX);
    let node = Node::on_docker().with_provider(&provider.url);
    let images = ["claude", "codex"].map(|name| {
        let dir = shared_state()
            .join("native/images")
            .join(&node.pin(name)["sha256:".len()..]);
        dir.display().to_string()
    });
    let node = node
        .with_env("SCRIPT", SCRIPT)
        .with_env("IMAGES", images.join(" "));
    assert_eq!(node.host(AS_ORDINARY_USER), SEEN);
}

#[test]
#[ignore = "`make test-current` runs it"]
fn current_native_runs_both_agents_in_scopes_of_the_users_systemd() {
    let provider = Provider::running(FIX);
    let ssh = || {
        let mut ssh = Command::new(format!("{}/ssh", machine_dir()));
        ssh.env("LOGIN", "plain");
        ssh
    };
    for (file, name) in [(AGENTNODE, "agentnode"), (SCRIPT, "ordinary_user.sh")] {
        let copy = format!("mkdir -p bin; cat > bin/{name}; chmod +x bin/{name}");
        Ran::of(ssh().arg(copy).stdin(File::open(file).unwrap())).ok();
    }
    let script = format!(
        "set -e; PATH=~/bin:$PATH; stat -fc %T /sys/fs/cgroup
        agentnode sandbox import /dev/vdb --as claude >&2; agentnode sandbox import /dev/vdc --as codex >&2
        export ANTHROPIC_BASE_URL=http://127.0.0.1:8000 OPENAI_BASE_URL=http://127.0.0.1:8000/v1
        ANTHROPIC_API_KEY={0} OPENAI_API_KEY={0} ordinary_user.sh",
        key()
    );
    let forward = format!("8000:{}", provider.url.trim_start_matches("http://"));
    let seen = Ran::of(ssh().args(["-R", &forward, &script])).ok();
    assert_eq!(seen, format!("cgroup2fs\n{SEEN}"));
}
