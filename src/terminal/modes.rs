//! What a command has done to the terminal, so that it can be undone for a question, or at the end.

use std::collections::BTreeSet;

/// Cursor keys, mouse and focus reports, bracketed paste and colour reports. Each changes what the terminal types.
const INPUT_MODES: [u16; 8] = [1, 1000, 1002, 1003, 1004, 1006, 2004, 2031];
const OTHER_SCREENS: [u16; 3] = [47, 1047, 1049];
const HELD_UPDATES: u16 = 2026;
/// Line wrapping and the cursor are on unless the command switches them off.
const USUALLY_ON: [u16; 2] = [7, 25];

/// Ends any sequence that the command began, and shows a frame that it holds back.
const INTERRUPT: &str = "\x18\x1b\\\x1b[?2026l";
/// Undoes what could hide or garble text: colours, character sets, margins and key encodings.
const PLAIN: &str = "\x1b[0m\x0f\x1b(B\x1b[?6l\x1b[?69l\x1b[r\x1b[?7h\x1b[?25h\x1b[>0u";
const COMMANDS_KEYS: &str = "\x1b[<u";
const FRESH_LINE: &str = "\x1b[999;1H\r\n";

#[derive(Clone, Default, PartialEq)]
pub struct Modes {
    /// The private modes that differ from a shell's.
    changed: BTreeSet<u16>,
    /// The parameters of its scrolling region.
    margins: String,
    /// Whether it moves the cursor about, and so relies on the screen being as it left it.
    draws: bool,
    styled: bool,
    keyboard_changed: bool,
}

/// The sequences around a question.
pub struct Interlude {
    pub before: String,
    pub after: String,
    /// Some terminals clear the command's screen as they leave it.
    pub needs_redrawing: bool,
}

fn switch(mode: u16, is_on: bool) -> String {
    format!("\x1b[?{mode}{}", if is_on { 'h' } else { 'l' })
}

impl Modes {
    /// Takes a control sequence: its parameters, and its last byte.
    pub fn note(&mut self, parameters: &str, last: u8) {
        match (parameters.as_bytes().first(), last) {
            (Some(b'?'), b'h' | b'l') => {
                for mode in parameters[1..]
                    .split(';')
                    .filter_map(|number| number.parse().ok())
                {
                    self.note_mode(mode, last == b'h');
                }
            }
            (Some(b'>'), b'u' | b'm') => self.keyboard_changed = true,
            (_, b'm') => self.styled = !matches!(parameters, "" | "0" | "00"),
            (None | Some(b'0'..=b'9' | b';'), b'r') if !parameters.contains('$') => {
                self.margins = parameters.into();
                self.draws = true;
            }
            (_, b'A' | b'F' | b'H' | b'd' | b'f') => self.draws = true,
            _ => {}
        }
    }

    fn note_mode(&mut self, mode: u16, is_on: bool) {
        let is_tracked = [
            &INPUT_MODES[..],
            &OTHER_SCREENS,
            &USUALLY_ON,
            &[HELD_UPDATES],
        ]
        .concat()
        .contains(&mode);
        if is_on == USUALLY_ON.contains(&mode) {
            self.changed.remove(&mode);
        } else if is_tracked {
            self.changed.insert(mode);
        }
    }

    /// Undoes what the command left switched on, so that what follows can be read and typed.
    pub fn restore(&self) -> String {
        let mut reset: String = self
            .changed
            .iter()
            .map(|mode| switch(*mode, USUALLY_ON.contains(mode)))
            .collect();
        if self.keyboard_changed {
            reset += "\x1b[<99u\x1b[>4m";
        }
        if self.styled {
            reset += "\x1b[0m";
        }
        reset
    }

    /// A command that draws keeps its screen: the question goes on the terminal's other one.
    pub fn interlude(&self) -> Interlude {
        let is_on_other_screen = OTHER_SCREENS.iter().any(|mode| self.changed.contains(mode));
        let (leave, place, back, cursor) = if is_on_other_screen {
            // Mode 47 clears nothing, and leaves the cursor that was saved for the first screen alone.
            ("\x1b7\x1b[?47l", FRESH_LINE, "\x1b[?47h", "\x1b8")
        } else if self.draws {
            ("\x1b[?1049h", "\x1b[2J\x1b[H", "", "\x1b[?1049l")
        } else {
            ("", FRESH_LINE, "", "")
        };
        let typed = INPUT_MODES
            .into_iter()
            .filter(|mode| self.changed.contains(mode));
        let off: String = typed.clone().map(|mode| switch(mode, false)).collect();
        let mut again: String = typed.map(|mode| switch(mode, true)).collect();
        again.extend(
            USUALLY_ON
                .into_iter()
                .filter(|mode| self.changed.contains(mode))
                .map(|mode| switch(mode, false)),
        );
        // Setting them moves the cursor, so it comes before the cursor is put back.
        let margins = if self.margins.is_empty() {
            String::new()
        } else {
            format!("\x1b[{}r", self.margins)
        };
        Interlude {
            before: format!("{INTERRUPT}{leave}{off}{PLAIN}{place}"),
            after: format!("{COMMANDS_KEYS}{back}{margins}{cursor}{again}"),
            needs_redrawing: is_on_other_screen,
        }
    }
}
