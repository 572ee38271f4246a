//! Copies a range to scratch once, for a channel that would rather lend that copy to many readers.
//!
//! The copy is a task like any other, so the window orders it against the sends before and after it.

use std::ops::Range;

use ringspan_proto::limits::{SHARED_COPY_BYTES, to_usize};
use ringspan_proto::transport::Delivery;

use super::task::{Kind, Operand, Task};
use crate::call::Span;
use crate::schedule::{Place, SCRATCH_BYTES};

/// The scratch that a backend must have beyond what schedules use, for there to be shared copies.
pub(crate) const SHARED_COPY_ROOM_BYTES: u64 = 2 * SHARED_COPY_BYTES;

/// Two areas, so that one can be filled while the other is read.
pub(super) struct SharedCopy {
    /// The address of the one that was filled last comes first.
    areas: [usize; 2],
    /// The addresses of which that is still a true copy.
    source: Option<Range<usize>>,
}

impl SharedCopy {
    /// `None` if this scratch has no room for one.
    pub(super) fn new(scratch: Span) -> Option<SharedCopy> {
        let first = scratch.start.expose_provenance() + to_usize(SCRATCH_BYTES);
        let areas = [first, first + to_usize(SHARED_COPY_BYTES)];
        let has_room = scratch.bytes >= SCRATCH_BYTES + SHARED_COPY_ROOM_BYTES;
        has_room.then_some(SharedCopy { areas, source: None })
    }

    /// Must see each task before it is admitted. A send that is to be copied once is changed to read
    /// the copy. If that has yet to be made, this gives the task that makes it, which must go first.
    pub(super) fn divert(&mut self, task: &mut Task) -> Option<Task> {
        let operand = task.into.or(task.from)?;
        let range = operand.start..operand.at(task.elems).addr();
        if task.into.is_some() {
            self.source.take_if(|source| source.start < range.end && range.start < source.end);
            return None;
        } else if task.delivery != Delivery::CopiedOnce || task.bytes() > SHARED_COPY_BYTES {
            return None;
        }
        let is_new = self.source.replace(range.clone()) != Some(range);
        if is_new {
            self.areas.reverse();
        }
        let copy = Some(Operand { place: Place::Scratch, start: self.areas[0], ..operand });
        let fill =
            Task { kind: Kind::Local, into: copy, computes: false, is_reused: true, ..*task };
        task.from = copy;
        task.delivery = Delivery::Lent;
        is_new.then_some(fill)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: usize = 1 << 30;
    const BYTES: usize = 64 << 10;

    /// Only addresses are looked at, so there need be no memory.
    fn shared_copy() -> SharedCopy {
        let bytes = SCRATCH_BYTES + SHARED_COPY_ROOM_BYTES;
        SharedCopy::new(Span { start: std::ptr::null_mut(), bytes }).unwrap()
    }

    fn output(start: usize) -> Option<Operand> {
        Some(Operand { place: Place::Output, start, shift: 0 })
    }

    /// Diverts a send of a range, and says whether that takes a new copy.
    fn copies(shared: &mut SharedCopy, bytes: usize) -> bool {
        let (elems, delivery) = (bytes as u64, Delivery::CopiedOnce);
        let mut send = Task { elems, from: output(START), delivery, ..Task::IDLE };
        let fill = shared.divert(&mut send);
        assert_eq!(send.from.unwrap().place, Place::Scratch);
        fill.is_some()
    }

    #[test]
    fn a_range_is_copied_again_if_any_byte_of_it_was_written() {
        let end = START + BYTES;
        for (start, overlaps) in
            [(START - 8, false), (START - 7, true), (end - 1, true), (end, false)]
        {
            let shared = &mut shared_copy();
            assert!(copies(shared, BYTES));
            let mut write = Task { elems: 8, into: output(start), ..Task::IDLE };
            assert!(shared.divert(&mut write).is_none());
            assert_eq!(copies(shared, BYTES), overlaps, "8 bytes at {start}");
        }
    }

    #[test]
    fn a_copy_does_not_stand_for_a_longer_range() {
        let shared = &mut shared_copy();
        assert_eq!(
            [BYTES, BYTES, BYTES + 1].map(|bytes| copies(shared, bytes)),
            [true, false, true]
        );
    }
}
