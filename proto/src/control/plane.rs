//! The control plane's connections, and the routing of what arrives on them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hmac::Mac;
use sha2::{Digest, Sha256};

use super::inquiry::Inquiry;
use super::message::{Intro, Message, Purpose, frame};
use super::rendezvous::Rendezvous;
use super::session::{Key, Received, Refusal, Session};
use super::{Action, Activity, Command, ConnectionId, Departure, Event, Failure, Identity};
use crate::{JobId, Roster, precedes};

/// How long a connection may stay without saying who it is.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// A member may be dropped as a stranger if it was stopped in mid-handshake, so it dials again.
const REDIALS: u8 = 3;
/// A frame may be this long, plus [`CARD_BYTES`] for each rank.
const FRAME_BYTES: usize = 64 << 10;
const CARD_BYTES: usize = 1024;

/// One rank's control plane. Times are measured from any fixed origin.
pub struct Control {
    pub(super) identity: Identity,
    key: Key,
    entropy: [u8; 32],
    pub(super) activity: Activity,
    pub(super) now: Duration,
    pub(super) job: Option<JobId>,
    pub(super) roster: Option<Arc<Roster>>,
    /// Rank 0's address as this rank reaches it.
    root_ip: IpAddr,
    pub(super) connections: BTreeMap<ConnectionId, Connection>,
    next_id: ConnectionId,
    /// Accepted connections with their deadlines, oldest first.
    strangers: VecDeque<(Duration, ConnectionId)>,
    /// The one connection on which each peer is sent its messages, so that they stay in order.
    pub(super) routes: BTreeMap<u32, ConnectionId>,
    gone: BTreeSet<u32>,
    pub(super) rendezvous: Option<Rendezvous>,
    pub(super) inquiry: Inquiry,
    pub(super) failure: Option<Failure>,
    /// The failure of a call that faster ranks have made, if it has overtaken the roster.
    pub(super) early_failure: Option<Failure>,
    last_rejected: Option<u64>,
    pub(super) actions: VecDeque<Action>,
    pub(super) events: VecDeque<Event>,
}

pub(super) struct Connection {
    session: Session,
    pub(super) role: Role,
    /// Where we dialled it, if we did and it leads to a member.
    dialled: Option<SocketAddr>,
    redials: u8,
    /// Frames that wait for the handshake.
    queued: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Stranger,
    /// Between rank 0 and a rank that is joining, at either end.
    Joining,
    Member(u32, Purpose),
}

impl Control {
    /// A control plane that starts with the rendezvous. `entropy` must be secret and fresh.
    pub fn new(identity: Identity, entropy: [u8; 32]) -> Control {
        let mut control = Control::idle(identity, entropy);
        control.begin_rendezvous();
        control
    }

    /// A control plane whose group is known already, for simulations too large to meet.
    pub fn with_roster(identity: Identity, entropy: [u8; 32], roster: Arc<Roster>) -> Control {
        let mut control = Control::idle(identity, entropy);
        control.events.push_back(Event::Started(Arc::clone(&roster)));
        (control.job, control.roster) = (Some(roster.job), Some(roster));
        control
    }

    fn idle(identity: Identity, entropy: [u8; 32]) -> Control {
        Control {
            key: Key::new_from_slice(&identity.secret).expect("HMAC takes a key of any length"),
            identity,
            entropy,
            activity: Activity::default(),
            now: Duration::ZERO,
            job: None,
            roster: None,
            root_ip: Ipv4Addr::LOCALHOST.into(),
            connections: BTreeMap::new(),
            next_id: 0,
            strangers: VecDeque::new(),
            routes: BTreeMap::new(),
            gone: BTreeSet::new(),
            rendezvous: None,
            inquiry: Inquiry::default(),
            failure: None,
            early_failure: None,
            last_rejected: None,
            actions: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    /// The counter that the rank must keep up to date.
    pub fn activity(&self) -> Activity {
        self.activity.clone()
    }

    /// Says where this rank listens and how it reaches rank 0. Rank 0 must be told before it accepts
    /// a connection, and any other rank before it reads from one.
    pub fn set_addresses(&mut self, own: SocketAddr, root: IpAddr) {
        (self.identity.card.addr, self.root_ip) = (own, root);
    }

    /// Whether the driver should accept connections yet. Until then they wait in the backlog.
    pub fn accepts(&self) -> bool {
        self.job.is_some()
    }

    /// The members to which this rank has a connection.
    pub fn peers(&self) -> impl Iterator<Item = u32> {
        self.routes.keys().copied()
    }

    /// The next thing for the driver to do. These come before any event is delivered.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The next event for the rank.
    pub fn poll_event(&mut self) -> Option<Event> {
        if self.rendezvous.is_some() { None } else { self.events.pop_front() }
    }

    /// When [`Control::handle_time`] is next due.
    pub fn poll_timeout(&self) -> Option<Duration> {
        let rendezvous = self.rendezvous.as_ref().map(Rendezvous::next_timeout);
        let stranger = self.strangers.front().map(|(deadline, _)| *deadline);
        [rendezvous, stranger, self.inquiry.next_timeout()].into_iter().flatten().min()
    }

    /// Sets the clock, which the driver does before it hands over anything else.
    pub fn handle_time(&mut self, now: Duration) {
        self.now = now;
        while let Some(&(deadline, id)) = self.strangers.front() {
            match self.connections.get(&id).map(|connection| connection.role) {
                Some(Role::Stranger) if deadline > now => break,
                Some(Role::Stranger) => self.close(id),
                _ => {}
            }
            self.strangers.pop_front();
        }
        self.rendezvous_time();
        self.inquiry_time();
    }

    /// Takes a request from the rank.
    pub fn handle_command(&mut self, command: Command) {
        match command {
            Command::Note { peer, lane, note } => self.tell(peer, &Message::Note(lane, note)),
            Command::Stream { peer, lane } => _ = self.dial_member(peer, Purpose::Stream(lane)),
            Command::Inquire(wait) => self.inquire(wait),
            Command::Expire(after) => self.expire(after, true),
            Command::Reject(failure) => self.reject(failure),
            Command::Fail(failure) => self.fail(failure),
            Command::Leave(next) => self.flood(&Message::Bye(next)),
        }
    }

    /// Takes a new connection from either listener.
    pub fn handle_accept(&mut self) -> ConnectionId {
        let id = self.add(Role::Stranger, None);
        self.strangers.push_back((self.now.saturating_add(HANDSHAKE_TIME), id));
        id
    }

    /// The most that the driver may read from a connection at once.
    pub fn read_limit(&self, id: ConnectionId) -> usize {
        self.connections.get(&id).map_or(0, |connection| connection.session.read_limit())
    }

    /// Takes bytes that were read.
    pub fn handle_bytes(&mut self, id: ConnectionId, bytes: &[u8]) {
        let max_bytes = FRAME_BYTES + CARD_BYTES * self.identity.size as usize;
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.session.handle_bytes(bytes);
        while let Some(connection) = self.connections.get_mut(&id) {
            let role = connection.role;
            match connection.session.poll(&self.key, max_bytes) {
                Ok(None) => return self.emit(id),
                Ok(Some(Received::Greeting)) => self.introduce(id, role),
                Ok(Some(Received::Intro(intro))) => self.handle_intro(id, intro),
                Ok(Some(Received::Admitted)) => self.opened(id, role),
                Ok(Some(Received::Message(message))) => self.handle_message(id, role, message),
                Err(refusal) => self.handle_refusal(id, role, &refusal),
            }
        }
    }

    /// Takes the end of a connection, or the failure to make one.
    pub fn handle_close(&mut self, id: ConnectionId, error: Option<&io::Error>) {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
        let Some(connection) = self.connections.remove(&id) else { return };
        let (peer, purpose) = match connection.role {
            Role::Stranger => return,
            Role::Joining => return self.joining_closed(error),
            Role::Member(peer, purpose) => (peer, purpose),
        };
        let how = match error {
            Some(error) if error.kind() == ConnectionRefused => Departure::Refused,
            Some(error) if !matches!(error.kind(), ConnectionReset | BrokenPipe) => {
                let hint = match error.raw_os_error() {
                    Some(libc::EMFILE) => " in the rank that dials it; raise ulimit -n",
                    _ => "",
                };
                Departure::Unreachable(format!("{error}{hint}"))
            }
            _ if connection.session.is_open() || connection.redials == REDIALS => Departure::Died,
            _ => {
                let again = self.add(connection.role, connection.dialled);
                if let Some(new) = self.connections.get_mut(&again) {
                    (new.redials, new.queued) = (connection.redials + 1, connection.queued);
                }
                self.routes
                    .entry(peer)
                    .and_modify(|route| *route = if *route == id { again } else { *route });
                return;
            }
        };
        if purpose == Purpose::Tree && self.rendezvous.is_some() {
            self.tree_broke(peer, connection.dialled, &how);
        }
        self.depart(peer, how);
    }

    fn depart(&mut self, peer: u32, how: Departure) {
        if self.gone.insert(peer) {
            self.events.push_back(Event::Gone(peer, how));
        }
    }

    pub(super) fn random(&mut self) -> [u8; 16] {
        let output = Sha256::new().chain_update([0]).chain_update(self.entropy).finalize();
        self.entropy = Sha256::new().chain_update([1]).chain_update(self.entropy).finalize().into();
        bytemuck::pod_read_unaligned(&output[..16])
    }

    /// Adds a connection, and dials it unless it is a stranger's.
    pub(super) fn add(&mut self, role: Role, dialled: Option<SocketAddr>) -> ConnectionId {
        let (id, dialler) = (self.next_id, role != Role::Stranger);
        self.next_id += 1;
        let session = Session::new(dialler, self.identity.version, self.random());
        let connection = Connection { session, role, dialled, redials: 0, queued: Vec::new() };
        self.connections.insert(id, connection);
        if dialler {
            self.actions.push_back(Action::Dial(id, dialled));
            self.emit(id);
        }
        id
    }

    pub(super) fn dial(
        &mut self,
        peer: u32,
        mut addr: SocketAddr,
        purpose: Purpose,
    ) -> ConnectionId {
        if addr.ip().is_unspecified() {
            addr.set_ip(self.root_ip);
        }
        self.add(Role::Member(peer, purpose), Some(addr))
    }

    fn dial_member(&mut self, peer: u32, purpose: Purpose) -> Option<ConnectionId> {
        let addr = self.roster.as_ref()?.cards.get(peer as usize)?.addr;
        Some(self.dial(peer, addr, purpose))
    }

    pub(super) fn close(&mut self, id: ConnectionId) {
        self.emit(id);
        if self.connections.remove(&id).is_some() {
            self.actions.push_back(Action::Close(id));
        }
    }

    /// Passes what a connection has to write on to the driver.
    fn emit(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if connection.session.is_open() {
            connection.session.output.append(&mut connection.queued);
        }
        if !connection.session.output.is_empty() {
            self.actions
                .push_back(Action::Write(id, std::mem::take(&mut connection.session.output)));
        }
    }

    pub(super) fn send(&mut self, id: ConnectionId, message: &Message) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.queued.extend(frame(message));
            self.emit(id);
        }
    }

    /// Sends to a peer, connecting first if need be.
    pub(super) fn tell(&mut self, peer: u32, message: &Message) {
        let route = self.routes.get(&peer).copied();
        if let Some(id) = route.or_else(|| self.dial_member(peer, Purpose::Control)) {
            self.routes.insert(peer, id);
            self.send(id, message);
        }
    }

    pub(super) fn connections_where(&self, test: impl Fn(Role) -> bool) -> Vec<ConnectionId> {
        self.connections.iter().filter(|(_, it)| test(it.role)).map(|(id, _)| *id).collect()
    }

    pub(super) fn flood(&mut self, message: &Message) {
        let carries = |role| !matches!(role, Role::Stranger | Role::Member(_, Purpose::Stream(_)));
        for id in self.connections_where(carries) {
            self.send(id, message);
        }
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            self.flood(&Message::Failed(failure.clone()));
            let is_starting = matches!(self.events.front(), Some(Event::Started(_)));
            let place = usize::from(is_starting && failure.call.is_some());
            self.events.insert(place, Event::Failed(failure.clone()));
            self.failure = Some(failure);
            self.rendezvous_failed();
        }
    }

    /// Rejections come in order, since no rank gets past a collective that another has refused
    /// without refusing it too. So remembering the last one is enough to end the flood.
    fn reject(&mut self, failure: Failure) {
        if self.last_rejected.is_none_or(|last| precedes(last, failure.from_seq)) {
            self.last_rejected = Some(failure.from_seq);
            self.flood(&Message::Rejected(failure.clone()));
            self.events.push_back(Event::Rejected(failure));
        }
    }

    fn introduce(&mut self, id: ConnectionId, role: Role) {
        let Identity { rank, size, card, settings, .. } = &self.identity;
        let intro = match (role, self.job) {
            (Role::Member(_, purpose), Some(job)) => Intro::Member { job, rank: *rank, purpose },
            _ => Intro::Join {
                rank: *rank,
                size: *size,
                card: card.clone(),
                settings: settings.clone(),
            },
        };
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.session.introduce(&self.key, &intro);
        }
    }

    fn handle_intro(&mut self, id: ConnectionId, intro: Intro) {
        let role = match intro {
            Intro::Join { .. } if self.is_gathering() => Role::Joining,
            Intro::Member { job, rank, purpose }
                if Some(job) == self.job
                    && rank < self.identity.size
                    && rank != self.identity.rank =>
            {
                Role::Member(rank, purpose)
            }
            _ => return self.close(id),
        };
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.role = role;
            connection.session.admit(&self.key);
        }
        self.opened(id, role);
        if let Intro::Join { rank, size, card, settings } = intro {
            self.handle_join(id, rank, size, card, &settings);
        }
    }

    fn opened(&mut self, id: ConnectionId, role: Role) {
        self.emit(id);
        match role {
            Role::Member(peer, Purpose::Stream(lane)) => {
                self.connections.remove(&id);
                self.actions.push_back(Action::HandOver(id, peer, lane));
            }
            Role::Member(peer, purpose) => {
                self.routes.entry(peer).or_insert(id);
                if purpose == Purpose::Tree {
                    self.tree_joined(id);
                }
            }
            _ => {}
        }
        if let Some(failure) = self.failure.clone() {
            self.send(id, &Message::Failed(failure));
        }
    }

    fn handle_refusal(&mut self, id: ConnectionId, role: Role, refusal: &Refusal) {
        tracing::debug!("closing a control connection: {refusal}");
        self.close(id);
        match role {
            // Whatever listens there now is not the member that did.
            Role::Member(peer, _) if self.rendezvous.is_none() => {
                self.depart(peer, Departure::Refused)
            }
            _ => self.rendezvous_refused(role, refusal),
        }
    }

    fn handle_message(&mut self, id: ConnectionId, role: Role, message: Message) {
        match (message, role) {
            (Message::Failed(failure), _) if failure.call.is_some() && self.roster.is_none() => {
                self.early_failure.get_or_insert(failure);
            }
            (Message::Failed(failure), _) => self.fail(failure),
            (Message::Rejected(failure), _) => self.reject(failure),
            (Message::Expired(after), _) => self.expire(after, false),
            (Message::Bye(next), Role::Member(peer, _)) => self.depart(peer, Departure::Left(next)),
            (Message::Note(lane, note), Role::Member(peer, _)) => {
                self.events.push_back(Event::Note { peer, lane, note });
            }
            (Message::Ask(tag), Role::Member(peer, _)) => self.handle_ask(id, peer, tag),
            (Message::Answer { in_call }, Role::Member(peer, _)) => {
                self.handle_answer(peer, in_call)
            }
            (message, _) => self.rendezvous_message(id, message),
        }
    }
}
