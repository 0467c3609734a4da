//! What must hold for any input to the parsers that we wrote. `make fuzz` searches for an input
//! that breaks one, and the test below tries a fixed few thousand. Only those two builds have this
//! module.

use crate::json::Json;
use crate::policy::FromText;
use crate::policy::network::{Grant, Host, Pattern};
use crate::wire::codec::Codec;
use crate::wire::files::FileReply;
use crate::wire::frame::{Decoder, Frame, MAX_DATA};
use crate::wire::message::{GuestMessage, HostMessage};

#[path = "guest/query.rs"]
mod query;

pub struct Target {
    /// Panics if the input breaks a rule.
    pub check: fn(&[u8]),
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub use crate::broker::fuzzing::STREAM_METERING;
pub use crate::egress::fuzzing::{GIT_PUSH, TLS_HELLO};
pub use crate::workspace::fuzzing::CHANGE_SETS;

pub fn texts(seeds: &[&str]) -> Vec<Vec<u8>> {
    seeds.iter().map(|seed| seed.as_bytes().into()).collect()
}

/// How the bytes are cut up changes nothing, and nothing decodes to more than its bytes.
pub const FRAMES: Target = Target {
    check: |bytes| {
        let decoded = |size: usize| {
            let mut again = Vec::new();
            let is_valid = decode_and_encode(bytes, size.max(1), &mut again).is_ok();
            (again, is_valid)
        };
        let whole = decoded(bytes.len());
        assert!(whole.0.len() <= bytes.len() && whole == decoded(1 + bytes.len() % 7));
    },
    seeds: || {
        let ready = GuestMessage::Ready {
            interfaces: vec!["eth0".into()],
            faults: Vec::new(),
            tree: Some((1, 2)),
            limits: vec![3],
        }
        .to_bytes();
        let mut bytes = Vec::new();
        let address = std::net::SocketAddrV4::new([127, 0, 0, 1].into(), 80);
        let frames = [
            Frame::Message(&ready),
            Frame::Open(16, address),
            Frame::Data(4, &[3]),
            Frame::Credit(1, 9),
            Frame::End(2),
            Frame::Close(16),
        ];
        for frame in frames {
            frame.encode(&mut bytes);
        }
        vec![bytes]
    },
};

fn decode_and_encode(bytes: &[u8], chunk_size: usize, again: &mut Vec<u8>) -> std::io::Result<()> {
    let mut decoder = Decoder::new(MAX_DATA);
    for chunk in bytes.chunks(chunk_size) {
        decoder.push(chunk);
        while let Some(frame) = decoder.next_frame()? {
            frame.encode(again);
            if let Frame::Message(body) | Frame::Data(_, body) = frame {
                assert!(is_no_larger::<GuestMessage>(body));
                assert!(is_no_larger::<HostMessage>(body));
                assert!(is_no_larger::<FileReply>(body));
            }
        }
    }
    Ok(())
}

fn is_no_larger<T: Codec>(mut body: &[u8]) -> bool {
    let size = body.len();
    T::decode(&mut body).map_or(true, |value| value.to_bytes().len() <= size)
}

/// A reply repeats the query's id and question, adds one record at most, and is never taken for a
/// query.
pub const DNS: Target = Target {
    check: |packet| {
        let Some(query) = query::Query::parse(packet) else {
            return;
        };
        let found = query.reply(Some([127, 64, 0, 1].into()));
        let missing = query.reply(None);
        assert!(
            missing[..2] == packet[..2]
                && packet[12..].starts_with(&missing[12..])
                && query.name.len() < packet.len()
        );
        assert_eq!(
            found.len() - missing.len(),
            if query.kind == query::TYPE_A { 16 } else { 0 }
        );
        assert!(query::Query::parse(&found).is_none());
    },
    seeds: || vec![b"\x12\x34\x01\0\0\x01\0\0\0\0\0\x01\x01a\x04test\0\0\x01\0\x01\0\0\x29".into()],
};

/// A name has one spelling, a grant reads back as itself, and it never matches a name that merely
/// ends alike.
pub const HOST_PATTERNS: Target = Target {
    check: |bytes| {
        let text = String::from_utf8_lossy(bytes);
        if let Ok(host) = Host::parse(&text) {
            for byte in host.as_str().bytes() {
                assert!(matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_'));
            }
            assert_eq!(Host::parse(host.as_str()).ok().as_ref(), Some(&host));
            if let Ok(lookalike) = Host::parse(&format!("x{host}")) {
                assert!(!Pattern::exact(host.clone(), 443).matches(&lookalike, 443));
                assert!(
                    !Pattern::parse(&format!("*.{host}"))
                        .is_ok_and(|wildcard| wildcard.matches(&lookalike, 443)
                            || wildcard.matches(&host, 443))
                );
            }
        }
        if let Ok(Grant::Hosts(patterns)) = Grant::from_text(&text) {
            for pattern in patterns {
                let again = Grant::from_text(&pattern.as_grant());
                assert!(
                    pattern.covers(&pattern)
                        && matches!(again, Ok(Grant::Hosts(again)) if again.contains(&pattern))
                );
            }
        }
    },
    seeds: || {
        texts(&[
            "api.example.com",
            "*.Example.co.uk:8443",
            "localhost:5432",
            "bücher.example.",
            "@public",
            "xn--bcher-kva.test",
        ])
    },
};

/// Each way of writing a value reads back to the same canonical text, and serde reads that as it
/// read the source.
pub const CANONICAL_JSON: Target = Target {
    check: |bytes| {
        let Some(value) = str::from_utf8(bytes)
            .ok()
            .and_then(|source| Json::parse(source).ok())
        else {
            return;
        };
        let canonical = value.canonical();
        for written in [
            canonical.clone(),
            value.line(),
            value.readable(),
            value.pretty(),
        ] {
            assert_eq!(
                Json::parse(&written)
                    .map(|again| again.canonical())
                    .as_ref(),
                Ok(&canonical)
            );
        }
        fn without_numbers(value: serde_json::Value) -> serde_json::Value {
            match value {
                serde_json::Value::Number(_) => 0.into(),
                serde_json::Value::Array(items) => items.into_iter().map(without_numbers).collect(),
                serde_json::Value::Object(fields) => fields
                    .into_iter()
                    .map(|(key, inner)| (key, without_numbers(inner)))
                    .collect(),
                other => other,
            }
        }
        if let (Ok(source), Ok(again)) = (
            serde_json::from_slice(bytes),
            serde_json::from_str(&canonical),
        ) {
            assert_eq!(without_numbers(source), without_numbers(again));
        }
    },
    seeds: || {
        texts(&[
            r#"{"b": [1, -0.0, 1e21, 1.5E-7, 123456789012345678901234567890], "a": {"é": "\ud83d\ude00\n\u0000", "": null}, "c": true}"#,
        ])
    },
};

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    fn holds_near_its_seeds(target: &Target, cases: u32) {
        let seeds = (target.seeds)();
        for seed in &seeds {
            (target.check)(seed);
        }
        let edits =
            prop::collection::vec((0..4, any::<Index>(), any::<Index>(), any::<u8>()), 1..4);
        let mut runner = proptest::test_runner::TestRunner::new(crate::testing::seeded(cases));
        let tried = runner.run(
            &(prop::sample::select(seeds), edits),
            |(mut input, edits)| {
                for (kind, place, other, byte) in edits {
                    let [place, other] = [place, other].map(|index| index.index(input.len() + 1));
                    let start = place.min(other);
                    let end = place.max(other);
                    match kind {
                        0 => drop(input.splice(place..(place + 1).min(input.len()), [byte])),
                        1 => input.insert(place, byte),
                        2 => drop(input.drain(start..end)),
                        _ => drop(input.splice(end..end, input[start..end].to_vec())),
                    }
                }
                (target.check)(&input);
                Ok(())
            },
        );
        tried.unwrap();
    }

    macro_rules! seeded_runs {
        ($($name:ident: $target:ident $cases:literal,)*) => {$(
            #[test]
            fn $name() {
                holds_near_its_seeds(&$target, $cases);
            }
        )*};
    }

    seeded_runs! {
        frames: FRAMES 3000,
        dns: DNS 3000,
        tls_hello: TLS_HELLO 1000,
        host_patterns: HOST_PATTERNS 3000,
        stream_metering: STREAM_METERING 1000,
        change_sets: CHANGE_SETS 200,
        canonical_json: CANONICAL_JSON 3000,
        git_push: GIT_PUSH 3000,
    }
}
