//! Makes, authenticates and ends the control plane's connections.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use super::election::Reply;
use super::message::{Intro, Message, Purpose, frame};
use super::plane::Role;
use super::session::{Received, Refusal, Session};
use super::{Action, ConnectionId, Control, Departure, Identity};
use crate::Error;

/// How long a connection may stay without saying who it is.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// How many connections may stay that have not even greeted.
const SILENT_STRANGERS: usize = 16;
/// A member may be dropped as a stranger if it was stopped in mid-handshake, so it dials again.
const REDIALS: u8 = 5;

pub(super) struct Connection {
    session: Session,
    pub(super) role: Role,
    /// Where we dialled it, if we did and it leads to a member.
    dialled: Option<SocketAddr>,
    redials: u8,
    /// Frames that wait for the handshake.
    queued: Vec<u8>,
}

impl Connection {
    pub(super) fn is_open(&self) -> bool {
        self.session.is_open()
    }
}

/// Whether a socket call failed for want of something on this host, whatever the peer's state.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

impl Control {
    /// Takes a new connection from either listener. The driver must read from it before it accepts
    /// the next, or a member may be taken for a silent stranger.
    pub fn handle_accept(&mut self) -> ConnectionId {
        if self.silent_strangers().nth(SILENT_STRANGERS - 1).is_some() {
            self.evict_stranger();
        }
        let id = self.add(Role::Stranger, None);
        self.strangers.push_back((self.now.saturating_add(HANDSHAKE_TIME), id));
        id
    }

    fn silent_strangers(&self) -> impl Iterator<Item = ConnectionId> {
        let is_silent =
            |id: &_| self.connections.get(id).is_some_and(|it| !it.session.is_greeted());
        self.strangers.iter().map(|(_, id)| *id).filter(is_silent)
    }

    /// Closes the oldest connection that has not greeted, and says whether there was one.
    fn evict_stranger(&mut self) -> bool {
        let oldest = self.silent_strangers().next();
        oldest.map(|id| self.close(id)).is_some()
    }

    /// Takes the failure to accept a connection. The driver tries again a moment later.
    pub fn handle_accept_error(&mut self, error: io::Error) {
        let is_passing = |role| matches!(role, Role::Stranger | Role::Member(_, Purpose::Poll));
        let is_moving_on = |role| role == Role::Joining && self.identity.rank == 0;
        let frees_soon =
            self.connections.values().any(|it| is_passing(it.role) || is_moving_on(it.role));
        if is_shortage(&error) && !self.evict_stranger() && !frees_soon {
            self.fail_locally(Error::system("accept a connection", error));
        }
    }

    pub(super) fn expire_strangers(&mut self) {
        while let Some(&(deadline, id)) = self.strangers.front() {
            match self.connections.get(&id).map(|connection| connection.role) {
                Some(Role::Stranger) if deadline > self.now => break,
                Some(Role::Stranger) => self.close(id),
                _ => {}
            }
            self.strangers.pop_front();
        }
    }

    /// The most that the driver may read from a connection at once.
    pub fn read_limit(&self, id: ConnectionId) -> usize {
        self.connections.get(&id).map_or(0, |connection| connection.session.read_limit())
    }

    /// Takes bytes that were read.
    pub fn handle_bytes(&mut self, id: ConnectionId, bytes: &[u8]) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.session.handle_bytes(bytes);
        while let Some(connection) = self.connections.get_mut(&id) {
            let role = connection.role;
            match connection.session.poll(&self.key, self.max_frame_bytes) {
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
    pub fn handle_close(&mut self, id: ConnectionId, error: Option<io::Error>) {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
        let Some(connection) = self.connections.remove(&id) else { return };
        let (peer, purpose) = match (connection.role, error.as_ref().is_some_and(is_shortage)) {
            (Role::Stranger | Role::Former, _) => return,
            (Role::Member(_, Purpose::Poll), true) => return self.poll_ended(id, Reply::Lost),
            (_, true) => {
                let error = error.map(|error| Error::system("connect to a peer", error));
                return error.into_iter().for_each(|error| self.fail_locally(error));
            }
            (Role::Joining, _) => return self.joining_closed(error.as_ref()),
            (Role::Member(peer, purpose), _) => (peer, purpose),
        };
        let how = match error {
            Some(error) if error.kind() == ConnectionRefused => Departure::Refused,
            Some(error) if !matches!(error.kind(), ConnectionReset | BrokenPipe) => {
                Departure::Unreachable(error.to_string())
            }
            _ if connection.is_open() && purpose == Purpose::Poll => {
                return self.poll_ended(id, Reply::Lost);
            }
            Some(_) if connection.is_open() => Departure::Reset,
            _ if connection.is_open() || connection.redials == REDIALS => Departure::Died,
            _ => return self.redial(id, connection),
        };
        if purpose == Purpose::Tree && self.rendezvous.is_some() {
            self.tree_broke(peer, connection.dialled, &how);
        }
        self.peer_ended(id, peer, how);
    }

    /// Either step may end an election, after which `peer` would name another rank.
    fn peer_ended(&mut self, id: ConnectionId, peer: u32, how: Departure) {
        let is_out_of_reach = matches!(how, Departure::Unreachable(_));
        let reply = if is_out_of_reach { Reply::Unreachable } else { Reply::Exited };
        self.depart(peer, how);
        self.poll_ended(id, reply);
    }

    fn redial(&mut self, id: ConnectionId, old: Connection) {
        let again = self.add(old.role, old.dialled);
        if let Some(new) = self.connections.get_mut(&again) {
            (new.redials, new.queued) = (old.redials + 1, old.queued);
        }
        self.routes.values_mut().filter(|route| **route == id).for_each(|route| *route = again);
        self.poll_redialled(id, again);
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

    pub(super) fn dial_member(&mut self, peer: u32, purpose: Purpose) -> Option<ConnectionId> {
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
        let mut successor = None;
        if let Intro::Member { job, .. } = intro {
            self.notice_job(job);
            successor = self.successor_of(job);
        }
        let Identity { rank: own, size, .. } = self.identity;
        let role = match intro {
            Intro::Join { .. } if self.is_gathering() => Role::Joining,
            Intro::Member { .. } if successor.is_some() => Role::Former,
            Intro::Member { job, rank, purpose }
                if Some(job) == self.job && rank < size && rank != own =>
            {
                Role::Member(rank, purpose)
            }
            _ => return self.close(id),
        };
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.role = role;
            connection.session.admit(&self.key);
        }
        match (intro, successor) {
            // A frame would be taken for data there.
            (Intro::Member { purpose: Purpose::Stream(_), .. }, Some(_)) => self.close(id),
            (_, Some(plan)) => self.send(id, &Message::Decided(plan)),
            (Intro::Member { .. }, None) => self.opened(id, role),
            (Intro::Join { rank, size, card, settings }, None) => {
                self.opened(id, role);
                self.handle_join(id, rank, size, card, &settings);
            }
        }
    }

    fn opened(&mut self, id: ConnectionId, role: Role) {
        self.emit(id);
        match role {
            Role::Member(peer, Purpose::Stream(lane)) => {
                self.connections.remove(&id);
                self.actions.push_back(Action::HandOver(id, peer, lane));
            }
            Role::Member(peer, purpose @ (Purpose::Tree | Purpose::Control)) => {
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
                self.peer_ended(id, peer, Departure::Refused);
            }
            _ => self.rendezvous_refused(role, refusal),
        }
    }
}
