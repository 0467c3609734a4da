//! A ledger that is locked, and files of spend that can't be written.

use super::*;
use crate::state::ledger::{Month, lock, today};

/// What the ledger has as spent, and as reserved.
pub fn totals(rig: &Rig) -> (u64, u64) {
    Month::read(&rig.state, &today()).unwrap().totals("")
}

/// A test has one thread, so a wait for the lock on it would never end.
#[tokio::test]
async fn a_held_ledger_delays_calls_under_a_cap_and_nothing_else() {
    let rig = Rig::new("anthropic", "model.budget_usd = 5").await;
    let call = json!({"model": "m", "max_tokens": 100});
    let mut first = rig.post(MESSAGES, &call).await;
    let (provider, ..) = rig.accept().await;

    let held = lock(&rig.state).unwrap();
    answer(provider, &used(1)).await;
    assert!(read_all(&mut first).await.contains("200 OK"));
    let mut second = rig.post(MESSAGES, &call).await;
    assert!(
        tokio::time::timeout(Duration::from_millis(200), rig.accept())
            .await
            .is_err()
    );
    wait(30).await;
    assert!(rig.warnings.try_recv().unwrap().contains("`locks/spend`"));

    drop(held);
    answer(rig.accept().await.0, &used(1)).await;
    assert!(read_all(&mut second).await.contains("200 OK"));
    assert_eq!(
        (rig.record().await.cost_usd, totals(&rig)),
        (Some(0.0022), (2_200_000, 0))
    );
}

#[tokio::test]
async fn calls_that_no_cap_holds_go_on_while_the_ledger_is_held_and_are_recorded_afterwards() {
    for source in ["", "model = {budget_usd = 5, warn_only = true}"] {
        let rig = Rig::new("anthropic", source).await;
        let held = lock(&rig.state).unwrap();
        for _ in 0..2 {
            rig.exchange(MESSAGES, json!({"model": "m"}), &used(1))
                .await;
            wait(1).await;
        }
        let (_, ()) = tokio::join!(rig.record(), async { drop(held) });
        assert_eq!(totals(&rig), (2_200_000, 0));
    }
}

#[tokio::test]
async fn a_call_whose_agent_hangs_up_before_it_is_sent_costs_nothing() {
    let rig = Rig::new("anthropic", "model.budget_usd = 5").await;
    let held = lock(&rig.state).unwrap();
    let agent = rig.post(MESSAGES, json!({"model": "m"})).await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    drop(agent);
    tokio::time::sleep(Duration::from_millis(100)).await;
    drop(held);

    let (sent, _) = rig
        .exchange(
            MESSAGES,
            json!({"model": "m", "max_tokens": 4000}),
            &used(1),
        )
        .await;
    assert_eq!(sent["max_tokens"], 4000);
    assert_eq!(
        (rig.record().await.cost_usd, totals(&rig)),
        (Some(0.0011), (1_100_000, 0))
    );
}

#[tokio::test]
async fn a_call_that_cannot_be_reserved_in_a_batchs_file_is_neither_sent_nor_charged() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("spend.json");
    let shared_budget = SharedBudget::kept_in(file.clone()).unwrap();
    let capped = policy(&["model.budget_usd = 5"]);
    let rig = Rig::with(
        Providers::default().named("anthropic").unwrap(),
        &capped,
        shared_budget.clone(),
    )
    .await;
    std::fs::create_dir_all(file.join("in-the-way")).unwrap();
    for _ in 0..3 {
        assert!(
            rig.refusal(MESSAGES, json!({"model": "m"}))
                .await
                .contains("403")
        );
    }
    assert_eq!((shared_budget.totals(), totals(&rig)), ((0, 0), (0, 0)));
    assert!(rig.warnings.try_recv().unwrap().contains("spend.json"));

    std::fs::remove_dir_all(&file).unwrap();
    rig.exchange(MESSAGES, json!({"model": "m"}), &used(1))
        .await;
    rig.record().await;
    assert_eq!(
        SharedBudget::kept_in(file).unwrap().totals(),
        (1_100_000, 0)
    );
}
