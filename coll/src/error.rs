//! The error type.

use std::fmt;
use std::time::Duration;

use ringspan_proto::PeerInfo;

/// The result type of this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call or the start-up failed.
///
/// After [`Error::Argument`] the communicator still works if every rank made the same mistake. Any
/// other error from a call poisons it: later calls return the same error, and
/// [`crate::Communicator::shrink`] makes a new one of the survivors. The call's input is then
/// unchanged, unless it ran in place, its output is undefined, and no transfer uses either.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot be used.
    #[error("{name} is {value:?}: {reason}")]
    #[non_exhaustive]
    Setting {
        /// The variable, or the field or type that has none.
        name: &'static str,
        /// Its value.
        value: String,
        /// What is wrong with that.
        reason: String,
    },
    /// This rank's arguments make no sense.
    #[error("{call}: {reason}")]
    #[non_exhaustive]
    Argument {
        /// The method.
        call: &'static str,
        /// What is wrong, with the values.
        reason: String,
    },
    /// The host refused something that this rank needs.
    #[error("{reason}")]
    #[non_exhaustive]
    System {
        /// What it was, and the likely fix.
        reason: String,
    },
    /// The group could not be formed.
    #[error("start-up: {reason}")]
    #[non_exhaustive]
    Startup {
        /// Why.
        reason: String,
    },
    /// The start-up timed out.
    #[error("start-up: timed out; {}", never_came(ranks, *count))]
    #[non_exhaustive]
    Missing {
        /// The first 64 of the ranks that never came.
        ranks: Vec<usize>,
        /// How many there are in all.
        count: usize,
    },
    /// Two ranks made different calls.
    #[error(
        "{call}: ranks disagree on the {what}: {} passed {}, {} passed {}",
        sides[0].0, sides[0].1, sides[1].0, sides[1].1
    )]
    #[non_exhaustive]
    Disagreement {
        /// The call, as the first of the two made it.
        call: CallId,
        /// `collective`, `type`, `length`, `operator`, `root` or `counts`.
        what: &'static str,
        /// Each rank, with what it passed.
        sides: Box<[(Member, String); 2]>,
    },
    /// Another rank got [`Error::Argument`], and so never entered the call.
    #[error("{call}: {rank} refused its arguments: {reason}")]
    #[non_exhaustive]
    Rejected {
        /// The call.
        call: CallId,
        /// The rank.
        rank: Member,
        /// What was wrong with its arguments.
        reason: String,
    },
    /// A rank that was still needed has exited, died or become unreachable.
    #[error("{call}: {rank} is lost: {reason}")]
    #[non_exhaustive]
    Lost {
        /// The call that needed it.
        call: CallId,
        /// The rank.
        rank: Member,
        /// How it was lost.
        reason: String,
    },
    /// A call made no progress until its deadline.
    #[error("{call}: no progress in {after:?}: {rank} {reason}")]
    #[non_exhaustive]
    Timeout {
        /// The call.
        call: CallId,
        /// The rank that holds it up.
        rank: Member,
        /// The deadline.
        after: Duration,
        /// What that rank is doing.
        reason: &'static str,
    },
    /// A link or a device failed.
    #[error(
        "{call}: the link of {rank}{} failed: {reason}",
        to_peer(*peer, *peer_job_rank)
    )]
    #[non_exhaustive]
    Link {
        /// The call.
        call: CallId,
        /// The rank that saw the failure.
        rank: Member,
        /// The other end, if it concerns one connection.
        peer: Option<usize>,
        /// That end's rank in the whole job.
        peer_job_rank: Option<u32>,
        /// The device's or system's account, and the likely fix.
        reason: String,
    },
    /// A rank's GPU, or its driver, has failed.
    #[error("{call}: the GPU of {rank} failed: {reason}")]
    #[non_exhaustive]
    Gpu {
        /// The call.
        call: CallId,
        /// The rank.
        rank: Member,
        /// What the driver said.
        reason: String,
    },
    /// An aggregation node or SHARP has failed. After `shrink`, the job goes on without it.
    #[error("{call}: {node} {reason}")]
    #[non_exhaustive]
    Aggregation {
        /// The call.
        call: CallId,
        /// `SHARP`, or `aggregation node` and its address.
        node: String,
        /// What has happened to it.
        reason: String,
    },
    /// A rank's program has ended the job.
    #[error("{call}: {rank} {reason}")]
    #[non_exhaustive]
    Aborted {
        /// The call that this rank was in, or was to make next.
        call: CallId,
        /// The rank.
        rank: Member,
        /// Whether it used an [`crate::AbortHandle`], panicked in a call, or called `shrink`.
        reason: &'static str,
    },
    /// The others have shrunk the group while this rank was stopped, late or cut off.
    #[error("the other ranks have shrunk the group, and gone on without this one")]
    #[non_exhaustive]
    Excluded {},
    /// Too few ranks have called `shrink`. The rest may be going on without them.
    #[error(
        "shrink: only {present} of the {running} ranks that may still run have come, and that is \
         no majority; the network may be split, or the others have died unseen"
    )]
    #[non_exhaustive]
    NoMajority {
        /// How many have come.
        present: usize,
        /// How many have not been seen to end.
        running: usize,
    },
}

fn to_peer(peer: Option<usize>, job_rank: Option<u32>) -> String {
    match (peer, job_rank) {
        (Some(peer), Some(job_rank)) if peer != job_rank as usize => {
            format!(" to rank {peer} (rank {job_rank} of the job)")
        }
        (Some(peer), _) => format!(" to rank {peer}"),
        (None, _) => String::new(),
    }
}

fn never_came(ranks: &[usize], count: usize) -> String {
    let listed = ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    match count.saturating_sub(ranks.len()) {
        _ if count == 1 => format!("rank {listed} never came"),
        0 => format!("ranks {listed} never came"),
        more => format!("ranks {listed} and {more} more never came"),
    }
}

impl Error {
    pub(crate) fn setting(
        name: &'static str,
        value: impl ToString,
        reason: impl ToString,
    ) -> Error {
        Error::Setting { name, value: value.to_string(), reason: reason.to_string() }
    }

    pub(crate) fn system(error: impl fmt::Display) -> Error {
        Error::System { reason: error.to_string() }
    }
}

/// A rank, with the host and process id by which to find it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// The rank.
    pub rank: usize,
    /// Its rank in the whole job, which differs in a group that `split` or `shrink` has made.
    pub job_rank: usize,
    /// Its host's name.
    pub host: Box<str>,
    /// Its process id there.
    pub pid: u32,
}

impl Member {
    pub(crate) fn new(rank: usize, info: &PeerInfo) -> Member {
        let PeerInfo { job_rank, ref host, pid, .. } = *info;
        Member { rank, job_rank: job_rank as usize, host: host.as_str().into(), pid }
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} (", self.rank)?;
        if self.job_rank != self.rank {
            write!(f, "rank {} of the job, ", self.job_rank)?;
        }
        write!(f, "{}, pid {})", self.host, self.pid)
    }
}

/// One call of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallId {
    /// The collective.
    pub name: &'static str,
    /// Collectives count from 1, and so do the messages from one rank to another. A call without a
    /// number, such as the start-up, has 0.
    pub number: u64,
}

impl fmt::Display for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number {
            0 => f.write_str(self.name),
            number => write!(f, "{} #{number}", self.name),
        }
    }
}
