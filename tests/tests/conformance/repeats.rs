//! A call that is the same as the last one is not planned again. These are the same, or nearly.

use ringspan::Op;
use ringspan_tests::{Rig, assert_same, on_every_rig};

on_every_rig!(one_argument_changes, only_some_ranks_repeat);

fn one_argument_changes(rig: Rig) {
    for job in rig.jobs(&[2]) {
        job.run(|mut comm| {
            let own = i32::try_from(comm.rank()).unwrap();
            let last = i32::try_from(comm.size()).unwrap() - 1;
            let (input, other, mut output) = ([own - 1; 4], [own + 10; 4], [0; 4]);
            comm.all_reduce(&input, &mut output, Op::Min).unwrap();
            assert_eq!(output, [-1; 4]);
            comm.all_reduce(&input, &mut output, Op::Max).unwrap();
            assert_eq!(output, [last - 1; 4], "another operator");
            comm.all_reduce(&other, &mut output, Op::Max).unwrap();
            assert_eq!(output, [last + 10; 4], "another input");

            output.fill(own - 1);
            comm.all_reduce_in_place(&mut output, Op::Max).unwrap();
            output.fill(own - 1);
            let unsigned: &mut [u32] = bytemuck::cast_slice_mut(&mut output);
            comm.all_reduce_in_place(unsigned, Op::Max).unwrap();
            assert_eq!(unsigned, [u32::MAX; 4], "another type");

            for root in [0u8, 1] {
                output.fill(own);
                comm.broadcast(&mut output, root.into()).unwrap();
                assert_eq!(output, [root.into(); 4], "another root");
            }
        });
    }
}

/// Rank 0 alternates between two arrays, so it plans each call while the others repeat theirs.
fn only_some_ranks_repeat(rig: Rig) {
    for job in rig.jobs(&[2]) {
        job.run(|mut comm| {
            for len in [1, 5000] {
                let mut arrays = [vec![0u8; len], vec![0u8; len]];
                for value in 0..4 {
                    let data = &mut arrays[usize::from(comm.rank() == 0 && value % 2 == 1)];
                    data.fill(if comm.rank() == 1 { value } else { 0 });
                    comm.all_reduce_in_place(data, Op::Max).unwrap();
                    assert_same(data, &vec![value; len], "all_reduce");
                }
            }
        });
    }
}
