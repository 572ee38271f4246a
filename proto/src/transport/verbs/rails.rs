//! Works out a job's *rails*, which are the sets of ports that reach each other, from the probes that
//! its ranks have made. If one port reaches a second, and that a third, all three are taken to be on
//! one switched fabric. A cable between two hosts is a rail of two ports.

use std::collections::{HashMap, HashSet};
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::pairing::{PathSet, every_path};
use super::reach::{Kinds, RailSet};
use crate::limits::MAX_NICS;
use crate::{PortRail, order};

/// The most pairs of ranks that are asked to probe in one further pass.
const MOST_PAIRS: usize = 64;

/// What one rank has found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Finding {
    pub(super) rank: u32,
    /// The GID and LID of each of its ports, and whether it is a spare.
    pub(super) ports: Vec<(Ipv6Addr, u16, bool)>,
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
    /// Each rank's ports, and whether they are its spares.
    ports_of: Vec<Vec<(u32, bool)>>,
    /// The pairs of ranks that have probed and found no path.
    gaps: Vec<[u32; 2]>,
    stage: Stage,
}

/// Who has probed in the last pass.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Ranks with the same place on nearby nodes.
    Counterparts,
    /// Those that did not reach their counterparts, and the other ranks of those nodes.
    Neighbours,
    /// Ranks whose rails were not yet known to be joined.
    Strangers,
}

impl Rails {
    pub(super) fn new(ranks: usize) -> Rails {
        let ports_of = vec![Vec::new(); ranks];
        Rails {
            numbers: HashMap::new(),
            parents: Vec::new(),
            is_linked: Vec::new(),
            ports_of,
            gaps: Vec::new(),
            stage: Stage::Counterparts,
        }
    }

    /// Takes one pass's findings. `machine_of` gives `None` for a rank that does not exist.
    pub(super) fn add(&mut self, findings: &[Finding], machine_of: impl Fn(u32) -> Option<u64>) {
        for Finding { rank, ports, .. } in findings {
            let Some(machine) = machine_of(*rank) else { continue };
            let ports = ports.iter().take(MAX_NICS);
            let number = |&(gid, lid, is_spare)| (self.number((machine, gid, lid)), is_spare);
            self.ports_of[*rank as usize] = ports.map(number).collect();
        }
        for Finding { rank, reached, .. } in findings {
            for (peer, paths) in reached {
                let ports =
                    |rank: u32| self.ports_of.get(rank as usize).cloned().unwrap_or_default();
                let (own, theirs) = (ports(*rank), ports(*peer));
                for path in every_path(own.len(), theirs.len()).filter(|it| paths.contains(*it)) {
                    self.join(own[path.own].0, theirs[path.peer].0);
                }
                if *paths == PathSet::default() && !own.is_empty() && !theirs.is_empty() {
                    self.gaps.push([*rank, *peer]);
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
    pub(super) fn by_rank(&mut self) -> Vec<Vec<PortRail>> {
        let all = self.ports_of.clone();
        let mut describe = |(port, is_spare): (u32, bool)| PortRail {
            rail: self.rail(port),
            is_spare,
            is_linked: self.is_linked[port as usize],
        };
        all.into_iter().map(|ports| ports.into_iter().map(&mut describe).collect()).collect()
    }

    /// The pairs of ranks that should probe in another pass.
    pub(super) fn next_pairs(&mut self, node_of: &[u32]) -> Vec<[u32; 2]> {
        let rails = Vec::from_iter(self.by_rank().iter().map(|ports| RailSet::of(ports, true)));
        let kind = |rank: u32| &rails[rank as usize];
        if self.stage == Stage::Counterparts {
            self.stage = Stage::Neighbours;
            let mut pairs = self.around_gaps(node_of);
            pairs.retain(|[a, b]| kind(*a).is_disjoint(kind(*b)));
            if !pairs.is_empty() {
                return pairs;
            }
        }
        // A pass with a gap waits for paths that never answer, so there is only one of those from here on.
        if std::mem::replace(&mut self.stage, Stage::Strangers) == Stage::Strangers
            && !self.gaps.is_empty()
        {
            return Vec::new();
        }
        let both_ways = |&[a, b]: &[u32; 2]| [(kind(a), kind(b)), (kind(b), kind(a))];
        let apart = HashSet::<_>::from_iter(self.gaps.iter().flat_map(both_ways));
        let kinds = Kinds::new(rails.iter().cloned(), node_of);
        let untried = kinds.strangers().filter(|[a, b]| !apart.contains(&(kind(*a), kind(*b))));
        untried.take(MOST_PAIRS).collect()
    }

    /// Pairs each end of a gap with the other ranks on the far end's node. Of the ranks that have the same
    /// ports, one stands for all.
    fn around_gaps(&self, node_of: &[u32]) -> Vec<[u32; 2]> {
        let (mut firsts, mut members) = (HashMap::new(), HashMap::<u32, Vec<u32>>::new());
        let first_like =
            Vec::from_iter((0..).zip(&self.ports_of).zip(node_of).map(|((rank, ports), node)| {
                let numbers = Vec::from_iter(ports.iter().map(|(number, _)| *number));
                *firsts.entry((*node, numbers)).or_insert_with(|| {
                    members.entry(*node).or_default().push(rank);
                    rank
                })
            }));
        let pair = |a: u32, b: u32| {
            let (a, b) = (first_like[a as usize], first_like[b as usize]);
            [a.min(b), a.max(b)]
        };
        let ends = self.gaps.iter().flat_map(|&[a, b]| [(a, b), (b, a)]);
        let others = |far: u32| &members[&node_of[far as usize]];
        let mut pairs = HashSet::<_>::from_iter(
            ends.flat_map(|(near, far)| others(far).iter().map(move |it| pair(near, *it))),
        );
        self.gaps.iter().for_each(|[a, b]| _ = pairs.remove(&pair(*a, *b)));
        let mut pairs = Vec::from_iter(pairs);
        order::sort(&mut pairs);
        pairs
    }
}
