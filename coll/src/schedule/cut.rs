//! How a vector is cut into passes, and into one block for each member of a group.

use super::shape::{Layout, Shape};
use super::topology::Topology;

/// Long ranges are cut at multiples of this many elements, which keeps cache lines whole.
const GRAIN: u64 = 64;
/// Parts shorter than this are cut to the element, since a grain would unbalance them.
const COARSE: u64 = 16 * GRAIN;

/// A range of elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub(super) start: u64,
    pub(super) elems: u64,
}

impl Span {
    pub(super) fn between(start: u64, end: u64) -> Span {
        Span { start, elems: end.saturating_sub(start) }
    }

    pub(super) fn end(self) -> u64 {
        self.start + self.elems
    }

    pub(super) fn overlap(self, other: Span) -> Span {
        Span::between(self.start.max(other.start), self.end().min(other.end()))
    }
}

/// Where part `index` starts when `elems` are cut into `parts` near-equal ones, longest first.
///
/// If `limit` came from [`fit`] and `elems <= parts * limit`, no part is longer than `limit`.
fn boundary(elems: u64, parts: u64, index: u64) -> u64 {
    if index == 0 {
        return 0;
    } else if index >= parts {
        return elems;
    }
    let grain = if elems / parts >= COARSE { GRAIN } else { 1 };
    let grains = elems.div_ceil(grain);
    (grains / parts * index + index.min(grains % parts)) * grain
}

/// Part `index` of `elems` cut into `parts`.
pub(super) fn part(elems: u64, parts: u64, index: u64) -> Span {
    Span::between(boundary(elems, parts, index), boundary(elems, parts, index + 1))
}

/// The longest part to plan for when there is room for `elems`.
pub(super) fn fit(elems: u64) -> u64 {
    if elems >= COARSE { elems / GRAIN * GRAIN } else { elems.max(1) }
}

/// Where each rank's shard lies in the whole vector.
#[derive(Clone, Copy)]
pub(super) enum Shards<'a> {
    Even(u64),
    Uneven(&'a [u64]),
}

impl<'a> Shards<'a> {
    pub(super) fn new(shape: &Shape, layout: Layout<'a>) -> Self {
        match layout {
            Layout::Uneven(offsets) => Shards::Uneven(offsets),
            _ => Shards::Even(shape.elems),
        }
    }

    fn start(self, rank: u32) -> u64 {
        match self {
            Shards::Even(elems) => elems * u64::from(rank),
            Shards::Uneven(offsets) => offsets[rank as usize],
        }
    }

    pub(super) fn of(self, rank: u32) -> Span {
        Span::between(self.start(rank), self.start(rank + 1))
    }

    /// The lengths of the shortest and the longest shard.
    pub(super) fn extremes(self) -> (u64, u64) {
        match self {
            Shards::Even(elems) => (elems, elems),
            Shards::Uneven(offsets) => offsets
                .windows(2)
                .map(|pair| pair[1] - pair[0])
                .fold((u64::MAX, 0), |(least, most), elems| (least.min(elems), most.max(elems))),
        }
    }
}

#[derive(Clone, Copy)]
enum Items<'a> {
    Slices { elems: u64, owners: u32 },
    Pieces { shards: Shards<'a>, pass: u64, passes: u64, order: Option<&'a [u32]> },
}

/// One block of a vector for each member of a group. A block may be empty.
#[derive(Clone, Copy)]
pub(super) struct Cut<'a> {
    items: Items<'a>,
    count: u32,
    /// The first item of each block, where a block is more than one item.
    firsts: Option<&'a [u32]>,
}

impl<'a> Cut<'a> {
    /// Shares `elems` among the first `owners` of `members`.
    pub(super) fn slices(elems: u64, owners: u32, members: u32) -> Self {
        Cut { items: Items::Slices { elems, owners }, count: members, firsts: None }
    }

    /// Gives each rank the piece of its shard that belongs to `pass`.
    pub(super) fn pieces(shards: Shards<'a>, ranks: u32, pass: u64, passes: u64) -> Self {
        Cut {
            items: Items::Pieces { shards, pass, passes, order: None },
            count: ranks,
            firsts: None,
        }
    }

    /// The same pieces, for the members of `Group::by_node`.
    pub(super) fn by_node(mut self, topology: &'a Topology) -> Self {
        if let Items::Pieces { order, .. } = &mut self.items {
            *order = (topology.runs > 1).then_some(&topology.order);
        }
        self
    }

    /// Gives each node the shards of all its ranks.
    pub(super) fn nodes(shards: Shards<'a>, topology: &'a Topology) -> Self {
        let ranks = Cut::pieces(shards, topology.size(), 0, 1).by_node(topology);
        Cut { firsts: Some(&topology.starts), ..ranks }
    }

    /// The block of `member`, in a cut whose blocks are single ranges.
    pub(super) fn block(&self, member: u32) -> Span {
        self.stretch(member, 1).0
    }

    /// The ranges that make up `blocks` blocks from `first` on, wrapping round after the last.
    /// None is empty, and those that meet are merged.
    pub(super) fn runs(&self, first: u32, blocks: u32) -> impl Iterator<Item = Span> + use<'a> {
        let (mut next, mut left) = match self.firsts {
            None => (first, blocks),
            Some(firsts) => {
                let (first, blocks, all) = (first as usize, blocks as usize, firsts.len() - 1);
                let end = (first + blocks).min(all);
                (firsts[first], firsts[end] - firsts[first] + firsts[first + blocks - end])
            }
        };
        let cut = *self;
        std::iter::from_fn(move || {
            let mut run = Span { start: 0, elems: 0 };
            while left > 0 {
                let (span, items) = cut.stretch(next, left.min(cut.count - next));
                if run.elems == 0 {
                    run = span;
                } else if span.elems == 0 || span.start == run.end() {
                    run.elems += span.elems;
                } else {
                    break;
                }
                next = if next + items == cut.count { 0 } else { next + items };
                left -= items;
            }
            (run.elems > 0).then_some(run)
        })
    }

    /// The number of elements in the same blocks.
    pub(super) fn elems(&self, first: u32, blocks: u32) -> u64 {
        self.runs(first, blocks).map(|run| run.elems).sum()
    }

    /// The range of up to `most` items from `first` on that are known to meet, and their number.
    fn stretch(&self, first: u32, most: u32) -> (Span, u32) {
        match self.items {
            Items::Slices { elems, owners } => {
                let start = |item: u32| boundary(elems, owners.into(), item.into());
                (Span::between(start(first), start(first + most)), most)
            }
            Items::Pieces { shards, passes: 1, order: None, .. } => {
                (Span::between(shards.start(first), shards.start(first + most)), most)
            }
            Items::Pieces { shards, pass, passes, order } => {
                let shard = shards.of(order.map_or(first, |order| order[first as usize]));
                let piece = part(shard.elems, passes, pass);
                (Span { start: shard.start + piece.start, ..piece }, 1)
            }
        }
    }
}
