//! What every rank learns about every other at the rendezvous.

use std::net::{Ipv4Addr, SocketAddr};

use nix::unistd::{SysconfVar, gethostname, sysconf};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A random name for one communicator, which keeps out connections meant for another.
pub type JobId = [u8; 16];

/// One rank's description of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// Its rank in the whole job, which is the group that the rendezvous has made.
    pub job_rank: u32,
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
    /// This process's card. The control plane fills in the rank and the address.
    pub fn new(node: Option<(u64, u64)>, rdma_gbps: Result<u32, String>) -> Card {
        Card {
            job_rank: 0,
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

    /// The name of the group that the collective `seq` of this one splits off for a colour.
    pub fn name_subgroup(&self, seq: u64, color: u64) -> JobId {
        let hash =
            Sha256::digest([&self.job[..], &seq.to_le_bytes(), &color.to_le_bytes()].concat());
        bytemuck::pod_read_unaligned(&hash[..size_of::<JobId>()])
    }
}
