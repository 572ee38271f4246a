//! Memory that we allocate, on the device and on the host.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE};
use parking_lot::Mutex;

use crate::driver::call;
use crate::{Device, Error, Queue, Result};

/// The unit in which a GPU's memory is pinned for a NIC.
const GPU_PAGE_BYTES: u64 = 64 << 10;

/// The driver packs smaller allocations into blocks of this size, and IPC shares whole blocks.
const BLOCK_BYTES: u64 = 2 << 20;

/// Device memory that shares no GPU page with any other allocation.
///
/// Before it is dropped, NICs must have deregistered it and peers closed it. Dropping waits for
/// the device to be idle; at the deadline it returns, and the memory is freed later. If work
/// that uses it has been [abandoned](Queue::abandon), it returns at once, and the memory is freed
/// when that work has ended.
#[derive(Debug)]
pub struct DeviceMemory {
    block: Arc<Block>,
    bytes: u64,
}

/// Host memory that every GPU can reach, at the same address, without the CPU's help.
///
/// Dropping it waits as for [`DeviceMemory`].
#[derive(Debug)]
pub struct PinnedMemory {
    block: Arc<Block>,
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
            Ok(DeviceMemory { block: Block::new(device, base, padded, Side::Device), bytes })
        })?;
        // The padding is zeroed too, since peers and NICs can see it.
        let mut queue = Queue::new(self, 1)?;
        let base = memory.block.base;
        // SAFETY: the range is the allocation, which the wait keeps until the work has ended.
        unsafe {
            let ticket = queue.zero(base, padded)?;
            queue.wait_or_abandon(ticket, &[], &[base])?;
        }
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
            let mut at = ptr::null_mut();
            let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
            // SAFETY: on success `at` is the start of `length` bytes that nobody else has.
            unsafe {
                call!(device.driver(), cuMemHostAlloc(&mut at, length, flags))?;
                at.cast::<u8>().write_bytes(0, length);
            }
            let base = at.expose_provenance() as u64;
            Ok(PinnedMemory { block: Block::new(device, base, length, Side::Host), bytes })
        })
    }
}

impl DeviceMemory {
    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.block.base.next_multiple_of(GPU_PAGE_BYTES)
    }

    /// The size that was asked for.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl PinnedMemory {
    /// The first byte, for the host. No slice is offered, since a device may be writing.
    pub fn as_ptr(&self) -> *mut u8 {
        Block::host_pointer(self.block.base)
    }

    /// The first byte, for a [`Queue`].
    pub fn address(&self) -> u64 {
        self.block.base
    }

    /// The size that was asked for.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

/// One allocation of the driver. Its owner shares it only with work that has been
/// [abandoned](Queue::abandon), and the last of them frees it.
#[derive(Debug)]
pub(crate) struct Block {
    device: Device,
    base: u64,
    side: Side,
}

#[derive(Clone, Copy, Debug)]
enum Side {
    Device,
    Host,
}

/// Every live block by its first address, with the address of its end.
static BLOCKS: Mutex<BTreeMap<u64, (u64, Weak<Block>)>> = Mutex::new(BTreeMap::new());

impl Block {
    fn new(device: Device, base: u64, bytes: usize, side: Side) -> Arc<Block> {
        let block = Arc::new(Block { device, base, side });
        BLOCKS.lock().insert(base, (base + bytes as u64, Arc::downgrade(&block)));
        block
    }

    /// `None` if the address is not in memory that this crate has allocated.
    pub(crate) fn holding(address: u64) -> Option<Arc<Block>> {
        let blocks = BLOCKS.lock();
        let (_, (end, block)) = blocks.range(..=address).next_back()?;
        if address < *end { block.upgrade() } else { None }
    }

    #[expect(clippy::cast_possible_truncation, reason = "a host address came from a pointer")]
    fn host_pointer(address: u64) -> *mut u8 {
        ptr::with_exposed_provenance_mut(address as usize)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let base = self.base;
        BLOCKS.lock().remove(&base);
        // If this fails, the memory leaks.
        let _ = match self.side {
            Side::Device => self.device.blocking("freeing device memory", move |device| {
                // SAFETY: the allocation is ours, and is freed once.
                unsafe { call!(device.driver(), cuMemFree_v2(base)) }
            }),
            Side::Host => self.device.blocking("freeing pinned memory", move |device| {
                // SAFETY: the allocation is ours, and is freed once.
                unsafe { call!(device.driver(), cuMemFreeHost(Block::host_pointer(base).cast())) }
            }),
        };
    }
}
