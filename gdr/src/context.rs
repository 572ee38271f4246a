//! A GPU's primary context, with our kernels loaded in it.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::ptr;

use cudarc::driver::sys::{CUcontext, CUdevice, CUfunction, CUstreamCaptureMode};
use parking_lot::Mutex;

use crate::driver::{Driver, call};
use crate::reduction::{PTX, kernel_names};
use crate::{Device, Error, Result};

/// A device's context and kernels. They are kept until the process exits, because releasing a
/// context or unloading a module waits for all running kernels, with no timeout.
pub(crate) struct Context {
    pub(crate) driver: &'static Driver,
    pub(crate) raw: CUcontext,
    kernels: Vec<CUfunction>,
    pub(crate) device: CUdevice,
    pub(crate) ordinal: u32,
    pub(crate) pci_address: String,
}

// SAFETY: the driver's handles may be used from any thread, and these never change.
unsafe impl Sync for Context {}

/// Keeps a context current on this thread, and restores the caller's state when dropped.
///
/// While any thread captures a graph, the driver by default forbids all others to allocate, free or
/// query an event, and invalidates the graph if they try. Our work is never part of a graph, so
/// this also switches the thread to the relaxed capture mode.
pub(crate) struct Current {
    driver: &'static Driver,
    callers_mode: CUstreamCaptureMode,
    thread: PhantomData<*const ()>,
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes what `Context::enter` did on this thread.
        unsafe {
            (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.callers_mode);
            (self.driver.cuCtxPopCurrent_v2)(&mut ptr::null_mut());
        }
    }
}

impl Context {
    pub(crate) fn get(ordinal: u32) -> Result<&'static Context> {
        static OPEN: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        if let Some(context) = open.iter().find(|context| context.ordinal == ordinal) {
            return Ok(context);
        }
        let context = Box::leak(Box::new(Context::new(ordinal)?));
        open.push(context);
        Ok(context)
    }

    fn new(ordinal: u32) -> Result<Context> {
        let (driver, count) = (Driver::get()?, Device::count()?);
        let index = c_int::try_from(ordinal).ok().filter(|_| ordinal < count).ok_or_else(|| {
            Error::Invalid(format!(
                "there is no GPU {ordinal} among the {count} visible; check CUDA_VISIBLE_DEVICES"
            ))
        })?;
        let (mut device, mut raw, mut pci) = (0, ptr::null_mut(), [0u8; 32]);
        // SAFETY: the pointers are to locals, and the length leaves the last byte of `pci` zero.
        let pci = unsafe {
            call!(driver, cuDeviceGet(&mut device, index))?;
            call!(driver, cuDeviceGetPCIBusId(pci.as_mut_ptr().cast(), 31, device))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut raw, device))?;
            CStr::from_ptr(pci.as_ptr().cast())
        };
        let pci_address = pci.to_string_lossy().to_ascii_lowercase();
        let mut context =
            Context { driver, raw, kernels: Vec::new(), device, ordinal, pci_address };

        let (_current, mut module) = (context.enter()?, ptr::null_mut());
        // SAFETY: the text and the names end in a zero. Asking for a function also loads it, which
        // a lazy driver would otherwise do, synchronously, at its first launch.
        unsafe {
            call!(driver, cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            for name in kernel_names() {
                let mut kernel = ptr::null_mut();
                call!(driver, cuModuleGetFunction(&mut kernel, module, name.as_ptr().cast()))?;
                context.kernels.push(kernel);
            }
        }
        Ok(context)
    }

    /// The kernel with this index among [`kernel_names`].
    pub(crate) fn kernel(&self, index: usize) -> CUfunction {
        self.kernels[index]
    }

    pub(crate) fn enter(&self) -> Result<Current> {
        let (driver, mut mode) = (self.driver, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the context is never released, and the exchange stores one of the three modes. It
        // fails only if the driver has shut down, which the next call reports.
        unsafe {
            call!(driver, cuCtxPushCurrent_v2(self.raw))?;
            (driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
        }
        Ok(Current { driver, callers_mode: mode, thread: PhantomData })
    }
}
