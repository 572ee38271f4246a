//! Starts the ranks of a simulated job.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ringspan_proto::control::sim::Network;
use ringspan_proto::control::{Activity, Event, Identity};
use ringspan_proto::limits::MAX_NICS;
use ringspan_proto::limits::tree::MAX_CHILDREN;
use ringspan_proto::{Card, Links, Roster};
use ringspan_verbs::sim::{Drive, Fabric, FabricOptions};

use super::{Cluster, Fault, Host, Modelled, Options};
use crate::call::Seat;
use crate::config::setting;
use crate::nics::Nics;
use crate::schedule::Topology;
use crate::setup::Assembly;
use crate::watch::Watch;
use crate::wiring::Wiring;
use crate::{Config, Error, Result, Transport, report};

/// The longest that a control message takes.
const CONTROL_DELAY: Duration = Duration::from_micros(100);

/// What the control plane gives a rank of a new group.
pub(super) struct Started {
    rank: u32,
    roster: Arc<Roster>,
    activity: Activity,
}

impl Started {
    /// The outcome of a start, if this event is one.
    pub(super) fn from(event: Event) -> Option<Result<Started>> {
        match event {
            Event::Started { rank, roster, activity } => {
                Some(Ok(Started { rank, roster, activity }))
            }
            Event::Failed(failure) => Some(Err(report::explain(failure, None))),
            _ => None,
        }
    }
}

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
            groups_made: 0,
            breaches: Vec::new(),
        };
        options.faults.iter().try_for_each(|(at, fault)| cluster.inject(*at, fault.clone()))?;
        let mut topology = None;
        for (host, started) in cluster.await_events(cluster.members.clone(), Started::from) {
            cluster.check_one_job(host, &started.roster);
            match cluster
                .nics(host)
                .and_then(|nics| cluster.seat(host, started, nics, &mut topology))
            {
                Err(error) if !options.faults.is_empty() => cluster.give_up(host, error),
                seated => seated?,
            }
        }
        cluster.await_links(&cluster.members.clone());
        options.fan_in.map(|fan_in| cluster.build_tree(fan_in)).transpose()?;
        Ok(cluster)
    }

    /// Starts another job of the same size at the same address. It has only control planes.
    pub(super) fn start_second_job(&mut self) {
        let (first, size) = (self.network.size(), self.options.check().unwrap_or(0));
        for rank in 0..size {
            let mut identity = identity(&self.options, rank, size);
            (identity.card.pid, identity.settles) = (1 + u32::try_from(first).unwrap_or(0), true);
            self.network.add(identity, None);
        }
    }

    /// Takes the events of a process of a second job, which exits if it cannot start.
    pub(super) fn follow_second_job(&mut self, process: usize) {
        while let Some(event) = self.network.poll_event(process, Default::default()) {
            match Started::from(event) {
                Some(Ok(started)) => self.check_one_job(process, &started.roster),
                Some(Err(_)) => self.network.kill(process),
                None => {}
            }
        }
    }

    /// The processes of one job have one id.
    fn check_one_job(&mut self, process: usize, roster: &Roster) {
        let has_second_job = self.network.size() > self.hosts.len();
        if has_second_job && roster.cards.iter().any(|card| card.pid != roster.cards[0].pid) {
            self.breaches.push(format!("process {process} is in a group of two jobs' ranks"));
        }
    }

    pub(super) fn config(&self, host: usize) -> Config {
        let rank = self.hosts[host].rank.as_ref().map_or(0, |rank| rank.seat.rank as usize);
        let mut config = Config::new(rank, self.options.ranks, "");
        (config.transport, config.timeout) = (Transport::VERBS, self.options.timeout);
        config.simulated_devices.clone_from(&self.hosts[host].devices);
        config
    }

    pub(super) fn nics(&self, host: usize) -> Result<Nics> {
        Nics::open(&self.config(host))
    }

    /// Runs until each of these hosts is linked to its neighbours, or has ended.
    pub(super) fn await_links(&mut self, hosts: &[usize]) {
        for &host in hosts {
            loop {
                self.take_events(host);
                let Host { rank: Some(rank), ended: None, .. } = &self.hosts[host] else { break };
                let Some(next) = self.next_event().filter(|_| !rank.watch.is_linked) else { break };
                self.advance_towards(next);
            }
        }
    }

    /// Runs until each of these hosts has ended, or has had an event that `outcome` takes for its
    /// last. One whose outcome is an error exits.
    pub(super) fn await_events<T>(
        &mut self,
        hosts: Vec<usize>,
        outcome: impl Fn(Event) -> Option<Result<T>>,
    ) -> BTreeMap<usize, T> {
        let mut waiting = BTreeSet::from_iter(hosts.iter().copied());
        let (mut outcomes, mut woken) = (BTreeMap::new(), hosts);
        loop {
            for host in woken {
                let handle = self.hosts[host].handle;
                let events = std::iter::from_fn(|| self.network.poll_event(host, handle));
                if !waiting.contains(&host) {
                    continue;
                } else if self.hosts[host].ended.is_none() {
                    match events.filter_map(&outcome).next() {
                        Some(Ok(value)) => drop(outcomes.insert(host, value)),
                        Some(Err(error)) => self.give_up(host, error),
                        None => continue,
                    }
                }
                waiting.remove(&host);
            }
            let Some(next) = self.next_event().filter(|_| !waiting.is_empty()) else { break };
            self.advance_towards(next);
            woken = std::mem::take(&mut self.woken);
        }
        waiting.into_iter().for_each(|host| self.give_up(host, hang()));
        outcomes
    }

    /// Builds a rank. The `topology` of its group is worked out once.
    pub(super) fn seat(
        &mut self,
        host: usize,
        Started { rank, roster, activity }: Started,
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
        let watch = Watch::new(rank, options.timeout, activity);
        let executor = Modelled::new(options, &self.fabric, &self.hosts[host].devices);
        let rank = assembly.finish(options.algorithm, executor, watch, options.first_call);
        self.hosts[host].rank = Some(rank.map_err(Error::system)?);
        Ok(())
    }
}

pub(super) fn hang() -> Error {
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

fn identity(options: &Options, rank: u32, size: u32) -> Identity {
    // The table learns what a real job's would: the NICs' rate, and no other part of the model.
    #[expect(clippy::cast_possible_truncation, reason = "the rate has been checked")]
    let gbps = (options.fabric.timing.link_gbps * options.nics as f64).round() as u32;
    let card = Card {
        job_rank: rank,
        addr: Network::address(rank as usize),
        host: format!("node-{rank}"),
        pid: 1,
        node: None,
        cpus: 1,
        rdma_gbps: Ok(gbps),
        may_offload: false,
    };
    // A job that another may meet in its start-up has no name, as they would not mix otherwise.
    let settles = options.faults.iter().any(|(_, fault)| matches!(fault, Fault::SecondJob));
    Identity { settles, ..Identity::new(rank, size, b"", card, options.timeout) }
}

fn start_control(options: &Options, size: u32) -> Network {
    let cards = || (0..size).map(|rank| identity(options, rank, size).card).collect();
    let roster = (!options.rendezvous).then(|| Arc::new(Roster { job: [1; 16], cards: cards() }));
    let mut network = Network::new(options.fabric.seed, CONTROL_DELAY);
    for rank in 0..size {
        network.add(identity(options, rank, size), roster.clone());
    }
    network
}
