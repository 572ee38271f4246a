//! Tests pairs of nodes in rounds. Rank 0 gives each node its partner, and collects the outcomes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ringspan::Communicator;
use serde::{Deserialize, Serialize};

use super::probe::{self, Outcome, PortHealth};
use super::verdict;
use crate::perf::{Local, Pipe, Rank};

/// Links that should be alike, and of which a pair of nodes has at most one.
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Rail {
    /// The name that most nodes have for the port, or `cables`, or `tcp`.
    pub(super) name: String,
    /// The ranks that stand for its nodes.
    pub(super) ranks: Vec<usize>,
    /// The tests to make. No rank has two in a round.
    #[serde(skip)]
    pub(super) rounds: Vec<Vec<Path>>,
    /// Set if a job does without these ports, and they are not known to reach each other.
    #[serde(skip)]
    pub(super) may_lead_nowhere: bool,
    pub(super) links: Vec<Link>,
}

/// A link that is to be tested.
#[derive(Clone, Debug)]
pub(super) struct Path {
    /// The lower comes first.
    pub(super) ranks: [usize; 2],
    /// Each end's port, by its place among that host's rails and its name. `None` over TCP.
    pub(super) ports: Option<[(usize, String); 2]>,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Link {
    /// The lower comes first, here and in the other pairs.
    pub(super) ranks: [usize; 2],
    /// `None` over TCP.
    pub(super) ports: Option<[String; 2]>,
    /// From the first to the second, and back.
    pub(super) gbps: Option<[f64; 2]>,
    pub(super) error: Option<String>,
    pub(super) health: Option<[PortHealth; 2]>,
}

impl Link {
    pub(super) fn untested(path: &Path) -> Link {
        let ports = path.ports.clone().map(|ports| ports.map(|(_, name)| name));
        Link { ranks: path.ranks, ports, gbps: None, error: None, health: None }
    }

    pub(super) fn new(path: &Path, Outcome { gbps, health }: Outcome) -> Link {
        Link {
            gbps: gbps.as_ref().ok().copied(),
            error: gbps.err(),
            health,
            ..Link::untested(path)
        }
    }

    /// Each rank with its port's name. A link over TCP has none.
    pub(super) fn ends(&self) -> impl Iterator<Item = (usize, &str)> {
        self.ranks.into_iter().zip(self.ports.iter().flatten().map(String::as_str))
    }

    pub(super) fn port_of(&self, rank: usize) -> Option<&str> {
        self.ends().find(|end| end.0 == rank).map(|end| end.1)
    }

    pub(super) fn is_lossy(&self) -> bool {
        self.health.iter().flatten().any(|port| port.lossy)
    }

    /// Keeps the better of two tries, since other traffic may have spoilt one.
    fn merge(&mut self, again: Link) {
        let better = |(a, b): ([f64; 2], [f64; 2])| [a[0].max(b[0]), a[1].max(b[1])];
        self.gbps = self.gbps.zip(again.gbps).map(better);
        if self.is_lossy() && again.error.is_none() {
            self.health = again.health;
        }
        self.error = again.error;
    }
}

/// What rank 0 tells another.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Test {
        peer: usize,
        port: Option<usize>,
        time: Duration,
    },
    /// Others are still being tested.
    Wait,
    /// The tests are over. Unless there is a problem, the job will start again as it is set up.
    Finish {
        has_problem: bool,
    },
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

    /// Fills in a rail's links. What works but seems slow or lossy gets a second chance.
    pub(super) fn test(&mut self, rail: &mut Rail) -> Result<()> {
        for round in &rail.rounds {
            rail.links.extend(self.play(&Vec::from_iter(round))?);
        }
        let floor = verdict::floor(&rail.links);
        let is_suspect = |link: &Link| {
            link.gbps.is_some_and(|rates| link.is_lossy() || rates.iter().any(|it| *it < floor))
        };
        let tested = rail.rounds.iter().flatten().zip(&mut rail.links);
        let mut waiting = Vec::from_iter(tested.filter(|(_, link)| is_suspect(link)));
        while !waiting.is_empty() {
            let mut busy = std::collections::BTreeSet::new();
            let suspects = waiting.extract_if(.., |(path, _)| {
                let is_free = path.ranks.iter().all(|rank| !busy.contains(rank));
                busy.extend(path.ranks.into_iter().filter(|_| is_free));
                is_free
            });
            let (paths, links): (Vec<_>, Vec<_>) = suspects.unzip();
            links.into_iter().zip(self.play(&paths)?).for_each(|(link, again)| link.merge(again));
        }
        Ok(())
    }

    fn play(&mut self, paths: &[&Path]) -> Result<Vec<Link>> {
        if self.heard.elapsed() > self.timeout / 4 {
            self.tell_all(&Order::Wait)?;
        }
        self.round = paths.iter().map(|path| path.ranks).collect();
        let mut own = None;
        for (path, end) in paths.iter().flat_map(|path| [(path, 0), (path, 1)]) {
            let peer = path.ranks[1 - end];
            let port = path.ports.as_ref().map(|ports| ports[end].0);
            match path.ranks[end] {
                0 => own = Some((peer, port)),
                rank => Rank(self.comm, rank).send(&Order::Test { peer, port, time: self.time })?,
            }
        }
        let own = own.map(|(peer, port)| test(self.comm, self.ports, peer, port, self.time));
        let mut own = own.transpose()?;
        let mut links = Vec::new();
        for path in paths {
            let outcome = match own.take_if(|_| path.ranks[0] == 0) {
                Some(outcome) => outcome,
                None => Rank(self.comm, path.ranks[0]).recv()?,
            };
            links.push(Link::new(path, outcome));
        }
        self.round.clear();
        Ok(links)
    }
}

fn test(
    comm: &mut Communicator,
    ports: &[Local],
    peer: usize,
    port: Option<usize>,
    time: Duration,
) -> Result<Outcome> {
    let port = port.map(|place| ports.get(place).context("rank 0 has named an unknown port"));
    probe::pair(comm, peer, port.transpose()?, time)
}

/// The part of any other rank. Returns whether a problem was found.
pub(super) fn follow(comm: &mut Communicator, ports: &[Local]) -> Result<bool> {
    loop {
        match Rank(comm, 0).recv()? {
            Order::Wait => {}
            Order::Finish { has_problem } => return Ok(has_problem),
            Order::Test { peer, port, time } => {
                let outcome = test(comm, ports, peer, port, time)?;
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
        let path = |ranks| Path { ranks, ports: Some(Default::default()) };
        let rounds = rounds(&ranks).map(|round| round.into_iter().map(path).collect()).collect();
        let mut rail = Rail { rounds, ..Rail::default() };
        std::thread::scope(|scope| {
            for (rank, ports) in ports.iter().enumerate().skip(1) {
                let join = move || Communicator::new(config(rank)).unwrap();
                scope.spawn(move || assert!(follow(&mut join(), ports).unwrap()));
            }
            let mut comm = Communicator::with_listener(config(0), listener).unwrap();
            let time = Duration::from_millis(1);
            let mut director = Director::new(&mut comm, &ports[0], time, Duration::ZERO);
            director.test(&mut rail).unwrap();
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
    fn a_link_is_lossy_unless_a_try_goes_through_without_loss() {
        let tried = |(works, lossy): (bool, bool)| {
            let health = Some([PortHealth::default(), PortHealth { lossy, ..Default::default() }]);
            let gbps = if works { Ok([1.0; 2]) } else { Err(String::new()) };
            Link::new(&Path { ranks: [0, 1], ports: None }, Outcome { gbps, health })
        };
        let (clean, lossy, broken) = ((true, false), (true, true), (false, false));
        let tries = [(lossy, lossy), (lossy, broken), (lossy, clean), (clean, lossy)];
        let verdicts = tries.map(|(first, second)| {
            let mut link = tried(first);
            link.merge(tried(second));
            link.is_lossy()
        });
        assert_eq!(verdicts, [true, true, false, false]);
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
