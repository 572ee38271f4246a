//! The builder with which algorithms write their steps.

use ringspan_proto::Peer;

use super::group::{Group, rounds};
use super::step::{Loc, Place, Step};
use super::topology::index;

pub(super) const INPUT: Loc = Loc { place: Place::Input, offset: 0 };
pub(super) const OUTPUT: Loc = Loc { place: Place::Output, offset: 0 };
pub(super) const SCRATCH: Loc = Loc { place: Place::Scratch, offset: 0 };
pub(super) const STAGE: Loc = Loc { place: Place::Stage, offset: 0 };

impl Loc {
    pub(super) fn plus(self, elems: u64) -> Loc {
        Loc { offset: self.offset + elems, ..self }
    }

    pub(super) fn in_scratch(self) -> bool {
        self.place == Place::Scratch
    }
}

/// Equal parts of scratch that are used in turn, so that a receive need not wait for the send
/// before it to complete.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub(super) first: Loc,
    pub(super) elems: u64,
    /// How many turns earlier passes took.
    pub(super) used: u64,
}

impl Slots {
    pub(super) const COUNT: u64 = 4;

    pub(super) fn turn(self, turn: u32) -> Loc {
        self.first.plus(self.used.wrapping_add(turn.into()) % Self::COUNT * self.elems)
    }
}

/// Appends the steps of one member of a group. It names peers by their index in the group, and
/// leaves out steps of no elements.
pub(super) struct Program<'a> {
    pub(super) group: Group<'a>,
    steps: &'a mut Vec<Step>,
}

impl<'a> Program<'a> {
    pub(super) fn new(group: Group<'a>, steps: &'a mut Vec<Step>) -> Self {
        Program { group, steps }
    }

    fn peer(&self, member: u32) -> Peer {
        Peer::Rank(self.group.rank(member))
    }

    /// Continues the program in another group.
    pub(super) fn among<'b>(&'b mut self, group: Group<'b>) -> Program<'b> {
        Program { group, steps: self.steps }
    }

    /// Appends a step whose peer is outside the group.
    pub(super) fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    /// Sends a range that the peer stores as it is.
    pub(super) fn send(&mut self, to: u32, elems: u64, from: Loc) {
        self.send_operand(to, elems, from, false);
    }

    /// Sends a range. If `reduced`, the peer reduces it on arrival.
    pub(super) fn send_operand(&mut self, to: u32, elems: u64, from: Loc, reduced: bool) {
        if elems > 0 {
            self.steps.push(Step::Send { peer: self.peer(to), elems, from, reduced });
        }
    }

    /// Stores a range that the peer sends from its input or output.
    pub(super) fn recv(&mut self, from: u32, elems: u64, into: Loc) {
        self.recv_operand(from, elems, false, None, into);
    }

    /// Receives a range into `into`, reducing it with `with` if there is one. `partial` says that
    /// the peer sends it from its scratch.
    pub(super) fn recv_operand(
        &mut self,
        from: u32,
        elems: u64,
        partial: bool,
        with: Option<Loc>,
        into: Loc,
    ) {
        if elems > 0 {
            self.steps.push(Step::Recv { peer: self.peer(from), elems, partial, with, into });
        }
    }

    pub(super) fn copy(&mut self, elems: u64, from: Loc, into: Loc) {
        if elems > 0 {
            self.steps.push(Step::Local { elems, from, with: None, into });
        }
    }

    pub(super) fn reduce(&mut self, elems: u64, from: Loc, with: Loc, into: Loc) {
        if elems > 0 {
            self.steps.push(Step::Local { elems, from, with: Some(with), into });
        }
    }

    /// Makes one [`Step::Fuse`] of the steps that `write` appends.
    pub(super) fn fuse(&mut self, sums: bool, write: impl FnOnce(&mut Self)) {
        let first = self.steps.len();
        write(self);
        let steps = index(self.steps.len() - first);
        if steps > 0 {
            self.steps.insert(first, Step::Fuse { steps, sums });
        }
    }

    pub(super) fn signal(&mut self, to: u32, claim: Option<u64>) {
        self.steps.push(Step::Signal { peer: self.peer(to), claim });
    }

    pub(super) fn wait(&mut self, from: u32, claim: Option<u64>) {
        self.steps.push(Step::Await { peer: self.peer(from), claim });
    }

    /// Carries every member's signature to every other, with a signal in each circulant round.
    pub(super) fn barrier(&mut self) {
        for (skip, _) in rounds(self.group.size) {
            self.signal(self.group.ahead(skip), None);
            self.wait(self.group.behind(skip), None);
        }
    }
}
