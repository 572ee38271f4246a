//! The values that the election of survivors works with. `group::election` has the rules.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::interface::Volunteer;
use crate::JobId;

/// Of two ballots in one round, that of the lower rank wins. Round 0 is before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ballot {
    pub(super) round: u32,
    pub(super) leader: Reverse<u32>,
}

/// The membership of the group that replaces a failed one: the value that an election decides.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct View {
    /// The ballot in which it was first proposed.
    pub(super) origin: Ballot,
    pub(super) group: JobId,
    pub(super) absent: BTreeSet<u32>,
    /// The members whose NICs are not what their peer infos say.
    pub(super) rdma_gbps: BTreeMap<u32, Result<u32, String>>,
    /// The last collective that all members have completed.
    pub(super) last_call: u64,
}

/// A leader's request: *prepare* if it has no view, and *accept* if it has one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Poll {
    pub(super) ballot: Ballot,
    pub(super) view: Option<Arc<View>>,
}

/// What a rank has committed itself to: the state of a Paxos acceptor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Vote {
    /// It accepts no view of a lower ballot.
    pub(super) promised: Ballot,
    pub(super) accepted: Option<Proposal>,
}

/// A view, and the ballot in which it was put forward.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Proposal {
    pub(super) ballot: Ballot,
    pub(super) view: Arc<View>,
}

impl Vote {
    /// Keeps the higher promise and the later acceptance of the two votes.
    pub(super) fn merge(&mut self, other: &Vote) {
        let accepted_in = |vote: &Vote| vote.accepted.as_ref().map(|proposal| proposal.ballot);
        self.promised = self.promised.max(other.promised);
        if accepted_in(other) > accepted_in(self) {
            self.accepted.clone_from(&other.accepted);
        }
    }
}

/// What a rank knows of the ranks that will not answer a poll.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Absences {
    /// Ranks that some member has seen leave the group for good, with their last votes known.
    pub(super) ended: BTreeSet<u32>,
    /// Those last votes, merged.
    pub(super) last_vote: Vote,
    /// Ranks that some member has failed to reach. They may still be running, on the other side of
    /// a partition.
    pub(super) unreachable: BTreeSet<u32>,
}

/// The answer to a poll.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) vote: Vote,
    /// `None` until the rank has called `shrink`.
    pub(super) volunteer: Option<Volunteer>,
    pub(super) absences: Absences,
}
