//! Pure schedules, and the table that chooses among them.
//!
//! A schedule is a function of the rank, the topology and the shape of a call, and touches no
//! buffer. `algorithms` has a file for each way to write one, `table` picks the way whose cost is
//! lowest, and `plan` asks it for the steps, a pass at a time.

mod algorithms;
#[cfg(test)]
mod check;
mod cost;
mod cut;
mod group;
mod method;
mod network;
mod offer;
mod plan;
mod program;
mod shape;
mod step;
mod stream;
mod table;
mod topology;

pub use algorithms::Algorithm;
pub(crate) use offer::{Menu, Offer};
pub(crate) use plan::Schedule;
pub(crate) use shape::{Collective, Layout, Shape};
pub(crate) use step::{Loc, Place, SCRATCH_BYTES, Step};
pub(crate) use stream::{Framing, Piece, Stream};
pub(crate) use table::Table;
pub(crate) use topology::{LinkCost, Topology};
