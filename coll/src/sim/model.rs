//! What a simulated cluster is made of, and what its cores' work costs.

use std::time::Duration;

use ringspan_verbs::sim::{DeviceOptions, Drive, FabricOptions};

use crate::Algorithm;
use crate::engine::{Cpu, Executor, Typed};
use crate::kernel::Reduction;

/// Describes a [`super::Cluster`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// How many ranks.
    pub ranks: usize,
    /// The fabric, with the seed. Unless it moves payloads, no buffer is read or written.
    pub fabric: FabricOptions,
    /// Each NIC.
    pub device: DeviceOptions,
    /// NICs a rank.
    pub nics: usize,
    /// As in [`crate::Config`].
    pub queue_pairs: usize,
    /// As in [`crate::Config`].
    pub algorithm: Option<Algorithm>,
    /// As in [`crate::Config`].
    pub reproducible: bool,
    /// As in [`crate::Config`].
    pub timeout: Duration,
    /// Whether ranks find each other as real ones do, which takes memory in the square of their
    /// number. Otherwise they start with the roster in hand.
    pub rendezvous: bool,
    /// The number of the first call, to test its wrap.
    pub first_call: u64,
    /// The speed of a rank's core.
    pub rates: Rates,
}

impl Options {
    /// Ranks with one NIC each, on a fabric that delays and reorders whatever a real one may.
    pub fn new(ranks: usize) -> Options {
        Options {
            ranks,
            fabric: FabricOptions { drive: Drive::Stepped, forbid_rnr: true, ..Default::default() },
            device: DeviceOptions::default(),
            nics: 1,
            queue_pairs: 1,
            algorithm: None,
            reproducible: false,
            timeout: Duration::from_secs(600),
            rendezvous: true,
            first_call: 1,
            rates: Rates { copy_bytes_per_ns: 10.0, reduce_bytes_per_ns: 10.0 },
        }
    }
}

/// How fast a rank handles payload, in bytes written a nanosecond, which is GB/s.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// Copying.
    pub copy_bytes_per_ns: f64,
    /// Reducing.
    pub reduce_bytes_per_ns: f64,
}

/// Charges virtual time for work, and does the work too if the fabric moves payloads.
pub(super) struct Modelled {
    rates: Rates,
    moves_payloads: bool,
    cost_ns: f64,
}

impl Modelled {
    pub(super) fn new(options: &Options) -> Modelled {
        Modelled {
            rates: options.rates,
            moves_payloads: options.fabric.move_payloads,
            cost_ns: 0.0,
        }
    }

    /// The time of the work since this was last asked.
    pub(super) fn take_cost(&mut self) -> Duration {
        Duration::try_from_secs_f64(std::mem::take(&mut self.cost_ns) / 1e9).unwrap_or_default()
    }
}

impl Executor for Modelled {
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize, streaming: bool) {
        self.cost_ns += bytes as f64 / self.rates.copy_bytes_per_ns;
        if self.moves_payloads {
            // SAFETY: the caller's promise is passed on.
            unsafe { Cpu.copy(to, from, bytes, streaming) }
        }
    }

    unsafe fn reduce(
        &mut self,
        reduction: &Reduction,
        into: Typed<*mut u8>,
        from: Typed<*const u8>,
        with: Option<Typed<*const u8>>,
        elems: usize,
        streaming: bool,
    ) {
        self.cost_ns += (elems * reduction.elem_bytes()) as f64 / self.rates.reduce_bytes_per_ns;
        if self.moves_payloads {
            // SAFETY: the caller's promise is passed on.
            unsafe { Cpu.reduce(reduction, into, from, with, elems, streaming) }
        }
    }

    /// What follows the work must not be seen to happen before it has ended.
    fn is_busy(&self) -> bool {
        self.cost_ns > 0.0
    }
}
