//! Each kind of memory, and what may happen to it between calls.

use memmap2::MmapMut;
use ringspan::{Buffer, Communicator, Op};
use ringspan_tests::{Checker, Rig, assert_same, is_emulated, mix, on_every_rig, pattern};

on_every_rig!(
    all_ranks_use_one_kind,
    new_pages_at_an_old_address,
    many_buffers_in_turn,
    a_buffer_serves_any_communicator,
);

/// Long enough to be granted, lent or read in place.
const LEN: usize = 20_000;

fn all_ranks_use_one_kind(rig: Rig) {
    for job in rig.jobs(if is_emulated() { &[2] } else { &[3] }) {
        job.run(|mut comm| {
            let mut checker = Checker::new(&mut comm);
            for kinds in checker.kinds[..4].chunks(1) {
                checker.kinds = kinds;
                checker.everything::<u64>(5);
                checker.everything::<u64>(LEN);
            }
        });
    }
}

/// Reduces and then gathers data that depends on `round`, in memory of `LEN` elements per rank.
#[track_caller]
fn exchange(comm: &mut Communicator, data: &mut [u64], round: u64) {
    let (rank, size) = (comm.rank(), comm.size());
    let (input, output) = data.split_at_mut(LEN);
    let parts: Vec<_> = (0..size).map(|rank| pattern::<u64>(mix(round, rank), LEN)).collect();
    let xor = |index| parts.iter().fold(0, |all, part: &Vec<u64>| all ^ part[index]);
    input.copy_from_slice(&parts[rank]);
    comm.all_reduce(input, &mut output[..LEN], Op::BitXor).unwrap();
    assert_same(&output[..LEN], &Vec::from_iter((0..LEN).map(xor)), format!("round {round}"));

    data[rank * LEN..][..LEN].copy_from_slice(&parts[rank]);
    comm.all_gather_in_place(data).unwrap();
    assert_same(data, &parts.concat(), format!("round {round}"));
}

/// A registration that outlived its call or its owner would still lead to the old pages.
fn new_pages_at_an_old_address(rig: Rig) {
    for job in rig.jobs(&[2]) {
        job.run(|mut comm| {
            let bytes = LEN * comm.size() * 8;
            let mut mapping = MmapMut::map_anon(bytes).unwrap();
            for (round, registers) in (0..).zip([false, false, true, true, false, true]) {
                let start = mapping.as_mut_ptr();
                let access = libc::PROT_READ | libc::PROT_WRITE;
                let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
                // SAFETY: this replaces exactly our own mapping, which nothing borrows just now.
                let mapped = unsafe { libc::mmap(start.cast(), bytes, access, flags, -1, 0) };
                assert_eq!(mapped, start.cast());
                // SAFETY: the region is dropped before the pages are replaced again.
                let _region = registers.then(|| unsafe { comm.register(start, bytes) }.unwrap());
                exchange(&mut comm, bytemuck::cast_slice_mut(&mut mapping), round);
            }
            // The system tends to put each of these where the last one was.
            for round in 10..14 {
                let mut buffer = comm.alloc(bytes / 8).unwrap();
                assert!(buffer.iter().all(|word| *word == 0), "a new buffer is zeroed");
                exchange(&mut comm, &mut buffer, round);
            }
        });
    }
}

/// A neighbour keeps only 32 of a rank's buffers mapped.
fn many_buffers_in_turn(rig: Rig) {
    for job in rig.jobs(&[2]) {
        job.run(|mut comm| {
            let len = LEN * comm.size();
            let mut buffers: Vec<Buffer<u64>> = (0..36).map(|_| comm.alloc(len).unwrap()).collect();
            for (round, index) in (0..).zip((0..36).chain(0..6).chain([35, 3, 20])) {
                exchange(&mut comm, &mut buffers[index], round);
            }
        });
    }
}

fn a_buffer_serves_any_communicator(rig: Rig) {
    for job in rig.jobs(&[3]) {
        job.run(|mut comm| {
            let len = LEN * comm.size();
            let mut older = comm.alloc(len).unwrap();
            let mut other = comm.split(Some(0), comm.size() - comm.rank()).unwrap().unwrap();
            let mut younger = other.alloc(len).unwrap();
            exchange(&mut comm, &mut older, 0);
            exchange(&mut other, &mut older, 1);
            exchange(&mut comm, &mut younger, 2);
            drop(comm);
            exchange(&mut other, &mut older, 3);
            exchange(&mut other, &mut younger, 3);
            other.all_gather(&other.alloc::<u64>(0).unwrap(), &mut [0u64; 0]).unwrap();
            drop(other);
            assert_same(&older, &younger, "buffers that outlive all communicators");
        });
    }
}

#[test]
fn buffers_leave_descriptors_for_connections() {
    Rig::Shm.job(2).run(|mut comm| {
        let limit = libc::rlimit { rlim_cur: 128, rlim_max: 128 };
        // SAFETY: the pointer is to a whole `rlimit`, and this rank is a process of its own.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let mut buffers: Vec<Buffer<u32>> = (0..200).map(|_| comm.alloc(LEN).unwrap()).collect();
        for at in [199, 0] {
            buffers[at].fill(1);
            comm.all_reduce_in_place(&mut buffers[at], Op::Sum).unwrap();
            assert!(buffers[at].iter().all(|element| *element == 2));
        }
    });
}
