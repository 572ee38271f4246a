//! What a queue costs, and that the stand-in can tell when a wait is missing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ringspan_gdr::Form::{Partial, Plain};
use ringspan_gdr::{Dtype, Op, Queue, Reduction};

use crate::common::Rig;
use crate::common::ordering::stale_reads;
use crate::driver::{get, set_up};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, at: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(at, layout) }
    }
}

#[test]
fn without_the_wait_the_queue_overtakes_the_callers_stream() {
    let _turn = set_up();
    assert!(stale_reads(&mut Rig::new(), false) > 0);
}

#[test]
fn chunks_take_vectors_but_no_allocation_and_no_device_wide_wait() {
    const CHUNKS: usize = 3 * Queue::DEPTH;
    let _turn = set_up();
    let mut rig = Rig::new();
    let memory = rig.device.alloc(1 << 16).unwrap();
    let (at, mean) = (memory.address(), Reduction::new(Dtype::F32, Op::Avg, 3, false).unwrap());
    // One element before the first block, 100 blocks, and two elements after them.
    let (part, sum, elems) = ((at + 12, Plain), (at + 4096 + 24, Partial), 403);
    let (syncs, allocations) = (get(c"device_syncs"), ALLOCATIONS.get());
    for chunk in 1..=CHUNKS {
        // SAFETY: the ranges are disjoint and in the allocation, which outlives the wait.
        let ticket = unsafe {
            rig.queue.copy(part.0, at + 32_768, 4 * elems).unwrap();
            rig.queue.reduce(&mean, sum, part, Some(sum), elems).unwrap()
        };
        if !rig.queue.poll(ticket).unwrap() && chunk == CHUNKS {
            rig.queue.wait(ticket).unwrap();
        }
    }
    assert_eq!((ALLOCATIONS.get(), get(c"device_syncs")), (allocations, syncs));
    assert_eq!(usize::try_from(get(c"vector_accesses")), Ok(CHUNKS * 100 * 5));
}
