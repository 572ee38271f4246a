//! NVIDIA's SHARP, reached through the C shim in `sharp/`.

mod exchange;
mod library;
mod session;
mod shared;
mod worker;

pub(crate) use exchange::{Exchange, Start};
pub(crate) use library::Capabilities;
pub(crate) use session::{Options, Session};
pub(crate) use shared::{Fault, HEADER_BYTES, Operation, SLOT_BYTES, SLOTS, Slot, Work};
