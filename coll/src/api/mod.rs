//! All that a user calls: the [`Communicator`], its collectives, its memory and its groups.

mod collectives;
mod communicator;
#[cfg(feature = "cuda")]
mod device_buffer;
#[cfg(feature = "cuda")]
mod device_slice;
mod groups;
mod memory;
mod observe;

pub use communicator::Communicator;
#[cfg(feature = "cuda")]
pub use device_buffer::DeviceBuffer;
#[cfg(feature = "cuda")]
pub use device_slice::{DeviceSlice, DeviceSliceMut};
pub use memory::{Buffer, Region};
pub use observe::{PortSummary, Summary};
