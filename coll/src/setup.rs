//! Turns a configuration into a running rank: opens the links, meets the others, and builds on the
//! facts that all ranks see alike.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Instant;

use ringspan_proto::control::{Cause, Failure};
use ringspan_proto::{Card, Links, Mailbox, Mesh, Roster};

use crate::call::Seat;
use crate::driver::Driver;
use crate::engine::{Cpu, Engine, Executor};
use crate::meeting::{self, Membership};
use crate::nics::Nics;
use crate::rank::Rank;
use crate::schedule::{Table, Topology};
use crate::watch::Watch;
use crate::wiring::Wiring;
use crate::{AbortHandle, Config, Error, Lineage, Result, report};

/// Joins a job.
pub(crate) fn connect(config: &Config, listener: Option<TcpListener>) -> Result<Driver> {
    let (seat, began) = (config.seat()?, Instant::now());
    tracing::debug!("starting with {config:?}, and from NCCL's settings {:?}", config.borrowed);
    config.interfaces()?;
    let nics = Nics::open(config)?;
    nics.log(seat.rank);
    let mailbox = config.transport.shm.then(Mailbox::open).transpose().unwrap_or_else(|error| {
        tracing::warn!("rank {} cannot use shared memory: {error}", seat.rank);
        None
    });
    let card = Card {
        job_rank: seat.rank,
        may_offload: nics.is_infiniband() || config.sharp_shim.is_some(),
        ..Card::new(mailbox.as_ref().map(Mailbox::identity), nics.gbps())
    };
    let membership = match seat.size {
        1 => Membership::alone(Arc::new(Roster { job: Default::default(), cards: vec![card] })),
        _ => meeting::join(config, &card, listener)?,
    };
    tracing::debug!("rank {} has met the others after {:.1?}", seat.rank, began.elapsed());
    let mut driver = start(config, membership, mailbox, nics)?;
    driver.await_links(|| config.abort.as_ref().is_some_and(AbortHandle::is_requested));
    Ok(driver)
}

/// Leaves a group, and joins that of its survivors.
pub(crate) fn shrink(old: &mut Driver, config: &Config) -> Result<(Driver, Config, Lineage)> {
    let (service, mailbox) = old.retire()?;
    let nics = Nics::open(config).unwrap_or_else(|error| Nics::none(&error));
    let (membership, lineage) = match service {
        Some(service) => {
            let survivors = old.elect(&service, nics.volunteer(&old.rank, config)?)?;
            let started = Membership::await_start(service, || Ok(()))?;
            (started.map_err(report::explain_startup)?, Lineage::from(&survivors))
        }
        None => {
            let last_call = old.rank.watch.activity.last_call();
            (
                Membership::alone(Arc::clone(&old.rank.roster)),
                Lineage { old_ranks: vec![0], last_call },
            )
        }
    };
    let rank = lineage.old_ranks.partition_point(|old| *old < config.rank);
    let config = Config { rank, size: lineage.old_ranks.len(), ..config.clone() };
    let mut driver = start(&config, membership, mailbox, nics)?;
    driver.rank.watch.is_timeout_overridden = old.rank.watch.is_timeout_overridden;
    driver.await_links(|| old.abort.is_requested());
    Ok((driver, config, lineage))
}

/// Builds a rank of a group that has met.
pub(crate) fn start(
    config: &Config,
    membership: Membership,
    mailbox: Option<Mailbox>,
    nics: Nics,
) -> Result<Driver> {
    let (seat, Membership { service, roster, activity }) = (config.seat()?, membership);
    let wiring =
        Wiring::choose(&roster, config.transport).map_err(|reason| Error::Startup { reason })?;
    if let Some(why) = wiring.fallback.as_ref().filter(|_| seat.rank == 0) {
        tracing::warn!("using TCP between nodes, since {why}");
    }
    let links =
        wiring.links(seat.rank, mailbox, nics.required().unwrap_or_default(), config.queue_pairs);
    let watch = Watch::new(seat.rank, config.timeout, activity);
    let assembly = Assembly { seat, roster, topology: Arc::new(wiring.topology()), links };
    let rank = match assembly.finish(config.algorithm, Cpu, watch, 1) {
        Ok(rank) => rank,
        Err(error) => {
            let cause = Cause::Link { rank: seat.rank, peer: None, reason: error.to_string() };
            service.iter().for_each(|it| it.fail_and_linger(Failure::at_startup(cause.clone())));
            return Err(Error::system(error));
        }
    };
    let mut driver = Driver::new(rank, service);
    driver.rank.engine.gpu.is_direct = config.gpu_direct;
    Ok(driver)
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
