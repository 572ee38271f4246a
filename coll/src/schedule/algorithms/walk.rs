//! A reduce-scatter by the fixed tree, in which every member exchanges one block with every other.
//!
//! Each member walks the tree from its own leaf outwards. Any two members thus reach each other's leaves
//! at the same point of their walks, and exchange their blocks then.

use super::fixed_tree::FixedTree;
use super::prelude::*;

/// One member's part.
pub(super) struct Walk<'a> {
    /// Its contribution to its own block, and the length of that.
    pub(super) own: Loc,
    pub(super) elems: u64,
    /// Gives the same for the block of a peer. It may first write steps that make the contribution. Either
    /// all members' contributions are in scratch, or none is.
    pub(super) outgoing: &'a dyn Fn(&mut Program, u32) -> (u64, Loc),
    /// Where its [slots](Walk::slots) of scratch start, and how long each is.
    pub(super) stack: Loc,
    pub(super) slot_elems: u64,
}

impl Walk<'_> {
    /// How many blocks of scratch it needs in a group of this size.
    pub(super) fn slots(members: u32) -> u64 {
        u64::from(depth(members)) + 1
    }

    /// Writes the steps, and says where the sum is. That is `into`, unless the group has one member.
    pub(super) fn sum(&self, p: &mut Program, into: Loc) -> Loc {
        let (me, tree) = (p.group.me, FixedTree::new(p.group.size));
        let virtual_rank = tree.virtual_rank(me);
        let leaf = 2 * virtual_rank + (me - tree.member(virtual_rank));
        Route { walk: self, tree, leaf }.sum(p, 0, 2 * tree.virtual_ranks, 0, into)
    }
}

/// The tree as one member walks it. Here it has two leaves for each virtual rank, of which the second is
/// vacant unless the virtual rank is a pair. Position `i` of the walk is leaf `self.leaf ^ i`, so every
/// aligned range of positions is a subtree.
struct Route<'a> {
    walk: &'a Walk<'a>,
    tree: FixedTree,
    leaf: u32,
}

impl Route<'_> {
    /// The position of the only member in a subtree, if it has only one.
    fn single(&self, first: u32, width: u32) -> Option<u32> {
        match width {
            1 => Some(first),
            2 if !self.tree.is_pair((self.leaf ^ first) / 2) => Some(first | (self.leaf & 1)),
            _ => None,
        }
    }

    /// Sums a subtree into `into`, using slots from `slot` on, and says where the sum is.
    fn sum(&self, p: &mut Program, first: u32, width: u32, slot: u64, into: Loc) -> Loc {
        match self.single(first, width) {
            Some(0) => return self.walk.own,
            Some(position) => self.exchange(p, position, None, into),
            None => {
                let at = |slot| self.walk.stack.plus(slot * self.walk.slot_elems);
                let half = width / 2;
                let near = self.sum(p, first, half, slot, at(slot));
                if let Some(position) = self.single(first + half, half) {
                    self.exchange(p, position, Some(near), into);
                } else {
                    let far = self.sum(p, first + half, half, slot + 1, at(slot + 1));
                    p.reduce(self.walk.elems, far, near, into);
                }
            }
        }
        into
    }

    /// Sends the member at `position` its block, and receives its contribution to ours.
    fn exchange(&self, p: &mut Program, position: u32, with: Option<Loc>, into: Loc) {
        let leaf = self.leaf ^ position;
        let peer = self.tree.member(leaf / 2) + leaf % 2;
        // The peer reduces on arrival if this member is the far half of a subtree in its walk.
        let reduced = if self.tree.is_pair(self.leaf / 2) { position } else { position / 2 };
        let (elems, from) = (self.walk.outgoing)(p, peer);
        p.send_operand(peer, elems, from, reduced % 2 == 1);
        p.recv_operand(peer, self.walk.elems, self.walk.own.in_scratch(), with, into);
    }
}
