//! Choosing a port, and the GID and partition key to use on it.

use std::fmt;
use std::net::Ipv6Addr;

use crate::{Device, Error, Gid, GidKind, PortState, PortStatus, Result, ffi};

/// The bit of a partition key that marks full membership.
pub(crate) const FULL_MEMBER: u16 = 0x8000;

/// The kind of network behind a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    /// InfiniBand, addressed by LID.
    InfiniBand,
    /// RoCE, addressed by GID.
    Ethernet,
}

/// How to choose a port and its address. The default suits most fabrics.
#[derive(Clone, Debug, Default)]
pub struct PortOptions {
    /// The port, from 1. By default, the first usable one.
    pub number: Option<u8>,
    /// The entry of the GID table. By default RoCE v2 with IPv4 comes first, then v2 with global
    /// IPv6, v2 with a link-local address, and v1.
    pub gid_index: Option<u8>,
    /// The same, but only on RoCE ports, as `NCCL_IB_GID_INDEX` is. `gid_index` overrides it.
    pub roce_gid_index: Option<u8>,
    /// The partition key, whose membership bit is ignored. By default, the first of which the port
    /// is a full member.
    pub pkey: Option<u16>,
    /// On InfiniBand, the entry of the partition key table, as `NCCL_IB_PKEY` is. `pkey` overrides it.
    pub pkey_index: Option<u16>,
    /// The InfiniBand service level, up to 15, or the Ethernet priority, up to 7.
    pub service_level: u8,
    /// The traffic class, which on RoCE v2 is the IP header's DSCP and ECN byte. By default 0.
    pub traffic_class: Option<u8>,
}

/// An active port with its address chosen. It displays as `mlx5_0:1`.
#[derive(Clone, Debug)]
pub struct Port {
    device: String,
    number: u8,
    link_layer: LinkLayer,
    mtu_bytes: u32,
    max_message_bytes: u32,
    gbps: f64,
    lid: u16,
    gid: Ipv6Addr,
    gid_index: u8,
    interface: Option<u32>,
    pkey: u16,
    pub(crate) pkey_index: u16,
    pub(crate) needs_grh: bool,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
}

/// Queries a port, and says what is wrong unless it is active.
fn query_active(device: &Device, number: u8) -> std::result::Result<ffi::ibv_port_attr, String> {
    let attr = device.query_port(number).map_err(|error| format!("did not answer {error}"))?;
    match PortState::of(&attr) {
        PortState::Active => Ok(attr),
        PortState::Unconfigured => {
            Err("has a link but is not active: check that a subnet manager runs".into())
        }
        _ => Err("is down: check the cable, and `ip link` for RoCE".into()),
    }
}

impl Device {
    /// Finds an active port and chooses its address, from the device's tables as they are now.
    ///
    /// # Errors
    ///
    /// If no port is active and has the GID and partition key asked for.
    pub fn port(&self, options: &PortOptions) -> Result<Port> {
        if options.service_level > 15 {
            let level = options.service_level;
            return Err(Error::invalid(format!("service level {level} is above 15")));
        }
        let ports = self.limits().ports;
        let mut reasons = Vec::new();
        for number in (1..=ports).filter(|&n| options.number.is_none_or(|wanted| wanted == n)) {
            match Port::inspect(self, number, options) {
                Ok(port) => return Ok(port),
                Err(reason) => reasons.push(format!("port {number} {reason}")),
            }
        }
        if reasons.is_empty() {
            let wanted = options.number.unwrap_or(1);
            reasons.push(format!("there is no port {wanted}, only 1 to {ports}"));
        }
        Err(Error::NoPort { device: self.name().into(), reason: reasons.join("; ") })
    }

    /// Asks whether a port of this device is still active.
    ///
    /// # Errors
    ///
    /// If it is not, or the device has failed.
    pub fn check_port(&self, port: &Port) -> Result<()> {
        query_active(self, port.number).map(drop).map_err(|reason| Error::NoPort {
            device: self.name().into(),
            reason: format!("port {port} {reason}"),
        })
    }
}

impl Port {
    /// Chooses the GID and the partition key on one port, or says why the port is unusable.
    fn inspect(
        device: &Device,
        number: u8,
        options: &PortOptions,
    ) -> std::result::Result<Port, String> {
        let backend = &device.backend;
        let attr = query_active(device, number)?;
        let status = PortStatus::new(device, number, &attr);
        let link_layer = status.link_layer;
        // mlx5 would quietly drop the top bit.
        if link_layer == LinkLayer::Ethernet && options.service_level > 7 {
            let level = options.service_level;
            return Err(format!("is on Ethernet, whose priorities end at 7, not at {level}"));
        }
        let roce_gid_index = options.roce_gid_index.filter(|_| link_layer == LinkLayer::Ethernet);
        let gid = choose_gid(&status.gids, options.gid_index.or(roce_gid_index))?;
        let pkeys =
            (0..attr.pkey_tbl_len).map(|index| backend.query_pkey(number, index).unwrap_or(0));
        let (pkey_index, pkey) = match (options.pkey, options.pkey_index, link_layer) {
            (None, Some(index), LinkLayer::InfiniBand) => (index, pkey_at(pkeys, index)?),
            _ => choose_pkey(pkeys, options.pkey)?,
        };

        Ok(Port {
            device: device.name().into(),
            number,
            link_layer,
            mtu_bytes: status.mtu_bytes,
            max_message_bytes: attr.max_msg_sz,
            gbps: status.gbps,
            lid: attr.lid,
            gid: gid.address,
            gid_index: gid.index,
            interface: gid.interface,
            pkey,
            pkey_index,
            needs_grh: link_layer == LinkLayer::Ethernet
                || u32::from(attr.flags) & ffi::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            service_level: options.service_level,
            traffic_class: options.traffic_class.unwrap_or(0),
        })
    }

    /// The name of the port's device.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The port's number, from 1.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// InfiniBand or RoCE.
    pub fn link_layer(&self) -> LinkLayer {
        self.link_layer
    }

    /// The active MTU. A connection uses the lower of its two ends'.
    pub fn mtu_bytes(&self) -> u32 {
        self.mtu_bytes
    }

    /// The most that one work request may carry.
    pub fn max_message_bytes(&self) -> u32 {
        self.max_message_bytes
    }

    /// The nominal link rate in Gb/s, or 0 if the device does not say.
    pub fn gbps(&self) -> f64 {
        self.gbps
    }

    /// The local identifier, which is 0 on RoCE.
    pub fn lid(&self) -> u16 {
        self.lid
    }

    /// The chosen GID.
    pub fn gid(&self) -> Ipv6Addr {
        self.gid
    }

    /// Where the chosen GID is in the port's table.
    pub fn gid_index(&self) -> u8 {
        self.gid_index
    }

    /// On RoCE, the index of the network interface that has the chosen GID.
    pub fn interface(&self) -> Option<u32> {
        self.interface
    }

    /// The chosen partition key.
    pub fn pkey(&self) -> u16 {
        self.pkey
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

/// Ranks a GID by how far its packets can be routed. A lower number is better.
fn preference(gid: &Gid) -> u8 {
    match gid.address.to_ipv4_mapped() {
        _ if gid.kind != GidKind::RoceV2 => 4,
        Some(v4) if v4.is_link_local() => 2,
        Some(_) => 0,
        None if gid.address.is_unicast_link_local() => 3,
        None => 1,
    }
}

fn choose_gid(gids: &[Gid], wanted: Option<u8>) -> std::result::Result<Gid, String> {
    let Some(&best) = gids.iter().min_by_key(|gid| preference(gid)) else {
        return Err("has no GID: give its network interface an IP address".into());
    };
    let Some(wanted) = wanted else { return Ok(best) };
    gids.iter().copied().find(|gid| gid.index == wanted).ok_or_else(|| {
        format!(
            "has no GID at index {wanted}: leave the index unset to use {} ({})",
            best.index, best.address
        )
    })
}

fn pkey_at(mut table: impl Iterator<Item = u16>, index: u16) -> std::result::Result<u16, String> {
    let pkey = table.nth(index.into()).filter(|pkey| pkey & !FULL_MEMBER != 0);
    pkey.ok_or_else(|| format!("has no partition key at index {index} of its table"))
}

/// Returns the index and the value of the partition key to use. It prefers a full member, because
/// two limited members cannot talk to each other. Reading an entry of the table is a file access,
/// so the search stops at the first full member.
fn choose_pkey(
    table: impl Iterator<Item = u16>,
    wanted: Option<u16>,
) -> std::result::Result<(u16, u16), String> {
    let mut limited = None;
    for (index, pkey) in (0..=u16::MAX).zip(table) {
        let partition = pkey & !FULL_MEMBER;
        if partition == 0 || wanted.is_some_and(|wanted| wanted & !FULL_MEMBER != partition) {
            continue;
        }
        if pkey & FULL_MEMBER != 0 {
            return Ok((index, pkey));
        }
        limited.get_or_insert((index, pkey));
    }
    limited.ok_or_else(|| match wanted {
        Some(pkey) => {
            format!("is not in partition {pkey:#06x}: check the subnet manager's partitions")
        }
        None => "is in no partition: check the subnet manager's partitions".into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gids_are_chosen_by_how_far_they_route() {
        let (v1, v2) = (GidKind::RoceV1, GidKind::RoceV2);
        let worst_first = [
            ("::ffff:10.0.0.1", v1),
            ("fe80::1", v2),
            ("::ffff:169.254.0.1", v2),
            ("2001:db8::1", v2),
            ("::ffff:10.0.0.1", v2),
        ];
        let mut table = Vec::new();
        assert!(choose_gid(&table, None).is_err());
        for (index, (address, kind)) in (0..).zip(worst_first) {
            table.push(Gid { index, address: address.parse().unwrap(), kind, interface: None });
            assert_eq!(choose_gid(&table, None).unwrap().index, index);
            assert_eq!(choose_gid(&table, Some(0)).unwrap().index, 0);
        }
    }

    #[test]
    fn an_index_names_one_entry_of_the_partition_table() {
        let at = |index| pkey_at([0xffff, 0x0002, 0x8000].into_iter(), index).ok();
        assert_eq!([0, 1, 2, 3].map(at), [Some(0xffff), Some(0x0002), None, None]);
    }

    #[test]
    fn full_membership_is_preferred() {
        let choose =
            |wanted| choose_pkey([0x8000, 0x7fff, 0x0002, 0x8001, 0xffff].into_iter(), wanted).ok();
        assert_eq!(choose(None), Some((3, 0x8001)));
        assert_eq!(choose(Some(0x7fff)), Some((4, 0xffff)));
        assert_eq!(choose(Some(0x8002)), Some((2, 0x0002)));
        assert_eq!(choose(Some(0x8003)), None);
    }
}
