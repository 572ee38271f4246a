//! What rank 0 and the other ranks have alike in the rendezvous: their connections, and the way that
//! a failure spreads over them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::PeerTable;
use crate::control::connections::{ConnectionId, Connections, Target};
use crate::control::failure::Cause;
use crate::control::message::{Message, Step};

/// How long a rank waits for rank 0's list of the missing, and how long rank 0 stays to tell
/// latecomers of a failure.
pub(super) const GRACE: Duration = Duration::from_secs(1);

pub(in crate::control) type Outcome = Result<Arc<PeerTable>, Cause>;

/// What the control plane lends the rendezvous for one step.
pub(in crate::control) struct Io<'a, Role> {
    pub(in crate::control) connections: &'a mut Connections<Role>,
    /// The role of the rendezvous's connections.
    pub(in crate::control) role: Role,
    pub(in crate::control) now: Duration,
    /// Rank 0's address as this rank reaches it.
    pub(in crate::control) root_ip: IpAddr,
}

impl<Role: Copy> Io<'_, Role> {
    pub(super) fn send(&mut self, id: ConnectionId, step: Step) {
        self.connections.send(id, &Message::Rendezvous(step));
    }
}

#[derive(Default)]
pub(super) struct Edges {
    /// An edge of the tree has the rank at its other end. Other connections are between rank 0 and
    /// a rank that is joining.
    connections: BTreeMap<ConnectionId, Option<u32>>,
    failure: Option<Cause>,
}

impl Edges {
    pub(super) fn dial<R: Copy>(
        &mut self,
        io: &mut Io<'_, R>,
        target: Target,
        rank: Option<u32>,
    ) -> ConnectionId {
        let id = io.connections.dial(io.role, target);
        self.connections.insert(id, rank);
        id
    }

    /// Takes a stranger in, and tells it if the start-up has failed.
    pub(super) fn admit<R: Copy>(
        &mut self,
        io: &mut Io<'_, R>,
        id: ConnectionId,
        rank: Option<u32>,
    ) {
        io.connections.admit(id, io.role);
        self.connections.insert(id, rank);
        if let Some(cause) = &self.failure {
            io.send(id, Step::Failed(cause.clone()));
        }
    }

    /// Makes the connection that a rank has joined on an edge of the tree.
    pub(super) fn adopt(&mut self, id: ConnectionId, rank: u32) {
        self.connections.insert(id, Some(rank));
    }

    /// Forgets a connection, and gives its rank if it was an edge of the tree.
    pub(super) fn remove(&mut self, id: ConnectionId) -> Option<u32> {
        self.connections.remove(&id).flatten()
    }

    pub(super) fn has_unplaced(&self) -> bool {
        self.connections.values().any(Option::is_none)
    }

    /// Closes the connections that are no edges of the tree.
    pub(super) fn close_unplaced<R: Copy>(&mut self, io: &mut Io<'_, R>) {
        self.connections.retain(|id, rank| {
            if rank.is_none() {
                io.connections.close(*id);
            }
            rank.is_some()
        });
    }

    pub(super) fn send_down<R: Copy>(
        &self,
        io: &mut Io<'_, R>,
        step: &Step,
        parent: Option<ConnectionId>,
    ) {
        for (id, rank) in &self.connections {
            if rank.is_some() && Some(*id) != parent {
                io.send(*id, step.clone());
            }
        }
    }

    pub(super) fn failure(&self) -> Option<&Cause> {
        self.failure.as_ref()
    }

    /// Only the first failure counts.
    pub(super) fn fail<R: Copy>(&mut self, io: &mut Io<'_, R>, cause: Cause) {
        if self.failure.is_none() {
            self.connections.keys().for_each(|id| io.send(*id, Step::Failed(cause.clone())));
            self.failure = Some(cause);
        }
    }
}

/// What stands for a job's name on the wire, if it has one.
pub(super) fn hash_name(name: &str) -> Option<[u8; 32]> {
    (!name.is_empty()).then(|| Sha256::digest(name).into())
}
