//! Connections that wait for a yes.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::locks::{assert_echoes, wait_until_awaited};
use crate::harness::packages::Site;
use crate::harness::pty::Terminal;
use crate::harness::{Node, eventually, finish};

/// A server, the option that asks about it, and a command that fetches `hello` from it.
pub fn asked_about() -> (Site, String, String) {
    let site = Site::start();
    site.put("/", "", "hello\n");
    let endpoint = site.url.replace("http://127.0.0.1", "localhost");
    (
        site,
        format!("--ask {endpoint}"),
        format!("curl -s {endpoint}"),
    )
}

#[track_caller]
pub fn next_question(node: &Node) -> String {
    let mut id = Value::Null;
    eventually("it asks", Duration::from_secs(30), || {
        id = node.agentnode("approvals list --json").json()["waiting"][0]["id"].clone();
        id.is_string()
    });
    id.as_str().unwrap().into()
}

#[test]
fn a_connection_waits_with_the_clock_stopped_and_goes_on_when_it_is_approved_elsewhere() {
    let (node, (_site, ask, fetch)) = (Node::new(), asked_about());
    let turn = node.start(
        &format!("{ask} --timeout 4s --events ../events"),
        &format!("echo; {fetch}; {fetch}; {fetch}; true"),
    );
    let first = next_question(&node);
    std::thread::sleep(Duration::from_secs(4));
    node.agentnode(&format!("approvals allow {first}")).ok();
    node.agentnode(&format!("approvals deny {first}"))
        .fails(1, "is waiting");
    node.agentnode(&format!("approvals deny {}", next_question(&node)))
        .ok();
    assert_eq!(
        finish(turn).fails(0, "it needs a yes, and got none").stdout,
        "hello\n"
    );
    let events = node.read("../events").unwrap();
    let events: Vec<_> = events
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["event"].take())
        .collect();
    assert_eq!(
        json!(events),
        json!([
            "start", "question", "answer", "question", "answer", "denial", "end"
        ])
    );
    assert_eq!(node.last_receipt()["approvals"][0]["answer"], "once");
    node.assert_nothing_left();
}

#[test]
fn under_ci_it_is_denied_at_once_unless_a_yes_is_remembered() {
    let (node, (_site, ask, fetch)) = (Node::new(), asked_about());
    let in_ci = |options: &str| {
        let ran = crate::harness::Ran::of(
            node.turn(&format!("{ask} {options}"), &fetch)
                .env("CI", "true"),
        );
        (
            ran.stdout,
            node.last_receipt()["approvals"][0]["by"].clone(),
        )
    };
    node.write("other/file", "");
    let denied = (String::new(), json!("non_interactive"));
    assert_eq!(in_ci(""), denied);

    let turn = node.start(&ask, &format!("echo; {fetch}; {fetch}"));
    let id = next_question(&node);
    node.agentnode(&format!("approvals allow {id} --for 30d"))
        .ok();
    assert_eq!(finish(turn).ok(), "hello\nhello\n");
    assert_eq!(
        (in_ci(""), in_ci("--workspace other")),
        (("hello\n".into(), json!("remembered")), denied.clone())
    );
    assert_eq!(in_ci("--deny localhost"), (String::new(), Value::Null));
    node.agentnode(&format!("approvals revoke {id}")).ok();
    assert_eq!(in_ci(""), denied);
}

#[test]
fn on_its_terminal_the_agent_can_neither_draw_over_the_question_nor_answer_it() {
    let (node, (_site, ask, fetch)) = (Node::new(), asked_about());
    let script = format!(
        "({fetch} > got) & while [ ! -s got ]; do echo once; sleep 0.05; done; echo got $(cat got); read word; echo read:$word"
    );
    let mut terminal = Terminal::run(node.turn(&ask, &script));
    terminal.expect("Type once, turn, 30d or no: ");
    std::thread::sleep(Duration::from_millis(500));
    assert!(
        terminal.screen().ends_with("or no: "),
        "{:?}",
        terminal.screen()
    );
    terminal.press("turn\r");
    terminal.expect("got hello");
    assert!(terminal.is_raw());
    terminal.press("later\r");
    terminal.expect("read:later");
    assert!(terminal.status() == 0 && !terminal.is_raw());
}

/// What a terminal shows after this output, and the modes that it is in.
fn displayed(output: &str) -> (String, (u16, u16), Vec<u8>, bool) {
    let mut emulator = vt100::Parser::new(40, 120, 0);
    emulator.process(output.as_bytes());
    let screen = emulator.screen();
    (
        screen.contents(),
        screen.cursor_position(),
        screen.input_mode_formatted(),
        screen.hide_cursor(),
    )
}

#[test]
fn a_question_takes_y_and_leaves_a_full_screen_agent_as_it_was() {
    // One draws on the terminal's first screen, as Claude Code does, and one on its second.
    for (screen, is_asked_to_redraw) in [("", false), (r"\e[?1049h", true)] {
        let (node, (_site, ask, fetch)) = (Node::new(), asked_about());
        let script = format!(
            r"stty -echo; trap 'drawn=again' WINCH
            printf '{screen}\e[?25l\e[?1000;1004;2004h\e[2;30r\e[1;1Htop\e[40;1Hstatus\e[9;9Hmiddle'
            read; {fetch} > got; until read; do :; done; echo got $(cat got) drawn:$drawn"
        );
        let mut terminal = Terminal::run(node.turn(&ask, &script));
        terminal.expect("middle");
        let before = displayed(&terminal.screen());
        terminal.press("\r");
        terminal.expect("or no: ");
        let (words, _, input_modes, hides_cursor) = displayed(&terminal.screen());
        assert!(
            words.contains("may it reach localhost") && !words.contains("middle"),
            "{words}"
        );
        assert_eq!((input_modes, hides_cursor), (displayed("").2, false));

        terminal.press("y\r");
        eventually("the screen is back", Duration::from_secs(30), || {
            displayed(&terminal.screen()) == before && terminal.is_raw()
        });
        std::thread::sleep(Duration::from_secs(1));
        terminal.press("\r");
        terminal.expect(if is_asked_to_redraw {
            "got hello drawn:again"
        } else {
            "got hello drawn:\r"
        });
        assert_eq!(terminal.status(), 0);
        assert_eq!(node.last_receipt()["approvals"][0]["answer"], "once");
    }
}

#[test]
fn a_turn_is_served_while_its_answer_waits_for_a_lock() {
    for lock in ["approvals", "audit"] {
        let (node, (_site, ask, fetch)) = (Node::new(), asked_about());
        let mut turn = node.start(
            &ask,
            &format!("echo; {fetch} > got & read word; echo $word; wait; cat got"),
        );
        let id = next_question(&node);
        let held = node.hold_lock(lock);
        node.agentnode(&format!("approvals allow {id} --for 30d"))
            .ok();
        wait_until_awaited(&held);
        assert_echoes(&mut turn);
        drop(held);
        assert_eq!(finish(turn).ok(), "hello\n");
    }
}
