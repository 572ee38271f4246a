//! Shares device memory with the other processes of a machine.
//!
//! A handle is 13 little-endian words of 8 bytes:
//!
//! | Words | Content |
//! |---|---|
//! | 0 | A random number that stands for the owning process |
//! | 1, 2 | The allocation's address there, and its buffer id |
//! | 3, 4 | The range's offset in the allocation, and its size |
//! | 5 to 12 | The driver's handle |

use std::ffi::c_char;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::{array, process};

use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle, CUresult::*};

use crate::driver::call;
use crate::{Allocation, Device, Error, Result};

/// The size of the handles that [`Device::share`] makes.
pub const IPC_HANDLE_BYTES: usize = HEADER_BYTES + size_of::<CUipcMemHandle>();
const HEADER_BYTES: usize = 40;

/// A peer's memory, at an address that this device's kernels and copies can use.
///
/// The owner must not free the memory until all its mappings have been dropped. A drop does not wait
/// for the work that uses the mapping.
#[derive(Debug)]
pub struct Mapping {
    /// The device on which it must be closed. It is `None` for memory of this process, which is
    /// used directly.
    opened_on: Option<Device>,
    base: u64,
    offset: u64,
    bytes: u64,
}

/// A random number that identifies this process. The process id alone repeats across containers.
fn this_process() -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(process::id())
}

impl Device {
    /// A handle with which a peer on this machine can map a range. It can reach the whole
    /// allocation.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless the range lies in one exportable allocation of this device.
    pub fn share(&self, address: u64, bytes: u64) -> Result<[u8; IPC_HANDLE_BYTES]> {
        let allocation = self.allocation_for("share", address, bytes)?;
        if let Some(reason) = allocation.why_not_exportable() {
            return Err(Error::Invalid(format!("cannot share {address:#x}: {reason}")));
        }
        let Allocation { base, buffer_id, .. } = allocation;
        let (_current, mut raw) = (self.enter()?, CUipcMemHandle { reserved: [0; 64] });
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver(), cuIpcGetMemHandle(&mut raw, base))? };
        let header = [this_process(), base, buffer_id, address - base, bytes].map(u64::to_le_bytes);
        let mut handle = [0; IPC_HANDLE_BYTES];
        handle[..HEADER_BYTES].copy_from_slice(header.as_flattened());
        handle[HEADER_BYTES..]
            .copy_from_slice(raw.reserved.map(c_char::to_le_bytes).as_flattened());
        Ok(handle)
    }

    /// Maps what a peer has shared. The peer may be in this process.
    ///
    /// The driver maps an allocation once for a device, however often it is asked, and unmaps it
    /// when the last [`Mapping`] is dropped.
    ///
    /// # Errors
    ///
    /// [`Error::NoPeerAccess`] if this device cannot reach the owner's, and others if the handle is
    /// damaged or its memory has been freed.
    pub fn map(&self, handle: &[u8; IPC_HANDLE_BYTES]) -> Result<Mapping> {
        let words = handle.as_chunks().0;
        let [process, base, buffer_id, offset, bytes] =
            array::from_fn(|i| u64::from_le_bytes(words[i]));
        let mapping = if process == this_process() {
            let mapping = Mapping { opened_on: None, base, offset, bytes };
            self.enable_local_access(base, buffer_id).map(|()| mapping)
        } else {
            let reserved = array::from_fn(|i| c_char::from_le_bytes([handle[HEADER_BYTES + i]]));
            self.blocking("mapping a peer's memory", move |device| {
                let (raw, mut base) = (CUipcMemHandle { reserved }, 0);
                let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
                // SAFETY: the pointer is to a local, and the driver validates its handle.
                unsafe { call!(device.driver(), cuIpcOpenMemHandle_v2(&mut base, raw, flags))? };
                Ok(Mapping { opened_on: Some(device), base, offset, bytes })
            })
        };
        let mapping = mapping.map_err(|error| self.classify(error))?;
        let range = self.locate(mapping.base)?.zip(mapping.base.checked_add(offset));
        if !range.is_some_and(|(allocation, address)| allocation.contains(address, bytes)) {
            return Err(Error::Invalid(format!(
                "a peer's handle names {bytes} bytes at offset {offset}, outside its allocation"
            )));
        }
        Ok(mapping)
    }

    /// Lets this device use an allocation of this process. The driver refuses to open an IPC handle
    /// in the process that made it.
    fn enable_local_access(&self, base: u64, buffer_id: u64) -> Result<()> {
        let Some(allocation) = self.locate(base)?.filter(|it| it.buffer_id == buffer_id) else {
            let reason = format!("cannot map the memory at {base:#x}: it has been freed");
            return Err(Error::Invalid(reason));
        };
        if allocation.device == self.ordinal() {
            return Ok(());
        }
        let owner = Device::open(allocation.device, self.timeout())?;
        self.blocking("enabling peer access", move |device| {
            // SAFETY: the owner's context is never released.
            match unsafe { call!(device.driver(), cuCtxEnablePeerAccess(owner.context.raw, 0)) } {
                Err(error) if error.is_status(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => Ok(()),
                result => result,
            }
        })
    }

    /// Undoes one successful open. It may wait for the whole device.
    fn unmap(&self, base: u64) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: the driver validates the address.
        unsafe { call!(self.driver(), cuIpcCloseMemHandle(base)) }
    }

    /// Turns the statuses that mean that the owner is out of reach into [`Error::NoPeerAccess`].
    fn classify(&self, error: Error) -> Error {
        let out_of_reach = [
            CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
            CUDA_ERROR_TOO_MANY_PEERS,
            CUDA_ERROR_INVALID_DEVICE,
            CUDA_ERROR_NOT_SUPPORTED,
        ];
        if !out_of_reach.into_iter().any(|status| error.is_status(status)) {
            return error;
        }
        Error::NoPeerAccess { device: self.ordinal(), reason: error.to_string() }
    }
}

impl Mapping {
    /// The device address of the range's first byte.
    pub fn address(&self) -> u64 {
        self.base + self.offset
    }

    /// The range's size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Unmaps the memory however long that takes, whereas a drop gives up at the deadline.
    pub fn close(mut self) {
        if let Some(device) = self.opened_on.take() {
            // If this fails, the context is lost, and its mappings with it.
            let _ = device.unmap(self.base);
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (Some(device), base) = (&self.opened_on, self.base) else { return };
        // If this fails, the mapping stays until the process exits.
        let _ = device.blocking("closing a peer's memory", move |device| device.unmap(base));
    }
}
