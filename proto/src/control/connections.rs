//! The control plane's connections: accepts and dials them, runs their handshakes, and dials again
//! until a host has been out of reach for [`SILENCE`].
//!
//! Each connection has a *role*, which belongs to the caller and comes back with all news of it.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use super::message::{Intro, Message};
use super::net::{EARLIEST_TIMEOUT, SILENCE};
use super::session::{Key, Received, Refusal, Session, frame, key};
use crate::limits::control::{FRAME_BYTES, PEER_INFO_BYTES};

/// How long a connection may stay without saying who it is.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// How many connections may stay that have not even greeted.
const SILENT_STRANGERS: usize = 16;
/// A member that was stopped in mid-handshake is dropped as a stranger. So an acceptor must hang up
/// this many times before that counts as a refusal.
const HANG_UPS: u8 = 5;
/// The kernel sends its SYNs ever more rarely, so an attempt to connect is replaced after this long.
const ATTEMPT_TIME: Duration = Duration::from_secs(5);
/// The time of the attempt that starts when [`SILENCE`] is over.
const LAST_ATTEMPT_TIME: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(1);

/// The longest pause between two attempts. It grows with the job, all of whose ranks may be dialling
/// one port.
pub(super) fn longest_pause(size: u32) -> Duration {
    Duration::from_millis(100) + Duration::from_micros(50) * size
}

/// Names a connection. One that is dialled keeps its number through all its attempts.
pub type ConnectionId = usize;

/// Gives bytes that nobody can predict.
pub type Random = Box<dyn FnMut() -> [u8; 16] + Send>;

/// Where a connection is dialled to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// The rendezvous address, which is dialled for as long as the caller likes.
    Root,
    /// A parent in the rendezvous. Such a connection cannot be replaced, so the kernel must hold on
    /// to it through an outage.
    Parent(SocketAddr),
    /// A member of the job. The kernel should report an outage early, so that dialling can resume.
    Member(SocketAddr),
}

/// What the control plane asks of its driver.
#[derive(Debug)]
pub enum Action {
    /// Start to connect.
    Dial(ConnectionId, Target),
    /// Write these bytes, after any earlier ones. While some have yet to reach the kernel, the end
    /// of this process must reset the connection, and not close it in order.
    Write(ConnectionId, Vec<u8>),
    /// Write what can be written at once, and close.
    Close(ConnectionId),
    /// Stop listening at the rendezvous address, so that another job may use it.
    EndRendezvous,
}

/// News of a connection that has a role.
pub(super) enum News {
    /// The dialler must now `introduce` itself.
    Greeted,
    /// The acceptor has proved itself.
    Opened,
    Message(Message),
    /// An attempt to dial has failed, and another follows unless the connection is closed.
    Setback(Setback),
    /// The connection no longer exists.
    Ended(End),
}

/// News of an accepted connection that has no role yet.
pub(super) enum Visit {
    /// It knows the secret, and must be admitted or closed.
    Intro(Intro),
    /// It has been refused for its secret. This is what it claimed to be.
    Unproven(Intro),
    /// It has been refused for something else.
    Refused(Refusal),
}

pub(super) enum Heard<Role> {
    Member(ConnectionId, Role, News),
    Stranger(ConnectionId, Visit),
}

pub(super) enum Setback {
    /// Nothing listens there, or a firewall says so.
    Refused(io::Error),
    /// What listens there has failed the handshake.
    Handshake(Refusal),
    /// This host lacks descriptors or memory.
    Shortage(io::Error),
    Other(io::Error),
}

impl std::fmt::Display for Setback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Setback::Handshake(refusal) => refusal.fmt(f),
            Setback::Refused(error) | Setback::Shortage(error) | Setback::Other(error) => {
                error.fmt(f)
            }
        }
    }
}

pub(super) enum End {
    /// The peer has closed it in order, and all that it had written has been read.
    Closed,
    /// It was reset, has timed out, or has carried something that is no message.
    Broken(io::Error),
    /// No attempt to dial has succeeded in [`SILENCE`]. This was the fate of the last.
    GivenUp(Setback),
}

/// Whether a socket call failed for want of something on this host, whatever the peer's state.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

pub(super) struct Connections<Role> {
    key: Key,
    version: u32,
    size: u32,
    random: Random,
    now: Duration,
    table: BTreeMap<ConnectionId, Connection<Role>>,
    next_id: ConnectionId,
    /// Dialled connections that are not open yet.
    dials: BTreeMap<ConnectionId, Dial>,
    /// Accepted connections with their deadlines, oldest first.
    strangers: VecDeque<(Duration, ConnectionId)>,
    actions: VecDeque<Action>,
}

struct Connection<Role> {
    session: Session,
    /// `None` for a stranger.
    role: Option<Role>,
    /// Frames that wait for the handshake.
    queued: Vec<u8>,
}

struct Dial {
    target: Target,
    stage: Stage,
    /// When the target will have been out of reach for [`SILENCE`].
    limit: Duration,
    is_last_attempt: bool,
    pause: Duration,
    hang_ups: u8,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    PausedUntil(Duration),
    ConnectingUntil(Duration),
    /// Its host has answered. A process that is stopped may take any time over the handshake.
    Connected,
}

impl Stage {
    fn due(self) -> Option<Duration> {
        match self {
            Stage::PausedUntil(at) | Stage::ConnectingUntil(at) => Some(at),
            Stage::Connected => None,
        }
    }
}

impl<Role: Copy> Connections<Role> {
    pub(super) fn new(secret: &[u8], version: u32, size: u32, random: Random) -> Self {
        Connections {
            key: key(secret),
            version,
            size,
            random,
            now: Duration::ZERO,
            table: BTreeMap::new(),
            next_id: 0,
            dials: BTreeMap::new(),
            strangers: VecDeque::new(),
            actions: VecDeque::new(),
        }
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

    /// Every connection with its role, which a stranger lacks.
    pub(super) fn roles(&self) -> impl Iterator<Item = (ConnectionId, Option<Role>)> {
        self.table.iter().map(|(id, connection)| (*id, connection.role))
    }

    pub(super) fn poll_timeout(&self) -> Option<Duration> {
        let stranger = self.strangers.front().map(|(deadline, _)| *deadline);
        self.dials.values().filter_map(|dial| dial.stage.due()).chain(stranger).min()
    }

    pub(super) fn handle_time(&mut self, now: Duration) -> Vec<Heard<Role>> {
        self.now = now;
        while let Some(&(deadline, id)) = self.strangers.front() {
            match self.table.get(&id).map(|connection| connection.role) {
                Some(None) if deadline > now => break,
                Some(None) => self.close(id),
                _ => {}
            }
            self.strangers.pop_front();
        }
        let due = self.dials.iter().filter(|(_, it)| it.stage.due().is_some_and(|at| at <= now));
        let mut heard = Vec::new();
        for (id, stage) in Vec::from_iter(due.map(|(id, dial)| (*id, dial.stage))) {
            match stage {
                Stage::PausedUntil(_) => self.attempt(id),
                _ => {
                    heard.extend(self.fail_attempt(id, Setback::Other(ErrorKind::TimedOut.into())))
                }
            }
        }
        heard
    }

    fn add(&mut self, role: Option<Role>) -> ConnectionId {
        let id = self.next_id;
        self.next_id += 1;
        let session = Session::new(role.is_some(), self.version, self.random());
        self.table.insert(id, Connection { session, role, queued: Vec::new() });
        id
    }

    pub(super) fn accept(&mut self) -> ConnectionId {
        if self.silent_strangers().nth(SILENT_STRANGERS - 1).is_some() {
            self.evict_stranger();
        }
        let id = self.add(None);
        self.strangers.push_back((self.now.saturating_add(HANDSHAKE_TIME), id));
        id
    }

    fn silent_strangers(&self) -> impl Iterator<Item = ConnectionId> {
        let is_silent = |id: &_| self.table.get(id).is_some_and(|it| !it.session.is_greeted());
        self.strangers.iter().map(|(_, id)| *id).filter(is_silent)
    }

    /// Closes the oldest connection that has not greeted, and says whether there was one.
    pub(super) fn evict_stranger(&mut self) -> bool {
        let oldest = self.silent_strangers().next();
        oldest.map(|id| self.close(id)).is_some()
    }

    pub(super) fn dial(&mut self, role: Role, target: Target) -> ConnectionId {
        self.dial_after(role, target, None)
    }

    /// Dials in place of a connection that has ended, whose outage counts towards [`SILENCE`].
    pub(super) fn dial_after(
        &mut self,
        role: Role,
        target: Target,
        end: Option<&End>,
    ) -> ConnectionId {
        let id = self.add(Some(role));
        let has_timed_out =
            matches!(end, Some(End::Broken(it)) if it.kind() == ErrorKind::TimedOut);
        let dial = Dial {
            target,
            stage: Stage::PausedUntil(self.now),
            limit: limit(target, self.now, has_timed_out),
            is_last_attempt: false,
            pause: FIRST_PAUSE,
            hang_ups: 0,
        };
        self.dials.insert(id, dial);
        self.attempt(id);
        id
    }

    fn attempt(&mut self, id: ConnectionId) {
        let Some(dial) = self.dials.get_mut(&id) else { return };
        dial.is_last_attempt = self.now >= dial.limit;
        dial.stage = Stage::ConnectingUntil(match dial.is_last_attempt {
            true => self.now.saturating_add(LAST_ATTEMPT_TIME),
            false => self.now.saturating_add(ATTEMPT_TIME).min(dial.limit),
        });
        self.actions.push_back(Action::Dial(id, dial.target));
        self.emit(id);
    }

    /// Gives the connection's role.
    pub(super) fn handle_connected(&mut self, id: ConnectionId) -> Option<Role> {
        let is_connecting = |dial: &&mut Dial| matches!(dial.stage, Stage::ConnectingUntil(_));
        if let Some(dial) = self.dials.get_mut(&id).filter(is_connecting) {
            dial.stage = Stage::Connected;
        }
        self.table.get(&id)?.role
    }

    fn fail_attempt(&mut self, id: ConnectionId, setback: Setback) -> Option<Heard<Role>> {
        let nonce = self.random();
        let (dial, connection) = (self.dials.get_mut(&id)?, self.table.get_mut(&id)?);
        let role = connection.role?;
        let is_new_outage = dial.stage == Stage::Connected
            && matches!(&setback, Setback::Other(it) if it.kind() == ErrorKind::TimedOut);
        if is_new_outage || matches!(setback, Setback::Shortage(_)) {
            dial.limit = limit(dial.target, self.now, is_new_outage);
        } else if dial.is_last_attempt {
            self.close(id);
            return Some(Heard::Member(id, role, News::Ended(End::GivenUp(setback))));
        }
        connection.session = Session::new(true, self.version, nonce);
        dial.stage = Stage::PausedUntil(self.now.saturating_add(dial.pause).min(dial.limit));
        dial.pause = longest_pause(self.size).min(dial.pause + dial.pause / 2);
        self.actions.push_back(Action::Close(id));
        Some(Heard::Member(id, role, News::Setback(setback)))
    }

    /// Takes the end of a socket, which with no error was in order.
    pub(super) fn handle_close(
        &mut self,
        id: ConnectionId,
        error: Option<io::Error>,
    ) -> Option<Heard<Role>> {
        let Some(dial) = self.dials.get_mut(&id) else {
            let role = self.table.remove(&id)?.role?;
            return Some(Heard::Member(
                id,
                role,
                News::Ended(error.map_or(End::Closed, End::Broken)),
            ));
        };
        if matches!(dial.stage, Stage::PausedUntil(_)) {
            return None;
        }
        let hung_up = || io::Error::new(ErrorKind::ConnectionReset, "it closed the connection");
        let error = error.unwrap_or_else(hung_up);
        let setback = match error.kind() {
            _ if is_shortage(&error) => Setback::Shortage(error),
            ErrorKind::ConnectionRefused => Setback::Refused(error),
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                dial.hang_ups = dial.hang_ups.saturating_add(1);
                if dial.hang_ups > HANG_UPS {
                    Setback::Refused(error)
                } else {
                    Setback::Other(error)
                }
            }
            _ => Setback::Other(error),
        };
        self.fail_attempt(id, setback)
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
        self.dials.get(&id).is_some_and(|dial| matches!(dial.stage, Stage::PausedUntil(_)))
    }

    pub(super) fn poll(&mut self, id: ConnectionId) -> Option<Heard<Role>> {
        let connection = self.table.get_mut(&id)?;
        let role = connection.role;
        let max_bytes = FRAME_BYTES + PEER_INFO_BYTES * self.size as usize;
        let received = connection.session.poll(&self.key, max_bytes).transpose();
        self.emit(id);
        let news = match received? {
            Ok(Received::Intro(intro)) => return Some(Heard::Stranger(id, Visit::Intro(intro))),
            Ok(Received::Unproven(intro)) => {
                self.close(id);
                return Some(Heard::Stranger(id, Visit::Unproven(intro)));
            }
            Ok(Received::Greeting) => News::Greeted,
            Ok(Received::Admitted) => {
                self.dials.remove(&id);
                News::Opened
            }
            Ok(Received::Message(message)) => News::Message(message),
            Err(refusal) if self.dials.contains_key(&id) => {
                return self.fail_attempt(id, Setback::Handshake(refusal));
            }
            Err(refusal) => {
                tracing::debug!("closing a control connection: {refusal}");
                self.close(id);
                if role.is_none() {
                    return Some(Heard::Stranger(id, Visit::Refused(refusal)));
                }
                News::Ended(End::Broken(io::Error::other(refusal)))
            }
        };
        Some(Heard::Member(id, role?, news))
    }

    pub(super) fn introduce(&mut self, id: ConnectionId, intro: &Intro) {
        if let Some(connection) = self.table.get_mut(&id) {
            connection.session.introduce(&self.key, intro);
            self.emit(id);
        }
    }

    /// Completes a stranger's handshake, and says whether it was still there.
    pub(super) fn admit(&mut self, id: ConnectionId, role: Role) -> bool {
        let Some(connection) = self.table.get_mut(&id) else { return false };
        connection.role = Some(role);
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
        let mut bytes = std::mem::take(&mut connection.session.output);
        if connection.session.is_open() {
            bytes.append(&mut connection.queued);
        }
        if !bytes.is_empty() {
            self.actions.push_back(Action::Write(id, bytes));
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
        _ if has_timed_out => now.saturating_add(SILENCE - EARLIEST_TIMEOUT),
        _ => now.saturating_add(SILENCE),
    }
}
