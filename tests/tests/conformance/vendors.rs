//! A short suite on each vendor's simulated NIC. The whole one is `-- --ignored every_vendor`.

use std::sync::atomic::{AtomicUsize, Ordering};

use ringspan::Op;
use ringspan_tests::{Checker, Reduce, Rig};

/// The lengths lie around the vendors' inline limits, and beyond an eager message and a chunk.
#[test]
fn every_call_gives_the_right_bytes() {
    Rig::SimulatedVendors.job(3).run(|mut comm| {
        let mut checker = Checker::new(&mut comm);
        for len in [0, 1, 90, 4097] {
            checker.everything::<u8>(len);
        }
        for len in (8..=232).step_by(8) {
            checker.reduces::<u8>(Reduce::All, Op::Max, len);
        }
        checker.reduces::<u64>(Reduce::All, Op::Sum, 50_000);
    });
}

/// A repair stops and destroys queue pairs, which is where providers differ most.
#[test]
fn calls_go_on_when_a_port_goes_down() {
    Rig::SimulatedVendors.job(2).run_simulated(|mut comm, fabric, devices| {
        let rank = comm.rank();
        let mut checker = Checker::new(&mut comm);
        for round in 0..3 {
            if (rank, round) == (0, 1) {
                fabric.set_port_active(&devices[0], false);
            }
            checker.reduces::<u64>(Reduce::All, Op::Sum, 1);
            checker.reduces::<u64>(Reduce::All, Op::Sum, 5000);
        }
    });
}

#[test]
fn connections_use_ece_on_the_one_vendor_that_has_it() {
    let ranks_with_ece = AtomicUsize::new(0);
    Rig::SimulatedVendors.job(2).run_simulated(|mut comm, fabric, devices| {
        comm.barrier().unwrap();
        let has_ece = devices.iter().all(|device| fabric.stats(device).ece_connections > 0);
        ranks_with_ece.fetch_add(has_ece.into(), Ordering::Relaxed);
    });
    assert_eq!(ranks_with_ece.into_inner(), 2);
}
