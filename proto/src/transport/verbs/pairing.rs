//! Which of two ranks' ports to connect. Both ends compute this from the same two lists of ports,
//! and so get the same answer.

use std::cmp::Reverse;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::Nic;
use crate::limits::MAX_NICS;
use crate::order;

/// A first probe tries no more paths than this. Two nodes of eight NICs have 64.
const MOST_LIKELY_PATHS: usize = 16;

/// What one end tells the other of one of its ports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortInfo {
    /// Such as `mlx5_0:1`, for messages.
    pub name: String,
    /// Its address.
    pub gid: Ipv6Addr,
    /// Its LID, which is 0 on RoCE.
    pub lid: u16,
    /// The network part of its GID. That is only a hint: routers join subnets, and InfiniBand
    /// fabrics that are not joined often have the same prefix.
    pub subnet: Ipv6Addr,
    /// Whether it is on InfiniBand, and not on Ethernet.
    pub is_infiniband: bool,
    /// The rank uses it only where none of its own share of the node's NICs reaches a peer.
    pub is_spare: bool,
    /// As in [`Nic::avoid_crossing`]. One end's wish counts for both, so that they agree.
    pub avoids_crossing: bool,
    /// Whether it has a link.
    pub is_up: bool,
    /// Its rail, if the job has found those out.
    pub rail: Option<u32>,
}

impl PortInfo {
    pub(super) fn of(nic: &Nic, is_up: bool) -> PortInfo {
        PortInfo {
            name: nic.to_string(),
            gid: nic.port.gid(),
            lid: nic.port.lid(),
            subnet: nic.subnet(),
            is_infiniband: nic.is_infiniband(),
            is_spare: nic.is_spare,
            avoids_crossing: nic.avoids_crossing,
            is_up,
            rail: nic.rail,
        }
    }

    /// Describes a port as it is just now. Its address changes if it has been down.
    pub(crate) fn now(nic: &mut Nic) -> PortInfo {
        let is_up = nic.refresh().is_ok();
        PortInfo::of(nic, is_up)
    }

    /// Whether a queue pair could be connected between the two at all.
    fn is_compatible(&self, other: &PortInfo) -> bool {
        self.is_infiniband == other.is_infiniband
            && self.gid.to_ipv4_mapped().is_some() == other.gid.to_ipv4_mapped().is_some()
    }

    fn shares_subnet(&self, other: &PortInfo) -> bool {
        self.is_compatible(other) && self.subnet == other.subnet
    }
}

/// The likeliest pair of one of these NICs and one of a peer's ports, each by its place in its list.
pub(crate) fn best_path(nics: &mut [Nic], mut peer: Vec<PortInfo>) -> Option<(usize, usize)> {
    peer.truncate(MAX_NICS);
    let ends = Ends { own: nics.iter_mut().map(PortInfo::now).collect(), peer, is_first: true };
    ends.likely().first().map(|path| (path.own, path.peer))
}

/// A pair of ports, each by its place in its end's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Path {
    pub(super) own: usize,
    pub(super) peer: usize,
}

/// A set of paths, as one end sees them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathSet(u64);

impl PathSet {
    fn bit(path: Path) -> u64 {
        const _: () = assert!(MAX_NICS * MAX_NICS <= u64::BITS as usize);
        1 << (path.own * MAX_NICS + path.peer)
    }

    pub(super) fn insert(&mut self, path: Path) {
        self.0 |= PathSet::bit(path);
    }

    pub(super) fn contains(self, path: Path) -> bool {
        self.0 & PathSet::bit(path) != 0
    }

    /// Whether a set that the peer has sent has this end's path.
    pub(super) fn contains_reverse(self, path: Path) -> bool {
        self.contains(Path { own: path.peer, peer: path.own })
    }
}

/// The ports of a connection's two ends.
#[derive(Clone, Default)]
pub(super) struct Ends {
    pub(super) own: Vec<PortInfo>,
    pub(super) peer: Vec<PortInfo>,
    /// True at exactly one end. It breaks ties.
    pub(super) is_first: bool,
}

impl Ends {
    /// Every path that might work, the most desirable first.
    pub(super) fn possible(&self) -> Vec<Path> {
        let mut paths = Vec::from_iter(every_path(self.own.len(), self.peer.len()));
        paths.retain(|path| {
            let (own, peer) = self.ports(*path);
            own.is_up && peer.is_up && own.is_compatible(peer)
        });
        order::sort_by_key(&mut paths, |path| {
            let (own, peer) = self.ports(*path);
            let places = if self.is_first { (path.own, path.peer) } else { (path.peer, path.own) };
            (self.cost(*path), !own.shares_subnet(peer), path.own.abs_diff(path.peer), places)
        });
        paths
    }

    /// Those of the possible paths that are expected to work. The rails decide where they are known.
    /// Otherwise a port is paired within its subnet if it can be.
    pub(super) fn likely(&self) -> Vec<Path> {
        let has_mate =
            |port: &PortInfo, others: &[PortInfo]| others.iter().any(|it| it.shares_subnet(port));
        let is_likely = |path: &Path| {
            let (own, peer) = self.ports(*path);
            match (own.rail, peer.rail) {
                (Some(ours), Some(theirs)) => ours == theirs,
                _ if own.shares_subnet(peer) => true,
                _ => !has_mate(own, &self.peer) && !has_mate(peer, &self.own),
            }
        };
        self.possible().into_iter().filter(is_likely).take(MOST_LIKELY_PATHS).collect()
    }

    /// Picks the paths to use from working ones, which are in the order of `possible`. No port is
    /// used twice, and all the paths have the lowest cost there is.
    pub(super) fn choose(&self, working: &[Path]) -> Vec<Path> {
        let mut chosen = Vec::<Path>::new();
        for path in working {
            let is_free = chosen.iter().all(|it| it.own != path.own && it.peer != path.peer);
            // Every rank of a node has the same spares, so a connection takes only one such path.
            let is_wanted = chosen.first().is_none_or(|best| {
                self.cost(*path).spares == 0 && self.cost(*path) == self.cost(*best)
            });
            if is_free && is_wanted {
                chosen.push(*path);
            }
        }
        chosen
    }

    /// Whether `paths` are worse than what the likely paths would give.
    pub(super) fn falls_short(&self, paths: &[Path]) -> bool {
        self.merit(paths) < self.merit(&self.choose(&self.likely()))
    }

    fn merit(&self, paths: &[Path]) -> Option<(Reverse<Cost>, usize)> {
        paths.first().map(|best| (Reverse(self.cost(*best)), paths.len()))
    }

    /// Such as `mlx5_0:1 to mlx5_2:1`.
    pub(super) fn describe(&self, paths: &[Path]) -> String {
        let describe = |path: &Path| {
            let (own, peer) = self.ports(*path);
            format!("{} to {}", own.name, peer.name)
        };
        Vec::from_iter(paths.iter().map(describe)).join(", ")
    }

    fn ports(&self, path: Path) -> (&PortInfo, &PortInfo) {
        (&self.own[path.own], &self.peer[path.peer])
    }

    fn cost(&self, path: Path) -> Cost {
        let (own, peer) = self.ports(path);
        Cost {
            crosses: path.own != path.peer && (own.avoids_crossing || peer.avoids_crossing),
            spares: u8::from(own.is_spare) + u8::from(peer.is_spare),
        }
    }
}

/// What speaks against a path, the weightiest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    /// It joins different places in the two lists, which an end wants to avoid.
    crosses: bool,
    /// How many of its two ports are spares.
    spares: u8,
}

/// The paths that a new connection takes between a lower and a higher rank with these ports. Each is a
/// place in either list.
pub fn pair_ports(lower: Vec<PortInfo>, higher: Vec<PortInfo>) -> Vec<[usize; 2]> {
    let ends = Ends { own: lower, peer: higher, is_first: true };
    ends.choose(&ends.likely()).iter().map(|path| [path.own, path.peer]).collect()
}

pub(super) fn every_path(own_ports: usize, peer_ports: usize) -> impl Iterator<Item = Path> {
    (0..own_ports).flat_map(move |own| (0..peer_ports).map(move |peer| Path { own, peer }))
}

/// Whether a peer's list of ports is within the limits.
pub(super) fn is_valid(ports: &[PortInfo]) -> bool {
    (1..=MAX_NICS).contains(&ports.len()) && ports.iter().all(|port| port.name.len() <= 80)
}

/// Such as `mlx5_0:1 at 10.0.0.1, mlx5_1:1 which is down`.
pub(super) fn describe(ports: &[PortInfo]) -> String {
    let describe = |port: &PortInfo| match (port.is_up, port.is_infiniband) {
        (false, _) => format!("{} which is down", port.name),
        (true, true) => format!("{} at LID {}", port.name, port.lid),
        (true, false) => format!("{} at {}", port.name, port.gid.to_canonical()),
    };
    Vec::from_iter(ports.iter().map(describe)).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(subnet: u16) -> PortInfo {
        let subnet = Ipv6Addr::new(0xfd00, subnet, 0, 0, 0, 0, 0, 0);
        PortInfo {
            name: String::new(),
            gid: subnet,
            lid: 0,
            subnet,
            is_infiniband: false,
            is_spare: false,
            avoids_crossing: false,
            is_up: true,
            rail: None,
        }
    }

    /// The paths that the first end chooses if all likely ones work. The other must agree.
    fn chosen(first: &[PortInfo], second: &[PortInfo]) -> Vec<(usize, usize)> {
        let choose = |own: &[PortInfo], peer: &[PortInfo], is_first| {
            let ends = Ends { own: own.to_vec(), peer: peer.to_vec(), is_first };
            ends.choose(&ends.likely()).into_iter()
        };
        let ours = Vec::from_iter(choose(first, second, true).map(|it| (it.own, it.peer)));
        let theirs = Vec::from_iter(choose(second, first, false).map(|it| (it.peer, it.own)));
        assert_eq!(ours, theirs);
        ours
    }

    #[test]
    fn ports_are_paired_by_subnet_and_then_by_place() {
        assert_eq!(chosen(&[0, 1].map(port), &[1, 0].map(port)), [(0, 1), (1, 0)]);
        assert_eq!(chosen(&[0, 0].map(port), &[0, 0].map(port)), [(0, 0), (1, 1)]);
        assert_eq!(chosen(&[0, 1].map(port), &[2, 3].map(port)), [(0, 0), (1, 1)]);
        assert_eq!(chosen(&[0, 1, 2].map(port), &[2].map(port)), [(2, 0)]);
    }

    #[test]
    fn rails_overrule_subnets() {
        let on_rail = |rail| PortInfo { rail: Some(rail), ..port(0) };
        assert_eq!(chosen(&[0, 1, 7].map(on_rail), &[1, 0, 8].map(on_rail)), [(0, 1), (1, 0)]);
    }

    #[test]
    fn one_end_can_keep_a_connection_from_crossing_where_that_works() {
        let owning = |own: &[usize], avoids_crossing| {
            let port = |at| PortInfo { is_spare: !own.contains(&at), avoids_crossing, ..port(0) };
            [0, 1, 2].map(port)
        };
        assert_eq!(chosen(&owning(&[1], false), &owning(&[2], false)), [(1, 2)]);
        assert_eq!(chosen(&owning(&[1], false), &owning(&[2], true)), [(1, 1)]);
        assert_eq!(chosen(&owning(&[0, 1], true), &owning(&[1, 2], true)), [(1, 1)]);
        let on_rail = |rail| PortInfo { rail: Some(rail), avoids_crossing: true, ..port(0) };
        assert_eq!(chosen(&[0, 1].map(on_rail), &[1, 0].map(on_rail)), [(0, 1), (1, 0)]);
    }

    #[test]
    fn a_spare_is_used_only_where_no_other_path_is_left() {
        let mut first = [0, 1, 2].map(|subnet| PortInfo { is_spare: subnet > 0, ..port(subnet) });
        let second = first.clone();
        assert_eq!(chosen(&first, &second), [(0, 0)]);
        first[0].is_up = false;
        assert_eq!(chosen(&first, &second), [(1, 1)]);
    }
}
