//! The CPU's caches, and how to treat memory that does not fit them.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::__cpuid;
use std::fs;
use std::sync::LazyLock;

/// How a copy or a reduction treats its memory, in the order of the sizes that they suit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    /// The operands are likely to be in a core's own cache.
    Cached,
    /// They are farther away, and are asked for ahead of their use.
    Prefetched,
    /// As `Streamed`, but half of a copy goes through the cache.
    Split,
    /// The result is written past the cache, and a store fence follows.
    Streamed,
}

/// The sizes, of all a call's memory, from which each [`Access`] pays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Thresholds {
    prefetched: u64,
    streamed: u64,
    /// What is used from `streamed` on.
    streaming: Access,
    /// Up to this size, a call finds much of what it lent last time still in the reader's own cache, on a CPU
    /// where that slows its stores.
    lingers: u64,
}

/// The kinds of CPU that need treatment of their own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Make {
    /// An ordinary store to a line that another core has read is slow, and so can `rep movsb` be.
    /// Asking ahead for lines of the last cache loses up to a third.
    Amd,
    /// One core of a Skylake, Cascade Lake or Cooper Lake server can have few non-temporal stores under
    /// way. Ordinary ones are faster while memory has bandwidth to spare, and slower when it has none.
    /// Half of each is about as fast as the better kind, in both cases.
    Skylake,
    Other,
}

impl Make {
    pub(super) fn of_host() -> Make {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has these leaves. Later compilers know that.
        #[allow(unused_unsafe)]
        let [vendor, signature] = unsafe { [__cpuid(0).ebx, __cpuid(1).eax] };
        #[cfg(not(target_arch = "x86_64"))]
        let [vendor, signature] = [0u32; 2];
        match (&vendor.to_le_bytes(), signature & !0xf) {
            (b"Auth", _) => Make::Amd,
            // Family 6 and model 85, with any stepping.
            (_, 0x0005_0650) => Make::Skylake,
            _ => Make::Other,
        }
    }
}

impl Thresholds {
    /// For each of this many ranks on a host with this many CPUs.
    pub(crate) fn new(ranks: usize, host_cpus: u32) -> Thresholds {
        Thresholds::of(*CACHES, ranks as u64, host_cpus.into(), Make::of_host())
    }

    fn of([last, own]: [Cache; 2], ranks: u64, host_cpus: u64, make: Make) -> Thresholds {
        let ranks_per_core = ranks.div_ceil(host_cpus.max(1)).max(1);
        Thresholds {
            prefetched: match make {
                Make::Amd => u64::MAX,
                _ => own.bytes.saturating_mul(OWN_CACHES) / ranks_per_core,
            },
            streamed: last.share(ranks, host_cpus).min(LARGEST_SHARE),
            streaming: if make == Make::Skylake { Access::Split } else { Access::Streamed },
            // Ranks that take turns on a core share its cache.
            lingers: if make == Make::Amd && ranks_per_core == 1 { own.bytes / 4 * 5 } else { 0 },
        }
    }

    /// Whether a call on this much memory should copy what it writes, and not lend it.
    pub(crate) fn copies_results(&self, bytes: u64) -> bool {
        bytes <= self.lingers
    }

    #[inline]
    pub(crate) fn access(&self, bytes: u64) -> Access {
        if bytes >= self.streamed {
            self.streaming
        } else if bytes >= self.prefetched && cfg!(target_arch = "x86_64") {
            Access::Prefetched
        } else {
            Access::Cached
        }
    }
}

/// Up to this many times a core's own cache, enough of a call's memory is found there.
const OWN_CACHES: u64 = 3;

/// A cache that offers a rank more than this is spread over a whole socket. One core fills it no
/// faster than memory, and a virtual machine is told all of its size but shares it with others.
const LARGEST_SHARE: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Cache {
    bytes: u64,
    /// How many CPUs share it.
    cpus: u64,
}

/// One core complex of a current server CPU, and one of its cores.
const TYPICAL: [Cache; 2] =
    [Cache { bytes: 32 << 20, cpus: 16 }, Cache { bytes: 1 << 20, cpus: 2 }];

/// The largest cache that one core can use, and the next, which is its own.
///
/// They come from sysfs. On CPUs with several core complexes, `sysconf` can give the total for the
/// socket, most of which a core cannot fill.
static CACHES: LazyLock<[Cache; 2]> = LazyLock::new(|| {
    let read = |index, name| {
        fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}")).ok()
    };
    let caches = (0..)
        .map_while(|index| read(index, "size").zip(read(index, "shared_cpu_map")))
        .filter_map(|(size, map)| Cache::parse(&size, &map));
    let two_largest =
        |[last, own]: [Option<Cache>; 2], it| [last.max(Some(it)), own.max(last.min(Some(it)))];
    match caches.fold([None; 2], two_largest) {
        [Some(last), Some(own)] => [last, own],
        _ => TYPICAL,
    }
});

impl Cache {
    /// Reads a size such as `32768K` and a mask such as `00ff,00000000`. Some hypervisors report
    /// zero, which counts as unknown.
    fn parse(size: &str, map: &str) -> Option<Cache> {
        let bytes = size.trim().strip_suffix('K')?.parse::<u64>().ok()?.checked_mul(1024)?;
        let cpus: u32 = map.chars().filter_map(|it| it.to_digit(16)).map(u32::count_ones).sum();
        (bytes > 0 && cpus > 0).then_some(Cache { bytes, cpus: cpus.into() })
    }

    /// The bytes that each of this many ranks on the host can count on: at most half.
    fn share(self, ranks: u64, host_cpus: u64) -> u64 {
        let caches = host_cpus.div_ceil(self.cpus).max(1);
        self.bytes / ranks.div_ceil(caches).max(2)
    }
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
        assert_eq!(Thresholds::new(1, 2).access(8 << 10), Access::Cached);
    }

    #[test]
    fn ranks_spread_over_the_caches_of_a_host() {
        let shares = [1, 8, 9, 64, 128].map(|ranks| TYPICAL[0].share(ranks, 64) >> 10);
        assert_eq!(shares, [16384, 16384, 10922, 2048, 1024]);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn larger_calls_and_crowded_cores_reach_farther() {
        use Access::{Cached, Prefetched, Split, Streamed};
        let accesses = |ranks, cpus, make| {
            let thresholds = Thresholds::of(TYPICAL, ranks, cpus, make);
            [1 << 20, 3 << 20, 1 << 30].map(|bytes| thresholds.access(bytes))
        };
        assert_eq!(accesses(2, 16, Make::Other), [Cached, Prefetched, Streamed]);
        assert_eq!(accesses(2, 16, Make::Skylake), [Cached, Prefetched, Split]);
        assert_eq!(accesses(2, 16, Make::Amd), [Cached, Cached, Streamed]);
        assert_eq!(accesses(16, 16, Make::Other), [Cached, Streamed, Streamed]);
        assert_eq!(accesses(8, 2, Make::Other), [Prefetched, Prefetched, Streamed]);
    }

    #[test]
    fn only_amd_cores_with_one_rank_copy_results_that_fit_their_cache() {
        let copies =
            |ranks, make, bytes| Thresholds::of(TYPICAL, ranks, 16, make).copies_results(bytes);
        assert!(copies(16, Make::Amd, 1280 << 10) && !copies(16, Make::Amd, 1281 << 10));
        assert!(!copies(17, Make::Amd, 4096) && !copies(2, Make::Other, 4096));
    }

    #[test]
    fn a_small_guest_does_not_count_on_a_whole_sockets_cache() {
        let caches = [Cache { bytes: 105 << 20, cpus: 2 }, Cache { bytes: 2 << 20, cpus: 1 }];
        assert_eq!(Thresholds::of(caches, 2, 2, Make::Other).access(24 << 20), Access::Streamed);
    }
}
