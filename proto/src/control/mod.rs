//! The rendezvous and the control plane.
//!
//! [`Control`] is a state machine that is handed its connections, clock and randomness. [`Service`]
//! drives it with real sockets on one sleeping thread, and `sim::Network` drives many in virtual
//! time.
//!
//! A rank holds the edges of the start-up tree, and one connection to each peer that it has had to
//! set up queue pairs with or ask after. Failures are flooded over all of them.

mod failure;
mod inquiry;
mod message;
mod net;
mod plane;
mod rendezvous;
mod service;
mod session;
#[cfg(feature = "sim")]
pub mod sim;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub use failure::{Cause, Departure, Failure, Stall};
pub use net::{Address, Interfaces};
pub use plane::Control;
pub use service::{Notice, Service};

use crate::{Card, Lane, Note, Roster, Tag};

/// Who a rank is, and what it brings to the rendezvous.
#[derive(Clone)]
pub struct Identity {
    /// This rank, below `size`.
    pub rank: u32,
    /// The size of the group.
    pub size: u32,
    /// What every member must prove that it knows.
    pub secret: Vec<u8>,
    /// Its card.
    pub card: Card,
    /// Named settings that must be the same on every rank.
    pub settings: Vec<(String, String)>,
    /// How long the start-up may go without progress.
    pub timeout: Duration,
    /// [`crate::limits::WIRE_VERSION`], except in tests.
    pub version: u32,
}

/// Counts the starts and ends of a rank's calls, so that the control plane can answer for a rank
/// that is busy elsewhere. It has one writer, and costs a call two plain stores.
#[derive(Clone, Default)]
pub struct Activity(Arc<AtomicU64>);

impl Activity {
    /// Notes the start or the end of a call.
    #[inline]
    pub fn toggle(&self) {
        self.0.store(self.count().wrapping_add(1), Ordering::Relaxed);
    }

    /// Odd during a call.
    #[inline]
    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A call that has made no progress for a while.
#[derive(Clone, Debug)]
pub struct Wait {
    /// The call.
    pub tag: Tag,
    /// Its lane.
    pub lane: Lane,
    /// The number of this collective, or of the next one.
    pub collective_seq: u64,
    /// The ranks that it cannot go on without.
    pub peers: Vec<u32>,
    /// How long it has waited.
    pub waited: Duration,
    /// [`Activity::count`] during the call.
    pub activity: u64,
}

/// What a rank asks of its control plane.
#[derive(Debug)]
pub enum Command {
    /// Pass a step in making a verbs connection to a peer.
    Note {
        /// The peer.
        peer: u32,
        /// The connection's lane.
        lane: Lane,
        /// The step.
        note: Note,
    },
    /// Dial a connection for the TCP link.
    Stream {
        /// The peer.
        peer: u32,
        /// The connection's lane.
        lane: Lane,
    },
    /// Find out why a call is waiting. Repeated for as long as it does.
    Inquire(Wait),
    /// The deadline of the call last inquired about has passed. Ends in [`Event::Failed`].
    Expire(Duration),
    /// Tell the others that this rank has refused the arguments of a collective.
    Reject(Failure),
    /// Fail the job. Ends in [`Event::Failed`], with an earlier failure if there was one.
    Fail(Failure),
    /// Say goodbye, having finished the collectives before this number, if that is known.
    Leave(Option<u64>),
}

/// What the control plane tells its rank. The first event is `Started` or `Failed`.
#[derive(Debug)]
pub enum Event {
    /// Everyone has come.
    Started(Arc<Roster>),
    /// A peer has taken a step in making a verbs connection.
    Note {
        /// The peer.
        peer: u32,
        /// The connection's lane.
        lane: Lane,
        /// The step.
        note: Note,
    },
    /// A peer is gone. That is no failure unless something is still needed from it.
    Gone(u32, Departure),
    /// Some rank has refused the arguments of a collective.
    Rejected(Failure),
    /// The job has failed.
    Failed(Failure),
}

/// Names a control connection. It is never reused.
pub type ConnectionId = usize;

/// What the control plane asks of its driver.
#[derive(Debug)]
pub enum Action {
    /// Connect to this address, or with none to where rank 0 listens.
    Dial(ConnectionId, Option<SocketAddr>),
    /// Write these bytes, after any earlier ones.
    Write(ConnectionId, Vec<u8>),
    /// Write what can be written at once, and close.
    Close(ConnectionId),
    /// Give the connection to the TCP link, for this peer and lane.
    HandOver(ConnectionId, u32, Lane),
    /// Stop listening at the rendezvous address, so that another group may use it.
    EndRendezvous,
}
