//! Takes the news of each connection to the rendezvous, or to the groups that it concerns.

use std::sync::Arc;

use super::{Control, Phase, Role};
use crate::control::connections::{ConnectionId, End, Heard, News, Setback, Visit};
use crate::control::failure::Departure;
use crate::control::group::Reply;
use crate::control::interface::{Event, Handle};
use crate::control::message::{Content, GroupMessage, Intro, Message, Purpose};
use crate::control::net::reachable;
use crate::control::vote::{Plan, Vote};
use crate::{Error, JobId, Lane};

impl Control {
    pub(super) fn route(&mut self, heard: Heard<Role>) {
        match heard {
            Heard::Stranger(id, Visit::Intro(intro @ Intro::Member { .. })) => {
                self.handle_intro(id, intro);
            }
            Heard::Stranger(id, visit) => self.visit_rendezvous(id, visit),
            Heard::Member(id, Role::Rendezvous, news) => {
                self.with_rendezvous(|rendezvous, io| rendezvous.handle_news(io, id, news));
            }
            Heard::Member(id, role, News::Greeted) => self.introduce(id, role),
            Heard::Member(_, Role::Outgoing(job_rank), news) => {
                self.handle_outgoing(job_rank, news)
            }
            Heard::Member(_, Role::Incoming(job_rank), news) => {
                self.handle_incoming(job_rank, news)
            }
            Heard::Member(id, Role::Stream(handle, rank, lane), news) => {
                self.handle_stream(id, handle, rank, lane, news);
            }
            Heard::Member(id, Role::Poll(handle, rank), news) => {
                self.handle_reply(id, handle, rank, news);
            }
            Heard::Member(id, Role::Polled(group), news) => self.handle_poll(id, group, news),
        }
        self.run_rendezvous();
    }

    fn visit_rendezvous(&mut self, id: ConnectionId, visit: Visit) {
        if self.with_rendezvous(|rendezvous, io| rendezvous.handle_visit(io, id, visit)).is_none() {
            self.connections.close(id);
        }
    }

    fn introduce(&mut self, id: ConnectionId, role: Role) {
        let purpose = match role {
            Role::Stream(handle, _, lane) => {
                self.groups.get(&handle).map(|it| Purpose::Stream(it.id(), it.rank(), lane))
            }
            Role::Poll(handle, _) => self.groups.get(&handle).map(|it| Purpose::Poll(it.id())),
            _ => Some(Purpose::Messages),
        };
        if let Some((job, purpose)) = self.job().zip(purpose) {
            self.connections.introduce(id, &Intro::Member { job, rank: self.rank, purpose });
        }
    }

    pub(super) fn handle_intro(&mut self, id: ConnectionId, intro: Intro) {
        let (job_rank, purpose) = match intro {
            Intro::Member { job, rank, purpose }
                if Some(job) == self.job() && rank < self.size && rank != self.rank =>
            {
                (rank, purpose)
            }
            _ => return self.connections.close(id),
        };
        match (purpose, &mut self.phase) {
            (Purpose::Tree, _) => self.visit_rendezvous(id, Visit::Intro(intro)),
            (_, Phase::Meeting(_, early)) => early.push((id, intro)),
            (Purpose::Messages, _) => {
                if self.connections.admit(id, Role::Incoming(job_rank)) {
                    self.peers.handle_accepted(&mut self.connections, job_rank, id);
                }
            }
            (Purpose::Poll(group), _) => _ = self.connections.admit(id, Role::Polled(group)),
            (Purpose::Stream(group, rank, lane), _) => {
                match self.find_group(group).filter(|it| self.is_member(*it, rank, job_rank)) {
                    Some(handle)
                        if self.connections.admit(id, Role::Stream(handle, rank, lane)) =>
                    {
                        self.handle_stream(id, handle, rank, lane, News::Opened);
                    }
                    _ => self.connections.close(id),
                }
            }
        }
    }

    /// The group of a name that a peer has used, which may be one that this process is about to enter.
    fn find_group(&mut self, id: JobId) -> Option<Handle> {
        if let Some((handle, _)) = self.groups.iter().find(|(_, group)| group.id() == id) {
            return Some(*handle);
        }
        let handle =
            self.groups.iter_mut().find_map(|(at, it)| it.notice_group(id).then_some(*at))?;
        self.run_group(handle);
        self.groups.get(&handle).is_some_and(|group| group.id() == id).then_some(handle)
    }

    fn is_member(&self, handle: Handle, rank: u32, job_rank: u32) -> bool {
        let info = self.groups.get(&handle).and_then(|group| group.peer(rank));
        info.is_some_and(|info| info.job_rank == job_rank)
    }

    /// The plan by which this process has gone on from a group.
    fn plan_after(&self, id: JobId) -> Option<Arc<Plan>> {
        self.former.iter().find(|(old, ..)| *old == id).map(|(.., plan)| Arc::clone(plan))
    }

    /// The groups that still need a process, each with its rank there.
    fn groups_with(&self, job_rank: u32) -> Vec<(Handle, u32)> {
        let groups = self.groups.iter().filter_map(|(handle, group)| {
            Some((*handle, group.contact_for(job_rank).filter(|rank| !group.is_gone(*rank))?))
        });
        groups.collect()
    }

    fn depart(&mut self, handle: Handle, rank: u32, how: Departure, last_vote: Option<&Vote>) {
        if let Some(group) = self.groups.get_mut(&handle) {
            group.handle_departure(rank, how, last_vote);
            self.run_group(handle);
        }
    }

    /// What a failed dial to a member shows: that it is gone, or as yet nothing.
    fn judge(&mut self, handle: Handle, rank: u32, news: &News) -> Option<Departure> {
        let group = self.groups.get_mut(&handle)?;
        let is_heard = self.peers.is_heard(group.peer(rank)?.job_rank);
        match news {
            News::Setback(Setback::Refused(_) | Setback::Handshake(_)) => {
                (group.believes_refusals() && !is_heard).then_some(Departure::Refused)
            }
            News::Ended(End::GivenUp(Setback::Refused(_) | Setback::Handshake(_))) => {
                Some(Departure::Refused)
            }
            News::Ended(End::GivenUp(setback)) => Some(Departure::Unreachable(setback.to_string())),
            News::Setback(Setback::Shortage(error)) => {
                let error = error.raw_os_error().map(std::io::Error::from_raw_os_error)?;
                group.handle_fault(&Error::system("connect to a peer", error));
                self.run_group(handle);
                None
            }
            _ => None,
        }
    }

    fn handle_outgoing(&mut self, job_rank: u32, news: News) {
        match &news {
            News::Opened => {
                self.peers.handle_opened(&mut self.connections, job_rank);
                return self.run_groups();
            }
            News::Greeted | News::Message(_) => return,
            News::Setback(_) | News::Ended(_) => {}
        }
        for (handle, rank) in self.groups_with(job_rank) {
            if let Some(how) = self.judge(handle, rank, &news) {
                self.depart(handle, rank, how, None);
            }
        }
        match news {
            _ if self.groups_with(job_rank).is_empty() => {
                self.peers.hang_up(&mut self.connections, job_rank);
            }
            News::Ended(end) => self.peers.redial(&mut self.connections, job_rank, &end),
            _ => {}
        }
    }

    fn handle_incoming(&mut self, job_rank: u32, news: News) {
        match news {
            News::Message(message) => {
                match self.peers.handle_message(&mut self.connections, job_rank, message) {
                    Some((id, Some(content))) => self.handle_content(job_rank, id, content),
                    Some((id, None)) => self.handle_vote(job_rank, id),
                    None => {}
                }
            }
            News::Ended(end) => {
                let votes = self.peers.handle_incoming_end(&mut self.connections, job_rank, &end);
                let Some(votes) = votes else { return };
                for (id, vote) in votes {
                    self.handle_last_vote(job_rank, id, Departure::Died, &vote);
                }
                for (handle, rank) in self.groups_with(job_rank) {
                    self.depart(handle, rank, Departure::Died, None);
                }
            }
            _ => {}
        }
    }

    /// A vote comes on every new connection, and may complete a group's links.
    fn handle_vote(&mut self, job_rank: u32, id: JobId) {
        let Some(handle) = self.find_group(id) else { return };
        if let Some(group) = self.groups.get_mut(&handle)
            && let Some(rank) = group.contact_for(job_rank)
        {
            group.handle_sign_of_life(rank);
        }
        self.run_group(handle);
    }

    /// Takes the end of a process's part in a group. If this process has gone on from that group,
    /// the other never did, and so has never voted in the group that this one is in now.
    fn handle_last_vote(&mut self, job_rank: u32, id: JobId, how: Departure, vote: &Vote) {
        let successor =
            self.former.iter().find(|(old, ..)| *old == id).map(|(_, handle, _)| *handle);
        let Some(handle) = successor.or_else(|| self.find_group(id)) else { return };
        let Some(group) = self.groups.get(&handle) else { return };
        if let Some(rank) = group.contact_for(job_rank).or_else(|| group.find(job_rank)) {
            match successor {
                Some(_) => self.depart(handle, rank, Departure::Died, Some(&Vote::default())),
                None => self.depart(handle, rank, how, Some(vote)),
            }
        }
    }

    fn handle_content(&mut self, job_rank: u32, id: JobId, content: Content) {
        if let Content::From(_, GroupMessage::Bye(how, vote)) = content {
            return self.handle_last_vote(job_rank, id, how, &vote);
        }
        let Some(handle) = self.find_group(id) else {
            if matches!(&content, Content::From(_, message) if message.expects_receiver()) {
                self.say_not_in_group(job_rank, id);
            }
            return;
        };
        let is_member =
            matches!(content, Content::From(rank, _) if self.is_member(handle, rank, job_rank));
        let Some(group) = self.groups.get_mut(&handle) else { return };
        match (content, group.contact_for(job_rank)) {
            (Content::From(rank, message), _) if is_member => group.handle_message(rank, message),
            (Content::NotInGroup(Some(plan)), _) => group.decide(&plan),
            (Content::NotInGroup(None), Some(rank)) => {
                group.handle_departure(rank, Departure::Left(None), None);
            }
            _ => {}
        }
        self.run_group(handle);
    }

    fn say_not_in_group(&mut self, job_rank: u32, id: JobId) {
        let Phase::Running(job) = &self.phase else { return };
        let (addr, plan) = (job.peers[job_rank as usize].addr, self.plan_after(id));
        self.peers.connect(&mut self.connections, job_rank, reachable(addr, self.root_ip));
        self.peers.send(&mut self.connections, job_rank, id, Content::NotInGroup(plan));
    }

    fn handle_stream(
        &mut self,
        id: ConnectionId,
        handle: Handle,
        rank: u32,
        lane: Lane,
        news: News,
    ) {
        if matches!(news, News::Opened) {
            self.connections.release(id);
            self.events.push_back((handle, Event::Stream(rank, lane, id)));
        } else if let Some(how) = self.judge(handle, rank, &news) {
            self.connections.close(id);
            self.depart(handle, rank, how, None);
        }
    }

    /// Takes news of a poll that this process has dialled.
    fn handle_reply(&mut self, id: ConnectionId, handle: Handle, rank: u32, news: News) {
        let is_gone = self.judge(handle, rank, &news).is_some();
        let Some(group) = self.groups.get_mut(&handle) else { return };
        match news {
            _ if is_gone => group.handle_reply(rank, Reply::Absent),
            News::Message(Message::Standing(it)) => group.handle_reply(rank, Reply::Standing(*it)),
            News::Message(Message::NotInGroup(Some(plan))) => group.decide(&plan),
            News::Message(Message::NotInGroup(None)) => group.handle_reply(rank, Reply::Absent),
            News::Message(_) | News::Ended(_) => group.handle_reply(rank, Reply::Lost),
            News::Greeted | News::Opened | News::Setback(_) => return,
        }
        self.connections.close(id);
        self.run_group(handle);
    }

    /// Answers a poll. Its dialler closes the connection.
    fn handle_poll(&mut self, id: ConnectionId, group: JobId, news: News) {
        let News::Message(Message::Poll(ballot, plan)) = news else { return };
        let handle = self.find_group(group);
        let answer = match handle.and_then(|handle| self.groups.get_mut(&handle)) {
            Some(group) => match group.excluded_by() {
                Some(plan) => Message::NotInGroup(Some(Arc::clone(plan))),
                None => Message::Standing(Box::new(group.handle_poll(ballot, plan))),
            },
            None => Message::NotInGroup(self.plan_after(group)),
        };
        handle.into_iter().for_each(|handle| self.run_group(handle));
        self.connections.send(id, &answer);
    }
}
