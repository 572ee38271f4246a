//! Pure schedules, and the table that chooses among them.
//!
//! A schedule is a function of the rank, the topology and the shape of a call, and touches no
//! buffer. Each algorithm is a few *phases* that run over any `Group` of ranks and any `Cut` of a
//! vector, and `plan` composes them.
//!
//! Every phase keeps rule 1 of `step` in the same way. Its messages have one order that all ranks
//! share, each place in that order holds at most one send and one receive of a rank, and those two
//! never touch the same memory.

mod aggregated;
mod algorithm;
#[cfg(test)]
mod check;
mod circulant;
mod cost;
mod cut;
mod direct;
mod doubling;
mod group;
mod hierarchy;
mod network;
mod offer;
mod pairwise;
mod plan;
mod program;
mod ring;
mod rooted;
mod shape;
mod step;
mod stream;
mod table;
mod topology;
mod tree;

pub use algorithm::Algorithm;
pub(crate) use offer::{Menu, Offer};
pub(crate) use plan::Schedule;
pub(crate) use shape::{Collective, Layout, Shape};
pub(crate) use step::{Loc, Place, SCRATCH_BYTES, Step};
pub(crate) use stream::{Framing, Piece, Stream};
pub(crate) use table::Table;
pub(crate) use topology::{LinkCost, Topology};
