//! Which of a host's working ports a rank uses, and in what order.

use std::path::Path;

use ringspan_verbs::{Device, Locality, PortOptions};

use super::budget;
use crate::limits::MAX_NICS;
use crate::nic::{Domain, Nic};
use crate::{Error, NameFilter, Result};

impl Nic {
    /// Uses those that work of some devices that are already open, such as simulated ones.
    ///
    /// # Errors
    ///
    /// If none does; the message says what was wrong with each.
    pub fn adopt(devices: &[Device], options: &PortOptions) -> Result<Vec<Nic>> {
        Nic::adopt_with_spares(devices, 0, options)
    }

    /// The same, with the last `spares` of the devices as spares, unless none of the others works.
    ///
    /// # Errors
    ///
    /// As for [`Nic::adopt`].
    pub fn adopt_with_spares(
        devices: &[Device],
        spares: usize,
        options: &PortOptions,
    ) -> Result<Vec<Nic>> {
        let own = devices.len().saturating_sub(spares);
        let (mut nics, mut reasons) = (Vec::new(), Vec::new());
        for (place, device) in devices.iter().enumerate() {
            let is_spare = place >= own && !nics.is_empty();
            let adopt = || {
                let mut nic = Nic::new(&Domain::new(device.clone())?, options)?;
                nic.is_spare = is_spare;
                if is_spare { Ok(nic) } else { nic.usable(own.clamp(1, MAX_NICS)) }
            };
            match adopt() {
                Ok(nic) => nics.push(nic),
                Err(error) => reasons.push(error.to_string()),
            }
        }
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
                        match Nic::new(&domain, &options) {
                            Ok(nic) => nics.push(nic),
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
        let chosen = best(nics, gpu, filter.is_any());
        chosen.iter().map(|nic| nic.clone().usable(chosen.len())).collect()
    }

    /// The NICs of a group, with their rails, for another group of the same process.
    ///
    /// # Errors
    ///
    /// If there is not enough locked memory for that group too.
    pub fn inherit(nics: &[Nic]) -> Result<Vec<Nic>> {
        let used = nics.iter().filter(|nic| !nic.is_spare).count();
        nics.iter()
            .map(|it| if it.is_spare { Ok(it.clone()) } else { it.clone().usable(used) })
            .collect()
    }

    /// One of a rank's `nics` is of no use if the smallest slot pool and a few connections cannot be
    /// pinned. Finding that out before the rendezvous lets the job agree on another link.
    fn usable(self, nics: usize) -> Result<Nic> {
        self.domain.hold(budget::least_bytes(nics))?;
        Ok(self)
    }
}

/// Judges nearness from the GPU at this PCI address, or else from this thread.
fn best(nics: Vec<Nic>, gpu: Option<&str>, only_best: bool) -> Vec<Nic> {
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
    choose(nics, merit, only_best)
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
