//! What the driver knows of an address.

use std::ffi::c_uint;

use cudarc::driver::sys::{CUmemorytype, CUpointer_attribute, CUpointer_attribute::*};

use crate::driver::{Driver, call};
use crate::{Device, Error, Result};

/// The allocator behind some device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// `cuMemAlloc` or `cudaMalloc`: the only kind that is given to NICs and peers.
    Ordinary,
    /// A stream-ordered pool, which may take the pages back.
    Pool,
    /// Managed memory, whose pages migrate.
    Managed,
    /// Anything else, such as memory that was mapped with `cuMemMap`.
    Other,
}

/// The allocation that holds a device address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// The ordinal of its device.
    pub device: u32,
    /// Its first address. For [`Origin::Other`] the range is the reserved one, and may have holes.
    pub base: u64,
    /// Its size.
    pub bytes: u64,
    /// Never repeats in a process, so it tells a freed allocation from the next at its address.
    pub buffer_id: u64,
    /// Its allocator.
    pub origin: Origin,
}

impl Allocation {
    /// Whether all of a range lies inside.
    pub fn contains(&self, address: u64, bytes: u64) -> bool {
        let end = address.checked_sub(self.base).and_then(|offset| offset.checked_add(bytes));
        end.is_some_and(|end| end <= self.bytes)
    }

    /// Why neither a NIC nor a peer may have this memory, or `None` if they may.
    pub(crate) fn why_not_exportable(&self) -> Option<&'static str> {
        match self.origin {
            Origin::Ordinary => None,
            Origin::Pool => Some("the memory is from a stream-ordered pool"),
            Origin::Managed => Some("the memory is managed, so its pages may move"),
            Origin::Other => Some("the memory is not from cuMemAlloc or cudaMalloc"),
        }
    }
}

impl Device {
    /// The GPU whose memory holds `address`, found without making a context on any.
    ///
    /// # Errors
    ///
    /// If there is no usable driver, or it has failed.
    pub fn holding(address: u64) -> Result<Option<u32>> {
        let names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
        ];
        let [memory_type, device, managed] = attributes(Driver::get()?, address, names)?;
        Ok(u32::try_from(device).ok().filter(|_| managed != 0 || memory_type == ON_A_DEVICE))
    }

    /// The allocation that holds `address`, on any device. `None` for host or unmapped memory.
    ///
    /// # Errors
    ///
    /// If the driver has failed.
    pub fn locate(&self, address: u64) -> Result<Option<Allocation>> {
        let names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
            CU_POINTER_ATTRIBUTE_MAPPED,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
        ];
        let _current = self.enter()?;
        let [memory_type, device, managed, legacy, pool, mapped, base, bytes, buffer_id] =
            attributes(self.driver(), address, names)?;
        let origin = match () {
            () if managed != 0 => Origin::Managed,
            () if memory_type != ON_A_DEVICE => return Ok(None),
            () if pool != 0 => Origin::Pool,
            () if legacy != 0 => Origin::Ordinary,
            () if mapped != 0 => Origin::Other,
            () => return Ok(None),
        };
        let device = u32::try_from(device).ok();
        Ok(device.map(|device| Allocation { device, base, bytes, buffer_id, origin }))
    }

    /// The allocation of this device that holds all of a range, which is not empty.
    pub(crate) fn allocation_for(
        &self,
        what: &str,
        address: u64,
        bytes: u64,
    ) -> Result<Allocation> {
        let fault = match self.locate(address)? {
            _ if bytes == 0 => "the range is empty".into(),
            None => "that is not device memory".into(),
            Some(found) if found.device != self.ordinal() => {
                format!("they are on GPU {}, not on GPU {}", found.device, self.ordinal())
            }
            Some(found) if !found.contains(address, bytes) => {
                format!("the allocation has {} bytes at {:#x}", found.bytes, found.base)
            }
            Some(found) => return Ok(found),
        };
        Err(Error::Invalid(format!("cannot {what} {bytes} bytes at {address:#x}: {fault}")))
    }

    /// Sets `SYNC_MEMOPS`, so that a synchronous copy to the allocation has finished when it returns,
    /// as a NIC needs. This call waits for earlier copies that are still running.
    ///
    /// After a timeout the memory may be freed first. The late call then fails, or at worst slows
    /// copies to the next allocation at that address.
    pub(crate) fn set_sync_memops(&self, base: u64) -> Result<()> {
        self.blocking("preparing memory for a NIC", move |device| {
            let (on, name) = (1 as c_uint, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
            let value = (&raw const on).cast();
            // SAFETY: the value is a local of the attribute's type.
            unsafe { call!(device.driver(), cuPointerSetAttribute(value, name, base)) }
        })
    }
}

const ON_A_DEVICE: u64 = CUmemorytype::CU_MEMORYTYPE_DEVICE as u64;

/// An address that the driver does not know gives zeros.
fn attributes<const N: usize>(
    driver: &Driver,
    address: u64,
    mut names: [CUpointer_attribute; N],
) -> Result<[u64; N]> {
    // The width of a flag is not documented, so each value gets a zeroed word.
    const { assert!(cfg!(target_endian = "little")) };
    let mut values = [0u64; N];
    let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
    let count = c_uint::try_from(N).expect("there are only a few attributes");
    let (names, places) = (names.as_mut_ptr(), places.as_mut_ptr());
    // SAFETY: each place is a local of at least its attribute's size.
    unsafe { call!(driver, cuPointerGetAttributes(count, names, places, address))? };
    Ok(values)
}
