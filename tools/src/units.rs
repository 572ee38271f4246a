//! Parsers for the quantities that command lines hold.

use std::time::Duration;

/// The longest duration an argument may give: about 30 years, so adding it to a clock is safe.
const MAX_SECONDS: f64 = 1e9;
/// The largest size an argument may give. An `f64` holds every size up to it exactly.
const MAX_BYTES: u64 = 1 << 50;

/// Parses a number of seconds, which may have a fraction and an `s`.
pub(crate) fn parse_seconds(text: &str) -> Result<Duration, String> {
    match text.trim().trim_end_matches(['s', 'S']).trim_end().parse() {
        Ok(seconds) if (0.0..=MAX_SECONDS).contains(&seconds) => {
            Ok(Duration::from_secs_f64(seconds))
        }
        _ => Err(format!("expected a number of seconds from 0 to {MAX_SECONDS}")),
    }
}

/// Parses a number of bytes. As in nccl-tests, `K`, `M`, `G` and `T` are powers of 1024 in either
/// case, and the number may have a fraction. `KB`, `Ki` and `KiB` are `K` too.
pub(crate) fn parse_bytes(text: &str) -> Result<u64, String> {
    let expected = || "expected a number of bytes, such as 8, 64K or 1.5G".to_owned();
    let text = text.trim();
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let shift = match &*text[digits.len()..].to_ascii_lowercase() {
        "" | "b" | "bytes" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(expected()),
    };
    match digits
        .trim_end()
        .replace('_', "")
        .parse::<f64>()
        .map(|number| number * (1u64 << shift) as f64)
    {
        Ok(bytes) if bytes > MAX_BYTES as f64 => Err("the limit is 1024T".to_owned()),
        #[expect(clippy::cast_possible_truncation, reason = "it is within 0..=MAX_BYTES")]
        Ok(bytes) if bytes >= 0.0 => Ok(bytes as u64),
        _ => Err(expected()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_suffixes_and_fractions() {
        for (text, bytes) in [
            ("0", 0),
            ("8B", 8),
            ("64k", 65_536),
            (" 64 MiB ", 64 << 20),
            ("2Gi", 2 << 30),
            ("1_000", 1000),
            ("1e6", 1_000_000),
            ("1.5M", 3 << 19),
            ("5GiB", 5 << 30),
            ("4294967297", (1 << 32) + 1),
            ("1024T", MAX_BYTES),
        ] {
            assert_eq!(parse_bytes(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_quantity_is_refused() {
        for text in ["", "K", "-1", "1X", "1 1K", "nan", "inf", "1025T", "1e400", "8é"] {
            assert!(parse_bytes(text).is_err(), "{text}");
            assert!(parse_seconds(text).is_err(), "{text}");
        }
    }
}
