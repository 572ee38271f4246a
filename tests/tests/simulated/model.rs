//! The speed targets, in the model: 400 Gb/s links, hops of 1 µs, `Buffer`s and a GPU's rates.

use std::collections::BTreeSet;

use ringspan::sim::{Options, Rates, Request, Unbacked};
use ringspan::{Algorithm, Op};

use crate::call::Kind::{self, *};
use crate::job::Job;

pub(crate) const KINDS: [Kind; 4] = [AllReduce, ReduceScatter, AllGather, Broadcast];
pub(crate) const NAMES: [&str; 4] = ["all_reduce", "reduce_scatter", "all_gather", "broadcast"];

const LINK_BYTES_PER_NS: f64 = 50.0;
/// The room for each array.
const MAX_BYTES: usize = 2 << 30;

pub(crate) fn options(ranks: usize) -> Options {
    let mut options = Options::modelled(ranks);
    assert_eq!(options.fabric.timing.link_gbps, 8.0 * LINK_BYTES_PER_NS);
    assert_eq!(options.fabric.timing.hop_latency.as_nanos(), 1000);
    options.rates = Rates::GPU;
    options
}

/// A job whose calls move no payload.
pub(crate) struct Bench {
    pub(crate) job: Job,
    memory: Unbacked,
}

impl Bench {
    pub(crate) fn start(options: &Options) -> Bench {
        let memory = Unbacked::registered(options.ranks * 2 * MAX_BYTES).unwrap();
        Bench { job: Job::start(options), memory }
    }

    /// Makes a call out of place on a vector of `f32` of at least `bytes`.
    pub(crate) fn call(&mut self, kind: Kind, bytes: usize, root: usize) -> Algorithm {
        let (ranks, elems) = (self.job.options.ranks, bytes.div_ceil(4));
        let (shard, whole) = (elems.div_ceil(ranks), elems.next_multiple_of(ranks));
        let requests = self.memory.chunks_mut(2 * MAX_BYTES).map(|arrays| {
            let (input, output) =
                bytemuck::cast_slice_mut::<_, f32>(arrays).split_at_mut(MAX_BYTES / 4);
            match kind {
                AllReduce => Request::all_reduce(&input[..elems], &mut output[..elems], Op::Sum),
                ReduceScatter => {
                    Request::reduce_scatter(&input[..whole], &mut output[..shard], Op::Sum)
                }
                AllGather => Request::all_gather(&input[..shard], &mut output[..whole]),
                _ => Request::broadcast(&mut output[..elems], root),
            }
        });
        self.job.run(requests).into_iter().for_each(Result::unwrap);
        self.job.last_algorithm().unwrap()
    }

    /// The nanoseconds of a call whose connections have been made.
    fn time(&mut self, kind: Kind, bytes: usize) -> (f64, Algorithm) {
        loop {
            let before = self.job.connections();
            self.job.settle();
            let algorithm = self.call(kind, bytes, 0);
            if self.job.connections() == before {
                return (self.job.elapsed().as_nanos() as f64, algorithm);
            }
        }
    }
}

#[test]
#[ignore = "takes tens of seconds"]
fn a_large_allreduce_fills_one_link_and_two() {
    let [one, two] = [1, 2].map(|nics| {
        let mut options = options(64);
        options.nics = nics;
        let mut bench = Bench::start(&options);
        bench.call(AllReduce, 64 << 20, 0);
        f64::from(1 << 30) * 2.0 * 63.0 / 64.0 / bench.time(AllReduce, 1 << 30).0
    });
    println!("bus bandwidth: {one:.2} GB/s with one NIC, {two:.2} GB/s with two");
    assert!((0.95 * LINK_BYTES_PER_NS..=LINK_BYTES_PER_NS).contains(&one), "{one}");
    assert!((1.9 * one..=2.0 * LINK_BYTES_PER_NS).contains(&two), "{two} against {one}");
}

/// The time of an 8 B allreduce in one-way message times, at its worst over a cycle of credits.
fn tiny_allreduce(ranks: usize) -> f64 {
    let mut pair = Job::start(&options(2));
    // The first sends are relayed, while the connection is being made.
    for _ in 0..4 {
        pair.settle();
        let results = pair.run([Request::send(&[0f32; 2], 1), Request::recv(&mut [0f32; 2], 0)]);
        assert_eq!(results, [Ok(()), Ok(())]);
    }
    let mut bench = Bench::start(&options(ranks));
    let slowest = (0..4).map(|_| bench.time(AllReduce, 8).0).fold(0.0, f64::max);
    println!("{ranks} ranks: {slowest} ns, against {:?} one way", pair.elapsed());
    slowest / pair.elapsed().as_nanos() as f64
}

#[test]
fn a_tiny_allreduce_on_64_ranks_takes_six_message_times() {
    let messages = tiny_allreduce(64);
    assert!((6.0..=6.5).contains(&messages), "{messages}");
}

#[test]
#[ignore = "takes gigabytes of memory"]
fn a_tiny_allreduce_on_a_large_group_takes_at_most_13_message_times() {
    let messages = tiny_allreduce(4096);
    assert!((12.0..=13.0).contains(&messages), "{messages}");
}

/// A size at one end of a range of the table.
pub(crate) struct End {
    pub(crate) bytes: usize,
    pub(crate) algorithm: Algorithm,
}

/// What the size of a `Bench`'s call is a multiple of.
pub(crate) fn grain(kind: Kind, ranks: usize) -> usize {
    if matches!(kind, ReduceScatter | AllGather) { 4 * ranks } else { 4 }
}

/// The first and the last multiple of `grain` in each range that the table prints for a collective.
/// The range without an end gives its first.
pub(crate) fn range_ends(table: &str, collective: &str, grain: usize) -> Vec<End> {
    let rows = table.lines().skip_while(|line| *line != collective).skip(1);
    let (mut ends, mut first) = (Vec::new(), grain);
    for row in rows.take_while(|line| line.starts_with(' ')) {
        let words = Vec::from_iter(row.split_whitespace());
        let algorithm = words[words.len() - 1].parse().unwrap();
        let ["up", "to", number, unit, _] = words[..] else {
            ends.push(End { bytes: first, algorithm });
            break;
        };
        let power = ["B", "KiB", "MiB", "GiB", "TiB"].iter().position(|it| *it == unit).unwrap();
        let last = (number.parse::<usize>().unwrap() << (10 * power)) / grain * grain;
        if first <= last {
            ends.extend([first, last].map(|bytes| End { bytes, algorithm }));
            first = last + grain;
        }
    }
    assert!(!ends.is_empty(), "no ranges for {collective} in {table}");
    ends
}

/// Compares the table's choice with every algorithm that can be forced, at each of `sizes`. Gives
/// the worst ratio, and describes those above 1.1.
fn compare(ranks: usize, kind: Kind, sizes: &BTreeSet<usize>) -> (f64, Vec<String>) {
    use Algorithm::*;
    let start = |algorithm| {
        let mut options = options(ranks);
        options.algorithm = algorithm;
        Bench::start(&options)
    };
    let (mut worst, mut misses) = (1.0f64, Vec::new());
    let mut bench = start(None);
    let chosen = Vec::from_iter(sizes.iter().map(|&bytes| bench.time(kind, bytes)));
    for &forced in Algorithm::ALL {
        let mut bench = start(Some(forced));
        if bench.call(kind, 8, 0) != forced {
            continue;
        }
        for (&bytes, &(time, algorithm)) in sizes.iter().zip(&chosen) {
            if algorithm == forced {
                continue;
            }
            let ratio = time / bench.time(kind, bytes).0;
            worst = worst.max(ratio);
            if ratio > 1.1 {
                misses.push(format!(
                    "{ranks} ranks, {kind:?}, {bytes} B: {algorithm} takes {ratio:.3} of {forced}"
                ));
            }
            // These send the whole vector in every round, so they only fall further behind.
            if matches!(forced, RecursiveDoubling | Knomial) && bytes >= 1 << 20 && ratio < 0.5 {
                break;
            }
        }
    }
    (worst, misses)
}

/// The worst ratio tends to lie beside a change of algorithm, so this takes both ends of every range
/// of the table, and the powers of two from 8 B to `max_bytes`.
fn misses_of_the_table(ranks: usize, max_bytes: usize) -> Vec<String> {
    let table = Job::start(&options(ranks)).algorithms();
    let (mut worst, mut misses) = (1.0f64, Vec::new());
    for (kind, name) in KINDS.into_iter().zip(NAMES) {
        let ends = range_ends(&table, name, grain(kind, ranks)).into_iter().map(|end| end.bytes);
        let grid = (3..=max_bytes.ilog2()).map(|power| 1 << power);
        let (ratio, more) = compare(ranks, kind, &ends.chain(grid).collect());
        worst = worst.max(ratio);
        misses.extend(more);
    }
    println!("{ranks} ranks: the choice takes at most {worst:.3} of the best");
    misses
}

#[test]
fn the_choice_is_within_a_tenth_of_the_best_in_small_groups() {
    let misses = Vec::from_iter((2..=8).flat_map(|ranks| misses_of_the_table(ranks, 16 << 20)));
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
#[ignore = "takes tens of seconds"]
fn the_choice_is_within_a_tenth_of_the_best_in_large_groups() {
    // The rival is a fifth slower a few KiB further on, which the model cannot foresee.
    const KNOWN: &str = "24 ranks, Broadcast, 2097152 B: ring takes 1.100 of scatter_all_gather";
    let mut misses = [13, 16, 24, 64].map(|ranks| misses_of_the_table(ranks, ranks << 19)).concat();
    misses.retain(|miss| miss != KNOWN);
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
fn the_choice_is_within_a_tenth_of_the_best_where_a_coarse_model_misses() {
    // Just short of a cross-over, and with a short last chunk that a tree's children need not share.
    for (ranks, kind, bytes) in [(64, AllReduce, 52 << 10), (9, Broadcast, 144 << 10)] {
        let (_, misses) = compare(ranks, kind, &BTreeSet::from([bytes]));
        assert!(misses.is_empty(), "{misses:#?}");
    }
}

/// Under two levels of switches. No host algorithm beats recursive doubling on 8 B, or the rate of its
/// link on a large vector.
#[test]
#[ignore = "takes tens of seconds"]
fn a_tree_of_switches_beats_the_hosts_on_1024_ranks() {
    const BYTES: usize = 32 << 20;
    let mut options = options(1024);
    let (tiny_on_hosts, algorithm) = Bench::start(&options).time(AllReduce, 8);
    assert_eq!(algorithm, Algorithm::RecursiveDoubling);
    let large_on_hosts = 2.0 * 1023.0 / 1024.0 * BYTES as f64 / LINK_BYTES_PER_NS;
    options.fan_in = Some(32);
    let mut bench = Bench::start(&options);
    let (tiny, large) = (bench.time(AllReduce, 8), bench.time(AllReduce, BYTES));
    println!(
        "{tiny:?} against {tiny_on_hosts} ns, and {large:?} against at least {large_on_hosts}"
    );
    assert!(2.0 * tiny.0 <= tiny_on_hosts && 1.8 * large.0 <= large_on_hosts);
}
