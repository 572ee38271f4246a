//! How the survivors of a failure agree on who they are.
//!
//! This is single-decree Paxos. A rank that has called `shrink` and knows of no live leader starts a
//! ballot, and every control plane follows the highest ballot that it has heard of.
//!
//! 1. *Roll call.* The leader polls every rank until each is willing, or is gone, or the deadline
//!    has passed. The willing must be a majority of those not known to have exited.
//! 2. *Proposal.* It polls the willing with its plan. If an earlier leader may have decided on one
//!    already, it must propose that.
//! 3. *Decision.* Once all of them have accepted, the plan is final and is flooded.
//!
//! Two groups that both went on would each hold more than half of the ranks that still run. Time
//! limits only decide who leads and who is left out, so agreement does not depend on them.
//!
//! A poll is one question and one answer on a connection of its own. So the leader needs few
//! descriptors, and nothing relies on the connections that the failure has broken.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Cause, Volunteer};
use crate::{JobId, precedes};

const POLLS_AT_ONCE: usize = 256;
/// A new leader lets the flood of ballots settle, so that usually only one polls.
const SETTLE_TIME: Duration = Duration::from_millis(5);
/// Ranks are polled again after a quarter of the time spent so far, within these limits.
const REPOLL: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(500));
/// How long a running rank may take to answer, in the first round. Later ones are more patient.
const ANSWER_TIME: Duration = Duration::from_secs(2);
/// How long a rank that has failed the job, or that some rank could not reach, is waited for.
const SUSPECT_TIME: Duration = Duration::from_secs(1);
/// How often a follower checks on its leader, and how much rarer that is for each rank.
const PROBE_TIME: (Duration, Duration) = (Duration::from_millis(100), Duration::from_micros(500));
/// What a rank allows for changes of leader, beyond two roll calls that each run to the deadline.
const OVERTIME: Duration = Duration::from_secs(120);

/// Of two ballots in one round, that of the lower rank wins. Round 0 is before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ballot {
    round: u32,
    leader: Reverse<u32>,
}

/// The group that goes on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Plan {
    /// The ballot in which it was first proposed.
    origin: Ballot,
    pub(super) job: JobId,
    pub(super) absent: BTreeSet<u32>,
    /// The members whose NICs are not what their cards say.
    pub(super) rdma_gbps: BTreeMap<u32, Result<u32, String>>,
    /// The last collective that all members have completed.
    pub(super) last_call: u64,
}

/// The answer to a poll.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Standing {
    ballot: Ballot,
    /// `None` until the rank has called `shrink`.
    volunteer: Option<Volunteer>,
    accepted: Option<(Ballot, Arc<Plan>)>,
    hearsay: Hearsay,
}

/// What a rank has seen of its peers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Hearsay {
    pub(super) exited: BTreeSet<u32>,
    pub(super) unreachable: BTreeSet<u32>,
}

pub(super) enum Reply {
    Standing(Standing),
    Exited,
    Unreachable,
    /// The poll came to nothing, for a reason that says nothing about the peer.
    Lost,
}

pub(super) enum Output {
    /// Ends in one [`Reply`], unless it is cancelled.
    Poll(u32, Ballot, Option<Arc<Plan>>),
    CancelPolls,
    Announce(Ballot),
    Decide(Arc<Plan>),
    /// This ballot has found no majority.
    Concede(Ballot, Cause),
    GiveUp(Cause),
}

pub(super) struct Election {
    rank: u32,
    size: u32,
    now: Duration,
    ballot: Ballot,
    accepted: Option<(Ballot, Arc<Plan>)>,
    pub(super) hearsay: Hearsay,
    /// The rank that the job has waited for until its deadline already.
    pub(super) overdue: Option<u32>,
    candidacy: Option<Candidacy>,
    pub(super) outputs: VecDeque<Output>,
}

/// The part of a rank that has called `shrink`.
struct Candidacy {
    volunteer: Volunteer,
    /// The name of the group, should this rank come to propose one.
    job: JobId,
    since: Duration,
    part: Part,
}

enum Part {
    /// When to probe the leader, or if a probe is under way, when to stop waiting for it.
    Following {
        until: Duration,
        probing: bool,
    },
    Leading(Box<Round>),
}

#[derive(Default)]
struct Round {
    /// `None` during the roll call.
    plan: Option<Arc<Plan>>,
    /// Ranks that are yet to be willing or to accept, and when each that is idle is next polled.
    pending: BTreeSet<u32>,
    due: BTreeSet<(Duration, u32)>,
    in_flight: usize,
    standings: BTreeMap<u32, Standing>,
    last_progress: Duration,
}

impl Election {
    pub(super) fn new(rank: u32, size: u32) -> Election {
        let (now, ballot, accepted, hearsay, overdue, candidacy, outputs) = Default::default();
        Election { rank, size, now, ballot, accepted, hearsay, overdue, candidacy, outputs }
    }

    pub(super) fn is_volunteer(&self) -> bool {
        self.candidacy.is_some()
    }

    pub(super) fn accepted(&self) -> Option<&Arc<Plan>> {
        self.accepted.as_ref().map(|(_, plan)| plan)
    }

    pub(super) fn ballot(&self) -> Ballot {
        self.ballot
    }

    pub(super) fn volunteer(&mut self, volunteer: Volunteer, job: JobId) {
        let part = Part::Following { until: self.now + SETTLE_TIME, probing: false };
        self.candidacy = Some(Candidacy { volunteer, job, since: self.now, part });
        if self.ballot.round == 0 {
            self.lead();
        }
    }

    pub(super) fn withdraw(&mut self) {
        self.candidacy = None;
        self.outputs.clear();
    }

    pub(super) fn handle_ballot(&mut self, ballot: Ballot) {
        if ballot > self.ballot && ballot.leader.0 < self.size {
            self.ballot = ballot;
            self.outputs.extend([Output::CancelPolls, Output::Announce(ballot)]);
            self.follow();
        }
    }

    pub(super) fn handle_poll(&mut self, ballot: Ballot, plan: Option<Arc<Plan>>) -> Standing {
        self.handle_ballot(ballot);
        if let Some(plan) = plan.filter(|_| ballot == self.ballot) {
            self.accepted = Some((ballot, plan));
        }
        self.standing()
    }

    fn standing(&self) -> Standing {
        Standing {
            ballot: self.ballot,
            volunteer: self.candidacy.as_ref().map(|it| it.volunteer.clone()),
            accepted: self.accepted.clone(),
            hearsay: self.hearsay.clone(),
        }
    }

    fn patience(&self) -> Duration {
        ANSWER_TIME * self.ballot.round.clamp(1, 8)
    }

    fn follow(&mut self) {
        if let Some(candidacy) = &mut self.candidacy {
            let until = self.now + PROBE_TIME.0 + PROBE_TIME.1 * self.size;
            candidacy.part = Part::Following { until, probing: false };
        }
    }

    fn lead(&mut self) {
        let round = self.ballot.round.saturating_add(1);
        self.ballot = Ballot { round, leader: Reverse(self.rank) };
        self.outputs.extend([Output::CancelPolls, Output::Announce(self.ballot)]);
        let others = (0..self.size).filter(|rank| !self.hearsay.exited.contains(rank));
        self.begin(None, others.collect(), self.now + SETTLE_TIME);
    }

    fn begin(&mut self, plan: Option<Arc<Plan>>, mut pending: BTreeSet<u32>, at: Duration) {
        pending.remove(&self.rank);
        let due = pending.iter().map(|rank| (at, *rank)).collect();
        let standings = BTreeMap::from([(self.rank, self.standing())]);
        let round = Round { plan, pending, due, in_flight: 0, standings, last_progress: at };
        if let Some(candidacy) = &mut self.candidacy {
            candidacy.part = Part::Leading(Box::new(round));
        }
    }

    pub(super) fn handle_reply(&mut self, peer: u32, reply: Reply) {
        match &reply {
            Reply::Standing(standing) if standing.ballot > self.ballot => {
                return self.handle_ballot(standing.ballot);
            }
            Reply::Standing(Standing { hearsay, .. }) => {
                let is_rank = |rank: &&u32| **rank < self.size && **rank != self.rank;
                self.hearsay.exited.extend(hearsay.exited.iter().filter(is_rank));
                self.hearsay.unreachable.extend(hearsay.unreachable.iter().filter(is_rank));
            }
            Reply::Exited => _ = self.hearsay.exited.insert(peer),
            Reply::Unreachable => _ = self.hearsay.unreachable.insert(peer),
            Reply::Lost => {}
        }
        let Some(Candidacy { since, part, .. }) = &mut self.candidacy else { return };
        let again = self.now + ((self.now - *since) / 4).clamp(REPOLL.0, REPOLL.1);
        let Part::Leading(round) = part else {
            return match reply {
                Reply::Standing(Standing { volunteer: Some(_), .. }) | Reply::Lost => self.follow(),
                _ => self.lead(),
            };
        };
        round.in_flight = round.in_flight.saturating_sub(1);
        let is_settled = match reply {
            Reply::Exited | Reply::Unreachable if round.plan.is_some() => return self.lead(),
            Reply::Exited | Reply::Unreachable => true,
            Reply::Standing(standing) => {
                let is_ours = |(ballot, _): &(Ballot, _)| *ballot == self.ballot;
                let is_settled = match round.plan {
                    None => standing.volunteer.is_some(),
                    Some(_) => standing.accepted.as_ref().is_some_and(is_ours),
                };
                if round.standings.insert(peer, standing).is_none() {
                    round.last_progress = self.now;
                }
                is_settled
            }
            Reply::Lost => false,
        };
        if is_settled {
            round.pending.remove(&peer);
            round.last_progress = self.now;
        } else {
            round.due.insert((again, peer));
        }
    }

    pub(super) fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    /// Does all that is due, and says when more will be.
    pub(super) fn advance(&mut self) -> Option<Duration> {
        loop {
            let Candidacy { volunteer, since, .. } = self.candidacy.as_ref()?;
            let deadline = since.saturating_add(volunteer.timeout);
            let limit = deadline.saturating_add(volunteer.timeout).saturating_add(OVERTIME);
            if self.now >= limit {
                let reason = "the survivors could not agree: their network keeps failing".into();
                self.outputs.push_back(Output::GiveUp(Cause::Startup(reason)));
                return None;
            }
            if let Some(next) = self.step(deadline) {
                return Some(next.min(limit));
            }
        }
    }

    /// Gives the time of the next step, or `None` if this one has changed the rank's part.
    fn step(&mut self, deadline: Duration) -> Option<Duration> {
        let (now, ballot, patience) = (self.now, self.ballot, self.patience());
        let round = match &mut self.candidacy.as_mut()?.part {
            Part::Leading(round) => round,
            Part::Following { until, .. } if now < *until => return Some(*until),
            Part::Following { until, probing: probing @ false } if ballot.leader.0 != self.rank => {
                (*until, *probing) = (now + patience, true);
                self.outputs.push_back(Output::Poll(ballot.leader.0, ballot, None));
                return Some(*until);
            }
            Part::Following { .. } => {
                self.lead();
                return None;
            }
        };
        while round.in_flight < POLLS_AT_ONCE
            && let Some(&(_, peer)) = round.due.first().filter(|(at, _)| *at <= now)
        {
            round.due.pop_first();
            round.in_flight += 1;
            self.outputs.push_back(Output::Poll(peer, ballot, round.plan.clone()));
        }
        let Hearsay { exited, unreachable } = &self.hearsay;
        let mut awaited = round.pending.iter().filter(|rank| !exited.contains(rank)).peekable();
        // One that has answered was out of reach only for a rank that was itself cut off.
        let is_suspect = |rank: &u32| {
            self.overdue == Some(*rank)
                || unreachable.contains(rank) && !round.standings.contains_key(rank)
        };
        let end = match round.plan {
            Some(_) if round.pending.is_empty() => now,
            Some(_) => round.last_progress + patience,
            None if awaited.peek().is_none() => now,
            None if awaited.all(is_suspect) => round.last_progress + SUSPECT_TIME,
            None => deadline.max(round.last_progress + patience),
        };
        if now < end {
            let next = round.due.first().filter(|_| round.in_flight < POLLS_AT_ONCE);
            return Some(next.map_or(end, |(at, _)| end.min(*at)));
        }
        match std::mem::take(&mut **round) {
            Round { plan: None, standings, .. } => self.propose(&standings),
            Round { plan: Some(plan), pending, .. } if pending.is_empty() => {
                self.candidacy.as_mut()?.part = Part::IDLE;
                self.outputs.push_back(Output::Decide(plan));
            }
            _ => self.lead(),
        }
        None
    }

    fn propose(&mut self, standings: &BTreeMap<u32, Standing>) {
        let willing = standings.iter().filter(|(rank, _)| !self.hearsay.exited.contains(rank));
        let willing = willing.filter_map(|(rank, it)| Some((*rank, it.volunteer.as_ref()?)));
        let willing: BTreeMap<u32, &Volunteer> = willing.collect();
        let count = |test: &dyn Fn(&u32) -> bool| (0..self.size).filter(test).map(|_| 1).sum();
        let present: u32 = count(&|rank| willing.contains_key(rank));
        let running: u32 = count(&|rank| !self.hearsay.exited.contains(rank));
        let Some(candidacy) = &mut self.candidacy else { return };
        if present <= running / 2 {
            candidacy.part = Part::IDLE;
            let cause = Cause::NoMajority { present, running };
            return self.outputs.push_back(Output::Concede(self.ballot, cause));
        }
        // A plan that only its author has proposed is not final if the author says so.
        let is_abandoned = |(ballot, plan): &&(Ballot, Arc<Plan>)| {
            *ballot == plan.origin && standings.contains_key(&ballot.leader.0)
        };
        let accepted = standings.values().filter_map(|standing| standing.accepted.as_ref());
        let plan = match accepted.max_by_key(|(ballot, _)| *ballot).filter(|it| !is_abandoned(it)) {
            Some((_, plan)) => Arc::clone(plan),
            None => Arc::new(Plan {
                origin: self.ballot,
                job: rename(candidacy.job, self.ballot.round),
                absent: (0..self.size).filter(|rank| !willing.contains_key(rank)).collect(),
                rdma_gbps: (willing.iter())
                    .filter_map(|(rank, it)| Some((*rank, it.rdma_gbps.clone()?)))
                    .collect(),
                last_call: (willing.values().map(|it| it.last_call))
                    .fold(candidacy.volunteer.last_call, earlier),
            }),
        };
        self.accepted = Some((self.ballot, Arc::clone(&plan)));
        self.outputs.push_back(Output::CancelPolls);
        self.begin(Some(plan), willing.into_keys().collect(), self.now);
    }
}

impl Part {
    /// For a leader that has done its work.
    const IDLE: Part = Part::Following { until: Duration::MAX, probing: false };
}

fn earlier(a: u64, b: u64) -> u64 {
    if precedes(a, b) { a } else { b }
}

/// Gives each plan of one leader a name of its own, since a name in use proves its plan final.
fn rename(job: JobId, round: u32) -> JobId {
    (u128::from_le_bytes(job) ^ u128::from(round)).to_le_bytes()
}
