//! A group's part in a `shrink`: it feeds its election, and makes its successor from the view that is
//! decided.

use std::sync::Arc;
use std::time::Duration;

use super::{Group, Output, Reply, election};
use crate::control::failure::{Cause, Departure, Failure};
use crate::control::interface::{Event, Survivors};
use crate::control::message::{GroupMessage, Message};
use crate::control::vote::{Poll, View, Vote};
use crate::{JobId, PeerInfo, PeerTable};

impl Group {
    /// Answers a poll. The outputs must be carried out before the answer is sent, since they
    /// publish its vote.
    pub(in crate::control) fn answer(&mut self, poll: Poll) -> Message {
        match &self.decided {
            // The others have gone on without this rank.
            Some(view) => Message::NotInGroup(Some(Arc::clone(view))),
            None => Message::Status(Box::new(self.election.handle_poll(poll))),
        }
    }

    /// Notes that a member's host has accepted the connection for a poll.
    pub(in crate::control) fn handle_reached(&mut self, peer: u32) {
        self.election.handle_reached(peer);
    }

    pub(in crate::control) fn handle_reply(&mut self, peer: u32, reply: Reply) {
        self.election.handle_reply(peer, reply);
    }

    pub(super) fn run_election(&mut self) {
        self.election_timeout = self.election.advance();
        if self.published != *self.election.vote() {
            self.published = self.election.vote().clone();
            let publish = |rank: &u32| Output::Publish(*rank, self.published.clone());
            self.outputs.extend(self.contacts.values().map(publish));
        }
        while let Some(output) = self.election.poll_output() {
            match output {
                election::Output::Poll(to, poll) => self.outputs.push_back(Output::Poll(to, poll)),
                election::Output::CancelPolls => self.outputs.push_back(Output::CancelPolls),
                election::Output::Flood(message) => self.flood(&message),
                election::Output::Decide(view) => self.decide(&view),
                election::Output::GiveUp(cause) => self.stop_proposing(cause),
            }
        }
    }

    fn stop_proposing(&mut self, cause: Cause) {
        if self.election.is_volunteer() {
            self.election.withdraw();
            self.election_timeout = None;
            self.outputs.push_back(Output::CancelPolls);
            self.emit(Event::Shrunk(Err(cause)));
        }
    }

    /// Notes that some process uses a group id. If it is that of the view that this rank has
    /// accepted, the view must have been decided, and this returns true.
    pub(in crate::control) fn handle_group_id(&mut self, id: JobId) -> bool {
        let accepted = self.election.vote().accepted.clone().filter(|it| it.view.group == id);
        accepted.inspect(|accepted| self.decide(&accepted.view)).is_some()
    }

    pub(in crate::control) fn decide(&mut self, view: &Arc<View>) {
        if self.decided.is_some() {
            return;
        }
        self.decided = Some(Arc::clone(view));
        self.flood(&GroupMessage::Decided(Arc::clone(view)));
        if self.election.is_volunteer() && !view.absent.contains(&self.rank) {
            self.election.withdraw();
            self.outputs.push_back(Output::Install(Arc::clone(view)));
        } else {
            self.fail(self.rank, Failure::at_startup(Cause::Excluded));
            self.stop_proposing(Cause::Excluded);
        }
    }

    /// The group that a view describes. This rank must be a member of it.
    pub(in crate::control) fn successor(&self, view: &View, now: Duration) -> (Group, Survivors) {
        let is_member = |rank: &u32| !view.absent.contains(rank);
        let old_ranks = Vec::from_iter((0..self.peer_table.size()).filter(is_member));
        let info = |rank: &u32| {
            let old = &self.peer_table.peers[*rank as usize];
            let rdma_gbps = view.rdma_gbps.get(rank).unwrap_or(&old.rdma_gbps).clone();
            PeerInfo { rdma_gbps, ..old.clone() }
        };
        let peer_table = PeerTable { job: view.group, peers: old_ranks.iter().map(info).collect() };
        let rank = (0..self.rank).filter(is_member).fold(0, |rank, _| rank + 1);
        let mut group = Group::new(rank, Arc::new(peer_table), now);
        group.outages = self.outages.inherit(&old_ranks, now);
        // A member that ended before it could go on has never voted in the new group.
        for (rank, _) in (0..).zip(&old_ranks).filter(|(_, old)| self.election.has_ended(**old)) {
            group.handle_departure(rank, Departure::Died, Some(&Vote::default()));
        }
        (group, Survivors { old_ranks, last_call: view.last_call })
    }
}
