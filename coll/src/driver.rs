//! The only code that blocks: runs a rank's calls on the calling thread.
//!
//! A waiting call spins, then yields its core, and then sleeps on all its links at once.

use std::mem::ManuallyDrop;
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use ringspan_proto::control::{Command, Notice, Service};

use crate::engine::{Cpu, Progress};
use crate::rank::Rank;
use crate::request::Request;
use crate::{Error, Result};

/// Idle sweeps before the first yield: a few microseconds, which is longer than a peer that is
/// running takes to answer.
const SPINS: u32 = 200;
/// How long to keep yielding. Waking a sleeper costs tens of microseconds.
const YIELD_TIME: Duration = Duration::from_millis(1);
/// Bounds the damage of a wake-up that a peer had no room to send.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// How often a drop looks whether its last bytes have left, which TCP does not announce.
const FLUSH_POLL: Duration = Duration::from_millis(5);

/// Differs in a forked child, and is cheaper to read than the process id.
static FORKS: AtomicU32 = AtomicU32::new(0);

pub(crate) struct Driver {
    pub(crate) rank: ManuallyDrop<Rank<Cpu>>,
    /// A group of one has no control plane.
    service: Option<Service>,
    origin: Instant,
    spins: u32,
    forks: u32,
}

/// Takes a call's buffers back if a panic, as in a log subscriber, unwinds through it.
struct Unwind<'a>(&'a mut Driver);

impl Drop for Unwind<'_> {
    fn drop(&mut self) {
        self.0.rank.abandon(Error::system("an earlier call on this communicator panicked"));
    }
}

impl Driver {
    /// With more `neighbours` on this host than it has cores, spinning would keep one from running.
    pub(crate) fn new(rank: Rank<Cpu>, service: Option<Service>, neighbours: usize) -> Driver {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCH_FORKS: Once = Once::new();
        // SAFETY: the handler does one atomic addition, which is allowed in a forked child.
        WATCH_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        // SAFETY: `sysconf` has no preconditions.
        let cores = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
        let crowded = usize::try_from(cores).is_ok_and(|cores| neighbours > cores);
        Driver {
            rank: ManuallyDrop::new(rank),
            service,
            origin: Instant::now(),
            spins: if crowded { 0 } else { SPINS },
            forks: FORKS.load(Ordering::Relaxed),
        }
    }

    #[inline]
    fn is_inherited(&self) -> bool {
        self.forks != FORKS.load(Ordering::Relaxed)
    }

    pub(crate) fn run(&mut self, request: &Request<'_>) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::system("a forked child cannot use its parent's communicator"));
        }
        self.exchange();
        let guard = Unwind(self);
        // SAFETY: `request` outlives this function, which returns only once the call is done or has
        // failed, and `guard` abandons the call if it unwinds instead.
        let outcome = unsafe { guard.0.rank.start(request) }.and_then(|()| guard.0.complete());
        std::mem::forget(guard);
        self.send_commands();
        outcome
    }

    #[inline]
    fn complete(&mut self) -> Result<()> {
        let (mut idle_sweeps, mut idle_since, mut sleep_until) = (0, None, None);
        loop {
            match self.rank.advance() {
                Progress::Done => return Ok(()),
                Progress::Moved => (idle_sweeps, idle_since) = (0, None),
                Progress::Idle if self.exchange() => {}
                Progress::Idle if idle_sweeps < self.spins => {
                    idle_sweeps += 1;
                    std::hint::spin_loop();
                }
                Progress::Idle => {
                    sleep_until = self.wait(&mut idle_since, sleep_until)?;
                    continue;
                }
            }
            if sleep_until.take().is_some() {
                self.rank.mesh.disarm();
            }
        }
    }

    /// One step of waiting. Sleeping takes two, with a sweep between them: the first arms the links
    /// and returns when the sleep must end, and the second, given that, sleeps.
    #[inline(never)]
    fn wait(
        &mut self,
        idle_since: &mut Option<Duration>,
        sleep_until: Option<Duration>,
    ) -> Result<Option<Duration>> {
        let now = self.origin.elapsed();
        if let Some(until) = sleep_until {
            self.sleep(until.saturating_sub(now));
            return Ok(None);
        }
        let until = self.rank.handle_idle(now)?;
        if until <= now || now - *idle_since.get_or_insert(now) < YIELD_TIME {
            std::thread::yield_now();
            return Ok(None);
        }
        if let Err(error) = self.rank.mesh.arm() {
            self.rank.handle_sleep_error(error);
        }
        Ok(Some(until))
    }

    fn sleep(&mut self, most: Duration) {
        if let Some(service) = &self.service {
            let bell = service.arm();
            let most = if service.has_notices() { Duration::ZERO } else { most.min(LONGEST_SLEEP) };
            if let Err(error) = self.rank.mesh.sleep(bell, most) {
                self.rank.handle_sleep_error(error);
            }
        }
        self.rank.mesh.disarm();
    }

    /// Trades commands and notices with the control thread, and says whether any notice came.
    #[inline]
    fn exchange(&mut self) -> bool {
        let noticed = self.service.as_ref().is_some_and(Service::has_notices);
        if noticed {
            self.take_notices();
        }
        self.send_commands();
        noticed
    }

    #[cold]
    fn take_notices(&mut self) {
        for notice in self.service.iter().flat_map(Service::take_notices) {
            match notice {
                Notice::Event(event) => self.rank.handle_event(event),
                Notice::Stream(peer, lane, stream) => {
                    self.rank.mesh.handle_stream(peer, lane, stream)
                }
            }
        }
    }

    #[inline]
    fn send_commands(&mut self) {
        while self.rank.has_commands()
            && let Some(command) = self.rank.poll_command()
        {
            if let Some(service) = &self.service {
                service.command(command);
            }
        }
    }

    /// Waits until peers have all that was sent to them.
    fn flush(&mut self) {
        let (start, timeout) = (Instant::now(), self.rank.watch.timeout);
        while self.rank.poison.is_none() && !self.rank.poll_drained() && start.elapsed() < timeout {
            if self.rank.mesh.arm().is_err() || self.rank.poll_drained() {
                break;
            }
            self.sleep(FLUSH_POLL);
            self.exchange();
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The queue pairs and sockets are the parent's too, and the thread is not here.
            return std::mem::forget(self.service.take());
        }
        self.flush();
        if let Some(service) = &self.service {
            service.command(Command::Leave(Some(self.rank.next_collective())));
        }
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.rank) };
    }
}
