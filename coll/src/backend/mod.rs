//! What copies and reduces a call's payload. Each kind of memory has a folder here.
//!
//! To add a backend, implement [`Backend`](crate::engine::Backend) in a new folder, and give it a line
//! in [`all`].

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;

use ringspan_proto::Distance;

use crate::engine::{Backend, Backends};

/// Who may use a GPU's memory in place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GpuDirect {
    /// Nobody.
    Off,
    /// Other GPUs, but no NIC.
    Neighbours,
    /// Other GPUs, and NICs that are no farther away than this.
    Within(Distance),
}

/// Whether this process may come to make calls on a GPU that its neighbours can read.
pub(crate) fn may_use_gpu(direct: GpuDirect) -> bool {
    #[cfg(feature = "cuda")]
    let is_visible = ringspan_gdr::Device::may_exist();
    #[cfg(not(feature = "cuda"))]
    let is_visible = false;
    is_visible && direct != GpuDirect::Off
}

/// The backends of a rank. `host` works on host memory, and the others are opened when a call needs
/// them.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) fn all(host: Box<dyn Backend>, direct: GpuDirect) -> Backends {
    Backends {
        open: vec![host],
        on_demand: vec![
            #[cfg(feature = "cuda")]
            cuda::opener(direct, cuda::driver::holding),
        ],
    }
}
