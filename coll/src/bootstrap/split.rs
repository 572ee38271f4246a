//! The arithmetic of `split`: what each rank tells the others, and the group that follows from that.
//!
//! A split is two collectives of the parent group, so it fails and is aborted as any call is. The
//! first gathers every rank's [`SplitInfo`]. Each member then opens the new group on the control plane
//! that it has already. The second is a barrier, after which all members are ready for messages.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use ringspan_proto::control::{Cause, Failure};
use ringspan_proto::order;
use ringspan_proto::{PeerInfo, PeerTable};

use crate::error::Error;
use crate::rank::Rank;

/// What a rank tells the others in a split.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SplitInfo {
    color: u64,
    key: u64,
    /// The name of its mailbox in the new group.
    mailbox: u64,
    /// The combined rate of its NICs, or `NO_NIC`.
    rdma_gbps: u32,
    /// 0 for a rank that joins no group.
    joins: u32,
}

const NO_NIC: u32 = u32::MAX;

impl SplitInfo {
    pub(crate) fn new(color: usize, key: usize, mailbox: Option<u64>, gbps: Option<u32>) -> Self {
        let (mailbox, rdma_gbps) = (mailbox.unwrap_or(0), gbps.unwrap_or(NO_NIC));
        SplitInfo { color: color as u64, key: key as u64, mailbox, rdma_gbps, joins: 1 }
    }
}

/// The group that a split has put a rank in.
pub(crate) struct Subgroup {
    pub(crate) rank: u32,
    pub(crate) peer_table: Arc<PeerTable>,
    /// The rank of each member in the parent.
    parent_ranks: Vec<u32>,
}

impl Subgroup {
    /// `seq` is the number of the collective that gathered the infos.
    pub(crate) fn of(parent: &Rank, seq: u64, gathered: &[SplitInfo]) -> Option<Subgroup> {
        let (own, parent) = (parent.own().rank, parent.peer_table());
        let color = gathered[own as usize].color;
        let is_member = |rank: &u32| {
            let info = &gathered[*rank as usize];
            info.joins != 0 && info.color == color
        };
        let mut parent_ranks = Vec::from_iter((0..parent.size()).filter(is_member));
        order::sort_by_key(&mut parent_ranks, |rank| gathered[*rank as usize].key);
        let rank = (0..).zip(&parent_ranks).find(|(_, it)| **it == own)?.0;
        let info = |rank: &u32| {
            let (old, split_info) = (&parent.peers[*rank as usize], &gathered[*rank as usize]);
            let rdma_gbps = match (split_info.rdma_gbps, &old.rdma_gbps) {
                (NO_NIC, Ok(_)) => Err("it could not open its NICs for another group".to_owned()),
                (NO_NIC, reason) => reason.clone(),
                (gbps, _) => Ok(gbps),
            };
            let node = old.node.map(|(node, _)| (node, split_info.mailbox));
            PeerInfo { node, rdma_gbps, ..old.clone() }
        };
        let peers = parent_ranks.iter().map(info).collect();
        let peer_table = Arc::new(PeerTable { job: parent.name_subgroup(seq, color), peers });
        Some(Subgroup { rank, peer_table, parent_ranks })
    }

    /// The failure to report to the new group if this rank's split has failed. The other members
    /// must be told, because their splits may have succeeded.
    pub(crate) fn failure(&self, parent_failure: Option<&Failure>, error: &Error) -> Failure {
        let new_rank =
            |rank: u32| (0..).zip(&self.parent_ranks).find(|it| *it.1 == rank).map(|it| it.0);
        let cause = if let Some(Cause::Lost { rank, how }) = parent_failure.map(|it| &it.cause)
            && let Some(rank) = new_rank(*rank)
        {
            Cause::Lost { rank, how: how.clone() }
        } else {
            Cause::Startup(format!("the parent group has failed: {error}"))
        };
        Failure { from_seq: 0, call: parent_failure.and_then(|it| it.call), cause }
    }
}
