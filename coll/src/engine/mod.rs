//! Runs any schedule over any links.
//!
//! The engine keeps the oldest unfinished steps in a window and sweeps over them, oldest first,
//! giving each what it can do without waiting. A step follows the ones whose memory it shares byte
//! by byte, so a chunk is sent on as soon as it has been reduced, and one phase of an algorithm
//! starts before the last has ended.

mod contention;
mod executor;
mod frame;
mod gpu;
mod pairing;
mod short;
mod stage;
mod sweep;
mod task;
mod trace;
mod window;
mod worker;

use std::sync::Arc;

use contention::Trials;
pub use executor::Stats;
pub(crate) use executor::{Cpu, Executor, Stager, Typed};
use frame::Frame;
pub(crate) use frame::Memories;
pub(crate) use frame::Tags;
pub(crate) use gpu::{OnGpu, Refusal};
use ringspan_proto::limits::to_usize;
use ringspan_proto::memory::{Listed, Region};
use ringspan_proto::{Channel, Mesh, Tag, host_cpus};
use stage::Stage;
use sweep::Sweep;
use task::Kind;
use window::Window;
#[cfg(feature = "cuda")]
pub(crate) use {
    window::SLOTS,
    worker::{Outgoing, Work, Worker},
};

use crate::call::{Call, Span};
use crate::kernel;
use crate::schedule::{Algorithm, SCRATCH_BYTES, Schedule, Step, Table, Topology};

/// What a sweep achieved.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Progress {
    Idle,
    Moved,
    Done,
}

/// A step that waits for a peer.
pub(crate) struct Blocked {
    pub(crate) peer: u32,
    pub(crate) channel: Channel,
    pub(crate) is_send: bool,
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
    /// Present on a node with enough ranks to use it.
    stage: Option<Stage>,
    memories: Memories,
    pub(crate) gpu: OnGpu,
    call: Call,
    tags: Tags,
    window: Window,
    trials: Trials,
    schedule: Option<Schedule>,
    /// The pass that is being admitted, how much of it has been, and the number of the next.
    steps: Vec<Step>,
    admitted: usize,
    next_pass: u64,
    /// The call's number of tasks, if they all fit the window at once and so stay in its slots.
    resident: Option<usize>,
    /// It is resident, and all its tasks are [short](short::is_short).
    is_short: bool,
    /// The call has had no sweep yet.
    is_fresh: bool,
    thresholds: kernel::Thresholds,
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
        let node_ranks = topology.ranks_of(topology.locate(rank).0).len();
        let bytes = SCRATCH_BYTES + Stage::bytes(node_ranks);
        let scratch = Region::alloc(to_usize(bytes), mesh.shares_memory())?;
        let stage = (bytes > SCRATCH_BYTES)
            .then(|| Stage::new(scratch.start().wrapping_add(to_usize(SCRATCH_BYTES))));
        let mut memories = Memories::default();
        mesh.resolve(&mut memories.scratch, scratch.start(), bytes);
        Ok(Engine {
            rank,
            topology,
            table,
            executor,
            stats: Stats::default(),
            scratch,
            stage,
            memories,
            gpu: OnGpu::default(),
            call: Call::none(),
            tags: Tags::default(),
            window: Window::new(),
            trials: Trials::new(),
            schedule: None,
            steps: Vec::new(),
            admitted: 0,
            next_pass: 0,
            resident: None,
            is_short: false,
            is_fresh: false,
            thresholds: kernel::Thresholds::new(node_ranks, host_cpus()),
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

    /// Starts a call, when the last is done, and says whether it can be repeated. One on a GPU
    /// must have been [prepared](OnGpu::prepare).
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
        (self.call, self.tags, self.resident, self.is_fresh) = (call, tags, None, true);
        (self.is_short, self.stats.calls) = (false, self.stats.calls + 1);
        self.steps.clear();
        self.stage.iter_mut().for_each(Stage::forget);
        (self.admitted, self.next_pass) = (0, 0);
        if !self.call.is_on_gpu() {
            self.resolve(mesh);
        }
        self.admit(mesh)?;
        self.resident = (!self.window.is_full()).then_some(self.window.len());
        self.is_short = !self.call.is_on_gpu()
            && self
                .resident
                .is_some_and(|count| self.window.tasks[..count].iter().all(short::is_short));
        Ok(self.resident.is_some() && !self.call.is_on_gpu())
    }

    /// Starts the last call again under a new number, without planning it.
    ///
    /// # Safety
    ///
    /// As for `start`, which must have said that it can be repeated. `buffers` are the new call's own
    /// pointers to the same memory.
    #[inline]
    pub(crate) unsafe fn repeat(&mut self, seq: u64, buffers: [*mut u8; 2], mesh: &Mesh) {
        buffers.into_iter().for_each(|buffer| _ = buffer.expose_provenance());
        // An eager message is copied, whatever memory it is in.
        if !self.is_short {
            self.resolve(mesh);
        }
        (self.is_fresh, self.stats.calls) = (true, self.stats.calls + 1);
        self.window.rewind(self.resident.unwrap_or(0), seq);
    }

    /// The same addresses may be another region by now, or none.
    #[inline]
    fn resolve(&mut self, mesh: &Mesh) {
        let Call { input, output, .. } = &self.call;
        mesh.resolve(&mut self.memories.input, input.start, input.bytes);
        mesh.resolve(&mut self.memories.output, output.start, output.bytes);
    }

    /// Stops the links, so that nothing but a GPU's own work still uses the call's memory.
    pub(crate) fn abort(&self, mesh: &mut Mesh) {
        let Memories { input, output, .. } =
            if self.call.is_on_gpu() { &self.gpu.memories } else { &self.memories };
        mesh.abort(&[input, output]);
    }

    /// Lets go of the caller's regions.
    #[inline]
    pub(crate) fn finish(&mut self) {
        if self.call.is_on_gpu() {
            self.gpu.finish();
        }
        self.memories.input.clear();
        self.memories.output.clear();
    }

    /// Fills the window from the schedule.
    fn admit(&mut self, mesh: &mut Mesh) -> Result<(), Box<Fault>> {
        let (Some(schedule), call) = (&self.schedule, &self.call) else { return Ok(()) };
        let start = if call.is_on_gpu() { self.gpu.scratch() } else { self.scratch.start() };
        let scratch = Span { start, bytes: SCRATCH_BYTES };
        let bytes = call.input.bytes + call.output.bytes;
        let (access, copies) =
            (self.thresholds.access(bytes), self.thresholds.copies_results(bytes));
        let frame = Frame { call, tags: &self.tags, scratch, access };
        let mut stage = self.stage.as_mut().filter(|_| !call.is_on_gpu());
        while !self.window.is_full() {
            if let steps @ [step, ..] = &self.steps[self.admitted..] {
                let mut task = frame.bind(*step, mesh)?;
                let both = stage.as_mut().zip(task.as_mut());
                let fill = both.and_then(|(stage, task)| stage.divert(task, steps, &self.memories));
                // After a copy to the stage, the step is bound again and finds that there.
                self.admitted += usize::from(fill.is_none());
                if let Some(mut task) = fill.or(task) {
                    if mesh.shares_memory() && !call.is_on_gpu() {
                        let (origin, copied) =
                            ((step, &*self.steps), copies.then_some(call.output));
                        task.sharing = contention::sharing(&task, origin, &self.memories, copied);
                    }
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
    #[inline(always)]
    pub(crate) fn sweep(&mut self, mesh: &mut Mesh) -> Result<Progress, Box<Fault>> {
        if !self.is_short || trace::is_wanted() {
            return self.sweep_any(mesh);
        }
        let Engine { window, trials, memories, stats, executor: worker, call, .. } = self;
        let reduction = call.reduction.as_ref();
        let moved =
            Sweep { window, trials, memories, reduction, stats, worker, mesh }.run_short()?;
        if moved {
            self.window.compact();
        }
        Ok(self.progress(moved))
    }

    #[inline(never)]
    fn sweep_any(&mut self, mesh: &mut Mesh) -> Result<Progress, Box<Fault>> {
        let live = self.window.live;
        // A call's first messages leave before it polls for anything.
        let polled = match std::mem::take(&mut self.is_fresh) {
            true => true,
            false => mesh.progress().map_err(|error| Fault::new(None, None, error))?,
        };
        let moved = if self.call.is_on_gpu() {
            self.sweep_gpu(mesh)?
        } else {
            let Engine { window, trials, memories, stats, executor: worker, call, .. } = self;
            Sweep {
                window,
                trials,
                memories,
                reduction: call.reduction.as_ref(),
                stats,
                worker,
                mesh,
            }
            .run()?
        };
        let Some(moved) = moved else { return Ok(Progress::Idle) };
        if self.window.live != live {
            self.window.compact();
            if self.resident.is_none() {
                self.admit(mesh)?;
            }
        }
        Ok(self.progress(moved || polled))
    }

    #[inline]
    fn progress(&self, moved: bool) -> Progress {
        match self.window.live {
            0 => Progress::Done,
            _ if moved => Progress::Moved,
            _ => Progress::Idle,
        }
    }

    /// The peers without which no progress is possible: those of steps that nothing here holds back.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = Blocked> {
        (0..if self.gpu.is_working() { 0 } else { self.window.len() }).filter_map(|nth| {
            let task = &self.window.tasks[self.window.slot(nth)];
            let is_free = (task.after | task.behind) & self.window.live == 0;
            match task.kind {
                Kind::Send(channel) | Kind::Recv(channel) if is_free => Some(Blocked {
                    peer: task.peer,
                    channel,
                    is_send: task.kind == Kind::Send(channel),
                }),
                _ => None,
            }
        })
    }
}
