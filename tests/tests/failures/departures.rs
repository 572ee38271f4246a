//! Ranks that die, stop, come late or leave early.

use std::thread;
use std::time::Duration;

use ringspan::{Communicator, Error, Op};
use ringspan_tests::{
    Array, Checker, Kind, Move, Rig, exit_rank, is_emulated, on_processes, signal_self,
};

use crate::{assert_mentions, duplicate};

on_processes!(
    a_killed_rank_is_named,
    a_rank_that_leaves_without_the_call_is_named,
    a_late_rank_is_named,
    a_stopped_rank_is_named,
    a_rank_that_finishes_first_harms_nobody,
);

/// Short, but well above what a busy machine does to a healthy rank.
pub(crate) fn deadline() -> Duration {
    Duration::from_millis(if is_emulated() { 3000 } else { 1500 })
}

pub(crate) fn reduce_until_error(comm: &mut Communicator, data: &mut [u32]) -> Error {
    std::iter::repeat_with(|| comm.all_reduce_in_place(data, Op::Sum))
        .find_map(Result::err)
        .unwrap()
}

fn a_killed_rank_is_named(rig: Rig) {
    for (size, victim, kind) in [(4, 2, Kind::Heap), (3, 0, Kind::Buffer)] {
        rig.job(size).victim(victim).run(|mut comm| {
            let mut data = Array::new(&comm, kind, 0, &vec![1u32; 1 << 20], false);
            comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
            comm.barrier().unwrap();
            if comm.rank() == victim {
                // Once this call has returned, every rank is past the ones above.
                comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
                thread::spawn(|| {
                    thread::sleep(Duration::from_millis(20));
                    signal_self(libc::SIGKILL);
                });
            }
            let error = reduce_until_error(&mut comm, data.as_mut());
            let Error::Lost { rank, .. } = &error else { panic!("{error}") };
            assert_eq!((rank.rank, rank.pid), (victim, comm.summary().members[victim].pid));

            // No transfer may outlive the call that failed.
            data.as_mut().fill(7);
            assert_eq!(comm.barrier(), Err(error));
            thread::sleep(Duration::from_millis(50));
            data.check(&vec![7; 1 << 20], "the buffer of a failed call");
        });
    }
}

fn a_rank_that_leaves_without_the_call_is_named(rig: Rig) {
    rig.job(3).run(|mut comm| {
        if comm.rank() != 1 {
            let error = comm.all_reduce_in_place(&mut [0u8], Op::Sum).unwrap_err();
            assert!(matches!(&error, Error::Lost { rank, .. } if rank.rank == 1), "{error}");
        }
    });
}

fn a_late_rank_is_named(rig: Rig) {
    rig.job(4).run(|mut parent| {
        let mut comm = duplicate(&mut parent);
        comm.barrier().unwrap();
        if comm.rank() != 2 {
            comm.set_timeout(deadline());
            let error = comm.all_reduce_in_place(&mut vec![0u32; 300_000], Op::Sum).unwrap_err();
            let Error::Timeout { rank, after, .. } = &error else { panic!("{error}") };
            assert_eq!((rank.rank, *after), (2, deadline()), "{error}");
            assert_mentions(&error, &["all_reduce #2", "has not made the call"]);
        }
        parent.barrier().unwrap();
        let outcome = comm.barrier();
        assert!(matches!(&outcome, Err(Error::Timeout { rank, .. }) if rank.rank == 2));
    });
}

fn a_stopped_rank_is_named(rig: Rig) {
    for victim in [0, 3] {
        rig.job(4).victim(victim).run(|mut comm| {
            let mut data = vec![0u32; 100_000];
            comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
            comm.set_timeout(deadline());
            if comm.rank() == victim {
                comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
                signal_self(libc::SIGSTOP);
            }
            let error = reduce_until_error(&mut comm, &mut data);
            assert!(
                matches!(&error, Error::Timeout { rank, .. } if rank.rank == victim),
                "{error}"
            );
            assert_mentions(&error, &["does not answer"]);
        });
    }
}

fn a_rank_that_finishes_first_harms_nobody(rig: Rig) {
    for (drops, len) in [(true, 1), (true, 200_000), (false, 1), (false, 200_000)] {
        rig.job(3).run(|mut comm| {
            Checker::new(&mut comm).moves::<u32>(Move::AllGather, len);
            // Rank 0 may be gone before its message is asked for, and is not missed afterwards.
            let mut data = vec![0u32; len];
            if comm.rank() == 0 {
                comm.send(&vec![5u32; len], 1).unwrap();
                if drops {
                    drop(comm);
                }
                exit_rank();
            } else if comm.rank() == 1 {
                thread::sleep(Duration::from_millis(200));
                comm.recv(&mut data, 0).unwrap();
                comm.send(&data, 2).unwrap();
            } else {
                comm.recv(&mut data, 1).unwrap();
            }
            assert!(data.iter().all(|element| *element == 5));
        });
    }
}

#[test]
fn a_drop_waits_until_tcp_has_sent_everything() {
    // More than a new socket's receive window, and less than the two ends' buffers together.
    const LEN: usize = 1 << 20;
    Rig::Tcp.job(2).run(|mut parent| {
        let mut comm = duplicate(&mut parent);
        let clock = || std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros();
        let time = if comm.rank() == 0 {
            comm.send(&vec![5u8; LEN], 1).unwrap();
            drop(comm);
            clock()
        } else {
            thread::sleep(Duration::from_millis(300));
            let (mut data, start) = (vec![0u8; LEN], clock());
            comm.recv(&mut data, 0).unwrap();
            assert!(data.iter().all(|byte| *byte == 5));
            start
        };
        let mut times = [0; 2];
        parent.all_gather(&[time], &mut times).unwrap();
        assert!(times[0] >= times[1], "the sender was gone before the receiver began");
    });
}
