//! A leaf and spine fabric. Each leaf has one link to and one from every spine.

use super::wire::Link;

/// How the devices of a fabric are joined. Without this, all are on one switch, and packets have no
/// headers.
#[derive(Clone, Debug, PartialEq)]
pub struct Switches {
    /// The leaf of each device, in the order in which they were added. The leaves are numbered from 0.
    /// Any further devices are one hop from all the rest.
    pub leaves: Vec<usize>,
    /// How many spines there are, at least one. Their links have the rate of a device's.
    pub spines: usize,
    /// Whether plain writes take whichever links are free, as on InfiniBand with adaptive routing. All
    /// other packets of a queue pair take one spine, which a hash chooses.
    pub is_adaptive: bool,
    /// The fraction of a link's rate that headers leave for payload.
    pub payload_share: f64,
}

/// The links between the leaves and the spines.
pub(super) struct Spine {
    pub(super) options: Switches,
    /// For each leaf, its links up and then those down.
    links: Vec<Link>,
}

impl Spine {
    pub(super) fn new(mut options: Switches) -> Spine {
        options.spines = options.spines.max(1);
        let leaves = options.leaves.iter().max().map_or(0, |last| last + 1);
        let links = (0..2 * leaves * options.spines).map(|_| Link::default()).collect();
        Spine { options, links }
    }

    pub(super) fn links(&mut self) -> &mut [Link] {
        &mut self.links
    }

    /// The link up and the link down that a segment takes between two devices, unless it stays on one
    /// leaf. `flow` tells queue pairs apart.
    pub(super) fn route(
        &mut self,
        [from, to]: [usize; 2],
        flow: u32,
        is_plain_write: bool,
    ) -> Option<[&mut Link; 2]> {
        let Switches { ref leaves, spines, is_adaptive, .. } = self.options;
        let (up, down) = leaves.get(from).zip(leaves.get(to)).filter(|(up, down)| up != down)?;
        let hashed =
            fastrand::Rng::with_seed((from as u64) << 44 ^ (to as u64) << 24 ^ u64::from(flow))
                .usize(..spines);
        // An adaptive switch sprays a segment's packets, so the two links need not meet at one spine.
        let choose = |first: usize| match is_adaptive && is_plain_write {
            true => (first..first + spines).min_by_key(|at| self.links[*at].free_from()),
            false => Some(first + hashed),
        };
        let chosen = [choose(2 * up * spines)?, choose((2 * down + 1) * spines)?];
        self.links.get_disjoint_mut(chosen).ok()
    }
}
