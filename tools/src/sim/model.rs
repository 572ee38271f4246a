//! The flags that describe a modelled cluster.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use ringspan::sim::{Machine, Options};
use serde::Serialize;

use crate::UsageError;
use crate::sweep::name_of;

const MAX_NODE_NICS: u8 = 32;
const MAX_RANK_NICS: u8 = 8;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    /// Arrays in host memory, which a rank's threads work on
    Cpu,
    /// Arrays on a GPU for each rank, with NVLink inside a node
    Gpu,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Routing {
    /// Data takes whichever spine is free
    Adaptive,
    /// Each queue pair keeps to one spine
    Static,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Rails {
    /// Every NIC reaches every other
    Joined,
    /// A NIC reaches only those with the same place in their nodes
    Isolated,
}

/// The cluster's hardware. The JSON holds these under the same names, with the defaults filled in.
#[derive(Clone, clap::Args, Serialize)]
pub(crate) struct Model {
    /// What a rank's arrays are on, and so what its work costs
    #[arg(long, value_enum, default_value_t = Kind::Cpu)]
    machine: Kind,

    /// How many consecutive ranks share a node
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    ranks_per_node: u16,

    /// The rate of each NIC in each direction, in Gb/s
    #[arg(long, value_name = "RATE", default_value_t = 400.0, value_parser = within(0.01..=1e5))]
    link_gbps: f64,

    /// The time from any NIC to any other, in microseconds
    #[arg(long, value_name = "TIME", default_value_t = 1.0, value_parser = within(0.0..=1e3))]
    hop_us: f64,

    /// The time that a NIC takes to start a message, in nanoseconds
    #[arg(long, value_name = "TIME", default_value_t = 50.0, value_parser = within(0.0..=1e6))]
    message_ns: f64,

    /// Threads that share each rank's copies and reductions on the host, up to 64
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=64))]
    threads: u8,

    /// NICs for each rank, up to 32 on a node
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_RANK_NICS)))]
    nics: u8,

    /// NICs on each node, which its ranks share out, in place of --nics
    #[arg(long, value_name = "N", conflicts_with = "nics")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_NODE_NICS)))]
    node_nics: Option<u8>,

    /// How many nodes are on each leaf switch
    #[arg(long, value_name = "N", default_value_t = 32)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    leaf_ports: u16,

    /// How many times as many links a leaf has to nodes as to spines
    #[arg(long, value_name = "RATIO", default_value_t = 1.0, value_parser = within(1.0..=1024.0))]
    oversubscription: f64,

    /// How the switches choose a spine
    #[arg(long, value_enum, default_value_t = Routing::Adaptive)]
    routing: Routing,

    /// Whether the rails reach each other
    #[arg(long, value_enum, default_value_t = Rails::Joined)]
    rails: Rails,

    /// Put the nodes under a tree of switches that aggregate, each with this many children
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=256))]
    fan_in: Option<u32>,

    /// How fast a rank copies, in GB/s [default: 10, or 1500 on gpu]
    #[arg(long, value_name = "RATE", value_parser = within(RATES))]
    copy_rate: Option<f64>,

    /// How fast a rank reduces, in GB/s of output [default: 5, or 1000 on gpu]
    #[arg(long, value_name = "RATE", value_parser = within(RATES))]
    reduce_rate: Option<f64>,

    /// All traffic of a node's memory, or of a GPU's, in GB/s [default: 300, or 3000 on gpu]
    #[arg(long, value_name = "RATE", value_parser = within(RATES))]
    memory_rate: Option<f64>,

    /// How fast memory is registered with one NIC, in GB/s, after 16 us [default: 16.7]
    #[arg(long, value_name = "RATE", value_parser = within(RATES))]
    register_rate: Option<f64>,
}

const RATES: RangeInclusive<f64> = 0.1..=1e6;

fn within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

impl Model {
    fn node_nics(&self) -> usize {
        let for_each_rank = usize::from(self.nics) * usize::from(self.ranks_per_node);
        self.node_nics.map_or(for_each_rank.min(MAX_NODE_NICS.into()), usize::from)
    }

    pub(super) fn has_neighbours(&self) -> bool {
        self.ranks_per_node > 1
    }

    /// The NICs that a rank uses.
    pub(super) fn rank_nics(&self) -> usize {
        self.node_nics().div_ceil(self.ranks_per_node.into())
    }

    fn machine(&self) -> Machine {
        let mut machine = if self.machine == Kind::Gpu { Machine::GPU } else { Machine::CPU };
        let rates = machine.rates_mut();
        rates.copy_bytes_per_ns = self.copy_rate.unwrap_or(rates.copy_bytes_per_ns);
        rates.reduce_bytes_per_ns = self.reduce_rate.unwrap_or(rates.reduce_bytes_per_ns);
        rates.memory_bytes_per_ns = self.memory_rate.unwrap_or(rates.memory_bytes_per_ns);
        machine.register_bytes_per_ns = self.register_rate.unwrap_or(machine.register_bytes_per_ns);
        machine
    }

    /// The same cluster, with no value left to a default.
    pub(super) fn filled_in(&self) -> Model {
        let machine = self.machine();
        Model {
            node_nics: self.node_nics().try_into().ok(),
            copy_rate: Some(machine.rates().copy_bytes_per_ns),
            reduce_rate: Some(machine.rates().reduce_bytes_per_ns),
            memory_rate: Some(machine.rates().memory_bytes_per_ns),
            register_rate: Some(machine.register_bytes_per_ns),
            ..self.clone()
        }
    }

    pub(super) fn options(&self, ranks: usize) -> Result<Options, UsageError> {
        let Model { ranks_per_node, leaf_ports, oversubscription, .. } = *self;
        if usize::from(ranks_per_node) > ranks {
            return Err(UsageError(format!(
                "--ranks-per-node {ranks_per_node} is over --ranks {ranks}"
            )));
        } else if self.rank_nics() > MAX_RANK_NICS.into() {
            return Err(UsageError(format!(
                "--node-nics {} gives a rank more than {MAX_RANK_NICS}, the most that it uses",
                self.node_nics()
            )));
        } else if oversubscription > leaf_ports.into() {
            return Err(UsageError(format!(
                "--oversubscription {oversubscription} leaves a leaf of {leaf_ports} ports no link to a spine"
            )));
        }
        let mut options = Options::modelled(ranks);
        let timing = &mut options.fabric.timing;
        timing.link_gbps = self.link_gbps;
        timing.hop_latency = Duration::from_secs_f64(self.hop_us / 1e6);
        timing.per_message = Duration::from_secs_f64(self.message_ns / 1e9);
        options.wiring.leaf_ports = leaf_ports.into();
        options.wiring.oversubscription = oversubscription;
        options.wiring.is_adaptive = self.routing == Routing::Adaptive;
        options.wiring.isolates_rails = self.rails == Rails::Isolated;
        options.ranks_per_node = ranks_per_node.into();
        options.nics = self.node_nics();
        options.threads = self.threads.into();
        options.fan_in = self.fan_in;
        options.machine = self.machine();
        Ok(options)
    }

    /// The time to register an array with all of a rank's NICs.
    pub(super) fn register_seconds(&self, bytes: u64) -> f64 {
        let machine = self.machine();
        let each_ns = machine.register_ns + bytes as f64 / machine.register_bytes_per_ns;
        if bytes == 0 { 0.0 } else { self.rank_nics() as f64 * each_ns / 1e9 }
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Model { ranks_per_node, link_gbps, hop_us, message_ns, leaf_ports, .. } = self;
        let (machine, nics) = (self.machine(), self.node_nics());
        writeln!(
            f,
            "machine {}, ranks {ranks_per_node} a node, NICs {nics} x {link_gbps} Gb/s a node, hop {hop_us} us, message {message_ns} ns",
            name_of(&self.machine)
        )?;
        writeln!(
            f,
            "leaves of {leaf_ports} nodes, oversubscription {}, routing {}, rails {}",
            self.oversubscription,
            name_of(&self.routing),
            name_of(&self.rails)
        )?;
        if let Some(fan_in) = self.fan_in {
            writeln!(f, "switches that aggregate, with {fan_in} children each")?;
        }
        if self.threads > 1 {
            writeln!(f, "{} threads a rank", self.threads)?;
        }
        let rates = machine.rates();
        write!(
            f,
            "copy {} GB/s, reduce {} GB/s, memory {} GB/s, register {:.1} GB/s",
            rates.copy_bytes_per_ns,
            rates.reduce_bytes_per_ns,
            rates.memory_bytes_per_ns,
            machine.register_bytes_per_ns
        )
    }
}
