//! Starts the ranks of a simulated job, and starts them again when it shrinks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ringspan_proto::control::sim::Network;
use ringspan_proto::control::{Abort, Command, Control, Event, Identity};
use ringspan_proto::limits::tree::MAX_CHILDREN;
use ringspan_proto::limits::{MAX_NICS, WIRE_VERSION};
use ringspan_proto::{Card, Links, Roster};
use ringspan_verbs::sim::{Drive, Fabric, FabricOptions};

use super::{Cluster, Host, Modelled, Options};
use crate::call::Seat;
use crate::config::setting;
use crate::nics::Nics;
use crate::schedule::Topology;
use crate::setup::Assembly;
use crate::watch::Watch;
use crate::wiring::Wiring;
use crate::{Config, Error, Lineage, Result, Transport, report};

/// The longest that a control message takes.
const CONTROL_DELAY: Duration = Duration::from_micros(100);

impl Cluster {
    /// Builds the fabric and starts the ranks. One that a fault keeps from starting gives its error
    /// to every call.
    ///
    /// # Errors
    ///
    /// If an option is out of range, or the devices refuse what a rank needs.
    pub fn new(options: &Options) -> Result<Cluster> {
        let size = options.check()?;
        let fabric = Fabric::new(FabricOptions { drive: Drive::Stepped, ..options.fabric.clone() });
        let host = |_| Host {
            devices: (0..options.nics).map(|_| fabric.add_device(options.device.clone())).collect(),
            ..Host::default()
        };
        let mut cluster = Cluster {
            hosts: (0..size).map(host).collect(),
            switches: Vec::new(),
            members: (0..options.ranks).collect(),
            network: start_control(options, size),
            options: options.clone(),
            fabric,
            agenda: BTreeSet::new(),
            faults: VecDeque::new(),
            woken: Vec::new(),
            elapsed: Duration::ZERO,
            late_writes: Vec::new(),
        };
        options.faults.iter().try_for_each(|(at, fault)| cluster.inject(*at, fault.clone()))?;
        let rosters = cluster.await_events(cluster.members.clone(), |event| match event {
            Event::Started(roster) => Some(Ok(roster)),
            Event::Failed(failure) => Some(Err(report::explain(failure, None))),
            _ => None,
        });
        let mut topology = None;
        for (host, roster) in rosters {
            let (rank, nics) = (u32::try_from(host).unwrap_or(size), cluster.nics(host));
            match cluster.seat(host, rank, roster, nics?, &mut topology) {
                Err(error) if !options.faults.is_empty() => cluster.exit(host, error),
                seated => seated?,
            }
        }
        options.fan_in.map(|fan_in| cluster.build_tree(fan_in)).transpose()?;
        Ok(cluster)
    }

    /// Has every rank call `shrink`, and gives each one's outcome. The ranks are then those of the
    /// group that has gone on, if any has.
    pub fn shrink(&mut self) -> Vec<Result<Lineage>> {
        let (start, members) = (self.now(), std::mem::take(&mut self.members));
        let mut nics = BTreeMap::new();
        let mut roster = None;
        for &host in &members {
            self.take_events(host);
            let Host { rank: Some(rank), ended: None, .. } = &mut self.hosts[host] else {
                continue;
            };
            roster = Some(Arc::clone(&rank.roster));
            rank.abort(Abort::Shrink);
            rank.retire();
            self.send_commands(host);
            match self.volunteer(host) {
                Ok(opened) => drop(nics.insert(host, opened)),
                Err(error) => self.exit(host, error),
            }
        }
        let mut outcomes = self.await_events(nics.keys().copied().collect(), |event| match event {
            Event::Shrunk(outcome) => {
                Some(outcome.map_err(|cause| report::explain_shrink(cause, roster.as_deref())))
            }
            _ => None,
        });
        self.elapsed = self.now() - start;
        let mut topology = None;
        let conclude = |host: &usize| {
            let (Some(survivors), Some(nics)) = (outcomes.remove(host), nics.remove(host)) else {
                return Err(self.hosts[*host].ended.clone().unwrap_or_else(hang));
            };
            let lineage = Lineage::from(&survivors);
            self.members = lineage.old_ranks.iter().map(|rank| members[*rank]).collect();
            if let Err(error) =
                self.seat(*host, survivors.rank, survivors.roster, nics, &mut topology)
            {
                self.exit(*host, error);
            }
            Ok(lineage)
        };
        members.iter().map(conclude).collect()
    }

    fn config(&self, host: usize) -> Config {
        let rank = self.hosts[host].rank.as_ref().map_or(0, |rank| rank.seat.rank as usize);
        let mut config = Config::new(rank, self.options.ranks, "");
        (config.transport, config.timeout) = (Transport::VERBS, self.options.timeout);
        config.simulated_devices.clone_from(&self.hosts[host].devices);
        config
    }

    fn nics(&self, host: usize) -> Result<Nics> {
        Nics::open(&self.config(host))
    }

    fn volunteer(&mut self, host: usize) -> Result<Nics> {
        let nics = self.nics(host)?;
        if let Some(rank) = &self.hosts[host].rank {
            let volunteer = nics.volunteer(rank, &self.config(host))?;
            self.network.command(host, Command::Shrink(volunteer));
        }
        Ok(nics)
    }

    /// Runs until each of these hosts has ended, or has had an event that `outcome` takes for its
    /// last. One whose outcome is an error exits.
    fn await_events<T>(
        &mut self,
        hosts: Vec<usize>,
        outcome: impl Fn(Event) -> Option<Result<T>>,
    ) -> BTreeMap<usize, T> {
        let mut waiting = BTreeSet::from_iter(hosts.iter().copied());
        let (mut outcomes, mut woken) = (BTreeMap::new(), hosts);
        loop {
            for host in woken {
                let events = std::iter::from_fn(|| self.network.poll_event(host));
                if !waiting.contains(&host) {
                    continue;
                } else if self.hosts[host].ended.is_none() {
                    match events.filter_map(&outcome).next() {
                        Some(Ok(value)) => drop(outcomes.insert(host, value)),
                        Some(Err(error)) => self.exit(host, error),
                        None => continue,
                    }
                }
                waiting.remove(&host);
            }
            let Some(next) = self.next_event().filter(|_| !waiting.is_empty()) else { break };
            self.advance_towards(next);
            woken = std::mem::take(&mut self.woken);
        }
        waiting.into_iter().for_each(|host| self.exit(host, hang()));
        outcomes
    }

    /// Builds a rank. The `topology` of its group is worked out once.
    fn seat(
        &mut self,
        host: usize,
        rank: u32,
        roster: Arc<Roster>,
        nics: Nics,
        topology: &mut Option<Arc<Topology>>,
    ) -> Result<()> {
        let options = &self.options;
        let topology = match topology {
            Some(topology) => Arc::clone(topology),
            None => {
                let wiring = Wiring::choose(&roster, Transport::VERBS).map_err(Error::system)?;
                Arc::clone(topology.insert(Arc::new(wiring.topology())))
            }
        };
        let nics = nics.required().map_err(Error::system)?;
        let assembly = Assembly {
            seat: Seat { rank, size: roster.size(), reproducible: options.reproducible },
            roster,
            topology,
            links: Links { mailbox: None, nics, pairs_per_nic: options.queue_pairs },
        };
        let watch = Watch::new(rank, options.timeout, self.network.control(host).activity());
        let executor = Modelled::new(options, &self.fabric, &self.hosts[host].devices);
        let rank = assembly.finish(options.algorithm, executor, watch, options.first_call);
        self.hosts[host].rank = Some(rank.map_err(Error::system)?);
        Ok(())
    }
}

fn hang() -> Error {
    Error::system("this rank would wait for ever")
}

impl Options {
    /// Gives the number of ranks.
    fn check(&self) -> Result<u32> {
        let mut config = Config::new(0, self.ranks, "");
        (config.queue_pairs, config.timeout) = (self.queue_pairs, self.timeout);
        if !(1..=MAX_NICS).contains(&self.nics) {
            return Err(setting("nics", self.nics, format!("a rank has 1 to {MAX_NICS}")));
        }
        if let Some(fan_in) = self.fan_in.filter(|it| !(2..=MAX_CHILDREN).contains(it)) {
            return Err(setting(
                "fan_in",
                fan_in,
                format!("a switch has 2 to {MAX_CHILDREN} children"),
            ));
        }
        for (name, rate) in [
            ("link_gbps", self.fabric.timing.link_gbps),
            ("copy_bytes_per_ns", self.rates.copy_bytes_per_ns),
            ("reduce_bytes_per_ns", self.rates.reduce_bytes_per_ns),
        ] {
            if !(1e-3..=1e6).contains(&rate) {
                return Err(setting(name, rate, "a rate is from 0.001 to 1000000"));
            }
        }
        Ok(config.seat()?.size)
    }
}

fn start_control(options: &Options, size: u32) -> Network {
    // The table learns what a real job's would: the NICs' rate, and no other part of the model.
    #[expect(clippy::cast_possible_truncation, reason = "the rate has been checked")]
    let gbps = (options.fabric.timing.link_gbps * options.nics as f64).round() as u32;
    let card = |rank| Card {
        addr: Network::address(rank),
        host: format!("node-{rank}"),
        pid: 1,
        node: None,
        cpus: 1,
        rdma_gbps: Ok(gbps),
        may_offload: false,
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
