//! What a fabric asks of a model of the hosts around it.

use std::time::Duration;

use super::world::{Time, World, duration, picoseconds};

/// Something that takes a caller's CPU time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// Posting one send request, or one chain of receives.
    Post,
    /// A poll that finds this many completions.
    Poll(usize),
    /// Registering this many bytes.
    Register(u64),
}

/// A model of the CPUs that call a fabric's devices, and of the memory that those devices use. It must
/// not call the fabric.
pub trait Hosts: Send {
    /// Charges whoever is calling a device, and says how far its clock is then ahead of the fabric's.
    /// A request reaches its device that much later.
    fn charge(&mut self, effort: Effort) -> Duration;

    /// A device, named by its place in the order in which they were added, moves `bytes` to or from
    /// memory in the `length` of time from `start` on. Says by how much the memory holds it up.
    fn access(&mut self, device: usize, bytes: u64, start: Duration, length: Duration) -> Duration;
}

impl World {
    /// Gives the time on the caller's clock once it has made this effort.
    pub(super) fn charge(&mut self, effort: Effort) -> Time {
        self.now + self.hosts.as_mut().map_or(0, |hosts| picoseconds(hosts.charge(effort)))
    }

    /// By how much a device's memory holds up a segment.
    pub(super) fn memory_delay(
        &mut self,
        nic: usize,
        bytes: u64,
        start: Time,
        length: Time,
    ) -> Time {
        let Some(hosts) = &mut self.hosts else { return 0 };
        picoseconds(hosts.access(nic, bytes, duration(start), duration(length)))
    }
}
