//! A turn on a terminal.

use rustix::process::Signal;

use crate::harness::pty::Terminal;
use crate::harness::{Node, signal};

#[test]
fn the_command_gets_a_terminal_with_its_size_and_its_keys() {
    let node = Node::new();
    let mut terminal = Terminal::run(node.turn(
        "",
        "trap 'stty size' WINCH; stty size; read line; echo got $line; while :; do sleep 0.1; done",
    ));
    terminal.expect("40 120");
    assert!(terminal.is_raw());
    terminal.press("typed\r");
    terminal.expect("got typed");
    terminal.resize(30, 90);
    terminal.expect("30 90");
    terminal.press("\x03");
    assert_eq!(terminal.status(), 130);
    assert!(!terminal.is_raw());
    assert!(node.last_receipt()["grants"]["limits"]["timeout_ms"].is_null());
}

#[test]
fn the_terminal_is_restored_when_the_command_is_ended() {
    let node = Node::new();
    let mut terminal = Terminal::run(node.turn("", r"printf '\e[?1049h\e[?25lup'; sleep 60"));
    terminal.expect("up");
    signal(&terminal.child, Signal::TERM);
    assert_eq!(terminal.status(), 143);
    terminal.expect("\x1b[?25h\x1b[?1049l");
    assert!(!terminal.is_raw());
}

#[test]
fn output_cannot_reach_the_clipboard() {
    let node = Node::new();
    let terminal = Terminal::run(node.turn("", r"printf '\e[31mred\e[0m\e]52;c;c3RvbGVu\a then'"));
    terminal.expect("exited 0");
    assert!(
        terminal.screen().contains("\x1b[31mred\x1b[0m then")
            && !terminal.screen().contains("c3RvbGVu")
    );
}

#[test]
fn a_diff_and_a_summary_cannot_hide_what_they_show() {
    let node = Node::new();
    let ran = node.sh(
        "--workspace .",
        r"printf 'bad\r\e[2Kgood\n' > $'a\e[2J'; mkfifo $'b\e[2J'",
    );
    assert!(
        ran.stderr.contains(r"b\u{1b}[2J") && !ran.stderr.contains('\x1b'),
        "{ran:#?}"
    );
    let terminal = Terminal::run(node.command(["diff"]));
    terminal.expect(r"+bad\r\u{1b}[2Kgood");
    assert!(!terminal.screen().contains("\x1b[2"));
    assert!(node.agentnode("diff").ok().contains("+bad\r\x1b[2Kgood\n"));
}
