//! Chooses how to fill a slot that a neighbour has read last.
//!
//! Between cores that share a cache, ordinary stores are fastest. Between cores that do not, each
//! line of the slot must first be fetched back from the reader's cache, and non-temporal stores are
//! about three times as fast. Threads move, and a virtual machine's topology says little, so a
//! rank times a chunk each way now and then.

use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use super::kernel::{LINE_BYTES, Store};

/// A smaller payload is always copied in the ordinary way.
const SMALLEST_BYTES: usize = 1024;
/// Chunks between trials: few while the verdict is in doubt, and otherwise many.
const SHORT_GAP: u32 = 4;
const LONG_GAP: u32 = 96;
/// Streaming also sends the reader to memory, so it must win by this much.
const MARGIN: f32 = 1.3;
const CERTAIN: u8 = 3;

#[derive(Clone, Copy, Default)]
pub(super) struct StoreTimer {
    /// Rises with each trial that streaming wins and falls with each that it loses, up to [`CERTAIN`].
    /// Streaming is used in the upper half, so one trial that an interrupt spoils changes nothing.
    confidence: u8,
    until_trial: u32,
    /// Nanoseconds a byte with ordinary stores, between the two halves of a trial.
    cached: Option<f32>,
}

impl StoreTimer {
    /// Has `copy` make a copy of these bytes, and gives the kind of stores that it was told to use.
    ///
    /// # Safety
    ///
    /// The bytes must be readable.
    #[inline]
    pub(super) unsafe fn copy(
        &mut self,
        source: *const u8,
        bytes: usize,
        copy: impl FnOnce(Store),
    ) -> Store {
        let is_long = bytes >= SMALLEST_BYTES;
        let is_trial = is_long && self.until_trial == 0;
        // A trial takes two chunks, of which the second is streamed.
        let streams = if is_trial { self.cached.is_some() } else { is_long && self.is_streaming() };
        let store = if streams { Store::Streamed } else { Store::Cached };
        if !is_trial {
            self.until_trial -= u32::from(is_long);
            copy(store);
            return store;
        }
        // A source that must come from memory would hide the difference.
        for offset in (0..bytes).step_by(LINE_BYTES) {
            // SAFETY: the caller vouches for the source.
            unsafe { source.add(offset).cast::<MaybeUninit<u8>>().read_volatile() };
        }
        fence(Ordering::SeqCst);
        let start = Instant::now();
        copy(store);
        fence(Ordering::SeqCst);
        self.record(start.elapsed().as_secs_f32() * 1e9 / bytes as f32);
        store
    }

    fn is_streaming(&self) -> bool {
        self.confidence > CERTAIN / 2
    }

    fn record(&mut self, cost: f32) {
        let Some(cached) = self.cached.take() else { return self.cached = Some(cost) };
        let before = self.confidence;
        self.confidence =
            if cached > cost * MARGIN { CERTAIN.min(before + 1) } else { before.saturating_sub(1) };
        self.until_trial = if self.confidence == before { LONG_GAP } else { SHORT_GAP };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_trials_change_the_verdict_and_one_does_not() {
        let (far, near) = ([3.0, 1.0], [1.2, 1.0]);
        let mut timer = StoreTimer::default();
        let verdicts = [far, near, far, far, far, near, far, near, near].map(|trial| {
            trial.into_iter().for_each(|cost| timer.record(cost));
            timer.is_streaming()
        });
        assert_eq!(verdicts, [false, false, false, true, true, true, true, true, false]);
    }
}
