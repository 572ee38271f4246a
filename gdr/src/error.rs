//! What can go wrong.

use std::time::Duration;

use cudarc::driver::sys::CUresult;

/// The result of this crate's calls.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure of the driver, or a request that it cannot serve.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver is missing, too old, or cannot start.
    #[error("CUDA is not available: {0}")]
    Unavailable(String),
    /// An argument is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The driver returned an error. After a fault on the device, so does every later call.
    #[error("{call} failed with {name} ({code}){}", hint(*.code))]
    Driver {
        /// The driver's function.
        call: &'static str,
        /// The `CUresult`.
        code: u32,
        /// The driver's name for it.
        name: String,
    },
    /// The device did not finish in time. The work may still run, and touch its operands.
    #[error("{what} took over {timeout:?}; look for a stuck kernel or stream on GPU {device}")]
    Timeout {
        /// What was waited for.
        what: &'static str,
        /// The device's ordinal.
        device: u32,
        /// How long.
        timeout: Duration,
    },
    /// This device cannot map the peer's memory.
    #[error("GPU {device} has no peer access to the memory ({reason}); stage it through the host")]
    NoPeerAccess {
        /// The ordinal of the device that asked.
        device: u32,
        /// What the driver said.
        reason: String,
    },
    /// The system refused a thread.
    #[error("cannot start a thread for {what}: {reason}; check `ulimit -u`")]
    Thread {
        /// What it was to do.
        what: &'static str,
        /// What the system said.
        reason: String,
    },
}

impl Error {
    /// Whether the driver has returned this status.
    pub(crate) fn is_status(&self, status: CUresult) -> bool {
        matches!(self, Error::Driver { code, .. } if *code == status as u32)
    }
}

fn hint(code: u32) -> &'static str {
    match code {
        2 => "; free some memory or ask for less",
        34 => "; the toolkit's stub of libcuda was loaded, so take it off LD_LIBRARY_PATH",
        100 => "; check nvidia-smi and CUDA_VISIBLE_DEVICES",
        209 | 218 | 222 => "; the kernels need compute capability 7.0 and a driver for CUDA 12.0",
        700 | 716 | 719 => "; a kernel of this process faulted, and the process must restart",
        803 => "; libcuda and the kernel module are of different releases",
        _ => "",
    }
}
