//! Parsers for the quantities that command lines hold.

use std::time::Duration;

/// The longest duration an argument may give: about 30 years, so adding it to a clock is safe.
const MAX_SECONDS: f64 = 1e9;

/// Parses a number of seconds, which may have a fraction.
pub(crate) fn parse_seconds(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(seconds) if (0.0..=MAX_SECONDS).contains(&seconds) => {
            Ok(Duration::from_secs_f64(seconds))
        }
        _ => Err(format!("expected a number of seconds from 0 to {MAX_SECONDS}")),
    }
}
