//! Memory that calls use in place.

use std::ffi::c_int;

use parking_lot::Mutex;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use ringspan::untyped::Place;

use crate::error::convert;
use crate::view::View;

/// Zeroed bytes that NICs and neighbouring ranks use in place, from `Communicator.alloc`.
///
/// Make an array of it with `numpy.frombuffer` or `torch.frombuffer`.
#[pyclass(frozen, module = "ringspan")]
pub(crate) struct Buffer {
    start: usize,
    bytes: usize,
    /// `None` only while it is dropped.
    memory: Option<ringspan::Buffer<u8>>,
}

impl Buffer {
    pub(crate) fn new(mut memory: ringspan::Buffer<u8>) -> Buffer {
        let (start, bytes) = (memory.as_mut_ptr().expose_provenance(), memory.len());
        Buffer { start, bytes, memory: Some(memory) }
    }
}

impl Drop for Buffer {
    /// Freeing takes locks of the library, whose holders may need the GIL to log.
    fn drop(&mut self) {
        Python::try_attach(|py| py.detach(|| self.memory = None));
    }
}

#[pymethods]
impl Buffer {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let start = std::ptr::with_exposed_provenance_mut(this.get().start);
        let bytes = this.get().bytes.try_into()?;
        // SAFETY: Python passes a view to fill. That keeps this object alive, and so its memory, of
        // which Rust forms no slice.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, bytes, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }

    fn __len__(&self) -> usize {
        self.bytes
    }
}

/// Keeps an array alive and registered, from `Communicator.register`.
#[pyclass(frozen, module = "ringspan")]
pub(crate) struct Region(Mutex<Option<(ringspan::Region, View)>>);

impl Region {
    pub(crate) fn new(
        comm: &mut ringspan::Communicator,
        array: &Bound<'_, PyAny>,
    ) -> PyResult<Region> {
        let view = View::for_call("register", array)?;
        let lent = &view;
        // SAFETY: the region is stored with the view, which keeps the memory, and so has each call.
        let region = array.py().detach(move || unsafe {
            if lent.place != Place::HOST && lent.bytes > 0 {
                comm.register_device(lent.start.addr() as u64, lent.bytes)
            } else {
                comm.register(lent.start, lent.bytes)
            }
        });
        Ok(Region(Mutex::new(Some((region.map_err(convert)?, view)))))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}

#[pymethods]
impl Region {
    /// Ends the registration, and lets go of the array.
    fn close(&self, py: Python<'_>) {
        // Releasing the array may run Python code, which must not find the lock held.
        let Some((region, view)) = self.0.lock().take() else { return };
        // On a GPU this waits for neighbours. The memory must outlive it.
        py.detach(move || drop(region));
        drop(view);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) {
        self.close(exception.py());
    }
}
