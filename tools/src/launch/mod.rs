//! Starts the ranks of a job on this machine, and sees to it that the job ends as a whole.
//!
//! ```text
//! launcher ──pipe──> keeper ──┬─> rank 0 ──> whatever it starts
//!                             └─> rank 1 ...
//! ```
//!
//! The *launcher* is the process that the user sees. It only relays signals to the *keeper*, which
//! starts the ranks, adopts their orphans and stops them all. They are two processes so that the
//! job is also cleaned up when the launcher gets SIGKILL: the keeper then finds the pipe closed.
//!
//! Everything stays in the launcher's process group. So a terminal treats the job as one program:
//! rank 0 can read from it, and Ctrl-C and Ctrl-Z reach every process without our help.

mod cpus;
mod descendants;
mod keeper;
mod signals;
mod spawn;

use std::ffi::OsString;
use std::io::{PipeWriter, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use nix::sys::signal::Signal;
use nix::unistd::{ForkResult, Pid, fork};

pub(crate) use self::cpus::Bind;
pub(crate) use self::signals::is_ignored;
use self::signals::{Relayed, Signals};
use self::spawn::{Ending, reap};
use crate::units::parse_seconds;
use crate::{complain, exit_status};

/// The most ranks that one launcher starts.
const MAX_RANKS: u64 = 4096;

/// The arguments of `ringspan run`, which describe a local job.
#[derive(clap::Args)]
#[command(after_help = "\
On a cluster, start the program with srun, mpirun, mpiexec or torchrun instead. It needs no setting.

Examples:
  ringspan run --ranks 4 -- ./train --epochs 3
  ringspan run --ranks 2 --bind core -- python train.py")]
pub(crate) struct RunArgs {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = rank_count())]
    pub(crate) ranks: usize,

    /// Which CPUs each rank may run on
    #[arg(long, value_enum, default_value_t = Bind::None)]
    pub(crate) bind: Bind,

    /// How long ranks that were told to stop have before they are killed
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = parse_seconds)]
    pub(crate) grace: Duration,

    /// Let the other ranks run on when one fails, for programs that call `shrink`
    #[arg(long)]
    pub(crate) keep_going: bool,

    /// The program that every rank runs, and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
}

/// Parses the number of local ranks.
pub(crate) fn rank_count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_RANKS)
}

/// Runs the job to its end and returns the status to exit with.
///
/// This forks, so the process must not have started a thread.
pub(crate) fn run(job: RunArgs) -> Result<u8> {
    let signals = Signals::block().context("cannot take over signals")?;
    let (from_launcher, to_keeper) = std::io::pipe().context("cannot make a pipe")?;
    // SAFETY: the process has one thread, so the child inherits no lock that is held.
    match unsafe { fork() }.context("cannot start a process")? {
        ForkResult::Child => {
            drop(to_keeper);
            let status = exit_status(keeper::keep(&job, &signals, from_launcher));
            std::process::exit(status.into())
        }
        ForkResult::Parent { child } => {
            drop(from_launcher);
            relay(&signals, child, to_keeper)
        }
    }
}

/// Passes signals to the keeper until it exits, and returns its status.
fn relay(signals: &Signals, keeper: Pid, mut to_keeper: PipeWriter) -> Result<u8> {
    let mut interrupted = false;
    let ending = loop {
        let received = signals.next()?;
        if received.signal != Signal::SIGCHLD {
            interrupted |= received.signal == Signal::SIGINT;
            // This fails only if the keeper has exited, and then its SIGCHLD is on the way.
            let _ = to_keeper.write_all(&Relayed::from(received).encode());
        } else if let Some((_, ending)) = reap(Some(keeper))? {
            break ending;
        }
    };
    if let Ending::Signalled(_) = ending {
        complain(format_args!("the process that supervises the ranks {ending}"));
    }
    // A shell leaves a loop or a script on Ctrl-C only if its child died of the signal.
    if interrupted && ending.status() == Ending::Signalled(libc::SIGINT).status() {
        signals.die_of(Signal::SIGINT)?;
    }
    Ok(ending.status())
}
