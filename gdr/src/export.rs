//! Gives device memory to a NIC, and makes its writes visible.

use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::{
    CUflushGPUDirectRDMAWritesScope::*, CUflushGPUDirectRDMAWritesTarget::*,
    CUmemRangeHandleType::*,
};

use crate::driver::call;
use crate::memory::size;
use crate::{Device, Result};

/// Who is to see what a NIC has written to a device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Kernels and copies of that device.
    Owner,
    /// Those of its peers too.
    AllDevices,
}

/// How a NIC is to register a range.
#[derive(Debug)]
pub enum Export {
    /// From a descriptor, which may be closed once it is registered.
    DmaBuf {
        /// Covers the host pages that the range touches.
        fd: OwnedFd,
        /// Where the range starts in it: the address's offset in its page, as the NIC requires.
        offset: u64,
    },
    /// By its address, which works only if `nvidia-peermem` is loaded.
    PeerMemory {
        /// Why there is no dma-buf.
        reason: String,
    },
    /// Not at all, so the data must be staged.
    Unavailable {
        /// Why not.
        reason: String,
    },
}

impl Device {
    /// Prepares a range for a NIC, as a dma-buf if the driver can make one.
    ///
    /// The memory must stay allocated for as long as the NIC has it.
    ///
    /// # Errors
    ///
    /// [`crate::Error::Invalid`] unless the range lies in one allocation of this device, and
    /// others if the device has failed or stays busy past the deadline.
    pub fn export(&self, address: u64, bytes: u64) -> Result<Export> {
        let allocation = self.allocation_for("export", address, bytes)?;
        let can = self.capabilities();
        let obstacle = if !can.gpudirect_rdma {
            Some("the GPU does not support GPUDirect RDMA")
        } else if can.ordered_for.is_none() && !can.flush {
            Some("the GPU neither orders a NIC's writes nor can flush them")
        } else {
            allocation.why_not_exportable()
        };
        if let Some(reason) = obstacle {
            return Ok(Export::Unavailable { reason: reason.into() });
        }
        self.set_sync_memops(allocation.base)?;
        let dma_buf = match can.dma_buf {
            true => self.dma_buf(address, bytes).map_err(|error| error.to_string()),
            false => {
                Err("the GPU's driver has no dma-buf, which needs the open kernel modules".into())
            }
        };
        Ok(dma_buf.unwrap_or_else(|reason| Export::PeerMemory { reason }))
    }

    fn dma_buf(&self, address: u64, bytes: u64) -> Result<Export> {
        // SAFETY: `sysconf` has no requirements.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.unsigned_abs();
        let offset = address % page_bytes;
        let (start, span) = (address - offset, (offset + bytes).next_multiple_of(page_bytes));
        let (_current, span, mut fd) = (self.enter()?, size(span)?, -1 as c_int);
        let (out, kind) = ((&raw mut fd).cast(), CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        // SAFETY: on success the driver has stored a new descriptor, which is ours to close.
        unsafe {
            call!(self.driver(), cuMemGetHandleForAddressRange(out, start, span, kind, 0))?;
            Ok(Export::DmaBuf { fd: OwnedFd::from_raw_fd(fd), offset })
        }
    }

    /// Makes every NIC write whose completion has been seen visible to work queued from now on.
    ///
    /// It waits for no kernel, and costs nothing if the device orders such writes for `scope`.
    ///
    /// # Errors
    ///
    /// If the device needs a flush and cannot do one. For [`Scope::Owner`], [`Device::export`]
    /// refuses such a device.
    pub fn flush(&self, scope: Scope) -> Result<()> {
        if self.capabilities().ordered_for >= Some(scope) {
            return Ok(());
        }
        let target = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        let scope = match scope {
            Scope::Owner => CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
            Scope::AllDevices => CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES,
        };
        let _current = self.enter()?;
        // SAFETY: the call takes no pointer.
        unsafe { call!(self.driver(), cuFlushGPUDirectRDMAWrites(target, scope)) }
    }
}
