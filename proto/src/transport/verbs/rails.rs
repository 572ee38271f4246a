//! Works out a job's *rails*, which are the sets of ports that reach each other, from the probes that
//! its ranks have made. If one port reaches a second, and that a third, all three are taken to be on
//! one switched fabric. A cable between two hosts is a rail of two ports.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::pairing::{PathSet, every_path};
use crate::limits::MAX_NICS;

/// The most pairs of ranks that are asked to probe in one further pass.
const MOST_PAIRS: usize = 64;

/// What one rank has found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Finding {
    pub(super) rank: u32,
    /// The GID and LID of each of its ports.
    pub(super) ports: Vec<(Ipv6Addr, u16)>,
    /// Each higher rank that it has probed in this pass, with the paths that work.
    pub(super) reached: Vec<(u32, PathSet)>,
}

/// Ranks of one machine that use the same port name it in the same way.
type PortId = (u64, Ipv6Addr, u16);

/// A union-find structure over the job's ports, which are numbered as they are first heard of.
pub(super) struct Rails {
    numbers: HashMap<PortId, u32>,
    parents: Vec<u32>,
    /// Whether a probe has ever crossed the port.
    is_linked: Vec<bool>,
    ports_of: Vec<Vec<u32>>,
}

impl Rails {
    pub(super) fn new(ranks: usize) -> Rails {
        let ports_of = vec![Vec::new(); ranks];
        Rails { numbers: HashMap::new(), parents: Vec::new(), is_linked: Vec::new(), ports_of }
    }

    /// Takes one pass's findings. `machine_of` gives `None` for a rank that does not exist.
    pub(super) fn add(&mut self, findings: &[Finding], machine_of: impl Fn(u32) -> Option<u64>) {
        for Finding { rank, ports, .. } in findings {
            let Some(machine) = machine_of(*rank) else { continue };
            let ports = ports.iter().take(MAX_NICS);
            let numbers = ports.map(|&(gid, lid)| self.number((machine, gid, lid))).collect();
            self.ports_of[*rank as usize] = numbers;
        }
        for Finding { rank, reached, .. } in findings {
            for (peer, paths) in reached {
                let ports =
                    |rank: u32| self.ports_of.get(rank as usize).cloned().unwrap_or_default();
                let (own, theirs) = (ports(*rank), ports(*peer));
                for path in every_path(own.len(), theirs.len()).filter(|it| paths.contains(*it)) {
                    self.join(own[path.own], theirs[path.peer]);
                }
            }
        }
    }

    fn number(&mut self, port: PortId) -> u32 {
        let next = u32::try_from(self.parents.len()).unwrap_or(u32::MAX);
        *self.numbers.entry(port).or_insert_with(|| {
            self.parents.push(next);
            self.is_linked.push(false);
            next
        })
    }

    fn rail(&mut self, mut port: u32) -> u32 {
        while self.parents[port as usize] != port {
            let grandparent = self.parents[self.parents[port as usize] as usize];
            self.parents[port as usize] = grandparent;
            port = grandparent;
        }
        port
    }

    fn join(&mut self, first: u32, second: u32) {
        let rails = [self.rail(first), self.rail(second)];
        self.parents[rails[0].max(rails[1]) as usize] = rails[0].min(rails[1]);
        self.is_linked[first as usize] = true;
        self.is_linked[second as usize] = true;
    }

    /// For each rank, the rail of each of its ports. A port that reaches nothing has one of its own.
    pub(super) fn by_rank(&mut self) -> Vec<Vec<u32>> {
        let all = self.ports_of.clone();
        let rails = |ports: Vec<u32>| ports.into_iter().map(|port| self.rail(port)).collect();
        all.into_iter().map(rails).collect()
    }

    /// Pairs of ranks on different nodes that have no rail in common, as far as is known. Ranks with
    /// the same rails stand for each other, so a regular job has few sets of rails to compare.
    pub(super) fn unproven(&mut self, node_of: &[u32]) -> Vec<(u32, u32)> {
        // For each set of rails, a rank that has it, and a second on another node if there is one.
        let mut groups = BTreeMap::<BTreeSet<u32>, Vec<u32>>::new();
        let node = |rank: u32| node_of[rank as usize];
        for (rank, mut ports) in (0..).zip(self.ports_of.clone()) {
            ports.retain(|port| self.is_linked[*port as usize]);
            let ranks = groups.entry(ports.iter().map(|it| self.rail(*it)).collect()).or_default();
            if ranks.len() < 2 && ranks.iter().all(|other| node(*other) != node(rank)) {
                ranks.push(rank);
            }
        }
        let groups = Vec::from_iter(groups);
        let pairs = groups.iter().enumerate().flat_map(|(at, (rails, ranks))| {
            let strangers = groups[..at].iter().filter(|(others, _)| others.is_disjoint(rails));
            strangers.filter_map(|(_, others)| {
                let mut pairs = ranks.iter().flat_map(|a| others.iter().map(move |b| (*a, *b)));
                pairs.find(|(a, b)| node(*a) != node(*b))
            })
        });
        pairs.take(MOST_PAIRS).collect()
    }
}
