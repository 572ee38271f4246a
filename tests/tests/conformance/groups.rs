//! Splitting a communicator.

use std::thread;

use ringspan::{Communicator, Op};
use ringspan_tests::{Checker, Move, Reduce, Rig, on_every_rig};

on_every_rig!(splits_follow_colours_and_keys, two_communicators_work_at_once);

/// Asserts that `group` consists of these ranks of the whole job, in this order, and works.
#[track_caller]
fn check_members(group: &mut Communicator, own: usize, expected: &[usize]) {
    let mut members = vec![usize::MAX; group.size()];
    group.all_gather(&[own], &mut members).unwrap();
    assert_eq!(members, expected);
    assert_eq!(members[group.rank()], own);
    Checker::new(group).reduces::<f32>(Reduce::All, Op::Sum, 5000);
}

fn splits_follow_colours_and_keys(rig: Rig) {
    for job in rig.jobs(&[5]) {
        job.run(|mut comm| {
            let (rank, size) = (comm.rank(), comm.size());
            assert!(comm.split(None, 0).unwrap().is_none());

            let mut alone = comm.split(Some(usize::MAX - rank), 0).unwrap().unwrap();
            check_members(&mut alone, rank, &[rank]);

            let but_first = comm.split((rank > 0).then_some(0), 7).unwrap();
            assert_eq!(but_first.is_some(), rank > 0);
            if let Some(mut group) = but_first {
                check_members(&mut group, rank, &Vec::from_iter(1..size));
            }

            let mut half = comm.split(Some(rank % 2), size - rank).unwrap().unwrap();
            let reversed: Vec<_> = (0..size).rev().filter(|it| it % 2 == rank % 2).collect();
            check_members(&mut half, rank, &reversed);
            check_members(&mut comm, rank, &Vec::from_iter(0..size));

            // A group outlives its parent, and splits again.
            drop(comm);
            let colour = half.rank() / 2;
            let mut pair = half.split(Some(colour), 0).unwrap().unwrap();
            check_members(&mut pair, rank, reversed.chunks(2).nth(colour).unwrap());
        });
    }
}

fn two_communicators_work_at_once(rig: Rig) {
    for job in rig.jobs(&[3]) {
        job.run(|mut comm| {
            let mut other = comm.split(Some(0), comm.size() - comm.rank()).unwrap().unwrap();
            let lengths = || [1, 700, 40_000].into_iter().cycle().take(18);
            thread::scope(|scope| {
                scope.spawn(move || {
                    let mut checker = Checker::new(&mut other);
                    lengths().for_each(|len| checker.moves::<u32>(Move::AllGather, len));
                });
                let mut checker = Checker::new(&mut comm);
                lengths().for_each(|len| checker.reduces::<i32>(Reduce::All, Op::Sum, len));
            });
        });
    }
}
