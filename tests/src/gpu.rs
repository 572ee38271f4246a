//! GPUs for tests: the stand-in driver of `xtask/rig/cuda`, or the host's own.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::process::Command;
use std::ptr;
use std::sync::{Once, OnceLock};

use cudarc::driver::sys;
use libloading::os::unix::{Library, RTLD_NOW};
use ringspan::sim::GpuAccess;

/// The GPUs of a job, and how its simulated NICs reach them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gpu {
    /// Stand-ins, through dma-buf.
    DmaBuf,
    /// Stand-ins, by address.
    PeerMemory,
    /// Stand-ins, which no NIC reaches.
    Staged,
    /// The host's own, which no simulated NIC reaches.
    Real,
}

impl Gpu {
    /// What `RINGSPAN_TEST_GPU` asks every job to use.
    pub fn from_env() -> Option<Gpu> {
        Some(match std::env::var("RINGSPAN_TEST_GPU").ok()?.as_str() {
            "dma-buf" => Gpu::DmaBuf,
            "peer-memory" => Gpu::PeerMemory,
            "staged" => Gpu::Staged,
            "real" => Gpu::Real,
            other => {
                panic!("RINGSPAN_TEST_GPU is {other:?}, not dma-buf, peer-memory, staged or real")
            }
        })
    }

    /// Builds and loads the stand-in, after which a search for `libcuda.so` finds it.
    pub(crate) fn load(self) {
        static LOAD: Once = Once::new();
        if self == Gpu::Real {
            return;
        }
        LOAD.call_once(|| {
            let folder = std::env::current_exe().unwrap().with_file_name("cuda");
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../xtask/rig/build-cuda");
            assert!(Command::new(script).arg(&folder).status().unwrap().success());
            let path = folder.join("libcuda.so");
            // SAFETY: the library is one that the tests have built.
            unsafe { Library::open(Some(path), RTLD_NOW | libc::RTLD_NODELETE) }.unwrap();
            set_standin(c"seed", crate::seed().cast_signed());
        });
    }

    pub(crate) fn access(self) -> Option<GpuAccess> {
        self.load();
        (self != Gpu::Real).then(|| GpuAccess {
            dma_buf: self == Gpu::DmaBuf,
            peer_memory: self == Gpu::PeerMemory,
            holds: hook("standin_is_device"),
            read: hook("standin_nic_read"),
            write: hook("standin_nic_write"),
        })
    }

    pub(crate) fn check_use(self) {
        assert!(self == Gpu::Real || standin(c"misuses") == 0, "the driver has refused a call");
    }
}

fn hook<F: Copy>(name: &str) -> F {
    // SAFETY: the callers in this file give each hook its type.
    unsafe { *sys::culib().get::<F>(name).unwrap() }
}

/// A counter of the stand-in, for this whole process.
pub fn standin(name: &CStr) -> i64 {
    hook::<extern "C" fn(*const c_char) -> i64>("standin_get")(name.as_ptr())
}

/// Sets a switch of the stand-in, for this whole process.
pub fn set_standin(name: &CStr, value: i64) {
    hook::<extern "C" fn(*const c_char, i64)>("standin_set")(name.as_ptr(), value);
}

/// The GPU of a rank. Ranks share them if there are too few.
pub fn gpu_of(rank: usize) -> usize {
    static COUNT: OnceLock<usize> = OnceLock::new();
    rank % COUNT.get_or_init(|| {
        let mut count = 0;
        // SAFETY: the only pointer is to a local.
        unsafe { sys::cuInit(0).result().and(sys::cuDeviceGetCount(&mut count).result()) }
            .expect("a GPU");
        count.try_into().unwrap()
    })
}

/// What another framework has on a GPU: a stream, and memory from its own allocator.
pub struct Framework {
    gpu: c_int,
    stream: sys::CUstream,
    memory: Vec<u64>,
    pinned: Vec<*mut c_void>,
}

impl Framework {
    /// A new stream on a GPU.
    pub fn new(gpu: usize) -> Framework {
        let (gpu, mut stream) = (gpu.try_into().unwrap(), ptr::null_mut());
        // SAFETY: the pointer is to a local. Flag 1 keeps the default stream from waiting for it.
        call(gpu, || unsafe { sys::cuStreamCreate(&mut stream, 1) });
        Framework { gpu, stream, memory: Vec::new(), pinned: Vec::new() }
    }

    /// The stream.
    pub fn stream(&self) -> *mut c_void {
        self.stream.cast()
    }

    /// Memory that lasts as long as this does.
    pub fn alloc(&mut self, bytes: usize) -> u64 {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        call(self.gpu, || unsafe { sys::cuMemAlloc_v2(&mut address, bytes) });
        self.memory.push(address);
        address
    }

    /// The same from the stand-in's stream-ordered pool.
    pub fn alloc_from_pool(&mut self, bytes: usize) -> u64 {
        let alloc = hook::<extern "C" fn(*mut u64, usize, c_int) -> sys::CUresult>("standin_alloc");
        let mut address = 0;
        call(self.gpu, || alloc(&mut address, bytes, 1));
        self.memory.push(address);
        address
    }

    /// Has the stand-in run all the work of this process that can run now, on every stream.
    pub fn run_queued_work(&self) {
        let mut address = 0;
        // SAFETY: the pointer is to a local, and the memory is freed once. That runs the work.
        unsafe {
            call(self.gpu, || sys::cuMemAlloc_v2(&mut address, 1));
            call(self.gpu, || sys::cuMemFree_v2(address));
        }
    }

    /// Queues a copy on the stream and does not wait, so that whoever reads the result must.
    ///
    /// # Safety
    ///
    /// The destination must be GPU memory that outlives the copy.
    pub unsafe fn write_late(&mut self, address: u64, bytes: &[u8]) {
        let mut pinned = ptr::null_mut();
        // SAFETY: the pinned memory has room, and is freed only by a call that waits for the device.
        unsafe {
            call(self.gpu, || sys::cuMemHostAlloc(&mut pinned, bytes.len(), 0));
            pinned.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
            call(self.gpu, || sys::cuMemcpyAsync(address, pinned as u64, bytes.len(), self.stream));
        }
        self.pinned.push(pinned);
    }
}

impl Drop for Framework {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        // SAFETY: all of these are ours, and are released once.
        unsafe {
            self.pinned.iter().for_each(|it| call(self.gpu, || sys::cuMemFreeHost(*it)));
            self.memory.iter().for_each(|it| call(self.gpu, || sys::cuMemFree_v2(*it)));
            call(self.gpu, || sys::cuStreamDestroy_v2(self.stream));
        }
    }
}

/// Makes a driver call with a GPU's primary context current.
#[track_caller]
fn call(gpu: c_int, call: impl FnOnce() -> sys::CUresult) {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    let status = unsafe {
        sys::cuDevicePrimaryCtxRetain(&mut context, gpu).result().unwrap();
        sys::cuCtxPushCurrent_v2(context).result().unwrap();
        let status = call();
        sys::cuCtxPopCurrent_v2(&mut context).result().unwrap();
        status
    };
    assert_eq!(status, sys::CUresult::CUDA_SUCCESS);
}
