//! A GPU that only takes time. The real backend runs on it.
//!
//! Its addresses lie beyond any host's and name their GPU, so an operand's address says which link it
//! crosses. Nothing is ever stored at one.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use ringspan_gdr::{Error, Form, Move, Reduction, Result, Scope};
use ringspan_proto::limits::to_usize;
use ringspan_proto::memory::{Export, GpuMemory, Mapper, Region, RegionGuard};
use ringspan_proto::transport::Copier;

use super::costs::GpuCosts;
use super::cpu::ModelledCpu;
use super::meter::{Meter, State, duration};
use super::unbacked::Unbacked;
use crate::backend::cpu::{Cpu, CpuProfile};
use crate::backend::cuda::device::{Device, Operand, PinnedPages, Queue};
use crate::backend::cuda::memory::{address, pointer};
use crate::backend::cuda::scratch::ScratchPool;
use crate::call::Span;

const FIRST_ADDRESS: u64 = 1 << 62;
/// Each GPU has 2 to this power of addresses, which are never used twice.
const ADDRESS_BITS: u32 = 46;
const PAGE_BYTES: u64 = 2 << 20;
const INBOUND: usize = 0;
const OUTBOUND: usize = 1;

/// The host whose GPU has an address, or `None` for host memory.
fn owner(address: u64) -> Option<usize> {
    address.checked_sub(FIRST_ADDRESS).map(|offset| to_usize(offset >> ADDRESS_BITS))
}

#[derive(Clone, Debug)]
pub(in crate::sim) struct ModelledGpu {
    pub(in crate::sim) host: usize,
    pub(in crate::sim) costs: GpuCosts,
    pub(in crate::sim) meter: Meter,
}

impl ModelledGpu {
    /// Memory that is in no region.
    pub(in crate::sim) fn reserve(&self, bytes: u64) -> Result<*mut u8> {
        let allocated = &mut self.meter.0.lock().gpus[self.host].allocated;
        let start = FIRST_ADDRESS + ((self.host as u64) << ADDRESS_BITS) + *allocated;
        let end = allocated.saturating_add(bytes);
        if end >= 1 << ADDRESS_BITS {
            return Err(Error::Invalid(format!(
                "a modelled GPU has no room for {bytes} more bytes"
            )));
        }
        *allocated = end.next_multiple_of(PAGE_BYTES);
        Ok(pointer(start))
    }
}

/// Every allocation has this number, since no address is used twice.
const ALLOCATION: u64 = 1;

struct Exportable;

impl GpuMemory for Exportable {
    fn allocation(&self) -> u64 {
        ALLOCATION
    }

    fn patience(&self) -> Duration {
        Duration::ZERO
    }

    fn export(&self) -> std::result::Result<Export, String> {
        Ok(Export::Address("modelled".to_owned()))
    }

    fn share(&self) -> std::result::Result<Vec<u8>, String> {
        Ok(Vec::new())
    }
}

impl PinnedPages for Unbacked {
    fn start(&self) -> *mut u8 {
        self.start()
    }
}

impl Device for ModelledGpu {
    fn locate(&self, Span { start, bytes }: Span) -> Result<u64> {
        let refusal =
            || format!("the {bytes} bytes at {start:?} are not on this rank's modelled GPU");
        let is_own = owner(address(start)) == Some(self.host);
        is_own.then_some(ALLOCATION).ok_or_else(|| Error::Invalid(refusal()))
    }

    fn alloc(&self, bytes: u64) -> Result<(RegionGuard, u64)> {
        let start = self.reserve(bytes)?;
        // SAFETY: the addresses are never given out again, and nothing reads or writes them.
        Ok((unsafe { Region::on_gpu(start, to_usize(bytes), Arc::new(Exportable)) }, ALLOCATION))
    }

    fn alloc_pinned(&self, bytes: u64) -> Result<Box<dyn PinnedPages>> {
        let pages = Unbacked::new(to_usize(bytes));
        Ok(Box::new(pages.map_err(|error| Error::Unavailable(error.to_string()))?))
    }

    fn scratch_pool(&self) -> Arc<ScratchPool> {
        Arc::default()
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        let streams = &mut self.meter.0.lock().gpus[self.host].streams;
        streams.push(0.0);
        let (gpu, index) = (self.clone(), streams.len() - 1);
        Ok(Box::new(ModelledStream { gpu, index, free: 0.0, unfinished: VecDeque::new() }))
    }

    fn pci_address(&self) -> &str {
        "modelled"
    }

    /// From Hopper on, a NIC's writes need no flush.
    fn can_flush(&self, _: Scope) -> bool {
        true
    }

    fn flush(&self, _: Scope) -> Result<()> {
        Ok(())
    }

    fn mapper(&self) -> Mapper {
        Arc::new(|_| Err("the modelled link maps nothing".to_owned()))
    }

    fn host_copier(&self) -> Box<dyn Copier + Send> {
        let cpu = Cpu::new(CpuProfile::of_host(1, 1));
        Box::new(ModelledCpu { cpu, moves_payloads: false, meter: self.meter.clone() })
    }
}

struct ModelledStream {
    gpu: ModelledGpu,
    /// Its place among the GPU's streams.
    index: usize,
    /// When its last work ends.
    free: f64,
    /// When the host sees the end of each piece of work.
    unfinished: VecDeque<Duration>,
}

/// A range that some work reads or writes.
#[derive(Clone, Copy)]
struct Access {
    address: u64,
    bytes: u64,
    direction: usize,
}

impl Access {
    fn read(address: u64, bytes: u64) -> Access {
        Access { address, bytes, direction: INBOUND }
    }

    fn write(address: u64, bytes: u64) -> Access {
        Access { address, bytes, direction: OUTBOUND }
    }
}

impl ModelledStream {
    /// Queues work that would move its bytes at this rate if they were all in the GPU's own memory.
    fn launch(&mut self, accesses: &[Access], bytes_per_ns: f64) {
        let ModelledGpu { host, costs, ref meter } = self.gpu;
        let state = &mut *meter.0.lock();
        state.spend(costs.launch_ns);
        let begins = self.free.max(state.clock);
        self.free = transfer(state, &self.gpu, accesses, begins + costs.start_ns, bytes_per_ns);
        state.gpus[host].streams[self.index] += self.free - begins;
        self.unfinished.push_back(state.set_alarm(host, self.free + costs.notice_ns));
    }

    fn launch_reduction(
        &mut self,
        reduction: &Reduction,
        into: Operand,
        sources: impl Iterator<Item = Operand>,
        elems: u64,
    ) {
        let reads = sources.map(|(at, form)| Access::read(at, elems * reduction.bytes(form)));
        let write = Access::write(into.0, elems * reduction.bytes(into.1));
        let accesses = Vec::from_iter(reads.chain([write]));
        self.launch(&accesses, 3.0 * self.gpu.costs.rates.reduce_bytes_per_ns);
        self.count(false);
    }

    fn count(&self, is_copy: bool) {
        let counts = &mut self.gpu.meter.0.lock().gpus[self.gpu.host].counts;
        *(if is_copy { &mut counts.copies } else { &mut counts.launches }) += 1;
    }
}

/// Reserves all that some work passes through from `start` on, and gives the time at which it ends.
fn transfer(
    State { gpus, now, .. }: &mut State,
    &ModelledGpu { host, costs, .. }: &ModelledGpu,
    accesses: &[Access],
    start: f64,
    bytes_per_ns: f64,
) -> f64 {
    let total = |counts: &dyn Fn(Option<usize>, usize) -> bool| {
        let counted = accesses.iter().filter(|it| counts(owner(it.address), it.direction));
        counted.map(|it| it.bytes as f64).sum::<f64>()
    };
    let is_neighbour = |owner: Option<usize>| owner.is_some_and(|owner| owner != host);
    let own = total(&|owner, _| owner == Some(host));
    let links = [INBOUND, OUTBOUND].map(|way| {
        let neighbours = total(&|owner, direction| direction == way && is_neighbour(owner));
        (way, neighbours, total(&|owner, direction| direction == way && owner.is_none()))
    });
    let link_time = |(_, neighbours, host): &(usize, f64, f64)| {
        (neighbours / costs.neighbour_bytes_per_ns).max(host / costs.host_bytes_per_ns)
    };
    let length = links.iter().map(link_time).fold(total(&|_, _| true) / bytes_per_ns, f64::max);

    let mut end = gpus[host].memory.reserve(*now, start, length, own);
    for (way, neighbours, host_bytes) in links {
        end = end.max(gpus[host].neighbours[way].reserve(*now, start, length, neighbours));
        end = end.max(gpus[host].host[way].reserve(*now, start, length, host_bytes));
    }
    for &Access { address, bytes, direction } in accesses {
        let Some(theirs) = owner(address).filter(|it| *it != host) else { continue };
        let theirs = &mut gpus[theirs];
        for shared in [&mut theirs.neighbours[1 - direction], &mut theirs.memory] {
            end = end.max(shared.reserve(*now, start, length, bytes as f64));
        }
    }
    end
}

impl Queue for ModelledStream {
    /// The caller's stream is taken to be idle.
    unsafe fn after(&mut self, _: *mut c_void) -> Result<()> {
        self.launch(&[], f64::INFINITY);
        Ok(())
    }

    unsafe fn copy(&mut self, to: u64, from: u64, bytes: u64) -> Result<()> {
        let accesses = [Access::read(from, bytes), Access::write(to, bytes)];
        self.launch(&accesses, 2.0 * self.gpu.costs.rates.copy_bytes_per_ns);
        self.count(true);
        Ok(())
    }

    unsafe fn reduce(
        &mut self,
        reduction: &Reduction,
        into: Operand,
        from: Operand,
        with: Option<Operand>,
        elems: u64,
    ) -> Result<()> {
        self.launch_reduction(reduction, into, [from].into_iter().chain(with), elems);
        Ok(())
    }

    unsafe fn copy_all(&mut self, moves: &[Move]) -> Result<()> {
        let ends = |it: &Move| [Access::read(it.from, it.bytes), Access::write(it.to, it.bytes)];
        let accesses = Vec::from_iter(moves.iter().flat_map(ends));
        self.launch(&accesses, 2.0 * self.gpu.costs.rates.copy_bytes_per_ns);
        self.count(false);
        Ok(())
    }

    unsafe fn reduce_all(
        &mut self,
        reduction: &Reduction,
        into: Operand,
        sources: &[u64],
        elems: u64,
    ) -> Result<()> {
        self.launch_reduction(reduction, into, sources.iter().map(|at| (*at, Form::Plain)), elems);
        Ok(())
    }

    fn pop_finished(&mut self) -> Result<bool> {
        let state = &mut *self.gpu.meter.0.lock();
        let is_finished = self.unfinished[0] <= duration(state.clock);
        self.unfinished.drain(..usize::from(is_finished));
        let machine = state.machine;
        state.spend(if is_finished { machine.completion_ns } else { machine.empty_poll_ns });
        Ok(is_finished)
    }

    unsafe fn abandon(&mut self, _: &[*mut c_void], _: &[u64], _: Box<dyn Send>) -> Result<()> {
        Ok(())
    }
}
