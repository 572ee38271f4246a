//! Runs any schedule over any links.
//!
//! The engine keeps the oldest unfinished steps in a window and sweeps over them, oldest first,
//! giving each what it can do without waiting. A step follows the ones whose memory it shares byte
//! by byte, so a chunk is sent on as soon as it has been reduced, and one phase of an algorithm
//! starts before the last has ended.

mod executor;
mod frame;
mod task;
mod window;

use std::sync::Arc;

pub use executor::Stats;
pub(crate) use executor::{Cpu, Executor, Stager, Typed};
pub(crate) use frame::Tags;
use frame::{Frame, Memories};
use ringspan_proto::limits::to_usize;
use ringspan_proto::memory::{Listed, Region};
use ringspan_proto::{Channel, Mesh, Tag, Transfer};
use task::{Kind, Task};
use window::Window;

use crate::call::{Call, Span};
use crate::kernel;
use crate::schedule::{Algorithm, SCRATCH_BYTES, Schedule, Step, Table, Topology};

/// The most local work between two looks at the links.
const LOCAL_BYTES: u64 = 128 << 10;
/// The most chunks that a step takes in one sweep, so that they are sent on while still in cache.
const CHUNKS_PER_SWEEP: usize = 4;

/// What a sweep achieved.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Progress {
    Idle,
    Moved,
    Done,
}

/// A link's error, with the peer and the message that it concerns.
pub(crate) struct Fault {
    pub(crate) peer: Option<u32>,
    pub(crate) tag: Option<Tag>,
    pub(crate) error: ringspan_proto::Error,
}

impl Fault {
    #[cold]
    pub(crate) fn new(
        peer: Option<u32>,
        tag: Option<Tag>,
        error: ringspan_proto::Error,
    ) -> Box<Fault> {
        Box::new(Fault { peer, tag, error })
    }
}

pub(crate) struct Engine<E> {
    rank: u32,
    topology: Arc<Topology>,
    pub(crate) table: Table,
    pub(crate) executor: E,
    pub(crate) stats: Stats,
    scratch: Listed,
    memories: Memories,
    call: Call,
    tags: Tags,
    window: Window,
    schedule: Option<Schedule>,
    /// The pass that is being admitted, how much of it has been, and the number of the next.
    steps: Vec<Step>,
    admitted: usize,
    next_pass: u64,
    /// The call's number of tasks, if they all fit the window at once and so stay in its slots.
    resident: Option<usize>,
    /// A call whose input and output together are this large cannot stay in its share of the cache.
    streaming_bytes: u64,
}

// SAFETY: the pointers in the call and in the window are used only while that call borrows their
// memory.
unsafe impl<E: Send> Send for Engine<E> {}

impl<E: Executor> Engine<E> {
    pub(crate) fn new(
        rank: u32,
        (topology, table): (Arc<Topology>, Table),
        executor: E,
        mesh: &Mesh,
    ) -> ringspan_proto::Result<Self> {
        let scratch = Region::alloc(to_usize(SCRATCH_BYTES), mesh.shares_memory())?;
        let mut memories = Memories::default();
        mesh.resolve(&mut memories.scratch, scratch.start(), SCRATCH_BYTES);
        Ok(Engine {
            rank,
            topology,
            table,
            executor,
            stats: Stats::default(),
            scratch,
            memories,
            call: Call::none(),
            tags: Tags::default(),
            window: Window::new(),
            schedule: None,
            steps: Vec::new(),
            admitted: 0,
            next_pass: 0,
            resident: None,
            streaming_bytes: kernel::cache_bytes() / 2,
        })
    }

    pub(crate) fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// Forgets all calls so far.
    pub(crate) fn reset(&mut self) {
        (self.schedule, self.stats) = Default::default();
    }

    pub(crate) fn algorithm(&self) -> Option<Algorithm> {
        self.schedule.as_ref().map(Schedule::algorithm)
    }

    /// Starts a call, when the last is done, and says whether it can be repeated.
    ///
    /// # Safety
    ///
    /// The call's input must stay readable and its output writable, and both otherwise unused, until
    /// a sweep is `Done` or the mesh is aborted.
    pub(crate) unsafe fn start(
        &mut self,
        call: Call,
        tags: Tags,
        mesh: &mut Mesh,
    ) -> Result<bool, Box<Fault>> {
        self.schedule =
            Some(self.table.schedule(self.rank, &call.digest, call.shape, call.layout()));
        self.window.capacity = self.schedule.as_ref().map_or(0, Schedule::steps_at_once);
        (self.call, self.tags, self.resident) = (call, tags, None);
        self.steps.clear();
        (self.admitted, self.next_pass) = (0, 0);
        self.resolve(mesh);
        self.admit(mesh)?;
        self.resident = (!self.window.is_full()).then_some(self.window.len());
        Ok(self.resident.is_some())
    }

    /// Starts the last call again under a new number, without planning it.
    ///
    /// # Safety
    ///
    /// As for `start`, which must have said that it can be repeated.
    #[inline]
    pub(crate) unsafe fn repeat(&mut self, seq: u64, mesh: &Mesh) {
        self.resolve(mesh);
        self.window.rewind(self.resident.unwrap_or(0), seq);
    }

    /// The same addresses may be another region by now, or none.
    #[inline]
    fn resolve(&mut self, mesh: &Mesh) {
        let Call { input, output, .. } = &self.call;
        mesh.resolve(&mut self.memories.input, input.start, input.bytes);
        mesh.resolve(&mut self.memories.output, output.start, output.bytes);
    }

    /// Lets go of the caller's regions.
    #[inline]
    pub(crate) fn finish(&mut self) {
        self.memories.input.clear();
        self.memories.output.clear();
    }

    /// Fills the window from the schedule.
    fn admit(&mut self, mesh: &mut Mesh) -> Result<(), Box<Fault>> {
        let (Some(schedule), call) = (&self.schedule, &self.call) else { return Ok(()) };
        let scratch = Span { start: self.scratch.start(), bytes: SCRATCH_BYTES };
        let streaming = call.input.bytes + call.output.bytes >= self.streaming_bytes;
        let frame = Frame { call, tags: &self.tags, scratch, streaming };
        while !self.window.is_full() {
            if let Some(&step) = self.steps.get(self.admitted) {
                self.admitted += 1;
                if let Some(task) = frame.bind(step, mesh)? {
                    self.window.admit(task);
                }
            } else if self.next_pass < schedule.passes() {
                self.steps.clear();
                schedule.pass(&self.topology, call.layout(), self.next_pass, &mut self.steps);
                (self.admitted, self.next_pass) = (0, self.next_pass + 1);
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Does all that can be done without waiting.
    #[inline]
    pub(crate) fn sweep(&mut self, mesh: &mut Mesh) -> Result<Progress, Box<Fault>> {
        let (live, mut moved) =
            (self.window.live, mesh.progress().map_err(|error| Fault::new(None, None, error))?);
        // Pooled slots go to the steps in order, or a later step could starve an earlier one.
        let mut may_grant = true;
        // Staging keeps pace with local work, so that a source that both read is fetched only once.
        let staging_ends = self.stats.staged_bytes + LOCAL_BYTES;
        let mut local = None;
        for nth in 0..self.window.len() {
            let slot = self.window.slot(nth);
            let task = &self.window.tasks[slot];
            let outcome = match task.kind {
                Kind::Send(_) if self.stats.staged_bytes >= staging_ends => Ok(false),
                Kind::Send(channel) => self.send(slot, channel, mesh),
                Kind::Recv(channel) => self.recv(slot, channel, mesh, &mut may_grant),
                Kind::Local => {
                    local = local.or_else(|| Some((slot, self.window.limit(task, task.done)?)));
                    Ok(false)
                }
            };
            let task = &self.window.tasks[slot];
            moved |= outcome.map_err(|error| Fault::new(Some(task.peer), Some(task.tag), error))?;
            if self.executor.is_busy() {
                local = None;
                break;
            }
        }
        // Local work comes last, so that the links are busy meanwhile.
        if let Some((slot, limit)) = local {
            self.local(slot, limit);
            moved = true;
        }
        mesh.flush();
        if self.window.live != live {
            self.window.compact();
            if self.resident.is_none() {
                self.admit(mesh)?;
            }
        }
        Ok(match self.window.live {
            0 => Progress::Done,
            _ if moved => Progress::Moved,
            _ => Progress::Idle,
        })
    }

    #[inline]
    fn send(
        &mut self,
        slot: usize,
        channel: Channel,
        mesh: &mut Mesh,
    ) -> ringspan_proto::Result<bool> {
        let task = &self.window.tasks[slot];
        let (bytes, mut moved) = (task.bytes(), false);
        if task.issued < bytes || bytes == 0 {
            let is_issued = |ahead: &Task| ahead.elems > 0 && ahead.issued == ahead.bytes();
            if self.window.ahead_of(task).is_none_or(is_issued)
                && let Some(ready) = self.window.limit(task, task.issued)
            {
                let transfer = self.memories.transfer(task, task.from);
                let stager = &mut Stager(&mut self.executor, &mut self.stats);
                // SAFETY: the source lies in its buffer, earlier steps have finished writing it up
                // to `ready`, and later ones leave it alone until `done` has passed it.
                let sent = unsafe { mesh.send(channel, &transfer, task.issued, ready, stager)? };
                if let Some(sent) = sent {
                    let task = &mut self.window.tasks[slot];
                    (task.issued, task.position, moved) =
                        (task.issued + sent.bytes, sent.position, true);
                    self.stats.sent_bytes += sent.bytes;
                }
            }
        }
        let task = &mut self.window.tasks[slot];
        if task.done < task.issued {
            let in_use = task.position.wrapping_sub(mesh.released(channel)?).cast_signed();
            let done = task.issued.saturating_sub(in_use.max(0).cast_unsigned());
            moved |= std::mem::replace(&mut task.done, done) != done;
        }
        self.window.live &= !(u32::from(moved && task.done == bytes) << slot);
        Ok(moved)
    }

    #[inline]
    fn recv(
        &mut self,
        slot: usize,
        channel: Channel,
        mesh: &mut Mesh,
        may_grant: &mut bool,
    ) -> ringspan_proto::Result<bool> {
        let task = &self.window.tasks[slot];
        let (bytes, mut moved) = (task.bytes(), false);
        if *may_grant && channel.needs_grants(bytes) && task.issued < bytes {
            let writable = self.window.limit(task, task.issued).unwrap_or(0);
            // SAFETY: the destination lies in its buffer, earlier steps are finished with it up to
            // `writable`, and later ones leave it alone until `done` has passed it.
            let granted = unsafe {
                mesh.grant(
                    channel,
                    &self.memories.transfer(task, task.into),
                    task.issued,
                    writable,
                )?
            };
            self.window.tasks[slot].issued += granted;
            (*may_grant, moved) = (self.window.tasks[slot].issued == bytes, granted > 0);
        }
        let task = &self.window.tasks[slot];
        let is_next = self.window.ahead_of(task).is_none();
        let Some(writable) = is_next.then(|| self.window.limit(task, task.done)).flatten() else {
            return Ok(moved);
        };
        let (mut done, mut finished) = (task.done, false);
        let transfer: Transfer<'_> = self.memories.transfer(task, task.into);
        for _ in 0..CHUNKS_PER_SWEEP {
            // SAFETY: as for the grant above.
            let Some(arrival) = (unsafe { mesh.recv(channel, &transfer, done, writable)? }) else {
                break;
            };
            *match (arrival.data, task.computes) {
                (None, _) => &mut self.stats.placed_bytes,
                (_, false) => &mut self.stats.copied_bytes,
                (_, true) => &mut self.stats.reduced_bytes,
            } += arrival.bytes;
            if let Some(data) = arrival.data {
                // SAFETY: the link holds the chunk until the release below, and it ends by
                // `writable`, up to which earlier steps are finished with the task's memory.
                unsafe { process(&mut self.executor, &self.call, task, data, done, arrival.bytes) };
            }
            mesh.release(channel, &transfer)?;
            (done, moved) = (done + arrival.bytes, true);
            finished = done == bytes;
            if done == writable || self.executor.is_busy() {
                break;
            }
        }
        self.window.tasks[slot].done = done;
        self.window.live &= !(u32::from(finished) << slot);
        Ok(moved)
    }

    fn local(&mut self, slot: usize, limit: u64) {
        let task = &mut self.window.tasks[slot];
        let bytes = LOCAL_BYTES.min(limit - task.done);
        if let Some(from) = task.from {
            let source = from.at(task.done >> task.shift);
            // SAFETY: the ranges lie in their buffers, and earlier steps are finished with them up
            // to `limit`.
            unsafe { process(&mut self.executor, &self.call, task, source, task.done, bytes) };
        }
        self.stats.local_bytes += bytes;
        task.done += bytes;
        self.window.live &= !(u32::from(task.done == task.bytes()) << slot);
    }

    /// The peers without which no progress is possible: those of steps that nothing here holds back.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = (u32, Channel)> {
        (0..self.window.len()).filter_map(|nth| {
            let task = &self.window.tasks[self.window.slot(nth)];
            let is_free = (task.after | task.behind) & self.window.live == 0;
            match task.kind {
                Kind::Send(channel) | Kind::Recv(channel) if is_free => Some((task.peer, channel)),
                _ => None,
            }
        })
    }
}

/// Stores `bytes` from `source` as the part of a task's result that starts at byte `offset`.
///
/// # Safety
///
/// The source must be readable, and that part of the task's memory free for it to use.
#[inline]
unsafe fn process(
    executor: &mut impl Executor,
    call: &Call,
    task: &Task,
    source: *const u8,
    offset: u64,
    bytes: u64,
) {
    let Some(into) = task.into else { return };
    // A result that replaces one of its operands is in the cache already.
    let streaming = task.streaming && task.with.is_none_or(|with| with.start != into.start);
    let (first, elems) = (offset >> task.shift, to_usize(bytes >> task.shift));
    // SAFETY: the caller's promise is passed on.
    unsafe {
        match call.reduction.as_ref().filter(|_| task.computes) {
            Some(reduction) => {
                let with = task.with.map(|with| with.source(first));
                executor.reduce(
                    reduction,
                    into.typed(first),
                    (source, task.form),
                    with,
                    elems,
                    streaming,
                );
            }
            None => {
                let to = into.start.wrapping_add(to_usize(offset));
                executor.copy(to, source, to_usize(bytes), streaming);
            }
        }
    }
}
