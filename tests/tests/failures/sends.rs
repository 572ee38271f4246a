//! When a `send` returns, and what becomes of it if its rank then leaves.

use std::thread;
use std::time::Duration;

use ringspan::{Communicator, Error};
use ringspan_tests::{Rig, exit_rank, on_every_rig, on_processes};

use crate::{assert_mentions, duplicate};

on_every_rig!(eight_short_sends_return_though_the_peer_makes_no_call, short_sends_keep_their_order);
on_processes!(a_first_send_survives_an_exit);

const SHORT: usize = 4096;
/// More than a new socket's receive window, and less than the two ends' buffers together.
const LONG: usize = 1 << 20;

fn message(number: usize, len: usize) -> Vec<u8> {
    Vec::from_iter((number..).take(len).map(|it| it.to_le_bytes()[0]))
}

fn expect(comm: &mut Communicator, from: usize, number: usize, len: usize) {
    let mut got = vec![0; len];
    comm.recv(&mut got, from).unwrap();
    assert!(got == message(number, len), "message {number} from rank {from}");
}

/// The receiver waits in another group until the sends have returned. It takes a few messages at a
/// time, so that every count of unreturned credits comes up.
fn eight_short_sends_return_though_the_peer_makes_no_call(rig: Rig) {
    for job in rig.jobs(&[2]) {
        job.run(|mut gate| {
            for (sender, receiver) in [(0, 1), (1, 0)] {
                let (mut comm, mut sent, mut received) = (duplicate(&mut gate), 0, 0);
                for taken in [1, 2, 3, 8, 1, 5, 7, 3, 8] {
                    while comm.rank() == sender && sent < received + 8 {
                        comm.send(&message(sent, SHORT), receiver).unwrap();
                        sent += 1;
                    }
                    gate.barrier().unwrap();
                    for number in (received..received + taken).filter(|_| gate.rank() == receiver) {
                        expect(&mut comm, sender, number, SHORT);
                    }
                    received += taken;
                    gate.barrier().unwrap();
                }
            }
        });
    }
}

/// There are more senders than a mailbox holds letters on most hosts.
#[test]
fn many_neighbours_send_to_one_that_makes_no_call() {
    Rig::Shm.job(16).run(|mut gate| {
        let mut comm = duplicate(&mut gate);
        for number in (0..8).filter(|_| gate.rank() > 0) {
            comm.send(&message(number + gate.rank(), SHORT), 0).unwrap();
        }
        gate.barrier().unwrap();
        for from in (1..16).filter(|_| gate.rank() == 0) {
            (0..8).for_each(|number| expect(&mut comm, from, number + from, SHORT));
        }
    });
}

/// The first go by the control plane, and the rest by a link that may be faster.
fn short_sends_keep_their_order(rig: Rig) {
    for job in rig.jobs(&[2]) {
        job.run(|mut parent| {
            for long_at in 0..12 {
                let mut comm = duplicate(&mut parent);
                let len =
                    |number| if number == long_at { 50_000 } else { [7, 0, SHORT][number % 3] };
                for number in 0..20 {
                    match comm.rank() {
                        0 => expect(&mut comm, 1, number, len(number)),
                        1 => comm.send(&message(number, len(number)), 0).unwrap(),
                        _ => {}
                    }
                }
            }
        });
    }
}

fn a_first_send_survives_an_exit(rig: Rig) {
    // In a group of this size, ranks 0 and 6 have no connection of any kind yet.
    rig.job(12).run(|mut comm| match comm.rank() {
        6 => {
            (0..8).for_each(|number| comm.send(&message(number, SHORT), 0).unwrap());
            exit_rank();
        }
        0 => {
            thread::sleep(Duration::from_millis(300));
            (0..8).for_each(|number| expect(&mut comm, 6, number, SHORT));
        }
        _ => {}
    });
}

/// The exit resets the socket, since a message of the peer's is unread.
#[test]
fn an_exit_loses_no_send_to_a_late_receiver() {
    Rig::Tcp.job(2).run(|mut comm| {
        if comm.rank() == 0 {
            expect(&mut comm, 1, 0, 5000);
            comm.barrier().unwrap();
            comm.send(&message(1, LONG), 1).unwrap();
            exit_rank();
        }
        (0..2).for_each(|_| comm.send(&message(0, 5000), 0).unwrap());
        comm.barrier().unwrap();
        thread::sleep(Duration::from_millis(300));
        expect(&mut comm, 0, 1, LONG);
    });
}

/// Rank 0 has sent more than its peer's socket takes, and the peer waits for it instead of
/// receiving: in the same group, or in one that rank 0 leaves later. Neither has a timeout.
#[test]
fn a_rank_that_leaves_tells_the_others_before_it_flushes() {
    let in_barriers = [("panic", false), ("panic", true), ("drop", false), ("exit", true)];
    let in_barriers = in_barriers.map(|(how, in_parent)| (how, in_parent, false));
    let in_receives = [("panic", true, true), ("exit", true, true)];
    for (how, in_parent, receives) in in_barriers.into_iter().chain(in_receives) {
        Rig::Tcp.job(2).run(|mut parent| {
            parent.set_timeout(Duration::MAX);
            let mut comm = duplicate(&mut parent);
            if comm.rank() == 1 {
                // This has the link made.
                comm.recv(&mut [0u8], 0).unwrap();
                let group = if in_parent { &mut parent } else { &mut comm };
                let outcome = if receives { group.recv(&mut [0u8], 0) } else { group.barrier() };
                let error = outcome.unwrap_err();
                assert!(matches!(&error, Error::Lost { rank, .. } if rank.rank == 0), "{error}");
                return assert_mentions(&error, &[if how == "exit" { "has ended" } else { how }]);
            }
            let leaver = thread::spawn(move || {
                let (_parent, mut comm) = (parent, comm);
                comm.send(&[0u8], 1).unwrap();
                comm.send(&vec![0u8; LONG], 1).unwrap();
                match how {
                    "panic" => panic!("as planned"),
                    "exit" => exit_rank(),
                    _ => {}
                }
            });
            assert_eq!(leaver.join().is_err(), how == "panic");
        });
    }
}

/// Rank 0 flushes to rank 1, which waits for rank 2, which waits for a message that rank 0 never sent.
#[test]
fn a_receive_fails_at_once_if_a_leaving_rank_has_not_sent_its_message() {
    Rig::Tcp.job(3).run(|mut comm| {
        comm.set_timeout(Duration::MAX);
        if comm.rank() == 0 {
            (1..3).for_each(|peer| comm.send(&[0u8], peer).unwrap());
            comm.send(&vec![0u8; LONG], 1).unwrap();
            exit_rank();
        }
        comm.recv(&mut [0u8], 0).unwrap();
        let error = comm.recv(&mut [0u8], (comm.rank() + 1) % 3).unwrap_err();
        assert!(matches!(&error, Error::Lost { rank, .. } if rank.rank == 0), "{error}");
    });
}
