//! Tries a tree out: first whether it is right, and then whether it is fast.

use std::time::{Duration, Instant};

use ringspan_element::{Dtype, Op};
use ringspan_proto::limits::to_usize;

use super::vote::replace_timeout;
use crate::call::{Arguments, Array, Operation, Request};
use crate::driver::Driver;
use crate::error::Result;
use crate::schedule::Collective::{self, *};
use crate::schedule::{Algorithm, Capabilities, Framing, TreeModel};

/// Each collective is also tested at this length, because a tree may handle long vectors
/// differently, as SHARP does from 16 KiB on.
const LONG_ELEMS: usize = 16 << 10;
const SAMPLE_WORDS: usize = 16;
/// Timing moves on to longer vectors until one takes this many seconds, or has this many bytes.
const LONGEST_TIMED_SECS: f64 = 0.1;
const LONGEST_TIMED_BYTES: usize = 8 << 20;

/// Tests each collective of the tree and, if `every_reduction`, each of its reductions. Returns the
/// capabilities that gave the right answer on this rank. A call that does not end by the deadline
/// is an error.
pub(super) fn prove(
    driver: &mut Driver,
    model: &TreeModel,
    every_reduction: bool,
    deadline: Duration,
) -> Result<Capabilities> {
    // Start all ranks together, so that none is mistaken for late under the short deadline.
    driver.run(&Request::barrier())?;
    let timeout = replace_timeout(driver, deadline);
    use_tree(driver, Some(model));
    let (claimed, size) = (model.capabilities, driver.rank().own().size as usize);
    let Framing { piece_bytes, trees, .. } = model.framing;
    let mut wrong = Vec::new();
    for collective in claimed.collectives() {
        let lengths: &[usize] = match collective {
            // The long allreduce has a piece on every tree.
            AllReduce => &[3, to_usize(piece_bytes / 4 * u64::from(trees - 1)) + LONG_ELEMS],
            ReduceScatter | AllGather => &[3, LONG_ELEMS.div_ceil(size)],
            _ => &[LONG_ELEMS],
        };
        for &elems in lengths {
            wrong.extend((!is_right(driver, collective, elems)?).then_some(collective));
        }
    }
    // Each reduction runs through the tree and then on the hosts, which give the right answer.
    let mut answers = Vec::new();
    for dtype in Dtype::ALL.into_iter().filter(|_| every_reduction) {
        for op in claimed.ops(dtype) {
            answers.push((dtype, op, sample(driver, dtype, op)?));
        }
    }
    driver.rank_mut().set_tree(None);
    replace_timeout(driver, timeout);
    let mut unlike = Vec::new();
    for (dtype, op, answer) in answers {
        unlike.extend((sample(driver, dtype, op)? != answer).then_some((dtype, op)));
    }
    let is_unlike = |dtype, op| unlike.contains(&(dtype, op));
    Ok(claimed.without(&Capabilities::new(|it| wrong.contains(&it), is_unlike)))
}

/// Makes every call that the tree can serve go through it. Without a tree, calls run on the hosts.
fn use_tree(driver: &mut Driver, model: Option<&TreeModel>) {
    driver.rank_mut().set_tree(model.cloned());
    driver.rank_mut().force(Some(Algorithm::Aggregation));
}

/// Runs an allreduce whose result does not depend on the order of summation. Integers are random,
/// so that they overflow and their signs differ. Floats are 2 on the leaders of two nodes and 0
/// elsewhere, so that nothing is rounded.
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
        // In every floating-point format, 2 is encoded with only the second highest bit set.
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

/// Runs a collective on 32-bit integers and checks its result. `elems` is the length of the vector,
/// or of each shard if it has shards.
#[allow(clippy::cast_possible_truncation, reason = "any bits will do, and sums wrap")]
fn is_right(driver: &mut Driver, collective: Collective, elems: usize) -> Result<bool> {
    let (rank, size) = (driver.rank().own().rank as usize, driver.rank().own().size as usize);
    let scaled = |factor: usize, at: usize| factor.wrapping_mul(2 * at + 1) as i32;
    let input = |rank: usize, len: usize| Vec::from_iter((0..len).map(|at| scaled(rank + 1, at)));
    let sums = |first: usize| (first..first + elems).map(|at| scaled(size * (size + 1) / 2, at));
    let mut data = input(rank, elems);
    Ok(match collective {
        AllReduce => {
            driver.run(&Request::all_reduce_in_place(&mut data, Op::Sum))?;
            sums(0).eq(data)
        }
        ReduceScatter => {
            data.fill(0);
            driver.run(&Request::reduce_scatter(&input(rank, elems * size), &mut data, Op::Sum))?;
            sums(rank * elems).eq(data)
        }
        AllGather => {
            let mut all = vec![0; elems * size];
            driver.run(&Request::all_gather(&data, &mut all))?;
            (0..size).flat_map(|rank| input(rank, elems)).eq(all)
        }
        Broadcast => {
            driver.run(&Request::broadcast(&mut data, size - 1))?;
            data == input(size - 1, elems)
        }
        _ => driver.run(&Request::barrier()).map(|()| true)?,
    })
}

/// Times a short and a long allreduce, and sets the tree's costs from them. The cost model's rates
/// may be far from the truth, so only the measured ratio of the tree to the hosts is used.
pub(super) fn time(driver: &mut Driver, model: &mut TreeModel) -> Result<()> {
    model.latency_ns = compare(driver, model, 8, 5)?.modelled_ns;
    let mut bytes = 512 << 10;
    loop {
        let Timing { modelled_ns, slower_secs } = compare(driver, model, bytes, 2)?;
        if slower_secs >= LONGEST_TIMED_SECS || bytes >= LONGEST_TIMED_BYTES {
            let transfer_ns = (modelled_ns - model.latency_ns).max(modelled_ns / 2.0);
            model.ns_per_byte = transfer_ns / bytes as f64;
            return Ok(());
        }
        bytes *= 4;
    }
}

/// How an allreduce through the tree compares with one on the hosts. All ranks get the same values.
struct Timing {
    /// The cost model's time for the hosts, scaled by the measured ratio of the tree to the hosts.
    modelled_ns: f64,
    /// The measured time of the slower of the two.
    slower_secs: f64,
}

/// Times `rounds` allreduces through the tree, and as many on the hosts. A round counts the time of
/// its slowest rank, and the fastest round is taken.
fn compare(driver: &mut Driver, model: &TreeModel, bytes: usize, rounds: usize) -> Result<Timing> {
    let (mut data, mut times) = (vec![0i32; bytes / 4], Vec::new());
    for tree in [Some(model), None] {
        use_tree(driver, tree);
        for _ in 0..rounds {
            driver.run(&Request::barrier())?;
            let start = Instant::now();
            driver.run(&Request::all_reduce_in_place(&mut data, Op::Sum))?;
            times.push(start.elapsed().as_secs_f64());
        }
    }
    driver.run(&Request::all_reduce_in_place(&mut times, Op::Max))?;
    let best = |times: &[f64]| times.iter().copied().fold(f64::MAX, f64::min).max(1e-9);
    let (tree, hosts) = (best(&times[..rounds]), best(&times[rounds..]));
    let modelled_ns = driver.rank().engine().table().host_time(bytes as u64) * tree / hosts;
    Ok(Timing { modelled_ns, slower_secs: tree.max(hosts) })
}
