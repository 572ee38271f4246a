//! All that one process can find out alone.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_NOW};
use ringspan::{Aggregation, Config, Transport};
use ringspan_proto::control::Interfaces;
use serde::{Deserialize, Serialize};

use super::finding::{Findings, Severity};
use super::gpu::{self, GpuFacts};
use super::port::PortFacts;
use super::settings::{self, allows, reset, source};
use super::{probe, rdma};
use crate::perf::Local;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Host {
    pub(super) name: String,
    pub(super) kernel: String,
    pub(super) ringspan_version: String,
    /// Whether this is the first rank of its node. Only that one looks at GPUs and tries loopbacks.
    pub(super) leads_node: bool,
    pub(super) settings: BTreeMap<String, String>,
    pub(super) ports: Vec<PortFacts>,
    pub(super) why_no_ports: Option<String>,
    /// `None` if there is no limit.
    pub(super) locked_memory_bytes: Option<u64>,
    pub(super) gpus: Vec<GpuFacts>,
    pub(super) why_no_gpus: Option<String>,
    pub(super) sharp: String,
    /// Each link that was tried, and whether it worked.
    pub(super) loopback: Vec<(String, bool)>,
    /// `shm`, `verbs` or `tcp`, or `None` if no allowed link works.
    pub(super) inside_a_node: Option<String>,
    pub(super) between_nodes: Option<String>,
}

impl Host {
    pub(super) fn rails(&self) -> impl Iterator<Item = &PortFacts> {
        self.ports.iter().filter(|port| port.rail)
    }
}

/// Also returns the ports that the ranks of this node would use.
pub(super) fn examine(
    config: &Config,
    leads_node: bool,
    findings: &mut Findings,
) -> (Host, Vec<Local>) {
    let rdma::Rdma { ports, rails, absence } = rdma::examine(config, findings);
    let first_of = |links: &[&str]| {
        let works = |link: &&&str| allows(config, link) && (**link != "verbs" || !rails.is_empty());
        links.iter().find(works).map(|link| (*link).to_owned())
    };
    let system = nix::sys::utsname::uname().ok();
    let text = |text: Option<&std::ffi::OsStr>| text.unwrap_or_default().display().to_string();
    let mut host = Host {
        name: text(system.as_ref().map(|it| it.nodename())),
        kernel: text(system.as_ref().map(|it| it.release())),
        ringspan_version: env!("CARGO_PKG_VERSION").to_owned(),
        leads_node,
        settings: settings::changed(config),
        ports,
        why_no_ports: absence,
        locked_memory_bytes: rdma::locked_memory(),
        inside_a_node: first_of(&["shm", "verbs", "tcp"]),
        between_nodes: first_of(&["verbs", "tcp"]),
        ..Host::default()
    };
    host.sharp = sharp(config, &host, findings);
    check_interfaces(config, findings);
    if leads_node {
        match gpu::examine(&rails, findings) {
            Ok(gpus) => host.gpus = gpus,
            Err(why) => host.why_no_gpus = Some(why),
        }
        host.loopback = try_loopbacks(config, &rails, findings);
    }
    (host, rails)
}

fn try_loopbacks(config: &Config, rails: &[Local], findings: &mut Findings) -> Vec<(String, bool)> {
    let rails = rails.iter().map(|rail| {
        let fix = "if the error names no fix, check the GID's address and route, and see `dmesg`";
        (rail.port.to_string(), probe::loopback(rail), fix)
    });
    let others = [Transport::SHM, Transport::TCP].into_iter();
    let others = others.filter(|link| allows(config, &link.to_string())).map(|link| {
        let fix = "if the error names no fix, check the container's limits and that `lo` is up";
        (link.to_string(), probe::two_threads(link), fix)
    });
    let note = |(link, outcome, fix): (String, anyhow::Result<()>, &str)| {
        if let Err(error) = &outcome {
            let what = format!("a loopback transfer over {link} has failed: {error:#}");
            findings.add(Severity::Problem, "loopback", what, fix);
        }
        (link, outcome.is_ok())
    };
    rails.chain(others).map(note).collect()
}

/// Listens as a rank would.
fn check_interfaces(config: &Config, findings: &mut Findings) {
    let names = config.ifname.parse().unwrap_or_default();
    let interfaces = Interfaces { names, ports: config.ports.clone() };
    if let Err(error) = interfaces.listen(Ipv4Addr::LOCALHOST.into()) {
        const IFNAME: &str = "RINGSPAN_IFNAME";
        let what = error.to_string().replace(IFNAME, &source(IFNAME));
        // If any port will do, the fault lies with the range of ports.
        let any_port = Interfaces { ports: None, ..interfaces };
        let fix =
            match config.ifname.is_empty() || any_port.listen(Ipv4Addr::LOCALHOST.into()).is_ok() {
                true => "unset or correct RINGSPAN_PORTS".to_owned(),
                false => format!("correct {}, or {}", source(IFNAME), reset(IFNAME)),
            };
        findings.add(Severity::Problem, "interface", what, fix);
    }
}

/// Says how far this host is ready for SHARP.
fn sharp(config: &Config, host: &Host, findings: &mut Findings) -> String {
    let shim = config.sharp_shim.as_deref().unwrap_or(Path::new("libringspan_sharp.so"));
    let has_infiniband = host.rails().any(|port| port.lid.is_some());
    let why = match config.aggregation {
        Aggregation::Auto if !has_infiniband && config.sharp_shim.is_none() => {
            return "no: it needs InfiniBand".to_owned();
        }
        Aggregation::Auto | Aggregation::Sharp => match load(shim) {
            Ok(()) => return format!("{} loads; a job of two nodes tries it", shim.display()),
            Err(why) => why,
        },
        _ => return "not asked for".to_owned(),
    };
    let is_required = config.aggregation == Aggregation::Sharp;
    if is_required || config.sharp_shim.is_some() {
        let fix = "build the shim with coll/sharp/build, and name it in RINGSPAN_SHARP_SHIM";
        let what = format!("the SHARP shim cannot be loaded: {why}");
        findings.add(Severity::problem_if(is_required), "sharp", what, fix);
    }
    format!("no: {why}")
}

/// Loads a library for good, since its threads may run on.
fn load(file: &Path) -> Result<(), libloading::Error> {
    // SAFETY: the user names this file as the shim, and a job would load it too.
    unsafe { Library::open(Some(file), RTLD_NOW | libc::RTLD_NODELETE) }.map(drop)
}
