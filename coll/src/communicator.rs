//! Making a communicator, and steering how its calls wait and end.

use std::fmt;
use std::net::TcpListener;
use std::time::Duration;

use ringspan_proto::{Card, Route};

use crate::driver::{Driver, SharedDriver};
use crate::rank::Rank;
use crate::request::{Purpose, Request};
use crate::schedule::Collective;
use crate::{AbortHandle, Config, Error, Lineage, Result, Transport, offload, setup};

/// One rank's membership of a group.
///
/// All ranks must make the same collective calls in the same order. A call blocks until this rank's
/// part is done. Dropping a communicator, or exiting the process, first waits for what it has sent to
/// arrive.
pub struct Communicator {
    pub(crate) driver: SharedDriver,
    abort: AbortHandle,
    pub(crate) config: Config,
    pub(crate) local_rank: usize,
    pub(crate) links: Transport,
    /// What is offloaded, in words.
    pub(crate) aggregation: String,
    pub(crate) lineage: Option<Lineage>,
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

    fn connect(mut config: Config, listener: Option<TcpListener>) -> Result<Self> {
        let driver = setup::connect(&config, listener)?;
        let abort = config.abort.take();
        Communicator::assemble(driver, config, None).offload(abort)
    }

    /// Starts the aggregation that the settings ask for, which `abort` can interrupt.
    pub(crate) fn offload(self, abort: Option<AbortHandle>) -> Result<Self> {
        self.driver.lock().startup_abort = abort;
        let comm = offload::attach(self)?;
        comm.driver.lock().startup_abort = None;
        let (links, aggregation) = (comm.links.list(), &comm.aggregation);
        tracing::debug!("{comm:?} is ready, with links [{links}] and aggregation {aggregation}");
        Ok(comm)
    }

    pub(crate) fn assemble(driver: Driver, config: Config, lineage: Option<Lineage>) -> Self {
        let Rank { mesh, roster, seat, .. } = &driver.rank;
        let own = &roster.cards[config.rank];
        let same_host = |card: &&Card| match (card.node, own.node) {
            (Some((theirs, _)), Some((ours, _))) => theirs == ours,
            _ => card.host == own.host && card.addr.ip() == own.addr.ip(),
        };
        let local_rank = roster.cards[..config.rank].iter().filter(same_host).count();
        let mut links = Transport::NONE;
        for peer in (0..seat.size).filter(|peer| *peer != seat.rank) {
            *match mesh.route(peer) {
                Route::Shm => &mut links.shm,
                Route::Verbs => &mut links.verbs,
                Route::Tcp | Route::Switch => &mut links.tcp,
            } = true;
        }
        let aggregation = "none: a group that has shrunk runs on the hosts".to_owned();
        let (abort, driver) = (driver.abort.clone(), SharedDriver::new(driver));
        Communicator { driver, abort, config, local_rank, links, aggregation, lineage }
    }

    #[inline]
    pub(crate) fn run(&mut self, request: &Request<'_>) -> Result<()> {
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
        self.config.timeout = timeout.max(Duration::from_nanos(1));
        let watch = &mut self.driver.lock().rank.watch;
        (watch.timeout, watch.is_timeout_overridden) = (timeout, true);
    }

    /// Sets what a call runs, on its own thread, while it waits for peers: after a few microseconds,
    /// at every yield, and at least once a `period` while it sleeps. That can keep another library's
    /// transfers moving.
    ///
    /// The hook must not block. Groups made by `split` or `shrink` start without one.
    pub fn set_idle_hook(&mut self, period: Duration, hook: impl FnMut() + Send + 'static) {
        self.driver.lock().idle_hook = Some((period, Box::new(hook)));
    }

    /// Stands in for a call whose arguments a front end has found wrong, and gives its error. As
    /// with any [`Error::Argument`], a collective takes its number, and peers that have entered it
    /// are told the reason. `call` is the name of the method, without `_in_place`.
    ///
    /// This is for the bindings, and is no part of the stable interface.
    #[doc(hidden)]
    pub fn refuse(&mut self, call: &str, reason: String) -> Error {
        let named = Collective::ALL.into_iter().find(|it| it.name() == call);
        let (collective, purpose) = match call {
            "send" => (Collective::SendRecv, Purpose::Send),
            "recv" => (Collective::SendRecv, Purpose::Recv),
            "split" => (Collective::AllGather, Purpose::Split),
            _ => (named.unwrap_or(Collective::Barrier), Purpose::Itself),
        };
        self.driver
            .enter()
            .map_or_else(|error| error, |mut it| it.refuse(collective, purpose, reason))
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
