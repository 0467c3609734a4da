//! Text for people to read.

/// Shows the characters that would move the cursor, or reorder or hide text, as escapes.
pub fn escape(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        let invisible = matches!(
            character,
            '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}'
                | '\u{2060}'..='\u{2069}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}'
        );
        if invisible || (character.is_control() && character != '\t') {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

pub fn size(bytes: u64) -> String {
    let units = [
        (1u64 << 40, "TiB"),
        (1 << 30, "GiB"),
        (1 << 20, "MiB"),
        (1 << 10, "KiB"),
    ];
    match units.iter().find(|(unit, _)| bytes >= *unit) {
        Some((unit, name)) if bytes.is_multiple_of(*unit) => format!("{} {name}", bytes / unit),
        Some((unit, name)) => format!("{:.1} {name}", bytes as f64 / *unit as f64),
        None => format!("{bytes} B"),
    }
}

pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

pub fn cost(usd: Option<f64>) -> String {
    // An empty sum is -0.
    usd.map_or("cost unknown".into(), |usd| format!("${:.4}", usd + 0.0))
}

pub fn duration(milliseconds: u64) -> String {
    match milliseconds / 1000 {
        ..60 => format!("{:.1} s", milliseconds as f64 / 1000.0),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds % 3600 / 60),
    }
}

/// Lines whose columns are aligned.
pub fn table<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) -> Vec<String> {
    let width_of = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; COLUMNS] = std::array::from_fn(|column| width_of(column).unwrap_or(0));
    let mut lines = Vec::new();
    for row in rows {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"));
        lines.push(Vec::from_iter(cells).join("  ").trim_end().into());
    }
    lines
}

/// The fix for a name that is not among `known`.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let typed = typed.to_lowercase();
    let scored = known.iter().map(|name| {
        (
            strsim::damerau_levenshtein(&typed, &name.to_lowercase()),
            name,
        )
    });
    match scored
        .min()
        .filter(|(distance, name)| *distance <= name.len().div_ceil(3).min(3))
    {
        Some((_, name)) => format!("did you mean `{name}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}

/// Decodes a file as editors save it: UTF-8, or UTF-16 with a byte-order mark.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let units: Vec<_> = pairs.iter().copied().map(unit).collect();
        if !odd.is_empty() {
            return None;
        }
        String::from_utf16(&units).ok()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_controls_and_reordering_but_not_letters() {
        assert_eq!(
            escape("é\t\x1b[2J\r\n\u{9d}\u{202e}"),
            "é\t\\u{1b}[2J\\r\\n\\u{9d}\\u{202e}"
        );
    }

    #[test]
    fn suggests_a_near_name_or_lists_them_all() {
        assert_eq!(
            suggest("Cluade", ["claude", "codex"]),
            "did you mean `claude`?"
        );
        assert_eq!(
            suggest("gemini", ["claude", "codex"]),
            "use one of: claude, codex"
        );
    }

    #[test]
    fn decodes_what_windows_editors_save() {
        for saved in [
            &b"hi"[..],
            b"\xef\xbb\xbfhi",
            b"\xff\xfeh\0i\0",
            b"\xfe\xff\0h\0i",
        ] {
            assert_eq!(decode(saved).as_deref(), Some("hi"));
        }
        assert_eq!(decode(b"caf\xe9"), None);
    }
}
