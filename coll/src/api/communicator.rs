//! Making a communicator, and steering how its calls wait and end.

use std::fmt;
use std::net::TcpListener;
use std::time::Duration;

use ringspan_proto::control::Timeout;
use ringspan_proto::order;
use ringspan_proto::transport::shm::Mailbox;
use ringspan_proto::{Peer, PeerInfo};

use super::Buffer;
use crate::aggregation::{self, Origin};
use crate::bootstrap::{self, Config, Group, Lineage};
use crate::call::{Place, Request};
use crate::driver::{AbortHandle, SharedDriver};
use crate::error::{Error, Result};

/// One rank's membership of a group.
///
/// All ranks must make the same collective calls in the same order. A call blocks until this rank's
/// part is done. Dropping a communicator, or exiting the process, first waits for what it has sent to
/// arrive.
pub struct Communicator {
    pub(super) driver: SharedDriver,
    pub(super) config: Config,
    pub(super) mailbox: Option<Mailbox>,
    /// What a tree serves, in words.
    pub(super) aggregation: String,
    pub(super) why_tcp: Option<String>,
    pub(super) lineage: Option<Lineage>,
    /// What lists of slices were last packed in.
    pub(super) packing: Option<Buffer<u8>>,
    abort: AbortHandle,
    local_rank: usize,
}

impl Communicator {
    /// Joins the group that [`Config::from_env`] describes.
    ///
    /// # Errors
    ///
    /// As for [`Config::from_env`] and [`Communicator::new`].
    pub fn from_env() -> Result<Communicator> {
        Communicator::new(Config::from_env()?)
    }

    /// Joins a group, and returns when all its ranks have. They may come in any order.
    ///
    /// # Errors
    ///
    /// - [`Error::Setting`] if a field cannot be used.
    /// - [`Error::Startup`] if the ranks' settings conflict, the allowed links cannot connect them,
    ///   or rank 0 cannot be reached.
    /// - [`Error::Missing`] or [`Error::Lost`] if some rank does not come in time, or dies meanwhile.
    /// - [`Error::Aborted`] if [`Config::abort`] has been used.
    /// - [`Error::System`] if the host refuses a port, a descriptor or memory.
    pub fn new(config: Config) -> Result<Communicator> {
        Communicator::connect(config, None)
    }

    /// As [`Communicator::new`], for a rank 0 that has bound its listener already, perhaps to a free
    /// port that it has then told the others.
    ///
    /// # Errors
    ///
    /// As for [`Communicator::new`], and [`Error::Argument`] if this is not rank 0.
    pub fn with_listener(config: Config, listener: TcpListener) -> Result<Communicator> {
        if config.rank != 0 {
            let reason =
                format!("only rank 0 listens for the others, and this is rank {}", config.rank);
            return Err(Error::Argument { call: "with_listener", reason });
        }
        Communicator::connect(config, Some(listener))
    }

    pub(super) fn connect(config: Config, listener: Option<TcpListener>) -> Result<Communicator> {
        let mut group = bootstrap::connect(config, listener)?;
        let abort = group.config.abort.take();
        Communicator::with_trees(group, abort)
    }

    /// Starts the aggregation that the settings ask for, which `abort` can interrupt.
    pub(super) fn with_trees(group: Group, abort: Option<AbortHandle>) -> Result<Communicator> {
        let (group, aggregation) = aggregation::attach(group, Origin::New, abort)?;
        let comm = Communicator::wrap(group, aggregation, None);
        tracing::debug!(
            "{comm:?} is ready, with links [{}] and aggregation {}",
            comm.transport_names(),
            comm.aggregation
        );
        Ok(comm)
    }

    pub(super) fn wrap(
        group: Group,
        aggregation: String,
        lineage: Option<Lineage>,
    ) -> Communicator {
        let Group { driver, config, mailbox, why_tcp, .. } = group;
        let peers = &driver.rank().peer_table().peers;
        let own = &peers[config.rank];
        let is_on_this_node = |peer: &&PeerInfo| match (peer.node, own.node) {
            (Some((theirs, _)), Some((ours, _))) => theirs == ours,
            _ => peer.host == own.host && peer.addr.ip() == own.addr.ip(),
        };
        let local_rank = peers[..config.rank].iter().filter(is_on_this_node).count();
        let abort = driver.abort_handle().clone();
        let driver = SharedDriver::new(driver);
        Communicator {
            driver,
            config,
            mailbox,
            aggregation,
            why_tcp,
            lineage,
            packing: None,
            abort,
            local_rank,
        }
    }

    /// The transports that lead to this rank's peers, such as `shm,verbs`.
    pub(super) fn transport_names(&self) -> String {
        let driver = self.driver.lock();
        let (own, transports) = (driver.rank().own(), driver.rank().transports());
        let peers = (0..own.size).filter(|rank| *rank != own.rank).map(Peer::Rank);
        let used = peers.filter_map(|peer| transports.iter().find(|it| it.reaches(peer)));
        let mut names = Vec::from_iter(used.map(|transport| transport.name().to_owned()));
        order::sort(&mut names);
        names.dedup();
        names.join(",")
    }

    /// Makes a call. Every collective method, and every front end, comes through here.
    ///
    /// This is for the front ends, and is no part of the stable interface.
    #[doc(hidden)]
    #[inline]
    pub fn run(&mut self, request: &Request<'_>) -> Result<()> {
        let (input, output) = request.arrays();
        if output.place == Place::PIECES || input.is_some_and(|it| it.place == Place::PIECES) {
            return self.run_packed(request);
        }
        self.driver.enter()?.run(request)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.config.rank
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.config.size
    }

    /// This rank's number among those on its node.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// Sets how long a call may go without progress. [`Duration::MAX`] waits for live peers for ever.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.replace_timeout(Timeout { time: timeout, is_overridden: true });
    }

    pub(super) fn replace_timeout(&mut self, timeout: Timeout) {
        // Later groups start from these settings, which allow no zero.
        self.config.timeout = timeout.time.max(Duration::from_nanos(1));
        self.driver.lock().rank_mut().set_timeout(timeout);
    }

    /// Sets what a call runs, on its own thread, while it waits for peers: after a few microseconds,
    /// at every yield, and at least once a `period` while it sleeps. That can keep another library's
    /// transfers moving.
    ///
    /// The hook must not block. Groups made by `split` or `shrink` start without one.
    pub fn set_idle_hook(&mut self, period: Duration, hook: impl FnMut() + Send + 'static) {
        self.driver.lock().set_idle_hook(period, Box::new(hook));
    }

    /// Stands in for a call whose arguments a front end has found wrong, and gives its error. As
    /// with any [`Error::Argument`], a collective takes its number, and peers that have entered it
    /// are told the reason. `call` is the name of the method, without `_in_place`.
    ///
    /// This is for the bindings, and is no part of the stable interface.
    #[doc(hidden)]
    pub fn refuse(&mut self, call: &str, reason: String) -> Error {
        self.driver.enter().map_or_else(|error| error, |mut driver| driver.refuse(call, reason))
    }

    /// A handle with which another thread can end this communicator's calls.
    pub fn abort_handle(&self) -> AbortHandle {
        self.abort.clone()
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
