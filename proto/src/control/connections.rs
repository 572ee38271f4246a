//! The control plane's connections: accepts and dials them, runs their handshakes, and dials again
//! until a host has been out of reach for [`Identity::outage_time`].
//!
//! Each connection has a *role*, which says what it is for and comes back with every update about
//! it. An accepted connection is *pending* until the caller admits it to a role.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

use litemap::LiteMap;

use super::dial::{Callee, Dial, DialError, longest_pause};
use super::interface::{Action, ConnectionId, Handle, Identity, Random};
use super::message::{Intro, Message};
use super::pending::{GRACE_TIME, HANDSHAKE_TIME, may_evict, most_pending};
use super::route::{Ends, Routes};
use super::session::{Key, Received, Refusal, Session, frame, key};
use crate::limits::control::{FRAME_BYTES, PEER_INFO_BYTES};
use crate::{JobId, Lane};

/// What a connection is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// Accepted, but not admitted yet.
    Pending,
    Rendezvous,
    /// Messages to the process with this rank in the job.
    Outgoing(u32),
    /// Messages from that process.
    Incoming(u32),
    /// The socket with this number of a TCP link to this member.
    Stream(Member, Lane, u8),
    /// Dialled to poll this member in an election.
    Poll(Member),
    /// Accepted to answer a poll in the group with this id.
    Polled(JobId),
}

/// A rank of one of this process's groups.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Member {
    pub(super) handle: Handle,
    pub(super) rank: u32,
}

/// An update, and the connection that it is about.
pub(super) struct Input {
    pub(super) id: ConnectionId,
    pub(super) role: Role,
    pub(super) update: Update,
}

/// What has happened on a connection.
pub(super) enum Update {
    /// The host at the other end has answered a dial, though its process may not have.
    Connected,
    /// The dialler must now `introduce` itself.
    Greeted,
    /// The acceptor has proved itself.
    Opened,
    Message(Message),
    /// An attempt to dial has failed, and another follows unless the connection is closed.
    Retry(DialError),
    /// The connection no longer exists.
    Ended(End),
    /// A pending connection has proved that it knows the secret, and must be admitted or closed.
    Intro(Intro),
    /// A pending connection had the wrong secret, and is closed. This is what it claimed to be.
    Unproven(Intro),
    /// A pending connection has failed the handshake in another way, and is closed.
    Refused(Refusal),
}

/// How a connection has ended.
pub(super) enum End {
    /// The peer has closed it in order, and all that it had written has been read.
    Closed,
    /// It was reset, has timed out, or has carried something that is not a message.
    Broken(io::Error),
    /// No attempt to dial has succeeded in the outage time. This is why the last one failed.
    GivenUp(DialError),
}

impl End {
    pub(super) fn is_timeout(&self) -> bool {
        matches!(self, End::Broken(error) if error.kind() == ErrorKind::TimedOut)
    }
}

pub(super) struct Connections {
    key: Key,
    version: u32,
    size: u32,
    random: Random,
    now: Duration,
    outage_time: Duration,
    routes: Routes,
    table: BTreeMap<ConnectionId, Connection>,
    next_id: ConnectionId,
    /// Dialled connections that are not open yet.
    dials: LiteMap<ConnectionId, Dial>,
    /// Pending connections that may yet be closed, and when each was accepted, oldest first.
    pending: VecDeque<(Duration, ConnectionId)>,
    actions: VecDeque<Action>,
}

struct Connection {
    session: Session,
    role: Role,
    ends: Option<Ends>,
    /// Frames that wait for the handshake.
    queued: Vec<u8>,
}

impl Connections {
    pub(super) fn new(identity: &Identity, random: Random) -> Self {
        Connections {
            key: key(&identity.secret),
            version: identity.version,
            size: identity.size,
            random,
            now: Duration::ZERO,
            outage_time: identity.outage_time,
            routes: Routes::new(),
            table: BTreeMap::new(),
            next_id: 0,
            dials: LiteMap::new(),
            pending: VecDeque::new(),
            actions: VecDeque::new(),
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.now
    }

    pub(super) fn set_root_ip(&mut self, ip: IpAddr) {
        self.routes.set_root_ip(ip);
    }

    pub(super) fn set_ends(&mut self, id: ConnectionId, ends: Ends) {
        self.table.entry(id).and_modify(|connection| connection.ends = Some(ends));
    }

    /// The addresses of a connection's ends, if the driver has told them.
    pub(super) fn ends(&self, id: ConnectionId) -> Option<Ends> {
        self.table.get(&id)?.ends
    }

    pub(super) fn random(&mut self) -> [u8; 16] {
        (self.random)()
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub(super) fn end_rendezvous(&mut self) {
        self.actions.push_back(Action::EndRendezvous);
    }

    /// The role of each connection.
    pub(super) fn roles(&self) -> impl Iterator<Item = Role> {
        self.table.values().map(|connection| connection.role)
    }

    pub(super) fn poll_timeout(&self) -> Option<Duration> {
        let patience = if self.has_room() { HANDSHAKE_TIME } else { GRACE_TIME };
        let pending = self.pending.front().map(|(since, _)| since.saturating_add(patience));
        self.dials.values().filter_map(Dial::poll_timeout).chain(pending).min()
    }

    pub(super) fn handle_time(&mut self, now: Duration) -> Vec<Input> {
        self.now = now;
        while let Some(&(since, id)) = self.pending.front()
            && now >= since.saturating_add(HANDSHAKE_TIME)
        {
            self.close(id);
        }
        let due = self.dials.iter().filter(|(_, it)| it.poll_timeout().is_some_and(|at| at <= now));
        let mut inputs = Vec::new();
        for id in Vec::from_iter(due.map(|(id, _)| *id)) {
            if self.is_paused(id) {
                self.attempt(id);
            } else {
                inputs.extend(self.fail_attempt(id, DialError::Other(ErrorKind::TimedOut.into())));
            }
        }
        inputs
    }

    fn add(&mut self, role: Role) -> ConnectionId {
        let id = self.next_id;
        self.next_id += 1;
        let session = Session::new(role != Role::Pending, self.version, self.random());
        self.table.insert(id, Connection { session, role, ends: None, queued: Vec::new() });
        id
    }

    /// Whether another connection may be accepted now.
    pub(super) fn has_room(&self) -> bool {
        self.pending.len() < most_pending(self.size) || self.evictable().is_some()
    }

    pub(super) fn accept(&mut self) -> ConnectionId {
        if self.pending.len() >= most_pending(self.size) {
            self.evict();
        }
        let id = self.add(Role::Pending);
        self.pending.push_back((self.now, id));
        id
    }

    /// The oldest pending connection that may be closed to make room.
    fn evictable(&self) -> Option<ConnectionId> {
        self.pending.iter().find_map(|&(since, id)| {
            let is_greeted = self.table.get(&id)?.session.is_greeted();
            may_evict(is_greeted, self.now.saturating_sub(since)).then_some(id)
        })
    }

    /// Closes a pending connection to free its descriptor, and says whether there was one to close.
    pub(super) fn evict(&mut self) -> bool {
        self.evictable().map(|id| self.close(id)).is_some()
    }

    /// Lets a connection that has proved itself stay, however long it waits to be admitted.
    pub(super) fn keep(&mut self, id: ConnectionId) {
        self.pending.retain(|(_, pending)| *pending != id);
    }

    fn remove(&mut self, id: ConnectionId) -> Option<Connection> {
        self.keep(id);
        self.table.remove(&id)
    }

    pub(super) fn dial(&mut self, role: Role, callee: Callee) -> ConnectionId {
        self.redial(role, callee, false)
    }

    /// Dials in place of a connection that has ended. If that one `has_timed_out`, the time that
    /// the kernel took to report it counts towards the outage time.
    pub(super) fn redial(
        &mut self,
        role: Role,
        callee: Callee,
        has_timed_out: bool,
    ) -> ConnectionId {
        let id = self.add(role);
        let dial = Dial::new(callee, &self.routes, self.now, self.outage_time, has_timed_out);
        self.dials.insert(id, dial);
        self.attempt(id);
        id
    }

    fn attempt(&mut self, id: ConnectionId) {
        let Some(dial) = self.dials.get_mut(&id) else { return };
        self.actions.push_back(Action::Dial(id, dial.attempt(self.now)));
        self.emit(id);
    }

    pub(super) fn handle_connected(&mut self, id: ConnectionId) -> Option<Input> {
        self.dials.entry(id).and_modify(Dial::handle_connected);
        Some(Input { id, role: self.table.get(&id)?.role, update: Update::Connected })
    }

    fn fail_attempt(&mut self, id: ConnectionId, error: DialError) -> Option<Input> {
        let nonce = self.random();
        let (dial, connection) = (self.dials.get_mut(&id)?, self.table.get_mut(&id)?);
        let role = connection.role;
        let error = match dial.fail(error, self.now, longest_pause(self.size)) {
            Ok(error) => error,
            Err(error) => {
                self.close(id);
                return Some(Input { id, role, update: Update::Ended(End::GivenUp(error)) });
            }
        };
        if let Role::Outgoing(rank) = role
            && dial.take_warning(self.now)
        {
            tracing::warn!("still trying to reach the job's rank {rank} at {error}");
        }
        connection.session = Session::new(true, self.version, nonce);
        self.actions.push_back(Action::Close(id));
        Some(Input { id, role, update: Update::Retry(error) })
    }

    /// Takes the end of a socket. With no error, the peer has closed it gracefully.
    pub(super) fn handle_close(
        &mut self,
        id: ConnectionId,
        error: Option<io::Error>,
    ) -> Option<Input> {
        let Some(dial) = self.dials.get_mut(&id) else {
            let role = self.remove(id)?.role;
            let update = Update::Ended(error.map_or(End::Closed, End::Broken));
            return (role != Role::Pending).then_some(Input { id, role, update });
        };
        if dial.is_paused() {
            return None;
        }
        let error = dial.classify(error);
        self.fail_attempt(id, error)
    }

    /// The most that the driver may read from a connection at once.
    pub(super) fn read_limit(&self, id: ConnectionId) -> usize {
        self.table.get(&id).map_or(0, |connection| connection.session.read_limit())
    }

    /// Takes bytes that were read. The caller must then `poll` the connection until it gives nothing.
    pub(super) fn handle_bytes(&mut self, id: ConnectionId, bytes: &[u8]) {
        // The socket of an attempt that has failed may have had more to read.
        if !self.is_paused(id)
            && let Some(connection) = self.table.get_mut(&id)
        {
            connection.session.handle_bytes(bytes);
        }
    }

    fn is_paused(&self, id: ConnectionId) -> bool {
        self.dials.get(&id).is_some_and(Dial::is_paused)
    }

    pub(super) fn poll(&mut self, id: ConnectionId) -> Option<Input> {
        let connection = self.table.get_mut(&id)?;
        let role = connection.role;
        let max_bytes = FRAME_BYTES + PEER_INFO_BYTES * self.size as usize;
        let received = connection.session.poll(&self.key, max_bytes).transpose();
        self.emit(id);
        let update = match received? {
            Ok(Received::Intro(intro)) => Update::Intro(intro),
            Ok(Received::Unproven(intro)) => {
                self.close(id);
                Update::Unproven(intro)
            }
            Ok(Received::Greeting) => Update::Greeted,
            Ok(Received::Admitted) => {
                if let Some(dial) = self.dials.remove(&id) {
                    dial.finish(&mut self.routes);
                }
                Update::Opened
            }
            Ok(Received::Message(message)) => Update::Message(message),
            Err(refusal) if self.dials.contains_key(&id) => {
                return self.fail_attempt(id, DialError::Handshake(refusal));
            }
            Err(refusal) => {
                tracing::debug!("closing a control connection: {refusal}");
                self.close(id);
                match role {
                    Role::Pending => Update::Refused(refusal),
                    _ => Update::Ended(End::Broken(io::Error::other(refusal))),
                }
            }
        };
        Some(Input { id, role, update })
    }

    pub(super) fn introduce(&mut self, id: ConnectionId, intro: &Intro) {
        if let Some(connection) = self.table.get_mut(&id) {
            connection.session.introduce(&self.key, intro);
            self.emit(id);
        }
    }

    /// Completes the handshake of a pending connection, and says whether it still existed.
    pub(super) fn admit(&mut self, id: ConnectionId, role: Role) -> bool {
        let Some(connection) = self.table.get_mut(&id) else { return false };
        connection.role = role;
        connection.session.admit(&self.key);
        self.keep(id);
        self.emit(id);
        true
    }

    /// Sends a message now, or as soon as the connection is open.
    pub(super) fn send(&mut self, id: ConnectionId, message: &Message) {
        self.send_frame(id, &frame(message));
    }

    pub(super) fn send_frame(&mut self, id: ConnectionId, frame: &[u8]) {
        if let Some(connection) = self.table.get_mut(&id) {
            connection.queued.extend(frame);
            self.emit(id);
        }
    }

    /// Passes what a connection has to write on to the driver.
    fn emit(&mut self, id: ConnectionId) {
        let is_paused = self.is_paused(id);
        let Some(connection) = self.table.get_mut(&id).filter(|_| !is_paused) else { return };
        let mut bytes = connection.session.take_output();
        if connection.session.is_open() {
            bytes.append(&mut connection.queued);
        }
        if !bytes.is_empty() {
            self.actions.push_back(Action::Write(id, bytes));
        }
    }

    /// Closes every connection whose role passes the test.
    pub(super) fn close_where(&mut self, test: impl Fn(Role) -> bool) {
        let matching = self.table.iter().filter(|(_, it)| test(it.role));
        for id in Vec::from_iter(matching.map(|(id, _)| *id)) {
            self.close(id);
        }
    }

    pub(super) fn close(&mut self, id: ConnectionId) {
        self.dials.remove(&id);
        if self.remove(id).is_some() {
            self.actions.push_back(Action::Close(id));
        }
    }

    /// Forgets an open connection whose socket goes to another owner.
    pub(super) fn release(&mut self, id: ConnectionId) {
        self.table.remove(&id);
    }
}
