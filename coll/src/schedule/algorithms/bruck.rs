//! Bruck's all-to-all, on the circulant graph.
//!
//! **Steps.** A rank holds *runs*: blocks from one sender, for itself and the ranks that follow it. At
//! first its input is the only one. The rounds go from the longest distance to the shortest. In each, a
//! rank cuts from every run the blocks for the ranks from `skip` ahead on, and sends them all in one
//! message to the first of those. In the end it has a run of one block from every rank.
//!
//! **Cost.** For p ranks and n bytes, ⌈log2 p⌉ messages of up to n/2 bytes, to the peers of a barrier, and
//! 2p short copies. Scratch holds all that a rank receives.

use super::prelude::*;

/// The time that the engine spends on a step, apart from its bytes.
const STEP_NS: f64 = 60.0;

pub(super) struct Bruck;

impl Method for Bruck {
    fn collectives(&self) -> &'static [Collective] {
        &[AllToAll]
    }

    fn serves(&self, case: &Case) -> bool {
        let messages = u64::from(depth(case.topology.size())) + 1;
        case.bytes.div_ceil(2).saturating_mul(messages) <= case.scratch_bytes()
    }

    /// One for each round, and one to store the blocks.
    fn passes(&self, plan: &Plan) -> u64 {
        u64::from(depth(plan.size())) + 1
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let (group, block) = (p.group, plan.shape.elems);
        let round = u32::try_from(pass.index).unwrap_or(0);
        let mut runs = Runs::new(plan, round);
        let Some((skip, _)) = rounds(group.size).rev().nth(round as usize) else {
            return runs.visit(&mut |run| {
                let into = OUTPUT.plus(u64::from(group.behind(run.sender_behind)) * block);
                copy(p, plan, run, 0..1, into);
            });
        };
        let (outgoing, mut elems) = (message(plan, depth(group.size)), 0);
        runs.visit(&mut |run| {
            if run.blocks > skip {
                copy(p, plan, run, skip..run.blocks, outgoing.plus(elems));
                elems += u64::from(run.blocks - skip) * block;
            }
        });
        p.send(group.ahead(skip), elems, outgoing);
        p.recv_operand(group.behind(skip), elems, true, None, message(plan, round));
    }

    fn cost(&self, case: &Case) -> f64 {
        let (net, half) = (Net::flat(case), case.whole() / 2.0);
        let step_ns = if case.topology.is_on_gpus() { net.link.message_ns } else { STEP_NS };
        let round = net.message(half, false) + 2.0 * net.handshake(half) + net.copy(half);
        net.depth() * round + net.copy(case.whole()) + 2.0 * net.ranks() * step_ns
    }
}

/// Where the message of a round is received. The place after the last is for the one that is sent.
fn message(plan: &Plan, round: u32) -> Loc {
    SCRATCH.plus(u64::from(round) * u64::from(plan.size() / 2) * plan.shape.elems)
}

#[derive(Clone, Copy)]
struct Run {
    sender_behind: u32,
    blocks: u32,
    /// `None` for the input, in which the run wraps round.
    start: Option<Loc>,
}

/// Copies some blocks of a run.
fn copy(p: &mut Program, plan: &Plan, run: Run, blocks: std::ops::Range<u32>, mut into: Loc) {
    let (block, count) = (plan.shape.elems, blocks.end - blocks.start);
    if let Some(start) = run.start {
        return p.copy(u64::from(count) * block, start.plus(u64::from(blocks.start) * block), into);
    }
    for span in plan.pieces(Pass { index: 0, count: 1 }).runs(p.group.ahead(blocks.start), count) {
        p.copy(span.elems, INPUT.plus(span.start), into);
        into = into.plus(span.elems);
    }
}

/// The runs that a rank holds after some rounds. Their lengths and their order are the same on all ranks.
struct Runs<'a> {
    plan: &'a Plan<'a>,
    rounds: u32,
    /// How much of each round's message has been visited.
    visited_elems: [u64; u32::BITS as usize],
}

impl<'a> Runs<'a> {
    fn new(plan: &'a Plan<'a>, rounds: u32) -> Runs<'a> {
        Runs { plan, rounds, visited_elems: [0; u32::BITS as usize] }
    }

    fn visit(&mut self, each: &mut dyn FnMut(Run)) {
        self.follow(Run { sender_behind: 0, blocks: self.plan.size(), start: None }, 0, each);
    }

    /// Visits what is left of a run after the rounds from `first` on. Whatever this rank cuts from it, the
    /// rank behind cuts from its own, and that arrives here as a new run, which is followed too.
    fn follow(&mut self, mut run: Run, first: u32, each: &mut dyn FnMut(Run)) {
        let skips = rounds(self.plan.size()).rev().skip(first as usize).map(|(skip, _)| skip);
        for (round, skip) in (first..self.rounds).zip(skips) {
            if run.blocks > skip {
                let visited = &mut self.visited_elems[round as usize];
                let start = Some(message(self.plan, round).plus(*visited));
                let blocks = std::mem::replace(&mut run.blocks, skip) - skip;
                *visited += u64::from(blocks) * self.plan.shape.elems;
                let part = Run { sender_behind: run.sender_behind + skip, blocks, start };
                self.follow(part, round + 1, each);
            }
        }
        each(run);
    }
}
