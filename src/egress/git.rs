//! The commands at the start of a git push, and git's own way to refuse them.

use crate::policy::network::{Denial, PushLimits};

/// Room for several thousand updates.
const MAX_COMMANDS: usize = 1 << 20;
const FLUSH: &[u8] = b"0000";

#[derive(Debug, Default)]
pub struct Push {
    updates: Vec<Update>,
    capabilities: Vec<String>,
}

#[derive(Debug)]
struct Update {
    reference: String,
    deletes: bool,
}

impl Push {
    /// `None` until the list of commands is whole. Anything but plain updates is refused, a signed
    /// push included, since what isn't understood can't be checked.
    pub fn parse(body: &[u8]) -> Result<Option<Self>, Denial> {
        let mut push = Self::default();
        let mut rest = body;
        while body.len() - rest.len() <= MAX_COMMANDS
            && let Some(prefix) = rest.get(..4)
        {
            if prefix == FLUSH {
                return Ok(Some(push));
            }
            let Ok(bytes) = hex::decode(prefix) else {
                return Err(Denial::Push);
            };
            let length = usize::from(bytes[0]) << 8 | usize::from(bytes[1]);
            if length <= 4 {
                return Err(Denial::Push);
            }
            let Some((packet, after)) = rest.split_at_checked(length) else {
                break;
            };
            push.add(str::from_utf8(&packet[4..]).map_err(|_| Denial::Push)?)?;
            rest = after;
        }
        if body.len() > MAX_COMMANDS {
            Err(Denial::Push)
        } else {
            Ok(None)
        }
    }

    fn add(&mut self, line: &str) -> Result<(), Denial> {
        let line = line.strip_suffix('\n').unwrap_or(line);
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        self.capabilities
            .extend(capabilities.split_whitespace().map(String::from));
        let is_id = |word: &str| {
            [40, 64].contains(&word.len()) && word.bytes().all(|digit| digit.is_ascii_hexdigit())
        };
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["shallow", id] if is_id(id) => {}
            [old, new, reference]
                if is_id(old)
                    && is_id(new)
                    && !reference.contains(char::is_control)
                    && reference.len() < 4096 =>
            {
                self.updates.push(Update {
                    reference: reference.into(),
                    deletes: new.bytes().all(|digit| digit == b'0'),
                });
            }
            _ => return Err(Denial::Push),
        }
        Ok(())
    }

    /// `None` if it may go ahead. Otherwise the report that makes git say why, for each branch.
    pub fn refusal(&self, limits: &PushLimits) -> Option<Vec<u8>> {
        let allowed = |update: &Update| limits.check(&update.reference, update.deletes).is_ok();
        if self.updates.iter().all(allowed) {
            return None;
        }
        let lines = self.updates.iter().map(|update| {
            let why = match (allowed(update), update.deletes) {
                (true, _) => "another update in this push was refused",
                (false, true) => "the policy allows no deletion",
                (false, false) => "the policy doesn't allow a push to this ref",
            };
            packet(format!("ng {} agentnode: {why}\n", update.reference).as_bytes())
        });
        let report = [
            packet(b"unpack ok\n"),
            lines.flatten().collect(),
            FLUSH.into(),
        ]
        .concat();
        if !self
            .capabilities
            .iter()
            .any(|capability| capability.starts_with("side-band"))
        {
            return Some(report);
        }
        Some(
            report
                .chunks(990)
                .flat_map(|part| packet(&[&[1], part].concat()))
                .chain(FLUSH.iter().copied())
                .collect(),
        )
    }
}

pub(super) fn packet(content: &[u8]) -> Vec<u8> {
    [format!("{:04x}", content.len() + 4).as_bytes(), content].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_are_read_only_when_whole() {
        let zero = "0".repeat(40);
        let one = "1".repeat(40);
        let lines = [
            format!("shallow {one}\n"),
            format!("{zero} {one} refs/heads/a\0 report-status"),
            format!("{one} {zero} refs/heads/b"),
        ];
        let body = [
            lines
                .iter()
                .flat_map(|line| packet(line.as_bytes()))
                .collect(),
            FLUSH.to_vec(),
        ]
        .concat();
        assert!((0..body.len()).all(|length| Push::parse(&body[..length]).unwrap().is_none()));
        let push = Push::parse(&[body, b"PACK".to_vec()].concat())
            .unwrap()
            .unwrap();
        let updates: Vec<_> = push
            .updates
            .iter()
            .map(|update| (update.reference.as_str(), update.deletes))
            .collect();
        assert_eq!(updates, [("refs/heads/a", false), ("refs/heads/b", true)]);
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        let endless = packet(format!("shallow {}", "1".repeat(40)).as_bytes()).repeat(30_000);
        for body in [
            b"\x1f\x8b\x08\0".to_vec(),
            b"0001".to_vec(),
            b"+00a".to_vec(),
            packet(b"push-cert\0 x"),
            endless,
        ] {
            assert!(Push::parse(&body).is_err());
        }
    }
}
