//! Every kind of disagreement: calls that are each valid, but do not match.

use ringspan::{Communicator, Op, Result};

/// Long enough for another algorithm than a short call's, and for grants.
const LONG: usize = 600_000;

/// A call whose arguments depend on whether this is the odd rank.
type Call = fn(&mut Communicator, bool) -> Result<()>;

fn sum(comm: &mut Communicator, len: usize) -> Result<()> {
    comm.all_reduce_in_place(&mut vec![0f32; len], Op::Sum)
}

fn gather(comm: &mut Communicator, len: usize) -> Result<()> {
    comm.all_gather_in_place(&mut vec![0f32; len * comm.size()])
}

/// What differs, the call, and what the message must show. Rank 1 must not be the odd one.
pub const DISAGREEMENTS: &[(&str, Call, &[&str])] = &[
    ("length", |it, odd| sum(it, if odd { 18 } else { 17 }), &["17 f32", "18 f32"]),
    ("length", |it, odd| sum(it, if odd { LONG } else { 2 }), &["600000 f32", "2 f32"]),
    ("length", |it, odd| sum(it, if odd { 0 } else { LONG }), &["600000 f32", " 0 f32"]),
    ("length", |it, odd| sum(it, LONG + usize::from(odd)), &["600000 f32", "600001 f32"]),
    ("length", |it, odd| gather(it, usize::from(odd)), &["all_gather", "0 f32", "1 f32"]),
    ("length", |it, odd| it.broadcast(&mut vec![0u8; 5 + usize::from(odd)], 0), &["5 u8", "6 u8"]),
    (
        "type",
        |it, odd| if odd { it.all_reduce_in_place(&mut [0i32; 9], Op::Sum) } else { sum(it, 9) },
        &["i32", "f32"],
    ),
    (
        "operator",
        |it, odd| it.all_reduce_in_place(&mut vec![0u8; LONG], if odd { Op::Max } else { Op::Min }),
        &["Max", "Min"],
    ),
    // Two ranks each take themselves for the root, and so need nothing from anyone.
    ("root", |it, odd| it.broadcast(&mut [0u8], if odd { it.rank() } else { 1 }), &["broadcast"]),
    ("root", |it, odd| it.gather(&[0u8; 0], &mut [0u8; 0], usize::from(odd)), &["gather"]),
    (
        "root",
        |it, odd| it.reduce(&vec![0u8; LONG], &mut vec![0u8; LONG], Op::Sum, usize::from(odd)),
        &["passed 0", "passed 1"],
    ),
    ("collective", |it, odd| if odd { it.barrier() } else { sum(it, 0) }, &["barrier"]),
    (
        "collective",
        |it, odd| if odd { gather(it, LONG / 4) } else { sum(it, LONG) },
        &["all_gather", "all_reduce"],
    ),
    (
        "counts",
        |it, odd| {
            let mut counts = vec![2; it.size()];
            counts[..2].copy_from_slice(if odd { &[1, 3] } else { &[3, 1] });
            it.all_gather_v(&vec![0u8; counts[it.rank()]], &mut vec![0u8; 2 * it.size()], &counts)
        },
        &["all_gather_v"],
    ),
    // The odd rank expects an element from a rank that has none for it.
    (
        "length",
        |it, odd| {
            let (none, mut expected) = (vec![0; it.size()], vec![0; it.size()]);
            expected[1] = usize::from(odd);
            it.all_to_all_v(&[0u8; 0], &none, &mut vec![0u8; expected[1]], &expected)
        },
        &["all_to_all_v", "0 u8", "1 u8"],
    ),
];
