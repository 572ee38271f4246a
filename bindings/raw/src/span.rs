//! Checks that a pointer and a length could be a slice, and compares where two such lie.

use std::fmt;

use ringspan::untyped::{Array, Place};

/// A range of addresses. CUDA gives host and GPU memory one address space.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Span {
    start: usize,
    end: usize,
}

impl Span {
    /// The bytes that an array covers, if a slice could. `name` is for the error.
    #[inline]
    pub(crate) fn of(
        array: Array,
        name: &str,
        elem_bytes: usize,
        align: usize,
    ) -> Result<Span, String> {
        let Array { start, len, place } = array;
        let bytes = len.checked_mul(elem_bytes).filter(|bytes| isize::try_from(*bytes).is_ok());
        let fault = match bytes.and_then(|bytes| start.addr().checked_add(bytes)) {
            _ if len == 0 => return Ok(Span { start: 0, end: 0 }),
            _ if start.is_null() => "is a null pointer",
            None => "is more than memory can hold",
            Some(_) if start.addr() & (align - 1) != 0 => "is not aligned to its elements' size",
            Some(_) if place != Place::HOST && !cfg!(feature = "cuda") => {
                "is GPU memory, but this build lacks `cuda`"
            }
            Some(end) => return Ok(Span { start: start.addr(), end }),
        };
        Err(format!("the {name}, {len} elements of {elem_bytes} bytes at {start:?}, {fault}"))
    }

    pub(crate) fn overlaps(self, other: Span) -> bool {
        self.start < other.end && other.start < self.end
    }

    /// Whether this lies within `whole`, that many bytes from its start.
    pub(crate) fn is_at(self, offset: Option<usize>, whole: Span) -> bool {
        offset.and_then(|offset| whole.start.checked_add(offset)) == Some(self.start)
            && self.end <= whole.end
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x}", self.end - self.start, self.start)
    }
}
