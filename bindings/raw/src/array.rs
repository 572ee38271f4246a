//! Elements whose type is known only at run time: where they are, and whether a slice could hold them.

use std::ffi::c_void;
use std::fmt;

/// The kind of memory that holds an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Memory that the CPU can use.
    Host,
    /// GPU memory, which needs the feature `cuda`.
    Gpu {
        /// The `CUstream` whose earlier work the call follows. Null is the default stream.
        stream: *mut c_void,
    },
}

/// Some elements that lie one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Array {
    /// The first. It may be null if there is none.
    pub start: *mut u8,
    /// How many elements there are.
    pub len: usize,
    /// Their kind of memory.
    pub place: Place,
}

// SAFETY: an array is only an address. Whoever runs a call on it vouches for the memory.
unsafe impl Send for Array {}
// SAFETY: as above.
unsafe impl Sync for Array {}

impl Array {
    /// For an input or an output that a call does not have.
    pub const NONE: Array = Array { start: std::ptr::null_mut(), len: 0, place: Place::Host };

    /// `len` elements of the call's type, whatever `T` is, in host memory.
    pub fn host<T>(start: *const T, len: usize) -> Array {
        Array { start: start.cast_mut().cast(), len, place: Place::Host }
    }

    /// An empty array is nowhere.
    #[inline]
    pub(crate) fn is_on_gpu(self) -> bool {
        self.place != Place::Host && self.len > 0
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn address(self) -> u64 {
        self.start.addr() as u64
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn stream(self) -> *mut c_void {
        match self.place {
            Place::Host => std::ptr::null_mut(),
            Place::Gpu { stream } => stream,
        }
    }

    /// Gives the bytes that the array covers, if a slice could.
    #[inline]
    pub(crate) fn check(self, name: &str, elem_bytes: usize, align: usize) -> Result<Span, String> {
        let Array { start, len, place } = self;
        let bytes = len.checked_mul(elem_bytes).filter(|bytes| isize::try_from(*bytes).is_ok());
        let fault = match bytes.and_then(|bytes| start.addr().checked_add(bytes)) {
            _ if len == 0 => return Ok(Span { start: 0, end: 0 }),
            _ if start.is_null() => "is a null pointer",
            None => "is more than memory can hold",
            Some(_) if start.addr() & (align - 1) != 0 => "is not aligned to its elements' size",
            Some(_) if place != Place::Host && !cfg!(feature = "cuda") => {
                "is GPU memory, but this build lacks `cuda`"
            }
            Some(end) => return Ok(Span { start: start.addr(), end }),
        };
        Err(format!("the {name}, {len} elements of {elem_bytes} bytes at {start:?}, {fault}"))
    }
}

/// A range of addresses. CUDA gives host and GPU memory one address space.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Span {
    pub(crate) start: usize,
    pub(crate) end: usize,
}

impl Span {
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
