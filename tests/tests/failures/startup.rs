//! Ranks finding each other, as threads on loopback.

use std::io::{Read, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use ringspan::sim::{DeviceOptions, Fabric, FabricOptions};
use ringspan::{Algorithm, Communicator, Config, Error, Op, Transport};

use crate::assert_mentions;
use crate::meeting::{Meeting, PATIENCE, assert_all_refused, join, run, start};

#[test]
fn ranks_come_in_any_order() {
    for order in [[0, 1, 2, 3, 4, 5, 6], [6, 5, 4, 3, 2, 1, 0], [5, 2, 6, 0, 3, 1, 4]] {
        let meeting = Meeting::new();
        let configs = order.into_iter().map(|rank| {
            thread::sleep(Duration::from_millis(15));
            meeting.config(rank, 7)
        });
        assert_eq!(run(configs), vec![Ok(()); 7]);
    }
}

#[test]
fn ranks_meet_over_ipv6() {
    let Ok(meeting) = Meeting::at(Ipv6Addr::LOCALHOST.into()) else {
        // The harness would hide a plain print.
        return writeln!(std::io::stderr(), "skipped: this host has no IPv6 loopback").unwrap();
    };
    let configs = (0..6).map(|rank| {
        let mut config = meeting.config(rank, 6);
        config.transport = Transport::TCP;
        config
    });
    assert_eq!(run(configs), vec![Ok(()); 6]);
}

#[test]
fn ranks_meet_at_a_host_name() {
    let meeting = Meeting::new();
    let configs = (0..6).map(|rank| {
        let mut config = meeting.config(rank, 6);
        config.addr = format!("localhost:{}", meeting.addr.port());
        config
    });
    assert_eq!(run(configs), vec![Ok(()); 6]);
}

#[test]
fn groups_follow_each_other_at_one_address() {
    let meeting = Meeting::new();
    thread::scope(|scope| {
        for config in (0..4).map(|rank| meeting.config(rank, 4)) {
            scope.spawn(move || (0..5).for_each(|_| join(config.clone()).unwrap()));
        }
    });
}

/// One rank starts again at once. The others come when they notice, and keep their old communicators
/// for as long as they like.
#[test]
fn a_restarted_rank_rejoins_at_the_same_address_however_late_the_others_tear_down() {
    for restarted in [0, 1] {
        let meeting = Meeting::new();
        let live = |config: Config| {
            let mut old = Some(Communicator::new(config.clone()).unwrap());
            let (rank, comm) = (config.rank, old.as_mut().unwrap());
            let _unread = comm.send(&[99u64], (rank + 1) % 4);
            if rank != restarted {
                comm.barrier().unwrap_err();
                thread::sleep(Duration::from_millis(100) * u32::try_from(rank).unwrap());
            }
            old.take_if(|_| rank == restarted || rank == 2);
            let mut comm = Communicator::new(config).unwrap();
            let mut got = [0];
            comm.send_recv(&[7u64], (rank + 1) % 4, &mut got, (rank + 3) % 4).unwrap();
            assert_eq!(got, [7]);
            comm.barrier().unwrap();
        };
        thread::scope(|scope| {
            for config in (0..4).map(|rank| meeting.config(rank, 4)) {
                scope.spawn(move || live(config));
            }
        });
    }
}

/// News of the failure can reach a rank sooner than the roster does.
#[test]
fn a_first_call_that_fails_does_not_fail_the_start() {
    for _ in 0..20 {
        let meeting = Meeting::new();
        thread::scope(|scope| {
            for config in (0..24).map(|rank| meeting.config(rank, 24)) {
                scope.spawn(move || {
                    let mut comm = Communicator::new(config).unwrap();
                    let mut data = vec![0u8; 1 + comm.rank() % 2];
                    let outcome = comm.all_reduce_in_place(&mut data, Op::Sum);
                    assert!(matches!(outcome, Err(Error::Disagreement { .. })), "{outcome:?}");
                });
            }
        });
    }
}

#[test]
fn missing_ranks_are_listed() {
    let meeting = Meeting::new();
    let mut configs = [0, 2, 3].map(|rank| meeting.config(rank, 6));
    configs[0].timeout = Duration::from_secs(2);
    for outcome in run(configs) {
        let Err(error @ Error::Missing { ranks, count, .. }) = &outcome else {
            panic!("{outcome:?}");
        };
        assert_eq!((&ranks[..], *count), (&[1, 4, 5][..], 3));
        assert_mentions(error, &["ranks 1, 4, 5 never came"]);
    }
}

#[test]
fn a_missing_first_rank_is_named() {
    let meeting = Meeting::new();
    let mut config = meeting.config(1, 2);
    config.timeout = Duration::from_millis(200);
    assert_all_refused(run([config]), &["no word from rank 0"]);
}

#[test]
fn different_sizes_are_refused() {
    let meeting = Meeting::new();
    let outcomes = run([meeting.config(0, 2), meeting.config(1, 3)]);
    assert_all_refused(outcomes, &["size", "has 2", "has 3"]);
}

#[test]
fn a_duplicate_rank_is_refused() {
    let meeting = Meeting::new();
    let outcomes = run([0, 1, 1].map(|rank| meeting.config(rank, 3)));
    assert_all_refused(outcomes, &["two processes claim to be rank 1"]);
}

#[test]
fn different_settings_are_refused() {
    let check = |name: &str, change: fn(&mut Config)| {
        let meeting = Meeting::new();
        let mut configs = [0, 1].map(|rank| meeting.config(rank, 2));
        change(&mut configs[1]);
        assert_all_refused(run(configs), &[name, "rank 0", "rank 1"]);
    };
    check("RINGSPAN_TRANSPORT", |config| config.transport = Transport::TCP);
    check("RINGSPAN_REPRODUCIBLE", |config| config.reproducible = true);
    check("RINGSPAN_ALGORITHM", |config| config.algorithm = Some(Algorithm::Ring));
}

#[test]
fn a_wrong_secret_keeps_out_only_its_holder() {
    let meeting = Meeting::new();
    let first = start(meeting.config(0, 2));
    for secret in ["another", ""] {
        let mut config = meeting.config(1, 2);
        config.secret = secret.to_owned();
        assert_all_refused(vec![join(config)], &["RINGSPAN_SECRET"]);
    }
    assert_eq!((join(meeting.config(1, 2)), first.join().unwrap()), (Ok(()), Ok(())));
}

#[test]
fn strangers_do_not_disturb_the_start() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = listener.local_addr().unwrap();
    let config = move |rank| {
        let mut config = Config::new(rank, 2, addr);
        config.timeout = PATIENCE;
        config
    };
    let first = thread::spawn(move || Communicator::with_listener(config(0), listener)?.barrier());

    let _silent = TcpStream::connect(addr).unwrap();
    drop(TcpStream::connect(addr).unwrap());
    let mut probe = TcpStream::connect(addr).unwrap();
    probe.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n").unwrap();
    probe.set_read_timeout(Some(PATIENCE)).unwrap();
    if let Err(error) = probe.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "the probe is kept waiting");
    }

    Communicator::new(config(1)).unwrap().barrier().unwrap();
    first.join().unwrap().unwrap();
}

#[test]
fn a_nic_that_cannot_pin_its_slots_and_queues_gives_way_to_tcp() {
    let (meeting, fabric) = (Meeting::new(), Fabric::new(FabricOptions::default()));
    let pair = |transport: &str, limit_kib: u64| {
        run([0, 1].map(|rank| {
            let mut config = meeting.config(rank, 2);
            let pin_limit_bytes = (rank == 1).then_some(limit_kib << 10);
            let device = fabric.add_device(DeviceOptions { pin_limit_bytes, ..Default::default() });
            (config.transport, config.simulated_devices) =
                (transport.parse().unwrap(), vec![device]);
            config
        }))
    };
    for limit_kib in [64, 256, 448, 768, 1024, 1536] {
        assert_eq!(pair("verbs,tcp", limit_kib), [Ok(()), Ok(())], "{limit_kib} KiB");
    }
    assert_eq!(pair("verbs", 1536), [Ok(()), Ok(())]);
    assert_all_refused(pair("verbs", 256), &["rank 1", "ulimit -l"]);
}
