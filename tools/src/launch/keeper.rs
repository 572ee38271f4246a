//! The parent of the ranks: it watches them, and takes the job down in stages.
//!
//! | Event | SIGTERM to every process | SIGKILL |
//! |---|---|---|
//! | A rank fails (unless `--keep-going`), or the last one ends | after [`LINGER`] | the grace period later |
//! | The launcher is told to stop | once the ranks have ended | after the grace period |
//! | The launcher is gone | | at once |
//!
//! The keeper returns as soon as it has no child. Being a subreaper, it then has no descendant.

use std::io::{PipeReader, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::RunArgs;
use super::descendants::descendants;
use super::signals::{Relayed, Signals};
use super::spawn::{Ending, Ranks, reap};
use crate::complain;

/// Time for the other ranks to notice a failure, and to say what they saw.
const LINGER: Duration = Duration::from_secs(1);
/// Time between rounds of SIGKILL. One round can miss a process that was being forked.
const KILL_INTERVAL: Duration = Duration::from_millis(50);
/// How long to wait for processes that SIGKILL does not end, such as one stuck in a driver.
const KILL_PATIENCE: Duration = Duration::from_secs(30);

/// Starts the job, supervises it to its end and returns the status to exit with.
pub(super) fn keep(job: &RunArgs, signals: &Signals, launcher: PipeReader) -> Result<u8> {
    prctl::set_child_subreaper(true).context("cannot adopt the ranks' descendants")?;
    let mut keeper = Keeper {
        job,
        ranks: Ranks::start(job, signals)?,
        launcher: Some(launcher),
        status: None,
        told_to_stop: false,
        terminate_at: None,
        kill_at: None,
        killing_since: None,
    };
    while keeper.collect()? {
        let timeout = keeper.enforce_deadlines()?;
        keeper.wait(signals, timeout)?;
    }
    Ok(keeper.status.unwrap_or(0))
}

struct Keeper<'a> {
    job: &'a RunArgs,
    ranks: Ranks,
    /// `None` once the launcher is gone.
    launcher: Option<PipeReader>,
    /// The status of the first rank to fail.
    status: Option<u8>,
    /// The ranks have had a signal that asks them to end, so their ending is no news.
    told_to_stop: bool,
    terminate_at: Option<Instant>,
    kill_at: Option<Instant>,
    killing_since: Option<Instant>,
}

impl Keeper<'_> {
    /// Sleeps until a child ends, the launcher speaks or `timeout` passes.
    fn wait(&mut self, signals: &Signals, timeout: Option<Duration>) -> Result<()> {
        let sources = [Some(signals.as_fd()), self.launcher.as_ref().map(AsFd::as_fd)];
        let mut sources: Vec<_> =
            sources.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match ppoll(&mut sources, timeout.map(Into::into), None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno).context("cannot wait for the ranks"),
        }
        let [signalled, spoken_to] =
            [0, 1].map(|index| sources.get(index).is_some_and(|fd| fd.any() == Some(true)));
        if spoken_to {
            self.hear_launcher()?;
        }
        if signalled {
            let received = signals.next()?;
            if received.signal == Signal::SIGCHLD {
                // Several may have ended by now, and the first is the likely cause.
                if let Ok(Some((pid, ending))) = reap(Some(received.sender)) {
                    self.handle_ending(pid, ending);
                }
            } else {
                // It was sent to the whole process group. The launcher relays its copy, but the
                // ranks may end before that arrives, and must not be reported as failures.
                self.handle_signal(Relayed { signal: received.signal, delivered: true });
            }
        }
        Ok(())
    }

    fn hear_launcher(&mut self) -> Result<()> {
        let mut message = [0; 2];
        if self.launcher.as_mut().is_some_and(|pipe| pipe.read_exact(&mut message).is_ok()) {
            self.handle_signal(Relayed::decode(message)?);
        } else {
            self.launcher = None;
            self.told_to_stop = true;
            bring_forward(&mut self.kill_at, Instant::now());
        }
        Ok(())
    }

    fn handle_signal(&mut self, relayed: Relayed) {
        if !relayed.delivered {
            for &pid in self.ranks.live.keys() {
                let _ = kill(pid, relayed.signal);
            }
        }
        if relayed.stops_the_job() {
            self.told_to_stop = true;
            bring_forward(&mut self.kill_at, Instant::now() + self.job.grace);
        }
    }

    /// Collects the children that have ended, and says whether any remain.
    fn collect(&mut self) -> Result<bool> {
        loop {
            match reap(None) {
                Ok(Some((pid, ending))) => self.handle_ending(pid, ending),
                Ok(None) => return Ok(true),
                Err(Errno::ECHILD) => return Ok(false),
                Err(errno) => return Err(errno).context("cannot wait for the ranks"),
            }
        }
    }

    fn handle_ending(&mut self, pid: Pid, ending: Ending) {
        let Some(rank) = self.ranks.live.remove(&pid) else { return };
        if ending != Ending::Exited(0) && (self.status.is_none() || self.job.keep_going) {
            self.status.get_or_insert(ending.status());
            if !self.told_to_stop {
                self.report_failure(rank, pid, ending);
            }
            if !self.told_to_stop && !self.job.keep_going {
                self.terminate_after(LINGER);
            }
        }
        if self.ranks.live.is_empty() {
            // A rank may leave behind a process that is still writing its output, such as `tee`.
            self.terminate_after(if self.told_to_stop { Duration::ZERO } else { LINGER });
        }
    }

    fn report_failure(&mut self, rank: usize, pid: Pid, ending: Ending) {
        match self.ranks.start_error() {
            Some(errno) => {
                complain(format_args!("cannot run {:?}: {}", self.job.command[0], errno.desc()));
            }
            None => complain(format_args!("rank {rank} (pid {pid}) {ending}")),
        }
    }

    fn terminate_after(&mut self, delay: Duration) {
        let at = Instant::now() + delay;
        bring_forward(&mut self.terminate_at, at);
        bring_forward(&mut self.kill_at, at + self.job.grace);
    }

    /// Sends the signals that are due, and returns the time until the next are.
    fn enforce_deadlines(&mut self) -> Result<Option<Duration>> {
        let now = Instant::now();
        if self.terminate_at.take_if(|at| *at <= now).is_some() {
            self.told_to_stop = true;
            // A stopped process acts on SIGTERM only once it runs again.
            self.signal_everyone(&[Signal::SIGTERM, Signal::SIGCONT]);
        }
        let Some(kill_at) = self.kill_at else { return Ok(None) };
        if now < kill_at {
            return Ok(Some(self.terminate_at.map_or(kill_at, |at| at.min(kill_at)) - now));
        }
        if self.killing_since.is_none() && self.launcher.is_some() {
            complain("killing the processes that did not stop within the grace period");
        }
        let killing_since = *self.killing_since.get_or_insert(now);
        let survivors = self.signal_everyone(&[Signal::SIGKILL]);
        if now > killing_since + KILL_PATIENCE {
            let pids: Vec<_> = survivors.iter().map(Pid::to_string).collect();
            bail!("gave up on processes that SIGKILL does not end: {}", pids.join(" "));
        }
        Ok(Some(KILL_INTERVAL))
    }

    /// Signals the ranks and all their descendants, and returns who those were.
    fn signal_everyone(&self, signals: &[Signal]) -> Vec<Pid> {
        let everyone = descendants().unwrap_or_else(|| self.ranks.live.keys().copied().collect());
        for &pid in &everyone {
            for &signal in signals {
                // It may have ended since it was listed.
                let _ = kill(pid, signal);
            }
        }
        everyone
    }
}

fn bring_forward(deadline: &mut Option<Instant>, at: Instant) {
    *deadline = Some(deadline.map_or(at, |earlier| earlier.min(at)));
}
