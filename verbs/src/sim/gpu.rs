//! Memory that only a device can reach, such as a GPU's.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use super::world::World;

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

/// The way to a region of GPU memory.
pub(super) struct Window {
    pub(super) access: GpuAccess,
    /// With the offset of the region's first byte.
    pub(super) dma_buf: Option<(OwnedFd, u64)>,
}

impl World {
    /// The hooks, and their first two arguments, for a range of a registered GPU's memory.
    fn gpu_place(&self, range: Range<u64>) -> Option<(GpuAccess, c_int, u64)> {
        let mut regions = self.gpu_regions.iter().map(|handle| &self.regions[*handle]);
        let region =
            regions.find(|it| it.range.start <= range.start && range.end <= it.range.end)?;
        let Window { access, dma_buf } = region.gpu.as_ref()?;
        Some(match dma_buf {
            Some((fd, offset)) => {
                (*access, fd.as_raw_fd(), offset + (range.start - region.range.start))
            }
            None => (*access, -1, range.start),
        })
    }

    /// The bytes of a range, if it is a GPU's.
    pub(super) fn read_gpu(&mut self, nic: usize, range: Range<u64>) -> Option<Vec<u8>> {
        let (access, fd, at) = self.gpu_place(range.clone())?;
        let mut bytes = vec![0; range.count()];
        // SAFETY: the hook writes to the vector alone.
        if unsafe { (access.read)(fd, at, bytes.as_mut_ptr(), bytes.len()) } != 0 {
            self.violation(nic, format_args!("the GPU refused a read"));
        }
        Some(bytes)
    }

    /// Writes at an address if it is a GPU's, and says whether it is.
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
