//! GPU memory as calls take it. None of these types lets the host touch it.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;
use ringspan_gdr::Device;

use crate::backend::cuda::{self, memory::pointer};
use crate::call::array::sealed;
use crate::call::{Array, Input, Output, Place};
use crate::error::{Error, Result};

/// Elements on a GPU that a call reads, after the work that is on their stream by then.
///
/// ```compile_fail,E0608
/// fn first(slice: ringspan::DeviceSlice<'_, f32>) -> f32 {
///     slice[0]
/// }
/// ```
#[derive(Clone, Copy)]
pub struct DeviceSlice<'a, T> {
    address: u64,
    len: usize,
    stream: usize,
    elements: PhantomData<&'a [T]>,
}

/// Elements on a GPU that a call may write. Every stream sees the result once the call returns.
pub struct DeviceSliceMut<'a, T>(DeviceSlice<'a, T>, PhantomData<&'a mut [T]>);

impl<'a, T: Pod> DeviceSlice<'a, T> {
    /// The `len` elements at a device address, such as another framework's. A call checks that they
    /// lie in a GPU's memory, and that the stream is not capturing a graph.
    ///
    /// # Safety
    ///
    /// While this lives, the elements must stay allocated, and `stream` must be null, for the default
    /// stream, or a live `CUstream` or `cudaStream_t`. Both must belong to their GPU's primary context.
    /// During a call, only work that was on that stream before it may write the elements.
    ///
    /// A call or a copy that fails on a stuck GPU can leave work queued that uses the elements. It
    /// makes `stream` wait for that work. So after an error, treat the elements as you would after
    /// launching a kernel on `stream`: use or free them in that stream's order, or else synchronise
    /// the stream first.
    pub unsafe fn from_raw(address: u64, len: usize, stream: *mut c_void) -> Self {
        DeviceSlice { address, len, stream: stream.expose_provenance(), elements: PhantomData }
    }

    /// The device address of the first element.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A part, or `None` if the range reaches outside.
    pub fn get(self, range: impl RangeBounds<usize>) -> Option<DeviceSlice<'a, T>> {
        let edge = |bound: Bound<&usize>, is_end: bool| match bound {
            Bound::Unbounded => Some(if is_end { self.len } else { 0 }),
            Bound::Included(at) => at.checked_add(is_end.into()),
            Bound::Excluded(at) => at.checked_add((!is_end).into()),
        };
        let (start, end) = (edge(range.start_bound(), false)?, edge(range.end_bound(), true)?);
        let len = end.checked_sub(start).filter(|_| end <= self.len)?;
        let address = self.address.checked_add(start.checked_mul(size_of::<T>())? as u64)?;
        Some(DeviceSlice { address, len, ..self })
    }

    /// Copies the elements to the host, after the work on their stream.
    ///
    /// # Errors
    ///
    /// If the lengths differ, or the GPU has failed.
    pub fn copy_to_host(&self, host: &mut [T]) -> Result<()> {
        let Some(device) = self.device("copy_to_host", host.len())? else { return Ok(()) };
        let stream = std::ptr::with_exposed_provenance_mut(self.stream);
        // SAFETY: whoever made the slice vouches for it and for its stream.
        unsafe { device.read(self.address, bytemuck::cast_slice_mut(host), stream) }
            .map_err(Error::system)
    }

    /// The GPU for a copy of `len` elements, or `None` if there is nothing to copy.
    fn device(&self, call: &'static str, len: usize) -> Result<Option<Device>> {
        let refuse = |reason| Err(Error::Argument { call, reason });
        if len != self.len {
            return refuse(format!("the host has {len} elements, but the GPU has {}", self.len));
        } else if len == 0 || size_of::<T>() == 0 {
            return Ok(None);
        }
        match Device::holding(self.address).map_err(Error::system)? {
            Some(ordinal) => {
                cuda::driver::open(ordinal as usize, std::time::Duration::MAX).map(Some)
            }
            None => refuse(format!("{:#x} is not in GPU memory", self.address)),
        }
    }

    pub(super) fn array(&self) -> Array {
        let place = Place::gpu(std::ptr::with_exposed_provenance_mut(self.stream));
        Array { start: pointer(self.address), len: self.len, place }
    }
}

impl<'a, T: Pod> DeviceSliceMut<'a, T> {
    /// As [`DeviceSlice::from_raw`].
    ///
    /// # Safety
    ///
    /// As there. Also, during a call, only work that was on the stream before it may read the
    /// elements, and no other argument may overlap them.
    pub unsafe fn from_raw(address: u64, len: usize, stream: *mut c_void) -> Self {
        // SAFETY: the caller's promise is passed on.
        DeviceSliceMut(unsafe { DeviceSlice::from_raw(address, len, stream) }, PhantomData)
    }

    /// The same elements, to read.
    pub fn as_slice(&self) -> DeviceSlice<'_, T> {
        self.0
    }

    /// A part, or `None` if the range reaches outside.
    pub fn get_mut(&mut self, range: impl RangeBounds<usize>) -> Option<DeviceSliceMut<'_, T>> {
        Some(DeviceSliceMut(self.0.get(range)?, PhantomData))
    }

    /// Copies the elements from the host, after the work on their stream, and waits for that.
    ///
    /// # Errors
    ///
    /// If the lengths differ, or the GPU has failed. If it is stuck, some of the elements may still be
    /// written later, but before any later work on their stream.
    pub fn copy_from_host(&mut self, host: &[T]) -> Result<()> {
        let Some(device) = self.0.device("copy_from_host", host.len())? else { return Ok(()) };
        let stream = std::ptr::with_exposed_provenance_mut(self.0.stream);
        // SAFETY: whoever made the slice vouches for it and for its stream.
        unsafe { device.write(self.0.address, bytemuck::cast_slice(host), stream) }
            .map_err(Error::system)
    }
}

impl<T: Pod> Input<T> for DeviceSlice<'_, T> {}
impl<T: Pod> Input<T> for DeviceSliceMut<'_, T> {}
impl<T: Pod> Output<T> for DeviceSliceMut<'_, T> {}

impl<T: Pod> sealed::Input<T> for DeviceSlice<'_, T> {
    fn array(&self) -> Array {
        DeviceSlice::array(self)
    }
}

impl<T: Pod> sealed::Input<T> for DeviceSliceMut<'_, T> {
    fn array(&self) -> Array {
        self.0.array()
    }
}

impl<T: Pod> sealed::Output<T> for DeviceSliceMut<'_, T> {
    fn array_mut(&mut self) -> Array {
        self.0.array()
    }
}

impl<T> fmt::Debug for DeviceSlice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceSlice({} elements at {:#x})", self.len, self.address)
    }
}

impl<T> fmt::Debug for DeviceSliceMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
