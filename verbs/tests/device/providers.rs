//! Each vendor's profile has that vendor's limits, and the crate keeps within them.

use ringspan_verbs::sim::{DeviceOptions, Fabric, FabricOptions, Provider};
use ringspan_verbs::*;

use crate::rig::*;

fn pair(device: DeviceOptions) -> (Fabric, End, End) {
    let fabric = Fabric::new(FabricOptions { scramble: false, ..Default::default() });
    let [a, b] = [(); 2].map(|()| End::new(fabric.add_device(device.clone())));
    (fabric, a, b)
}

#[test]
fn nearly_all_of_each_inline_limit_is_granted() {
    let granted = Provider::ALL.map(|provider| {
        let (_fabric, a, b) = pair(provider.profile());
        let options = QpOptions { inline_bytes: 220, ..a.options() };
        join(a.prepare(options), b.prepare(b.options())).0.inline_bytes()
    });
    assert_eq!(granted, [220, 96, 96, 96, 220, 32]);
}

#[test]
fn the_reported_limits_are_the_enforced_ones() {
    for provider in Provider::ALL {
        let (_fabric, a, _) = pair(provider.profile());
        let Limits { max_qp_wr, max_sge, .. } = *a.device.limits();
        let fits = |recv_depth, max_sge| {
            a.pd.create_qp(&a.port, &QpOptions { recv_depth, max_sge, ..a.options() }).is_ok()
        };
        assert!(fits(max_qp_wr, max_sge), "{provider:?}");
        assert!(!fits(max_qp_wr + 1, 1) && !fits(1, max_sge + 1), "{provider:?}");
    }
}

#[test]
fn any_two_vendors_agree_on_their_reads() {
    for (first, second) in Provider::ALL.into_iter().flat_map(|a| Provider::ALL.map(|b| (a, b))) {
        let fabric = Fabric::new(FabricOptions::default());
        let [a, b] = [first, second].map(|it| End::new(fabric.add_device(it.profile())));
        let (mut from, _to) = connect(&a, &b);
        (0..100).for_each(|id| send(&mut from, id, Opcode::Read(b.remote(0)), &[a.sge(0, 8)]));
        assert!((0..100).all(|_| a.wait().is_ok()), "{first:?} from {second:?}");
    }
}

#[test]
fn a_message_of_the_greatest_length_goes_through() {
    for provider in Provider::ALL {
        let fabric = Fabric::new(FabricOptions { move_payloads: false, ..stepped(0) });
        let [a, b] = [(); 2].map(|()| End::new(fabric.add_device(provider.profile())));
        let unbacked = std::ptr::without_provenance_mut(8);
        // SAFETY: this fabric does not move the bytes of a long request.
        let [source, target] =
            [&a, &b].map(|end| unsafe { end.pd.register(unbacked, 1 << 32, OPEN) }.unwrap());
        let (mut from, _to) = connect(&a, &b);
        let local = [Sge { addr: 8, bytes: a.port.max_message_bytes(), lkey: source.lkey() }];
        send(&mut from, 1, Opcode::Write(Remote { addr: 8, rkey: target.rkey() }), &local);
        settle(&fabric);
        assert!(a.wait().is_ok(), "{provider:?}");
    }
}

#[test]
fn inline_data_fits_one_packet_on_hns() {
    let (_fabric, a, b) =
        pair(DeviceOptions { max_inline_bytes: 1024, mtu: 256, ..Provider::Hns.profile() });
    let options = QpOptions { inline_bytes: 1024, ..a.options() };
    let (mut from, _to) = join(a.prepare(options), b.prepare(b.options()));
    let mut write = |extra| {
        let (opcode, local) =
            (Opcode::Write(b.remote(0)), &[a.sge(0, from.inline_bytes() + extra)]);
        post(&mut from, &[SendRequest { id: 0, opcode, local, flags: SendFlags::INLINE }])
    };
    write(0).unwrap();
    assert_eq!(write(1).unwrap_err().errno(), Some(libc::EINVAL));
}

#[test]
fn only_erdma_refuses_a_post_after_a_stop() {
    for provider in Provider::ALL {
        let (_fabric, a, b) = pair(provider.profile());
        let (mut from, _to) = connect(&a, &b);
        from.stop().unwrap();
        let flags = SendFlags::empty();
        let sent =
            post(&mut from, &[SendRequest { id: 0, opcode: Opcode::Send, local: &[], flags }]);
        // SAFETY: the request names no memory.
        let received = unsafe { from.post_recv(&[RecvRequest { id: 0, local: &[] }]) };
        assert_eq!([sent.is_err(), received.is_err()], [provider == Provider::Erdma; 2]);
    }
}

#[test]
fn ionic_arms_only_a_queue_that_has_a_channel() {
    let (_fabric, a, _) = pair(Provider::Ionic.profile());
    a.cq.arm().unwrap();
    let error = a.device.create_cq(1, None).unwrap().arm().unwrap_err();
    assert!(error.to_string().contains("without a completion channel"), "{error}");
}

#[test]
fn every_vendor_names_the_locked_memory_limit() {
    for provider in Provider::ALL {
        let device = DeviceOptions { pin_limit_bytes: Some(4096), ..provider.profile() };
        let error = Fabric::new(stepped(0)).add_device(device).create_cq(4096, None).unwrap_err();
        assert!(error.to_string().contains("ulimit -l"), "{provider:?}: {error}");
    }
}

#[test]
fn two_ends_use_the_extensions_that_both_have() {
    let device =
        |provider: Provider, ece_options| DeviceOptions { ece_options, ..provider.profile() };
    let nvidia = |ece_options| device(Provider::Mlx5, ece_options);
    let infiniband = DeviceOptions { ece_options: 1, ..Default::default() };
    for (devices, connections) in [
        ([nvidia(0b011), nvidia(0b011)], 1),
        ([nvidia(0b011), nvidia(0b110)], 1),
        ([nvidia(0b011), nvidia(0)], 0),
        ([nvidia(0b011), device(Provider::BnxtRe, 0b011)], 0),
        ([infiniband.clone(), infiniband], 0),
    ] {
        let fabric = Fabric::new(FabricOptions::default());
        let [a, b] = devices.map(|device| End::new(fabric.add_device(device)));
        let (from, to) = (a.prepare(a.options()), b.prepare(b.options()));
        let [of_a, of_b] = [&from, &to].map(|qp| (qp.address(), qp.ece()));
        let mut from = from.connect_with_ece(&of_b.0, of_b.1).unwrap();
        let _to = to.connect_with_ece(&of_a.0, of_a.1).unwrap();
        send(&mut from, 1, Opcode::Write(b.remote(0)), &[]);
        a.wait().result().unwrap();
        assert_eq!([a, b].map(|end| fabric.stats(&end.device).ece_connections), [connections; 2]);
    }
}
