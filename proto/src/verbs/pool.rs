//! Registered slots that all connections of a rank share, for chunks that cannot go in place.

use std::mem::ManuallyDrop;

use ringspan_verbs::{Access, MemoryRegion};

use super::{Domain, Nic};
use crate::error::During;
use crate::limits::to_usize;
use crate::limits::verbs::{CHUNK_BYTES, INBOUND_SLOTS, MIN_SLOT_BYTES, OUTBOUND_SLOTS};
use crate::memory::Mapping;
use crate::{Error, Result};

pub(super) struct Pool {
    /// One for each NIC.
    pub(super) registrations: Vec<MemoryRegion>,
    memory: ManuallyDrop<Mapping>,
    pub(super) slot_bytes: u64,
    /// Free slots. The last one freed, and so the warmest, is used first.
    pub(super) inbound: Vec<u8>,
    pub(super) outbound: Vec<u8>,
}

impl Pool {
    /// Makes the largest pool that leaves as much locked memory free again.
    pub(super) fn new(nics: &[Nic]) -> Result<Pool> {
        let mut slot_bytes = CHUNK_BYTES;
        loop {
            match Pool::with_slots(nics, slot_bytes) {
                Err(Error::Verbs(error))
                    if error.errno() == Some(libc::ENOMEM) && slot_bytes > MIN_SLOT_BYTES =>
                {
                    slot_bytes /= 2;
                }
                pool => return pool,
            }
        }
    }

    fn with_slots(nics: &[Nic], slot_bytes: u64) -> Result<Pool> {
        let slots = INBOUND_SLOTS + OUTBOUND_SLOTS;
        let bytes = usize::from(slots) * to_usize(slot_bytes);
        let mut pool = Pool {
            registrations: Vec::new(),
            memory: ManuallyDrop::new(Mapping::private(bytes).during("allocate slots")?),
            slot_bytes,
            inbound: (0..INBOUND_SLOTS).collect(),
            outbound: (INBOUND_SLOTS..slots).collect(),
        };
        let _headroom = nics[0].domain.pd.alloc(bytes, Access::LOCAL_WRITE)?;
        for nic in nics {
            let start = pool.memory.start();
            // SAFETY: `drop` deregisters the memory before it unmaps it.
            let registration =
                unsafe { nic.domain.pd.register(start, bytes, Domain::DATA_ACCESS)? };
            pool.registrations.push(registration);
        }
        Ok(pool)
    }

    pub(super) fn slot(&self, index: u8) -> *mut u8 {
        self.memory.start().wrapping_add(usize::from(index) * to_usize(self.slot_bytes))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.registrations.drain(..).all(|registration| registration.deregister().is_ok()) {
            // SAFETY: the field is not used again, and no NIC can reach the memory any more.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}
