//! The rendezvous and the control plane.
//!
//! A process has one control plane for a job. It serves the job's first group, and every group that
//! `split` or `shrink` makes from that. [`Control`] is a state machine that is handed its sockets,
//! clock and randomness. [`Service`] runs it on one sleeping thread, and `sim::Network` runs many in
//! virtual time.
//!
//! | Layer | Job |
//! |---|---|
//! | `net`, `route` | Choose where to listen, and at which address to dial a peer |
//! | `session`, `pending`, `dial`, `connections` | Authenticate connections, and dial again when that fails |
//! | `rendezvous` | Find the job's ranks |
//! | `peers` | Carry messages to other processes in order, and detect their exits |
//! | `group` | Spread a group's failure, find who holds up a call, and elect the survivors |
//! | `groups` | Share the connections to other processes among a process's groups |
//! | `socket`, `lobby` | Authenticate processes that are no members, and keep those that wish to be |
//! | `plane` | Keep the clock, and route updates to the rendezvous or the groups |

mod bell;
mod connections;
mod dial;
mod driver;
mod failure;
mod group;
mod groups;
mod interface;
mod lobby;
mod message;
pub(crate) mod net;
mod peers;
pub(crate) mod pending;
mod plane;
mod rendezvous;
mod route;
mod service;
mod session;
#[cfg(feature = "sim")]
pub mod sim;
mod socket;
mod vote;

pub use bell::{Alarm, Doorbell};
pub use driver::{Meeting, Notice, Observer};
pub use failure::{Abort, Cause, Departure, Failure, Stall, Suspect, Timeout};
pub use interface::{
    Action, Activity, Command, ConnectionId, Event, Handle, Identity, KeyFile, Random, Relay,
    Survivors, Target, Volunteer, Wait,
};
pub use lobby::{Guest, Invitation, Lobby};
pub use net::{Address, Interfaces, RootListener};
pub use plane::Control;
pub use route::DIAL_ADVICE;
pub use service::Service;
#[cfg(test)]
pub(crate) use session::frame;
pub(crate) use session::{Key, Received, key};
pub(crate) use socket::Socket;
