//! The part of the rendezvous that rank 0 and the other ranks share: their connections, and the way
//! that
//! a failure spreads over them.

use std::collections::BTreeMap;

use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::control::connections::{Connections, End, Input, Role, Update};
use crate::control::failure::{Cause, Departure};
use crate::control::interface::{ConnectionId, Target};
use crate::control::message::{Intro, Message, Step};

/// How long a rank waits for rank 0's list of the missing, and how long rank 0 stays to tell
/// latecomers of a failure.
pub(super) const GRACE: Duration = Duration::from_secs(1);

pub(super) fn send(io: &mut Connections, id: ConnectionId, step: Step) {
    io.send(id, &Message::Rendezvous(step));
}

#[derive(Default)]
pub(super) struct Edges {
    /// An edge of the tree has the rank at its other end. Other connections are between rank 0 and
    /// a rank that is joining.
    connections: BTreeMap<ConnectionId, Option<u32>>,
    failure: Option<Cause>,
}

impl Edges {
    pub(super) fn dial_root(&mut self, io: &mut Connections) {
        self.connections.insert(io.dial(Role::Rendezvous, Target::Root), None);
    }

    /// Admits a pending connection. If the start-up has failed already, it is told why.
    pub(super) fn admit(&mut self, io: &mut Connections, id: ConnectionId, rank: Option<u32>) {
        io.admit(id, Role::Rendezvous);
        self.connections.insert(id, rank);
        if let Some(cause) = &self.failure {
            send(io, id, Step::Failed(cause.clone()));
        }
    }

    /// Makes a connection an edge of the tree, with this rank at its other end.
    pub(super) fn adopt(&mut self, id: ConnectionId, rank: u32) {
        self.connections.insert(id, Some(rank));
    }

    /// Handles what all ranks treat alike: a new child, a peer's report of a failure, and the loss of
    /// an edge. Gives any other update back.
    pub(super) fn filter(&mut self, io: &mut Connections, input: Input) -> Option<Update> {
        let Input { id, update, .. } = input;
        match update {
            Update::Intro(Intro::Member { rank, .. }) => self.admit(io, id, Some(rank)),
            Update::Message(Message::Rendezvous(Step::Failed(cause))) => self.fail(io, cause),
            Update::Ended(ref end @ (End::Closed | End::Broken(_))) => {
                let Some(Some(rank)) = self.connections.remove(&id) else { return Some(update) };
                let how = match end {
                    End::Broken(it) if end.is_timeout() => Departure::Unreachable(it.to_string()),
                    _ => Departure::Died,
                };
                self.fail(io, Cause::Lost { rank, how });
            }
            _ => return Some(update),
        }
        None
    }

    pub(super) fn has_unplaced(&self) -> bool {
        self.connections.values().any(Option::is_none)
    }

    /// Closes the connections that are not edges of the tree.
    pub(super) fn close_unplaced(&mut self, io: &mut Connections) {
        let unplaced = self.connections.iter().filter(|(_, rank)| rank.is_none());
        unplaced.for_each(|(id, _)| io.close(*id));
        self.connections.retain(|_, rank| rank.is_some());
    }

    /// Sends along every edge but `up`, which leads to the parent.
    pub(super) fn send_down(&self, io: &mut Connections, step: &Step, up: Option<ConnectionId>) {
        for (id, rank) in &self.connections {
            if rank.is_some() && Some(*id) != up {
                send(io, *id, step.clone());
            }
        }
    }

    pub(super) fn failure(&self) -> Option<&Cause> {
        self.failure.as_ref()
    }

    /// Only the first failure counts.
    pub(super) fn fail(&mut self, io: &mut Connections, cause: Cause) {
        if self.failure.is_none() {
            self.connections.keys().for_each(|id| send(io, *id, Step::Failed(cause.clone())));
            self.failure = Some(cause);
        }
    }
}

/// The hash that represents a job's name on the wire, or `None` for a job with no name.
pub(super) fn hash_name(name: &str) -> Option<[u8; 32]> {
    (!name.is_empty()).then(|| Sha256::digest(name).into())
}
