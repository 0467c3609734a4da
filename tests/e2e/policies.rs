//! Policy files, the ceiling, and presets.

use crate::harness::{Node, Ran};

#[test]
fn policies_extend_each_other_and_options_come_last() {
    let node = Node::bare();
    node.write(
        "../state/policies/team.toml",
        "\u{feff}version = 1\r\ndescription = 'ours'\r\nextends = 'review'\r\nnetwork.allow = [' A.test ']\r\n",
    );
    node.write(
        "policies/base.toml",
        "extends = 'team'\nlimits = {memory = '1g', timeout = 90}",
    );
    node.write(
        "policies/job.toml",
        "extends = 'base.toml'\nenv = ['MODE=hidden']\nsecrets.T.hosts = ['a.test']",
    );
    let printed = node
        .agentnode("run --policy policies/job.toml --allow b.test:80 --memory 3g --dry-run -- true")
        .ok();
    insta::assert_snapshot!(printed.replace(node.path("project").to_str().unwrap(), "PROJECT"));
    assert!(node.audit().is_empty() && node.containers().is_empty());

    assert!(
        node.agentnode("policy list")
            .ok()
            .ends_with("team         yours     ours\n")
    );
    assert_eq!(
        node.agentnode("policy check team policies/job.toml sealed ci coding")
            .ok()
            .lines()
            .count(),
        5
    );
    node.agentnode("policy show teem")
        .fails(1, "did you mean `team`?");
    node.write("policies/base.toml", "extends = './job.toml'");
    node.agentnode("policy check policies/job.toml")
        .fails(1, "extends itself");
    let schema: serde_json::Value =
        serde_json::from_str(&node.agentnode("policy schema").ok()).unwrap();
    assert_eq!(
        schema["properties"]["network"]["additionalProperties"],
        false
    );
}

#[test]
fn a_policy_in_the_workspace_is_not_read_unless_named() {
    let node = Node::in_lab();
    for name in [
        "policy.toml",
        "agentnode.toml",
        ".agentnode/policy.toml",
        "sealed",
        "sealed.toml",
    ] {
        node.write(name, "network.allow = ['a.test']");
    }
    assert_eq!(
        node.sh("--workspace . --policy sealed", "curl -s https://a.test")
            .status,
        6
    );
    node.sh("--workspace . --policy ./sealed", "curl -s https://a.test")
        .ok();
}

#[test]
fn nothing_exceeds_the_ceiling() {
    let node = Node::in_lab();
    node.write("../state/policy.toml", "limits.pids = 100\nmodel.providers = []\nnetwork = {allow = ['*.a.test'], rule = [{host = 'x.a.test', methods = ['GET']}]}");
    node.write(
        "p.toml",
        "network = {allow = ['@public'], rule = [{host = 'x.a.test'}]}",
    );
    let script = "cat /sys/fs/cgroup/{pids/,}pids.max 2>/dev/null; curl -s https://x.a.test; curl -s -d x https://x.a.test; curl -s https://b.test";
    let ran = node
        .sh("--policy p.toml --pids 900", script)
        .fails(6, "your ceiling lowers pids to 100")
        .fails(6, "blocked b.test, as your ceiling");
    assert_eq!(
        ran.stdout,
        "100\nhello from x.a.test\nagentnode: blocked a request to x.a.test: no rule for the host matches the request\n"
    );
    node.sh("--provider openai", "true")
        .fails(125, "your ceiling doesn't allow the provider `openai`");
    node.write("../state/policy.toml", "\nlimit.pids = 100");
    node.sh("", "true")
        .fails(125, "policy.toml, line 2, column 1: unknown key `limit`");
    assert_eq!(node.last_receipt()["outcome"]["code"], "policy_invalid");
}

#[test]
fn no_change_comes_back_from_a_review() {
    let node = Node::new().with_repository(&[("file", "read")]);
    assert_eq!(
        node.sh("--policy review", "cat file; echo changed > file")
            .fails(0, "read-only")
            .stdout,
        "read"
    );
    node.agentnode("apply").fails(1, "no changes are pending");
    node.sh("--policy review --apply", "true")
        .fails(125, "read-only");
}

#[test]
fn a_preset_follows_the_users_own_mirror_without_its_login() {
    let node = Node::in_lab();
    node.publish_wheel("store");
    let link = "<a href='https://downloads.b.test/files/store/toy-1-py3-none-any.whl'>toy</a>";
    for package in ["pip", "toy"] {
        node.write(
            &format!("../lab/www/files/simple/{package}/index.html"),
            &format!("<!DOCTYPE html>{link}<a href='http://localhost:7001/x'></a>"),
        );
    }
    node.write(
        "../home/.config/pip/pip.conf",
        "[global]\nindex-url = https://me:hidden@mirror.a.test/files/simple",
    );
    node.write("pip.py", "print('--index-url <url> https://b.test')");
    let install =
        "python3 -m pip install -q --target /tmp/t toy && ls /tmp/t/toy.py; ! env | grep hidden";
    let ran = node
        .sh("--allow @pip", install)
        .fails(0, "@pip is downloads.b.test, mirror.a.test\n");
    assert_eq!(ran.stdout, "/tmp/t/toy.py\n");
    assert!(
        !node
            .host("cat $AGENTNODE_CONFIG/*.json*")
            .contains("hidden")
    );

    node.events();
    assert_eq!(node.sh("--quiet --allow @pip", "true").stderr, "");
    assert_eq!(node.events(), "");
    node.write(
        "../home/.config/pip/pip.conf",
        "[global]\nindex-url = https://other.a.test/files/simple",
    );
    node.agentnode("policy explain mirror.a.test --allow @pip")
        .fails(1, "other.a.test");
}

#[test]
fn the_images_package_manager_is_asked_when_the_host_has_none() {
    let node = Node::in_lab();
    let image = crate::harness::engine::TestImage::on_base(
        &node,
        "ENV PIP_INDEX_URL=https://mirror.a.test/simple",
    );
    node.host("mkdir ../bin; ln -s $(which env nsenter) ../bin");
    let mut explain = node.command(
        format!(
            "policy explain mirror.a.test --allow @pip --allow @go --image {}",
            image.0
        )
        .split(' '),
    );
    let ran = Ran::of(explain.env("PATH", node.path("bin"))).fails(0, "@go is no host");
    assert!(
        ran.stdout.starts_with("allowed: mirror.a.test:443"),
        "{ran:#?}"
    );
}

#[test]
fn cargo_and_apt_name_their_indexes() {
    let node = Node::in_lab();
    node.write(
        "../home/.cargo/config.toml",
        "source.crates-io.replace-with = 'ours'\nsource.ours.registry = 'sparse+https://a.test/files/crates/'",
    );
    node.write(
        "../lab/www/files/crates/config.json",
        r#"{"dl": "https://b.test/redirect?https://store.b.test/"}"#,
    );
    node.write(
        "../sources.list",
        "deb http://me:hidden@apt.a.test/debian stable main\n",
    );
    node.write(
        "../apt.conf",
        &format!(
            "Dir::Etc::SourceList {:?};\nDir::Etc::SourceParts \"/none\";",
            node.path("sources.list")
        ),
    );
    let mut show = node.turn(
        "--allow @cargo,@apt",
        "grep sparse+https://a.test/files/crates/ ~/.cargo/config.toml",
    );
    let path = format!(
        "{}:{}",
        std::path::Path::new(env!("CARGO"))
            .parent()
            .unwrap()
            .display(),
        std::env::var("PATH").unwrap()
    );
    Ran::of(
        show.env("APT_CONFIG", node.path("apt.conf"))
            .env("PATH", path),
    )
    .fails(0, "@apt is apt.a.test:80\n")
    .fails(0, "@cargo is a.test, b.test, store.b.test\n");
}

#[test]
fn allowed_packages_are_connectors_that_a_ceiling_bounds() {
    let node = Node::new();
    node.write(
        "p.toml",
        "connectors.git = 'read'\npackages.allow = ['otter', 'git']",
    );
    assert!(
        node.agentnode("policy show p.toml")
            .ok()
            .contains("[connectors]\ngit = \"read\"\notter = \"write\"")
    );
    node.write("../state/policy.toml", "packages.allow = ['git']");
    node.sh("--policy p.toml", "true")
        .fails(125, "the connector otter");
}

#[test]
fn refs_and_history_are_grants_that_a_session_keeps_and_the_ceiling_bounds() {
    let node = Node::new().with_repository(&[("a", "")]);
    node.host("git branch release/1; git branch private");
    let plain = node.agentnode("run --workspace . --dry-run").ok();
    assert!(
        !plain.contains("refs") && !plain.contains("history"),
        "{plain}"
    );
    for (option, why) in [
        ("--ref=--all", "is not the name of a ref"),
        ("--ref=", "can't be empty"),
        ("--history 0", "is not a length of history"),
    ] {
        node.sh(&format!("--workspace . {option}"), "true")
            .fails(125, why);
    }

    node.sh(
        "--session work --workspace . --ref release/1 --history all",
        "true",
    )
    .ok();
    node.sh("--session work", "true").ok();
    let grants = &node.last_receipt()["grants"];
    assert!(
        grants["refs"][0] == "release/1" && grants["history"] == "all",
        "{grants}"
    );
    node.sh("--session work --ref private", "true")
        .fails(125, "would change workspace.refs");
    node.sh("--session work --history 3", "true")
        .fails(125, "would change workspace.history");

    node.write(
        "../state/policy.toml",
        "workspace = {refs = ['release/*'], history = 10}",
    );
    node.sh("--workspace . --ref private", "true")
        .fails(125, "doesn't allow copying the ref `private`");
    node.sh("--workspace . --history 11", "true")
        .fails(125, "allows up to 10");
    node.sh("--session short --workspace . --ref release/1", "true")
        .ok();
    assert_eq!(node.last_receipt()["grants"]["history"], 10);
    node.write("../state/policy.toml", "workspace.history = 5");
    let lowered = node.agentnode("run --session short --dry-run").ok();
    assert!(lowered.contains("history = 5"), "{lowered}");
}
