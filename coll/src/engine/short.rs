//! The sweep of a call whose steps all fit the window, and whose messages are all eager.
//!
//! Such a message is copied as it is sent, and arrives whole. So a step is either finished or not
//! begun, and needs none of the general sweep's counts of bytes. That halves the work of a call in
//! which the work is all that takes time.

use ringspan_proto::Channel;
use ringspan_proto::limits::EAGER_BYTES;

use super::sweep::{Sweep, work};
use super::task::{Kind, Task};
use super::window::SLOTS;
use super::worker::Worker;
use super::{Executor, Fault, Stager};

pub(super) fn is_short(task: &Task) -> bool {
    task.bytes() <= EAGER_BYTES
        && match task.kind {
            Kind::Send(channel) | Kind::Recv(channel) => channel.takes_whole_messages(),
            Kind::Local => true,
        }
}

impl<E: Executor> Sweep<'_, E> {
    /// Says whether anything moved. The window's slots are in the order of the steps.
    #[inline(always)]
    pub(super) fn run_short(mut self) -> Result<bool, Box<Fault>> {
        let (before, mut has_polled, mut polled) = (self.window.live, false, false);
        let mut rest = before;
        while rest != 0 && !Executor::is_busy(self.worker) {
            let slot = rest.trailing_zeros() as usize % SLOTS;
            rest &= rest - 1;
            let task = &self.window.tasks[slot];
            if (task.after | task.behind) & self.window.live != 0 {
                continue;
            }
            let outcome = match task.kind {
                Kind::Send(channel) => self.send_whole(slot, channel),
                Kind::Recv(channel) => {
                    // Messages leave before anything is polled for.
                    if !std::mem::replace(&mut has_polled, true) {
                        polled = self.poll()?;
                    }
                    self.recv_whole(slot, channel)
                }
                Kind::Local => self.local(slot, task.bytes(), false).map(|()| true),
            };
            let is_done = outcome.map_err(|error| self.blame(slot, error))?;
            self.window.live &= !(u32::from(is_done) << slot);
        }
        // A send that is held up needs a credit, or room in its queue.
        if !has_polled && self.window.live != 0 {
            polled = self.poll()?;
        }
        self.mesh.flush();
        Ok(polled || self.window.live != before)
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<bool, Box<Fault>> {
        self.mesh.progress().map_err(|error| Fault::new(None, None, error))
    }

    #[inline(always)]
    fn send_whole(&mut self, slot: usize, channel: Channel) -> ringspan_proto::Result<bool> {
        let task = &self.window.tasks[slot];
        let (transfer, mover) =
            (self.memories.transfer(task, task.from), &mut Stager(self.worker, self.stats));
        // SAFETY: the source lies in its buffer, earlier steps have finished writing it, and an eager
        // message has been copied once it is taken.
        let is_sent = unsafe { self.mesh.send_eager(channel, &transfer, mover)? };
        self.stats.sent_bytes += if is_sent { transfer.bytes } else { 0 };
        Ok(is_sent)
    }

    #[inline(always)]
    fn recv_whole(&mut self, slot: usize, channel: Channel) -> ringspan_proto::Result<bool> {
        let task = &self.window.tasks[slot];
        let transfer = self.memories.transfer(task, task.into);
        let Some(data) = self.mesh.recv_eager(channel, &transfer)? else { return Ok(false) };
        *if task.computes {
            &mut self.stats.reduced_bytes
        } else {
            &mut self.stats.copied_bytes
        } += transfer.bytes;
        if let Some(work) = work(task, slot, self.reduction, data, (0, transfer.bytes)) {
            // SAFETY: the link holds the message until the release below, and earlier steps are
            // finished with the task's memory.
            unsafe { self.worker.run(work)? };
        }
        self.mesh.release(channel, &transfer).map(|()| true)
    }
}
