//! Copies between a GPU and ordinary host memory, for setting up and reading results.

use std::ffi::c_void;
use std::ops::Range;

use parking_lot::Mutex;

use crate::{Device, PinnedMemory, Queue, Result};

const BOUNCE_BYTES: usize = 4 << 20;

impl Device {
    /// Copies from the device, after the work on `stream`.
    ///
    /// # Errors
    ///
    /// As for [`Queue::after`] and [`Queue::wait`]. After a timeout a copy may still be queued. It
    /// never touches `host`, and has been [abandoned](Queue::abandon), so `stream` waits for it.
    ///
    /// # Safety
    ///
    /// As for [`Queue::after`], and for the source of [`Queue::copy`].
    pub unsafe fn read(&self, address: u64, host: &mut [u8], stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise is passed on, and the bounce buffer is read only once its
        // copy is done.
        unsafe {
            self.in_parts(host.len(), stream, |queue, bounce, part| {
                let (from, part) = (address + part.start as u64, &mut host[part]);
                let ticket = queue.copy(bounce.address(), from, part.len() as u64)?;
                queue.wait_or_abandon(ticket, &[stream], &[address, bounce.address()])?;
                bounce.as_ptr().copy_to_nonoverlapping(part.as_mut_ptr(), part.len());
                Ok(())
            })
        }
    }

    /// Copies to the device, after the work on `stream`, and waits for that.
    ///
    /// # Errors
    ///
    /// As for [`Device::read`].
    ///
    /// # Safety
    ///
    /// As for [`Queue::after`], and for the destination of [`Queue::copy`].
    pub unsafe fn write(&self, address: u64, host: &[u8], stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise is passed on, and the bounce buffer is idle between the parts.
        unsafe {
            self.in_parts(host.len(), stream, |queue, bounce, part| {
                let (to, part) = (address + part.start as u64, &host[part]);
                bounce.as_ptr().copy_from_nonoverlapping(part.as_ptr(), part.len());
                let ticket = queue.copy(to, bounce.address(), part.len() as u64)?;
                queue.wait_or_abandon(ticket, &[stream], &[address, bounce.address()])
            })
        }
    }

    /// Waits for `stream`, and then calls `copy` for each part that fits in a pinned bounce buffer.
    ///
    /// # Safety
    ///
    /// As for [`Queue::after`].
    unsafe fn in_parts(
        &self,
        bytes: usize,
        stream: *mut c_void,
        mut copy: impl FnMut(&mut Queue, &PinnedMemory, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        // Pinned memory is kept, since freeing it waits for the whole device.
        static IDLE: Mutex<Vec<PinnedMemory>> = Mutex::new(Vec::new());
        let mut queue = Queue::new(self, 2)?;
        // SAFETY: the caller vouches for the stream.
        let ticket = unsafe { queue.after(stream)? };
        queue.wait(ticket)?;
        let kept = IDLE.lock().pop();
        let bounce = kept.map_or_else(|| self.alloc_pinned(BOUNCE_BYTES as u64), Ok)?;
        for start in (0..bytes).step_by(BOUNCE_BYTES) {
            copy(&mut queue, &bounce, start..bytes.min(start + BOUNCE_BYTES))?;
        }
        IDLE.lock().push(bounce);
        Ok(())
    }
}
