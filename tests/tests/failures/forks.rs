//! A rank that forks.

use std::io::Read;
use std::time::Duration;

use ringspan::{Error, Op};
use ringspan_tests::{Checker, Reduce, Rig, on_processes, signal_self};

on_processes!(a_child_gets_errors_and_harms_nothing, a_child_does_not_hide_its_parents_death);

/// Gives the child's process id, or `None` in the child, which is ended after a minute at most.
fn fork() -> Option<libc::pid_t> {
    // SAFETY: the only other threads are the harness's, which waits, and the control plane's.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid == 0 {
        // SAFETY: neither call takes a pointer. The harness reads the output until it is closed.
        unsafe { (libc::alarm(60), libc::close(libc::STDERR_FILENO)) };
    }
    Some(pid).filter(|pid| *pid > 0)
}

fn a_child_gets_errors_and_harms_nothing(rig: Rig) {
    rig.job(3).run(|mut comm| {
        let mut data = comm.alloc::<u32>(100_000).unwrap();
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        let Some(child) = fork() else {
            let is_refused =
                |error: Option<Error>| error.is_some_and(|it| it.to_string().contains("forked"));
            let all_refused = is_refused(comm.barrier().err())
                && is_refused(comm.alloc::<u8>(100_000).err())
                && is_refused(comm.shrink().err());
            comm.abort_handle().abort();
            drop((comm, data));
            // SAFETY: this takes no pointer.
            unsafe { libc::_exit(i32::from(!all_refused)) };
        };
        let mut status = -1;
        // SAFETY: the call writes one `int`.
        assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
        data.fill(2);
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        assert!(data.iter().all(|element| *element == 6));
        Checker::new(&mut comm).reduces::<u32>(Reduce::All, Op::Sum, 100_000);
    });
}

/// How many shared mappings of this length the process has.
fn mappings_of(bytes: usize) -> usize {
    // SAFETY: the call touches no memory.
    let page_bytes = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap();
    let address = |text| usize::from_str_radix(text, 16).unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps.lines().filter(|line| line.contains("memfd:ringspan"));
    let ranges = shared.filter_map(|line| line.split(' ').next()?.split_once('-'));
    ranges
        .filter(|(start, end)| address(end) - address(start) == bytes.next_multiple_of(page_bytes))
        .count()
}

#[test]
fn a_child_can_read_a_buffer_that_its_parent_has_dropped() {
    Rig::Shm.job(2).run(|mut comm| {
        let mut data = comm.alloc::<u32>(100_000).unwrap();
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        data.fill(7);
        let (mut reader, writer) = std::io::pipe().unwrap();
        let Some(child) = fork() else {
            drop(writer);
            let is_intact = reader.read(&mut [0]).is_ok() && data.iter().all(|it| *it == 7);
            // SAFETY: this takes no pointer.
            unsafe { libc::_exit(i32::from(!is_intact)) };
        };
        drop((data, writer));
        let mut status = -1;
        // SAFETY: the call writes one `int`.
        assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));

        // The next buffer takes its place among those that the neighbour has mapped.
        let mut next = comm.alloc::<u32>(200_000).unwrap();
        comm.all_reduce_in_place(&mut next, Op::Sum).unwrap();
        assert_eq!(mappings_of(400_000), 0);
        assert_eq!(mappings_of(800_000), 2);
    });
}

fn a_child_does_not_hide_its_parents_death(rig: Rig) {
    rig.job(2).victim(1).run(|mut comm| {
        comm.all_reduce_in_place(&mut vec![0u32; 100_000], Op::Sum).unwrap();
        let mut child = [0];
        if comm.rank() == 1 {
            child[0] = fork().unwrap_or_else(|| {
                loop {
                    std::thread::park()
                }
            });
            comm.send(&child, 0).unwrap();
            comm.recv(&mut [0u8], 0).unwrap();
            signal_self(libc::SIGKILL);
        }
        comm.recv(&mut child, 1).unwrap();
        comm.send(&[0u8], 1).unwrap();
        comm.set_timeout(Duration::from_secs(30));
        let (outcome, survivors) = (comm.barrier(), comm.shrink());
        // SAFETY: this takes no pointer, and the target is the child that this job has made.
        assert_eq!(unsafe { libc::kill(child[0], libc::SIGKILL) }, 0, "the child has outlived it");
        assert!(matches!(&outcome, Err(Error::Lost { rank, .. }) if rank.rank == 1), "{outcome:?}");
        assert_eq!(survivors.unwrap().size(), 1);
    });
}
