//! Making a communicator, and all of it but the collectives.

use std::fmt;
use std::net::TcpListener;
use std::time::Duration;

use bytemuck::Pod;
use ringspan_proto::{Card, Route};

use crate::driver::Driver;
use crate::rank::Rank;
use crate::schedule::Collective;
use crate::{
    AbortHandle, Algorithm, Buffer, CallRecord, Config, Error, Lineage, Region, Result, Stats,
    Transport, kernel, offload, setup,
};

/// One rank's membership of a group.
///
/// All ranks must make the same collective calls in the same order. A call blocks until this rank's
/// part is done. Dropping a communicator first waits for what it has sent to arrive.
pub struct Communicator {
    pub(crate) driver: Driver,
    pub(crate) config: Config,
    pub(crate) local_rank: usize,
    pub(crate) links: Transport,
    /// What is offloaded, in words.
    pub(crate) aggregation: String,
    pub(crate) lineage: Option<Lineage>,
}

/// What a communicator runs on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The links that lead to this rank's peers, such as `shm,verbs`.
    pub transport: String,
    /// The RDMA ports in use.
    pub devices: Vec<String>,
    /// What an aggregation tree serves and why it does not serve more, or `none` and why. Which sizes
    /// go through it is in [`Communicator::algorithms`].
    pub aggregation: String,
    /// The instruction set of the reduction kernels.
    pub kernel: &'static str,
    /// The GPU, and the way in which NICs and neighbours reach it and why, once a call has used one.
    pub gpu: Option<String>,
    /// The host and process id of each rank.
    pub hosts: Vec<(String, u32)>,
}

impl Communicator {
    /// Joins the group that [`Config::from_env`] describes.
    ///
    /// # Errors
    ///
    /// As for [`Communicator::new`].
    pub fn from_env() -> Result<Communicator> {
        Communicator::new(Config::from_env()?)
    }

    /// Joins a group, and returns when all its ranks have. They may come in any order.
    ///
    /// # Errors
    ///
    /// If a setting cannot be used, the ranks' settings conflict, the allowed links cannot connect
    /// them, or some rank does not come in time.
    pub fn new(config: Config) -> Result<Communicator> {
        Communicator::connect(config, None)
    }

    /// As [`Communicator::new`], for a rank 0 that has bound its listener already, perhaps to a free
    /// port that it has then told the others.
    ///
    /// # Errors
    ///
    /// Also if this is not rank 0.
    pub fn with_listener(config: Config, listener: TcpListener) -> Result<Communicator> {
        if config.rank != 0 {
            let reason =
                format!("only rank 0 listens for the others, and this is rank {}", config.rank);
            return Err(Error::Argument { call: "with_listener", reason });
        }
        Communicator::connect(config, Some(listener))
    }

    pub(crate) fn connect(mut config: Config, listener: Option<TcpListener>) -> Result<Self> {
        let driver = setup::connect(&mut config, listener)?;
        let comm = offload::attach(Communicator::assemble(driver, config, None))?;
        let (links, aggregation) = (comm.links.list(), &comm.aggregation);
        tracing::debug!("{comm:?} is ready, with links [{links}] and aggregation {aggregation}");
        Ok(comm)
    }

    pub(crate) fn assemble(driver: Driver, config: Config, lineage: Option<Lineage>) -> Self {
        let Rank { mesh, roster, seat, .. } = &*driver.rank;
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
        Communicator { driver, config, local_rank, links, aggregation, lineage }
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
        self.driver.rank.watch.timeout = timeout;
    }

    /// Sets what a call runs, on its own thread, while it waits for peers: after a few microseconds,
    /// at every yield, and at least once a `period` while it sleeps. That can keep another library's
    /// transfers moving.
    ///
    /// The hook must not block. Groups made by `split` or `shrink` start without one.
    pub fn set_idle_hook(&mut self, period: Duration, hook: impl FnMut() + Send + 'static) {
        self.driver.idle_hook = Some((period, Box::new(hook)));
    }

    /// Stands in for a call whose arguments a front end has found wrong, and gives its error. As
    /// with any [`Error::Argument`], a collective takes its number, and peers that have entered it
    /// are told the reason. `call` is the name of the method, without `_in_place`.
    pub fn refuse(&mut self, call: &str, reason: String) -> Error {
        let name = if matches!(call, "send" | "recv") { Collective::SendRecv.name() } else { call };
        let collective = Collective::ALL.into_iter().find(|it| it.name() == name);
        self.driver.refuse(collective.unwrap_or(Collective::Barrier), reason)
    }

    /// A handle with which another thread can end this communicator's calls.
    pub fn abort_handle(&self) -> AbortHandle {
        self.driver.abort.clone()
    }

    /// The number of the last collective that this rank has completed, or 0. Collectives count from
    /// 1, refused ones included; `split` makes two, and send and receive none.
    pub fn last_call(&self) -> u64 {
        self.driver.rank.watch.activity.last_call()
    }

    /// This rank's last 32 calls, oldest first, for a bug report.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.driver.rank.history.records()
    }

    /// Allocates `len` zeroed elements that calls use without copying. No peer is involved.
    ///
    /// If the memory cannot be pinned, as under a low locked-memory limit, it is copied like any
    /// slice, and one warning is logged.
    ///
    /// # Errors
    ///
    /// If the host has not that much memory.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.driver.check_process()?;
        Buffer::new(len, self.config.transport.shm, &self.driver.rank.mesh)
    }

    /// Registers the caller's own memory, so that NICs use it in place, as they do a [`Buffer`]. It
    /// may be read-only, if it is used only as input.
    ///
    /// # Errors
    ///
    /// If the range is null or wraps.
    ///
    /// # Safety
    ///
    /// The `bytes` at `start` must stay mapped to the same pages until the region has been dropped
    /// and every call on them has returned. A NIC would go on using the old pages.
    pub unsafe fn register<T>(&self, start: *const T, bytes: usize) -> Result<Region> {
        self.driver.check_process()?;
        // SAFETY: the caller's promise is passed on.
        unsafe { Region::new(start.cast_mut().cast(), bytes, &self.driver.rank.mesh) }
    }

    /// What this communicator runs on.
    pub fn summary(&self) -> Summary {
        let rank = &self.driver.rank;
        Summary {
            transport: if self.size() == 1 { "none".to_owned() } else { self.links.list() },
            devices: rank.mesh.nics().map(ToString::to_string).collect(),
            aggregation: self.aggregation.clone(),
            kernel: kernel::name(),
            gpu: rank.engine.gpu.describe(&rank.mesh),
            hosts: rank.roster.cards.iter().map(|card| (card.host.clone(), card.pid)).collect(),
        }
    }

    /// The algorithm for each collective and range of sizes in this group, as a table for people.
    pub fn algorithms(&self) -> String {
        self.driver.rank.engine.table.to_string()
    }

    /// The algorithm of the last call.
    pub fn last_algorithm(&self) -> Option<Algorithm> {
        self.driver.rank.engine.algorithm()
    }

    /// What all calls so far have copied, and what they have not had to.
    pub fn stats(&self) -> Stats {
        self.driver.rank.engine.stats
    }

    /// For each rank, how long calls so far have waited for it, beyond their first microseconds.
    ///
    /// A wait for several peers counts for each. A rank also waits for peers that are themselves
    /// waiting, so the straggler is the one that others wait for and that waits least itself.
    pub fn waits(&self) -> Vec<Duration> {
        self.driver.waits.iter().map(|[nanos, _]| Duration::from_nanos(*nanos)).collect()
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
