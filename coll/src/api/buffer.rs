//! An array that calls use without copying.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use ringspan_proto::memory::{Memory, RegionGuard};
use ringspan_proto::transport::Transports;

use crate::error::{Error, Result};

/// Registers a region with the NICs now, and not in the first call that uses it.
pub(super) fn pin(region: &RegionGuard, transports: &Transports) {
    transports.resolve(&mut Memory::default(), region.start(), region.bytes() as u64);
}

/// An array that NICs and neighbouring ranks use in place, from [`Communicator::alloc`](crate::Communicator::alloc).
///
/// Any part of it is zero-copy, in any communicator of this process. While it lives, the other
/// members of those jobs are technically able to reach it. A forked child may share its pages
/// with the parent, so it gets no snapshot and must not write to it.
pub struct Buffer<T> {
    region: RegionGuard,
    len: usize,
    elements: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn new(len: usize, shareable: bool, transports: &Transports) -> Result<Buffer<T>> {
        let bytes = match std::alloc::Layout::array::<T>(len) {
            Ok(layout) if layout.align() <= 4096 => layout.size(),
            _ => {
                let (size, align) = (size_of::<T>(), align_of::<T>());
                let reason = format!(
                    "{len} elements of {size} bytes, aligned to {align}, are more than can be had"
                );
                return Err(Error::Argument { call: "alloc", reason });
            }
        };
        let region = transports.alloc(bytes, shareable).map_err(Error::system)?;
        pin(&region, transports);
        Ok(Buffer { region, len, elements: PhantomData })
    }
}

impl<T> Buffer<T> {
    /// Its first byte and its size, without making a slice.
    pub(crate) fn range(&self) -> (*mut u8, usize) {
        (self.region.start(), self.len * size_of::<T>())
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the region holds `len` aligned elements, for which any bytes are valid. A peer
        // writes to it only during a call, which borrows it mutably.
        unsafe { std::slice::from_raw_parts(self.region.start().cast(), self.len) }
    }
}

impl<T> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`; and a peer reads it only during a call, which borrows it.
        unsafe { std::slice::from_raw_parts_mut(self.region.start().cast(), self.len) }
    }
}

impl<T> AsRef<[T]> for Buffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for Buffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: fmt::Debug> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
