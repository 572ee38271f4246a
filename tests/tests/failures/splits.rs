//! A `split` fails as any call does: on every rank, at once, and with the cause.

use std::thread;
use std::time::Duration;

use ringspan::{Error, Op};
use ringspan_tests::{Rig, is_emulated, on_every_rig, on_processes, seed, signal_self};

use crate::{assert_mentions, duplicate};

on_processes!(a_kill_in_a_loop_of_splits_ends_it_and_the_survivors_go_on);
on_every_rig!(an_abort_ends_a_split);

/// With no timeout, a rank that is not told of the kill never ends.
fn a_kill_in_a_loop_of_splits_ends_it_and_the_survivors_go_on(rig: Rig) {
    let mut random = fastrand::Rng::with_seed(seed());
    for victim in (0..3).cycle().take(if is_emulated() { 3 } else { 12 }) {
        let delay = Duration::from_micros(random.u64(..20_000));
        rig.job(3).victim(victim).run(|mut comm| {
            comm.set_timeout(Duration::MAX);
            if comm.rank() == victim {
                thread::spawn(move || {
                    thread::sleep(delay);
                    signal_self(libc::SIGKILL);
                });
            }
            let error = std::iter::repeat_with(|| comm.split(Some(0), 0)).find_map(Result::err);
            let error = error.unwrap();
            let is_named = matches!(&error, Error::Lost { rank, .. } if rank.rank == victim);
            assert!(is_named, "{error}");
            assert_mentions(&error, &["split #"]);
            let (mut survivors, mut count) = (comm.shrink().unwrap(), [1]);
            survivors.all_reduce_in_place(&mut count, Op::Sum).unwrap();
            assert_eq!(count, [2]);
        });
    }
}

fn an_abort_ends_a_split(rig: Rig) {
    for job in rig.jobs(&[3]) {
        job.run(|mut parent| {
            let mut comm = duplicate(&mut parent);
            comm.set_timeout(Duration::MAX);
            if comm.rank() == 1 {
                let handle = comm.abort_handle();
                thread::spawn(move || {
                    thread::sleep(Duration::from_millis(100));
                    handle.abort();
                });
            }
            // Rank 0 never comes.
            if comm.rank() > 0 {
                let error = comm.split(Some(0), 0).unwrap_err();
                assert!(matches!(error, Error::Aborted { .. }), "{error}");
                assert_mentions(&error, &["split #1"]);
            }
            parent.barrier().unwrap();
        });
    }
}

/// The gather has the length of a split's own.
#[test]
fn a_split_does_not_pair_with_a_gather() {
    Rig::Shm.job(2).run(|mut comm| {
        let error = match comm.rank() {
            0 => comm.split(Some(0), 0).unwrap_err(),
            _ => comm.all_gather(&[[0u8; 32]], &mut [[0; 32]; 2]).unwrap_err(),
        };
        assert_mentions(
            &error,
            &["disagree on the collective", "passed split", "passed all_gather"],
        );
    });
}
