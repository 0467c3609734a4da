//! `agentnode` alone, on a terminal.

use std::time::Duration;

use crate::harness::eventually;
use crate::harness::provider::{Provider, with_agent};
use crate::harness::pty::Terminal;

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
        ("Mine", "jjjjjjjj\r"),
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
        ("daily", "jjjjjjjjj\r"),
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
