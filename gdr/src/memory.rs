//! Memory that we allocate, on the device and on the host.

use std::ptr;

use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE};

use crate::driver::call;
use crate::{Device, Error, Queue, Result};

/// The unit in which a GPU's memory is pinned for a NIC.
const GPU_PAGE_BYTES: u64 = 64 << 10;

/// The driver packs smaller allocations into blocks of this size, and IPC shares whole blocks.
const BLOCK_BYTES: u64 = 2 << 20;

/// Device memory that shares no GPU page with any other allocation.
///
/// Before it is dropped, NICs must have deregistered it and peers closed it. Dropping waits for
/// the device to be idle; at the deadline it returns, and the memory is freed later.
#[derive(Debug)]
pub struct DeviceMemory {
    device: Device,
    base: u64,
    bytes: u64,
}

/// Host memory that every GPU can reach, at the same address, without the CPU's help.
///
/// Dropping it waits as for [`DeviceMemory`].
#[derive(Debug)]
pub struct PinnedMemory {
    device: Device,
    address: usize,
    bytes: u64,
}

pub(crate) fn size(bytes: u64) -> Result<usize> {
    let fits = isize::try_from(bytes).map(isize::unsigned_abs);
    fits.map_err(|_| Error::Invalid(format!("{bytes} bytes are more than an address space holds")))
}

impl Device {
    /// Allocates zeroed device memory that starts on a GPU page, of 64 KiB, and may be exported.
    ///
    /// # Errors
    ///
    /// If the device is out of memory, has failed, or stays busy past the deadline.
    pub fn alloc(&self, bytes: u64) -> Result<DeviceMemory> {
        size(bytes)?;
        // The driver promises only 256-byte alignment.
        let padded = size((bytes + GPU_PAGE_BYTES).next_multiple_of(BLOCK_BYTES))?;
        let memory = self.blocking("allocating device memory", move |device| {
            let mut base = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(device.driver(), cuMemAlloc_v2(&mut base, padded))? };
            Ok(DeviceMemory { device, base, bytes })
        })?;
        // The padding is zeroed too, since peers and NICs can see it.
        let mut queue = Queue::new(self, 1)?;
        // SAFETY: the range is the allocation, and freeing it waits for work on the device.
        let ticket = unsafe { queue.zero(memory.base, padded)? };
        queue.wait(ticket)?;
        Ok(memory)
    }

    /// Allocates zeroed, pinned host memory.
    ///
    /// # Errors
    ///
    /// If the host cannot pin that much, or the device has failed or stays busy past the deadline.
    pub fn alloc_pinned(&self, bytes: u64) -> Result<PinnedMemory> {
        let length = size(bytes)?.max(1);
        self.blocking("allocating pinned memory", move |device| {
            let (mut at, flags) =
                (ptr::null_mut(), CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
            // SAFETY: on success `at` is the start of `length` bytes that nobody else has.
            unsafe {
                call!(device.driver(), cuMemHostAlloc(&mut at, length, flags))?;
                at.cast::<u8>().write_bytes(0, length);
            }
            Ok(PinnedMemory { device, address: at.expose_provenance(), bytes })
        })
    }
}

impl DeviceMemory {
    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.base.next_multiple_of(GPU_PAGE_BYTES)
    }

    /// The size that was asked for.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let base = self.base;
        // If this fails, the memory leaks.
        let _ = self.device.blocking("freeing device memory", move |device| {
            // SAFETY: the allocation is ours, and is freed once.
            unsafe { call!(device.driver(), cuMemFree_v2(base)) }
        });
    }
}

impl PinnedMemory {
    /// The first byte, for the host. No slice is offered, since a device may be writing.
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// The first byte, for a [`Queue`].
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    /// The size that was asked for.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        let address = self.address;
        // If this fails, the memory leaks.
        let _ = self.device.blocking("freeing pinned memory", move |device| {
            let at = ptr::with_exposed_provenance_mut(address);
            // SAFETY: the allocation is ours, and is freed once.
            unsafe { call!(device.driver(), cuMemFreeHost(at)) }
        });
    }
}
