//! The backend's own stream, and whether it still has work.

use ringspan_gdr::{Queue, Ticket};
use ringspan_proto::{Error, Result};

use super::memory::address;
use crate::engine::{Typed, Work};

pub(super) fn failed(error: ringspan_gdr::Error) -> Error {
    Error::Gpu(error.to_string())
}

pub(super) struct Stream {
    queue: Queue,
    /// The last work that was queued, until it has been seen to finish.
    last: Option<Ticket>,
}

impl Stream {
    pub(super) fn new(queue: Queue) -> Stream {
        Stream { queue, last: None }
    }

    pub(super) fn queue(&mut self) -> &mut Queue {
        &mut self.queue
    }

    pub(super) fn is_working(&self) -> bool {
        self.last.is_some()
    }

    pub(super) fn forget_work(&mut self) {
        self.last = None;
    }

    /// Whether this work has finished.
    pub(super) fn poll(&mut self, ticket: Ticket) -> Result<bool> {
        self.queue.poll(ticket).map_err(failed)
    }

    /// Whether all work has finished.
    pub(super) fn poll_idle(&mut self) -> Result<bool> {
        if self.last.map_or(Ok(true), |last| self.poll(last))? {
            self.last = None;
        }
        Ok(self.last.is_none())
    }

    /// # Safety
    ///
    /// As for [`Queue::copy`].
    pub(super) unsafe fn copy(&mut self, to: u64, from: u64, bytes: u64) -> Result<Ticket> {
        // SAFETY: the caller's promise is passed on.
        let ticket = unsafe { self.queue.copy(to, from, bytes) };
        Ok(*self.last.insert(ticket.map_err(failed)?))
    }

    /// # Safety
    ///
    /// The GPU must be able to use the work's ranges until the work has finished.
    pub(super) unsafe fn launch(&mut self, work: &Work) -> Result<Ticket> {
        let operand = |(start, form): Typed<*const u8>| (address(start), form);
        let into = (address(work.into.0), work.into.1);
        let from = operand(work.from);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let Some(reduction) = work.reduction else {
                return self.copy(into.0, from.0, work.bytes);
            };
            let ticket =
                self.queue.reduce(&reduction, into, from, work.with.map(operand), work.elems);
            Ok(*self.last.insert(ticket.map_err(failed)?))
        }
    }
}
