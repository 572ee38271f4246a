//! Ends the command with a message and status 1 when memory runs out, as under `ulimit -v`.
//!
//! | What fails | Would | Here |
//! |---|---|---|
//! | An allocation on the heap | Abort | [`Allocator`] ends the process |
//! | The start of a thread | Panic or abort | [`prepare`] has set a hook that ends the process |
//! | A mapping | Give an error that names no limit | [`explain`] adds the limit |

use std::alloc::{GlobalAlloc, Layout, System};
use std::fmt::{self, Display};
use std::io::{Cursor, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use parking_lot::Mutex;

/// Saving results takes a few pages, but `malloc` may ask the kernel for 1 MiB at a time.
const RESERVE_BYTES: usize = 2 << 20;

/// Memory that is never touched, and is freed so that results can be saved.
static RESERVE: Mutex<Vec<u8>> = Mutex::new(Vec::new());

type Save = Box<dyn Fn(&str) + Send + Sync>;
static SAVE: OnceLock<Save> = OnceLock::new();

/// The system's allocator, except that it ends the process where that would return null. So in this
/// program even `try_reserve` does not return from a lack of memory.
pub(crate) struct Allocator;

// SAFETY: each method passes its call on to the system's allocator, and none unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        or_exit(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        or_exit(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        or_exit(unsafe { System.realloc(old, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[inline]
fn or_exit(memory: *mut u8, bytes: usize) -> *mut u8 {
    if memory.is_null() {
        exit(format_args!("cannot allocate {bytes} bytes: out of memory"));
    }
    memory
}

/// Must be called at the start of `main`.
pub(crate) fn prepare() {
    // glibc reserves 64 MiB of addresses for each thread's heap whenever they fit. A run could then
    // fail under one limit, and work under a lower one.
    #[cfg(target_env = "gnu")]
    if Limits::get().address_space.is_some() {
        // SAFETY: the call takes no pointer, and no other thread has started.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
    // The standard library panics if it cannot map a new thread's stacks.
    let usual_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| match panic.payload().downcast_ref::<String>() {
        Some(message) if may_be_due_to_a_limit(message) => exit(format_args!("{message}")),
        _ => usual_hook(panic),
    }));
}

/// Sets memory aside, with which `save` runs if the rest runs out. It gets the error's message. The
/// thread that calls it may hold any lock, so it must not wait long for one.
pub(crate) fn before_exit(save: impl Fn(&str) + Send + Sync + 'static) {
    let reserve = Vec::with_capacity(RESERVE_BYTES);
    *RESERVE.lock() = reserve;
    // A process has one report.
    let _ = SAVE.set(Box::new(save));
}

/// Frees the memory that was set aside for saving results.
pub(crate) fn release_reserve() {
    *RESERVE.lock() = Vec::new();
}

/// The error's whole message, and the limits on memory if they may be its cause.
pub(crate) fn explain(error: &anyhow::Error) -> String {
    let message = format!("{error:#}");
    if may_be_due_to_a_limit(&message) { format!("{message}{}", Limits::get()) } else { message }
}

/// The library's errors keep only the text of a system's error, so that is what is looked at. A
/// mapping that is refused gives `ENOMEM`, and a thread without room for its stack `EAGAIN`.
fn may_be_due_to_a_limit(message: &str) -> bool {
    let signs = ["(os error 12)", "(os error 11)", "Os { code: 11,"];
    Limits::get().is_any_set() && signs.iter().any(|sign| message.contains(sign))
}

/// Saves what can be saved, prints the cause and ends the process. Only the saving allocates.
#[cold]
fn exit(cause: fmt::Arguments<'_>) -> ! {
    static EXITING_THREAD: AtomicI32 = AtomicI32::new(0);
    let this_thread = nix::unistd::gettid().as_raw();
    let first =
        EXITING_THREAD.compare_exchange(0, this_thread, Ordering::Relaxed, Ordering::Relaxed);
    if first.is_err_and(|thread| thread != this_thread) {
        // Another thread is about to end the process.
        loop {
            nix::unistd::pause();
        }
    }

    const PREFIX: &str = "ringspan: ";
    let mut line = Cursor::new([0; 512]);
    // A message that does not fit is cut short.
    let _ = writeln!(line, "{PREFIX}{cause}{}", Limits::get());
    let line = &line.get_ref()[..usize::try_from(line.position()).unwrap_or(0)];
    // If the saving itself runs out of memory, this thread comes here again, and skips it.
    if let (Ok(_), Some(save)) = (first, SAVE.get()) {
        release_reserve();
        save(String::from_utf8_lossy(&line[PREFIX.len()..]).trim_end());
    }
    // `std::io::stderr` has a lock, which a thread that is stopped above may hold.
    let _ = nix::unistd::write(std::io::stderr(), line);
    // SAFETY: the call has no preconditions. Unlike `exit`, it runs no handlers that may allocate.
    unsafe { libc::_exit(1) }
}

/// The process's limits on memory in KiB, as `ulimit` takes them.
struct Limits {
    address_space: Option<u64>,
    data: Option<u64>,
}

impl Limits {
    fn get() -> Limits {
        let kibibytes = |resource| {
            let (soft, _) = getrlimit(resource).ok()?;
            (soft != RLIM_INFINITY).then_some(soft >> 10)
        };
        Limits {
            address_space: kibibytes(Resource::RLIMIT_AS),
            data: kibibytes(Resource::RLIMIT_DATA),
        }
    }

    fn is_any_set(&self) -> bool {
        self.address_space.is_some() || self.data.is_some()
    }
}

/// A clause for each limit that is set, each after a semicolon.
impl Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(limit) = self.address_space {
            write!(f, "; the limit on address space (ulimit -v) is {limit} KiB")?;
        }
        if let Some(limit) = self.data {
            write!(f, "; the limit on data (ulimit -d) is {limit} KiB")?;
        }
        Ok(())
    }
}
