//! What the driver knows of an address.

use std::ffi::{c_uint, c_void};

use cudarc::driver::sys::{CUmemorytype, CUpointer_attribute::*};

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
    /// Its first address.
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
    pub fn why_not_exportable(&self) -> Option<&'static str> {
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
        let (mut memory_type, mut device, mut managed) = (0u32, 0u32, 0u64);
        let mut names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
        ];
        let mut values: [*mut c_void; 3] =
            [(&raw mut memory_type).cast(), (&raw mut device).cast(), (&raw mut managed).cast()];
        let (driver, names, values) = (Driver::get()?, names.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: each value is a local of at least its attribute's size.
        unsafe { call!(driver, cuPointerGetAttributes(3, names, values, address))? };
        Ok((managed != 0 || memory_type == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32)
            .then_some(device))
    }

    /// The allocation that holds `address`, on any device. `None` for host or unmapped memory.
    ///
    /// # Errors
    ///
    /// If the driver has failed.
    pub fn locate(&self, address: u64) -> Result<Option<Allocation>> {
        // The width of a flag is not documented, so each gets a zeroed word.
        let [mut managed, mut legacy, mut pool, mut base, mut bytes, mut buffer_id] = [0u64; 6];
        let (mut memory_type, mut device) = (0u32, 0u32);
        const COUNT: c_uint = 8;
        let query: [(_, *mut c_void); COUNT as usize] = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut memory_type).cast()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut device).cast()),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut managed).cast()),
            (CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, (&raw mut legacy).cast()),
            (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, (&raw mut pool).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut base).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut bytes).cast()),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, (&raw mut buffer_id).cast()),
        ];
        let (mut names, mut values) = (query.map(|pair| pair.0), query.map(|pair| pair.1));
        let (names, values) = (names.as_mut_ptr(), values.as_mut_ptr());
        let _current = self.enter()?;
        // SAFETY: each value is a local of at least its attribute's size. An address that the
        // driver does not know gives zeros.
        unsafe { call!(self.driver(), cuPointerGetAttributes(COUNT, names, values, address))? };
        let origin = match () {
            () if managed != 0 => Origin::Managed,
            () if memory_type != CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 => return Ok(None),
            () if pool != 0 => Origin::Pool,
            () if legacy != 0 => Origin::Ordinary,
            () => Origin::Other,
        };
        Ok(Some(Allocation { device, base, bytes, buffer_id, origin }))
    }

    /// The allocation of this device that holds all of a range, which is not empty.
    pub(crate) fn holder(&self, what: &str, address: u64, bytes: u64) -> Result<Allocation> {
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

    /// Makes synchronous copies to an allocation end before they return, as a NIC needs.
    pub(crate) fn set_sync_memops(&self, base: u64) -> Result<()> {
        let (_current, on) = (self.enter()?, 1 as c_uint);
        let name = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        // SAFETY: the value is a local of the attribute's type.
        unsafe { call!(self.driver(), cuPointerSetAttribute((&raw const on).cast(), name, base)) }
    }
}
