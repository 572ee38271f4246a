//! The one description of the CPU, and every choice that follows from it.

use std::fs;
use std::sync::LazyLock;

use super::kernel::Store;
use ringspan_proto::order;

/// From this size the C library copies with `rep movsb`.
const REP_MOVSB_BYTES: usize = 2048;
/// A call up to this many times a core's own cache finds enough of its memory there.
const OWN_CACHES: u64 = 3;

/// A cache that offers a rank more than this is spread over a whole socket. One core fills it no
/// faster than memory, and a virtual machine is told all of its size but shares it with others.
const LARGEST_SHARE: u64 = 16 << 20;

/// What one rank of a host should know about its CPU. Sizes are those of a call's input and output
/// together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CpuProfile {
    prefetched_from_bytes: u64,
    streamed_from_bytes: u64,
    /// From this length, a copy that stays in the cache is a loop of vectors.
    vectors_from_bytes: usize,
    copied_call_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Vendor {
    /// Its CPUs differ in three ways.
    ///
    /// - `rep movsb` can be ten times as slow when the destination lies just past the source modulo a
    ///   page, which is where a large `Vec` lies relative to a slot.
    /// - Prefetching from the last-level cache loses up to a third.
    /// - An ordinary store to a line that another core has read is slow.
    Amd,
    Other,
}

impl Vendor {
    fn of_host() -> Vendor {
        #[cfg(target_arch = "x86_64")]
        #[allow(unused_unsafe, reason = "later compilers know that this is safe")]
        // SAFETY: every x86-64 CPU has this leaf.
        if unsafe { std::arch::x86_64::__cpuid(0) }.ebx.to_le_bytes() == *b"Auth" {
            return Vendor::Amd;
        }
        Vendor::Other
    }
}

impl CpuProfile {
    /// For one of the `ranks` that share this host's `cpus`.
    pub(crate) fn of_host(ranks: u32, cpus: u32) -> CpuProfile {
        // A virtual machine traps the instruction that names the vendor.
        static VENDOR: LazyLock<Vendor> = LazyLock::new(Vendor::of_host);
        CpuProfile::new(*VENDOR, *CACHES, ranks.into(), cpus.into())
    }

    fn new(vendor: Vendor, [last, own]: [Cache; 2], ranks: u64, cpus: u64) -> CpuProfile {
        let is_amd = vendor == Vendor::Amd;
        // Ranks that take turns on a core share its cache.
        let ranks_per_core = ranks.div_ceil(cpus.max(1)).max(1);
        let prefetches = !is_amd && cfg!(target_arch = "x86_64");
        CpuProfile {
            prefetched_from_bytes: match prefetches {
                true => own.bytes.saturating_mul(OWN_CACHES) / ranks_per_core,
                false => u64::MAX,
            },
            streamed_from_bytes: last.share(ranks, cpus).min(LARGEST_SHARE),
            vectors_from_bytes: if is_amd { REP_MOVSB_BYTES } else { usize::MAX },
            copied_call_bytes: if is_amd && ranks_per_core == 1 { own.bytes / 4 * 5 } else { 0 },
        }
    }

    /// How a call of this size stores its result.
    pub(super) fn store(&self, call_bytes: u64) -> Store {
        if call_bytes >= self.streamed_from_bytes {
            Store::Streamed
        } else if call_bytes >= self.prefetched_from_bytes {
            Store::Prefetched
        } else {
            Store::Cached
        }
    }

    /// How to make a copy of this length that stays in the cache.
    #[inline]
    pub(super) fn cached_copy(&self, bytes: usize) -> Store {
        if bytes >= self.vectors_from_bytes { Store::Vectors } else { Store::Cached }
    }

    /// Up to this size, a result that was lent is still in its reader's own cache at the next call, and
    /// this CPU would be slow to write it again.
    pub(crate) fn copied_call_bytes(&self) -> u64 {
        self.copied_call_bytes
    }
}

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
    let mut caches = Vec::from_iter(caches);
    order::sort(&mut caches);
    caches.last_chunk().map_or(TYPICAL, |&[own, last]| [last, own])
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
        assert_eq!(CpuProfile::of_host(1, 2).store(8 << 10), Store::Cached);
    }

    #[test]
    fn ranks_spread_over_the_caches_of_a_host() {
        let shares = [1, 8, 9, 64, 128].map(|ranks| TYPICAL[0].share(ranks, 64) >> 10);
        assert_eq!(shares, [16384, 16384, 10922, 2048, 1024]);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn larger_calls_and_crowded_cores_reach_farther() {
        use Store::{Cached, Prefetched, Streamed};
        let stores = |ranks, cpus, vendor| {
            let profile = CpuProfile::new(vendor, TYPICAL, ranks, cpus);
            [1 << 20, 3 << 20, 1 << 30].map(|bytes| profile.store(bytes))
        };
        assert_eq!(stores(2, 16, Vendor::Other), [Cached, Prefetched, Streamed]);
        assert_eq!(stores(2, 16, Vendor::Amd), [Cached, Cached, Streamed]);
        assert_eq!(stores(16, 16, Vendor::Other), [Cached, Streamed, Streamed]);
        assert_eq!(stores(8, 2, Vendor::Other), [Prefetched, Prefetched, Streamed]);
    }

    #[test]
    fn only_amd_cores_with_one_rank_copy_results_that_fit_their_cache() {
        let limit = |ranks, vendor| CpuProfile::new(vendor, TYPICAL, ranks, 16).copied_call_bytes();
        let limits = [limit(16, Vendor::Amd), limit(17, Vendor::Amd), limit(2, Vendor::Other)];
        assert_eq!(limits, [1280 << 10, 0, 0]);
    }

    #[test]
    fn only_amd_cores_keep_long_copies_from_the_c_library() {
        let store = |vendor, bytes| CpuProfile::new(vendor, TYPICAL, 2, 16).cached_copy(bytes);
        let stores =
            [store(Vendor::Amd, 2048), store(Vendor::Amd, 2047), store(Vendor::Other, 1 << 20)];
        assert_eq!(stores, [Store::Vectors, Store::Cached, Store::Cached]);
    }

    #[test]
    fn a_small_guest_does_not_count_on_a_whole_sockets_cache() {
        let caches = [Cache { bytes: 105 << 20, cpus: 2 }, Cache { bytes: 2 << 20, cpus: 1 }];
        assert_eq!(CpuProfile::new(Vendor::Other, caches, 2, 2).store(24 << 20), Store::Streamed);
    }
}
