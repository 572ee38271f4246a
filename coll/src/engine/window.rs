//! The steps that are under way.

use super::task::{Sharing, Task};
use crate::kernel::Access;

/// How many steps run at once. This also bounds how many peers send to a rank at once.
pub(crate) const SLOTS: usize = u32::BITS as usize;

const IN_ORDER: [u8; SLOTS] = {
    let (mut order, mut slot) = ([0; SLOTS], 0);
    while (slot as usize) < SLOTS {
        order[slot as usize] = slot;
        slot += 1;
    }
    order
};

/// The oldest unfinished steps of a call. Sets of them are masks over their slots.
pub(super) struct Window {
    pub(super) tasks: [Task; SLOTS],
    /// Unfinished tasks.
    pub(super) live: u32,
    /// Slots in the order of their steps, with finished ones until the next `compact`.
    order: [u8; SLOTS],
    len: usize,
    /// How many slots the current call may use.
    pub(super) capacity: usize,
}

impl Window {
    pub(super) fn new() -> Window {
        Window { tasks: [Task::IDLE; SLOTS], live: 0, order: [0; SLOTS], len: 0, capacity: SLOTS }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_full(&self) -> bool {
        self.len >= self.capacity.min(SLOTS)
    }

    /// The slot of the `nth` oldest task.
    #[inline]
    pub(super) fn slot(&self, nth: usize) -> usize {
        usize::from(self.order[nth % SLOTS]) % SLOTS
    }

    /// Puts a task in the lowest free slot.
    pub(super) fn admit(&mut self, mut task: Task) {
        let slot = self.live.trailing_ones();
        for nth in 0..self.len {
            let index = self.slot(nth);
            let earlier = &mut self.tasks[index];
            // The slot's last occupant has finished, and the new one is not earlier than anything.
            earlier.after &= !(1 << slot);
            earlier.behind &= !(1 << slot);
            if task.depends_on(earlier) {
                task.after |= 1 << index;
                // Memory that two steps use in turn is better kept in the cache, unless the second
                // only lends it to another core.
                if task.sharing != Sharing::Lent {
                    task.access = task.access.min(Access::Prefetched);
                    earlier.access = earlier.access.min(Access::Prefetched);
                }
            }
            if earlier.kind == task.kind {
                task.behind = 1 << index;
            }
        }
        self.tasks[slot as usize] = task;
        self.order[self.len % SLOTS] = slot.to_le_bytes()[0];
        self.len += 1;
        self.live |= 1 << slot;
    }

    /// Makes the first `count` slots run again, as they were admitted to an empty window.
    #[inline]
    pub(super) fn rewind(&mut self, count: usize, seq: u64) {
        for task in self.tasks.iter_mut().take(count) {
            (task.tag.seq, task.issued, task.taken, task.done) = (seq, 0, 0, 0);
        }
        (self.order, self.len) = (IN_ORDER, count);
        self.live = u32::MAX.unbounded_shr(u32::BITS - u32::try_from(count).unwrap_or(u32::BITS));
    }

    /// Notes that a task is finished with this many of its bytes, which may be all.
    #[inline]
    pub(super) fn finish(&mut self, slot: usize, done: u64) {
        let task = &mut self.tasks[slot];
        task.done = done;
        self.live &= !(u32::from(done == task.bytes()) << slot);
    }

    /// Drops finished tasks from the order.
    #[inline]
    pub(super) fn compact(&mut self) {
        let mut kept = 0;
        for nth in 0..if self.live == 0 { 0 } else { self.len } {
            self.order[kept % SLOTS] = self.order[nth % SLOTS];
            kept += (self.live >> self.slot(nth) & 1) as usize;
        }
        self.len = kept;
    }

    /// The unfinished task that comes just before this one on its channel.
    #[inline]
    pub(super) fn ahead_of(&self, task: &Task) -> Option<&Task> {
        self.tasks.get((task.behind & self.live).trailing_zeros() as usize)
    }

    /// How many bytes of a send may have been issued by now, or `None` if no more than have been.
    #[inline(always)]
    pub(super) fn ready_to_send(&self, task: &Task) -> Option<u64> {
        let is_issued = |ahead: &Task| ahead.elems > 0 && ahead.issued == ahead.bytes();
        self.ahead_of(task).is_none_or(is_issued).then(|| self.limit(task, task.issued))?
    }

    /// How many of a task's bytes earlier tasks let it process, or `None` if they stop it at
    /// `reached`.
    #[inline(always)]
    pub(super) fn limit(&self, task: &Task, reached: u64) -> Option<u64> {
        match task.after & self.live {
            0 => Some(task.bytes()),
            earlier => self.limit_under(earlier, task, reached),
        }
    }

    fn limit_under(&self, mut earlier: u32, task: &Task, reached: u64) -> Option<u64> {
        let mut elems = task.elems;
        while earlier != 0 && elems << task.shift > reached {
            elems =
                elems.min(task.clearance(&self.tasks[earlier.trailing_zeros() as usize % SLOTS]));
            earlier &= earlier - 1;
        }
        Some(elems << task.shift).filter(|limit| *limit > reached)
    }
}
