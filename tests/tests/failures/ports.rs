//! Links that fail under the real verbs stack. The tests make their own Soft-RoCE devices, and
//! run only in the throw-away guest.

use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ringspan::{Communicator, Config, Error, Op, Transport};
use ringspan_tests::{Rig, exit_rank, is_emulated};

use crate::departures::reduce_until_error;

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Two cables, each between a device of side `a` and one of side `b`.
const CABLES: &str = "for n in 0 1; do
    ip link add a$n type veth peer name b$n
    ip address add 10.98.$n.1/24 dev a$n; ip address add 10.98.$n.2/24 dev b$n
    for end in a$n b$n; do
        echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local
        ip link set $end mtu 4200 up; rdma link add test_$end type rxe netdev $end
    done
done";

/// Every later job in the guest would use these devices too, and take twice as long.
const REMOVAL: &str = "for n in 0 1; do
    rdma link delete test_a$n; rdma link delete test_b$n; ip link delete a$n
done";

#[test]
#[ignore = "needs the guest; see cargo xtask test verbs"]
fn a_softroce_link_that_goes_down_is_named_and_the_other_carries_on() {
    assert!(is_emulated(), "this test changes the network, so it runs only in the guest");
    shell(CABLES);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (addr, (running, started)) = (listener.local_addr().unwrap(), mpsc::channel());
    let live = |rank: usize, listener: Option<TcpListener>| {
        let mut config = Config::new(rank, 3, addr);
        config.device = ["test_a", "test_b", "test_b"][rank].to_owned();
        (config.transport, config.timeout) = (Transport::VERBS, Duration::from_secs(90));
        let comm = match listener {
            Some(listener) => Communicator::with_listener(config, listener),
            None => Communicator::new(config),
        };
        let mut comm = comm.unwrap();
        assert_eq!(comm.summary().devices.len(), 2);
        let mut data = comm.alloc::<u32>(1 << 18).unwrap();
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        running.send(()).unwrap();
        let error = reduce_until_error(&mut comm, &mut data);
        println!("rank {rank}: {error}");
        let Error::Link { reason, .. } = &error else { panic!("{error}") };
        assert!(reason.contains("test_a0:1 is down") || reason.contains("test_b0:1 is down"));

        let mut comm = comm.shrink().unwrap();
        assert_eq!((comm.size(), comm.summary().devices.len()), (3, 1));
        data.fill(2);
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        assert!(data.iter().all(|element| *element == 6));
    };
    thread::scope(|scope| {
        for (rank, listener) in [Some(listener), None, None].into_iter().enumerate() {
            scope.spawn(move || live(rank, listener));
        }
        (0..3).for_each(|_| started.recv_timeout(Duration::from_secs(90)).unwrap());
        thread::sleep(Duration::from_millis(200));
        shell("ip link set a0 down");
    });
    shell(REMOVAL);
}

/// The message's first packet is lost, so only a queue pair that outlives the call sends it again.
#[test]
#[ignore = "needs the guest; see cargo xtask test verbs"]
fn an_exit_loses_no_send_on_a_lossy_softroce_link() {
    assert!(is_emulated(), "this test changes the network, so it runs only in the guest");
    Rig::Verbs.job(2).launch(|mut start| {
        let (rank, peer) = (start.config.rank, 1 - start.config.rank);
        start.config.device = format!("=rxe{rank}");
        let mut comm = start.connect().unwrap();
        comm.send_recv(&[0u8; 5000], peer, &mut [0u8; 5000], peer).unwrap();
        comm.barrier().unwrap();
        if rank == 1 {
            let mut last = [0u8];
            comm.recv(&mut last, 0).unwrap();
            return assert_eq!(last, [7]);
        }
        let on_all_links =
            |command: &str| shell(&format!("for link in lo eth0; do {command}; done"));
        on_all_links("tc qdisc add dev $link root netem loss 100%");
        comm.send(&[7u8], 1).unwrap();
        on_all_links("tc qdisc delete dev $link root");
        exit_rank();
    });
}
