//! A guest that lies, floods, stalls and stops mid-frame. The runner ends by itself, in its memory, and in its places.

use std::net::SocketAddrV4;
use std::time::Duration;

use crate::harness::impostor::{Act, Peer};
use crate::harness::provider::Provider;
use crate::harness::{Node, Ran, eventually, finish};
use crate::wire::codec::Codec;
use crate::wire::files::{FileKind, FileReply};
use crate::wire::frame::{FILES, FIRST_CONNECTION, Frame, STDOUT};
use crate::wire::message::GuestMessage;

/// Anthropic's, in policies/providers.toml.
const BROKER: &str = "127.0.0.1:29101";
const ALL_BUT_OUR_PLACES: &str = "cd ..; find . -path ./state -prune -o -path ./project/made -o -printf '%p %y %l\n' | sort; cat project/file outside/*";

fn run(act: Act, options: &str, provider: &str) -> (Node, Ran) {
    let node = Node::with_impostor(act).with_provider(provider);
    node.host("mkdir ../outside; echo kept | tee file > ../outside/file; ln -s ../outside link");
    let before = node.host(ALL_BUT_OUR_PLACES);
    let mut runner = node.in_memory_cap(&format!(
        "run --workspace . --provider anthropic --allow *.a.test --timeout 3s {options} -- true"
    ));
    let mut runner = runner
        .stdout(std::process::Stdio::null())
        .stderr(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    eventually("the runner ends", Duration::from_secs(200), || {
        runner.try_wait().unwrap().is_some()
    });
    let ran = finish(runner);
    assert!(
        !ran.stderr.contains("panicked") && !ran.stderr.contains('\x1b'),
        "{ran:?}"
    );
    assert_eq!(
        (
            node.host(ALL_BUT_OUR_PLACES),
            node.audit()
                .iter()
                .filter(|line| line["event"] == "turn")
                .count()
        ),
        (before, 1)
    );
    assert!(node.last_receipt().to_string().len() < 100_000);
    (node, ran)
}

/// Most of these wait for a time limit, so they wait together.
fn all_end(cases: &[(Act, &str, i32, &str)]) {
    let provider = Provider::running("true");
    std::thread::scope(|scope| {
        for (act, options, status, words) in cases {
            scope.spawn(|| run(*act, options, &provider.url).1.fails(*status, words));
        }
    });
}

fn entry(path: &[u8], kind: FileKind, size: u64) -> Vec<u8> {
    FileReply::Entry {
        path: path.into(),
        kind,
        size,
        stamp: 1,
    }
    .to_bytes()
}

/// The files are given smallest first, as the host asks for them.
fn hand_over(peer: &mut Peer, files: &[(&str, FileKind, &str)]) -> std::io::Result<()> {
    peer.exit()?;
    peer.reply(
        &FileReply::Entry {
            path: "file".into(),
            kind: FileKind::File,
            size: 5,
            stamp: 7,
        }
        .to_bytes(),
    )?;
    peer.reply(
        &FileReply::Entry {
            path: "link".into(),
            kind: FileKind::Link,
            size: 10,
            stamp: 7,
        }
        .to_bytes(),
    )?;
    for (path, kind, content) in files {
        peer.reply(&entry(path.as_bytes(), *kind, content.len() as u64))?;
    }
    peer.reply(&FileReply::Done.to_bytes())?;
    for (.., content) in files {
        peer.reply(
            &[
                FileReply::Content {
                    size: content.len() as u64,
                }
                .to_bytes(),
                (*content).into(),
            ]
            .concat(),
        )?;
    }
    Ok(())
}

fn flood(peer: &mut Peer, mut frames: impl FnMut(u32, &mut Vec<u8>)) -> std::io::Result<()> {
    peer.start()?;
    peer.drain()?;
    for number in 0..5000 {
        let mut bytes = Vec::new();
        frames(number, &mut bytes);
        peer.send_bytes(&bytes)?;
    }
    Ok(())
}

#[test]
fn an_honest_peer_has_its_file_applied() {
    let (node, ran) = run(
        |peer| hand_over(peer, &[("made", FileKind::File, "yes")]).and_then(|()| peer.stall()),
        "--apply",
        "http://127.0.0.1:1",
    );
    assert_eq!(
        (ran.ok().as_str(), node.read("made").as_deref()),
        ("", Some("yes"))
    );
}

#[test]
fn a_guest_that_lies_about_files_writes_nothing_elsewhere() {
    use FileKind::{File, Link};
    all_end(&[
        (
            |peer| {
                hand_over(
                    peer,
                    &[
                        ("../outside/file", File, "x"),
                        ("/tmp/x", File, "x"),
                        (".GIT/config\0", File, "x"),
                        ("\x1b[2J/../x", File, "x"),
                    ],
                )
                .and_then(|()| peer.stall())
            },
            "--apply",
            0,
            "and 1 more",
        ),
        (
            |peer| hand_over(peer, &[("link/file", File, "x")]).and_then(|()| peer.stall()),
            "--apply",
            125,
            "nothing was applied",
        ),
        (
            |peer| {
                hand_over(
                    peer,
                    &[
                        ("new", Link, "../outside"),
                        ("new/file", File, "through the link"),
                    ],
                )
                .and_then(|()| peer.stall())
            },
            "--apply-sensitive",
            125,
            "new/file",
        ),
        (
            |peer| {
                peer.exit()
                    .and(
                        peer.reply(
                            &[
                                entry(b"made", File, 1),
                                vec![3],
                                FileReply::Content { size: u64::MAX }.to_bytes(),
                            ]
                            .concat(),
                        ),
                    )
                    .and_then(|()| peer.stall())
            },
            "--apply",
            125,
            "unlike its listing",
        ),
        (
            |peer| {
                peer.exit()
                    .and(peer.reply(&[entry(b"made", File, u64::MAX), vec![3]].concat()))
                    .and_then(|()| peer.stall())
            },
            "--apply",
            125,
            "left out",
        ),
        (
            |peer| {
                hand_over(peer, &[])
                    .and(peer.wait_for(|frame| matches!(frame, Frame::Data(FILES, [5, ..]))))
                    .and(peer.reply(&entry(b"out/../../outside/file", File, 0)))
                    .and_then(|()| peer.stall())
            },
            "--output out:made",
            125,
            "can't be in a tree",
        ),
        (
            |peer| {
                peer.exit()
                    .and(peer.reply(&[1, 255, 255, 255, 255]))
                    .and(peer.reply(&vec![b'a'; 1 << 20]))
            },
            "",
            125,
            "cannot gather",
        ),
    ]);
}

#[test]
fn a_guest_that_floods_stays_within_the_runners_memory() {
    fn name(number: u32, bytes: &mut Vec<u8>) {
        let name = format!(
            "{number}.{}.a.test",
            ["x", "\x1b[2J", &"y".repeat(2000)][number as usize % 3]
        )
        .into();
        Frame::Message(&GuestMessage::LookUp { id: number, name }.to_bytes()).encode(bytes);
    }
    fn connection(address: SocketAddrV4, number: u32, bytes: &mut Vec<u8>) {
        let request = format!(
            "POST /v1/messages HTTP/1.1\r\ncontent-length: 30000000\r\n\r\n{:8000}",
            ""
        );
        for frame in [
            Frame::Open(FIRST_CONNECTION + number, address),
            Frame::Data(FIRST_CONNECTION + number, request.as_bytes()),
        ] {
            frame.encode(bytes);
        }
    }
    all_end(&[
        (|peer| flood(peer, name), "", 125, "the container failed"),
        (
            |peer| {
                flood(peer, |number, bytes| {
                    connection(BROKER.parse().unwrap(), number, bytes)
                })
            },
            "",
            125,
            "the container failed",
        ),
        (
            |peer| {
                flood(peer, |number, bytes| {
                    connection("127.64.0.1:443".parse().unwrap(), number, bytes)
                })
            },
            "",
            125,
            "the container failed",
        ),
        (
            |peer| {
                flood(peer, |_, bytes| {
                    Frame::Data(FILES, &[0; 4096]).encode(bytes)
                })
            },
            "",
            125,
            "more data than",
        ),
        (
            |peer| {
                peer.start()
                    .and(peer.send_bytes(&[2, 0, 0, 0, 2, 255, 255, 255, 255]))
                    .and_then(|()| peer.stall())
            },
            "",
            125,
            "oversized",
        ),
        (
            |peer| {
                peer.exit()?;
                for number in 0..9000 {
                    peer.reply(&entry(
                        format!("{}{number}", format!("{:249}/", "long").repeat(15)).as_bytes(),
                        FileKind::File,
                        0,
                    ))?;
                }
                Ok(())
            },
            "",
            125,
            "cannot gather",
        ),
    ]);
}

#[test]
fn a_guest_that_stalls_or_stops_cannot_hold_the_runner() {
    all_end(&[
        (|peer| peer.stall(), "", 125, "did not answer"),
        (
            |peer| peer.say(GuestMessage::Started).and_then(|()| peer.stall()),
            "",
            125,
            "out of turn",
        ),
        (
            |peer| {
                peer.say(GuestMessage::Ready {
                    interfaces: vec!["\x1b[2J".into()],
                    faults: Vec::new(),
                    tree: None,
                    limits: Vec::new(),
                })
                .and_then(|()| peer.stall())
            },
            "",
            125,
            "has a network",
        ),
        (
            |peer| {
                peer.start()
                    .and(peer.send_bytes(&[2, 0, 0, 0, 2, 0, 0, 1, 0, b'a']))
            },
            "",
            125,
            "the container failed",
        ),
        (
            |peer| {
                peer.start()
                    .and(peer.send_bytes(&[2, 0, 0, 0, 2, 0, 0, 1, 0, b'a']))
                    .and_then(|()| peer.stall())
            },
            "",
            125,
            "did not end the command",
        ),
        (
            |peer| {
                peer.start()
                    .and(peer.send(Frame::Data(STDOUT, b"a")))
                    .and(peer.say(GuestMessage::Exited {
                        status: 0,
                        peak_memory: None,
                        oom_kills: 0,
                    }))
                    .and_then(|()| peer.stall())
            },
            "",
            125,
            "never ended",
        ),
        (
            |peer| {
                peer.exit()
                    .and(peer.reply(&entry(b"made", FileKind::File, 1)[..5]))
            },
            "--apply --patch p",
            125,
            "cannot gather",
        ),
    ]);
}
