//! The kernels' results, bit for bit.

use fastrand::Rng;
use ringspan_gdr::Dtype::{self, *};
use ringspan_gdr::Form::{self, Partial, Plain};
use ringspan_gdr::{MAX_SOURCES, Move, Op, Reduction};

use super::Rig;
use super::reference::{Model, encode, is_float, largest, width};

const DTYPES: [Dtype; 12] = [I8, U8, I16, U16, I32, U32, I64, U64, F16, Bf16, F32, F64];
const OPS: [Op; 8] =
    [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg, Op::BitAnd, Op::BitOr, Op::BitXor];
const RANKS: [u32; 9] = [1, 2, 3, 5, 8, 1000, 65_537, (1 << 24) + 1, u32::MAX];
/// The room for each of the three operands.
const ROOM: usize = 512 << 10;

/// Any bits, an edge of the type's range, or a number of moderate size.
fn word(rng: &mut Rng, dtype: Dtype) -> u128 {
    let bits = 8 * width(dtype);
    let (sign, mask) = (u128::from(rng.bool()) << (bits - 1), (1 << bits) - 1);
    let edges =
        [0.0, 1.0, f64::INFINITY, f64::NAN, largest(dtype), 2f64.powi(-900), 2f64.powi(900)];
    match (rng.u8(..4), is_float(dtype)) {
        (0, _) => sign | rng.u128(..3),
        (1, true) => {
            let edge = sign | encode(dtype, edges[rng.usize(..edges.len())]);
            (edge + rng.u128(..3)).saturating_sub(1) & mask
        }
        (2, true) => sign | encode(dtype, rng.f64() * 300.0),
        _ => rng.u128(..=mask),
    }
}

fn operand(rng: &mut Rng, model: &Model, form: Form, elems: usize) -> (Vec<u128>, Form) {
    let (dtype, words) = model.layout(form);
    let element = |_| (0..words).map(|i| word(rng, dtype) << (64 * i)).sum();
    ((0..elems).map(element).collect(), form)
}

fn pack(values: &[u128], bytes: usize) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(bytes)).collect()
}

fn reduction(model: &Model) -> Option<Reduction> {
    Reduction::new(model.dtype, model.op, model.ranks, model.wide_halves)
}

/// Reduces at a random placement in the three rooms at `base`, and checks the result and the bytes
/// around it.
fn check(rig: &mut Rig, base: u64, model: &Model, into: Form, sources: &[(Vec<u128>, Form)]) {
    const FENCE: [u8; 32] = [0xc3; 32];
    let (elems, shared_skip, placement) =
        (sources[0].0.len(), rig.rng.usize(..16), rig.rng.u8(..4));
    let mut place = |room: usize, form| {
        let skip = match placement {
            0 => rig.rng.usize(..32),
            1 => rig.rng.usize(..16) * model.bytes(form),
            _ => shared_skip * model.bytes(form),
        };
        (base + (room * ROOM + FENCE.len() + skip) as u64, form)
    };
    let mut target = place(2, into);
    let at: Vec<_> = sources.iter().enumerate().map(|(i, source)| place(i, source.1)).collect();
    let alias = at[rig.rng.usize(..at.len())];
    if rig.rng.bool() && model.bytes(alias.1) == model.bytes(into) {
        target.0 = alias.0;
    }
    let (bytes, fenced) = (elems * model.bytes(into), target.0 - FENCE.len() as u64);
    rig.write(fenced, &vec![FENCE[0]; bytes + 2 * FENCE.len()]);
    for ((values, form), at) in sources.iter().zip(&at) {
        rig.write(at.0, &pack(values, model.bytes(*form)));
    }
    let (reduction, with) = (reduction(model).unwrap(), at.get(1).copied());
    // SAFETY: each operand fits its room, and the read below waits for the kernel.
    let ticket = unsafe { rig.queue.reduce(&reduction, target, at[0], with, elems as u64) };
    rig.queue.wait(ticket.unwrap()).unwrap();
    let got = rig.read(fenced, bytes + 2 * FENCE.len());

    let (before, rest) = got.split_at(FENCE.len());
    let (got, after) = rest.split_at(bytes);
    assert_eq!((before, after), (&FENCE[..], &FENCE[..]), "{model:?} {target:x?} {at:x?}");
    for (i, got) in got.chunks(model.bytes(into)).enumerate() {
        let value = |source: &(Vec<u128>, Form)| (source.0[i], source.1);
        let (from, with) = (value(&sources[0]), sources.get(1).map(value));
        let want = model.apply(into, from, with).to_le_bytes();
        assert_eq!(got, &want[..got.len()], "{model:?} [{i}] {target:x?} of {from:x?} {with:x?}");
    }
}

fn models() -> impl Iterator<Item = Model> {
    let pairs = DTYPES.into_iter().flat_map(|dtype| OPS.map(|op| (dtype, op)));
    pairs.flat_map(|(dtype, op)| {
        [false, true].map(|wide_halves| Model { dtype, op, ranks: 3, wide_halves })
    })
}

pub(crate) fn every_type_operator_and_form_matches_the_reference(rig: &mut Rig) {
    let memory = rig.device.alloc(3 * ROOM as u64).unwrap();
    let sources: [&[Form]; 6] = [
        &[Plain],
        &[Partial],
        &[Plain, Plain],
        &[Plain, Partial],
        &[Partial, Plain],
        &[Partial, Partial],
    ];
    for mut model in models() {
        assert_eq!(reduction(&model).is_some(), model.exists(), "{model:?}");
        let Some(reduction) = reduction(&model) else { continue };
        for (into, forms) in [Plain, Partial].into_iter().flat_map(|f| sources.map(|s| (f, s))) {
            assert_eq!(reduction.bytes(into), model.bytes(into) as u64, "{model:?}");
            for most in [2, 40, 200, 700, if model.op == Op::Avg { 5000 } else { 70 }] {
                model.ranks = RANKS[rig.rng.usize(..RANKS.len())];
                let elems = rig.rng.usize(..=most);
                let make = |&form| operand(&mut rig.rng, &model, form, elems);
                let operands: Vec<_> = forms.iter().map(make).collect();
                check(rig, memory.address(), &model, into, &operands);
            }
        }
    }
}

pub(crate) fn every_16_bit_float_matches_the_reference(rig: &mut Rig) {
    let memory = rig.device.alloc(3 * ROOM as u64).unwrap();
    for model in models().filter(|model| matches!(model.dtype, F16 | Bf16) && model.exists()) {
        let sources =
            [((0..1 << 16).collect(), Plain), operand(&mut rig.rng, &model, Plain, 1 << 16)];
        check(rig, memory.address(), &model, Plain, &sources);
    }
}

/// The result of the fixed tree, by the reference for two operands.
fn tree(model: &Model, into: Form, sources: &[u128]) -> u128 {
    let pair = |it: &[(u128, Form)]| (model.apply(Partial, it[0], Some(it[1])), Partial);
    let leaves = Vec::from_iter(sources.iter().map(|value| (*value, Plain)));
    let (paired, rest) = leaves.split_at(2 * (leaves.len() - (1 << leaves.len().ilog2())));
    let mut level = Vec::from_iter(paired.chunks(2).map(pair).chain(rest.iter().copied()));
    while level.len() > 2 {
        level = level.chunks(2).map(pair).collect();
    }
    model.apply(into, level[0], level.get(1).copied())
}

pub(crate) fn one_kernel_reduces_many_sources_in_the_fixed_tree(rig: &mut Rig) {
    const EACH: u64 = 8192;
    let memory = rig.device.alloc(EACH * (1 + MAX_SOURCES as u64)).unwrap();
    for mut model in models().filter(|model| model.wide_halves && model.exists()) {
        for count in 1..=MAX_SOURCES {
            model.ranks = count.try_into().unwrap();
            let (into, elems) = ([Plain, Partial][rig.rng.usize(..2)], rig.rng.usize(..200));
            let (shared_skip, is_aligned) = (rig.rng.usize(..16), rig.rng.bool());
            let mut place = |room: usize, form| {
                let skip = if is_aligned { shared_skip } else { rig.rng.usize(..16) };
                memory.address() + room as u64 * EACH + (skip * model.bytes(form)) as u64
            };
            let target = place(MAX_SOURCES, into);
            let at = Vec::from_iter((0..count).map(|room| place(room, Plain)));
            let sources = Vec::from_iter(at.iter().map(|at| {
                let (values, _) = operand(&mut rig.rng, &model, Plain, elems);
                rig.write(*at, &pack(&values, model.bytes(Plain)));
                values
            }));
            let (reduction, bytes) = (reduction(&model).unwrap(), elems * model.bytes(into));
            let after = rig.read(target + bytes as u64, 32);
            // SAFETY: each operand fits its room, and the read below waits for the kernel.
            let ticket =
                unsafe { rig.queue.reduce_all(&reduction, (target, into), &at, elems as u64) };
            rig.queue.wait(ticket.unwrap()).unwrap();
            let column = |index| Vec::from_iter(sources.iter().map(|it: &Vec<_>| it[index]));
            let want = Vec::from_iter((0..elems).map(|index| tree(&model, into, &column(index))));
            let want = [pack(&want, model.bytes(into)), after].concat();
            assert_eq!(rig.read(target, bytes + 32), want, "{model:?} {into:?} {at:x?}");
        }
    }
}

pub(crate) fn one_kernel_copies_many_ranges(rig: &mut Rig) {
    const EACH: usize = 40_000;
    for count in 1..=MAX_SOURCES {
        let (source, mut want) = (rig.random(count * EACH), rig.random(count * EACH));
        let (from, to) = (rig.holding(&source), rig.holding(&want));
        let moves = Vec::from_iter((0..count).map(|room| {
            let (skip, most) = (rig.rng.usize(..32), [1, 40, EACH - 32][rig.rng.usize(..3)]);
            let other = if rig.rng.bool() { skip } else { rig.rng.usize(..32) };
            let (read, written) = (room * EACH + skip, room * EACH + other);
            let bytes = rig.rng.usize(..most);
            want[written..][..bytes].copy_from_slice(&source[read..][..bytes]);
            let (from, to) = (from.address() + read as u64, to.address() + written as u64);
            Move { to, from, bytes: bytes as u64 }
        }));
        // SAFETY: the ranges are apart and inside the allocations, which outlive the wait.
        let ticket = unsafe { rig.queue.copy_all(&moves) };
        rig.queue.wait(ticket.unwrap()).unwrap();
        assert!(rig.read(to.address(), want.len()) == want, "{moves:x?}");
    }
}

/// Folds contributions as a ring does, against results that owe nothing to the model.
pub(crate) fn documented_results_hold(rig: &mut Rig) {
    let ones = [&[256.0][..], &[1.0; 15]].concat();
    let cases: [(_, _, _, &[f64], f64); 9] = [
        (Bf16, Op::Sum, false, &ones, 256.0),
        (Bf16, Op::Sum, true, &ones, 272.0),
        (F16, Op::Avg, false, &[65504.0; 3], 65504.0),
        (F64, Op::Avg, false, &[f64::MAX; 5], f64::MAX),
        (F64, Op::Avg, false, &[5e-324; 3], 5e-324),
        (F64, Op::Avg, false, &[-0.0; 3], -0.0),
        (F32, Op::Min, false, &[0.0, -0.0, 0.0], -0.0),
        (F32, Op::Max, false, &[-0.0, 0.0, -0.0], 0.0),
        (F32, Op::Sum, false, &[f64::INFINITY, f64::NEG_INFINITY], f64::NAN),
    ];
    for (dtype, op, wide_halves, values, want) in cases {
        let ranks = u32::try_from(values.len()).unwrap();
        let reduction = Reduction::new(dtype, op, ranks, wide_halves).unwrap();
        let words: Vec<_> = values.iter().map(|&value| encode(dtype, value)).collect();
        let (input, scratch) = (rig.holding(&pack(&words, 16)), rig.device.alloc(16).unwrap());
        let (first, sum) = ((input.address(), Plain), (scratch.address(), Partial));
        // SAFETY: each operand has 16 bytes, and the read below waits for the kernels.
        unsafe {
            for rank in 0..u64::from(ranks) {
                let from = (input.address() + 16 * rank, Plain);
                rig.queue.reduce(&reduction, sum, from, (rank > 0).then_some(sum), 1).unwrap();
            }
            let ticket = rig.queue.reduce(&reduction, first, sum, None, 1).unwrap();
            rig.queue.wait(ticket).unwrap();
        }
        let want = pack(&[encode(dtype, want)], width(dtype));
        assert_eq!(rig.read(first.0, want.len()), want, "{dtype:?} {op:?} of {values:?}");
    }
}

/// Doubles bytes in place, with marks on both sides of index 2^32 and past the end.
pub(crate) fn indices_go_past_32_bits(rig: &mut Rig) {
    let elems = (1 << 32) + 4099;
    let memory = rig.device.alloc(elems + 64).unwrap();
    let (all, marks) = ((memory.address() + 3, Plain), [0, (1 << 32) - 32, elems - 32]);
    let mark = rig.random(64);
    marks.iter().for_each(|at| rig.write(all.0 + at, &mark));
    let sum = Reduction::new(U8, Op::Sum, 2, false).unwrap();
    // SAFETY: the elements are inside the allocation, which outlives the wait.
    let ticket = unsafe { rig.queue.reduce(&sum, all, all, Some(all), elems).unwrap() };
    rig.queue.wait(ticket).unwrap();
    let doubled: Vec<_> = mark.iter().map(|byte| byte.wrapping_mul(2)).collect();
    assert_eq!(rig.read(all.0 + marks[0], 64), doubled);
    assert_eq!(rig.read(all.0 + marks[1], 64), doubled);
    assert_eq!(rig.read(all.0 + marks[2], 64), [&doubled[..32], &mark[32..]].concat());
}
