//! What programs find inside a turn.

use crate::harness::engine::TestImage;
use crate::harness::engines::Kind;
use crate::harness::packages::Site;
use crate::harness::{Node, Ran};

const SET_LOCALE: &str =
    r#"python3 -c 'import locale; locale.setlocale(locale.LC_ALL, "")' && locale charmap"#;

#[test]
fn a_locale_or_a_terminal_that_the_image_lacks_is_replaced() {
    let node = Node::new()
        .with_env("LANG", "en_US.UTF-8")
        .with_env("LC_ALL", "de_DE@euro")
        .with_env("TERM", "xterm-ghostty");
    let ran = node.sh(
        "--quiet",
        &format!("{SET_LOCALE}; tput colors; echo $LANG $LC_ALL $TERM"),
    );
    assert_eq!(ran.stderr, "");
    assert_eq!(ran.ok(), "UTF-8\n256\nC.UTF-8 C.UTF-8 xterm-256color\n");
    assert_eq!(
        node.sh("--env LANG=xx --env TERM", "echo $LANG $TERM").ok(),
        "xx xterm-ghostty\n"
    );
}

#[test]
fn a_locale_or_a_terminal_that_the_image_has_is_kept() {
    let node = Node::new();
    let image = TestImage::on_base(
        &node,
        "RUN cd /usr/lib/locale && cp -r C.utf8 fr_FR.utf8 && cp -r C.utf8 de_DE.utf8 \
            && localedef --add-to-archive de_DE.utf8 && rm -r de_DE.utf8",
    );
    for (locale, terminal) in [
        ("fr_FR.UTF-8", "screen"),
        ("de_DE.UTF-8", "dumb"),
        ("POSIX", "vt100"),
    ] {
        let mut turn = node.turn(
            &format!("--image {}", image.0),
            &format!("{SET_LOCALE} > /dev/null && echo $LANG $TERM"),
        );
        assert_eq!(
            Ran::of(turn.env("LANG", locale).env("TERM", terminal)).ok(),
            format!("{locale} {terminal}\n")
        );
    }
}

#[test]
fn the_images_path_and_a_setups_hold_in_a_login_shell() {
    let node = Node::new();
    let image = TestImage::on_base(
        &node,
        "RUN mkdir /own && ln -s /bin/true /own/git\nENV PATH=/own:$PATH",
    );
    let setup =
        "[setup]\nrun = 'mkdir ~/tools && ln -s /bin/true ~/tools/made'\npath = ['~/tools']\n";
    node.write("setup.toml", setup);
    let script = "for shell in bash sh; do $shell -lc 'which git made'; done";
    let found = node
        .sh(&format!("--policy setup.toml --image {}", image.0), script)
        .ok();
    assert_eq!(found, "/own/git\n/home/agent/tools/made\n".repeat(2));
}

pub fn pip_installs_into_home_and_a_login_shell_finds_the_program(kind: Kind) {
    let index = Site::start();
    let node = index.as_index_of(Node::on(kind));
    index.add_wheel(node.wheel("toy", "1", "def main(): print(__file__.split('/lib/')[0])"));
    let script = "pip install --quiet toy && toy && bash -lc toy";
    assert_eq!(
        node.sh("--allow @pip", script).ok(),
        "/home/agent/.local\n".repeat(2)
    );
}

pub fn shared_memory_follows_the_memory_limit_and_filling_it_loses_no_change(kind: Kind) {
    let node = Node::on(kind).with_repository(&[("file", "old\n")]);
    let shared = "python3 -c \"from multiprocessing.shared_memory import SharedMemory as Shared
block = Shared(create=True, size=128 << 20); block.buf[::4096] = bytes(32768); block.unlink()\"";
    node.sh("", shared).ok();
    let fill = "echo new > file; cat /dev/zero > /dev/shm/full; du -m /dev/shm/full";
    let ran = node
        .sh("--memory 128m --workspace . --apply", fill)
        .fails(0, "No space left");
    assert_eq!(
        (ran.stdout.as_str(), node.read("file").unwrap().as_str()),
        ("96\t/dev/shm/full\n", "new\n")
    );
}
