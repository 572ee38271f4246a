//! Collectives that run inside the network.
//!
//! A tree is a peer of each node's leader, which takes a call's [pieces](crate::schedule::Stream)
//! and gives back results, so the engine runs its calls as it does any other. What is particular to
//! one is how it starts. All ranks then take the same steps:
//!
//! 1. The tree says what it serves, and the ranks vote.
//! 2. A call with a known answer proves each collective, and each reduction that a switch
//!    computes, under a deadline. They vote again.
//! 3. They time an allreduce through the tree and on the hosts, which tells the table when to use it.

mod aggregator;
mod attach;
mod nodes;
#[allow(unsafe_code)]
mod sharp;
mod trial;
mod vote;

pub use aggregator::Aggregator;
#[cfg(feature = "sim")]
pub(crate) use aggregator::{Reducer, framing};
pub(crate) use attach::attach;
