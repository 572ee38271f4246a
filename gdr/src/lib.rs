//! GPU memory for RDMA: export to a NIC, sharing between processes, ordering, and reductions.
//!
//! The CUDA driver, of release 12.0 or later, is loaded at run time. Device addresses are `u64`s,
//! so nothing here can dereference one. **This crate has run only on a stand-in driver.**
//!
//! ```no_run
//! use std::time::Duration;
//! use ringspan_gdr::{Device, Dtype, Form::Plain, Op, Reduction};
//!
//! let device = Device::open(0, Duration::from_secs(30))?;
//! let (sum, part) = (device.alloc(4096)?, device.alloc(4096)?);
//! let add = Reduction::new(Dtype::F32, Op::Sum, 2, false).expect("floats have sums");
//! let mut queue = device.queue()?;
//! let (into, from) = ((sum.address(), Plain), (part.address(), Plain));
//! // SAFETY: both allocations hold 1024 elements, and outlive the wait.
//! let ticket = unsafe { queue.reduce(&add, into, from, Some(into), 1024)? };
//! queue.wait(ticket)?;
//! # Ok::<(), ringspan_gdr::Error>(())
//! ```
//!
//! # Ordering
//!
//! | Writer | Reader | Between them |
//! |---|---|---|
//! | The caller's stream | A [`Queue`] | [`Queue::after`] |
//! | A [`Queue`] | A NIC, a peer, the host or another stream | [`Queue::poll`] returns `true` |
//! | A [`Queue`] whose wait has timed out | The caller's stream | [`Queue::abandon`] |
//! | A NIC | A [`Queue`] or any stream | The completion, then [`Device::flush`], then the work |

mod context;
mod device;
mod driver;
mod error;
mod export;
mod ipc;
mod memory;
mod pointer;
mod queue;
mod reduction;
mod transfer;

pub use device::{Capabilities, Device};
pub use error::{Error, Result};
pub use export::{Export, Scope};
pub use ipc::{IPC_HANDLE_BYTES, Mapping};
pub use memory::{DeviceMemory, PinnedMemory};
pub use pointer::{Allocation, Origin};
pub use queue::{Queue, Ticket};
pub use reduction::{MAX_SOURCES, Move};
pub use ringspan_element::{Dtype, Form, Op, Reduction};
