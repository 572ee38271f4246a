//! The interface of `sharp/shim.c`, and the SHARP objects made through it.
//!
//! Anything here may block for ever, so only the SHARP thread uses it, and each call is first
//! recorded as that thread's activity.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::ptr::{self, null_mut};

use libloading::os::unix::{Library as Object, RTLD_LOCAL, RTLD_NOW};
use ringspan_proto::memory::{Export, Region};

use super::exchange::{Features, OutOfBand, barrier, broadcast, gather};
use super::shared::{Area, Registration, Shared, Work};
use crate::aggregation::vote::{Objection, ObjectionKind};

const ABI_VERSION: u32 = 2;
const HAS_STREAMING: u32 = 1;
const HAS_REDUCE_SCATTER: u32 = 2;
const HAS_ALL_GATHER: u32 = 4;
/// SHARP's default quota of outstanding operations for a group.
const DEFAULT_REQUESTS: usize = 8;

const REBUILD: &str = "build it with coll/sharp/build from this version of Ringspan";

type Handle = *mut c_void;
type Barrier = unsafe extern "C" fn(Handle) -> c_int;
type Broadcast = unsafe extern "C" fn(Handle, *mut c_void, c_int, c_int) -> c_int;
type Gather = unsafe extern "C" fn(Handle, c_int, *mut c_void, *mut c_void, c_int) -> c_int;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// The shim's functions, without their prefix.
        pub(super) struct Library {
            $($name: unsafe extern "C" fn($($argument),*) -> $result),*
        }

        impl Library {
            /// # Safety
            ///
            /// The object must be a shim of this `ABI_VERSION`, and must stay loaded.
            unsafe fn bind(object: &Object) -> Result<Library, libloading::Error> {
                // SAFETY: the version fixes the signatures.
                unsafe {
                    Ok(Library {
                        $($name: *object.get(
                            concat!("ringspan_sharp_", stringify!($name)).as_bytes(),
                        )?),*
                    })
                }
            }
        }
    };
}

functions! {
    init(u64, c_int, c_int, *const c_char, Handle, Barrier, Broadcast, Gather, *mut Handle)
        -> c_int;
    caps_query(Handle, *mut u32, *mut u16, *mut u8, *mut c_int) -> c_int;
    comm_init(Handle, c_int, c_int, Handle, *mut Handle) -> c_int;
    reg_mr(Handle, *mut u8, u64, c_int, u64, *mut Handle) -> c_int;
    barrier(Handle, *mut Handle) -> c_int;
    all_reduce(Handle, Area, Area, u8, u8, u64, *mut Handle) -> c_int;
    reduce_scatter(Handle, Area, Area, u8, u8, u64, c_int, *mut Handle) -> c_int;
    all_gather(Handle, Area, Area, u64, c_int, *mut Handle) -> c_int;
    progress(Handle) -> c_int;
    req_test(Handle) -> c_int;
    req_free(Handle) -> c_int;
    dereg_mr(Handle, Handle) -> c_int;
    comm_destroy(Handle) -> c_int;
    finalize(Handle) -> c_int;
    strerror(c_int) -> *const c_char;
    advice(c_int) -> *const c_char;
}

impl Library {
    /// Loads the shim, and with it libsharp_coll. Neither is ever unloaded, since SHARP's threads
    /// or an abandoned one of ours may be in them. As for any library, their initialisers run under
    /// the dynamic loader's lock.
    pub(super) fn load(shim: &Path) -> Result<Library, Objection> {
        let path = shim.display();
        let unusable = |error| Objection {
            reason: format!("cannot load the SHARP shim {path}: {error}; {REBUILD}"),
            kind: ObjectionKind::NotInstalled,
        };
        // SAFETY: the user names this file as the shim, whose initialisers are SHARP's own.
        let object = unsafe { Object::open(Some(shim), RTLD_NOW | RTLD_LOCAL) };
        let object = std::mem::ManuallyDrop::new(object.map_err(unusable)?);
        // SAFETY: this function is the same in every version.
        let abi = unsafe { object.get::<extern "C" fn() -> u32>(b"ringspan_sharp_abi") };
        let version = abi.map_err(unusable)?();
        if version != ABI_VERSION {
            let problem = format!("has interface version {version}, not {ABI_VERSION}");
            return Err(Objection::new(format!("the SHARP shim {path} {problem}; {REBUILD}")));
        }
        // SAFETY: the version is right, and the object is never dropped.
        unsafe { Library::bind(&object) }.map_err(unusable)
    }

    #[cold]
    fn explain(&self, activity: &str, status: c_int) -> String {
        let [text, advice] = [self.strerror, self.advice].map(|describe| {
            // SAFETY: both take any status, and give null or a constant string.
            let text = unsafe { describe(status).as_ref().map(|text| CStr::from_ptr(text)) };
            text.unwrap_or(c"unknown error").to_string_lossy()
        });
        format!("SHARP failed {activity}: {text} ({status}); {advice}")
    }
}

/// How one leader joins SHARP.
pub(crate) struct Options {
    /// The path of `libringspan_sharp.so`. A bare name is looked for as any other library is.
    pub(crate) shim: PathBuf,
    /// The same on all leaders, and unlike that of any other session on the fabric.
    pub(crate) job: u64,
    /// This leader's index among the leaders, and their number.
    pub(crate) leader: u32,
    pub(crate) leaders: u32,
    /// The device and port, as in `mlx5_0:1`. Without one, SHARP chooses.
    pub(crate) device: Option<CString>,
}

/// An operation that SHARP has accepted, and that has not been freed.
pub(super) struct Request(Handle);

/// A SHARP context, its one group and the registration of the slots. Each handle is null until it
/// has been made.
///
/// SHARP keeps pointers to what the group borrows, which must therefore be leaked unless
/// `close` succeeds.
pub(super) struct Group<'a> {
    library: Library,
    shared: &'a Shared,
    options: &'a Options,
    context: Handle,
    comm: Handle,
    region: Handle,
}

impl<'a> Group<'a> {
    pub(super) fn new(library: Library, shared: &'a Shared, options: &'a Options) -> Group<'a> {
        let none = null_mut();
        Group { library, shared, options, context: none, comm: none, region: none }
    }

    #[inline]
    fn call(
        &self,
        activity: &'static &'static str,
        call: impl FnOnce(&Library) -> c_int,
    ) -> Result<c_int, String> {
        self.shared.set_activity(activity);
        match call(&self.library) {
            status @ ..0 => Err(self.library.explain(activity, status)),
            status => Ok(status),
        }
    }

    /// Makes a call that creates a handle. If the call fails, whatever it stored is ignored.
    #[inline]
    fn make(
        &self,
        activity: &'static &'static str,
        call: impl FnOnce(&Library, *mut Handle) -> c_int,
    ) -> Result<Handle, String> {
        let mut handle = null_mut();
        self.call(activity, |library| call(library, &raw mut handle))?;
        Ok(handle)
    }

    /// Joins the other leaders. Also returns how many requests may be outstanding.
    pub(super) fn open(&mut self, oob: &'a OutOfBand) -> Result<(Features, usize), String> {
        let &Options { job, leader, leaders, ref device, .. } = self.options;
        let (leader, leaders) = (leader.cast_signed(), leaders.cast_signed());
        let device = device.as_deref().map_or(ptr::null(), CStr::as_ptr);
        let oob = ptr::from_ref(oob).cast_mut().cast();
        // SAFETY: the device and `oob` outlive the context, and the callbacks take an `OutOfBand`.
        self.context = self.make(&"in sharp_coll_init", |shim, context| unsafe {
            (shim.init)(job, leader, leaders, device, oob, barrier, broadcast, gather, context)
        })?;
        // SAFETY: the context is live, and `oob` outlives it.
        self.comm = self.make(&"in sharp_coll_comm_init", |shim, comm| unsafe {
            (shim.comm_init)(self.context, leader, leaders, oob, comm)
        })?;
        let memory = self.shared.memory();
        // SAFETY: the context is live, and the memory outlives it.
        self.region = self.make(&"in sharp_coll_reg_mr", |shim, region| unsafe {
            (shim.reg_mr)(self.context, memory.as_mut_ptr(), memory.len() as u64, -1, 0, region)
        })?;

        let (mut flags, mut dtypes, mut ops, mut requests) = (0, 0, 0, 0);
        // SAFETY: the context is live, and the results go to locals.
        self.call(&"in sharp_coll_caps_query", |shim| unsafe {
            (shim.caps_query)(self.context, &mut flags, &mut dtypes, &mut ops, &mut requests)
        })?;
        let features = Features {
            streaming: flags & HAS_STREAMING != 0,
            reduce_scatter: flags & HAS_REDUCE_SCATTER != 0,
            all_gather: flags & HAS_ALL_GATHER != 0,
            dtypes,
            ops,
        };
        let requests = usize::try_from(requests).ok().filter(|&requests| requests > 0);
        Ok((features, requests.unwrap_or(DEFAULT_REQUESTS)))
    }

    /// Registers memory of the rank's. The group must be open.
    pub(super) fn register(&self, region: &Region) -> Result<Registration, String> {
        let export = region.export().transpose()?;
        let (dma_buf, offset) = match &export {
            Some(Export::DmaBuf(file, offset)) => (file.as_raw_fd(), *offset),
            _ => (-1, 0),
        };
        let (start, bytes) = (region.start(), region.bytes() as u64);
        // SAFETY: the context is live, and a region's memory is mapped.
        let handle = self.make(&"in sharp_coll_reg_mr", |shim, handle| unsafe {
            (shim.reg_mr)(self.context, start, bytes, dma_buf, offset, handle)
        });
        handle.map(Registration)
    }

    /// # Safety
    ///
    /// It must be one of this group's. Neither it nor a request that uses it may be used again.
    pub(super) unsafe fn deregister(&self, registration: Registration) -> Result<(), String> {
        // SAFETY: the caller's promise.
        let deregister = |shim: &Library| unsafe { (shim.dereg_mr)(self.context, registration.0) };
        self.call(&"in sharp_coll_dereg_mr", deregister).map(drop)
    }

    /// Some of the shared slots.
    pub(super) fn in_slots(&self, start: *mut u8) -> Area {
        Area { start, registration: Registration(self.region), is_on_gpu: false }
    }

    /// # Safety
    ///
    /// The group must be open. The areas must be registered with it, be large enough for the work, and
    /// be left alone until the request is complete.
    pub(super) unsafe fn post(
        &self,
        work: Work,
        [input, output]: [Area; 2],
    ) -> Result<Request, String> {
        let (comm, size) = (self.comm, self.options.leaders.cast_signed());
        let activity = match work {
            Work::Barrier => &"in sharp_coll_do_barrier_nb",
            Work::AllReduce { .. } => &"in sharp_coll_do_allreduce_nb",
            Work::ReduceScatter { .. } => &"in sharp_coll_do_reduce_scatter_nb",
            Work::AllGather { .. } => &"in sharp_coll_do_allgather_nb",
        };
        // SAFETY: the caller's promise.
        let request = self.make(activity, |shim, request| unsafe {
            match work {
                Work::Barrier => (shim.barrier)(comm, request),
                Work::AllReduce { dtype, op, elems } => {
                    (shim.all_reduce)(comm, input, output, dtype as u8, op as u8, elems, request)
                }
                Work::ReduceScatter { dtype, op, elems_per_leader: elems } => {
                    let (dtype, op) = (dtype as u8, op as u8);
                    (shim.reduce_scatter)(comm, input, output, dtype, op, elems, size, request)
                }
                Work::AllGather { bytes_per_leader } => {
                    (shim.all_gather)(comm, input, output, bytes_per_leader, size, request)
                }
            }
        });
        request.map(Request)
    }

    /// Drives SHARP, and returns whether the request is complete.
    pub(super) fn test(&self, request: &Request) -> Result<bool, String> {
        // SAFETY: a request shows that the group is open.
        self.call(&"in sharp_coll_progress", |shim| unsafe { (shim.progress)(self.context) })?;
        // SAFETY: freeing a request consumes it.
        Ok(self.call(&"in sharp_coll_req_test", |shim| unsafe { (shim.req_test)(request.0) })? > 0)
    }

    /// # Safety
    ///
    /// The request must be complete.
    pub(super) unsafe fn free(&self, request: Request) -> Result<(), String> {
        // SAFETY: the caller's promise.
        self.call(&"in sharp_coll_req_free", |shim| unsafe { (shim.req_free)(request.0) }).map(drop)
    }

    /// Destroys whatever `open` created, and stops at the first failure.
    ///
    /// # Safety
    ///
    /// Requests that are still outstanding must not be used again.
    pub(super) unsafe fn close(self) -> Result<(), String> {
        let Group { context, comm, region, .. } = self;
        // SAFETY: each handle is live, and outlasts all that was made from it.
        unsafe {
            if !region.is_null() {
                self.deregister(Registration(region))?;
            }
            if !comm.is_null() {
                self.call(&"in sharp_coll_comm_destroy", |shim| (shim.comm_destroy)(comm))?;
            }
            if !context.is_null() {
                self.call(&"in sharp_coll_finalize", |shim| (shim.finalize)(context))?;
            }
        }
        Ok(())
    }
}
