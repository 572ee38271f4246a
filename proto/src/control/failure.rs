//! Why a job failed. The first failure is flooded, so that every rank reports the same one.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Tag, precedes};

/// A failure of the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// The first collective that cannot succeed. A rank that is in an earlier one may finish it.
    pub from_seq: u64,
    /// The call that the discoverer was in, if any.
    pub call: Option<Tag>,
    /// What happened.
    pub cause: Cause,
}

impl Failure {
    /// A failure of the start-up.
    pub fn at_startup(cause: Cause) -> Failure {
        Failure { from_seq: 0, call: None, cause }
    }
}

/// What happened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    /// The group could not be formed, for this reason.
    Startup(String),
    /// The ranks have no secret in common. This says which were refused.
    Secret(String),
    /// The host refused something that this rank needs to start.
    System(String),
    /// The start-up timed out.
    Missing {
        /// The first few of the ranks that never came.
        ranks: Vec<u32>,
        /// How many there are.
        count: u32,
    },
    /// Two ranks are in different calls.
    Disagreement([(u32, Tag); 2]),
    /// A rank refused its own arguments, and so never entered the call.
    Rejected {
        /// The rank.
        rank: u32,
        /// What was wrong with them.
        reason: String,
    },
    /// A rank that was still needed is gone.
    Lost {
        /// The rank.
        rank: u32,
        /// How it went.
        how: Departure,
    },
    /// A call made no progress until its deadline.
    Timeout {
        /// The rank at the end of the chain of waits.
        rank: u32,
        /// What that rank is doing.
        state: Stall,
        /// The deadline.
        after: Timeout,
    },
    /// A link or device failed.
    Link {
        /// The rank that saw it.
        rank: u32,
        /// The other end, if it concerns one connection.
        peer: Option<u32>,
        /// The error.
        reason: String,
    },
    /// A GPU failed.
    Gpu {
        /// Its rank.
        rank: u32,
        /// The error.
        reason: String,
    },
    /// An aggregation tree has failed.
    Tree {
        /// The node or the back end.
        node: String,
        /// The rest of a sentence about it.
        reason: String,
    },
    /// A rank's program has ended the job.
    Aborted {
        /// The rank.
        rank: u32,
        /// How.
        how: Abort,
    },
    /// The others have shrunk the group without this rank.
    Excluded,
    /// Too few ranks have come to shrink the group.
    NoMajority {
        /// How many have.
        present: u32,
        /// How many have not been seen to end.
        running: u32,
    },
}

/// How long a call may go without progress.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timeout {
    /// The time.
    pub time: Duration,
    /// The program has set it on the communicator, so no setting changes it.
    pub is_overridden: bool,
}

/// Why a call may be waiting at its deadline. Earlier variants are better explanations.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Suspect {
    /// This rank cannot be dialled, for this reason.
    Unreachable(u32, String),
    /// This rank does not answer.
    Silent(u32),
    /// This rank is in no call.
    Late(u32),
    /// The first rank has finished the call, but its last message has not reached the second.
    Undelivered(u32, u32),
    /// This rank waits for its own GPU.
    Gpu(u32),
    /// Some rank waits for this aggregation tree.
    Tree(String),
}

/// How a program ends its job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Abort {
    /// Through an abort handle.
    Handle,
    /// By a panic.
    Panic,
    /// By calling `shrink` on a group that had not failed.
    Shrink,
}

/// How a rank went.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Departure {
    /// It dropped its communicator, having finished the collectives before this number.
    Left(Option<u64>),
    /// It has ended its process, having finished the collectives before this number.
    Exited(u64),
    /// Its connection was closed without a goodbye message.
    Died,
    /// Its address refuses connections.
    Refused,
    /// Its host does not answer, for this reason.
    Unreachable(String),
    /// It dropped its communicator as a panic unwound, having finished the collectives before this
    /// number.
    Panicked(u64),
}

impl Departure {
    /// Whether the rank has said that it finished the collective of this number.
    pub fn has_finished(&self, seq: u64) -> bool {
        match *self {
            Departure::Left(Some(next)) | Departure::Exited(next) | Departure::Panicked(next) => {
                precedes(seq, next)
            }
            _ => false,
        }
    }
}

/// What a rank that holds up a call is doing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stall {
    /// It runs, but is in no call.
    Late,
    /// Its host is up, but it does not answer.
    Silent,
    /// It is in a call too, and so is everyone that it waits for.
    Waiting,
    /// It is in a call too, and waits for its own GPU.
    Gpu,
}
