//! The reproducible mode. Every rig must give the bits of the documented tree, so all give the same.

use ringspan::{Algorithm, Communicator, Op, bf16, f16};
use ringspan_tests::{Checker, Float, Job, Rig, assert_same, is_emulated, mix, on_every_rig};

use crate::large_bytes;

on_every_rig!(sums_follow_one_tree, the_default_mode_differs, small_terms_are_not_lost);

/// Data repeats with this period, so each set of operands comes at many positions.
const PERIOD: usize = 61;
const SIZE: usize = 7;

/// Operands of many magnitudes, whose sum depends on its order.
fn operand<T: Float>(rank: usize, index: usize) -> T {
    let bits = mix(mix(0, rank), index % PERIOD);
    let scale = f64::from(1 << (bits & 7));
    T::narrow((bits as f64 / u64::MAX as f64 - 0.5) * scale)
}

/// With 2^k + e ranks, the first 2e are added in pairs, and then all in a perfect binary tree.
fn tree_sum<T: Float>(size: usize, index: usize) -> T {
    let round = |sum: f64| if size_of::<T>() == 8 { sum } else { f32::narrow(sum).widen() };
    let pairs = |terms: &[f64]| Vec::from_iter(terms.chunks(2).map(|it| round(it[0] + it[1])));
    let terms: Vec<f64> = (0..size).map(|rank| operand::<T>(rank, index).widen()).collect();
    let (paired, rest) = terms.split_at(2 * (size - (1 << size.ilog2())));
    let mut level = [&pairs(paired), rest].concat();
    while level.len() > 1 {
        level = pairs(&level);
    }
    T::narrow(level[0])
}

/// This rank's input, and the sum that the tree gives.
fn vectors<T: Float>(comm: &Communicator, len: usize) -> (Vec<T>, Vec<T>) {
    let repeat = |element: &dyn Fn(usize) -> T| {
        Vec::from_iter((0..PERIOD).map(element)).into_iter().cycle().take(len).collect()
    };
    (repeat(&|index| operand(comm.rank(), index)), repeat(&|index| tree_sum(comm.size(), index)))
}

fn check_tree<T: Float>(checker: &mut Checker<'_>) {
    let (rank, size) = (checker.comm.rank(), checker.comm.size());
    for shard in [1, 10, 1000, large_bytes() / 2 / size / size_of::<T>()] {
        let (input, expected) = vectors::<T>(checker.comm, shard * size);
        checker.apart("all_reduce", &input[1..], &expected[1..], &|comm, input, output| {
            comm.all_reduce(input, output, Op::Sum)
        });
        checker.apart(
            "reduce_scatter",
            &input,
            &expected[rank * shard..][..shard],
            &|comm, input, output| comm.reduce_scatter(input, output, Op::Sum),
        );
        let at_root = if rank == size - 1 { &expected[..] } else { &[] };
        checker.apart("reduce", &input, at_root, &|comm, input, output| {
            comm.reduce(input, output, Op::Sum, size - 1)
        });
    }
}

fn sums_follow_one_tree(rig: Rig) {
    let mut jobs = vec![rig.job(SIZE)];
    if rig == Rig::Namespaces {
        let placements = [[0; SIZE], [0, 1, 2, 3, 4, 5, 6], [0, 0, 0, 1, 1, 1, 1]];
        jobs.extend(placements.map(|nodes| Job::placed(&nodes)));
    } else if !is_emulated() {
        // The ring has another order, so asking for it must have no effect.
        jobs.push(rig.job(4).algorithm(Algorithm::Ring));
    }
    for job in jobs {
        job.reproducible().run(|mut comm| {
            let checker = &mut Checker::new(&mut comm);
            check_tree::<f32>(checker);
            check_tree::<bf16>(checker);
            if !is_emulated() {
                check_tree::<f16>(checker);
                check_tree::<f64>(checker);
            }
        });
    }
}

/// Shows that the data above can tell one order from another.
fn the_default_mode_differs(rig: Rig) {
    rig.job(SIZE).algorithm(Algorithm::Ring).run(|mut comm| {
        let (mut data, tree) = vectors::<f32>(&comm, PERIOD * 1000);
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        assert!(data != tree, "the ring gives the tree's bits");
        assert!(data[PERIOD..] != data[..data.len() - PERIOD], "the position has no effect");
        assert!(data.iter().zip(&tree).all(|(sum, tree)| (sum - tree).abs() < 1e-3));
    });
}

/// In `bf16`, 256 + 1 is 256; but 256 + 15 is 272.
fn small_terms_are_not_lost(rig: Rig) {
    rig.job(16).reproducible().run(|mut comm| {
        for len in [1, 16, 20_000] {
            let own = |index| if index % 16 == comm.rank() { 256.0 } else { 1.0 };
            let mut data: Vec<_> = (0..len).map(|index| bf16::from_f32(own(index))).collect();
            comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
            assert_same(&data, &vec![bf16::from_f32(272.0); len], "256 and fifteen 1s");
        }
    });
}
