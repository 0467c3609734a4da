//! Real agents as people use them: in sessions, under tmux, behind an SDK, and with their own set-up.

use std::time::Duration;

use crate::harness::packages::downloaded;
use crate::harness::provider::{KEY_PARTS, Provider};
use crate::harness::pty::Terminal;
use crate::harness::{Node, Ran, eventually};

fn with_agent(provider: &Provider) -> Node {
    Node::new()
        .with_provider(&provider.url)
        .with_repository(&[("a", "")])
}

fn last_request(provider: &Provider) -> String {
    provider.requests().pop().unwrap()["body"].to_string()
}

#[test]
fn claude_code_and_codex_each_continue_a_conversation() {
    for agent in ["claude", "codex"] {
        let provider = Provider::running("echo turn >> count");
        let node = with_agent(&provider);
        node.agentnode(&format!(
            "run --agent {agent} --session talk remember-the-zebra"
        ))
        .ok();
        node.agentnode("run --session talk and-the-giraffe").ok();
        assert!(
            ["remember-the-zebra", "and-the-giraffe"]
                .iter()
                .all(|prompt| last_request(&provider).contains(prompt)),
            "{agent}"
        );
        node.agentnode(&format!("run --agent {agent} --session apart hello"))
            .ok();
        assert!(!last_request(&provider).contains("zebra"));
        assert_eq!(
            node.host("$AGENTNODE apply talk; cat count"),
            "turn\nturn\n"
        );
    }
}

/// Ends the test's own tmux server, and the turn, however the test ends.
struct Tmux<'a>(&'a Node);

impl Tmux<'_> {
    fn run(&self, words: &str) -> String {
        self.0.host(&format!(
            "LANG=C.UTF-8 tmux -S ../tmux.sock -f /dev/null {words}"
        ))
    }

    #[track_caller]
    fn expect(&self, text: &str, times: usize) {
        let seen = || self.run("capture-pane -p -S -200");
        let appears = std::panic::AssertUnwindSafe(|| {
            eventually(text, Duration::from_secs(60), || {
                seen().matches(text).count() >= times
            })
        });
        assert!(std::panic::catch_unwind(appears).is_ok(), "{}", seen());
    }

    fn say(&self, word: &str) {
        eventually(word, Duration::from_secs(60), || {
            self.run(&format!("send-keys C-u {word}"));
            std::thread::sleep(Duration::from_millis(500));
            self.run("capture-pane -p").contains(word)
        });
        self.run("send-keys Enter");
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        self.0.agentnode("collect work");
        let _ = self
            .0
            .program("tmux")
            .args(["-S", "../tmux.sock", "kill-server"])
            .output();
    }
}

#[test]
fn interactive_claude_code_works_under_tmux_across_detach_and_attach() {
    let provider = Provider::running("echo turn >> count");
    let node = with_agent(&provider);
    node.agentnode("run --agent claude --session work remember-the-okapi")
        .ok();
    let tmux = Tmux(&node);
    tmux.run("new-session -d -x 120 -y 50 'bash --norc'");
    tmux.run("send-keys '$AGENTNODE run --session work --detach && $AGENTNODE attach' Enter");
    tmux.expect("shift+tab", 1);
    tmux.say("zebra");
    tmux.expect("MOCK_DONE", 2);
    tmux.run("send-keys C-]");
    tmux.expect("goes on", 1);

    tmux.run("new-window '$AGENTNODE attach work; sleep 60'");
    tmux.expect("zebra", 1);
    // tmux's own client comes and goes too.
    let mut client = node.program("tmux");
    client.args(["-S", "../tmux.sock", "attach"]);
    let mut client = Terminal::run(client);
    client.expect("zebra");
    client.press("\x02d");
    assert_eq!(client.status(), 0);
    tmux.say("giraffe");
    eventually("the third answer", Duration::from_secs(60), || {
        provider.requests().len() >= 6
    });
    assert!(
        ["okapi", "zebra", "giraffe"]
            .iter()
            .all(|word| last_request(&provider).contains(word))
    );
    node.agentnode("collect work").ok();
    tmux.expect("1 added", 1);
    assert_eq!(node.host("$AGENTNODE apply; wc -l < count"), "3\n");
}

const SDK_CLIENT: &str = "
import asyncio, sys
from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, PermissionResultAllow, ResultMessage
async def allow(tool, arguments, _):
    print('asked', tool)
    return PermissionResultAllow()
async def main():
    options = ClaudeAgentOptions(cli_path=sys.argv[1], can_use_tool=allow, include_partial_messages=True,
        permission_mode='default', extra_args={'append-system-prompt-file': '../prompt.txt'})
    async with ClaudeSDKClient(options) as client:
        for prompt in ('remember the zebra', 'and the giraffe'):
            await client.query(prompt)
            messages = [message async for message in client.receive_response()]
            print(any(type(it).__name__ == 'StreamEvent' for it in messages), messages[-1].result)
asyncio.run(main())";

#[test]
fn the_python_agent_sdk_holds_a_conversation_through_the_shim_with_no_key_inside() {
    let [first, second] = KEY_PARTS;
    let search = format!(
        "cat /proc/[0-9]*/environ 2>/dev/null | grep -ac -f <(printf %s%s {first} {second}) > found; echo $ANTHROPIC_API_KEY >> found"
    );
    let provider = Provider::running(&search);
    let node = with_agent(&provider);
    node.write("../prompt.txt", "Speak like an okapi.");
    node.agentnode("shim claude -- --budgt 1")
        .fails(2, "--budgt");
    let shim = node.agentnode("shim claude -- --budget 5 --apply").ok();
    let python = downloaded("clients/bin/python");
    let ran = Ran::of(
        node.program(python.to_str().unwrap())
            .args(["-c", SDK_CLIENT, shim.trim()]),
    );
    assert_eq!(ran.ok(), "asked Bash\nTrue MOCK_DONE\n".repeat(2));
    assert!(
        ["okapi", "zebra", "giraffe"]
            .iter()
            .all(|word| last_request(&provider).contains(word))
    );
    assert_eq!(node.read("found").unwrap(), "0\nagentnode-brokered-0\n");
    node.assert_nothing_left();
}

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

#[test]
fn the_chooser_goes_back_with_its_answers_and_runs_or_saves_what_it_showed() {
    let provider = Provider::running("true");
    let node = with_agent(&provider);
    node.write(
        "../state/agents/Mine.toml",
        "\u{feff}version = 1\r\nprovider = 'openai'\r\ncommand = ['sh', '-c', 'echo $(ls) ran']\r\n",
    );
    assert!(node.agentnode("").ok().contains("Usage:"));
    let choose = |steps: &[(&str, &str)]| {
        let mut terminal = Terminal::run(node.command([""; 0]));
        let mut seen = 0;
        for (question, keys) in steps {
            eventually(question, Duration::from_secs(20), || {
                terminal.screen()[seen..].contains(question) && terminal.is_raw()
            });
            seen = terminal.screen().len();
            terminal.press(keys);
        }
        assert_eq!(
            (terminal.status(), terminal.is_raw()),
            (if steps.len() == 1 { 130 } else { 0 }, false)
        );
        terminal
    };
    choose(&[("Which agent", "\x03")]);
    let saved = choose(&[
        ("Mine", "jjj\r"),
        ("Which directory", "nowhere\r"),
        ("can't be the workspace", "\x15\r"),
        ("Space ticks", "jj \r"),
        ("budget", "1.5\x1b"),
        ("[x] @github", "\r"),
        ("> 1.5_", "\r"),
        ("What now", "j\r"),
        ("name", "daily\r"),
    ]);
    assert!(
        saved.screen().contains("api.github.com") && saved.screen().contains("budget_usd = 1.5")
    );
    let ran = choose(&[
        ("daily", "jjjj\r"),
        ("Which directory", "\r"),
        ("Space ticks", "\r"),
        ("budget", "\r"),
        ("What now", "\r"),
    ]);
    ran.expect("a ran");
    assert_eq!(node.last_receipt()["grants"]["model"]["budget_usd"], 1.5);
    node.write("../state/agents/Mine.toml", "version = 1\ncomand = []");
    node.agentnode("run --agent mine hello")
        .fails(125, "Mine.toml, line 2");
}

#[test]
fn completions_load_and_the_manual_has_every_command() {
    let node = Node::bare();
    let complete = "source <($AGENTNODE completions bash); COMP_WORDS=(agentnode run --ses); COMP_CWORD=2; _agentnode agentnode --ses run; echo $COMPREPLY";
    assert_eq!(node.host(complete), "--session\n");
    let page = node.agentnode("man").ok();
    assert!(
        page.contains(".TH agentnode 1")
            && page.contains("AGENTNODE SANDBOX DOCTOR")
            && page.contains(r"\-\-apply\-sensitive")
    );
}
