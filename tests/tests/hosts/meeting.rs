//! Ranks that meet through NAT, firewalls, and addresses that differ from host to host.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use ringspan::{Config, Error};
use ringspan_tests::{Job, Start};

use crate::namespaces::{NODES, meet_at_name};
use crate::process::listeners;
use crate::try_calls;

/// Well below the 30 s for which an outage is waited out.
const PROMPTLY: Duration = Duration::from_secs(20);

/// A second network, 10.78.0.0/24, which node 0 shares with the others. They leave the first.
const OTHER_NETWORK: &str = "ip address add 10.78.0.$((NODE + 1))/24 dev eth0
    [ $NODE = 0 ] || ip address delete 10.77.0.$((NODE + 1))/24 dev eth0";

/// Connects all pairs of ranks, and gives the addresses at which this one listens.
fn work(start: Start<'_>) -> Vec<IpAddr> {
    let mut comm = start.connect().unwrap();
    try_calls(&mut comm).unwrap();
    listeners().iter().map(|addr| addr.ip()).collect()
}

fn meet_at(start: &mut Start<'_>, addr: &str) {
    (start.config.addr, start.listener) = (addr.into(), None);
}

/// Takes the settings that a script would give with `torchrun`'s variables, and any others.
fn meet_at_master(start: &mut Start<'_>, master: &str, others: &[(&str, &str)]) {
    let (rank, size) = (start.config.rank.to_string(), start.config.size.to_string());
    let usual = [
        ("RANK", &*rank),
        ("WORLD_SIZE", &size),
        ("MASTER_ADDR", master),
        ("MASTER_PORT", "29511"),
    ];
    for (name, value) in usual.iter().chain(others) {
        // SAFETY: the only other thread of this rank is the harness's, which waits for this one.
        unsafe { std::env::set_var(name, value) };
    }
    let mut config = Config::from_env().unwrap();
    (config.timeout, config.transport) = (start.config.timeout, start.config.transport);
    config.secret = std::mem::take(&mut start.config.secret);
    (start.config, start.listener) = (config, None);
}

/// Every rank must be told why, so none can take another for dead.
#[track_caller]
fn assert_refused_promptly(start: Start<'_>, parts: &[&str]) {
    let began = Instant::now();
    let error = start.connect().unwrap_err();
    assert!(matches!(error, Error::Startup { .. }), "{error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
    assert!(began.elapsed() < PROMPTLY, "{:?}", began.elapsed());
}

/// Rank 0 cannot dial the service's address itself, as in a pod without hairpin NAT.
#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn rank_0_is_behind_a_service_address() {
    let job = Job::placed(&[0, 1, 1, 2, 2, 1, 2]).configure_nodes(
        "[ $NODE != 0 ] || exit 0
        ip route add 10.96.0.0/24 dev eth0
        nft 'add table ip nat; add chain ip nat out { type nat hook output priority -100; }
            add rule ip nat out ip daddr 10.96.0.50 tcp dport { 29400, 61000-65535 } \
                dnat to 10.77.0.1'",
    );
    for ifname in ["", "eth0"] {
        job.launch(|mut start| {
            meet_at_name(&mut start, &["10.96.0.50"]);
            start.config.ifname = ifname.into();
            work(start);
        });
    }
    job.launch(|mut start| {
        meet_at_master(&mut start, "10.96.0.50", &[("RINGSPAN_PORTS", "61000-61100")]);
        work(start);
    });
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn a_second_rank_0_on_another_host_fails_both_start_ups() {
    Job::placed(&[0, 1]).launch(|mut start| {
        start.config.rank = 0;
        assert_refused_promptly(start, &["two processes claim to be rank 0"]);
    });
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn containers_with_one_address_meet_through_published_ports() {
    for own in ["10.77.0.1:29400", "0.0.0.0:29400", "172.17.0.2:29400"] {
        Job::placed(&NODES).in_containers("29400-29420").launch(|mut start| {
            let addr = if NODES[start.config.rank] == 0 { own } else { "10.77.0.1:29400" };
            meet_at(&mut start, addr);
            start.config.ports = Some(29401..=29420);
            work(start);
        });
    }
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn containers_that_publish_only_the_meeting_port_are_told_so() {
    Job::placed(&[0, 1]).in_containers("29400").launch(|mut start| {
        meet_at(&mut start, "10.77.0.1:29400");
        assert_refused_promptly(
            start,
            &["172.17.0.2:", "10.77.0.1:", "container", "RINGSPAN_PORTS"],
        );
    });
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn rank_0_is_told_that_it_is_localhost() {
    let cases = [
        ("localhost", None),
        ("0.0.0.0", None),
        ("localhost", Some(("NCCL_SOCKET_IFNAME", "eth0"))),
        ("127.0.0.1", Some(("NCCL_SOCKET_IFNAME", "eth0"))),
        ("127.0.0.1", Some(("LOCAL_WORLD_SIZE", "2"))),
    ];
    for (own, other) in cases {
        Job::placed(&[0, 1, 0, 1]).launch(|mut start| {
            let master = if start.config.rank % 2 == 0 { own } else { "10.77.0.1" };
            meet_at_master(&mut start, master, other.as_slice());
            work(start);
        });
    }
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn a_job_on_one_host_stays_on_loopback() {
    for (master, other) in [("127.0.0.1", None), ("localhost", Some(("LOCAL_WORLD_SIZE", "2")))] {
        Job::placed(&[0, 0]).launch(|mut start| {
            meet_at_master(&mut start, master, other.as_slice());
            assert_eq!(work(start), [IpAddr::from([127, 0, 0, 1])]);
        });
    }
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn the_others_know_rank_0_on_another_network() {
    let job = Job::placed(&NODES).configure_nodes(OTHER_NETWORK);
    let address = |start: &Start<'_>| ["10.77.0.1", "10.78.0.1"][NODES[start.config.rank].min(1)];
    job.launch(|mut start| {
        let address = address(&start);
        meet_at_name(&mut start, &[address]);
        work(start);
    });
    job.launch(|mut start| {
        let address = address(&start);
        meet_at_master(&mut start, address, &[]);
        work(start);
    });
}

/// The firewall is on rank 0's host, and then on that of the last rank, which has no child.
#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn a_firewall_is_named_with_the_fix_and_the_fix_works() {
    const FIREWALL: &str = r#"[ $NODE = 1 ] || exit 0
        nft 'add table ip wall; add chain ip wall in { type filter hook input priority 0; }
            add rule ip wall in iifname "eth0" tcp flags syn / syn,ack \
                tcp dport != { 29400, 31000-31009 } drop'"#;
    for (nodes, root) in [([1, 0, 0], "10.77.0.2:29400"), ([0, 0, 1], "10.77.0.1:29400")] {
        let job = Job::placed(&nodes).configure_nodes(FIREWALL);
        job.launch(|mut start| {
            meet_at(&mut start, root);
            assert_refused_promptly(start, &["at 10.77.0.2:", "firewall", "RINGSPAN_PORTS"]);
        });
        job.launch(|mut start| {
            meet_at(&mut start, root);
            start.config.ports = Some(31000..=31009);
            work(start);
        });
    }
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn ranks_that_reach_rank_0_but_not_each_other_are_told_so() {
    let apart = "[ $NODE = 0 ] || ip route add unreachable 10.77.0.$((4 - NODE))";
    Job::placed(&[0, 1, 2]).configure_nodes(apart).launch(|start| {
        assert_refused_promptly(start, &["cannot reach rank", "at 10.77.0.", "RINGSPAN_IFNAME"]);
    });
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn an_interface_without_carrier_is_passed_over() {
    let unplugged = "ip link add name ib0 up type veth peer name stub
        ip address add 10.78.0.$((NODE + 1))/24 dev ib0
        ip link add link eth0 name ib1 up type macvlan mode bridge
        ip address add 10.79.0.$((NODE + 1))/24 dev ib1";
    Job::placed(&[0, 1]).configure_nodes(unplugged).launch(|mut start| {
        let expected = format!("10.79.0.{}", start.config.rank + 1).parse::<IpAddr>().unwrap();
        start.config.ifname = "ib".into();
        assert_eq!(work(start), [expected]);
    });
}

/// Each node has another link before its `eth0`, and the index 100 is that of `eth0` only on node 0.
#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn ranks_meet_at_a_link_local_address() {
    let job = Job::placed(&NODES).configure_nodes(
        "ip link add name other index 7 up type veth peer name stub index 8
        ip link set stub addrgenmode none up
        ip address add fe80::99/64 dev other nodad
        echo 50 >/proc/sys/net/ipv6/neigh/other/retrans_time_ms
        ip address add fe80::$((NODE + 1))/64 dev eth0 nodad",
    );
    for (zone, ifname) in [("%eth0", ""), ("%eth0", "eth0"), ("%100", ""), ("", "")] {
        job.launch(|mut start| {
            meet_at(&mut start, &format!("[fe80::1{zone}]:29400"));
            start.config.ifname = ifname.into();
            let is_link_local = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
            assert!(matches!(work(start)[..], [ip] if is_link_local(ip)));
        });
    }
}
