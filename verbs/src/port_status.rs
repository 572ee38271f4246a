//! What a port reports of itself, whether or not it can be used.

use std::net::Ipv6Addr;

use crate::{Device, Error, LinkLayer, Result, ffi};

/// The physical state of a port that has been switched off.
const PHYSICALLY_DISABLED: u8 = 3;

/// How far a port has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    /// It has been switched off.
    Disabled,
    /// It has no link.
    Down,
    /// It has a link, but no subnet manager has set it up.
    Unconfigured,
    /// It carries traffic.
    Active,
}

impl PortState {
    pub(crate) fn of(attr: &ffi::ibv_port_attr) -> PortState {
        match attr.state {
            ffi::IBV_PORT_ACTIVE => PortState::Active,
            ffi::IBV_PORT_INIT | ffi::IBV_PORT_ARMED => PortState::Unconfigured,
            _ if attr.phys_state == PHYSICALLY_DISABLED => PortState::Disabled,
            _ => PortState::Down,
        }
    }
}

/// The protocol that a GID selects. Both ends of a connection must use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE in bare Ethernet frames, which no router passes on.
    RoceV1,
    /// RoCE in UDP.
    RoceV2,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gid {
    /// Where it is in the table.
    pub index: u8,
    /// The GID. An IPv4 address is mapped, as `::ffff:a.b.c.d`.
    pub address: Ipv6Addr,
    /// Its protocol.
    pub kind: GidKind,
    /// On RoCE, the index of the network interface that has the address.
    pub interface: Option<u32>,
}

impl Gid {
    fn new(index: u8, entry: &ffi::ibv_gid_entry) -> Option<Gid> {
        // SAFETY: both views of the union are 16 plain bytes.
        let address = Ipv6Addr::from(unsafe { entry.gid.raw });
        let kind = match entry.gid_type {
            ffi::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            ffi::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::InfiniBand,
        };
        // On InfiniBand an unused entry still has the subnet's prefix.
        let is_unused = match kind {
            GidKind::InfiniBand => address.octets()[8..] == [0; 8],
            _ => address.is_unspecified(),
        };
        let interface = Some(entry.ndev_ifindex).filter(|index| *index != 0);
        (!is_unused).then_some(Gid { index, address, kind, interface })
    }
}

/// A port as it was when [`Device::port_status`] read it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortStatus {
    /// How far it has come up.
    pub state: PortState,
    /// InfiniBand or RoCE.
    pub link_layer: LinkLayer,
    /// The active MTU. On RoCE it follows that of the network interface.
    pub mtu_bytes: u32,
    /// The largest MTU that the port could have.
    pub max_mtu_bytes: u32,
    /// The nominal link rate in Gb/s, or 0 if the device does not say.
    pub gbps: f64,
    /// The local identifier, which is 0 on RoCE.
    pub lid: u16,
    /// The entries of the GID table that are in use.
    pub gids: Vec<Gid>,
}

impl Device {
    /// Reads the state and the GID table of a port, usable or not. Ports are numbered from 1.
    ///
    /// # Errors
    ///
    /// If there is no such port, or the device has failed.
    pub fn port_status(&self, number: u8) -> Result<PortStatus> {
        let (name, ports) = (self.name(), self.limits().ports);
        if !(1..=ports).contains(&number) {
            return Err(Error::invalid(format!("{name} has no port {number}, only 1 to {ports}")));
        }
        Ok(PortStatus::new(self, number, &self.query_port(number)?))
    }

    pub(crate) fn query_port(&self, number: u8) -> Result<ffi::ibv_port_attr> {
        self.backend.query_port(number).map_err(self.failed("ibv_query_port"))
    }
}

impl PortStatus {
    pub(crate) fn new(device: &Device, number: u8, attr: &ffi::ibv_port_attr) -> PortStatus {
        let backend = &device.backend;
        let bytes = |mtu: ffi::ibv_mtu| 128 << mtu.clamp(ffi::IBV_MTU_256, ffi::IBV_MTU_4096);
        PortStatus {
            state: PortState::of(attr),
            link_layer: match u32::from(attr.link_layer) {
                ffi::IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            },
            mtu_bytes: bytes(attr.active_mtu),
            max_mtu_bytes: bytes(attr.max_mtu),
            gbps: backend.port_gbps(number).unwrap_or_else(|| nominal_gbps(attr)),
            lid: attr.lid,
            // A route names its source GID in one byte, so later entries are of no use.
            gids: (0..=u8::MAX)
                .take_while(|&index| i32::from(index) < attr.gid_tbl_len)
                .filter_map(|index| Gid::new(index, &backend.query_gid(number, index).ok()?))
                .collect(),
        }
    }
}

fn nominal_gbps(attr: &ffi::ibv_port_attr) -> f64 {
    // Each field has one bit set, which indexes its table.
    let pick = |bit: u8, table: &[f64]| *table.get(bit.trailing_zeros() as usize).unwrap_or(&0.0);
    pick(attr.active_width, &[1.0, 4.0, 8.0, 12.0, 2.0])
        * pick(attr.active_speed, &[2.5, 5.0, 10.0, 10.0, 14.0, 25.0, 50.0, 100.0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_infiniband_entry_without_a_guid_is_unused() {
        let is_used = |text: &str, gid_type| {
            let gid = ffi::ibv_gid { raw: text.parse::<Ipv6Addr>().unwrap().octets() };
            Gid::new(1, &ffi::ibv_gid_entry { gid, gid_type, ..Default::default() }).is_some()
        };
        assert!(
            is_used("fe80::1", ffi::IBV_GID_TYPE_IB) && !is_used("fe80::", ffi::IBV_GID_TYPE_IB)
        );
        assert!(is_used("fd00::", ffi::IBV_GID_TYPE_ROCE_V2));
    }

    #[test]
    fn the_rate_is_width_times_speed() {
        let gbps = |active_width, active_speed| {
            nominal_gbps(&ffi::ibv_port_attr { active_width, active_speed, ..Default::default() })
        };
        assert_eq!(
            [gbps(2, 128), gbps(16, 64), gbps(2, 16), gbps(0, 0)],
            [400.0, 100.0, 56.0, 0.0]
        );
    }
}
