//! What a simulated cluster is made of.

use std::time::Duration;

use ringspan_verbs::sim::{DeviceOptions, Drive, FabricOptions};

use super::Fault;
use crate::schedule::Algorithm;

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
    /// How many of those, the last ones, are spares: a rank uses them only for a peer that its other
    /// NICs do not reach.
    pub spare_nics: usize,
    /// As in [`crate::Config`].
    pub queue_pairs: usize,
    /// As in [`crate::Config`].
    pub algorithm: Option<Algorithm>,
    /// As in [`crate::Config`].
    pub reproducible: bool,
    /// As in [`crate::Config`].
    pub timeout: Duration,
    /// Whether ranks find each other and their rails as real ones do, which takes memory in the square of their
    /// number. Otherwise they start with the peer table in hand.
    pub rendezvous: bool,
    /// The number of the first call, to test its wrap.
    pub first_call: u64,
    /// The speed of a rank's core.
    pub rates: Rates,
    /// If set, the ranks are under a tree of switches that aggregate, each with this many children.
    pub fan_in: Option<u32>,
    /// Faults, with their times from the beginning, which may lie in the start-up.
    pub faults: Vec<(Duration, Fault)>,
    /// Whether to look for transfers that use a call's output after it has returned.
    pub audit: bool,
}

impl Options {
    /// Ranks with one NIC each, on a fabric that delays and reorders whatever a real one may.
    pub fn new(ranks: usize) -> Options {
        Options {
            ranks,
            fabric: FabricOptions { drive: Drive::Stepped, forbid_rnr: true, ..Default::default() },
            device: DeviceOptions::default(),
            nics: 1,
            spare_nics: 0,
            queue_pairs: 1,
            algorithm: None,
            reproducible: false,
            timeout: Duration::from_secs(600),
            rendezvous: true,
            first_call: 1,
            rates: Rates::CPU,
            fan_in: None,
            faults: Vec::new(),
            audit: false,
        }
    }

    /// Ranks that only take time: the fabric keeps to its timing and moves no payload, and there is
    /// no rendezvous.
    pub fn modelled(ranks: usize) -> Options {
        let mut options = Options::new(ranks);
        options.fabric.scramble = false;
        options.fabric.move_payloads = false;
        options.rendezvous = false;
        options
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

impl Rates {
    /// One CPU core, on arrays that do not fit in its cache.
    pub const CPU: Rates = Rates { copy_bytes_per_ns: 10.0, reduce_bytes_per_ns: 5.0 };
    /// A GPU with 3 TB/s of memory bandwidth. A copy moves two bytes for each that it writes, and a
    /// reduction three.
    pub const GPU: Rates = Rates { copy_bytes_per_ns: 1500.0, reduce_bytes_per_ns: 1000.0 };
}
