//! Links that fail under ranks that are real threads, on simulated NICs.

use std::net::TcpListener;
use std::sync::Barrier;
use std::thread;

use ringspan::sim::{DeviceOptions, Fabric, FabricOptions};
use ringspan::{Algorithm, Communicator, Config, Error, Op};
use ringspan_tests::{Rig, Tree};

use crate::assert_mentions;

#[test]
fn lost_sends_arrive_though_their_sender_makes_no_further_call() {
    let (sent, received) = (Barrier::new(2), Barrier::new(2));
    Rig::SimulatedRoce.job(2).run_simulated(|mut comm, fabric, devices| {
        let peer = 1 - comm.rank();
        comm.send_recv(&[0u8; 5000], peer, &mut [0u8; 5000], peer).unwrap();
        comm.barrier().unwrap();
        let mut outcomes = Vec::new();
        if comm.rank() == 0 {
            fabric.set_rail(&devices[0], 1);
            outcomes.extend((0..8).map(|value| comm.send(&[value], 1).map(|()| value)));
        }
        sent.wait();
        while outcomes.len() < 8 {
            let mut value = [-1];
            outcomes.push(comm.recv(&mut value, 0).map(|()| value[0]));
        }
        received.wait();
        assert_eq!(outcomes, Vec::from_iter((0..8).map(Ok)));
    });
}

#[test]
fn a_rank_that_leaves_first_repairs_the_link_that_has_lost_its_last_send() {
    Rig::SimulatedRoce.job(2).run_simulated(|mut comm, fabric, devices| {
        let peer = 1 - comm.rank();
        comm.send_recv(&[0u8; 5000], peer, &mut [0u8; 5000], peer).unwrap();
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            fabric.set_port_active(&devices[0], false);
            return comm.send(&[7], 1).unwrap();
        }
        let mut last = [0];
        comm.recv(&mut last, 0).unwrap();
        assert_eq!(last, [7]);
    });
}

#[test]
fn a_leader_reaches_its_aggregation_node_by_its_other_nic() {
    let job = Rig::SimulatedRoce.job(3).through(Tree::OneLevel);
    job.run_simulated(|mut comm, fabric, devices| {
        for round in 0..4 {
            if (round, comm.rank()) == (2, 1) {
                fabric.set_port_active(&devices[0], false);
            }
            let mut data = vec![round; 100_000];
            comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
            assert_eq!(data, vec![3 * round; 100_000]);
            assert_eq!(comm.last_algorithm(), Some(Algorithm::Aggregation));
        }
    });
}

/// Starts three ranks, of which the last has a NIC that reaches no other.
fn start_with_an_island(transport: &str) -> Vec<Result<Communicator, Error>> {
    let fabric = Fabric::new(FabricOptions::default());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (addr, mut listener) = (listener.local_addr().unwrap(), Some(listener));
    let start = |rank: usize| {
        let mut config = Config::new(rank, 3, addr);
        config.job_name = "test".to_owned();
        config.transport = transport.parse().unwrap();
        config.simulated_devices = vec![fabric.add_device(DeviceOptions::default())];
        fabric.set_rail(&config.simulated_devices[0], (rank == 2).into());
        let listener = listener.take();
        thread::spawn(move || match listener {
            Some(listener) => Communicator::with_listener(config, listener),
            None => Communicator::new(config),
        })
    };
    [0, 1, 2].map(start).into_iter().map(|thread| thread.join().unwrap()).collect()
}

#[test]
fn a_job_that_verbs_cannot_connect_uses_tcp_and_its_parts_use_what_they_can() {
    thread::scope(|scope| {
        for comm in start_with_an_island("verbs,tcp") {
            scope.spawn(move || {
                let mut comm = comm.unwrap();
                let mut part = comm.split(Some(comm.rank() / 2), 0).unwrap().unwrap();
                let expected =
                    [("tcp", 3), if comm.rank() < 2 { ("verbs", 2) } else { ("none", 1) }];
                for (comm, (transport, sum)) in [&mut comm, &mut part].into_iter().zip(expected) {
                    let mut data = vec![1; 10_000];
                    comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
                    assert_eq!((&*comm.summary().transport, data), (transport, vec![sum; 10_000]));
                }
            });
        }
    });
}

#[test]
fn without_tcp_such_a_job_is_told_which_ports_do_not_meet() {
    for comm in start_with_an_island("verbs") {
        assert_mentions(&comm.unwrap_err(), &["start-up", "rank 2", "to sim2:1", "allow tcp"]);
    }
}
