//! The nodes of a simulated cluster: what their cores, memory and GPUs take for each piece of work.

mod bandwidth;
mod costs;
mod cpu;
#[cfg(feature = "cuda")]
mod gpu;
mod meter;
mod unbacked;

pub use costs::{GpuCosts, Machine, Rates};
pub(super) use cpu::ModelledCpu;
#[cfg(feature = "cuda")]
pub(super) use gpu::ModelledGpu;
pub use meter::{GpuCounts, Meter};
pub(super) use unbacked::Unbacked;
