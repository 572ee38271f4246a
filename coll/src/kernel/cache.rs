//! The last-level cache, beyond which streaming stores pay.

use std::fs;
use std::sync::LazyLock;

/// The largest cache that one core can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Cache {
    bytes: u64,
    /// How many CPUs share it.
    cpus: u64,
}

/// One core complex of a current server CPU.
const TYPICAL: Cache = Cache { bytes: 32 << 20, cpus: 16 };

/// It comes from sysfs. On CPUs with several core complexes, `sysconf` can give the total for the
/// socket, most of which a core cannot fill.
static CACHE: LazyLock<Cache> = LazyLock::new(|| {
    let read = |index, name| {
        fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}")).ok()
    };
    (0..)
        .map_while(|index| read(index, "size").zip(read(index, "shared_cpu_map")))
        .filter_map(|(size, map)| Cache::parse(&size, &map))
        .max()
        .unwrap_or(TYPICAL)
});

impl Cache {
    /// Reads a size such as `32768K` and a mask such as `00ff,00000000`. Some hypervisors report
    /// zero, which counts as unknown.
    fn parse(size: &str, map: &str) -> Option<Cache> {
        let bytes = size.trim().strip_suffix('K')?.parse::<u64>().ok()?.checked_mul(1024)?;
        let cpus: u32 = map.chars().filter_map(|it| it.to_digit(16)).map(u32::count_ones).sum();
        (bytes > 0 && cpus > 0).then_some(Cache { bytes, cpus: cpus.into() })
    }

    fn share(self, ranks: u64, host_cpus: u64) -> u64 {
        let caches = host_cpus.div_ceil(self.cpus).max(1);
        self.bytes / ranks.div_ceil(caches).max(2)
    }
}

/// The CPUs of this host, whichever of them this process may use.
pub(crate) fn host_cpus() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).unwrap_or(1)
}

/// The bytes of cache that each of this many ranks on the host can count on: at most half of one.
pub(crate) fn cache_share(ranks: usize) -> u64 {
    CACHE.share(ranks as u64, host_cpus() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_and_nonsense_is_not() {
        assert_eq!(
            Cache::parse("8192K\n", "0f,00000003\n"),
            Some(Cache { bytes: 8 << 20, cpus: 6 })
        );
        for size in ["", "K", "0K", "12", "-1K", "18446744073709551615K"] {
            assert_eq!(Cache::parse(size, "3"), None, "{size:?}");
        }
        assert_eq!(Cache::parse("8192K", "0"), None);
        assert!(cache_share(1) >= 8 << 10);
    }

    #[test]
    fn ranks_spread_over_the_caches_of_a_host() {
        let shares = [1, 8, 9, 64, 128].map(|ranks| TYPICAL.share(ranks, 64) >> 10);
        assert_eq!(shares, [16384, 16384, 10922, 2048, 1024]);
    }
}
