//! Going on after a failure: `shrink`, the abort handle, and what is left for a bug report.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ringspan::{Communicator, Error, Op, Outcome};
use ringspan_tests::{
    Array, Checker, Kind, Move, Reduce, Rig, on_every_rig, on_processes, signal_self,
};

use crate::departures::{deadline, reduce_until_error};
use crate::{assert_mentions, duplicate};

on_processes!(the_survivors_of_a_kill_go_on, a_late_rank_is_left_out_and_told_so);
on_every_rig!(a_group_shrinks_again_and_again, an_abort_ends_a_blocked_call_on_every_rank);

fn assert_works(comm: &mut Communicator) {
    let mut checker = Checker::new(comm);
    checker.reduces::<u32>(Reduce::All, Op::Sum, 100_000);
    checker.moves::<u8>(Move::AllGather, 100);
}

fn the_survivors_of_a_kill_go_on(rig: Rig) {
    for (size, victim) in [(2, 0), (5, 0), (4, 2)] {
        rig.job(size).victim(victim).run(|mut comm| {
            let mut data = Array::new(&comm, Kind::Buffer, 0, &vec![0u32; 200_000], false);
            comm.barrier().unwrap();
            if comm.rank() == victim {
                comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
                thread::spawn(|| {
                    thread::sleep(Duration::from_millis(10));
                    signal_self(libc::SIGKILL);
                });
            }
            let error = reduce_until_error(&mut comm, data.as_mut());
            let mut survivors = comm.shrink().unwrap();

            let lineage = survivors.lineage().unwrap().clone();
            assert_eq!(lineage.old_ranks, Vec::from_iter((0..size).filter(|it| *it != victim)));
            assert_eq!(lineage.old_ranks[survivors.rank()], comm.rank());
            let mut last_call = [comm.last_call()];
            survivors.all_reduce_in_place(&mut last_call, Op::Min).unwrap();
            assert_eq!(lineage.last_call, last_call[0]);
            assert_eq!(comm.barrier(), Err(error));
            assert!(matches!(comm.shrink(), Err(Error::Argument { .. })));

            // A buffer outlives the communicator that made it.
            drop(comm);
            data.as_mut().fill(1);
            survivors.all_reduce_in_place(&mut data, Op::Sum).unwrap();
            data.check(&vec![u32::try_from(size - 1).unwrap(); 200_000], "the survivors' sum");
            assert_works(&mut duplicate(&mut survivors));
        });
    }
}

fn a_late_rank_is_left_out_and_told_so(rig: Rig) {
    rig.job(3).run(|mut parent| {
        let mut comm = duplicate(&mut parent);
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            parent.barrier().unwrap();
            assert!(matches!(comm.barrier(), Err(Error::Timeout { .. })));
            let outcome = comm.shrink();
            assert!(matches!(outcome, Err(Error::Excluded { .. })), "{outcome:?}");
            return parent.barrier().unwrap();
        }
        comm.set_timeout(deadline());
        assert!(matches!(comm.barrier(), Err(Error::Timeout { .. })));
        // The rank that has had its time is not given it again.
        comm.set_timeout(Duration::MAX);
        let mut survivors = comm.shrink().unwrap();
        assert_eq!(survivors.lineage().unwrap().old_ranks, [1, 2]);
        parent.barrier().unwrap();
        assert_works(&mut survivors);
        parent.barrier().unwrap();
    });
}

/// Each group leaves messages unread that its successor would take for its own, since both number
/// their calls from 1.
fn a_group_shrinks_again_and_again(rig: Rig) {
    for job in rig.jobs(&[1, 3]) {
        job.run(|mut comm| {
            let (rank, size) = (comm.rank(), comm.size());
            let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
            for round in 0..6 {
                let mut got = [0];
                comm.send_recv(&[round], next, &mut got, previous).unwrap();
                assert_eq!(got, [round]);
                if size > 1 {
                    comm.send_recv(&[round], previous, &mut got, next).unwrap();
                    let _unread = comm.send(&[99], next);
                }
                // The others may be in this barrier when rank 0 starts the next shrink.
                if round % 2 == 1 && rank > 0 {
                    let error = comm.barrier().unwrap_err();
                    assert!(matches!(error, Error::Aborted { .. }), "{error}");
                    assert_mentions(&error, &["barrier #1", "has called shrink"]);
                }
                comm = comm.shrink().unwrap();
                assert_eq!((comm.rank(), comm.size()), (rank, size));
            }
            assert_works(&mut comm);
        });
    }
}

fn an_abort_ends_a_blocked_call_on_every_rank(rig: Rig) {
    for job in rig.jobs(&[3]) {
        job.run(|mut comm| {
            let (handle, rank) = (comm.abort_handle(), comm.rank());
            comm.set_timeout(Duration::MAX);
            comm.barrier().unwrap();
            // Nobody sends to rank 1, and the others wait for it.
            let error = thread::scope(|scope| match rank {
                1 => {
                    scope.spawn(|| {
                        thread::sleep(Duration::from_millis(100));
                        handle.abort();
                    });
                    comm.recv(&mut [0u8], 0).unwrap_err()
                }
                _ => comm.all_reduce_in_place(&mut vec![0u32; 100_000], Op::Sum).unwrap_err(),
            });
            assert!(matches!(&error, Error::Aborted { rank, .. } if rank.rank == 1), "{error}");
            let mut again = comm.shrink().unwrap();
            handle.abort();
            assert_works(&mut again);
        });
    }
}

#[test]
fn an_abort_between_calls_fails_the_next() {
    for size in [1, 2] {
        Rig::Shm.job(size).run(|mut comm| {
            if comm.rank() == 0 {
                comm.abort_handle().abort();
            }
            assert!(matches!(comm.barrier(), Err(Error::Aborted { .. })));
        });
    }
}

#[test]
fn an_abort_ends_a_shrink_that_waits() {
    Rig::Shm.job(2).run(|mut parent| {
        let mut comm = duplicate(&mut parent);
        if comm.rank() == 0 {
            let handle = comm.abort_handle();
            // One that comes before the shrink only fails the group that is about to end.
            let (running, ended) = mpsc::channel::<()>();
            thread::spawn(move || {
                while ended.recv_timeout(Duration::from_millis(50))
                    == Err(RecvTimeoutError::Timeout)
                {
                    handle.abort();
                }
            });
            assert_mentions(&comm.shrink().unwrap_err(), &["shrink: rank 0", "aborted"]);
            drop(running);
        }
        parent.barrier().unwrap();
        if comm.rank() == 1 {
            assert_eq!(comm.shrink().unwrap().lineage().unwrap().old_ranks, [1]);
        }
    });
}

#[test]
fn a_rank_that_panics_is_named() {
    Rig::Shm.job(2).run(|mut comm| {
        if comm.rank() == 0 {
            let doomed = thread::spawn(move || {
                comm.barrier().unwrap();
                panic!("as planned");
            });
            return assert!(doomed.join().is_err());
        }
        comm.barrier().unwrap();
        assert_mentions(&comm.barrier().unwrap_err(), &["rank 0", "has panicked"]);
    });
}

#[test]
fn recent_calls_say_what_led_to_a_failure() {
    Rig::Shm.job(2).run(|mut comm| {
        let peer = 1 - comm.rank();
        (0..40).for_each(|_| comm.barrier().unwrap());
        comm.broadcast(&mut [0u8; 3], 1).unwrap();
        comm.send_recv(&[0u16; 2], peer, &mut [0u16; 2], peer).unwrap();
        comm.broadcast(&mut [0u8], 7).unwrap_err();
        comm.all_reduce_in_place(&mut vec![0f64; 5 + peer], Op::Max).unwrap_err();

        let calls = comm.recent_calls();
        let lines = Vec::from_iter(calls.iter().map(ToString::to_string));
        assert_eq!((lines.len(), &*lines[0]), (32, "barrier #13 completed"));
        let last = [
            "broadcast #41 (3 u8, root 1) completed".to_owned(),
            format!("send_recv #1 (2 u16, peer {peer}) completed"),
            "broadcast #42 refused".to_owned(),
            format!("all_reduce #43 ({} f64, Max) failed", 5 + peer),
        ];
        assert_eq!(lines[28..], last);
        assert_eq!((calls[31].outcome, comm.last_call()), (Outcome::Failed, 41));
    });
}
