//! What every engine must do. Each check is run on each engine; `make test-kubernetes` and `test-current` bring theirs.

use std::io::{Read, Write};
use std::net::TcpListener;

use crate::harness::engines::Kind;
use crate::harness::provider::{Provider, key};
use crate::harness::{Node, Ran, finish, signal};
use crate::{
    conformance, death, environments, inside, isolation, joining, limits, live_changes,
    live_copying, ports, projects, services, stdio, widening,
};

macro_rules! checks {
    ($kind:ident $marks:tt $($file:ident::$check:ident)*) => { $(checks!(@one $kind $marks $file::$check);)* };
    (@one $kind:ident [$(#[$mark:meta])*] $file:ident::$check:ident) => {
        #[test]
        $(#[$mark])*
        fn $check() {
            super::$file::$check(super::Kind::$kind);
        }
    };
}

macro_rules! suite {
    ($kind:ident $marks:tt) => {
        checks!($kind $marks
            isolation::the_command_has_no_privileges_and_cannot_gain_any
            isolation::only_the_scratch_directories_can_be_written
            isolation::the_network_is_loopback_alone_and_not_the_hosts
            isolation::only_named_variables_come_from_the_host
            isolation::the_command_cannot_reach_or_stop_the_guest
            isolation::nothing_carries_over_to_the_next_turn
            inside::pip_installs_into_home_and_a_login_shell_finds_the_program
            inside::shared_memory_follows_the_memory_limit_and_filling_it_loses_no_change
            stdio::both_outputs_pass_byte_for_byte_and_apart
            stdio::the_exit_status_is_the_commands
            stdio::a_reader_that_leaves_gives_the_command_sigpipe
            stdio::a_slow_reader_loses_nothing_and_keeps_no_container
            conformance::input_and_signals_reach_the_command
            conformance::the_broker_and_allowed_hosts_are_reached_and_nothing_else
            conformance::a_session_keeps_its_files_and_changes_wait_for_apply
            conformance::a_package_runs_from_its_read_only_tree
            conformance::the_doctor_proves_the_isolation
            limits::time_is_limited
            limits::time_is_limited_while_nobody_reads_the_output
            limits::disk_is_limited_wherever_the_bytes_are_put
            joining::two_hundred_commands_at_once_each_get_their_own_output_and_status
            joining::a_timeout_kills_the_commands_whole_tree_and_nothing_else
            joining::nothing_is_left_after_stop_or_the_runners_death
            live_changes::changes_are_shown_and_applied_while_the_turn_goes_on
            live_copying::files_and_directories_are_copied_both_ways
            ports::a_published_port_leads_from_loopback_alone_to_a_server_on_the_turns_own
            projects::a_large_setups_result_is_each_turns_own_to_change
            services::a_service_is_sealed_reached_by_name_and_kept_by_a_session
            widening::a_running_turn_is_allowed_one_more_host_and_no_other
            death::the_command_dies_with_its_runner_and_another_turn_does_not
            death::a_killed_runners_changes_are_gathered_by_the_next_command
        );
    };
}

/// An engine without these must refuse instead.
macro_rules! kernel_limits {
    ($kind:ident $marks:tt) => {
        checks!($kind $marks
            limits::memory_is_limited_and_the_guest_outlives_the_command
            limits::files_do_not_count_as_memory
            limits::processes_are_limited
            limits::processor_time_is_limited_to_what_the_engine_has
        );
    };
}

mod native {
    checks!(Native [] environments::an_environment_is_built_under_the_gate_once_and_the_turn_stays_sealed);
    suite!(Native []);
    kernel_limits!(Native []);
}

mod docker {
    checks!(Docker [] environments::an_environment_is_built_under_the_gate_once_and_the_turn_stays_sealed);
    suite!(Docker []);
    kernel_limits!(Docker []);
}

mod podman {
    checks!(Podman [] environments::an_environment_is_built_under_the_gate_once_and_the_turn_stays_sealed);
    suite!(Podman []);
    kernel_limits!(Podman []);
}

mod rootless_podman {
    checks!(RootlessPodman [] environments::an_environment_is_built_under_the_gate_once_and_the_turn_stays_sealed);
    suite!(RootlessPodman []);
    checks!(RootlessPodman [] conformance::a_limit_that_cannot_be_enforced_is_refused_unless_it_is_waived);
}

mod kubernetes {
    suite!(Kubernetes [#[ignore = "`make test-kubernetes` runs it"]]);
    kernel_limits!(Kubernetes [#[ignore = "`make test-kubernetes` runs it"]]);
}

mod restricted_kubernetes {
    suite!(RestrictedKubernetes [#[ignore = "`make test-kubernetes` runs it"]]);
    kernel_limits!(RestrictedKubernetes [#[ignore = "`make test-kubernetes` runs it"]]);
}

mod current_docker {
    suite!(CurrentDocker [#[ignore = "`make test-current` runs it"]]);
    kernel_limits!(CurrentDocker [#[ignore = "`make test-current` runs it"]]);
}

mod current_podman {
    suite!(CurrentPodman [#[ignore = "`make test-current` runs it"]]);
    kernel_limits!(CurrentPodman [#[ignore = "`make test-current` runs it"]]);
}

pub fn input_and_signals_reach_the_command(kind: Kind) {
    let node = Node::on(kind);
    node.host(
        "head -c 20M /dev/urandom > ../sent; $AGENTNODE run -- cat < ../sent | cmp - ../sent",
    );
    let turn = node.start(
        "--workspace .",
        "trap 'touch told; exit 9' TERM; echo up; sleep 60 & wait",
    );
    signal(&turn, rustix::process::Signal::TERM);
    finish(turn).fails(9, "1 added");
}

pub fn the_broker_and_allowed_hosts_are_reached_and_nothing_else(kind: Kind) {
    let (provider, servers) = (
        Provider::running("true"),
        [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()),
    );
    let [allowed, other] = servers
        .each_ref()
        .map(|server| server.local_addr().unwrap().port());
    let [server, unlisted] = servers;
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let _ = (
                client.read(&mut [0; 4096]),
                client.write_all(b"HTTP/1.0 200 OK\r\n\r\nserved\n"),
            );
        }
    });
    let node = Node::on(kind).with_provider(&provider.url);
    let script = format!(
        r#"curl -s $ANTHROPIC_BASE_URL/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" -o /dev/null -w '%{{http_code}}\n' \
            -d '{{"model": "claude-sonnet-4-5", "max_tokens": 99, "messages": [{{"role": "user", "content": "hi"}}]}}'
        curl -s localhost:{allowed}; curl -s localhost:{other}; echo other $?
        getent hosts a.test > /dev/null; echo listed $?; getent hosts b.test; echo unlisted $?; env >&2"#
    );
    let ran = node.sh(
        &format!("--provider anthropic --allow localhost:{allowed},a.test"),
        &script,
    );
    assert!(ran.stderr.contains("ANTHROPIC_API_KEY=") && !ran.stderr.contains(&key()));
    assert_eq!(ran.ok(), "200\nserved\nother 7\nlisted 0\nunlisted 2\n");
    unlisted.set_nonblocking(true).unwrap();
    assert!(unlisted.accept().is_err());
    let receipt = node.last_receipt();
    assert!(
        receipt["model"]["calls"] == 1 && receipt["egress"]["denied"][0]["host"] == "b.test",
        "{receipt}"
    );
}

pub fn a_session_keeps_its_files_and_changes_wait_for_apply(kind: Kind) {
    let node =
        Node::on(kind).with_repository(&[("edited", "old\n"), ("deleted", ""), ("untouched", "")]);
    let first = "git status --short && echo new > edited && rm deleted && echo note > ~/kept && touch /tmp/lost";
    assert_eq!(node.sh("--session s --workspace .", first).ok(), "");
    let node = node.with_env("AGENTNODE_ENGINE", "");
    assert_eq!(
        node.sh(
            "--session s",
            "cat edited ~/kept; ls /tmp; stat -c %a untouched; touch added"
        )
        .ok(),
        "new\nnote\n644\n"
    );
    assert_eq!(node.host("git status --short"), "");
    node.agentnode("collect s").ok();
    node.agentnode("apply").ok();
    assert_eq!(
        node.host("git status --short"),
        " D deleted\n M edited\n?? added\n"
    );
    assert_eq!(node.volumes("session"), [""; 0]);
    node.assert_nothing_left();
}

pub fn a_package_runs_from_its_read_only_tree(kind: Kind) {
    let node = Node::on(kind);
    node.install(
        "otter",
        "",
        "import os\ndef run(): return [os.access(it, os.W_OK) for it in (__file__, '/pack', '/tmp')]",
    );
    assert_eq!(
        node.result("otter", "{}"),
        serde_json::json!([false, false, true])
    );
}

pub fn the_doctor_proves_the_isolation(kind: Kind) {
    let node = Node::on(kind);
    assert!(
        node.agentnode("sandbox doctor")
            .ok()
            .contains("ok    isolation")
    );
    let product = [
        "docker ",
        "podman ",
        "podman ",
        "kubernetes ",
        "kubernetes ",
        "docker ",
        "podman ",
        "native ",
    ][kind as usize];
    assert!(
        node.last_receipt()["engine"]
            .as_str()
            .unwrap()
            .starts_with(product)
    );
}

/// A user gets control groups only from systemd, and this Podman has none.
pub fn a_limit_that_cannot_be_enforced_is_refused_unless_it_is_waived(kind: Kind) {
    let node = Node::on(kind).with_env("AGENTNODE_WAIVE", "");
    assert_eq!(
        node.sh("", "echo ran")
            .fails(125, "can't limit memory, swap, cpus, pids")
            .fails(125, "cgroup v2")
            .stdout,
        ""
    );
    node.sh("--waive memory,swap,pids", "true")
        .fails(125, "can't limit cpus");
    assert!(
        node.agentnode("sandbox doctor")
            .stdout
            .contains("FAIL  limits")
    );
    node.write(
        "p.toml",
        "[limits]\nwaive = ['Memory', 'swap', 'cpus', 'pids']\n[setup]\nrun = 'touch built'",
    );
    assert_eq!(
        node.sh("--policy p.toml --workspace .", "ls built").ok(),
        "built\n"
    );
    assert_eq!(
        node.last_receipt()["waived"],
        serde_json::json!(["memory", "swap", "cpus", "pids"])
    );

    // An engine that has the limit keeps it, and a ceiling that sets one doesn't let it go.
    let able = Node::new();
    able.sh(
        "--waive memory --memory 64m",
        "python3 -c 'b\"x\" * (400 << 20)'",
    )
    .fails(124, "memory limit");
    assert!(able.last_receipt()["waived"].is_null());
    node.write("../state/policy.toml", "limits.memory = '1g'");
    Ran::of(&mut node.turn("--policy p.toml", "true"))
        .fails(125, "doesn't allow waiving the memory limit");
}
