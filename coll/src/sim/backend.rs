//! The backend of a simulated rank, which charges virtual time for its work.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringspan_proto::Result;
use ringspan_proto::transport::{Copier, Sent, Target, Transports};
use ringspan_verbs::Device;
use ringspan_verbs::sim::Fabric;

use super::Host;
use super::model::{Options, Rates};
use crate::backend::cpu::Cpu;
use crate::call::{Call, Stats};
use crate::engine::{Backend, Manner, Memories, Outgoing, Refusal, Work};

/// The nanoseconds of work that a rank has been charged, and has yet to spend.
#[derive(Clone, Default)]
pub(super) struct Cost(Arc<Mutex<f64>>);

impl Cost {
    pub(super) fn take(&self) -> Duration {
        Duration::from_secs_f64(std::mem::take(&mut *self.0.lock()) / 1e9)
    }
}

/// Charges virtual time for each copy and reduction. If the fabric moves payloads, it also has the
/// CPU backend do the work.
pub(super) struct ModelledBackend {
    cpu: Cpu,
    moves_payloads: bool,
    rates: Rates,
    cost: Cost,
    fabric: Fabric,
    devices: Vec<Device>,
}

impl ModelledBackend {
    /// The backend of `host`, whose clock and NICs it delays.
    pub(super) fn new(
        cpu: Cpu,
        options: &Options,
        fabric: &Fabric,
        host: &Host,
    ) -> ModelledBackend {
        ModelledBackend {
            cpu,
            moves_payloads: options.fabric.move_payloads,
            rates: options.rates,
            cost: host.cost.clone(),
            fabric: fabric.clone(),
            devices: host.devices.clone(),
        }
    }

    /// Adds the time that some work takes. The NICs' posts are delayed as well, because a transport
    /// posts a chunk as soon as it has staged it, and the transfer must not start before the copy ends.
    fn charge(&mut self, bytes: u64, bytes_per_ns: f64) {
        let mut cost_ns = self.cost.0.lock();
        *cost_ns += bytes as f64 / bytes_per_ns;
        let time = Duration::from_secs_f64(*cost_ns / 1e9);
        self.devices.iter().for_each(|device| self.fabric.delay_posts(device, time));
    }
}

impl Copier for ModelledBackend {
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize, target: Target) -> bool {
        self.charge(bytes as u64, self.rates.copy_bytes_per_ns);
        // SAFETY: the caller's promise is passed on.
        self.moves_payloads && unsafe { self.cpu.copy(to, from, bytes, target) }
    }
}

impl Backend for ModelledBackend {
    fn serves(&self, call: &Call) -> bool {
        self.cpu.serves(call)
    }

    unsafe fn begin_call(
        &mut self,
        call: &Call,
        timeout: Duration,
        memories: &mut Memories,
        transports: &Transports,
    ) -> std::result::Result<Manner, Refusal> {
        // SAFETY: the caller's promise is passed on.
        let manner = unsafe { self.cpu.begin_call(call, timeout, memories, transports)? };
        Ok(Manner { can_be_busy: true, ..manner })
    }

    /// Holds the engine back until the charged time has passed, so that no later step starts early.
    fn is_busy(&self) -> bool {
        *self.cost.0.lock() > 0.0
    }

    unsafe fn run(&mut self, work: &Work) -> Result<()> {
        let Rates { copy_bytes_per_ns, reduce_bytes_per_ns } = self.rates;
        match work.reduction {
            Some(it) => self.charge(work.elems * it.dtype().bytes(), reduce_bytes_per_ns),
            None => self.charge(work.bytes, copy_bytes_per_ns),
        }
        // SAFETY: the caller's promise is passed on.
        if self.moves_payloads { unsafe { self.cpu.run(work) } } else { Ok(()) }
    }

    unsafe fn send(
        &mut self,
        send: &Outgoing<'_>,
        transports: &mut Transports,
        _: &mut Stats,
    ) -> Result<Option<Sent>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { send.send(transports, self) }
    }
}
