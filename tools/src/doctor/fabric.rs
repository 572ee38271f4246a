//! Tests pairs of nodes in rounds. Rank 0 gives each node its partner, and collects the outcomes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ringspan::Communicator;
use serde::{Deserialize, Serialize};

use super::host::Host;
use super::probe::{self, Outcome};
use super::verdict;
use crate::perf::{Local, Pipe, Rank};

/// The links between the nodes' first ports, or their second and so on, or over TCP.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Rail {
    /// The name that most nodes have for the port, or `tcp`.
    pub(super) name: String,
    /// Which of a node's rails it is.
    #[serde(skip)]
    pub(super) index: Option<usize>,
    /// The ranks that stand for its nodes.
    pub(super) ranks: Vec<usize>,
    pub(super) links: Vec<Link>,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Link {
    /// The lower comes first.
    pub(super) ranks: [usize; 2],
    /// From the first to the second, and back.
    pub(super) gbps: Option<[f64; 2]>,
    pub(super) error: Option<String>,
}

impl Link {
    pub(super) fn new(ranks: [usize; 2], outcome: Outcome) -> Link {
        Link { ranks, gbps: outcome.as_ref().ok().copied(), error: outcome.err() }
    }
}

/// What rank 0 tells another.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Test {
        peer: usize,
        rail: Option<usize>,
        time: Duration,
    },
    /// Others are still being tested.
    Wait,
    /// The tests are over. Unless there is a problem, the job will start again as it is set up.
    Finish {
        has_problem: bool,
    },
}

/// The rails that a job between these ranks would use, and any others that some of them have.
pub(super) fn rails(hosts: &[Host], nodes: &[usize]) -> Vec<Rail> {
    let mut rails = Vec::new();
    for index in 0.. {
        let port = |rank: &usize| Some((*rank, &hosts[*rank].rails().nth(index)?.name));
        let (ranks, mut names): (Vec<_>, Vec<_>) = nodes.iter().filter_map(port).unzip();
        if ranks.len() < 2 {
            break;
        }
        names.sort();
        let usual = names.chunk_by(|a, b| a == b).rev().max_by_key(|same| same.len());
        let name = usual.map(|same| same[0].clone()).unwrap_or_default();
        rails.push(Rail { name, index: Some(index), ranks, links: Vec::new() });
    }
    if hosts.iter().any(|host| host.rails().next().is_none()) {
        let (name, ranks) = ("tcp".to_owned(), nodes.to_vec());
        rails.push(Rail { name, index: None, ranks, links: Vec::new() });
    }
    rails
}

/// A tournament: every pair meets once, and nobody twice in a round.
pub(super) fn rounds(ranks: &[usize]) -> impl ExactSizeIterator<Item = Vec<[usize; 2]>> {
    // The last seat stays, and the others turn. With an odd number it is empty.
    let turning = ranks.len().next_multiple_of(2).saturating_sub(1);
    (0..turning).map(move |round| {
        let across = |step| [(round + step) % turning, (round + turning - step) % turning];
        let seats = (1..=turning / 2).map(across).chain([[round, turning]]);
        seats.filter_map(|[a, b]| Some([*ranks.get(a.min(b))?, *ranks.get(a.max(b))?])).collect()
    })
}

/// Rank 0's part.
pub(super) struct Director<'a> {
    pub(super) comm: &'a mut Communicator,
    ports: &'a [Local],
    pub(super) time: Duration,
    timeout: Duration,
    /// When every rank last heard from this one.
    heard: Instant,
    /// The pairs that are being tested.
    pub(super) round: Vec<[usize; 2]>,
}

impl<'a> Director<'a> {
    pub(super) fn new(
        comm: &'a mut Communicator,
        ports: &'a [Local],
        time: Duration,
        timeout: Duration,
    ) -> Director<'a> {
        Director { comm, ports, time, timeout, heard: Instant::now(), round: Vec::new() }
    }

    pub(super) fn tell_all(&mut self, order: &Order) -> Result<()> {
        self.heard = Instant::now();
        (1..self.comm.size()).try_for_each(|rank| Rank(self.comm, rank).send(order))
    }

    /// Fills in a rail's links. What seems slow gets a second chance, and keeps its better rates.
    pub(super) fn test(&mut self, rail: &mut Rail, most_rounds: usize) -> Result<()> {
        for pairs in rounds(&rail.ranks).take(most_rounds) {
            rail.links.extend(self.play(pairs, rail.index)?);
        }
        let floor = verdict::floor(&rail.links);
        let is_slow = |link: &&mut Link| link.gbps.into_iter().flatten().any(|rate| rate < floor);
        let mut waiting = Vec::from_iter(rail.links.iter_mut().filter(is_slow));
        while !waiting.is_empty() {
            let mut busy = std::collections::BTreeSet::new();
            let suspects = Vec::from_iter(waiting.extract_if(.., |link| {
                let is_free = link.ranks.iter().all(|rank| !busy.contains(rank));
                busy.extend(link.ranks.into_iter().filter(|_| is_free));
                is_free
            }));
            let again = self.play(suspects.iter().map(|link| link.ranks).collect(), rail.index)?;
            for (link, again) in suspects.into_iter().zip(again) {
                let better = |(a, b): ([f64; 2], [f64; 2])| [a[0].max(b[0]), a[1].max(b[1])];
                *link = Link { gbps: link.gbps.zip(again.gbps).map(better), ..again };
            }
        }
        Ok(())
    }

    fn play(&mut self, pairs: Vec<[usize; 2]>, rail: Option<usize>) -> Result<Vec<Link>> {
        if self.heard.elapsed() > self.timeout / 4 {
            self.tell_all(&Order::Wait)?;
        }
        self.round.clone_from(&pairs);
        let seats = || pairs.iter().flat_map(|&[a, b]| [(a, b), (b, a)]);
        for (rank, peer) in seats().filter(|(rank, _)| *rank != 0) {
            Rank(self.comm, rank).send(&Order::Test { peer, rail, time: self.time })?;
        }
        let own = seats().find(|(rank, _)| *rank == 0);
        let mut own =
            own.map(|(_, peer)| test(self.comm, self.ports, peer, rail, self.time)).transpose()?;
        let mut links = Vec::new();
        for ranks in pairs {
            let outcome = match own.take_if(|_| ranks[0] == 0) {
                Some(outcome) => outcome,
                None => Rank(self.comm, ranks[0]).recv()?,
            };
            links.push(Link::new(ranks, outcome));
        }
        self.round.clear();
        Ok(links)
    }
}

fn test(
    comm: &mut Communicator,
    ports: &[Local],
    peer: usize,
    rail: Option<usize>,
    time: Duration,
) -> Result<Outcome> {
    let port = rail.map(|index| ports.get(index).context("rank 0 has named an unknown port"));
    probe::pair(comm, peer, port.transpose()?, time)
}

/// The part of any other rank. Returns whether a problem was found.
pub(super) fn follow(comm: &mut Communicator, ports: &[Local]) -> Result<bool> {
    loop {
        match Rank(comm, 0).recv()? {
            Order::Wait => {}
            Order::Finish { has_problem } => return Ok(has_problem),
            Order::Test { peer, rail, time } => {
                let outcome = test(comm, ports, peer, rail, time)?;
                if comm.rank() < peer {
                    Rank(comm, 0).send(&outcome)?;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use ringspan::{Config, Transport};
    use ringspan_verbs::PortOptions;
    use ringspan_verbs::sim::{DeviceOptions, Fabric, FabricOptions};

    use super::*;
    use crate::perf::Place;

    #[test]
    fn links_that_fail_at_any_step_do_not_end_the_tests() {
        const TIMEOUT: Duration = Duration::from_secs(60);
        let (fabric, dead, starved) = (Fabric::new(FabricOptions::default()), 1, 4);
        let ports = [0, 1, 2, 3, 4].map(|rank| {
            let pin_limit_bytes = (rank == starved).then_some(4096);
            let device = fabric.add_device(DeviceOptions { pin_limit_bytes, ..Default::default() });
            let (pd, port) = (device.alloc_pd().unwrap(), device.port(&PortOptions::default()));
            let (port, place) = (port.unwrap(), Place::Host { relaxed_ordering: true });
            [Local { pd, port, place, ack_timeout: 17, mtu_bytes: None, max_reads: None }]
        });
        fabric.kill(ports[dead][0].pd.device());
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let addr = listener.local_addr().unwrap();
        let config = |rank| {
            let mut config = Config::new(rank, ports.len(), addr);
            (config.transport, config.timeout) = (Transport::TCP, TIMEOUT);
            config
        };
        let ranks = Vec::from_iter(0..ports.len());
        let mut rail = Rail { name: String::new(), index: Some(0), ranks, links: Vec::new() };
        std::thread::scope(|scope| {
            for (rank, ports) in ports.iter().enumerate().skip(1) {
                let join = move || Communicator::new(config(rank)).unwrap();
                scope.spawn(move || assert!(follow(&mut join(), ports).unwrap()));
            }
            let mut comm = Communicator::with_listener(config(0), listener).unwrap();
            let time = Duration::from_millis(1);
            let mut director = Director::new(&mut comm, &ports[0], time, Duration::ZERO);
            director.test(&mut rail, usize::MAX).unwrap();
            director.tell_all(&Order::Finish { has_problem: true }).unwrap();
        });
        assert_eq!(rail.links.len(), 10);
        for link in &rail.links {
            let says = |text| link.error.as_ref().is_some_and(|error| error.contains(text));
            let is_right = match link.ranks {
                ranks if ranks.contains(&starved) => says("ulimit -l"),
                ranks if ranks.contains(&dead) => says("retries spent"),
                _ => link.gbps.is_some_and(|rates| rates.iter().all(|rate| *rate > 0.0)),
            };
            assert!(is_right, "{link:?}");
        }
        assert_eq!(fabric.violations(), [""; 0]);
    }

    #[test]
    fn every_pair_meets_once_and_nobody_twice_in_a_round() {
        for count in 2..40usize {
            let ranks = Vec::from_iter((0..count).map(|node| node * 8));
            let mut met = BTreeSet::new();
            assert_eq!(rounds(&ranks).len(), count - 1 + count % 2);
            for round in rounds(&ranks) {
                assert_eq!(BTreeSet::from_iter(round.iter().flatten()).len(), count / 2 * 2);
                assert!(round.into_iter().all(|pair| pair[0] < pair[1] && met.insert(pair)));
            }
            assert_eq!(met.len(), count * (count - 1) / 2);
        }
    }
}
