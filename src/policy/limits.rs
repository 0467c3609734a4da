//! Resource limits, and how people write them.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// In milliseconds.
const DAY: u64 = 86_400_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// `None` is no limit.
    pub timeout_ms: Option<u64>,
    pub memory_bytes: u64,
    /// Lowered to what the engine has.
    pub cpus: f64,
    pub pids: u32,
    pub disk_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            timeout_ms: Some(30 * 60_000),
            memory_bytes: 2 * GIB,
            cpus: 2.0,
            pids: 512,
            disk_bytes: 10 * GIB,
        }
    }
}

impl Limits {
    /// Each limit's key in a policy, and its value as a person would write it.
    pub fn as_written(&self) -> [(&'static str, String); 5] {
        let in_units = |amount: u64, units: &[(u64, &str)]| {
            let (size, unit) = units
                .iter()
                .find(|(size, _)| amount.is_multiple_of(*size))
                .unwrap_or(&(1, ""));
            format!("{}{unit}", amount / size)
        };
        let time = |milliseconds| {
            in_units(
                milliseconds,
                &[(3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")],
            )
        };
        let size = |bytes| in_units(bytes, &[(GIB, "g"), (MIB, "m")]);
        [
            ("timeout", self.timeout_ms.map_or("none".into(), time)),
            ("memory", size(self.memory_bytes)),
            ("cpus", self.cpus.to_string()),
            ("pids", self.pids.to_string()),
            ("disk", size(self.disk_bytes)),
        ]
    }
}

/// In milliseconds. A bare number is seconds, and `none` is no limit.
pub fn parse_timeout(text: &str) -> Result<Option<u64>> {
    let text = text.trim().to_ascii_lowercase();
    if text == "none" {
        return Ok(None);
    }
    match parse_milliseconds(&text) {
        Some(milliseconds) if (1..=30 * DAY).contains(&milliseconds) => Ok(Some(milliseconds)),
        _ => Err(invalid(
            "time limit",
            &text,
            "`90s`, `30m` or `1h30m`, up to `30d`, or `none`",
        )),
    }
}

fn parse_milliseconds(text: &str) -> Option<u64> {
    let mut total = 0.0;
    let mut rest = text;
    while !rest.is_empty() {
        let Quantity {
            number,
            unit,
            after,
        } = split_quantity(rest)?;
        let scale = match unit {
            "ms" => 1,
            "" if rest == text => 1000,
            "s" | "sec" | "second" | "seconds" => 1000,
            "m" | "min" | "minute" | "minutes" => 60_000,
            "h" | "hour" | "hours" => 3_600_000,
            "d" | "day" | "days" => DAY,
            _ => return None,
        };
        total += number * scale as f64;
        rest = after;
    }
    Some(total as u64)
}

pub fn parse_memory(text: &str) -> Result<u64> {
    let bytes = parse_size(text).filter(|bytes| (16 * MIB..=4096 * GIB).contains(bytes));
    // The kernel counts whole pages, and the limit is compared with what it reports.
    let bytes = bytes.map(|bytes| bytes / MIB * MIB);
    bytes.ok_or_else(|| invalid("memory limit", text, "`512m` or `2g`, from `16m` to `4t`"))
}

pub fn parse_disk(text: &str) -> Result<u64> {
    let bytes = parse_size(text).filter(|bytes| (MIB..=65536 * GIB).contains(bytes));
    bytes.ok_or_else(|| invalid("disk limit", text, "`500m` or `10g`, from `1m` to `64t`"))
}

pub fn parse_cpus(text: &str) -> Result<f64> {
    let cpus = text
        .trim()
        .parse()
        .ok()
        .filter(|cpus| (0.01..=1024.0).contains(cpus));
    cpus.ok_or_else(|| invalid("CPU limit", text, "a number from `0.01` to `1024`"))
}

pub fn parse_pids(text: &str) -> Result<u32> {
    // The engine's own start-up and the guest's threads count too.
    let pids = text
        .trim()
        .parse()
        .ok()
        .filter(|pids| (16..=1_000_000).contains(pids));
    pids.ok_or_else(|| {
        invalid(
            "process limit",
            text,
            "a whole number from `16` to `1000000`",
        )
    })
}

/// Units are powers of 1,024, as they are for Docker.
fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let Quantity {
        number,
        unit,
        after,
    } = split_quantity(&text)?;
    let power = match unit {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 1,
        "m" | "mb" | "mi" | "mib" => 2,
        "g" | "gb" | "gi" | "gib" => 3,
        "t" | "tb" | "ti" | "tib" => 4,
        _ => return None,
    };
    after
        .is_empty()
        .then_some((number * 1024f64.powi(power)) as u64)
}

/// The number and the unit that a text starts with.
struct Quantity<'a> {
    number: f64,
    unit: &'a str,
    after: &'a str,
}

fn split_quantity(text: &str) -> Option<Quantity<'_>> {
    let rest = text.trim_start_matches(|next: char| next.is_ascii_digit() || next == '.');
    let number = text.strip_suffix(rest)?.parse().ok()?;
    let rest = rest.trim_start();
    let after = rest.trim_start_matches(|next: char| next.is_ascii_alphabetic());
    Some(Quantity {
        number,
        unit: rest.strip_suffix(after)?,
        after: after.trim_start(),
    })
}

fn invalid(what: &str, text: &str, examples: &str) -> Error {
    Error::usage(
        format!("`{text}` is not a valid {what}"),
        format!("write {examples}"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_as_people_write_them() {
        for (text, milliseconds) in [
            ("90", 90_000),
            ("1.5m", 90_000),
            (" 1H 30M ", 5_400_000),
            ("5 min", 300_000),
            ("250ms", 250),
        ] {
            assert_eq!(parse_timeout(text).unwrap(), Some(milliseconds), "{text}");
        }
        assert_eq!(parse_timeout("None").unwrap(), None);
        for text in ["", "0", "-1s", "s", "1h30", "1,5m", "31d", "1e9s", "soon"] {
            assert!(parse_timeout(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_as_people_write_them() {
        for text in ["2g", "2G", "2 GiB", "2GB", "2048m", "2147483648"] {
            assert_eq!(parse_memory(text).unwrap(), 2 * GIB, "{text}");
        }
        for text in [
            "",
            "0",
            "512",
            "2x",
            "2g2",
            "-1g",
            "1,5g",
            "99999999999999999999t",
        ] {
            assert!(parse_memory(text).is_err(), "{text}");
        }
    }

    #[test]
    fn numbers_that_would_lift_a_limit_are_refused() {
        for text in ["0", "-1", "inf", "NaN"] {
            assert!(
                parse_cpus(text).is_err() && parse_pids(text).is_err(),
                "{text}"
            );
        }
    }
}
