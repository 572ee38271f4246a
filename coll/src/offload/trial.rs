//! Tries a back end out: first whether it is right, and then whether it is fast.

use std::time::{Duration, Instant};

use crate::element::{Dtype, Number, Op};
use crate::schedule::Collective::{self, *};
use crate::schedule::{Menu, Offer, Stream};
use crate::{Algorithm, Communicator, Result};

/// A back end may take another way from some size on, as SHARP does at 16 KiB.
const LONG_ELEMS: usize = 16 << 10;
const SAMPLE_WORDS: usize = 16;
/// Timing goes on to longer vectors until one takes this long, or is this long.
const TIMED: (Duration, usize) = (Duration::from_millis(100), 8 << 20);

/// Gives the menu without the collectives, and if asked the reductions, whose answer was wrong on
/// this rank. One that has no answer by the deadline is an error.
pub(super) fn prove(
    comm: &mut Communicator,
    offer: &Offer,
    every_reduction: bool,
    deadline: Duration,
) -> Result<Menu> {
    // All ranks set out together, so that none is taken for late.
    comm.barrier()?;
    let timeout = std::mem::replace(&mut comm.driver.lock().rank.watch.timeout, deadline);
    comm.driver.lock().rank.set_offer(Some(offer.clone()));
    comm.driver.lock().rank.force(Some(Algorithm::Aggregation));
    let mut wrong = Vec::new();
    for collective in Stream::COLLECTIVES.into_iter().filter(|it| offer.menu.has(*it)) {
        wrong.extend((!is_right(comm, offer, collective)?).then_some(collective));
    }
    let Offer { menu, .. } = offer;
    let pairs = Dtype::ALL.into_iter().flat_map(|dtype| Op::ALL.iter().map(move |op| (dtype, *op)));
    let tried = Vec::from_iter(pairs.filter(|it| every_reduction && menu.reduces(it.0, it.1)));
    let answers = tried.iter().map(|(dtype, op)| sample(comm, *dtype, *op));
    let answers = answers.collect::<Result<Vec<_>>>()?;
    comm.driver.lock().rank.set_offer(None);
    comm.driver.lock().rank.watch.timeout = timeout;
    let mut unlike = Vec::new();
    for ((dtype, op), answer) in tried.into_iter().zip(answers) {
        unlike.extend((sample(comm, dtype, op)? != answer).then_some((dtype, op)));
    }
    Ok(Menu::new(
        |it| menu.has(it) && !wrong.contains(&it),
        |dtype, op| menu.reduces(dtype, op) && !unlike.contains(&(dtype, op)),
    ))
}

/// An allreduce that has one right answer, wherever it runs. Integers have any bits, so that they
/// overflow and their signs differ. Floats are 2 on two nodes and 0 elsewhere, so nothing rounds.
fn sample(comm: &mut Communicator, dtype: Dtype, op: Op) -> Result<[u64; SAMPLE_WORDS]> {
    fn run<T: Number>(comm: &mut Communicator, words: &mut [u64], op: Op) -> Result<()> {
        comm.all_reduce_in_place(bytemuck::cast_slice_mut::<_, T>(words), op)
    }
    let rank = comm.config.seat()?.rank;
    let (node, member) = comm.driver.lock().rank.engine.topology().locate(rank);
    let mut words = [0; SAMPLE_WORDS];
    if !dtype.is_float() {
        let mut state = u64::from(rank) + 1;
        words.fill_with(|| {
            state = (state ^ state >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            state
        });
    } else if node < 2 && member == 0 {
        // In every format, 2 has the second highest bit alone.
        let width = 8 * dtype.bytes();
        words.fill((1..=64 / width).map(|nth| 1 << (nth * width - 2)).sum());
    }
    let run = match dtype {
        Dtype::I8 => run::<i8>,
        Dtype::U8 => run::<u8>,
        Dtype::I16 => run::<i16>,
        Dtype::U16 => run::<u16>,
        Dtype::I32 => run::<i32>,
        Dtype::U32 => run::<u32>,
        Dtype::I64 => run::<i64>,
        Dtype::U64 => run::<u64>,
        Dtype::F16 => run::<half::f16>,
        Dtype::Bf16 => run::<half::bf16>,
        Dtype::F32 => run::<f32>,
        Dtype::F64 => run::<f64>,
    };
    run(comm, &mut words, op).map(|()| words)
}

#[allow(clippy::cast_possible_truncation, reason = "any bits will do, and sums wrap")]
fn is_right(comm: &mut Communicator, offer: &Offer, collective: Collective) -> Result<bool> {
    let (rank, size) = (comm.rank(), comm.size());
    let scaled = |factor: usize, at: usize| factor.wrapping_mul(2 * at + 1) as i32;
    let of_rank = |rank: usize, len: usize| Vec::from_iter((0..len).map(|at| scaled(rank + 1, at)));
    let sum = |at: usize| scaled(size * (size + 1) / 2, at);
    let are_sums = |got: &[i32], first: usize| (first..).zip(got).all(|(at, got)| *got == sum(at));
    let shards = [3, LONG_ELEMS.div_ceil(size)];
    Ok(match collective {
        AllReduce => {
            let on_every_tree =
                offer.framing.piece_bytes as usize / 4 * (offer.framing.trees as usize - 1);
            let (mut short, mut long) =
                (of_rank(rank, 3), of_rank(rank, on_every_tree + LONG_ELEMS));
            comm.all_reduce_in_place(&mut short, Op::Sum)?;
            comm.all_reduce_in_place(&mut long, Op::Sum)?;
            are_sums(&short, 0) && are_sums(&long, 0)
        }
        ReduceScatter => {
            let mut are_right = true;
            for shard in shards {
                let mut own = vec![0; shard];
                comm.reduce_scatter(&of_rank(rank, shard * size), &mut own, Op::Sum)?;
                are_right &= are_sums(&own, rank * shard);
            }
            are_right
        }
        AllGather => {
            let mut are_right = true;
            for shard in shards {
                let mut all = vec![0; shard * size];
                comm.all_gather(&of_rank(rank, shard), &mut all)?;
                are_right &=
                    (0..).zip(all.chunks(shard)).all(|(it, got)| got == of_rank(it, shard));
            }
            are_right
        }
        Broadcast => {
            let mut data = of_rank(rank, LONG_ELEMS);
            comm.broadcast(&mut data, size - 1)?;
            data == of_rank(size - 1, LONG_ELEMS)
        }
        _ => comm.barrier().map(|()| true)?,
    })
}

/// Sets the offer's costs so that, in the table's model, the tree compares with the hosts as it has
/// been seen to on a short and on a long allreduce. The model's own rates may be far from the truth.
pub(super) fn time(comm: &mut Communicator, offer: &mut Offer) -> Result<()> {
    let [tree, hosts] = compare(comm, offer, 8, 5)?;
    offer.latency_ns = comm.driver.lock().rank.engine.table.host_time(8) * tree / hosts;
    let mut bytes = 512 << 10;
    loop {
        let [tree, hosts] = compare(comm, offer, bytes, 2)?;
        if tree.max(hosts) >= TIMED.0.as_secs_f64() || bytes >= TIMED.1 {
            let modelled =
                comm.driver.lock().rank.engine.table.host_time(bytes as u64) * tree / hosts;
            offer.ns_per_byte = (modelled - offer.latency_ns).max(modelled / 2.0) / bytes as f64;
            return Ok(());
        }
        bytes *= 4;
    }
}

/// The seconds of an allreduce through the tree and on the hosts, the same on all ranks: in the best
/// of some rounds, the time of the slowest rank.
fn compare(
    comm: &mut Communicator,
    offer: &Offer,
    bytes: usize,
    rounds: usize,
) -> Result<[f64; 2]> {
    let mut data = vec![0i32; bytes / 4];
    let mut times = vec![0.0; 2 * rounds];
    for (index, time) in times.iter_mut().enumerate() {
        if index % rounds == 0 {
            comm.driver.lock().rank.set_offer(Some(offer.clone()).filter(|_| index == 0));
            comm.driver.lock().rank.force(Some(Algorithm::Aggregation));
        }
        comm.barrier()?;
        let start = Instant::now();
        comm.all_reduce_in_place(&mut data, Op::Sum)?;
        *time = start.elapsed().as_secs_f64();
    }
    comm.all_reduce_in_place(&mut times, Op::Max)?;
    let best = |times: &[f64]| times.iter().copied().fold(f64::MAX, f64::min).max(1e-9);
    Ok([best(&times[..rounds]), best(&times[rounds..])])
}
