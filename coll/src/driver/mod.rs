//! The only code that blocks: runs a rank's calls on the calling thread.
//!
//! A waiting call spins, then yields its core, and then sleeps on all its links at once.

mod exit;
mod flush;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use exit::SharedDriver;
pub use exit::flush_at_exit;
use flush::{Ending, FlushProgress};
use ringspan_proto::control::{
    Abort, Cause, Command, Event, Notice, Service, Survivors, Volunteer,
};
use ringspan_proto::tree::Uplink;
use ringspan_proto::{Card, Mailbox};

use crate::abort::ABORT_POLL;
use crate::engine::{Cpu, Progress};
use crate::rank::{DRAIN_TIME, Rank};
use crate::request::{Purpose, Request};
use crate::schedule::Collective;
use crate::waits::Waits;
use crate::{AbortHandle, Error, Result, report};

/// Idle sweeps before the first yield: a few microseconds, which is longer than a peer that is
/// running takes to answer.
const SPINS: u32 = 200;
/// How long to keep yielding. Waking a sleeper costs tens of microseconds.
const YIELD_TIME: Duration = Duration::from_millis(1);
/// The same after a sleep that ended within this time. On a busy host, a virtual CPU can take
/// milliseconds to wake, so that its peers would fall asleep in their turn, in every call.
const LONG_YIELD_TIME: Duration = Duration::from_millis(10);
/// Bounds the damage of a wake-up that a peer had no room to send.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// A GPU wakes nobody, so a call that waits for one looks this often.
const GPU_POLL: Duration = Duration::from_micros(100);
const NEWS_TIME: Duration = Duration::from_millis(20);
/// How often a wait outside any call looks at its links.
const NAP_TIME: Duration = Duration::from_millis(2);

pub(crate) struct Driver {
    pub(crate) rank: Rank<Cpu>,
    /// A group that starts as one rank has no control plane.
    pub(crate) service: Option<Service>,
    /// A leader's lines to its aggregation nodes.
    pub(crate) uplinks: Vec<Uplink>,
    pub(crate) abort: AbortHandle,
    /// Ends the calls that belong to the start-up.
    pub(crate) startup_abort: Option<AbortHandle>,
    /// The longest sleep between two calls of the hook, whose own work rings no bell of ours.
    pub(crate) idle_hook: Option<(Duration, Box<dyn FnMut() + Send>)>,
    pub(crate) waits: Waits,
    origin: Instant,
    spins: u32,
    yield_time: Duration,
    flush_progress: Arc<FlushProgress>,
    is_retired: bool,
}

/// Takes a call's buffers back if a panic, as in a log subscriber, unwinds through it.
struct Unwind<'a>(&'a mut Driver);

impl Drop for Unwind<'_> {
    fn drop(&mut self) {
        self.0.rank.abort(Abort::Panic);
        self.0.rank.abandon(Error::system("an earlier call on this communicator panicked"));
        self.0.send_commands();
    }
}

impl Driver {
    pub(crate) fn new(rank: Rank<Cpu>, service: Option<Service>) -> Driver {
        let Rank { roster, seat, .. } = &rank;
        let Card { host, cpus, .. } = &roster.cards[seat.rank as usize];
        let neighbours = roster.cards.iter().filter(|card| card.host == *host).count();
        // With more ranks on this host than it has cores, spinning would keep one from running.
        let crowded = neighbours > *cpus as usize;
        Driver {
            waits: Waits::new(roster.cards.len()),
            rank,
            abort: AbortHandle::ringing(service.as_ref().map(Service::doorbell)),
            startup_abort: None,
            service,
            uplinks: Vec::new(),
            idle_hook: None,
            origin: Instant::now(),
            spins: if crowded { 0 } else { SPINS },
            yield_time: YIELD_TIME,
            flush_progress: Arc::default(),
            is_retired: false,
        }
    }

    #[inline]
    pub(crate) fn run(&mut self, request: &Request<'_>) -> Result<()> {
        if tracing::level_enabled!(tracing::Level::DEBUG) {
            return self.run_in_span(request);
        }
        self.run_call(request)
    }

    #[cold]
    fn run_in_span(&mut self, request: &Request<'_>) -> Result<()> {
        let (name, number) = (request.name(), self.rank.next_collective());
        tracing::debug_span!("call", name, number, rank = self.rank.seat.rank)
            .in_scope(|| self.run_call(request))
    }

    fn run_call(&mut self, request: &Request<'_>) -> Result<()> {
        self.exchange();
        let guard = Unwind(self);
        // SAFETY: `request` outlives this function, which returns only once the call is done or has
        // failed, and `guard` abandons the call if it unwinds instead.
        let outcome = unsafe { guard.0.rank.start(request) }.and_then(|()| guard.0.complete());
        std::mem::forget(guard);
        self.send_commands();
        if outcome.is_err() && self.rank.poison.is_some() {
            self.uplinks.clear();
        }
        outcome
    }

    pub(crate) fn refuse(
        &mut self,
        collective: Collective,
        purpose: Purpose,
        reason: String,
    ) -> Error {
        if let Some(error) = self.rank.poison.clone() {
            return error;
        }
        let error = self.rank.reject(collective, purpose, reason);
        self.send_commands();
        error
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
                    let now = self.origin.elapsed();
                    let since = *idle_since.get_or_insert_with(|| {
                        self.waits.begin(now);
                        now
                    });
                    sleep_until = self.wait(now, since, sleep_until)?;
                    self.count_wait();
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
        now: Duration,
        idle_since: Duration,
        sleep_until: Option<Duration>,
    ) -> Result<Option<Duration>> {
        if let Some(until) = sleep_until {
            // News from a node is rare, and so is looked for only by a call that has stalled.
            if self.rank.watch.stalled_for(now) >= NEWS_TIME {
                self.poll_uplinks();
            }
            let most = if self.rank.engine.gpu.is_working() { GPU_POLL } else { Duration::MAX };
            self.sleep(until.saturating_sub(now).min(most));
            let was_short = self.origin.elapsed() - idle_since < LONG_YIELD_TIME;
            self.yield_time = if was_short { LONG_YIELD_TIME } else { YIELD_TIME };
            return Ok(None);
        }
        if self.flush_progress.is_requested() {
            self.poll_flush(Ending::Exit);
        }
        if self.startup_abort.take_if(|abort| abort.is_requested()).is_some() {
            self.rank.abort(Abort::Handle);
        }
        let mut until = self.rank.handle_idle(now)?;
        if let Some((period, hook)) = &mut self.idle_hook {
            hook();
            until = until.min(now.saturating_add(*period));
        }
        if until <= now || now - idle_since < self.yield_time {
            std::thread::yield_now();
            return Ok(None);
        }
        if let Err(error) = self.rank.mesh.arm() {
            self.rank.handle_local_error(error);
        }
        Ok(Some(until))
    }

    /// Charges the wait to each peer that the call cannot go on without.
    #[inline(never)]
    fn count_wait(&mut self) {
        self.waits.charge(self.origin.elapsed(), self.rank.engine.awaited().map(|it| it.peer));
    }

    fn poll_uplinks(&mut self) {
        let Rank { mesh, breach, .. } = &mut self.rank;
        let mut ended = |news| _ = breach.get_or_insert(Box::new(news));
        self.uplinks.retain_mut(|uplink| uplink.poll(mesh).map_err(&mut ended).is_ok());
    }

    fn sleep(&mut self, most: Duration) {
        if let Some(service) = &self.service {
            let bell = service.arm();
            let most = if service.has_notices() { Duration::ZERO } else { most.min(LONGEST_SLEEP) };
            if let Err(error) = self.rank.mesh.sleep(bell, most) {
                self.rank.handle_local_error(error);
            }
        } else {
            // A group of one can wait only for its GPU.
            std::thread::sleep(most.min(GPU_POLL));
        }
        self.rank.mesh.disarm();
    }

    /// Sleeps outside any call, until a link or the control plane has news.
    fn nap(&mut self) {
        match self.rank.mesh.arm() {
            Ok(()) => self.sleep(NAP_TIME),
            Err(_) => std::thread::sleep(NAP_TIME),
        }
    }

    /// Waits until this rank's death would be witnessed, which the control plane bounds, or until
    /// `must_stop` says so.
    pub(crate) fn await_links(&mut self, mut must_stop: impl FnMut() -> bool) {
        while let Some(service) = self.service.as_ref().filter(|_| !self.rank.watch.is_linked) {
            match service.wait(ABORT_POLL) {
                Ok(Some(notice)) => self.handle_notice(notice),
                Ok(None) if !must_stop() => {}
                _ => break,
            }
        }
        self.send_commands();
    }

    /// Whether the group has failed, as far as this rank has heard.
    pub(crate) fn has_failed(&mut self) -> bool {
        self.exchange();
        self.rank.watch.has_failed()
    }

    /// Trades commands and notices with the control thread, and says whether any notice came.
    #[inline(always)]
    fn exchange(&mut self) -> bool {
        let noticed = self.service.as_ref().is_none_or(Service::has_notices);
        if noticed {
            self.take_notices();
        }
        self.send_commands();
        noticed && self.service.is_some()
    }

    #[cold]
    fn take_notices(&mut self) {
        for notice in Vec::from_iter(self.service.iter().flat_map(Service::take_notices)) {
            self.handle_notice(notice);
        }
        if self.abort.take() {
            self.rank.abort(Abort::Handle);
        }
    }

    fn handle_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Event(event) => self.rank.handle_event(event),
            Notice::Stream(peer, lane, stream) => self.rank.mesh.handle_stream(peer, lane, stream),
        }
    }

    #[inline(always)]
    fn send_commands(&mut self) {
        if self.rank.has_commands() {
            self.send_some_commands();
        }
    }

    #[cold]
    fn send_some_commands(&mut self) {
        while let Some(command) = self.rank.poll_command() {
            if let Some(service) = &self.service {
                service.command(command);
            }
        }
    }

    /// Ends this rank's part in its group, and gives up what the next group needs.
    pub(crate) fn retire(&mut self) -> Result<(Option<Service>, Option<Mailbox>)> {
        if std::mem::replace(&mut self.is_retired, true) {
            let reason = "it has been called on this communicator before".to_owned();
            return Err(Error::Argument { call: "shrink", reason });
        }
        self.exchange();
        self.rank.abort(Abort::Shrink);
        self.send_commands();
        let start = Instant::now();
        while self.rank.poison.is_none()
            && !self.rank.poll_drained()
            && start.elapsed() < DRAIN_TIME
        {
            self.nap();
            // An abort that comes from now on is left for the election.
            if self.abort.is_requested() {
                break;
            }
            self.exchange();
        }
        self.uplinks.clear();
        Ok((self.service.take(), self.rank.retire()))
    }

    /// Waits for the survivors to agree, on the control plane that `retire` gave up.
    pub(crate) fn elect(&self, service: &Service, volunteer: Volunteer) -> Result<Survivors> {
        service.command(Command::Shrink(volunteer));
        let cause = loop {
            match service.wait(ABORT_POLL) {
                Ok(Some(Notice::Event(Event::Shrunk(Ok(survivors))))) => return Ok(survivors),
                Ok(Some(Notice::Event(Event::Shrunk(Err(cause))))) | Err(cause) => break cause,
                _ if self.abort.take() => {
                    break Cause::Aborted { rank: self.rank.seat.rank, how: Abort::Handle };
                }
                _ => {}
            }
        };
        Err(report::explain_shrink(cause, Some(&self.rank.roster)))
    }
}
