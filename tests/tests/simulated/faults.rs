//! Failed transfers, disagreements and kills. `Call::run` checks the data of every rank that says
//! `Ok`, and a hang would show as the timeout's ten minutes of virtual time.

use std::time::Duration;

use ringspan::Error;
use ringspan::sim::{Fault, Request};
use ringspan_verbs::Status;
use ringspan_verbs::sim::{Call as Verb, Placed};

use crate::call::{Call, KINDS, Kind};
use crate::job::{Job, seeded};

/// The longest that a failure may take to reach every rank.
const PROMPTLY: Duration = Duration::from_secs(2);

#[test]
fn a_failed_first_transfer_fails_every_rank_of_an_uneven_all_to_all() {
    for (seed, ranks) in (0..12).zip([16, 17, 33].into_iter().cycle()) {
        let mut job = Job::start(&seeded(ranks, seed));
        let call = Call::new(&mut job, Kind::AllToAllV, 30_000);
        if seed >= 3 {
            call.check::<u32>(&mut job);
        }
        let victim = job.random.usize(..ranks);
        let placed = [Placed::Nothing, Placed::Half, Placed::All][job.random.usize(..3)];
        job.fabric().fail_request(&job.devices(victim)[0], 0, Status::REMOTE_ACCESS, placed);
        for result in call.run::<u32>(&mut job) {
            let names_victim = matches!(&result, Err(Error::Link { rank, peer, .. })
                if rank.rank == victim || *peer == Some(victim));
            assert!(names_victim, "rank {victim}'s request failed: {result:?}");
        }
        assert!(job.elapsed() < PROMPTLY, "{:?}", job.elapsed());
    }
}

#[test]
fn a_refused_small_message_fails_the_job_though_its_sender_has_moved_on() {
    let mut options = seeded(8, 0);
    options.fabric.scramble = false;
    let mut job = Job::start(&options);
    let call = Call::new(&mut job, Kind::AllToAllV, 0);
    call.check::<u32>(&mut job);
    job.settle();
    // Rank 2's first message is its count for rank 3, and it does not wait for that to arrive.
    job.fabric().fail_request(&job.devices(2)[0], 0, Status::REMOTE_ACCESS, Placed::Nothing);
    for result in call.run::<u32>(&mut job) {
        let is_named =
            matches!(&result, Err(Error::Link { rank, peer: Some(3), .. }) if rank.rank == 2);
        assert!(is_named, "{result:?}");
    }
    assert!(job.elapsed() < PROMPTLY, "{:?}", job.elapsed());
}

#[test]
fn a_pair_that_disagrees_on_a_count_fails_every_rank() {
    let counts = [(0, 1), (1, 0), (0, 50_000), (50_000, 0), (7, 8), (50_000, 50_001), (3, 50_000)];
    for ranks in [16, 17, 33] {
        for (seed, (sent, expected)) in (0..).zip(counts) {
            let mut job = Job::start(&seeded(ranks, seed));
            let mut call = Call::new(&mut job, Kind::AllToAllV, 3000);
            let from = job.random.usize(..ranks);
            let to = (from + job.random.usize(1..ranks)) % ranks;
            (call.sends[from][to], call.expects[to][from]) = (sent, expected);
            let mut pair = [(from, format!("{sent} u32")), (to, format!("{expected} u32"))];
            pair.sort();
            for result in call.run::<u32>(&mut job) {
                let Err(Error::Disagreement { what: "length", sides, .. }) = result else {
                    panic!("{pair:?} gave {result:?}");
                };
                let mut named = sides.map(|(member, passed)| (member.rank, passed));
                named.sort();
                assert_eq!(named, pair);
            }
            assert!(job.elapsed() < PROMPTLY, "{:?}", job.elapsed());
        }
    }
}

#[test]
fn a_kill_at_any_moment_ends_every_call_and_names_the_rank() {
    let mut interrupted = 0;
    for seed in 0..120 {
        let mut random = fastrand::Rng::with_seed(!seed);
        let ranks =
            if seed % 20 == 0 { [16, 17, 33][random.usize(..3)] } else { random.usize(2..10) };
        let mut job = Job::start(&seeded(ranks, seed));
        let kind = if ranks >= 16 { Kind::AllToAllV } else { KINDS[random.usize(..KINDS.len())] };
        let call = Call::new(&mut job, kind, [10, 3000, 100_000][random.usize(..3)]);
        // Without these calls, the kill comes while the connections are being made.
        let mut span = Duration::from_millis(1);
        for _ in 0..2 * random.u8(..3).min(1) {
            call.check::<u32>(&mut job);
            span = job.elapsed();
        }
        let victim = random.usize(..ranks);
        job.inject(span.mul_f64(random.f64()), Fault::Kill(victim)).unwrap();

        // A rank may have all that it needs from the victim. The barrier is then the one to fail.
        let mut results = call.run::<u32>(&mut job);
        interrupted += usize::from(results[victim].is_err());
        assert!(job.elapsed() < PROMPTLY, "{:?}", job.elapsed());
        job.idle(span);
        let barrier = Call::new(&mut job, Kind::Barrier, 0).run::<u32>(&mut job);
        assert!(job.elapsed() < PROMPTLY, "{:?}", job.elapsed());
        assert!(barrier.iter().all(Result::is_err), "{barrier:?}");
        results.extend(barrier);
        for (_, result) in results.iter().enumerate().filter(|(at, _)| at % ranks != victim) {
            let is_named =
                |error: &Error| matches!(error, Error::Lost { rank, .. } if rank.rank == victim);
            assert!(result.as_ref().err().is_none_or(is_named), "{victim} died: {result:?}");
        }
    }
    assert!(interrupted > 60, "only {interrupted} kills came during the call");
}

#[test]
fn a_rank_or_a_nic_that_does_not_exist_is_no_panic() {
    let mut job = Job::start(&seeded(2, 0));
    for fault in [Fault::Kill(2), Fault::PortDown(0, 1), Fault::Isolate(vec![0, 2])] {
        assert!(matches!(job.inject(Duration::ZERO, fault), Err(Error::Argument { .. })));
    }
    assert!(matches!(job.alloc::<u8>(2, 1), Err(Error::Argument { .. })));
    assert_eq!((job.devices(2).len(), job.peer_count(2), job.stats(2).calls), (0, 0, 0));
}

/// A rank is stopped in a call, or before it, until just before or just after the deadline.
#[test]
fn a_rank_that_resumes_near_the_deadline_gets_nobody_else_blamed() {
    const TIMEOUT: Duration = Duration::from_secs(5);
    for seed in 0..200 {
        let mut options = seeded(5, seed);
        options.timeout = TIMEOUT;
        let mut job = Job::start(&options);
        let calls = [(Kind::AllReduce, 200_000), (Kind::AllReduce, 10), (Kind::Barrier, 0)];
        let (kind, elems) = calls[job.random.usize(..calls.len())];
        let call = Call::new(&mut job, kind, elems);
        call.check::<u32>(&mut job);
        // A rank that has waited for a while asks questions, whose answers it may sleep through.
        let wait_ms = job.random.u64(..3) * 51;
        job.inject(Duration::ZERO, Fault::Stop(4, Duration::from_millis(wait_ms))).unwrap();
        let after = Duration::from_micros(job.random.u64(..=wait_ms * 1000));
        let time = Duration::from_millis(job.random.u64(4900..6200));
        job.inject(after, Fault::Stop(2, time)).unwrap();
        for error in call.run::<u32>(&mut job).into_iter().filter_map(Result::err) {
            assert!(
                matches!(&error, Error::Timeout { rank, .. } if rank.rank == 2),
                "seed {seed}: {error}"
            );
        }
    }
}

#[test]
fn a_queue_pair_that_cannot_be_destroyed_writes_nothing_after_its_call() {
    for seed in 0..10 {
        let mut options = seeded(2, seed);
        options.audit = true;
        let mut job = Job::start(&options);
        let mut arrays = [0, 1].map(|rank| job.alloc::<u8>(rank, 1 << 20).unwrap());
        let mut broadcast =
            |job: &mut Job| job.run(arrays.iter_mut().map(|it| Request::broadcast(it, 0)));
        assert_eq!(broadcast(&mut job), [Ok(()), Ok(())]);
        for call in [Verb::ModifyQp, Verb::DestroyQp] {
            job.fabric().fail_call(&job.devices(1)[0], call, 0, libc::EBUSY);
        }
        // The root has its grants, and fills them only when rank 1 has given up.
        job.inject(Duration::from_nanos(100), Fault::Stop(0, Duration::from_secs(700))).unwrap();
        assert!(broadcast(&mut job)[1].is_err());
        let late =
            Vec::from_iter(job.violations().into_iter().filter(|it| it.contains("after its call")));
        assert_eq!(late, [""; 0], "seed {seed}");
    }
}
