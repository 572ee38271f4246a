//! Asks PMIx for the host of rank 0, which the server knows from the start, and has it carry a secret.
//!
//! An MPI library may start later in the same process. Open MPI 5 then needs our use of PMIx to have
//! been finalized. But an early finalize makes Open MPI 4 fail and PMIx 3 crash, so with those we
//! finalize only when the process exits.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use super::ancestors;
use super::deadline::Deadline;
use crate::bootstrap::secret;

const LIBRARY: &str = "libpmix.so.2";
/// The plug-in of Open MPI 4 that holds PMIx, where that is no library of its own.
const BUNDLED: &str = "mca_pmix_pmix";
const HOSTNAME: &CStr = c"pmix.hname";
const SECRET: &CStr = c"ringspan.secret";
const COLLECT_DATA: &[u8] = b"pmix.collect";
/// Types of values.
const BOOL: u16 = 1;
const STRING: u16 = 3;
/// The scope of a value that every rank may get.
const GLOBAL: u8 = 3;
const POLL_TIME: Duration = Duration::from_millis(1);

/// `pmix_proc_t`
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`, whose union starts with a `bool` or the address of a string.
#[repr(C)]
struct Value {
    kind: u16,
    data: [usize; 3],
}

/// `pmix_info_t`
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

type Init = unsafe extern "C" fn(*mut Process, *mut c_void, usize) -> c_int;
type Key = *const c_char;
type Get = unsafe extern "C" fn(*const Process, Key, *const Info, usize, *mut *mut Value) -> c_int;
type Put = unsafe extern "C" fn(u8, Key, *mut Value) -> c_int;
type Commit = unsafe extern "C" fn() -> c_int;
type Fence = unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int;
type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

/// `PMIx_Finalize`, and the id of the process that must call it. A forked child must not.
static OPEN: OnceLock<(Finalize, u32)> = OnceLock::new();

extern "C" fn finalize_at_exit() {
    if let Some((finalize, _)) = OPEN.get().filter(|(_, pid)| *pid == std::process::id()) {
        // SAFETY: it matches one `PMIx_Init` of this process, and the library is never unloaded.
        unsafe { finalize(null_mut(), 0) };
    }
}

/// Asks once for each process.
pub(super) fn host_of_rank_0(deadline: &Deadline) -> Result<String, String> {
    static HOST: OnceLock<Result<String, String>> = OnceLock::new();
    HOST.get_or_init(|| with_client(deadline, |client| client.get_from_rank_0(HOSTNAME))).clone()
}

/// Gives all ranks a secret that rank 0 has drawn, once for each process. All must call this.
pub(super) fn share_secret(is_root: bool, deadline: &Deadline) -> Result<String, String> {
    static SHARED: OnceLock<String> = OnceLock::new();
    if let Some(secret) = SHARED.get() {
        return Ok(secret.clone());
    }
    let own = is_root.then(secret::random_text).transpose().map_err(|error| error.to_string())?;
    let secret = with_client(deadline, move |client| {
        // A PMIx 5 server may lose the fence in `MPI_Init` if an earlier client of the same process
        // has made one and then finalized.
        if client.finalizes_at_once() && is_mpi_yet_to_start() {
            return Err("PMIx cannot carry one before MPI_Init, which might then hang".to_owned());
        }
        client.exchange(SECRET, own.and_then(|text| CString::new(text).ok()).as_deref())?;
        client.get_from_rank_0(SECRET)
    })?;
    Ok(SHARED.get_or_init(|| secret).clone())
}

/// Whether this process has an MPI library that has not been initialized.
fn is_mpi_yet_to_start() -> bool {
    let mut has_started = 0;
    // SAFETY: the type is the standard's, which allows this call at any time.
    unsafe {
        let ask =
            Library::this().get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"MPI_Initialized");
        ask.is_ok_and(|ask| ask(&mut has_started) == 0) && has_started == 0
    }
}

/// The library's calls have no deadline, so they get a thread.
fn with_client(
    deadline: &Deadline,
    work: impl FnOnce(&Client) -> Result<String, String> + Send + 'static,
) -> Result<String, String> {
    let thread = std::thread::Builder::new().name("ringspan-pmix".into());
    let ask = move || Client::open().and_then(|client| work(&client));
    let thread = thread.spawn(ask).map_err(|error| error.to_string())?;
    while let Some(slice) = deadline.slice() {
        if thread.is_finished() {
            return thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        }
        std::thread::sleep(slice.min(POLL_TIME));
    }
    Err(format!("PMIx is silent for {:.0?}", deadline.elapsed()))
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

fn is_under_open_mpi_4() -> bool {
    ancestors::files("maps").any(|maps| String::from_utf8_lossy(&maps).contains("/libopen-rte."))
}

/// One use of the library, between its `PMIx_Init` and `PMIx_Finalize`. The library counts those, so
/// an MPI library in this process can share it.
struct Client {
    library: Library,
    rank_0: Process,
}

fn unusable(error: libloading::Error) -> String {
    format!("{error}, so put it on LD_LIBRARY_PATH")
}

fn check(call: &str, status: c_int) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("{call} has failed with status {status}")) }
}

impl Client {
    fn open() -> Result<Client, String> {
        // Its plug-ins look for its symbols among the global ones.
        let flags = RTLD_LAZY | RTLD_GLOBAL | libc::RTLD_NODELETE;
        let mut own = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: PMIx may be loaded at any time, and is never unloaded. The type is its standard's.
        let library = unsafe {
            let library = Library::open(Some(library_path()), flags).map_err(unusable)?;
            let init = library.get::<Init>(b"PMIx_Init").map_err(unusable)?;
            check("PMIx_Init", init(&mut own, null_mut(), 0))?;
            library
        };
        Ok(Client { library, rank_0: Process { rank: 0, ..own } })
    }

    fn finalizes_at_once(&self) -> bool {
        // SAFETY: the symbol is not used. Groups came with release 4.
        let is_recent =
            unsafe { self.library.get::<*const c_void>(b"PMIx_Group_construct") }.is_ok();
        is_recent && !is_under_open_mpi_4()
    }

    fn get_from_rank_0(&self, key: &CStr) -> Result<String, String> {
        let mut value = null_mut();
        // SAFETY: the type is the standard's, and each pointer outlives the call. The value is ours,
        // and is leaked, since releases differ in how to free it.
        unsafe {
            let get = self.library.get::<Get>(b"PMIx_Get").map_err(unusable)?;
            check("PMIx_Get", get(&self.rank_0, key.as_ptr(), null_mut(), 0, &mut value))?;
            let value = value.as_ref().filter(|it| it.kind == STRING && it.data[0] != 0);
            let value = value.ok_or_else(|| format!("PMIx has no {key:?} for rank 0"))?;
            let text = CStr::from_ptr(std::ptr::with_exposed_provenance(value.data[0]));
            Ok(text.to_string_lossy().into_owned())
        }
    }

    /// Puts this rank's text, if it has one, and waits until all ranks have each other's.
    fn exchange(&self, key: &CStr, text: Option<&CStr>) -> Result<(), String> {
        let mut collect =
            Info { key: [0; 512], flags: 0, value: Value { kind: BOOL, data: [1, 0, 0] } };
        collect.key[..COLLECT_DATA.len()].copy_from_slice(COLLECT_DATA);
        // SAFETY: the types are the standard's, and each pointer outlives its call, which copies it.
        unsafe {
            if let Some(text) = text {
                let mut value =
                    Value { kind: STRING, data: [text.as_ptr().expose_provenance(), 0, 0] };
                let put = self.library.get::<Put>(b"PMIx_Put").map_err(unusable)?;
                check("PMIx_Put", put(GLOBAL, key.as_ptr(), &mut value))?;
            }
            check("PMIx_Commit", self.library.get::<Commit>(b"PMIx_Commit").map_err(unusable)?())?;
            let fence = self.library.get::<Fence>(b"PMIx_Fence").map_err(unusable)?;
            check("PMIx_Fence", fence(null_mut(), 0, &collect, 1))
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: the type is the standard's, and each call matches one `PMIx_Init`.
        unsafe {
            let Ok(finalize) = self.library.get::<Finalize>(b"PMIx_Finalize") else { return };
            if self.finalizes_at_once() {
                finalize(null_mut(), 0);
            } else {
                OPEN.get_or_init(|| (*finalize, std::process::id()));
                libc::atexit(finalize_at_exit);
            }
        }
    }
}
