//! This host's RDMA devices, which of them a job would use, and the locked memory that they need.

use std::fs;
use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use ringspan::Config;
use ringspan_proto::{NameFilter, Nic};
use ringspan_verbs::{Access, Device};

use super::finding::{Findings, Severity};
use super::gpu;
use super::port::{Examined, PortFacts};
use super::settings::{allows, is_borrowed, reset, source};
use super::text::bytes;
use crate::perf::{Local, Place};

/// Below this much locked memory, the arrays of an ordinary job do not fit.
const AMPLE_BYTES: u64 = 1 << 30;
/// Gives up on a link after 3.8 s.
const ACK_TIMEOUT: u8 = 17;
const DEVICE: &str = "RINGSPAN_DEVICE";

#[derive(Default)]
pub(super) struct Rdma {
    pub(super) ports: Vec<PortFacts>,
    /// The ports that the ranks of this node would use between them, in order.
    pub(super) rails: Vec<Local>,
    /// Why there is no port at all.
    pub(super) absence: Option<String>,
}

/// The soft limit, or `None` if there is none.
pub(super) fn locked_memory() -> Option<u64> {
    getrlimit(Resource::RLIMIT_MEMLOCK).ok().map(|it| it.0).filter(|soft| *soft != RLIM_INFINITY)
}

/// Adds to `findings` only if the settings allow verbs.
pub(super) fn examine(config: &Config, findings: &mut Findings) -> Rdma {
    let mut ignored = Findings::default();
    let findings = if allows(config, "verbs") { findings } else { &mut ignored };
    let filter: NameFilter = config.device.parse().unwrap_or_default();
    let (options, gpu) = (config.port_options(), gpu::chosen(config, findings));
    let listed = Device::names();
    let mut names = listed.clone().unwrap_or_default();
    names.sort();
    let is_hidden = explain_hidden(&listed, findings);
    if names.is_empty() {
        let absence = listed.err().map_or("there is no RDMA device".into(), |it| it.to_string());
        if !is_hidden {
            explain_absence(config, &absence, findings);
        }
        return Rdma { absence: Some(absence), ..Rdma::default() };
    }

    let chosen = Nic::open(&filter, &options, gpu.as_deref());
    let is_starved = matches!(&chosen, Err(ringspan_proto::Error::Verbs(error))
        if matches!(error.errno(), Some(libc::ENOMEM | libc::EPERM)));
    let nics = chosen.as_deref().unwrap_or_default();
    let is_named = |name: &str, port| filter.entries().any(|entry| entry.admits(name, port));
    let mut ports = Vec::new();
    for name in &names {
        let examine = |device: Device| {
            let numbers = 1..=device.limits().ports;
            numbers.map(|it| Examined::new(&device, it, &options)).collect::<Result<Vec<_>, _>>()
        };
        match Device::open(name).and_then(examine) {
            Ok(found) => ports.extend(found),
            Err(error) if filter.admits(name, Some(1)) => {
                let severity = Severity::problem_if(nics.is_empty() || is_named(name, Some(1)));
                let fix = format!("put that right, or leave it out with RINGSPAN_DEVICE=^={name}");
                findings.add(severity, "device", error.to_string(), fix);
            }
            Err(_) => {}
        }
    }
    explain_list(config, &filter, &ports, findings);

    let has_usable_port = !nics.is_empty() || is_starved;
    let mut rails = Vec::new();
    for it in ports.iter_mut().filter(|it| filter.admits(it.device.name(), it.number())) {
        it.explain_failure(!has_usable_port || is_named(it.device.name(), it.number()), findings);
        let (Ok(port), Some(first)) = (&it.port, nics.first().map(Nic::port)) else { continue };
        it.facts.used = nics.iter().any(|nic| nic.to_string() == it.facts.name);
        // Its likes serve the ranks on other NUMA nodes or GPUs.
        let is_alike = port.gbps() == first.gbps() && port.link_layer() == first.link_layer();
        if !(it.facts.used || is_alike) {
            continue;
        }
        it.advise(findings);
        if let Ok(pd) = it.device.alloc_pd() {
            let place = Place::Host { relaxed_ordering: true };
            let (port, ack_timeout) = (port.clone(), ACK_TIMEOUT);
            rails.push(Local { pd, port, place, ack_timeout, mtu_bytes: None, max_reads: None });
            it.facts.rail = true;
            it.facts.spare = !it.facts.used;
        }
    }
    explain_locked_memory(is_starved, rails.first(), findings);
    if let (Err(error), false) = (&chosen, findings.has_problem()) {
        findings.add(Severity::Problem, "device", error.to_string(), "see `dmesg`");
    }
    if !allows(config, "verbs") {
        rails.clear();
        for Examined { facts, .. } in &mut ports {
            (facts.used, facts.spare, facts.rail) = (false, false, false);
        }
    }
    Rdma { ports: ports.into_iter().map(|it| it.facts).collect(), rails, absence: None }
}

fn explain_absence(config: &Config, absence: &str, findings: &mut Findings) {
    // A job goes on without the devices of NCCL's list.
    let asked = match (allows(config, "tcp"), config.device.is_empty() || is_borrowed(DEVICE)) {
        (false, _) => Some(("RINGSPAN_TRANSPORT", config.transport.to_string())),
        (true, false) => Some((DEVICE, config.device.clone())),
        (true, true) => None,
    };
    let drivers = "load the NIC's driver and ib_uverbs, and install rdma-core";
    match asked {
        Some((name, value)) => findings.add(
            Severity::Problem,
            "no-rdma",
            format!("{name} is {value}, but {absence}"),
            format!("{} to use TCP; or {drivers}", reset(name)),
        ),
        None => findings.add(
            Severity::Warning,
            "no-rdma",
            format!("{absence}, so TCP will be used between nodes"),
            format!("none, if it has no InfiniBand or RoCE card; otherwise {drivers}"),
        ),
    };
}

/// Finds devices that the kernel has and libibverbs does not show, and says whether there are any.
fn explain_hidden(listed: &ringspan_verbs::Result<Vec<String>>, findings: &mut Findings) -> bool {
    let entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let mut hidden =
        Vec::from_iter(entries.map(|it| it.file_name().to_string_lossy().into_owned()));
    let shown = listed.as_deref().unwrap_or_default();
    hidden.retain(|name| !shown.contains(name));
    hidden.sort();
    if hidden.is_empty() {
        return false;
    }
    let fix = match listed {
        Err(error) => error.to_string(),
        Ok(_) if !Path::new("/sys/class/infiniband_verbs").exists() => {
            "run `modprobe ib_uverbs`".to_owned()
        }
        Ok(_) if !Path::new("/dev/infiniband").exists() => {
            "give the container /dev/infiniband, as with `docker run --device /dev/infiniband`"
                .into()
        }
        Ok(_) => {
            "install their provider (on Debian, ibverbs-providers), and see that each has its \
                  file in /dev/infiniband"
                .to_owned()
        }
    };
    let what = format!("the kernel has {}, which libibverbs does not show", hidden.join(", "));
    findings.add(Severity::problem_if(shown.is_empty()), "hidden-device", what, fix);
    true
}

/// Finds the entries of a list of devices that match nothing.
fn explain_list(config: &Config, filter: &NameFilter, ports: &[Examined], findings: &mut Findings) {
    let matches =
        |list: &NameFilter| ports.iter().any(|it| list.admits(it.device.name(), it.number()));
    let strays =
        Vec::from_iter(filter.entries().filter(|it| !matches(it)).map(|it| it.to_string()));
    let (variable, list) = (source(DEVICE), &config.device);
    let (severity, what) = match matches(filter) {
        _ if ports.is_empty() => return,
        false => {
            (Severity::Problem, format!("{variable} is {list}, which selects no port of this host"))
        }
        true if strays.is_empty() => return,
        true => (Severity::Warning, format!("{} in {variable} matches no port", strays.join(", "))),
    };
    let present = Vec::from_iter(ports.iter().map(|it| it.facts.name.as_str())).join(", ");
    findings.add(
        severity,
        "device-name",
        what,
        format!("{}, or choose from {present}", reset(DEVICE)),
    );
}

fn explain_locked_memory(is_starved: bool, rail: Option<&Local>, findings: &mut Findings) {
    let Some(limit) = locked_memory().filter(|limit| *limit < AMPLE_BYTES) else { return };
    // A privileged process may exceed the limit, and only trying tells.
    let beyond = usize::try_from(limit).unwrap_or(0) + 1;
    let is_bound = rail.is_some_and(|rail| rail.pd.alloc(beyond, Access::LOCAL_WRITE).is_err());
    let effect = match (is_starved, is_bound) {
        (true, _) => "which is too little to use RDMA at all",
        (false, true) => "so arrays beyond that are copied, and a large job may fail to connect",
        (false, false) => return,
    };
    let can_raise = getrlimit(Resource::RLIMIT_MEMLOCK).is_ok_and(|it| it.1 == RLIM_INFINITY);
    let fix = match can_raise {
        true => "run `ulimit -l unlimited` before the job; for srun, in the shell that calls it",
        false => {
            "raise `ulimit -l`: put `* - memlock unlimited` in /etc/security/limits.conf, give \
             slurmd or your service LimitMEMLOCK=infinity, or Docker --ulimit memlock=-1"
        }
    };
    let what = format!("locked memory is limited to {}, {effect}", bytes(limit));
    findings.add(Severity::problem_if(is_starved), "locked-memory", what, fix);
}
