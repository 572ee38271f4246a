//! Reduction kernels for host memory.
//!
//! Every kernel is the one loop in [`sweep`]: decode a block from each source ([`mod@format`]),
//! combine the blocks ([`operator`]), and encode the result. [`table`] instantiates the loop for
//! each type and operator, once for each instruction set in [`isa`]. The arithmetic is plain
//! IEEE 754 in the default environment ([`float_env`]), so all instruction sets give equal bits.

mod apply;
mod copy;
mod float_env;
mod format;
mod fused;
mod isa;
mod line;
mod mean;
mod operator;
mod pair;
mod sweep;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use apply::{Kernels, Store, copy};
pub(super) use line::LINE_BYTES;
pub(super) use pair::{Move, copy_pair};
pub(crate) use table::Table;
