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
