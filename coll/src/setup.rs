//! Turns a configuration into a running rank: opens the links, meets the others, and settles the
//! facts that all ranks must see alike.

use std::net::TcpListener;
use std::sync::Arc;

use ringspan_proto::control::{Activity, Cause, Command, Failure, Identity, Service};
use ringspan_proto::limits::{EAGER_BYTES, WIRE_VERSION};
use ringspan_proto::{Card, Links, Mailbox, Mesh, Nic, Roster};

use crate::call::Seat;
use crate::driver::Driver;
use crate::engine::{Cpu, Engine};
use crate::rank::Rank;
use crate::schedule::{LinkCost, Table, Topology};
use crate::watch::Watch;
use crate::{Config, Error, Result, Transport, report};

// The costs must be the same on every rank, so they are typical ones and not measured here.
pub(crate) const SHM_COST: LinkCost =
    LinkCost { latency_ns: 150.0, message_ns: 50.0, bytes_per_ns: 10.0, eager_bytes: u64::MAX };
const TCP_COST: LinkCost = LinkCost {
    latency_ns: 20_000.0,
    message_ns: 4000.0,
    bytes_per_ns: 1.25,
    eager_bytes: u64::MAX,
};

pub(crate) fn verbs_cost(gbps: u32) -> LinkCost {
    let bytes_per_ns = f64::from(gbps.max(1)) / 8.0;
    LinkCost { latency_ns: 1000.0, message_ns: 100.0, bytes_per_ns, eager_bytes: EAGER_BYTES }
}

/// How a job's ranks are connected.
struct Wiring {
    /// For each rank, the lowest one with which it shares memory.
    node_of: Vec<u32>,
    /// The rate of the slowest rank's NICs, if nodes are joined by verbs.
    verbs_gbps: Option<u32>,
    /// Why TCP is used though verbs was allowed.
    fallback: Option<String>,
}

impl Wiring {
    /// A function of the roster and an agreed setting, so every rank gets the same answer.
    fn choose(roster: &Roster, transport: Transport) -> std::result::Result<Wiring, String> {
        let mut leaders = std::collections::BTreeMap::new();
        let leader = |(rank, card): (u32, &Card)| {
            card.node.map_or(rank, |(node, _)| *leaders.entry(node).or_insert(rank))
        };
        let node_of: Vec<u32> = (0..).zip(&roster.cards).map(leader).collect();
        let Some(stranger) = node_of.iter().position(|leader| *leader != 0) else {
            return Ok(Wiring { node_of, verbs_gbps: None, fallback: None });
        };
        let who = |rank: usize| format!("rank {rank} ({})", roster.cards[rank].host);
        let slowest =
            roster.cards.iter().enumerate().try_fold(u32::MAX, |slowest, (rank, card)| {
                let lacking = |why| format!("{} cannot use RDMA: {why}", who(rank));
                card.rdma_gbps.as_ref().map(|gbps| slowest.min(*gbps)).map_err(lacking)
            });
        match slowest {
            Ok(gbps) => Ok(Wiring { node_of, verbs_gbps: Some(gbps), fallback: None }),
            Err(why) if transport.tcp => {
                Ok(Wiring { node_of, verbs_gbps: None, fallback: transport.verbs.then_some(why) })
            }
            Err(why) if transport.verbs => {
                Err(format!("the transport is `{transport}`, but {why}"))
            }
            Err(_) => Err(format!(
                "the transport is `{transport}`, but {} cannot share memory with {}; allow verbs or \
                 tcp as well",
                who(stranger),
                who(0)
            )),
        }
    }
}

fn open_nics(config: &Config) -> Result<std::result::Result<Vec<Nic>, String>> {
    let (filter, options) = (config.device_filter()?, config.port_options());
    if !config.transport.verbs {
        return Ok(Err(String::new()));
    }
    #[cfg(feature = "sim")]
    if !config.simulated_devices.is_empty() {
        let nics = config.simulated_devices.iter().map(|device| Nic::new(device.clone(), &options));
        return Ok(nics.collect::<std::result::Result<_, _>>().map_err(|error| error.to_string()));
    }
    if config.fork_safe
        && let Err(error) = ringspan_verbs::enable_fork_safety()
        && error.errno().is_some()
    {
        tracing::warn!("a fork may corrupt transfers that are under way: {error}");
    }
    Ok(Nic::open(&filter, &options).map_err(|error| error.to_string()))
}

/// Joins a group. Also gives the rank's place among those on its host.
pub(crate) fn connect(config: &Config, listener: Option<TcpListener>) -> Result<(Driver, usize)> {
    let seat = config.seat()?;
    let (interfaces, nics) = (config.interfaces()?, open_nics(config)?);
    let mailbox = config.transport.shm.then(Mailbox::open).transpose().unwrap_or_else(|error| {
        tracing::warn!("rank {} cannot use shared memory: {error}", seat.rank);
        None
    });
    // A card has a size limit, and a reason with many devices in it can be long.
    let gbps = nics.as_ref().map(|nics| nics.iter().map(Nic::gbps).sum());
    let gbps = gbps.map_err(|why| why.chars().take(200).collect());
    let card = Card::new(mailbox.as_ref().map(Mailbox::identity), gbps);

    let (service, roster) = if seat.size == 1 {
        (None, Arc::new(Roster { job: Default::default(), cards: vec![card] }))
    } else {
        let identity = Identity {
            rank: seat.rank,
            size: seat.size,
            secret: config.secret.clone().into_bytes(),
            card,
            settings: config.agreed_settings(),
            timeout: config.timeout,
            version: WIRE_VERSION,
        };
        let root = config.root(listener.as_ref())?;
        let service =
            Service::start(identity, root, listener, interfaces).map_err(Error::system)?;
        let roster = service.wait_started().map_err(|failure| report::explain(failure, None))?;
        (Some(service), roster)
    };

    let wiring =
        Wiring::choose(&roster, config.transport).map_err(|reason| Error::Startup { reason })?;
    if let Some(why) = wiring.fallback.as_ref().filter(|_| seat.rank == 0) {
        tracing::warn!("using TCP between nodes, since {why}");
    }
    let node = wiring.node_of[config.rank];
    let links = Links {
        mailbox: mailbox
            .filter(|_| wiring.node_of.iter().filter(|it| **it == node).nth(1).is_some()),
        nics: nics.ok().filter(|_| wiring.verbs_gbps.is_some()).unwrap_or_default(),
        pairs_per_nic: config.queue_pairs,
    };
    let topology =
        Topology::new(&wiring.node_of, SHM_COST, wiring.verbs_gbps.map_or(TCP_COST, verbs_cost));
    let activity = service.as_ref().map_or_else(Activity::default, Service::activity);
    let watch = Watch::new(seat.rank, config.timeout, activity);
    let assembly =
        Assembly { seat, roster: Arc::clone(&roster), topology: Arc::new(topology), links };
    let rank = assembly.finish(config.algorithm, Cpu, watch, 1).map_err(|error| {
        let cause = Cause::Link { rank: seat.rank, peer: None, reason: error.to_string() };
        service
            .iter()
            .for_each(|service| service.command(Command::Fail(Failure::at_startup(cause.clone()))));
        Error::system(error)
    })?;

    let own = &roster.cards[config.rank];
    let same_host = |card: &&Card| match (card.node, own.node) {
        (Some((theirs, _)), Some((ours, _))) => theirs == ours,
        _ => card.host == own.host && card.addr.ip() == own.addr.ip(),
    };
    let local_rank = roster.cards[..config.rank].iter().filter(same_host).count();
    let neighbours = roster.cards.iter().filter(|card| card.host == own.host).count();
    Ok((Driver::new(rank, service, neighbours), local_rank))
}

/// The parts of a rank once its group has met, real or simulated.
pub(crate) struct Assembly {
    pub(crate) seat: Seat,
    pub(crate) roster: Arc<Roster>,
    pub(crate) topology: Arc<Topology>,
    pub(crate) links: Links,
}

impl Assembly {
    pub(crate) fn finish<E: crate::engine::Executor>(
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
