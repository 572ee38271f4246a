//! Memory that links can use in place.
//!
//! A [`Region`] is a range whose owner has promised to keep it mapped. Live regions stand in one
//! process-wide table, so that any sub-range, given to any communicator, finds its registration.

mod gpu;
mod mapping;
mod pin;
mod region;
mod table;

use std::sync::Arc;

pub use gpu::{Export, GpuMemory, Mapper};
pub(crate) use gpu::{Import, Owner, Tenant};
pub(crate) use mapping::Mapping;
pub use region::{Listed, Region};

use crate::limits::MAX_NICS;

/// What the links know about one buffer, for the length of a call. The default is plain memory.
#[derive(Clone, Default)]
pub struct Memory {
    /// Keeps the registration alive, even if another thread drops the owner's handle.
    pub(crate) region: Option<Arc<Region>>,
    /// Present if the region is registered with every NIC of the mesh.
    pub(crate) keys: Option<[Keys; MAX_NICS]>,
    /// The CPU must not touch it.
    pub(crate) on_gpu: bool,
}

impl Memory {
    /// Whether it lies in no region, so that every link copies it.
    pub fn is_plain(&self) -> bool {
        self.region.is_none()
    }

    /// Whether neighbours can map it, and so read it in place.
    pub fn is_mappable(&self) -> bool {
        self.region.as_ref().is_some_and(|region| region.file().is_some())
    }

    /// Whether the NICs can use the buffer in place.
    pub fn is_pinned(&self) -> bool {
        self.keys.is_some()
    }

    /// Whether neighbours can be offered it, if it is GPU memory.
    pub fn is_shared(&self) -> bool {
        self.region.as_ref().and_then(|region| region.gpu()?.handle()).is_some()
    }

    /// Forgets the buffer.
    #[inline]
    pub fn clear(&mut self) {
        if self.region.take().is_some() {
            self.keys = None;
        }
    }
}

/// A region's keys on one NIC.
#[derive(Clone, Copy, Default)]
pub(crate) struct Keys {
    pub(crate) lkey: u32,
    /// Read-only memory has none.
    pub(crate) rkey: Option<u32>,
}
