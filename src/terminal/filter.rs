//! Drops the terminal sequences that reach past the screen: clipboard, files, printers, and
//! reports that type text of the agent's choosing. A sequence is held until it is whole.

use super::modes::Modes;

const ESC: u8 = 0x1b;
const BEL: u8 = 0x07;
/// These abort a sequence. The first also starts a ZMODEM transfer.
const CAN: u8 = 0x18;
const SUB: u8 = 0x1a;
/// Asks for the terminal's answerback message.
const ENQ: u8 = 0x05;
const MAX_SEQUENCE: usize = 4096;

/// Titles, colours, links and prompt marks.
const HARMLESS_OSC: [&[u8]; 13] = [
    b"0", b"1", b"2", b"4", b"8", b"10", b"11", b"12", b"104", b"110", b"111", b"112", b"133",
];

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Text,
    /// Within a UTF-8 character, with this many bytes to come.
    Character(u8),
    Escape,
    Csi,
    /// Within OSC, or one of the strings that are always dropped: DCS, SOS, PM and APC.
    String,
}

#[derive(Default)]
pub struct ScreenFilter {
    state: State,
    held: Vec<u8>,
    out: Vec<u8>,
    pub modes: Modes,
}

impl ScreenFilter {
    pub fn filter(&mut self, chunk: &[u8]) -> Vec<u8> {
        for byte in chunk.iter() {
            self.step(*byte);
        }
        std::mem::take(&mut self.out)
    }

    pub fn restore(self) -> Vec<u8> {
        self.modes.restore().into_bytes()
    }

    fn step(&mut self, byte: u8) {
        match (self.state, byte) {
            (State::Character(left), 0x80..=0xbf) => {
                self.held.push(byte);
                self.state = State::Character(left - 1);
                if left == 1 {
                    // The C1 controls open the same sequences as ESC does.
                    let harmless = str::from_utf8(&self.held)
                        .is_ok_and(|text| !text.starts_with(char::is_control));
                    self.end(harmless);
                }
            }
            (State::Character(_), _) => {
                self.end(false);
                self.out.extend("\u{fffd}".as_bytes());
                self.step(byte);
            }
            (State::String, BEL) => self.end_string(),
            (_, ESC) => {
                if self.state == State::String {
                    self.end_string();
                }
                self.state = State::Escape;
                self.held = vec![ESC];
            }
            (_, CAN | SUB) => self.end(false),
            (State::String, _) => self.hold(byte),
            (_, ENQ) => {}
            // Within a sequence too, a terminal obeys these and carries on.
            (_, 0x00..=0x1f | 0x7f) | (State::Text, 0x20..=0x7e) => self.out.push(byte),
            (State::Text, 0xc2..=0xf4) => {
                self.state = State::Character(byte.leading_ones() as u8 - 1);
                self.held = vec![byte];
            }
            (State::Text, _) => self.out.extend("\u{fffd}".as_bytes()),
            (_, 0x80..) => self.end(false),
            (State::Escape, b'[' | b']' | b'P' | b'X' | b'^' | b'_' | b'k')
                if self.held.len() == 1 =>
            {
                self.held.push(byte);
                self.state = if byte == b'[' {
                    State::Csi
                } else {
                    State::String
                };
            }
            (State::Escape, 0x20..=0x2f) | (State::Csi, 0x20..=0x3f) => self.hold(byte),
            (State::Escape, _) => {
                self.held.push(byte);
                // The end of a string was written with the string. `%` would leave UTF-8.
                self.end(byte != b'\\' && self.held[1] != b'%');
            }
            (State::Csi, _) => {
                let harmless = self.note_csi(byte);
                self.held.push(byte);
                self.end(harmless);
            }
        }
    }

    fn hold(&mut self, byte: u8) {
        if self.held.len() <= MAX_SEQUENCE {
            self.held.push(byte);
        }
    }

    fn end(&mut self, pass: bool) {
        if pass && self.held.len() <= MAX_SEQUENCE {
            self.out.extend(&self.held);
        }
        self.held.clear();
        self.state = State::Text;
    }

    fn end_string(&mut self) {
        let command = self.held[2..]
            .split(|byte| *byte == b';')
            .next()
            .unwrap_or_default();
        let printable =
            str::from_utf8(&self.held[1..]).is_ok_and(|text| !text.contains(char::is_control));
        let harmless = self.held[1] == b']' && HARMLESS_OSC.contains(&command) && printable;
        self.held.extend(b"\x1b\\");
        self.end(harmless);
    }

    /// Remembers what may have to be undone, and returns whether the sequence is harmless.
    fn note_csi(&mut self, last: u8) -> bool {
        let parameters = String::from_utf8_lossy(&self.held[2..]);
        let first = parameters
            .trim_start_matches('?')
            .split(';')
            .next()
            .and_then(|number| number.parse::<u16>().ok());
        if self.held.len() < MAX_SEQUENCE {
            self.modes.note(&parameters, last);
        }
        match last {
            // The printer; and window operations, bar size reports and the title stack.
            b'i' => false,
            b't' => matches!(first, Some(14 | 16 | 18 | 22 | 23)),
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shown(bytes: &[u8]) -> String {
        let mut screen = ScreenFilter::default();
        String::from_utf8(
            bytes
                .chunks(1)
                .flat_map(|byte| screen.filter(byte))
                .collect(),
        )
        .unwrap()
    }

    #[test]
    fn text_colours_movement_and_links_pass() {
        let text = "é❝😀\r\n\t\x07\x1b[1;31mred\x1b[0m\x1b[2J\x1b[?25l\x1b(B\x1b7\x1b]8;;https://a.test\x1b\\link";
        assert_eq!(shown(text.as_bytes()), text);
    }

    #[test]
    fn what_reaches_past_the_screen_is_dropped() {
        for sequence in [
            "\x1b]52;c;aGk=\x07",
            "\x1b]052;c;aGk=\x1b\\",
            "\x1b]1337;File=name=eA==:aGk=\x07",
            "\x1b]5113;ac=send\x1b\\",
            "\x1b_Gt=f;L2V0Yw==\x1b\\",
            "\x1bPtmux;\x1b\x1b]52;c;aGk=\x07\x1b\\",
            "\x1b[5i",
            "\x1b[21t",
            "\x1b]0;\u{9c}\u{9d}52;c;aGk=\x07",
            "\u{9d}",
            "\x18",
        ] {
            assert_eq!(
                shown(format!("a{sequence}b").as_bytes()),
                "ab",
                "{sequence:?}"
            );
        }
        assert_eq!(shown(b"\x1b\n]52;c;aGk=\x07"), "\n");
    }

    #[test]
    fn what_was_left_on_is_switched_off() {
        let mut screen = ScreenFilter::default();
        screen.filter(b"\x1b[?1049h\x1b[?25l\x1b[?1000;2004h\x1b[?2004l\x1b[8m");
        assert_eq!(screen.restore(), b"\x1b[?25h\x1b[?1000l\x1b[?1049l\x1b[0m");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(3000))]

        #[test]
        fn dropping_never_splices_a_clipboard_sequence(
            parts in prop::collection::vec(prop::sample::select(vec![&b"\x1b"[..], b"]", b"52;", b"0;", b"\x07", b"\\", b"\xc2", b"\x9d", b"\x18", b"[", b"i", b"\n"]), 0..14)
        ) {
            let shown = shown(&parts.concat()).replace('\n', "");
            let spliced = shown.contains("\x1b]52") || shown.contains('\u{9d}') || shown.ends_with('\x1b');
            prop_assert!(!spliced, "{:?}", shown);
        }
    }
}
