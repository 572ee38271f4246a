//! Works out the addresses at which ranks may be dialled, from how rank 0 sees their connections.
//!
//! A joining rank says which two addresses its connection has. If rank 0 sees others, NAT has
//! rewritten them, and the rank or rank 0 is known by a second address.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use crate::control::route::{Ends, Route};
use crate::{PeerInfo, order};

pub(super) struct Nat {
    /// The ranks that are on rank 0's host.
    beside_root: BTreeSet<u32>,
    /// The address of this host at which a forwarded connection has arrived, if one has.
    forwarded_to: Option<IpAddr>,
}

impl Nat {
    pub(super) fn new() -> Nat {
        Nat { beside_root: order::collect([0]), forwarded_to: None }
    }

    /// Compares the two views of a joining rank's connection, and sets the rank's alias.
    pub(super) fn observe(
        &mut self,
        root: &PeerInfo,
        info: &mut PeerInfo,
        ours: Ends,
        theirs: Ends,
    ) {
        if theirs.peer != ours.own && !ours.own.is_loopback() {
            self.forwarded_to = Some(ours.own);
        }
        let shares_node = root.node.zip(info.node).is_some_and(|(a, b)| a.0 == b.0);
        let is_direct = ours.peer == theirs.own;
        if shares_node || is_direct && (ours.peer == ours.own || ours.peer.is_loopback()) {
            self.beside_root.insert(info.job_rank);
        } else if !is_direct {
            info.alias = Some(ours.peer);
        }
    }

    /// Where to dial a rank. If rank 0's address is forwarded, the ranks on its host may be found at
    /// their own address or at that one.
    pub(super) fn route(&self, info: &PeerInfo) -> Route {
        let mut route = Route::to(info);
        if let Some(own) = self.forwarded_to.filter(|_| self.beside_root.contains(&route.rank)) {
            if route.addr.ip().is_unspecified() {
                route.addr.set_ip(own);
            }
            route.alias = Some(Ipv4Addr::UNSPECIFIED.into());
        }
        route
    }
}
