//! A GPU, and the deadline on calls that may wait for it.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;
use std::{fmt, thread};

use cudarc::driver::sys::CUdevice_attribute::*;

use crate::context::{Context, Current};
use crate::driver::{Driver, call, current_device, is_loaded};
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

impl Capabilities {
    fn of(context: &Context) -> Result<Capabilities> {
        let Context { driver, device, .. } = *context;
        let read = |name| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(driver, cuDeviceGetAttribute(&mut value, name, device)) }.map(|()| value)
        };
        let flush = read(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)? & 1 != 0;
        let is_hopper_or_later = read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? >= 9;
        Ok(Capabilities {
            gpudirect_rdma: read(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED)? != 0,
            dma_buf: read(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? != 0,
            flush,
            ordered_for: match read(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)? {
                200.. => Some(Scope::AllDevices),
                // NCCL flushes nothing on these, except beside NVLink-C2C. We cannot detect that link,
                // so we still flush wherever the driver can.
                _ if is_hopper_or_later && !flush => Some(Scope::AllDevices),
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
    timeout: Duration,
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

    /// Whether this process may be able to open a GPU. This neither loads nor starts the driver, which
    /// would keep a forked child from using it.
    pub fn may_exist() -> bool {
        let is_hidden =
            std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|it| it.is_empty() || it == "-1");
        !is_hidden && (is_loaded() || Path::new("/dev/nvidiactl").exists())
    }

    /// The GPU whose context is current on this thread. This neither loads nor starts the driver.
    pub fn current() -> Option<u32> {
        // A `CUdevice` is the device's ordinal.
        current_device()?.try_into().ok()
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
            Ok(Device { context, timeout, capabilities: Capabilities::of(context)? })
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

    /// Runs driver calls that may wait for the whole device, and gives up at the timeout.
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

/// Runs `work` on a thread of its own, because the driver has no timeouts. If the result comes too
/// late, that thread drops it.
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
