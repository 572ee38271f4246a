//! Two copies in one loop, so that one's reads from memory overlap the other's writes to it.

use std::ptr;

use super::line::{self, LINE_BYTES, bytes_to_next_line};
use super::table::Table;

/// What each copy does in its turn.
const TILE_BYTES: usize = 512;
/// How much farther ahead than usual the source is prefetched, since the loop is slower than most.
const LEAD_BYTES: usize = 2048;

/// One copy.
#[derive(Clone, Copy)]
pub(crate) struct Move {
    pub(crate) to: *mut u8,
    pub(crate) from: *const u8,
    pub(crate) bytes: usize,
}

/// Makes the first copy with ordinary stores, and the second with non-temporal ones.
///
/// # Safety
///
/// The ranges, of any alignment, must be valid, and the two of each copy disjoint. If the copies
/// overlap each other, that spoils their results and nothing else.
pub(crate) unsafe fn copy_pair(cached: Move, streamed: Move) {
    let table = Table::best();
    let stream_lines = table.stream_lines;
    let head = bytes_to_next_line(streamed.to).min(streamed.bytes);
    let tiled = cached.bytes.min(streamed.bytes - head) / TILE_BYTES * TILE_BYTES;
    // SAFETY: the tiles and the rest make up the first copy, and with the head the second. Its tiles
    // start on lines, and the fence follows.
    unsafe {
        line::copy(stream_lines, streamed.to, streamed.from, head);
        let (to, from) = (streamed.to.add(head), streamed.from.add(head));
        for at in (0..tiled).step_by(TILE_BYTES) {
            line::prefetch(cached.from.wrapping_add(at + LEAD_BYTES), TILE_BYTES);
            ptr::copy_nonoverlapping(cached.from.add(at), cached.to.add(at), TILE_BYTES);
            stream_lines(to.add(at), from.add(at), TILE_BYTES / LINE_BYTES);
        }
        line::copy(
            table.vector_lines,
            cached.to.add(tiled),
            cached.from.add(tiled),
            cached.bytes - tiled,
        );
        line::copy(stream_lines, to.add(tiled), from.add(tiled), streamed.bytes - head - tiled);
    }
    line::fence();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_copies_exactly_its_range_at_any_alignment() {
        let source: Vec<u8> = (1..=251).cycle().take(4000).collect();
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut targets = [vec![0; 4000], vec![0; 4000]];
            let longest = [40, 600, 3800];
            let ranges = [(); 2].map(|()| {
                let most = longest[random.usize(..3)];
                (random.usize(..130), random.usize(..130), random.usize(..most))
            });
            let [cached, streamed] = [0, 1].map(|nth| {
                let (to, from, bytes) = ranges[nth];
                Move { to: targets[nth][to..].as_mut_ptr(), from: source[from..].as_ptr(), bytes }
            });
            // SAFETY: all the ranges lie inside their vectors.
            unsafe { copy_pair(cached, streamed) };
            for (target, (to, from, bytes)) in targets.iter().zip(ranges) {
                let expected =
                    [&vec![0; to], &source[from..][..bytes], &vec![0; 4000 - to - bytes]];
                assert_eq!(*target, expected.concat(), "seed {seed}");
            }
        }
    }
}
