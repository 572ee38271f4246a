//! Decides how long a waiting call keeps its core before it sleeps.
//!
//! Waking a sleeper costs tens of microseconds, and on a busy virtual machine milliseconds, so a rank that works
//! should not sleep. One that is mostly idle should. So a rank may yield for as much CPU time as it has spent on
//! anything else, and for a while in any case if its recent waits were all brief.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// Idle sweeps before the first yield: a few microseconds, which is longer than a peer that is
/// running takes to answer.
const SPINS: u32 = 200;
/// A wait is brief up to this long.
const BRIEF_TIME: Duration = Duration::from_millis(1);
/// After a longer one, it takes this many brief ones to show that the rank is busy again.
const BRIEF_WAITS: u8 = 8;
/// A busy rank waits this long before it reads its CPU time, which takes a system call.
const UNCOUNTED_TIME: Duration = Duration::from_micros(50);
/// No wait yields for longer.
const LONGEST_TIME: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Politeness {
    /// Spinning would keep another rank from running.
    is_crowded: bool,
    /// How many more brief waits it takes before the rank counts as busy again.
    brief_waits_needed: u8,
    /// The CPU time that was left to yield for when the thread had used `counted`.
    credit: Duration,
    counted: Duration,
    /// How long the current wait has lasted, and the thread's CPU time at which it must stop yielding.
    waited: Duration,
    limit: Option<Duration>,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

impl Politeness {
    pub(super) fn new(is_crowded: bool) -> Politeness {
        Politeness { is_crowded, ..Politeness::default() }
    }

    /// How many idle sweeps may come before a wait begins.
    #[inline]
    pub(super) fn spins(&self) -> u32 {
        if self.is_crowded || self.brief_waits_needed > 0 { 0 } else { SPINS }
    }

    /// Whether a wait that has lasted this long should yield once more, and not sleep.
    pub(super) fn may_yield(&mut self, waited: Duration) -> bool {
        self.may_yield_at(waited, cpu_time)
    }

    fn may_yield_at(&mut self, waited: Duration, cpu_time: impl Fn() -> Duration) -> bool {
        self.waited = waited;
        let is_busy = self.brief_waits_needed == 0;
        if waited >= LONGEST_TIME || is_busy && waited < UNCOUNTED_TIME {
            return waited < LONGEST_TIME;
        }
        let now = cpu_time();
        let earned = (self.credit + now.saturating_sub(self.counted)).min(LONGEST_TIME);
        now < *self.limit.get_or_insert(now + earned) || is_busy && waited < BRIEF_TIME
    }

    /// The current wait has lasted this long by the end of a sleep.
    pub(super) fn note_sleep(&mut self, waited: Duration) {
        self.waited = waited;
    }

    #[inline(never)]
    pub(super) fn end_wait(&mut self) {
        self.end_wait_at(cpu_time);
    }

    fn end_wait_at(&mut self, cpu_time: impl Fn() -> Duration) {
        self.brief_waits_needed = if self.waited < BRIEF_TIME {
            self.brief_waits_needed.saturating_sub(1)
        } else {
            BRIEF_WAITS
        };
        if let Some(limit) = self.limit.take() {
            self.counted = cpu_time();
            self.credit = limit.saturating_sub(self.counted);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The microseconds for which the last of 100 waits yields, if the rank works for `work` before each.
    fn yielded(work: u64, wait: u64) -> u64 {
        let (mut politeness, mut cpu, mut last) = (Politeness::new(false), 0, 0);
        let at = Duration::from_micros;
        for _ in 0..100 {
            cpu += work;
            last = (0..wait)
                .find(|it| !politeness.may_yield_at(at(*it), || at(cpu + it)))
                .unwrap_or(wait);
            cpu += last;
            politeness.note_sleep(at(wait));
            politeness.end_wait_at(|| at(cpu));
        }
        last
    }

    #[test]
    fn a_rank_yields_through_brief_waits_and_otherwise_for_as_long_as_it_works() {
        assert_eq!(yielded(1, 900), 900);
        assert_eq!(yielded(20, 5000), 20);
        assert_eq!(yielded(6000, 5000), 5000);
        assert_eq!(yielded(50_000, 50_000), 10_000);
    }
}
