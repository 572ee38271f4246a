//! What becomes of queued work when nobody waits for it any longer. CUDA cannot cancel it.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::thread;
use std::time::Duration;

use cudarc::driver::sys::{CUevent, CUresult};

use super::{Queue, Ticket, create_event};
use crate::driver::call;
use crate::memory::Block;
use crate::{Device, Error, Result};

/// How often the thread that keeps abandoned work's memory alive checks whether the work has ended.
const POLL_TIME: Duration = Duration::from_millis(10);

impl Queue {
    /// Makes it safe to stop waiting for the work that has been queued so far. Never blocks.
    ///
    /// - Whatever is put on one of `streams` from now on runs after that work.
    /// - Each [`DeviceMemory`](crate::DeviceMemory) and [`PinnedMemory`](crate::PinnedMemory) that
    ///   holds one of `addresses` stays allocated until the work has ended, even if it is dropped.
    /// - `kept`, such as a [`Mapping`](crate::Mapping), is dropped only then, on another thread.
    ///
    /// # Errors
    ///
    /// If the driver refuses to make a stream wait, or the end of the work cannot be watched. In
    /// the second case the memory and `kept` are leaked.
    ///
    /// # Safety
    ///
    /// Each stream must be as for [`Queue::after`].
    pub unsafe fn abandon(
        &mut self,
        streams: &[*mut c_void],
        addresses: &[u64],
        kept: impl Send + 'static,
    ) -> Result<()> {
        let blocks = Vec::from_iter(addresses.iter().filter_map(|&it| Block::holding(it)));
        // These are dropped only once the work is seen to have ended. Any early return leaks them.
        let kept = ManuallyDrop::new((blocks, kept));
        let mut ordered = Ok(());
        for &stream in streams {
            // SAFETY: the caller vouches for the stream.
            ordered = ordered.and(unsafe { self.before(stream) });
        }
        let end = EndEvent::record(self)?;
        let watch = move || {
            while !end.is_done() {
                thread::sleep(POLL_TIME);
            }
            drop(ManuallyDrop::into_inner(kept));
        };
        thread::Builder::new().name("ringspan-gdr".into()).spawn(watch).map_err(|error| {
            Error::Thread { what: "watching unfinished work", reason: error.to_string() }
        })?;
        ordered
    }

    /// As [`Queue::wait`], but at the deadline it also abandons the work.
    ///
    /// # Safety
    ///
    /// As for [`Queue::abandon`].
    pub(crate) unsafe fn wait_or_abandon(
        &mut self,
        ticket: Ticket,
        streams: &[*mut c_void],
        addresses: &[u64],
    ) -> Result<()> {
        let outcome = self.wait(ticket);
        if let Err(Error::Timeout { .. }) = outcome {
            // SAFETY: the caller's promise is passed on.
            unsafe { self.abandon(streams, addresses, ())? };
        }
        outcome
    }

    /// Orders later work on `stream` after all that has been queued here.
    ///
    /// # Safety
    ///
    /// As for [`Queue::after`].
    unsafe fn before(&self, stream: *mut c_void) -> Result<()> {
        let Some(last) = self.issued.checked_sub(1) else { return Ok(()) };
        let _current = self.device.enter()?;
        // SAFETY: the caller vouches for the stream. The wait stands even if the event is destroyed.
        unsafe {
            call!(self.device.driver(), cuStreamWaitEvent(stream.cast(), self.event(last), 0))
        }
    }
}

/// An event recorded after all of a queue's work. It is not in the queue's ring, so it can outlive
/// the queue.
struct EndEvent {
    device: Device,
    event: CUevent,
}

// SAFETY: an event may be used from any thread, and each call sets the context.
unsafe impl Send for EndEvent {}

impl EndEvent {
    fn record(queue: &Queue) -> Result<EndEvent> {
        let (_current, driver) = (queue.device.enter()?, queue.device.driver());
        let end = EndEvent { device: queue.device.clone(), event: create_event(driver)? };
        // SAFETY: the event and the stream are ours.
        unsafe { call!(driver, cuEventRecord(end.event, queue.stream))? };
        Ok(end)
    }

    /// An error counts as done too, because it means that the context is lost and runs no more work.
    fn is_done(&self) -> bool {
        let Ok(_current) = self.device.enter() else { return true };
        // SAFETY: the event is ours.
        let status = unsafe { (self.device.driver().cuEventQuery)(self.event) };
        status != CUresult::CUDA_ERROR_NOT_READY as u32
    }
}

impl Drop for EndEvent {
    fn drop(&mut self) {
        let Ok(_current) = self.device.enter() else { return };
        // SAFETY: the event is ours, and is destroyed once.
        unsafe { (self.device.driver().cuEventDestroy_v2)(self.event) };
    }
}
