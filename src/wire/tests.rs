use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio_util::io::ReaderStream;

use super::codec::Codec;
use super::files::FileReply;
use super::frame::{Decoder, FIRST_CONNECTION, Frame, MAX_DATA, STDERR, STDIN, STDOUT};
use super::link::{Event, FixedStreams, Link};
use super::message::GuestMessage;
use super::window::{INITIAL_WINDOW, Window};
use crate::testing::seeded;

const ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 80);

fn link_to_peer() -> (Link, FixedStreams, DuplexStream) {
    let (ours, peer) = tokio::io::duplex(64 * 1024);
    let (incoming, outgoing) = tokio::io::split(ours);
    let (link, streams) = Link::open(ReaderStream::new(incoming), outgoing);
    (link, streams, peer)
}

fn encoded(frames: &[Frame<'_>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for frame in frames.iter() {
        frame.encode(&mut bytes);
    }
    bytes
}

async fn cause_of_end(mut link: Link) -> String {
    loop {
        if let Err(cause) = link.next().await {
            return cause.to_string();
        }
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn frames_survive_any_chunking(data in prop::collection::vec(any::<u8>(), 0..300), chunk in 1..40usize) {
        let frames = [
            Frame::Open(16, ADDRESS), Frame::Data(16, &data), Frame::Credit(2, 7),
            Frame::Message(&data), Frame::End(16), Frame::Close(16),
        ];
        let mut decoder = Decoder::new(MAX_DATA);
        let mut seen = 0;
        for part in encoded(&frames).chunks(chunk) {
            decoder.push(part);
            while let Some(frame) = decoder.next_frame().unwrap() {
                prop_assert_eq!(frame, frames[seen]);
                seen += 1;
            }
        }
        prop_assert_eq!(seen, frames.len());
    }

    #[test]
    fn what_decodes_is_no_larger_than_its_bytes(bytes in prop::collection::vec(0..6u8, 0..64)) {
        if let Ok(message) = GuestMessage::decode(&mut bytes.as_slice()) {
            prop_assert!(message.to_bytes().len() <= bytes.len());
        }
        if let Ok(reply) = FileReply::decode(&mut bytes.as_slice()) {
            prop_assert!(reply.to_bytes().len() <= bytes.len());
        }
    }
}

#[test]
fn windows_never_borrow_more_than_the_pool_and_give_it_back() {
    let mut pool = 1 << 20;
    let mut windows: Vec<_> = (0..50)
        .map(|_| (Window::default(), INITIAL_WINDOW))
        .collect();
    for _ in 0..20 {
        for (window, credit) in &mut windows {
            window.receive(*credit as usize).unwrap();
            *credit = window.consume(*credit as usize, true, &mut pool).unwrap();
        }
    }
    let total: u32 = windows.iter().map(|(_, credit)| credit).sum();
    assert_eq!(total + pool, (1 << 20) + 50 * INITIAL_WINDOW);
    for (window, _) in windows.iter() {
        window.release(&mut pool);
    }
    assert_eq!(pool, 1 << 20);
}

#[tokio::test]
async fn a_guest_that_breaks_a_rule_ends_the_link() {
    let too_much = vec![0; INITIAL_WINDOW as usize + 1];
    let open = Frame::Open(FIRST_CONNECTION, ADDRESS);
    for (bytes, cause) in [
        (encoded(&[Frame::Data(STDOUT, &too_much)]), "more data than"),
        (vec![2, 0, 0, 0, 2, 255, 255, 255, 255], "oversized"),
        (vec![9, 0, 0, 0, 0, 0, 0, 0, 0], "unknown frame"),
        (encoded(&[Frame::Message(&[200])]), "unknown GuestMessage"),
        (encoded(&[open, open]), "out of order"),
        (encoded(&[Frame::Open(STDOUT, ADDRESS)]), "out of order"),
    ] {
        let (link, _streams, mut peer) = link_to_peer();
        peer.write_all(&bytes).await.unwrap();
        let found = cause_of_end(link).await;
        assert!(found.contains(cause), "{found}");
    }
}

#[tokio::test]
async fn an_unread_stream_holds_up_no_other() {
    let (_link, mut streams, mut peer) = link_to_peer();
    let full = vec![0; INITIAL_WINDOW as usize];
    let frames = [
        Frame::Data(STDOUT, &full),
        Frame::Data(STDERR, b"hi"),
        Frame::End(STDERR),
    ];
    peer.write_all(&encoded(&frames)).await.unwrap();
    let mut text = String::new();
    streams.stderr.read_to_string(&mut text).await.unwrap();
    assert_eq!(text, "hi");
}

#[tokio::test]
async fn a_close_without_an_end_reads_as_an_error_after_the_data() {
    let (mut link, _streams, mut peer) = link_to_peer();
    let frames = [
        Frame::Open(16, ADDRESS),
        Frame::Data(16, b"part"),
        Frame::Close(16),
    ];
    peer.write_all(&encoded(&frames)).await.unwrap();
    let Ok(Event::Connection(ADDRESS, mut stream)) = link.next().await else {
        panic!()
    };
    let mut received = Vec::new();
    assert!(stream.read_to_end(&mut received).await.is_err());
    assert_eq!(received, b"part");
}

#[tokio::test(start_paused = true)]
async fn boundless_credit_from_a_guest_that_never_reads_buffers_little() {
    let (_link, mut streams, mut peer) = link_to_peer();
    peer.write_all(&encoded(&[Frame::Credit(STDIN, u32::MAX)]))
        .await
        .unwrap();
    let mut written = 0;
    let wait = Duration::from_secs(5);
    while let Ok(count) = tokio::time::timeout(wait, streams.stdin.write(&[0; 4096])).await {
        written += count.unwrap();
    }
    assert!(
        (INITIAL_WINDOW as usize + 1..1 << 20).contains(&written),
        "{written}"
    );
}
