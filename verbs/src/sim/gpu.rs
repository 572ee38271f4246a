//! Memory that only a device can reach, such as a GPU's.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use super::pinning::PAGE_BYTES;
use super::world::World;
use crate::backend::{DmaBuf, MrInit, Sys};

/// How a simulated device reaches a stand-in GPU of this process.
///
/// `read` and `write` take a dma-buf and an offset in it, or -1 and an address, and return 0 unless
/// they refuse.
#[derive(Clone, Copy, Debug)]
pub struct GpuAccess {
    /// Whether the device registers a dma-buf.
    pub dma_buf: bool,
    /// Whether it registers GPU memory by its address, as with `nvidia-peermem`.
    pub peer_memory: bool,
    /// Whether an address is the GPU's.
    pub holds: extern "C" fn(u64) -> bool,
    /// Copies from the GPU.
    pub read: unsafe extern "C" fn(c_int, u64, *mut u8, usize) -> c_int,
    /// Copies to the GPU.
    pub write: unsafe extern "C" fn(c_int, u64, *const u8, usize) -> c_int,
}

/// How a device reaches one registered region of GPU memory.
pub(super) struct GpuMapping {
    access: GpuAccess,
    /// The region's dma-buf, or `None` if it was registered by its address.
    fd: Option<OwnedFd>,
    /// The offset of the region's first byte in the dma-buf, or else its address.
    start: u64,
}

impl GpuMapping {
    /// Returns `None` for a registration of host memory. `gpu` is what the device can reach.
    ///
    /// # Safety
    ///
    /// A dma-buf's descriptor must be negative, or stay open during this call.
    pub(super) unsafe fn new(gpu: Option<GpuAccess>, init: MrInit) -> Sys<Option<GpuMapping>> {
        let Some(DmaBuf { fd, offset }) = init.dma_buf else {
            let access = gpu.filter(|it| it.peer_memory && (it.holds)(init.addr));
            return Ok(access.map(|access| GpuMapping { access, fd: None, start: init.addr }));
        };
        let access = gpu.filter(|it| it.dma_buf).ok_or(libc::EOPNOTSUPP)?;
        if fd < 0 {
            return Err(libc::EBADF);
        } else if offset % PAGE_BYTES != init.addr % PAGE_BYTES {
            return Err(libc::EINVAL);
        }
        // SAFETY: the caller keeps the descriptor open.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned();
        Ok(Some(GpuMapping { access, fd: Some(fd.map_err(|_| libc::EMFILE)?), start: offset }))
    }
}

impl World {
    /// If a range is registered GPU memory, returns the GPU's hooks and their first two arguments.
    fn gpu_place(&self, range: Range<u64>) -> Option<(GpuAccess, c_int, u64)> {
        let mut regions = self.gpu_regions.iter().map(|handle| &self.regions[*handle]);
        let region =
            regions.find(|it| it.range.start <= range.start && range.end <= it.range.end)?;
        let GpuMapping { access, fd, start } = region.gpu.as_ref()?;
        let fd = fd.as_ref().map_or(-1, AsRawFd::as_raw_fd);
        Some((*access, fd, start + (range.start - region.range.start)))
    }

    /// Reads a range if it is GPU memory, and otherwise returns `None`.
    pub(super) fn read_gpu(&mut self, nic: usize, range: Range<u64>) -> Option<Vec<u8>> {
        let (access, fd, at) = self.gpu_place(range.clone())?;
        let mut bytes = vec![0; range.count()];
        // SAFETY: the hook writes to the vector alone.
        if unsafe { (access.read)(fd, at, bytes.as_mut_ptr(), bytes.len()) } != 0 {
            self.violation(nic, format_args!("the GPU refused a read"));
        }
        Some(bytes)
    }

    /// Writes a range if it is GPU memory, and returns whether it is.
    ///
    /// # Safety
    ///
    /// `from` must be readable for the range's length.
    pub(super) unsafe fn write_gpu(
        &mut self,
        nic: usize,
        range: Range<u64>,
        from: *const u8,
    ) -> bool {
        let Some((access, fd, at)) = self.gpu_place(range.clone()) else { return false };
        // SAFETY: the caller vouches for the source.
        if unsafe { (access.write)(fd, at, from, range.count()) } != 0 {
            self.violation(nic, format_args!("the GPU refused a write"));
        }
        true
    }
}
