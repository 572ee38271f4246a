//! From the rates and counters of a rail's links to the node or the path that is at fault.

use std::collections::BTreeMap;

use super::fabric::{Link, Rail};
use super::finding::{Findings, Severity};
use super::host::Host;
use super::text::{gbps, who};

/// A link is slow below this share of the usual rate.
const SLOW_SHARE: f64 = 0.7;
/// A fabric is worth a warning below this share of its ports' rate.
const NOMINAL_SHARE: f64 = 0.5;

/// Every rate of these links, in rising order.
pub(super) fn rates<'a>(links: impl IntoIterator<Item = &'a Link>) -> Vec<f64> {
    let mut rates = Vec::from_iter(links.into_iter().filter_map(|link| link.gbps).flatten());
    rates.sort_by(f64::total_cmp);
    rates
}

/// The rate of a healthy link: the upper quartile, since one slow node among three or four spoils
/// half of the pairs or more.
pub(super) fn usual(links: &[Link]) -> f64 {
    let rates = rates(links);
    rates.get(rates.len() * 3 / 4).copied().unwrap_or(0.0)
}

pub(super) fn floor(links: &[Link]) -> f64 {
    SLOW_SHARE * usual(links)
}

/// Splits the bad links into those of each node that has mostly bad ones, and the rest.
fn blame(links: &[Link], is_bad: impl Fn(&Link) -> bool) -> (Vec<(usize, Vec<&Link>)>, Vec<&Link>) {
    let (mut left, mut culprits) = (Vec::from_iter(links), Vec::new());
    loop {
        let mut tally = BTreeMap::<usize, (usize, usize)>::new();
        for link in &left {
            for rank in link.ranks {
                let (bad, all) = tally.entry(rank).or_default();
                (*bad, *all) = (*bad + usize::from(is_bad(link)), *all + 1);
            }
        }
        tally.retain(|_, (bad, all)| *bad >= 2 && 2 * *bad > *all);
        let Some((rank, _)) = tally.into_iter().max_by_key(|(_, (bad, _))| *bad) else {
            left.retain(|link| is_bad(link));
            return (culprits, left);
        };
        let theirs = left.extract_if(.., |link| link.ranks.contains(&rank));
        culprits.push((rank, theirs.filter(|link| is_bad(link)).collect()));
    }
}

pub(super) struct Judge<'a> {
    pub(super) hosts: &'a [Host],
    pub(super) rail: &'a Rail,
    pub(super) min_gbps: Option<f64>,
    /// Whether a link is slow if the others are faster.
    pub(super) compares: bool,
}

impl Judge<'_> {
    pub(super) fn judge(&self, findings: &mut Findings) {
        self.find_lossy(findings);
        self.find_broken(findings);
        let (links, name) = (&self.rail.links, &self.rail.name);
        let usual = usual(links);
        if rates(links).is_empty() {
            return;
        }
        let mut least = if self.compares { floor(links) } else { 0.0 };
        let end = links.iter().flat_map(Link::ends).next();
        let fix = match end {
            Some(_) => {
                "check the ports' rate and MTU, the PCIe links, flow control and any other \
                 traffic; `ringspan perf` measures one pair alone"
            }
            None => "check the interfaces' speed, and that RINGSPAN_IFNAME names the fast network",
        };
        let port = end.and_then(|(rank, name)| self.hosts[rank].rails().find(|it| it.name == name));
        // A software device has no rate of its own.
        let nominal = port.filter(|port| port.pci_path.is_some()).map_or(0.0, |port| port.gbps);
        let slow = format!("{name} is slow everywhere: its usual link carries {}", gbps(usual));
        match self.min_gbps {
            Some(min) if usual < min => {
                let what = format!("{slow} Gb/s, and --min-gbps is {min}");
                findings.add(Severity::Problem, "slow-fabric", what, fix);
            }
            Some(min) => least = least.max(min),
            None if self.compares && usual < NOMINAL_SHARE * nominal => {
                findings.add(
                    Severity::Warning,
                    "slow-fabric",
                    format!("{slow} of {nominal} Gb/s"),
                    fix,
                );
            }
            None => {}
        }
        self.find_slow(least, usual, findings);
    }

    /// A node's end of a link, in words.
    fn end(&self, rank: usize, link: &Link) -> String {
        format!("{} of {}", link.port_of(rank).unwrap_or("the TCP link"), who(self.hosts, rank))
    }

    fn path(&self, link: &Link) -> String {
        let [a, b] = link.ranks;
        match link.ports {
            Some(_) => format!("between {} and {}", self.end(a, link), self.end(b, link)),
            None => format!("between {} and {} on tcp", who(self.hosts, a), who(self.hosts, b)),
        }
    }

    /// Loss anywhere on a path shows at both of its ends, so the pattern of links tells where it is.
    fn find_lossy(&self, findings: &mut Findings) {
        let links = &self.rail.links;
        let counted = |link: &Link| {
            let ends = link.ranks.iter().zip(link.health.iter().flatten());
            let ends = ends.map(|(rank, port)| format!("rank {rank} has counted {}", port.text));
            Vec::from_iter(ends).join("; ")
        };
        let mut add = |code, ranks: &[usize], what: String, fix: &str| {
            findings.add(Severity::Problem, code, what, fix).ranks = ranks.to_vec();
        };
        if links.len() > 1 && links.iter().all(Link::is_lossy) {
            let (name, counted) = (&self.rail.name, counted(&links[0]));
            let what = format!("every link on {name} is lossy: in one test, {counted}");
            let fix = "check the switches' error counters; on RoCE, see that flow control or ECN is \
                       on for the traffic class in use";
            return add("lossy-fabric", &[], what, fix);
        }
        let (nodes, paths) = blame(links, Link::is_lossy);
        for (rank, bad) in nodes {
            let (end, count, counted) = (self.end(rank, bad[0]), bad.len(), counted(bad[0]));
            let what = format!("{end} is lossy with {count} other nodes: in one test, {counted}");
            let fix = "reseat or replace that port's cable and optics, and check its switch's port";
            add("lossy-node", &[rank], what, fix);
        }
        for link in paths {
            let what = format!("the link {} is lossy: {}", self.path(link), counted(link));
            let fix = "check the cables, optics and switches between the two, and on RoCE their flow \
                       control";
            add("lossy-link", &link.ranks, what, fix);
        }
    }

    fn find_broken(&self, findings: &mut Findings) {
        let links = &self.rail.links;
        let error = |link: &Link| link.error.clone().unwrap_or_default();
        let mut add = |code, ranks: &[usize], what: String, fix: &str| {
            findings.add(Severity::Problem, code, what, fix).ranks = ranks.to_vec();
        };
        if links.len() > 1 && links.iter().all(|link| link.error.is_some()) {
            let what = format!("no pair connects on {}: {}", self.rail.name, error(&links[0]));
            let fix = "check the GIDs' routes and the partition; if these ports are not on one \
                       fabric, leave them out of RINGSPAN_DEVICE";
            return add("broken-fabric", &[], what, fix);
        }
        let (nodes, paths) = blame(links, |link| link.error.is_some());
        for (rank, bad) in nodes {
            let (end, count, error) = (self.end(rank, bad[0]), bad.len(), error(bad[0]));
            let what = format!("{end} fails with {count} other nodes: {error}");
            let fix = "check that node's cable, its switch's port, and its GID and routes";
            add("broken-node", &[rank], what, fix);
        }
        for link in paths {
            let what = format!("the link {} is broken: {}", self.path(link), error(link));
            let fix = "check the GIDs, routes, firewalls and switches between the two";
            add("broken-link", &link.ranks, what, fix);
        }
    }

    fn find_slow(&self, least: f64, usual: f64, findings: &mut Findings) {
        let is_slow = |link: &Link| link.gbps.into_iter().flatten().any(|rate| rate < least);
        let (nodes, paths) = blame(&self.rail.links, is_slow);
        let usual = format!("the usual rate is {}", gbps(usual));
        for (rank, bad) in nodes {
            let [sends, receives] = [true, false].map(|sends| {
                let way =
                    |link: &&Link| Some(link.gbps?[usize::from((link.ranks[0] == rank) != sends)]);
                let mut rates = Vec::from_iter(bad.iter().filter_map(way));
                rates.sort_by(f64::total_cmp);
                gbps(rates[rates.len() / 2])
            });
            let what = format!(
                "{} is slow with {} other nodes: it sends at {sends} Gb/s and receives at \
                 {receives}, where {usual}",
                self.end(rank, bad[0]),
                bad.len()
            );
            let fix = "check that node's cable, its switch's port, its rate and error counters, and \
                       any traffic shaping or other load on it";
            findings.add(Severity::Problem, "slow-node", what, fix).ranks = vec![rank];
        }
        for link in paths {
            let [there, back] = link.gbps.unwrap_or_default().map(gbps);
            let path = self.path(link);
            let what = format!(
                "the link {path} is slow: {there} Gb/s there and {back} back, where {usual}"
            );
            let fix =
                "check the switches and cables between the two, and any other traffic on them";
            findings.add(Severity::Problem, "slow-link", what, fix).ranks = link.ranks.into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::fabric::{Path, rounds};
    use super::super::probe::{Outcome, PortHealth};
    use super::*;

    /// The code and ranks of each finding, given how the test of each pair has ended.
    fn judge_outcomes(
        nodes: usize,
        min_gbps: Option<f64>,
        outcome: impl Fn([usize; 2]) -> Outcome,
    ) -> Vec<String> {
        let (hosts, ranks) = (vec![Host::default(); nodes], Vec::from_iter(0..nodes));
        let link = |ranks| Link::new(&Path { ranks, ports: None }, outcome(ranks));
        let rail = Rail { links: rounds(&ranks).flatten().map(link).collect(), ..Rail::default() };
        let mut findings = Findings::default();
        Judge { hosts: &hosts, rail: &rail, min_gbps, compares: true }.judge(&mut findings);
        findings.0.iter().map(|it| format!("{} {:?}", it.code, it.ranks)).collect()
    }

    /// The same, given the rate from one node to another. 0 is broken.
    fn judge(
        nodes: usize,
        min_gbps: Option<f64>,
        rate: impl Fn(usize, usize) -> f64,
    ) -> Vec<String> {
        judge_outcomes(nodes, min_gbps, |[a, b]| {
            let rates = Some([rate(a, b), rate(b, a)]).filter(|rates| !rates.contains(&0.0));
            Outcome { gbps: rates.ok_or("dead".to_owned()), health: None }
        })
    }

    #[test]
    fn loss_is_put_on_a_node_a_path_or_the_fabric() {
        let judge = |nodes, is_lossy: fn([usize; 2]) -> bool| {
            judge_outcomes(nodes, None, |ranks| {
                let port = |lossy| PortHealth { lossy, ..PortHealth::default() };
                Outcome { gbps: Ok([1.0; 2]), health: Some([false, is_lossy(ranks)].map(port)) }
            })
        };
        assert_eq!(judge(4, |_| false), [""; 0]);
        assert_eq!(judge(4, |ranks| ranks.contains(&2)), ["lossy-node [2]"]);
        assert_eq!(judge(4, |ranks| ranks == [1, 3]), ["lossy-link [1, 3]"]);
        assert_eq!(judge(2, |_| true), ["lossy-link [0, 1]"]);
        assert_eq!(judge(4, |_| true), ["lossy-fabric []"]);
    }

    #[test]
    fn the_fault_is_put_on_a_node_a_path_or_the_fabric() {
        let unless = |is_hit: bool, rate| if is_hit { rate } else { 100.0 };
        assert_eq!(judge(8, Some(80.0), |a, b| 90.0 + (a + b) as f64), [""; 0]);
        for nodes in [3, 4, 8, 33] {
            assert_eq!(
                judge(nodes, None, |a, b| unless(a == 1 || b == 1, 50.0)),
                ["slow-node [1]"]
            );
            assert_eq!(judge(nodes, None, |_, b| unless(b == 2, 10.0)), ["slow-node [2]"]);
            assert_eq!(judge(nodes, None, |a, _| unless(a == 0, 0.0)), ["broken-node [0]"]);
            assert_eq!(
                judge(nodes, None, |a, b| unless((a, b) == (2, 1), 9.0)),
                ["slow-link [1, 2]"]
            );
        }
        let two = judge(8, None, |a, _| unless(a == 3 || a == 6, 20.0));
        assert_eq!(two, ["slow-node [6]", "slow-node [3]"]);
        assert_eq!(judge(2, None, |_, _| 0.0), ["broken-link [0, 1]"]);
        assert_eq!(judge(5, Some(1.0), |_, _| 0.0), ["broken-fabric []"]);
        assert_eq!(judge(8, None, |_, _| 10.0), [""; 0]);
        assert_eq!(judge(8, Some(50.0), |_, _| 10.0), ["slow-fabric []"]);
        assert_eq!(judge(8, Some(95.0), |a, _| unless(a == 4, 90.0)), ["slow-node [4]"]);
    }
}
