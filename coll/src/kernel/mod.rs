//! Reduction kernels for host memory.
//!
//! Every kernel is the one loop in [`sweep`]: decode a block from each source ([`mod@format`]),
//! combine the blocks ([`operator`]), and encode the result. [`table`] instantiates the loop for
//! each type and operator, once for each instruction set in [`isa`]. The arithmetic is plain
//! IEEE 754 in the default environment ([`float_env`]), so all instruction sets give equal bits.

#![allow(unsafe_code, reason = "kernels read memory that a peer or a NIC can write")]

mod cache;
mod copy;
mod float_env;
mod format;
mod isa;
mod mean;
mod operator;
mod pair;
mod prefetching;
mod streaming;
mod sweep;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use cache::{Access, Thresholds};
pub(crate) use pair::{Move, copy_pair};

use crate::element::{Dtype, Op};
use sweep::Kernel;
use table::{Family, Table};

/// How the elements of an operand are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    /// The user's element type: a rank's contribution, or a finished result.
    Plain,
    /// The accumulator type, in which unfinished results are kept and sent.
    Partial,
}

/// An operator on one element type, bound to this CPU's kernels.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduction {
    family: &'static Family,
    ranks: u32,
}

impl Reduction {
    /// The reduction over `ranks` contributions, or `None` if the type lacks the operator.
    #[inline]
    pub(crate) fn new(dtype: Dtype, op: Op, ranks: u32, reproducible: bool) -> Option<Reduction> {
        Some(Reduction { family: Table::best().family(dtype, op, reproducible)?, ranks })
    }

    /// Whether the accumulator is twice as wide as the element. If not, they are the same type.
    #[inline]
    pub(crate) fn is_wide(&self) -> bool {
        self.family.bytes(Form::Partial) != self.family.bytes(Form::Plain)
    }

    /// The size of an element as the caller has it.
    #[cfg(feature = "sim")]
    pub(crate) fn elem_bytes(&self) -> usize {
        self.family.bytes(Form::Plain)
    }

    /// Sets `into[i]` to `from[i] op with[i]`, or to `from[i]` if there is no `with`.
    ///
    /// # Safety
    ///
    /// Each pointer, of any alignment, must be valid for `elems` elements of its form. `into` must
    /// be disjoint from each source, or else equal to it and of a form of the same width. A source
    /// that changes during the call spoils the result and nothing else.
    #[inline(always)]
    pub(crate) unsafe fn apply(
        &self,
        into: (*mut u8, Form),
        from: (*const u8, Form),
        with: Option<(*const u8, Form)>,
        elems: usize,
        access: Access,
    ) {
        // The operators commute, so one kernel serves both orders of a mixed pair.
        let (from, with) = match with {
            Some(with @ (_, Form::Plain)) if from.1 == Form::Partial => (with, Some(from)),
            _ => (from, with),
        };
        // SAFETY: the caller vouches for the operands, and the kernel is the one for their forms.
        unsafe {
            match access {
                Access::Cached => {
                    let kernel = self.family.kernel(into.1, from.1, with.map(|with| with.1));
                    self.run(kernel, into.0, from.0, with.unwrap_or(from).0, elems);
                }
                Access::Prefetched => prefetching::apply(*self, into, from, with, elems),
                Access::Split | Access::Streamed => {
                    streaming::apply(*self, into, from, with, elems)
                }
            }
        }
    }

    /// Calls a kernel of this family in the floating-point environment that it needs.
    ///
    /// # Safety
    ///
    /// As for [`Kernel`].
    #[inline(always)]
    unsafe fn run(&self, kernel: Kernel, into: *mut u8, a: *const u8, b: *const u8, elems: usize) {
        // SAFETY: the caller vouches for the operands, and a family comes only from the table of
        // an instruction set that this CPU has.
        unsafe {
            if self.family.is_float() && !float_env::is_default() {
                float_env::call_in_default(kernel, into, a, b, elems, self.ranks);
            } else {
                kernel(into, a, b, elems, self.ranks);
            }
        }
    }
}

/// # Safety
///
/// The two ranges, of any alignment, must be valid for `bytes` and disjoint.
#[inline]
pub(crate) unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize, access: Access) {
    // SAFETY: the contract is the same.
    unsafe {
        match access {
            Access::Cached => copy::copy(to, from, bytes),
            _ => copy_far(Table::best(), to, from, bytes, access),
        }
    }
}

/// # Safety
///
/// As for [`copy()`], on a CPU that has the table's instruction set.
#[inline(never)]
unsafe fn copy_far(table: &Table, to: *mut u8, from: *const u8, bytes: usize, access: Access) {
    let lines = match access {
        Access::Cached | Access::Prefetched => table.prefetched_lines,
        Access::Split => table.split_lines,
        Access::Streamed => table.stream_lines,
    };
    // SAFETY: the caller vouches for the ranges, and the fence follows at once.
    unsafe { streaming::copy(lines, to, from, bytes) };
    streaming::fence();
}

/// The instruction set in use: `avx512`, `avx2`, `neon` or `portable`.
pub(crate) fn name() -> &'static str {
    Table::best().name
}
