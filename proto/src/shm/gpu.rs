//! Lends GPU memory to a neighbour.
//!
//! Only the receiver knows whether its side of the call is on a GPU, and one that can reach the
//! sender's. So each message starts with a cell that asks, and the answer is a flag in the ring.

use std::sync::Arc;

use super::ShmLink;
use super::ring::{Answer, Content};
use crate::error::violation;
use crate::limits::to_usize;
use crate::link::check_chunk;
use crate::memory::Import;
use crate::{Arrival, Error, Result, Transfer};

impl ShmLink {
    /// As [`crate::Mesh::takes_gpu`].
    pub(crate) fn ask(&mut self, index: usize, transfer: &Transfer<'_>) -> Result<Option<bool>> {
        let (outbound, _, post) = self.outbound(index)?;
        let answer = outbound.ask(transfer, post)?;
        self.mark_moved(index);
        Ok(answer)
    }

    /// Takes a cell that asks about, or lends, `bytes` at `at` of a region.
    #[cold]
    pub(super) fn recv_gpu(
        &mut self,
        index: usize,
        transfer: &Transfer<'_>,
        (offset, writable): (u64, u64),
        (region, at, bytes): (u64, u64, u64),
    ) -> Result<Option<Arrival>> {
        if bytes == 0 {
            return self.answer(index, transfer, region).map(|()| None);
        }
        check_chunk(transfer, offset, bytes)?;
        if !transfer.memory.on_gpu {
            return Err(violation("GPU memory that was not asked for"));
        }
        if offset + bytes > writable {
            return Ok(None);
        }
        let inbound = self.connections[index].inbound.as_mut().expect("a cell was read from it");
        let import = inbound.tenant(region).and_then(|tenant| tenant.import());
        let import =
            import.ok_or_else(|| Error::Link("the peer has freed its GPU memory".into()))?;
        let start = import.range.start.saturating_add(at);
        if start.checked_add(bytes).is_none_or(|end| end > import.range.end) {
            return Err(violation("a lease reaches outside its region"));
        }
        inbound.import = Some(import);
        Ok(Some(Arrival { bytes, data: Some(std::ptr::without_provenance(to_usize(start))) }))
    }

    fn answer(&mut self, index: usize, transfer: &Transfer<'_>, region: u64) -> Result<()> {
        // The region was posted before the cell that names it.
        self.collect()?;
        let connection = &mut self.connections[index];
        let inbound = connection.inbound.as_mut().expect("a cell was read from it");
        let tenant = inbound.tenant(region).ok_or_else(|| violation("an unknown GPU region"))?;
        let mapper = self.mapper.as_ref().filter(|_| transfer.memory.on_gpu);
        if let Some(Err(why)) = mapper.map(|mapper| tenant.map(mapper))
            && self.unmapped.is_none()
        {
            tracing::warn!("a neighbour's GPU memory will be copied through the host: {why}");
            self.unmapped = Some(why);
        }
        let answer = match tenant.import() {
            _ if !transfer.memory.on_gpu => Answer::No,
            Some(_) => Answer::Yes,
            None => Answer::Cannot,
        };
        inbound.ring.reply(answer);
        (inbound.content, connection.starved) = (Content::Inline, true);
        self.release(index)
    }

    /// As [`crate::Mesh::why_unmapped`].
    pub(crate) fn why_unmapped(&self) -> Option<&str> {
        let is_refused =
            self.connections.iter().flat_map(|it| &it.outbound).any(|it| it.is_unreachable);
        self.unmapped
            .as_deref()
            .or(is_refused.then_some("a neighbour cannot map this GPU's memory"))
    }

    pub(crate) fn hold(&mut self, index: usize) -> Option<Arc<Import>> {
        self.connections[index].inbound.as_mut()?.hold()
    }

    pub(crate) fn give_back(&mut self, index: usize) -> Result<()> {
        self.mark_moved(index);
        self.connections[index].inbound.as_mut().map_or(Ok(()), |inbound| inbound.give_back())
    }
}
