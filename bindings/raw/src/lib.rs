//! Ringspan's collectives on pointers, counts and run-time types, for front ends in other languages.
//!
//! ```
//! use ringspan::{Communicator, Config, Op};
//! use ringspan_raw::{Array, Call, Dtype};
//!
//! let mut comm = Communicator::new(Config::new(0, 1, ""))?;
//! let mut data = [1.0f32; 8];
//! let array = Array::host(data.as_mut_ptr(), data.len());
//! // SAFETY: the array is eight floats that nothing else uses.
//! unsafe { Call::AllReduce(Op::Sum).run(&mut comm, Dtype::F32, array, array)? };
//! # Ok::<(), ringspan_raw::Error>(())
//! ```
//!
//! An input and an output may overlap in one way, which [`Call`] gives for each collective, and the
//! call then runs in place. Any other overlap is refused, as is a null pointer.

mod array;
mod call;
mod dispatch;
mod error;
mod log;
mod stage;
mod unique_id;

pub use array::{Array, Place};
pub use call::Call;
pub use error::{Error, Result, refuse};
pub use log::forward_log;
#[doc(inline)]
pub use ringspan::Dtype;
pub use unique_id::{UniqueId, listen};
