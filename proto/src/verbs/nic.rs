//! Chooses and opens the NICs of a rank.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringspan_verbs::{
    Access, Device, LinkLayer, Locality, MemoryRegion, Port, PortOptions, ProtectionDomain,
};

use super::budget;
use crate::limits::MAX_NICS;
use crate::{Error, Generation, NameFilter, Result};

/// A device and its one protection domain. Communicators share it, so that memory is registered
/// once for all of them.
pub(crate) struct Domain {
    pub(crate) device: Device,
    pub(crate) pd: ProtectionDomain,
    /// A forked child must open the device afresh.
    generation: Generation,
}

impl Domain {
    /// Payload may be placed in any order, since only completions are trusted.
    pub(crate) const DATA_ACCESS: Access =
        Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::RELAXED_ORDERING);

    fn new(device: Device) -> Result<Arc<Domain>> {
        Ok(Arc::new(Domain { pd: device.alloc_pd()?, device, generation: Generation::current() }))
    }

    fn open(name: &str) -> Result<Arc<Domain>> {
        static OPEN: Mutex<Vec<Weak<Domain>>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        open.retain(|domain| domain.strong_count() > 0);
        let is_ours = |it: &Arc<Domain>| it.device.name() == name && !it.generation.is_inherited();
        if let Some(domain) = open.iter().filter_map(Weak::upgrade).find(is_ours) {
            return Ok(domain);
        }
        let domain = Domain::new(Device::open(name)?)?;
        open.push(Arc::downgrade(&domain));
        Ok(domain)
    }

    /// Takes this much locked memory until the result is dropped. Only trying tells whether there
    /// is that much, since the limit does not bind a privileged process.
    pub(crate) fn hold(&self, bytes: usize) -> Result<MemoryRegion> {
        Ok(self.pd.alloc(bytes, Access::LOCAL_WRITE)?)
    }
}

/// An active port of an RDMA device.
#[derive(Clone)]
pub struct Nic {
    pub(crate) domain: Arc<Domain>,
    pub(crate) port: Port,
}

impl Nic {
    /// Uses those that work of some devices that are already open, such as simulated ones.
    ///
    /// # Errors
    ///
    /// If none does; the message says what was wrong with each.
    pub fn adopt(devices: &[Device], options: &PortOptions) -> Result<Vec<Nic>> {
        let adopt = |device: &Device| {
            let nic = Nic { port: device.port(options)?, domain: Domain::new(device.clone())? };
            nic.usable(devices.len().min(MAX_NICS))
        };
        let mut reasons = Vec::new();
        let mut note = |error: Error| reasons.push(error.to_string());
        let nics: Vec<_> =
            devices.iter().filter_map(|it| adopt(it).map_err(&mut note).ok()).collect();
        if nics.is_empty() { Err(Error::Unavailable(reasons.join("; "))) } else { Ok(nics) }
    }

    /// Opens the active ports that a filter admits. With an empty filter only the fastest are taken,
    /// and of those the nearest: to the GPU at this PCI address, or else to this thread.
    ///
    /// # Errors
    ///
    /// If there is none; the message says what was wrong with each candidate.
    pub fn open(filter: &NameFilter, options: &PortOptions, gpu: Option<&str>) -> Result<Vec<Nic>> {
        let (mut nics, mut reasons) = (Vec::new(), Vec::new());
        let mut names = Device::names()?;
        names.sort();
        for name in &names {
            let admitted = |port: &u8| filter.admits(name, Some(*port));
            if !(1..=u8::MAX).any(|port| admitted(&port)) {
                continue;
            }
            match Domain::open(name) {
                Err(error) => reasons.push(error.to_string()),
                Ok(domain) => {
                    for number in (1..=domain.device.limits().ports).filter(admitted) {
                        let options = PortOptions { number: Some(number), ..options.clone() };
                        match domain.device.port(&options) {
                            Ok(port) => nics.push(Nic { domain: Arc::clone(&domain), port }),
                            Err(error) => reasons.push(error.to_string()),
                        }
                    }
                }
            }
        }
        if nics.is_empty() {
            return Err(match (&names[..], &reasons[..]) {
                ([], _) => Error::Unavailable("this host has no RDMA device".to_owned()),
                (_, []) => Error::Unmatched(names.join(", ")),
                _ => Error::Unavailable(reasons.join("; ")),
            });
        }
        let gpu = gpu.map(Locality::of_pci_device).unwrap_or_default();
        let here = gpu.numa_node.or_else(current_numa_node);
        let merit = |nic: &Nic| {
            let Locality { numa_node, pci_path, .. } = nic.domain.device.locality();
            Merit {
                gbps: nic.gbps(),
                infiniband: nic.is_infiniband(),
                same_numa_node: numa_node == here,
                shared_bridges: shared_bridges(pci_path.as_deref(), gpu.pci_path.as_deref()),
                pci_depth: pci_path.map_or(usize::MAX, |path| path.components().count()),
            }
        };
        let chosen = choose(nics, merit, filter.is_any());
        chosen.iter().map(|nic| nic.clone().usable(chosen.len())).collect()
    }

    /// One of a rank's `nics` is of no use if the smallest slot pool and a few connections cannot be
    /// pinned. Finding that out before the rendezvous lets the job agree on another link.
    fn usable(self, nics: usize) -> Result<Nic> {
        self.domain.hold(budget::least_bytes(nics))?;
        Ok(self)
    }

    /// The port, and the address chosen on it.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Whether the port is on InfiniBand, and not on Ethernet.
    pub fn is_infiniband(&self) -> bool {
        self.port.link_layer() == LinkLayer::InfiniBand
    }

    pub(crate) fn check(&self) -> Result<()> {
        Ok(self.domain.device.check_port(&self.port)?)
    }

    /// The port's rate in whole Gb/s.
    #[allow(clippy::cast_possible_truncation)]
    pub fn gbps(&self) -> u32 {
        (self.port.gbps().round() as u32).max(1)
    }
}

struct Merit {
    gbps: u32,
    infiniband: bool,
    same_numa_node: bool,
    /// How much of the way to memory the NIC has in common with the GPU.
    shared_bridges: usize,
    /// How many bridges lie between the NIC and memory.
    pci_depth: usize,
}

/// Puts the nearest NIC first, since it carries all small messages. With `only_best`, drops those
/// that would slow a striped transfer down, or that are likely to be on another fabric.
fn choose<T>(mut nics: Vec<T>, merit: impl Fn(&T) -> Merit, only_best: bool) -> Vec<T> {
    let class = |nic: &T| {
        let Merit { gbps, infiniband, same_numa_node, shared_bridges, .. } = merit(nic);
        (gbps, infiniband, shared_bridges, same_numa_node)
    };
    // The ports of a list keep their order, which pairs them with the same rails on other hosts.
    if only_best {
        let best = nics.iter().map(class).max();
        nics.retain(|nic| Some(class(nic)) == best);
        nics.sort_by_key(|nic| merit(nic).pci_depth);
    }
    nics.truncate(MAX_NICS);
    nics
}

fn shared_bridges(nic: Option<&Path>, gpu: Option<&Path>) -> usize {
    let steps = nic.into_iter().flatten().zip(gpu.into_iter().flatten());
    steps.take_while(|(ours, theirs)| ours == theirs).count()
}

fn current_numa_node() -> Option<u32> {
    let (mut cpu, mut node) = (0u32, 0u32);
    // SAFETY: the kernel writes one `u32` through each of the first two pointers.
    let status = unsafe { libc::syscall(libc::SYS_getcpu, &raw mut cpu, &raw mut node, 0usize) };
    (status == 0).then_some(node)
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.port.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fastest_and_nearest_are_chosen() {
        let host = vec![
            ("management", 25, false, true, 2),
            ("storage", 400, false, true, 2),
            ("far", 400, true, false, 2),
            ("switched", 400, true, true, 6),
            ("direct", 400, true, true, 2),
        ];
        let names = |nics, only_best| {
            let merit = |&(_, gbps, infiniband, same_numa_node, pci_depth): &(&str, _, _, _, _)| {
                Merit { gbps, infiniband, same_numa_node, shared_bridges: 0, pci_depth }
            };
            choose(nics, merit, only_best).iter().map(|nic| nic.0).collect::<Vec<_>>()
        };
        assert_eq!(names(host.clone(), true), ["direct", "switched"]);
        assert_eq!(names(host[..3].to_vec(), true), ["far"]);
        assert_eq!(names(host[2..].to_vec(), false), ["far", "switched", "direct"]);
        assert_eq!(names(host.repeat(9), true).len(), MAX_NICS);
    }

    #[test]
    fn a_gpu_gets_the_nic_behind_its_own_switch() {
        let gpu = Path::new("/devices/root0/port1/switch/down0/gpu");
        let merit = |path: &&str| Merit {
            gbps: 400,
            infiniband: true,
            same_numa_node: true,
            shared_bridges: shared_bridges(Some(Path::new(path)), Some(gpu)),
            pci_depth: path.len(),
        };
        let nics = [
            "/devices/root1/nic",
            "/devices/root0/port2/nic",
            "/devices/root0/port1/switch/down1/nic",
        ];
        assert_eq!(choose(nics.to_vec(), merit, true), nics[2..]);
        assert_eq!(choose(nics[..2].to_vec(), merit, true), nics[1..2]);
    }
}
