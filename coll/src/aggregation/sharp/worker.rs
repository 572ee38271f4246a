//! The SHARP thread. It makes every SHARP call of a session, from loading the library to the
//! teardown, so that the rank can abandon a call that never returns.
//!
//! SHARP cannot cancel a request, except by ending its context. If that teardown fails or blocks, this
//! thread keeps all that SHARP has a pointer to, so a late write lands in memory that nothing else uses.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use ringspan_element::{Dtype, Op};
use ringspan_proto::memory::Region;
use ringspan_proto::{Error, Tag};

use super::exchange::{OutOfBand, Start};
use super::library::{Group, Library, Options, Request};
use super::registrations;
use super::shared::{HEADER_BYTES, Operation, SLOTS, Shared, Work};
use crate::aggregation::vote::Objection;

/// Idle sweeps before the first yield. They are few, since the rank may share this core.
const SPINS: u32 = 32;
/// How long to keep yielding. Waking a sleeper costs tens of microseconds.
const YIELD_TIME: Duration = Duration::from_millis(1);
/// SHARP has no descriptor to sleep on, so a request is polled between naps. A nap lasts the wait
/// so far divided by this, up to `LONGEST_NAP`.
const NAP_DIVISOR: u32 = 16;
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// How often an idle thread looks for registrations whose regions have been dropped.
const RELEASE_TIME: Duration = Duration::from_millis(100);

const HEADER_WORK: Work =
    Work::AllReduce { dtype: Dtype::U32, op: Op::Max, elems: (HEADER_BYTES / 4) as u64 };

/// Everything that SHARP may keep a pointer to.
pub(super) struct Referenced {
    pub(super) shared: Arc<Shared>,
    pub(super) options: Options,
    pub(super) oob: OutOfBand,
}

pub(super) fn run(referenced: Box<Referenced>) {
    let referenced = ManuallyDrop::new(referenced);
    let is_clean = serve(&referenced);
    referenced.shared.set_activity(&"finished");
    if is_clean {
        drop(ManuallyDrop::into_inner(referenced));
    }
}

/// Runs a session from start to end. Returns whether SHARP has given up all its pointers.
fn serve(Referenced { shared, options, oob }: &Referenced) -> bool {
    shared.set_activity(&"loading libsharp_coll");
    let mut group = match Library::load(&options.shim) {
        Ok(library) => Group::new(library, shared, options),
        Err(objection) => {
            oob.close(Err(objection));
            return true;
        }
    };
    match group.open(oob) {
        Ok((features, most_requests)) => {
            let window = most_requests.min(2 * SLOTS);
            let requests = VecDeque::with_capacity(window);
            let mut pipeline = Pipeline { requests, window, ..Pipeline::default() };
            oob.close(Ok(Start::Ready(features)));
            if let Err(fault) = pipeline.run(&group, shared) {
                shared.report(Err(fault));
            }
        }
        Err(why) => oob.close(Err(Objection::new(why))),
    }
    // Requests that a failure has left outstanding end with the group. NCCL's plugin also tears down
    // in this order, and does not wait for them.
    // SAFETY: no request is tested or freed after this.
    unsafe { registrations::release(&group, shared, |_| true).and_then(|()| group.close()) }
        .inspect_err(|why| tracing::debug!("{why}"))
        .is_ok()
}

/// What a request is for.
#[derive(Clone, Copy)]
enum Part {
    Header,
    Work(Work),
}

/// The requests that SHARP is working on.
#[derive(Default)]
struct Pipeline {
    /// Oldest first. It never outgrows `window`, and so never allocates.
    requests: VecDeque<(Request, Part)>,
    window: usize,
    /// How many operations SHARP has been given, and how many it has finished.
    started: u64,
    completed: u64,
    /// Whether SHARP has the header of the next operation, but not yet its work.
    header_sent: bool,
    /// Why SHARP refused a request. It is reported once the earlier ones are complete, since a
    /// header among them may show that the real fault is a mismatch.
    refusal: Option<String>,
}

impl Pipeline {
    /// Serves operations until the session is dropped.
    fn run(&mut self, group: &Group<'_>, shared: &Shared) -> Result<(), Error> {
        let (mut idle_sweeps, mut idle_since) = (0, None);
        while !shared.is_closed() {
            if registrations::make_wanted(group, shared) {
                shared.report(Ok(self.completed));
            }
            if self.post_next(group, shared) || self.finish_next(group, shared)? {
                idle_sweeps = 0;
                idle_since = None;
                continue;
            }
            shared.set_activity(self.waiting());
            if idle_sweeps < SPINS {
                idle_sweeps += 1;
                std::hint::spin_loop();
                continue;
            }
            // A post or a drop of the session stores its change first and then unparks this thread,
            // so parking cannot miss one.
            match idle_since.get_or_insert_with(Instant::now).elapsed() {
                idle if idle < YIELD_TIME => thread::yield_now(),
                _ if self.requests.is_empty() => {
                    let is_dropped = |region: &Weak<Region>| region.strong_count() == 0;
                    // SAFETY: no request is outstanding, and the link keeps the regions of those that are to come.
                    unsafe { registrations::release(group, shared, is_dropped) }
                        .map_err(Error::Link)?;
                    let has_any = !shared.wanted.lock().is_empty();
                    if has_any { thread::park_timeout(RELEASE_TIME) } else { thread::park() }
                }
                idle => thread::park_timeout((idle / NAP_DIVISOR).min(LONGEST_NAP)),
            }
        }
        Ok(())
    }

    fn waiting(&self) -> &'static &'static str {
        match self.requests.front().map(|&(_, part)| part) {
            None => &"idle",
            Some(Part::Header) => &"waiting for the other leaders to join the call",
            Some(Part::Work(Work::Barrier)) => &"waiting for a barrier to complete",
            Some(Part::Work(Work::AllReduce { .. })) => &"waiting for an allreduce to complete",
            Some(Part::Work(Work::AllGather { .. })) => &"waiting for an allgather to complete",
            Some(Part::Work(Work::ReduceScatter { .. })) => {
                &"waiting for a reduce-scatter to complete"
            }
        }
    }

    /// Gives SHARP the next request, if there is one and room for it.
    fn post_next(&mut self, group: &Group<'_>, shared: &Shared) -> bool {
        let has_room = self.requests.len() < self.window && self.refusal.is_none();
        if !has_room || self.started == shared.posted() {
            return false;
        }
        // SAFETY: the operation has been posted, and cannot complete before it has started.
        let operation = unsafe { shared.operation(self.started) };
        let number = self.started;
        self.header_sent = operation.header && !self.header_sent;
        // The work follows its header at once, so the two travel through the tree together.
        let (part, operation, slot) = if self.header_sent {
            (Part::Header, Operation::new(true, HEADER_WORK), shared.header(number))
        } else {
            self.started += 1;
            (Part::Work(operation.work), operation, shared.slot(number))
        };
        let input = operation.input.unwrap_or(group.in_slots(slot.input));
        let output = operation.output.unwrap_or(group.in_slots(slot.output));
        // SAFETY: the group is open, `Session::post` checked the size, and the memory is ours too.
        match unsafe { group.post(operation.work, [input, output]) } {
            Ok(request) => self.requests.push_back((request, part)),
            Err(why) => self.refusal = Some(why),
        }
        true
    }

    /// Retires the oldest request, if it is complete.
    fn finish_next(&mut self, group: &Group<'_>, shared: &Shared) -> Result<bool, Error> {
        let Some((oldest, _)) = self.requests.front() else {
            return self.refusal.take().map_or(Ok(false), |why| Err(Error::Link(why)));
        };
        if !group.test(oldest).map_err(Error::Link)? {
            return Ok(false);
        }
        let (request, part) = self.requests.pop_front().expect("it was just tested");
        // SAFETY: it is complete.
        unsafe { group.free(request) }.map_err(Error::Link)?;
        if let Part::Work(_) = part {
            self.completed += 1;
            shared.report(Ok(self.completed));
            return Ok(true);
        }
        let header = shared.header(self.completed).output;
        // SAFETY: SHARP has finished with the header, and the slot is not yet the rank's again.
        let [values, complements] = unsafe { header.cast::<[[u8; HEADER_BYTES / 2]; 2]>().read() };
        let agree =
            values.iter().zip(complements).all(|(value, complement)| value & complement == 0);
        if agree { Ok(true) } else { Err(Error::Mismatch(Tag::default())) }
    }
}
