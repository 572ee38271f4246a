//! Copies that stay in the cache.
//!
//! For a few KiB and up, the C library uses `rep movsb`. On AMD CPUs that can be ten times as slow
//! when the destination lies just past the source modulo a page, which is where a large `Vec` lies
//! relative to a page-aligned slot. So there a vector loop does the work. It asks for nothing ahead,
//! which would make it a tenth slower on lines from another core complex.

/// # Safety
///
/// The two ranges, of any alignment, must be valid for `bytes` and disjoint.
#[inline]
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    if bytes >= x86::SHORTEST_BYTES {
        // SAFETY: the caller's promise is passed on.
        return unsafe { x86::copy(to, from, bytes) };
    }
    // SAFETY: the caller vouches for the ranges.
    unsafe { std::ptr::copy_nonoverlapping(from, to, bytes) }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m256i, _mm256_loadu_si256, _mm256_store_si256};
    use std::sync::LazyLock;

    use crate::kernel::cache::Make;

    pub(super) const SHORTEST_BYTES: usize = 2048;

    static PREFERS_VECTORS: LazyLock<bool> =
        LazyLock::new(|| Make::of_host() == Make::Amd && is_x86_feature_detected!("avx2"));

    /// # Safety
    ///
    /// As for [`super::copy`].
    #[inline(never)]
    pub(super) unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: the loop runs only on a CPU with AVX2, and the caller vouches for the ranges.
        unsafe {
            match *PREFERS_VECTORS {
                true => crate::kernel::streaming::copy(copy_lines, to, from, bytes),
                false => std::ptr::copy_nonoverlapping(from, to, bytes),
            }
        }
    }

    /// # Safety
    ///
    /// The CPU must have AVX2, the ranges must be valid, and `to` must be aligned to a line.
    #[target_feature(enable = "avx2")]
    unsafe fn copy_lines(to: *mut u8, from: *const u8, lines: usize) {
        let (to, from) = (to.cast::<__m256i>(), from.cast::<__m256i>());
        for at in (0..lines).map(|line| 2 * line) {
            // SAFETY: one of the caller's lines. The empty assembly does nothing, but keeps the
            // compiler from turning the loop back into a library call.
            unsafe {
                let halves =
                    [_mm256_loadu_si256(from.add(at)), _mm256_loadu_si256(from.add(at + 1))];
                _mm256_store_si256(to.add(at), halves[0]);
                _mm256_store_si256(to.add(at + 1), halves[1]);
                std::arch::asm!("", options(nostack, preserves_flags));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn copies_exactly_its_range_at_any_alignment() {
        let source: Vec<u8> = (1..=251).cycle().take(5000).collect();
        for (shift, bytes) in (0..70).flat_map(|shift| [0, 2047, 2048, 4801].map(|it| (shift, it)))
        {
            let mut target = vec![0; 5000];
            // SAFETY: both ranges lie inside their vectors.
            unsafe { super::copy(target.as_mut_ptr().add(shift), source.as_ptr().add(3), bytes) };
            let expected = [&vec![0; shift], &source[3..][..bytes], &vec![0; 5000 - shift - bytes]];
            assert_eq!(target, expected.concat(), "{bytes} bytes at {shift}");
        }
    }
}
