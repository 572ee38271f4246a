//! Moves messages between ranks.
//!
//! A [`Transport`] is one way of doing that, such as shared memory. [`Transports`] holds all those of
//! a rank, and gives a [`Channel`] to each peer. A channel carries messages in order, each of a
//! length that both ends know. The sender offers a message a prefix at a time, as its bytes become
//! ready, and the transport cuts it into chunks.
//!
//! To add a transport, implement the trait in a new folder here, and put it in the list that is given
//! to [`Transports::new`].

mod channel;
mod interface;
mod loans;
mod message;
mod relay;
mod set;
pub mod shm;
pub mod tcp;
pub mod verbs;

pub use channel::{Channel, ChannelId};
pub use interface::{
    Abilities, Awaited, Delivery, GpuAccess, Held, Outbox, PollSet, Setup, SetupRequest, Transport,
    Usage,
};
pub use message::{Arrival, Copier, Sent, Target, Transfer};
pub use set::Transports;
pub(crate) use set::sleep;
