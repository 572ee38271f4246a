//! Making a communicator, and all of it but the collectives.

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use bytemuck::Pod;
use ringspan_proto::Route;

use crate::driver::Driver;
use crate::{Algorithm, Buffer, Config, Error, Region, Result, Stats, Transport, kernel, setup};

/// One rank's membership of a group.
///
/// All ranks must make the same collective calls in the same order. A call blocks until this rank's
/// part is done. Dropping a communicator first waits for what it has sent to arrive.
pub struct Communicator {
    pub(crate) driver: Driver,
    config: Config,
    local_rank: usize,
}

/// What a communicator runs on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The links that lead to this rank's peers, such as `shm,verbs`.
    pub transport: String,
    /// The RDMA ports in use.
    pub devices: Vec<String>,
    /// The instruction set of the reduction kernels.
    pub kernel: &'static str,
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

    fn connect(config: Config, listener: Option<TcpListener>) -> Result<Communicator> {
        let (driver, local_rank) = setup::connect(&config, listener)?;
        Ok(Communicator { driver, config, local_rank })
    }

    /// Makes a group of the ranks that pass the same `color`, ordered by `key` and then by their
    /// rank here. A rank that passes `None` joins none. All ranks must call this.
    ///
    /// The new communicator has the same settings, and is independent of this one: the two may be
    /// used at once from two threads.
    ///
    /// # Errors
    ///
    /// As for a collective, or for [`Communicator::new`].
    pub fn split(&mut self, color: Option<usize>, key: usize) -> Result<Option<Communicator>> {
        let mut wishes = vec![[0; 3]; self.size()];
        self.all_gather(&[[usize::from(color.is_some()), color.unwrap_or(0), key]], &mut wishes)?;
        let is_member = |rank: &usize| color.is_some_and(|color| wishes[*rank][..2] == [1, color]);
        let mut members: Vec<usize> = (0..self.size()).filter(is_member).collect();
        members.sort_by_key(|rank| wishes[*rank][2]);

        // The members meet as any group does, at a port of the first of them.
        let address_of =
            |comm: &Communicator, rank: usize| comm.driver.rank.roster.cards[rank].addr;
        let listener = (members.first() == Some(&self.rank())).then(|| {
            let ip = address_of(self, self.rank()).ip();
            let listener = self.config.interfaces()?.listen(ip).map_err(Error::system)?;
            Ok((listener.local_addr().map_err(Error::system)?.port(), listener))
        });
        let port = if let Some(Ok((port, _))) = &listener { *port } else { 0 };
        let mut ports = vec![0; self.size()];
        self.all_gather(&[port], &mut ports)?;
        let listener = listener.transpose()?.map(|(_, listener)| listener);
        let Some(rank) = members.iter().position(|rank| *rank == self.rank()) else {
            return Ok(None);
        };
        let addr = match (address_of(self, members[0]).ip(), ports[members[0]]) {
            (_, 0) => {
                let reason = format!("rank {} cannot listen for its new group", members[0]);
                return Err(Error::Startup { reason });
            }
            (ip, port) if ip.is_unspecified() => {
                let host = self.config.addr.rsplit_once(':').map_or("localhost", |(host, _)| host);
                format!("{host}:{port}")
            }
            (ip, port) => SocketAddr::new(ip, port).to_string(),
        };
        let config = Config { rank, size: members.len(), addr, ..self.config.clone() };
        Communicator::connect(config, listener).map(Some)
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

    /// Allocates `len` zeroed elements that calls use without copying. No peer is involved.
    ///
    /// If the memory cannot be pinned, as under a low locked-memory limit, it is copied like any
    /// slice, and one warning is logged.
    ///
    /// # Errors
    ///
    /// If the host has not that much memory.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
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
        // SAFETY: the caller's promise is passed on.
        unsafe { Region::new(start.cast_mut().cast(), bytes, &self.driver.rank.mesh) }
    }

    /// What this communicator runs on.
    pub fn summary(&self) -> Summary {
        let rank = &self.driver.rank;
        let mut links = Transport::NONE;
        for peer in (0..rank.seat.size).filter(|peer| *peer != rank.seat.rank) {
            *match rank.mesh.route(peer) {
                Route::Shm => &mut links.shm,
                Route::Verbs => &mut links.verbs,
                Route::Tcp => &mut links.tcp,
            } = true;
        }
        Summary {
            transport: if self.size() == 1 { "none".to_owned() } else { links.list() },
            devices: rank.mesh.nics().map(ToString::to_string).collect(),
            kernel: kernel::name(),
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
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
