//! A process's control plane: takes its driver's input, and carries out what its groups ask for.
//! `routing` takes the news of each connection to the part that it concerns.

mod routing;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::connections::{Action, ConnectionId, Connections, Random, Target, is_shortage};
use super::failure::{Cause, Departure, Failure};
use super::group::{Group, Output};
use super::interface::{Command, Event, Handle, Identity};
use super::message::{Content, Intro, Message};
use super::net::reachable;
use super::peers::Peers;
use super::rendezvous::{self, Rendezvous};
use super::vote::Plan;
use crate::{Error, JobId, Lane, PeerTable};

/// For how many groups that have shrunk a process can say who went on.
const PLANS_KEPT: usize = 64;
/// A timer that fires this late shows that the process was not running.
const PAUSE_TIME: Duration = Duration::from_millis(250);

/// One process's control plane. Times are measured from any fixed origin.
pub struct Control {
    /// This process's rank in the job, and the job's size.
    rank: u32,
    size: u32,
    host: String,
    /// The driver's time, less the time for which this process was stopped.
    now: Duration,
    stopped_for: Duration,
    /// Rank 0's address as this process reaches it.
    root_ip: IpAddr,
    connections: Connections<Role>,
    phase: Phase,
    peers: Peers<Role>,
    groups: BTreeMap<Handle, Group>,
    /// The groups that this process has gone on from, each with the plan that ended it.
    former: VecDeque<(JobId, Handle, Arc<Plan>)>,
    events: VecDeque<(Handle, Event)>,
}

enum Phase {
    /// With the members that have dialled already, which are admitted once the job has started.
    Meeting(Box<Rendezvous>, Vec<(ConnectionId, Intro)>),
    /// With the peer table of the whole job.
    Running(Arc<PeerTable>),
    Failed,
}

/// What a connection is for.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Rendezvous,
    /// Messages to, and from, the process with this rank in the job.
    Outgoing(u32),
    Incoming(u32),
    /// Dialled for the TCP link of a group, to this rank of it.
    Stream(Handle, u32, Lane),
    /// A poll of this rank of a group.
    Poll(Handle, u32),
    /// Accepted for a poll in the group of this name.
    Polled(JobId),
}

impl Control {
    /// A control plane that starts with the rendezvous. A rank 0 that cannot listen passes the
    /// reason, and then only tells whoever does listen there that a second rank 0 exists.
    pub fn new(identity: Identity, random: Random, listen_error: Option<String>) -> Control {
        let mut control = Control::idle(&identity, random);
        let Control { connections, now, root_ip, .. } = &mut control;
        let io = &mut rendezvous::Io {
            connections,
            role: Role::Rendezvous,
            now: *now,
            root_ip: *root_ip,
        };
        control.phase =
            Phase::Meeting(Box::new(Rendezvous::new(io, identity, listen_error)), Vec::new());
        control
    }

    /// A control plane whose job is known already, for simulations too large to meet.
    pub fn with_peer_table(
        identity: &Identity,
        random: Random,
        peer_table: Arc<PeerTable>,
    ) -> Control {
        let mut control = Control::idle(identity, random);
        control.start(peer_table);
        control
    }

    fn idle(identity: &Identity, random: Random) -> Control {
        let Identity { rank, size, secret, version, info, .. } = identity;
        Control {
            rank: *rank,
            size: *size,
            host: info.host.clone(),
            now: Duration::ZERO,
            stopped_for: Duration::ZERO,
            root_ip: Ipv4Addr::LOCALHOST.into(),
            connections: Connections::new(secret, *version, *size, random),
            phase: Phase::Failed,
            peers: Peers::new(Role::Outgoing),
            groups: BTreeMap::new(),
            former: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    /// Says where this rank listens and how it reaches rank 0. Rank 0 must be told before it accepts
    /// a connection, and any other rank before it reads from one.
    pub fn set_addresses(&mut self, own: SocketAddr, root: IpAddr) {
        self.root_ip = root;
        if let Phase::Meeting(rendezvous, _) = &mut self.phase {
            rendezvous.set_own_address(own);
        }
    }

    /// Whether the driver should accept connections yet. Until then they wait in the backlog.
    pub fn accepts(&self) -> bool {
        self.job().is_some()
    }

    fn job(&self) -> Option<JobId> {
        match &self.phase {
            Phase::Meeting(rendezvous, _) => rendezvous.job(),
            Phase::Running(peer_table) => Some(peer_table.job),
            Phase::Failed => None,
        }
    }

    /// The processes to which this one has a connection, by their ranks in the job.
    pub fn peers(&self) -> impl Iterator<Item = u32> {
        self.peers.connected()
    }

    /// The next thing for the driver to do. It must do them all before it delivers an event.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.connections.poll_action()
    }

    /// The next event, and the group that it is for.
    pub fn poll_event(&mut self) -> Option<(Handle, Event)> {
        self.events.pop_front()
    }

    /// When [`Control::handle_time`] is next due.
    pub fn poll_timeout(&self) -> Option<Duration> {
        self.next_due().map(|due| due.saturating_add(self.stopped_for))
    }

    fn next_due(&self) -> Option<Duration> {
        let rendezvous = match &self.phase {
            Phase::Meeting(rendezvous, _) => Some(rendezvous.poll_timeout()),
            _ => None,
        };
        let groups = self.groups.values().filter_map(Group::poll_timeout);
        groups.chain(rendezvous).chain(self.connections.poll_timeout()).min()
    }

    /// Sets the clock, which the driver does before it hands over anything else.
    ///
    /// A process that was stopped has answers waiting in its sockets, and must not take their
    /// senders for silent. So if the time is long overdue, the clock goes only half way to it.
    pub fn handle_time(&mut self, now: Duration) {
        let mut now = now.saturating_sub(self.stopped_for).max(self.now);
        if let Some(due) = self.next_due().map(|due| due.max(self.now))
            && now > due.saturating_add(PAUSE_TIME)
        {
            let resumed = self.now + (due - self.now) / 2 + Duration::from_millis(1);
            self.stopped_for += now - resumed;
            now = resumed;
        }
        self.now = now;
        self.groups.values_mut().for_each(|group| group.handle_time(now));
        for heard in self.connections.handle_time(now) {
            self.route(heard);
        }
        self.run_rendezvous();
        self.run_groups();
    }

    /// Sets the clock after the driver has itself blocked, which must not be taken for a stop.
    pub fn handle_delay(&mut self, now: Duration) {
        self.now = now.saturating_sub(self.stopped_for).max(self.now);
        self.handle_time(now);
    }

    /// Takes a request for one of the groups.
    pub fn handle_command(&mut self, handle: Handle, command: Command) {
        match (command, self.groups.get_mut(&handle)) {
            (Command::Open(rank, peer_table), None) => {
                self.groups.insert(handle, Group::new(rank, peer_table, self.now));
            }
            (command, Some(group)) => group.handle_command(command, || self.connections.random()),
            (Command::Fail(failure), None) => self.fail_rendezvous(failure.cause),
            (_, None) => {}
        }
        self.run_group(handle);
    }

    /// Takes a new connection from either listener. The driver must read from it before it accepts
    /// the next, or a member may be taken for a silent stranger.
    pub fn handle_accept(&mut self) -> ConnectionId {
        self.connections.accept()
    }

    /// Takes the failure to accept a connection. The driver tries again a moment later.
    pub fn handle_accept_error(&mut self, error: io::Error) {
        let is_passing = |(_, role)| match (role, &self.phase) {
            (Some(Role::Rendezvous), Phase::Meeting(rendezvous, _)) => rendezvous.has_passers_by(),
            (role, _) => matches!(role, None | Some(Role::Rendezvous | Role::Polled(_))),
        };
        let frees_soon = self.connections.roles().any(is_passing);
        if is_shortage(&error) && !self.connections.evict_stranger() && !frees_soon {
            let error = Error::system("accept a connection", error);
            let reason = format!("rank {} ({}) {error}", self.rank, self.host);
            self.fail_rendezvous(Cause::Startup(reason));
            self.groups.values_mut().for_each(|group| group.handle_fault(&error));
            self.run_groups();
        }
    }

    /// Takes the news that the host at the other end of a dialled connection has answered.
    pub fn handle_connected(&mut self, id: ConnectionId) {
        if let Some(Role::Poll(handle, rank)) = self.connections.handle_connected(id)
            && let Some(group) = self.groups.get_mut(&handle)
        {
            group.handle_reached(rank);
        }
    }

    /// The most that the driver may read from a connection at once.
    pub fn read_limit(&self, id: ConnectionId) -> usize {
        self.connections.read_limit(id)
    }

    /// Takes bytes that were read.
    pub fn handle_bytes(&mut self, id: ConnectionId, bytes: &[u8]) {
        self.connections.handle_bytes(id, bytes);
        while let Some(heard) = self.connections.poll(id) {
            self.route(heard);
        }
    }

    /// Takes the end of a connection, or the failure to make one. With no error, the peer has closed
    /// it in order.
    pub fn handle_close(&mut self, id: ConnectionId, error: Option<io::Error>) {
        if let Some(heard) = self.connections.handle_close(id, error) {
            self.route(heard);
        }
    }

    /// Lets the rendezvous do something, if it is still under way.
    fn with_rendezvous<T>(
        &mut self,
        step: impl FnOnce(&mut Rendezvous, &mut rendezvous::Io<'_, Role>) -> T,
    ) -> Option<T> {
        let Control { phase: Phase::Meeting(rendezvous, _), connections, now, root_ip, .. } = self
        else {
            return None;
        };
        let role = Role::Rendezvous;
        Some(step(
            rendezvous,
            &mut rendezvous::Io { connections, role, now: *now, root_ip: *root_ip },
        ))
    }

    fn fail_rendezvous(&mut self, cause: Cause) {
        self.with_rendezvous(|rendezvous, io| rendezvous.fail(io, cause));
        self.run_rendezvous();
    }

    fn run_rendezvous(&mut self) {
        match self.with_rendezvous(Rendezvous::poll).flatten() {
            Some(Ok(peer_table)) => self.start(peer_table),
            Some(Err(cause)) => {
                self.phase = Phase::Failed;
                self.events.push_back((Handle::FIRST, Event::Failed(Failure::at_startup(cause))));
            }
            None => {}
        }
    }

    fn start(&mut self, peer_table: Arc<PeerTable>) {
        let before = std::mem::replace(&mut self.phase, Phase::Running(Arc::clone(&peer_table)));
        self.handle_command(Handle::FIRST, Command::Open(self.rank, peer_table));
        if let Phase::Meeting(_, early) = before {
            early.into_iter().for_each(|(id, intro)| self.handle_intro(id, intro));
        }
    }

    fn run_groups(&mut self) {
        for handle in Vec::from_iter(self.groups.keys().copied()) {
            self.run_group(handle);
        }
    }

    /// Carries out all that a group asks for.
    fn run_group(&mut self, handle: Handle) {
        while let Some(group) = self.groups.get_mut(&handle) {
            let id = group.id();
            let outputs = group.take_outputs(|job_rank| self.peers.is_linked(job_rank, id));
            if outputs.is_empty() {
                break;
            }
            for output in outputs {
                // What follows the end of a group must not be taken for its successor's.
                if self.groups.get(&handle).is_some_and(|group| group.id() == id) {
                    self.carry_out(handle, output);
                }
            }
        }
    }

    fn carry_out(&mut self, handle: Handle, output: Output) {
        let Control { groups, connections, peers, root_ip, .. } = self;
        let Some(group) = groups.get_mut(&handle) else { return };
        let locate = |rank| group.peer(rank).map(|it| (it.job_rank, reachable(it.addr, *root_ip)));
        match output {
            Output::Publish(rank, vote) => {
                let Some((job_rank, addr)) = locate(rank) else { return };
                peers.publish(connections, job_rank, group.id(), &vote);
                if peers.has_ended(job_rank) {
                    group.handle_departure(rank, Departure::Died, None);
                } else if !group.is_gone(rank) {
                    peers.connect(connections, job_rank, addr);
                }
            }
            Output::Send(rank, message) => {
                if let Some((job_rank, _)) = locate(rank) {
                    peers.send(
                        connections,
                        job_rank,
                        group.id(),
                        Content::From(group.rank(), message),
                    );
                }
            }
            Output::Poll(rank, ballot, plan) => {
                if let Some((_, addr)) = locate(rank) {
                    let id = connections.dial(Role::Poll(handle, rank), Target::Member(addr));
                    connections.send(id, &Message::Poll(ballot, plan));
                }
            }
            Output::Stream(rank, lane) => {
                if let Some((_, addr)) = locate(rank) {
                    connections.dial(Role::Stream(handle, rank, lane), Target::Member(addr));
                }
            }
            Output::CancelPolls => {
                self.close_where(|role| matches!(role, Role::Poll(of, _) if of == handle))
            }
            Output::Event(event) => self.events.push_back((handle, event)),
            Output::GoOn(plan) => {
                let (successor, survivors) = group.successor(&plan, self.now);
                if self.former.len() == PLANS_KEPT {
                    self.former.pop_front();
                }
                self.former.push_back((group.id(), handle, plan));
                self.remove_group(handle);
                self.events.push_back((handle, Event::Shrunk(Ok(survivors))));
                self.groups.insert(handle, successor);
            }
            Output::Left => self.remove_group(handle),
        }
    }

    fn remove_group(&mut self, handle: Handle) {
        if let Some(group) = self.groups.remove(&handle) {
            self.peers.retract(&mut self.connections, group.id());
        }
        self.close_where(
            |role| matches!(role, Role::Poll(of, _) | Role::Stream(of, ..) if of == handle),
        );
    }

    fn close_where(&mut self, test: impl Fn(Role) -> bool) {
        let matching = self.connections.roles().filter(|(_, role)| role.is_some_and(&test));
        for id in Vec::from_iter(matching.map(|(id, _)| id)) {
            self.connections.close(id);
        }
    }
}
