//! The control plane's connections: accepts and dials them, runs their handshakes, and dials again
//! until a host has been out of reach for [`OUTAGE_TIME`].
//!
//! Each connection has a *role*, which says what it is for and comes back with every update about
//! it. An accepted connection is *pending* until the caller admits it to a role.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::interface::{Action, ConnectionId, Handle, Identity, Random, Target};
use super::message::{Intro, Message};
use super::net::{EARLIEST_TIMEOUT, OUTAGE_TIME};
use super::session::{Key, Received, Refusal, Session, frame, key};
use crate::limits::control::{FRAME_BYTES, PEER_INFO_BYTES};
use crate::{JobId, Lane};

/// How long an accepted connection may stay pending.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The most pending connections that have not sent a greeting. The oldest is closed first.
const MAX_SILENT: usize = 16;
/// An acceptor closes the connection of a member that was stopped in mid-handshake, as it would any
/// that stays pending. So a dialler takes this many such closes before it counts one as a refusal.
const MAX_RESETS: u8 = 5;
/// The kernel sends its SYNs ever more rarely, so an attempt to connect is replaced after this long.
const ATTEMPT_TIME: Duration = Duration::from_secs(5);
/// The time of the attempt that starts when [`OUTAGE_TIME`] is over.
const LAST_ATTEMPT_TIME: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(1);

/// The longest pause between two attempts. It grows with the job, all of whose ranks may be dialling
/// one port.
pub(super) fn longest_pause(size: u32) -> Duration {
    Duration::from_millis(100) + Duration::from_micros(50) * size
}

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
    /// For the TCP link to this member.
    Stream(Member, Lane),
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

/// Why an attempt to dial has failed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) enum DialError {
    /// Nothing listens there, or a firewall says so.
    Refused(io::Error),
    /// What listens there has failed the handshake.
    Handshake(Refusal),
    /// This host lacks descriptors or memory.
    Shortage(io::Error),
    Other(io::Error),
}

/// How a connection has ended.
pub(super) enum End {
    /// The peer has closed it in order, and all that it had written has been read.
    Closed,
    /// It was reset, has timed out, or has carried something that is not a message.
    Broken(io::Error),
    /// No attempt to dial has succeeded in [`OUTAGE_TIME`]. This is why the last one failed.
    GivenUp(DialError),
}

impl End {
    pub(super) fn is_timeout(&self) -> bool {
        matches!(self, End::Broken(error) if error.kind() == ErrorKind::TimedOut)
    }
}

/// Whether a socket call failed for want of something on this host, whatever the peer's state.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

pub(super) struct Connections {
    key: Key,
    version: u32,
    size: u32,
    random: Random,
    now: Duration,
    /// Rank 0's address as this process reaches it.
    root_ip: IpAddr,
    table: BTreeMap<ConnectionId, Connection>,
    next_id: ConnectionId,
    /// Dialled connections that are not open yet.
    dials: BTreeMap<ConnectionId, Dial>,
    /// Accepted connections with their deadlines, oldest first.
    pending: VecDeque<(Duration, ConnectionId)>,
    actions: VecDeque<Action>,
}

struct Connection {
    session: Session,
    role: Role,
    /// Frames that wait for the handshake.
    queued: Vec<u8>,
}

struct Dial {
    target: Target,
    stage: Stage,
    /// When the pause or the attempt to connect ends.
    until: Duration,
    /// When the target will have been out of reach for [`OUTAGE_TIME`].
    limit: Duration,
    is_last_attempt: bool,
    pause: Duration,
    resets: u8,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Paused,
    Connecting,
    /// Its host has answered. A process that is stopped may take any time over the handshake.
    Connected,
}

impl Connections {
    pub(super) fn new(identity: &Identity, random: Random) -> Self {
        Connections {
            key: key(&identity.secret),
            version: identity.version,
            size: identity.size,
            random,
            now: Duration::ZERO,
            root_ip: Ipv4Addr::LOCALHOST.into(),
            table: BTreeMap::new(),
            next_id: 0,
            dials: BTreeMap::new(),
            pending: VecDeque::new(),
            actions: VecDeque::new(),
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.now
    }

    pub(super) fn set_root_ip(&mut self, ip: IpAddr) {
        self.root_ip = ip;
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
        let pending = self.pending.front().map(|(deadline, _)| *deadline);
        let dials = self.dials.values().filter(|dial| dial.stage != Stage::Connected);
        dials.map(|dial| dial.until).chain(pending).min()
    }

    pub(super) fn handle_time(&mut self, now: Duration) -> Vec<Input> {
        self.now = now;
        while let Some(&(deadline, id)) = self.pending.front() {
            match self.table.get(&id).map(|connection| connection.role) {
                Some(Role::Pending) if deadline > now => break,
                Some(Role::Pending) => self.close(id),
                _ => {}
            }
            self.pending.pop_front();
        }
        let due =
            self.dials.iter().filter(|(_, it)| it.stage != Stage::Connected && it.until <= now);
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
        self.table.insert(id, Connection { session, role, queued: Vec::new() });
        id
    }

    pub(super) fn accept(&mut self) -> ConnectionId {
        if self.silent().nth(MAX_SILENT - 1).is_some() {
            self.evict_silent();
        }
        let id = self.add(Role::Pending);
        self.pending.push_back((self.now.saturating_add(HANDSHAKE_TIME), id));
        id
    }

    fn silent(&self) -> impl Iterator<Item = ConnectionId> {
        let is_silent = |id: &_| self.table.get(id).is_some_and(|it| !it.session.is_greeted());
        self.pending.iter().map(|(_, id)| *id).filter(is_silent)
    }

    /// Closes the oldest connection that has not greeted, and says whether there was one.
    pub(super) fn evict_silent(&mut self) -> bool {
        let oldest = self.silent().next();
        oldest.map(|id| self.close(id)).is_some()
    }

    pub(super) fn dial(&mut self, role: Role, target: Target) -> ConnectionId {
        self.redial(role, target, false)
    }

    /// Dials in place of a connection that has ended. If that one `has_timed_out`, the time that
    /// the kernel took to report it counts towards [`OUTAGE_TIME`].
    pub(super) fn redial(
        &mut self,
        role: Role,
        mut target: Target,
        has_timed_out: bool,
    ) -> ConnectionId {
        // A wildcard address stands for rank 0's host.
        if let Target::Parent(addr) | Target::Member(addr) = &mut target
            && addr.ip().is_unspecified()
        {
            *addr = SocketAddr::new(self.root_ip, addr.port());
        }
        let id = self.add(role);
        let dial = Dial {
            target,
            stage: Stage::Paused,
            until: self.now,
            limit: limit(target, self.now, has_timed_out),
            is_last_attempt: false,
            pause: FIRST_PAUSE,
            resets: 0,
        };
        self.dials.insert(id, dial);
        self.attempt(id);
        id
    }

    fn attempt(&mut self, id: ConnectionId) {
        let Some(dial) = self.dials.get_mut(&id) else { return };
        dial.is_last_attempt = self.now >= dial.limit;
        dial.stage = Stage::Connecting;
        dial.until = match dial.is_last_attempt {
            true => self.now.saturating_add(LAST_ATTEMPT_TIME),
            false => self.now.saturating_add(ATTEMPT_TIME).min(dial.limit),
        };
        self.actions.push_back(Action::Dial(id, dial.target));
        self.emit(id);
    }

    pub(super) fn handle_connected(&mut self, id: ConnectionId) -> Option<Input> {
        if let Some(dial) = self.dials.get_mut(&id).filter(|dial| dial.stage == Stage::Connecting) {
            dial.stage = Stage::Connected;
        }
        Some(Input { id, role: self.table.get(&id)?.role, update: Update::Connected })
    }

    fn fail_attempt(&mut self, id: ConnectionId, error: DialError) -> Option<Input> {
        let nonce = self.random();
        let (dial, connection) = (self.dials.get_mut(&id)?, self.table.get_mut(&id)?);
        let role = connection.role;
        let is_new_outage = dial.stage == Stage::Connected
            && matches!(&error, DialError::Other(it) if it.kind() == ErrorKind::TimedOut);
        if is_new_outage || matches!(error, DialError::Shortage(_)) {
            dial.limit = limit(dial.target, self.now, is_new_outage);
        } else if dial.is_last_attempt {
            self.close(id);
            return Some(Input { id, role, update: Update::Ended(End::GivenUp(error)) });
        }
        connection.session = Session::new(true, self.version, nonce);
        dial.stage = Stage::Paused;
        dial.until = self.now.saturating_add(dial.pause).min(dial.limit);
        dial.pause = longest_pause(self.size).min(dial.pause + dial.pause / 2);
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
            let role = self.table.remove(&id)?.role;
            let update = Update::Ended(error.map_or(End::Closed, End::Broken));
            return (role != Role::Pending).then_some(Input { id, role, update });
        };
        if dial.stage == Stage::Paused {
            return None;
        }
        let hung_up = || io::Error::new(ErrorKind::ConnectionReset, "it closed the connection");
        let error = error.unwrap_or_else(hung_up);
        let is_reset = matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe);
        dial.resets = dial.resets.saturating_add(is_reset.into());
        let error = match error.kind() {
            _ if is_shortage(&error) => DialError::Shortage(error),
            ErrorKind::ConnectionRefused => DialError::Refused(error),
            _ if is_reset && dial.resets > MAX_RESETS => DialError::Refused(error),
            _ => DialError::Other(error),
        };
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
        self.dials.get(&id).is_some_and(|dial| dial.stage == Stage::Paused)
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
                self.dials.remove(&id);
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
        if self.table.remove(&id).is_some() {
            self.actions.push_back(Action::Close(id));
        }
    }

    /// Forgets an open connection whose socket goes to another owner.
    pub(super) fn release(&mut self, id: ConnectionId) {
        self.table.remove(&id);
    }
}

/// When to make the last attempt. If a connection has just timed out, the outage began earlier.
fn limit(target: Target, now: Duration, has_timed_out: bool) -> Duration {
    match target {
        Target::Root => Duration::MAX,
        _ if has_timed_out => now.saturating_add(OUTAGE_TIME - EARLIEST_TIMEOUT),
        _ => now.saturating_add(OUTAGE_TIME),
    }
}
