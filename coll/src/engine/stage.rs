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
                into.at(task.elems) <= *start || start.wrapping_add(to_usize(*bytes)) <= into.start
            };
            self.held = self.held.filter(is_apart);
            return None;
        }
        let (Kind::Send(channel), Some(from)) = (task.kind, task.from) else { return None };
        if channel.route() != Route::Shm || !(SHORTEST_BYTES..=HALF_BYTES).contains(&task.bytes()) {
            return None;
        }
        let range = Some((from.start, task.bytes()));
        let is_held = self.held == range;
        if !is_held {
            if !memories.of(from.place).is_plain() || readers(steps) < READERS {
                return None;
            }
            self.halves.reverse();
            self.held = range;
        }
        let copy = Some(Operand { place: Place::Scratch, start: self.halves[0], ..from });
        let fill = Task { kind: Kind::Local, into: copy, computes: false, ..*task };
        task.from = copy;
        (!is_held).then_some(fill)
    }
}

/// How many steps send what the first one sends.
fn readers(steps: &[Step]) -> usize {
    let source = |step: &Step| match *step {
        Step::Send { elems, from, .. } => Some((elems, from)),
        _ => None,
    };
    steps.iter().filter(|step| source(step) == source(&steps[0])).count()
}
