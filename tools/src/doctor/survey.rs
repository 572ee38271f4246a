//! Has the library find the rails, by starting a job beside the one over which the ranks talk.

use std::collections::BTreeMap;

use anyhow::Result;
use ringspan::{Communicator, Config, Transport};
use serde::{Deserialize, Serialize};

use super::finding::{Findings, Severity};
use super::host::Host;
use super::port::PortFacts;
use super::settings::allows;
use crate::perf::{Pipe, Rank, for_talking};

/// What the library makes of the fabric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reach {
    /// RDMA connects every pair of nodes, and the ports have their rails.
    Rdma,
    /// It does not, so a job falls back to TCP if it may.
    Tcp,
    /// All ranks share memory, or the job did not start.
    Unknown,
}

/// What rank 0 asks of all ranks.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Request {
    allows_shm: bool,
}

/// What one rank has learnt of one of its ports.
#[derive(Serialize, Deserialize)]
struct Found {
    name: String,
    rail: Option<u32>,
    is_spare: bool,
}

/// Starts a job that may use RDMA, whatever else the ranks' settings disagree on. If that fails, the
/// tests go on without it, and the doctor's last step tells why.
fn start(config: &Config, Request { allows_shm }: Request) -> Option<Communicator> {
    let mut config = for_talking(config.clone());
    config.transport = if allows_shm { Transport::AUTO } else { "verbs,tcp".parse().ok()? };
    // A rank that fails at once must not tire of waiting for those that wait for it here.
    config.timeout /= 2;
    Communicator::new(config).ok()
}

fn ports(job: Option<&Communicator>) -> Vec<Found> {
    let ports = job.into_iter().flat_map(|job| job.summary().ports);
    ports.map(|it| Found { name: it.name, rail: it.rail, is_spare: it.is_spare }).collect()
}

/// The part of any rank but 0.
pub(super) fn follow(comm: &mut Communicator, config: &Config) -> Result<()> {
    let mut leader = Rank(comm, 0);
    let Some(request) = leader.recv()? else { return Ok(()) };
    let job = start(config, request);
    leader.send(&ports(job.as_ref()))?;
    // No rank leaves that job while another is still starting it.
    leader.recv()
}

/// Rank 0's part. It notes in `hosts` what the ranks have found.
pub(super) fn lead(
    comm: &mut Communicator,
    config: &Config,
    hosts: &mut [Host],
    findings: &mut Findings,
) -> Result<Reach> {
    let all_have_rdma = hosts.iter().all(|host| host.rails().next().is_some());
    let request = all_have_rdma.then_some(Request { allows_shm: allows(config, "shm") });
    (1..comm.size()).try_for_each(|rank| Rank(comm, rank).send(&request))?;
    let Some(request) = request else { return Ok(Reach::Tcp) };
    let job = start(config, request);
    let mut found = vec![ports(job.as_ref())];
    for rank in 1..comm.size() {
        found.push(Rank(comm, rank).recv()?);
    }
    (1..comm.size()).try_for_each(|rank| Rank(comm, rank).send(&()))?;

    if let Some(why) = job.and_then(|job| job.summary().why_tcp) {
        let effect = if allows(config, "tcp") { "fall back to TCP" } else { "not start" };
        let fix = "check those ports' cables, addresses and routes, and that RINGSPAN_DEVICE leaves \
                   each pair of nodes a rail in common";
        let what = format!("a job would {effect}, since {why}");
        findings.add(Severity::Problem, "tcp-fallback", what, fix);
        return Ok(Reach::Tcp);
    }
    if found.iter().any(Vec::is_empty) {
        return Ok(Reach::Unknown);
    }
    note(hosts, &found);
    Ok(Reach::Rdma)
}

/// A rank may not have opened all ports of its host, so it also takes the rails from its neighbours.
fn note(hosts: &mut [Host], found: &[Vec<Found>]) {
    let key = |host: &str, port: &PortFacts| (host.to_owned(), port.name.clone(), port.address());
    let mut rails = BTreeMap::new();
    for (Host { name, ports, .. }, found) in hosts.iter_mut().zip(found) {
        for port in ports {
            let found = found.iter().find(|it| it.name == port.name);
            port.used = found.is_some_and(|it| !it.is_spare);
            port.spare = found.is_some_and(|it| it.is_spare);
            rails.extend(found.and_then(|it| Some((key(name, port), it.rail?))));
        }
    }
    for Host { name, ports, .. } in hosts {
        ports.iter_mut().for_each(|port| port.rail_number = rails.get(&key(name, port)).copied());
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use ringspan_verbs::sim::{DeviceOptions, Fabric, FabricOptions};

    use super::*;

    /// Surveys two hosts, given the part of the fabric that each of their devices is cabled to.
    fn survey(cabling: [&[u32]; 2]) -> (Reach, [Host; 2], Findings) {
        let fabric = Fabric::new(FabricOptions::default());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let configs = [0, 1].map(|rank| {
            let mut config = Config::new(rank, 2, listener.local_addr().unwrap());
            config.transport = Transport::VERBS;
            for part in cabling[rank] {
                let device = fabric.add_device(DeviceOptions::default());
                fabric.set_rail(&device, *part);
                config.simulated_devices.push(device);
            }
            config
        });
        let mut hosts = configs.each_ref().map(|config| {
            let names = config.simulated_devices.iter().map(|it| format!("{}:1", it.name()));
            let ports = names.map(|name| PortFacts { name, rail: true, ..PortFacts::default() });
            Host { ports: ports.collect(), ..Host::default() }
        });
        let mut findings = Findings::default();
        let [first, second] = configs.clone().map(for_talking);
        let reach = std::thread::scope(|scope| {
            scope.spawn(|| follow(&mut Communicator::new(second).unwrap(), &configs[1]).unwrap());
            let mut comm = Communicator::with_listener(first, listener).unwrap();
            lead(&mut comm, &configs[0], &mut hosts, &mut findings).unwrap()
        });
        (reach, hosts, findings)
    }

    #[test]
    fn each_port_gets_the_rail_that_the_library_finds() {
        let (reach, hosts, findings) = survey([&[1, 2], &[2, 1]]);
        let [a, b] = hosts.map(|host| [0, 1].map(|at| host.ports[at].rail_number.unwrap()));
        assert!(a[0] != a[1] && b == [a[1], a[0]], "{a:?} {b:?}");
        assert_eq!((reach, findings.0), (Reach::Rdma, Vec::new()));
    }

    #[test]
    fn a_job_that_rdma_does_not_connect_is_a_problem() {
        let (reach, _, findings) = survey([&[1], &[2]]);
        let [found] = &findings.0[..] else { panic!("{findings:?}") };
        assert_eq!((reach, found.code.as_str()), (Reach::Tcp, "tcp-fallback"));
        assert!(found.what.contains("not start") && found.what.contains("sim0:1"), "{found:?}");
    }
}
