//! Calls on GPU memory: the same schedules, engine and links, with a GPU doing the work.
//!
//! Copies and reductions are queued on one stream of our own, and the engine goes on sweeping while
//! they run. Nothing waits for the whole device, and nothing spins on it. The order is:
//!
//! 1. Nothing touches the call's memory until the work on the caller's streams has finished.
//! 2. What a NIC has written is flushed before it is read, or counts as received.
//! 3. A result counts only once its work has finished, so NICs, peers and every stream then see it.
//! 4. If a call fails and its work does not finish, the caller's streams are made to wait for it.

mod buffer;
mod memory;
mod reduction;
mod routes;
mod slice;
mod staging;
mod worker;
mod workspace;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub use buffer::DeviceBuffer;
use ringspan_gdr::{Device, Origin, Queue, Reduction, Ticket};
use ringspan_proto::Mesh;
pub use slice::{DeviceSlice, DeviceSliceMut};

use self::staging::Staging;
use self::worker::Pending;
use self::workspace::Workspace;
use crate::call::{Call, Seat, Span};
use crate::engine::{Memories, Refusal};
use crate::{Config, Error, Result};

/// The longest that a failing call waits for its own work, which takes milliseconds on a GPU that
/// runs. A shorter timeout shortens this wait too.
const QUIESCE_TIME: Duration = Duration::from_secs(10);

/// Memory outlives changes of the timeout, so a wait to allocate, map or free it is never longer.
const DRIVER_TIME: Duration = Duration::from_secs(600);

/// A communicator's GPU, from its first call on one.
pub(crate) struct Gpu {
    device: Device,
    queue: Queue,
    workspace: Workspace,
    staging: Staging,
    reduction: Option<Reduction>,
    call: CurrentCall,
    /// Stands for the work on the caller's streams, until that has finished.
    gate: Option<Ticket>,
    /// The last work that was queued, until a sweep has begun with it finished.
    last: Option<Ticket>,
    pending: VecDeque<Pending>,
    /// No completion has been taken in since the last flush.
    is_flushed: bool,
}

/// What [`Gpu::quiesce`] must know of the call that it ends.
#[derive(Default)]
struct CurrentCall {
    /// The caller's streams, each once.
    streams: [Option<usize>; 2],
    /// The addresses of the input and the output.
    arrays: [u64; 2],
    quiesce_time: Duration,
}

/// What a communicator's settings say of GPUs.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) timeout: Duration,
    pub(crate) direct: bool,
}

fn failed(error: ringspan_gdr::Error) -> ringspan_proto::Error {
    ringspan_proto::Error::Gpu(error.to_string())
}

fn address(pointer: *const u8) -> u64 {
    pointer.addr() as u64
}

fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(ringspan_proto::limits::to_usize(address))
}

impl From<ringspan_gdr::Error> for Refusal {
    fn from(error: ringspan_gdr::Error) -> Refusal {
        match error {
            ringspan_gdr::Error::Invalid(reason) => Refusal::Argument(reason),
            error => Refusal::Fault(failed(error)),
        }
    }
}

/// The PCI address of the GPU that a rank's NICs should be near: the one named, or this thread's.
pub(crate) fn pci_address(config: &Config) -> Result<Option<String>> {
    let Some(gpu) = config.gpu else {
        let current = Device::current().and_then(|it| open(it as usize, config.timeout).ok());
        return Ok(current.map(|device| device.pci_address().to_owned()));
    };
    let device = open(gpu, config.timeout)
        .map_err(|why| crate::config::setting("RINGSPAN_GPU", gpu, why))?;
    Ok(Some(device.pci_address().to_owned()))
}

fn open(gpu: usize, timeout: Duration) -> Result<Device> {
    let ordinal =
        u32::try_from(gpu).map_err(|_| Error::system(format!("there is no GPU {gpu}")))?;
    Device::open(ordinal, timeout.min(DRIVER_TIME)).map_err(Error::system)
}

impl Gpu {
    /// Checks a call's memory, fills in what the links know of it, and orders it after its streams.
    ///
    /// # Safety
    ///
    /// The call's streams must be live ones of the GPU that holds its memory.
    pub(crate) unsafe fn prepare(
        gpu: &mut Option<Box<Gpu>>,
        (call, seat): (&Call, Seat),
        settings: Settings,
        memories: &mut Memories,
        mesh: &mut Mesh,
    ) -> std::result::Result<(), Refusal> {
        let gpu = match gpu {
            Some(gpu) => gpu,
            None => {
                let span = if call.input.bytes > 0 { call.input } else { call.output };
                let ordinal =
                    Device::holding(address(span.start))?.ok_or_else(|| not_on_a_gpu(span))?;
                gpu.insert(Box::new(Gpu::new(
                    Device::open(ordinal, settings.timeout.min(DRIVER_TIME))?,
                    settings,
                    mesh,
                )?))
            }
        };
        let resolve = |span: Span| {
            let allocation = if span.bytes > 0 { gpu.locate(span)? } else { 0 };
            Ok::<_, Refusal>(mesh.resolve_gpu(span.start, span.bytes, allocation, gpu.is_direct()))
        };
        let resolved = (resolve(call.input)?, resolve(call.output)?);
        gpu.reduction = call.reduction.and_then(|_| reduction::of(call, seat));
        let [input, output] = call.streams;
        gpu.call = CurrentCall {
            streams: [input, output.filter(|_| output != input)],
            arrays: [address(call.input.start), address(call.output.start)],
            quiesce_time: settings.timeout.min(QUIESCE_TIME),
        };
        let mut gate = None;
        for stream in gpu.call.streams.into_iter().flatten() {
            // SAFETY: the caller vouches for the stream.
            gate = Some(unsafe { gpu.queue.after(std::ptr::with_exposed_provenance_mut(stream))? });
        }
        (gpu.gate, (memories.input, memories.output)) = (gate, resolved);
        memories.scratch = gpu.workspace.memory.clone();
        Ok(())
    }

    fn new(device: Device, settings: Settings, mesh: &mut Mesh) -> ringspan_gdr::Result<Gpu> {
        let (queue, workspace) = (device.queue()?, Workspace::new(&device, settings.direct, mesh)?);
        let (staging, pending) =
            (Staging::new(&workspace), VecDeque::with_capacity(worker::MOST_PENDING));
        let (reduction, gate, last) = Default::default();
        let gpu = Gpu {
            device,
            queue,
            workspace,
            staging,
            reduction,
            call: CurrentCall::default(),
            gate,
            last,
            pending,
            is_flushed: false,
        };
        tracing::debug!("{}", gpu.describe(mesh));
        Ok(gpu)
    }

    /// The number of the allocation that holds a range.
    fn locate(&self, span: Span) -> std::result::Result<u64, Refusal> {
        let (start, bytes, ours) = (address(span.start), span.bytes, self.device.ordinal());
        let found = self.device.locate(start)?.ok_or_else(|| not_on_a_gpu(span))?;
        // Managed memory belongs to no one GPU, and the range of mapped memory is only reserved.
        if found.device != ours && found.origin != Origin::Managed {
            return Err(Refusal::Argument(format!(
                "the memory is on GPU {}, but this communicator works on GPU {ours}; make one for each",
                found.device
            )));
        }
        let is_whole = match found.origin {
            Origin::Other => self.device.locate(start.saturating_add(bytes - 1))?.is_some(),
            _ => found.contains(start, bytes),
        };
        if !is_whole {
            return Err(Refusal::Argument(format!(
                "{bytes} bytes at {start:#x} reach past their allocation of {} bytes at {:#x}",
                found.bytes, found.base
            )));
        }
        Ok(found.buffer_id)
    }

    /// Whether NICs reach the GPU's memory.
    fn is_direct(&self) -> bool {
        self.workspace.routes.scope().is_some()
    }

    pub(crate) fn scratch(&self) -> *mut u8 {
        pointer(self.workspace.scratch())
    }

    /// Whether the call waits for the GPU, which will not wake it.
    pub(crate) fn is_working(&self) -> bool {
        self.gate.is_some() || self.last.is_some()
    }

    /// The GPU, and how each kind of link reaches it.
    pub(crate) fn describe(&self, mesh: &Mesh) -> String {
        format!("{:?}{}", self.device, self.workspace.routes.describe(mesh))
    }

    /// Lets the work of a call end, if it has failed, before the caller gets its buffers back. Work
    /// that does not end in time is abandoned.
    pub(crate) fn quiesce(&mut self) {
        let start = Instant::now();
        // An error means that the context is lost, and then no work runs any more.
        while self.last.is_some_and(|last| self.queue.poll(last).is_ok_and(|is_done| !is_done)) {
            if start.elapsed() > self.call.quiesce_time {
                self.abandon();
                break;
            }
            std::thread::sleep(Duration::from_micros(50));
        }
        self.pending.clear();
        (self.gate, self.last) = (None, None);
    }

    /// Leaves the call's unfinished work to run late. The caller's streams wait for it, and all
    /// memory of ours that it uses stays allocated until it has ended.
    #[cold]
    fn abandon(&mut self) {
        let streams = self.call.streams.into_iter().flatten();
        let streams = Vec::from_iter(streams.map(std::ptr::with_exposed_provenance_mut));
        let addresses = Vec::from_iter(self.workspace.addresses().chain(self.call.arrays));
        // These hold the mappings of the neighbours' memory that the work reads.
        let chunks = Vec::from_iter(self.pending.drain(..));
        // SAFETY: work is unfinished only during a call, and so the call's streams are still live.
        match unsafe { self.queue.abandon(&streams, &addresses, chunks) } {
            Ok(()) => tracing::warn!(
                "{:?} has not finished the work of a failed call, so the call's streams wait for it",
                self.device
            ),
            Err(error) => tracing::error!(
                "{:?} has not finished the work of a failed call; synchronise the device before \
                 using the call's memory again, since {error}",
                self.device
            ),
        }
    }
}

fn not_on_a_gpu(span: Span) -> Refusal {
    Refusal::Argument(format!("the {} bytes at {:?} are not GPU memory", span.bytes, span.start))
}
