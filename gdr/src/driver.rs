//! The driver's entry points.
//!
//! `cudarc` supplies the types. Its wrappers panic on a missing symbol, and return an enum that a
//! newer driver's status may not fit. So we look the symbols up once and take statuses as integers,
//! while the compiler checks each signature against `cudarc`'s.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, *};
use libloading::os::unix::{Library, RTLD_LAZY};

use crate::{Error, Result};

macro_rules! entry_points {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case, reason = "the driver's names")]
        pub(crate) struct Driver {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) -> u32,)*
            error_name: unsafe extern "C" fn(u32, *mut *const c_char) -> u32,
        }

        $(const _: unsafe fn($($argument),*) -> CUresult = sys::$name;)*

        impl Driver {
            fn resolve(library: &Library) -> Result<Driver> {
                // SAFETY: each type is that of the function, with an integer for the status.
                unsafe {
                    Ok(Driver {
                        $($name: function(library, stringify!($name))?,)*
                        error_name: function(library, "cuGetErrorName")?,
                    })
                }
            }
        }
    };
}

entry_points! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    cuCtxEnablePeerAccess(CUcontext, c_uint);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
    cuPointerSetAttribute(*const c_void, CUpointer_attribute, CUdeviceptr);
    cuMemGetHandleForAddressRange(*mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, u64);
    cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget, CUflushGPUDirectRDMAWritesScope);
    cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
    cuStreamDestroy_v2(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
}

/// Calls the driver, and turns its status into a [`Result`]. It needs an `unsafe` block.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(crate) use call;

const OLDEST_VERSION: c_int = 12_000;

/// Opens the driver by the name that frameworks use. A plain `libcuda.so` may be the toolkit's stub.
/// The library stays loaded after the handle is dropped.
fn open(flags: c_int) -> Option<Library> {
    // SAFETY: loading the driver runs only its own initialisers.
    unsafe { Library::open(Some("libcuda.so.1"), RTLD_LAZY | libc::RTLD_NODELETE | flags) }.ok()
}

/// # Safety
///
/// `F` must be the function's pointer type.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and `open` never lets the library be unloaded.
    unsafe { library.get(name.as_bytes()) }.map(|symbol| *symbol).map_err(|_| {
        Error::Unavailable(format!("libcuda lacks {name}; install a driver for CUDA 12.0 or later"))
    })
}

pub(crate) fn is_loaded() -> bool {
    open(libc::RTLD_NOLOAD).is_some()
}

/// The device of this thread's context. This neither loads nor starts the driver.
pub(crate) fn current_device() -> Option<CUdevice> {
    type GetDevice = unsafe extern "C" fn(*mut CUdevice) -> u32;
    let (library, mut device) = (open(libc::RTLD_NOLOAD)?, 0);
    // SAFETY: the function has this type, and fails if there is no context.
    let status = unsafe { function::<GetDevice>(&library, "cuCtxGetDevice").ok()?(&mut device) };
    (status == 0).then_some(device)
}

impl Driver {
    /// The driver, loaded and initialised on first use.
    pub(crate) fn get() -> Result<&'static Driver> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Driver::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Driver> {
        let missing = "libcuda.so.1 cannot be loaded; install NVIDIA's driver, or add its folder to \
                       LD_LIBRARY_PATH";
        let library = open(0).ok_or_else(|| Error::Unavailable(missing.into()))?;
        let driver = Driver::resolve(&library)?;
        let mut version = 0;
        // SAFETY: the only pointer is to a local.
        unsafe { call!(driver, cuInit(0)).and(call!(driver, cuDriverGetVersion(&mut version))) }
            .map_err(|error| Error::Unavailable(error.to_string()))?;
        if version < OLDEST_VERSION {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(Error::Unavailable(format!(
                "the driver is for CUDA {major}.{minor}; install one for 12.0 or later"
            )));
        }
        Ok(driver)
    }

    #[inline]
    pub(crate) fn check(&self, call: &'static str, code: u32) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(call, code)) }
    }

    #[cold]
    fn error(&self, call: &'static str, code: u32) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: on success the driver has stored the address of a static string.
        let name = unsafe {
            match (self.error_name)(code, &mut name) {
                0 if !name.is_null() => CStr::from_ptr(name),
                _ => c"an unknown status",
            }
        };
        Error::Driver { call, code, name: name.to_string_lossy().into_owned() }
    }
}
