//! The clocks of all ranks' cores and GPUs, and the bandwidth that they share.
//!
//! One rank runs at a time, and for one sweep. The cluster's clock stands still meanwhile, and the
//! rank's own moves ahead of it by all that it is charged. Whatever it sends leaves at the time on its
//! own clock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringspan_proto::transport::shm::sim::Core;
use ringspan_verbs::sim::{Effort, Hosts};

use super::bandwidth::Bandwidth;
use super::costs::Machine;

/// What a rank has asked of its GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuCounts {
    /// Kernels launched.
    pub launches: u64,
    /// Copies queued.
    pub copies: u64,
}

/// Keeps the time of a cluster's ranks. Clones share it.
#[derive(Clone)]
pub struct Meter(pub(super) Arc<Mutex<State>>);

/// Times are in nanoseconds. A *host* is a process, named by its rank at the start.
pub(super) struct State {
    pub(super) machine: Machine,
    ranks_per_node: usize,
    nics_per_node: usize,
    /// The cluster's time.
    pub(super) now: f64,
    /// Work that is done while no host runs, as by a switch, is free.
    running: Option<usize>,
    /// The running host's time, and what that was at its last lap.
    pub(super) clock: f64,
    lap: f64,
    /// For each host, its CPU time since the loads were last taken.
    cores: Vec<f64>,
    /// For each node.
    memories: Vec<Bandwidth>,
    /// For each host, if they have them.
    pub(super) gpus: Vec<Gpu>,
    /// When hosts see a flag, or the end of their GPU's work.
    alarms: BinaryHeap<Reverse<(Duration, usize)>>,
    registrations: u64,
}

#[derive(Clone)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only that feature models GPUs"))]
pub(super) struct Gpu {
    pub(super) memory: Bandwidth,
    /// Inbound, and then outbound.
    pub(super) neighbours: [Bandwidth; 2],
    pub(super) host: [Bandwidth; 2],
    /// For each of its streams, the time in use since the loads were last taken.
    pub(super) streams: Vec<f64>,
    pub(super) counts: GpuCounts,
    /// How many bytes of its addresses have been given out.
    pub(super) allocated: u64,
}

/// Rounds up, so that a host that is woken at a time finds that it has come.
#[expect(clippy::cast_possible_truncation, reason = "it saturates after centuries")]
pub(super) fn duration(ns: f64) -> Duration {
    Duration::from_nanos(ns.ceil() as u64)
}

fn nanos(time: Duration) -> f64 {
    time.as_nanos() as f64
}

impl State {
    pub(super) fn spend(&mut self, ns: f64) {
        if let Some(host) = self.running {
            self.clock += ns;
            self.cores[host] += ns;
        }
    }

    pub(super) fn set_alarm(&mut self, host: usize, at: f64) -> Duration {
        self.alarms.push(Reverse((duration(at), host)));
        duration(at)
    }

    fn charge(&mut self, effort: Effort) {
        let machine = self.machine;
        self.spend(match effort {
            Effort::Poll(0) => machine.empty_poll_ns,
            Effort::Poll(completions) => completions as f64 * machine.completion_ns,
            Effort::Register(bytes) => {
                machine.register_ns + bytes as f64 / machine.register_bytes_per_ns
            }
            _ => machine.post_ns,
        });
        let registers = self.running.is_some() && matches!(effort, Effort::Register(_));
        self.registrations += u64::from(registers);
    }
}

impl Meter {
    pub(in crate::sim) fn new(
        machine: Machine,
        hosts: usize,
        ranks_per_node: usize,
        nics_per_node: usize,
    ) -> Meter {
        let both_ways = |rate| [Bandwidth::new(rate), Bandwidth::new(rate)];
        let gpu = machine.gpu.map(|costs| Gpu {
            memory: Bandwidth::new(costs.rates.memory_bytes_per_ns),
            neighbours: both_ways(costs.neighbour_bytes_per_ns),
            host: both_ways(costs.host_bytes_per_ns),
            streams: Vec::new(),
            counts: GpuCounts::default(),
            allocated: 0,
        });
        let memory = Bandwidth::new(machine.cpu.memory_bytes_per_ns);
        Meter(Arc::new(Mutex::new(State {
            machine,
            ranks_per_node,
            nics_per_node,
            now: 0.0,
            running: None,
            clock: 0.0,
            lap: 0.0,
            cores: vec![0.0; hosts],
            memories: vec![memory; hosts.div_ceil(ranks_per_node)],
            gpus: gpu.map_or(Vec::new(), |gpu| vec![gpu; hosts]),
            alarms: BinaryHeap::new(),
            registrations: 0,
        })))
    }

    /// The rank that is running, by its number at the start, and the time that it has spent since it
    /// began to run or since the last lap. A subscriber to the engine's events draws a timeline from it.
    pub fn lap(&self) -> Option<(usize, Range<Duration>)> {
        let state = &mut *self.0.lock();
        let start = std::mem::replace(&mut state.lap, state.clock);
        Some((state.running?, duration(start)..duration(state.clock)))
    }

    /// What a rank, by its number at the start, has asked of its GPU so far.
    pub fn gpu_counts(&self, host: usize) -> GpuCounts {
        self.0.lock().gpus.get(host).map(|gpu| gpu.counts).unwrap_or_default()
    }

    /// Charges a host for what `action` does from `now` on, and gives the time at which that ends.
    pub(in crate::sim) fn run<T>(
        &self,
        host: usize,
        now: Duration,
        action: impl FnOnce() -> T,
    ) -> (T, Duration) {
        let mut state = self.0.lock();
        state.now = nanos(now);
        (state.running, state.clock, state.lap) = (Some(host), state.now, state.now);
        drop(state);
        let outcome = action();
        let state = &mut *self.0.lock();
        state.running = None;
        (outcome, now + duration(state.clock - state.now))
    }

    /// Charges the running host for a copy or a reduction that writes `bytes`. If threads share it, one
    /// flag hands it out and another reports its end.
    pub(super) fn work(&self, bytes: u64, reduces: bool, threads: usize) {
        let state = &mut *self.0.lock();
        let (Some(host), rates) = (state.running, state.machine.cpu) else { return };
        let (rate, operands) = match reduces {
            true => (rates.reduce_bytes_per_ns, 3.0),
            false => (rates.copy_bytes_per_ns, 2.0),
        };
        let (bytes, memory) = (bytes as f64, &mut state.memories[host / state.ranks_per_node]);
        let end =
            memory.reserve(state.now, state.clock, bytes / rate / threads as f64, operands * bytes);
        let flags = if threads > 1 { 2.0 * state.machine.flag_ns } else { 0.0 };
        state.spend(end - state.clock + flags);
    }

    pub(in crate::sim) fn next_alarm(&self) -> Option<Duration> {
        self.0.lock().alarms.peek().map(|Reverse((at, _))| *at)
    }

    /// Appends the hosts whose alarms are due.
    pub(in crate::sim) fn take_alarms(&self, now: Duration, into: &mut Vec<usize>) {
        let alarms = &mut self.0.lock().alarms;
        while let Some(&Reverse((_, host))) = alarms.peek().filter(|Reverse((at, _))| *at <= now) {
            alarms.pop();
            into.push(host);
        }
    }

    /// How often memory has been registered in a call.
    pub(in crate::sim) fn registrations(&self) -> u64 {
        self.0.lock().registrations
    }

    /// For each kind of resource, how long the busiest has been in use since the last call.
    pub(in crate::sim) fn take_loads(&self) -> [(&'static str, Duration); 6] {
        fn most<'a>(all: impl IntoIterator<Item = &'a mut Bandwidth>) -> f64 {
            all.into_iter().map(Bandwidth::take_load).fold(0.0, f64::max)
        }
        fn longest<'a>(all: impl IntoIterator<Item = &'a mut f64>) -> f64 {
            all.into_iter().map(std::mem::take).fold(0.0, f64::max)
        }
        let State { cores, memories, gpus, .. } = &mut *self.0.lock();
        [
            ("nvlink", most(gpus.iter_mut().flat_map(|gpu| &mut gpu.neighbours))),
            ("pcie", most(gpus.iter_mut().flat_map(|gpu| &mut gpu.host))),
            ("gpu_memory", most(gpus.iter_mut().map(|gpu| &mut gpu.memory))),
            ("memory", most(memories)),
            ("gpu_stream", longest(gpus.iter_mut().flat_map(|gpu| &mut gpu.streams))),
            ("core", longest(cores)),
        ]
        .map(|(name, ns)| (name, duration(ns)))
    }
}

impl fmt::Debug for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Meter").finish_non_exhaustive()
    }
}

impl Hosts for Meter {
    fn charge(&mut self, effort: Effort) -> Duration {
        let state = &mut *self.0.lock();
        state.charge(effort);
        state.running.map_or(Duration::ZERO, |_| duration(state.clock - state.now))
    }

    /// Where there are GPUs, a NIC is taken to use the memory of the one beside it.
    fn access(&mut self, device: usize, bytes: u64, start: Duration, length: Duration) -> Duration {
        let state = &mut *self.0.lock();
        let memory = match state.gpus.is_empty() {
            true => state.memories.get_mut(device / state.nics_per_node),
            false => (state.gpus.get_mut(device * state.ranks_per_node / state.nics_per_node))
                .map(|gpu| &mut gpu.memory),
        };
        let (start, length) = (nanos(start), nanos(length));
        let end = memory.map_or(0.0, |it| it.reserve(state.now, start, length, bytes as f64));
        duration((end - start - length).round())
    }
}

impl Core for Meter {
    fn charge(&self, effort: Effort) {
        self.0.lock().charge(effort);
    }

    fn now(&self) -> Duration {
        duration(self.0.lock().clock)
    }

    fn signal(&self, job_rank: u32) -> Duration {
        let state = &mut *self.0.lock();
        state.set_alarm(job_rank as usize, state.clock + state.machine.flag_ns)
    }
}
