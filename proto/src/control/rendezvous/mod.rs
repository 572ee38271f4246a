//! How the ranks of a job find each other.
//!
//! 1. Each rank dials rank 0, retrying until it is up, and sends its peer info.
//! 2. Rank 0 places it in a tree, in order of arrival, and the rank moves to its parent. So rank 0
//!    holds few connections however large the job, and a failure reaches all who have come.
//! 3. Unless they are on loopback, the rank and its parent dial each other's ports, and it dials the
//!    rank that came before it. So a firewall, a wrong address or two networks that do not meet are
//!    found while the tree can still tell everyone.
//! 4. When every rank has reported from its place, the peer table goes down the tree, which is then
//!    taken apart.
//!
//! Two jobs at one address must not mix. Ranks whose job names differ are turned away. If a rank
//! comes twice, or a second rank 0 finds another at the address and says so, nobody can tell which
//! ranks belong together, and the start-up fails for all of them.

mod edges;
mod joiner;
mod nat;
mod pings;
mod root;
mod trial;

use std::sync::Arc;
use std::time::Duration;

pub(super) use joiner::Joiner;
pub(super) use root::Root;

use super::connections::{Connections, Input};
use super::failure::Cause;
use crate::{JobId, PeerInfo, PeerTable};

type Outcome = Result<Arc<PeerTable>, Cause>;

/// One rank's side of the rendezvous: that of rank 0, or that of a rank that joins it.
pub(super) trait Rendezvous: Send {
    /// The job's id, which a joiner learns when it is admitted.
    fn job(&self) -> Option<JobId>;

    /// What this rank tells the others of itself, to which the caller adds its addresses.
    fn own_info(&mut self) -> Option<&mut PeerInfo>;

    /// Makes rank 0 announce itself at the rendezvous address, in case that leads to another.
    fn look_for_rival(&mut self, _: &mut Connections) {}

    /// Whether some rank is about to close its connection to this one, and move to its parent.
    fn has_transient_connections(&self) -> bool;

    /// When `poll` is next due, unless something happens first.
    fn poll_timeout(&self) -> Duration;

    /// Does what is due, and gives the outcome once there is one.
    fn poll(&mut self, io: &mut Connections) -> Option<Outcome>;

    /// Fails the start-up on every rank, unless it has failed already.
    fn fail(&mut self, io: &mut Connections, cause: Cause);

    /// Takes an update on a connection of the rendezvous, or on one that is pending.
    fn handle(&mut self, io: &mut Connections, input: Input);
}
