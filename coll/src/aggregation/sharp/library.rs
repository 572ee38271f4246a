//! The interface of `sharp/shim.c`, and the SHARP objects made through it.
//!
//! Anything here may block for ever, so only the SHARP thread uses it, and each call is first
//! recorded as that thread's activity.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{self, null_mut};

use libloading::os::unix::{Library as Object, RTLD_LOCAL, RTLD_NOW};

use super::exchange::{self, Features, Line, Start};
use super::shared::{Shared, Work};

const ABI_VERSION: u32 = 1;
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
        /// The shim's functions, less their prefix.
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
    reg_mr(Handle, *mut u8, u64, *mut Handle) -> c_int;
    barrier(Handle, *mut Handle) -> c_int;
    all_reduce(Handle, Handle, *mut u8, *mut u8, u8, u8, u64, *mut Handle) -> c_int;
    reduce_scatter(Handle, Handle, *mut u8, *mut u8, u8, u8, u64, c_int, *mut Handle) -> c_int;
    all_gather(Handle, Handle, *mut u8, *mut u8, u64, c_int, *mut Handle) -> c_int;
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
    /// or an abandoned one of ours may be in them.
    pub(super) fn load(shim: &Path) -> Result<Library, Start> {
        let unusable = |error| {
            Start::NoShim(format!(
                "cannot load the SHARP shim {}: {error}; {REBUILD}",
                shim.display()
            ))
        };
        // SAFETY: the user names this file as the shim, whose initialisers are SHARP's own.
        let object = unsafe { Object::open(Some(shim), RTLD_NOW | RTLD_LOCAL) };
        let object = std::mem::ManuallyDrop::new(object.map_err(unusable)?);
        // SAFETY: this function is the same in every version.
        let abi = unsafe { object.get::<extern "C" fn() -> u32>(b"ringspan_sharp_abi") };
        let version = abi.map_err(unusable)?();
        if version != ABI_VERSION {
            return Err(Start::Failed(format!(
                "the SHARP shim {} has interface version {version}, not {ABI_VERSION}; {REBUILD}",
                shim.display()
            )));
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

/// Who this leader is to SHARP.
pub(super) struct Member {
    pub(super) job: u64,
    pub(super) leader: c_int,
    pub(super) leaders: c_int,
    /// As in `mlx5_0:1`.
    pub(super) device: Option<CString>,
}

/// An operation that SHARP has accepted, and that has not been freed.
pub(super) struct Request(Handle);

/// A SHARP context, its one group and the registration of the slots. Each handle is null until it
/// has been made.
///
/// SHARP keeps pointers to what this borrows, so that must be leaked unless `close` succeeds.
pub(super) struct Group<'a> {
    library: Library,
    shared: &'a Shared,
    member: &'a Member,
    context: Handle,
    comm: Handle,
    region: Handle,
}

impl<'a> Group<'a> {
    pub(super) fn new(library: Library, shared: &'a Shared, member: &'a Member) -> Group<'a> {
        let none = null_mut();
        Group { library, shared, member, context: none, comm: none, region: none }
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

    /// A call that gives a handle, which is not trusted if the call fails.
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

    /// Joins the other leaders. Also says how many requests may be outstanding.
    pub(super) fn open(&mut self, line: &'a Line) -> Result<(Features, usize), String> {
        let &Member { job, leader, leaders, ref device } = self.member;
        let device = device.as_deref().map_or(ptr::null(), CStr::as_ptr);
        let line = ptr::from_ref(line).cast_mut().cast();
        let (barrier, broadcast, gather) =
            (exchange::barrier, exchange::broadcast, exchange::gather);
        // SAFETY: the device and the line outlive the context, and the callbacks take a line.
        self.context = self.make(&"in sharp_coll_init", |shim, context| unsafe {
            (shim.init)(job, leader, leaders, device, line, barrier, broadcast, gather, context)
        })?;
        // SAFETY: the context is live, and the line outlives it.
        self.comm = self.make(&"in sharp_coll_comm_init", |shim, comm| unsafe {
            (shim.comm_init)(self.context, leader, leaders, line, comm)
        })?;
        let memory = &self.shared.memory;
        // SAFETY: the context is live, and the memory outlives it.
        self.region = self.make(&"in sharp_coll_reg_mr", |shim, region| unsafe {
            (shim.reg_mr)(self.context, memory.as_mut_ptr(), memory.len() as u64, region)
        })?;

        let (mut features, mut dtypes, mut ops, mut requests) = (0, 0, 0, 0);
        // SAFETY: the context is live, and the results go to locals.
        self.call(&"in sharp_coll_caps_query", |shim| unsafe {
            (shim.caps_query)(self.context, &mut features, &mut dtypes, &mut ops, &mut requests)
        })?;
        let capabilities = Features {
            streaming: features & HAS_STREAMING != 0,
            reduce_scatter: features & HAS_REDUCE_SCATTER != 0,
            all_gather: features & HAS_ALL_GATHER != 0,
            dtypes,
            ops,
        };
        let requests = usize::try_from(requests).ok().filter(|&requests| requests > 0);
        Ok((capabilities, requests.unwrap_or(DEFAULT_REQUESTS)))
    }

    /// # Safety
    ///
    /// The group must be open. The areas must lie in the slots, be large enough for the work, and
    /// be left alone until the request is complete.
    pub(super) unsafe fn post(
        &self,
        work: Work,
        input: *mut u8,
        output: *mut u8,
    ) -> Result<Request, String> {
        let (comm, region, leaders) = (self.comm, self.region, self.member.leaders);
        // SAFETY: the caller's promise.
        let request = unsafe {
            match work {
                Work::Barrier => self.make(&"in sharp_coll_do_barrier_nb", |shim, request| {
                    (shim.barrier)(comm, request)
                }),
                Work::AllReduce { dtype, op, elems } => {
                    let (dtype, op) = (dtype as u8, op as u8);
                    self.make(&"in sharp_coll_do_allreduce_nb", |shim, request| {
                        (shim.all_reduce)(comm, region, input, output, dtype, op, elems, request)
                    })
                }
                Work::ReduceScatter { dtype, op, elems_per_leader: elems } => {
                    let (dtype, op) = (dtype as u8, op as u8);
                    self.make(&"in sharp_coll_do_reduce_scatter_nb", |shim, request| {
                        let post = shim.reduce_scatter;
                        post(comm, region, input, output, dtype, op, elems, leaders, request)
                    })
                }
                Work::AllGather { bytes_per_leader: bytes } => {
                    self.make(&"in sharp_coll_do_allgather_nb", |shim, request| {
                        (shim.all_gather)(comm, region, input, output, bytes, leaders, request)
                    })
                }
            }
        };
        request.map(Request)
    }

    /// Drives SHARP, and says whether the request is complete.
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

    /// Undoes as much as `open` did, and stops at the first failure.
    ///
    /// # Safety
    ///
    /// Every request must have been freed.
    pub(super) unsafe fn close(self) -> Result<(), String> {
        let Group { context, comm, region, .. } = self;
        // SAFETY: each handle is live, and outlasts all that was made from it.
        unsafe {
            if !region.is_null() {
                self.call(&"in sharp_coll_dereg_mr", |shim| (shim.dereg_mr)(context, region))?;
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
