//! Who goes on after a failure, and how soon.

use std::time::Duration;

use ringspan::sim::Fault;
use ringspan::{Error, Result};

use crate::call::{Call, Kind};
use crate::job::{Job, seeded};

const AT_ONCE: Duration = Duration::ZERO;

/// Lets the faults fail a call, shrinks, and proves that whoever has gone on can work.
fn shrink_after(job: &mut Job, faults: impl IntoIterator<Item = Fault>) -> Vec<Result<Vec<usize>>> {
    Call::new(job, Kind::AllReduce, 50_000).check::<u32>(job);
    faults.into_iter().for_each(|fault| job.inject(AT_ONCE, fault).unwrap());
    job.idle(Duration::from_micros(1));
    assert!(Call::new(job, Kind::AllReduce, 50_000).run::<u32>(job).iter().all(Result::is_err));
    let results = job.shrink();
    results.into_iter().map(|result| result.map(|lineage| lineage.old_ranks)).collect()
}

fn assert_goes_on(job: &mut Job, results: &[Result<Vec<usize>>], members: &[usize]) {
    for rank in members {
        assert_eq!(results[*rank].as_deref(), Ok(members), "rank {rank}");
    }
    Call::new(job, Kind::AllReduce, 50_000).check::<u32>(job);
}

#[test]
fn any_number_of_survivors_of_witnessed_kills_go_on_at_once() {
    let cases = [
        (2, vec![1]),
        (8, vec![7]),
        (9, vec![3, 8]),
        (24, (0..8).collect()),
        (300, (1..300).collect()),
    ];
    for (ranks, members) in cases {
        let mut job = Job::start(&seeded(ranks, 1));
        let kills = (0..ranks).filter(|rank| !members.contains(rank)).map(Fault::Kill);
        let results = shrink_after(&mut job, kills);
        assert!(job.elapsed() < Duration::from_secs(1), "{:?}", job.elapsed());
        assert_goes_on(&mut job, &results, &members);
    }
}

/// The two that are not its neighbours could as well have gone on without it.
#[test]
fn deaths_that_nobody_has_witnessed_count_against_a_majority() {
    let mut job = Job::start(&seeded(9, 1));
    (1..9).for_each(|rank| job.inject(AT_ONCE, Fault::Kill(rank)).unwrap());
    job.idle(Duration::from_micros(1));
    let results = job.shrink();
    assert!(
        matches!(results[0], Err(Error::NoMajority { present: 1, running: 3, .. })),
        "{results:?}"
    );
}

#[test]
fn only_the_larger_side_of_a_partition_goes_on() {
    let mut job = Job::start(&seeded(7, 2));
    let results = shrink_after(&mut job, [Fault::Isolate(vec![0, 2, 5])]);
    assert_goes_on(&mut job, &results, &[1, 3, 4, 6]);
    for rank in [0, 2, 5] {
        assert!(matches!(results[rank], Err(Error::NoMajority { .. })), "{:?}", results[rank]);
    }
}

#[test]
fn neither_half_of_an_even_partition_goes_on() {
    for (ranks, side) in [(2, vec![1]), (6, vec![0, 1, 2])] {
        let mut job = Job::start(&seeded(ranks, 3));
        for result in shrink_after(&mut job, [Fault::Isolate(side)]) {
            assert!(matches!(result, Err(Error::NoMajority { .. })), "{result:?}");
        }
    }
}

#[test]
fn a_rank_that_wakes_too_late_is_told_though_its_neighbours_have_died() {
    for seed in 0..20 {
        let mut options = seeded(12, seed);
        options.timeout = Duration::from_secs(30);
        let mut job = Job::start(&options);
        Call::new(&mut job, Kind::Barrier, 0).check::<u32>(&mut job);
        job.inject(AT_ONCE, Fault::Stop(0, Duration::from_secs(100))).unwrap();
        (1..10).for_each(|rank| job.inject(AT_ONCE, Fault::Kill(rank)).unwrap());
        job.idle(Duration::from_micros(1));
        let results = job.shrink();
        assert!(matches!(results[0], Err(Error::Excluded { .. })), "{:?}", results[0]);
        assert_eq!(job.hosts(), [10, 11]);
    }
}

#[test]
fn a_host_that_was_paused_does_not_take_its_reset_connections_for_exits() {
    let mut job = Job::start(&seeded(3, 6));
    let results = shrink_after(&mut job, [Fault::Pause(0, Duration::from_secs(100))]);
    assert_eq!(results, vec![Ok(vec![0, 1, 2]); 3], "it is back before the others shrink");

    Call::new(&mut job, Kind::Barrier, 0).check::<u32>(&mut job);
    job.inject(AT_ONCE, Fault::Pause(0, Duration::from_secs(100))).unwrap();
    job.idle(Duration::from_micros(1));
    let results = job.shrink();
    assert!(matches!(results[0], Err(Error::Excluded { .. })), "{:?}", results[0]);
    assert_eq!(job.hosts(), [1, 2]);
}

#[test]
fn a_group_shrinks_onto_the_port_that_is_left() {
    for nic in [0, 1] {
        let mut options = seeded(4, 4);
        options.nics = 2;
        let mut job = Job::start(&options);
        let results = shrink_after(&mut job, [Fault::PortDown(2, nic), Fault::Kill(3)]);
        assert_goes_on(&mut job, &results, &[0, 1, 2]);
    }
}

#[test]
fn a_rank_without_a_port_stays_out_so_that_the_rest_can_go_on() {
    let mut job = Job::start(&seeded(2, 5));
    let results = shrink_after(&mut job, [Fault::PortDown(0, 0)]);
    assert!(results[0].as_ref().is_err_and(|error| error.to_string().contains("is down")));
    assert_goes_on(&mut job, &results, &[1]);
}
