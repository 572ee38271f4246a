//! The simulator punishes what a NIC may punish, and injects faults.

use std::collections::BTreeSet;

use ringspan_verbs::sim::{Call, DeviceOptions, Fabric, FabricOptions, Placed};
use ringspan_verbs::*;

use crate::rig::*;

fn pair(options: FabricOptions) -> (Fabric, End, End) {
    let fabric = Fabric::new(options);
    let (a, b) = (End::on(&fabric), End::on(&fabric));
    (fabric, a, b)
}

fn outcome(fabric: &Fabric, end: &End) -> Status {
    settle(fabric);
    end.wait().status()
}

#[track_caller]
fn assert_violation(fabric: &Fabric, text: &str) {
    let violations = fabric.violations();
    assert!(violations.iter().any(|violation| violation.contains(text)), "{violations:?}");
}

#[test]
fn every_liberty_is_taken_under_some_seed() {
    let mut seen = BTreeSet::new();
    for_seeds(200, |seed| {
        let (fabric, a, b) = pair(stepped(seed));
        let (mut from, _to) = connect(&a, &b);
        a.store(0, &[1; 1000]);
        send(&mut from, 1, Opcode::Read(b.remote(0)), &[a.sge(5000, 1000)]);
        send(&mut from, 2, Opcode::Write(b.remote(0)), &[a.sge(0, 1000)]);
        let mut completions = 0;
        while let Some(next) = fabric.next_event() {
            fabric.advance(next);
            completions += usize::from(a.poll().is_some());
            let target = b.load(0, 1000);
            seen.extend((target[999] > target[0]).then_some("last byte first"));
            seen.extend(
                (completions == 2 && target.contains(&0)).then_some("completed but not visible"),
            );
        }
        seen.extend(a.load(5000, 1000).contains(&1).then_some("read saw a later write"));

        send(&mut from, 3, Opcode::Write(b.remote(0)), &[a.sge(0, 1)]);
        a.store(0, &[2]);
        for (value, offset) in [(3, 1), (4, 2)] {
            a.store(offset, &[value]);
            send(&mut from, 4, Opcode::Write(b.remote(1)), &[a.sge(offset, 1)]);
        }
        settle(&fabric);
        seen.insert(if b.load(0, 1) == [1] { "source read early" } else { "source read late" });
        seen.extend((b.load(1, 1) == [3]).then_some("relaxed writes swapped"));
        seen.extend(a.poll().is_none().then_some("empty poll"));
    });
    assert_eq!(seen.len(), 7, "{seen:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let run = |seed| {
        let (fabric, a, b) = pair(stepped(seed));
        let (mut from, _to) = connect(&a, &b);
        for index in 0..20 {
            send(&mut from, a.region.addr(), Opcode::Write(b.remote(0)), &[a.sge(0, index * 9000)]);
        }
        settle(&fabric);
        // Keeping the ends gives the next run other addresses.
        (fabric.trace_digest(), a, b)
    };
    let (first, again, other) = (run(1), run(1), run(2));
    assert_eq!(first.0, again.0);
    assert_ne!(first.0, other.0);
}

#[test]
fn only_polling_frees_a_send_slot() {
    let (fabric, a, b) = pair(stepped(0));
    let (mut from, _to) =
        join(a.prepare(QpOptions { send_depth: 2, ..a.options() }), b.prepare(b.options()));
    let quiet = SendRequest {
        id: 0,
        opcode: Opcode::Write(b.remote(0)),
        local: &[],
        flags: SendFlags::empty(),
    };
    post(&mut from, &[quiet, SendRequest { flags: SendFlags::SIGNALED, ..quiet }]).unwrap();
    settle(&fabric);
    assert_eq!(post(&mut from, &[quiet]).unwrap_err().errno(), Some(libc::ENOMEM));
    a.wait();
    assert!(matches!(post(&mut from, &[quiet; 3]), Err(Error::Post { accepted: 2, .. })));
    let stats = fabric.stats(&a.device);
    assert_eq!((stats.doorbells, stats.work_requests, stats.queue_pairs), (3, 4, 1));
}

#[test]
fn arming_before_the_last_event_is_taken_wakes_nobody() {
    for (drains_first, events) in [(true, 1), (false, 0)] {
        let (fabric, a, b) = pair(FabricOptions { scramble: false, ..stepped(0) });
        let (mut from, _to) = connect(&a, &b);
        let mut complete = || {
            send(&mut from, 1, Opcode::Write(b.remote(0)), &[]);
            assert_eq!(outcome(&fabric, &a), Status::SUCCESS);
        };
        a.cq.arm().unwrap();
        complete();
        if drains_first {
            a.channel.drain().unwrap();
        }
        a.cq.arm().unwrap();
        a.channel.drain().unwrap();
        complete();
        assert_eq!(a.channel.drain().unwrap(), events);
    }
}

#[test]
fn a_deep_send_queue_costs_inline_data_and_then_fails() {
    let (_fabric, a, b) = pair(FabricOptions { scramble: false, ..stepped(0) });
    let deepest = a.device.limits().max_qp_wr / 4;
    let options = |send_depth| QpOptions { send_depth, inline_bytes: 256, ..a.options() };
    let (from, _to) = join(a.prepare(options(deepest)), b.prepare(b.options()));
    assert!(from.inline_bytes() < 64);
    let error = a.pd.create_qp(&a.port, &options(deepest + 1)).unwrap_err();
    assert!(error.to_string().contains("a quarter"), "{error}");
}

#[test]
fn the_inline_limit_is_found_whatever_the_errno() {
    for inline_errno in [libc::EINVAL, libc::EAGAIN, libc::ENOENT, libc::ENOMEM, libc::EIO] {
        let fabric = Fabric::new(FabricOptions { scramble: false, ..stepped(0) });
        let broadcom = DeviceOptions { max_inline_bytes: 96, inline_errno, ..Default::default() };
        let (a, b) = (End::new(fabric.add_device(broadcom)), End::on(&fabric));
        let options = QpOptions { inline_bytes: 220, ..a.options() };
        let (from, _to) = join(a.prepare(options), b.prepare(b.options()));
        assert_eq!(from.inline_bytes(), 96, "errno {inline_errno}");
    }
}

#[test]
fn a_queue_pair_that_fails_without_inline_data_too_reports_that_cause() {
    let fabric = Fabric::new(stepped(0));
    let broadcom =
        DeviceOptions { max_inline_bytes: 96, inline_errno: libc::EAGAIN, ..Default::default() };
    let a = End::new(fabric.add_device(broadcom));
    let options = QpOptions { inline_bytes: 220, ..a.options() };
    fabric.fail_call(&a.device, Call::CreateQp, 0, libc::ENOMEM);
    assert_eq!(a.pd.create_qp(&a.port, &options).unwrap_err().errno(), Some(libc::ENOMEM));
    a.pd.create_qp(&a.port, &options).expect("the fault fails only one queue pair");
}

/// The simulator refuses an empty list that is not null, through which Intel's provider would read.
#[test]
fn a_request_with_no_entries_has_a_null_list() {
    let (fabric, a, b) = pair(stepped(0));
    let srq = b.pd.create_srq(4, 1).unwrap();
    let (mut from, mut to) =
        join(a.prepare(a.options()), b.prepare(QpOptions { srq: Some(&srq), ..b.options() }));
    let entries = [a.sge(0, 8)];
    // The pointer of the first dangles, and that of the second leads to an entry that is not meant.
    for local in [&[], &entries[..0]] {
        for flags in [SendFlags::empty(), SendFlags::INLINE] {
            receive(&mut from, 1, local);
            // SAFETY: the request names no memory.
            unsafe { srq.post_recv(&[RecvRequest { id: 2, local }]) }.unwrap();
            for qp in [&mut from, &mut to] {
                post(qp, &[SendRequest { id: 0, opcode: Opcode::Send, local, flags }]).unwrap();
            }
            settle(&fabric);
            let received = [a.wait(), b.wait()].map(|it| (it.id(), it.status(), it.bytes()));
            assert_eq!(received, [(1, Status::SUCCESS, 0), (2, Status::SUCCESS, 0)]);
        }
    }
}

#[test]
fn an_overrun_kills_the_completion_queue() {
    let (fabric, a, b) = pair(stepped(0));
    let small = a.device.create_cq(1, None).unwrap();
    let (mut from, _to) = join(a.prepare(QpOptions::new(&small)), b.prepare(b.options()));
    (0..2).for_each(|id| send(&mut from, id, Opcode::Write(b.remote(0)), &[]));
    settle(&fabric);
    assert!(small.poll(&mut [Completion::default()]).is_err());
    assert!(a.device.poll_event().unwrap().unwrap().is_fatal());
    assert_violation(&fabric, "overran");
}

#[test]
fn a_sender_waits_for_its_peer_to_connect_and_post() {
    for options in [stepped(0), FabricOptions { scramble: false, ..Default::default() }] {
        let (fabric, a, b) = pair(FabricOptions { forbid_rnr: true, ..options });
        let (from, to) = (a.prepare(a.options()), b.prepare(b.options()));
        let address = from.address();
        let mut from = from.connect(&to.address()).unwrap();
        send(&mut from, 1, Opcode::Send, &[]);
        fabric.advance(std::time::Duration::from_millis(1));
        assert_violation(&fabric, "not yet connected");
        let mut to = to.connect(&address).unwrap();
        settle(&fabric);
        assert_violation(&fabric, "no receive");
        receive(&mut to, 2, &[]);
        assert_eq!(outcome(&fabric, &a), Status::SUCCESS);
    }
}

#[test]
fn a_peer_that_never_connects_is_given_up_on() {
    let (_fabric, a, b) = pair(FabricOptions::default());
    let to = b.prepare(b.options());
    let mut from =
        a.prepare(QpOptions { ack_timeout: 8, ..a.options() }).connect(&to.address()).unwrap();
    send(&mut from, 1, Opcode::Send, &[]);
    assert_eq!(a.wait().status(), Status::RETRIES_SPENT);
}

#[test]
fn a_wrong_address_or_partition_reaches_nobody() {
    let faults: [fn(&mut QpAddress, &mut Option<u16>); 4] = [
        |to, _| to.psn ^= 1,
        |to, _| to.lid += 1,
        |to, _| to.number += 1,
        |_, pkey| *pkey = Some(1),
    ];
    for fault in faults {
        let (fabric, a, b) = pair(stepped(0));
        let from = a.prepare(a.options());
        let (mut address, mut pkey) = (from.address(), None);
        fault(&mut address, &mut pkey);
        let port = b.device.port(&PortOptions { pkey, ..Default::default() }).unwrap();
        let to = b.pd.create_qp(&port, &b.options()).unwrap();
        let mut from = from.connect(&to.address()).unwrap();
        let _to = to.connect(&address).unwrap();
        send(&mut from, 1, Opcode::Write(b.remote(0)), &[]);
        assert_eq!(outcome(&fabric, &a), Status::RETRIES_SPENT);
    }
}

#[test]
fn a_dead_device_is_silent_and_a_down_port_is_not() {
    for_seeds(8, |seed| {
        let (fabric, a, b) = pair(stepped(seed));
        let (mut from, _to) = connect(&a, &b);
        send(&mut from, 1, Opcode::Send, &[]);
        settle(&fabric);
        let killed = seed % 2 == 0;
        if killed {
            fabric.kill(&b.device)
        } else {
            fabric.set_port_active(&b.device, false)
        }
        assert_eq!(outcome(&fabric, &a), Status::RETRIES_SPENT);
        let event =
            b.device.poll_event().unwrap().map(|event| (event.is_port_down(), event.port()));
        assert_eq!(event, (!killed).then_some((true, Some(1))));
        assert_eq!(b.device.port(&PortOptions::default()).is_ok(), killed);
        let mut notified = Vec::new();
        fabric.take_notified(&mut notified);
        assert_eq!(notified, if killed { vec![0] } else { vec![1, 0] });
    });
}

#[test]
fn a_failed_request_may_have_been_placed() {
    for (placed, expected) in [(Placed::Nothing, 0), (Placed::Half, 50), (Placed::All, 100)] {
        let (fabric, a, b) = pair(stepped(3));
        let (mut from, _to) = connect(&a, &b);
        a.store(0, &[1; 100]);
        fabric.fail_request(&a.device, 0, Status::RETRIES_SPENT, placed);
        send(&mut from, 1, Opcode::Write(b.remote(0)), &[a.sge(0, 100)]);
        send(&mut from, 2, Opcode::Write(b.remote(100)), &[a.sge(0, 100)]);
        assert_eq!(outcome(&fabric, &a), Status::RETRIES_SPENT);
        assert!(a.wait().is_flush());
        assert_eq!(b.load(0, 200).iter().sum::<u8>(), expected);
    }
}

#[test]
fn a_write_needs_a_grant_once_they_are_declared() {
    let (fabric, a, b) = pair(stepped(0));
    let (mut from, _to) = connect(&a, &b);
    fabric.declare_grants(&b.device, &[0..1, b.region.addr()..b.region.addr() + 8]);
    for (offset, status) in [(0, Status::SUCCESS), (1, Status::REMOTE_ACCESS)] {
        send(&mut from, 1, Opcode::Write(b.remote(offset)), &[a.sge(0, 8)]);
        assert_eq!(outcome(&fabric, &a), status);
    }
    assert_violation(&fabric, "outside every grant");
}

#[test]
fn pinning_is_limited_and_a_failed_release_leaks() {
    let fabric = Fabric::new(stepped(0));
    let device =
        fabric.add_device(DeviceOptions { pin_limit_bytes: Some(8192), ..Default::default() });
    let pd = device.alloc_pd().unwrap();
    let [first, second] = [(); 2].map(|()| pd.alloc(1, OPEN).unwrap());
    assert_eq!(pd.alloc(1, OPEN).unwrap_err().errno(), Some(libc::ENOMEM));
    fabric.fail_call(&device, Call::Deregister, 1, libc::EIO);
    first.deregister().unwrap();
    let leaked = second.as_ptr();
    assert_eq!(second.deregister().unwrap_err().errno(), Some(libc::EIO));
    // SAFETY: memory that could not be deregistered is never unmapped.
    assert_eq!(unsafe { leaked.read() }, 0);
    assert_eq!(fabric.stats(&device).pinned_bytes, 4096);
    drop(pd);
    assert_eq!(fabric.violations(), [""; 0]);
}

#[test]
fn queues_are_pinned_as_on_mlx5() {
    let fabric = Fabric::new(stepped(0));
    let device =
        fabric.add_device(DeviceOptions { pin_limit_bytes: Some(300 << 10), ..Default::default() });
    let (pd, port) = (device.alloc_pd().unwrap(), device.port(&PortOptions::default()).unwrap());
    let pinned_kib = || fabric.stats(&device).pinned_bytes >> 10;
    assert_eq!(device.create_cq(4096, None).unwrap_err().errno(), Some(libc::ENOMEM));
    let cq = device.create_cq(3072, None).unwrap();
    assert_eq!(pinned_kib(), 256);
    let options = QpOptions { send_depth: 64, inline_bytes: 220, ..QpOptions::new(&cq) };
    let qp = pd.create_qp(&port, &options).unwrap();
    assert_eq!(pinned_kib(), 256 + 36);
    assert!(pd.create_qp(&port, &options).unwrap_err().to_string().contains("ulimit -l"));
    let srq = pd.create_srq(128, 1).unwrap();
    assert_eq!(pinned_kib(), 256 + 36 + 8);
    drop((qp, srq, cq));
    assert_eq!(pinned_kib(), 0);
}

#[test]
fn long_requests_need_no_memory_without_payloads() {
    let (fabric, a, b) = pair(FabricOptions { move_payloads: false, ..stepped(0) });
    // Nothing is mapped this low.
    let unbacked = std::ptr::without_provenance_mut(8);
    // SAFETY: the simulator checks that memory is mapped before it touches it.
    let [source, target] =
        [&a, &b].map(|end| unsafe { end.pd.register(unbacked, 1 << 40, OPEN) }.unwrap());
    let (mut from, _to) = connect(&a, &b);
    let mut write = |bytes| {
        let opcode = Opcode::Write(Remote { addr: 8, rkey: target.rkey() });
        send(&mut from, 1, opcode, &[Sge { addr: 8, bytes, lkey: source.lkey() }]);
        outcome(&fabric, &a)
    };
    assert_eq!(write(1 << 30), Status::SUCCESS);
    assert_eq!(fabric.violations(), [""; 0]);
    write(8);
    assert_violation(&fabric, "unmapped");
    assert_eq!(write((1 << 30) + 1), Status::LOCAL_LENGTH);
}

#[test]
fn a_token_rounds_4096_devices_polled_only_when_notified() {
    const DEVICES: usize = 4096;
    let fabric = Fabric::new(stepped(5));
    let ends: Vec<_> = (0..DEVICES).map(|_| End::on(&fabric)).collect();
    let mut links: Vec<_> =
        (0..DEVICES).map(|at| connect(&ends[at], &ends[(at + 1) % DEVICES])).collect();
    links.iter_mut().for_each(|link| receive(&mut link.1, 0, &[]));
    let token =
        [SendRequest { id: 0, opcode: Opcode::Send, local: &[], flags: SendFlags::empty() }];
    post(&mut links[0].0, &token).unwrap();
    let (mut notified, mut hops) = (Vec::new(), 0);
    while let Some(next) = fabric.next_event() {
        fabric.advance(next);
        fabric.take_notified(&mut notified);
        for at in notified.drain(..).filter(|&at| ends[at].poll().is_some()) {
            hops += 1;
            assert_eq!(at, hops % DEVICES);
            post(&mut links[at].0, &token).unwrap();
        }
    }
    assert_eq!(hops, DEVICES);
}

#[test]
fn connecting_outlasts_one_timeout_of_address_resolution() {
    let (fabric, a, b) = pair(stepped(0));
    // Making the queue pair is its first change of state, and the step to RTR its second.
    fabric.fail_call(&a.device, Call::ModifyQp, 1, libc::ETIMEDOUT);
    let (mut from, _to) = connect(&a, &b);
    send(&mut from, 1, Opcode::Write(b.remote(0)), &[a.sge(0, 8)]);
    assert_eq!(outcome(&fabric, &a), Status::SUCCESS);
}
