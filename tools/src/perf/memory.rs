//! The registered memory of one end, on the host or a GPU, and the check of what lands in it.

use std::ops::Range;
use std::ptr::null_mut;

use anyhow::{Context, Result, bail};
use ringspan_gdr::{DeviceMemory, Scope};
use ringspan_proto::memory::Export;
use ringspan_verbs::{Access, MemoryRegion, ProtectionDomain};

use super::huge_pages::HugePages;

/// A prime, so that bytes which land a power of two away from their place are wrong.
const PERIOD: u8 = 251;
/// How much is written or checked at a time. It holds whole periods.
const PIECE_BYTES: usize = PERIOD as usize * 1024;
const OPEN: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::REMOTE_READ);

/// Where an end keeps its messages.
#[derive(Clone)]
pub(crate) enum Place {
    Host { relaxed_ordering: bool },
    HugePages { relaxed_ordering: bool },
    Gpu { gpu: ringspan_gdr::Device, only_dma_buf: bool },
}

impl Place {
    /// The same place, but with writes that land in order.
    pub(super) fn in_order(&self) -> Place {
        match self {
            Place::Host { .. } => Place::Host { relaxed_ordering: false },
            Place::HugePages { .. } => Place::HugePages { relaxed_ordering: false },
            Place::Gpu { .. } => self.clone(),
        }
    }
}

/// A source of messages, and then a sink of the same length.
pub(crate) struct Memory {
    /// Declared first, since it must be deregistered before its memory is freed.
    region: MemoryRegion,
    gpu: Option<Gpu>,
    huge_pages: Option<HugePages>,
    half: usize,
}

struct Gpu {
    device: ringspan_gdr::Device,
    route: &'static str,
    _memory: DeviceMemory,
}

impl Memory {
    pub(crate) fn new(pd: &ProtectionDomain, place: &Place, message_bytes: u32) -> Result<Memory> {
        Memory::with_access(pd, place, message_bytes, Access::empty())
    }

    /// As [`Memory::new`], with `more` rights than to read and write.
    pub(super) fn with_access(
        pd: &ProtectionDomain,
        place: &Place,
        message_bytes: u32,
        more: Access,
    ) -> Result<Memory> {
        let (half, access) = ((message_bytes as usize).next_multiple_of(4096), OPEN | more);
        let on_host =
            |is_relaxed| if is_relaxed { access | Access::RELAXED_ORDERING } else { access };
        match place {
            Place::Host { relaxed_ordering } => {
                let region = pd.alloc(2 * half, on_host(*relaxed_ordering))?;
                Ok(Memory { region, gpu: None, huge_pages: None, half })
            }
            Place::HugePages { relaxed_ordering } => {
                let (pages, access) = (HugePages::new(2 * half)?, on_host(*relaxed_ordering));
                // SAFETY: `Memory` unmaps the pages after the region is gone, and lends no reference.
                let region = unsafe { pd.register(pages.start(), pages.bytes(), access) }?;
                Ok(Memory { region, gpu: None, huge_pages: Some(pages), half })
            }
            Place::Gpu { gpu, only_dma_buf } => {
                Memory::on_gpu(pd, gpu, half, access, *only_dma_buf)
                    .with_context(|| format!("{} cannot reach {gpu:?}", pd.device().name()))
            }
        }
    }

    fn on_gpu(
        pd: &ProtectionDomain,
        device: &ringspan_gdr::Device,
        half: usize,
        access: Access,
        only_dma_buf: bool,
    ) -> Result<Memory> {
        let bytes = 2 * half;
        let memory = device.alloc(bytes as u64)?;
        let addr = memory.address();
        let export = match device.export(addr, bytes as u64)? {
            ringspan_gdr::Export::DmaBuf { fd, offset } => Export::DmaBuf(fd, offset),
            ringspan_gdr::Export::PeerMemory { reason } => Export::Address(reason),
            ringspan_gdr::Export::Unavailable { reason } => bail!(reason),
        };
        let start = std::ptr::without_provenance_mut(usize::try_from(addr)?);
        // SAFETY: `Memory` frees the allocation after the region, and sends none of it inline.
        let (region, route) = match unsafe { export.register(pd, start, bytes, access) }? {
            (region, None) => (region, "dma-buf"),
            (_, Some(why)) if only_dma_buf => bail!(why),
            (region, Some(_)) => (region, "nvidia-peermem"),
        };
        let gpu = Some(Gpu { device: device.clone(), route, _memory: memory });
        Ok(Memory { region, gpu, huge_pages: None, half })
    }

    /// How the NIC reaches a GPU's memory.
    pub(crate) fn route(&self) -> Option<&'static str> {
        self.gpu.as_ref().map(|gpu| gpu.route)
    }

    pub(super) fn describe(&self) -> String {
        let on_gpu = |gpu: &Gpu| format!("GPU {} by {}", gpu.device.ordinal(), gpu.route);
        let on_host = if self.huge_pages.is_some() { "huge pages" } else { "host memory" };
        self.gpu.as_ref().map_or(on_host.to_owned(), on_gpu)
    }

    pub(super) fn is_on_host(&self) -> bool {
        self.gpu.is_none()
    }

    pub(super) fn region(&self) -> &MemoryRegion {
        &self.region
    }

    /// The length of the source, and so the offset of the sink.
    pub(super) fn half(&self) -> usize {
        self.half
    }

    /// Gives the first `bytes` of the source their pattern, and clears those of the sink. No message
    /// may be under way.
    pub(super) fn reset(&mut self, bytes: usize) -> Result<()> {
        for (start, content) in [(0, pattern(0, bytes)), (self.half, vec![0; PIECE_BYTES])] {
            for piece in pieces(0..bytes) {
                self.store(start + piece.start, &content[..piece.len()])?;
            }
        }
        Ok(())
    }

    /// Counts the bytes in a range of the sink that differ from a source's. A completion must have
    /// covered every message.
    pub(super) fn wrong_bytes(&mut self, range: Range<usize>) -> Result<u64> {
        let expected = pattern(range.start, range.len());
        let mut wrong = 0;
        for piece in pieces(range) {
            let found = self.load(self.half + piece.start, piece.len())?;
            if found != expected[..piece.len()] {
                wrong += found.iter().zip(&expected).filter(|(a, b)| a != b).count() as u64;
            }
        }
        Ok(wrong)
    }

    /// Adds up the words in the first `bytes` of the sink. A completion must have covered every message.
    pub(super) fn sum_of_words(&mut self, bytes: usize) -> Result<u64> {
        let mut sum = 0u64;
        for piece in pieces(0..bytes) {
            let found = self.load(self.half + piece.start, piece.len())?;
            let words = found.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
            sum = words.fold(sum, u64::wrapping_add);
        }
        Ok(sum)
    }

    pub(super) fn store(&mut self, offset: usize, piece: &[u8]) -> Result<()> {
        assert!(piece.len() <= PIECE_BYTES && offset + piece.len() <= self.region.len());
        // SAFETY: the range lies in the region, no message is under way, and the stream is the default.
        unsafe {
            let Some(gpu) = &self.gpu else {
                self.region.as_ptr().add(offset).copy_from(piece.as_ptr(), piece.len());
                return Ok(());
            };
            Ok(gpu.device.write(self.region.addr() + offset as u64, piece, null_mut())?)
        }
    }

    fn load(&mut self, offset: usize, bytes: usize) -> Result<Vec<u8>> {
        assert!(bytes <= PIECE_BYTES && offset + bytes <= self.region.len());
        // SAFETY: as in `store`.
        unsafe {
            let Some(gpu) = &self.gpu else {
                let start = self.region.as_ptr().add(offset);
                return Ok(std::slice::from_raw_parts(start, bytes).to_vec());
            };
            gpu.device.flush(Scope::Owner)?;
            let mut piece = vec![0; bytes];
            gpu.device.read(self.region.addr() + offset as u64, &mut piece, null_mut())?;
            Ok(piece)
        }
    }
}

/// A source's bytes from `offset` on: `bytes` of them or a whole piece, whichever is less. None is 0.
fn pattern(offset: usize, bytes: usize) -> Vec<u8> {
    let mut period = Vec::from_iter(1..=PERIOD);
    period.rotate_left(offset % usize::from(PERIOD));
    period.repeat(bytes.min(PIECE_BYTES).div_ceil(period.len()))
}

fn pieces(Range { start, end }: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    (start..end).step_by(PIECE_BYTES).map(move |at| at..end.min(at + PIECE_BYTES))
}
