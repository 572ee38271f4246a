//! Arrays for calls that move no payload.

use std::fmt;
use std::ops::{Deref, DerefMut};

use ringspan_proto::memory::{Region, RegionGuard};

use crate::{Error, Result};

/// Zeroed, page-aligned bytes that take no memory until they are written, so there can be far more
/// of them than the host has. One of these can hold the arrays of all ranks.
pub struct Unbacked {
    start: *mut u8,
    bytes: usize,
    region: Option<RegionGuard>,
}

impl Unbacked {
    /// Bytes that calls treat as a plain slice.
    ///
    /// # Errors
    ///
    /// If there is not that much address space.
    pub fn plain(bytes: usize) -> Result<Unbacked> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the place, so no existing memory changes.
        let start =
            unsafe { libc::mmap(std::ptr::null_mut(), bytes.max(1), protection, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            let error = std::io::Error::last_os_error();
            return Err(Error::system(format!(
                "cannot reserve {bytes} bytes of addresses: {error}"
            )));
        }
        Ok(Unbacked { start: start.cast(), bytes, region: None })
    }

    /// Bytes that calls treat as a [`crate::Buffer`].
    ///
    /// # Errors
    ///
    /// If there is not that much address space.
    pub fn registered(bytes: usize) -> Result<Unbacked> {
        let mut memory = Unbacked::plain(bytes)?;
        // SAFETY: `drop` ends the region before it unmaps the range, and a call borrows `memory`.
        memory.region = Some(unsafe { Region::borrow(memory.start, bytes) });
        Ok(memory)
    }
}

impl fmt::Debug for Unbacked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Unbacked({} bytes)", self.bytes)
    }
}

impl Deref for Unbacked {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is ours, and a device writes to it only during a call that borrows it
        // mutably.
        unsafe { std::slice::from_raw_parts(self.start, self.bytes) }
    }
}

impl DerefMut for Unbacked {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`; and a device reads it only during a call that borrows it.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for Unbacked {
    fn drop(&mut self) {
        self.region = None;
        // SAFETY: the range is ours, and nothing borrows it any more.
        unsafe { libc::munmap(self.start.cast(), self.bytes.max(1)) };
    }
}
