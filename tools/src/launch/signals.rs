//! Receives signals as data, and carries them from the launcher to the keeper.

use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

/// Signals that ask the job to end.
const STOPPING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
/// Signals whose meaning is up to the ranks.
const PASSING: [Signal; 2] = [Signal::SIGUSR1, Signal::SIGUSR2];

/// The blocked signals of this process, and of any that it forks.
pub(super) struct Signals {
    queue: SignalFd,
    original_mask: SigSet,
}

/// A signal that was sent to this process.
#[derive(Clone, Copy)]
pub(super) struct Received {
    pub(super) signal: Signal,
    /// Who sent it; for SIGCHLD, the first child to end since the last one was read.
    pub(super) sender: Pid,
    from_kernel: bool,
}

impl Signals {
    /// Blocks SIGCHLD and the signals that are forwarded, so that they queue up for `next`.
    pub(super) fn block() -> nix::Result<Self> {
        // If it were inherited as ignored, the kernel would discard the ranks' exit statuses.
        // SAFETY: the default action runs no code of ours.
        unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let mut wanted = SigSet::from(Signal::SIGCHLD);
        // What the caller ignores, as `nohup` does SIGHUP, the whole job goes on ignoring.
        wanted.extend(STOPPING.into_iter().chain(PASSING).filter(|&signal| !is_ignored(signal)));
        let original_mask = wanted.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self { queue: SignalFd::with_flags(&wanted, SfdFlags::SFD_CLOEXEC)?, original_mask })
    }

    /// Waits for a signal.
    pub(super) fn next(&self) -> nix::Result<Received> {
        loop {
            match self.queue.read_signal() {
                Ok(Some(info)) => {
                    return Ok(Received {
                        signal: Signal::try_from(info.ssi_signo.cast_signed())?,
                        sender: Pid::from_raw(info.ssi_pid.cast_signed()),
                        from_kernel: info.ssi_code == libc::SI_KERNEL,
                    });
                }
                Ok(None) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno),
            }
        }
    }

    /// Puts back the mask that the launcher was started with.
    pub(super) fn restore(&self) -> nix::Result<()> {
        self.original_mask.thread_set_mask()
    }

    /// Lets `signal` take its default action on this process.
    pub(super) fn die_of(&self, signal: Signal) -> nix::Result<()> {
        self.restore()?;
        signal::raise(signal)
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

/// Whether the caller has had this process ignore `signal`, as `nohup` does.
pub(crate) fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    let action = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action
    };
    action.sa_sigaction == libc::SIG_IGN
}

/// A signal on its way from the launcher to the keeper: two bytes, its number and a flag.
#[derive(Clone, Copy)]
pub(super) struct Relayed {
    pub(super) signal: Signal,
    /// It came from the keyboard, so the terminal has sent it to the ranks as well.
    pub(super) delivered: bool,
}

impl Relayed {
    pub(super) fn encode(self) -> [u8; 2] {
        [self.signal as u8, self.delivered.into()]
    }

    pub(super) fn decode([number, flag]: [u8; 2]) -> nix::Result<Self> {
        Ok(Self { signal: Signal::try_from(i32::from(number))?, delivered: flag != 0 })
    }

    pub(super) fn stops_the_job(self) -> bool {
        STOPPING.contains(&self.signal)
    }
}

impl From<Received> for Relayed {
    fn from(Received { signal, from_kernel, .. }: Received) -> Self {
        // A hang-up comes from the kernel too, but it may go to the session leader alone.
        let typed = from_kernel && matches!(signal, Signal::SIGINT | Signal::SIGQUIT);
        Self { signal, delivered: typed }
    }
}
