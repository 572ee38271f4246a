//! Collective communication between the processes (*ranks*) of a job, over RDMA queue pairs, shared
//! memory or TCP, behind a small blocking API.
//!
//! ```
//! use ringspan::{Communicator, Op};
//!
//! // A group of one here; under `ringspan run --ranks 4`, a group of four.
//! let mut comm = Communicator::from_env()?;
//! let mut data = vec![1.0f32; 1000];
//! comm.all_reduce_in_place(&mut data, Op::Sum)?;
//! assert_eq!(data[0], comm.size() as f32);
//! # Ok::<(), ringspan::Error>(())
//! ```
//!
//! Every call ends, with the result or with an [`Error`] that names the cause and the rank. `Ok`
//! means that every rank made the same call and that this rank holds the right bytes. Any slice
//! will do as an argument; a [`Buffer`] or a registered [`Region`] spares the copies. With the
//! `cuda` feature, so will a GPU's memory.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | `DeviceBuffer`, `DeviceSlice` and `DeviceSliceMut`. The driver is loaded when it is first needed. |
//! | `sim` | The module `sim`, which runs whole jobs on a simulated fabric. |

#![deny(unsafe_code)]

mod abort;
mod aggregator;
mod call;
mod collectives;
mod communicator;
mod config;
#[allow(unsafe_code)]
mod driver;
mod element;
#[allow(unsafe_code)]
mod engine;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod gpu;
mod history;
mod kernel;
mod launcher;
mod meeting;
#[allow(unsafe_code)]
mod memory;
mod nics;
mod observe;
mod offload;
#[allow(unsafe_code)]
mod rank;
mod regroup;
mod report;
#[cfg_attr(not(feature = "sim"), allow(unreachable_pub))]
mod request;
mod schedule;
mod secret;
mod setup;
#[cfg(feature = "sim")]
#[allow(unsafe_code)]
pub mod sim;
mod split;
mod waits;
mod watch;
mod wiring;

pub use abort::AbortHandle;
pub use aggregator::Aggregator;
pub use communicator::Communicator;
pub use config::{Aggregation, Config, Transport};
#[doc(hidden)]
pub use driver::flush_at_exit;
/// For `ringspan-raw`, which documents it.
#[doc(hidden)]
pub use element::Dtype;
pub use element::{Number, Op};
pub use engine::Stats;
pub use error::{CallId, Error, Member, Result};
#[cfg(feature = "cuda")]
pub use gpu::{DeviceBuffer, DeviceSlice, DeviceSliceMut};
pub use half::{bf16, f16};
pub use history::{CallRecord, Outcome};
pub use memory::{Buffer, Input, Output, Region};
pub use observe::Summary;
pub use regroup::Lineage;
pub use schedule::Algorithm;

const _: () = {
    const fn is_send<T: Send>() {}
    const fn is_shared<T: Send + Sync>() {}
    is_send::<Communicator>();
    is_shared::<(Buffer<f32>, Region, Error, AbortHandle)>();
};
