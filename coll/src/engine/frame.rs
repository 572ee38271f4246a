//! Binds the steps of a schedule to the memory and channels of one call.

use ringspan_proto::limits::to_usize;
use ringspan_proto::memory::Memory;
use ringspan_proto::{Lane, Mesh, Tag, Transfer};

use super::Fault;
use super::task::{Kind, Operand, Sharing, Task};
use crate::call::{Call, Span};
use crate::kernel::{Access, Form};
use crate::schedule::{Loc, Place, Step};

/// The tags of what a call sends and receives. They differ only between send and receive.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tags {
    pub(crate) lane: Lane,
    pub(crate) send: Tag,
    pub(crate) recv: Tag,
}

/// What the links know about the three places of a call.
#[derive(Default)]
pub(crate) struct Memories {
    pub(crate) input: Memory,
    pub(crate) output: Memory,
    pub(crate) scratch: Memory,
    /// Stands in for any of them to have a message copied.
    plain: Memory,
}

impl Memories {
    #[inline]
    pub(super) fn of(&self, place: Place) -> &Memory {
        match place {
            Place::Input => &self.input,
            Place::Output => &self.output,
            Place::Scratch => &self.scratch,
        }
    }

    /// The message of a task that sends from or receives into `operand`.
    #[inline]
    pub(super) fn transfer<'a>(&'a self, task: &'a Task, operand: Option<Operand>) -> Transfer<'a> {
        let place = operand.map_or(Place::Scratch, |operand| operand.place);
        let memory = if task.sharing == Sharing::Copied { &self.plain } else { self.of(place) };
        let start = operand.map_or(std::ptr::dangling_mut(), |operand| operand.at(0));
        Transfer { tag: &task.tag, bytes: task.bytes(), start, memory, consumed: task.computes }
    }
}

pub(super) struct Frame<'a> {
    pub(super) call: &'a Call,
    pub(super) tags: &'a Tags,
    pub(super) scratch: Span,
    /// What suits the size of the call's memory.
    pub(super) access: Access,
}

impl Frame<'_> {
    /// Only the output is written past the cache, since scratch memory is read again soon. A trial
    /// in `contention` may overrule this.
    fn access(&self, into: Place) -> Access {
        if into == Place::Output { self.access } else { self.access.min(Access::Prefetched) }
    }

    fn shift(&self, partial: bool) -> u32 {
        let shape = &self.call.shape;
        shape.elem_bytes.trailing_zeros() + u32::from(partial && shape.wide)
    }

    /// Every unsafe block of the engine rests on the check made here.
    fn operand(&self, loc: Loc, elems: u64) -> Operand {
        let span = match loc.place {
            Place::Input => self.call.input,
            Place::Output => self.call.output,
            Place::Scratch => self.scratch,
        };
        let shift = self.shift(loc.place == Place::Scratch);
        let end = loc.offset.checked_add(elems);
        assert!(end.is_some_and(|end| end <= span.bytes >> shift), "a step leaves its buffer");
        Operand {
            place: loc.place,
            start: span.start.wrapping_add(to_usize(loc.offset << shift)).expose_provenance(),
            shift,
        }
    }

    /// The task for a step, or `None` if it would copy a range onto itself.
    pub(super) fn bind(&self, step: Step, mesh: &mut Mesh) -> Result<Option<Task>, Box<Fault>> {
        let is_send = matches!(step, Step::Send { .. } | Step::Signal { .. });
        let mut channel = |peer| {
            let channel = match self.tags.lane {
                Lane::Collective => mesh.channel(peer, Lane::Collective),
                Lane::Pair => mesh.pair_channel(peer, is_send),
            };
            channel.map_err(|error| Fault::new(Some(peer), None, error))
        };
        let claiming = |mut tag: Tag, claim: Option<u64>| {
            tag.digest.len = claim.map_or(tag.digest.len, |bytes| bytes / self.call.unit_bytes);
            tag
        };
        let sourced = |from: Loc, elems| {
            let from = self.operand(from, elems);
            Task { elems, from: Some(from), form: from.typed(0).1, shift: from.shift, ..Task::IDLE }
        };
        Ok(Some(match step {
            Step::Send { peer, elems, from, reduced } => {
                let (kind, tag) = (Kind::Send(channel(peer)?), self.tags.send);
                Task { kind, peer, tag, computes: reduced, ..sourced(from, elems) }
            }
            Step::Recv { peer, elems, partial, with, into } => {
                let (shift, target) = (self.shift(partial), self.operand(into, elems));
                let finishes = partial && into.place == Place::Output;
                Task {
                    kind: Kind::Recv(channel(peer)?),
                    peer,
                    tag: self.tags.recv,
                    elems,
                    with: with.map(|with| self.operand(with, elems)),
                    into: Some(target),
                    access: self.access(into.place),
                    computes: with.is_some()
                        || shift != target.shift
                        || (finishes && self.call.reduction.is_some()),
                    form: if partial { Form::Partial } else { Form::Plain },
                    shift,
                    ..Task::IDLE
                }
            }
            Step::Local { elems, from, with, into } => {
                let (computes, into) = (self.call.reduction.is_some(), self.operand(into, elems));
                let with = with.map(|with| self.operand(with, elems));
                let access = self.access(into.place);
                let task =
                    Task { with, into: Some(into), computes, access, ..sourced(from, elems) };
                if !computes && task.from.is_some_and(|from| from.start == into.start) {
                    return Ok(None);
                }
                task
            }
            Step::Signal { peer, claim } => {
                let tag = claiming(self.tags.send, claim);
                Task { kind: Kind::Send(channel(peer)?), peer, tag, ..Task::IDLE }
            }
            Step::Await { peer, claim } => {
                let tag = claiming(self.tags.recv, claim);
                Task { kind: Kind::Recv(channel(peer)?), peer, tag, ..Task::IDLE }
            }
        }))
    }
}
