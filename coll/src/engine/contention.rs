//! Keeps a call from waiting for lines that a neighbour has read in place, and still holds.
//!
//! On AMD CPUs, an ordinary store to such a line is up to six times as slow as a non-temporal one,
//! and no prefetch hides that. So a call that fits a core's cache does not lend what it writes. A
//! larger one does, and a step that writes it times its first bytes each way: who holds the lines
//! depends on the last call, and on where the threads run.

use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use ringspan_proto::limits::to_usize;
use ringspan_proto::{Result, Route};

use super::frame::Memories;
use super::stage::has_many_readers;
use super::sweep::work;
use super::task::{Kind, Sharing, Task};
use super::worker::{Work, Worker};
use crate::call::Span;
use crate::kernel::Access;
use crate::schedule::Step;

/// What a trial writes each way. Its stores are the same in every call, whatever the last verdict.
const SAMPLE_BYTES: u64 = 8 << 10;
/// A shorter step would be little but its trial.
const TRIED_BYTES: u64 = 8 * SAMPLE_BYTES;
/// Streaming also sends the next reader to memory, so it must be this many times as fast.
const MARGIN: f32 = 1.5;
/// A trial that streaming wins holds for this many steps, since a sample may miss the held lines.
const STREAMED_STEPS: u32 = 3;
/// After this many steps without a win, only one in as many has a trial. It is a prime, and so comes
/// to each step of a repeated call in turn.
const PATIENCE: u32 = 13;

/// How a task of a rank that has neighbours shares its memory with them. It comes of `step`, which is
/// in `pass`. `copied` is memory that only many readers make worth lending.
pub(super) fn sharing(
    task: &Task,
    (step, pass): (&Step, &[Step]),
    memories: &Memories,
    copied: Option<Span>,
) -> Sharing {
    let Some(operand) = task.into.or(task.from) else { return Sharing::Private };
    let memory = memories.of(operand.place);
    let to_neighbour = matches!(task.kind, Kind::Send(channel) if channel.route() == Route::Shm);
    let holds = |it: Span| operand.start.wrapping_sub(it.start.addr()) < to_usize(it.bytes);
    // A cross-process copy leaves lines with the neighbour too, so this goes for registered memory.
    let is_result = !memory.is_plain() && copied.is_some_and(holds);
    if to_neighbour && is_result && !has_many_readers(step, pass) {
        return Sharing::Copied;
    }
    match task.kind {
        _ if !memory.is_mappable() => Sharing::Private,
        Kind::Send(_) if to_neighbour => Sharing::Lent,
        Kind::Recv(_) | Kind::Local if task.bytes() >= TRIED_BYTES => Sharing::Contested,
        _ => Sharing::Private,
    }
}

/// How many contested steps have begun since streaming last won a trial.
#[derive(Clone, Copy)]
struct Record(u32);

impl Record {
    /// Counts a step, and says whether it has a trial.
    fn begin(&mut self) -> bool {
        self.0 = if self.0 == 2 * PATIENCE - 1 { PATIENCE } else { self.0 + 1 };
        self.0 <= PATIENCE
    }

    fn judge(&mut self, streamed: Duration, cached: Duration) {
        if streamed.mul_f32(MARGIN) < cached {
            self.0 = 0;
        }
    }

    fn streams(self) -> bool {
        self.0 < STREAMED_STEPS
    }
}

/// A record for copies and one for reductions, of which often only one kind is lent.
pub(super) struct Trials([Record; 2]);

impl Trials {
    pub(super) fn new() -> Trials {
        Trials([Record(STREAMED_STEPS); 2])
    }

    /// What is left to do of a chunk that starts at byte `offset` of its task, and with which stores.
    ///
    /// # Safety
    ///
    /// As for [`Worker::run`] on the whole chunk.
    #[inline(always)]
    pub(super) unsafe fn steer<'a>(
        &mut self,
        worker: &mut impl Worker,
        task: &Task,
        mut chunk: Work<'a>,
        offset: u64,
    ) -> Result<Work<'a>> {
        if task.sharing == Sharing::Contested && chunk.access < Access::Split {
            let record = &mut self.0[usize::from(task.computes)];
            if offset == 0 && record.begin() && chunk.bytes > 2 * SAMPLE_BYTES {
                // SAFETY: the caller's promise is passed on.
                chunk = unsafe { try_stores(record, worker, task, chunk)? };
            }
            if record.streams() {
                chunk.access = Access::Streamed;
            }
        }
        Ok(chunk)
    }
}

/// Does the two samples at the start of a task's first chunk, and returns the rest of that.
///
/// # Safety
///
/// As for [`Trials::steer`], with a chunk that is longer than both.
#[inline(never)]
unsafe fn try_stores<'a>(
    record: &mut Record,
    worker: &mut impl Worker,
    task: &Task,
    Work { slot, bytes, reduction, from: (source, _), access, .. }: Work<'a>,
) -> Result<Work<'a>> {
    let part = |offset, bytes| {
        work(task, slot, reduction, source.wrapping_add(to_usize(offset)), (offset, bytes))
            .expect("a task that has work has a destination")
    };
    let mut time = |offset, access| -> Result<Duration> {
        let start = Instant::now();
        // SAFETY: a part of the caller's chunk.
        unsafe { worker.run(Work { access, ..part(offset, SAMPLE_BYTES) })? };
        fence(Ordering::SeqCst);
        Ok(start.elapsed())
    };
    // Streaming goes first, and so bears the cost of any stores still under way.
    record.judge(time(0, Access::Streamed)?, time(SAMPLE_BYTES, access)?);
    Ok(part(2 * SAMPLE_BYTES, bytes - 2 * SAMPLE_BYTES))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ringspan_proto::memory::Region;
    use ringspan_proto::{Card, Lane, Links, Mailbox, Mesh, Roster};

    use super::super::task::Operand;
    use super::super::{Executor, Typed};
    use super::*;
    use crate::kernel::Reduction;
    use crate::schedule::{Loc, Place};

    const FAST: Duration = Duration::from_micros(1);
    const SLOW: Duration = Duration::from_micros(4);

    /// Notes the addresses, length and stores of each copy, and touches no memory.
    #[derive(Default)]
    struct Log(Vec<(usize, usize, usize, Access)>);

    impl Executor for Log {
        unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize, access: Access) {
            self.0.push((to.addr(), from.addr(), bytes, access));
        }

        unsafe fn reduce(
            &mut self,
            _: &Reduction,
            _: Typed<*mut u8>,
            _: Typed<*const u8>,
            _: Option<Typed<*const u8>>,
            _: usize,
            _: Access,
        ) {
            unreachable!("the task only copies");
        }
    }

    /// How each of this many sends of one range is shared, if the call's results are to be copied.
    fn sends(readers: usize, has_file: bool) -> Vec<Sharing> {
        let mailbox = Mailbox::open().unwrap();
        let cards = vec![Card::new(Some(mailbox.identity()), Ok(1)); 2];
        let links = Links { mailbox: Some(mailbox), nics: Vec::new(), pairs_per_nic: 1 };
        let mut mesh = Mesh::new(0, Arc::new(Roster { job: [0; 16], cards }), links).unwrap();
        let region = Region::alloc(to_usize(TRIED_BYTES), has_file).unwrap();
        let (start, elems, mut memories) = (region.start(), TRIED_BYTES, Memories::default());
        mesh.resolve(&mut memories.output, start, elems);
        let kind = Kind::Send(mesh.channel(1, Lane::Collective).unwrap());
        let from = Some(Operand {
            place: Place::Output,
            start: <*mut u8>::expose_provenance(start),
            shift: 0,
        });
        let task = Task { kind, elems, from, ..Task::IDLE };
        let from = Loc { place: Place::Output, offset: 0 };
        let pass = vec![Step::Send { peer: 1, elems, from, reduced: false }; readers];
        let copied = Some(Span { start, bytes: elems });
        pass.iter().map(|step| sharing(&task, (step, &pass), &memories, copied)).collect()
    }

    #[test]
    fn a_short_result_is_lent_to_all_its_readers_or_to_none() {
        assert_eq!(sends(2, true), [Sharing::Copied; 2]);
        assert_eq!(sends(2, false), [Sharing::Copied; 2]);
        assert_eq!(sends(3, true), [Sharing::Lent; 3]);
        assert_eq!(sends(3, false), [Sharing::Private; 3]);
    }

    #[test]
    fn a_win_expires_in_steps_whose_chunks_are_too_short_for_a_trial() {
        let start = std::ptr::without_provenance_mut(1 << 30);
        let into = Some(Operand {
            place: Place::Output,
            start: <*mut u8>::expose_provenance(start),
            shift: 0,
        });
        let task = Task { elems: TRIED_BYTES, into, sharing: Sharing::Contested, ..Task::IDLE };
        let mut trials = Trials([Record(0); 2]);
        let accesses = [(); 3].map(|()| {
            let chunk = work(&task, 0, None, start, (0, SAMPLE_BYTES)).unwrap();
            // SAFETY: the log touches no memory.
            unsafe { trials.steer(&mut Log::default(), &task, chunk, 0) }.unwrap().access
        });
        assert_eq!(accesses, [Access::Streamed, Access::Streamed, Access::Cached]);
    }

    #[test]
    fn a_win_holds_for_a_few_steps() {
        let mut record = Record(STREAMED_STEPS);
        let trials =
            [(SLOW, FAST), (FAST, FAST), (FAST, SLOW), (SLOW, FAST), (SLOW, FAST), (SLOW, FAST)];
        let verdicts = trials.map(|(streamed, cached)| {
            assert!(record.begin());
            record.judge(streamed, cached);
            record.streams()
        });
        assert_eq!(verdicts, [false, false, true, true, true, false]);
    }

    #[test]
    fn trials_grow_rare_without_a_win_but_never_end() {
        let mut record = Record(0);
        let tried = Vec::from_iter((1..=4 * PATIENCE).filter(|_| record.begin()));
        assert_eq!(tried, Vec::from_iter((1..=PATIENCE).chain([2, 3, 4].map(|it| it * PATIENCE))));
    }

    #[test]
    fn the_samples_and_the_rest_cover_a_task_once() {
        let (to, from, sample) = (1 << 30, 1 << 20, to_usize(SAMPLE_BYTES));
        let start = std::ptr::without_provenance_mut(to);
        let into = Some(Operand {
            place: Place::Output,
            start: <*mut u8>::expose_provenance(start),
            shift: 0,
        });
        let task = Task { elems: 2 * TRIED_BYTES, into, sharing: Sharing::Contested, ..Task::IDLE };
        // Streaming has just won, so it is used however this trial goes.
        let (mut trials, mut log) = (Trials([Record(0); 2]), Log::default());
        for offset in [0, TRIED_BYTES] {
            let source = std::ptr::without_provenance(from + to_usize(offset));
            let chunk = work(&task, 0, None, source, (offset, TRIED_BYTES)).unwrap();
            // SAFETY: the log touches no memory.
            unsafe {
                let rest = trials.steer(&mut log, &task, chunk, offset).unwrap();
                log.run(rest).unwrap();
            }
        }
        let (cached, streamed) = (Access::Cached, Access::Streamed);
        let parts = [(0, 1, streamed), (1, 1, cached), (2, 6, streamed), (8, 8, streamed)];
        let expected = parts.map(|(at, samples, access)| {
            (to + at * sample, from + at * sample, samples * sample, access)
        });
        assert_eq!(log.0, expected);
    }
}
