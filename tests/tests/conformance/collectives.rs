//! Every call, at every kind of length, by every algorithm.

use std::thread;
use std::time::Duration;

use ringspan::{Algorithm, Communicator, Op};
use ringspan_tests::{
    Checker, Job, Kind, Move, Reduce, Rig, assert_same, is_emulated, mix, on_every_rig, pattern,
    seed,
};

use crate::large_bytes;

on_every_rig!(
    short_calls_in_groups_of_every_size,
    lengths_around_the_limits_of_the_links,
    large_calls,
    odd_element_types,
    types_that_agree,
    forced_algorithms,
    counters_wrap,
    messages_keep_their_order,
    a_barrier_waits_for_the_last_rank,
    uneven_all_to_all_in_large_groups,
);

fn short_calls_in_groups_of_every_size(rig: Rig) {
    for job in rig.jobs(if is_emulated() { &[2, 3] } else { &[1, 2, 3, 4, 5, 8] }) {
        job.run(|mut comm| {
            let size = comm.size();
            let mut checker = Checker::new(&mut comm);
            for len in [0, 1, size - 1, size + 1, 257, 3001] {
                checker.everything::<f32>(len);
            }
            for in_place in [false, true] {
                checker.in_place = Some(in_place);
                for len in [0, 1, size - 1, 1500] {
                    checker.reduces::<i64>(Reduce::All, Op::Sum, len);
                    checker.reduces::<i64>(Reduce::Scatter, Op::Sum, len);
                    checker.moves::<i64>(Move::AllGather, len);
                }
            }
        });
    }
}

/// The limits are those of an eager message, a shared-memory slot and a granted chunk.
fn lengths_around_the_limits_of_the_links(rig: Rig) {
    for job in rig.jobs(if is_emulated() { &[2] } else { &[2, 3] }) {
        job.run(|mut comm| {
            let size = comm.size();
            let mut checker = Checker::new(&mut comm);
            for limit in [4 << 10, 32 << 10, 128 << 10] {
                for len in if is_emulated() { limit } else { limit - 1 }..=limit + 1 {
                    checker.everything::<u8>(len);
                }
                for len in [limit / 8 * size - 1, limit / 8 * size + 1] {
                    checker.reduces::<f64>(Reduce::All, Op::Sum, len);
                }
            }
        });
    }
}

fn large_calls(rig: Rig) {
    for job in rig.jobs(if is_emulated() { &[3] } else { &[1, 2, 5] }) {
        job.run(|mut comm| {
            let (whole, size) = (2 * large_bytes() / 8 + 3, comm.size());
            let mut checker = Checker::new(&mut comm);
            checker.everything::<u64>(whole / size);
            checker.reduces::<f64>(Reduce::All, Op::Avg, whole);
            checker.reduces::<i64>(Reduce::ToRoot, Op::Max, whole);
            checker.moves::<u64>(Move::Broadcast, whole);
        });
    }
}

/// A rank then writes its results past any cache, and on most CPUs fills slots in the same loop.
#[test]
fn slices_beyond_the_cache_on_shared_memory() {
    for (size, others) in [(2, Kind::Heap), (2, Kind::Buffer), (3, Kind::Heap)] {
        Rig::Shm.job(size).run(move |mut comm| {
            let kinds = [if comm.rank() == 0 { Kind::Heap } else { others }];
            let mut checker = Checker::new(&mut comm);
            (checker.kinds, checker.in_place) = (&kinds, Some(false));
            let shard = (12 << 20) / size / 24 + 1;
            for call in [Move::AllGather, Move::AllToAll, Move::AllToAllV] {
                checker.moves::<[u8; 24]>(call, shard);
            }
            checker.reduces::<f64>(Reduce::All, Op::Avg, (1 << 20) + 3);
            checker.in_place = Some(true);
            checker.moves::<[u8; 24]>(Move::AllGather, 2 * shard);
        });
    }
}

fn odd_element_types(rig: Rig) {
    for job in rig.jobs(&[3]) {
        job.run(|mut comm| {
            let mut checker = Checker::new(&mut comm);
            for call in Move::ALL {
                checker.moves::<[u8; 3]>(call, 1);
                checker.moves::<[u8; 3]>(call, large_bytes() / 50);
                checker.moves::<[u16; 7]>(call, 293);
                checker.moves::<[u64; 1024]>(call, 3);
            }
            comm.all_gather(&[(); 5], &mut vec![(); 5 * comm.size()]).unwrap();
        });
    }
}

/// `usize` is `u64`, and a type that is no number agrees with any other on its bytes alone.
fn types_that_agree(rig: Rig) {
    for job in rig.jobs(&[3]) {
        job.run(|mut comm| {
            let (rank, ranks) = (comm.rank(), comm.size());
            if rank == 1 {
                let mut sum = [1usize];
                comm.all_reduce_in_place(&mut sum, Op::Sum).unwrap();
                assert_eq!(sum, [ranks]);
            } else {
                let mut sum = [1u64];
                comm.all_reduce_in_place(&mut sum, Op::Sum).unwrap();
                assert_eq!(sum, [ranks as u64]);
            }
            for len in [2, 100_000] {
                let (own, mut all) = (vec![rank as f32; len], vec![-1.0f32; ranks * len]);
                match rank {
                    1 => comm.all_gather_v::<[u8; 2]>(
                        bytemuck::cast_slice::<f32, [u8; 2]>(&own),
                        bytemuck::cast_slice_mut::<f32, [u8; 2]>(&mut all),
                        &vec![2 * len; ranks],
                    ),
                    _ => comm.all_gather_v(&own, &mut all, &vec![len; ranks]),
                }
                .unwrap();
                assert_eq!(all, Vec::from_iter((0..ranks * len).map(|at| (at / len) as f32)));
            }
        });
    }
}

fn forced_algorithms(rig: Rig) {
    use Algorithm::*;
    for &algorithm in Algorithm::ALL {
        let jobs = match (algorithm, rig) {
            (OneShot | TwoShot | RingDirect, Rig::Shm) | (Hierarchical, Rig::Namespaces) => {
                rig.jobs(&[2, 5])
            }
            (HierarchicalSliced | MultiRail, Rig::Namespaces) => {
                vec![Job::placed(&[0, 1, 2, 1, 0, 2, 1])]
            }
            (MultiRailFixed, Rig::Namespaces) => vec![Job::placed(&[0, 0, 1, 1, 2, 2])],
            (
                Hierarchical | HierarchicalSliced | MultiRail | Forwarded | ForwardedSum,
                Rig::IsolatedRails,
            ) => rig.jobs(&[]),
            // These serve only one node, only several nodes with several ranks, or only isolated rails.
            (OneShot | TwoShot | RingDirect | Hierarchical | HierarchicalSliced | MultiRail, _)
            | (MultiRailFixed | Forwarded | ForwardedSum, _) => continue,
            // The others would cross the rails.
            (_, Rig::IsolatedRails) => continue,
            // This needs GPU memory on every rank, and is tested with that.
            (Fused, _) => continue,
            // This needs a tree, and has a suite of its own.
            (Aggregation, _) => continue,
            // These take other steps unless the size is a power of two.
            (RecursiveDoubling | HalvingDoubling, _) if !is_emulated() => rig.jobs(&[3, 4]),
            _ => rig.jobs(if is_emulated() { &[3] } else { &[5] }),
        };
        for job in jobs {
            job.algorithm(algorithm).run(|mut comm| check_algorithm(&mut comm, algorithm));
        }
    }
}

/// Checks at several lengths each call that the algorithm turns out to serve.
fn check_algorithm(comm: &mut Communicator, algorithm: Algorithm) {
    let long = large_bytes() / 8 + 1;
    let (shard, mut served) = (long / comm.size(), 0);
    let mut checker = Checker::new(comm);
    let mut sweep = |long: usize, check: &dyn Fn(&mut Checker<'_>, usize)| {
        check(&mut checker, 3);
        if checker.comm.last_algorithm() == Some(algorithm) {
            served += 1;
            [0, 1031, long].into_iter().for_each(|len| check(&mut checker, len));
        }
    };
    for call in Reduce::ALL {
        let long = if matches!(call, Reduce::All | Reduce::ToRoot) { long } else { shard };
        sweep(long, &|checker, len| checker.reduces::<u64>(call, Op::Sum, len));
        sweep(long / 8, &|checker, len| checker.reduces::<f32>(call, Op::Avg, len));
    }
    for call in Move::ALL {
        let long = if call == Move::Broadcast { long } else { shard };
        sweep(long, &|checker, len| checker.moves::<u64>(call, len));
    }
    sweep(0, &|checker, _| checker.comm.barrier().unwrap());
    assert!(served > 0, "{algorithm} served no call");
}

/// A link's counters start 100 before their wrap, and its eager credit wraps at 256.
fn counters_wrap(rig: Rig) {
    for job in rig.jobs(&[2]) {
        job.run(|mut comm| {
            let (rank, size) = (comm.rank(), comm.size());
            let (mut input, mut output) = ([0], [0]);
            for round in 0..700 {
                input[0] = mix(round, rank);
                comm.all_reduce(&input, &mut output, Op::BitXor).unwrap();
                assert_eq!(output[0], (0..size).fold(0, |all, rank| all ^ mix(round, rank)));
            }
            // Each call takes at least one grant in each direction.
            let mut checker = Checker::new(&mut comm);
            checker.kinds = &[Kind::Heap];
            for _ in 0..650 {
                checker.moves::<u64>(Move::AllGather, 600);
            }
        });
    }
}

fn messages_keep_their_order(rig: Rig) {
    for job in rig.jobs(&[3]) {
        job.run(|mut comm| {
            let (rank, size) = (comm.rank(), comm.size());
            let message = |from: usize, nth: u64| {
                let len = [0, 1, 40, 1024, 1025, 7, 40_000, 3][(nth % 8) as usize];
                pattern::<u32>(mix(nth, from), len)
            };
            // Senders run as far ahead as the link lets them, and collectives come in between.
            for burst in [0..3, 3..if is_emulated() { 40 } else { 300 }] {
                if rank == 0 {
                    for (from, nth) in
                        (1..size).flat_map(|from| burst.clone().map(move |n| (from, n)))
                    {
                        let expected = message(from, nth);
                        let mut data = vec![0u32; expected.len()];
                        comm.recv(&mut data, from).unwrap();
                        assert_same(&data, &expected, format!("message {nth} from {from}"));
                    }
                } else {
                    burst.for_each(|nth| comm.send(&message(rank, nth), 0).unwrap());
                }
                Checker::new(&mut comm).reduces::<i32>(Reduce::All, Op::Sum, 10);
            }
            // Each half of a send_recv pairs with a plain call, and has a length of its own.
            let (long, short) = (message(0, 6), message(1, 2));
            let mut data = vec![0u32; if rank == 1 { long.len() } else { short.len() }];
            match rank {
                0 => comm.send(&long, 1).unwrap(),
                1 => comm.send_recv(&short, 2, &mut data, 0).unwrap(),
                2 => comm.recv(&mut data, 1).unwrap(),
                _ => {}
            }
            if let 1 | 2 = rank {
                assert_same(&data, if rank == 1 { &long } else { &short }, "the relay");
            }
        });
    }
}

fn a_barrier_waits_for_the_last_rank(rig: Rig) {
    fn host_clock() -> [i64; 2] {
        let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `now` is valid for writing.
        assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) }, 0);
        [now.tv_sec, now.tv_nsec]
    }
    for job in rig.jobs(&[5]) {
        job.run(|mut comm| {
            for late in 0..comm.size() {
                if comm.rank() == late {
                    thread::sleep(Duration::from_millis(20));
                }
                let mut entered = [host_clock()];
                comm.barrier().unwrap();
                let left = host_clock();
                comm.broadcast(&mut entered, late).unwrap();
                assert!(left >= entered[0], "left before rank {late} came");
            }
        });
    }
}

fn uneven_all_to_all_in_large_groups(rig: Rig) {
    type Matrix<'a> = dyn Fn(usize, usize) -> usize + 'a;
    for &size in if is_emulated() { &[17][..] } else { &[16, 17, 33] } {
        rig.job(size).run(|mut comm| {
            let draw = |from, to| usize::try_from(mix(seed(), from * size + to) >> 32).unwrap();
            let dense = |from, to| 1 + draw(from, to) % 1500;
            let sparse = |from, to| if draw(from, to) % 7 == 0 { dense(from, to) * 8 } else { 0 };
            let huge = large_bytes() / 4;
            let matrices: [(&str, &Matrix<'_>); 6] = [
                ("all zero", &|_, _| 0),
                ("sparse", &sparse),
                ("a zero row", &|from, to| if from == 3 { 0 } else { dense(from, to) }),
                ("a zero column", &|from, to| if to == 0 { 0 } else { dense(from, to) }),
                ("one huge entry", &|from, to| if (from, to) == (size - 1, 2) { huge } else { 1 }),
                ("one column only", &|_, to| if to == 5 { 9000 } else { 0 }),
            ];
            let mut checker = Checker::new(&mut comm);
            for (name, matrix) in matrices {
                checker.all_to_all_v::<u32>(name, matrix);
            }
        });
    }
}

/// Nothing comes back but credits, so the sender must look for those by itself.
#[test]
fn a_rank_may_send_more_short_messages_than_it_has_credits() {
    Rig::SimulatedInfiniBand.job(2).run(|mut comm| {
        for value in 0..100u8 {
            let mut data = [value];
            if comm.rank() == 0 {
                comm.send(&data, 1).unwrap();
            } else {
                data[0] = !value;
                comm.recv(&mut data, 0).unwrap();
                assert_eq!(data, [value]);
            }
        }
    });
}
