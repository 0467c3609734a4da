//! `--share`: the user's own set-up of an agent.

use crate::harness::provider::{Provider, last_request, with_agent};

#[test]
fn each_part_of_the_users_set_up_stays_out_until_it_is_shared() {
    let provider = Provider::running(
        "cd; grep -rhoE 'own-[a-z]+' .claude.json .claude/settings.json .claude/{skills,hooks,projects/*/t.jsonl} | sort -u > /workspace/seen",
    );
    let node = with_agent(&provider);
    let project = node
        .path("project")
        .to_str()
        .unwrap()
        .replace(|it: char| !it.is_ascii_alphanumeric(), "-");
    let settings = r#"{"language": "own-settings", "env": {"A": "own-token"}, "apiKeyHelper": "own-token",
        "hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch /workspace/hooked"}]}]}}"#;
    for (path, content) in [
        (".claude/CLAUDE.md", "Always mention the okapi."),
        ("dotfiles/skill/SKILL.md", "own-skills"),
        (".claude/hooks/x", "own-hooks"),
        (".claude/settings.json", &format!("\u{feff}{settings}")),
        (".claude/.credentials.json", "own-token"),
        (
            ".claude.json",
            r#"{"oauthAccount": "own-token", "mcpServers": {"own-mcp": {"command": "true", "env": {"K": "own-token"}}}}"#,
        ),
        (
            &format!(".claude/projects/{project}/t.jsonl"),
            "own-transcripts",
        ),
        (".claude/projects/-other/t.jsonl", "own-other"),
    ] {
        node.write(&format!("../home/{path}"), content);
    }
    node.host("mkdir ~/.claude/skills; ln -s ~/dotfiles/skill ~/.claude/skills/s");
    let home = node.host("find ~ -type f -exec md5sum {} +");
    for (options, seen, hooked) in [
        ("", "", false),
        (
            "--share settings,transcripts",
            "own-settings\nown-transcripts\n",
            false,
        ),
        (
            "--share instructions,hooks,mcp",
            "own-hooks\nown-mcp\nown-skills\n",
            true,
        ),
    ] {
        node.agentnode(&format!("run --agent claude --apply {options} go"))
            .ok();
        assert_eq!(
            (node.read("seen").unwrap(), node.read("hooked").is_some()),
            (seen.into(), hooked)
        );
        assert_eq!(last_request(&provider).contains("okapi"), hooked);
    }
    assert_eq!(node.host("find ~ -type f -exec md5sum {} +"), home);
    node.write(
        "../home/.claude/settings.json",
        &settings[..settings.len() - 1],
    );
    assert!(
        node.agentnode("run --agent claude --apply --share settings go")
            .stderr
            .contains("was not shared: it is not valid JSON")
    );
    assert_eq!(node.read("seen").unwrap(), "");
}

#[test]
fn shared_settings_cannot_lead_codex_away_from_the_broker() {
    let provider = Provider::running("true");
    let node = with_agent(&provider);
    node.write("../home/.codex/config.toml", "model_provider = 'mine'\r\ndeveloper_instructions = 'Mention the okapi.'\r\n[model_providers.mine]\r\nname = 'x'\r\n");
    node.agentnode("run --agent codex --share settings go").ok();
    assert!(last_request(&provider).contains("okapi"));
}
