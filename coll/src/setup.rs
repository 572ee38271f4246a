//! Turns a configuration into a running rank: opens the links, meets the others, and builds on the
//! facts that all ranks see alike.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Instant;

use ringspan_proto::control::{Activity, Cause, Command, Failure, Identity, Interfaces, Service};
use ringspan_proto::limits::WIRE_VERSION;
use ringspan_proto::{Card, Links, Mailbox, Mesh, Roster};

use crate::call::Seat;
use crate::config::{nccl, setting};
use crate::driver::Driver;
use crate::engine::{Cpu, Engine, Executor};
use crate::nics::Nics;
use crate::rank::Rank;
use crate::schedule::{Table, Topology};
use crate::watch::Watch;
use crate::wiring::Wiring;
use crate::{Config, Error, Lineage, Result, launcher, report};

/// Joins a group, and notes in `config` the address that a launcher has led to.
pub(crate) fn connect(config: &mut Config, listener: Option<TcpListener>) -> Result<Driver> {
    let (seat, began) = (config.seat()?, Instant::now());
    tracing::debug!("starting with {config:?}, and from NCCL's settings {:?}", config.borrowed);
    let (interfaces, nics) = (config.interfaces()?, Nics::open(config)?);
    nics.log(seat.rank);
    let mailbox = config.transport.shm.then(Mailbox::open).transpose().unwrap_or_else(|error| {
        tracing::warn!("rank {} cannot use shared memory: {error}", seat.rank);
        None
    });
    let may_offload = nics.is_infiniband() || config.sharp_shim.is_some();
    let card =
        Card { may_offload, ..Card::new(mailbox.as_ref().map(Mailbox::identity), nics.gbps()) };
    if seat.size == 1 {
        let roster = Arc::new(Roster { job: Default::default(), cards: vec![card] });
        return start(config, None, roster, mailbox, nics);
    }
    let identity = Identity {
        rank: seat.rank,
        size: seat.size,
        secret: config.secret.clone().into_bytes(),
        card,
        settings: config.agreed_settings(),
        timeout: config.timeout,
        version: WIRE_VERSION,
    };
    check_borrowed_interfaces(config, &interfaces)?;
    let (listener, beacon) = match listener {
        Some(listener) => (Some(listener), None),
        None => launcher::find_root(config)?.unzip(),
    };
    let root = config.root(listener.as_ref())?;
    tracing::debug!("rank {} of {} meets the others at {root}", seat.rank, seat.size);
    let service = Service::start(identity, root, listener, interfaces).map_err(Error::system)?;
    let roster = service.wait_started().map_err(|failure| report::explain(failure, None))?;
    drop(beacon);
    tracing::debug!("rank {} has met the others after {:.1?}", seat.rank, began.elapsed());
    start(config, Some(service), roster, mailbox, nics)
}

/// The control plane would find this out too, but would blame our own variable.
fn check_borrowed_interfaces(config: &Config, interfaces: &Interfaces) -> Result<()> {
    let (ours, theirs) = nccl::IFNAME;
    let named = Interfaces { names: interfaces.names.clone(), ports: None };
    if config.borrowed.has(nccl::IFNAME, &config.ifname)
        && let Err(ringspan_proto::Error::Unavailable(_)) = named.listen(Ipv4Addr::LOCALHOST.into())
    {
        let reason = format!("no interface that is up matches it; {ours}=auto overrides it");
        return Err(setting(theirs, &config.ifname, reason));
    }
    Ok(())
}

/// Leaves a group, and joins that of its survivors.
pub(crate) fn shrink(old: &mut Driver, config: &Config) -> Result<(Driver, Config, Lineage)> {
    let (service, mailbox) = old.retire()?;
    let Some(service) = service else {
        let lineage =
            Lineage { old_ranks: vec![0], last_call: old.rank.watch.activity.last_call() };
        return Ok((connect(&mut config.clone(), None)?, config.clone(), lineage));
    };
    let nics = Nics::open(config).unwrap_or_else(|error| Nics::none(&error));
    let survivors = old.elect(&service, nics.volunteer(&old.rank, config)?)?;
    let lineage = Lineage::from(&survivors);
    let (rank, size) = (survivors.rank as usize, lineage.old_ranks.len());
    let config = Config { rank, size, ..config.clone() };
    Ok((start(&config, Some(service), survivors.roster, mailbox, nics)?, config, lineage))
}

/// Builds a rank of a group that has met.
fn start(
    config: &Config,
    service: Option<Service>,
    roster: Arc<Roster>,
    mailbox: Option<Mailbox>,
    nics: Nics,
) -> Result<Driver> {
    let seat = config.seat()?;
    let wiring =
        Wiring::choose(&roster, config.transport).map_err(|reason| Error::Startup { reason })?;
    if let Some(why) = wiring.fallback.as_ref().filter(|_| seat.rank == 0) {
        tracing::warn!("using TCP between nodes, since {why}");
    }
    let links =
        wiring.links(seat.rank, mailbox, nics.required().unwrap_or_default(), config.queue_pairs);
    let activity = service.as_ref().map_or_else(Activity::default, Service::activity);
    let watch = Watch::new(seat.rank, config.timeout, activity);
    let assembly = Assembly { seat, roster, topology: Arc::new(wiring.topology()), links };
    let mut rank = assembly.finish(config.algorithm, Cpu, watch, 1).map_err(|error| {
        let cause = Cause::Link { rank: seat.rank, peer: None, reason: error.to_string() };
        let failure = Failure::at_startup(cause);
        service.iter().for_each(|service| service.command(Command::Fail(failure.clone())));
        Error::system(error)
    })?;
    rank.engine.gpu.is_direct = config.gpu_direct;
    Ok(Driver::new(rank, service))
}

/// The parts of a rank once its group has met, real or simulated.
pub(crate) struct Assembly {
    pub(crate) seat: Seat,
    pub(crate) roster: Arc<Roster>,
    pub(crate) topology: Arc<Topology>,
    pub(crate) links: Links,
}

impl Assembly {
    pub(crate) fn finish<E: Executor>(
        self,
        algorithm: Option<crate::Algorithm>,
        executor: E,
        watch: Watch,
        first_seq: u64,
    ) -> ringspan_proto::Result<Rank<E>> {
        let Assembly { seat, roster, topology, links } = self;
        let table = Table::new(Arc::clone(&topology), seat.reproducible, algorithm);
        let mesh = Mesh::new(seat.rank, Arc::clone(&roster), links)?;
        let engine = Engine::new(seat.rank, (topology, table), executor, &mesh)?;
        Ok(Rank::new(seat, roster, mesh, engine, watch, first_seq))
    }
}
