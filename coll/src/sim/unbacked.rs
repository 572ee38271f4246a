//! Arrays for calls that move no payload.

use std::fmt;
use std::ops::{Deref, DerefMut};

use memmap2::{MmapMut, MmapOptions};
use ringspan_proto::memory::{Region, RegionGuard};

use crate::{Error, Result};

/// Zeroed, page-aligned bytes that take no memory until they are written, so there can be far more
/// of them than the host has. One of these can hold the arrays of all ranks. A simulated device
/// touches them only during a call that borrows them.
pub struct Unbacked {
    /// Declared before the mapping, so that the region ends before its memory is unmapped.
    region: Option<RegionGuard>,
    map: MmapMut,
}

impl Unbacked {
    /// Bytes that calls treat as a plain slice.
    ///
    /// # Errors
    ///
    /// If there is not that much address space.
    pub fn plain(bytes: usize) -> Result<Unbacked> {
        let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon().map_err(|error| {
            Error::system(format!("cannot reserve {bytes} bytes of addresses: {error}"))
        })?;
        Ok(Unbacked { region: None, map })
    }

    /// Bytes that calls treat as a [`crate::Buffer`].
    ///
    /// # Errors
    ///
    /// If there is not that much address space.
    pub fn registered(bytes: usize) -> Result<Unbacked> {
        let mut memory = Unbacked::plain(bytes)?;
        // SAFETY: the region is dropped before the mapping, and a call borrows `memory`.
        memory.region = Some(unsafe { Region::borrow(memory.map.as_mut_ptr(), bytes) });
        Ok(memory)
    }
}

impl fmt::Debug for Unbacked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Unbacked({} bytes)", self.map.len())
    }
}

impl Deref for Unbacked {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl DerefMut for Unbacked {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map
    }
}
