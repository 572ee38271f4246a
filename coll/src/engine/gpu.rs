//! Where the engine meets a GPU. Without the `cuda` feature no call is on one, and this does nothing.

#![cfg_attr(not(feature = "cuda"), allow(dead_code, unused_variables))]

use std::time::Duration;

use ringspan_proto::Mesh;

use super::{Engine, Fault, Memories};
use crate::call::{Call, Seat};

/// Why a call cannot start on a GPU.
pub(crate) enum Refusal {
    Argument(String),
    Fault(ringspan_proto::Error),
}

#[derive(Default)]
pub(crate) struct OnGpu {
    pub(super) memories: Memories,
    /// NICs may be given GPU memory.
    pub(crate) is_direct: bool,
    #[cfg(feature = "cuda")]
    gpu: Option<Box<crate::gpu::Gpu>>,
}

impl OnGpu {
    /// Gets ready for a call, if it is on a GPU.
    ///
    /// # Safety
    ///
    /// The call's streams must be live ones of the GPU that holds its memory.
    #[inline]
    pub(crate) unsafe fn prepare(
        &mut self,
        call: &Call,
        seat: Seat,
        timeout: Duration,
        mesh: &mut Mesh,
    ) -> Result<(), Refusal> {
        #[cfg(feature = "cuda")]
        if call.is_on_gpu() {
            let OnGpu { memories, is_direct, gpu } = self;
            let settings = crate::gpu::Settings { timeout, direct: *is_direct };
            // SAFETY: the caller's promise is passed on.
            return unsafe {
                crate::gpu::Gpu::prepare(gpu, (call, seat), settings, memories, mesh)
            };
        }
        Ok(())
    }

    pub(super) fn scratch(&self) -> *mut u8 {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            return gpu.scratch();
        }
        std::ptr::null_mut()
    }

    /// Whether the current call waits for the GPU, and so for no peer.
    pub(crate) fn is_working(&self) -> bool {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            return gpu.is_working();
        }
        false
    }

    pub(crate) fn describe(&self, mesh: &Mesh) -> Option<String> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &self.gpu {
            return Some(gpu.describe(mesh));
        }
        None
    }

    /// Lets any work of the call end, or makes the caller's streams wait for it, and lets go of the
    /// call's regions.
    #[inline(never)]
    pub(super) fn finish(&mut self) {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = &mut self.gpu {
            gpu.quiesce();
        }
        self.memories.input.clear();
        self.memories.output.clear();
    }
}

impl<E> Engine<E> {
    #[inline(never)]
    pub(super) fn sweep_gpu(&mut self, mesh: &mut Mesh) -> Result<Option<bool>, Box<Fault>> {
        #[cfg(feature = "cuda")]
        if let OnGpu { memories, gpu: Some(gpu), .. } = &mut self.gpu {
            let Engine { window, trials, stats, call, .. } = self;
            let (reduction, worker) = (call.reduction.as_ref(), &mut **gpu);
            return super::Sweep { window, trials, memories, reduction, stats, worker, mesh }.run();
        }
        Ok(None)
    }
}
