//! Pure schedules, and the table that chooses among them.
//!
//! A schedule is a function of the rank, the topology and the shape of a call, and touches no
//! buffer. `algorithms` has a file for each way to write one, `table` picks the way whose cost is
//! lowest, and `passes` asks it for the steps, a pass at a time.

mod algorithms;
#[cfg(test)]
mod check;
mod cost;
mod cut;
mod group;
mod method;
mod network;
mod passes;
mod plan;
mod program;
mod shape;
mod step;
mod stream;
mod table;
mod topology;
mod tree;

pub use algorithms::Algorithm;
pub(crate) use passes::Schedule;
pub use shape::Collective;
pub(crate) use shape::{Layout, Shape};
pub(crate) use step::{Loc, Place, SCRATCH_BYTES, Step};
pub(crate) use stream::{Framing, Piece, Stream};
pub(crate) use table::Table;
pub(crate) use topology::{LinkCost, Topology};
pub(crate) use tree::{Capabilities, TreeModel};
