//! One device: its limits, addresses and injected faults.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use super::wire::Link;
use super::world::Time;
use super::{Call, DeviceOptions, DeviceStats, Placed};
use crate::backend::{Handle, Sys};
use crate::{AsyncEvent, LinkLayer, Status, ffi};

pub(super) const MAX_WR: u16 = 32768;
pub(super) const MAX_SGE: u8 = 30;
pub(super) const MAX_READS: u8 = 16;
pub(super) const FIRST_QP_NUMBER: u32 = 0x40;
/// The unicast LIDs. Further devices go in further subnets.
const LIDS_PER_SUBNET: usize = 0xbfff;
const LINK_LOCAL: u128 = 0xfe80 << 112;

pub(super) struct Nic {
    index: usize,
    pub(super) options: DeviceOptions,
    pub(super) stats: DeviceStats,
    pub(super) alive: bool,
    pub(super) active: bool,
    pub(super) notified: bool,
    pub(super) events: VecDeque<AsyncEvent>,
    /// By number, from `FIRST_QP_NUMBER`. As on real devices, other devices use the same numbers.
    pub(super) qps: Vec<Handle>,
    pub(super) grants: Option<Vec<Range<u64>>>,
    /// The call, how many more of them succeed, and the errno.
    pub(super) call_faults: Vec<(Call, u64, i32)>,
    /// The errno of an injected fault, while the caller tries again with less inline data.
    qp_fault: Option<i32>,
    /// Each after the value that `stats.work_requests` has when its request is posted.
    pub(super) request_faults: Vec<(u64, Status, Placed)>,
    /// When it will have started every request posted so far.
    pub(super) engine_free: Time,
    pub(super) outbound: Link,
    pub(super) inbound: Link,
}

impl Nic {
    pub(super) fn new(index: usize, options: DeviceOptions) -> Nic {
        Nic {
            index,
            options,
            stats: DeviceStats::default(),
            alive: true,
            active: true,
            notified: false,
            events: VecDeque::new(),
            qps: Vec::new(),
            grants: None,
            call_faults: Vec::new(),
            qp_fault: None,
            request_faults: Vec::new(),
            engine_free: 0,
            outbound: Link::default(),
            inbound: Link::default(),
        }
    }

    /// Counts a call, and fails it if its turn has come.
    pub(super) fn admit(&mut self, call: Call) -> Sys<()> {
        let mut result = Ok(());
        self.call_faults.retain_mut(|(kind, skip, errno)| {
            match skip.checked_sub(1) {
                _ if *kind != call => {}
                Some(fewer) => *skip = fewer,
                None => {
                    result = Err(if *errno > 0 { *errno } else { libc::EIO });
                    return false;
                }
            }
            true
        });
        result
    }

    /// As [`Nic::admit`], for a try to make a queue pair. A fault lasts until the caller's last try,
    /// which asks for no inline data.
    pub(super) fn admit_qp(&mut self, inline_bytes: u32) -> Sys<()> {
        let result = self.qp_fault.map_or_else(|| self.admit(Call::CreateQp), Err);
        self.qp_fault = result.err().filter(|_| inline_bytes > 0);
        result
    }

    pub(super) fn is_up(&self) -> bool {
        self.alive && self.active
    }

    pub(super) fn is_ethernet(&self) -> bool {
        self.options.link_layer == LinkLayer::Ethernet
    }

    pub(super) fn needs_grh(&self) -> bool {
        self.is_ethernet() || self.options.needs_grh
    }

    pub(super) fn mtu(&self) -> ffi::ibv_mtu {
        self.options.mtu.clamp(256, 4096).ilog2() - 7
    }

    pub(super) fn device_attr() -> ffi::ibv_device_attr {
        ffi::ibv_device_attr {
            phys_port_cnt: 1,
            max_mr_size: u64::MAX,
            max_qp: 1 << 17,
            max_qp_wr: MAX_WR.into(),
            max_srq_wr: MAX_WR.into(),
            max_sge: MAX_SGE.into(),
            max_cqe: (1 << 22) - 1,
            max_qp_rd_atom: MAX_READS.into(),
            max_qp_init_rd_atom: MAX_READS.into(),
            ..Default::default()
        }
    }

    #[expect(
        clippy::cast_possible_truncation,
        reason = "small constants, and a remainder that fits"
    )]
    pub(super) fn port_attr(&self) -> ffi::ibv_port_attr {
        let (link_layer, lid) = match self.options.link_layer {
            LinkLayer::Ethernet => (ffi::IBV_LINK_LAYER_ETHERNET, 0),
            LinkLayer::InfiniBand => {
                (ffi::IBV_LINK_LAYER_INFINIBAND, self.index % LIDS_PER_SUBNET + 1)
            }
        };
        ffi::ibv_port_attr {
            state: if self.active { ffi::IBV_PORT_ACTIVE } else { ffi::IBV_PORT_DOWN },
            max_mtu: ffi::IBV_MTU_4096,
            active_mtu: self.mtu(),
            gid_tbl_len: 12,
            max_msg_sz: self.options.max_message_bytes,
            pkey_tbl_len: self.pkeys().len() as u16,
            lid: lid as u16,
            link_layer: link_layer as u8,
            flags: u8::from(self.options.needs_grh) * ffi::IB_UVERBS_QPF_GRH_REQUIRED as u8,
            ..Default::default()
        }
    }

    /// On InfiniBand the first key is a limited member's, which cannot reach its like.
    pub(super) fn pkeys(&self) -> &'static [u16] {
        if self.is_ethernet() { &[0xffff] } else { &[0x7fff, 0xffff, 0x8001, 0] }
    }

    /// Every GID ends in the device's index plus one, in 24 bits.
    pub(super) fn gid(&self, slot: u8) -> Option<(Ipv6Addr, ffi::ibv_gid_type)> {
        let host = self.index as u128 + 1;
        if !self.is_ethernet() {
            let subnet = (self.index / LIDS_PER_SUBNET) as u128;
            return (slot == 0)
                .then_some(((LINK_LOCAL | subnet << 64 | host).into(), ffi::IBV_GID_TYPE_IB));
        }
        // Each address has a v1 and a v2 entry. The IPv4 pair moves about, as in containers.
        let kind = if slot.is_multiple_of(2) {
            ffi::IBV_GID_TYPE_ROCE_V1
        } else {
            ffi::IBV_GID_TYPE_ROCE_V2
        };
        let prefix = match usize::from(slot / 2) {
            0 => LINK_LOCAL,
            pair if pair == 2 + self.index % 3 => {
                Ipv4Addr::new(10, 0, 0, 0).to_ipv6_mapped().into()
            }
            _ => return None,
        };
        Some(((prefix | host).into(), kind))
    }

    /// The device that packets on `route` reach from this one, if any.
    pub(super) fn resolve(&self, route: &ffi::ibv_ah_attr, nics: &[Nic]) -> Option<usize> {
        // SAFETY: both views of the union are 16 plain bytes.
        let dgid = unsafe { route.grh.dgid.raw };
        let global = route.is_global != 0;
        let index = if global {
            (usize::from(dgid[13]) << 16 | usize::from(dgid[14]) << 8 | usize::from(dgid[15]))
                .checked_sub(1)?
        } else {
            self.index - self.index % LIDS_PER_SUBNET + usize::from(route.dlid.checked_sub(1)?)
        };
        let peer =
            nics.get(index).filter(|peer| peer.options.link_layer == self.options.link_layer)?;
        let gid_matches = if global {
            let wanted = (dgid.into(), self.gid(route.grh.sgid_index)?.1);
            (0..12).any(|slot| peer.gid(slot) == Some(wanted))
        } else {
            !peer.needs_grh()
        };
        (gid_matches && (self.is_ethernet() || route.dlid == peer.port_attr().lid)).then_some(index)
    }
}
