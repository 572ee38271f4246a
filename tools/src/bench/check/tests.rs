//! The check against plain sequential collectives, both right and broken.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use ringspan::{Op, bf16, f16};

use super::Check;
use crate::sweep::{Case, Collective, Dtype, Named};

/// Every type with every operator that it has.
fn reductions(ranks: usize, count: u64) -> impl Iterator<Item = Case> {
    let pairs = Dtype::ALL.iter().flat_map(|&dtype| Op::ALL.iter().map(move |&op| (dtype, op)));
    let collective = Collective::AllReduce;
    pairs.filter(|(dtype, op)| dtype.supports(*op)).map(move |(dtype, op)| Case {
        collective,
        ranks,
        dtype,
        op,
        root: 0,
        count,
    })
}

fn inputs(case: &Case, salt: u32) -> Vec<Vec<u8>> {
    let input_of = |rank| {
        let mut input = vec![0; case.buffer_bytes(rank).0.try_into().unwrap()];
        Check::new(case, rank, salt).unwrap().fill(&mut input);
        input
    };
    (0..case.ranks).map(input_of).collect()
}

fn wrong(case: &Case, rank: usize, output: &[u8]) -> u64 {
    Check::new(case, rank, 0).unwrap().count_wrong(output)
}

fn fold<T: Pod>(inputs: &[Vec<u8>], combine: impl Fn(T, T) -> T, end: impl Fn(T) -> T) -> Vec<u8> {
    let mut output = Vec::new();
    for at in (0..inputs[0].len()).step_by(size_of::<T>()) {
        let values = inputs.iter().map(|input| pod_read_unaligned(&input[at..][..size_of::<T>()]));
        output.extend(bytes_of(&end(values.reduce(&combine).unwrap())));
    }
    output
}

/// Reduces `inputs` in their order, rounding each step to the element type.
fn reduce(case: &Case, inputs: &[Vec<u8>]) -> Vec<u8> {
    macro_rules! integer {
        ($type:ty) => {{
            let combine = |a: $type, b: $type| match case.op {
                Op::Sum => a.wrapping_add(b),
                Op::Prod => a.wrapping_mul(b),
                Op::Min => a.min(b),
                Op::Max => a.max(b),
                Op::BitAnd => a & b,
                Op::BitOr => a | b,
                _ => a ^ b,
            };
            fold(inputs, combine, |total| total)
        }};
    }
    macro_rules! float {
        ($type:ty, $mean:expr) => {{
            let combine = |a: $type, b: $type| match case.op {
                Op::Prod => a * b,
                Op::Min => a.min(b),
                Op::Max => a.max(b),
                _ => a + b,
            };
            fold(inputs, combine, |total| if case.op == Op::Avg { $mean(total) } else { total })
        }};
    }
    let ranks = case.ranks as f32;
    match case.dtype {
        Dtype::I8 => integer!(i8),
        Dtype::U8 => integer!(u8),
        Dtype::I16 => integer!(i16),
        Dtype::U16 => integer!(u16),
        Dtype::I32 => integer!(i32),
        Dtype::U32 => integer!(u32),
        Dtype::I64 => integer!(i64),
        Dtype::U64 => integer!(u64),
        Dtype::F16 => float!(f16, |sum| f16::from_f32(f32::from(sum) / ranks)),
        Dtype::Bf16 => float!(bf16, |sum| bf16::from_f32(f32::from(sum) / ranks)),
        Dtype::F32 => float!(f32, |sum| sum / ranks),
        Dtype::F64 => float!(f64, |sum| sum / f64::from(ranks)),
    }
}

/// The output of `rank`, by the definition of the collective.
fn perform(case: &Case, rank: usize, inputs: &[Vec<u8>]) -> Vec<u8> {
    let shard = |whole: &[u8]| whole.chunks(whole.len() / case.ranks).nth(rank).unwrap().to_vec();
    match case.collective {
        Collective::Reduce | Collective::Gather if rank != case.root => Vec::new(),
        Collective::Broadcast if rank == case.root => Vec::new(),
        Collective::Barrier => Vec::new(),
        Collective::AllReduce | Collective::Reduce => reduce(case, inputs),
        Collective::ReduceScatter => shard(&reduce(case, inputs)),
        Collective::AllGather | Collective::Gather => inputs.concat(),
        Collective::Broadcast => inputs[case.root].clone(),
        Collective::Scatter => shard(&inputs[case.root]),
        Collective::AllToAll => inputs.iter().flat_map(|input| shard(input)).collect(),
        Collective::SendRecv => inputs[rank.checked_sub(1).unwrap_or(case.ranks - 1)].clone(),
        uneven => unreachable!("{uneven:?} has no benchmark"),
    }
}

#[test]
fn reductions_are_exact_in_any_order_at_any_rank_count() {
    for ranks in [1, 2, 3, 7, 16, 17, 129, 257, 3001] {
        for case in reductions(ranks, 40) {
            let mut inputs = inputs(&case, 0);
            assert_eq!(wrong(&case, 0, &reduce(&case, &inputs)), 0, "{case:?}");
            inputs.reverse();
            inputs.rotate_left(ranks / 3);
            assert_eq!(wrong(&case, 0, &reduce(&case, &inputs)), 0, "{case:?}");
        }
    }
}

#[test]
fn a_missing_shifted_or_stale_contribution_is_caught() {
    for case in [2, 5, 40].into_iter().flat_map(|ranks| reductions(ranks, 160)) {
        let (right, stale) = (inputs(&case, 0), inputs(&case, 1));
        for culprit in 0..case.ranks {
            let catches = |fault: &str, damage: &dyn Fn(&mut Vec<Vec<u8>>)| {
                let mut inputs = right.clone();
                damage(&mut inputs);
                assert!(wrong(&case, 0, &reduce(&case, &inputs)) > 0, "{fault} {culprit} {case:?}");
            };
            catches("missing", &|inputs| drop(inputs.remove(culprit)));
            catches("shifted", &|inputs| inputs[culprit].rotate_left(case.dtype.size_of()));
            catches("stale", &|inputs| inputs[culprit] = stale[culprit].clone());
            if matches!(case.op, Op::Sum | Op::Prod | Op::Avg | Op::BitXor) {
                catches("doubled", &|inputs| inputs.push(right[culprit].clone()));
            }
        }
    }
}

#[test]
fn in_a_small_job_every_rank_counts_in_every_element_of_a_sum() {
    for case in reductions(13, 300).filter(|case| matches!(case.op, Op::Sum | Op::Avg)) {
        let inputs = inputs(&case, 0);
        assert_eq!(wrong(&case, 0, &reduce(&case, &inputs[1..])), 300, "{case:?}");
    }
}

#[test]
fn each_collective_accepts_its_own_output_and_no_other() {
    // Lengths below the period, equal to it, and past it with a remainder.
    for (&collective, count) in
        Collective::NAMES.iter().flat_map(|(each, _)| [1, 1021, 2500].map(|n| (each, n)))
    {
        let count = if collective == Collective::Barrier { 0 } else { count };
        let case = Case { collective, ranks: 3, dtype: Dtype::I32, op: Op::Sum, root: 1, count };
        let (right, stale) = (inputs(&case, 0), inputs(&case, 1));
        for rank in 0..3 {
            let mut output = perform(&case, rank, &right);
            let elements = output.len() as u64 / 4;
            assert_eq!(output.len() as u64, case.buffer_bytes(rank).1, "{case:?}");
            assert_eq!(wrong(&case, rank, &output), 0, "{case:?}");
            assert_eq!(wrong(&case, rank, &perform(&case, rank, &stale)), elements, "{case:?}");

            if let Some(last) = output.last_mut() {
                *last ^= 1;
                assert_eq!(wrong(&case, rank, &output), 1, "{case:?}");
            }
            Check::new(&case, rank, 0).unwrap().poison(&mut output);
            assert_eq!(wrong(&case, rank, &output), elements, "{case:?}");
        }
    }
}

#[test]
fn a_shard_for_another_rank_or_in_another_place_is_caught() {
    for count in [1, 1021, 4096] {
        let case = |collective| Case {
            collective,
            ranks: 3,
            dtype: Dtype::F32,
            op: Op::Sum,
            root: 0,
            count,
        };
        for case in [Collective::ReduceScatter, Collective::Scatter, Collective::AllToAll].map(case)
        {
            let output = perform(&case, 2, &inputs(&case, 0));
            assert_eq!(wrong(&case, 1, &output), output.len() as u64 / 4, "{case:?}");
        }
        let case = case(Collective::AllGather);
        let mut shards = inputs(&case, 0);
        shards.swap(0, 2);
        assert_eq!(wrong(&case, 0, &shards.concat()), 2 * count);
    }
}
