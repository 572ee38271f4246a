//! The one place that chooses an algorithm.
//!
//! The first call of a collective asks the model for the best algorithm at four sizes to each power
//! of two. Where the model is close enough, it then looks between them for the size at which the
//! answer changes. Later calls look their size up in the resulting ranges.

use std::fmt;
use std::sync::{Arc, OnceLock};

use ringspan_proto::Digest;

use super::algorithm::Algorithm::{self, *};
use super::cost;
use super::hierarchy::{self, REDUCE_SCATTER_COPIES};
use super::offer::Offer;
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

/// The host algorithms that are written for a collective. Of two that tie, the earlier wins.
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
    offer: Option<Offer>,
    /// For each collective, with narrow and with wide partial results, without and with the tree.
    rows: [[[OnceLock<Vec<Range>>; 2]; 2]; Collective::ALL.len()],
}

/// The calls that share a row of the table.
#[derive(Clone, Copy)]
struct Kind {
    collective: Collective,
    wide: bool,
    /// The tree can serve them.
    offered: bool,
}

impl Kind {
    fn on_hosts(shape: &Shape) -> Kind {
        Kind { collective: shape.collective, wide: shape.wide, offered: false }
    }
}

impl Table {
    pub(crate) fn new(
        topology: Arc<Topology>,
        reproducible: bool,
        forced: Option<Algorithm>,
    ) -> Table {
        Table { topology, reproducible, forced, offer: None, rows: Default::default() }
    }

    /// All ranks must change these between the same two calls.
    pub(crate) fn force(&mut self, algorithm: Option<Algorithm>) {
        (self.forced, self.rows) = (algorithm, Default::default());
    }

    pub(crate) fn set_offer(&mut self, offer: Option<Offer>) {
        (self.offer, self.rows) = (offer, Default::default());
    }

    /// The choice for a call that no tree can serve.
    #[cfg(test)]
    pub(crate) fn choose(&self, shape: &Shape) -> Algorithm {
        self.look_up(Kind::on_hosts(shape), shape)
    }

    /// The algorithms that can serve such a call, and so can be forced on it.
    #[cfg(test)]
    pub(crate) fn candidates(&self, shape: &Shape) -> Vec<Algorithm> {
        self.serving(Kind::on_hosts(shape), self.bytes(shape)).collect()
    }

    pub(crate) fn schedule(
        &self,
        rank: u32,
        digest: &Digest,
        shape: Shape,
        layout: Layout<'_>,
    ) -> Schedule {
        let serves = |it: &&Offer| it.menu.has(shape.collective) && it.menu.computes(digest);
        let offer = self.offer.as_ref().filter(serves);
        let kind = Kind { offered: offer.is_some(), ..Kind::on_hosts(&shape) };
        match (self.look_up(kind, &shape), offer) {
            (Aggregation, Some(offer)) => {
                Schedule::aggregated(self.topology.size(), rank, shape, offer.framing)
            }
            (algorithm, _) => {
                Schedule::new(algorithm, &self.topology, SCRATCH_BYTES, rank, shape, layout)
            }
        }
    }

    /// The model's time for an allreduce on the hosts.
    pub(crate) fn host_time(&self, bytes: u64) -> f64 {
        let kind = Kind { collective: AllReduce, wide: false, offered: false };
        self.cost(kind, self.best(kind, bytes), bytes)
    }

    fn look_up(&self, kind: Kind, shape: &Shape) -> Algorithm {
        let (row, bytes) = (self.row(kind), self.bytes(shape));
        row[row.partition_point(|range| range.end < bytes)].algorithm
    }

    fn bytes(&self, shape: &Shape) -> u64 {
        shape.vector_elems(self.topology.size()).saturating_mul(shape.elem_bytes)
    }

    fn row(&self, kind: Kind) -> &[Range] {
        self.rows[kind.collective as usize][usize::from(kind.wide)][usize::from(kind.offered)]
            .get_or_init(|| self.ranges(kind))
    }

    fn ranges(&self, kind: Kind) -> Vec<Range> {
        let is_close = cost::is_close(&self.topology);
        let (mut row, mut reached, mut algorithm) = (Vec::new(), 1, self.best(kind, 1));
        for probe in probes(is_close) {
            let at_probe = self.best(kind, probe);
            while algorithm != at_probe {
                let (end, next) = match is_close {
                    true => self.cross_over(kind, algorithm, reached, probe),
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

    fn cost(&self, Kind { collective, wide, .. }: Kind, algorithm: Algorithm, bytes: u64) -> f64 {
        match self.offer.as_ref().filter(|_| algorithm == Aggregation) {
            Some(offer) => offer.estimate(collective, bytes, self.topology.size(), wide),
            None => cost::estimate(&self.topology, algorithm, collective, bytes, wide),
        }
    }

    /// Where to end the range of `algorithm`, which is taken at `from` and is not the best at `to`,
    /// and what follows it.
    fn cross_over(&self, kind: Kind, algorithm: Algorithm, from: u64, to: u64) -> (u64, Algorithm) {
        let (mut last, mut beyond) = (from, to);
        while beyond - last > 1 {
            let middle = last.midpoint(beyond);
            let wins = self.best(kind, middle) == algorithm;
            *(if wins { &mut last } else { &mut beyond }) = middle;
        }
        let next = self.best(kind, beyond);
        let dropped = (last.ilog2() + 1).saturating_sub(ROUND_END.0);
        let round = last >> dropped << dropped;
        let cost = |it, bytes| self.cost(kind, it, bytes);
        let is_near = |bytes| cost(next, bytes) <= ROUND_END.1 * cost(algorithm, bytes);
        (if round >= from && is_near(round + 1) && is_near(last) { round } else { last }, next)
    }

    fn best(&self, kind: Kind, bytes: u64) -> Algorithm {
        let serving = || self.serving(kind, bytes);
        let cost = |algorithm| self.cost(kind, algorithm, bytes);
        // Rounding must not decide between algorithms that take the same steps.
        let cheaper = |best: (Algorithm, f64), next: (Algorithm, f64)| {
            if next.1 < best.1 * (1.0 - 1e-9) { next } else { best }
        };
        serving()
            .find(|&algorithm| Some(algorithm) == self.forced)
            .or_else(|| Some(serving().map(|next| (next, cost(next))).reduce(cheaper)?.0))
            .expect("every collective has an algorithm without conditions")
    }

    fn serving(&self, kind: Kind, bytes: u64) -> impl Iterator<Item = Algorithm> {
        let Kind { collective, wide, offered } = kind;
        let topology = &*self.topology;
        let (size, reduces) = (topology.size(), collective.reduces());
        let layered = topology.nodes() > 1 && topology.largest_node > 1;
        // Two contributions have only one sum.
        let any_order = !(self.reproducible && reduces) || size <= 2;
        algorithms(collective).iter().copied().chain([Aggregation]).filter(move |it| match it {
            Aggregation => offered,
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
            let offered = self.offer.as_ref().is_some_and(|offer| offer.menu.has(collective));
            let row = |wide| self.row(Kind { collective, wide, offered });
            let narrow = row(false);
            writeln!(f, "{}", collective.name())?;
            write_row(f, if collective == Barrier { &narrow[..1] } else { narrow })?;
            if collective.reduces() && row(true) != narrow {
                writeln!(f, "{} with wide partial results", collective.name())?;
                write_row(f, row(true))?;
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
