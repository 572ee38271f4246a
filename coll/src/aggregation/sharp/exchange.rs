//! SHARP's out-of-band callbacks. Each becomes a question from the SHARP thread to its rank, which
//! carries it out among the leaders.

use std::ffi::{c_int, c_void};
use std::sync::mpsc::{Receiver, Sender};

use parking_lot::Mutex;

/// What SHARP claims to serve. Allreduce and barrier are always among it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Features {
    pub(crate) streaming: bool,
    pub(crate) reduce_scatter: bool,
    pub(crate) all_gather: bool,
    /// Bit `dtype as u8` for each type.
    pub(crate) dtypes: u16,
    /// Bit `op as u8` for each operator.
    pub(crate) ops: u8,
}

/// The next event of a session's start-up.
#[derive(Debug)]
pub(crate) enum Start {
    /// To be carried out among the leaders, and answered.
    Exchange(Exchange),
    Ready(Features),
    /// The shim cannot be loaded.
    NoShim(String),
    Failed(String),
}

/// Roots are leaders' numbers, and `bytes` is equally long on all leaders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Exchange {
    /// The answer is ignored.
    Barrier,
    /// The answer is the root's `bytes`, and is ignored at the root. Elsewhere `bytes` is zeros.
    Broadcast { root: u32, bytes: Vec<u8> },
    /// The answer is all leaders' `bytes` in order, and is ignored except at the root.
    Gather { root: u32, bytes: Vec<u8> },
}

/// For events, and for the answers to them.
type Ends = (Sender<Start>, Receiver<Vec<u8>>);

/// The SHARP thread's line to its rank, and the context of the callbacks.
pub(super) struct Line {
    leader: u32,
    leaders: u32,
    /// Gone once the start-up is over, so that a later callback fails at once. The lock is there
    /// because SHARP may call back from a thread of its own.
    ends: Mutex<Option<Ends>>,
}

impl Line {
    pub(super) fn new(
        leader: u32,
        leaders: u32,
        events: Sender<Start>,
        answers: Receiver<Vec<u8>>,
    ) -> Line {
        Line { leader, leaders, ends: Mutex::new(Some((events, answers))) }
    }

    /// Sends the start-up's last event.
    pub(super) fn close(&self, outcome: Start) {
        if let Some((events, _)) = self.ends.lock().take() {
            // A rank that has given up no longer listens.
            _ = events.send(outcome);
        }
    }

    /// Waits until the rank answers or drops its session.
    fn ask(&self, exchange: Exchange) -> Option<Vec<u8>> {
        let ends = self.ends.lock();
        let (events, answers) = ends.as_ref()?;
        events.send(Start::Exchange(exchange)).ok()?;
        answers.recv().ok()
    }

    fn root_and_length(&self, root: c_int, length: c_int) -> Option<(u32, usize)> {
        let root = u32::try_from(root).ok().filter(|&root| root < self.leaders)?;
        Some((root, usize::try_from(length).ok()?))
    }
}

/// Runs a callback, and gives the status that SHARP expects.
///
/// # Safety
///
/// `line` must point to a live [`Line`].
unsafe fn serve(line: *mut c_void, callback: impl FnOnce(&Line) -> Option<()>) -> c_int {
    // SAFETY: the caller's promise.
    let line = unsafe { line.cast::<Line>().as_ref() };
    line.and_then(callback).map_or(-1, |()| 0)
}

/// # Safety
///
/// `from` must be readable for `length` bytes, unless that is 0.
unsafe fn read(from: *const c_void, length: usize) -> Vec<u8> {
    if length == 0 {
        return Vec::new();
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(from.cast(), length) }.to_vec()
}

/// Refuses an answer of the wrong length.
///
/// # Safety
///
/// `to` must be writable for `length` bytes.
unsafe fn write(to: *mut c_void, length: usize, answer: &[u8]) -> Option<()> {
    // SAFETY: the caller's promise.
    (answer.len() == length).then(|| unsafe { to.cast::<u8>().copy_from(answer.as_ptr(), length) })
}

pub(super) unsafe extern "C" fn barrier(line: *mut c_void) -> c_int {
    // SAFETY: SHARP passes back the line that it was given, which outlives its context.
    unsafe { serve(line, |line| line.ask(Exchange::Barrier).map(drop)) }
}

pub(super) unsafe extern "C" fn broadcast(
    line: *mut c_void,
    data: *mut c_void,
    length: c_int,
    root: c_int,
) -> c_int {
    // SAFETY: as in `barrier`, and SHARP lends `length` bytes at `data`, filled in at the root.
    unsafe {
        serve(line, |line| {
            let (root, length) = line.root_and_length(root, length)?;
            let is_root = root == line.leader;
            let bytes = if is_root { read(data, length) } else { vec![0; length] };
            let answer = line.ask(Exchange::Broadcast { root, bytes })?;
            if is_root { Some(()) } else { write(data, length, &answer) }
        })
    }
}

pub(super) unsafe extern "C" fn gather(
    line: *mut c_void,
    root: c_int,
    mine: *mut c_void,
    all: *mut c_void,
    length: c_int,
) -> c_int {
    // SAFETY: as in `barrier`, and SHARP lends `length` bytes at `mine` and, at the root, as many
    // for each leader at `all`.
    unsafe {
        serve(line, |line| {
            let (root, length) = line.root_and_length(root, length)?;
            let total = length.checked_mul(usize::try_from(line.leaders).ok()?)?;
            let answer = line.ask(Exchange::Gather { root, bytes: read(mine, length) })?;
            if root == line.leader { write(all, total, &answer) } else { Some(()) }
        })
    }
}
