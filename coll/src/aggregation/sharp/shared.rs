//! What a rank and its SHARP thread both own: the slots, and a ring of operations on them.
//!
//! The n-th operation uses slot `n % SLOTS`. The slot is the thread's from when `posted` passes n
//! until `completed` does, and for ever if that never happens.

use std::cell::UnsafeCell;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};

use memmap2::{MmapMut, MmapRaw};
use nix::sys::eventfd::{EfdFlags, EventFd};

use ringspan_element::{Dtype, Op};

/// How many operations may be unfinished at once.
pub(crate) const SLOTS: usize = 4;
/// The size of a slot's input, and of its output.
pub(crate) const SLOT_BYTES: usize = 512 << 10;
const _: () = assert!(SLOT_BYTES as u64 <= ringspan_proto::limits::gpu::HOST_CHUNK_BYTES);
/// The size of a slot's header.
pub(crate) const HEADER_BYTES: usize = 64;

/// Where the headers start, after the inputs and outputs.
const HEADERS: usize = 2 * SLOTS * SLOT_BYTES;

/// Registered memory for one operation. Each area is aligned to 64 bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub(crate) input: *mut u8,
    pub(crate) output: *mut u8,
    pub(crate) header_input: *mut u8,
    pub(crate) header_output: *mut u8,
}

/// A collective from a slot's input to its output. Shards lie in the order of the leaders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Barrier,
    AllReduce { dtype: Dtype, op: Op, elems: u64 },
    ReduceScatter { dtype: Dtype, op: Op, elems_per_leader: u64 },
    AllGather { bytes_per_leader: u64 },
}

impl Work {
    /// The size of the input or of the output, whichever is larger.
    pub(super) fn bytes(self, leaders: u32) -> u64 {
        let (count, each) = match self {
            Work::Barrier => (0, 0),
            Work::AllReduce { dtype, elems, .. } => (elems, dtype.bytes()),
            Work::ReduceScatter { dtype, elems_per_leader, .. } => {
                (elems_per_leader, dtype.bytes() * u64::from(leaders))
            }
            Work::AllGather { bytes_per_leader } => (bytes_per_leader, u64::from(leaders)),
        };
        count.saturating_mul(each)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operation {
    /// Whether the leaders' headers are reduced first, with an unsigned maximum.
    ///
    /// A header holds some values and then their complements. If two leaders give different values,
    /// the greatest value shares a bit with the greatest complement, which is a [`Fault::Mismatch`].
    /// A leader accepts any value by giving zero for both.
    pub(crate) header: bool,
    pub(crate) work: Work,
}

/// Why a session serves no more operations.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The leaders' headers differed.
    Mismatch,
    Failed(String),
}

/// Keeps what one thread writes often off the cache lines that the other polls.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Apart<T>(pub(super) T);

pub(super) struct Shared {
    /// One mapping, since SHARP promises only one registration at a time.
    pub(super) memory: MmapRaw,
    pub(super) operations: [UnsafeCell<Operation>; SLOTS],
    pub(super) posted: Apart<AtomicU64>,
    pub(super) completed: Apart<AtomicU64>,
    pub(super) fault: OnceLock<Fault>,
    /// The session has been dropped.
    pub(super) closed: AtomicBool,
    /// The rank is about to sleep on `bell`.
    pub(super) armed: AtomicBool,
    pub(super) bell: EventFd,
    activity: Apart<AtomicPtr<&'static str>>,
}

// SAFETY: only `operations` is not `Sync`, and `posted` and `completed` hand each of its entries
// back and forth with its slot.
unsafe impl Sync for Shared {}

impl Shared {
    pub(super) fn new() -> io::Result<Shared> {
        let unused = Operation { header: false, work: Work::Barrier };
        Ok(Shared {
            memory: MmapMut::map_anon(HEADERS + 2 * SLOTS * HEADER_BYTES)?.into(),
            operations: std::array::from_fn(|_| UnsafeCell::new(unused)),
            posted: Apart::default(),
            completed: Apart::default(),
            fault: OnceLock::new(),
            closed: AtomicBool::new(false),
            armed: AtomicBool::new(false),
            bell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            activity: Apart(AtomicPtr::new(std::ptr::from_ref(&"starting").cast_mut())),
        })
    }

    pub(super) fn slot(&self, index: usize) -> Slot {
        assert!(index < SLOTS, "there is no SHARP slot {index}");
        let at = |offset| self.memory.as_mut_ptr().wrapping_add(offset);
        Slot {
            input: at(2 * index * SLOT_BYTES),
            output: at((2 * index + 1) * SLOT_BYTES),
            header_input: at(HEADERS + 2 * index * HEADER_BYTES),
            header_output: at(HEADERS + (2 * index + 1) * HEADER_BYTES),
        }
    }

    /// Wakes the rank, if it has asked for that.
    pub(super) fn ring(&self) {
        // Both this and `arm` swap, so either this sees the request or the rank sees the news.
        if self.armed.swap(false, Ordering::AcqRel) {
            // An eventfd refuses a write only when it is already readable.
            _ = self.bell.write(1);
        }
    }

    pub(super) fn arm(&self) {
        // An eventfd refuses a read only when it is already clear.
        _ = self.bell.read();
        self.armed.swap(true, Ordering::AcqRel);
    }

    /// The outer reference is what makes the text fit in one atomic word.
    pub(super) fn set_activity(&self, activity: &'static &'static str) {
        self.activity.0.store(std::ptr::from_ref(activity).cast_mut(), Ordering::Release);
    }

    pub(super) fn activity(&self) -> &'static str {
        // SAFETY: the pointer only ever comes from a shared reference that is `'static`.
        unsafe { *self.activity.0.load(Ordering::Acquire) }
    }
}

/// The slot of the operation with this number.
pub(super) fn slot_of(number: u64) -> usize {
    usize::try_from(number % SLOTS as u64).expect("the remainder is below SLOTS")
}
