//! Every collective by every algorithm, with real data, on a fabric that reorders all that it may.

use ringspan::sim::{LinkLayer, Options, Request};
use ringspan::{Algorithm, Op, bf16};

use crate::call::{Call, KINDS, Kind};
use crate::job::{Job, seeded};

/// A job whose size, NICs and limits the seed chooses.
fn varied(seed: u64) -> Options {
    let mut random = fastrand::Rng::with_seed(!seed);
    let mut options = seeded([1, 2, 3, 4, 5, 6, 7, 8, 11, 13][random.usize(..10)], seed);
    options.nics = random.usize(1..=2);
    options.queue_pairs = [1, 1, 2, 3][random.usize(..4)];
    options.reproducible = random.u8(..4) == 0;
    options.device.max_message_bytes = [1 << 30, 1 << 30, 50_000, 8192][random.usize(..4)];
    // The connections of more ranks do not fit in this limit.
    options.device.pin_limit_bytes = (random.u8(..2) == 0 && options.ranks <= 5).then_some(2 << 20);
    if random.bool() {
        options.device.link_layer = LinkLayer::Ethernet;
    }
    options
}

/// The same on nodes of several ranks. The last node may have fewer.
fn on_nodes(seed: u64, is_one_node: bool) -> Options {
    let (mut options, mut random) = (varied(seed), fastrand::Rng::with_seed(seed));
    options.ranks_per_node = random.usize(2..=4);
    let nodes = if is_one_node { 1 } else { random.usize(2..=3) };
    let missing = usize::from(!is_one_node && random.u8(..3) == 0);
    options.ranks = nodes * options.ranks_per_node - missing;
    options.nics = random.usize(1..=3);
    options.device.pin_limit_bytes = None;
    options
}

/// The same on isolated rails, with no spare NIC to cross them by.
fn on_isolated_rails(seed: u64) -> Options {
    let mut options = on_nodes(seed, false);
    options.nics = options.nics.max(2);
    options.names_one_nic = true;
    options.wiring.isolates_rails = true;
    options
}

/// Empty, shorter than the group, eager, near the eager limit, or of several chunks.
fn length(job: &mut Job) -> usize {
    let (ranks, random) = (job.options.ranks, &mut job.random);
    match random.u8(..8) {
        0 => random.usize(..=ranks),
        1 | 2 => random.usize(..1000),
        3 => random.usize(1020..1030) * [1, ranks][random.usize(..2)],
        4..=6 => random.usize(..30_000),
        _ => random.usize(..200_000),
    }
}

fn check(job: &mut Job, kind: Kind, elems: usize) {
    let call = Call::new(job, kind, elems);
    match job.options.reproducible {
        true => call.check::<bf16>(job),
        false => call.check::<u32>(job),
    }
}

#[test]
fn every_collective_is_right_under_many_seeds() {
    for seed in 0..72 {
        let mut job = Job::start(&if seed < 60 { varied(seed) } else { on_nodes(seed, false) });
        let mut kinds = KINDS;
        job.random.shuffle(&mut kinds);
        for kind in kinds {
            let elems = length(&mut job);
            check(&mut job, kind, elems);
        }
    }
}

#[test]
fn no_collective_needs_a_path_between_rails() {
    for seed in 0..40 {
        let mut job = Job::start(&on_isolated_rails(seed));
        for kind in KINDS.into_iter().filter(|kind| *kind != Kind::SendRecv) {
            let elems = if seed < 2 { 1_500_000 } else { length(&mut job) };
            check(&mut job, kind, elems);
        }
    }
}

#[test]
fn every_forced_algorithm_is_right_under_many_seeds() {
    use Algorithm::*;
    // `Fused` needs GPUs, which move no data here.
    let on_hosts = Algorithm::ALL.iter().filter(|it| **it != Fused);
    for (&algorithm, first) in on_hosts.zip((1000..).step_by(100)) {
        let mut served = 0;
        for seed in first..first + 8 {
            let mut options = match algorithm {
                OneShot | TwoShot | RingDirect => on_nodes(seed, true),
                Hierarchical | HierarchicalSliced | MultiRail => on_nodes(seed, false),
                Forwarded | ForwardedSum => on_isolated_rails(seed),
                MultiRailFixed => {
                    let mut options = on_nodes(seed, false);
                    options.ranks_per_node = 2 << (seed % 2);
                    options.ranks = options.ranks_per_node * (2 + (seed % 3) as usize);
                    options
                }
                _ => varied(seed),
            };
            options.algorithm = Some(algorithm);
            options.fan_in =
                (algorithm == Algorithm::Aggregation).then(|| 2 + u32::from(seed % 2 == 0));
            let mut job = Job::start(&options);
            for kind in
                KINDS.into_iter().filter(|kind| *kind != Kind::SendRecv || !options.names_one_nic)
            {
                let elems = length(&mut job);
                check(&mut job, kind, elems);
                if job.last_algorithm() == Some(algorithm) {
                    served += 1;
                    // Longer than the scratch, so that it takes several passes.
                    if seed < first + 1 {
                        let elems = job.random.usize(600_000..1_200_000);
                        check(&mut job, kind, elems);
                    }
                }
            }
        }
        assert!(served >= 4, "{algorithm} served only {served} calls");
    }
}

#[test]
fn helper_threads_give_the_same_results() {
    for seed in 0..4 {
        let mut options = if seed < 2 { seeded(3, seed) } else { on_nodes(seed, false) };
        (options.threads, options.reproducible) = (3, seed % 2 == 0);
        let mut job = Job::start(&options);
        for kind in [Kind::AllReduce, Kind::ReduceScatter, Kind::AllGather, Kind::AllToAll] {
            let elems = job.random.usize(1_100_000..1_200_000);
            check(&mut job, kind, elems);
        }
    }
}

#[test]
fn a_repeated_call_sees_new_data() {
    for seed in 0..12 {
        let mut job = Job::start(&varied(seed));
        let (ranks, elems) = (u32::try_from(job.options.ranks).unwrap(), 1 + length(&mut job));
        let mut arrays =
            Vec::from_iter((0..job.options.ranks).map(|rank| job.array(rank, vec![1; elems])));
        let mut expected = 1u32;
        for _ in 0..5 {
            let requests =
                arrays.iter_mut().map(|it| Request::all_reduce_in_place(it.values(), Op::Sum));
            assert!(job.run(requests).iter().all(Result::is_ok));
            expected *= ranks;
            assert!(arrays.iter_mut().all(|it| it.values().iter().all(|sum| *sum == expected)));
        }
    }
}

#[test]
fn a_tiny_pin_limit_shrinks_the_pool_and_stages_buffers() {
    const SHARD: usize = 300_000;
    // Gives the bytes that rank 0 staged and the longest request that it posted.
    let gather = |pin_limit_bytes| {
        let mut options = seeded(3, 7);
        options.device.pin_limit_bytes = pin_limit_bytes;
        let mut job = Job::start(&options);
        let mut buffers = [0, 1, 2].map(|rank| job.alloc::<u8>(rank, 3 * SHARD).unwrap());
        buffers.iter_mut().zip(1..).for_each(|(buffer, value)| buffer.fill(value));
        assert!(
            job.run(buffers.iter_mut().map(Request::all_gather_in_place)).iter().all(Result::is_ok)
        );
        let expected = [[1; SHARD], [2; SHARD], [3; SHARD]].concat();
        assert!(buffers.iter().all(|buffer| **buffer == expected));
        (job.stats(0).staged_bytes, job.fabric().stats(&job.devices(0)[0]).largest_request_bytes)
    };
    let ((staged, chunk_bytes), (limited, slot_bytes)) = (gather(None), gather(Some(1 << 20)));
    assert_eq!((staged, limited), (0, 2 * SHARD as u64));
    assert!(slot_bytes <= 8192 && chunk_bytes > 8192, "{slot_bytes} and {chunk_bytes}");
}

#[test]
fn buffers_leave_locked_memory_for_wide_connections() {
    let mut options = seeded(4, 7);
    (options.queue_pairs, options.device.pin_limit_bytes) = (8, Some(8 << 20));
    let mut job = Job::start(&options);
    let _hoard = Vec::from_iter((0..64).map(|_| job.alloc::<u8>(0, 128 << 10).unwrap()));
    Call::new(&mut job, Kind::AllToAll, 6000).check::<u32>(&mut job);
}

#[test]
fn uneven_all_to_all_takes_awkward_matrices() {
    for ranks in [16, 17, 33] {
        let mut job = Job::start(&seeded(ranks, ranks as u64));
        let shapes: [fn(usize, usize) -> usize; 5] = [
            |from, to| usize::from((from * 7 + to * 3) % 11 == 0) * (from + 1) * 200,
            |from, to| if from == 3 { 0 } else { 1 + to * 100 },
            |from, to| if to == 5 { 0 } else { 1 + from * 100 },
            |_, _| 0,
            |from, to| if (from, to) == (2, 9) { 1 << 20 } else { 1 },
        ];
        for count in shapes {
            let row = |from| (0..ranks).map(|to| count(from, to)).collect();
            let matrix = (0..ranks).map(row).collect();
            Call::new(&mut job, Kind::AllToAllV, 0).with_matrix(matrix).check::<u32>(&mut job);
        }
    }
}
