//! Starts the ranks of a simulated job.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ringspan_proto::control::sim::Network;
use ringspan_proto::control::{Control, Event, Identity};
use ringspan_proto::limits::{MAX_NICS, WIRE_VERSION};
use ringspan_proto::{Card, Links, Nic, Roster};
use ringspan_verbs::PortOptions;
use ringspan_verbs::sim::{Drive, Fabric, FabricOptions};

use super::{Cluster, Modelled, Node, Options};
use crate::call::Seat;
use crate::config::setting;
use crate::schedule::Topology;
use crate::setup::{Assembly, SHM_COST, verbs_cost};
use crate::watch::Watch;
use crate::{Config, Error, Result, report};

/// The longest that a control message takes.
const CONTROL_DELAY: Duration = Duration::from_micros(100);

impl Cluster {
    /// Builds the fabric and starts the ranks.
    ///
    /// # Errors
    ///
    /// If an option is out of range, or the devices refuse what a rank needs.
    pub fn new(options: &Options) -> Result<Cluster> {
        let mut config = Config::new(0, options.ranks, "");
        (config.queue_pairs, config.timeout) = (options.queue_pairs, options.timeout);
        let size = config.seat()?.size;
        if !(1..=MAX_NICS).contains(&options.nics) {
            return Err(setting("nics", options.nics, format!("a rank has 1 to {MAX_NICS}")));
        }
        for (name, rate) in [
            ("link_gbps", options.fabric.timing.link_gbps),
            ("copy_bytes_per_ns", options.rates.copy_bytes_per_ns),
            ("reduce_bytes_per_ns", options.rates.reduce_bytes_per_ns),
        ] {
            if !(1e-3..=1e6).contains(&rate) {
                return Err(setting(name, rate, "a rate is from 0.001 to 1000000"));
            }
        }
        let fabric = Fabric::new(FabricOptions { drive: Drive::Stepped, ..options.fabric.clone() });
        let mut network = start_control(options, size);
        let roster = meet(&mut network, options.ranks)?;
        fabric.advance(network.now());

        // The table learns what a real job's would: the NICs' rate, and no other part of the model.
        #[expect(clippy::cast_possible_truncation, reason = "the rate has been checked")]
        let cost =
            verbs_cost((options.fabric.timing.link_gbps * options.nics as f64).round() as u32);
        let topology = Arc::new(Topology::new(&(0..size).collect::<Vec<_>>(), SHM_COST, cost));
        let start = |rank: u32| {
            let devices: Vec<_> =
                (0..options.nics).map(|_| fabric.add_device(options.device.clone())).collect();
            let nics =
                devices.iter().map(|device| Nic::new(device.clone(), &PortOptions::default()));
            let nics = nics.collect::<ringspan_proto::Result<_>>()?;
            let assembly = Assembly {
                seat: Seat { rank, size, reproducible: options.reproducible },
                roster: Arc::clone(&roster),
                topology: Arc::clone(&topology),
                links: Links { mailbox: None, nics, pairs_per_nic: options.queue_pairs },
            };
            let watch =
                Watch::new(rank, options.timeout, network.control(rank as usize).activity());
            let rank = assembly.finish(
                options.algorithm,
                Modelled::new(options, &fabric, &devices),
                watch,
                options.first_call,
            )?;
            Ok(Node {
                rank,
                devices,
                in_call: false,
                due: None,
                busy_until: Duration::ZERO,
                dies_at: None,
            })
        };
        let nodes =
            (0..size).map(start).collect::<ringspan_proto::Result<_>>().map_err(Error::system)?;
        let (agenda, elapsed) = (BTreeSet::new(), Duration::ZERO);
        Ok(Cluster { nodes, fabric, network, nics: options.nics, agenda, elapsed })
    }
}

fn start_control(options: &Options, size: u32) -> Network {
    let card = |rank| Card {
        addr: Network::address(rank),
        host: format!("node-{rank}"),
        pid: 1,
        node: None,
        rdma_gbps: Ok(1),
    };
    let roster = (!options.rendezvous)
        .then(|| Arc::new(Roster { job: [1; 16], cards: (0..size).map(card).collect() }));
    let mut random = fastrand::Rng::with_seed(options.fabric.seed);
    let mut network = Network::new(random.u64(..), CONTROL_DELAY);
    for rank in 0..size {
        let (secret, settings) = Default::default();
        let (timeout, version) = (options.timeout, WIRE_VERSION);
        let identity =
            Identity { rank, size, secret, card: card(rank), settings, timeout, version };
        let entropy = std::array::from_fn(|_| random.u8(..));
        network.add(match &roster {
            Some(roster) => Control::with_roster(identity, entropy, Arc::clone(roster)),
            None => Control::new(identity, entropy),
        });
    }
    network
}

/// Runs the rendezvous until every rank has its outcome.
fn meet(network: &mut Network, ranks: usize) -> Result<Arc<Roster>> {
    let mut roster = None;
    for rank in 0..ranks {
        let event = loop {
            match (network.poll_event(rank), network.next_event()) {
                (None, Some(next)) => network.advance(next),
                (event, _) => break event,
            }
        };
        match event {
            Some(Event::Started(theirs)) => drop(roster.get_or_insert(theirs)),
            Some(Event::Failed(failure)) => return Err(report::explain(failure, None)),
            _ => break,
        }
    }
    roster.ok_or_else(|| Error::Startup { reason: "the simulated ranks never met".to_owned() })
}
