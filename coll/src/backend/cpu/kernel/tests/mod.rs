//! Tests of every instruction set that this CPU has.

mod conformance;
mod numerics;
mod reference;

use super::Kernels;
use super::table::{TABLES, Table};
use reference::{Bits, Case};
use ringspan_element::{Dtype, Form, Op, Reduction};

const FLOATS: [Dtype; 4] = [Dtype::F16, Dtype::Bf16, Dtype::F32, Dtype::F64];

fn supported_tables() -> Vec<&'static Table> {
    let (supported, lacking) = TABLES.iter().partition::<Vec<_>, _>(|table| (table.is_supported)());
    for table in lacking {
        println!("{}: skipped, as this CPU lacks it", table.name);
    }
    supported
}

fn seeded(seed: u64) -> fastrand::Rng {
    println!("seed {seed}");
    fastrand::Rng::with_seed(seed)
}

fn case(dtype: Dtype, op: Op, ranks: u32) -> Case {
    Case { dtype, op, ranks, reproducible: false }
}

fn kernels(table: &Table, case: Case) -> Kernels {
    Kernels::new(
        table,
        &Reduction::new(case.dtype, case.op, case.ranks, case.reproducible).unwrap(),
    )
}

fn pack(values: &[Bits], bytes: usize) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(bytes)).collect()
}

fn unpack(packed: &[u8], bytes: usize) -> Vec<Bits> {
    let value = |chunk: &[u8]| chunk.iter().rfold(0, |value, &byte| value << 8 | Bits::from(byte));
    packed.chunks(bytes).map(value).collect()
}

/// `Kernels::apply` on values in place of pointers.
fn apply(
    table: &Table,
    case: Case,
    into: Form,
    from: (&[Bits], Form),
    with: Option<(&[Bits], Form)>,
) -> Vec<Bits> {
    let elems = from.0.len();
    assert!(with.is_none_or(|with| with.0.len() == elems));
    let packed = |(values, form)| (pack(values, case.bytes(form)), form);
    let (from, with) = (packed(from), with.map(packed));
    let mut output = vec![0; elems * case.bytes(into)];
    // SAFETY: three separate vectors, each with `elems` elements of its form.
    unsafe {
        kernels(table, case).apply(
            (output.as_mut_ptr(), into),
            (from.0.as_ptr(), from.1),
            with.as_ref().map(|with| (with.0.as_ptr(), with.1)),
            elems,
            super::Store::Cached,
        );
    }
    unpack(&output, case.bytes(into))
}
