//! Runs a copy or a reduction with the kind of stores that the caller has chosen.

use std::mem::MaybeUninit;

use ringspan_element::{Form, Reduction};

use super::float_env;
use super::isa::Kernel;
use super::line::{self, LINE_BYTES, Lines, bytes_to_next_line, fence, prefetch};
use super::table::{Family, Table};

/// The output of one call of a kernel, where there are many calls. It is short, so that its prefetches
/// can all go out at once, and so that the CPU overlaps one tile's stores with the next one's loads.
const TILE_BYTES: usize = 512;

/// How a result is stored, in the order of the sizes that they suit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Store {
    /// With ordinary stores. A copy is left to `memcpy`.
    Cached,
    /// The same, but a copy is a loop of vectors.
    Vectors,
    /// The same, and all operands are prefetched well ahead.
    Prefetched,
    /// With non-temporal stores, which a fence follows.
    Streamed,
}

/// # Safety
///
/// The two ranges, of any alignment, must be valid for `bytes` and disjoint. The CPU must have the
/// table's instruction set.
#[inline]
pub(crate) unsafe fn copy(table: &Table, to: *mut u8, from: *const u8, bytes: usize, store: Store) {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        match store {
            Store::Cached => std::ptr::copy_nonoverlapping(from, to, bytes),
            _ => copy_by_lines(table, to, from, bytes, store),
        }
    }
}

/// # Safety
///
/// As for [`copy`].
#[inline(never)]
unsafe fn copy_by_lines(table: &Table, to: *mut u8, from: *const u8, bytes: usize, store: Store) {
    let copy_lines = match store {
        Store::Cached | Store::Vectors => table.vector_lines,
        Store::Prefetched => table.prefetched_lines,
        Store::Streamed => table.stream_lines,
    };
    // SAFETY: the caller vouches for the ranges, and the fence follows at once.
    unsafe { line::copy(copy_lines, to, from, bytes) };
    if store == Store::Streamed {
        fence();
    }
}

/// A reduction, bound to the kernels of one instruction set.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels {
    family: &'static Family,
    ranks: u32,
}

impl Kernels {
    /// The CPU must have the table's instruction set before these are applied.
    #[inline]
    pub(crate) fn new(table: &Table, reduction: &Reduction) -> Kernels {
        let family = table.family(reduction.dtype(), reduction.op(), reduction.is_wide());
        let family = family.expect("every reduction that exists has kernels");
        Kernels { family, ranks: reduction.contributions() }
    }

    pub(crate) fn elem_bytes(&self, form: Form) -> usize {
        self.family.bytes(form)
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
        store: Store,
    ) {
        // The operators commute, so one kernel serves both orders of a mixed pair.
        let (from, with) = match with {
            Some(with @ (_, Form::Plain)) if from.1 == Form::Partial => (with, Some(from)),
            _ => (from, with),
        };
        // SAFETY: the caller vouches for the operands, and the kernel is the one for their forms.
        unsafe {
            match store {
                Store::Cached | Store::Vectors => {
                    let kernel = self.family.kernel(into.1, from.1, with.map(|with| with.1));
                    self.run(kernel, into.0, from.0, with.unwrap_or(from).0, elems);
                }
                Store::Prefetched => apply_prefetched(*self, into, from, with, elems),
                Store::Streamed => apply_streamed(*self, into, from, with, elems),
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

/// [`Kernels::apply`], a tile at a time, each of which prefetches for a later one.
///
/// A CPU's own prefetchers stop at the end of each page, and start late on the next. Beyond a core's
/// private cache, that costs a plain loop up to half of its speed.
///
/// # Safety
///
/// As for [`Kernels::apply`]. Of two sources in different forms, `from` must be the plain one.
#[inline(never)]
unsafe fn apply_prefetched(
    kernels: Kernels,
    into: (*mut u8, Form),
    from: (*const u8, Form),
    with: Option<(*const u8, Form)>,
    elems: usize,
) {
    let family = kernels.family;
    let kernel = family.kernel(into.1, from.1, with.map(|with| with.1));
    let operands = [(into.0.cast_const(), into.1), from, with.unwrap_or(from)]
        .map(|(start, form)| (start, family.bytes(form)));
    let tile_elems = TILE_BYTES / family.bytes(into.1);
    for done in (0..elems).step_by(tile_elems) {
        let step = tile_elems.min(elems - done);
        let [to, a, b] = operands.map(|(start, size)| {
            let at = start.wrapping_add(done * size);
            prefetch(at, step * size);
            at
        });
        // SAFETY: the tile has at most the elements that are left.
        unsafe { kernels.run(kernel, to.cast_mut(), a, b, step) };
    }
}

/// [`Kernels::apply`] with non-temporal stores.
///
/// Where no fused kernel fits, the ordinary one fills a tile that stays in the first-level
/// cache, and the tile is streamed out. That is slower, but needs no second copy of every kernel.
///
/// # Safety
///
/// As for [`Kernels::apply`]. Of two sources in different forms, `from` must be the plain one.
#[inline(never)]
unsafe fn apply_streamed(
    kernels: Kernels,
    into: (*mut u8, Form),
    from: (*const u8, Form),
    with: Option<(*const u8, Form)>,
    elems: usize,
) {
    let family = kernels.family;
    let kernel = family.kernel(into.1, from.1, with.map(|with| with.1));
    let fused = family.fused.filter(|_| with.is_some());
    let with = with.unwrap_or(from);
    let [into_bytes, a_bytes, b_bytes] = [into.1, from.1, with.1].map(|form| family.bytes(form));
    let (line_elems, tile_elems) = (LINE_BYTES / into_bytes, TILE_BYTES / into_bytes);
    let mut tile = MaybeUninit::<Lines<TILE_BYTES>>::uninit();
    let tile = tile.as_mut_ptr().cast::<u8>();

    // A short first tile makes the rest start on a line, if the output is aligned to its elements.
    let mut step = bytes_to_next_line(into.0) / into_bytes;
    let mut done = 0;
    while done < elems {
        let left = elems - done;
        // SAFETY: each branch does at most the elements that are left. The fused kernel gets whole
        // lines, and the other fills what the copy reads. Nothing reads the output before the fence.
        unsafe {
            let to = into.0.add(done * into_bytes);
            let (a, b) = (from.0.add(done * a_bytes), with.0.add(done * b_bytes));
            if let Some(fused) = fused.filter(|_| bytes_to_next_line(to) == 0 && left >= line_elems)
            {
                step = left - left % line_elems;
                kernels.run(fused, to, a, b, step);
            } else {
                step = step.min(left);
                prefetch(a, step * a_bytes);
                prefetch(b, step * b_bytes);
                kernels.run(kernel, tile, a, b, step);
                line::copy(family.stream_lines, to, tile, step * into_bytes);
            }
        }
        done += step;
        step = tile_elems;
    }
    fence();
}
