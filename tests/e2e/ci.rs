//! The CI step, and output under a CI runner.

use std::process::Stdio;
use std::time::Duration;

use crate::harness::provider::Provider;
use crate::harness::{AGENTNODE, Node, eventually, finish};

const STEP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/ci/step.sh");

#[test]
fn a_ci_job_keeps_its_token_out_and_a_second_one_verifies_and_applies_its_patch() {
    let look = "echo fixed > a; grep -rs 'ghs_[c]heckout' .git /proc/self/environ ~ > found; touch '```\n![x](y) ##[error]'";
    let provider = Provider::running(look);
    let node = Node::on_docker()
        .with_provider(&provider.url)
        .with_repository(&[("a", "broken\n")]);
    node.host("git clone -q . ../second; git config http.extraheader 'Authorization: ghs_checkout'; mkdir ../temp");
    let prompt = "--allow=evil.test $(touch ../pwned) `touch ../pwned`";
    let path = format!(
        "{}:{}",
        std::path::Path::new(AGENTNODE).parent().unwrap().display(),
        std::env::var("PATH").unwrap()
    );
    let mut job = node.program(STEP);
    job.envs([
        ("PATH", path.as_str()),
        ("GITHUB_ACTIONS", "true"),
        ("INPUT_PROMPT", prompt),
        ("INPUT_RESULTS", "../out"),
    ]);
    job.envs([
        ("GITHUB_OUTPUT", "../outputs"),
        ("GITHUB_STEP_SUMMARY", "../summary"),
        ("INPUT_ALLOW", "a.test,\r\n b.test\n"),
    ]);
    let mut job = job
        .env("RUNNER_TEMP", node.path("temp"))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut owner = String::new();
    eventually("it has a container", Duration::from_secs(30), || {
        owner = node.host("docker ps --filter label=agentnode.role=turn --format '{{.Label \"agentnode.owner\"}} {{.Names}}' | grep -e '-job$' || true");
        !owner.is_empty() || job.try_wait().unwrap().is_some()
    });
    assert!(finish(job).ok().contains("MOCK_DONE"));
    let ours = format!(
        "-q --filter label=agentnode.owner={}",
        owner.split_once(' ').unwrap().0
    );
    assert_eq!(
        node.host(&format!(
            "docker ps -a {ours}; docker volume ls {ours}; ls ../temp; ls .. | grep pwned || true"
        )),
        ""
    );
    let sent = provider
        .requests()
        .iter()
        .map(ToString::to_string)
        .collect::<String>();
    assert!(sent.contains(prompt) && !sent.contains("ghs_checkout"));

    let (outputs, summary) = (
        node.read("../outputs").unwrap(),
        node.read("../summary").unwrap(),
    );
    assert!(
        outputs.contains("outcome=exited\nexit_code=0\n") && outputs.contains("files_changed=3\n"),
        "{outputs}"
    );
    assert!(
        summary.contains("````text\n")
            && summary.contains("##_[error]")
            && summary.contains("MOCK_DONE"),
        "{summary}"
    );
    let key = outputs
        .lines()
        .find_map(|line| line.strip_prefix("key="))
        .unwrap();
    let verify = |options: &str| {
        node.agentnode(&format!(
            "receipt verify ../out/receipt.json --patch ../out/changes.patch {options}"
        ))
    };
    verify("").fails(1, "signed by another key");
    verify(&format!("--key {key}")).ok();
    assert_eq!(
        node.host("cd ../second; git apply ../out/changes.patch; cat a found"),
        "fixed\n"
    );
    for (file, words) in [
        ("changes.patch", "is not the patch"),
        ("receipt.json", "was changed"),
    ] {
        let mut bytes = std::fs::read(node.path("out").join(file)).unwrap();
        bytes[40] ^= 1;
        std::fs::write(node.path("out").join(file), bytes).unwrap();
        verify(&format!("--key {key}")).fails(1, words);
    }
}

#[test]
fn output_issues_no_workflow_command_under_a_runner_and_is_exact_elsewhere() {
    let (node, script) = (
        Node::new(),
        "echo ' ::add-mask::x ##[error]' | tee /dev/stderr",
    );
    assert_eq!(node.sh("", script).ok(), " ::add-mask::x ##[error]\n");
    let node = node.with_env("GITHUB_ACTIONS", "true");
    assert_eq!(
        node.sh("", script)
            .fails(0, " :_:add-mask::x ##_[error]\n")
            .stdout,
        " :_:add-mask::x ##_[error]\n"
    );
    assert_eq!(
        node.host("$AGENTNODE run -- echo ::kept > file; cat file"),
        "::kept\n"
    );
}

#[test]
fn a_job_with_attempts_writes_the_patch_that_passes_and_the_table() {
    let provider = Provider::running("echo $AGENTNODE_ATTEMPT > a; echo true > test.sh");
    let node = Node::on_docker()
        .with_provider(&provider.url)
        .with_repository(&[("a", ""), ("test.sh", "grep 2 a\n")]);
    node.host(&format!(
        r#"PATH=${{AGENTNODE%/*}}:$PATH RUNNER_TEMP=$PWD/.. INPUT_RESULTS=../out INPUT_PROMPT=go INPUT_ATTEMPTS=2 \
            INPUT_CHECK='sh test.sh' INPUT_PROTECT=$'other\r\n test.sh\r\n' {STEP}; git apply ../out/changes.patch"#
    ));
    assert_eq!(
        node.host("git status --porcelain; cat a; ls ../out | grep -c patch"),
        " M a\n2\n1\n"
    );
    assert!(
        node.read("../out/outputs.env")
            .unwrap()
            .contains("check=passed\n")
    );
    let summary = node.read("../out/summary.md").unwrap();
    assert!(
        summary.contains("job-1  claude  failed") && summary.contains("job-2  claude  passed"),
        "{summary}"
    );
}
