//! A step that has been admitted to the window, and what holds it back.

use ringspan_proto::limits::to_usize;
use ringspan_proto::{Channel, Tag};

use super::executor::Typed;
use crate::kernel::{Access, Form};
use crate::schedule::Place;

/// A range of memory that a task reads or writes, from its start to its end.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub(super) place: Place,
    /// An address and not a pointer, since a task may be run again for a later call. The pointer of
    /// the first call is dead by then, so each call exposes the provenance of its own.
    pub(super) start: usize,
    /// An element has `1 << shift` bytes.
    pub(super) shift: u32,
}

impl Operand {
    pub(super) fn at(&self, elem: u64) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start.wrapping_add(to_usize(elem << self.shift)))
    }

    pub(super) fn typed(&self, elem: u64) -> Typed<*mut u8> {
        (self.at(elem), if self.place == Place::Scratch { Form::Partial } else { Form::Plain })
    }

    pub(super) fn source(&self, elem: u64) -> Typed<*const u8> {
        let (start, form) = self.typed(elem);
        (start, form)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Send(Channel),
    Recv(Channel),
    Local,
}

/// What neighbours have to do with a task's memory. It bears only on speed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sharing {
    Private,
    /// The link may let one read the source in place.
    Lent,
    /// The link copies the source, although it could lend it.
    Copied,
    /// They may still hold lines of the destination.
    Contested,
}

#[derive(Clone, Copy)]
pub(super) struct Task {
    pub(super) kind: Kind,
    pub(super) peer: u32,
    pub(super) tag: Tag,
    /// Zero for a signal.
    pub(super) elems: u64,
    pub(super) from: Option<Operand>,
    pub(super) with: Option<Operand>,
    pub(super) into: Option<Operand>,
    /// The bytes are computed on, and not just put in their place.
    pub(super) computes: bool,
    pub(super) access: Access,
    pub(super) sharing: Sharing,
    /// A send has gone on beside a receive since it was last looked at, and is left to do so again.
    pub(super) was_paired: bool,
    /// The form of the elements on the wire, or at the source of a local task, and their size as a
    /// shift. Progress is counted in those bytes.
    pub(super) form: Form,
    pub(super) shift: u32,
    /// Slots of earlier tasks with which this one shares memory.
    pub(super) after: u32,
    /// The slot of the last earlier task in the same direction of the same channel, as a mask.
    pub(super) behind: u32,
    /// Bytes that have been handed to the link, or granted.
    pub(super) issued: u64,
    /// Bytes of a receive or a local task that have been handed to the worker.
    pub(super) taken: u64,
    /// Bytes whose memory the task is finished with.
    pub(super) done: u64,
    /// The stream position at which the bytes issued so far end.
    pub(super) position: u64,
}

impl Task {
    pub(super) const IDLE: Task = Task {
        kind: Kind::Local,
        peer: 0,
        tag: bytemuck::zeroed(),
        elems: 0,
        from: None,
        with: None,
        into: None,
        computes: false,
        access: Access::Cached,
        sharing: Sharing::Private,
        was_paired: false,
        form: Form::Plain,
        shift: 0,
        after: 0,
        behind: 0,
        issued: 0,
        taken: 0,
        done: 0,
        position: 0,
    };

    pub(super) fn bytes(&self) -> u64 {
        self.elems << self.shift
    }

    /// How many of this task's elements can be processed without touching memory that an earlier,
    /// unfinished task has yet to write, or writing memory that it has yet to read. Both move from
    /// low addresses to high, so this task can follow close behind.
    #[inline]
    pub(super) fn clearance(&self, earlier: &Task) -> u64 {
        let done = earlier.done >> earlier.shift;
        let pairs = [
            (self.into, earlier.from),
            (self.into, earlier.with),
            (self.into, earlier.into),
            (self.from, earlier.into),
            (self.with, earlier.into),
        ];
        let mut clear = self.elems;
        for pair in pairs {
            if let (Some(ours), Some(theirs)) = pair
                && theirs.at(earlier.elems) > ours.at(0).max(theirs.at(done))
            {
                let gap = theirs.at(done).addr().saturating_sub(ours.start);
                clear = clear.min(gap as u64 >> ours.shift);
            }
        }
        clear
    }

    /// Whether an earlier task may ever hold this one back.
    pub(super) fn depends_on(&self, earlier: &Task) -> bool {
        match (self.kind, earlier.kind) {
            // A signal vouches for all that was awaited before it.
            (Kind::Send(_), Kind::Recv(_)) if self.elems == 0 => earlier.elems == 0,
            _ => self.clearance(earlier) < self.elems,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A task of 100 bytes that has only the `nth` of `from`, `with` and `into`.
    fn touching(nth: usize) -> Task {
        let operand = Operand { place: Place::Scratch, start: 1, shift: 0 };
        let [from, with, into] = [0, 1, 2].map(|at| (at == nth).then_some(operand));
        Task { elems: 100, from, with, into, ..Task::IDLE }
    }

    #[test]
    fn a_task_stays_behind_an_earlier_one_unless_both_only_read() {
        for (ours, theirs) in (0..3).flat_map(|ours| (0..3).map(move |theirs| (ours, theirs))) {
            let (task, earlier) = (touching(ours), Task { done: 40, ..touching(theirs) });
            let clear = if task.into.or(earlier.into).is_some() { 40 } else { 100 };
            assert_eq!(task.clearance(&earlier), clear, "operands {ours} and {theirs}");
        }
    }
}
