//! What every rank learns about every other at the rendezvous.

use std::net::{Ipv4Addr, SocketAddr};

use nix::unistd::{SysconfVar, gethostname, sysconf};
use serde::{Deserialize, Serialize};

/// A random name for one communicator, which keeps out connections meant for another.
pub type JobId = [u8; 16];

/// One rank's description of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// Where its control plane listens. A wildcard address stands for rank 0's host.
    pub addr: SocketAddr,
    /// Host name, for messages only.
    pub host: String,
    /// Process id, for messages only.
    pub pid: u32,
    /// Ranks with the same node can share memory. The second number names the rank's mailbox.
    pub node: Option<(u64, u64)>,
    /// How many CPUs its host has.
    pub cpus: u32,
    /// The combined rate of its NICs in Gb/s, or why it has none.
    pub rdma_gbps: Result<u32, String>,
    /// Whether its fabric may have switches that aggregate.
    pub may_offload: bool,
}

impl Card {
    /// This process's card. The control plane fills in the address.
    pub fn new(node: Option<(u64, u64)>, rdma_gbps: Result<u32, String>) -> Card {
        Card {
            addr: (Ipv4Addr::UNSPECIFIED, 0).into(),
            host: gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            pid: std::process::id(),
            node,
            cpus: host_cpus(),
            rdma_gbps,
            may_offload: false,
        }
    }
}

/// The CPUs of this host, whichever of them this process may use.
pub fn host_cpus() -> u32 {
    let online = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
    online.and_then(|cpus| cpus.try_into().ok()).unwrap_or(1)
}

/// The members of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    /// The job's name.
    pub job: JobId,
    /// A card for each rank, in order.
    pub cards: Vec<Card>,
}

impl Roster {
    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        u32::try_from(self.cards.len()).unwrap_or(u32::MAX)
    }
}
