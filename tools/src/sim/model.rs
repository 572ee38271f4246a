//! The flags that describe a modelled cluster.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use ringspan::sim::{Options, Rates};
use serde::Serialize;

/// The hardware of each rank. The JSON holds these under the same names.
#[derive(Clone, clap::Args, Serialize)]
pub(crate) struct Model {
    /// The rate of each NIC in each direction, in Gb/s
    #[arg(long, value_name = "RATE", default_value_t = 400.0, value_parser = within(1.0..=1e5))]
    link_gbps: f64,

    /// The time from any NIC to any other, in microseconds
    #[arg(long, value_name = "TIME", default_value_t = 1.0, value_parser = within(0.0..=1e3))]
    hop_us: f64,

    /// The time that a NIC takes to start a message, in nanoseconds
    #[arg(long, value_name = "TIME", default_value_t = 50.0, value_parser = within(0.0..=1e6))]
    message_ns: f64,

    /// NICs on each rank
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=8))]
    pub(super) nics: u8,

    /// Put the ranks under a tree of switches that aggregate, each with this many children
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=256))]
    fan_in: Option<u32>,

    /// How fast a rank copies, in GB/s; a CPU core does about 10
    #[arg(long = "copy-rate", value_name = "RATE", value_parser = within(RATES))]
    #[arg(default_value_t = Rates::GPU.copy_bytes_per_ns)]
    copy_rate: f64,

    /// How fast a rank reduces, in GB/s of output; a CPU core does about 5
    #[arg(long = "reduce-rate", value_name = "RATE", value_parser = within(RATES))]
    #[arg(default_value_t = Rates::GPU.reduce_bytes_per_ns)]
    reduce_rate: f64,

    /// How fast a Buffer is registered with one NIC, in GB/s
    #[arg(long = "register-rate", value_name = "RATE", value_parser = within(RATES))]
    #[arg(default_value_t = 10.0)]
    register_rate: f64,
}

const RATES: RangeInclusive<f64> = 0.1..=1e6;

fn within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

impl Model {
    pub(super) fn options(&self, ranks: usize) -> Options {
        let mut options = Options::modelled(ranks);
        let timing = &mut options.fabric.timing;
        timing.link_gbps = self.link_gbps;
        timing.hop_latency = Duration::from_secs_f64(self.hop_us / 1e6);
        timing.per_message = Duration::from_secs_f64(self.message_ns / 1e9);
        options.nics = self.nics.into();
        options.fan_in = self.fan_in;
        options.rates =
            Rates { copy_bytes_per_ns: self.copy_rate, reduce_bytes_per_ns: self.reduce_rate };
        options
    }

    /// The time to register `bytes` with all of a rank's NICs.
    pub(super) fn register_seconds(&self, bytes: u64) -> f64 {
        bytes as f64 * f64::from(self.nics) / self.register_rate / 1e9
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Model {
            link_gbps,
            hop_us,
            message_ns,
            nics,
            fan_in,
            copy_rate,
            reduce_rate,
            register_rate,
        } = self;
        writeln!(f, "NICs {nics} x {link_gbps} Gb/s, hop {hop_us} us, message {message_ns} ns")?;
        if let Some(fan_in) = fan_in {
            writeln!(f, "switches that aggregate, with {fan_in} children each")?;
        }
        write!(f, "copy {copy_rate} GB/s, reduce {reduce_rate} GB/s, register {register_rate} GB/s")
    }
}
