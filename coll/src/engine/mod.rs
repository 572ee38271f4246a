//! Runs any schedule, over any channels and on any backend.
//!
//! The engine keeps the oldest unfinished steps in a window and sweeps over them, oldest first,
//! giving each what it can do without waiting. A step follows the ones whose memory it shares byte
//! by byte. So a chunk is sent on as soon as it has been reduced, and one phase of an algorithm
//! starts before the last has ended.
//!
//! It sees two interfaces. A [channel](ringspan_proto::transport::Channel) moves bytes to and from a
//! peer, and a [`Backend`] copies and reduces them.

mod agreement;
mod backend;
mod bind;
mod counts;
mod fault;
mod feed;
mod preamble;
mod shared_copy;
mod short;
mod sweep;
mod task;
mod trace;
mod window;

use std::sync::Arc;
use std::time::Duration;

use agreement::Agreement;
#[allow(unused_imports, reason = "some are needed only by optional backends")]
pub(crate) use backend::{
    Backend, Backends, Manner, Memories, Opener, Outgoing, Part, Refusal, Typed, Work,
};
use bind::Binder;
pub(crate) use bind::Tags;
pub(crate) use fault::Fault;
use feed::Feed;
use preamble::Preamble;
use ringspan_proto::transport::{ChannelId, Transports};
pub(crate) use shared_copy::SHARED_COPY_ROOM_BYTES;
use short::ShortCall;
use sweep::Sweep;
use task::{Kind, Task};
pub(crate) use window::WINDOW_TASKS;
use window::{Mask, Window};

use crate::call::{Call, Span, Stats};
use crate::schedule::{Algorithm, SCRATCH_BYTES, Schedule, Table, Topology};

/// What a sweep has achieved.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Progress {
    Idle,
    Moved,
    Done,
}

/// A step that waits for a peer.
pub(crate) struct Blocked {
    pub(crate) channel: ChannelId,
    pub(crate) is_send: bool,
}

pub(crate) struct Engine {
    rank: u32,
    table: Table,
    /// `None` if no call of the group can be on devices everywhere.
    agreement: Option<Box<Agreement>>,
    preamble: Option<Box<Preamble>>,
    backends: Backends,
    stats: Stats,
    /// The current or last call, the index of its backend, and how that works on it.
    call: Call,
    tags: Tags,
    backend: usize,
    manner: Manner,
    memories: Memories,
    /// Its schedule is one of those for devices.
    is_on_devices: bool,
    feed: Feed,
    window: Window,
    /// The mask of the call's tasks, if they all fit the window at once and so stay in it.
    resident: Option<Mask>,
    /// It is resident, and `short` runs it. The window then only says which tasks are unfinished.
    is_short: bool,
    short: ShortCall,
    /// The call has had no sweep yet.
    is_fresh: bool,
    parts: Vec<Part>,
}

// SAFETY: the pointers in the call and in the window are used only while that call borrows their
// memory. Those to scratch lead into a backend that the engine owns.
unsafe impl Send for Engine {}

impl Engine {
    /// `may_use_devices` must be the same on all ranks.
    pub(crate) fn new(
        rank: u32,
        table: Table,
        backends: Backends,
        may_use_devices: bool,
    ) -> Engine {
        let scratch = Span { start: std::ptr::null_mut(), bytes: 0 };
        Engine {
            rank,
            agreement: may_use_devices.then(|| Agreement::new(&table)),
            table,
            preamble: None,
            backends,
            stats: Stats::default(),
            call: Call::none(),
            tags: Tags::default(),
            backend: 0,
            manner: Manner {
                scratch,
                borrows_scratch: false,
                is_queued: false,
                is_staged: false,
                local_bytes: 0,
            },
            memories: Memories::default(),
            is_on_devices: false,
            feed: Feed::default(),
            window: Window::new(),
            resident: None,
            is_short: false,
            short: ShortCall::default(),
            is_fresh: false,
            parts: Vec::new(),
        }
    }

    pub(crate) fn topology(&self) -> &Arc<Topology> {
        self.table.topology()
    }

    /// A call that was planned before a change to the table must not be repeated after it.
    pub(crate) fn table_mut(&mut self) -> &mut Table {
        self.agreement.iter_mut().for_each(|agreement| agreement.forget_table());
        &mut self.table
    }

    /// Lists each collective's algorithms, and then those for calls on devices if there may be any.
    pub(crate) fn describe_algorithms(&self) -> String {
        match self.agreement {
            None => self.table.to_string(),
            Some(_) => format!(
                "{}\nwith device memory on all ranks:\n{}",
                self.table,
                self.table.on_devices()
            ),
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        self.stats
    }

    /// That of the current or last call.
    pub(crate) fn algorithm(&self) -> Option<Algorithm> {
        self.feed.schedule().map(Schedule::algorithm)
    }

    /// The device that calls have used, if any has.
    pub(crate) fn describe_device(&self, transports: &Transports) -> Option<String> {
        self.backends.open.iter().find_map(|backend| backend.describe_device(transports))
    }

    /// Forgets all calls so far.
    pub(crate) fn reset(&mut self) {
        self.feed = Feed::default();
        self.stats = Stats::default();
    }

    /// Finds the backend for the next call, and has it check the call's memory. After a refusal, the
    /// last call can still be repeated.
    ///
    /// # Safety
    ///
    /// As for [`Backend::begin_call`].
    pub(crate) unsafe fn prepare(
        &mut self,
        call: &Call,
        timeout: Duration,
        transports: &mut Transports,
    ) -> Result<(), Refusal> {
        let index = self.backends.find(call, timeout, transports)?;
        let backend = &mut self.backends.open[index];
        // SAFETY: the caller's promise is passed on.
        self.manner = unsafe { backend.begin_call(call, timeout, &mut self.memories, transports)? };
        self.backend = index;
        Ok(())
    }

    /// Starts the call that has been prepared, and says whether it can be repeated.
    ///
    /// # Safety
    ///
    /// The call's input must stay readable and its output writable, and both otherwise unused, until
    /// a sweep is `Done` or the call is aborted.
    pub(crate) unsafe fn start(
        &mut self,
        call: Call,
        tags: Tags,
        transports: &mut Transports,
    ) -> Result<bool, Box<Fault>> {
        self.call = call;
        self.tags = tags;
        self.is_on_devices = false;
        self.stats.calls += 1;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.allow_registration(transports) };
        if self.agreement.is_some() && Agreement::is_needed_for(&self.call) {
            return self.propose(transports).map(|()| false);
        }
        let schedule = self.schedule();
        if schedule.needs_offsets_of_node() {
            return self.compare_counts(transports).map(|()| false);
        }
        self.run(schedule, transports)?;
        let is_repeatable = self.resident.is_some() && !self.manner.is_queued;
        let tasks = &self.window.tasks[..self.window.len()];
        let keeps_scratch = self.manner.borrows_scratch && tasks.iter().any(Task::uses_scratch);
        if is_repeatable && !keeps_scratch && tasks.iter().all(ShortCall::suits) {
            self.short.prepare(tasks, self.call.reduction);
            // Eager messages are copied, and so need no region.
            self.finish(false, transports);
            self.is_short = true;
        }
        Ok(is_repeatable)
    }

    /// That of the current call, from the table for hosts.
    fn schedule(&self) -> Schedule {
        self.table.schedule(self.rank, &self.call.signature, self.call.shape, self.call.layout())
    }

    fn run(&mut self, schedule: Schedule, transports: &mut Transports) -> Result<(), Box<Fault>> {
        self.feed.start(schedule, self.manner.scratch);
        self.begin_steps(transports)
    }

    /// Fills an empty window from a feed that has just been started.
    fn begin_steps(&mut self, transports: &mut Transports) -> Result<(), Box<Fault>> {
        self.window.clear();
        self.window.capacity = self.feed.schedule().map_or(WINDOW_TASKS, Schedule::steps_at_once);
        self.resident = None;
        self.is_short = false;
        self.is_fresh = true;
        self.resident = self.fill_window(transports)?.then_some(self.window.live);
        Ok(())
    }

    /// Whether the last call, which `start` must have said can be repeated, can be just now. `repeat` must then follow.
    #[inline]
    pub(crate) fn can_repeat(&mut self) -> bool {
        self.is_short
            || !self.manner.borrows_scratch
            || self.backends.open[self.backend].resume_call()
    }

    /// Starts the last call again under a new number, without planning it.
    ///
    /// # Safety
    ///
    /// As for `start`, which must have said that it can be repeated. `buffers` are the new call's own
    /// pointers to the same memory.
    #[inline]
    pub(crate) unsafe fn repeat(
        &mut self,
        seq: u64,
        buffers: [*mut u8; 2],
        transports: &mut Transports,
    ) {
        buffers.into_iter().for_each(|buffer| _ = buffer.expose_provenance());
        self.stats.calls += 1;
        self.window.live = self.resident.unwrap_or(0);
        if self.is_short {
            self.short.renumber(seq);
        } else {
            // The same addresses may be another region by now.
            self.memories.resolve(&self.call, transports);
            // SAFETY: the caller's promise is passed on.
            unsafe { self.allow_registration(transports) };
            self.is_fresh = true;
            self.window.rewind(seq);
        }
    }

    /// Lets the transports use the call's arrays in place until `finish`, if they are host memory.
    ///
    /// # Safety
    ///
    /// As for `start`.
    #[inline]
    unsafe fn allow_registration(&self, transports: &mut Transports) {
        if !self.manner.is_queued {
            // SAFETY: a backend that works at once uses host memory, which the call borrows.
            unsafe {
                transports.begin_call(self.call.input.addresses(), self.call.output.addresses())
            };
        }
    }

    /// Ends the call at once. Afterwards nothing uses its memory, and the transports carry no more.
    pub(crate) fn abort(&mut self, transports: &mut Transports) {
        // A preamble's memory must outlive the transfers.
        let _preamble = self.end_preamble();
        transports.abort(&[&self.memories.input, &self.memories.output]);
        self.finish(true, transports);
    }

    /// Lets go of the memory of a call that has ended.
    fn finish(&mut self, has_failed: bool, transports: &mut Transports) {
        self.stats.registered_bytes += transports.end_call();
        if self.manner.is_queued {
            self.memories.scratch.clear();
            self.backends.open[self.backend].end_call(has_failed);
        }
        // A preamble runs there, whatever the call's memory.
        self.backends.open[preamble::HOST].end_call(has_failed);
        self.memories.input.clear();
        self.memories.output.clear();
    }

    /// Says whether the last step has been admitted.
    fn fill_window(&mut self, transports: &mut Transports) -> Result<bool, Box<Fault>> {
        let Engine { call, tags, manner, feed, agreement, .. } = self;
        let scratch_bytes = feed.schedule().map_or(SCRATCH_BYTES, Schedule::scratch_bytes);
        let binder = Binder { call, tags, scratch: manner.scratch, scratch_bytes };
        let table = agreement.as_ref().filter(|_| self.is_on_devices).and_then(|it| it.table());
        let topology = table.unwrap_or(&self.table).topology();
        feed.fill(&mut self.window, &binder, topology, &self.memories, transports)
    }

    /// Does all that can be done without waiting.
    #[inline(always)]
    pub(crate) fn sweep(&mut self, transports: &mut Transports) -> Result<Progress, Box<Fault>> {
        if !self.is_short {
            return self.sweep_any(transports);
        }
        let backend = &mut *self.backends.open[self.backend];
        let has_moved =
            self.short.sweep(&mut self.window.live, transports, backend, &mut self.stats)?;
        Ok(self.progress(has_moved))
    }

    #[inline(never)]
    fn sweep_any(&mut self, transports: &mut Transports) -> Result<Progress, Box<Fault>> {
        let live = self.window.live;
        // A call's first messages leave before it polls for anything.
        let has_news =
            std::mem::take(&mut self.is_fresh) || transports.progress().map_err(Fault::local)?;
        let sweep = Sweep {
            window: &mut self.window,
            memories: &self.memories,
            reduction: self.call.reduction,
            stats: &mut self.stats,
            backend: &mut *self.backends.open[self.backend],
            manner: &self.manner,
            transports,
            is_traced: trace::is_wanted(),
            parts: &mut self.parts,
        };
        let has_moved = sweep.run()?;
        if self.window.live != live {
            self.window.compact();
            if self.resident.is_none() {
                self.fill_window(transports)?;
            }
        }
        if self.window.live == 0 {
            if self.preamble.is_some() {
                return self.proceed(transports).map(|()| Progress::Moved);
            }
            self.finish(false, transports);
        }
        Ok(self.progress(has_moved || has_news))
    }

    #[inline]
    fn progress(&self, has_moved: bool) -> Progress {
        match self.window.live {
            0 => Progress::Done,
            _ if has_moved => Progress::Moved,
            _ => Progress::Idle,
        }
    }

    /// Whether the call waits for its backend, which will not wake the rank.
    pub(crate) fn awaits_backend(&self) -> bool {
        self.backends.open[self.backend].is_working()
    }

    /// The channels without which no progress is possible: those of steps that nothing here holds back.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = Blocked> {
        let count = if self.awaits_backend() { 0 } else { self.window.len() };
        (0..count).filter_map(|age| {
            let (id, live) = (self.window.id(age), self.window.live);
            let task = &self.window.tasks[id];
            // A short call leaves finished tasks in the order.
            let is_free = live >> id & 1 == 1 && (task.after | task.behind) & live == 0;
            let channel = *task.kind.channel().filter(|_| is_free)?;
            Some(Blocked { channel, is_send: matches!(task.kind, Kind::Send(_)) })
        })
    }
}
