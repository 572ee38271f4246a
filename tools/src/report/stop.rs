//! Lets a sweep that is told to stop save its rows, whatever call it is in.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigHandler, SigSet, Signal, raise, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::alarm;

use crate::launch::is_ignored;

/// Ctrl-C, and what launchers and closing terminals send.
const STOPPING: [Signal; 3] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
const TICK_MILLISECONDS: u16 = 500;
/// How long saving may take. A pipe that nobody reads would block it for ever.
const SAVE_SECONDS: u32 = 5;
/// How long the ranks without a report outlive the signal.
const LINGER: Duration = Duration::from_millis(300);

fn stopping() -> impl Iterator<Item = Signal> {
    STOPPING.into_iter().filter(|&signal| !is_ignored(signal))
}

/// Starts a thread that calls `tick` now and then. On a signal it calls `save`, and lets the process
/// die of the signal. The process must have no other thread yet, since that would take the signal.
pub(super) fn watch(
    mut tick: Option<impl FnMut() + Send + 'static>,
    save: impl FnOnce(Signal) + Send + 'static,
) -> Result<()> {
    let signals = SigSet::from_iter(stopping());
    let queue = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    signals.thread_block()?;
    std::thread::Builder::new().name("report".into()).spawn(move || {
        let signal = loop {
            let timeout = tick.is_some().then_some(TICK_MILLISECONDS);
            let _ = poll(&mut [PollFd::new(queue.as_fd(), PollFlags::POLLIN)], timeout);
            match queue.read_signal() {
                Ok(Some(info)) => break Signal::try_from(info.ssi_signo.cast_signed()),
                _ => tick.iter_mut().for_each(|tick| tick()),
            }
        };
        let signal = signal.unwrap_or(Signal::SIGTERM);
        alarm::set(SAVE_SECONDS);
        save(signal);
        let _ = raise(signal);
        let _ = signals.thread_unblock();
    })?;
    Ok(())
}

/// For the ranks that have no report: a signal ends them a moment late. Launchers kill a job when one
/// of its ranks has died, and rank 0 must have saved the rows by then.
pub(crate) fn outlive_the_report() -> nix::Result<()> {
    extern "C" fn linger(number: libc::c_int) {
        std::thread::sleep(LINGER);
        // SAFETY: both calls may be made in a handler, and the default action runs no code of ours.
        unsafe {
            libc::signal(number, libc::SIG_DFL);
            libc::raise(number);
        }
    }
    // SAFETY: the handler only makes system calls.
    stopping().try_for_each(|it| unsafe { signal(it, SigHandler::Handler(linger)) }.map(drop))
}
