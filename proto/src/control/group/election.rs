//! How the survivors of a failure agree on who they are.
//!
//! This is single-decree Paxos. A rank that has called `shrink` and knows of no live leader starts a
//! ballot, and every rank's control plane promises to follow the highest ballot that it has heard of.
//!
//! 1. *Roll call.* The leader polls every rank until each is willing, or is gone, or the deadline
//!    has passed. The willing must be a majority of the ranks that have not *ended*.
//! 2. *Proposal.* It polls the willing with its plan. If an earlier leader may have decided on one
//!    already, it must propose that.
//! 3. *Decision.* Once all of them have accepted, the plan is final and is flooded.
//!
//! Time limits only decide who leads and who is left out, so agreement does not depend on them.
//!
//! # Why ranks that have ended need not be counted
//!
//! Paxos needs a majority of all ranks, so the last survivor of many could never go on. We leave out
//! the ranks that have ended. A rank counts as ended only if some member has seen it leave for good
//! *and* knows its last vote (see `peers`). The leader takes that vote as the rank's answer: it
//! yields to a higher promise there, and considers the plan that was accepted there.
//!
//! Suppose that ballot 1 is decided, with the willing set W1 and the ended set E1, and that a higher
//! ballot 2 makes a proposal, with W2 and E2. Its leader must learn of ballot 1's plan.
//!
//! - If a member of W1 is in W2, it accepted that plan before it promised ballot 2, and says so.
//! - If a member of W1 is in E2, its last vote says so.
//! - No member of W2 is in E1. Its last vote would have shown leader 1 a higher promise.
//! - Otherwise W1 lies among the ranks outside E2 and W2, of which there are fewer than in W2, since
//!   W2 is a majority of those outside E2. Likewise W2 is smaller than W1. Both cannot be true.
//!
//! From there the usual induction shows that every later proposal is the decided plan.
//!
//! # Why a leader may drop a plan that was accepted
//!
//! Only the leader of a ballot can decide it, and a rank that has decided answers no more polls. So
//! if the latest accepted plan was new in its ballot, and that ballot's leader has answered this roll
//! call, the plan was not decided there and never will be. Nor was an earlier one, or that leader
//! would have had to propose it. The new leader is then free, and leaves out ranks that died since.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::control::failure::Cause;
use crate::control::interface::Volunteer;
use crate::control::vote::{Absences, Ballot, Plan, Standing, Vote};
use crate::{JobId, precedes};

/// A poll has a connection of its own, so this bounds the leader's descriptors.
const POLLS_AT_ONCE: usize = 256;
/// A new leader lets the flood of ballots settle, so that usually only one polls.
const SETTLE_TIME: Duration = Duration::from_millis(5);
/// Ranks are polled again after a quarter of the time spent so far, within these limits.
const SHORTEST_REPOLL: Duration = Duration::from_millis(5);
const LONGEST_REPOLL: Duration = Duration::from_millis(500);
/// How long a running rank may take to answer, in the first round. Later ones are more patient.
const ANSWER_TIME: Duration = Duration::from_secs(2);
/// How long a rank that has failed the job, or that some rank could not reach, is waited for.
const SUSPECT_TIME: Duration = Duration::from_secs(1);
/// How often a follower checks on its leader, and how much rarer that is for each rank.
const PROBE_TIME: Duration = Duration::from_millis(100);
const PROBE_TIME_PER_RANK: Duration = Duration::from_micros(500);
/// What a rank allows for changes of leader, beyond two roll calls that each run to the deadline.
const OVERTIME: Duration = Duration::from_secs(120);

pub(in crate::control) enum Reply {
    Standing(Standing),
    /// The rank cannot be reached, or is no longer in the group.
    Absent,
    /// The poll came to nothing, for a reason that says nothing about the rank.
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
    vote: Vote,
    absences: Absences,
    /// The rank that the group has waited for until its deadline already.
    overdue: Option<u32>,
    candidacy: Option<Candidacy>,
    outputs: VecDeque<Output>,
}

/// The part of a rank that has called `shrink`.
struct Candidacy {
    volunteer: Volunteer,
    /// The name of the group, should this rank come to propose one.
    group: JobId,
    since: Duration,
    /// A roll call of its own has found no majority.
    has_fallen_short: bool,
    part: Part,
}

enum Part {
    /// It probes the leader at this time.
    Following(Duration),
    /// It starts a ballot of its own at this time, unless the leader answers first.
    Doubting(Duration),
    Leading(Box<Round>),
    /// It has led, and its last outputs end the election.
    Done,
}

#[derive(Default)]
struct Round {
    /// `None` during the roll call.
    plan: Option<Arc<Plan>>,
    /// Ranks that are yet to be willing or to accept, and when each that is idle is next polled.
    pending: BTreeSet<u32>,
    due: BTreeSet<(Duration, u32)>,
    in_flight: usize,
    /// Ranks whose hosts have taken a poll, whether or not they have answered it.
    reached: BTreeSet<u32>,
    standings: BTreeMap<u32, Standing>,
    last_progress: Duration,
}

impl Election {
    pub(super) fn new(rank: u32, size: u32, now: Duration) -> Election {
        Election {
            rank,
            size,
            now,
            vote: Vote::default(),
            absences: Absences::default(),
            overdue: None,
            candidacy: None,
            outputs: VecDeque::new(),
        }
    }

    /// The caller must publish any change of [`Election::vote`] before it acts on this.
    pub(super) fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub(super) fn vote(&self) -> &Vote {
        &self.vote
    }

    pub(super) fn is_volunteer(&self) -> bool {
        self.candidacy.is_some()
    }

    pub(super) fn has_ended(&self, rank: u32) -> bool {
        self.absences.ended.contains(&rank)
    }

    pub(super) fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    pub(super) fn handle_overdue(&mut self, rank: u32) {
        self.overdue = Some(rank);
    }

    pub(super) fn handle_unreachable(&mut self, rank: u32) {
        self.absences.unreachable.insert(rank);
    }

    pub(super) fn handle_reached(&mut self, rank: u32) {
        if let Some(Candidacy { part: Part::Leading(round), .. }) = &mut self.candidacy {
            round.reached.insert(rank);
        }
    }

    /// Takes the last vote of ranks that have left the group for good.
    pub(super) fn handle_ended(&mut self, ranks: impl IntoIterator<Item = u32>, last_vote: &Vote) {
        let is_peer = |rank: &u32| *rank < self.size && *rank != self.rank;
        self.absences.ended.extend(ranks.into_iter().filter(is_peer));
        self.absences.last_vote.merge(last_vote);
        self.handle_ballot(last_vote.promised);
    }

    pub(super) fn volunteer(&mut self, volunteer: Volunteer, group: JobId) {
        let (since, part) = (self.now, Part::Following(self.now + SETTLE_TIME));
        self.candidacy = Some(Candidacy { volunteer, group, since, has_fallen_short: false, part });
        if self.vote.promised.round == 0 {
            self.lead();
        }
    }

    pub(super) fn withdraw(&mut self) {
        self.candidacy = None;
        self.outputs.clear();
    }

    pub(super) fn handle_ballot(&mut self, ballot: Ballot) {
        if ballot > self.vote.promised && ballot.leader.0 < self.size {
            self.promise(ballot);
            self.follow();
        }
    }

    pub(super) fn handle_concession(&mut self, ballot: Ballot, cause: Cause) {
        if ballot == self.vote.promised && self.is_volunteer() {
            self.outputs.push_back(Output::Concede(ballot, cause));
        }
    }

    pub(super) fn handle_poll(&mut self, ballot: Ballot, plan: Option<Arc<Plan>>) -> Standing {
        self.handle_ballot(ballot);
        if let Some(plan) = plan.filter(|_| ballot == self.vote.promised) {
            self.vote.accepted = Some((ballot, plan));
        }
        self.standing()
    }

    fn standing(&self) -> Standing {
        Standing {
            vote: self.vote.clone(),
            volunteer: self.candidacy.as_ref().map(|it| it.volunteer.clone()),
            absences: self.absences.clone(),
        }
    }

    fn promise(&mut self, ballot: Ballot) {
        self.vote.promised = ballot;
        self.outputs.extend([Output::CancelPolls, Output::Announce(ballot)]);
    }

    fn take_part(&mut self, part: Part) {
        if let Some(candidacy) = &mut self.candidacy {
            candidacy.part = part;
        }
    }

    fn follow(&mut self) {
        self.take_part(Part::Following(self.now + PROBE_TIME + PROBE_TIME_PER_RANK * self.size));
    }

    fn lead(&mut self) {
        let round = self.vote.promised.round.saturating_add(1);
        self.promise(Ballot { round, leader: Reverse(self.rank) });
        let others = (0..self.size).filter(|rank| !self.has_ended(*rank));
        self.begin(None, others.collect(), self.now + SETTLE_TIME);
    }

    fn begin(&mut self, plan: Option<Arc<Plan>>, mut pending: BTreeSet<u32>, at: Duration) {
        pending.remove(&self.rank);
        let due = pending.iter().map(|rank| (at, *rank)).collect();
        let standings = BTreeMap::from([(self.rank, self.standing())]);
        let round = Round { plan, pending, due, standings, last_progress: at, ..Round::default() };
        self.take_part(Part::Leading(Box::new(round)));
    }

    pub(super) fn handle_reply(&mut self, peer: u32, reply: Reply) {
        let ballot = self.vote.promised;
        match &reply {
            Reply::Standing(Standing { vote, absences, .. }) => {
                let unreachable = absences.unreachable.iter().filter(|rank| **rank < self.size);
                self.absences.unreachable.extend(unreachable);
                self.handle_ended(absences.ended.iter().copied(), &absences.last_vote);
                self.handle_ballot(vote.promised);
            }
            Reply::Absent => self.handle_unreachable(peer),
            Reply::Lost => {}
        }
        let is_current = ballot == self.vote.promised;
        let Some(Candidacy { since, part, .. }) = self.candidacy.as_mut().filter(|_| is_current)
        else {
            return;
        };
        let again = self.now + ((self.now - *since) / 4).clamp(SHORTEST_REPOLL, LONGEST_REPOLL);
        let Part::Leading(round) = part else {
            return match reply {
                Reply::Standing(Standing { volunteer: Some(_), .. }) | Reply::Lost => self.follow(),
                _ => self.lead(),
            };
        };
        round.in_flight = round.in_flight.saturating_sub(1);
        let is_settled = match reply {
            Reply::Absent if round.plan.is_some() => return self.lead(),
            Reply::Absent => true,
            Reply::Standing(standing) => {
                let is_settled = match round.plan {
                    None => standing.volunteer.is_some(),
                    Some(_) => standing.vote.accepted.as_ref().is_some_and(|it| it.0 == ballot),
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
        let (now, ballot) = (self.now, self.vote.promised);
        let patience = ANSWER_TIME * ballot.round.clamp(1, 8);
        let round = match &mut self.candidacy.as_mut()?.part {
            Part::Leading(round) => round,
            Part::Done => return Some(Duration::MAX),
            Part::Following(until) | Part::Doubting(until) if now < *until => return Some(*until),
            Part::Following(_) if ballot.leader.0 != self.rank => {
                self.outputs.push_back(Output::Poll(ballot.leader.0, ballot, None));
                self.take_part(Part::Doubting(now + patience));
                return None;
            }
            Part::Following(_) | Part::Doubting(_) => {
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
        let Absences { ended, unreachable, .. } = &self.absences;
        let mut awaited = round.pending.iter().filter(|rank| !ended.contains(rank)).peekable();
        // One whose host has answered was out of reach only for a rank that was itself cut off.
        let is_suspect = |rank: &u32| {
            self.overdue == Some(*rank)
                || unreachable.contains(rank) && !round.reached.contains(rank)
        };
        let end = match round.plan {
            _ if awaited.peek().is_none() => now,
            Some(_) => round.last_progress + patience,
            None if awaited.all(is_suspect) => round.last_progress + SUSPECT_TIME,
            None => deadline.max(round.last_progress + patience),
        };
        if now < end {
            let next = round.due.first().filter(|_| round.in_flight < POLLS_AT_ONCE);
            return Some(next.map_or(end, |(at, _)| end.min(*at)));
        }
        match std::mem::take(&mut **round) {
            Round { plan: None, standings, .. } => self.end_roll_call(&standings),
            Round { plan: Some(plan), pending, .. } if pending.is_empty() => {
                self.take_part(Part::Done);
                self.outputs.push_back(Output::Decide(plan));
            }
            _ => self.lead(),
        }
        None
    }

    fn end_roll_call(&mut self, standings: &BTreeMap<u32, Standing>) {
        let running = standings.iter().filter(|(rank, _)| !self.has_ended(**rank));
        let willing = running.filter_map(|(rank, it)| Some((*rank, it.volunteer.as_ref()?)));
        let willing: BTreeMap<u32, &Volunteer> = willing.collect();
        let count = |ranks: usize| u32::try_from(ranks).unwrap_or(u32::MAX);
        let (present, running) =
            (count(willing.len()), self.size - count(self.absences.ended.len()));
        self.outputs.push_back(Output::CancelPolls);
        let Some(candidacy) = &mut self.candidacy else { return };
        if present > running / 2 {
            let (group, last_call) = (candidacy.group, candidacy.volunteer.last_call);
            let plan = self.binding_plan(standings);
            let plan = plan.unwrap_or_else(|| self.new_plan(group, last_call, &willing));
            self.vote.accepted = Some((self.vote.promised, Arc::clone(&plan)));
            self.begin(Some(plan), willing.into_keys().collect(), self.now);
        } else if !std::mem::replace(&mut candidacy.has_fallen_short, true) {
            // A witness may have answered just before it saw a rank end, so ask once more.
            candidacy.part = Part::Doubting(self.now + SUSPECT_TIME);
        } else {
            candidacy.part = Part::Done;
            let cause = Cause::NoMajority { present, running };
            self.outputs.push_back(Output::Concede(self.vote.promised, cause));
        }
    }

    /// The plan that an earlier ballot may have decided.
    fn binding_plan(&self, standings: &BTreeMap<u32, Standing>) -> Option<Arc<Plan>> {
        let mut latest = self.absences.last_vote.clone();
        standings.values().for_each(|standing| latest.merge(&standing.vote));
        let (ballot, plan) = latest.accepted?;
        let is_dropped = ballot == plan.origin && standings.contains_key(&ballot.leader.0);
        (!is_dropped).then_some(plan)
    }

    fn new_plan(
        &self,
        group: JobId,
        own_last_call: u64,
        willing: &BTreeMap<u32, &Volunteer>,
    ) -> Arc<Plan> {
        let origin = self.vote.promised;
        let earlier = |a, b| if precedes(a, b) { a } else { b };
        let changed_nics = |(rank, it): (&u32, &&Volunteer)| Some((*rank, it.rdma_gbps.clone()?));
        Arc::new(Plan {
            origin,
            // Each plan gets a name of its own, since a name that is in use proves its plan final.
            group: (u128::from_le_bytes(group) ^ u128::from(origin.round)).to_le_bytes(),
            absent: (0..self.size).filter(|rank| !willing.contains_key(rank)).collect(),
            rdma_gbps: willing.iter().filter_map(changed_nics).collect(),
            last_call: willing.values().map(|it| it.last_call).fold(own_last_call, earlier),
        })
    }
}
