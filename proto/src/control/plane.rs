//! A process's control plane: takes its driver's input, and routes each connection's updates to the
//! rendezvous or to the groups.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use super::connections::{Connections, Input, Role, Update};
use super::dial::is_shortage;
use super::failure::{Cause, Failure};
use super::groups::Groups;
use super::interface::{Action, Command, ConnectionId, Event, Handle, Identity, Random};
use super::message::{Intro, Purpose};
use super::rendezvous::{Joiner, Rendezvous, Root};
use super::route::Ends;
use crate::{Error, JobId, PeerTable};

/// A timer that fires this late shows that the process was not running.
const PAUSE_TIME: Duration = Duration::from_millis(250);

/// One process's control plane. Times are measured from any fixed origin.
pub struct Control {
    identity: Identity,
    /// How long this process has been stopped in all. The clock is the driver's time less this.
    stopped_for: Duration,
    connections: Connections,
    /// `None` once the job has started or has failed to.
    rendezvous: Option<Box<dyn Rendezvous>>,
    /// Members that dialled during the rendezvous. They are admitted once the job has started.
    early_members: Vec<Input>,
    groups: Groups,
}

impl Control {
    /// A control plane that starts with the rendezvous. A rank 0 that cannot listen passes the
    /// reason, and then only tells whoever does listen there that a second rank 0 exists.
    pub fn new(identity: Identity, random: Random, listen_error: Option<String>) -> Control {
        let mut control = Control::idle(&identity, random);
        let io = &mut control.connections;
        control.rendezvous = match identity.rank == 0 && listen_error.is_none() {
            true => Some(Box::new(Root::new(identity, io.random()))),
            false => Some(Box::new(Joiner::new(io, identity, listen_error))),
        };
        control
    }

    /// A control plane that does nothing until `start`. Simulations that are too large for a
    /// rendezvous begin here.
    pub(super) fn idle(identity: &Identity, random: Random) -> Control {
        Control {
            identity: identity.clone(),
            stopped_for: Duration::ZERO,
            connections: Connections::new(identity, random),
            rendezvous: None,
            early_members: Vec::new(),
            groups: Groups::new(identity.kept_peers),
        }
    }

    /// Says where this rank listens and how it reaches rank 0. Rank 0 must be told before it accepts
    /// a connection, and any other rank before it reads from one.
    pub fn set_addresses(&mut self, own: SocketAddr, further_ips: Vec<IpAddr>, root: IpAddr) {
        self.connections.set_root_ip(root);
        if let Some(info) = self.rendezvous.as_mut().and_then(|it| it.own_info()) {
            info.addr = own;
            info.further_ips = further_ips;
        }
    }

    /// Gives the addresses of a rendezvous connection's two ends, before its first bytes.
    pub(super) fn set_ends(&mut self, id: ConnectionId, own: IpAddr, peer: IpAddr) {
        self.connections.set_ends(id, Ends { own: own.to_canonical(), peer: peer.to_canonical() });
    }

    /// Makes a rank 0 dial the rendezvous address, which may lead to another rank 0 and not to itself.
    pub(super) fn look_for_rival(&mut self) {
        if let Some(rendezvous) = &mut self.rendezvous {
            rendezvous.look_for_rival(&mut self.connections);
        }
    }

    /// Whether the driver should accept a connection now. Otherwise it waits in the backlog.
    pub fn accepts(&self) -> bool {
        self.job().is_some() && self.connections.has_room()
    }

    fn job(&self) -> Option<JobId> {
        self.rendezvous.as_ref().map_or(self.groups.job(), |rendezvous| rendezvous.job())
    }

    /// The processes to which this one has a connection, by their ranks in the job.
    pub fn peers(&self) -> impl Iterator<Item = u32> {
        self.groups.connected_peers()
    }

    /// The next thing for the driver to do. It must do them all before it delivers an event.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.connections.poll_action()
    }

    /// The next event, and the group that it is for.
    pub fn poll_event(&mut self) -> Option<(Handle, Event)> {
        self.groups.poll_event()
    }

    /// When [`Control::handle_time`] is next due.
    pub fn poll_timeout(&self) -> Option<Duration> {
        self.next_due().map(|due| due.saturating_add(self.stopped_for))
    }

    fn next_due(&self) -> Option<Duration> {
        let rendezvous = self.rendezvous.as_ref().map(|rendezvous| rendezvous.poll_timeout());
        let timeouts = [rendezvous, self.groups.poll_timeout(), self.connections.poll_timeout()];
        timeouts.into_iter().flatten().min()
    }

    /// Sets the clock, which the driver does before it hands over anything else.
    ///
    /// A process that was stopped has answers waiting in its sockets, and must not take their
    /// senders for silent. So if the time is long overdue, the clock goes only half way to it.
    pub fn handle_time(&mut self, now: Duration) {
        let before = self.connections.now();
        if let Some(due) = self.next_due().map(|due| due.max(before))
            && now.saturating_sub(self.stopped_for) > due.saturating_add(PAUSE_TIME)
        {
            let resumed = before + (due - before) / 2 + Duration::from_millis(1);
            self.stopped_for = now - resumed;
        }
        self.handle_delay(now);
    }

    /// Sets the clock after the driver has itself blocked, which must not be taken for a stop.
    pub fn handle_delay(&mut self, now: Duration) {
        let now = now.saturating_sub(self.stopped_for).max(self.connections.now());
        self.groups.handle_time(now);
        for input in self.connections.handle_time(now) {
            self.route(input);
        }
        self.run_rendezvous();
        self.groups.run_all(&mut self.connections);
        self.groups.retire_idle(&mut self.connections);
    }

    /// Takes a request for one of the groups.
    pub fn handle_command(&mut self, handle: Handle, command: Command) {
        match command {
            Command::Fail(failure) if self.rendezvous.is_some() => {
                self.fail_rendezvous(failure.cause)
            }
            command => self.groups.handle_command(&mut self.connections, handle, command),
        }
    }

    /// Takes a new connection from either listener. The driver must read from it before it accepts
    /// the next, or a member may be evicted as a connection that has sent nothing.
    pub fn handle_accept(&mut self) -> ConnectionId {
        self.connections.accept()
    }

    /// Takes the failure to accept a connection. The driver tries again a moment later.
    pub fn handle_accept_error(&mut self, error: io::Error) {
        let is_transient = |role| match (role, &self.rendezvous) {
            (Role::Rendezvous, Some(rendezvous)) => rendezvous.has_transient_connections(),
            _ => matches!(role, Role::Pending | Role::Rendezvous | Role::Polled(_)),
        };
        let frees_soon = self.connections.roles().any(is_transient);
        if is_shortage(&error) && !self.connections.evict() && !frees_soon {
            let error = Error::system("accept a connection", error);
            let reason =
                format!("rank {} ({}) {error}", self.identity.rank, self.identity.info.host);
            self.fail_rendezvous(Cause::Startup(reason));
            self.groups.handle_fault(&mut self.connections, &error);
        }
    }

    /// Notes that the host at the other end of a dialled connection has answered.
    pub fn handle_connected(&mut self, id: ConnectionId) {
        if let Some(input) = self.connections.handle_connected(id) {
            self.route(input);
        }
    }

    /// The most that the driver may read from a connection at once.
    pub fn read_limit(&self, id: ConnectionId) -> usize {
        self.connections.read_limit(id)
    }

    /// Takes bytes that were read.
    pub fn handle_bytes(&mut self, id: ConnectionId, bytes: &[u8]) {
        self.connections.handle_bytes(id, bytes);
        while let Some(input) = self.connections.poll(id) {
            self.route(input);
        }
    }

    /// Takes the end of a connection, or the failure to make one. With no error, the peer has closed
    /// it in order.
    pub fn handle_close(&mut self, id: ConnectionId, error: Option<io::Error>) {
        if let Some(input) = self.connections.handle_close(id, error) {
            self.route(input);
        }
    }

    fn route(&mut self, input: Input) {
        let job = self.job();
        let io = &mut self.connections;
        let Input { id, role, .. } = input;
        match (role, &input.update, &mut self.rendezvous) {
            (_, Update::Intro(Intro::Member { .. }), _) => self.handle_member(input),
            (Role::Pending | Role::Rendezvous, _, Some(rendezvous)) => rendezvous.handle(io, input),
            (Role::Pending, _, None) => io.close(id),
            (_, Update::Greeted, _) => {
                if let Some((job, (to, purpose))) = job.zip(self.groups.purpose(role)) {
                    let rank = self.identity.rank;
                    io.introduce(id, &Intro::Member { job, rank, to, purpose });
                }
            }
            _ => self.groups.handle(io, input),
        }
        self.run_rendezvous();
    }

    /// Admits a connection from a process that says it is in the job, or closes it.
    fn handle_member(&mut self, input: Input) {
        let Update::Intro(Intro::Member { job, rank, to, purpose }) = input.update else { return };
        let is_peer =
            Some(job) == self.job() && rank < self.identity.size && rank != self.identity.rank;
        let io = &mut self.connections;
        match (purpose, &mut self.rendezvous) {
            _ if !is_peer || to != self.identity.rank => io.close(input.id),
            (Purpose::Probe, _) => {
                io.admit(input.id, Role::Rendezvous);
                io.close(input.id);
            }
            (Purpose::Tree, Some(rendezvous)) => rendezvous.handle(io, input),
            (_, Some(_)) => {
                io.keep(input.id);
                self.early_members.push(input);
            }
            (_, None) => self.groups.admit(io, input.id, rank, purpose),
        }
    }

    fn fail_rendezvous(&mut self, cause: Cause) {
        if let Some(rendezvous) = &mut self.rendezvous {
            rendezvous.fail(&mut self.connections, cause);
        }
        self.run_rendezvous();
    }

    fn run_rendezvous(&mut self) {
        let Some(rendezvous) = &mut self.rendezvous else { return };
        let Some(outcome) = rendezvous.poll(&mut self.connections) else { return };
        self.rendezvous = None;
        match outcome {
            Ok(peer_table) => self.start(peer_table),
            Err(cause) => self.groups.fail_start(Failure::at_startup(cause)),
        }
    }

    /// Starts the job with these members.
    pub(super) fn start(&mut self, peer_table: Arc<PeerTable>) {
        self.groups.start(&mut self.connections, self.identity.rank, peer_table);
        for input in std::mem::take(&mut self.early_members) {
            self.handle_member(input);
        }
    }
}
