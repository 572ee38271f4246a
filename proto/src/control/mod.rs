//! The rendezvous and the control plane.
//!
//! [`Control`] is a state machine that is handed its connections, clock and randomness. [`Service`]
//! drives it with real sockets on one sleeping thread, and `sim::Network` drives many in virtual
//! time.
//!
//! A rank holds the edges of the start-up tree, and one connection to each peer that it has had to
//! set up queue pairs with or ask after. Failures are flooded over all of them.

mod connection;
mod driver;
mod election;
mod failure;
mod inquiry;
mod message;
pub(crate) mod net;
mod plane;
mod rendezvous;
mod service;
mod session;
mod shrink;
#[cfg(feature = "sim")]
pub mod sim;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use failure::{Abort, Cause, Departure, Failure, Stall};
pub(crate) use message::frame;
pub use net::{Address, Interfaces};
pub(crate) use net::{accept, prepare_control, prepare_listener, prepare_stream};
pub use plane::Control;
pub use service::{Doorbell, Notice, Service};
pub(crate) use session::{Key, Received, Refusal, Session, key};

use crate::{Card, Error, Lane, Note, Roster, Tag};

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

/// Follows a rank's calls, so that the control plane can answer for a rank that is busy elsewhere.
/// It has one writer, and costs a call three stores.
#[derive(Clone, Default)]
pub struct Activity(Arc<Counters>);

#[derive(Default)]
struct Counters {
    starts_and_ends: AtomicU64,
    last_call: AtomicU64,
}

impl Activity {
    /// Notes the start or the end of a call.
    #[inline]
    pub fn toggle(&self) {
        let count = self.0.starts_and_ends.load(Ordering::Relaxed);
        // Whoever sees that a call has ended must see its number too, or would take the rank for
        // one that has not made the call.
        self.0.starts_and_ends.store(count.wrapping_add(1), Ordering::Release);
    }

    /// A copy that no longer follows this one.
    pub fn snapshot(&self) -> Activity {
        let (starts_and_ends, last_call) = (self.count().into(), self.last_call().into());
        Activity(Arc::new(Counters { starts_and_ends, last_call }))
    }

    /// Odd during a call. A later [`Activity::last_call`] is at least as recent.
    #[inline]
    pub fn count(&self) -> u64 {
        self.0.starts_and_ends.load(Ordering::Acquire)
    }

    /// Notes that the collective of this number has been completed.
    #[inline]
    pub fn set_last_call(&self, seq: u64) {
        self.0.last_call.store(seq, Ordering::Relaxed);
    }

    /// The number of the last collective that was completed.
    pub fn last_call(&self) -> u64 {
        self.0.last_call.load(Ordering::Relaxed)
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
    /// The aggregation tree that it waits for, if any. One of `peers` then stands in for all the
    /// ranks that the tree may be waiting for in turn.
    pub tree: Option<String>,
    /// It waits for its own GPU, and so for no peer.
    pub on_gpu: bool,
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
    /// Agree with the other survivors on a new group. Ends in [`Event::Shrunk`].
    Shrink(Volunteer),
    /// Say goodbye.
    Leave(Departure),
}

/// What a rank brings to a group that shrinks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volunteer {
    /// The last collective that it has completed.
    pub last_call: u64,
    /// What its card should now say of its NICs, if that has changed.
    pub rdma_gbps: Option<Result<u32, String>>,
    /// How long it waits for ranks that run but have not come.
    pub timeout: Duration,
}

/// The group that goes on. From this event on, the control plane is that group's.
#[derive(Debug)]
pub struct Survivors {
    /// This rank's number in it.
    pub rank: u32,
    /// Its members.
    pub roster: Arc<Roster>,
    /// The number that each had before.
    pub old_ranks: Vec<u32>,
    /// The last collective that all of them completed.
    pub last_call: u64,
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
    /// The control plane lacks something on this host.
    Fault(Error),
    /// The outcome of [`Command::Shrink`].
    Shrunk(Result<Survivors, Cause>),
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
