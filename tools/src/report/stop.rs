//! Lets a sweep that is told to stop save its rows, whatever call it is in.

use std::io::Read;
use std::os::fd::{AsFd, IntoRawFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::alarm;

use crate::launch::is_ignored;

/// Ctrl-C, and what launchers and closing terminals send.
const STOPPING: [Signal; 3] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
const TICK_MILLISECONDS: u16 = 500;
/// How long saving may take. A pipe that nobody reads would block it for ever.
const SAVE_SECONDS: u32 = 5;
/// How long the ranks without a report outlive the signal.
const LINGER: Duration = Duration::from_millis(300);

/// Starts a thread that calls `tick` now and then. On a signal it calls `save`, and lets the process
/// die of the signal.
pub(super) fn watch(
    mut tick: Option<impl FnMut() + Send + 'static>,
    save: impl FnOnce(Signal) + Send + 'static,
) -> Result<()> {
    // A mask would not do, since a driver may have started threads that do not have it.
    static SENDER: AtomicI32 = AtomicI32::new(-1);
    extern "C" fn pass_on(number: libc::c_int) {
        let errno = Errno::last_raw();
        // SAFETY: the pipe is never closed, and the call reads the four bytes of `number`.
        unsafe { libc::write(SENDER.load(Ordering::Relaxed), (&raw const number).cast(), 4) };
        Errno::set_raw(errno);
    }
    let (mut receiver, sender) = std::io::pipe()?;
    SENDER.store(sender.into_raw_fd(), Ordering::Relaxed);
    std::thread::Builder::new().name("report".into()).spawn(move || {
        let timeout = tick.is_some().then_some(TICK_MILLISECONDS);
        while poll(&mut [PollFd::new(receiver.as_fd(), PollFlags::POLLIN)], timeout) != Ok(1) {
            tick.iter_mut().for_each(|tick| tick());
        }
        let mut number = [0; 4];
        let _ = receiver.read_exact(&mut number);
        let signal = Signal::try_from(i32::from_ne_bytes(number)).unwrap_or(Signal::SIGTERM);
        alarm::set(SAVE_SECONDS);
        save(signal);
        die_of(signal as i32);
    })?;
    // SAFETY: the handler only makes system calls.
    unsafe { signal(Signal::SIGALRM, SigHandler::Handler(die_of)) }?;
    Ok(handle_with(pass_on)?)
}

/// For the ranks that have no report: a signal ends them a moment late. Launchers kill a job when one
/// of its ranks has died, and rank 0 must have saved the rows by then.
pub(crate) fn outlive_the_report() -> nix::Result<()> {
    extern "C" fn linger(number: libc::c_int) {
        std::thread::sleep(LINGER);
        die_of(number);
    }
    handle_with(linger)
}

fn handle_with(handler: extern "C" fn(libc::c_int)) -> nix::Result<()> {
    let mut signals = STOPPING.into_iter().filter(|&signal| !is_ignored(signal));
    // SAFETY: the handlers in this file only make system calls.
    signals.try_for_each(|it| unsafe { signal(it, SigHandler::Handler(handler)) }.map(drop))
}

/// The kernel spares PID 1, as in a container, a signal's default action. That process exits with the
/// status that a shell would show.
extern "C" fn die_of(number: libc::c_int) {
    // SAFETY: these calls may be made in a handler, and the default action runs no code of ours.
    unsafe {
        libc::signal(number, libc::SIG_DFL);
        // A signal is blocked while its handler runs.
        let _ = Signal::try_from(number).and_then(|it| SigSet::from(it).thread_unblock());
        libc::raise(number);
        libc::_exit(128 + number);
    }
}
