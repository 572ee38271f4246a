//! One direction of a shared-memory connection: a ring of cells in a segment that the sender makes.
//!
//! ```text
//! segment   0: cells consumed (u32)    128: flags (5 x u32)    256: the cells
//! cell      0: turn (u32)   4: kind << 30 | bytes   8: tag   32: 32 bytes of body   64: slot
//! ```
//!
//! The sender fills a cell and then stores its turn, so flag, header and a tiny payload cross
//! between cores as one cache line. A body holds such a payload, or says where lent memory is.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::error::{During, violation};
use crate::limits::shm::{CELLS, LEND_BYTES, SLOT_BYTES};
use crate::limits::{gpu, to_usize};
use crate::memory::Mapping;
use crate::{Result, Tag};

const BODY_BYTES: u64 = 32;
const FIRST_CELL: usize = 256;
const STRIDE: usize = 64 + to_usize(SLOT_BYTES);
const SEGMENT_BYTES: usize = FIRST_CELL + CELLS as usize * STRIDE;
const KIND_SHIFT: u32 = 30;

/// What a cell carries.
#[derive(Clone, Copy)]
pub(super) enum Content {
    /// The bytes themselves, at [`Ring::payload`].
    Copied,
    /// A lease on part of a region that the receiver has mapped.
    Shared { region: u64, offset: u64 },
    /// A lease on an address in the sender's process.
    Foreign { addr: u64 },
    /// A lease on part of a region of GPU memory, or with no bytes the question whether to use it.
    Gpu { region: u64, offset: u64 },
}

#[repr(C)]
struct Cell {
    turn: AtomicU32,
    word: u32,
    tag: Tag,
    body: [u64; 2],
}

/// Rarely written, so both ends keep this line in their caches.
#[repr(C)]
pub(super) struct Flags {
    pub(super) receiver_sleeps: AtomicU32,
    pub(super) sender_sleeps: AtomicU32,
    /// The sender has failed, and has taken back all that it lent.
    pub(super) revoked: AtomicU32,
    /// The receiver has found that it may read the sender's memory.
    pub(super) can_pull: AtomicU32,
    /// To the last question about GPU memory: [`YES`], [`NO`], [`CANNOT`], or 0 for none yet.
    pub(super) answer: AtomicU32,
}

pub(super) const YES: u32 = 1;
/// The receiver's call is on the host.
pub(super) const NO: u32 = 2;
pub(super) const CANNOT: u32 = 3;

pub(super) struct Ring(Mapping);

impl Ring {
    pub(super) fn create(first_turn: u32) -> Result<(Ring, OwnedFd)> {
        let (mapping, file) = Mapping::shared(SEGMENT_BYTES).during("create shared memory")?;
        let ring = Ring(mapping);
        ring.consumed().store(first_turn, Ordering::Relaxed);
        Ok((ring, file))
    }

    pub(super) fn attach(file: OwnedFd) -> Result<Ring> {
        let mapping = Mapping::attach(file, true).during("map a neighbour's shared memory")?;
        if mapping.len() != SEGMENT_BYTES {
            return Err(violation("a segment has the wrong size"));
        }
        Ok(Ring(mapping))
    }

    /// The turn of the first cell that the receiver has not finished with.
    pub(super) fn consumed(&self) -> &AtomicU32 {
        // SAFETY: aligned and inside the mapping, and both ends use it as an atomic.
        unsafe { &*self.0.start().cast() }
    }

    pub(super) fn flags(&self) -> &Flags {
        // SAFETY: as in `consumed`.
        unsafe { &*self.0.start().add(128).cast() }
    }

    #[cfg(fuzzing)]
    pub(super) fn start(&self) -> *mut u8 {
        self.0.start()
    }

    fn cell(&self, turn: u32) -> *mut Cell {
        self.0.start().wrapping_add(FIRST_CELL + (turn % CELLS) as usize * STRIDE).cast()
    }

    /// Where a cell keeps a copied payload of this length.
    pub(super) fn payload(&self, turn: u32, bytes: u64) -> *mut u8 {
        self.cell(turn).cast::<u8>().wrapping_add(if bytes <= BODY_BYTES { 32 } else { 64 })
    }

    /// Hands a cell, which the receiver must have consumed on the last lap, to the receiver.
    #[inline]
    pub(super) fn publish(&self, turn: u32, tag: &Tag, bytes: u64, content: Content) {
        let cell = self.cell(turn);
        let bytes = u32::try_from(bytes).expect("a cell's length is bounded by its slot or lease");
        let (kind, body) = match content {
            Content::Copied => (0, None),
            Content::Shared { region, offset } => (1, Some([region, offset])),
            Content::Foreign { addr } => (2, Some([addr, 0])),
            Content::Gpu { region, offset } => (3, Some([region, offset])),
        };
        // SAFETY: the cell is inside the mapping, and the receiver reads it only after the release
        // store of its turn.
        unsafe {
            (*cell).word = kind << KIND_SHIFT | bytes;
            (*cell).tag = *tag;
            if let Some(body) = body {
                (*cell).body = body;
            }
            (*cell).turn.store(turn, Ordering::Release);
        }
    }

    /// Reads the cell of this turn, if it has come, and checks that it belongs to the call.
    #[inline]
    pub(super) fn peek(&self, turn: u32, tag: &Tag) -> Result<Option<(u64, Content)>> {
        let cell = self.cell(turn);
        // SAFETY: the cell is inside the mapping, and once its turn is visible the sender leaves it
        // alone until it is consumed. The length is read once, so it cannot change after its check.
        let (word, theirs, body) = unsafe {
            if (*cell).turn.load(Ordering::Acquire) != turn {
                return Ok(None);
            }
            ((&raw const (*cell).word).read_volatile(), (*cell).tag, &raw const (*cell).body)
        };
        tag.expect(theirs)?;
        let bytes = u64::from(word & ((1 << KIND_SHIFT) - 1));
        // SAFETY: as above.
        let body = || unsafe { body.read_volatile() };
        let content = match word >> KIND_SHIFT {
            0 if bytes <= SLOT_BYTES => Content::Copied,
            1 if bytes <= LEND_BYTES => Content::Shared { region: body()[0], offset: body()[1] },
            2 if bytes <= LEND_BYTES => Content::Foreign { addr: body()[0] },
            3 if bytes <= gpu::LEND_BYTES => Content::Gpu { region: body()[0], offset: body()[1] },
            _ => return Err(violation("a cell is too long")),
        };
        Ok(Some((bytes, content)))
    }
}
