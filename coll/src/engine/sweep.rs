//! One look at each step in the window, oldest first, giving each what it can do without waiting.

use ringspan_proto::{Channel, Mesh, Route, Sent};

use super::contention::Trials;
use super::frame::Memories;
use super::task::{Kind, Task};
use super::trace::{self, Began};
use super::window::Window;
use super::worker::{Outgoing, Work, Worker};
use super::{Fault, Stats, pairing};
use crate::kernel::{Access, Reduction};

/// The most chunks that a step takes in one sweep, so that they are sent on while still in cache.
const CHUNKS_PER_SWEEP: usize = 4;

pub(super) struct Sweep<'a, W> {
    pub(super) window: &'a mut Window,
    pub(super) trials: &'a mut Trials,
    pub(super) memories: &'a Memories,
    pub(super) reduction: Option<&'a Reduction>,
    pub(super) stats: &'a mut Stats,
    pub(super) worker: &'a mut W,
    pub(super) mesh: &'a mut Mesh,
}

impl<W: Worker> Sweep<'_, W> {
    /// Says whether anything moved, or gives `None` if the call may not begin yet.
    #[inline(always)]
    pub(super) fn run(mut self) -> Result<Option<bool>, Box<Fault>> {
        let own = |error| Fault::new(None, None, error);
        let (mut moved, traced) = (false, trace::is_wanted());
        if !self.worker.begin_sweep().map_err(own)? {
            return Ok(None);
        }
        // Pooled slots go to the steps in order, or a later step could starve an earlier one.
        let mut may_grant = true;
        // Staging keeps pace with local work, so that a source that both read is fetched only once.
        let staging_ends = self.stats.staged_bytes + W::LOCAL_BYTES;
        let (mut local, mut local_begins) = (None, false);
        for age in 0..self.window.len() {
            if self.worker.is_busy() {
                break;
            }
            let slot = self.window.slot(age);
            let task = &self.window.tasks[slot];
            let outcome = match task.kind {
                Kind::Send(_) if self.stats.staged_bytes >= staging_ends => Ok(false),
                Kind::Send(channel) => self.send(slot, age, channel, traced),
                Kind::Recv(_) | Kind::Local if W::QUEUES && is_taken(task) => Ok(false),
                // A neighbour that reads a loan takes its lines out of this core's cache. Local
                // work on the same source must get a lead on it.
                Kind::Recv(channel) if local_begins && channel.route() == Route::Shm => Ok(false),
                Kind::Recv(channel) => self.recv(slot, channel, &mut may_grant, traced),
                Kind::Local if local.is_some() => Ok(false),
                Kind::Local => {
                    local = self.window.limit(task, task.taken).map(|limit| (slot, limit));
                    local_begins = !W::QUEUES && local.is_some() && task.taken == 0;
                    Ok(false)
                }
            };
            moved |= outcome.map_err(|error| self.blame(slot, error))?;
        }
        // Local work comes last, so that the links are busy meanwhile.
        if let Some((slot, limit)) = local.filter(|_| !self.worker.is_busy()) {
            self.local(slot, limit, traced).map_err(own)?;
            moved = true;
        }
        while let Some((slot, outcome)) = self.worker.poll_finished(self.mesh) {
            let bytes = outcome.map_err(|error| self.blame(slot, error))?;
            self.window.finish(slot, self.window.tasks[slot].done + bytes);
            moved = true;
        }
        self.mesh.flush();
        Ok(Some(moved))
    }

    #[inline]
    pub(super) fn blame(&self, slot: usize, error: ringspan_proto::Error) -> Box<Fault> {
        let task = &self.window.tasks[slot];
        Fault::new(Some(task.peer), Some(task.tag), error)
    }

    #[inline(always)]
    fn send(
        &mut self,
        slot: usize,
        age: usize,
        channel: Channel,
        traced: bool,
    ) -> ringspan_proto::Result<bool> {
        let mut moved = std::mem::take(&mut self.window.tasks[slot].was_paired);
        let task = &self.window.tasks[slot];
        let bytes = task.bytes();
        if !moved
            && (task.issued < bytes || bytes == 0)
            && let Some(ready) = self.window.ready_to_send(task)
        {
            let transfer = self.memories.transfer(task, task.from);
            let send = Outgoing { slot, age, channel, transfer, issued: task.issued, ready };
            let began = Began::now(traced);
            // SAFETY: the source lies in its buffer, earlier steps have finished writing it up to
            // `ready`, and later ones leave it alone until `done` has passed it.
            if let Some(sent) = unsafe { self.worker.send(&send, self.mesh, self.stats)? } {
                self.note_sent(slot, sent, began);
                moved = true;
            }
        }
        let task = &self.window.tasks[slot];
        let mut done = task.done;
        if done < task.issued {
            let in_use = task.position.wrapping_sub(self.mesh.released(channel)?).cast_signed();
            done = task.issued.saturating_sub(in_use.max(0).cast_unsigned());
            moved |= done != task.done;
        }
        if moved {
            self.window.finish(slot, done);
            self.worker.handle_released(slot, done, done == bytes);
        }
        Ok(moved)
    }

    #[inline(always)]
    fn recv(
        &mut self,
        slot: usize,
        channel: Channel,
        may_grant: &mut bool,
        traced: bool,
    ) -> ringspan_proto::Result<bool> {
        let task = &self.window.tasks[slot];
        let (bytes, mut moved) = (task.bytes(), false);
        if *may_grant && channel.needs_grants(bytes) && task.issued < bytes {
            let writable = self.window.limit(task, task.issued).unwrap_or(0);
            let transfer = self.memories.transfer(task, task.into);
            // SAFETY: the destination lies in its buffer, earlier steps are finished with it up to
            // `writable`, and later ones leave it alone until `done` has passed it.
            let granted = unsafe { self.mesh.grant(channel, &transfer, task.issued, writable)? };
            self.window.tasks[slot].issued += granted;
            (*may_grant, moved) = (self.window.tasks[slot].issued == bytes, granted > 0);
        }
        let task = &self.window.tasks[slot];
        let is_next = self.window.ahead_of(task).is_none_or(|ahead| W::QUEUES && is_taken(ahead));
        let Some(writable) = is_next.then(|| self.window.limit(task, task.taken)).flatten() else {
            return Ok(moved);
        };
        let (mut taken, mut has_any) = (task.taken, false);
        for _ in 0..CHUNKS_PER_SWEEP {
            let task = &self.window.tasks[slot];
            let (transfer, peer) = (self.memories.transfer(task, task.into), task.peer);
            let name = if task.computes { "reduce" } else { "receive" };
            let began = Began::now(traced);
            // SAFETY: as for the grant above.
            let arrival = unsafe { self.mesh.recv(channel, &transfer, taken, writable)? };
            let Some(arrival) = arrival else { break };
            *match (arrival.data, task.computes) {
                (None, _) => &mut self.stats.placed_bytes,
                (_, false) => &mut self.stats.copied_bytes,
                (_, true) => &mut self.stats.reduced_bytes,
            } += arrival.bytes;
            let range = (taken, arrival.bytes);
            match arrival.data.and_then(|data| work(task, slot, self.reduction, data, range)) {
                // SAFETY: the link holds the chunk until it is given back, and it ends by
                // `writable`, up to which earlier steps are finished with the task's memory.
                Some(work) => unsafe {
                    let work = self.trials.steer(self.worker, task, work, taken)?;
                    if !W::QUEUES && pairing::suits(&work, channel) {
                        self.pair(peer, work, traced)?;
                        let task = &self.window.tasks[slot];
                        self.mesh.release(channel, &self.memories.transfer(task, task.into))?;
                    } else {
                        self.worker.receive(work, (channel, &transfer), self.mesh, self.stats)?;
                    }
                },
                None => {
                    self.mesh.release(channel, &transfer)?;
                    self.worker.handle_placed(slot, arrival.bytes)?;
                }
            }
            began.end(name, Some(peer), arrival.bytes);
            (taken, has_any) = (taken + arrival.bytes, true);
            if taken == writable || self.worker.is_busy() {
                break;
            }
        }
        if has_any {
            self.note_taken(slot, taken);
        }
        Ok(moved || has_any)
    }

    #[inline]
    pub(super) fn local(
        &mut self,
        slot: usize,
        limit: u64,
        traced: bool,
    ) -> ringspan_proto::Result<()> {
        let task = &self.window.tasks[slot];
        let (taken, bytes) = (task.taken, W::LOCAL_BYTES.min(limit - task.taken));
        let began = Began::now(traced);
        let source = task.from.map(|from| from.at(taken >> task.shift));
        if let Some(work) =
            source.and_then(|it| work(task, slot, self.reduction, it, (taken, bytes)))
        {
            // SAFETY: the ranges lie in their buffers, and earlier steps are finished with them up
            // to `limit`.
            unsafe {
                let work = self.trials.steer(self.worker, task, work, taken)?;
                self.worker.run(work)?;
            }
        }
        began.end("local", None, bytes);
        self.stats.local_bytes += bytes;
        self.note_taken(slot, taken + bytes);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn note_sent(&mut self, slot: usize, sent: Sent, began: Began) {
        let task = &mut self.window.tasks[slot];
        (task.issued, task.position) = (task.issued + sent.bytes, sent.position);
        began.end("send", Some(task.peer), sent.bytes);
        self.stats.sent_bytes += sent.bytes;
    }

    #[inline]
    fn note_taken(&mut self, slot: usize, taken: u64) {
        self.window.tasks[slot].taken = taken;
        if !W::QUEUES {
            self.window.finish(slot, taken);
        }
    }
}

/// Whether the worker has all of a task. An empty one is finished in the sweep that takes it.
#[inline]
fn is_taken(task: &Task) -> bool {
    task.elems > 0 && task.taken == task.bytes()
}

/// What stores `bytes` from `source` as the part of a task's result that starts at byte `offset`.
#[inline(always)]
pub(super) fn work<'a>(
    task: &Task,
    slot: usize,
    reduction: Option<&'a Reduction>,
    source: *const u8,
    (offset, bytes): (u64, u64),
) -> Option<Work<'a>> {
    let (into, first) = (task.into?, offset >> task.shift);
    Some(Work {
        slot,
        bytes,
        elems: bytes >> task.shift,
        reduction: reduction.filter(|_| task.computes),
        into: into.typed(first),
        from: (source, task.form),
        with: task.with.map(|with| with.source(first)),
        // A result that replaces one of its operands is in the cache already.
        access: match task.with.is_some_and(|with| with.start == into.start) {
            true => task.access.min(Access::Prefetched),
            false => task.access,
        },
    })
}
