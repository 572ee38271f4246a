//! What copies and reduces a call's payload. Each kind of memory has a folder here.
//!
//! To add a backend, implement [`Backend`](crate::engine::Backend) in a new folder, and give it a line
//! in [`all`].

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;

use crate::engine::{Backend, Backends};

/// The backends of a rank. `host` works on host memory, and the others are opened when a call needs
/// them. NICs and neighbours may use a device's memory in place if `is_direct`.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) fn all(host: Box<dyn Backend>, is_direct: bool) -> Backends {
    Backends {
        open: vec![host],
        on_demand: vec![
            #[cfg(feature = "cuda")]
            cuda::opener(is_direct),
        ],
    }
}
