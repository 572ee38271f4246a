//! Makes 8-byte allreduces on the verbs link, for `cargo xtask bench instructions` to count under
//! callgrind.
//!
//! The device is simulated. Rank 0 enters each call once rank 1's message has been posted, so it
//! never waits.

use std::net::TcpListener;
use std::thread;

use ringspan::sim::{DeviceOptions, Fabric, FabricOptions};
use ringspan::{Communicator, Config, Op, Transport};

const WARM_UPS: u16 = 64;
const CALLS: u16 = 1024;

/// The only function whose instructions are counted.
#[inline(never)]
fn counted(comm: &mut Communicator, input: &[f32; 2], output: &mut [f32; 2]) {
    comm.all_reduce(input, output, Op::Sum).unwrap();
    std::hint::black_box(output);
}

fn main() {
    let fabric = Fabric::new(FabricOptions { scramble: false, ..FabricOptions::default() });
    let devices = [(); 2].map(|()| fabric.add_device(DeviceOptions::default()));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let [first, second] = [0, 1].map(|rank| {
        let mut config = Config::new(rank, 2, listener.local_addr().unwrap());
        (config.transport, config.simulated_devices) =
            (Transport::VERBS, vec![devices[rank].clone()]);
        config
    });
    let doorbells = |rank: usize| fabric.stats(&devices[rank]).doorbells;
    thread::scope(|scope| {
        let peer = scope.spawn(|| {
            let mut comm = Communicator::new(second).unwrap();
            for call in 0..WARM_UPS + CALLS {
                comm.all_reduce(&[f32::from(call); 2], &mut [0.0; 2], Op::Sum).unwrap();
            }
        });
        let mut comm = Communicator::with_listener(first, listener).unwrap();
        let (input, mut output) = ([1.0; 2], [0.0; 2]);
        for _ in 0..WARM_UPS {
            comm.all_reduce(&input, &mut output, Op::Sum).unwrap();
        }
        let before = doorbells(0);
        for call in WARM_UPS..WARM_UPS + CALLS {
            while doorbells(1) <= doorbells(0) && !peer.is_finished() {
                thread::yield_now();
            }
            counted(&mut comm, &input, &mut output);
            assert_eq!(output, [f32::from(call) + 1.0; 2]);
        }
        println!("calls {CALLS}\ndoorbells {}", doorbells(0) - before);
    });
}
