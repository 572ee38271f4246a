//! A real GPU, through the CUDA driver.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use ringspan_gdr as gdr;
use ringspan_gdr::{Move, Origin, PinnedMemory, Reduction, Result, Scope, Ticket};
use ringspan_proto::memory::{Mapper, RegionGuard};
use ringspan_proto::transport::Copier;

use super::device::{Device, Operand, PinnedPages, Queue};
use super::memory::{self, address};
use super::scratch::ScratchPool;
use crate::backend::cpu::{Cpu, CpuProfile};
use crate::call::Span;
use crate::error::Error;

/// Memory outlives changes of the timeout, so a wait to allocate, map or free it is never longer.
const DRIVER_TIME: Duration = Duration::from_secs(600);

/// Opens the GPU with this number.
pub(crate) fn open(gpu: usize, timeout: Duration) -> crate::error::Result<gdr::Device> {
    let ordinal =
        u32::try_from(gpu).map_err(|_| Error::system(format!("there is no GPU {gpu}")))?;
    gdr::Device::open(ordinal, timeout.min(DRIVER_TIME)).map_err(Error::system)
}

/// The PCI address of this GPU, or else of the one whose context is current on this thread.
pub(crate) fn pci_address(
    gpu: Option<usize>,
    timeout: Duration,
) -> crate::error::Result<Option<String>> {
    let device = match gpu {
        Some(gpu) => {
            Some(open(gpu, timeout).map_err(|why| Error::setting("RINGSPAN_GPU", gpu, why))?)
        }
        None => gdr::Device::current().and_then(|gpu| open(gpu as usize, timeout).ok()),
    };
    Ok(device.map(|device| device.pci_address().to_owned()))
}

/// Opens the GPU that holds a range.
pub(crate) fn holding(span: Span, timeout: Duration) -> Result<Box<dyn Device>> {
    let ordinal = gdr::Device::holding(address(span.start))?.ok_or_else(|| not_on_a_gpu(span))?;
    Ok(Box::new(gdr::Device::open(ordinal, timeout.min(DRIVER_TIME))?))
}

fn not_on_a_gpu(Span { start, bytes }: Span) -> gdr::Error {
    gdr::Error::Invalid(format!("the {bytes} bytes at {start:?} are not GPU memory"))
}

impl PinnedPages for PinnedMemory {
    fn start(&self) -> *mut u8 {
        self.as_ptr()
    }
}

impl Device for gdr::Device {
    fn locate(&self, span: Span) -> Result<u64> {
        let (start, bytes, ours) = (address(span.start), span.bytes, self.ordinal());
        let found = self.locate(start)?.ok_or_else(|| not_on_a_gpu(span))?;
        // Managed memory belongs to no one GPU, and the range of mapped memory is only reserved.
        if found.device != ours && found.origin != Origin::Managed {
            return Err(gdr::Error::Invalid(format!(
                "the memory is on GPU {}, but this communicator works on GPU {ours}; make one for each",
                found.device
            )));
        }
        let is_whole = match found.origin {
            Origin::Other => self.locate(start.saturating_add(bytes - 1))?.is_some(),
            _ => found.contains(start, bytes),
        };
        if !is_whole {
            return Err(gdr::Error::Invalid(format!(
                "{bytes} bytes at {start:#x} reach past their allocation of {} bytes at {:#x}",
                found.bytes, found.base
            )));
        }
        Ok(found.buffer_id)
    }

    fn alloc(&self, bytes: u64) -> Result<(RegionGuard, u64)> {
        memory::alloc(self, bytes)
    }

    fn alloc_pinned(&self, bytes: u64) -> Result<Box<dyn PinnedPages>> {
        Ok(Box::new(self.alloc_pinned(bytes)?))
    }

    fn scratch_pool(&self) -> Arc<ScratchPool> {
        static POOLS: Mutex<Vec<(u32, Weak<ScratchPool>)>> = Mutex::new(Vec::new());
        let mut pools = POOLS.lock();
        pools.retain(|(_, pool)| pool.strong_count() > 0);
        let mut own = pools.iter().filter(|(ordinal, _)| *ordinal == self.ordinal());
        own.find_map(|(_, pool)| pool.upgrade()).unwrap_or_else(|| {
            let pool = Arc::default();
            pools.push((self.ordinal(), Arc::downgrade(&pool)));
            pool
        })
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        let unfinished = VecDeque::with_capacity(gdr::Queue::DEPTH);
        Ok(Box::new(DriverQueue { queue: self.queue()?, unfinished }))
    }

    fn pci_address(&self) -> &str {
        self.pci_address()
    }

    fn can_flush(&self, scope: Scope) -> bool {
        self.capabilities().flush || self.capabilities().ordered_for >= Some(scope)
    }

    fn flush(&self, scope: Scope) -> Result<()> {
        self.flush(scope)
    }

    fn mapper(&self) -> Mapper {
        memory::mapper(self.clone())
    }

    fn host_copier(&self) -> Box<dyn Copier + Send> {
        Box::new(Cpu::new(CpuProfile::of_host(1, 1)))
    }
}

struct DriverQueue {
    queue: gdr::Queue,
    unfinished: VecDeque<Ticket>,
}

impl DriverQueue {
    fn note(&mut self, queued: Result<Ticket>) -> Result<()> {
        queued.map(|ticket| self.unfinished.push_back(ticket))
    }
}

impl Queue for DriverQueue {
    unsafe fn after(&mut self, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        let queued = unsafe { self.queue.after(stream) };
        self.note(queued)
    }

    unsafe fn copy(&mut self, to: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        let queued = unsafe { self.queue.copy(to, from, bytes) };
        self.note(queued)
    }

    unsafe fn reduce(
        &mut self,
        reduction: &Reduction,
        into: Operand,
        from: Operand,
        with: Option<Operand>,
        elems: u64,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        let queued = unsafe { self.queue.reduce(reduction, into, from, with, elems) };
        self.note(queued)
    }

    unsafe fn copy_all(&mut self, moves: &[Move]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        let queued = unsafe { self.queue.copy_all(moves) };
        self.note(queued)
    }

    unsafe fn reduce_all(
        &mut self,
        reduction: &Reduction,
        into: Operand,
        sources: &[u64],
        elems: u64,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        let queued = unsafe { self.queue.reduce_all(reduction, into, sources, elems) };
        self.note(queued)
    }

    fn pop_finished(&mut self) -> Result<bool> {
        let is_finished = self.queue.poll(self.unfinished[0])?;
        self.unfinished.drain(..usize::from(is_finished));
        Ok(is_finished)
    }

    unsafe fn abandon(
        &mut self,
        streams: &[*mut c_void],
        addresses: &[u64],
        kept: Box<dyn Send>,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queue.abandon(streams, addresses, kept) }
    }
}
