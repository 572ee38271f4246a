//! Copies a range that goes to many neighbours into shared memory once, and lends them that copy.
//!
//! Neighbours cannot read a plain slice, so the link would copy it into slots for each of them. The
//! copy is a task like any other, so the window orders it against the sends before and after it.

use ringspan_proto::Route;
use ringspan_proto::limits::to_usize;

use super::frame::Memories;
use super::task::{Kind, Operand, Task};
use crate::schedule::{Place, Step};

/// With fewer readers, the link's own copies are as fast.
const READERS: usize = 3;
/// A shorter range is not worth the wait for its loans to be returned.
const SHORTEST_BYTES: u64 = 32 << 10;
/// The stage has two halves, so that one can be filled while the other is read.
const HALF_BYTES: u64 = 256 << 10;

/// Memory at the end of the scratch region, which schedules know nothing of.
pub(super) struct Stage {
    /// The half that was filled last comes first.
    halves: [*mut u8; 2],
    /// The start and length of the range that it is a true copy of.
    held: Option<(*mut u8, u64)>,
}

impl Stage {
    /// The memory that a rank needs for this on a node of `ranks`.
    pub(super) fn bytes(ranks: usize) -> u64 {
        if ranks > READERS { 2 * HALF_BYTES } else { 0 }
    }

    pub(super) fn new(start: *mut u8) -> Stage {
        Stage { halves: [start, start.wrapping_add(to_usize(HALF_BYTES))], held: None }
    }

    /// Comes before each call's first task.
    pub(super) fn forget(&mut self) {
        self.held = None;
    }

    /// Sees each task before it is admitted, with the rest of its pass from its own step on. A send
    /// may be changed to read the stage, and then a copy that is returned must be admitted first.
    pub(super) fn divert(
        &mut self,
        task: &mut Task,
        steps: &[Step],
        memories: &Memories,
    ) -> Option<Task> {
        if let Some(into) = task.into {
            let is_apart = |(start, bytes): &(*mut u8, u64)| {
                into.at(task.elems) <= *start || start.wrapping_add(to_usize(*bytes)) <= into.at(0)
            };
            self.held = self.held.filter(is_apart);
            return None;
        }
        let (Kind::Send(channel), Some(from)) = (task.kind, task.from) else { return None };
        if channel.route() != Route::Shm || !(SHORTEST_BYTES..=HALF_BYTES).contains(&task.bytes()) {
            return None;
        }
        let range = Some((from.at(0), task.bytes()));
        let is_held = self.held == range;
        if !is_held {
            if !memories.of(from.place).is_plain() || !has_many_readers(&steps[0], steps) {
                return None;
            }
            self.halves.reverse();
            self.held = range;
        }
        let copy = Some(Operand {
            place: Place::Scratch,
            start: self.halves[0].expose_provenance(),
            ..from
        });
        let fill = Task { kind: Kind::Local, into: copy, computes: false, ..*task };
        task.from = copy;
        (!is_held).then_some(fill)
    }
}

/// Whether enough of `steps` send what `send` does for a loan to beat a copy for each.
pub(super) fn has_many_readers(send: &Step, steps: &[Step]) -> bool {
    let source = |step: &Step| match *step {
        Step::Send { elems, from, .. } => Some((elems, from)),
        _ => None,
    };
    steps.iter().filter(|step| source(step) == source(send)).nth(READERS - 1).is_some()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ringspan_proto::{Card, Lane, Links, Mailbox, Mesh, Roster};

    use super::*;
    use crate::schedule::Loc;

    const START: u64 = 1 << 20;
    const BYTES: u64 = 2 * SHORTEST_BYTES;

    /// The stage looks only at addresses, so these need no memory.
    fn output(start: u64) -> Option<Operand> {
        let start = std::ptr::without_provenance_mut(to_usize(start));
        Some(Operand { place: Place::Output, start: <*mut u8>::expose_provenance(start), shift: 0 })
    }

    /// Shows the stage the first of several sends of a range, and says whether it copies that.
    fn copies(stage: &mut Stage, elems: u64) -> bool {
        let mailbox = Mailbox::open().unwrap();
        let cards = vec![Card::new(Some(mailbox.identity()), Ok(1)); 2];
        let links = Links { mailbox: Some(mailbox), nics: Vec::new(), pairs_per_nic: 1 };
        let mut mesh = Mesh::new(0, Arc::new(Roster { job: [0; 16], cards }), links).unwrap();
        let kind = Kind::Send(mesh.channel(1, Lane::Collective).unwrap());
        let mut send = Task { kind, elems, from: output(START), ..Task::IDLE };
        let from = Loc { place: Place::Output, offset: 0 };
        let steps = [Step::Send { peer: 1, elems, from, reduced: false }; READERS];
        let fill = stage.divert(&mut send, &steps, &Memories::default());
        assert_eq!(send.from.unwrap().place, Place::Scratch);
        fill.is_some()
    }

    #[test]
    fn a_range_is_copied_again_if_any_byte_of_it_was_written() {
        let end = START + BYTES;
        for (start, overlaps) in
            [(START - 8, false), (START - 7, true), (end - 1, true), (end, false)]
        {
            let stage = &mut Stage::new(std::ptr::null_mut());
            assert!(copies(stage, BYTES));
            let mut write = Task { elems: 8, into: output(start), ..Task::IDLE };
            assert!(stage.divert(&mut write, &[], &Memories::default()).is_none());
            assert_eq!(copies(stage, BYTES), overlaps, "8 bytes at {start}");
        }
    }

    #[test]
    fn a_copy_does_not_stand_for_a_longer_range() {
        let stage = &mut Stage::new(std::ptr::null_mut());
        assert_eq!(
            [BYTES, BYTES, BYTES + 1].map(|elems| copies(stage, elems)),
            [true, false, true]
        );
    }
}
