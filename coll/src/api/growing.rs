//! Takes a new member into a running group.
//!
//! The members and the newcomer start a new group beside the old one, which they keep if that fails. They start it on
//! threads of their own, and meanwhile tell each other over the old group how that is going. So all give up as soon as
//! one sees the newcomer die.

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use ringspan_element::Op;
use ringspan_proto::Generation;
use ringspan_proto::control::{self, Address, Guest, Invitation, Timeout};

use super::Communicator;
use crate::bootstrap::{Config, Secret};
use crate::call::{Purpose, Request};
use crate::driver::AbortHandle;
use crate::error::{Error, Result};

/// How long the new group's start-up may go without progress, as it does if the newcomer is stopped.
pub(crate) const JOIN_TIME: Duration = Duration::from_secs(10);
/// How often the members compare how it is going.
const ROUND_TIME: Duration = Duration::from_millis(2);

/// Where processes wait until a group admits them, from [`Communicator::lobby`].
pub struct Lobby {
    guests: control::Lobby,
    addr: SocketAddr,
    generation: Generation,
}

impl Lobby {
    /// How many processes wait to be admitted. This takes at most a few milliseconds. One that is far away may be counted
    /// only the next time.
    pub fn waiting(&mut self) -> usize {
        if self.generation.is_inherited() { 0 } else { self.guests.poll() }
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }
}

impl fmt::Debug for Lobby {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lobby({})", self.addr)
    }
}

impl Communicator {
    /// Lets processes that have the job's secret wait at this listener to [join](Communicator::join). Any rank may have a
    /// lobby, and it serves the groups that follow this one too.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if the listener cannot be used.
    pub fn lobby(&self, listener: TcpListener) -> Result<Lobby> {
        let secret = Secret::of(&self.config.secret)?;
        let open = || {
            let guests = control::Lobby::new(listener, secret.as_bytes())?;
            Ok(Lobby { addr: guests.local_addr()?, guests, generation: Generation::current() })
        };
        open()
            .map_err(|error: std::io::Error| Error::system(format!("cannot open a lobby: {error}")))
    }

    /// Makes a group of this one's ranks and, as its last, the process that has waited longest in the first lobby that has
    /// any. All ranks must call this, and those that have a lobby pass it.
    ///
    /// It gives `None` on all ranks if nobody waits, or if the newcomer dies or cannot be connected. In either case, and
    /// after success too, this communicator still works.
    ///
    /// ```
    /// use std::net::TcpListener;
    ///
    /// use ringspan::{Communicator, Config};
    ///
    /// let mut config = Config::new(0, 1, "");
    /// config.secret = "of this example".to_owned();
    /// let mut comm = Communicator::new(config.clone())?;
    /// let mut lobby = comm.lobby(TcpListener::bind("127.0.0.1:0")?)?;
    ///
    /// config.addr = lobby.local_addr().to_string();
    /// let newcomer = std::thread::spawn(move || Communicator::join(config)?.barrier());
    /// while comm.size() < 2 {
    ///     comm = comm.grow(Some(&mut lobby))?.unwrap_or(comm);
    /// }
    /// comm.barrier()?;
    /// newcomer.join().unwrap()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for a collective. [`Error::System`] on all ranks if rank 0 cannot listen, which harms nothing.
    pub fn grow(&mut self, mut lobby: Option<&mut Lobby>) -> Result<Option<Communicator>> {
        let has_guest = lobby.as_mut().is_some_and(|lobby| lobby.waiting() > 0);
        let [host] =
            self.combine([if has_guest { self.rank() as u64 } else { u64::MAX }], Op::Min)?;
        if host == u64::MAX {
            return Ok(None);
        }
        let (config, listener, invitation) = self.prepare_rendezvous()?;
        let lobby = lobby.filter(|_| host == self.rank() as u64);
        let guest = lobby.and_then(|lobby| lobby.guests.invite(&invitation));
        let Some(mut grown) = self.start_beside(config, listener, guest)? else { return Ok(None) };
        // Only now is the newcomer told that every member has the new group.
        let has_met = grown.run(&Request::barrier().serving(Purpose::Grow)).is_ok();
        // A newcomer that stops in that barrier holds some members up, and the others must wait for them.
        let timeout = self.driver.lock().rank().watch().timeout();
        let longer = Timeout { time: timeout.time.saturating_add(2 * JOIN_TIME), ..timeout };
        self.driver.lock().rank_mut().set_timeout(longer);
        let all_have_met = self.combine([has_met.into()], Op::Min);
        self.driver.lock().rank_mut().set_timeout(timeout);
        Ok((all_have_met? == [1]).then(|| grown.settled(timeout)))
    }

    /// Waits in the lobby at `config.addr` until its group [grows](Communicator::grow), and becomes the last rank of the new
    /// one. The rank and the size in `config` are ignored. Its secret, and the settings on which ranks must agree, must
    /// be the members'.
    ///
    /// # Errors
    ///
    /// As for [`Communicator::new`]. [`Error::Startup`] also if it is not admitted within the timeout.
    pub fn join(config: Config) -> Result<Communicator> {
        let (lobby, secret, began) =
            (config.root(None)?, Secret::of(&config.secret)?, Instant::now());
        let abort = config.abort.clone().unwrap_or_default();
        let must_stop = || abort.is_requested() || began.elapsed() >= config.timeout;
        loop {
            let (guest, invitation) =
                Guest::await_invitation(&lobby, secret.as_bytes(), &must_stop).map_err(|why| {
                    Error::Startup { reason: format!("cannot join through {lobby}: {why}") }
                })?;
            let Invitation { size, job_name, root, port } = invitation;
            let root = root.unwrap_or_else(|| lobby.clone().with_port(port).to_string());
            let (size, rank) = (size as usize, (size as usize).saturating_sub(1));
            let joined =
                Communicator::new(config.for_new_job(rank, size, root, job_name, JOIN_TIME));
            let met = |mut comm: Communicator| {
                comm.run(&Request::barrier().serving(Purpose::Grow)).map(|()| comm)
            };
            let outcome = joined.and_then(met);
            drop(guest);
            match outcome {
                Ok(comm) => {
                    return Ok(comm.settled(Timeout { time: config.timeout, is_overridden: false }));
                }
                // A member has failed meanwhile, and the others may yet go on.
                Err(Error::Lost { .. } | Error::Aborted { .. } | Error::Missing { .. })
                    if !must_stop() => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn combine<const N: usize>(&mut self, mut values: [u64; N], op: Op) -> Result<[u64; N]> {
        self.run(&Request::all_reduce_in_place(&mut values, op).serving(Purpose::Grow))
            .map(|()| values)
    }

    /// Has rank 0 listen. Gives this rank's settings and listener for the new group, and the way there for the newcomer.
    fn prepare_rendezvous(&mut self) -> Result<(Config, Option<TcpListener>, Invitation)> {
        let root = self.driver.lock().rank().peer_table().peers[0].clone();
        let listen = || {
            let listener =
                self.config.interfaces()?.listen(root.addr.ip()).map_err(Error::system)?;
            let port = listener.local_addr().map_err(Error::system)?.port();
            Ok((listener, [port.into(), getrandom::u64().map_err(Error::system)?]))
        };
        let opened: Result<Option<_>> = (self.rank() == 0).then(listen).transpose();
        let own = opened.iter().flatten().map(|(_, facts)| *facts).next();
        let [port, name] = self.combine(own.unwrap_or_default(), Op::Max)?;
        let listener = opened?.map(|(listener, _)| listener);
        let port = u16::try_from(port).ok().filter(|port| *port > 0);
        let port = port.ok_or_else(|| Error::system("rank 0 cannot listen for the new group"))?;

        // A wildcard address stands for the host at which this rank has met the others.
        let address = match self.config.root(None) {
            _ if !root.addr.ip().is_unspecified() => {
                SocketAddr::new(root.addr.ip(), port).to_string()
            }
            Ok(first) => first.with_port(port).to_string(),
            Err(_) => format!("{}:{port}", root.host),
        };
        let is_local = self.rank() == 0 && root.addr.ip().is_unspecified()
            || address.parse().is_ok_and(|it: Address| it.is_loopback());
        let (size, job_name) = (self.size() + 1, format!("grown-{name:016x}"));
        let invitation = Invitation {
            size: u32::try_from(size).unwrap_or(u32::MAX),
            job_name: job_name.clone(),
            root: (!is_local).then(|| address.clone()),
            port,
        };
        Ok((
            self.config.for_new_job(self.rank(), size, address, job_name, JOIN_TIME),
            listener,
            invitation,
        ))
    }

    /// Starts the new group, and gives it if all members have.
    fn start_beside(
        &mut self,
        mut config: Config,
        listener: Option<TcpListener>,
        mut guest: Option<Guest>,
    ) -> Result<Option<Communicator>> {
        let abort = AbortHandle::new();
        config.abort = Some(abort.clone());
        let outcome = std::sync::OnceLock::new();
        let has_started = std::thread::scope(|scope| {
            let start = || {
                _ = outcome.set(parking_lot::Mutex::new(Communicator::connect(config, listener)))
            };
            let has_thread = std::thread::Builder::new().spawn_scoped(scope, start).is_ok();
            let has_started = loop {
                let is_ok = outcome.get().map(|outcome| outcome.lock().is_ok());
                let has_failed = !has_thread
                    || is_ok == Some(false)
                    || guest.as_mut().is_some_and(Guest::has_gone);
                match self.combine([has_failed.into(), is_ok.is_none().into()], Op::Max) {
                    Ok([0, 1]) => std::thread::sleep(ROUND_TIME),
                    votes => break votes.map(|[has_failed, _]| has_failed == 0),
                }
            };
            abort.abort();
            has_started
        })?;
        match outcome.into_inner().map(parking_lot::Mutex::into_inner) {
            Some(Ok(grown)) if has_started => return Ok(Some(grown)),
            Some(Err(error)) if self.rank() == 0 && !matches!(error, Error::Aborted { .. }) => {
                tracing::warn!("a newcomer has not joined: {error}");
            }
            _ => {}
        }
        Ok(None)
    }

    /// Gives a new group its lasting timeout.
    fn settled(mut self, timeout: Timeout) -> Communicator {
        self.replace_timeout(timeout);
        self
    }
}
