//! Made-up sysfs trees of common servers.

use std::fs;
use std::path::PathBuf;

use ringspan_verbs::Locality;
use tempfile::TempDir;

use crate::distance::Position;
use crate::transport::verbs::candidate::{Candidate, Ranking};

/// Each NUMA node has this many CPUs.
const CPUS: u32 = 16;

pub(super) struct Server {
    root: TempDir,
    pub(super) nics: Vec<Candidate>,
    /// Their PCI addresses.
    pub(super) gpus: Vec<String>,
}

/// Where a rank runs.
#[derive(Clone, Copy)]
pub(super) enum On {
    Gpu(usize),
    Cpus(&'static str),
}

impl Server {
    /// Two sockets with this many NUMA nodes each, and no devices yet.
    pub(super) fn two_sockets(nodes_each: u32) -> Server {
        let server = Server::bare();
        let nodes = 0..2 * nodes_each;
        server.write("sys/devices/system/node/online", &format!("0-{}\n", nodes.end - 1));
        for node in nodes.clone() {
            let distance = |other| match other {
                _ if other == node => "10",
                _ if other / nodes_each == node / nodes_each => "12",
                _ => "32",
            };
            let folder = format!("sys/devices/system/node/node{node}");
            let cpus = format!("{}-{}\n", node * CPUS, (node + 1) * CPUS - 1);
            server.write(&format!("{folder}/cpulist"), &cpus);
            let row = Vec::from_iter(nodes.clone().map(distance)).join(" ");
            server.write(&format!("{folder}/distance"), &format!("{row}\n"));
        }
        server
    }

    /// A machine whose sysfs says nothing.
    pub(super) fn bare() -> Server {
        Server { root: TempDir::new().unwrap(), nics: Vec::new(), gpus: Vec::new() }
    }

    /// Like a DGX H100: each GPU has a switch and a NIC, and each socket two storage ports that are as
    /// fast. Those are `mlx5_1`, `mlx5_2`, `mlx5_7` and `mlx5_8`.
    pub(super) fn switch_for_each_gpu() -> Server {
        let mut server = Server::two_sockets(1);
        for (gpu, nic) in (0..).zip([0, 3, 4, 5, 6, 9, 10, 11]) {
            let (root, node) = (0x10 * (gpu + 1), gpu / 4);
            server.add_gpu(&[root, root + 1, root + 2, root + 3], node);
            server.add_nic(nic, 400, &[root, root + 1, root + 4, root + 5], node);
        }
        for (nic, root, node) in [(1, 0x18, 0), (2, 0x1a, 0), (7, 0x58, 1), (8, 0x5a, 1)] {
            server.add_nic(nic, 400, &[root, root + 1], node);
        }
        server
    }

    /// Four trees of switches, each with two GPUs and this many NICs. With two it is like a DGX A100.
    /// `mlx5_20` is a slower storage NIC, which is nearer to GPU 0 than any other.
    pub(super) fn switches_for_each_pair(nics_each: u32) -> Server {
        let mut server = Server::two_sockets(4);
        for (pair, node) in (0..).zip([3, 1, 7, 5]) {
            let root = 0x20 * (pair + 1);
            let below = |switch: u32, slot: u32| {
                let upstream = root + 2 + 8 * switch;
                [root, root + 1, upstream, upstream + 1, upstream + 2 + slot, upstream + 5 + slot]
            };
            (0..2).for_each(|slot| server.add_gpu(&below(0, slot), node));
            for slot in 0..nics_each {
                server.add_nic(pair * nics_each + slot, 200, &below(1, slot), node);
            }
            if pair == 0 {
                server.add_nic(20, 100, &below(0, 2), node);
            }
        }
        server
    }

    /// `buses` has the bus of each bridge from the root port down, and then the device's own.
    fn add_device(&self, buses: &[u32], node: u32) -> (String, PathBuf) {
        let chain = Vec::from_iter(buses.iter().map(|bus| format!("0000:{bus:02x}:00.0")));
        let folder = format!("sys/devices/pci0000:{:02x}/{}", buses[0], chain.join("/"));
        self.write(&format!("{folder}/numa_node"), &format!("{node}\n"));
        let (links, address) =
            (self.root.path().join("sys/bus/pci/devices"), chain.last().unwrap());
        fs::create_dir_all(&links).unwrap();
        std::os::unix::fs::symlink(self.root.path().join(folder), links.join(address)).unwrap();
        (address.clone(), links.join(address))
    }

    fn add_gpu(&mut self, buses: &[u32], node: u32) {
        self.gpus.push(self.add_device(buses, node).0);
    }

    pub(super) fn add_nic(&mut self, number: u32, gbps: u32, buses: &[u32], node: u32) {
        let locality = Locality::at(&self.add_device(buses, node).1);
        self.nics.push(Candidate { gbps, locality, ..unplaced_nic(number) });
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// What a rank with this list of devices finds.
    pub(super) fn ranking(&self, on: On, list: &str) -> Ranking {
        // A rank that uses a GPU may well be pinned far from it.
        let (gpu, cpus) = match on {
            On::Gpu(gpu) => (Some(&*self.gpus[gpu]), "0"),
            On::Cpus(cpus) => (None, cpus),
        };
        self.write("proc/thread-self/status", &format!("Pid:\t7\nCpus_allowed_list:\t{cpus}\n"));
        let filter = list.parse::<crate::NameFilter>().unwrap();
        let mut nics = self.nics.clone();
        nics.retain(|nic| filter.admits(&nic.device, Some(nic.number)));
        nics.sort_by_key(|nic| nic.sort_key(&filter));
        Ranking::new(nics, &Position::read(self.root.path(), gpu))
    }
}

/// `mlx5_NUMBER`, at no known place.
pub(super) fn unplaced_nic(number: u32) -> Candidate {
    Candidate {
        device: format!("mlx5_{number}"),
        number: 1,
        gbps: 400,
        is_infiniband: true,
        is_configured: true,
        locality: Locality::default(),
    }
}
