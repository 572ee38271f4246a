//! Each kernel against the reference, over lengths, alignments, aliasing and special values.

use fastrand::Rng;

use super::reference::{Bits, Case, encode, infinity, is_float, sign_bit};
use super::{apply, kernels, pack, seeded, supported_tables, unpack};
use crate::backend::cpu::kernel::{Store, copy};
use ringspan_element::Form::{self, Partial, Plain};
use ringspan_element::{Dtype, Op};

const STORES: [Store; 4] = [Store::Cached, Store::Vectors, Store::Prefetched, Store::Streamed];

const GUARD: u8 = 0xa5;

fn cases(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for (dtype, op) in
        Dtype::ALL.into_iter().flat_map(|dtype| Op::ALL.iter().map(move |&op| (dtype, op)))
    {
        cases.extend([false, true].map(|reproducible| Case { dtype, op, ranks: 3, reproducible }));
        if op == Op::Avg {
            let counts = [1, 2, rng.u32(4..1000), 1 << 20, u32::MAX];
            cases.extend(counts.map(|ranks| Case { dtype, op, ranks, reproducible: false }));
        }
    }
    cases
}

/// The forms of the destination and of the sources.
fn forms() -> impl Iterator<Item = (Form, Form, Option<Form>)> {
    [Plain, Partial].into_iter().flat_map(|into| {
        [Plain, Partial]
            .into_iter()
            .flat_map(move |from| [None, Some(Plain), Some(Partial)].map(|with| (into, from, with)))
    })
}

fn special_values(dtype: Dtype) -> Vec<Bits> {
    let sign = sign_bit(dtype);
    let mut values = vec![0, 1, 2, sign - 1];
    if is_float(dtype) {
        let (infinity, one) = (infinity(dtype), encode(dtype, 1.0));
        let min_normal = 1 << infinity.trailing_zeros();
        values.extend([min_normal - 1, min_normal, one, one + 1]);
        values.extend([infinity - 1, infinity, infinity + 1]);
    }
    values.iter().flat_map(|&value| [value, value | sign]).collect()
}

fn random_value(rng: &mut Rng, dtype: Dtype) -> Bits {
    match rng.u8(..4) {
        0 => rng.choice(special_values(dtype)).unwrap(),
        1 | 2 if is_float(dtype) => encode(dtype, f64::from(rng.i32(..)) / 3e8),
        _ => rng.u128(..2 * sign_bit(dtype)),
    }
}

fn random_values(rng: &mut Rng, case: Case, form: Form, elems: usize) -> Vec<Bits> {
    let mut value = || match form {
        Plain => random_value(rng, case.dtype),
        Partial if case.is_pair() => {
            let tiny = rng.u128(..1 << 58) | rng.u128(..2) << 63;
            random_value(rng, Dtype::F64) | tiny << 64
        }
        Partial => random_value(rng, case.accumulator()),
    };
    (0..elems).map(|_| value()).collect()
}

/// Bytes at a random alignment, between guards.
struct Guarded {
    memory: Vec<u8>,
    start: usize,
    bytes: usize,
}

impl Guarded {
    fn new(rng: &mut Rng, contents: &[u8]) -> Guarded {
        let mut memory = vec![GUARD; contents.len() + 256];
        let start = 64 + if rng.bool() { rng.usize(..64) } else { 16 * rng.usize(..4) };
        memory[start..][..contents.len()].copy_from_slice(contents);
        Guarded { memory, start, bytes: contents.len() }
    }

    fn pointer(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.start)
    }

    fn contents(&self) -> &[u8] {
        let (before, rest) = self.memory.split_at(self.start);
        let (contents, after) = rest.split_at(self.bytes);
        assert!(before.iter().chain(after).all(|&byte| byte == GUARD), "wrote out of bounds");
        contents
    }
}

#[test]
fn a_reduction_exists_and_is_wide_as_documented() {
    for case in cases(&mut seeded(1)) {
        let made =
            ringspan_element::Reduction::new(case.dtype, case.op, case.ranks, case.reproducible);
        let expected = case.exists().then(|| case.is_wide());
        assert_eq!(made.map(|kernels| kernels.is_wide()), expected, "{case:?}");
    }
    assert_eq!(super::Table::best().name, supported_tables()[0].name);
}

#[test]
fn kernels_match_the_reference_at_any_length_alignment_and_aliasing() {
    const MOST: usize = 1100;
    let (mut rng, tables) = (seeded(2), supported_tables());
    for case in cases(&mut rng).into_iter().filter(|case| case.exists()) {
        for (into, from, with) in forms() {
            let forms = [from, with.unwrap_or(from), into];
            let [a, b] = [0, 1].map(|i| random_values(&mut rng, case, forms[i], 211));
            let model = |(&a, &b)| case.apply(into, (a, from), with.map(|with| (b, with)));
            let expected: Vec<Bits> = a.iter().zip(&b).map(model).collect();
            let sizes = forms.map(|form| case.bytes(form));
            let packed = [(&a, 0), (&b, 1), (&expected, 2)]
                .map(|(values, i)| pack(values, sizes[i]).repeat(1 + MOST / values.len()));

            for (table, elems) in (0..=200)
                .chain([MOST])
                .flat_map(|elems| tables.iter().map(move |table| (table, elems)))
            {
                let [a, b, expected] = [0, 1, 2].map(|i| &packed[i][..elems * sizes[i]]);
                let mut operands = [a, b, &vec![GUARD; expected.len()]]
                    .map(|contents| Guarded::new(&mut rng, contents));
                let pointers = operands.each_mut().map(Guarded::pointer);
                let target = Some(rng.usize(..3)).filter(|&i| sizes[i] == sizes[2]).unwrap_or(2);
                let store = STORES[rng.usize(..STORES.len())];
                // SAFETY: each operand has `elems` elements, and the target has the output's width.
                unsafe {
                    kernels(table, case).apply(
                        (pointers[target], into),
                        (pointers[0], from),
                        with.map(|with| (pointers[1].cast_const(), with)),
                        elems,
                        store,
                    );
                }
                let got = operands[target].contents();
                if got != expected {
                    let name = table.name;
                    println!("{name} {case:?} {forms:?}, into operand {target}, {store:?}");
                    assert_eq!(unpack(got, sizes[2]), unpack(expected, sizes[2]));
                }
            }
        }
    }
}

#[test]
fn every_pair_of_special_values_matches_the_reference_and_commutes() {
    let tables = supported_tables();
    for case in cases(&mut seeded(3)).into_iter().filter(|case| case.exists()) {
        let values = special_values(case.dtype);
        let (a, b): (Vec<Bits>, Vec<Bits>) =
            values.iter().flat_map(|&a| values.iter().map(move |&b| (a, b))).unzip();
        for into in [Plain, Partial] {
            let model = |(&a, &b)| case.apply(into, (a, Plain), Some((b, Plain)));
            let expected: Vec<Bits> = a.iter().zip(&b).map(model).collect();
            for table in &tables {
                for (a, b) in [(&a, &b), (&b, &a)] {
                    let got = apply(table, case, into, (a, Plain), Some((b, Plain)));
                    assert_eq!(got, expected, "{} {case:?} into {into:?}", table.name);
                }
            }
        }
    }
}

#[test]
fn every_copy_covers_exactly_its_range() {
    let (mut rng, tables) = (seeded(4), supported_tables());
    for bytes in (0..400).chain([2047, 2048, 4801, 70_001]) {
        let data: Vec<u8> = (0..bytes).map(|_| rng.u8(..)).collect();
        for (table, store) in tables.iter().flat_map(|table| STORES.map(|it| (table, it))) {
            let mut from = Guarded::new(&mut rng, &data);
            let mut to = Guarded::new(&mut rng, &vec![GUARD; bytes]);
            // SAFETY: separate ranges of `bytes`, on a CPU that has the table's instruction set.
            unsafe { copy(table, to.pointer(), from.pointer(), bytes, store) };
            assert_eq!(to.contents(), data, "{} {store:?}", table.name);
        }
    }
}
