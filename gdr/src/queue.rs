//! A stream of our own, with a ring of events that tells how far it has got.

mod abandon;

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::sys::{CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags};

use crate::driver::{Driver, call};
use crate::memory::size;
use crate::reduction::{self, BLOCK_THREADS, COPY_KERNEL, Job, JointJob, MAX_SOURCES, Move, Moves};
use crate::{Device, Error, Form, Reduction, Result};

/// A wait yields for this long, and then sleeps.
const YIELD_TIME: Duration = Duration::from_millis(2);
const SLEEP_TIME: Duration = Duration::from_micros(100);
/// The driver clamps this to its highest, so our short kernels do not wait behind a model's.
const PRIORITY: c_int = -100;

/// Stands for one piece of a queue's work, and all that came before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    queue: u64,
    number: u64,
}

/// Runs copies and reductions on a device, one after another, while the host goes on.
///
/// It waits for no other stream, not even the default one, unless [`Queue::after`] says so.
/// Dropping it neither waits for its work nor cancels it, so call [`Queue::abandon`] first if some
/// is unfinished. A call that fails may still have queued its work.
#[derive(Debug)]
pub struct Queue {
    device: Device,
    id: u64,
    stream: CUstream,
    /// Ticket `n` has event `n % events.len()`.
    events: Vec<CUevent>,
    issued: u64,
    /// Every ticket with a lower number is done.
    finished: u64,
}

// SAFETY: streams and events may be used from any thread, and each call sets the context.
unsafe impl Send for Queue {}

impl Device {
    /// Makes a queue.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    pub fn queue(&self) -> Result<Queue> {
        Queue::new(self, Queue::DEPTH)
    }
}

impl Queue {
    /// With this many tickets unfinished, the next piece of work first waits for the oldest. The
    /// driver's own queue, which would block without a deadline, is thus kept short.
    pub const DEPTH: usize = 128;

    pub(crate) fn new(device: &Device, depth: usize) -> Result<Queue> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (_current, driver, mut stream) = (device.enter()?, device.driver(), ptr::null_mut());
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuStreamCreateWithPriority(&mut stream, flags, PRIORITY))? };
        let (id, events) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), Vec::with_capacity(depth));
        let mut queue =
            Queue { device: device.clone(), id, stream, events, issued: 0, finished: 0 };
        for _ in 0..depth {
            queue.events.push(create_event(driver)?);
        }
        Ok(queue)
    }

    /// Orders later work after all that is now on `stream`. Once the ticket is done, a NIC or a
    /// peer may read what that stream wrote.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the stream is capturing a graph, and otherwise as for [`Queue::copy`].
    ///
    /// # Safety
    ///
    /// `stream` must be null, for the default stream, or a live `CUstream` or `cudaStream_t` of
    /// this device's primary context.
    pub unsafe fn after(&mut self, stream: *mut c_void) -> Result<Ticket> {
        // SAFETY: the caller vouches for the stream. A wait keeps what its event had captured, so
        // the ticket can then record the same event again.
        self.submit(|driver, ours, event| unsafe {
            refuse_capture(driver, stream.cast())?;
            call!(driver, cuEventRecord(event, stream.cast()))?;
            call!(driver, cuStreamWaitEvent(ours, event, 0))
        })
    }

    /// Queues a copy.
    ///
    /// # Errors
    ///
    /// If the device has failed, or the queue stays full past the deadline.
    ///
    /// # Safety
    ///
    /// The ranges must be disjoint, and in this device's memory, a [`Mapping`](crate::Mapping) or
    /// pinned memory. Until the ticket is done they must stay allocated, and only this queue may
    /// write the source or touch the destination. Pageable memory would make the call block.
    pub unsafe fn copy(&mut self, to: u64, from: u64, bytes: u64) -> Result<Ticket> {
        let bytes = size(bytes)?;
        self.submit(|driver, stream, _| match bytes {
            0 => Ok(()),
            // SAFETY: the caller vouches for the ranges.
            _ => unsafe { call!(driver, cuMemcpyAsync(to, from, bytes, stream)) },
        })
    }

    /// Queues `into[i] = from[i] op with[i]`, or a conversion of `from[i]` if there is no `with`.
    ///
    /// Addresses may have any alignment. Vectors are used if all operands reach a 16-byte boundary
    /// at the same element.
    ///
    /// # Errors
    ///
    /// As for [`Queue::copy`].
    ///
    /// # Safety
    ///
    /// As for [`Queue::copy`], with `elems` elements of its form at each address, except that
    /// `into` may equal a source whose elements have the same size.
    pub unsafe fn reduce(
        &mut self,
        reduction: &Reduction,
        into: (u64, Form),
        from: (u64, Form),
        with: Option<(u64, Form)>,
        elems: u64,
    ) -> Result<Ticket> {
        let (kernel, blocks) =
            (reduction::kernel_index(reduction), reduction::blocks(reduction, elems));
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch(kernel, blocks, Job::new(reduction, into, from, with, elems)) }
    }

    /// Queues one kernel that reduces the plain elements at all `sources` into `into`.
    ///
    /// With 2^k + e sources, it adds the first 2e in pairs, and the 2^k values that this leaves in a
    /// perfect binary tree. Partial results are never rounded to a narrower type.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless there are from 1 to [`MAX_SOURCES`], and as for [`Queue::copy`].
    ///
    /// # Safety
    ///
    /// As for [`Queue::reduce`].
    pub unsafe fn reduce_all(
        &mut self,
        reduction: &Reduction,
        into: (u64, Form),
        sources: &[u64],
        elems: u64,
    ) -> Result<Ticket> {
        check_count(sources.len())?;
        let kernel = reduction::joint_kernel_index(reduction);
        let job = JointJob::new(reduction, into, sources, elems);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch(kernel, reduction::blocks(reduction, elems), job) }
    }

    /// Queues one kernel that makes all these copies at once.
    ///
    /// # Errors
    ///
    /// As for [`Queue::reduce_all`].
    ///
    /// # Safety
    ///
    /// As for [`Queue::copy`], and no destination may overlap any other range.
    pub unsafe fn copy_all(&mut self, moves: &[Move]) -> Result<Ticket> {
        check_count(moves.len())?;
        let moves = Moves::new(moves);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch(COPY_KERNEL, moves.blocks(), moves) }
    }

    /// # Safety
    ///
    /// `job` must be of the kernel's type of argument, and name only memory that it may use.
    unsafe fn launch<T>(&mut self, kernel: usize, blocks: u32, mut job: T) -> Result<Ticket> {
        let kernel = self.device.context.kernel(kernel);
        let mut arguments = [(&raw mut job).cast::<c_void>()];
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller vouches for the operands, and the launch copies the argument.
        self.submit(|driver, stream, _| unsafe {
            let launch = driver.cuLaunchKernel;
            let status =
                launch(kernel, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, stream, arguments, extra);
            driver.check("cuLaunchKernel", status)
        })
    }

    /// # Safety
    ///
    /// As for the destination of [`Queue::copy`].
    pub(crate) unsafe fn zero(&mut self, at: u64, bytes: usize) -> Result<Ticket> {
        // SAFETY: the caller vouches for the range.
        self.submit(|driver, stream, _| unsafe {
            call!(driver, cuMemsetD8Async(at, 0, bytes, stream))
        })
    }

    /// Whether the ticket's work is done, and its result visible to everyone. Never blocks.
    ///
    /// # Errors
    ///
    /// If the device has failed, or the ticket is another queue's.
    pub fn poll(&mut self, ticket: Ticket) -> Result<bool> {
        if ticket.queue != self.id {
            return Err(Error::Invalid("the ticket is from another queue".into()));
        }
        if ticket.number < self.finished {
            return Ok(true);
        }
        let (_current, driver) = (self.device.enter()?, self.device.driver());
        // SAFETY: the event is ours, and is not reused until its ticket is known to be done.
        let status = unsafe { (driver.cuEventQuery)(self.event(ticket.number)) };
        if status == CUresult::CUDA_ERROR_NOT_READY as u32 {
            return Ok(false);
        }
        driver.check("cuEventQuery", status)?;
        self.finished = ticket.number + 1;
        Ok(true)
    }

    /// Polls until the ticket is done.
    ///
    /// # Errors
    ///
    /// As for [`Queue::poll`], and [`Error::Timeout`] once the device's timeout has passed.
    pub fn wait(&mut self, ticket: Ticket) -> Result<()> {
        let (start, timeout) = (Instant::now(), self.device.timeout());
        loop {
            let waited = start.elapsed();
            if self.poll(ticket)? {
                return Ok(());
            } else if waited >= timeout {
                let device = self.device.ordinal();
                return Err(Error::Timeout { what: "queued work", device, timeout });
            } else if waited < YIELD_TIME {
                thread::yield_now();
            } else {
                thread::sleep(SLEEP_TIME);
            }
        }
    }

    #[expect(clippy::cast_possible_truncation, reason = "the remainder is below a length")]
    fn event(&self, number: u64) -> CUevent {
        self.events[(number % self.events.len() as u64) as usize]
    }

    fn submit(
        &mut self,
        work: impl FnOnce(&Driver, CUstream, CUevent) -> Result<()>,
    ) -> Result<Ticket> {
        if self.issued - self.finished == self.events.len() as u64 {
            self.wait(Ticket { queue: self.id, number: self.finished })?;
        }
        let (_current, driver) = (self.device.enter()?, self.device.driver());
        let (number, event) = (self.issued, self.event(self.issued));
        work(driver, self.stream, event)?;
        // SAFETY: the event and the stream are ours.
        unsafe { call!(driver, cuEventRecord(event, self.stream))? };
        self.issued += 1;
        Ok(Ticket { queue: self.id, number })
    }
}

fn check_count(sources: usize) -> Result<()> {
    let refusal =
        || Error::Invalid(format!("a kernel reads 1 to {MAX_SOURCES} ranges, not {sources}"));
    (1..=MAX_SOURCES).contains(&sources).then_some(()).ok_or_else(refusal)
}

/// Makes an event in the current context.
fn create_event(driver: &Driver) -> Result<CUevent> {
    let (mut event, flags) = (ptr::null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING);
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuEventCreate(&mut event, flags as u32)) }.map(|()| event)
}

/// Fails if `stream` is capturing a graph. Waiting for it would make our stream part of that
/// capture, in which work is only recorded and does not run.
///
/// # Safety
///
/// As for [`Queue::after`], with the context current.
unsafe fn refuse_capture(driver: &Driver, stream: CUstream) -> Result<()> {
    let mut state = CU_STREAM_CAPTURE_STATUS_NONE as u32;
    // SAFETY: the caller vouches for the stream, and the pointer is to a local of the enum's size.
    let status = unsafe { (driver.cuStreamIsCapturing)(stream, (&raw mut state).cast()) };
    // The default stream gives this if it would wait for one that is capturing.
    if status != CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as u32 {
        driver.check("cuStreamIsCapturing", status)?;
        if state == CU_STREAM_CAPTURE_STATUS_NONE as u32 {
            return Ok(());
        }
    }
    Err(Error::Invalid(format!(
        "the stream {stream:?} is capturing a CUDA graph, which cannot hold a call that blocks; \
         make the call outside the capture"
    )))
}

impl Drop for Queue {
    fn drop(&mut self) {
        let (Ok(_current), driver) = (self.device.enter(), self.device.driver()) else { return };
        // SAFETY: the handles are ours. The driver returns at once, and keeps those that are busy
        // until their work is done.
        unsafe {
            for &event in &self.events {
                (driver.cuEventDestroy_v2)(event);
            }
            (driver.cuStreamDestroy_v2)(self.stream);
        }
    }
}
