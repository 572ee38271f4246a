//! The model of time, at its defaults: 50 bytes a nanosecond, 1000 ns a hop, 50 ns a message.

use ringspan_verbs::sim::{Fabric, FabricOptions};
use ringspan_verbs::*;

use crate::rig::*;

/// Posts (sender, receiver, bytes, count) flows at time 0, each on its own queue pair, and returns
/// the nanosecond at which each one's last write completes.
fn finish_times(flows: &[(usize, usize, u32, usize)]) -> Vec<u128> {
    let fabric = Fabric::new(FabricOptions { scramble: false, move_payloads: false, ..stepped(0) });
    let ends = [(); 3].map(|()| End::on(&fabric));
    let regions = ends.each_ref().map(|end| end.pd.alloc(64 << 20, OPEN).unwrap());
    let mut pairs = Vec::new();
    for (id, &(from, to, bytes, count)) in (0..).zip(flows) {
        let mut pair = connect(&ends[from], &ends[to]);
        let opcode = Opcode::Write(Remote { addr: regions[to].addr(), rkey: regions[to].rkey() });
        let local = [Sge { addr: regions[from].addr(), bytes, lkey: regions[from].lkey() }];
        (0..count).for_each(|_| send(&mut pair.0, id, opcode, &local));
        pairs.push(pair);
    }
    let mut times = vec![0; flows.len()];
    while let Some(next) = fabric.next_event() {
        fabric.advance(next);
        while let Some(done) = ends.iter().find_map(End::poll) {
            done.result().unwrap();
            times[usize::try_from(done.id()).unwrap()] = fabric.now().as_nanos();
        }
    }
    times
}

#[test]
fn a_lone_message_cuts_through() {
    for bytes in [0, 100, 50_000, 50_000_000] {
        assert_eq!(finish_times(&[(0, 1, bytes, 1)]), [2050 + u128::from(bytes) / 50]);
    }
}

#[test]
fn back_to_back_requests_fill_a_port_in_both_directions() {
    for bytes in [4000, 50_000, 1_000_000] {
        let expected = 2050 + u128::from(bytes) * 2;
        assert_eq!(finish_times(&[(0, 1, bytes, 100), (1, 0, bytes, 100)]), [expected; 2]);
    }
}

#[test]
fn flows_share_the_sending_or_the_receiving_port() {
    for (from, to) in [(0, 2), (2, 1)] {
        for time in finish_times(&[(0, 1, 1_000_000, 50), (from, to, 1_000_000, 50)]) {
            assert!((1_990_000..2_005_000).contains(&time), "{time}");
        }
    }
}

#[test]
fn a_small_message_overtakes_a_large_one() {
    for (from, to) in [(0, 2), (2, 1)] {
        let times = finish_times(&[(0, 1, 50_000_000, 1), (from, to, 8, 2)]);
        assert!(times[1] < 2400, "{times:?}");
    }
}
