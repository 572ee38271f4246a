//! An aggregation node's sockets: takes one job at a time, links its children and its parent, and
//! lets go of them when the job is over.

use std::collections::VecDeque;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::Uplink;
use super::job::{Culprit, Job, Layout};
use super::line::{Heard, Line};
use super::message::{Hello, Intro, Message, TreeFailure};
use crate::control::{Address, Key, accept, key, prepare_listener};
use crate::error::During;
use crate::fork::Private;
use crate::limits::MAX_RANKS;
use crate::limits::tree::{MAX_CHILDREN, MAX_TREES};
use crate::transport::Transports;
use crate::{Peer, Result};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// How many connections may stay that have not even greeted: two for each child.
const SILENT_STRANGERS: usize = 2 * MAX_CHILDREN as usize;
/// How long after a child has left its job gives way, so that nodes below can finish the last call.
const SPENT_TIME: Duration = Duration::from_secs(2);

/// The part of an aggregation node that knows nothing of collectives.
pub struct Hub {
    name: String,
    secret: Vec<u8>,
    key: Key,
    listener: Private<TcpListener>,
    parent: Option<Address>,
    tcp: bool,
    /// Each with its deadline, oldest first.
    strangers: VecDeque<(Instant, Line)>,
    pub(super) job: Option<Job>,
    /// The listener is readable, but there is no descriptor for what waits there.
    is_full: bool,
}

/// Opens the transports for a new job.
type OpenTransports<'a> = &'a dyn Fn() -> Result<Transports>;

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
    ) -> Result<Hub> {
        let listener = Private::adopt(prepare_listener(listener).during("listen for children")?);
        let addr = listener.local_addr().during("listen for children")?;
        let name = match addr.ip().is_unspecified() {
            true => format!("{}:{}", crate::PeerInfo::new(None, Ok(0)).host, addr.port()),
            false => addr.to_string(),
        };
        let (name, key, secret) =
            (format!("aggregation node {name}"), key(secret), secret.to_vec());
        let (strangers, job, is_full) = Default::default();
        Ok(Hub { name, secret, key, listener, parent, tcp, strangers, job, is_full })
    }

    /// The links of the current job, once [`Hub::take_layout`] has announced it.
    pub fn transports(&mut self) -> Option<&mut Transports> {
        self.job.as_mut().filter(|job| job.is_announced).map(|job| &mut job.transports)
    }

    /// Whether a child has left. That ends the job only if something more is needed from it.
    pub fn has_left(&self, child: usize) -> bool {
        self.job.as_ref().is_none_or(|job| job.departures().nth(child) != Some(false))
    }

    /// Serves the sockets. A job that a child has left gives way to a new one, unless `in_call`.
    pub fn poll(&mut self, in_call: bool, open_transports: OpenTransports<'_>) {
        // The job comes first, so that one that has just ended does not turn the next away.
        if let Some(Err(failure)) = self.job.as_mut().map(Job::poll) {
            self.end(&failure);
        }
        if self.job.take_if(|job| job.departures().all(|has_left| has_left)).is_some() {
            tracing::info!("the job has ended");
        }
        let now = Instant::now();
        for (deadline, line) in std::mem::take(&mut self.strangers) {
            self.hear(deadline, line, in_call, open_transports);
        }
        self.is_full = loop {
            match accept(&self.listener).and_then(|stream| Line::new(stream, &self.key, None)) {
                Ok(line) => self.hear(now + HANDSHAKE_TIME, line, in_call, open_transports),
                Err(error) => break error.kind() != std::io::ErrorKind::WouldBlock,
            }
            let mut silent =
                (0..self.strangers.len()).filter(|at| !self.strangers[*at].1.is_greeted());
            if let (Some(oldest), Some(_)) = (silent.next(), silent.nth(SILENT_STRANGERS - 1)) {
                self.strangers.remove(oldest);
            }
        };
    }

    fn hear(
        &mut self,
        deadline: Instant,
        mut line: Line,
        in_call: bool,
        open_transports: OpenTransports<'_>,
    ) {
        match line.poll() {
            Ok(Some(Heard::Intro(Intro::Child(hello)))) => {
                line.admit();
                self.greet(line, hello, in_call, open_transports);
            }
            Ok(Some(Heard::Intro(Intro::Data(ticket)))) => {
                if let Some(job) = &mut self.job {
                    job.adopt(ticket, line);
                }
            }
            Ok(None) if Instant::now() < deadline => self.strangers.push_back((deadline, line)),
            Err(error) if line.is_greeted() => tracing::warn!("refusing a connection: {error}"),
            _ => {}
        }
    }

    fn greet(
        &mut self,
        mut line: Line,
        hello: Hello,
        in_call: bool,
        open_transports: OpenTransports<'_>,
    ) {
        let is_spent =
            |job: &Job| !in_call && job.first_departure.is_some_and(|at| at.elapsed() > SPENT_TIME);
        if self.job.as_ref().is_some_and(|job| job.hello.job != hello.job && is_spent(job)) {
            self.end(&TreeFailure::new(&self.name, "has taken another job, since a rank had left"));
        }
        let tcp = self.tcp;
        match self.job_for(&hello, open_transports) {
            Err(refusal) => line.send(&Message::Broken(refusal)),
            Ok(job) => {
                if let Err(failure) = job.admit(hello, line, tcp) {
                    self.end(&failure);
                }
            }
        }
    }

    /// The job of a child that has said this, which is begun if the node is free.
    fn job_for(
        &mut self,
        hello: &Hello,
        open_transports: OpenTransports<'_>,
    ) -> std::result::Result<&mut Job, TreeFailure> {
        let job = match self.job.take() {
            Some(job) => job,
            None => self.begin(hello, open_transports)?,
        };
        let job = self.job.insert(job);
        let Hello { size, tree, name, .. } = &job.hello;
        if job.hello.job != hello.job {
            let reason = format!("is busy with another job, of {size} ranks, among them {name}");
            Err(TreeFailure { is_passing: true, ..TreeFailure::new(&self.name, reason) })
        } else if (*size, *tree) != (hello.size, hello.tree) {
            Err(TreeFailure::new(&self.name, "is in two of the job's trees, which must be apart"))
        } else {
            Ok(job)
        }
    }

    fn begin(
        &self,
        first: &Hello,
        open_transports: OpenTransports<'_>,
    ) -> std::result::Result<Job, TreeFailure> {
        let (tree, trees) = first.tree;
        if first.size > MAX_RANKS || tree >= trees || trees as usize > MAX_TREES {
            return Err(TreeFailure::new(
                &self.name,
                "was asked for a job that is beyond the limits",
            ));
        }
        let transports = open_transports().map_err(|error| {
            TreeFailure::new(&self.name, format!("cannot take the job: {error}"))
        })?;
        let (name, verbs) = (self.name.clone(), transports.nics().next().is_some());
        let hello = Hello { name, rank: None, verbs, tcp: self.tcp, ..first.clone() };
        let dial = |parent| Uplink::dial(parent, &self.secret, hello, Peer::Tree(0));
        let uplink = self.parent.as_ref().map(dial).transpose()?;
        tracing::info!("taking a job of {} ranks, from {}", first.size, first.name);
        Ok(Job::new(&self.name, first.clone(), transports, uplink))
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
    pub fn sleep(&self, most: Duration) -> Result<()> {
        let strangers = self.strangers.iter().map(|(_, line)| line);
        let lines: Vec<&Line> = self.job.iter().flat_map(Job::lines).chain(strangers).collect();
        let is_writing = lines.iter().any(|line| line.has_output());
        let most = if is_writing { most.min(Duration::from_millis(1)) } else { most };
        let listener = (!self.is_full).then(|| self.listener.as_fd());
        let fds = lines.iter().map(|line| line.fd()).chain(listener);
        let transports =
            self.job.as_ref().filter(|job| job.is_announced).map(|job| &job.transports);
        crate::transport::sleep(transports, fds, most)
    }
}
