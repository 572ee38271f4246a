//! The ranks that run one phase of an algorithm together. They are its *members*, and are numbered
//! from zero.

use super::topology::{Topology, index};

#[derive(Clone, Copy)]
enum Members<'a> {
    All,
    Listed(&'a [u32]),
    Lane(&'a Topology, u32),
}

/// A group as one of its members sees it.
#[derive(Clone, Copy)]
pub(super) struct Group<'a> {
    members: Members<'a>,
    /// Which of `members` has index zero.
    first: u32,
    pub(super) size: u32,
    pub(super) me: u32,
}

impl<'a> Group<'a> {
    /// Every rank, in rank order.
    pub(super) fn all(topology: &Topology, rank: u32) -> Self {
        Group { members: Members::All, first: 0, size: topology.size(), me: rank }
    }

    /// The given ranks, as the one at index `me` sees them.
    pub(super) fn listed(ranks: &'a [u32], me: u32) -> Self {
        Group { members: Members::Listed(ranks), first: 0, size: index(ranks.len()), me }
    }

    /// The `lane`-th rank of each node, as the one on `node` sees them.
    pub(super) fn lane(topology: &'a Topology, node: u32, lane: u32) -> Self {
        Group { members: Members::Lane(topology, lane), first: 0, size: topology.nodes(), me: node }
    }

    /// The same cycle of ranks, numbered from the one that now has index `root`.
    pub(super) fn rooted_at(self, root: u32) -> Self {
        Group { first: self.wrap(self.first, root), me: self.behind(root), ..self }
    }

    pub(super) fn rank(&self, member: u32) -> u32 {
        let member = self.wrap(self.first, member);
        match self.members {
            Members::All => member,
            Members::Listed(ranks) => ranks[member as usize],
            Members::Lane(topology, lane) => topology.ranks_of(member)[lane as usize],
        }
    }

    /// The member `distance` after this one, where `distance` is at most the size.
    pub(super) fn ahead(&self, distance: u32) -> u32 {
        self.wrap(self.me, distance)
    }

    /// The member `distance` before this one.
    pub(super) fn behind(&self, distance: u32) -> u32 {
        self.wrap(self.me, self.size - distance)
    }

    fn wrap(&self, member: u32, distance: u32) -> u32 {
        let room = self.size - member;
        if distance < room { member + distance } else { distance - room }
    }
}

/// The rounds of the circulant graph on `size` members, as `(skip, reach)`, shortest first.
///
/// A round spreads what `skip` consecutive members know over `reach` of them. `skip` is half of
/// `reach`, rounded up, and the last `reach` is `size`. Barriers, broadcasts from every root and
/// the circulant algorithms all use these distances, and so share their connections.
pub(super) fn rounds(size: u32) -> impl DoubleEndedIterator<Item = (u32, u32)> {
    let halved = move |times: u32| (size - 1).checked_shr(times).unwrap_or(0) + 1;
    (0..depth(size)).rev().map(move |times| (halved(times + 1), halved(times)))
}

/// The base-2 logarithm of `size`, rounded up.
pub(super) fn depth(size: u32) -> u32 {
    u32::BITS - (size - 1).leading_zeros()
}

/// An edge of the binomial tree that is rooted at member zero and uses only the distances of
/// [`rounds`].
#[derive(Clone, Copy)]
pub(super) struct Branch {
    pub(super) parent: u32,
    pub(super) child: u32,
    /// The child's subtree is this many consecutive members, starting with itself.
    pub(super) members: u32,
}

impl Group<'_> {
    /// This member's edges in the binomial tree: first the one to its parent, and then those to its
    /// children, from the largest subtree to the smallest.
    pub(super) fn branches(&self) -> impl DoubleEndedIterator<Item = Branch> + use<> {
        let mut found = [None; u32::BITS as usize];
        // Descend from the root towards this member. The current subtree is `held` members from
        // `parent` on, and each round splits off the part of it that lies beyond `skip`.
        let (mut parent, mut held) = (0, self.size);
        for ((skip, _), entry) in rounds(self.size).rev().zip(&mut found) {
            if held > skip {
                let (child, members) = (parent + skip, held - skip);
                if self.me == parent || self.me == child {
                    *entry = Some(Branch { parent, child, members });
                }
                (parent, held) = if self.me < child { (parent, skip) } else { (child, members) };
            }
        }
        found.into_iter().flatten()
    }
}
