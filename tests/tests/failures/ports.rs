//! Fabrics that are oddly cabled, and links that fail, under the real verbs stack. The tests make their
//! own Soft-RoCE devices, and run only in the throw-away guest.

use std::net::TcpListener;
use std::process::Command;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ringspan::{Communicator, Config, Op};
use ringspan_tests::{Rig, exit_rank, is_emulated, seed};

/// The longest that a test waits for something that should take seconds.
const PATIENCE: Duration = Duration::from_secs(90);

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// An interface's name and address. It has a device `test_<name>`, unless its name starts with `x`.
type End = (&'static str, &'static str);

const TWO_RAILS: [[End; 2]; 2] = [
    [("a0", "10.98.0.1/24"), ("b0", "10.98.0.2/24")],
    [("a1", "10.98.1.1/24"), ("b1", "10.98.1.2/24")],
];

/// Cables, which are removed again since every later job in the guest would use their devices too.
struct Cables<'a>(&'a [[End; 2]]);

impl<'a> Cables<'a> {
    fn lay(cables: &'a [[End; 2]]) -> Cables<'a> {
        assert!(is_emulated(), "this test changes the network, so it runs only in the guest");
        for [(first, _), (second, _)] in cables {
            shell(&format!("ip link add {first} type veth peer name {second}"));
        }
        for (end, address) in cables.as_flattened() {
            shell(&format!(
                "cd /proc/sys/net/ipv4/conf/{end}; echo 1 >accept_local; echo 1 >arp_ignore
                ip address add {address} dev {end}; ip link set {end} mtu 4200 up
                case {end} in x*) ;; *) rdma link add test_{end} type rxe netdev {end} ;; esac"
            ));
        }
        Cables(cables)
    }

    /// Runs two ranks, of which the first has the devices of side `a` and the second those of `b`.
    fn run(&self, body: impl Fn(Communicator) + Sync) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let [first, second] = [(0, "test_a"), (1, "test_b")].map(|(rank, devices)| {
            let mut config = Config::new(rank, 2, listener.local_addr().unwrap());
            config.device = devices.to_owned();
            config.job_name = "test".to_owned();
            config.transport = "verbs,tcp".parse().unwrap();
            config.timeout = PATIENCE;
            config
        });
        thread::scope(|scope| {
            scope.spawn(|| body(Communicator::new(second).unwrap()));
            body(Communicator::with_listener(first, listener).unwrap());
        });
    }

    /// Makes checked calls for as long as `meddle` runs.
    fn keep_busy_during(&self, meddle: impl FnOnce() + Send) {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meddle));
                is_over.store(true, Ordering::Relaxed);
                outcome.unwrap();
            });
            self.run(|mut comm| {
                assert_eq!(comm.summary().transport, "verbs");
                let (mut buffer, mut slice) = (comm.alloc(1 << 17).unwrap(), vec![0; 1 << 17]);
                for round in 0u32.. {
                    let data = if round % 2 == 0 { &mut buffer[..] } else { &mut slice[..] };
                    let value = |at: u32| at.wrapping_mul(0x9e37_79b9).wrapping_add(round);
                    (0..).zip(&mut *data).for_each(|(at, element)| *element = value(at));
                    comm.all_reduce_in_place(data, Op::Sum).unwrap();
                    assert!((0..).zip(&*data).all(|(at, sum)| *sum == value(at).wrapping_mul(2)));
                    let mut state = [round, is_over.load(Ordering::Relaxed).into()];
                    comm.all_reduce_in_place(&mut state, Op::Sum).unwrap();
                    assert_eq!(state[0], 2 * round);
                    if state[1] > 0 {
                        break;
                    }
                }
            });
        });
    }
}

impl Drop for Cables<'_> {
    fn drop(&mut self) {
        let ends = self.0.as_flattened().iter().filter(|(end, _)| !end.starts_with('x'));
        ends.for_each(|(end, _)| shell(&format!("rdma link delete test_{end}")));
        self.0.iter().for_each(|[(end, _), _]| shell(&format!("ip link delete {end}")));
    }
}

/// Waits until each of these interfaces has sent far more than probes do.
fn await_traffic(interfaces: &[&str]) {
    let sent = |interface: &&str| {
        let path = format!("/sys/class/net/{interface}/statistics/tx_bytes");
        std::fs::read_to_string(path).unwrap().trim().parse::<u64>().unwrap()
    };
    let (before, start) = (Vec::from_iter(interfaces.iter().map(sent)), Instant::now());
    while interfaces.iter().zip(&before).any(|(it, before)| sent(it) < before + (1 << 20)) {
        assert!(start.elapsed() < PATIENCE, "not all of {interfaces:?} carry traffic");
        thread::sleep(Duration::from_millis(100));
    }
}

#[test]
#[ignore = "needs the guest; see cargo xtask test verbs"]
fn softroce_rails_are_found_in_any_order_and_beside_unconfigured_ports() {
    let cables = [
        [("a0", "169.254.3.1/16"), ("xa", "169.254.3.2/32")],
        [("b0", "169.254.4.1/16"), ("xb", "169.254.4.2/32")],
        [("a1", "10.98.0.1/24"), ("b2", "10.98.0.2/24")],
        [("a2", "10.98.1.1/24"), ("b1", "10.98.1.2/24")],
    ];
    Cables::lay(&cables).keep_busy_during(|| await_traffic(&["a1", "a2", "b1", "b2"]));
}

#[test]
#[ignore = "needs the guest; see cargo xtask test verbs"]
fn a_job_whose_softroce_ports_reach_nothing_runs_on_tcp() {
    let cables = [
        [("a0", "10.98.0.1/24"), ("xa", "10.98.8.1/32")],
        [("b0", "10.98.0.2/24"), ("xb", "10.98.9.1/32")],
    ];
    Cables::lay(&cables).run(|mut comm| {
        let mut data = vec![1u32; 10_000];
        comm.all_reduce_in_place(&mut data, Op::Sum).unwrap();
        assert_eq!((comm.summary().transport.as_str(), data), ("tcp", vec![2; 10_000]));
    });
}

#[test]
#[ignore = "needs the guest; see cargo xtask test verbs"]
fn the_only_softroce_link_may_flap() {
    Cables::lay(&TWO_RAILS[..1]).keep_busy_during(|| {
        await_traffic(&["a0"]);
        shell("ip link set b0 down; sleep 2; ip link set b0 up");
        await_traffic(&["a0"]);
    });
}

#[test]
#[ignore = "needs the guest; see cargo xtask test verbs"]
fn either_softroce_rail_carries_on_alone_and_is_used_again() {
    Cables::lay(&TWO_RAILS).keep_busy_during(|| {
        await_traffic(&["a0", "a1"]);
        shell("ip link set b0 down");
        await_traffic(&["a1"]);
        // The address comes back later than the port, as it does by DHCP.
        shell("ip address flush dev b0; ip link set b0 up; sleep 3");
        shell("ip address add 10.98.0.2/24 dev b0");
        await_traffic(&["a0", "a1"]);
        // This time the ports stay up.
        shell("tc qdisc add dev b1 root netem loss 100%; sleep 1");
        await_traffic(&["a0", "b0"]);
        shell("tc qdisc delete dev b1 root");
        await_traffic(&["b0", "b1"]);
    });
}

/// It lasts for `RINGSPAN_TEST_SOAK` seconds, by default 10.
#[test]
#[ignore = "needs the guest; see cargo xtask test verbs"]
fn a_soak_on_softroce_rails_that_come_and_go() {
    let seconds = std::env::var("RINGSPAN_TEST_SOAK").map_or(10, |text| text.parse().unwrap());
    Cables::lay(&TWO_RAILS).keep_busy_during(|| {
        await_traffic(&["a0", "a1"]);
        let (mut random, start, mut flaps) = (fastrand::Rng::with_seed(seed()), Instant::now(), 0);
        while start.elapsed().as_secs() < seconds {
            let end = ["a0", "a1", "b0", "b1"][random.usize(..4)];
            for state in ["down", "up"] {
                shell(&format!("ip link set {end} {state}"));
                thread::sleep(Duration::from_millis(random.u64(..2500)));
            }
            flaps += 1;
        }
        await_traffic(&["a0", "a1", "b0", "b1"]);
        println!("{flaps} flaps, with RINGSPAN_TEST_SEED={}", seed());
    });
}

#[test]
#[ignore = "needs the guest; see cargo xtask test verbs"]
fn a_send_that_is_lost_on_softroce_arrives_though_its_sender_makes_no_further_call() {
    let received = Barrier::new(2);
    Cables::lay(&TWO_RAILS).run(|mut comm| {
        let peer = 1 - comm.rank();
        comm.send_recv(&[0u8; 5000], peer, &mut [0u8; 5000], peer).unwrap();
        comm.barrier().unwrap();
        let mut last = [7u8];
        let outcome = match comm.rank() {
            0 => {
                shell("tc qdisc add dev a0 root netem loss 100%");
                comm.send(&last, 1)
            }
            _ => {
                last = [0];
                comm.recv(&mut last, 0)
            }
        };
        received.wait();
        assert_eq!((outcome, last), (Ok(()), [7]));
    });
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
