//! The memory that a communicator keeps for calls on a GPU.
//!
//! ```text
//! GPU           scratch, outbound slots, landing slots (if a NIC can reach them)
//! pinned host   outbound slots, inbound slots
//! pinned host   landing slots (if a NIC cannot reach the GPU's)
//! ```

use ringspan_gdr::{Device, PinnedMemory, Result};
use ringspan_proto::Mesh;
use ringspan_proto::limits::gpu::{HOST_CHUNK_BYTES, LANDING_BYTES, SLOT_BYTES};
use ringspan_proto::limits::to_usize;
use ringspan_proto::memory::{Listed, Memory, Region};

use super::routes::{Routes, flush_scope};
use super::{address, memory, pointer};
use crate::schedule::SCRATCH_BYTES;

const OUTBOUND_SLOTS: u64 = 8;
const OUTBOUND_BYTES: u64 = OUTBOUND_SLOTS * SLOT_BYTES;
const INBOUND_SLOTS: u64 = 8;

pub(super) struct Workspace {
    /// What the links know of the part on the GPU.
    pub(super) memory: Memory,
    region: Listed,
    pub(super) host: Pinned,
    host_landing: Option<Pinned>,
    /// Free slots for chunks that arrive in pageable memory.
    pub(super) inbound: Vec<u64>,
    pub(super) routes: Routes,
}

/// Host memory that both the GPU and the NICs reach. The fields are in the order of their release.
pub(super) struct Pinned {
    pub(super) memory: Memory,
    _region: Listed,
    pages: PinnedMemory,
}

impl Pinned {
    /// The NICs are given the first `shown` bytes.
    fn new(device: &Device, bytes: u64, shown: u64, mesh: &Mesh) -> Result<Pinned> {
        let (pages, mut memory) = (device.alloc_pinned(bytes)?, Memory::default());
        // SAFETY: the pages outlive the region, and a rank's mesh is dropped before its engine.
        let _region = unsafe { Region::borrow(pages.as_ptr(), to_usize(shown)) };
        mesh.resolve(&mut memory, pages.as_ptr(), shown);
        Ok(Pinned { memory, _region, pages })
    }
}

impl Workspace {
    pub(super) fn new(device: &Device, direct: bool, mesh: &mut Mesh) -> Result<Workspace> {
        let scope = flush_scope(device, direct, mesh);
        let tries = matches!(scope, Some(Ok(_)));
        let bytes = SCRATCH_BYTES + OUTBOUND_BYTES + if tries { LANDING_BYTES } else { 0 };
        let (region, allocation) = memory::alloc(device, bytes)?;
        let memory = mesh.resolve_gpu(region.start(), bytes, allocation, tries);
        let host_bytes = OUTBOUND_BYTES + INBOUND_SLOTS * HOST_CHUNK_BYTES;
        let host = Pinned::new(device, host_bytes, OUTBOUND_BYTES, mesh)?;
        let routes = Routes::new(scope, direct, (&region, &memory), mesh);
        let host_landing = routes
            .nics_need_the_host()
            .then(|| Pinned::new(device, LANDING_BYTES, LANDING_BYTES, mesh))
            .transpose()?;
        let (landing, start) = match &host_landing {
            Some(pinned) => (&pinned.memory, pinned.pages.as_ptr()),
            None => (&memory, pointer(address(region.start()) + SCRATCH_BYTES + OUTBOUND_BYTES)),
        };
        // SAFETY: these slots have no other use, and a rank's mesh is dropped before its engine.
        unsafe { mesh.set_landing(landing, start) };
        if direct {
            mesh.set_mapper(memory::mapper(device.clone()));
        }
        let first_inbound = host.pages.address() + OUTBOUND_BYTES;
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
        pinned.map(|pinned| pinned.pages.address()).chain([self.scratch()])
    }

    /// The outbound slots on the GPU, and those on the host.
    pub(super) fn outbound(&self) -> [Vec<u64>; 2] {
        [self.scratch() + SCRATCH_BYTES, self.host.pages.address()]
            .map(|first| (0..OUTBOUND_SLOTS).map(|nth| first + nth * SLOT_BYTES).collect())
    }
}
