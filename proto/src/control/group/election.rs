//! How the survivors of a failure agree on who they are.
//!
//! This is single-decree Paxos, and the value to decide is a *view*: the members of the next group.
//! Every rank's control plane is an acceptor, whose state is its *vote*. A *volunteer* is a rank
//! that has called `shrink`. One that knows of no live leader starts a ballot and leads it.
//!
//! 1. *Prepare.* The leader polls every rank until each is a volunteer, or is gone, or the deadline
//!    has passed. The volunteers are the ballot's *quorum*, and must be a majority of the ranks that
//!    have not *ended*.
//! 2. *Accept.* It polls the quorum with a view. If an earlier ballot may have decided one already,
//!    it must propose that. Otherwise it proposes the quorum itself.
//! 3. *Decide.* Once the whole quorum has accepted, the view is final and is flooded.
//!
//! Time limits only decide who leads and who is left out, so agreement does not depend on them. The
//! sections below cover each departure from Paxos.
//!
//! # Only volunteers count, and all of them must accept
//!
//! Paxos takes any majority in each phase. Both of our rules are stricter, so they can only cost
//! progress: if a member of the quorum is lost in the second phase, the leader starts a new ballot.
//! They make one set of ranks serve for both phases, which the next argument needs. Votes from
//! ranks that are not volunteers are still read, since more votes can only reveal a later
//! acceptance.
//!
//! # Ranks that have ended are not counted
//!
//! Paxos needs a majority of all ranks, so the last survivor of many could never go on. We leave
//! out the ranks that have ended. A rank counts as ended only if some member has seen it leave for
//! good *and* knows its last vote (see `peers`). The leader takes that vote as the rank's answer:
//! it yields to a higher promise there, and considers the view that was accepted there. Last votes
//! are passed on merged, always together with the set of ended ranks. That loses nothing, since a
//! leader uses only the highest promise and the latest acceptance.
//!
//! Suppose that ballot 1 is decided and that a higher ballot 2 makes a proposal. Let their quorums
//! be Q1 and Q2, and let E1 and E2 be the ranks that each leader counted as ended. Leader 2 must
//! learn that ballot 1, or a later one, was accepted.
//!
//! - If a member of Q1 is in Q2, it accepted ballot 1 before it promised ballot 2, and says so.
//! - If a member of Q1 is in E2, its last vote says so.
//! - No member of Q2 is in E1. Its last vote would have shown leader 1 a higher promise.
//! - Otherwise Q1 lies among the ranks outside E2 and Q2, of which there are fewer than in Q2, since
//!   Q2 is a majority of those outside E2. Likewise Q2 is smaller than Q1. Both cannot be true.
//!
//! From there the usual induction shows that every later proposal is the decided view.
//!
//! A rank that ended in the previous group counts as ended in this one, with an empty vote. A
//! process retracts its old vote from its peers before it does anything in the new group, so one
//! whose old vote was still in force when it ended has never voted here.
//!
//! # A leader may drop a view that was accepted
//!
//! Paxos must propose the latest accepted value. But only the leader of a ballot can decide it, and
//! a rank that has decided answers no more polls with its vote. So if that view was new in its
//! ballot, and the ballot's leader has promised ours, the view was not decided there and never will
//! be. No earlier ballot was decided, or that leader would have had to propose its view. Nor was
//! one between that ballot and ours, or we would have learnt of a later acceptance. The new leader
//! is then free, and leaves out the ranks that have died since.
//!
//! # Votes are not stored
//!
//! Paxos writes votes to disk, so that an acceptor that restarts keeps its word. Here a process
//! that has ended never comes back. One that has left the group, or has decided, answers every poll
//! with "not in the group", and with the decided view if it still has it. Unless its last vote is
//! known, it still counts among the ranks of which a quorum must be a majority, like an acceptor
//! that is down.
//!
//! # A promise needs no prepare request
//!
//! A rank promises the highest ballot that it hears of in any way: from a flood, in an answer, or
//! in a last vote. Raising a promise only makes an acceptor refuse more, so it is always safe. It
//! counts towards a quorum only once the rank has answered the leader's poll. A follower probes its
//! leader with the leader's own ballot and no view, which changes no vote.
//!
//! # Answers do not name their request
//!
//! An answer is the rank's whole vote. Each poll has its own connection, which the leader closes
//! when its ballot changes or its first phase ends, so no answer arrives for an earlier request. A
//! higher promise in the answer is a refusal, and an acceptance counts only if it is of the current
//! ballot.
//!
//! # A group id in use proves its view decided
//!
//! A rank learns the decision from the flood, from the answer to a poll, or from a peer that uses
//! the id of the view that this rank has accepted. The last is sound because a process uses that id
//! only once it knows the decision, and no two views share one: it mixes the leader's random 128
//! bits with the round, and a view that is proposed again keeps it.
//!
//! # A volunteer may give up
//!
//! If a leader twice finds no quorum, it concedes, and the volunteers that follow it fail too. So
//! does one whose overall time limit passes. That decides nothing. Such a rank stops proposing but
//! keeps its vote and goes on answering, so a later ballot is as safe as any. If it is in a view
//! that is decided later, it does not enter the new group, which finds it missing like any lost
//! member.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::control::failure::Cause;
use crate::control::interface::Volunteer;
use crate::control::message::GroupMessage;
use crate::control::vote::{Absences, Ballot, Poll, Proposal, Status, View, Vote};
use crate::{JobId, order, precedes};

/// A poll has a connection of its own, so this bounds the leader's descriptors.
const POLLS_AT_ONCE: usize = 256;
/// A new leader lets the flood of ballots settle, so that usually only one polls.
const SETTLE_TIME: Duration = Duration::from_millis(5);
/// Ranks are polled again after a quarter of the time spent so far, within these limits.
const SHORTEST_REPOLL: Duration = Duration::from_millis(5);
const LONGEST_REPOLL: Duration = Duration::from_millis(500);
/// How long a running rank may take to answer, in round 1. Later rounds allow more.
const ANSWER_TIME: Duration = Duration::from_secs(2);
/// How long a rank that has failed the job, or that some rank could not reach, is waited for.
const SUSPECT_TIME: Duration = Duration::from_secs(1);
/// How often a follower checks on its leader, and how much longer that interval is for each rank of
/// the group.
const PROBE_TIME: Duration = Duration::from_millis(100);
const PROBE_TIME_PER_RANK: Duration = Duration::from_micros(500);
/// The time allowed for changes of leader, on top of two prepare phases that each run to the
/// deadline.
const EXTRA_TIME: Duration = Duration::from_secs(120);

/// The ranks that have called `shrink`.
type Volunteers<'a> = BTreeMap<u32, &'a Volunteer>;

/// How a poll ends.
pub(in crate::control) enum Reply {
    Status(Status),
    /// The rank cannot be reached, or is no longer in the group.
    Absent,
    /// The poll came to nothing, for a reason that says nothing about the rank.
    Lost,
}

pub(super) enum Output {
    /// Ends in one [`Reply`], unless it is cancelled.
    Poll(u32, Poll),
    CancelPolls,
    Flood(GroupMessage),
    Decide(Arc<View>),
    GiveUp(Cause),
}

#[derive(Default)]
pub(super) struct Election {
    rank: u32,
    size: u32,
    now: Duration,
    vote: Vote,
    absences: Absences,
    /// The rank that made a call of the group time out, and so is not waited for in full again.
    overdue: Option<u32>,
    proposer: Option<Proposer>,
    outputs: VecDeque<Output>,
}

/// The state of a rank that has called `shrink`.
struct Proposer {
    volunteer: Volunteer,
    /// The id of the group, should this rank come to propose one.
    group: JobId,
    since: Duration,
    /// A ballot of its own has found no quorum, so it concedes if that happens again.
    has_retried: bool,
    state: State,
}

enum State {
    /// It probes the leader at this time.
    Following(Duration),
    /// It starts a ballot of its own at this time, unless the leader answers first.
    Probing(Duration),
    Leading(Box<Phase>),
    /// It has led, and its last outputs end the election.
    Done,
}

#[derive(Default)]
struct Phase {
    /// `None` in the prepare phase.
    view: Option<Arc<View>>,
    /// Ranks that have yet to volunteer, or in the second phase to accept.
    pending: BTreeSet<u32>,
    /// When to poll each pending rank that has no poll in flight.
    due: BTreeSet<(Duration, u32)>,
    in_flight: usize,
    /// Ranks whose hosts have taken a poll, whether or not they have answered it.
    reached: BTreeSet<u32>,
    statuses: BTreeMap<u32, Status>,
    last_progress: Duration,
}

impl Election {
    pub(super) fn new(rank: u32, size: u32, now: Duration) -> Election {
        Election { rank, size, now, ..Election::default() }
    }

    /// The caller must publish any change of [`Election::vote`] before it acts on this.
    pub(super) fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub(super) fn vote(&self) -> &Vote {
        &self.vote
    }

    pub(super) fn is_volunteer(&self) -> bool {
        self.proposer.is_some()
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
        if let Some(Proposer { state: State::Leading(phase), .. }) = &mut self.proposer {
            phase.reached.insert(rank);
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
        let (since, state) = (self.now, State::Following(self.now + SETTLE_TIME));
        self.proposer = Some(Proposer { volunteer, group, since, has_retried: false, state });
        if self.vote.promised.round == 0 {
            self.lead();
        }
    }

    pub(super) fn withdraw(&mut self) {
        self.proposer = None;
        self.outputs.clear();
    }

    pub(super) fn handle_ballot(&mut self, ballot: Ballot) {
        if ballot > self.vote.promised && ballot.leader.0 < self.size {
            self.promise(ballot);
            self.follow();
        }
    }

    /// Gives up if this is the current ballot, which has found no majority, and tells the others.
    pub(super) fn concede(&mut self, ballot: Ballot, cause: Cause) {
        if ballot == self.vote.promised && self.is_volunteer() {
            let conceded = GroupMessage::Conceded(ballot, cause.clone());
            self.outputs.extend([Output::Flood(conceded), Output::GiveUp(cause)]);
        }
    }

    pub(super) fn handle_poll(&mut self, Poll { ballot, view }: Poll) -> Status {
        self.handle_ballot(ballot);
        if let Some(view) = view.filter(|_| ballot == self.vote.promised) {
            self.vote.accepted = Some(Proposal { ballot, view });
        }
        self.status()
    }

    fn status(&self) -> Status {
        Status {
            vote: self.vote.clone(),
            volunteer: self.proposer.as_ref().map(|it| it.volunteer.clone()),
            absences: self.absences.clone(),
        }
    }

    fn promise(&mut self, ballot: Ballot) {
        self.vote.promised = ballot;
        self.outputs.extend([Output::CancelPolls, Output::Flood(GroupMessage::Ballot(ballot))]);
    }

    fn set_state(&mut self, state: State) {
        if let Some(proposer) = &mut self.proposer {
            proposer.state = state;
        }
    }

    fn follow(&mut self) {
        self.set_state(State::Following(self.now + PROBE_TIME + PROBE_TIME_PER_RANK * self.size));
    }

    fn lead(&mut self) {
        let round = self.vote.promised.round.saturating_add(1);
        self.promise(Ballot { round, leader: Reverse(self.rank) });
        let others = (0..self.size).filter(|rank| !self.has_ended(*rank));
        self.begin(None, order::collect(others), self.now + SETTLE_TIME);
    }

    fn begin(&mut self, view: Option<Arc<View>>, mut pending: BTreeSet<u32>, at: Duration) {
        pending.remove(&self.rank);
        let due = order::collect(pending.iter().map(|rank| (at, *rank)));
        let statuses = order::collect([(self.rank, self.status())]);
        let phase = Phase { view, pending, due, statuses, last_progress: at, ..Phase::default() };
        self.set_state(State::Leading(Box::new(phase)));
    }

    pub(super) fn handle_reply(&mut self, peer: u32, reply: Reply) {
        let ballot = self.vote.promised;
        match &reply {
            Reply::Status(Status { vote, absences, .. }) => {
                let unreachable = absences.unreachable.iter().filter(|rank| **rank < self.size);
                self.absences.unreachable.extend(unreachable);
                self.handle_ended(absences.ended.iter().copied(), &absences.last_vote);
                self.handle_ballot(vote.promised);
            }
            Reply::Absent => self.handle_unreachable(peer),
            Reply::Lost => {}
        }
        if ballot != self.vote.promised {
            return;
        }
        let Some(Proposer { since, state, .. }) = &mut self.proposer else { return };
        let again = self.now + ((self.now - *since) / 4).clamp(SHORTEST_REPOLL, LONGEST_REPOLL);
        let State::Leading(phase) = state else {
            return match reply {
                Reply::Status(Status { volunteer: Some(_), .. }) | Reply::Lost => self.follow(),
                _ => self.lead(),
            };
        };
        phase.in_flight = phase.in_flight.saturating_sub(1);
        let is_settled = match reply {
            Reply::Absent if phase.view.is_some() => return self.lead(),
            Reply::Absent => true,
            Reply::Status(status) => {
                let is_settled = match phase.view {
                    None => status.volunteer.is_some(),
                    Some(_) => status.vote.accepted.as_ref().is_some_and(|it| it.ballot == ballot),
                };
                if phase.statuses.insert(peer, status).is_none() {
                    phase.last_progress = self.now;
                }
                is_settled
            }
            Reply::Lost => false,
        };
        if is_settled {
            phase.pending.remove(&peer);
            phase.last_progress = self.now;
        } else {
            phase.due.insert((again, peer));
        }
    }

    /// Does all that is due, and says when more will be.
    pub(super) fn advance(&mut self) -> Option<Duration> {
        loop {
            let Proposer { volunteer, since, .. } = self.proposer.as_ref()?;
            let deadline = since.saturating_add(volunteer.timeout);
            let limit = deadline.saturating_add(volunteer.timeout).saturating_add(EXTRA_TIME);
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

    /// Gives the time of the next step, or `None` if this one has changed the proposer's state.
    fn step(&mut self, deadline: Duration) -> Option<Duration> {
        let (now, ballot) = (self.now, self.vote.promised);
        let answer_time = ANSWER_TIME * ballot.round.clamp(1, 8);
        let phase = match &mut self.proposer.as_mut()?.state {
            State::Leading(phase) => phase,
            State::Done => return Some(Duration::MAX),
            State::Following(until) | State::Probing(until) if now < *until => return Some(*until),
            State::Following(_) if ballot.leader.0 != self.rank => {
                self.outputs.push_back(Output::Poll(ballot.leader.0, Poll { ballot, view: None }));
                self.set_state(State::Probing(now + answer_time));
                return None;
            }
            State::Following(_) | State::Probing(_) => {
                self.lead();
                return None;
            }
        };
        while phase.in_flight < POLLS_AT_ONCE
            && let Some(&(_, peer)) = phase.due.first().filter(|(at, _)| *at <= now)
        {
            phase.due.pop_first();
            phase.in_flight += 1;
            self.outputs.push_back(Output::Poll(peer, Poll { ballot, view: phase.view.clone() }));
        }
        let Absences { ended, unreachable, .. } = &self.absences;
        let mut awaited = phase.pending.iter().filter(|rank| !ended.contains(rank)).peekable();
        // If a rank that was reported unreachable has answered, an outage has healed. The reports
        // then include those from its far side, which name healthy ranks, so none is believed.
        let has_healed = unreachable.iter().any(|rank| phase.statuses.contains_key(rank));
        let is_suspect = |rank: &u32| {
            self.overdue == Some(*rank)
                || !has_healed && unreachable.contains(rank) && !phase.reached.contains(rank)
        };
        let end = match phase.view {
            _ if awaited.peek().is_none() => now,
            Some(_) => phase.last_progress + answer_time,
            None if awaited.all(is_suspect) => phase.last_progress + SUSPECT_TIME,
            None => deadline.max(phase.last_progress + answer_time),
        };
        if now < end {
            let next = phase.due.first().filter(|_| phase.in_flight < POLLS_AT_ONCE);
            return Some(next.map_or(end, |(at, _)| end.min(*at)));
        }
        match std::mem::take(&mut **phase) {
            Phase { view: None, statuses, .. } => self.end_prepare(&statuses),
            Phase { view: Some(view), pending, .. } if pending.is_empty() => {
                self.set_state(State::Done);
                self.outputs.push_back(Output::Decide(view));
            }
            _ => self.lead(),
        }
        None
    }

    fn end_prepare(&mut self, statuses: &BTreeMap<u32, Status>) {
        let running = statuses.iter().filter(|(rank, _)| !self.has_ended(**rank));
        let volunteers = running.filter_map(|(rank, it)| Some((*rank, it.volunteer.as_ref()?)));
        let volunteers: Volunteers<'_> = order::collect(volunteers);
        let count = |ranks: usize| u32::try_from(ranks).unwrap_or(u32::MAX);
        let present = count(volunteers.len());
        let running = self.size - count(self.absences.ended.len());
        self.outputs.push_back(Output::CancelPolls);
        let Some(proposer) = &mut self.proposer else { return };
        if present > running / 2 {
            let (group, last_call) = (proposer.group, proposer.volunteer.last_call);
            let view = self.binding_view(statuses);
            let view = view.unwrap_or_else(|| self.new_view(group, last_call, &volunteers));
            self.vote.accepted = Some(Proposal { ballot: self.vote.promised, view: view.clone() });
            self.begin(Some(view), order::collect(volunteers.into_keys()), self.now);
        } else if !std::mem::replace(&mut proposer.has_retried, true) {
            // A neighbour of a dead rank may have answered just before it saw that rank end, so ask
            // once more.
            proposer.state = State::Probing(self.now + SUSPECT_TIME);
        } else {
            proposer.state = State::Done;
            self.concede(self.vote.promised, Cause::NoMajority { present, running });
        }
    }

    /// The view that an earlier ballot may have decided.
    fn binding_view(&self, statuses: &BTreeMap<u32, Status>) -> Option<Arc<View>> {
        let mut latest = self.absences.last_vote.clone();
        statuses.values().for_each(|status| latest.merge(&status.vote));
        let Proposal { ballot, view } = latest.accepted?;
        let is_dropped = ballot == view.origin && statuses.contains_key(&ballot.leader.0);
        (!is_dropped).then_some(view)
    }

    fn new_view(&self, group: JobId, own_last_call: u64, volunteers: &Volunteers<'_>) -> Arc<View> {
        let origin = self.vote.promised;
        let earlier = |a, b| if precedes(a, b) { a } else { b };
        let changed_nics = |(rank, it): (&u32, &&Volunteer)| Some((*rank, it.rdma_gbps.clone()?));
        Arc::new(View {
            origin,
            // Each view gets an id of its own, since an id that is in use proves its view final.
            group: (u128::from_le_bytes(group) ^ u128::from(origin.round)).to_le_bytes(),
            absent: order::collect((0..self.size).filter(|rank| !volunteers.contains_key(rank))),
            rdma_gbps: order::collect(volunteers.iter().filter_map(changed_nics)),
            last_call: volunteers.values().map(|it| it.last_call).fold(own_last_call, earlier),
        })
    }
}
