//! Enhanced connection establishment (ECE), by which two NICs of one vendor agree on extensions of
//! RoCE, such as selective repeat or a congestion control algorithm.

use crate::backend::Object;
use crate::ffi;

/// The extensions of RoCE that a queue pair offers. Only the vendor knows what the bits mean.
///
/// It comes from [`PreparedQueuePair::ece`](crate::PreparedQueuePair::ece), and goes to the peer
/// beside the queue pair's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ece {
    /// The vendor's identifier.
    pub vendor: u32,
    /// The extensions.
    pub options: u32,
}

impl Ece {
    /// What a new queue pair offers. mlx5 answers with no options where it has no ECE.
    pub(crate) fn query(qp: &Object) -> Option<Ece> {
        // SAFETY: the handle is live.
        let ece = unsafe { qp.backend.query_ece(qp.handle) }.ok()?;
        (ece.options != 0).then_some(Ece { vendor: ece.vendor_id, options: ece.options })
    }

    /// Asks for these options at the queue pair's next change of state, when the NIC keeps those that
    /// it has too. Returns whether the provider took the request.
    pub(crate) fn request(self, qp: &Object) -> bool {
        let ece = ffi::ibv_ece { vendor_id: self.vendor, options: self.options, comp_mask: 0 };
        // SAFETY: the handle is live.
        unsafe { qp.backend.set_ece(qp.handle, ece) }.is_ok()
    }
}
