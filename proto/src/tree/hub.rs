//! An aggregation node's sockets: takes groups as far as its slots last, links their children and their
//! parents, and lets go of them when they are over.

use std::collections::VecDeque;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::budget::{Capacity, slots_for};
use super::group::{Culprit, Group, Layout};
use super::message::{FailureKind, Hello, Intro, Message, TreeFailure};
use super::socket::Socket;
use super::uplink::Uplink;
use crate::control::net::{accept, prepare_listener};
use crate::control::pending::{HANDSHAKE_TIME, may_evict, most_pending};
use crate::control::{Address, Received, key};
use crate::error::During;
use crate::fork::Private;
use crate::limits::MAX_RANKS;
use crate::limits::tree::{MAX_CHILDREN, MAX_TREES};
use crate::transport::Transports;
use crate::{Error, Peer};

/// The data path of one group.
pub trait Worker {
    /// Whether a call is under way.
    fn is_in_call(&self) -> bool;

    /// Is told which children have left. That ends the group only if something more is needed from one.
    fn note_departures(&mut self, has_left: &dyn Fn(usize) -> bool);
}

/// What a hub needs for a new group.
pub struct Services<'a, W> {
    /// What the node has.
    pub capacity: Capacity,
    /// Opens the group's transports.
    pub open: &'a dyn Fn() -> Result<Transports, Error>,
    /// Makes its worker, once all its ranks have come.
    pub start: &'a dyn Fn(Layout, &Transports) -> Result<W, String>,
}

/// The part of an aggregation node that knows nothing of collectives.
pub struct Hub<W> {
    name: String,
    secret: Vec<u8>,
    listener: Private<mio::net::TcpListener>,
    parent: Option<Address>,
    /// Oldest first.
    pending: VecDeque<Pending>,
    served: Vec<Served<W>>,
    /// The listener is readable, but the process has no descriptor to accept with.
    is_full: bool,
}

struct Served<W> {
    /// Declared before the worker, so that transfers have stopped before its slots are freed.
    group: Group,
    worker: Option<W>,
}

/// An accepted connection that has not sent its intro yet.
struct Pending {
    socket: Socket,
    /// When it was accepted.
    since: Instant,
}

impl<W: Worker> Hub<W> {
    /// A node with no group.
    ///
    /// # Errors
    ///
    /// If the listener cannot be used.
    pub fn new(
        listener: TcpListener,
        parent: Option<Address>,
        secret: &[u8],
    ) -> Result<Self, Error> {
        let listener = prepare_listener(listener).during("listen for children")?;
        let listener = Private::adopt(mio::net::TcpListener::from_std(listener));
        let addr = listener.local_addr().during("listen for children")?;
        let host = match addr.ip().is_unspecified() {
            true => format!("{}:{}", crate::PeerInfo::new(None, Ok(0)).host, addr.port()),
            false => addr.to_string(),
        };
        let name = format!("aggregation node {host}");
        let (secret, pending) = (secret.to_vec(), VecDeque::new());
        Ok(Hub { name, secret, listener, parent, pending, served: Vec::new(), is_full: false })
    }

    /// Gives each group that has a worker a turn, and ends those for which that fails. Says whether any turn
    /// has made progress.
    pub fn run(
        &mut self,
        mut turn: impl FnMut(&mut W, &mut Transports) -> Result<bool, (Culprit, Error)>,
    ) -> bool {
        let mut has_moved = false;
        for at in (0..self.served.len()).rev() {
            let Served { group, worker: Some(worker) } = &mut self.served[at] else { continue };
            match turn(worker, group.transports_mut()) {
                Ok(moved) => has_moved |= moved,
                Err((culprit, error)) => self.fail(at, culprit, error),
            }
        }
        has_moved
    }

    /// Serves the sockets.
    pub fn poll(&mut self, services: &Services<'_, W>) {
        // The groups come first, so that one that has just ended does not turn the next away.
        (0..self.served.len()).rev().for_each(|at| self.poll_group(at, services));
        for pending in std::mem::take(&mut self.pending) {
            self.poll_pending(pending, services);
        }
        // A child has two sockets, and does not dial again if one is closed.
        let most = most_pending(2 * MAX_CHILDREN);
        self.is_full = loop {
            let is_evictable = |it: &Pending| may_evict(it.socket.is_greeted(), it.since.elapsed());
            let evictable = self.pending.iter().position(is_evictable);
            if self.pending.len() >= most && evictable.is_none() {
                break true;
            }
            match accept(&self.listener)
                .and_then(|stream| Socket::new(stream, key(&self.secret), None))
            {
                Ok(socket) => {
                    self.poll_pending(Pending { socket, since: Instant::now() }, services)
                }
                Err(error) => break error.kind() != std::io::ErrorKind::WouldBlock,
            }
            if let Some(oldest) = evictable.filter(|_| self.pending.len() > most) {
                self.pending.remove(oldest);
            }
        };
    }

    fn poll_group(&mut self, at: usize, services: &Services<'_, W>) {
        let Served { group, worker } = &mut self.served[at];
        if let Err(failure) = group.poll() {
            return self.end(at, &failure);
        } else if group.departures().all(|has_left| has_left) {
            tracing::info!("the group of {} has ended", group.hello().name);
            return drop(self.served.remove(at));
        } else if let Some(layout) = group.layout() {
            match (services.start)(layout, group.transports()) {
                Ok(started) => *worker = Some(started),
                Err(reason) => return self.end(at, &self.full(reason)),
            }
            group.announce();
        }
        if let Some(worker) = worker {
            worker.note_departures(&|child| group.departures().nth(child) != Some(false));
        }
    }

    fn poll_pending(&mut self, mut pending: Pending, services: &Services<'_, W>) {
        match pending.socket.poll() {
            Ok(Some(Received::Intro(Intro::Child(hello)))) => {
                self.admit(pending.socket, hello, services)
            }
            Ok(Some(Received::Intro(Intro::Data(ticket)))) => {
                if let Some(served) = self.served.iter_mut().find(|it| it.group.has_ticket(ticket))
                {
                    served.group.adopt(ticket, pending.socket);
                }
            }
            Ok(None) if pending.since.elapsed() < HANDSHAKE_TIME => self.pending.push_back(pending),
            Err(error) if pending.socket.is_greeted() => {
                tracing::warn!("refusing a connection: {error}")
            }
            _ => {}
        }
    }

    /// Passes a new child to its group, which this begins if the child is its first.
    fn admit(&mut self, mut socket: Socket, hello: Hello, services: &Services<'_, W>) {
        socket.admit();
        if !self.has_room(&hello, services.capacity) {
            self.end_abandoned();
        }
        let found = match self.find(&hello) {
            at if !self.has_room(&hello, services.capacity) => {
                let failure =
                    self.full(format!("has no slots to spare, of {}", services.capacity.slots));
                at.into_iter().for_each(|at| self.end(at, &failure));
                Err(failure)
            }
            Some(at) => Ok(at),
            None => self.begin(&hello, services),
        };
        match found {
            Ok(at) => {
                if let Err(failure) = self.served[at].group.admit(hello, socket) {
                    self.end(at, &failure);
                }
            }
            Err(refusal) => socket.send(&Message::Broken(refusal)),
        }
    }

    /// For a group that the node lacks the means for, perhaps because other groups have them.
    fn full(&self, reason: String) -> TreeFailure {
        TreeFailure { kind: FailureKind::Full, ..TreeFailure::new(&self.name, reason) }
    }

    fn find(&self, child: &Hello) -> Option<usize> {
        self.served.iter().position(|it| it.group.hello().group == child.group)
    }

    /// Whether the group of a new child can have the slots for that too.
    fn has_room(&self, child: &Hello, capacity: Capacity) -> bool {
        let (mut wanted, mut same_job, mut other_jobs) = (slots_for(1), 0, 0);
        for Served { group, .. } in &self.served {
            match group.hello() {
                its if its.group == child.group => wanted = group.slots(1),
                its if its.job == child.job => same_job += group.slots(0),
                _ => other_jobs += group.slots(0),
            }
        }
        capacity.grants(wanted, same_job, other_jobs)
    }

    /// Frees the slots that are held for ranks which hang while others of their group have left.
    fn end_abandoned(&mut self) {
        let failure = TreeFailure::new(
            &self.name,
            "has given its slots to another group, since a rank had left",
        );
        for at in (0..self.served.len()).rev() {
            let Served { group, worker } = &self.served[at];
            if group.is_abandoned() && !worker.as_ref().is_some_and(W::is_in_call) {
                self.end(at, &failure);
            }
        }
    }

    /// Gives the new group's place in the list.
    fn begin(&mut self, first: &Hello, services: &Services<'_, W>) -> Result<usize, TreeFailure> {
        let (tree, trees) = first.tree;
        if first.size > MAX_RANKS || tree >= trees || trees as usize > MAX_TREES {
            return Err(TreeFailure::new(
                &self.name,
                "was asked for a group that is beyond the limits",
            ));
        }
        let transports = (services.open)()
            .map_err(|error| self.full(format!("cannot take the group: {error}")))?;
        let own = Hello {
            name: self.name.clone(),
            rank: None,
            verbs: transports.gbps().is_some(),
            tcp: services.capacity.tcp,
            ..first.clone()
        };
        let dial = |parent| Uplink::dial(parent, &self.secret, own, Peer::Tree(0));
        let uplink = self.parent.as_ref().map(dial).transpose()?;
        tracing::info!("taking a group of {} ranks, from {}", first.size, first.name);
        let group = Group::new(&self.name, first.clone(), services.capacity, transports, uplink);
        self.served.push(Served { group, worker: None });
        Ok(self.served.len() - 1)
    }

    /// Sends each child a frame with this body.
    #[cfg(fuzzing)]
    pub fn inject(&mut self, body: &[u8]) {
        self.served
            .iter_mut()
            .flat_map(|it| it.group.child_sockets())
            .for_each(|socket| socket.inject(body));
    }

    /// Ends every group, for a reason that concerns this node.
    pub fn fail_all(&mut self, reason: &str) {
        (0..self.served.len()).rev().for_each(|at| self.fail(at, Culprit::Node, reason));
    }

    fn fail(&mut self, at: usize, culprit: Culprit, reason: impl std::fmt::Display) {
        // News of the true cause may have come meanwhile.
        let group = &mut self.served[at].group;
        let failure = group.poll().err().unwrap_or_else(|| group.blame(culprit, reason));
        self.end(at, &failure);
    }

    fn end(&mut self, at: usize, failure: &TreeFailure) {
        let Served { group, worker: _slots } = self.served.remove(at);
        tracing::warn!("the group of {} is over: {failure}", group.hello().name);
        group.end(failure);
    }

    /// Blocks until a socket or an armed link has news, a signal comes or the time is up.
    ///
    /// # Errors
    ///
    /// If the system refuses to wait.
    pub fn sleep(&self, most: Duration) -> Result<(), Error> {
        let pending = self.pending.iter().map(|pending| &pending.socket);
        let sockets: Vec<&Socket> =
            self.served.iter().flat_map(|it| it.group.sockets()).chain(pending).collect();
        let is_writing = sockets.iter().any(|socket| socket.has_output());
        let most = if is_writing { most.min(Duration::from_millis(1)) } else { most };
        let listener = (!self.is_full).then(|| self.listener.as_fd());
        let fds = sockets.iter().map(|socket| socket.fd()).chain(listener);
        let working = self.served.iter().filter(|it| it.worker.is_some());
        crate::transport::sleep(working.map(|it| it.group.transports()), fds, most)
    }
}
