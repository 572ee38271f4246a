//! Which ranks of a group verbs can connect, by the rails of their ports.

use std::collections::HashMap;

use crate::{PeerInfo, PortRail, order};

/// How a group's ranks reach those on other nodes.
#[derive(Debug, PartialEq)]
pub enum Reach {
    /// Each reaches all, or the rails are not known.
    Full,
    /// The rails are isolated. Each of these *lanes* has one rank of every node, and their own NICs share a
    /// rail.
    Lanes(Vec<Vec<u32>>),
    /// There is no lane, and not even spare NICs connect these two.
    Broken([u32; 2]),
}

impl Reach {
    /// For each rank, `node_of` has the lowest one with which it shares memory.
    pub fn of(peers: &[PeerInfo], node_of: &[u32]) -> Reach {
        if peers.iter().any(|info| info.rails.is_empty()) {
            return Reach::Full;
        }
        let strangers = |uses_spares| {
            let rails = peers.iter().map(|info| RailSet::of(&info.rails, uses_spares));
            Kinds::new(rails, node_of).strangers().next()
        };
        if strangers(false).is_none() {
            return Reach::Full;
        }
        match lanes(peers, node_of) {
            lanes if lanes.is_empty() => strangers(true).map_or(Reach::Full, Reach::Broken),
            lanes => Reach::Lanes(lanes),
        }
    }
}

/// The rails on which a rank reaches some other node.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct RailSet(Vec<u32>);

impl RailSet {
    pub(super) fn of(ports: &[PortRail], uses_spares: bool) -> RailSet {
        let used = ports.iter().filter(|port| port.is_linked && (uses_spares || !port.is_spare));
        let mut rails = Vec::from_iter(used.map(|port| port.rail));
        order::sort(&mut rails);
        rails.dedup();
        RailSet(rails)
    }

    pub(super) fn is_disjoint(&self, other: &RailSet) -> bool {
        !self.0.iter().any(|rail| other.0.contains(rail))
    }
}

/// Gives a lane to each rank of the first node for which every other node has a partner left.
fn lanes(peers: &[PeerInfo], node_of: &[u32]) -> Vec<Vec<u32>> {
    let rails = |rank: u32| RailSet::of(&peers[rank as usize].rails, false).0;
    let mut free = vec![Vec::new(); node_of.len()];
    (0..).zip(node_of).for_each(|(rank, node)| free[*node as usize].push(rank));
    free.retain(|ranks| !ranks.is_empty());
    let first_node = free.remove(0);
    let lane_of = |first: u32| {
        let partners = |rail: u32| -> Option<Vec<usize>> {
            let is_on_rail = |rank: &u32| rails(*rank).contains(&rail);
            free.iter().map(|ranks| ranks.iter().position(is_on_rail)).collect()
        };
        let places = rails(first).into_iter().find_map(partners)?;
        let partners = free.iter_mut().zip(places).map(|(ranks, place)| ranks.remove(place));
        Some(partners.chain([first]).collect())
    };
    first_node.into_iter().filter_map(lane_of).collect()
}

/// The ranks whose own NICs have been found to reach no other node.
pub fn stranded(peers: &[PeerInfo]) -> impl Iterator<Item = usize> {
    let is_stranded =
        |ports: &[PortRail]| !ports.is_empty() && RailSet::of(ports, false).0.is_empty();
    (0..peers.len()).filter(move |rank| is_stranded(&peers[*rank].rails))
}

/// Why verbs cannot connect two ranks, if it is known that it cannot.
pub fn describe_gap(peers: &[PeerInfo], ranks: [u32; 2]) -> Option<String> {
    let [first, second] =
        ranks.map(|rank| peers.get(rank as usize).map_or(&[][..], |it| &it.rails));
    let is_known = !first.is_empty() && !second.is_empty();
    let has_no_path = is_known && RailSet::of(first, true).is_disjoint(&RailSet::of(second, true));
    let describe = |rank: u32, ports: &[PortRail]| {
        let rails = Vec::from_iter(ports.iter().map(|port| port.rail.to_string()));
        let noun = if rails.len() == 1 { "rail" } else { "rails" };
        format!("rank {rank} is on {noun} {}", rails.join(", "))
    };
    has_no_path.then(|| {
        let (first, second) = (describe(ranks[0], first), describe(ranks[1], second));
        format!("{first} and {second}, and no path joins those")
    })
}

/// The sets of rails that ranks have. Ranks with the same set stand for each other, so a regular job has
/// few to compare. Each set comes with a rank that has it, and a second on another node if there is one.
pub(super) struct Kinds<'a> {
    all: Vec<(RailSet, Vec<u32>)>,
    node_of: &'a [u32],
}

impl<'a> Kinds<'a> {
    pub(super) fn new(rails: impl Iterator<Item = RailSet>, node_of: &'a [u32]) -> Self {
        let (mut all, mut places) = (Vec::new(), HashMap::new());
        for ((rank, rails), node) in (0..).zip(rails).zip(node_of) {
            let place = *places.entry(rails.clone()).or_insert(all.len());
            all.extend((place == all.len()).then(|| (rails, Vec::new())));
            let ranks = &mut all[place].1;
            if ranks.len() < 2 && ranks.iter().all(|other| node_of[*other as usize] != *node) {
                ranks.push(rank);
            }
        }
        Kinds { all, node_of }
    }

    /// For each two sets that have no rail in common, a pair of their ranks on different nodes.
    pub(super) fn strangers(&self) -> impl Iterator<Item = [u32; 2]> {
        let node = |rank: u32| self.node_of[rank as usize];
        self.all.iter().enumerate().flat_map(move |(at, (rails, ranks))| {
            let disjoint = self.all[..=at].iter().filter(|(others, _)| others.is_disjoint(rails));
            disjoint.filter_map(move |(_, others)| {
                let mut pairs =
                    ranks.iter().flat_map(|a| others.iter().map(|b| [*a.min(b), *a.max(b)]));
                pairs.find(|[a, b]| node(*a) != node(*b))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Nodes, with the rail of each rank's own NIC. With `spares` a rank has its neighbours' too.
    fn reach(nodes: &[&[u32]], spares: bool) -> Reach {
        let (mut peers, mut node_of) = (Vec::new(), Vec::new());
        for rails in nodes {
            node_of.resize(node_of.len() + rails.len(), u32::try_from(node_of.len()).unwrap());
            for own in *rails {
                let port =
                    |rail: &u32| PortRail { rail: *rail, is_spare: rail != own, is_linked: true };
                let rails = rails.iter().map(port).filter(|it| spares || !it.is_spare).collect();
                peers.push(PeerInfo { rails, ..PeerInfo::new(None, Ok(1)) });
            }
        }
        Reach::of(&peers, &node_of)
    }

    #[test]
    fn lanes_follow_the_rails_however_the_ranks_are_numbered() {
        assert_eq!(reach(&[&[7, 7], &[7, 7]], false), Reach::Full);
        for spares in [false, true] {
            let lanes = reach(&[&[0, 1, 2], &[2, 0], &[1, 2, 0, 0]], spares);
            assert_eq!(lanes, Reach::Lanes(vec![vec![4, 7, 0], vec![3, 6, 2]]));
        }
    }

    #[test]
    fn without_a_lane_only_spares_can_connect_a_group() {
        let cabled: &[&[u32]] = &[&[0, 1], &[1, 2], &[2, 0]];
        assert_eq!(reach(cabled, true), Reach::Full);
        assert_eq!(reach(cabled, false), Reach::Broken([1, 5]));
    }
}
