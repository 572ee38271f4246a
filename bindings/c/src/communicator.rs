//! The handle, and all that takes one but the collectives.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use ringspan::{AbortHandle, Communicator};
use ringspan_raw::{Result, refuse};

use crate::ringspanResult_t;
use crate::status::{guard, invalid, place};

/// The color of a rank that joins no group in `ringspanCommSplit`.
pub const RINGSPAN_SPLIT_NOCOLOR: c_int = -1;

/// One rank's membership of a group. It runs one call at a time, from any thread.
pub struct ringspanComm {
    inner: Mutex<Communicator>,
    abort: AbortHandle,
    rank: c_int,
    size: c_int,
    local_rank: c_int,
}

/// A communicator.
pub type ringspanComm_t = *mut ringspanComm;

/// What a waiting call runs.
pub type ringspanIdleHook_t = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// A pointer that is only ever handed back to the program.
pub(crate) struct Context(pub(crate) *mut c_void);

// SAFETY: the header says on which threads each callback runs.
unsafe impl Send for Context {}

pub(crate) fn int(rank: usize) -> c_int {
    c_int::try_from(rank).expect("a group has at most 2^20 ranks")
}

impl ringspanComm {
    pub(crate) fn wrap(comm: Communicator) -> ringspanComm_t {
        Box::into_raw(Box::new(ringspanComm {
            abort: comm.abort_handle(),
            rank: int(comm.rank()),
            size: int(comm.size()),
            local_rank: int(comm.local_rank()),
            inner: Mutex::new(comm),
        }))
    }

    /// # Safety
    ///
    /// The handle is null, or is not destroyed during `'a`.
    #[inline]
    unsafe fn get<'a>(call: &'static str, comm: ringspanComm_t) -> Result<&'a ringspanComm> {
        // SAFETY: the caller's promise.
        unsafe { comm.as_ref() }.ok_or_else(|| invalid(call, "comm is a null pointer"))
    }

    /// # Safety
    ///
    /// As for `get`.
    #[inline]
    pub(crate) unsafe fn lock<'a>(
        call: &'static str,
        comm: ringspanComm_t,
    ) -> Result<MutexGuard<'a, Communicator>> {
        // SAFETY: the caller's promise.
        let locked = unsafe { ringspanComm::get(call, comm) }?.inner.try_lock();
        locked.ok_or_else(|| {
            invalid(call, "the communicator is in another call; give each thread one of its own")
        })
    }
}

/// # Safety
///
/// The header's contract.
unsafe fn query(
    call: &'static str,
    comm: ringspanComm_t,
    result: *mut c_int,
    field: fn(&ringspanComm) -> c_int,
) -> ringspanResult_t {
    guard(|| {
        // SAFETY: the caller's promise.
        unsafe { place(call, "the result", result)?.write(field(ringspanComm::get(call, comm)?)) };
        Ok(())
    })
}

/// Gives the number of ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringspanCommCount(
    comm: ringspanComm_t,
    count: *mut c_int,
) -> ringspanResult_t {
    // SAFETY: the header's contract.
    unsafe { query("ringspanCommCount", comm, count, |comm| comm.size) }
}

/// Gives this rank's number, from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringspanCommUserRank(
    comm: ringspanComm_t,
    rank: *mut c_int,
) -> ringspanResult_t {
    // SAFETY: the header's contract.
    unsafe { query("ringspanCommUserRank", comm, rank, |comm| comm.rank) }
}

/// Gives this rank's number among those on its node.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringspanCommLocalRank(
    comm: ringspanComm_t,
    rank: *mut c_int,
) -> ringspanResult_t {
    // SAFETY: the header's contract.
    unsafe { query("ringspanCommLocalRank", comm, rank, |comm| comm.local_rank) }
}

pub(crate) fn duration(call: &'static str, seconds: f64) -> Result<Duration> {
    match seconds > 0.0 {
        true => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        false => Err(invalid(call, format_args!("the time is {seconds} s, but must be above 0"))),
    }
}

/// Sets how long a call may go without progress. INFINITY waits for live peers for ever.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringspanCommSetTimeout(
    comm: ringspanComm_t,
    seconds: f64,
) -> ringspanResult_t {
    let call = "ringspanCommSetTimeout";
    guard(|| {
        // SAFETY: the header's contract.
        unsafe { ringspanComm::lock(call, comm) }?.set_timeout(duration(call, seconds)?);
        Ok(())
    })
}

/// Has calls run `hook(context)` on their own thread while they wait for peers: often at first, and
/// at least every `seconds` once they sleep. The hook must return, without blocking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringspanCommSetIdleHook(
    comm: ringspanComm_t,
    seconds: f64,
    hook: ringspanIdleHook_t,
    context: *mut c_void,
) -> ringspanResult_t {
    let call = "ringspanCommSetIdleHook";
    guard(|| {
        let hook = hook.ok_or_else(|| invalid(call, "hook is a null pointer"))?;
        let context = Context(context);
        let run = move || {
            let context = &context;
            // SAFETY: the program has offered this function for this context.
            unsafe { hook(context.0) }
        };
        // SAFETY: the header's contract.
        unsafe { ringspanComm::lock(call, comm) }?.set_idle_hook(duration(call, seconds)?, run);
        Ok(())
    })
}

/// Makes a group of the ranks that pass the same color, ordered by key and then by their rank here.
/// All ranks must call this. One that passes `RINGSPAN_SPLIT_NOCOLOR` gets NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringspanCommSplit(
    comm: ringspanComm_t,
    color: c_int,
    key: c_int,
    newcomm: *mut ringspanComm_t,
) -> ringspanResult_t {
    let call = "ringspanCommSplit";
    guard(|| {
        // SAFETY: the header's contract.
        let (new, comm) =
            unsafe { (place(call, "newcomm", newcomm), ringspanComm::lock(call, comm)) };
        let (new, mut comm) = (new.map(|new| new.write(std::ptr::null_mut())), comm?);
        let (Ok(new), RINGSPAN_SPLIT_NOCOLOR..) = (new, color) else {
            let reason = match color < RINGSPAN_SPLIT_NOCOLOR {
                true => format!("the color of a split is {color}, and cannot be negative"),
                false => "newcomm of a split is a null pointer".to_owned(),
            };
            return Err(refuse(&mut comm, "split", reason));
        };
        let key = key.abs_diff(c_int::MIN) as usize;
        if let Some(group) = comm.split(usize::try_from(color).ok(), key)? {
            *new = ringspanComm::wrap(group);
        }
        Ok(())
    })
}

/// Makes a communicator of the ranks that are left after a failure, in their old order. All of them
/// must call this, and must still destroy `comm`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringspanCommShrink(
    comm: ringspanComm_t,
    newcomm: *mut ringspanComm_t,
) -> ringspanResult_t {
    let call = "ringspanCommShrink";
    guard(|| {
        // SAFETY: the header's contract.
        let new = unsafe { place(call, "newcomm", newcomm) }?.write(std::ptr::null_mut());
        // SAFETY: the header's contract.
        *new = ringspanComm::wrap(unsafe { ringspanComm::lock(call, comm) }?.shrink()?);
        Ok(())
    })
}

/// For a communicator from `ringspanCommShrink`, gives each rank's number in the group before.
/// `ranks` has an entry for each rank of `comm`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringspanCommOldRanks(
    comm: ringspanComm_t,
    ranks: *mut c_int,
) -> ringspanResult_t {
    let call = "ringspanCommOldRanks";
    guard(|| {
        // SAFETY: the header's contract.
        let comm = unsafe { place(call, "ranks", ranks).and(ringspanComm::lock(call, comm)) }?;
        let lineage = comm.lineage().ok_or_else(|| invalid(call, "comm is not from a shrink"))?;
        for (rank, old) in lineage.old_ranks.iter().enumerate() {
            // SAFETY: the array has an entry for each rank.
            unsafe { ranks.add(rank).write(int(*old)) };
        }
        Ok(())
    })
}

/// Ends the call that is under way, or else the next one, with `ringspanAborted` on every rank. Any
/// thread or a signal handler may call this. The communicator must still be destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringspanCommAbort(comm: ringspanComm_t) -> ringspanResult_t {
    // SAFETY: the header's contract.
    guard(|| unsafe { ringspanComm::get("ringspanCommAbort", comm) }.map(|it| it.abort.abort()))
}

/// Waits for what this rank has sent to arrive, and frees the communicator. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringspanCommDestroy(comm: ringspanComm_t) -> ringspanResult_t {
    if comm.is_null() {
        return ringspanResult_t::ringspanSuccess;
    }
    guard(|| {
        // SAFETY: the header's contract. The handle is from `wrap`, and no call is using it.
        unsafe {
            drop(ringspanComm::lock("ringspanCommDestroy", comm)?);
            drop(Box::from_raw(comm));
        }
        Ok(())
    })
}
