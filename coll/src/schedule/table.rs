//! The one place that chooses an algorithm.
//!
//! Sizes fall into classes, four to each power of two. The first call of a collective asks the
//! model for the best algorithm in every class, and later calls look it up.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::algorithm::Algorithm::{self, *};
use super::cost;
use super::hierarchy::{self, REDUCE_SCATTER_COPIES};
use super::plan::Schedule;
use super::shape::Collective::{self, *};
use super::shape::{Layout, Shape};
use super::step::SCRATCH_BYTES;
use super::topology::Topology;

/// One-shot and two-shot connect every pair, which is worth it only for this many ranks.
pub(super) const MAX_DIRECT_RANKS: u32 = 32;
/// No element of a reduction takes more in scratch.
const MAX_ELEM_BYTES: u64 = 16;
/// The last class starts near 2^48 bytes and has no end.
const CLASSES: usize = 189;

/// The class of a vector of `bytes`.
fn class_of(bytes: u64) -> usize {
    let below = bytes.saturating_sub(1);
    let shift = (below | 4).ilog2() - 2;
    let class = 4 * u64::from(shift) + (below >> shift);
    usize::try_from(class).unwrap_or(CLASSES).min(CLASSES - 1)
}

/// The longest vector in `class`.
fn class_limit(class: usize) -> u64 {
    let class = class as u64;
    if class < 4 { class + 1 } else { (class % 4 + 5) << (class / 4 - 1) }
}

/// The algorithms that are written for a collective. Of two that tie, the earlier wins.
pub(super) fn algorithms(collective: Collective) -> &'static [Algorithm] {
    match collective {
        AllReduce => &[
            RecursiveDoubling,
            Ring,
            Circulant,
            HalvingDoubling,
            DoubleTree,
            OneShot,
            TwoShot,
            Hierarchical,
            HierarchicalSliced,
        ],
        ReduceScatter | ReduceScatterV => {
            &[Ring, Circulant, OneShot, RecursiveDoubling, HalvingDoubling, Hierarchical]
        }
        AllGather | AllGatherV => &[Ring, Circulant, OneShot, Hierarchical],
        Broadcast => &[Knomial, Ring, ScatterAllGather, OneShot, Hierarchical],
        Barrier => &[Dissemination, Hierarchical],
        Reduce => &[Ring, RecursiveDoubling, HalvingDoubling],
        Gather | Scatter => &[OneShot, Knomial],
        AllToAll | AllToAllV | SendRecv => &[Pairwise],
    }
}

/// A pure function from the facts that all ranks agree on to an algorithm.
pub(crate) struct Table {
    topology: Arc<Topology>,
    reproducible: bool,
    forced: Option<Algorithm>,
    /// For each collective, with narrow and with wide partial results.
    rows: [[OnceLock<[Algorithm; CLASSES]>; 2]; Collective::ALL.len()],
}

impl Table {
    pub(crate) fn new(
        topology: Arc<Topology>,
        reproducible: bool,
        forced: Option<Algorithm>,
    ) -> Table {
        Table { topology, reproducible, forced, rows: Default::default() }
    }

    pub(crate) fn choose(&self, shape: &Shape) -> Algorithm {
        self.row(shape.collective, shape.wide)[self.class(shape)]
    }

    /// The algorithms that can serve a call, and so can be forced on it.
    #[cfg(test)]
    pub(crate) fn candidates(&self, shape: &Shape) -> Vec<Algorithm> {
        self.serving(shape.collective, class_limit(self.class(shape)), shape.wide).collect()
    }

    pub(crate) fn schedule(&self, rank: u32, shape: Shape, layout: Layout<'_>) -> Schedule {
        Schedule::new(self.choose(&shape), &self.topology, SCRATCH_BYTES, rank, shape, layout)
    }

    fn class(&self, shape: &Shape) -> usize {
        class_of(shape.vector_elems(self.topology.size()).saturating_mul(shape.elem_bytes))
    }

    fn row(&self, collective: Collective, wide: bool) -> &[Algorithm; CLASSES] {
        self.rows[collective as usize][usize::from(wide)].get_or_init(|| {
            std::array::from_fn(|class| self.best(collective, class_limit(class), wide))
        })
    }

    fn best(&self, collective: Collective, bytes: u64, wide: bool) -> Algorithm {
        let serving = || self.serving(collective, bytes, wide);
        let cost = |algorithm| cost::estimate(&self.topology, algorithm, collective, bytes, wide);
        // Rounding must not decide between algorithms that take the same steps.
        let cheaper = |best: (Algorithm, f64), next: (Algorithm, f64)| {
            if next.1 < best.1 * (1.0 - 1e-9) { next } else { best }
        };
        serving()
            .find(|&algorithm| Some(algorithm) == self.forced)
            .or_else(|| Some(serving().map(|next| (next, cost(next))).reduce(cheaper)?.0))
            .expect("every collective has an algorithm without conditions")
    }

    fn serving(
        &self,
        collective: Collective,
        bytes: u64,
        wide: bool,
    ) -> impl Iterator<Item = Algorithm> {
        let topology = &*self.topology;
        let (size, reduces) = (topology.size(), collective.reduces());
        let layered = topology.nodes() > 1 && topology.largest_node > 1;
        // Two contributions have only one sum.
        let any_order = !(self.reproducible && reduces) || size <= 2;
        algorithms(collective).iter().copied().filter(move |algorithm| match algorithm {
            RecursiveDoubling | HalvingDoubling | Knomial | Pairwise | Dissemination => true,
            OneShot | TwoShot => topology.nodes() == 1 && size <= MAX_DIRECT_RANKS,
            Ring | DoubleTree | ScatterAllGather => any_order,
            Circulant if reduces => {
                any_order && u64::from(size.div_ceil(2)) <= SCRATCH_BYTES / MAX_ELEM_BYTES
            }
            Circulant => true,
            Hierarchical if matches!(collective, ReduceScatter | ReduceScatterV) => {
                let copies = REDUCE_SCATTER_COPIES << u32::from(wide);
                any_order && layered && bytes <= SCRATCH_BYTES / copies
            }
            Hierarchical => any_order && layered,
            HierarchicalSliced => any_order && layered && hierarchy::lanes(topology) > 1,
        })
    }
}

/// Lists each collective's algorithms by the size of the whole vector.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for collective in Collective::ALL {
            let narrow = self.row(collective, false);
            writeln!(f, "{}", collective.name())?;
            write_row(f, if collective == Barrier { &narrow[..1] } else { narrow })?;
            if collective.reduces() && self.row(collective, true) != narrow {
                writeln!(f, "{} with wide partial results", collective.name())?;
                write_row(f, self.row(collective, true))?;
            }
        }
        Ok(())
    }
}

fn write_row(f: &mut fmt::Formatter<'_>, row: &[Algorithm]) -> fmt::Result {
    let mut end = 0;
    for run in row.chunk_by(|a, b| a == b) {
        let start = end;
        end += run.len();
        let range = match (start, end == row.len()) {
            (0, true) => "any size".to_owned(),
            (_, true) => format!("above {}", in_units(class_limit(start - 1))),
            (_, false) => format!("up to {}", in_units(class_limit(end - 1))),
        };
        writeln!(f, "  {range:<16}{}", run[0])?;
    }
    Ok(())
}

/// Writes a size in the largest unit that divides it.
fn in_units(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{} {unit}", bytes >> (10 * power))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_end_at_their_limits() {
        for class in 0..CLASSES - 1 {
            assert_eq!(class_of(class_limit(class)), class);
            assert_eq!(class_of(class_limit(class) + 1), class + 1);
        }
        assert_eq!((class_of(0), class_of(u64::MAX)), (0, CLASSES - 1));
    }
}
