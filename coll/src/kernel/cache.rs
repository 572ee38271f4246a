//! The size of the last-level cache, beyond which streaming stores pay.

use std::fs;
use std::sync::OnceLock;

/// The share of one core complex on current server CPUs.
const DEFAULT_BYTES: u64 = 32 << 20;

/// The size of the largest cache that one core can use.
///
/// It comes from sysfs. On CPUs with several core complexes, `sysconf` can give the total for the
/// socket, most of which a core cannot fill.
pub(crate) fn cache_bytes() -> u64 {
    static BYTES: OnceLock<u64> = OnceLock::new();
    *BYTES.get_or_init(|| {
        (0..)
            .map(|index| format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size"))
            .map_while(|path| fs::read_to_string(path).ok())
            .filter_map(|size| parse_size(&size))
            .max()
            .unwrap_or(DEFAULT_BYTES)
    })
}

/// Reads a size such as `32768K`. Some hypervisors report zero, which counts as unknown.
fn parse_size(text: &str) -> Option<u64> {
    let kibibytes: u64 = text.trim().strip_suffix('K')?.parse().ok()?;
    kibibytes.checked_mul(1024).filter(|&bytes| bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_and_nonsense_is_not() {
        assert_eq!(parse_size("8192K\n"), Some(8 << 20));
        for text in ["", "K", "0K", "12", "-1K", "18446744073709551615K"] {
            assert_eq!(parse_size(text), None, "{text:?}");
        }
        assert!(super::super::cache_bytes() >= 16 << 10);
    }
}
