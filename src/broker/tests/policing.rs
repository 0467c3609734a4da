use super::*;

#[tokio::test]
async fn tools_outside_the_list_and_hosted_ones_are_removed_wherever_they_are() {
    let function = |name| json!({"type": "function", "name": name, "function": {"name": name}});
    for ((provider, path), body) in [
        (
            ANTHROPIC,
            json!({
                "tools": [{"name": "Read"}, {"name": "Bash"}, {"type": "web_search_20250305", "name": "Read"}, {"type": "bash_20250124", "name": "Bash"}],
                "tool_choice": {"type": "tool", "name": "Bash"}, "mcp_servers": [{"url": "hosted"}],
                "messages": [{"content": [{"type": "tool_addition", "tool": {"name": "Bash"}}, {"type": "tool_addition", "tool": {"type": "hosted_1", "name": "Read"}}]}],
            }),
        ),
        (
            CHAT,
            json!({"tools": [function("Read"), function("Bash")], "functions": [{"name": "Bash"}], "web_search_options": {}, "plugins": [{"id": "hosted"}]}),
        ),
        (
            RESPONSES,
            json!({
                "tools": [{"type": "web_search"}, {"type": "mcp", "server_url": "hosted"}, {"type": "shell", "environment": {"type": "hosted"}}],
                "input": [{"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": [function("Read"), function("Bash"), {"type": "web_search"}]}]}],
            }),
        ),
        (
            GEMINI,
            json!({"tools": [{"function_declarations": [{"name": "Read"}, {"name": "Bash"}], "google_search": {"hosted": 1}}, {"urlContext": {"hosted": 1}}]}),
        ),
    ] {
        for (list, kept) in [("['Read']", true), ("[]", false)] {
            let sent = Rig::new(provider, &format!("model.tools = {list}"))
                .await
                .exchange(path, body.clone(), "{}")
                .await
                .0
                .to_string();
            assert!(
                sent.contains("Read") == kept
                    && !["Bash", "hosted", "web_search"]
                        .iter()
                        .any(|word| sent.contains(word)),
                "{sent}"
            );
        }
    }
    let granted = json!({"tools": [{"type": "web_search_20250305"}]});
    assert_eq!(
        Rig::new("anthropic", "model.hosted_tools = ['web_search']")
            .await
            .exchange(MESSAGES, granted.clone(), "{}")
            .await
            .0,
        granted
    );
}

#[tokio::test]
async fn a_call_to_a_tool_outside_the_list_never_reaches_the_agent() {
    let block = |name, input| json!({"type": "tool_use", "name": name, "input": input});
    let call = |index, name, arguments| json!({"index": index, "function": {"name": name, "arguments": arguments}});
    let delta = |call| json!({"choices": [{"delta": {"tool_calls": [call]}}]});
    let item = |name, input| json!({"type": "custom_tool_call", "name": name, "input": input});
    let output = json!({"output": [item("Bash", "harm"), item("Read", "fine"), {"type": "local_shell_call", "action": "harm"}]});
    let parts = json!({"candidates": [{"content": {"parts": [{"functionCall": {"name": "Bash", "args": "harm"}}, {"functionCall": {"name": "Read", "args": "fine"}}]}}]});
    for ((provider, path), reply) in [
        (ANTHROPIC, json!({"content": [block("Bash", "harm"), block("Read", "fine")]}).to_string()),
        (
            ANTHROPIC,
            events(&[
                json!({"index": 0, "content_block": block("Bash", "")}),
                json!({"type": "content_block_delta", "index": 0, "delta": "harm"}),
                json!({"index": 1, "content_block": block("Read", "fine")}),
            ]) + "data: unreadable harm\n\n",
        ),
        (
            CHAT,
            json!({"choices": [{"message": {"tool_calls": [call(0, "Bash", "harm"), call(0, "Read", "fine")]}}]})
                .to_string(),
        ),
        (
            CHAT,
            events(&[
                delta(call(0, "Bash", "")),
                delta(call(1, "Read", "")),
                delta(call(0, "", "harm")),
                delta(call(1, "harm", "fine")),
            ]),
        ),
        (
            CHAT,
            events(&[
                delta(json!({"function": {"name": "Read", "arguments": "fine"}})),
                delta(json!({"function": {"name": "Bash", "arguments": "harm"}})),
            ]),
        ),
        (RESPONSES, output.to_string()),
        (
            RESPONSES,
            events(&[
                json!({"output_index": 0, "item": item("Bash", "")}),
                json!({"output_index": 0, "delta": "harm"}),
                json!({"response": output}),
            ]),
        ),
        (GEMINI, events(&[parts])),
    ] {
        let rig = Rig::new(provider, "model.tools = ['Read']").await;
        let (_, got) = rig.exchange(path, json!({}), &reply).await;
        assert!(got.contains("fine") && got.contains("`Bash` is not allowed") && !got.contains("harm"), "{got}");
        assert!(rig.record().await.withheld.contains("a call to Bash"));
    }
}

#[tokio::test]
async fn other_models_urls_and_stored_state_are_refused_unless_granted() {
    let user = |part| json!({"model": "m", "messages": [{"content": [part]}]});
    for ((provider, path), body) in [
        (ANTHROPIC, json!({"model": "other"})),
        (
            ("anthropic", "/v1/messages/count_tokens"),
            json!({"model": "other"}),
        ),
        (
            ANTHROPIC,
            json!({"model": "m", "fallbacks": [{"model": "other"}]}),
        ),
        (
            ANTHROPIC,
            json!({"model": "m", "tools": [{"type": "advisor_1", "model": "other"}]}),
        ),
        (CHAT, json!({"model": "m", "models": ["other"]})),
        (
            ("gemini", "/v1/models/other:generateContent"),
            json!({"model": "m"}),
        ),
        (
            ("gemini", "/v1/models/m:countTokens"),
            json!({"generate_content_request": {"model": "models/other"}}),
        ),
        (
            ANTHROPIC,
            user(
                json!({"type": "tool_result", "content": [{"source": {"type": "url", "url": "https://a.test"}}]}),
            ),
        ),
        (
            ANTHROPIC,
            user(json!({"source": {"type": "file", "file_id": "f"}})),
        ),
        (CHAT, user(json!({"image_url": {"url": "https://a.test"}}))),
        (
            RESPONSES,
            json!({"model": "m", "input": [{"content": [{"file_url": "https://a.test"}]}]}),
        ),
        (
            RESPONSES,
            json!({"model": "m", "previous_response_id": "r"}),
        ),
        (
            GEMINI,
            json!({"contents": {"parts": {"file_data": {"file_uri": "https://a.test"}}}}),
        ),
        (GEMINI, json!({"cached_content": "c"})),
        (
            RESPONSES,
            json!({"model": "m", "input": [{"id": "msg_1", "type": null}]}),
        ),
    ] {
        let refusal = Rig::new(
            provider,
            "model = {models = ['m'], hosted_tools = ['advisor']}",
        )
        .await
        .refusal(path, &body)
        .await;
        assert!(refusal.contains("403"), "{body}: {refusal}");
        let granted = Rig::new(
            provider,
            "model = {url_inputs = true, account_state = true}",
        )
        .await;
        assert!(
            granted
                .exchange(path, body, "{}")
                .await
                .1
                .contains("200 OK")
        );
    }
    Rig::new("openai", "")
        .await
        .exchange(
            CHAT.1,
            user(json!({"image_url": {"url": "data:image/png;base64,AA"}})),
            "{}",
        )
        .await;
}

#[tokio::test]
async fn a_body_that_could_be_read_two_ways_is_not_forwarded() {
    let rig = Rig::new("gemini", "").await;
    let deep = "[".repeat(500);
    let wide = format!("{{\"a\": [{}0]}}", "0,".repeat(600_000));
    for body in [
        "",
        "[]",
        "{} {}",
        r#"{"a": {"b": 1, "\u0062": 2}}"#,
        r#"{"tool_config": 1, "toolConfig": 2}"#,
        &deep,
        &wide,
    ] {
        let refusal = rig.refusal(GEMINI.1, body).await;
        assert!(refusal.contains(r#"{"error":{"code":400,"#), "{refusal}");
    }
}
