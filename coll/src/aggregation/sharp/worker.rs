//! The SHARP thread. It makes every SHARP call of a session, from loading the library to the
//! teardown, so that the rank can walk away from one that never returns.
//!
//! SHARP cannot cancel. Unless the teardown succeeds, this thread therefore leaks all that SHARP
//! was ever shown, and a late write lands in memory that nothing else will use.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use super::exchange::{Line, Start};
use super::library::{Group, Library, Member, Request};
use super::shared::{Fault, HEADER_BYTES, Operation, SLOTS, Shared, Work, slot_of};
use ringspan_element::{Dtype, Op};

/// Idle sweeps before the first yield. They are few, since the rank may share this core.
const SPINS: u32 = 32;
/// How long to keep yielding. Waking a sleeper costs tens of microseconds.
const YIELD_TIME: Duration = Duration::from_millis(1);
/// SHARP has nothing to sleep on, so a request is polled between naps. A nap is this fraction of
/// the wait so far, up to `LONGEST_NAP`.
const NAP_DIVISOR: u32 = 16;
const LONGEST_NAP: Duration = Duration::from_millis(2);

const HEADER_WORK: Work =
    Work::AllReduce { dtype: Dtype::U32, op: Op::Max, elems: (HEADER_BYTES / 4) as u64 };

/// All that SHARP may keep a pointer to.
pub(super) struct Lent {
    pub(super) shared: Arc<Shared>,
    pub(super) member: Member,
    pub(super) line: Line,
}

pub(super) fn run(shim: &Path, lent: Box<Lent>) {
    let lent = ManuallyDrop::new(lent);
    let is_clean = serve(shim, &lent);
    lent.shared.set_activity(&"finished");
    if is_clean {
        drop(ManuallyDrop::into_inner(lent));
    }
}

/// Says whether SHARP has let go of all that it was lent.
fn serve(shim: &Path, Lent { shared, member, line }: &Lent) -> bool {
    shared.set_activity(&"loading libsharp_coll");
    let mut group = match Library::load(shim) {
        Ok(library) => Group::new(library, shared, member),
        Err(outcome) => {
            line.close(outcome);
            return true;
        }
    };
    match group.open(line) {
        Ok((capabilities, requests)) => {
            let mut pipeline = Pipeline::new(&group, shared, requests);
            line.close(Start::Ready(capabilities));
            if let Err(fault) = pipeline.run() {
                _ = shared.fault.set(fault);
                shared.ring();
                // A request that SHARP refused may still have been begun.
                return false;
            }
            if !pipeline.requests.is_empty() || pipeline.refusal.is_some() {
                return false;
            }
        }
        Err(why) => line.close(Start::Failed(why)),
    }
    // SAFETY: no request was made, or all have been freed.
    unsafe { group.close() }.inspect_err(|why| tracing::debug!("{why}")).is_ok()
}

/// What a request is for.
#[derive(Clone, Copy)]
enum Part {
    Header,
    Work(Work),
}

struct Pipeline<'a> {
    group: &'a Group<'a>,
    shared: &'a Shared,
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

impl<'a> Pipeline<'a> {
    fn new(group: &'a Group<'a>, shared: &'a Shared, most_requests: usize) -> Pipeline<'a> {
        let window = most_requests.min(2 * SLOTS);
        let requests = VecDeque::with_capacity(window);
        Pipeline {
            group,
            shared,
            requests,
            window,
            started: 0,
            completed: 0,
            header_sent: false,
            refusal: None,
        }
    }

    /// Serves operations until the session is dropped.
    fn run(&mut self) -> Result<(), Fault> {
        let (mut idle_sweeps, mut idle_since) = (0, None);
        while !self.shared.closed.load(Ordering::Acquire) {
            if self.post_next() || self.finish_next()? {
                (idle_sweeps, idle_since) = (0, None);
                continue;
            }
            self.shared.set_activity(self.waiting());
            if idle_sweeps < SPINS {
                idle_sweeps += 1;
                std::hint::spin_loop();
                continue;
            }
            // A post or a drop unparks this thread, and does so after it has stored its news.
            match idle_since.get_or_insert_with(Instant::now).elapsed() {
                idle if idle < YIELD_TIME => thread::yield_now(),
                _ if self.requests.is_empty() => thread::park(),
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
    fn post_next(&mut self) -> bool {
        if self.started == self.shared.posted.0.load(Ordering::Acquire)
            || self.requests.len() == self.window
            || self.refusal.is_some()
        {
            return false;
        }
        let index = slot_of(self.started);
        // SAFETY: `posted` has passed this entry, and the rank leaves it until `completed` has.
        let Operation { header, work } = unsafe { *self.shared.operations[index].get() };
        let slot = self.shared.slot(index);
        self.header_sent = header && !self.header_sent;
        let (part, work, input, output) = if self.header_sent {
            (Part::Header, HEADER_WORK, slot.header_input, slot.header_output)
        } else {
            self.started += 1;
            (Part::Work(work), work, slot.input, slot.output)
        };
        // SAFETY: the group is open, `Session::post` checked the size, and the slot is ours too.
        match unsafe { self.group.post(work, input, output) } {
            Ok(request) => self.requests.push_back((request, part)),
            Err(why) => self.refusal = Some(why),
        }
        true
    }

    /// Retires the oldest request, if it is complete.
    fn finish_next(&mut self) -> Result<bool, Fault> {
        let Some((oldest, _)) = self.requests.front() else {
            return self.refusal.take().map_or(Ok(false), |why| Err(Fault::Failed(why)));
        };
        if !self.group.test(oldest).map_err(Fault::Failed)? {
            return Ok(false);
        }
        let (request, part) = self.requests.pop_front().expect("it was just tested");
        // SAFETY: it is complete.
        unsafe { self.group.free(request) }.map_err(Fault::Failed)?;
        match part {
            Part::Header => {
                let slot = self.shared.slot(slot_of(self.completed));
                // SAFETY: SHARP has finished with it, and the slot is not yet the rank's again.
                let [values, complements] =
                    unsafe { slot.header_output.cast::<[[u8; HEADER_BYTES / 2]; 2]>().read() };
                if values.iter().zip(complements).any(|(value, complement)| value & complement != 0)
                {
                    return Err(Fault::Mismatch);
                }
            }
            Part::Work(_) => {
                self.completed += 1;
                self.shared.completed.0.store(self.completed, Ordering::Release);
                self.shared.ring();
            }
        }
        Ok(true)
    }
}
