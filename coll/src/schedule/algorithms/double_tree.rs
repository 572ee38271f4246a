//! Allreduce through two binary trees.
//!
//! **Steps.** Half of each piece is summed up one tree, and half up another whose inner members
//! are the leaves of the first. Once every piece has gone up, the results come down. Going up
//! fills each link by itself, so overlapping the two directions would gain nothing, and would
//! queue one tree's pieces behind the other's results on the edges that they share.
//!
//! **Cost.** For p members and n bytes, 2 log2 p hops and 2n bytes, with at most four peers.
//!
//! **Order.** A member adds its left subtree to its own contribution, and then its right one.

use super::prelude::*;

pub(super) struct DoubleTree;

impl Method for DoubleTree {
    fn collectives(&self) -> &'static [Collective] {
        &[AllReduce]
    }

    fn passes(&self, plan: &Plan) -> u64 {
        2 * plan.window_passes(2)
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let (p, pieces) = (&mut p.among(plan.by_node()), pass.count / 2);
        match pass.index.checked_sub(pieces) {
            None => up(p, part(plan.elems, pieces, pass.index), plan.slots(pass, 1)),
            Some(index) => down(p, part(plan.elems, pieces, index)),
        }
    }

    fn cost(&self, case: &Case) -> f64 {
        let net = Net::flat(case);
        phase_cost(net, case.whole(), true) + phase_cost(net, case.whole(), false)
    }
}

/// One member's neighbours in one tree.
struct Neighbours {
    parent: Option<u32>,
    /// Each child, and whether it has children too.
    children: [Option<(u32, bool)>; 2],
}

impl Neighbours {
    /// The members are labelled from 1 in an in-order traversal, so the number of trailing zeros in
    /// a label is its height in the tree. The second tree shifts every label by one, which swaps
    /// the leaves (odd labels) with the inner members (even labels).
    fn new(p: &Program, tree: u32) -> Neighbours {
        let size = u64::from(p.group.size);
        let member = |label: u64| {
            let member = (label - 1 + size - u64::from(tree)) % size;
            u32::try_from(member).expect("less than the group's size")
        };
        let label = u64::from(p.group.ahead(tree)) + 1;
        let height = label.trailing_zeros();
        let parent = (height + 1..=size.ilog2())
            .map(|above| (label >> above | 1) << above)
            .find(|&parent| parent <= size);
        let left = height.checked_sub(1).map(|below| label - (1 << below));
        let right = (0..height).rev().map(|below| label + (1 << below)).find(|&next| next <= size);
        Neighbours {
            parent: parent.map(member),
            children: [left, right].map(|child| child.map(|at| (member(at), at % 2 == 0))),
        }
    }
}

/// Sums each half of `piece` into the output of its tree's root.
fn up(p: &mut Program, piece: Span, slots: Slots) {
    for tree in 0..2 {
        let neighbours = Neighbours::new(p, tree);
        let Span { start, elems } = piece.part(2, tree.into());
        let mut sum = INPUT.plus(start);
        let mut children = neighbours.children.into_iter().flatten().peekable();
        while let Some((child, partial)) = children.next() {
            let finished = neighbours.parent.is_none() && children.peek().is_none();
            // No member has children in both trees, so one slot serves the pass.
            let into = if finished { OUTPUT.plus(start) } else { slots.turn(0) };
            p.recv_operand(child, elems, partial, Some(sum), into);
            sum = into;
        }
        if let Some(parent) = neighbours.parent {
            p.send_operand(parent, elems, sum, true);
        }
    }
}

/// Copies each half of `piece` from its tree's root to every output.
fn down(p: &mut Program, piece: Span) {
    for tree in 0..2 {
        let neighbours = Neighbours::new(p, tree);
        let Span { start, elems } = piece.part(2, tree.into());
        if let Some(parent) = neighbours.parent {
            p.recv(parent, elems, OUTPUT.plus(start));
        }
        for (child, _) in neighbours.children.into_iter().flatten() {
            p.send(child, elems, OUTPUT.plus(start));
        }
    }
}

fn phase_cost(net: Net, bytes: f64, reduced: bool) -> f64 {
    let half = net.on_wire(bytes, reduced) / 2.0;
    let chunk = net.link.chunk_bytes;
    let level = net.hop(half, reduced) + net.busy(half.min(chunk), reduced);
    net.depth() * level + 2.0 * net.busy((half - chunk).max(0.0), reduced) + net.handshake(half)
}
