//! The order of a host's working ports, and which of them suit a rank best.

use std::cmp::Reverse;

use ringspan_verbs::Locality;
use sha2::{Digest, Sha256};

use crate::distance::{Position, pci_chain};
use crate::limits::MAX_NICS;
use crate::{NameFilter, NearestNics, Nic};

/// Ranks divide no more ports than this. Every rank is told of them, and a host may have hundreds of
/// virtual functions.
const MOST_NEAREST: usize = 4 * MAX_NICS;

/// What the choice goes by, of a port that is active and that the settings allow.
#[derive(Clone)]
pub(super) struct Candidate {
    pub(super) device: String,
    pub(super) number: u8,
    pub(super) gbps: u32,
    pub(super) is_infiniband: bool,
    /// False for a RoCE port that has only a link-local address, which nobody has had to set up.
    pub(super) is_configured: bool,
    pub(super) locality: Locality,
}

impl Candidate {
    pub(super) fn of(nic: &Nic) -> Candidate {
        let gid = nic.port.gid();
        let is_link_local =
            gid.to_ipv4_mapped().map_or(gid.is_unicast_link_local(), |it| it.is_link_local());
        Candidate {
            device: nic.port.device().to_owned(),
            number: nic.port.number(),
            gbps: nic.gbps(),
            is_infiniband: nic.is_infiniband(),
            is_configured: nic.is_infiniband() || !is_link_local,
            locality: nic.locality(),
        }
    }

    /// Sorts ports alike on all ranks of like hosts: as the user has listed them, then by PCI address,
    /// and then by name, with `mlx5_2` before `mlx5_10`.
    pub(super) fn sort_key(&self, filter: &NameFilter) -> impl Ord + use<> {
        let listed = filter.entries().position(|it| it.admits(&self.device, Some(self.number)));
        let runs = self.device.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let by_value = |run: &[u8]| (run[0].is_ascii_digit().then_some(run.len()), run.to_vec());
        (listed, pci_chain(&self.locality).pop(), Vec::from_iter(runs.map(by_value)), self.number)
    }

    /// The least is the best. A port of a worse class would slow a striped transfer down, or is likely
    /// to be on another fabric.
    pub(super) fn class(&self) -> impl Ord + use<> {
        Reverse((self.gbps, self.is_infiniband, self.is_configured))
    }

    /// Stands for the port among the ranks of its node.
    pub(super) fn id(&self) -> u32 {
        let hash = Sha256::new().chain_update(&self.device).chain_update([self.number]).finalize();
        u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]])
    }
}

/// A host's candidates in their order, as one rank sees them.
pub(super) struct Ranking {
    pub(super) candidates: Vec<Candidate>,
    /// The places of those that are in the best class, and within that the nearest to the rank.
    pub(super) nearest: Vec<usize>,
}

impl Ranking {
    pub(super) fn new(candidates: Vec<Candidate>, position: &Position) -> Ranking {
        let cost = |it: &Candidate| (it.class(), position.distance_to(&it.locality));
        let least = candidates.iter().map(cost).min();
        let nearest = (0..candidates.len()).filter(|at| Some(cost(&candidates[*at])) == least);
        Ranking { nearest: nearest.take(MOST_NEAREST).collect(), candidates }
    }

    pub(super) fn nearest_nics(&self) -> NearestNics {
        let nearest = || self.nearest.iter().map(|at| &self.candidates[*at]);
        NearestNics {
            ids: nearest().map(Candidate::id).collect(),
            gbps_each: nearest().next().map_or(0, |it| it.gbps),
        }
    }
}
