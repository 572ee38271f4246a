//! Counters at their wrap, transfers past 32 bits, and how many peers a rank connects to.

use std::collections::BTreeSet;
use std::time::Duration;

use ringspan::sim::{Case, Fault, Options, Request};
use ringspan::untyped::Collective;
use ringspan::{Algorithm, Error};

use crate::call::{Call, KINDS, Kind};
use crate::job::{Job, seeded};
use crate::model::{COLLECTIVES, End, case, range_ends};

#[test]
fn call_numbers_and_link_counters_run_across_their_wraps() {
    for (seed, wrap) in [(0, 0u64), (1, 1 << 32)] {
        let mut options = seeded(3, seed);
        options.first_call = wrap.wrapping_sub(50);
        let mut job = Job::start(&options);
        // On each lane of each connection this is over 256 eager messages, which wraps the credit,
        // and over 100 grants and requests, which wraps the counters of 32 bits.
        for round in 0..300 {
            for elems in [3, 6000] {
                Call::new(&mut job, Kind::AllToAll, elems).check::<u32>(&mut job);
                let mut pairs = Call::new(&mut job, Kind::SendRecv, elems);
                pairs.root = 1 + round % 2;
                pairs.check::<u32>(&mut job);
            }
        }
        // An error shows the numbers that the calls have reached.
        let mut data = [[0u8; 1]; 3];
        let results =
            job.run(data.iter_mut().enumerate().map(|(root, it)| Request::broadcast(it, root)));
        let Err(Error::Disagreement { call, .. }) = &results[0] else { panic!("{results:?}") };
        assert_eq!(call.number, wrap + 550);
    }
}

#[test]
fn a_failure_just_before_the_wrap_reaches_the_calls_after_it() {
    let mut options = seeded(4, 0);
    options.first_call = u64::MAX;
    let mut job = Job::start(&options);
    // Rank 0 refuses its root in call 2^64 - 1, and so is in call 0 when the others get there.
    let mut data = [0u8];
    assert!(matches!(job.run([Request::broadcast(&mut data, 9)])[0], Err(Error::Argument { .. })));
    for result in job.run((0..4).map(|_| Request::barrier())) {
        let number = match result {
            Err(Error::Rejected { call, rank, .. }) if rank.rank == 0 => call.number,
            _ => panic!("{result:?}"),
        };
        assert_eq!(number, u64::MAX);
    }
}

#[test]
#[ignore = "takes 9 GB of memory"]
fn a_large_transfer_is_split_at_the_devices_limit() {
    const WORDS: usize = (1 << 29) + 12_345;
    const LIMIT: u32 = 48 << 10;
    let word = |index: usize| (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut options = seeded(2, 4);
    options.device.max_message_bytes = LIMIT;
    let mut job = Job::start(&options);
    let [mut source, mut target] = [0, 1].map(|rank| job.alloc::<u64>(rank, WORDS).unwrap());
    source.iter_mut().enumerate().for_each(|(index, place)| *place = word(index));

    let results = job.run([Request::send(&source, 1), Request::recv(&mut target, 0)]);
    assert_eq!(results, [Ok(()), Ok(())]);
    assert_eq!(target.iter().enumerate().position(|(index, got)| *got != word(index)), None);
    assert!(job.stats(1).placed_bytes == 8 * WORDS as u64 && 8 * WORDS > 1 << 32);
    assert_eq!(job.fabric().stats(&job.devices(0)[0]).largest_request_bytes, u64::from(LIMIT));
}

/// The roots of ring broadcasts at the ring's own sizes, which are tens of megabytes.
const RING_ROOTS: [usize; 2] = [0, 1];

/// Makes a call that moves no payload, and gives its algorithm.
fn call(job: &mut Job, collective: Collective, bytes: usize, root: usize) -> Algorithm {
    let case = Case { root, ..case(job, collective, bytes) };
    job.call(&case).unwrap();
    job.last_algorithm().unwrap()
}

/// A ring broadcast's peers do not depend on its size, so a short one shows that no root makes a
/// connection beyond those of `RING_ROOTS`.
fn assert_other_ring_roots_add_no_peer(ranks: usize) {
    let mut options = Options::modelled(ranks);
    options.algorithm = Some(Algorithm::Ring);
    let mut job = Job::start(&options);
    let mut connections_after = |root| {
        assert_eq!(call(&mut job, Collective::Broadcast, 8, root), Algorithm::Ring);
        job.connections()
    };
    let [_, made] = RING_ROOTS.map(&mut connections_after);
    for root in 0..ranks {
        assert_eq!(connections_after(root), made, "root {root} of {ranks}");
    }
}

#[test]
#[ignore = "takes minutes"]
fn large_groups_connect_each_rank_to_few_peers() {
    for ranks in [255, 256] {
        let mut options = Options::modelled(ranks);
        options.rendezvous = true;
        let mut job = Job::start(&options);
        for collective in COLLECTIVES {
            call(&mut job, collective, 0, 0);
            let mut met = BTreeSet::new();
            for End { bytes, algorithm } in range_ends(&job, collective) {
                let used = call(&mut job, collective, bytes, 0);
                assert_eq!(used, algorithm, "{collective:?} of {bytes} B");
                // Other roots take each algorithm at its least size.
                if met.insert(algorithm.to_string()) && collective == Collective::Broadcast {
                    let is_run =
                        |root: &_| algorithm != Algorithm::Ring || RING_ROOTS.contains(root);
                    for root in (1..ranks).filter(is_run) {
                        call(&mut job, collective, bytes, root);
                    }
                }
            }
        }
        assert_other_ring_roots_add_no_peer(ranks);
        let most = (0..ranks).map(|rank| job.peer_count(rank)).max().unwrap();
        println!("{ranks} ranks: at most {most} peers, {} on rank 0", job.peer_count(0));
        assert!(most as f64 <= 4.0 * (ranks as f64).log2() + 8.0, "{most} peers among {ranks}");
    }
}

#[test]
fn lean_connections_and_closed_control_connections_serve_every_call() {
    let mut options = seeded(40, 5);
    options.nics = 2;
    let mut job = Job::start(&options);
    Call::new(&mut job, Kind::AllToAll, 80_000).check::<u32>(&mut job);
    job.idle(Duration::from_millis(100));
    assert!((0..40).all(|rank| job.sockets(rank) <= 48));
    job.inject(Duration::from_micros(30), Fault::PortDown(7, 1)).unwrap();
    for (kind, elems) in KINDS.into_iter().zip([300_000, 100, 30_000].into_iter().cycle()) {
        Call::new(&mut job, kind, elems).check::<u32>(&mut job);
    }
    job.idle(Duration::from_millis(100));
    job.inject(Duration::ZERO, Fault::Kill(21)).unwrap();
    for result in Call::new(&mut job, Kind::AllToAll, 80_000).run::<u32>(&mut job).drain(..21) {
        assert!(matches!(&result, Err(Error::Lost { rank, .. }) if rank.rank == 21), "{result:?}");
    }
    assert!(job.elapsed() < Duration::from_secs(1), "{:?}", job.elapsed());
}

/// Whichever of the two calls comes first gets the connections that are not lean.
fn assert_idle_peers_cost_little(ranks: usize) {
    // The listener, the control thread's two, the rank's bell, and three for the NIC.
    const OTHER_DESCRIPTORS: usize = 7;
    let tiny = |job: &mut Job| {
        let case = case(job, Collective::AllReduce, 8);
        (0..40).map(|_| job.time(&case).unwrap().time).sum::<Duration>().as_secs_f64() / 40.0
    };
    let mut job = Job::start(&Options::modelled(ranks));
    let before = tiny(&mut job);
    for mut job in [job, Job::start(&Options::modelled(ranks))] {
        assert_eq!(call(&mut job, Collective::AllToAll, ranks << 16, 0), Algorithm::Pairwise);
        job.idle(Duration::from_millis(100));
        let ratio = tiny(&mut job) / before;
        let pinned = (0..ranks).map(|rank| job.fabric().stats(&job.devices(rank)[0]).pinned_bytes);
        // The arrays of the all-to-all are still registered.
        let pinned = pinned.max().unwrap() - 2 * (ranks << 16) as u64;
        let descriptors = OTHER_DESCRIPTORS + (0..ranks).map(|it| job.sockets(it)).max().unwrap();
        println!("{ranks} ranks: {ratio:.3} times as long, {pinned} B, {descriptors} descriptors");
        assert!(ratio <= 1.2 && pinned <= 32 << 20 && descriptors <= 64);
    }
}

#[test]
fn idle_peers_cost_little() {
    assert_idle_peers_cost_little(64);
}

#[test]
#[ignore = "takes a minute"]
fn idle_peers_cost_little_in_a_large_group() {
    assert_idle_peers_cost_little(512);
}

#[test]
#[ignore = "takes gigabytes of memory"]
fn a_tiny_all_to_all_in_a_large_group_needs_few_peers() {
    let mut job = Job::start(&Options::modelled(4096));
    assert_eq!(call(&mut job, Collective::AllToAll, 8 * 4096, 0), Algorithm::Bruck);
    let most = (0..4096).map(|rank| job.peer_count(rank)).max().unwrap();
    println!("at most {most} peers");
    assert!(most <= 64);
}
