//! A leader's handle on its SHARP thread. Nothing here calls SHARP, and every wait has a deadline.

use std::ffi::{CString, c_int};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, Thread};
use std::time::Duration;

use super::exchange::{Line, Start};
use super::library::Member;
use super::shared::{Fault, Operation, SLOT_BYTES, SLOTS, Shared, Slot, Work, slot_of};
use super::worker::{self, Lent};

/// How long a drop waits for the teardown before it abandons the thread.
const TEARDOWN_TIME: Duration = Duration::from_millis(500);
/// What C code expects of a thread.
const STACK_BYTES: usize = 8 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Options {
    /// `libringspan_sharp.so`. A bare name is looked for as any other library is.
    pub(crate) shim: PathBuf,
    /// The same on all leaders, and unlike that of any other session on the fabric.
    pub(crate) job: u64,
    pub(crate) leader: u32,
    pub(crate) leaders: u32,
    /// `mlx5_0:1`, or `mlx5_0` for port 1. Without one the choice is SHARP's.
    pub(crate) device: Option<String>,
}

impl Options {
    fn member(&self) -> Result<Member, String> {
        let &Options { job, leader, leaders, .. } = self;
        let (leader, leaders) = match (c_int::try_from(leader), c_int::try_from(leaders)) {
            (Ok(leader), Ok(leaders)) if leader < leaders => (leader, leaders),
            _ => return Err(format!("SHARP cannot have a leader {leader} of {leaders}")),
        };
        let device = self.device.as_ref().map(|name| {
            let port = if name.contains(':') { "" } else { ":1" };
            CString::new(format!("{name}{port}"))
                .map_err(|_| format!("the SHARP device name {name:?} has a zero byte in it"))
        });
        Ok(Member { job, leader, leaders, device: device.transpose()? })
    }
}

/// One leader's membership of a SHARP group.
pub(crate) struct Session {
    shared: Arc<Shared>,
    leaders: u32,
    thread: Thread,
    events: Receiver<Start>,
    /// Taken by the drop, which releases a callback that waits for an answer.
    answers: Option<Sender<Vec<u8>>>,
    /// Disconnects when the thread ends. It carries nothing, and has the type of another channel
    /// because each type costs a program 20 KiB.
    alive: Receiver<Vec<u8>>,
}

impl Session {
    /// Starts the SHARP thread, and does not wait for it.
    pub(crate) fn start(options: Options) -> Result<Session, String> {
        let member = options.member()?;
        let shared = Shared::new().map(Arc::new).map_err(|error| {
            format!("cannot make SHARP's slots: {error}; check the limits on memory and open files")
        })?;
        let (event_sender, events) = mpsc::channel();
        let (answers, answer_receiver) = mpsc::channel();
        let (alive_sender, alive) = mpsc::channel();
        let line = Line::new(options.leader, options.leaders, event_sender, answer_receiver);
        let lent = Box::new(Lent { shared: shared.clone(), member, line });
        let handle = thread::Builder::new()
            .name("ringspan-sharp".into())
            .stack_size(STACK_BYTES)
            .spawn(move || {
                worker::run(&options.shim, lent);
                drop(alive_sender);
            })
            .map_err(|error| {
                format!("cannot start the SHARP thread: {error}; check the limit on processes")
            })?;
        let (leaders, thread) = (options.leaders, handle.thread().clone());
        Ok(Session { shared, leaders, thread, events, answers: Some(answers), alive })
    }

    /// Waits for the next event of the start-up, which ends with `Ready` or `Failed`.
    pub(crate) fn poll_start(&self, wait: Duration) -> Start {
        match self.events.recv_timeout(wait) {
            Ok(event) => event,
            Err(RecvTimeoutError::Timeout) => Start::Failed(format!(
                "SHARP did not answer in {wait:.1?}, and its thread is {}; check that sharp_am \
                 runs on this fabric and has a free tree",
                self.activity()
            )),
            Err(RecvTimeoutError::Disconnected) => {
                Start::Failed("SHARP's start-up is already over".into())
            }
        }
    }

    /// Answers the last [`Start::Exchange`]. An answer of the wrong length fails the start-up.
    pub(crate) fn answer(&self, bytes: Vec<u8>) {
        // If the thread no longer listens, `poll_start` says why.
        _ = self.answers.as_ref().map(|answers| answers.send(bytes));
    }

    /// The memory of a slot, valid while the session lives. From a post on it until that post has
    /// completed, which after a fault is never, the slot must be neither written nor read.
    pub(crate) fn slot(&self, index: usize) -> Slot {
        self.shared.slot(index)
    }

    /// Hands over the next slot in turn: the n-th post, from 0, takes slot `n % SLOTS`.
    ///
    /// # Panics
    ///
    /// If that slot's last operation has not completed, or the work does not fit in it.
    pub(crate) fn post(&mut self, mut operation: Operation) {
        let shared = &*self.shared;
        let number = shared.posted.0.load(Ordering::Relaxed);
        let unfinished = number - shared.completed.0.load(Ordering::Acquire);
        assert!(unfinished < SLOTS as u64, "every SHARP slot is in use");
        let bytes = operation.work.bytes(self.leaders);
        assert!(bytes <= SLOT_BYTES as u64, "{operation:?} does not fit in a SHARP slot");
        // What SHARP makes of an empty message is not documented.
        if bytes == 0 {
            operation.work = Work::Barrier;
        }
        // SAFETY: the entry's last operation has completed, and the thread does not read it again
        // until `posted` is stored below.
        unsafe { *shared.operations[slot_of(number)].get() = operation };
        shared.posted.0.store(number + 1, Ordering::Release);
        self.thread.unpark();
    }

    /// How many posts have completed, which they do in order. A fault is final.
    pub(crate) fn completed(&self) -> Result<u64, Fault> {
        match self.shared.fault.get() {
            Some(fault) => Err(fault.clone()),
            None => Ok(self.shared.completed.0.load(Ordering::Acquire)),
        }
    }

    /// Clears [`fd`](Self::fd), and has the next completion or fault make it readable. Look at
    /// [`completed`](Self::completed) again before sleeping.
    pub(crate) fn arm(&self) {
        self.shared.arm();
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.shared.bell.as_fd()
    }

    /// Ends the sentence "the SHARP thread is": `in sharp_coll_init`, `idle`, `waiting for …`.
    pub(crate) fn activity(&self) -> &'static str {
        self.shared.activity()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shared.closed.store(true, Ordering::Release);
        self.answers = None;
        self.thread.unpark();
        if self.alive.recv_timeout(TEARDOWN_TIME) == Err(RecvTimeoutError::Timeout) {
            tracing::debug!("abandoning the SHARP thread, which is {}", self.activity());
        }
    }
}

#[cfg(test)]
mod tests;
