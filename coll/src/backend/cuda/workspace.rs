//! The memory that a communicator keeps for calls on a GPU.
//!
//! ```text
//! GPU           scratch, outbound slots, landing slots (if a NIC can reach them)
//! pinned host   outbound slots, inbound slots
//! pinned host   landing slots (if a NIC cannot reach the GPU's)
//! ```

use ringspan_gdr::Result;
use ringspan_proto::limits::gpu::{HOST_CHUNK_BYTES, SLOT_BYTES};
use ringspan_proto::limits::to_usize;
use ringspan_proto::memory::{Memory, Region, RegionGuard};
use ringspan_proto::transport::{GpuAccess, Transports};

use super::device::{Device, PinnedPages};
use super::memory::{address, pointer};
use super::routes::{Routes, flush_scope};
use crate::backend::GpuDirect;
use crate::schedule::SCRATCH_BYTES;

const OUTBOUND_SLOTS: u64 = 8;
const OUTBOUND_BYTES: u64 = OUTBOUND_SLOTS * SLOT_BYTES;
const INBOUND_SLOTS: u64 = 8;

pub(super) struct Workspace {
    /// What the links know of the part on the GPU.
    pub(super) memory: Memory,
    region: RegionGuard,
    pub(super) host: Pinned,
    host_landing: Option<Pinned>,
    /// Free slots for chunks that arrive in pageable memory.
    pub(super) inbound: Vec<u64>,
    pub(super) routes: Routes,
}

/// Host memory that both the GPU and the NICs reach. The fields are in the order of their release.
pub(super) struct Pinned {
    pub(super) memory: Memory,
    _region: RegionGuard,
    pages: Box<dyn PinnedPages>,
}

impl Pinned {
    /// The NICs are given the first `shown` bytes.
    fn new(device: &dyn Device, bytes: u64, shown: u64, transports: &Transports) -> Result<Pinned> {
        let (pages, mut memory) = (device.alloc_pinned(bytes)?, Memory::default());
        // SAFETY: the pages outlive the region, and a rank's transports are dropped before its engine.
        let _region = unsafe { Region::borrow(pages.start(), to_usize(shown)) };
        transports.resolve(&mut memory, pages.start(), shown);
        Ok(Pinned { memory, _region, pages })
    }
}

impl Workspace {
    pub(super) fn new(
        device: &dyn Device,
        direct: GpuDirect,
        transports: &mut Transports,
    ) -> Result<Workspace> {
        let scope = flush_scope(device, direct, transports);
        let tries = matches!(scope, Some(Ok(_)));
        let landing_bytes = transports.landing_bytes();
        let bytes = SCRATCH_BYTES + OUTBOUND_BYTES + if tries { landing_bytes } else { 0 };
        let (region, allocation) = device.alloc(bytes)?;
        let memory = transports.resolve_gpu(region.start(), bytes, allocation, tries);
        let host_bytes = OUTBOUND_BYTES + INBOUND_SLOTS * HOST_CHUNK_BYTES;
        let host = Pinned::new(device, host_bytes, OUTBOUND_BYTES, transports)?;
        let routes = Routes::new(scope, direct, (&region, &memory), transports);
        let host_landing = routes
            .nics_need_the_host()
            .then(|| Pinned::new(device, landing_bytes, landing_bytes, transports))
            .transpose()?;
        let (landing, start) = match &host_landing {
            Some(pinned) => (&pinned.memory, pinned.pages.start()),
            None => (&memory, pointer(address(region.start()) + SCRATCH_BYTES + OUTBOUND_BYTES)),
        };
        let mapper = direct.why_off().is_none().then(|| device.mapper());
        // SAFETY: these slots have no other use, and a rank's transports are dropped before its engine.
        unsafe {
            transports.attach_gpu(GpuAccess { mapper, landing: start, landing_memory: landing })
        };
        let first_inbound = address(host.pages.start()) + OUTBOUND_BYTES;
        Ok(Workspace {
            inbound: (0..INBOUND_SLOTS).map(|nth| first_inbound + nth * HOST_CHUNK_BYTES).collect(),
            memory,
            region,
            host,
            host_landing,
            routes,
        })
    }

    pub(super) fn scratch(&self) -> u64 {
        address(self.region.start())
    }

    /// An address in each of its allocations.
    pub(super) fn addresses(&self) -> impl Iterator<Item = u64> {
        let pinned = std::iter::once(&self.host).chain(&self.host_landing);
        pinned.map(|pinned| address(pinned.pages.start())).chain([self.scratch()])
    }

    /// The outbound slots on the GPU, and those on the host.
    pub(super) fn outbound(&self) -> [Vec<u64>; 2] {
        [self.scratch() + SCRATCH_BYTES, address(self.host.pages.start())]
            .map(|first| (0..OUTBOUND_SLOTS).map(|nth| first + nth * SLOT_BYTES).collect())
    }
}
