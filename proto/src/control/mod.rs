//! The rendezvous and the control plane.
//!
//! A process has one control plane for a job. It serves the job's first group, and every group that
//! `split` or `shrink` makes from that. [`Control`] is a state machine that is handed its sockets,
//! clock and randomness. [`Service`] runs it on one sleeping thread, and `sim::Network` runs many in
//! virtual time.
//!
//! | Layer | Job |
//! |---|---|
//! | `session`, `connections` | Authenticate connections, and dial again when that fails |
//! | `rendezvous` | Find the job's ranks |
//! | `peers` | Carry messages to other processes in order, and witness their ends |
//! | `group` | Spread a group's failure, find who holds up a call, and elect the survivors |
//! | `plane` | Route between these |

mod connections;
mod driver;
mod failure;
mod group;
mod interface;
mod message;
pub(crate) mod net;
mod peers;
mod plane;
mod rendezvous;
mod service;
mod session;
#[cfg(feature = "sim")]
pub mod sim;
mod vote;

pub use connections::{Action, ConnectionId, Random, Target};
pub use driver::{Doorbell, Meeting, Notice};
pub use failure::{Abort, Cause, Departure, Failure, Stall, Suspect, Timeout};
pub use interface::{
    Activity, Command, Event, Handle, Identity, KeyFile, Relay, Survivors, Volunteer, Wait,
};
pub use net::{Address, Interfaces};
pub(crate) use net::{accept, prepare_control, prepare_listener, prepare_stream};
pub use plane::Control;
pub use service::Service;
pub(crate) use session::{Key, Received, Refusal, Session, frame, key};
