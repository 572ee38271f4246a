//! What should be alike on all ranks, and is not.

use std::collections::{BTreeMap, BTreeSet};

use super::finding::{Findings, Severity};
use super::host::Host;
use super::port::PortFacts;
use super::settings::{must_agree, names};
use super::survey::Reach;
use super::text::{bytes, some_of};

/// Something that each rank has a value of, unless it does not apply there.
struct Trait<'a> {
    name: &'a str,
    severity: Severity,
    fix: &'a str,
    value: &'a dyn Fn(&Host) -> Option<String>,
}

/// The distinct values that a host's rails have.
fn of_rails(host: &Host, value: impl Fn(&PortFacts) -> Option<String>) -> Option<String> {
    let values = BTreeSet::from_iter(host.rails().filter_map(value));
    (!values.is_empty()).then(|| Vec::from_iter(values).join(" and "))
}

fn gid_kind(port: &PortFacts) -> Option<String> {
    let gid = port.gids.iter().find(|gid| gid.chosen)?;
    Some(match (port.lid, gid.address.is_ipv4()) {
        (Some(_), _) => gid.kind.clone(),
        (None, true) => format!("{} over IPv4", gid.kind),
        (None, false) => format!("{} over IPv6", gid.kind),
    })
}

pub(super) fn find(hosts: &[Host], reach: Reach, findings: &mut Findings) {
    for name in BTreeSet::from_iter(hosts.iter().flat_map(|host| host.settings.keys())) {
        let (severity, fix) = match must_agree(name) {
            true => (Severity::Problem, "set it alike on every rank, or the job will not start"),
            false => (Severity::Warning, "set it alike on every rank, unless this is meant"),
        };
        let value =
            &|host: &Host| Some(host.settings.get(name).map_or("unset", |it| it).to_owned());
        compare(hosts, &Trait { name: &names(name), severity, fix, value }, findings);
    }
    let some_lack_rdma = hosts.iter().any(|host| host.rails().next().is_none());
    // Ports that are unlike do no harm if others connect the job.
    let unless_connected = Severity::problem_if(reach != Reach::Rdma);
    let traits = [
        Trait {
            name: "the number of usable RDMA ports",
            severity: Severity::problem_if(some_lack_rdma),
            fix: "bring up the missing ports: a node with fewer is slower, and one rank without RDMA \
                  puts the whole job on TCP",
            value: &|host| Some(host.rails().count().to_string()),
        },
        Trait {
            name: "the kind of GID",
            severity: unless_connected,
            fix: "only ports of one kind connect; give them like addresses, and unset the GID index",
            value: &|host| of_rails(host, gid_kind),
        },
        Trait {
            name: "the partition",
            severity: unless_connected,
            fix: "name one that all ports are in with RINGSPAN_PKEY",
            value: &|host| of_rails(host, |port| Some(format!("{:#06x}", port.pkey? & 0x7fff))),
        },
        Trait {
            name: "the ports' rate",
            severity: Severity::Warning,
            fix: "check the slower port's cable; the slowest rank sets a collective's pace",
            value: &|host| of_rails(host, |port| Some(format!("{} Gb/s", port.gbps))),
        },
        Trait {
            name: "the MTU",
            severity: Severity::Warning,
            fix: "set it alike; a connection uses the lower of its two ends'",
            value: &|host| of_rails(host, |port| Some(port.mtu.to_string())),
        },
        Trait {
            name: "the NICs' firmware",
            severity: Severity::Warning,
            fix: "update the older",
            value: &|host| of_rails(host, |port| Some(port.firmware.clone())),
        },
        Trait {
            name: "the locked-memory limit",
            severity: Severity::Warning,
            fix: "raise `ulimit -l` where it is lower",
            value: &|host| {
                let limit = host.locked_memory_bytes.map_or("unlimited".to_owned(), bytes);
                (!host.ports.is_empty()).then_some(limit)
            },
        },
        Trait {
            name: "Ringspan's version",
            severity: Severity::Warning,
            fix: "install one version everywhere",
            value: &|host| Some(host.ringspan_version.clone()),
        },
    ];
    traits.iter().for_each(|it| compare(hosts, it, findings));
}

/// Names the ranks that are not with the majority.
fn compare(hosts: &[Host], it: &Trait<'_>, findings: &mut Findings) {
    let mut groups = BTreeMap::<String, Vec<usize>>::new();
    for (rank, host) in hosts.iter().enumerate() {
        (it.value)(host).into_iter().for_each(|value| groups.entry(value).or_default().push(rank));
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
    let [_, odd @ ..] = &groups[..] else { return };
    if odd.is_empty() {
        return;
    }
    let say =
        |(value, ranks): &(String, Vec<usize>)| format!("{value} on {}", some_of(hosts, ranks));
    let mut values = Vec::from_iter(groups.iter().take(4).map(say));
    values.extend((groups.len() > 4).then(|| format!("and {} other values", groups.len() - 4)));
    let what = format!("{} differs: {}", it.name, values.join("; "));
    let ranks = odd.iter().flat_map(|(_, ranks)| ranks).copied().collect();
    findings.add(it.severity, "differs", what, it.fix).ranks = ranks;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_odd_rank_is_named() {
        let port = PortFacts { rail: true, mtu: 4096, ..PortFacts::default() };
        let mut hosts = vec![Host { name: "n".into(), ports: vec![port], ..Host::default() }; 5];
        let found = |hosts: &[Host]| {
            let mut findings = Findings::default();
            find(hosts, Reach::Unknown, &mut findings);
            Vec::from_iter(findings.0.into_iter().map(|it| (it.severity, it.ranks, it.what)))
        };
        assert_eq!(found(&hosts), []);
        hosts[1].settings.insert("RINGSPAN_REPRODUCIBLE".into(), "1".into());
        hosts[2].ports[0].rail = false;
        hosts[3].ports[0].mtu = 1024;
        let expected = [
            (
                Severity::Problem,
                1,
                "RINGSPAN_REPRODUCIBLE differs: unset on 4 ranks; 1 on n (rank 1)",
            ),
            (
                Severity::Problem,
                2,
                "the number of usable RDMA ports differs: 1 on 4 ranks; 0 on n (rank 2)",
            ),
        ];
        let found = found(&hosts);
        assert_eq!(
            found[..2],
            expected.map(|(how, rank, what)| (how, vec![rank], what.to_owned()))
        );
        assert_eq!((found.len(), found[2].0, &found[2].1[..]), (3, Severity::Warning, &[3][..]));
    }

    #[test]
    fn unlike_ports_are_no_problem_if_rdma_connects_the_job() {
        let port = |pkey| PortFacts { rail: true, pkey: Some(pkey), ..PortFacts::default() };
        let hosts =
            [vec![port(1)], vec![port(1), port(2)]].map(|ports| Host { ports, ..Host::default() });
        let counts = [Reach::Rdma, Reach::Tcp].map(|reach| {
            let mut findings = Findings::default();
            find(&hosts, reach, &mut findings);
            [Severity::Problem, Severity::Warning].map(|it| findings.count(it))
        });
        assert_eq!(counts, [[0, 2], [1, 1]]);
    }
}
