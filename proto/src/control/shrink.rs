//! Carries an [`Election`] over the control plane's connections, and turns the plane into that of
//! the group that goes on.
//!
//! The plane keeps its listener, and remembers the groups that it has been in. So a rank that was
//! left out and wakes later is told so, and does not take its old peers for dead.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::election::{Election, Output, Plan, Reply};
use super::message::{Message, Purpose};
use super::plane::Role;
use super::rendezvous::FAN_OUT;
use super::{Action, Cause, ConnectionId, Control, Event, Failure, Survivors, Volunteer};
use crate::{JobId, Roster};

/// How many earlier groups a rank answers for.
const GROUPS_KEPT: usize = 64;

pub(super) struct Shrink {
    pub(super) election: Election,
    /// The polls that this rank has dialled and not had an answer to.
    polls: BTreeMap<ConnectionId, u32>,
    /// The plan, if one was decided without this rank.
    pub(super) excluded_by: Option<Arc<Plan>>,
    pub(super) timeout: Option<Duration>,
}

impl Shrink {
    pub(super) fn new(rank: u32, size: u32) -> Shrink {
        let (polls, excluded_by, timeout) = Default::default();
        Shrink { election: Election::new(rank, size), polls, excluded_by, timeout }
    }
}

impl Control {
    pub(super) fn volunteer(&mut self, volunteer: Volunteer) {
        if self.shrink.excluded_by.is_some() {
            return self.events.push_back(Event::Shrunk(Err(Cause::Excluded)));
        }
        let job = self.random();
        self.shrink.election.volunteer(volunteer, job);
        self.run_election();
    }

    pub(super) fn run_election(&mut self) {
        self.shrink.timeout = self.shrink.election.advance();
        while let Some(output) = self.shrink.election.outputs.pop_front() {
            match output {
                Output::Poll(peer, ballot, plan) => {
                    if let Some(id) = self.dial_member(peer, Purpose::Poll) {
                        self.shrink.polls.insert(id, peer);
                        self.send(id, &Message::Poll(ballot, plan));
                    }
                }
                Output::CancelPolls => self.cancel_polls(),
                Output::Announce(ballot) => self.flood(&Message::Ballot(ballot)),
                Output::Decide(plan) => self.decide(&plan),
                Output::Concede(ballot, cause) => {
                    self.flood(&Message::Conceded(ballot, cause.clone()));
                    self.end_candidacy(cause);
                }
                Output::GiveUp(cause) => self.end_candidacy(cause),
            }
        }
    }

    fn cancel_polls(&mut self) {
        std::mem::take(&mut self.shrink.polls).into_keys().for_each(|id| self.close(id));
    }

    fn end_candidacy(&mut self, cause: Cause) {
        if self.shrink.election.is_volunteer() {
            self.shrink.election.withdraw();
            self.shrink.timeout = None;
            self.cancel_polls();
            self.events.push_back(Event::Shrunk(Err(cause)));
        }
    }

    /// Takes the answer to a poll, or the end of a connection that may have been one.
    pub(super) fn poll_ended(&mut self, id: ConnectionId, reply: Reply) {
        if let Some(peer) = self.shrink.polls.remove(&id) {
            self.close(id);
            self.shrink.election.handle_reply(peer, reply);
            self.run_election();
        }
    }

    pub(super) fn poll_redialled(&mut self, old: ConnectionId, new: ConnectionId) {
        if let Some(peer) = self.shrink.polls.remove(&old) {
            self.shrink.polls.insert(new, peer);
        }
    }

    pub(super) fn shrink_message(&mut self, id: ConnectionId, message: Message) {
        let election = &mut self.shrink.election;
        match message {
            Message::Ballot(ballot) => election.handle_ballot(ballot),
            Message::Poll(ballot, plan) => {
                let standing = election.handle_poll(ballot, plan);
                self.send(id, &Message::Standing(Box::new(standing)));
            }
            Message::Standing(standing) => self.poll_ended(id, Reply::Standing(*standing)),
            Message::Conceded(ballot, cause)
                if ballot == election.ballot() && election.is_volunteer() =>
            {
                election.outputs.push_back(Output::Concede(ballot, cause));
            }
            Message::Decided(plan) => {
                self.decide(&plan);
                // Its sender has moved on, so its closing will not be taken for an exit.
                self.close(id);
            }
            _ => {}
        }
        self.run_election();
    }

    /// A member that dials in the name of the plan that this rank has accepted knows it to be final.
    pub(super) fn notice_job(&mut self, job: JobId) {
        if let Some(plan) = self.shrink.election.accepted().filter(|plan| plan.job == job).cloned()
        {
            self.decide(&plan);
        }
    }

    /// The plan that has ended the group of this name, if this rank knows of one.
    pub(super) fn successor_of(&self, job: JobId) -> Option<Arc<Plan>> {
        let former = self.former.iter().find(|(name, _)| *name == job).map(|(_, plan)| plan);
        former.or(self.shrink.excluded_by.as_ref().filter(|_| Some(job) == self.job)).cloned()
    }

    fn decide(&mut self, plan: &Arc<Plan>) {
        if self.shrink.excluded_by.is_some() {
            return;
        }
        self.flood(&Message::Decided(Arc::clone(plan)));
        let is_member =
            self.shrink.election.is_volunteer() && !plan.absent.contains(&self.identity.rank);
        match self.roster.clone().filter(|_| is_member) {
            Some(roster) => self.go_on(&roster, plan),
            None => {
                self.shrink.excluded_by = Some(Arc::clone(plan));
                self.fail(Failure::at_startup(Cause::Excluded));
                self.end_candidacy(Cause::Excluded);
            }
        }
    }

    fn go_on(&mut self, old: &Roster, plan: &Arc<Plan>) {
        let (mut ranks, mut cards, mut rank) = (Vec::new(), Vec::new(), 0);
        for (old_rank, card) in (0..).zip(&old.cards).filter(|it| !plan.absent.contains(&it.0)) {
            rank += u32::from(old_rank < self.identity.rank);
            let mut card = card.clone();
            card.rdma_gbps = plan.rdma_gbps.get(&old_rank).cloned().unwrap_or(card.rdma_gbps);
            ranks.push(old_rank);
            cards.push(card);
        }
        self.cancel_polls();
        self.retire_connections();
        for action in &mut self.actions {
            if let Action::HandOver(id, ..) = *action {
                *action = Action::Close(id);
            }
        }
        if self.former.len() == GROUPS_KEPT {
            self.former.pop_front();
        }
        self.former.push_back((old.job, Arc::clone(plan)));

        let roster = Arc::new(Roster { job: plan.job, cards });
        self.enter(rank, Arc::clone(&roster));
        if let Some(parent) = rank.checked_sub(1).map(|rank| rank / FAN_OUT) {
            self.route(parent);
        }
        let survivors = Survivors { rank, roster, old_ranks: ranks, last_call: plan.last_call };
        self.events.push_back(Event::Shrunk(Ok(survivors)));
    }

    /// An open connection has been sent the plan, and stays until its peer has read that.
    fn retire_connections(&mut self) {
        for id in self.connections_where(|role| matches!(role, Role::Member(..))) {
            match self.connections.get_mut(&id).filter(|connection| connection.is_open()) {
                Some(connection) => connection.role = Role::Former,
                None => self.close(id),
            }
        }
    }
}
