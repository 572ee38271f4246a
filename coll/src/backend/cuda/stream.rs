//! A stream of the backend's own, and how far it has got.

use std::ffi::c_void;

use ringspan_gdr::{MAX_SOURCES, Move, Reduction};
use ringspan_proto::{Error, Result};

use super::device::Queue;
use super::memory::address;
use crate::engine::{Part, Typed, Work};
use crate::schedule::MAX_FUSED_RANKS;

const _: () = assert!(MAX_FUSED_RANKS as usize <= MAX_SOURCES);

pub(super) fn failed(error: ringspan_gdr::Error) -> Error {
    Error::Gpu(error.to_string())
}

/// Stands for one piece of a stream's work, and all that came before it.
#[derive(Clone, Copy)]
pub(super) struct Ticket(u64);

pub(super) struct Stream {
    queue: Box<dyn Queue>,
    /// How many pieces of work have been queued, and how many have been seen to finish.
    queued: u64,
    finished: u64,
}

impl Stream {
    pub(super) fn new(queue: Box<dyn Queue>) -> Stream {
        Stream { queue, queued: 0, finished: 0 }
    }

    pub(super) fn queue(&mut self) -> &mut dyn Queue {
        &mut *self.queue
    }

    /// Asks the GPU how far it has got. Nothing else here does.
    pub(super) fn poll(&mut self) -> Result<()> {
        while self.is_working() && self.queue.pop_finished().map_err(failed)? {
            self.finished += 1;
        }
        Ok(())
    }

    pub(super) fn is_working(&self) -> bool {
        self.finished < self.queued
    }

    pub(super) fn has_finished(&self, ticket: Ticket) -> bool {
        ticket.0 <= self.finished
    }

    fn ticket(&mut self) -> Ticket {
        self.queued += 1;
        Ticket(self.queued)
    }

    /// # Safety
    ///
    /// As for [`Queue::after`].
    pub(super) unsafe fn after(&mut self, stream: *mut c_void) -> ringspan_gdr::Result<Ticket> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queue.after(stream) }.map(|()| self.ticket())
    }

    /// # Safety
    ///
    /// As for [`Queue::copy`].
    pub(super) unsafe fn copy(&mut self, to: u64, from: u64, bytes: u64) -> Result<Ticket> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queue.copy(to, from, bytes) }.map(|()| self.ticket()).map_err(failed)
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
            let with = work.with.map(operand);
            self.queue.reduce(&reduction, into, from, with, work.elems).map_err(failed)?;
        }
        Ok(self.ticket())
    }

    /// # Safety
    ///
    /// As for `launch`, for each part.
    pub(super) unsafe fn launch_fused(
        &mut self,
        parts: &[Part],
        sum: Option<Reduction>,
    ) -> Result<Ticket> {
        let mut moves = [Move::default(); MAX_SOURCES];
        for (Part { work, .. }, entry) in parts.iter().zip(&mut moves) {
            *entry =
                Move { to: address(work.into.0), from: address(work.from.0), bytes: work.bytes };
        }
        let Work { into, elems, .. } = parts[0].work;
        // SAFETY: the caller's promise is passed on.
        let queued = unsafe {
            match (sum, &moves[..parts.len()]) {
                (Some(sum), _) => {
                    let sources = &moves.map(|it| it.from)[..parts.len()];
                    self.queue.reduce_all(&sum, (address(into.0), into.1), sources, elems)
                }
                (None, &[Move { to, from, bytes }]) => self.queue.copy(to, from, bytes),
                (None, moves) => self.queue.copy_all(moves),
            }
        };
        queued.map(|()| self.ticket()).map_err(failed)
    }
}
