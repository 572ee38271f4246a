//! Arguments that one rank can see are wrong.

use ringspan::{Communicator, Error, Op, Result};
use ringspan_tests::{Checker, Reduce, Rig, on_processes};

use crate::{assert_mentions, duplicate};

on_processes!(a_mistake_on_all_ranks_does_no_harm, a_mistake_on_one_rank_fails_the_others);

type Mistake = fn(&mut Communicator) -> Result<()>;

/// For three ranks, with what the message must show.
const MISTAKES: &[(Mistake, &[&str])] = &[
    (|it| it.all_reduce(&[0u8; 17], &mut [0u8; 19], Op::Sum), &["all_reduce", "17", "19"]),
    (|it| it.all_reduce_in_place(&mut [0i32], Op::Avg), &["i32", "Avg"]),
    (|it| it.all_reduce_in_place(&mut [0f64; 0], Op::BitXor), &["f64", "BitXor"]),
    (|it| it.reduce_scatter(&[0u8; 17], &mut [0u8; 5], Op::Sum), &["17", "3 shards of 5"]),
    (|it| it.reduce_scatter_in_place(&mut [0u8; 17], Op::Sum), &["17", "3"]),
    (|it| it.reduce_scatter_v(&[0u8; 17], &mut [0u8; 4], &[4; 3], Op::Sum), &["12", "17"]),
    (|it| it.all_gather(&[0u8; 5], &mut [0u8; 17]), &["all_gather", "17", "3 shards of 5"]),
    (|it| it.all_gather_in_place(&mut [0u8; 17]), &["17", "3"]),
    (|it| it.all_gather_v(&[0u8; 4], &mut [0u8; 16], &[4; 4]), &["4 entries", "3 ranks"]),
    (|it| it.all_gather_v(&[0u8; 7], &mut [0u8; 12], &[4; 3]), &["7", "4"]),
    (|it| it.broadcast(&mut [0u8], 3), &["root is 3", "0 to 2"]),
    (|it| it.reduce(&[0u8], &mut [0u8], Op::Sum, 1 << 32), &["4294967296"]),
    (|it| it.reduce(&[0u8; 17], &mut [0u8; 19], Op::Sum, it.rank()), &["reduce", "17", "19"]),
    (|it| it.gather(&[0u8], &mut [0u8; 3], 77), &["77"]),
    (|it| it.scatter(&[0u8; 3], &mut [0u8], 77), &["77"]),
    (|it| it.all_to_all(&[0u8; 17], &mut [0u8; 17]), &["17", "3"]),
    (|it| it.all_to_all_v(&[0u8; 6], &[2; 3], &mut [0u8; 9], &[3; 3]), &["itself 2", "3"]),
    (|it| it.all_to_all_v(&[0u8], &[usize::MAX, 1, 1], &mut [0u8; 3], &[1; 3]), &["send_counts"]),
    (|it| it.send(&[0u8], 77), &["77"]),
    (|it| it.recv(&mut [0u8], 77), &["77"]),
    (|it| it.send(&[0u8], it.rank()), &["own peer"]),
    (|it| it.send_recv(&[0u8; 2], it.rank(), &mut [0u8; 3], it.rank()), &["itself 2", "3"]),
    (|it| it.alloc::<u64>(usize::MAX).map(drop), &["18446744073709551615"]),
];

fn a_mistake_on_all_ranks_does_no_harm(rig: Rig) {
    rig.job(3).run(|mut comm| {
        let mut checker = Checker::new(&mut comm);
        for (mistake, shown) in MISTAKES {
            let error = mistake(checker.comm).expect_err(shown[0]);
            assert!(matches!(error, Error::Argument { .. }), "{error}");
            assert_mentions(&error, shown);
            checker.reduces::<u32>(Reduce::All, Op::Sum, 5);
        }
    });
}

fn a_mistake_on_one_rank_fails_the_others(rig: Rig) {
    rig.job(3).run(|mut parent| {
        for (culprit, len) in [(0, 1), (2, 300_000), (1, 0)] {
            let mut comm = duplicate(&mut parent);
            let mut output = vec![0u32; len + usize::from(comm.rank() == culprit)];
            let error = comm.all_reduce(&vec![0u32; len], &mut output, Op::Sum).unwrap_err();
            assert_mentions(&error, &["all_reduce", &format!("has {}", len + 1)]);
            match &error {
                Error::Argument { .. } => assert_eq!(comm.rank(), culprit),
                Error::Rejected { rank, .. } => assert_eq!(rank.rank, culprit),
                other => panic!("{other}"),
            }
            // The culprit's next call must not pair with the one that the others were in.
            let next = comm.all_reduce_in_place(&mut output[..len], Op::Sum);
            assert!(matches!(next, Err(Error::Rejected { .. })), "{next:?}");
            parent.barrier().unwrap();
        }
    });
}
