//! The one place that chooses an algorithm.
//!
//! The first call of a collective asks the model for the best algorithm at four sizes to each power
//! of two. Where the model is close enough, it then looks between them for the size at which the
//! answer changes. Later calls look their size up in the resulting ranges.

use std::fmt;
use std::sync::{Arc, OnceLock};

use ringspan_proto::Signature;

use super::algorithms::Algorithm;
use super::cost::Case;
use super::network::Network;
use super::passes::Schedule;
use super::shape::Collective::{self, *};
use super::shape::{Layout, Shape};
use super::step::SCRATCH_BYTES;
use super::topology::Topology;
use super::tree::TreeModel;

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

/// A pure function from the facts that all ranks agree on to an algorithm.
pub(crate) struct Table {
    topology: Arc<Topology>,
    reproducible: bool,
    forced: Option<Algorithm>,
    tree_model: Option<TreeModel>,
    /// For each collective, with narrow and with wide partial results, without and with the tree.
    rows: [[[OnceLock<Vec<Range>>; 2]; 2]; Collective::ALL.len()],
}

/// The calls that share a row of the table.
#[derive(Clone, Copy)]
struct Kind {
    collective: Collective,
    wide: bool,
    /// The tree can serve them.
    has_tree: bool,
}

impl Kind {
    fn on_hosts(shape: &Shape) -> Kind {
        Kind { collective: shape.collective, wide: shape.wide, has_tree: false }
    }
}

impl Table {
    pub(crate) fn new(
        topology: Arc<Topology>,
        reproducible: bool,
        forced: Option<Algorithm>,
    ) -> Table {
        Table { topology, reproducible, forced, tree_model: None, rows: Default::default() }
    }

    pub(crate) fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// All ranks must change these between the same two calls.
    pub(crate) fn force(&mut self, algorithm: Option<Algorithm>) {
        (self.forced, self.rows) = (algorithm, Default::default());
    }

    pub(crate) fn set_tree(&mut self, tree_model: Option<TreeModel>) {
        (self.tree_model, self.rows) = (tree_model, Default::default());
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
        signature: &Signature,
        shape: Shape,
        layout: Layout<'_>,
    ) -> Schedule {
        let serves = |it: &&TreeModel| {
            it.capabilities.has(shape.collective) && it.capabilities.computes(signature)
        };
        let tree_model = self.tree_model.as_ref().filter(serves);
        let kind = Kind { has_tree: tree_model.is_some(), ..Kind::on_hosts(&shape) };
        let algorithm = self.look_up(kind, &shape);
        let framing =
            tree_model.filter(|_| algorithm == Algorithm::Aggregation).map(|it| it.framing);
        Schedule::new(algorithm, framing, &self.topology, SCRATCH_BYTES, rank, shape, layout)
    }

    /// The model's time for an allreduce on the hosts.
    pub(crate) fn host_time(&self, bytes: u64) -> f64 {
        let kind = Kind { collective: AllReduce, wide: false, has_tree: false };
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
        self.rows[kind.collective as usize][usize::from(kind.wide)][usize::from(kind.has_tree)]
            .get_or_init(|| self.ranges(kind))
    }

    fn ranges(&self, kind: Kind) -> Vec<Range> {
        let is_close = Network::models(&self.topology);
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

    fn case(&self, kind: Kind, algorithm: Algorithm, bytes: u64) -> Case<'_> {
        let tree_model = self.tree_model.as_ref().filter(|_| kind.has_tree);
        let topology = &*self.topology;
        let scratch_piece_bytes = algorithm.method().piece_elems(topology, SCRATCH_BYTES);
        Case {
            topology,
            collective: kind.collective,
            bytes,
            wide: kind.wide,
            tree_model,
            scratch_piece_bytes,
        }
    }

    fn cost(&self, kind: Kind, algorithm: Algorithm, bytes: u64) -> f64 {
        algorithm.method().estimate(&self.case(kind, algorithm, bytes))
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
        if let Some(forced) = self.forced.filter(|&forced| serving().any(|it| it == forced)) {
            return forced;
        }
        let cost = |algorithm| self.cost(kind, algorithm, bytes);
        // Rounding must not decide between algorithms that take the same steps.
        let cheaper = |best: (Algorithm, f64), next: (Algorithm, f64)| {
            if next.1 < best.1 * (1.0 - 1e-9) { next } else { best }
        };
        let best = serving().map(|next| (next, cost(next))).reduce(cheaper);
        best.expect("every collective has an algorithm without conditions").0
    }

    fn serving(&self, kind: Kind, bytes: u64) -> impl Iterator<Item = Algorithm> {
        // Two contributions have only one sum.
        let any_order =
            !(self.reproducible && kind.collective.reduces()) || self.topology.size() <= 2;
        Algorithm::ALL.iter().copied().filter(move |&algorithm| {
            let method = algorithm.method();
            method.collectives().contains(&kind.collective)
                && (any_order || method.is_reproducible())
                && method.serves(&self.case(kind, algorithm, bytes))
        })
    }
}

/// Lists each collective's algorithms by the size of the whole vector.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for collective in Collective::ALL {
            let has_tree = self
                .tree_model
                .as_ref()
                .is_some_and(|tree_model| tree_model.capabilities.has(collective));
            let row = |wide| self.row(Kind { collective, wide, has_tree });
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
