//! How a port's address is chosen, and where that leads, on simulated fabrics.

use ringspan_verbs::sim::{DeviceOptions, Fabric};
use ringspan_verbs::*;

use crate::rig::*;

#[test]
fn a_gid_index_for_roce_leaves_infiniband_alone() {
    let fabric = Fabric::new(stepped(0));
    let chosen = |link_layer, gid_index| {
        let device = fabric.add_device(DeviceOptions { link_layer, ..Default::default() });
        let options = PortOptions { gid_index, roce_gid_index: Some(1), ..Default::default() };
        device.port(&options).unwrap().gid_index()
    };
    assert_eq!(chosen(LinkLayer::InfiniBand, None), 0);
    assert_eq!(chosen(LinkLayer::Ethernet, None), 1);
    assert_eq!(chosen(LinkLayer::Ethernet, Some(0)), 0);
}

/// How a write ends between ports in these subnets, if both use this GID index.
fn write_between(subnets: [u16; 2], gid_index: Option<u8>) -> Status {
    let fabric = Fabric::new(stepped(0));
    let [a, b] = subnets.map(|subnet| {
        let options = DeviceOptions { routed_subnet: Some(subnet), ..Default::default() };
        let mut end = End::new(fabric.add_device(options));
        end.port = end.device.port(&PortOptions { gid_index, ..Default::default() }).unwrap();
        end
    });
    let (mut from, _to) = connect(&a, &b);
    send(&mut from, 1, Opcode::Write(b.remote(0)), &[a.sge(0, 8)]);
    settle(&fabric);
    a.wait().status()
}

#[test]
fn a_router_is_crossed_by_the_routable_lid() {
    assert_eq!(write_between([1, 2], None), Status::SUCCESS);
    assert_eq!(write_between([1, 2], Some(0)), Status::RETRIES_SPENT);
}

#[test]
fn ports_of_one_subnet_use_their_own_lids_though_they_have_routable_ones() {
    assert_eq!(write_between([1, 1], None), Status::SUCCESS);
}
