//! The phases in which a node's ranks reduce or gather one block each. The program's group is the node.
//!
//! On GPUs each phase is one kernel, which reads all neighbours in place. A rank whose arrays they
//! cannot read first copies what they need to its stage. That has two sets of slots for contributions, so
//! that one is filled while the other is read, and then some slots for results.

use super::prelude::*;
use super::ring;
use super::walk::Walk;

const CONTRIBUTION_SETS: u64 = 2;

/// The longest block. In scratch it leaves the first [`Slots`] to the caller.
pub(super) fn block_elems(topology: &Topology, scratch_elems: u64) -> u64 {
    let stage_slots = CONTRIBUTION_SETS * u64::from(topology.largest_node()) + Slots::COUNT;
    fit(match topology.fuses() {
        true => (scratch_elems / Slots::COUNT).min(STAGE_RATIO * scratch_elems / stage_slots),
        false => scratch_elems / (2 * Slots::COUNT),
    })
}

/// One of the phases of a call. Consecutive ones must have consecutive turns.
#[derive(Clone, Copy)]
pub(super) struct Phase<'a> {
    pub(super) plan: &'a Plan<'a>,
    pub(super) turn: u64,
}

impl Phase<'_> {
    fn stage_slot(self, slot: u64) -> Loc {
        STAGE.plus(slot * self.plan.piece_elems)
    }

    fn is_staged(self) -> bool {
        self.plan.topology.fuses() && self.plan.shape.is_staged
    }

    /// A slot of scratch that this phase does not use itself.
    pub(super) fn sum_slot(self) -> Loc {
        Slots { first: SCRATCH, elems: self.plan.piece_elems, used: self.turn }.turn(0)
    }

    /// Where to put a block that belongs at `place`, if it is to be gathered.
    pub(super) fn home(self, place: Loc) -> Loc {
        let first = CONTRIBUTION_SETS * u64::from(self.plan.topology.largest_node());
        if self.is_staged() { self.stage_slot(first + self.turn % Slots::COUNT) } else { place }
    }

    /// Sends each neighbour its block of the input, and fuses that with the steps of `receive`.
    pub(super) fn scatter(
        self,
        p: &mut Program,
        block: &dyn Fn(u32) -> Span,
        sums: bool,
        receive: impl FnOnce(&mut Program),
    ) {
        let (group, set) = (p.group, self.turn % CONTRIBUTION_SETS);
        let neighbours = || (1..group.size).map(|distance| group.ahead(distance));
        let source = |member: u32| match self.is_staged() {
            true => self.stage_slot(set * u64::from(group.size) + u64::from(member)),
            false => INPUT.plus(block(member).start),
        };
        if self.is_staged() {
            p.fuse(false, |p| {
                neighbours().for_each(|it| {
                    p.copy(block(it).elems, INPUT.plus(block(it).start), source(it))
                });
            });
        }
        p.fuse(sums, |p| {
            neighbours().for_each(|member| p.send(member, block(member).elems, source(member)));
            receive(p);
        });
    }

    /// Reduces each block of the input from `start` on, and leaves this member's in `into`.
    pub(super) fn reduce(self, p: &mut Program, cut: Cut, start: u64, into: Loc) {
        if p.group.size == 1 {
            return p.copy(cut.block(0).elems, INPUT.plus(start + cut.block(0).start), into);
        } else if !self.plan.topology.fuses() {
            let elems = self.plan.piece_elems;
            let used = self.turn.wrapping_mul((p.group.size - 2).into());
            let slots = Slots { first: SCRATCH.plus(Slots::COUNT * elems), elems, used };
            return ring::reduce_scatter(p, cut, INPUT.plus(start), into, slots);
        }
        let block = |member| Span { start: start + cut.block(member).start, ..cut.block(member) };
        let own = block(p.group.me);
        self.scatter(p, &block, true, |p| sum(p, own.elems, INPUT.plus(own.start), into));
    }

    /// The same by the fixed tree. It uses the slots of a [`Walk`] of the node, after the first [`Slots`].
    pub(super) fn reduce_in_order(self, p: &mut Program, cut: Cut, start: u64, into: Loc) {
        if self.plan.topology.fuses() {
            return self.reduce(p, cut, start, into);
        }
        let block = |member| (cut.block(member).elems, INPUT.plus(start + cut.block(member).start));
        let ((elems, own), slot_elems) = (block(p.group.me), self.plan.piece_elems);
        let stack = SCRATCH.plus(Slots::COUNT * slot_elems);
        Walk { own, elems, outgoing: &|_, member| block(member), stack, slot_elems }.sum(p, into);
    }

    /// Gives every member the others' blocks, in `all`. This one's is in `own`, which must be its
    /// [home](Phase::home). `complete` is a member that has all blocks already.
    pub(super) fn gather(
        self,
        p: &mut Program,
        cut: Cut,
        own: Loc,
        all: Loc,
        complete: Option<u32>,
    ) {
        let group = p.group;
        let needs = |member| complete != Some(member);
        let send = |p: &mut Program, distance| {
            if needs(group.ahead(distance)) {
                p.send(group.ahead(distance), cut.block(group.me).elems, own);
            }
        };
        let receive = |p: &mut Program, distance| {
            let (member, block) = (group.behind(distance), cut.block(group.behind(distance)));
            match all.plus(block.start) {
                _ if !needs(group.me) => {}
                place if distance > 0 => p.recv(member, block.elems, place),
                place if place != own => p.copy(block.elems, own, place),
                _ => {}
            }
        };
        if self.plan.topology.fuses() {
            return p.fuse(false, |p| {
                (1..group.size).for_each(|distance| send(p, distance));
                (0..group.size).for_each(|distance| receive(p, distance));
            });
        }
        for distance in 1..group.size {
            send(p, distance);
            receive(p, distance);
        }
        receive(p, 0);
    }
}

/// The operands of a fused sum, in the order of the members. This one's is in `own`.
pub(super) fn sum(p: &mut Program, elems: u64, own: Loc, into: Loc) {
    for member in 0..p.group.size {
        if member == p.group.me { p.copy(elems, own, into) } else { p.recv(member, elems, into) }
    }
}

/// The time for which a phase with blocks of this size keeps a rank busy.
pub(super) fn cost(case: &Case, block: f64, reduced: bool) -> f64 {
    let node = Net::inside(case);
    match case.topology.fuses() {
        true => node.fused(1.0, block),
        false if reduced => ring::phase_cost(node, block * node.ranks(), true),
        false => node.direct(block, false),
    }
}
