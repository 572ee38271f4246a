//! Streams, tickets and contexts.

use std::ptr;

use cudarc::driver::sys;
use ringspan_gdr::Form::Plain;
use ringspan_gdr::{Dtype, Error, Op, Queue, Reduction};

use super::{Rig, as_framework};

/// How often in 16 rounds the queue reads a byte before the caller's stream has written it.
pub(crate) fn stale_reads(rig: &mut Rig, ordered: bool) -> usize {
    const BYTES: usize = 1 << 20;
    let (memory, mut own) = (rig.device.alloc(BYTES as u64).unwrap(), ptr::null_mut());
    // SAFETY: the pointer is to a local.
    as_framework(0, || unsafe { sys::cuStreamCreate(&mut own, 1).result().unwrap() });
    let seen = rig.device.alloc(1).unwrap();
    // The default stream, and then `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
    let [null, legacy, per_thread] = [0, 1, 2].map(ptr::without_provenance_mut);
    let stale = (1..=16).filter(|&round| {
        let stream = [own, null, legacy, per_thread][usize::from(round % 4)];
        for value in [0; 20].into_iter().chain([round]) {
            // SAFETY: the stream is live, and freeing the memory waits for it.
            let fill = || unsafe { sys::cuMemsetD8Async(memory.address(), value, BYTES, stream) };
            as_framework(0, fill).result().unwrap();
        }
        if ordered {
            // SAFETY: the stream is live, and of the primary context.
            unsafe { rig.queue.after(stream.cast()).unwrap() };
        }
        // SAFETY: both bytes outlive the wait.
        let ticket =
            unsafe { rig.queue.copy(seen.address(), memory.address() + BYTES as u64 - 1, 1) };
        rig.queue.wait(ticket.unwrap()).unwrap();
        rig.read(seen.address(), 1) != [round]
    });
    let stale = stale.count();
    // SAFETY: the stream is not used again.
    as_framework(0, || unsafe { sys::cuStreamDestroy_v2(own).result().unwrap() });
    stale
}

pub(crate) fn work_runs_after_the_callers_stream(rig: &mut Rig) {
    assert_eq!(stale_reads(rig, true), 0);
}

pub(crate) fn more_work_than_the_depth_runs_in_order(rig: &mut Rig) {
    let memory = rig.holding(&[1, 0, 0, 0, 1, 0, 0, 0]);
    let words = [0, 4].map(|offset| (memory.address() + offset, Plain));
    let (sum, mut want) = (Reduction::new(Dtype::U32, Op::Sum, 2, false).unwrap(), [1u32; 2]);
    let steps = (0..10 * Queue::DEPTH).map(|_| {
        let i = rig.rng.usize(..2);
        want[i] = want[0].wrapping_add(want[1]);
        // SAFETY: both words are in the allocation, which outlives the wait.
        unsafe { rig.queue.reduce(&sum, words[i], words[0], Some(words[1]), 1).unwrap() }
    });
    let tickets: Vec<_> = steps.collect();
    rig.queue.wait(tickets[tickets.len() - 1]).unwrap();
    assert!(tickets.iter().all(|&ticket| rig.queue.poll(ticket).unwrap()));
    // Another queue sees the result, with nothing but the ticket between them.
    assert_eq!(rig.read(memory.address(), 8), want.map(u32::to_le_bytes).as_flattened());
}

pub(crate) fn the_callers_context_is_restored(rig: &mut Rig) {
    let current = || {
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuCtxGetCurrent(&mut context).result().unwrap() };
        context
    };
    let mut exercise = || {
        let before = current();
        let memory = rig.holding(b"x");
        assert!(rig.device.share(memory.address(), u64::MAX).is_err());
        drop(memory);
        assert_eq!(current(), before);
        before
    };
    assert!(exercise().is_null());
    let last = i32::try_from(ringspan_gdr::Device::count().unwrap()).unwrap() - 1;
    assert!(!as_framework(last, exercise).is_null());
}

pub(crate) fn a_capture_is_refused_and_left_intact(rig: &mut Rig) {
    use sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL as GLOBAL;
    let (mut stream, mut graph, mut mode) = (ptr::null_mut(), ptr::null_mut(), GLOBAL);
    // SAFETY: the pointer is to a local.
    as_framework(0, || unsafe {
        sys::cuStreamCreate(&mut stream, 1).result().unwrap();
        sys::cuStreamBeginCapture_v2(stream, GLOBAL).result().unwrap();
    });
    // SAFETY: the stream is live, and of the primary context.
    let refusal = unsafe { rig.queue.after(stream.cast()) }.unwrap_err();
    assert!(matches!(&refusal, Error::Invalid(why) if why.contains("capturing")), "{refusal}");
    let memory = rig.holding(b"beside");
    assert_eq!(rig.read(memory.address(), 6), b"beside");
    // SAFETY: the pointers are to locals, and the stream is not used again. The empty graph leaks.
    as_framework(0, || unsafe {
        sys::cuStreamEndCapture(stream, &mut graph).result().unwrap();
        sys::cuStreamDestroy_v2(stream).result().unwrap();
        sys::cuThreadExchangeStreamCaptureMode(&mut mode).result().unwrap();
    });
    assert_eq!(mode, GLOBAL, "the thread's mode is restored");
}
