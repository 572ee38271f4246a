//! Descriptions of data, and memory that holds them.

use std::collections::{BTreeMap, HashMap};

/// A set of up to 256 ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Ranks([u64; 4]);

impl Ranks {
    pub(super) fn only(rank: u32) -> Ranks {
        let mut words = [0; 4];
        words[rank as usize / 64] = 1 << (rank % 64);
        Ranks(words)
    }

    pub(super) fn union(self, other: Ranks) -> Ranks {
        Ranks(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }

    pub(super) fn len(self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }
}

/// Names a summation tree. Two trees have one name only if they differ by swapping operands, and
/// so give the same bits. The name of a lone contribution is its rank.
pub(super) type Tree = usize;

pub(super) struct Trees {
    leaves: Vec<Ranks>,
    sums: HashMap<(Tree, Tree), Tree>,
}

impl Trees {
    pub(super) fn new(size: u32) -> Trees {
        Trees { leaves: (0..size).map(Ranks::only).collect(), sums: HashMap::new() }
    }

    /// How many ranks contribute to `tree`.
    pub(super) fn width(&self, tree: Tree) -> u32 {
        self.leaves[tree].len()
    }

    /// `None` if some rank would contribute twice.
    pub(super) fn sum(&mut self, a: Tree, b: Tree) -> Option<Tree> {
        let both = self.leaves[a].union(self.leaves[b]);
        (both.len() == self.width(a) + self.width(b)).then(|| {
            *self.sums.entry((a.min(b), a.max(b))).or_insert_with(|| {
                self.leaves.push(both);
                self.leaves.len() - 1
            })
        })
    }

    /// The tree of reproducible mode, built from its definition alone.
    pub(super) fn fixed(&mut self, size: u32) -> Tree {
        self.fold((0..size as usize).collect()).unwrap()
    }

    /// The sum of these in the shape of that tree.
    pub(super) fn fold(&mut self, mut level: Vec<Tree>) -> Option<Tree> {
        let mut pairs = level.len() - (1 << level.len().ilog2());
        while level.len() > 1 {
            let rest = level.split_off(2 * pairs);
            level =
                level.chunks(2).map(|pair| self.sum(pair[0], pair[1])).collect::<Option<_>>()?;
            level.extend(rest);
            pairs = level.len() / 2;
        }
        Some(level[0])
    }
}

/// Describes consecutive elements: each is `tree` over the input elements at one index.
#[derive(Clone, Copy, Debug)]
pub(super) struct Data {
    pub(super) elems: u64,
    pub(super) tree: Tree,
    /// That index, for the first element.
    pub(super) index: u64,
    /// It has been narrowed and divided, as writing the result of a reduction does.
    pub(super) finished: bool,
    /// The ranks whose signatures it waited for.
    pub(super) signatures: Ranks,
}

impl Data {
    pub(super) fn skip(self, elems: u64) -> Data {
        Data { elems: self.elems - elems, index: self.index + elems, ..self }
    }
}

#[derive(Default)]
pub(super) struct Memory(BTreeMap<u64, Data>);

impl Memory {
    /// `None` if any of the range has never been written.
    pub(super) fn read(&self, start: u64, elems: u64) -> Option<Vec<Data>> {
        let mut end = start + elems;
        let mut found = Vec::new();
        let mut before = self.0.range(..end);
        while end > start {
            let (&at, &data) = before.next_back().filter(|(at, data)| **at + data.elems >= end)?;
            found.push(Data { elems: end - at, ..data }.skip(start.saturating_sub(at)));
            end = at;
        }
        found.reverse();
        Some(found)
    }

    pub(super) fn write(&mut self, start: u64, data: Data) {
        let end = start + data.elems;
        while let Some((&at, &old)) = self.0.range(..end).next_back() {
            if at + old.elems <= start {
                break;
            }
            if at + old.elems > end {
                self.0.insert(end, old.skip(end - at));
            }
            if at < start {
                self.0.insert(at, Data { elems: start - at, ..old });
            }
            if at <= start {
                break;
            }
            self.0.remove(&at);
        }
        self.0.insert(start, data);
    }
}
