//! Calls that are each valid, but do not match.

use ringspan::Error;
use ringspan_tests::{DISAGREEMENTS, Rig, is_emulated, on_processes};

use crate::{assert_mentions, duplicate};

on_processes!(every_rank_sees_a_disagreement, a_receiver_sees_a_disagreement);

/// Long enough for grants.
const LONG: usize = 600_000;

fn every_rank_sees_a_disagreement(rig: Rig) {
    let groups = if is_emulated() { &[(3, 2)][..] } else { &[(2, 0), (5, 3)] };
    for &(size, odd) in groups {
        rig.job(size).run(|mut parent| {
            for (index, (difference, call, shown)) in DISAGREEMENTS.iter().enumerate() {
                let mut comm = duplicate(&mut parent);
                let outcome = call(&mut comm, parent.rank() == odd);
                let Err(error @ Error::Disagreement { what, sides, .. }) = &outcome else {
                    panic!("case {index} gave {outcome:?}");
                };
                assert_eq!(what, difference, "case {index}: {error}");
                assert!(sides.iter().any(|(member, _)| member.rank == odd), "{error}");
                assert_mentions(error, shown);
                assert_eq!(comm.barrier(), outcome, "a later call repeats the first error");
            }
        });
    }
}

fn a_receiver_sees_a_disagreement(rig: Rig) {
    rig.job(2).run(|mut parent| {
        for (sent, expected) in [(7, 9), (0, 9), (LONG, 9), (7, LONG), (LONG, LONG - 1)] {
            let mut comm = duplicate(&mut parent);
            let outcome = match comm.rank() {
                0 => comm.send(&vec![1u16; sent], 1).and_then(|()| comm.barrier()),
                _ => comm.recv(&mut vec![0u16; expected], 0),
            };
            let Err(error @ Error::Disagreement { what: "length", .. }) = &outcome else {
                panic!("{sent} elements for {expected} gave {outcome:?}");
            };
            assert_mentions(error, &[&format!(" {sent} u16"), &format!(" {expected} u16")]);
        }
    });
}

/// Types that are not numbers have no name in a signature, so only their sizes can tell them apart.
#[test]
fn records_of_different_sizes_disagree() {
    Rig::SimulatedInfiniBand.job(2).run(|mut comm| {
        let outcome = match comm.rank() {
            0 => comm.broadcast(&mut [[0u8; 3]; 2], 0),
            _ => comm.broadcast(&mut [[0u8; 5]; 2], 0),
        };
        let Err(error @ Error::Disagreement { what: "length", .. }) = &outcome else {
            panic!("{outcome:?}");
        };
        assert_mentions(error, &["6 bytes", "10 bytes"]);
    });
}
