//! Host memory for calls that move no payload.

use memmap2::{MmapOptions, MmapRaw};

use crate::{Error, Result};

/// Page-aligned addresses that take no memory, so there can be far more of them than the host has.
pub(in crate::sim) struct Unbacked(MmapRaw);

impl Unbacked {
    pub(in crate::sim) fn new(bytes: usize) -> Result<Unbacked> {
        let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon().map_err(|error| {
            Error::system(format!("cannot reserve {bytes} bytes of addresses: {error}"))
        })?;
        Ok(Unbacked(map.into()))
    }

    pub(in crate::sim) fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }
}
