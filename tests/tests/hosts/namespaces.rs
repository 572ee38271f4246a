//! Hosts that take root to imitate, and a network that breaks.

use std::net::IpAddr;
use std::process::Command;
use std::thread;

use ringspan::{Error, Op};
use ringspan_tests::{Job, Rig, Start, partition};

use crate::process::listeners;
use crate::sandbox::gather_registered;
use crate::{connect_impatiently, duplicate, exercise};

/// More ranks than rank 0 has children, so that some must reach another rank in the start-up.
pub(crate) const NODES: [usize; 7] = [0, 1, 0, 2, 1, 2, 0];

/// Every host has the same addresses on its containers' bridges, and lists them before its `eth0`.
const BRIDGES: &[&str] = &[
    "link add name docker0 up type bridge",
    "address add 172.17.0.1/16 dev docker0",
    "link add name br-5f2c up type bridge",
    "address add 172.18.0.1/16 dev br-5f2c",
];

/// Gives this thread, and those that it starts, mounts of their own with a `/dev/shm` of one page.
/// Then runs a shell command among them.
pub(crate) fn in_own_mounts(command: &str) {
    // SAFETY: this takes no pointer, and affects only the calling thread.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0, "a mount namespace needs root");
    let script =
        format!("mount --make-rprivate / && mount -t tmpfs -o size=4k tiny /dev/shm && {command}");
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success(), "{script}");
}

/// Makes the job meet at a name, which has these addresses on this rank's host.
pub(crate) fn meet_at_name(start: &mut Start<'_>, addresses: &[&str]) {
    let lines: String = addresses.iter().map(|address| format!("{address} node-a\n")).collect();
    in_own_mounts(&format!(
        "echo '{lines}' >/dev/shm/hosts && mount --bind /dev/shm/hosts /etc/hosts"
    ));
    (start.config.addr, start.listener) = ("node-a:29400".into(), None);
}

/// Runs calls in the job and in a part of it, and gives the addresses at which this rank listened.
fn work(start: Start<'_>) -> Vec<IpAddr> {
    let mut comm = start.connect().unwrap();
    exercise(&mut comm);
    let mut half = comm.split(Some(comm.rank() % 2), 0).unwrap().unwrap();
    exercise(&mut half);
    listeners().iter().map(|addr| addr.ip()).collect()
}

fn eth0(rank: usize) -> IpAddr {
    format!("10.77.0.{}", NODES[rank] + 1).parse().unwrap()
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn a_full_dev_shm_does_no_harm() {
    Rig::Shm.job(3).launch(|start| {
        in_own_mounts("head -c 4096 /dev/zero >/dev/shm/full");
        work(start);
    });
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn ranks_listen_on_eth0_alone_beside_container_bridges() {
    for ifname in ["", "^lo", "^lo,docker", "=eth0"] {
        Job::placed(&NODES).prepare_nodes(BRIDGES).launch(|mut start| {
            let rank = start.config.rank;
            start.config.ifname = ifname.into();
            assert_eq!(work(start), [eth0(rank)]);
        });
    }
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn a_host_name_resolves_to_docker0_first() {
    for ifname in ["", "^lo"] {
        Job::placed(&NODES).prepare_nodes(BRIDGES).launch(|mut start| {
            let rank = start.config.rank;
            meet_at_name(&mut start, &["172.17.0.1", "10.77.0.1"][NODES[rank].min(1)..]);
            start.config.ifname = ifname.into();
            let found = work(start);
            if NODES[rank] != 0 || !ifname.is_empty() {
                assert_eq!(found, [eth0(rank)]);
            }
        });
    }
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn a_host_name_resolves_to_127_0_1_1() {
    for ifname in ["", "^lo"] {
        Job::placed(&NODES).prepare_nodes(BRIDGES).launch(|mut start| {
            let rank = start.config.rank;
            meet_at_name(&mut start, &[if NODES[rank] == 0 { "127.0.1.1" } else { "10.77.0.1" }]);
            start.config.ifname = ifname.into();
            let found = work(start);
            if NODES[rank] != 0 || !ifname.is_empty() {
                assert_eq!(found, [eth0(rank)]);
            }
        });
    }
}

/// A lookup asks two questions a second, so a timeout of two seconds leaves time for few of them.
#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn a_silent_name_server_does_not_stretch_the_timeout() {
    Job::placed(&[0, 1]).launch(|mut start| {
        if start.config.rank == 0 {
            return;
        }
        let server = std::net::UdpSocket::bind("127.0.0.1:53").unwrap();
        in_own_mounts(
            "printf 'nameserver 127.0.0.1\noptions timeout:1 attempts:1\nsearch .\n' >/dev/shm/dns \
             && mount --bind /dev/shm/dns /etc/resolv.conf",
        );
        start.config.addr = "node-a.invalid:29400".into();
        start.config.timeout = std::time::Duration::from_secs(2);
        assert!(matches!(start.connect(), Err(Error::Startup { .. })));
        server.set_nonblocking(true).unwrap();
        let questions = std::iter::from_fn(|| server.recv(&mut [0; 512]).ok()).count();
        assert!((1..=8).contains(&questions), "{questions} questions");
    });
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn hosts_have_only_ipv6() {
    let job = Job::placed(&NODES).ipv6_only();
    for ifname in ["", "eth0"] {
        job.launch(|mut start| {
            start.config.ifname = ifname.into();
            assert!(work(start).iter().all(IpAddr::is_ipv6));
        });
    }
    // Debian gives a host's own name an IPv4 loopback address even so.
    for own in ["::1", "127.0.1.1"] {
        job.launch(|mut start| {
            let address = if NODES[start.config.rank] == 0 { own } else { "fd77::1" };
            meet_at_name(&mut start, &[address]);
            work(start);
        });
    }
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn ranks_share_memory_across_user_and_pid_namespaces() {
    for wrapper in [
        "unshare --user --map-root-user",
        "unshare --pid --kill-child",
        "unshare --user --map-root-user --pid --kill-child --mount-proc --ipc --uts",
    ] {
        Rig::Shm.job(3).under(wrapper).run(|mut comm| {
            exercise(&mut comm);
            assert!(!gather_registered(&mut comm).unwrap(), "the ranks are not apart");
            exercise(&mut duplicate(&mut comm));
        });
    }
}

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn a_partition_names_the_other_side() {
    let is_cut_off = |rank: usize| NODES[rank] == 1;
    Job::placed(&NODES).launch(|start| {
        let mut comm = connect_impatiently(start);
        let (own, mut data) = (comm.rank(), vec![0u32; 1 << 20]);
        let mut cutter = None;
        let error = loop {
            if let Err(error) = comm.all_reduce_in_place(&mut data, Op::Sum) {
                break error;
            }
            if own == 0 {
                cutter.get_or_insert_with(|| thread::spawn(|| partition(&[1])));
            }
        };
        let Error::Lost { rank, .. } = &error else { panic!("{error}") };
        assert_ne!(is_cut_off(rank.rank), is_cut_off(own), "{error}");
        cutter.into_iter().for_each(|cutter| cutter.join().unwrap());
    });
}

/// A second network on the same bridge. Node 2 has its address, but drops all that comes there.
const SECOND_NETWORK: &str = "
    ip link add link eth0 name eth1 up type macvlan mode bridge
    ip address add 10.78.0.$((NODE + 1))/24 dev eth1
    echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
    [ $NODE != 2 ] || nft 'add table ip cut
        add chain ip cut in { type filter hook input priority 0; }; add rule ip cut in iifname eth1 drop'";

#[test]
#[ignore = "needs root; see cargo xtask test namespaces"]
fn tcp_shares_messages_among_the_named_interfaces_that_work() {
    const BYTES: usize = 8 << 20;
    Job::placed(&[0, 1, 2]).configure_nodes(SECOND_NETWORK).launch(|mut start| {
        start.config.ifname = "eth0,eth1".into();
        let mut comm = start.connect().unwrap();
        exercise(&mut comm);
        let (rank, next) = (comm.rank(), (comm.rank() + 1) % 3);
        let (sent, mut got) = (vec![rank; BYTES / 8], vec![9; BYTES / 8]);
        let mut shares = (0..50).map(|_| {
            let before = bytes_sent("eth1");
            comm.send_recv(&sent, next, &mut got, (rank + 2) % 3).unwrap();
            comm.barrier().unwrap();
            assert!(got.iter().all(|it| *it == (rank + 2) % 3));
            (bytes_sent("eth1") - before) * 10 / BYTES
        });
        // A further socket may come after the first message has started.
        assert_eq!(shares.nth(4), Some(if rank == 0 { 5 } else { 0 }));
    });
}

fn bytes_sent(interface: &str) -> usize {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let counts = table.split_once(&format!("{interface}:")).unwrap().1;
    counts.split_whitespace().nth(8).unwrap().parse().unwrap()
}
