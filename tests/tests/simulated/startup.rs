//! The rendezvous in virtual time, and replay from a seed.

use std::time::Duration;

use ringspan_proto::PeerInfo;
use ringspan_proto::control::sim::{Network, Outage};
use ringspan_proto::control::{Cause, Event, Failure, Handle, Identity};
use ringspan_proto::limits::WIRE_VERSION;

use crate::call::{Call, Kind};
use crate::job::{Job, seeded};

#[test]
fn sixty_four_ranks_meet_and_reduce_and_a_seed_replays() {
    let history = |seed| {
        let mut job = Job::start(&seeded(64, seed));
        let mut times = vec![job.now()];
        for elems in [2, 5000, 100_000] {
            Call::new(&mut job, Kind::AllReduce, elems).check::<u32>(&mut job);
            times.push(job.elapsed());
        }
        (job.fabric().trace_digest(), times)
    };
    let (first, again, other) = (history(1), history(1), history(2));
    assert!(first.1[0] > Duration::ZERO, "the rendezvous takes time");
    assert_eq!(first, again);
    assert!(first.0 != other.0 && first.1 != other.1, "{first:?} and {other:?}");
}

const TIMEOUT: Duration = Duration::from_secs(5);

fn identity(rank: u32, size: u32) -> Identity {
    Identity::new(rank, size, b"secret", PeerInfo::new(None, Ok(1)), TIMEOUT)
}

/// Starts `present` ranks of `size`, and gives the cause for which each of them gave up.
fn failed_start(seed: u64, present: u32, size: u32, adjust: impl Fn(&mut Identity)) -> Vec<Cause> {
    let mut network = Network::new(seed, Duration::from_micros(100));
    for rank in 0..present {
        let mut identity = identity(rank, size);
        adjust(&mut identity);
        network.add(identity, None);
    }
    network.advance(Duration::from_secs(60));
    let cause = |rank| match network.poll_event(rank as usize, Handle::FIRST) {
        Some(Event::Failed(Failure { cause, .. })) => cause,
        event => panic!("seed {seed}: rank {rank} has {event:?}"),
    };
    (0..present).map(cause).collect()
}

#[test]
fn ranks_of_different_wire_versions_refuse_each_other_and_name_both() {
    for (seed, size) in (0..40).zip([2, 3, 9, 20].into_iter().cycle()) {
        let odd = fastrand::Rng::with_seed(seed).u32(..size);
        let adjust = |it: &mut Identity| it.version += 76 * u32::from(it.rank == odd);
        for cause in failed_start(seed, size, size, adjust) {
            let names = |version| matches!(&cause, Cause::Startup(it) if it.contains(&format!("version {version}")));
            assert!(names(WIRE_VERSION) && names(WIRE_VERSION + 76), "seed {seed}: {cause:?}");
        }
    }
}

#[test]
fn every_rank_learns_which_ones_never_came() {
    for seed in 0..20 {
        for cause in failed_start(seed, 18, 20, |_| {}) {
            assert_eq!(cause, Cause::Missing { ranks: vec![18, 19], count: 2 }, "seed {seed}");
        }
    }
}

/// Rank 5 has rank 1 as its parent, and comes after rank 4. It reaches rank 0 all the time.
#[test]
fn a_rank_that_joins_waits_out_an_outage_of_those_that_it_must_dial() {
    for (host, outage) in [(1, Outage::Drop), (1, Outage::NoRoute), (4, Outage::NoRoute)] {
        let mut network = Network::new(1, Duration::from_micros(100));
        for rank in 0..6 {
            if rank == 5 {
                network.cut(outage, &[host], network.now() + Duration::from_secs(29));
            }
            network.add(Identity { timeout: Duration::from_secs(60), ..identity(rank, 6) }, None);
            network.advance(network.now() + Duration::from_secs(1));
        }
        network.advance(Duration::from_secs(60));
        for rank in 0..6 {
            let event = network.poll_event(rank, Handle::FIRST);
            assert!(matches!(event, Some(Event::Started { .. })), "rank {rank} has {event:?}");
        }
    }
}

#[test]
fn the_start_up_waits_for_as_long_as_ranks_keep_coming() {
    let mut network = Network::new(1, Duration::from_micros(100));
    for rank in 0..8 {
        network.add(identity(rank, 8), None);
        network.advance(network.now() + TIMEOUT * 3 / 4);
    }
    for rank in 0..8 {
        let event = network.poll_event(rank, Handle::FIRST);
        assert!(matches!(event, Some(Event::Started { .. })), "rank {rank} has {event:?}");
    }
}
