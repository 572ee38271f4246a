//! The states of a queue pair, and whether its packets reach a peer.

use super::Call;
use super::nic::{FIRST_QP_NUMBER, MAX_READS};
use super::world::World;
use crate::backend::{Handle, Sys};
use crate::ffi;
use crate::port::FULL_MEMBER;

/// What the changes of state have set.
#[derive(Clone, Copy, Default)]
pub(super) struct Path {
    pkey: u16,
    pub(super) access: u32,
    /// `None` if the route leads nowhere.
    pub(super) peer_nic: Option<usize>,
    peer_number: u32,
    pub(super) mtu_bytes: u64,
    send_psn: u32,
    recv_psn: u32,
    pub(super) reads_asked: u8,
    pub(super) reads_answered: u8,
    pub(super) timeout: u8,
    pub(super) retries: u8,
    pub(super) rnr_retries: u8,
}

/// Where a queue pair's packets end up.
pub(super) enum Reach {
    Peer(Handle),
    /// At a queue pair that drops them because it is not connected yet.
    Unconnected(Handle),
    Nowhere,
}

const TO_INIT: u32 = ffi::IBV_QP_PKEY_INDEX | ffi::IBV_QP_PORT | ffi::IBV_QP_ACCESS_FLAGS;
const TO_RTR: u32 = ffi::IBV_QP_AV
    | ffi::IBV_QP_PATH_MTU
    | ffi::IBV_QP_DEST_QPN
    | ffi::IBV_QP_RQ_PSN
    | ffi::IBV_QP_MAX_DEST_RD_ATOMIC
    | ffi::IBV_QP_MIN_RNR_TIMER;
const TO_RTS: u32 = ffi::IBV_QP_SQ_PSN
    | ffi::IBV_QP_MAX_QP_RD_ATOMIC
    | ffi::IBV_QP_RETRY_CNT
    | ffi::IBV_QP_RNR_RETRY
    | ffi::IBV_QP_TIMEOUT;

fn require(condition: bool) -> Sys<()> {
    if condition { Ok(()) } else { Err(libc::EINVAL) }
}

impl World {
    /// Takes exactly the attributes that each step requires. A failure changes nothing.
    pub(super) fn modify_qp(
        &mut self,
        handle: Handle,
        attr: &ffi::ibv_qp_attr,
        mask: u32,
    ) -> Sys<()> {
        let qp = &self.qps[handle];
        self.nics[qp.nic].admit(Call::ModifyQp)?;
        let (nic, mut path) = (&self.nics[qp.nic], qp.path);
        match (qp.state, attr.qp_state, mask ^ ffi::IBV_QP_STATE) {
            (ffi::IBV_QPS_RESET, ffi::IBV_QPS_INIT, TO_INIT) => {
                require(attr.port_num == 1)?;
                path.pkey = *nic.pkeys().get(usize::from(attr.pkey_index)).ok_or(libc::EINVAL)?;
                path.access = attr.qp_access_flags;
            }
            (ffi::IBV_QPS_INIT, ffi::IBV_QPS_RTR, TO_RTR) => {
                let route = &attr.ah_attr;
                require(route.port_num == 1 && route.sl < if nic.is_ethernet() { 8 } else { 16 })?;
                require(match route.is_global {
                    0 => !nic.needs_grh(),
                    _ => nic.gid(route.grh.sgid_index).is_some() && route.grh.hop_limit > 0,
                })?;
                require((ffi::IBV_MTU_256..=nic.mtu()).contains(&attr.path_mtu))?;
                require(attr.max_dest_rd_atomic <= MAX_READS)?;
                path.peer_nic = nic.resolve(route, &self.nics);
                // RoCE looks up the peer's MAC address now. InfiniBand finds out when it sends.
                if nic.is_ethernet() && path.peer_nic.is_none() {
                    return Err(libc::ETIMEDOUT);
                }
                path.peer_number = attr.dest_qp_num;
                path.mtu_bytes = 128 << attr.path_mtu;
                path.recv_psn = attr.rq_psn;
                path.reads_answered = attr.max_dest_rd_atomic;
            }
            (ffi::IBV_QPS_RTR, ffi::IBV_QPS_RTS, TO_RTS) => {
                require(attr.max_rd_atomic <= MAX_READS && attr.timeout < 32)?;
                require(attr.retry_cnt < 8 && attr.rnr_retry < 8)?;
                path.send_psn = attr.sq_psn;
                path.reads_asked = attr.max_rd_atomic;
                path.timeout = attr.timeout;
                path.retries = attr.retry_cnt;
                path.rnr_retries = attr.rnr_retry;
            }
            (_, ffi::IBV_QPS_ERR, 0) => {
                self.stop(handle);
                return Ok(());
            }
            _ => return Err(libc::EINVAL),
        }
        let qp = &mut self.qps[handle];
        (qp.state, qp.path) = (attr.qp_state, path);
        let queue = qp.recv_queue;
        self.wake(queue);
        Ok(())
    }

    pub(super) fn reach(&self, handle: Handle) -> Reach {
        let qp = &self.qps[handle];
        let addressed = || {
            let nic = &self.nics[qp.path.peer_nic?];
            let peer = *nic.qps.get(qp.path.peer_number.checked_sub(FIRST_QP_NUMBER)? as usize)?;
            (nic.is_up() && self.nics[qp.nic].is_up()).then_some((peer, self.qps.get(peer)?))
        };
        let Some((found, peer)) = addressed() else { return Reach::Nowhere };
        let (ours, theirs) = (&qp.path, &peer.path);
        let one_partition = (ours.pkey ^ theirs.pkey) & !FULL_MEMBER == 0
            && (ours.pkey | theirs.pkey) & FULL_MEMBER != 0;
        let expects_us = theirs.peer_nic == Some(qp.nic)
            && theirs.peer_number == qp.number
            && theirs.recv_psn == ours.send_psn;
        match peer.state {
            ffi::IBV_QPS_RESET | ffi::IBV_QPS_INIT => Reach::Unconnected(found),
            ffi::IBV_QPS_RTR | ffi::IBV_QPS_RTS if one_partition && expects_us => {
                Reach::Peer(found)
            }
            _ => Reach::Nowhere,
        }
    }
}
