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

use crate::schedule::cost::{CHUNK_BYTES, Case, Net};
use crate::schedule::cut::{Span, part};
use crate::schedule::method::Method;
use crate::schedule::network::{self, Network};
use crate::schedule::plan::{Pass, Plan};
use crate::schedule::program::{INPUT, OUTPUT, Program, Slots};
use crate::schedule::shape::Collective;

/// The loss of a tree, once a half is long enough to wait for room in scratch.
const LONG_TREE: (f64, f64) = (4_194_304.0, 0.1);

pub(super) struct DoubleTree;

impl Method for DoubleTree {
    fn collectives(&self) -> &'static [Collective] {
        &[Collective::AllReduce]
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

    fn close_cost(&self, case: &Case, net: Network) -> Option<f64> {
        let up = close_phase_cost(net, case.whole() * net.widening / 2.0);
        Some(up + close_phase_cost(net, case.whole() / 2.0))
    }
}

/// One member's neighbours in one tree.
struct Node {
    parent: Option<u32>,
    /// Each child, and whether it has children too.
    children: [Option<(u32, bool)>; 2],
}

impl Node {
    /// Members are labelled from 1 in order, and a label's trailing zeros are its height. The
    /// second tree moves every label on by one, which swaps odd and even.
    fn new(p: &Program, tree: u32) -> Node {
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
        Node {
            parent: parent.map(member),
            children: [left, right].map(|child| child.map(|at| (member(at), at % 2 == 0))),
        }
    }
}

fn half(piece: Span, tree: u32) -> Span {
    let half = part(piece.elems, 2, tree.into());
    Span { start: piece.start + half.start, ..half }
}

/// Sums each half of `piece` into the output of its tree's root.
fn up(p: &mut Program, piece: Span, slots: Slots) {
    for tree in 0..2 {
        let (node, Span { start, elems }) = (Node::new(p, tree), half(piece, tree));
        let mut sum = INPUT.plus(start);
        let mut children = node.children.into_iter().flatten().peekable();
        while let Some((child, partial)) = children.next() {
            let finished = node.parent.is_none() && children.peek().is_none();
            // No member has children in both trees, so one slot serves the pass.
            let into = if finished { OUTPUT.plus(start) } else { slots.turn(0) };
            p.recv_operand(child, elems, partial, Some(sum), into);
            sum = into;
        }
        if let Some(parent) = node.parent {
            p.send_operand(parent, elems, sum, true);
        }
    }
}

/// Copies each half of `piece` from its tree's root to every output.
fn down(p: &mut Program, piece: Span) {
    for tree in 0..2 {
        let (node, Span { start, elems }) = (Node::new(p, tree), half(piece, tree));
        if let Some(parent) = node.parent {
            p.recv(parent, elems, OUTPUT.plus(start));
        }
        for (child, _) in node.children.into_iter().flatten() {
            p.send(child, elems, OUTPUT.plus(start));
        }
    }
}

fn phase_cost(net: Net, bytes: f64, reduced: bool) -> f64 {
    let half = net.on_wire(bytes, reduced) / 2.0;
    let level = net.hop(half, reduced) + net.busy(half.min(CHUNK_BYTES), reduced);
    net.depth() * level + 2.0 * net.busy((half - CHUNK_BYTES).max(0.0), reduced)
}

/// One way through both trees, each of which carries `half`.
fn close_phase_cost(net: Network, half: f64) -> f64 {
    let levels = f64::from(net.size.ilog2());
    // The levels at which a second child shares the link.
    let forks = levels - if net.size.is_power_of_two() { 1.0 } else { 0.5 };
    let rest = (half - network::CHUNK_BYTES).max(0.0) + LONG_TREE.1 * (half - LONG_TREE.0).max(0.0);
    let first = levels * net.hop(half) + forks * net.wire(half.min(network::CHUNK_BYTES));
    first + 2.0 * rest / net.link.bytes_per_ns + net.edge(half)
}
