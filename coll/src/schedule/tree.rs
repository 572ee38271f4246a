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

use super::cut::{Span, part};
use super::program::{INPUT, OUTPUT, Program, Slots};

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
pub(super) fn up(p: &mut Program, piece: Span, slots: Slots) {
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
pub(super) fn down(p: &mut Program, piece: Span) {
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
