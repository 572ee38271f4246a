//! Turns a configuration into a running rank: opens its mailbox and NICs, meets the others, and builds
//! on the facts that all ranks then see alike.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Instant;

use ringspan_proto::control::{Cause, Event, Failure, Notice, Timeout};
use ringspan_proto::transport::shm::Mailbox;
use ringspan_proto::{PeerInfo, PeerTable};

use super::config::Config;
use super::nics::Nics;
use super::rails::{RailSearch, Surveyed};
use super::rendezvous::{self, Membership};
use super::transport_plan::TransportPlan;
use crate::backend::{self, cpu::Cpu, cpu::Scratch};
use crate::driver::Driver;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::failure::{Watch, report};
use crate::rank::Rank;
use crate::schedule::Table;

/// One rank of a group that has started.
pub(crate) struct Group {
    pub(crate) driver: Driver,
    /// Its `rank` and `size` are those of this group.
    pub(crate) config: Config,
    /// Set if the rank shares memory with others. A group that shrinks from this one goes on using it.
    pub(crate) mailbox: Option<Mailbox>,
    /// Why its nodes are joined by TCP, though verbs was allowed.
    pub(crate) why_tcp: Option<String>,
    /// Set if it has failed before its first call. Every call then gives that error.
    failure: Option<Failure>,
}

/// Joins a job.
pub(crate) fn connect(config: Config, listener: Option<TcpListener>) -> Result<Group> {
    let (own, began) = (config.rank_info()?, Instant::now());
    tracing::debug!("starting with {config:?}, and from NCCL's settings {:?}", config.inherited);
    config.interfaces()?;
    let nics = Nics::open(&config)?;
    nics.log(own.rank);
    let mailbox = config.transport.shm.then(Mailbox::open).transpose().unwrap_or_else(|error| {
        tracing::warn!("rank {} cannot use shared memory: {error}", own.rank);
        None
    });
    let info = PeerInfo {
        job_rank: own.rank,
        nearest_nics: nics.nearest(),
        may_use_gpu: backend::may_use_gpu(config.gpu_direct_here()),
        may_offload: nics.is_infiniband() || config.sharp_shim.is_some(),
        ..PeerInfo::new(mailbox.as_ref().map(Mailbox::identity), nics.gbps())
    };
    let membership = match own.size {
        1 => Membership::alone(Arc::new(PeerTable { job: Default::default(), peers: vec![info] })),
        _ => rendezvous::join(&config, &info, listener)?,
    };
    tracing::debug!("rank {} has met the others after {:.1?}", own.rank, began.elapsed());
    let timeout = Timeout { time: config.timeout, is_overridden: false };
    let abort = config.abort.clone().unwrap_or_default();
    start(config, timeout, membership, (mailbox, nics), &mut || abort.is_requested())?
        .unless_failed()
}

impl Group {
    /// Gives the error if the group has failed while it started.
    pub(super) fn unless_failed(mut self) -> Result<Group> {
        let Some(failure) = self.failure.take() else { return Ok(self) };
        let error = report::explain(failure, Some(self.driver.rank().peer_table()));
        self.driver.close();
        Err(error)
    }
}

/// Builds a rank of a group that has met. Its waits for the others end when `must_stop` says so.
pub(super) fn start(
    mut config: Config,
    timeout: Timeout,
    membership: Membership,
    (mailbox, nics): (Option<Mailbox>, Nics),
    must_stop: &mut dyn FnMut() -> bool,
) -> Result<Group> {
    let own = config.rank_info()?;
    let Membership { service, peer_table, activity } = membership;
    let mut plan = TransportPlan::choose(&peer_table, config.transport)
        .map_err(|reason| Error::Startup { reason })?;
    let (watch, origin) = (Watch::new(own.rank, timeout, activity), Instant::now());
    let nics = nics.share_out(&peer_table.peers, config.rank).unwrap_or_default();
    let needs_survey = nics.iter().all(|nic| nic.rail().is_none());
    let (surveyed, notices) = match (plan.verbs_nodes(), &service) {
        (Some(node_of), Some(service)) if needs_survey => {
            RailSearch::new(own.rank, &peer_table, node_of, nics, watch, config.transport.tcp)
                .run(service, origin, must_stop)
        }
        _ => (Surveyed::skipped(watch, nics, peer_table), Vec::new()),
    };
    let Surveyed { watch, nics, peer_table, why_tcp, failure } = surveyed;
    why_tcp.into_iter().for_each(|why| plan.fall_back_to_tcp(why));
    if failure.is_none() {
        plan.follow_rails(&peer_table, config.transport)
            .map_err(|reason| Error::Startup { reason })?;
    }
    if let Some(why) = plan.why_tcp().filter(|_| own.rank == 0) {
        tracing::warn!("using TCP between nodes, since {why}");
    }
    if let Some(what) = plan.describe_stranded().filter(|_| own.rank == 0 && needs_survey) {
        tracing::warn!("{what}; `ringspan doctor` names the ports");
    }
    let machine = plan.machine_of(own.rank);
    let mailbox = mailbox.filter(|_| plan.neighbours(own.rank) > 0);
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    let choose_threads = || config.threads.unwrap_or_else(|| plan.threads(own.rank, cores()));
    let job_shared = config.job_shared.get_or_insert_default();
    let threads = *job_shared.threads.get_or_insert_with(choose_threads);
    let (shelf, helpers) = (job_shared.scratch.clone(), job_shared.helpers.clone());
    let parts = plan.transports(own.rank, mailbox.clone(), nics, &config).and_then(|transports| {
        let scratch = Scratch::new(
            shelf,
            plan.scratch_bytes(own.rank),
            transports.has_neighbours(),
            &transports,
        )?;
        Ok((
            Cpu::new(machine.cpu_profile())
                .with_threads(threads)
                .sharing(helpers)
                .with_scratch(scratch),
            transports,
        ))
    });
    let (cpu, transports) = parts.map_err(|error| {
        let cause = Cause::Link { rank: own.rank, peer: None, reason: error.to_string() };
        if let Some(service) = service.as_ref().filter(|_| failure.is_none()) {
            let is_linked = notices.iter().any(|it| matches!(it, Notice::Event(Event::Linked)));
            service.fail_and_linger(Failure::at_startup(cause), is_linked, watch.has_failed());
        }
        Error::system(error)
    })?;
    let table = Table::new(Arc::new(plan.topology()), own.reproducible, config.algorithm);
    let backends = backend::all(Box::new(cpu), config.gpu_direct_here());
    let engine = Engine::new(own.rank, table, backends, plan.may_use_gpus());
    let rank = Rank::new(own, peer_table, transports, engine, watch, 1);
    let mut driver = Driver::new(rank, service, origin, machine.is_crowded());
    notices.into_iter().for_each(|notice| driver.handle_notice(notice));
    driver.await_links(must_stop);
    Ok(Group { driver, config, mailbox, why_tcp: plan.why_tcp().map(str::to_owned), failure })
}
