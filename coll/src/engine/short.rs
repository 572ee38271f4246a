//! Runs a call whose tasks all fit the window, and whose messages are all eager.
//!
//! Such a message is copied as it is sent, and arrives whole. So a task is either finished or not
//! begun, and all about it can be worked out once, however often the call is repeated. That halves
//! the instructions of a call whose time is mostly instructions.

use std::ptr::{slice_from_raw_parts, with_exposed_provenance, with_exposed_provenance_mut};

use ringspan_element::Reduction;
use ringspan_proto::limits::{EAGER_BYTES, to_usize};
use ringspan_proto::transport::Transports;
use ringspan_proto::{Result, Tag};

use super::backend::{Backend, Work};
use super::fault::Fault;
use super::task::{Kind, Task};
use super::trace::{self, Began};
use super::window::Mask;
use crate::call::Stats;

/// The tasks of a short call, in the order of their steps, which is also that of their ids.
#[derive(Default)]
pub(super) struct ShortCall {
    steps: Vec<Step>,
    /// The call's number, if it is no longer the one in the steps' tags.
    seq: Option<u64>,
}

struct Step {
    kind: Kind,
    /// The earlier steps that must have finished, as a mask of their ids.
    waits_for: Mask,
    tag: Tag,
    bytes: u64,
    /// The address of what is sent or worked on locally.
    source: usize,
    /// What is done with the source or the message. A send and a signal have none.
    work: Option<Work>,
}

impl ShortCall {
    pub(super) fn suits(task: &Task) -> bool {
        let bytes = task.bytes();
        task.kind.channel().map_or(bytes <= EAGER_BYTES, |channel| channel.delivers_whole(bytes))
    }

    pub(super) fn prepare(&mut self, tasks: &[Task], reduction: Option<Reduction>) {
        self.seq = None;
        self.steps.clear();
        self.steps.extend(tasks.iter().enumerate().map(|(id, task)| Step {
            kind: task.kind,
            waits_for: task.after | task.behind,
            tag: task.tag,
            bytes: task.bytes(),
            // A signal has no source, but the pointer of an empty copy must not be null either.
            source: task.from.map_or(1, |from| from.start),
            work: task.work(id, reduction, std::ptr::null(), 0, task.bytes()),
        }));
    }

    /// Gives a repeated call its new number.
    #[inline]
    pub(super) fn renumber(&mut self, seq: u64) {
        self.seq = Some(seq);
    }

    /// Runs those of the `live` steps that can run, takes them out of that mask, and says whether
    /// anything moved.
    #[inline(always)]
    pub(super) fn sweep(
        &mut self,
        live: &mut Mask,
        transports: &mut Transports,
        backend: &mut dyn Backend,
        stats: &mut Stats,
    ) -> std::result::Result<bool, Box<Fault>> {
        let (mut has_moved, mut has_polled) = (false, false);
        let mut bit: Mask = 1;
        for step in &mut self.steps {
            if *live & (bit | step.waits_for) == bit {
                // This comes as late as it can, so that the sends before it are not held up.
                if matches!(step.kind, Kind::Recv(_)) && !has_polled {
                    has_polled = true;
                    has_moved |= transports.progress().map_err(Fault::local)?;
                }
                if let Some(seq) = self.seq {
                    step.tag.seq = seq;
                }
                if step.run(transports, backend, stats).map_err(|error| step.blame(error))? {
                    *live ^= bit;
                    has_moved = true;
                }
            }
            bit <<= 1;
        }
        // A send that is held up needs a credit, or room in its queue.
        if !has_polled && *live != 0 {
            has_moved |= transports.progress().map_err(Fault::local)?;
        }
        transports.flush();
        Ok(has_moved)
    }
}

impl Step {
    /// Says whether it has finished.
    #[inline(always)]
    fn run(
        &mut self,
        transports: &mut Transports,
        backend: &mut dyn Backend,
        stats: &mut Stats,
    ) -> Result<bool> {
        let Step { kind, tag, bytes, source, work, .. } = self;
        let began = Began::now(trace::is_wanted());
        match kind {
            Kind::Send(channel) => {
                let message =
                    slice_from_raw_parts(with_exposed_provenance(*source), to_usize(*bytes));
                // SAFETY: the source lies in its buffer, and earlier steps have finished writing it.
                if !unsafe { transports.channel(channel).send_eager(tag, message, backend)? } {
                    return Ok(false);
                }
                stats.sent_bytes += *bytes;
                stats.staged_bytes += *bytes;
                began.end("send", Some(channel.peer()), *bytes);
            }
            Kind::Recv(channel) => {
                // SAFETY: the channel holds the message until this returns.
                let consume = &mut |data| unsafe { apply(work, data, backend) };
                if !transports.channel(channel).recv_eager(tag, *bytes, consume)? {
                    return Ok(false);
                }
                if work.as_ref().is_some_and(|work| work.reduction.is_some()) {
                    stats.reduced_bytes += *bytes;
                    began.end("reduce", Some(channel.peer()), *bytes);
                } else {
                    stats.copied_bytes += *bytes;
                    began.end("receive", Some(channel.peer()), *bytes);
                }
            }
            Kind::Local => {
                // SAFETY: as for a send.
                unsafe { apply(work, with_exposed_provenance(*source), backend)? };
                stats.local_bytes += *bytes;
                began.end("local", None, *bytes);
            }
        }
        Ok(true)
    }

    #[cold]
    fn blame(&self, error: ringspan_proto::Error) -> Box<Fault> {
        Fault::new(self.kind.channel().map(|channel| channel.peer()), Some(self.tag), error)
    }
}

/// # Safety
///
/// The source must be readable, and earlier steps must have finished with the work's other ranges.
#[inline(always)]
unsafe fn apply(
    work: &mut Option<Work>,
    source: *const u8,
    backend: &mut dyn Backend,
) -> Result<()> {
    let Some(work) = work else { return Ok(()) };
    work.from.0 = source;
    // The pointers that were stored are those of an earlier call. This one has exposed its own.
    work.into.0 = with_exposed_provenance_mut(work.into.0.addr());
    if let Some((with, _)) = &mut work.with {
        *with = with_exposed_provenance(with.addr());
    }
    // SAFETY: the caller's promise is passed on.
    unsafe { backend.run(work) }
}
