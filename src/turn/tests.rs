//! Whole turns, on the in-memory engine.

use std::fs::File;
use std::io::{Read, Write};
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use super::rig::Rig;
use super::*;
use crate::engine::memory::{Findings, InMemory, Process};
use crate::error::{Code, Error};
use crate::receipt::{Kind, Limit, Receipt};
use crate::sandbox::{Control, Service, Signal};
use crate::terminal::Output;
use crate::wire::link::Stream;
use crate::workspace::Pending;

async fn run_with(rig: &Rig, request: Request, io: Io) -> Report {
    Box::pin(run(&rig.runner, Recording::default(), Ok(request), io)).await
}

async fn run_policy(rig: &Rig, policy: &str) -> Report {
    run_with(rig, rig.request(policy), Io::default()).await
}

fn stored(rig: &Rig, report: &Report) -> Receipt {
    let path = rig.runner.state.receipt_path(&report.receipt.id);
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn edit(process: &Process) -> u8 {
    assert_eq!(process.read("a").as_deref(), Some("old"));
    process.write("a", "new");
    0
}

#[tokio::test]
async fn a_command_gets_its_words_and_variables_and_its_output_and_status_come_back() {
    let rig = Rig::new(InMemory::running(|process| {
        process.print(&format!(
            "{} {} {}",
            process.argv[0], process.env["HOME"], process.env["MODE"]
        ));
        7
    }));
    let mut request = rig.request("env = ['MODE']");
    request
        .grants
        .env_values
        .insert("MODE".into(), "given".into());
    let output = File::create(rig.path("output")).unwrap();
    let report = run_with(
        &rig,
        request,
        Io::detached(Output::to(&output), Output::default()),
    )
    .await;

    assert_eq!(report.exit_status(), 7);
    assert_eq!(rig.read("output").unwrap(), "work /home/agent given");
    rig.assert_nothing_left();
}

#[tokio::test]
async fn a_receipt_is_read_back_as_it_was_written() {
    let rig = Rig::new(InMemory::running(|process| {
        process.look_up("b.test");
        edit(process)
    }));
    let report = run_policy(&rig, "limits.cpus = 8").await;
    let receipt = stored(&rig, &report);
    assert_eq!(
        serde_json::json!(receipt),
        serde_json::json!(report.receipt)
    );
    assert_eq!(
        (receipt.changes.counts.modified, receipt.limits().cpus),
        (1, 1.0)
    );
}

#[tokio::test]
async fn changes_wait_unless_they_are_to_be_applied_and_the_command_succeeded() {
    for (apply, status, expected) in [(false, 0, "old"), (true, 1, "old"), (true, 0, "new")] {
        let rig = Rig::new(InMemory::running(move |process| edit(process) + status));
        let mut request = rig.request("");
        request.handling.apply = apply;
        let report = run_with(&rig, request, Io::default()).await;

        assert_eq!(rig.read("project/a").unwrap(), expected);
        let pending = Pending::of_turn(&rig.runner.state, &report.receipt.id).unwrap();
        assert_eq!(pending.is_some(), expected == "old");
        rig.assert_nothing_left();
    }
}

#[tokio::test]
async fn no_change_comes_back_from_a_read_only_workspace() {
    let rig = Rig::new(InMemory::running(|process| {
        process.remove("a");
        0
    }));
    assert_eq!(run_policy(&rig, "").await.receipt.changes.counts.deleted, 1);
    assert_eq!(
        run_policy(&rig, "workspace.read_only = true")
            .await
            .receipt
            .changes
            .counts
            .deleted,
        0
    );
}

#[tokio::test]
async fn a_refused_request_has_a_receipt_and_no_container() {
    let rig = Rig::new(InMemory::running(edit));
    let refusal = Error::new(Code::AboveCeiling, "no");
    let report = run(
        &rig.runner,
        Recording::default(),
        Err(refusal),
        Io::default(),
    )
    .await;
    let outcome = stored(&rig, &report).outcome;
    assert_eq!(
        (outcome.kind, outcome.code),
        (Kind::Refused, Some(Code::AboveCeiling))
    );
    assert_eq!(report.exit_status(), OUR_FAILURE);
    rig.assert_nothing_left();
}

#[tokio::test]
async fn nothing_runs_in_a_container_with_a_network_or_a_privilege() {
    let with_network = Findings {
        interfaces: vec!["eth0".into()],
        faults: Vec::new(),
    };
    let with_privilege = Findings {
        interfaces: Vec::new(),
        faults: vec!["has capabilities".into()],
    };
    for (findings, is_sealed) in [
        (with_network, false),
        (with_privilege, false),
        (Findings::default(), true),
    ] {
        let has_run = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&has_run);
        let engine = InMemory::running(move |_| flag.swap(true, Ordering::Relaxed).into());
        let rig = Rig::new(engine.finding(findings));
        let code = run_policy(&rig, "").await.receipt.outcome.code;

        assert_eq!(has_run.load(Ordering::Relaxed), is_sealed);
        assert_eq!(
            code,
            if is_sealed {
                None
            } else {
                Some(Code::HardeningDropped)
            }
        );
        rig.assert_nothing_left();
    }
}

#[tokio::test]
async fn a_limit_kills_the_command_and_its_changes_are_kept() {
    for (policy, limit) in [
        ("limits.timeout = '50ms'", Limit::Time),
        ("limits.disk = '1m'", Limit::Disk),
    ] {
        let rig = Rig::new(InMemory::running(|process| {
            edit(process);
            process.report_disk_use(2 << 20);
            process.wait_for_signal()
        }));
        let report = run_policy(&rig, policy).await;
        assert_eq!(
            (report.exit_status(), report.receipt.outcome.limit),
            (LIMIT_REACHED, Some(limit))
        );
        assert_eq!(report.receipt.changes.counts.modified, 1);
        rig.assert_nothing_left();
    }
}

#[tokio::test]
async fn an_interrupted_command_that_exits_0_has_nothing_applied() {
    let rig = Rig::new(InMemory::running(|process| {
        edit(process);
        process.wait_for_signal();
        0
    }));
    let (sender, controls) = mpsc::channel(1);
    let mut io = Io::default().controlled_by(controls);
    io.on_start = Some(Box::new(move || {
        sender.try_send(Control::Signal(Signal::Interrupt)).unwrap()
    }));
    let mut request = rig.request("");
    request.handling.apply = true;

    assert_eq!(run_with(&rig, request, io).await.exit_status(), 130);
    assert_eq!(rig.read("project/a").unwrap(), "old");
}

#[tokio::test]
async fn only_an_allowed_name_resolves_and_the_other_is_recorded() {
    let rig = Rig::new(InMemory::running(|process| {
        assert!(process.look_up("a.test").is_some() && process.look_up("b.test").is_none());
        0
    }));
    let report = run_policy(&rig, "network.allow = ['a.test']").await;
    let denied: Vec<_> = report
        .receipt
        .egress
        .denied
        .iter()
        .map(|denied| &denied.host)
        .collect();
    assert!(
        report.exit_status() == 0 && denied == ["b.test"],
        "{denied:?}"
    );
}

struct Doubler;

impl Service for Doubler {
    fn serve(self: Arc<Self>, _: SocketAddrV4, mut connection: Stream) -> BoxFuture<'static, ()> {
        async move {
            let number = connection.read_u8().await.unwrap();
            connection.write_u8(number * 2).await.unwrap();
        }
        .boxed()
    }
}

#[tokio::test]
async fn a_service_answers_at_its_address_and_nothing_does_at_another() {
    let address = "127.0.0.1:29100".parse().unwrap();
    let rig = Rig::new(InMemory::running(move |process| {
        assert_eq!(process.listening, [address]);
        let ask = |address| {
            let mut connection = process.connect(address);
            let mut answer = Vec::new();
            let _ = connection.write_all(&[21]);
            connection.read_to_end(&mut answer).unwrap();
            answer
        };
        assert!(ask("127.0.0.1:29101".parse().unwrap()).is_empty());
        ask(address)[0]
    }));
    let mut request = rig.request("");
    request.mcp_server = Some(McpServer {
        address,
        service: Arc::new(Doubler),
    });
    assert_eq!(
        run_with(&rig, request, Io::default()).await.exit_status(),
        42
    );
}

#[tokio::test]
async fn a_key_is_refused_as_a_variable_and_the_command_gets_a_placeholder() {
    const KEY: &str = "a-key-that-is-long-enough";
    let rig = Rig::new(InMemory::running(|process| {
        assert!(process.env.contains_key("ANTHROPIC_API_KEY"));
        process.env.values().any(|value| value.contains(KEY)).into()
    }));
    for (value, status) in [("harmless", 0), (KEY, OUR_FAILURE)] {
        let mut request = rig.request("model.providers = ['anthropic']\nenv = ['OTHER']");
        request.models.keys.insert("anthropic".into(), KEY.into());
        request
            .grants
            .env_values
            .insert("OTHER".into(), value.into());
        assert_eq!(
            run_with(&rig, request, Io::default()).await.exit_status(),
            status
        );
    }
}

/// So that a program can run a turn on any thread of its runtime.
#[tokio::test]
async fn a_turn_can_be_sent_to_another_thread() {
    let rig = Rig::new(InMemory::running(edit));
    let running = tokio::spawn(async move { run_policy(&rig, "").await.exit_status() });
    assert_eq!(running.await.unwrap(), 0);
}
