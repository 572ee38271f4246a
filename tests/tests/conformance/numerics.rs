//! Types, operators, and the floats that need care.

use std::any::type_name;

use ringspan::{Op, bf16, f16};
use ringspan_tests::{
    Checker, Float, Reduce, Rig, Value, assert_same, is_emulated, mix, on_every_rig, seed,
};

on_every_rig!(every_type_and_operator, special_floats, all_ranks_get_the_same_bits);

fn every_type_and_operator(rig: Rig) {
    fn check<T: Value>(checker: &mut Checker<'_>) {
        let long = if is_emulated() { 20_000 } else { 150_000 } / size_of::<T>() + 1;
        for (&op, call) in T::OPS.iter().zip(Reduce::ALL[1..].iter().cycle()) {
            checker.reduces::<T>(Reduce::All, op, 67);
            checker.reduces::<T>(Reduce::All, op, long);
            checker.reduces::<T>(*call, op, 1100);
        }
    }
    for job in rig.jobs(if is_emulated() { &[3] } else { &[1, 2, 3] }) {
        job.run(|mut comm| {
            let checker = &mut Checker::new(&mut comm);
            let signed = [check::<i8>, check::<i16>, check::<i32>, check::<i64>];
            let unsigned = [check::<u8>, check::<u16>, check::<u32>, check::<u64>];
            let floats = [check::<f16>, check::<bf16>, check::<f32>, check::<f64>];
            [signed, unsigned, floats].as_flattened().iter().for_each(|check| check(checker));
        });
    }
}

fn special_floats(rig: Rig) {
    for job in rig.jobs(if is_emulated() { &[3] } else { &[1, 2, 5] }) {
        job.run(|mut comm| {
            let checker = &mut Checker::new(&mut comm);
            check_special::<f16>(checker);
            check_special::<bf16>(checker);
            check_special::<f32>(checker);
            check_special::<f64>(checker);
        });
    }
}

fn all_reduce<T: Float>(checker: &mut Checker<'_>, data: &[T], op: Op) -> (Vec<T>, String) {
    let what = format!("{op} of {}", type_name::<T>());
    checker.transform(&what, data, &|comm, data| comm.all_reduce_in_place(data, op))
}

fn check_special<T: Float>(checker: &mut Checker<'_>) {
    let (rank, size) = (checker.comm.rank(), checker.comm.size());
    let [zero, minus_zero, one, infinity] = [0.0, -0.0, 1.0, f64::INFINITY].map(T::narrow);
    let negate = |value: T| T::narrow(-value.widen());
    let tiny_sum = T::narrow(T::TINY.widen() * size as f64);
    let unless_alone = |result, own| if size == 1 { own } else { result };
    for &op in T::OPS {
        // What one rank passes, what all the others do, and the result.
        let mut cases = vec![(T::ODD_NAN, one, T::NAN), (infinity, one, infinity)];
        match op {
            Op::Sum => cases.extend([
                (minus_zero, minus_zero, minus_zero),
                (zero, minus_zero, zero),
                (T::TINY, T::TINY, tiny_sum),
                (infinity, negate(infinity), unless_alone(T::NAN, infinity)),
            ]),
            Op::Prod => cases.extend([(minus_zero, one, minus_zero), (T::TINY, one, T::TINY)]),
            Op::Min => {
                cases[1] = (negate(infinity), one, negate(infinity));
                cases.push((minus_zero, zero, minus_zero));
            }
            Op::Max => cases.push((zero, minus_zero, zero)),
            _ => cases.extend([(T::TINY, T::TINY, T::TINY), (minus_zero, minus_zero, minus_zero)]),
        }
        // Each case comes once for each rank that can be the odd one, in short and long vectors.
        let period = cases.len() * size;
        for len in [period, 9000] {
            let case = |index: usize| cases[index % period / size];
            let own = |index| if index % size == rank { case(index).0 } else { case(index).1 };
            let (data, what) = all_reduce(checker, &Vec::from_iter((0..len).map(own)), op);
            let expected: Vec<T> = (0..len).map(|index| case(index).2).collect();
            assert_same(&data, &expected, what);
        }
    }
    // The sum in an f64 mean rounds at the element's own precision, once in each step.
    let slack = if size_of::<T>() == 8 { f64::EPSILON * size as f64 } else { 0.0 };
    for extreme in [T::MAX, negate(T::MAX)] {
        let (data, _) = all_reduce(checker, &[extreme; 9000], Op::Avg);
        let is_near = |mean: &T| (mean.widen() / extreme.widen() - 1.0).abs() <= slack;
        assert!(data.iter().all(is_near), "the mean of {extreme:?} is {:?}", data[0]);
    }
}

/// Here the order of the steps matters, so no reference gives the bits.
fn all_ranks_get_the_same_bits(rig: Rig) {
    fn check<T: Float>(checker: &mut Checker<'_>) {
        let key = mix(seed(), checker.comm.rank());
        let operand = |index| T::narrow(0.5 + mix(key, index) as f64 / u64::MAX as f64);
        for op in [Op::Sum, Op::Prod, Op::Avg] {
            for len in [3, 500, if is_emulated() { 9000 } else { 70_001 }] {
                let (data, what) = all_reduce(checker, &Vec::from_iter((0..len).map(operand)), op);
                let mut first = data.clone();
                checker.comm.broadcast(&mut first, 0).unwrap();
                assert_same(&data, &first, what);
            }
        }
    }
    for job in rig.jobs(&[5]) {
        job.run(|mut comm| {
            let checker = &mut Checker::new(&mut comm);
            check::<bf16>(checker);
            check::<f32>(checker);
        });
    }
}
