//! The slots that one end of a connection owns, and trades with the other.
//!
//! A slot that has just been read is in the reader's cache. Given back, each of its lines would have
//! to cross between the cores twice for the next message: once to be written, and once to be read.
//! So the reader keeps it for its own next message, and gives the sender its coldest one instead.
//!
//! Only the part that was read is in that cache, so a chunk gets the slot of the nearest length.
//!
//! Each end thus always has [`CELLS`] slots, free or on their way, from either end's segment.

use std::collections::VecDeque;

use super::ring::{Ring, Slot};
use crate::limits::shm::{CELLS, WINDOW};

pub(super) struct Slots {
    /// The coldest comes first. Each has the number of its bytes that were read here.
    free: VecDeque<(Slot, u64)>,
    /// How many of the last ones were read here.
    warm: usize,
}

impl Slots {
    pub(super) fn new() -> Slots {
        let mut free = VecDeque::with_capacity(CELLS as usize + 1);
        free.extend((0..CELLS).rev().map(|number| (Slot::new(number), 0)));
        Slots { free, warm: 0 }
    }

    /// Whether it is time to look for slots that have come back. A trade needs a free one to give,
    /// and the peer sends a window of them in a row.
    #[inline]
    pub(super) fn are_scarce(&self) -> bool {
        self.free.len() <= WINDOW as usize
    }

    /// The slot to fill with this many bytes, and whether it is in this core's cache.
    #[inline]
    pub(super) fn take(&mut self, bytes: u64) -> Option<(Slot, bool)> {
        let is_warm = self.warm > 0;
        let (slot, _) = match is_warm && self.free.back()?.1 != bytes {
            true => self.take_nearest(bytes),
            false => self.free.pop_back(),
        }?;
        self.warm -= usize::from(is_warm);
        Some((slot, is_warm))
    }

    /// Of equally near ones, it gives the one that was read last.
    #[inline(never)]
    fn take_nearest(&mut self, bytes: u64) -> Option<(Slot, u64)> {
        let warm = self.free.iter().enumerate().rev().take(self.warm);
        let (at, _) = warm.min_by_key(|(_, (_, read))| read.abs_diff(bytes))?;
        self.free.remove(at)
    }

    /// The slot that [`Slots::take`] would give if none is warm.
    #[inline]
    pub(super) fn next(&self) -> Option<Slot> {
        self.free.back().map(|(slot, _)| *slot)
    }

    /// Accepts what the peer has given for a slot that was sent to it.
    #[inline]
    pub(super) fn regain(&mut self, slot: Slot) {
        self.free.push_front((slot, 0));
    }

    /// Keeps a slot of which `bytes` have just been read, and returns the one to give for it.
    #[inline]
    pub(super) fn trade(&mut self, read: Slot, bytes: u64) -> Slot {
        let Some((coldest, _)) = self.free.pop_front() else { return read };
        self.free.push_back((read, bytes));
        self.warm = self.free.len().min(self.warm + 1);
        coldest
    }
}

/// Where a slot is, given the ring of the end that numbers it and the other end's. A peer that names
/// a ring which does not exist only spoils its own connection's data, as it could by writing to it.
#[inline]
pub(super) fn locate(slot: Slot, own: &Ring, other: Option<&Ring>) -> *mut u8 {
    other.filter(|_| !slot.is_own()).unwrap_or(own).slot(slot)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slots_read_last_are_filled_first_and_the_coldest_are_given() {
        let mut slots = Slots::new();
        let read = [3, 7].map(|number| Slot::new(number).for_peer());
        assert_eq!(read.map(|slot| slots.trade(slot, 64)), [CELLS - 1, CELLS - 2].map(Slot::new));
        let taken = [(); 3].map(|()| slots.take(64).unwrap());
        assert_eq!(taken, [(read[1], true), (read[0], true), (Slot::new(0), false)]);
    }

    #[test]
    fn a_chunk_gets_the_slot_of_the_nearest_length() {
        let mut slots = Slots::new();
        let read = [0, 1, 2].map(|number| Slot::new(number).for_peer());
        for (slot, bytes) in read.into_iter().zip([32768, 32768, 100]) {
            slots.trade(slot, bytes);
        }
        let taken = [32700, 64, 32768, 64].map(|bytes| slots.take(bytes).unwrap());
        assert_eq!(
            taken,
            [(read[1], true), (read[2], true), (read[0], true), (Slot::new(0), false)]
        );
    }

    #[test]
    fn an_end_with_no_free_slot_gives_back_the_one_it_read() {
        let mut slots = Slots::new();
        assert_eq!(std::iter::from_fn(|| slots.take(64)).count(), CELLS as usize);
        assert_eq!(slots.trade(Slot::new(20), 64), Slot::new(20));
        assert_eq!(slots.take(64), None);
    }

    #[test]
    fn no_slot_ever_has_two_owners() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            // For each end, in its own numbers: its free slots, those it has sent, and those that
            // are on their way back to it.
            let mut ends = [(); 2].map(|()| (Slots::new(), VecDeque::new(), VecDeque::new()));
            for _ in 0..500 {
                let at = random.usize(..2);
                let [(slots, sent, back), peer] = ends.get_disjoint_mut([at, 1 - at]).unwrap();
                match random.u8(..3) {
                    0 => sent.extend(slots.take(random.u64(..4)).map(|(slot, _)| slot)),
                    1 => back.drain(..).for_each(|slot| slots.regain(slot)),
                    _ => {
                        let read = peer.1.pop_front().map(Slot::for_peer);
                        peer.2
                            .extend(read.map(|slot| slots.trade(slot, random.u64(..4)).for_peer()));
                    }
                }
                let [ours, theirs] = ends.each_ref().map(|(slots, sent, back)| {
                    let free = slots.free.iter().map(|(slot, _)| slot);
                    Vec::from_iter(free.chain(sent).chain(back).copied())
                });
                assert_eq!(ours.len(), CELLS as usize, "seed {seed}");
                let is_owned =
                    |slot: Slot| ours.contains(&slot) != theirs.contains(&slot.for_peer());
                assert!((0..2 * CELLS).map(Slot::new).all(is_owned), "seed {seed}");
            }
        }
    }
}
