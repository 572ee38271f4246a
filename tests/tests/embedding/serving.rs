//! Messages of unknown length from any peer, and failures that an idle rank hears of.

use std::time::{Duration, Instant};

use ringspan::{Communicator, Error, Waiting};
use ringspan_tests::{Rig, assert_same, on_every_rig, on_processes, pattern, signal_self};

use crate::{PATIENCE, on_threads};

on_every_rig!(a_server_finds_every_message);
on_processes!(an_idle_rank_hears_of_a_kill);

fn a_server_finds_every_message(rig: Rig) {
    for job in rig.jobs(&[3]) {
        job.run(|mut comm| {
            // The first message to the server is a long one from one client, and a short one from the next.
            let lengths = |rank: usize| {
                [100_000, 5, 0, 4096, 4097, 1].into_iter().cycle().skip(rank % 3 / 2).take(12)
            };
            let message = |rank: usize, len: usize| pattern::<u8>((rank + len) as u64, len);
            if comm.rank() == 1 {
                assert_eq!(comm.probe(None, Duration::from_millis(10)), Ok(None));
            }
            comm.barrier().unwrap();
            if comm.rank() != 1 {
                lengths(comm.rank())
                    .for_each(|len| comm.send(&message(comm.rank(), len), 1).unwrap());
                return comm.barrier().unwrap();
            }
            let mut expected = Vec::from_iter((0..comm.size()).map(lengths));
            let mut room = vec![0u8; 100_001];
            for nth in 0..12 * (comm.size() - 1) {
                let waiting @ Waiting { rank, bytes } =
                    comm.probe(None, PATIENCE).unwrap().unwrap();
                assert_eq!(Some(bytes), expected[rank].next());
                assert_eq!(
                    comm.probe(Some(rank).filter(|_| nth % 3 == 0), Duration::ZERO),
                    Ok(Some(waiting))
                );
                match nth % 2 {
                    0 => comm.recv(&mut room[..bytes], rank).unwrap(),
                    _ => assert_eq!(comm.recv_up_to(&mut room, rank), Ok(bytes)),
                }
                assert_same(&room[..bytes], &message(rank, bytes), "a request");
            }
            assert_eq!(comm.probe(None, Duration::from_millis(10)), Ok(None));
            comm.barrier().unwrap();
        });
    }
}

fn an_idle_rank_hears_of_a_kill(rig: Rig) {
    rig.job(3).victim(1).run(|mut comm| {
        assert_eq!(comm.check(), Ok(()));
        comm.barrier().unwrap();
        let error = match comm.rank() {
            0 => await_failure(&mut comm),
            1 => {
                [0, 2].into_iter().for_each(|ready| comm.recv(&mut [0u8; 0], ready).unwrap());
                return signal_self(libc::SIGKILL);
            }
            _ => comm.send(&[0u8; 0], 1).and_then(|()| comm.probe(None, PATIENCE)).unwrap_err(),
        };
        assert!(matches!(&error, Error::Lost { rank, .. } if rank.rank == 1), "{error}");
        assert_eq!(comm.barrier(), Err(error));
        let mut rest = comm.shrink().unwrap();
        rest.barrier().unwrap();
        assert_eq!(rest.size(), 2);
    });
}

fn await_failure(comm: &mut Communicator) -> Error {
    let began = Instant::now();
    let mut outcome = comm.send(&[0u8; 0], 1);
    while outcome.is_ok() && began.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(1));
        outcome = comm.check();
    }
    outcome.unwrap_err()
}

#[test]
fn a_rank_that_is_no_neighbour_of_the_dead_one_hears_too() {
    for victim in [5, 6, 7] {
        let mut ranks = Communicator::local(16).unwrap();
        let comm = ranks.remove(victim);
        let panicked = std::thread::spawn(move || {
            let _comm = comm;
            std::panic::resume_unwind(Box::new(()));
        });
        panicked.join().unwrap_err();
        let error = ranks[0].probe(None, PATIENCE).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("probe: rank {victim} ("))
                && error.ends_with("it has panicked"),
            "{error}"
        );
    }
}

#[test]
fn a_client_that_leaves_is_no_failure_unless_the_wait_has_no_end() {
    let mut ranks = Communicator::local(2).unwrap();
    ranks.pop().unwrap().send(&[7u16; 3], 0).unwrap();
    let server = &mut ranks[0];
    assert_eq!(server.probe(None, Duration::MAX), Ok(Some(Waiting { rank: 1, bytes: 6 })));
    for refused in [
        server.recv_up_to(&mut [0u16; 2], 1),
        server.recv_up_to(&mut [0u32; 9], 1),
        server.recv_up_to(&mut [0u8], 0),
    ] {
        assert!(matches!(refused, Err(Error::Argument { .. })), "{refused:?}");
    }
    assert_eq!(server.recv_up_to(&mut [0u16; 9], 1), Ok(3));
    assert_eq!(
        (server.probe(Some(1), Duration::from_millis(50)), server.check()),
        (Ok(None), Ok(()))
    );
    assert!(matches!(server.probe(None, Duration::MAX), Err(Error::Lost { .. })));
}

/// Ranks 3 and 6 are no neighbours of rank 0.
#[test]
fn a_server_hears_of_far_clients_when_its_neighbours_have_left() {
    let far_clients = || {
        let mut ranks = Communicator::local(9).unwrap();
        assert_eq!(ranks[0].check(), Ok(()));
        let (sixth, third) = (ranks.remove(6), ranks.remove(3));
        (ranks.into_iter().next().unwrap(), third, sixth)
    };
    let (mut server, third, mut sixth) = far_clients();
    drop(third);
    assert!(matches!(server.probe(Some(3), Duration::MAX), Err(Error::Lost { .. })));
    assert_eq!((server.check(), sixth.check()), (Ok(()), Ok(())));
    drop(sixth);
    assert!(matches!(server.probe(None, Duration::MAX), Err(Error::Lost { .. })));
    assert_eq!(server.check(), Ok(()));

    let (mut server, mut third, mut sixth) = far_clients();
    for rank in [&mut server, &mut third, &mut sixth] {
        assert_eq!(rank.probe(None, Duration::from_millis(300)), Ok(None));
    }
    let dying = std::thread::spawn(move || panic!("{sixth:?} dies"));
    assert!(dying.join().is_err());
    let error = server.probe(None, PATIENCE).unwrap_err();
    assert!(matches!(&error, Error::Lost { rank, .. } if rank.rank == 6), "{error}");
}

#[test]
fn senders_take_turns() {
    let mut ranks = Communicator::local(4).unwrap();
    for client in &mut ranks[1..] {
        (0..3).for_each(|_| client.send(&[0u8], 0).unwrap());
    }
    let serve = |_| {
        let rank = ranks[0].probe(None, PATIENCE).unwrap().unwrap().rank;
        ranks[0].recv(&mut [0u8], rank).map(|()| rank).unwrap()
    };
    assert_eq!(Vec::from_iter((0..9).map(serve)), [1, 2, 3].repeat(3));
}

#[test]
fn a_receive_of_unknown_length_times_out_as_any_does_and_a_probe_can_be_aborted() {
    let mut ranks = Communicator::local(2).unwrap();
    ranks[0].set_timeout(Duration::from_millis(100));
    let error = ranks[0].recv_up_to(&mut [0u8], 1).unwrap_err().to_string();
    assert!(
        error.starts_with("recv #1: no progress") && error.contains("has not made the call"),
        "{error}"
    );

    for size in [1, 2] {
        on_threads(size, |mut comm| {
            let abort = comm.abort_handle();
            std::thread::spawn(move || abort.abort());
            assert!(matches!(comm.probe(None, PATIENCE), Err(Error::Aborted { .. })));
        });
    }
}

#[test]
fn a_rank_that_is_alone_does_not_wait_for_ever() {
    let mut comm = Communicator::local(1).unwrap().remove(0);
    let error = comm.probe(None, Duration::MAX).unwrap_err();
    assert_eq!(error.to_string(), "probe: the group has no other rank to wait for");
    comm.barrier().unwrap();
    assert_eq!(comm.last_call(), 1);
}
