//! An aggregation node's sockets: takes one job at a time, links its children and its parent, and
//! lets go of them when the job is over.

use std::collections::VecDeque;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::job::{Culprit, Job, Layout};
use super::message::{Hello, Intro, Message, TreeFailure};
use super::socket::Socket;
use super::uplink::Uplink;
use crate::control::net::{accept, prepare_listener};
use crate::control::{Address, Received, key};
use crate::error::During;
use crate::fork::Private;
use crate::limits::MAX_RANKS;
use crate::limits::tree::{MAX_CHILDREN, MAX_TREES};
use crate::transport::Transports;
use crate::{Error, Peer};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The most accepted connections that have not sent a greeting: two for each child.
const MAX_SILENT: usize = 2 * MAX_CHILDREN as usize;

/// The part of an aggregation node that knows nothing of collectives.
pub struct Hub {
    name: String,
    secret: Vec<u8>,
    listener: Private<mio::net::TcpListener>,
    parent: Option<Address>,
    tcp: bool,
    /// Oldest first.
    pending: VecDeque<Pending>,
    job: Option<Job>,
    /// The listener is readable, but the process has no descriptor to accept with.
    is_full: bool,
}

/// An accepted connection that has not sent its intro yet.
struct Pending {
    socket: Socket,
    deadline: Instant,
}

/// Opens the transports for a new job.
type OpenTransports<'a> = &'a dyn Fn() -> Result<Transports, Error>;

impl Hub {
    /// A node with no job. It may use TCP for data only if `tcp`.
    ///
    /// # Errors
    ///
    /// If the listener cannot be used.
    pub fn new(
        listener: TcpListener,
        parent: Option<Address>,
        secret: &[u8],
        tcp: bool,
    ) -> Result<Hub, Error> {
        let listener = prepare_listener(listener).during("listen for children")?;
        let listener = Private::adopt(mio::net::TcpListener::from_std(listener));
        let addr = listener.local_addr().during("listen for children")?;
        let host = match addr.ip().is_unspecified() {
            true => format!("{}:{}", crate::PeerInfo::new(None, Ok(0)).host, addr.port()),
            false => addr.to_string(),
        };
        let name = format!("aggregation node {host}");
        let (secret, pending) = (secret.to_vec(), VecDeque::new());
        Ok(Hub { name, secret, listener, parent, tcp, pending, job: None, is_full: false })
    }

    /// The links of the current job, once [`Hub::take_layout`] has announced it.
    pub fn transports(&mut self) -> Option<&mut Transports> {
        self.job.as_mut()?.transports_mut()
    }

    /// Whether a child has left. That ends the job only if something more is needed from it.
    pub fn has_left(&self, child: usize) -> bool {
        self.job.as_ref().is_none_or(|job| job.departures().nth(child) != Some(false))
    }

    /// Serves the sockets. A job that a child has left gives way to a new one, unless `in_call`.
    pub fn poll(&mut self, in_call: bool, open: OpenTransports<'_>) {
        // The job comes first, so that one that has just ended does not turn the next away.
        if let Some(Err(failure)) = self.job.as_mut().map(Job::poll) {
            self.end(&failure);
        }
        if self.job.take_if(|job| job.departures().all(|has_left| has_left)).is_some() {
            tracing::info!("the job has ended");
        }
        let deadline = Instant::now() + HANDSHAKE_TIME;
        for pending in std::mem::take(&mut self.pending) {
            self.poll_pending(pending, in_call, open);
        }
        self.is_full = loop {
            match accept(&self.listener)
                .and_then(|stream| Socket::new(stream, key(&self.secret), None))
            {
                Ok(socket) => self.poll_pending(Pending { socket, deadline }, in_call, open),
                Err(error) => break error.kind() != std::io::ErrorKind::WouldBlock,
            }
            let mut silent =
                (0..self.pending.len()).filter(|at| !self.pending[*at].socket.is_greeted());
            if let (Some(oldest), Some(_)) = (silent.next(), silent.nth(MAX_SILENT - 1)) {
                self.pending.remove(oldest);
            }
        };
    }

    fn poll_pending(&mut self, mut pending: Pending, in_call: bool, open: OpenTransports<'_>) {
        match pending.socket.poll() {
            Ok(Some(Received::Intro(Intro::Child(hello)))) => {
                self.admit(pending.socket, hello, in_call, open)
            }
            Ok(Some(Received::Intro(Intro::Data(ticket)))) => {
                if let Some(job) = &mut self.job {
                    job.adopt(ticket, pending.socket);
                }
            }
            Ok(None) if Instant::now() < pending.deadline => self.pending.push_back(pending),
            Err(error) if pending.socket.is_greeted() => {
                tracing::warn!("refusing a connection: {error}")
            }
            _ => {}
        }
    }

    /// Passes a new child to the current job, or begins the child's job if the node is free.
    fn admit(&mut self, mut socket: Socket, hello: Hello, in_call: bool, open: OpenTransports<'_>) {
        socket.admit();
        if !in_call && self.job.as_ref().is_some_and(|job| job.gives_way_to(&hello)) {
            self.end(&TreeFailure::new(&self.name, "has taken another job, since a rank had left"));
        }
        let job = match self.job.take().map_or_else(|| self.begin(&hello, open), Ok) {
            Ok(job) => self.job.insert(job),
            Err(refusal) => return socket.send(&Message::Broken(refusal)),
        };
        if let Err(failure) = job.admit(hello, socket) {
            self.end(&failure);
        }
    }

    fn begin(&self, first: &Hello, open: OpenTransports<'_>) -> Result<Job, TreeFailure> {
        let refuse = |reason: &str| TreeFailure::new(&self.name, reason);
        let (tree, trees) = first.tree;
        if first.size > MAX_RANKS || tree >= trees || trees as usize > MAX_TREES {
            return Err(refuse("was asked for a job that is beyond the limits"));
        }
        let transports =
            open().map_err(|error| refuse(&format!("cannot take the job: {error}")))?;
        let verbs = transports.nics().next().is_some();
        let first = Hello { verbs, tcp: self.tcp, ..first.clone() };
        let own = Hello { name: self.name.clone(), rank: None, ..first.clone() };
        let dial = |parent| Uplink::dial(parent, &self.secret, own, Peer::Tree(0));
        let uplink = self.parent.as_ref().map(dial).transpose()?;
        tracing::info!("taking a job of {} ranks, from {}", first.size, first.name);
        Ok(Job::new(&self.name, first, transports, uplink))
    }

    /// Sends each child a frame with this body.
    #[cfg(fuzzing)]
    pub fn inject(&mut self, body: &[u8]) {
        self.job.iter_mut().flat_map(Job::child_sockets).for_each(|socket| socket.inject(body));
    }

    /// Gives each job's layout once, when its tree has become ready.
    pub fn take_layout(&mut self) -> Option<Layout> {
        self.job.as_mut()?.take_layout()
    }

    /// Ends the job for a reason that concerns this node, or else one of its links.
    pub fn fail(&mut self, culprit: Culprit, reason: impl std::fmt::Display) {
        // News of the true cause may have come meanwhile.
        let Some(job) = &mut self.job else { return };
        let failure = job.poll().err().unwrap_or_else(|| job.blame(culprit, reason));
        self.end(&failure);
    }

    fn end(&mut self, failure: &TreeFailure) {
        let Some(job) = self.job.take() else { return };
        tracing::warn!("the job is over: {failure}");
        job.end(failure);
    }

    /// Blocks until a socket or an armed link has news, a signal comes or the time is up.
    ///
    /// # Errors
    ///
    /// If the system refuses to wait.
    pub fn sleep(&self, most: Duration) -> Result<(), Error> {
        let pending = self.pending.iter().map(|pending| &pending.socket);
        let sockets: Vec<&Socket> = self.job.iter().flat_map(Job::sockets).chain(pending).collect();
        let is_writing = sockets.iter().any(|socket| socket.has_output());
        let most = if is_writing { most.min(Duration::from_millis(1)) } else { most };
        let listener = (!self.is_full).then(|| self.listener.as_fd());
        let fds = sockets.iter().map(|socket| socket.fd()).chain(listener);
        crate::transport::sleep(self.job.as_ref().and_then(Job::transports), fds, most)
    }
}
