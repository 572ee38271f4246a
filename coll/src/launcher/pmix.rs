//! Asks PMIx for the host of rank 0. The server knows that from the start, so no rank waits for
//! another.
//!
//! An MPI library may start later. That fails in Open MPI 5 if PMIx has not been finalized, and crashes
//! PMIx 3 if it has. So releases before 4 are finalized only when the process exits.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use parking_lot::{Condvar, Mutex};

use super::ancestors;

const LIBRARY: &str = "libpmix.so.2";
/// The plug-in of Open MPI 4 that holds PMIx, where that is no library of its own.
const BUNDLED: &str = "mca_pmix_pmix";
const HOSTNAME: &CStr = c"pmix.hname";
const STRING: u16 = 3;

/// `pmix_proc_t`
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// The start of a `pmix_value_t`, whose union holds a pointer if `kind` is [`STRING`].
#[repr(C)]
struct Value {
    kind: u16,
    string: *const c_char,
}

type Init = unsafe extern "C" fn(*mut Process, *mut c_void, usize) -> c_int;
type Get = unsafe extern "C" fn(
    *const Process,
    *const c_char,
    *const c_void,
    usize,
    *mut *mut Value,
) -> c_int;
type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

/// How to finalize, and the process that must, which a forked child must not.
static OPEN: OnceLock<(Finalize, u32)> = OnceLock::new();

extern "C" fn finalize_at_exit() {
    if let Some((finalize, _)) = OPEN.get().filter(|(_, pid)| *pid == std::process::id()) {
        // SAFETY: it matches this process's one `PMIx_Init`, and the library is never unloaded.
        unsafe { finalize(null_mut(), 0) };
    }
}

/// Asks once for each process. The library's calls have no deadline, so they get a thread.
pub(super) fn host_of_rank_0(timeout: Duration) -> Result<String, String> {
    static HOST: OnceLock<Result<String, String>> = OnceLock::new();
    static ANSWER: Mutex<Option<Result<String, String>>> = Mutex::new(None);
    static ANSWERED: Condvar = Condvar::new();
    let first_time = || {
        let thread = std::thread::Builder::new().name("ringspan-pmix".into());
        let answer = || {
            let answer = ask();
            *ANSWER.lock() = Some(answer);
            ANSWERED.notify_one();
        };
        thread.spawn(answer).map_err(|error| error.to_string())?;
        let mut answer = ANSWER.lock();
        ANSWERED.wait_while_for(&mut answer, |answer| answer.is_none(), timeout);
        answer.take().unwrap_or_else(|| Err(format!("PMIx is silent for {timeout:?}")))
    };
    HOST.get_or_init(first_time).clone()
}

/// The copy that this process has already, or else the launcher's own, which is sure to suit its
/// server and is often on no search path.
fn library_path() -> String {
    let mapped = ancestors::files("maps").find_map(|maps| {
        let maps = String::from_utf8_lossy(&maps);
        let paths = || maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        // In a container, the path may lead nowhere.
        let named = |name| {
            paths().find(|path| path.contains(&format!("/{name}")) && Path::new(path).exists())
        };
        named(LIBRARY).or_else(|| named(BUNDLED)).map(str::to_owned)
    });
    mapped.unwrap_or_else(|| LIBRARY.to_owned())
}

fn ask() -> Result<String, String> {
    let unusable = |error: libloading::Error| format!("{error}, so put it on LD_LIBRARY_PATH");
    let check = |call, status| match status {
        0 => Ok(()),
        _ => Err(format!("{call} has failed with status {status}")),
    };
    // SAFETY: PMIx may be loaded at any time, and is never unloaded. The types are those of its
    // standard, and each pointer outlives its call. `PMIx_Init` counts its callers, so an MPI
    // library in this process can share it. The value is ours, and is leaked once, since
    // releases differ in how to free it.
    unsafe {
        // Its plug-ins look for its symbols among the global ones.
        let flags = RTLD_LAZY | RTLD_GLOBAL | libc::RTLD_NODELETE;
        let library = Library::open(Some(library_path()), flags).map_err(unusable)?;
        let init = library.get::<Init>(b"PMIx_Init").map_err(unusable)?;
        let get = library.get::<Get>(b"PMIx_Get").map_err(unusable)?;
        let finalize = library.get::<Finalize>(b"PMIx_Finalize").map_err(unusable)?;

        let mut process = Process { namespace: [0; 256], rank: 0 };
        check("PMIx_Init", init(&mut process, null_mut(), 0))?;
        process.rank = 0;
        let mut value = null_mut();
        let status = get(&process, HOSTNAME.as_ptr(), null_mut(), 0, &mut value);
        let value = value.as_ref().filter(|it| it.kind == STRING && !it.string.is_null());
        let host = value.map(|it| CStr::from_ptr(it.string).to_string_lossy().into_owned());
        // Groups came with release 4.
        if library.get::<*const c_void>(b"PMIx_Group_construct").is_ok() {
            finalize(null_mut(), 0);
        } else {
            OPEN.get_or_init(|| (*finalize, std::process::id()));
            libc::atexit(finalize_at_exit);
        }
        check("PMIx_Get", status)?;
        host.ok_or_else(|| "PMIx has no host name for rank 0".to_owned())
    }
}
