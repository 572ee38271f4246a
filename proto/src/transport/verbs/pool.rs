//! Registered slots that all connections of a rank share, for chunks that cannot go in place.

use std::mem::ManuallyDrop;

use ringspan_verbs::MemoryRegion;

use crate::error::During;
use crate::limits::verbs::{CHUNK_BYTES, INBOUND_SLOTS, MIN_SLOT_BYTES, OUTBOUND_SLOTS};
use crate::limits::{gpu, to_usize};
use crate::memory::{Mapping, Memory};
use crate::nic::{Domain, Nic};
use crate::{Error, Result};

/// Slots are numbered: the inbound ones, the outbound ones, and then those for a GPU.
const FIRST_LANDING: u8 = INBOUND_SLOTS + OUTBOUND_SLOTS;

pub(super) struct Pool {
    /// One for each NIC.
    pub(super) registrations: Vec<MemoryRegion>,
    memory: ManuallyDrop<Mapping>,
    pub(super) slot_bytes: u64,
    /// Free slots. The last one freed, and so the warmest, is used first.
    inbound: Vec<u8>,
    pub(super) outbound: Vec<u8>,
    landing: Option<Landing>,
}

/// Inbound slots that a GPU can read.
struct Landing {
    memory: Memory,
    start: usize,
    free: Vec<u8>,
}

impl Pool {
    /// Makes the largest pool that leaves as much locked memory free again, and at least
    /// `headroom_bytes`. If none does, it makes the smallest.
    pub(super) fn new(nics: &[Nic], headroom_bytes: usize) -> Result<Pool> {
        let mut slot_bytes = CHUNK_BYTES;
        while slot_bytes > MIN_SLOT_BYTES {
            let headroom = nics[0].domain.hold(headroom_bytes.max(Pool::bytes(slot_bytes)));
            match headroom.and_then(|_held| Pool::with_slots(nics, slot_bytes)) {
                Err(Error::Verbs(error)) if error.errno() == Some(libc::ENOMEM) => slot_bytes /= 2,
                pool => return pool,
            }
        }
        Pool::with_slots(nics, MIN_SLOT_BYTES)
    }

    pub(super) fn bytes(slot_bytes: u64) -> usize {
        usize::from(FIRST_LANDING) * to_usize(slot_bytes)
    }

    fn with_slots(nics: &[Nic], slot_bytes: u64) -> Result<Pool> {
        let bytes = Pool::bytes(slot_bytes);
        let mut pool = Pool {
            registrations: Vec::new(),
            memory: ManuallyDrop::new(Mapping::private(bytes).during("allocate slots")?),
            slot_bytes,
            inbound: (0..INBOUND_SLOTS).collect(),
            outbound: (INBOUND_SLOTS..FIRST_LANDING).collect(),
            landing: None,
        };
        for nic in nics {
            let start = pool.memory.start();
            // SAFETY: `drop` deregisters the memory before it unmaps it.
            let registration =
                unsafe { nic.domain.pd.register(start, bytes, Domain::DATA_ACCESS)? };
            pool.registrations.push(registration);
        }
        Ok(pool)
    }

    pub(super) fn set_landing(&mut self, memory: &Memory, start: *mut u8) {
        self.landing = memory.is_pinned().then(|| Landing {
            memory: memory.clone(),
            start: start.expose_provenance(),
            free: (FIRST_LANDING..FIRST_LANDING + gpu::LANDING_SLOTS).collect(),
        });
    }

    pub(super) fn is_landing(index: u8) -> bool {
        index >= FIRST_LANDING
    }

    pub(super) fn slot(&self, index: u8) -> *mut u8 {
        match (&self.landing, index.checked_sub(FIRST_LANDING)) {
            (Some(landing), Some(nth)) => std::ptr::with_exposed_provenance_mut(
                landing.start + usize::from(nth) * to_usize(gpu::SLOT_BYTES),
            ),
            _ => self.memory.start().wrapping_add(usize::from(index) * to_usize(self.slot_bytes)),
        }
    }

    /// A free inbound slot, with its length and its key on a NIC.
    pub(super) fn take(&mut self, for_gpu: bool, nic: usize) -> Option<(u8, u64, u32)> {
        match self.landing.as_mut().filter(|_| for_gpu) {
            Some(Landing { memory, free, .. }) => {
                let rkey = memory.keys?[nic].rkey?;
                Some((free.pop()?, gpu::SLOT_BYTES, rkey))
            }
            None => Some((self.inbound.pop()?, self.slot_bytes, self.registrations[nic].rkey())),
        }
    }

    /// Takes an inbound slot back.
    pub(super) fn free(&mut self, index: u8) {
        match self.landing.as_mut().filter(|_| Pool::is_landing(index)) {
            Some(landing) => landing.free.push(index),
            None => self.inbound.push(index),
        }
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
