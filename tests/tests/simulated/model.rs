//! The speed targets, in the model: 400 Gb/s links, hops of 1 µs, `Buffer`s and a GPU's rates.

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
    for _ in 0..2 {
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

/// Compares the table's choice with every algorithm that can be forced, at two sizes to each power
/// of two from 8 B to `max_bytes`.
fn assert_choices_are_near_the_best(ranks: usize, max_bytes: usize) {
    use Algorithm::*;
    let sizes = (3..31).flat_map(|power| [1 << power, 3 << (power - 1)]);
    let sizes = Vec::from_iter(sizes.filter(|bytes| *bytes <= max_bytes));
    let start = |algorithm| {
        let mut options = options(ranks);
        options.algorithm = algorithm;
        Bench::start(&options)
    };
    let (mut misses, mut worst) = (Vec::new(), 1.0f64);
    for kind in KINDS {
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
                        "{kind:?}, {bytes} B: {algorithm} takes {ratio:.2} of {forced}"
                    ));
                }
                // These send the whole vector in every round, so they only fall further behind.
                if matches!(forced, RecursiveDoubling | Knomial) && bytes >= 1 << 20 && ratio < 0.5
                {
                    break;
                }
            }
        }
    }
    println!("{ranks} ranks: the choice takes at most {worst:.3} of the best");
    assert!(misses.is_empty(), "{ranks} ranks: {misses:#?}");
}

#[test]
fn the_choice_is_within_a_tenth_of_the_best_in_small_groups() {
    for ranks in [2, 3, 4, 6, 7, 8] {
        assert_choices_are_near_the_best(ranks, 16 << 20);
    }
}

#[test]
#[ignore = "takes tens of seconds"]
fn the_choice_is_within_a_tenth_of_the_best_in_large_groups() {
    for ranks in [13, 16, 24, 64] {
        assert_choices_are_near_the_best(ranks, ranks << 19);
    }
}
