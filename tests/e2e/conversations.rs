//! Real agents continue a conversation in a session, with a prompt or under tmux.

use std::time::Duration;

use crate::harness::provider::{Provider, last_request, with_agent};
use crate::harness::pty::Terminal;
use crate::harness::{Node, eventually};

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
