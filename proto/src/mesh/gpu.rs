//! Messages in GPU memory.
//!
//! A sender asks whether the link [takes](Mesh::takes_gpu) its memory, and if not it sends copies
//! from the host's. A receiver gets each chunk either in its final place, or where its GPU can read
//! it, or in host memory. Neither end needs to know the other's kind of memory beforehand.

use std::sync::Arc;

use super::{Channel, Mesh, Route};
use crate::limits::{EAGER_BYTES, to_usize};
use crate::memory::{Import, Mapper, Memory, Region};
use crate::{Result, Transfer};

/// A chunk that stays readable by this rank's GPU, while later ones are received.
pub struct Held {
    channel: Channel,
    slot: u8,
    _import: Option<Arc<Import>>,
}

impl Mesh {
    /// Lets this rank's GPU read neighbours' memory.
    pub fn set_mapper(&mut self, mapper: Mapper) {
        if let Some(shm) = &mut self.shm {
            shm.mapper = Some(mapper);
        }
    }

    /// Gives the NICs slots for chunks that the GPU will read, if they have registered `memory`.
    ///
    /// # Safety
    ///
    /// `memory` must have been resolved for the [`crate::limits::gpu::LANDING_BYTES`] at `start`,
    /// which must have no other use while the mesh lives.
    pub unsafe fn set_landing(&mut self, memory: &Memory, start: *mut u8) {
        if let Some(verbs) = &mut self.verbs {
            verbs.pool.set_landing(memory, start);
        }
    }

    /// As [`Mesh::resolve`], for a range of the GPU allocation with this number. Unless `direct`, the
    /// NICs are not given it.
    pub fn resolve_gpu(
        &self,
        start: *const u8,
        bytes: u64,
        allocation: u64,
        direct: bool,
    ) -> Memory {
        let region = Region::on_gpu_containing(start, to_usize(bytes), allocation);
        let verbs = self.verbs.as_ref().filter(|_| direct && bytes > EAGER_BYTES);
        let keys = verbs.zip(region.as_ref()).and_then(|(verbs, region)| verbs.keys(region));
        Memory { region, keys, on_gpu: true }
    }

    /// How the first NIC reaches a region of GPU memory, or why it cannot. `None` without a NIC.
    pub fn gpu_route(&self, region: &Region) -> Option<std::result::Result<String, String>> {
        self.nics().next().map(|nic| region.route(&nic.domain))
    }

    /// Why GPU memory could not be mapped, here or by a neighbour, if that has happened.
    pub fn why_unmapped(&self) -> Option<&str> {
        self.shm.as_ref()?.why_unmapped()
    }

    /// Whether the link can send this message straight from GPU memory, or `None` until the peer has
    /// said. Once it has asked, no other message may be sent on the channel until it has the answer.
    ///
    /// # Errors
    ///
    /// If the link has failed.
    pub fn takes_gpu(&mut self, channel: Channel, transfer: &Transfer<'_>) -> Result<Option<bool>> {
        match channel.route {
            _ if transfer.bytes <= EAGER_BYTES => Ok(Some(false)),
            Route::Shm => self.shm().ask(channel.index, transfer),
            Route::Verbs => Ok(Some(transfer.memory.is_pinned())),
            Route::Tcp | Route::Switch => Ok(Some(false)),
        }
    }

    /// Takes the place of [`Mesh::release`], if the GPU can read the chunk where it is.
    pub fn hold(&mut self, channel: Channel, transfer: &Transfer<'_>) -> Option<Held> {
        let (slot, _import) = match channel.route {
            Route::Shm => (0, Some(self.shm().hold(channel.index)?)),
            Route::Verbs => (self.verbs().hold(channel.index, transfer)?, None),
            Route::Tcp | Route::Switch => return None,
        };
        Some(Held { channel, slot, _import })
    }

    /// Finishes with the oldest chunk that is held on its channel.
    ///
    /// # Errors
    ///
    /// As for [`Mesh::release`].
    pub fn give_back(&mut self, held: Held) -> Result<()> {
        match held.channel.route {
            Route::Shm => return self.shm().give_back(held.channel.index),
            _ => self.verbs().pool.free(held.slot),
        }
        Ok(())
    }
}
