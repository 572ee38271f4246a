//! One port of an RDMA device: what it is, and why it cannot be used.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ringspan_verbs::{Device, Gid, GidKind, LinkLayer, Port, PortOptions, PortState, PortStatus};
use serde::{Deserialize, Serialize};

use super::finding::{Findings, Severity};
use super::settings::{reset, source};

/// What RoCE v2 over IPv6 adds to a packet's payload, rounded up.
const ROCE_HEADER_BYTES: u32 = 104;
const GID_INDEX: &str = "RINGSPAN_GID_INDEX";
const SERVICE_LEVEL: &str = "RINGSPAN_SERVICE_LEVEL";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct PortFacts {
    /// As in `mlx5_0:1`.
    pub(super) name: String,
    pub(super) state: String,
    pub(super) link_layer: String,
    pub(super) gbps: f64,
    pub(super) mtu: u32,
    pub(super) lid: Option<u16>,
    pub(super) pkey: Option<u16>,
    pub(super) gids: Vec<GidFacts>,
    pub(super) firmware: String,
    pub(super) numa_node: Option<u32>,
    pub(super) pci_path: Option<PathBuf>,
    /// Whether this process would use it.
    pub(super) used: bool,
    /// Whether it is one of the rails that the ranks of this node would use.
    pub(super) rail: bool,
    /// The network part of its chosen GID.
    pub(super) subnet: Option<IpAddr>,
    /// Whether this process would use it only for a peer that its other ports do not reach.
    pub(super) spare: bool,
    /// The ports of a job that have the same number reach each other.
    pub(super) rail_number: Option<u32>,
}

impl PortFacts {
    /// Its chosen GID.
    pub(super) fn address(&self) -> Option<IpAddr> {
        self.gids.iter().find(|gid| gid.chosen).map(|gid| gid.address)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct GidFacts {
    pub(super) index: u8,
    pub(super) address: IpAddr,
    pub(super) kind: String,
    pub(super) interface: Option<String>,
    pub(super) chosen: bool,
}

/// A port, and what a job with these options makes of it.
pub(super) struct Examined {
    pub(super) device: Device,
    pub(super) facts: PortFacts,
    pub(super) port: ringspan_verbs::Result<Port>,
    status: PortStatus,
    options: PortOptions,
}

fn interface(gid: &Gid) -> Option<String> {
    let name = nix::net::if_::if_indextoname(gid.interface?).ok()?;
    Some(name.to_string_lossy().into_owned())
}

fn kind(gid: &Gid) -> &'static str {
    match gid.kind {
        GidKind::InfiniBand => "InfiniBand",
        GidKind::RoceV1 => "RoCE v1",
        GidKind::RoceV2 => "RoCE v2",
    }
}

fn describe(gid: &Gid) -> String {
    format!("GID {} ({}, {})", gid.index, kind(gid), gid.address.to_canonical())
}

/// Whether it is the kind of address that a port gives itself.
pub(super) fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// Whether packets from this address stop at the first router.
fn is_local(gid: &Gid) -> bool {
    gid.kind == GidKind::RoceV1
        || (gid.kind == GidKind::RoceV2 && is_link_local(gid.address.to_canonical()))
}

/// The raw rate of a device's PCIe link in Gb/s, and that link in words.
fn pcie_link(folder: &Path) -> Option<(f64, String)> {
    let number = |file| {
        let text = fs::read_to_string(folder.join(file)).ok()?;
        text.split_whitespace().next()?.parse::<f64>().ok().filter(|number| *number > 0.0)
    };
    let (speed, lanes) = (number("current_link_speed")?, number("current_link_width")?);
    Some((speed * lanes, format!("x{lanes} at {speed} GT/s")))
}

impl Examined {
    pub(super) fn new(
        device: &Device,
        number: u8,
        options: &PortOptions,
    ) -> ringspan_verbs::Result<Examined> {
        let options = PortOptions { number: Some(number), ..options.clone() };
        let (status, port) = (device.port_status(number)?, device.port(&options));
        let (locality, chosen) = (device.locality(), port.as_ref().ok());
        let is_infiniband = status.link_layer == LinkLayer::InfiniBand;
        let gid = |gid: &Gid| GidFacts {
            index: gid.index,
            address: gid.address.to_canonical(),
            kind: kind(gid).to_owned(),
            interface: interface(gid),
            chosen: chosen.is_some_and(|port| port.gid_index() == gid.index),
        };
        let facts = PortFacts {
            name: format!("{}:{number}", device.name()),
            state: format!("{:?}", status.state).to_lowercase(),
            link_layer: if is_infiniband { "InfiniBand" } else { "RoCE" }.to_owned(),
            gbps: status.gbps,
            mtu: status.mtu_bytes,
            lid: is_infiniband.then_some(status.lid),
            pkey: chosen.map(Port::pkey),
            gids: status.gids.iter().map(gid).collect(),
            firmware: device.firmware().to_owned(),
            numa_node: locality.numa_node,
            pci_path: locality.pci_path,
            used: false,
            rail: false,
            subnet: chosen.map(|port| ringspan_proto::subnet(port).to_canonical()),
            spare: false,
            rail_number: None,
        };
        Ok(Examined { device: device.clone(), facts, port, status, options })
    }

    pub(super) fn number(&self) -> Option<u8> {
        self.options.number
    }

    fn gid(&self, index: u8) -> Option<&Gid> {
        self.status.gids.iter().find(|gid| gid.index == index)
    }

    /// The GID that the port would use if none were asked for.
    fn best_gid(&self) -> Option<&Gid> {
        let options = PortOptions { number: self.number(), ..PortOptions::default() };
        self.gid(self.device.port(&options).ok()?.gid_index())
    }

    /// The name of a RoCE port's network interface. One that is down has no GID to tell it by.
    fn interface(&self) -> String {
        let sysfs = Path::new("/sys/class/infiniband").join(self.device.name());
        let of_software = || Some(fs::read_to_string(sysfs.join("parent")).ok()?.trim().to_owned());
        let of_hardware = || {
            let entry = fs::read_dir(sysfs.join("device/net")).ok()?.next()?.ok()?;
            Some(entry.file_name().to_string_lossy().into_owned())
        };
        let found = self.best_gid().into_iter().chain(&self.status.gids).find_map(interface);
        found.or_else(of_software).or_else(of_hardware).unwrap_or_else(|| "INTERFACE".to_owned())
    }

    /// Says why the port cannot be used, if it cannot. A port that nobody needs may well be unplugged.
    pub(super) fn explain_failure(&self, is_needed: bool, findings: &mut Findings) {
        let Err(error) = &self.port else { return };
        let (name, severity) = (&self.facts.name, Severity::problem_if(is_needed));
        let (device, number) = (self.device.name(), self.number().unwrap_or(1));
        let fix = match (self.status.state, self.status.link_layer) {
            (PortState::Active, _) => return self.explain_address(error, severity, findings),
            (PortState::Unconfigured, _) => {
                let what = format!("{name} has a link, but no subnet manager has set it up");
                let fix = "start `opensm` on one host of the fabric, or the switch's own manager";
                findings.add(severity, "no-subnet-manager", what, fix);
                return;
            }
            (PortState::Disabled, LinkLayer::Ethernet) => format!(
                "run `ip link set {} up`; if it then has no carrier, check the cable and the switch's port",
                self.interface()
            ),
            (PortState::Disabled, _) => {
                format!("run `ibportstate -C {device} -P {number} -D 0 {number} enable`")
            }
            (PortState::Down, _) => "check the cable and the switch's port".to_owned(),
        };
        findings.add(severity, "port-down", format!("{name} is down"), fix);
    }

    fn explain_address(
        &self,
        error: &ringspan_verbs::Error,
        severity: Severity,
        findings: &mut Findings,
    ) {
        let name = &self.facts.name;
        let missing = self.options.gid_index.filter(|index| self.gid(*index).is_none());
        match (missing, self.best_gid()) {
            _ if self.status.gids.is_empty() => {
                let fix = format!(
                    "give {} an IP address; in a container, it must be in the container's network",
                    self.interface()
                );
                findings.add(severity, "no-gid", format!("{name} has no GID"), fix)
            }
            (Some(index), Some(best)) => findings.add(
                Severity::Problem,
                "gid-index",
                format!("{} is {index}, but {name} has no GID at that index", source(GID_INDEX)),
                format!("{}, and {} will be used", reset(GID_INDEX), describe(best)),
            ),
            _ => findings.add(
                Severity::Problem,
                "port-setting",
                error.to_string(),
                match self.options.service_level {
                    0 => "unset or correct RINGSPAN_PKEY".to_owned(),
                    _ => format!("correct RINGSPAN_PKEY or {}", source(SERVICE_LEVEL)),
                },
            ),
        };
    }

    /// Says what holds back a port that is used.
    pub(super) fn advise(&self, findings: &mut Findings) {
        let name = &self.facts.name;
        let chosen = self.port.as_ref().ok().and_then(|port| self.gid(port.gid_index()));
        if let Some(gid) = chosen.filter(|gid| is_local(gid)) {
            let what = format!("{name} uses {}, which no router passes on", describe(gid));
            let fix = match self.best_gid().filter(|best| !is_local(best)) {
                Some(best) => format!("{}, and {} will be used", reset(GID_INDEX), describe(best)),
                None => format!("give {} a routable IP address", self.interface()),
            };
            findings.add(Severity::Warning, "gid-not-routed", what, fix);
        }
        let PortStatus { mtu_bytes, max_mtu_bytes, gbps, link_layer, .. } = self.status;
        if link_layer == LinkLayer::Ethernet && mtu_bytes < max_mtu_bytes {
            let what = format!("{name} has an MTU of {mtu_bytes}, and could have {max_mtu_bytes}");
            let (interface, frame) = (self.interface(), max_mtu_bytes + ROCE_HEADER_BYTES);
            let fix = format!(
                "if the switches allow it, run `ip link set {interface} mtu {frame}` on every host"
            );
            findings.add(Severity::Warning, "small-mtu", what, fix);
        }
        let link = self.facts.pci_path.as_deref().and_then(pcie_link);
        if let Some((_, link)) = link.filter(|(rate, _)| *rate < gbps) {
            let what = format!("{name} runs at {gbps} Gb/s, but its PCIe link is only {link}");
            let fix = "reseat the card, or move it to a wider or newer slot; see `lspci -vv`";
            findings.add(Severity::Warning, "slow-pcie", what, fix);
        }
    }
}

#[cfg(test)]
mod tests {
    use ringspan_verbs::sim::{DeviceOptions, Fabric, FabricOptions};

    use super::*;

    fn diagnose(device: &Device, options: PortOptions, pci_path: Option<&Path>) -> String {
        let mut port = Examined::new(device, 1, &options).unwrap();
        port.facts.pci_path = pci_path.map(Path::to_owned);
        let mut findings = Findings::default();
        port.explain_failure(true, &mut findings);
        port.advise(&mut findings);
        findings.0.iter().map(|it| format!("{}: {}: {}\n", it.code, it.what, it.fix)).collect()
    }

    #[test]
    fn each_fault_of_a_port_is_named_with_its_fix() {
        let fabric = Fabric::new(FabricOptions::default());
        let roce = DeviceOptions { link_layer: LinkLayer::Ethernet, ..Default::default() };
        let [good, small, infiniband] =
            [roce.clone(), DeviceOptions { mtu: 1024, ..roce }, DeviceOptions::default()]
                .map(|options| fabric.add_device(options));
        let usual = PortOptions::default;
        let gid = |index| PortOptions { gid_index: Some(index), ..usual() };
        let says = |found: String, start: &str, end: &str| {
            assert!(found.starts_with(start) && found.contains(end), "{found}");
        };
        assert_eq!(diagnose(&good, usual(), None) + &diagnose(&infiniband, usual(), None), "");
        says(diagnose(&good, gid(2), None), "gid-index", "GID 5 (RoCE v2, 10.0.0.1) will be");
        says(diagnose(&good, gid(1), None), "gid-not-routed", "GID 5");
        says(diagnose(&good, gid(4), None), "gid-not-routed", "RoCE v1");
        says(diagnose(&small, usual(), None), "small-mtu", "mtu 4200");
        let stranger = PortOptions { pkey: Some(0x1234), ..usual() };
        says(diagnose(&infiniband, stranger, None), "port-setting", "partition 0x1234");

        let slot = tempfile::tempdir().unwrap();
        fs::write(slot.path().join("current_link_speed"), "32.0 GT/s PCIe\n").unwrap();
        fs::write(slot.path().join("current_link_width"), "16\n").unwrap();
        assert_eq!(diagnose(&infiniband, usual(), Some(slot.path())), "");
        fs::write(slot.path().join("current_link_width"), "8\n").unwrap();
        says(diagnose(&infiniband, usual(), Some(slot.path())), "slow-pcie", "x8 at 32 GT/s");

        fabric.set_port_active(&infiniband, false);
        says(diagnose(&infiniband, usual(), None), "port-down: sim2:1 is down", "cable");
    }
}
