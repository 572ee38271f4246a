//! The groups that a process is in, and the connections that they share.
//!
//! This passes each connection's updates to the groups that it concerns, and carries out what the
//! groups ask for. A `job_rank` is a process's rank in the whole job; a `rank` is one in a group.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::connections::{Connections, End, Input, Member, Role, Update};
use super::dial::{Callee, DialError};
use super::failure::{Departure, Failure};
use super::group::{Group, Output, Reply};
use super::interface::{Command, ConnectionId, Event, Handle};
use super::message::{Content, GroupMessage, Message, Purpose};
use super::peers::Peers;
use super::route::Route;
use super::vote::{View, Vote};
use crate::limits::MAX_SOCKETS;
use crate::{Error, JobId, Lane, PeerTable};

/// How many shrunk groups a process remembers, so that it can tell a latecomer who went on.
const FORMER_GROUPS_KEPT: usize = 64;

pub(super) struct Groups {
    /// The peer table of the whole job, once that has started.
    job: Option<Arc<PeerTable>>,
    peers: Peers,
    groups: BTreeMap<Handle, Group>,
    /// Oldest first.
    former: VecDeque<FormerGroup>,
    events: VecDeque<(Handle, Event)>,
}

/// A group that has shrunk, with this process among the survivors.
struct FormerGroup {
    id: JobId,
    successor: Handle,
    view: Arc<View>,
}

impl Groups {
    pub(super) fn new(kept_peers: usize) -> Groups {
        let (groups, former, events) = Default::default();
        Groups { job: None, peers: Peers::new(kept_peers), groups, former, events }
    }

    /// Opens the first group, which is the whole job.
    pub(super) fn start(&mut self, io: &mut Connections, rank: u32, job: Arc<PeerTable>) {
        self.job = Some(Arc::clone(&job));
        self.handle_command(io, Handle::FIRST, Command::Open(rank, job));
    }

    /// Reports that there will be no first group.
    pub(super) fn fail_start(&mut self, failure: Failure) {
        self.events.push_back((Handle::FIRST, Event::Failed(failure)));
    }

    pub(super) fn job(&self) -> Option<JobId> {
        self.job.as_ref().map(|peer_table| peer_table.job)
    }

    pub(super) fn connected_peers(&self) -> impl Iterator<Item = u32> {
        self.peers.connected()
    }

    pub(super) fn poll_event(&mut self) -> Option<(Handle, Event)> {
        self.events.pop_front()
    }

    pub(super) fn poll_timeout(&self) -> Option<Duration> {
        self.groups.values().filter_map(Group::poll_timeout).chain(self.peers.poll_timeout()).min()
    }

    /// The caller must then call `run_all`.
    pub(super) fn handle_time(&mut self, now: Duration) {
        self.groups.values_mut().for_each(|group| group.handle_time(now));
    }

    /// Retires the connections that have become idle. No group may have outputs waiting.
    pub(super) fn retire_idle(&mut self, io: &mut Connections) {
        let is_needed = |job_rank| self.groups.values().any(|group| group.needs(job_rank));
        for job_rank in self.peers.poll_idle(io.now(), is_needed) {
            self.groups.values_mut().for_each(|group| group.forget_contact(job_rank));
            self.peers.retire(io, job_rank);
        }
    }

    pub(super) fn handle_command(
        &mut self,
        io: &mut Connections,
        handle: Handle,
        command: Command,
    ) {
        if let Some(group) = self.groups.get_mut(&handle) {
            group.handle_command(command, || io.random());
        } else if let Command::Open(rank, peer_table) = command {
            self.groups.insert(handle, Group::new(rank, peer_table, io.now()));
        }
        self.run(io, handle);
    }

    /// Fails the current or next call of every group, for a reason on this host.
    pub(super) fn handle_fault(&mut self, io: &mut Connections, error: &Error) {
        self.groups.values_mut().for_each(|group| group.handle_fault(error));
        self.run_all(io);
    }

    /// For the intro of a connection that a group has dialled in this role: the rank in the job that
    /// it is meant for, and its purpose.
    pub(super) fn purpose(&self, role: Role) -> Option<(u32, Purpose)> {
        let group = |member: Member| self.groups.get(&member.handle);
        match role {
            Role::Outgoing(job_rank) => Some((job_rank, Purpose::Messages)),
            Role::Poll(to) => self.job_rank(to).zip(group(to).map(|it| Purpose::Poll(it.id()))),
            Role::Stream(to, lane, socket) => self
                .job_rank(to)
                .zip(group(to).map(|it| Purpose::Stream(it.id(), it.rank(), lane, socket))),
            _ => None,
        }
    }

    /// Takes a connection from the process with the rank `from` in the job, or closes it.
    pub(super) fn admit(
        &mut self,
        io: &mut Connections,
        id: ConnectionId,
        from: u32,
        purpose: Purpose,
    ) {
        match purpose {
            Purpose::Messages if io.admit(id, Role::Incoming(from)) => {
                self.peers.handle_accepted(io, from, id)
            }
            Purpose::Poll(group) => _ = io.admit(id, Role::Polled(group)),
            Purpose::Stream(group, rank, lane, socket) => {
                let member = self.find_group(io, group).map(|handle| Member { handle, rank });
                match member.filter(|it| self.job_rank(*it) == Some(from)) {
                    Some(member) if io.admit(id, Role::Stream(member, lane, socket)) => {
                        self.hand_over(io, id, member, lane, socket)
                    }
                    _ => io.close(id),
                }
            }
            Purpose::Messages | Purpose::Tree | Purpose::Probe => io.close(id),
        }
    }

    pub(super) fn handle(&mut self, io: &mut Connections, Input { id, role, update }: Input) {
        match (role, update) {
            (Role::Outgoing(job_rank), update) => self.handle_outgoing(io, job_rank, update),
            (Role::Incoming(from), Update::Message(it)) => self.handle_message(io, from, it),
            (Role::Incoming(from), Update::Ended(end)) => self.handle_end(io, from, &end),
            (Role::Stream(member, lane, socket), Update::Opened) => {
                self.hand_over(io, id, member, lane, socket)
            }
            (Role::Stream(member, _, 1..), Update::Retry(error)) => {
                tracing::debug!(
                    "going on without a further socket to rank {}: {error}",
                    member.rank
                );
                io.close(id);
            }
            (Role::Stream(member, _, 0), update) => {
                if let Some(how) = self.diagnose(io, member, &update) {
                    io.close(id);
                    self.depart(io, member, how, None);
                }
            }
            (Role::Poll(member), update) => self.handle_reply(io, id, member, update),
            // The dialler closes the connection once it has the answer.
            (Role::Polled(group), Update::Message(Message::Poll(poll))) => {
                let handle = self.find_group(io, group);
                let answer = match handle.and_then(|handle| self.groups.get_mut(&handle)) {
                    Some(group) => group.answer(poll),
                    None => Message::NotInGroup(self.view_after(group)),
                };
                // The group publishes its new vote first, so that the answer never gets ahead of it.
                if let Some(handle) = handle {
                    self.run(io, handle);
                }
                io.send(id, &answer);
            }
            _ => {}
        }
    }

    /// Gives an open connection to a group's TCP link.
    fn hand_over(
        &mut self,
        io: &mut Connections,
        id: ConnectionId,
        to: Member,
        lane: Lane,
        socket: u8,
    ) {
        io.release(id);
        self.events.push_back((to.handle, Event::Stream(to.rank, lane, socket, id)));
    }

    fn depart(&mut self, io: &mut Connections, member: Member, how: Departure, vote: Option<Vote>) {
        let Some(group) = self.groups.get_mut(&member.handle) else { return };
        group.handle_departure(member.rank, how, vote.as_ref());
        self.run(io, member.handle);
    }

    /// Finds the group whose id a peer has used. If it is the id of a view that this process has
    /// accepted, that proves the view decided, and the process enters the new group now.
    fn find_group(&mut self, io: &mut Connections, id: JobId) -> Option<Handle> {
        if let Some((handle, _)) = self.groups.iter().find(|(_, group)| group.id() == id) {
            return Some(*handle);
        }
        let handle =
            self.groups.iter_mut().find_map(|(at, it)| it.handle_group_id(id).then_some(*at))?;
        self.run(io, handle);
        self.groups.get(&handle).is_some_and(|group| group.id() == id).then_some(handle)
    }

    /// `None` if there is no such member, or it is this process.
    fn job_rank(&self, member: Member) -> Option<u32> {
        Some(self.groups.get(&member.handle)?.peer(member.rank)?.job_rank)
    }

    /// The view that replaced a former group, if this process still remembers it.
    fn view_after(&self, id: JobId) -> Option<Arc<View>> {
        self.former.iter().find(|it| it.id == id).map(|it| Arc::clone(&it.view))
    }

    /// A process as a member of each group that still needs it.
    fn memberships(&self, job_rank: u32) -> Vec<Member> {
        let member = |(&handle, group): (&Handle, &Group)| {
            let rank = group.contact_for(job_rank)?;
            (!group.is_gone(rank)).then_some(Member { handle, rank })
        };
        self.groups.iter().filter_map(member).collect()
    }

    /// Decides whether a failed dial shows that a member is gone. If the dial failed for lack of
    /// resources on this host, this reports that to the group as a fault.
    fn diagnose(&mut self, io: &mut Connections, to: Member, update: &Update) -> Option<Departure> {
        let is_watched = self.peers.is_watched(self.job_rank(to)?);
        let group = self.groups.get_mut(&to.handle)?;
        match update {
            Update::Retry(DialError::Refused(_) | DialError::Handshake(_)) => {
                (group.trusts_refusals() && !is_watched).then_some(Departure::Refused)
            }
            Update::Ended(End::GivenUp(DialError::Refused(_) | DialError::Handshake(_))) => {
                Some(Departure::Refused)
            }
            Update::Ended(End::GivenUp(error)) => Some(Departure::Unreachable(error.to_string())),
            Update::Retry(DialError::Shortage(error)) => {
                let error = error.raw_os_error().map(std::io::Error::from_raw_os_error)?;
                group.handle_fault(&Error::system("connect to a peer", error));
                self.run(io, to.handle);
                None
            }
            _ => None,
        }
    }

    fn handle_outgoing(&mut self, io: &mut Connections, job_rank: u32, update: Update) {
        if let Update::Retry(_) | Update::Connected = update {
            let error = if let Update::Retry(it) = &update { Some(it.to_string()) } else { None };
            self.groups.values_mut().for_each(|it| it.set_dial_error(job_rank, error.as_deref()));
        }
        match update {
            Update::Opened => {
                self.peers.handle_opened(io, job_rank);
                self.run_all(io);
            }
            Update::Retry(_) | Update::Ended(_) => {
                for member in self.memberships(job_rank) {
                    if let Some(how) = self.diagnose(io, member, &update) {
                        self.depart(io, member, how, None);
                    }
                }
                if self.memberships(job_rank).is_empty() {
                    self.peers.disconnect(io, job_rank);
                } else if let Update::Ended(end) = update {
                    self.peers.redial(io, job_rank, &end);
                }
            }
            _ => {}
        }
    }

    /// Takes the end of a peer's incoming connection, which may prove that its process has ended.
    fn handle_end(&mut self, io: &mut Connections, job_rank: u32, end: &End) {
        let Some(votes) = self.peers.handle_end(io, job_rank, end) else {
            // If the peer has retired the connection meanwhile, it repeats what was lost only when asked again.
            return self.groups.values_mut().for_each(|group| group.forget_question(job_rank));
        };
        for (id, vote) in votes {
            self.handle_last_vote(io, job_rank, id, Departure::Died, vote);
        }
        for member in self.memberships(job_rank) {
            self.depart(io, member, Departure::Died, None);
        }
    }

    fn handle_message(&mut self, io: &mut Connections, job_rank: u32, message: Message) {
        let id = match self.peers.receive(io, job_rank, message) {
            Some(Message::Numbered(_, id, it)) => return self.handle_content(io, job_rank, id, it),
            Some(Message::Vote(id, _)) => id,
            _ => return,
        };
        // A vote comes on every new connection, so it may be the last thing that a group waits for
        // to be linked.
        let Some(handle) = self.find_group(io, id) else { return };
        if let Some(group) = self.groups.get_mut(&handle)
            && let Some(rank) = group.contact_for(job_rank)
        {
            group.handle_alive(rank);
        }
        self.run(io, handle);
    }

    /// Notes that a process has left a group for good. If this process is in that group's successor,
    /// the other one never entered the successor, and so has never voted in it.
    fn handle_last_vote(
        &mut self,
        io: &mut Connections,
        job_rank: u32,
        id: JobId,
        how: Departure,
        vote: Vote,
    ) {
        let (handle, how, vote) = match self.former.iter().find(|it| it.id == id) {
            Some(former) => (Some(former.successor), Departure::Died, Vote::default()),
            None => (self.find_group(io, id), how, vote),
        };
        let Some(handle) = handle else { return };
        if let Some(rank) = self.groups.get(&handle).and_then(|group| group.find(job_rank)) {
            self.depart(io, Member { handle, rank }, how, Some(vote));
        }
    }

    fn handle_content(&mut self, io: &mut Connections, job_rank: u32, id: JobId, content: Content) {
        if let Content::From(_, GroupMessage::Bye(how, vote)) = content {
            return self.handle_last_vote(io, job_rank, id, how, vote);
        }
        let Some(handle) = self.find_group(io, id) else {
            if let (Content::From(_, message), Some(job)) = (content, &self.job)
                && message.expects_receiver()
            {
                self.peers.connect(io, Route::to(&job.peers[job_rank as usize]));
                self.peers.send(io, job_rank, id, Content::NotInGroup(self.view_after(id)));
            }
            return;
        };
        let Some(group) = self.groups.get_mut(&handle) else { return };
        let is_sender = |rank| group.peer(rank).is_some_and(|it| it.job_rank == job_rank);
        match (content, group.contact_for(job_rank)) {
            (Content::From(rank, message), _) if is_sender(rank) => {
                group.handle_message(rank, message)
            }
            (Content::NotInGroup(Some(view)), _) => group.decide(&view),
            (Content::NotInGroup(None), Some(rank)) => {
                group.handle_departure(rank, Departure::Left(None), None);
            }
            _ => {}
        }
        self.run(io, handle);
    }

    /// Takes an update on a connection that this process has dialled for a poll.
    fn handle_reply(&mut self, io: &mut Connections, id: ConnectionId, to: Member, update: Update) {
        let Member { handle, rank } = to;
        let is_gone = self.diagnose(io, to, &update).is_some();
        let Some(group) = self.groups.get_mut(&handle) else { return };
        match update {
            _ if is_gone => group.handle_reply(rank, Reply::Absent),
            Update::Message(Message::Status(it)) => group.handle_reply(rank, Reply::Status(*it)),
            Update::Message(Message::NotInGroup(Some(view))) => group.decide(&view),
            Update::Message(Message::NotInGroup(None)) => group.handle_reply(rank, Reply::Absent),
            Update::Message(_) | Update::Ended(_) => group.handle_reply(rank, Reply::Lost),
            Update::Connected => return group.handle_reached(rank),
            _ => return,
        }
        io.close(id);
        self.run(io, handle);
    }

    pub(super) fn run_all(&mut self, io: &mut Connections) {
        for handle in Vec::from_iter(self.groups.keys().copied()) {
            self.run(io, handle);
        }
    }

    /// Carries out all that a group asks for.
    fn run(&mut self, io: &mut Connections, handle: Handle) {
        while let Some(group) = self.groups.get_mut(&handle) {
            let id = group.id();
            let outputs = group.take_outputs(|job_rank| self.peers.is_linked(job_rank, id));
            if outputs.is_empty() {
                break;
            }
            for output in outputs {
                self.carry_out(io, handle, id, output);
            }
        }
    }

    fn carry_out(&mut self, io: &mut Connections, handle: Handle, id: JobId, output: Output) {
        // Outputs that follow the end of a group must not be applied to its successor.
        let Some(group) = self.groups.get_mut(&handle).filter(|it| it.id() == id) else { return };
        match output {
            Output::Publish(rank, vote) => {
                let Some(route) = group.peer(rank).map(Route::to) else { return };
                let job_rank = route.rank;
                self.peers.publish(io, job_rank, id, &vote);
                if self.peers.has_ended(job_rank) {
                    group.handle_departure(rank, Departure::Died, None);
                } else if !group.is_gone(rank) {
                    self.peers.connect(io, route);
                }
            }
            Output::Send(rank, message) => {
                let Some(peer) = group.peer(rank) else { return };
                self.peers.send(io, peer.job_rank, id, Content::From(group.rank(), message));
            }
            Output::Poll(rank, poll) => {
                let Some(peer) = group.peer(rank) else { return };
                let id =
                    io.dial(Role::Poll(Member { handle, rank }), Callee::Member(Route::to(peer)));
                io.send(id, &Message::Poll(poll));
            }
            Output::Stream(rank, lane) => {
                let Some(peer) = group.peer(rank) else { return };
                let role = |socket| Role::Stream(Member { handle, rank }, lane, socket);
                io.dial(role(0), Callee::Member(Route::to(peer)));
                let own = group.own_info().further_ips.len().min(MAX_SOCKETS - 1);
                for (socket, ip) in (1..).zip(&peer.further_ips).take(own) {
                    io.dial(role(socket), Callee::Interface((*ip, peer.addr.port()).into()));
                }
            }
            Output::CancelPolls => {
                io.close_where(|role| matches!(role, Role::Poll(to) if to.handle == handle))
            }
            Output::Event(event) => self.events.push_back((handle, event)),
            Output::Install(view) => {
                let (successor, survivors) = group.successor(&view, io.now());
                if self.former.len() == FORMER_GROUPS_KEPT {
                    self.former.pop_front();
                }
                self.former.push_back(FormerGroup { id, successor: handle, view });
                self.remove(io, handle, id);
                self.events.push_back((handle, Event::Shrunk(Ok(survivors))));
                self.groups.insert(handle, successor);
            }
            Output::Left => self.remove(io, handle, id),
        }
    }

    fn remove(&mut self, io: &mut Connections, handle: Handle, id: JobId) {
        self.groups.remove(&handle);
        self.peers.retract(io, id);
        io.close_where(
            |it| matches!(it, Role::Poll(to) | Role::Stream(to, ..) if to.handle == handle),
        );
    }
}
