//! A GPU, and its primary context.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;
use std::{fmt, ptr, thread};

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute::*, CUfunction};

use crate::driver::{Driver, call};
use crate::reduction::{KERNELS, PTX};
use crate::{Error, Result, Scope};

/// What a device and its driver can do for a NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Whether a NIC can reach the device's memory at all.
    pub gpudirect_rdma: bool,
    /// Whether memory can be exported as a dma-buf.
    pub dma_buf: bool,
    /// Whether the host can flush a NIC's writes.
    pub flush: bool,
    /// Who sees a NIC's writes without a flush.
    pub ordered_for: Option<Scope>,
}

/// What a process keeps of a device until it exits: to release a context or unload a module is to
/// wait, without limit, for everyone's kernels.
pub(crate) struct Context {
    pub(crate) driver: &'static Driver,
    pub(crate) raw: CUcontext,
    pub(crate) kernels: [CUfunction; KERNELS.len()],
    device: CUdevice,
    ordinal: u32,
    pci_address: String,
}

// SAFETY: the driver's handles may be used from any thread, and these never change.
unsafe impl Sync for Context {}

/// Keeps a context current on this thread, and restores the caller's when dropped.
pub(crate) struct Current(&'static Driver, PhantomData<*const ()>);

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this pops what `Context::enter` pushed on this thread.
        unsafe { (self.0.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) };
    }
}

impl Context {
    fn get(ordinal: u32) -> Result<&'static Context> {
        static OPEN: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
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
        let kernels = [ptr::null_mut(); KERNELS.len()];
        let mut context = Context { driver, raw, kernels, device, ordinal, pci_address };

        let (_current, mut module) = (context.enter()?, ptr::null_mut());
        // SAFETY: the text and the names end in a zero. Asking for a function also loads it, which
        // a lazy driver would otherwise do, synchronously, at its first launch.
        unsafe {
            call!(driver, cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            for (kernel, name) in context.kernels.iter_mut().zip(KERNELS) {
                call!(driver, cuModuleGetFunction(kernel, module, name.as_ptr()))?;
            }
        }
        Ok(context)
    }

    fn enter(&self) -> Result<Current> {
        // SAFETY: the context is never released.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.raw))? };
        Ok(Current(self.driver, PhantomData))
    }

    fn capabilities(&self) -> Result<Capabilities> {
        let read = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(self.driver, cuDeviceGetAttribute(&mut value, attribute, self.device)) }
                .map(|()| value)
        };
        Ok(Capabilities {
            gpudirect_rdma: read(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED)? != 0,
            dma_buf: read(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? != 0,
            flush: read(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)? & 1 != 0,
            ordered_for: match read(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)? {
                200.. => Some(Scope::AllDevices),
                100.. => Some(Scope::Owner),
                _ => None,
            },
        })
    }
}

/// A GPU, on the primary context that frameworks use too.
///
/// The context is current only during a call. It is retained until the process exits, and must not
/// be reset.
#[derive(Clone)]
pub struct Device {
    pub(crate) context: &'static Context,
    pub(crate) timeout: Duration,
    capabilities: Capabilities,
}

impl Device {
    /// The number of visible GPUs.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if there is no usable driver, or no GPU.
    pub fn count() -> Result<u32> {
        let (driver, mut count) = (Driver::get()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuDeviceGetCount(&mut count))? };
        Ok(count.unsigned_abs())
    }

    /// The GPU whose context is current on this thread. This neither loads nor starts the driver.
    pub fn current() -> Option<u32> {
        type GetDevice = unsafe extern "C" fn(*mut CUdevice) -> u32;
        let mut device = 0;
        // SAFETY: only a library that is loaded already is found, the function has this type, and it
        // fails if there is no context. A `CUdevice` is the device's ordinal.
        let status = unsafe {
            let find =
                |name: &CStr| libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
            let library =
                [c"libcuda.so.1", c"libcuda.so"].map(find).into_iter().find(|it| !it.is_null())?;
            let function = libc::dlsym(library, c"cuCtxGetDevice".as_ptr());
            std::mem::transmute::<*mut libc::c_void, Option<GetDevice>>(function)?(&mut device)
        };
        u32::try_from(device).ok().filter(|_| status == 0)
    }

    /// Opens a GPU. `timeout` limits every wait for it, this one included: the first call on a
    /// machine has the driver compile the kernels, which takes seconds.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] as for [`Device::count`], and [`Error::Invalid`] for a bad ordinal.
    pub fn open(ordinal: u32, timeout: Duration) -> Result<Device> {
        within(timeout, "opening the device", ordinal, move || {
            let context = Context::get(ordinal)?;
            Ok(Device { context, timeout, capabilities: context.capabilities()? })
        })
    }

    /// The device's number in this process.
    pub fn ordinal(&self) -> u32 {
        self.context.ordinal
    }

    /// The device's name under `/sys/bus/pci/devices`, such as `0000:3b:00.0`.
    pub fn pci_address(&self) -> &str {
        &self.context.pci_address
    }

    /// The limit of every wait for the device.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// What the device can do for a NIC.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    pub(crate) fn driver(&self) -> &'static Driver {
        self.context.driver
    }

    pub(crate) fn enter(&self) -> Result<Current> {
        self.context.enter()
    }

    /// Makes, under the deadline, driver calls that may wait for the whole device.
    pub(crate) fn blocking<T: Send + 'static>(
        &self,
        what: &'static str,
        work: impl FnOnce(Device) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let device = self.clone();
        within(self.timeout, what, self.ordinal(), move || {
            let _current = device.enter()?;
            work(device)
        })
    }
}

/// The driver has no timeouts, so `work` gets a thread. A result that comes late is dropped there.
fn within<T: Send + 'static>(
    timeout: Duration,
    what: &'static str,
    device: u32,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new()
        .name("ringspan-gdr".into())
        .spawn(move || drop(sender.send(work())))
        .map_err(|error| Error::Thread { what, reason: error.to_string() })?;
    receiver.recv_timeout(timeout).unwrap_or(Err(Error::Timeout { what, device, timeout }))
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} at {}", self.ordinal(), self.pci_address())
    }
}
