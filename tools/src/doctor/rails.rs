//! Plans which ports to test with which, and finds those that lead nowhere. The rails are the
//! library's, and so is the pairing of two nodes' ports within a rail.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};

use ringspan_proto::transport::verbs::{PortInfo, pair_ports};

use super::fabric::{Link, Path, Rail, rounds};
use super::finding::{Findings, Severity};
use super::host::Host;
use super::port::{PortFacts, is_link_local};
use super::survey::Reach;
use super::text::some_of;

/// Ports that are tested with each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Rail(u32),
    /// The rails that join only two of several nodes. Together they have a usual rate.
    Cables,
    /// Those whose rail is not known. They are paired by subnet, and then in order.
    Guessed,
}

/// Some of a node's ports, each with its place among [`Host::rails`].
type Ports<'a> = Vec<(usize, &'a PortFacts)>;

pub(super) struct Layout<'a> {
    hosts: &'a [Host],
    /// The ranks that stand for the nodes.
    nodes: &'a [usize],
    groups: BTreeMap<Group, BTreeMap<usize, Ports<'a>>>,
    /// The ports that the library has found to reach nothing, each with its rank.
    dead_ends: BTreeSet<(usize, &'a str)>,
}

impl<'a> Layout<'a> {
    pub(super) fn new(hosts: &'a [Host], nodes: &'a [usize]) -> Layout<'a> {
        let mut members = BTreeMap::<u32, BTreeSet<usize>>::new();
        for &rank in nodes {
            for rail in hosts[rank].rails().filter_map(|port| port.rail_number) {
                members.entry(rail).or_default().insert(rank);
            }
        }
        let mut layout =
            Layout { hosts, nodes, groups: BTreeMap::new(), dead_ends: BTreeSet::new() };
        for &rank in nodes {
            for (place, port) in hosts[rank].rails().enumerate() {
                let group = match port.rail_number.map(|rail| (rail, members[&rail].len())) {
                    None => Group::Guessed,
                    // The library does not probe every path between spares.
                    Some((_, 1)) if port.spare => Group::Guessed,
                    Some((_, 1)) => {
                        layout.dead_ends.insert((rank, &port.name));
                        continue;
                    }
                    Some((_, 2)) if nodes.len() > 2 => Group::Cables,
                    Some((rail, _)) => Group::Rail(rail),
                };
                let group = layout.groups.entry(group).or_default();
                group.entry(rank).or_default().push((place, port));
            }
        }
        layout.dead_ends.extend(layout.unpaired_spares());
        layout
    }

    /// The spares that have reached nothing, and for which no guess is left to try.
    fn unpaired_spares(&self) -> Vec<(usize, &'a str)> {
        let Some(guessed) = self.groups.get(&Group::Guessed) else { return Vec::new() };
        let most_ports = guessed.values().map(Vec::len).max().unwrap_or(0);
        // No node sits out two rounds.
        let rounds =
            (0..most_ports).flat_map(|nth| nth_paths(Group::Guessed, guessed, nth, 2).rounds);
        let links = Vec::from_iter(rounds.flatten().map(|path| Link::untested(&path)));
        let paired = BTreeSet::from_iter(links.iter().flat_map(Link::ends));
        let ports = guessed.iter().flat_map(|(rank, ports)| ports.iter().map(|it| (*rank, it.1)));
        let spares = ports.filter(|(_, port)| port.rail_number.is_some());
        spares.map(|(rank, port)| (rank, &*port.name)).filter(|end| !paired.contains(end)).collect()
    }

    /// The tests to make. Where nodes have several ports in a group, as on one switched fabric, each
    /// pair's first path is on one [`Rail`], its second on the next, and so on.
    pub(super) fn plan(&self, reach: Reach, most_rounds: usize) -> Vec<Rail> {
        let mut rails = Vec::new();
        for (group, ports) in &self.groups {
            let most_ports = ports.values().map(Vec::len).max().unwrap_or(0);
            rails.extend((0..most_ports).map(|nth| Rail {
                may_lead_nowhere: *group == Group::Guessed && reach == Reach::Rdma,
                ..nth_paths(*group, ports, nth, most_rounds)
            }));
        }
        if reach == Reach::Tcp {
            let path = |ranks| Path { ranks, ports: None };
            let rounds = rounds(self.nodes).take(most_rounds);
            let rounds = rounds.map(|round| round.into_iter().map(path).collect()).collect();
            let (name, ranks) = ("tcp".to_owned(), self.nodes.to_vec());
            rails.push(Rail { name, ranks, rounds, ..Rail::default() });
        }
        rails.retain(|rail| !rail.rounds.is_empty());
        rails
    }

    /// Names the ports that reach nothing, given the tested rails and the guesses that have failed.
    pub(super) fn find_dead_ends(&self, rails: &[Rail], failed: &[Link], findings: &mut Findings) {
        let linked =
            BTreeSet::from_iter(rails.iter().flat_map(|it| &it.links).flat_map(Link::ends));
        let mut dead: BTreeSet<(usize, &str)> = self.dead_ends.clone();
        dead.extend(failed.iter().flat_map(Link::ends).filter(|end| !linked.contains(end)));
        let all = |rank: usize| self.hosts[rank].rails().count();
        let live = |rank: usize| all(rank) - dead.iter().filter(|end| end.0 == rank).count();
        let (usual_all, usual_live) = (self.median(all), self.median(live));
        let mut alike = BTreeMap::<(bool, &str), Vec<usize>>::new();
        for &(rank, name) in &dead {
            let lacks_a_rail = all(rank) >= usual_all && live(rank) < usual_live;
            let is_broken = lacks_a_rail || self.shares_subnet(rank, name);
            alike.entry((is_broken, name)).or_default().push(rank);
        }
        for ((is_broken, name), ranks) in alike {
            let what = format!("{name} of {} reaches no other node", some_of(self.hosts, &ranks));
            let fix = "check its cable, its switch's port, and its GID and routes";
            let finding = if is_broken {
                let what = format!("{what}, so a job does without that rail");
                findings.add(Severity::Problem, "broken-node", what, fix)
            } else {
                let fix = format!("none, if it is not meant to; otherwise {fix}");
                findings.add(Severity::Warning, "dead-end", what, fix)
            };
            finding.ranks = ranks;
        }
    }

    fn median(&self, count: impl Fn(usize) -> usize) -> usize {
        let mut counts = Vec::from_iter(self.nodes.iter().map(|rank| count(*rank)));
        counts.sort_unstable();
        counts.get(counts.len() / 2).copied().unwrap_or(0)
    }

    /// Whether someone has put this port in one subnet with another node's.
    fn shares_subnet(&self, rank: usize, name: &str) -> bool {
        let port = self.hosts[rank].rails().find(|port| port.name == name);
        let Some(subnet) = port.and_then(|it| it.subnet).filter(|it| !is_link_local(*it)) else {
            return false;
        };
        let others = self.nodes.iter().filter(|other| **other != rank);
        others.flat_map(|other| self.hosts[*other].rails()).any(|it| it.subnet == Some(subnet))
    }
}

/// Adds the ranks that use a port which no rank among `nodes` may open, as when each is given its own NIC.
pub(super) fn with_other_ports(hosts: &[Host], mut nodes: Vec<usize>) -> Vec<usize> {
    let key =
        |rank: usize, port: &PortFacts| (&hosts[rank].name, port.name.clone(), port.address());
    let ports = |rank: usize| hosts[rank].rails().map(move |port| key(rank, port));
    let mut covered = BTreeSet::from_iter(nodes.iter().flat_map(|rank| ports(*rank)));
    for (rank, host) in hosts.iter().enumerate() {
        if host.rails().any(|port| port.used && !covered.contains(&key(rank, port))) {
            covered.extend(ports(rank));
            nodes.push(rank);
        }
    }
    nodes.sort_unstable();
    nodes
}

/// The `nth` path that the library takes between each pair of a group's nodes.
fn nth_paths(
    group: Group,
    ports: &BTreeMap<usize, Ports<'_>>,
    nth: usize,
    most_rounds: usize,
) -> Rail {
    let ranks = Vec::from_iter(ports.iter().filter(|it| it.1.len() > nth).map(|it| *it.0));
    let path = |ranks: [usize; 2]| {
        let ends = ranks.map(|rank| &ports[&rank]);
        let [lower, higher] = ends.map(|end| end.iter().map(|it| info(it.1, group)).collect());
        let chosen = *pair_ports(lower, higher).get(nth)?;
        let port = |end: usize| {
            let (place, port) = ends[end][chosen[end]];
            (place, port.name.clone())
        };
        Some(Path { ranks, ports: Some([0, 1].map(port)) })
    };
    let rounds = rounds(&ranks).map(|round| Vec::from_iter(round.into_iter().filter_map(path)));
    let rounds = Vec::from_iter(rounds.filter(|round| !round.is_empty()).take(most_rounds));
    let name = if group == Group::Cables { "cables".to_owned() } else { usual_name(&rounds) };
    Rail { name, ranks, rounds, ..Rail::default() }
}

fn usual_name(rounds: &[Vec<Path>]) -> String {
    let ends = rounds.iter().flatten().flat_map(|path| path.ports.iter().flatten());
    let mut names = Vec::from_iter(ends.map(|(_, name)| name));
    names.sort();
    let usual = names.chunk_by(|a, b| a == b).rev().max_by_key(|same| same.len());
    usual.map(|same| same[0].clone()).unwrap_or_default()
}

/// A spare counts as any other port, since it must work when it is needed.
fn info(port: &PortFacts, group: Group) -> PortInfo {
    let as_gid = |address| match address {
        Some(IpAddr::V4(address)) => address.to_ipv6_mapped(),
        Some(IpAddr::V6(address)) => address,
        None => Ipv6Addr::UNSPECIFIED,
    };
    PortInfo {
        name: String::new(),
        gid: as_gid(port.address()),
        lid: port.lid.unwrap_or(0),
        subnet: as_gid(port.subnet),
        is_infiniband: port.lid.is_some(),
        is_spare: false,
        avoids_crossing: false,
        is_up: true,
        rail: port.rail_number.filter(|_| group != Group::Guessed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a port's rail, or `?`. It may go on with `s` for a spare, and `@` and a subnet.
    fn hosts(nodes: &[&str]) -> Vec<Host> {
        let port = |(place, word): (usize, &str)| {
            let (rail, subnet) = word.split_once('@').unwrap_or((word, "fe80"));
            PortFacts {
                name: format!("p{place}"),
                rail: true,
                rail_number: rail.trim_end_matches('s').parse().ok(),
                spare: rail.ends_with('s'),
                subnet: format!("{subnet}::").parse().ok(),
                ..PortFacts::default()
            }
        };
        let ports = |node: &str| node.split(' ').enumerate().map(port).collect();
        nodes.iter().map(|node| Host { ports: ports(node), ..Host::default() }).collect()
    }

    /// For each rail, its name and its paths, each end as a rank and a port.
    fn plan(nodes: &[&str], reach: Reach) -> Vec<String> {
        let (hosts, ranks) = (hosts(nodes), Vec::from_iter(0..nodes.len()));
        let path = |Path { ranks: [a, b], ports }: &Path| match ports {
            Some([(_, from), (_, to)]) => format!("{a}{from}-{b}{to}"),
            None => format!("{a}-{b}"),
        };
        let rail = |rail: &Rail| {
            let paths = BTreeSet::from_iter(rail.rounds.iter().flatten().map(path));
            format!("{}: {}", rail.name, Vec::from_iter(paths).join(" "))
        };
        Layout::new(&hosts, &ranks).plan(reach, usize::MAX).iter().map(rail).collect()
    }

    /// The findings if every guess fails.
    fn dead_ends(nodes: &[&str]) -> Vec<String> {
        let (hosts, ranks) = (hosts(nodes), Vec::from_iter(0..nodes.len()));
        let (layout, mut findings) = (Layout::new(&hosts, &ranks), Findings::default());
        let rails = layout.plan(Reach::Rdma, usize::MAX);
        let guesses =
            rails.iter().filter(|it| it.may_lead_nowhere).flat_map(|it| it.rounds.concat());
        let failed = Vec::from_iter(guesses.map(|path| Link::untested(&path)));
        layout.find_dead_ends(&[], &failed, &mut findings);
        findings.0.iter().map(|it| format!("{} {:?}", it.code, it.ranks)).collect()
    }

    #[test]
    fn ports_are_paired_by_rail_however_hosts_number_them() {
        assert_eq!(
            plan(&["0 1", "0 1", "1 0", "1"], Reach::Rdma),
            ["p0: 0p0-1p0 0p0-2p1 1p0-2p1", "p0: 0p1-1p1 0p1-2p0 0p1-3p0 1p1-2p0 1p1-3p0 2p0-3p0"]
        );
        assert_eq!(plan(&["0 0s", "0s 0"], Reach::Rdma), ["p0: 0p0-1p0", "p1: 0p1-1p1"]);
        assert_eq!(plan(&["7 0", "0 8"], Reach::Rdma), ["p0: 0p1-1p0"]);
        assert_eq!(plan(&["0 1", "2 0", "1 2"], Reach::Rdma), ["cables: 0p0-1p1 0p1-2p0 1p0-2p1"]);
    }

    #[test]
    fn without_rails_ports_are_paired_by_subnet_and_tcp_is_tested() {
        let planned = plan(&["?@fd00 ?@fd01", "?@fd01 ?@fd00"], Reach::Tcp);
        assert_eq!(planned, ["p0: 0p0-1p1", "p0: 0p1-1p0", "tcp: 0-1"]);
    }

    #[test]
    fn a_dead_end_is_a_problem_only_if_it_was_meant_to_connect() {
        assert_eq!(dead_ends(&["0 1", "0 1", "0"]), [""; 0]);
        assert_eq!(dead_ends(&["0 7", "0 8"]), ["dead-end [0, 1]"]);
        assert_eq!(dead_ends(&["0 7s", "0 8s"]), ["dead-end [0, 1]"]);
        assert_eq!(dead_ends(&["0", "0", "0 7"]), ["dead-end [2]"]);
        assert_eq!(dead_ends(&["0 1", "0 7", "0 1"]), ["broken-node [1]"]);
        assert_eq!(dead_ends(&["0 1s", "0 7s", "0 1s"]), ["broken-node [1]"]);
        assert_eq!(dead_ends(&["0 7@fd00", "0 8@fd00"]), ["broken-node [0, 1]"]);
    }
}
