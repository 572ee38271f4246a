//! Copies a neighbour's chunk out of its slot and one for that neighbour into a slot, in one loop.
//!
//! In a call beyond the cache, the first copy only writes to memory and the second only reads from
//! it. A core can do both at once in little more than the time of one.

use ringspan_proto::limits::{shm, to_usize};
use ringspan_proto::{Channel, Mover, Result, Route};

use super::sweep::Sweep;
use super::task::{Kind, Task};
use super::trace::Began;
use super::worker::{Outgoing, Work, Worker};
use super::{Executor, Stager};
use crate::kernel::{Access, Move};

/// Whether the work on a chunk from `channel` is of the kind that gains by it. A chunk longer than a
/// slot is a loan, which is read from memory too.
#[inline]
pub(super) fn suits(work: &Work<'_>, channel: Channel) -> bool {
    work.access == Access::Streamed
        && work.reduction.is_none()
        && channel.route() == Route::Shm
        && work.bytes <= shm::SLOT_BYTES
}

impl<W: Worker> Sweep<'_, W> {
    /// Does work that [`suits`], and meanwhile sends `peer` up to as many bytes, if they are ready.
    ///
    /// # Safety
    ///
    /// As for [`Worker::run`].
    #[inline(never)]
    pub(super) unsafe fn pair(&mut self, peer: u32, work: Work<'_>, traced: bool) -> Result<()> {
        let is_staged =
            |task: &Task| task.from.is_some_and(|it| self.memories.of(it.place).is_plain());
        let partner = (0..self.window.len()).find_map(|age| {
            let slot = self.window.slot(age);
            let task = &self.window.tasks[slot];
            let Kind::Send(channel) = task.kind else { return None };
            if task.peer != peer || task.issued == task.bytes() || !is_staged(task) {
                return None;
            }
            let (transfer, issued) = (self.memories.transfer(task, task.from), task.issued);
            let ready = self.window.ready_to_send(task)?.min(issued + work.bytes);
            Some(Outgoing { slot, age, channel, transfer, issued, ready })
        });
        // SAFETY: the caller's promise is passed on.
        let Some(send) = partner else { return unsafe { self.worker.run(work) } };
        let (slot, began) = (send.slot, Began::now(traced));
        // SAFETY: the caller vouches for the work, and the send is as in a sweep. If the two tasks
        // share memory, the window keeps the later one out of what the earlier has yet to finish.
        if let Some(sent) = unsafe { self.worker.send_beside(&send, work, self.mesh, self.stats)? }
        {
            self.note_sent(slot, sent, began);
            self.window.tasks[slot].was_paired = true;
        }
        Ok(())
    }
}

/// Fills a link's slots, and makes a streamed copy beside the first that is in the cache.
pub(super) struct Pairer<'a, E> {
    pub(super) stager: Stager<'a, E>,
    /// Until it has been made.
    pub(super) streamed: Option<Move>,
}

impl<E: Executor> Mover for Pairer<'_, E> {
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize, streaming: bool) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.stager.copy(to, from, bytes, streaming) }
    }

    unsafe fn copy_to_warm(&mut self, to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: the caller vouches for this copy, and whoever set `streamed` for that one.
        unsafe {
            let Some(streamed) = self.streamed.take() else {
                return self.copy(to, from, bytes, false);
            };
            let Stager(executor, stats) = &mut self.stager;
            stats.staged_bytes += bytes as u64;
            executor.copy_pair(Move { to, from, bytes }, streamed);
        }
    }
}

impl From<&Work<'_>> for Move {
    fn from(work: &Work<'_>) -> Move {
        Move { to: work.into.0, from: work.from.0, bytes: to_usize(work.bytes) }
    }
}
