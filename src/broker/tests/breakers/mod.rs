//! Breakers stop a loop, and no honest work.

mod corpus;

use super::*;
use corpus::{Step, fails, healthy_runs, passes};

const ROUTES: [(&str, &str); 4] = [ANTHROPIC, CHAT, RESPONSES, GEMINI];

/// The request that brings the model the result of a step. The steps before it are left out, to
/// keep it small.
fn request(
    route: (&str, &str),
    task: &str,
    number: usize,
    Step {
        command,
        output,
        failed,
    }: &Step,
) -> Value {
    let id = format!("call_{number}");
    let arguments = json!({"command": command, "description": format!("Step {number}")});
    let prompt = json!({"role": "user", "content": task});
    let printed = format!(
        "Wall time: 0.{number} s\nProcess exited with code {}\n{output}",
        u8::from(*failed)
    );
    match route {
        ANTHROPIC => json!({"messages": [
            prompt,
            {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "Bash", "input": arguments}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": output, "is_error": failed}]},
        ]}),
        CHAT => json!({"messages": [
            prompt,
            {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "sh", "arguments": arguments.to_string()}}]},
            {"role": "tool", "tool_call_id": id, "content": printed},
        ]}),
        RESPONSES => json!({"input": [
            prompt,
            {"type": "function_call", "call_id": id, "name": "sh", "arguments": arguments.to_string()},
            {"type": "function_call_output", "call_id": id, "output": printed},
        ]}),
        _ => {
            let response = json!({if *failed { "error" } else { "output" }: output});
            json!({"contents": [
                {"role": "user", "parts": [{"text": task}]},
                {"role": "model", "parts": [{"functionCall": {"id": id, "name": "sh", "args": arguments}}]},
                {"role": "user", "parts": [{"functionResponse": {"id": id, "name": "sh", "response": response}}]},
            ]})
        }
    }
}

/// Returns whether the turn goes on.
async fn send(rig: &Rig, path: &str, body: Value, reply: &str) -> bool {
    let mut agent = rig.post(path, body).await;
    let provider = async {
        answer(rig.accept().await.0, reply).await;
        std::future::pending().await
    };
    tokio::select! { _ = read_all(&mut agent) => {}, () = provider => {} }
    rig.broker.governor.stop().is_none()
}

/// A reply that reads as one call to a tool, in any format.
fn calling_a_tool() -> String {
    let reply = json!({
        "content": [{"type": "tool_use"}],
        "choices": [{"message": {"tool_calls": [{"function": {"name": "sh"}}]}}],
        "output": [{"type": "function_call", "name": "sh"}],
        "candidates": [{"content": {"parts": [{"functionCall": {}}]}, "finishReason": "STOP"}],
        "usage": {"input_tokens": 900, "output_tokens": 100, "prompt_tokens": 900, "completion_tokens": 100},
        "usageMetadata": {"promptTokenCount": 900, "candidatesTokenCount": 100},
    });
    reply.to_string()
}

#[tokio::test]
async fn no_healthy_run_meets_a_default_guard() {
    for route @ (provider, path) in ROUTES {
        for (name, steps) in healthy_runs() {
            let rig = Rig::unattended(provider).await;
            for (number, step) in steps.iter().enumerate() {
                let goes_on = send(
                    &rig,
                    path,
                    request(route, "task", number, step),
                    &calling_a_tool(),
                )
                .await;
                assert!(
                    goes_on,
                    "{name}, at {path}: {:?}",
                    rig.record().await.explanation
                );
            }
            let record = rig.record().await;
            assert_eq!(record.calls, Some(steps.len() as u64), "{name}");
            assert!(
                record.withheld.is_empty() && record.warnings.is_empty(),
                "{name}: {record:?}"
            );
        }
    }
}

#[tokio::test]
async fn sub_agents_that_repeat_each_other_and_a_request_that_is_retried_are_no_loop() {
    let step = fails("git log", "not a repository");
    for route @ (provider, path) in ROUTES {
        let rig = Rig::unattended(provider).await;
        for number in 0..40 {
            assert!(
                send(
                    &rig,
                    path,
                    request(route, &format!("part {number}"), number, &step),
                    "{}"
                )
                .await
            );
        }
        for _ in 0..40 {
            rig.exchange_raw(
                path,
                request(route, "task", 0, &step),
                &error_reply(529, "Overloaded"),
            )
            .await;
        }
        assert_eq!(rig.broker.governor.stop(), None);
    }
}

#[tokio::test]
async fn resumed_sessions_may_write_their_whole_histories_to_the_cache() {
    let rig = Rig::unattended("anthropic").await;
    for tokens in [210_000, 950_000, 950_000, 210_000] {
        let reply = json!({"usage": {"cache_creation_input_tokens": tokens, "output_tokens": 50}});
        assert!(send(&rig, MESSAGES, json!({}), &reply.to_string()).await);
    }
}

#[tokio::test]
async fn a_real_loop_is_stopped_and_its_calls_and_the_option_are_named() {
    let back_and_forth = vec![
        passes("sed -i s/a/b/ f", ""),
        fails("make", "no"),
        passes("sed -i s/b/a/ f", ""),
    ];
    for route @ (provider, path) in ROUTES {
        for (cycle, breaker, within) in [
            (
                vec![fails("cat gone", "No such file")],
                "repeated_failures",
                10,
            ),
            (
                vec![fails("sleep 1; curl localhost", "refused")],
                "repeated_failures",
                100,
            ),
            (vec![passes("git status", "clean")], "stale_results", 31),
            (back_and_forth.clone(), "stale_results", 36),
        ] {
            let rig = Rig::unattended(provider).await;
            for (number, step) in cycle.iter().cycle().take(within).enumerate() {
                send(&rig, path, request(route, "task", number, step), "{}").await;
            }
            assert_eq!(
                rig.broker.governor.stop(),
                Some(Stop::Breaker(breaker)),
                "{path}"
            );
            let record = rig.record().await;
            let explanation = record.explanation.as_ref().unwrap();
            assert!(
                explanation.contains(&format!("`breakers.{breaker}`")),
                "{explanation}"
            );
            for step in &cycle {
                assert!(explanation.contains(&step.command), "{explanation}");
                assert!(!json!(record).to_string().contains(&step.command));
            }
        }
    }
}

#[tokio::test]
async fn each_breaker_trips_at_its_count_and_not_before() {
    let refuses = json!({"stop_reason": "refusal"}).to_string();
    for (breaker, limit, reply, last_round) in [
        ("repeated_failures", 3, "{}", 3),
        ("stale_results", 6, "{}", 7),
        ("rounds", 4, "{}", 5),
        ("tool_calls", 2, &calling_a_tool(), 3),
        ("refusals", 2, &refuses, 2),
        ("tokens_per_minute", 200_000, &used(90_000), 3),
    ] {
        let rig = Rig::new("anthropic", &format!("breakers.{breaker} = {limit}")).await;
        for number in 1..=last_round {
            let goes_on = send(
                &rig,
                MESSAGES,
                request(ANTHROPIC, "task", number, &fails("ls", "same")),
                reply,
            )
            .await;
            assert_eq!(goes_on, number < last_round, "{breaker}");
        }
        assert_eq!(rig.broker.governor.stop(), Some(Stop::Breaker(breaker)));
    }
}

#[test]
fn many_results_for_one_large_call_take_little_room() {
    let results = vec![json!({"type": "tool_result", "tool_use_id": 1}); 2000];
    let call = json!({"role": "assistant", "content": [{"id": 1, "input": "x".repeat(200_000)}]});
    let round = format::Format::round(
        &format::anthropic::Messages,
        &json!({"messages": [call, {"content": results}]}),
    );
    assert!(
        (1..20_000).contains(
            &round
                .results
                .iter()
                .map(|result| result.call.summary.len())
                .sum::<usize>()
        )
    );
}
