//! Tries a tree out: first whether it is right, and then whether it is fast.

use std::time::{Duration, Instant};

use ringspan_element::{Dtype, Op};

use super::vote::replace_timeout;
use crate::call::{Arguments, Array, Operation, Request};
use crate::driver::Driver;
use crate::error::Result;
use crate::schedule::Collective::{self, *};
use crate::schedule::{Algorithm, Capabilities, Stream, TreeModel};

/// A tree may take another way from some size on, as SHARP does at 16 KiB.
const LONG_ELEMS: usize = 16 << 10;
const SAMPLE_WORDS: usize = 16;
/// Timing goes on to longer vectors until one takes this long, or is this long.
const TIMED: (Duration, usize) = (Duration::from_millis(100), 8 << 20);

/// Gives the capabilities without the collectives, and if asked the reductions, whose answer was wrong on
/// this rank. One that has no answer by the deadline is an error.
pub(super) fn prove(
    driver: &mut Driver,
    model: &TreeModel,
    every_reduction: bool,
    deadline: Duration,
) -> Result<Capabilities> {
    // All ranks set out together, so that none is taken for late.
    driver.run(&Request::barrier())?;
    let timeout = replace_timeout(driver, deadline);
    driver.rank_mut().set_tree(Some(model.clone()));
    driver.rank_mut().force(Some(Algorithm::Aggregation));
    let mut wrong = Vec::new();
    for collective in Stream::COLLECTIVES.into_iter().filter(|it| model.capabilities.has(*it)) {
        wrong.extend((!is_right(driver, model, collective)?).then_some(collective));
    }
    let TreeModel { capabilities, .. } = model;
    let pairs = Dtype::ALL.into_iter().flat_map(|dtype| Op::ALL.iter().map(move |op| (dtype, *op)));
    let tried =
        Vec::from_iter(pairs.filter(|it| every_reduction && capabilities.reduces(it.0, it.1)));
    let answers = tried.iter().map(|(dtype, op)| sample(driver, *dtype, *op));
    let answers = answers.collect::<Result<Vec<_>>>()?;
    driver.rank_mut().set_tree(None);
    replace_timeout(driver, timeout);
    let mut unlike = Vec::new();
    for ((dtype, op), answer) in tried.into_iter().zip(answers) {
        unlike.extend((sample(driver, dtype, op)? != answer).then_some((dtype, op)));
    }
    Ok(Capabilities::new(
        |it| capabilities.has(it) && !wrong.contains(&it),
        |dtype, op| capabilities.reduces(dtype, op) && !unlike.contains(&(dtype, op)),
    ))
}

/// An allreduce that has one right answer, wherever it runs. Integers have any bits, so that they
/// overflow and their signs differ. Floats are 2 on two nodes and 0 elsewhere, so nothing rounds.
fn sample(driver: &mut Driver, dtype: Dtype, op: Op) -> Result<[u64; SAMPLE_WORDS]> {
    let rank = driver.rank().own().rank;
    let (node, member) = driver.rank().engine().topology().locate(rank);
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
    let operation = Operation { collective: AllReduce, op: Some(op), arguments: Arguments::None };
    let array = Array::host(words.as_mut_ptr(), size_of_val(&words) / dtype.size_of());
    #[allow(unsafe_code)]
    // SAFETY: the array is `words`, for which any bits are valid, and nothing else uses that meanwhile.
    let request = unsafe { Request::untyped(operation, dtype.into(), None, array) };
    driver.run(&request).map(|()| words)
}

#[allow(clippy::cast_possible_truncation, reason = "any bits will do, and sums wrap")]
fn is_right(driver: &mut Driver, model: &TreeModel, collective: Collective) -> Result<bool> {
    let (rank, size) = (driver.rank().own().rank as usize, driver.rank().own().size as usize);
    let scaled = |factor: usize, at: usize| factor.wrapping_mul(2 * at + 1) as i32;
    let of_rank = |rank: usize, len: usize| Vec::from_iter((0..len).map(|at| scaled(rank + 1, at)));
    let sum = |at: usize| scaled(size * (size + 1) / 2, at);
    let are_sums = |got: &[i32], first: usize| (first..).zip(got).all(|(at, got)| *got == sum(at));
    let shards = [3, LONG_ELEMS.div_ceil(size)];
    Ok(match collective {
        AllReduce => {
            let on_every_tree =
                model.framing.piece_bytes as usize / 4 * (model.framing.trees as usize - 1);
            let (mut short, mut long) =
                (of_rank(rank, 3), of_rank(rank, on_every_tree + LONG_ELEMS));
            driver.run(&Request::all_reduce_in_place(&mut short, Op::Sum))?;
            driver.run(&Request::all_reduce_in_place(&mut long, Op::Sum))?;
            are_sums(&short, 0) && are_sums(&long, 0)
        }
        ReduceScatter => {
            let mut are_right = true;
            for shard in shards {
                let mut own = vec![0; shard];
                driver.run(&Request::reduce_scatter(
                    &of_rank(rank, shard * size),
                    &mut own,
                    Op::Sum,
                ))?;
                are_right &= are_sums(&own, rank * shard);
            }
            are_right
        }
        AllGather => {
            let mut are_right = true;
            for shard in shards {
                let mut all = vec![0; shard * size];
                driver.run(&Request::all_gather(&of_rank(rank, shard), &mut all))?;
                are_right &=
                    (0..).zip(all.chunks(shard)).all(|(it, got)| got == of_rank(it, shard));
            }
            are_right
        }
        Broadcast => {
            let mut data = of_rank(rank, LONG_ELEMS);
            driver.run(&Request::broadcast(&mut data, size - 1))?;
            data == of_rank(size - 1, LONG_ELEMS)
        }
        _ => driver.run(&Request::barrier()).map(|()| true)?,
    })
}

/// Sets the model's costs so that, in the table's model, the tree compares with the hosts as it has
/// been seen to on a short and on a long allreduce. The model's own rates may be far from the truth.
pub(super) fn time(driver: &mut Driver, model: &mut TreeModel) -> Result<()> {
    let [tree, hosts] = compare(driver, model, 8, 5)?;
    model.latency_ns = driver.rank().engine().table().host_time(8) * tree / hosts;
    let mut bytes = 512 << 10;
    loop {
        let [tree, hosts] = compare(driver, model, bytes, 2)?;
        if tree.max(hosts) >= TIMED.0.as_secs_f64() || bytes >= TIMED.1 {
            let modelled = driver.rank().engine().table().host_time(bytes as u64) * tree / hosts;
            model.ns_per_byte = (modelled - model.latency_ns).max(modelled / 2.0) / bytes as f64;
            return Ok(());
        }
        bytes *= 4;
    }
}

/// The seconds of an allreduce through the tree and on the hosts, the same on all ranks: in the best
/// of some rounds, the time of the slowest rank.
fn compare(
    driver: &mut Driver,
    model: &TreeModel,
    bytes: usize,
    rounds: usize,
) -> Result<[f64; 2]> {
    let mut data = vec![0i32; bytes / 4];
    let mut times = vec![0.0; 2 * rounds];
    for (index, time) in times.iter_mut().enumerate() {
        if index % rounds == 0 {
            driver.rank_mut().set_tree(Some(model.clone()).filter(|_| index == 0));
            driver.rank_mut().force(Some(Algorithm::Aggregation));
        }
        driver.run(&Request::barrier())?;
        let start = Instant::now();
        driver.run(&Request::all_reduce_in_place(&mut data, Op::Sum))?;
        *time = start.elapsed().as_secs_f64();
    }
    driver.run(&Request::all_reduce_in_place(&mut times, Op::Max))?;
    let best = |times: &[f64]| times.iter().copied().fold(f64::MAX, f64::min).max(1e-9);
    Ok([best(&times[..rounds]), best(&times[rounds..])])
}
