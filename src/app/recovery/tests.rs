//! What a turn leaves when it is cut short, on the in-memory engine.

use tokio::sync::oneshot;

use super::sweep;
use crate::engine::memory::InMemory;
use crate::error::Code;
use crate::policy::Name;
use crate::receipt::Receipt;
use crate::turn::rig::Rig;
use crate::turn::{self, Io, Recording};
use crate::workspace::Pending;

fn named_cut() -> Recording {
    Recording {
        id: Some("cut".into()),
        ..Recording::default()
    }
}

/// Sweeps, and returns the receipt's code and how many new files are pending.
async fn recover(rig: &Rig) -> (Option<Code>, u64) {
    assert_eq!(rig.engine.container_count(), 1);
    sweep(&rig.runner).await;
    rig.assert_nothing_left();
    let receipt: Receipt =
        serde_json::from_str(&rig.read("state/receipts/cut.json").unwrap()).unwrap();
    let pending = Pending::of_turn(&rig.runner.state, &Name::parse("cut").unwrap())
        .unwrap()
        .unwrap();
    (receipt.outcome.code, pending.counts().added)
}

#[tokio::test]
async fn a_turn_that_is_dropped_leaks_nothing_and_loses_nothing() {
    let (tell, has_written) = oneshot::channel();
    let tell = std::sync::Mutex::new(Some(tell));
    let rig = Rig::new(InMemory::running(move |process| {
        process.write("made", "");
        tell.lock().unwrap().take().unwrap().send(()).unwrap();
        process.wait_for_signal()
    }));
    let running = Box::pin(turn::run(
        &rig.runner,
        named_cut(),
        Ok(rig.request("")),
        Io::default(),
    ));
    tokio::select! {
        _ = running => panic!("the command never ends by itself"),
        _ = has_written => {}
    }
    wait_for_abandonment(&rig).await;
    assert_eq!(recover(&rig).await, (Some(Code::RunnerDied), 1));
}

#[tokio::test]
async fn the_changes_of_a_lost_container_are_gathered_later() {
    let rig = Rig::new(InMemory::running(|process| {
        process.write("made", "");
        process.lose_container();
        0
    }));
    let report = Box::pin(turn::run(
        &rig.runner,
        named_cut(),
        Ok(rig.request("")),
        Io::default(),
    ))
    .await;
    assert!(report.lost_changes);
    wait_for_abandonment(&rig).await;
    assert_eq!(recover(&rig).await, (Some(Code::GuestFailed), 1));
}

/// A process that another test is starting holds a copy of the lock until it has started.
async fn wait_for_abandonment(rig: &Rig) {
    while crate::state::lease::Lease::is_held(&rig.runner.state, &Name::parse("cut").unwrap()) {
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
}
