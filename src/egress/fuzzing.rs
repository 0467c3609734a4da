//! See `crate::fuzzing`.

use std::sync::LazyLock;

use super::git::{Push, packet};
use super::opening::{Opening, classify};
use crate::fuzzing::Target;
use crate::policy::Limits;
use crate::policy::network::{Host, PushLimits, Request};

pub fn hello(name: &'static str) -> Vec<u8> {
    let mut client =
        rustls::ClientConnection::new(crate::net::tls::client_config(), name.try_into().unwrap())
            .unwrap();
    let mut bytes = Vec::new();
    client.write_tls(&mut bytes).unwrap();
    bytes
}

/// More bytes never change a name that was read, and what starts as TLS is never let through as
/// plain.
pub const TLS_HELLO: Target = Target {
    check: |bytes| {
        let read = |bytes: &[u8]| match classify(bytes) {
            Ok(Some(Opening::Tls { server_name })) => Some(server_name),
            Ok(Some(Opening::Plain)) => {
                assert!(!matches!(bytes, [0x14..=0x18, 0x03, ..]));
                None
            }
            _ => None,
        };
        let early = read(&bytes[..bytes.len() * 3 / 4]);
        let whole = read(bytes);
        assert!(early.zip(whole).is_none_or(|(early, whole)| early == whole));
    },
    seeds: || {
        let split = hello("b.test")[5..]
            .chunks(60)
            .flat_map(|part| [&[0x16, 3, 1, 0, part.len() as u8], part].concat())
            .collect();
        vec![hello("a.test"), split]
    },
};

/// A push that may go ahead names only allowed branches, as a plainer reading of it finds them.
pub const GIT_PUSH: Target = Target {
    check: |body| {
        static LIMITS: LazyLock<PushLimits> = LazyLock::new(|| {
            let policy = "network = {allow = ['a.test'], rule = [{host = 'a.test', git = 'push', branches = ['agent/*']}]}";
            let network = crate::policy::parse(policy, "")
                .unwrap()
                .resolve(Limits::default(), &|_| Vec::new())
                .network;
            let permit = network
                .connect(&Host::parse("a.test").unwrap(), 443)
                .unwrap();
            network
                .request(&permit, &Request::new("POST", "/r/git-receive-pack", ""))
                .unwrap()
        });
        if !matches!(Push::parse(body), Ok(Some(push)) if push.refusal(&LIMITS).is_none()) {
            return;
        }
        let mut rest = body;
        while !rest.starts_with(b"0000") {
            let (line, after) = rest
                .split_at(usize::from_str_radix(str::from_utf8(&rest[..4]).unwrap(), 16).unwrap());
            let words: Vec<_> = line[4..]
                .split(|byte| *byte == 0)
                .next()
                .unwrap()
                .split(|byte| *byte == b' ')
                .collect();
            assert!(
                words[0] == b"shallow"
                    || (words[2].starts_with(b"refs/heads/agent/")
                        && words[1].iter().any(|digit| *digit != b'0'))
            );
            rest = after;
        }
    },
    seeds: || {
        let update = |branch| {
            packet(
                format!(
                    "{0} {0} refs/heads/{branch}\0 side-band-64k",
                    "1".repeat(40)
                )
                .as_bytes(),
            )
        };
        ["agent/b", "main"]
            .map(|second| [update("agent/a"), update(second), b"0000PACK".into()].concat())
            .into()
    },
};
