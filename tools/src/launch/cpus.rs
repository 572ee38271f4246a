//! Chooses the CPU of each rank.

use std::collections::HashMap;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// How ranks are tied to the CPUs that the launcher may use.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Bind {
    /// One CPU each, shared in turn if there are too few
    Core,
    /// One CPU each if there are enough, and otherwise any
    Auto,
    /// Any CPU
    None,
}

/// The CPUs that ranks take in turn; empty if they are not bound.
pub(super) struct Placement(Vec<usize>);

impl Placement {
    pub(super) fn new(bind: Bind, ranks: usize) -> nix::Result<Self> {
        if bind == Bind::None {
            return Ok(Self(Vec::new()));
        }
        let mask = sched_getaffinity(THIS_THREAD)?;
        let allowed: Vec<_> =
            (0..CpuSet::count()).filter(|&cpu| mask.is_set(cpu) == Ok(true)).collect();
        if bind == Bind::Auto && allowed.len() < ranks {
            return Ok(Self(Vec::new()));
        }
        Ok(Self(whole_cores_first(allowed, core_of)))
    }

    /// Binds the calling process as `rank`.
    pub(super) fn apply(&self, rank: usize) -> nix::Result<()> {
        let Some(turn) = rank.checked_rem(self.0.len()) else { return Ok(()) };
        let mut mask = CpuSet::new();
        mask.set(self.0[turn])?;
        sched_setaffinity(THIS_THREAD, &mask)
    }
}

/// A name that the hardware threads of one core have in common.
fn core_of(cpu: usize) -> String {
    let siblings = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    std::fs::read_to_string(siblings).unwrap_or_else(|_| cpu.to_string())
}

/// Orders CPUs so that no core gets a second rank before every core has one.
fn whole_cores_first(cpus: Vec<usize>, core_of: impl Fn(usize) -> String) -> Vec<usize> {
    let mut threads_seen = HashMap::<String, usize>::new();
    let mut ordered: Vec<_> = cpus
        .into_iter()
        .map(|cpu| (*threads_seen.entry(core_of(cpu)).and_modify(|n| *n += 1).or_default(), cpu))
        .collect();
    ordered.sort_unstable();
    ordered.into_iter().map(|(_, cpu)| cpu).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sibling_threads_come_after_all_cores() {
        let adjacent = |cpu: usize| (cpu / 2).to_string();
        assert_eq!(whole_cores_first(vec![0, 1, 2, 3, 4, 5], adjacent), [0, 2, 4, 1, 3, 5]);
        assert_eq!(whole_cores_first(vec![1, 2, 3, 5], adjacent), [1, 2, 5, 3]);
    }
}
