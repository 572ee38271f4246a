//! One-sided access.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fastrand::Rng;
use ringspan::{Access, Communicator, Error, Window};
use ringspan_tests::{
    Rig, assert_same, is_emulated, on_every_rig, on_processes, pattern, seed, signal_self,
};
use ringspan_verbs::Status;
use ringspan_verbs::sim::Placed;

use crate::on_threads;

on_every_rig!(ranks_read_and_write_any_range, no_write_lands_after_a_revocation);
on_processes!(an_owner_that_is_killed_is_named_and_the_others_go_on);

fn expose(comm: &mut Communicator, content: &[u32], access: Access) -> Window<u32> {
    let mut buffer = comm.alloc(content.len()).unwrap();
    buffer.copy_from_slice(content);
    let mut window = Window::new(buffer, access);
    comm.expose(&mut window).unwrap();
    window
}

/// Each rank works on its own part of every window, and keeps a copy of what that must hold.
fn work_at_random(window: &mut Window<u32>, comm: &Communicator, part: usize) -> Vec<Vec<u32>> {
    let (first, mut rng) = (comm.rank() * part, Rng::with_seed(seed() + comm.rank() as u64));
    let mut copies = vec![vec![0; part]; comm.size()];
    let (mut registered, mut plain) = (comm.alloc::<u32>(part).unwrap(), vec![0; part]);
    for _ in 0..if is_emulated() { 16 } else { 60 } {
        let (owner, len) =
            (rng.usize(..comm.size()), rng.usize(..=part) >> [0, 0, 12][rng.usize(..3)]);
        let (offset, data) = (
            rng.usize(..=part - len),
            if rng.bool() { &mut registered[..len] } else { &mut plain[..len] },
        );
        if rng.bool() {
            data.copy_from_slice(&pattern(rng.u64(..), len));
            window.write(owner, first + offset, data).unwrap();
            copies[owner][offset..][..len].copy_from_slice(data);
        } else {
            window.read(owner, first + offset, data).unwrap();
            assert_same(data, &copies[owner][offset..][..len], format!("a read of rank {owner}"));
        }
    }
    copies
}

fn check_and_revoke(window: Window<u32>, comm: &mut Communicator, copies: &[Vec<u32>]) {
    let mut expected = copies.concat();
    comm.all_to_all(&copies.concat(), &mut expected).unwrap();
    assert_same(&window.revoke().unwrap(), &expected, "the window");
}

fn ranks_read_and_write_any_range(rig: Rig) {
    for job in rig.jobs(if is_emulated() { &[2] } else { &[1, 3] }) {
        job.run(|mut comm| {
            let (part, next) = (300_000, (comm.rank() + 1) % comm.size());
            let zeros = vec![0; part * comm.size()];
            let mut window = expose(&mut comm, &zeros, Access::ReadWrite);
            let copies = work_at_random(&mut window, &comm, part);
            window.read(next, 0, &mut [0]).unwrap();
            if !matches!(rig, Rig::IsolatedRails) {
                assert_eq!(window.uses_rdma(next), comm.summary().transport == "verbs");
            }
            check_and_revoke(window, &mut comm, &copies);
        });
    }
}

#[test]
fn tcp_takes_over_from_a_nic_that_fails() {
    for (skip, placed) in [(0, Placed::Nothing), (3, Placed::Half), (9, Placed::All)] {
        Rig::SimulatedInfiniBand.job(2).run_simulated(|mut comm, fabric, devices| {
            let mut window = expose(&mut comm, &vec![0; 100_000], Access::ReadWrite);
            comm.barrier().unwrap();
            if comm.rank() == 0 {
                fabric.fail_request(&devices[0], skip, Status::RETRIES_SPENT, placed);
            }
            let copies = work_at_random(&mut window, &comm, 50_000);
            assert_eq!(window.uses_rdma(1 - comm.rank()), comm.rank() == 1);
            check_and_revoke(window, &mut comm, &copies);
        });
    }
}

fn no_write_lands_after_a_revocation(rig: Rig) {
    for job in rig.jobs(&[2]) {
        job.run(|mut comm| {
            let mut window = expose(&mut comm, &[0; 30_000], Access::ReadWrite);
            if comm.rank() > 0 {
                let error =
                    (1..).find_map(|turn| window.write(0, 0, &[turn; 30_000]).err()).unwrap();
                assert!(error.to_string().ends_with("it has revoked its window"), "{error}");
                return comm.barrier().unwrap();
            }
            let mut seen = [0];
            while seen[0] < 3 {
                window.read(0, 29_999, &mut seen).unwrap();
                std::thread::yield_now();
            }
            let mut buffer = window.revoke().unwrap();
            buffer.fill(0);
            comm.barrier().unwrap();
            assert!(buffer.iter().all(|word| *word == 0));
        });
    }
}

fn an_owner_that_is_killed_is_named_and_the_others_go_on(rig: Rig) {
    rig.job(3).victim(1).run(|mut comm| {
        let own = [u32::try_from(comm.rank()).unwrap()];
        let (mut window, mut seen) = (expose(&mut comm, &own, Access::Read), [9]);
        if comm.rank() == 1 {
            [0, 2].into_iter().for_each(|ready| comm.recv(&mut [0u8; 0], ready).unwrap());
            return signal_self(libc::SIGKILL);
        }
        window.read(1, 0, &mut seen).unwrap();
        comm.send(&[0u8; 0], 1).unwrap();
        let error =
            std::iter::repeat_with(|| window.read(1, 0, &mut seen)).find_map(Result::err).unwrap();
        assert!(matches!(&error, Error::Lost { rank, .. } if rank.rank == 1), "{error}");
        window.read(2 - comm.rank(), 0, &mut seen).unwrap();
        assert_eq!(seen[0], 2 - own[0]);

        let mut rest = comm.shrink().unwrap();
        rest.expose(&mut window).unwrap();
        window.read(1, 0, &mut seen).unwrap();
        assert_eq!((seen, window.len_of(2)), ([2], None));
        rest.barrier().unwrap();
    });
}

#[test]
fn bounds_and_rights_are_checked() {
    on_threads(2, |mut comm| {
        let mut window = Window::new(comm.alloc::<u32>(4 * comm.rank()).unwrap(), Access::Read);
        let refusal = |outcome: ringspan::Result<()>| outcome.unwrap_err().to_string();
        assert_eq!(refusal(window.read(0, 0, &mut [])), "read: the window is not exposed");
        comm.expose(&mut window).unwrap();
        assert_eq!([0, 1, 2].map(|rank| window.len_of(rank)), [Some(0), Some(4), None]);
        assert_eq!(
            refusal(window.read(1, 3, &mut [0; 2])),
            "read: 2 elements from 3 on do not fit the 4 of the window of rank 1"
        );
        assert!(refusal(window.read(1, usize::MAX, &mut [0])).contains("do not fit"));
        assert!(refusal(window.read(2, 0, &mut [0])).contains("ranks 0 to 1"));
        match comm.rank() {
            0 => assert_eq!(
                refusal(window.write(1, 0, &[1])),
                "write: the window of rank 1 may only be read"
            ),
            _ => window.write(1, 3, &[5]).unwrap(),
        }
        comm.barrier().unwrap();
        let mut seen = [9; 4];
        window.read(1, 0, &mut seen).unwrap();
        assert_eq!(seen, [0, 0, 0, 5]);
        comm.barrier().unwrap();
    });
}

#[test]
fn a_window_outlives_its_communicator_and_a_first_access_after_revocation_fails() {
    let (is_revoked, turn) = (AtomicBool::new(false), std::sync::Barrier::new(12));
    on_threads(12, |mut comm| {
        let (rank, mut window) = (comm.rank(), expose(&mut comm, &[7], Access::Read));
        drop(comm);
        if rank == 5 {
            drop(window);
            is_revoked.store(true, Ordering::Relaxed);
            turn.wait();
            return;
        }
        while !is_revoked.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let (mut seen, gone) = ([0], window.read(5, 0, &mut [0]));
        let found = window.read(0, 0, &mut seen);
        turn.wait();
        assert!(matches!(gone, Err(Error::Lost { .. })), "{gone:?}");
        assert_eq!((found, seen), (Ok(()), [7]));
    });
}

#[test]
fn reads_of_a_revoked_window_can_be_repeated_without_end() {
    on_threads(2, |mut comm| {
        let mut window = expose(&mut comm, &[0], Access::Read);
        if comm.rank() == 0 {
            let failures =
                std::iter::repeat_with(|| window.read(1, 0, &mut [0])).filter_map(Result::err);
            assert!(failures.take(100_000).all(|error| matches!(error, Error::Lost { .. })));
        }
        drop(window);
        comm.barrier().unwrap();
    });
}

#[test]
fn an_owner_that_is_stopped_is_a_timeout() {
    Rig::Tcp.job(2).victim(1).run(|mut comm| {
        let mut window = expose(&mut comm, &[0], Access::Read);
        if comm.rank() == 1 {
            return signal_self(libc::SIGSTOP);
        }
        window.set_timeout(Duration::from_millis(200));
        let error =
            std::iter::repeat_with(|| window.read(1, 0, &mut [0])).find_map(Result::err).unwrap();
        assert!(matches!(error, Error::Timeout { .. }), "{error}");
    });
}

#[test]
fn a_write_that_has_timed_out_does_not_land_when_the_owner_resumes() {
    Rig::Tcp.job(2).run(|mut comm| {
        let (mut window, mut pids) = (expose(&mut comm, &[0], Access::ReadWrite), [0; 2]);
        comm.all_gather(&[std::process::id().cast_signed()], &mut pids).unwrap();
        if comm.rank() == 0 {
            // SAFETY: the call takes no pointer, and the target is the other rank of this job.
            let signal = |signal| unsafe { libc::kill(pids[1], signal) };
            window.write(1, 0, &[1]).unwrap();
            signal(libc::SIGSTOP);
            let is_stopped = || {
                let threads = std::fs::read_dir(format!("/proc/{}/task", pids[1])).unwrap();
                let mut states = threads.map(|it| std::fs::read_to_string(it?.path().join("stat")));
                states.all(|state| state.is_ok_and(|state| state.contains(") T ")))
            };
            let began = std::time::Instant::now();
            while !is_stopped() && began.elapsed() < crate::PATIENCE {
                std::thread::yield_now();
            }
            window.set_timeout(Duration::from_millis(100));
            let outcome = window.write(1, 0, &[2]);
            signal(libc::SIGCONT);
            assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
            window.set_timeout(crate::PATIENCE);
            let mut seen = [0];
            window.read(1, 0, &mut seen).unwrap();
            assert_eq!(seen, [1]);
        }
        comm.barrier().unwrap();
    });
}
