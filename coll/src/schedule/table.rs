//! The one place that chooses an algorithm.
//!
//! The first call of a collective asks the model for the best algorithm at four sizes to each power
//! of two. Where the model is close enough, it then looks between them for the size at which the
//! answer changes. Later calls look their size up in the resulting ranges.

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
/// The model is asked about sizes up to 2 to this power, and the last range has no end.
const TOP_POWER: u32 = 40;
/// A range ends at a size of this many significant bits, if that loses no more than the factor.
const ROUND_END: (u32, f64) = (7, 1.01);

/// An algorithm, and the longest vector that takes it.
#[derive(Clone, Copy, PartialEq)]
struct Range {
    end: u64,
    algorithm: Algorithm,
}

/// The sizes after 1 at which the model is asked, in ascending order. Costs jump just above round
/// sizes, where a message stops being eager or takes another chunk, so `and_next` adds those.
fn probes(and_next: bool) -> impl Iterator<Item = u64> {
    let quarters = (0..TOP_POWER - 2).flat_map(|power| (5..=8).map(move |it: u64| it << power));
    (2..=4).chain(quarters).flat_map(move |it| it..=it + u64::from(and_next && it >= 16))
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
    rows: [[OnceLock<Vec<Range>>; 2]; Collective::ALL.len()],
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
        let (row, bytes) = (self.row(shape.collective, shape.wide), self.bytes(shape));
        row[row.partition_point(|range| range.end < bytes)].algorithm
    }

    /// The algorithms that can serve a call, and so can be forced on it.
    #[cfg(test)]
    pub(crate) fn candidates(&self, shape: &Shape) -> Vec<Algorithm> {
        self.serving(shape.collective, self.bytes(shape), shape.wide).collect()
    }

    pub(crate) fn schedule(&self, rank: u32, shape: Shape, layout: Layout<'_>) -> Schedule {
        Schedule::new(self.choose(&shape), &self.topology, SCRATCH_BYTES, rank, shape, layout)
    }

    fn bytes(&self, shape: &Shape) -> u64 {
        shape.vector_elems(self.topology.size()).saturating_mul(shape.elem_bytes)
    }

    fn row(&self, collective: Collective, wide: bool) -> &[Range] {
        self.rows[collective as usize][usize::from(wide)]
            .get_or_init(|| self.ranges(collective, wide))
    }

    fn ranges(&self, collective: Collective, wide: bool) -> Vec<Range> {
        let is_close = cost::is_close(&self.topology);
        let best = |bytes| self.best(collective, bytes, wide);
        let (mut row, mut reached, mut algorithm) = (Vec::new(), 1, best(1));
        for probe in probes(is_close) {
            let at_probe = best(probe);
            while algorithm != at_probe {
                let (end, next) = match is_close {
                    true => self.cross_over(collective, wide, algorithm, reached, probe),
                    false => (reached, at_probe),
                };
                row.push(Range { end, algorithm });
                (reached, algorithm) = (end + 1, next);
            }
            reached = probe;
        }
        row.push(Range { end: u64::MAX, algorithm });
        row
    }

    /// Where to end the range of `algorithm`, which is taken at `from` and is not the best at `to`,
    /// and what follows it.
    fn cross_over(
        &self,
        collective: Collective,
        wide: bool,
        algorithm: Algorithm,
        from: u64,
        to: u64,
    ) -> (u64, Algorithm) {
        let (mut last, mut beyond) = (from, to);
        while beyond - last > 1 {
            let middle = last.midpoint(beyond);
            let wins = self.best(collective, middle, wide) == algorithm;
            *(if wins { &mut last } else { &mut beyond }) = middle;
        }
        let next = self.best(collective, beyond, wide);
        let dropped = (last.ilog2() + 1).saturating_sub(ROUND_END.0);
        let round = last >> dropped << dropped;
        let cost = |it, bytes| cost::estimate(&self.topology, it, collective, bytes, wide);
        let is_near = |bytes| cost(next, bytes) <= ROUND_END.1 * cost(algorithm, bytes);
        (if round >= from && is_near(round + 1) && is_near(last) { round } else { last }, next)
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

fn write_row(f: &mut fmt::Formatter<'_>, row: &[Range]) -> fmt::Result {
    for (index, Range { end, algorithm }) in row.iter().enumerate() {
        let range = match (index, index + 1 == row.len()) {
            (0, true) => "any size".to_owned(),
            (_, true) => format!("above {}", in_units(row[index - 1].end)),
            (_, false) => format!("up to {}", in_units(*end)),
        };
        writeln!(f, "  {range:<15} {algorithm}")?;
    }
    Ok(())
}

/// Writes a size in the largest unit that divides it.
fn in_units(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{} {unit}", bytes >> (10 * power))
}
