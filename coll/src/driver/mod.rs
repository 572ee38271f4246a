//! The only code that blocks: runs a rank's calls on the calling thread.
//!
//! A waiting call spins, then yields its core, and then sleeps on all its links at once.

mod abort;
mod exit;
mod flush;
mod politeness;
mod repair;
mod waits;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use abort::ABORT_POLL;
pub use abort::AbortHandle;
pub(crate) use exit::SharedDriver;
pub use exit::flush_at_exit;
use flush::{Ending, FlushProgress};
use politeness::Politeness;
use repair::Repairer;
use ringspan_proto::control::{
    Abort, Cause, Command, Event, Notice, Observer, Service, Survivors, Volunteer,
};
use ringspan_proto::transport::Setup;
use ringspan_proto::transport::verbs::Handshake;
use ringspan_proto::tree::Uplink;
use waits::Waits;

use crate::call::{Purpose, Request};
use crate::engine::Progress;
use crate::error::{Error, Result};
use crate::failure::report;
use crate::rank::{DRAIN_TIME, ProbeWait, Rank, Senders, Waiting};

/// Bounds the damage of a wake-up that a peer had no room to send.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// A backend wakes nobody, so a call that waits for its queued work looks this often.
const BACKEND_POLL: Duration = Duration::from_micros(100);
const NEWS_TIME: Duration = Duration::from_millis(20);
/// How often a wait outside any call looks at its links.
const NAP_TIME: Duration = Duration::from_millis(2);

pub(crate) struct Driver {
    rank: Rank,
    /// A group that starts as one rank has no control plane.
    service: Option<Service>,
    /// A leader's lines to its aggregation nodes.
    uplinks: Vec<Uplink>,
    abort: AbortHandle,
    /// Ends the calls that belong to the start-up.
    startup_abort: Option<AbortHandle>,
    /// With the longest sleep between two of its calls, since its own work does not wake the rank.
    idle_hook: Option<(Duration, Box<dyn FnMut() + Send>)>,
    waits: Waits,
    origin: Instant,
    politeness: Politeness,
    flush_progress: Arc<FlushProgress>,
    repairer: Arc<Repairer>,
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

fn is_repair(notice: &Notice) -> bool {
    matches!(notice, Notice::Event(Event::Handshake(.., bytes)) if Handshake::is_repair(bytes))
}

impl Driver {
    /// If the rank's host `is_crowded`, spinning would keep another rank from running. The rank's
    /// clock was zero at `origin`.
    pub(crate) fn new(
        rank: Rank,
        service: Option<Service>,
        origin: Instant,
        is_crowded: bool,
    ) -> Driver {
        let repairer = Arc::<Repairer>::default();
        if let Some(service) = &service {
            let repairer = Arc::clone(&repairer);
            service.observe(Observer {
                wants: is_repair,
                wake: Box::new(move || repairer.schedule(Instant::now())),
            });
        }
        Driver {
            waits: Waits::new(rank.own().size as usize),
            rank,
            abort: AbortHandle::ringing(service.as_ref().map(Service::doorbell)),
            startup_abort: None,
            service,
            uplinks: Vec::new(),
            idle_hook: None,
            origin,
            repairer,
            politeness: Politeness::new(is_crowded),
            flush_progress: Arc::default(),
            is_retired: false,
        }
    }

    pub(crate) fn rank(&self) -> &Rank {
        &self.rank
    }

    /// To set the rank up between calls.
    pub(crate) fn rank_mut(&mut self) -> &mut Rank {
        &mut self.rank
    }

    pub(crate) fn service(&self) -> Option<&Service> {
        self.service.as_ref()
    }

    pub(crate) fn abort_handle(&self) -> &AbortHandle {
        &self.abort
    }

    /// Sets the handle that also ends calls, for as long as they belong to the start-up.
    pub(crate) fn set_startup_abort(&mut self, abort: Option<AbortHandle>) {
        self.startup_abort = abort;
    }

    pub(crate) fn is_startup_aborted(&self) -> bool {
        self.startup_abort.as_ref().is_some_and(AbortHandle::is_requested)
    }

    pub(crate) fn set_idle_hook(&mut self, period: Duration, hook: Box<dyn FnMut() + Send>) {
        self.idle_hook = Some((period, hook));
    }

    /// Takes over the links to aggregation nodes, to listen for their failures.
    pub(crate) fn set_uplinks(&mut self, uplinks: Vec<Uplink>) {
        self.uplinks = uplinks;
    }

    /// For each rank, how long calls have waited for it.
    pub(crate) fn waits(&self) -> Vec<Duration> {
        self.waits.totals()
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
        tracing::debug_span!("call", name, number, rank = self.rank.own().rank)
            .in_scope(|| self.run_call(request))
    }

    fn run_call(&mut self, request: &Request<'_>) -> Result<()> {
        // SAFETY: `request` outlives `drive`, which returns only once the call is done or has
        // failed, and abandons the call if it unwinds instead.
        self.drive(|rank| unsafe { rank.start(request) })
    }

    /// Looks for a message for at most this long, or with `None` for as long as a receive waits.
    pub(crate) fn probe(
        &mut self,
        senders: Senders,
        wait: Option<Duration>,
    ) -> Result<Option<Waiting>> {
        let deadline = |wait| self.origin.elapsed().saturating_add(wait);
        let patience = match wait {
            None => ProbeWait::AsRecv,
            Some(Duration::ZERO) => ProbeWait::Once,
            Some(wait) if wait < self.rank.watch().timeout().time => {
                ProbeWait::Until(deadline(wait))
            }
            Some(_) if self.rank.own().size == 1 => {
                return Err(self.refuse("probe", "the group has no other rank to wait for".into()));
            }
            Some(wait) => ProbeWait::Long(deadline(wait)),
        };
        self.drive(|rank| rank.start_probe(senders, patience)).and_then(|()| self.rank.found())
    }

    /// Starts a call, and runs it to its end.
    #[inline(always)]
    fn drive(&mut self, start: impl FnOnce(&mut Rank) -> Result<()>) -> Result<()> {
        self.poll_notices();
        let guard = Unwind(self);
        let outcome = start(&mut guard.0.rank).and_then(|()| guard.0.complete());
        std::mem::forget(guard);
        self.send_commands();
        let Err(error) = outcome else { return Ok(()) };
        if self.rank.is_poisoned() {
            self.uplinks.clear();
        }
        Err(error)
    }

    /// Stands in for a call of this method whose arguments are wrong.
    pub(crate) fn refuse(&mut self, method: &str, reason: String) -> Error {
        let (purpose, collective) = Purpose::of_method(method);
        let error = self.rank.reject(purpose, collective, reason);
        self.send_commands();
        error
    }

    #[inline(always)]
    fn complete(&mut self) -> Result<()> {
        let (mut idle_sweeps, mut idle_since, mut sleep_until) = (0, None, None);
        loop {
            match self.rank.advance() {
                progress @ (Progress::Done | Progress::Moved) => {
                    if idle_since.take().is_some() {
                        self.politeness.end_wait();
                        self.cancel_sleep(&mut sleep_until);
                    }
                    if progress == Progress::Done {
                        return Ok(());
                    }
                    idle_sweeps = 0;
                }
                Progress::Idle if self.exchange() => {}
                Progress::Idle if idle_sweeps < self.politeness.spins() => {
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
            self.cancel_sleep(&mut sleep_until);
        }
    }

    /// Disarms the links if they have been armed for a sleep that is no longer needed.
    #[inline(always)]
    fn cancel_sleep(&mut self, sleep_until: &mut Option<Duration>) {
        if sleep_until.take().is_some() {
            self.rank.transports_mut().disarm();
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
            if self.rank.watch().stalled_for(now) >= NEWS_TIME {
                self.poll_uplinks();
            }
            let most =
                if self.rank.engine().awaits_backend() { BACKEND_POLL } else { Duration::MAX };
            self.sleep(until.saturating_sub(now).min(most));
            self.politeness.note_sleep(self.origin.elapsed() - idle_since);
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
        if self.politeness.may_yield(now - idle_since) || until <= now {
            std::thread::yield_now();
            return Ok(None);
        }
        if let Err(error) = self.rank.transports_mut().arm() {
            self.rank.handle_local_error(error);
        }
        Ok(Some(until))
    }

    /// Charges the wait to each peer that the call cannot go on without.
    #[inline(never)]
    fn count_wait(&mut self) {
        self.waits.charge(
            self.origin.elapsed(),
            self.rank.engine().awaited().filter_map(|step| step.channel.peer().rank()),
        );
    }

    fn poll_uplinks(&mut self) {
        self.uplinks.retain_mut(|uplink| {
            let outcome = uplink.poll(self.rank.transports_mut());
            outcome.map_err(|failure| self.rank.handle_tree_failure(failure)).is_ok()
        });
    }

    fn sleep(&mut self, most: Duration) {
        if let Some(service) = &self.service {
            let alarm = service.arm();
            let most = most.min(alarm.limit()).min(LONGEST_SLEEP);
            if let Err(error) = self.rank.transports_mut().sleep(alarm.fd(), most) {
                self.rank.handle_local_error(error);
            }
        } else {
            // A group of one has no bell, by which an abort could wake it.
            std::thread::sleep(most.min(ABORT_POLL));
        }
        self.rank.transports_mut().disarm();
    }

    /// Sleeps outside any call, until a link or the control plane has news.
    fn nap(&mut self) {
        match self.rank.transports_mut().arm() {
            Ok(()) => self.sleep(NAP_TIME),
            Err(_) => std::thread::sleep(NAP_TIME),
        }
    }

    /// Waits until this rank's death would be witnessed, which the control plane bounds, or until
    /// `must_stop` says so.
    pub(crate) fn await_links(&mut self, mut must_stop: impl FnMut() -> bool) {
        while let Some(service) = self.service.as_ref().filter(|_| !self.rank.is_linked()) {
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
        self.rank.watch().has_failed()
    }

    /// Trades commands and notices with the control thread, and says whether any notice came.
    #[inline(always)]
    fn exchange(&mut self) -> bool {
        let has_news = self.poll_notices();
        self.send_commands();
        has_news
    }

    /// Says whether there were any.
    #[inline]
    fn poll_notices(&mut self) -> bool {
        let noticed = self.service.as_ref().is_none_or(Service::has_notices);
        if noticed {
            self.take_notices();
        }
        noticed && self.service.is_some()
    }

    #[cold]
    fn take_notices(&mut self) {
        if let Some(service) = &self.service {
            self.repairer.clear();
            for notice in Vec::from_iter(service.take_notices()) {
                self.handle_notice(notice);
            }
            if let Some(next) = self.rank.repair(self.origin.elapsed()) {
                self.repairer.schedule(self.origin + next);
            }
        }
        // An abort that comes during `shrink` is left for the election.
        if !self.is_retired && self.abort.take() {
            self.rank.abort(Abort::Handle);
        }
        self.send_commands();
    }

    pub(crate) fn handle_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Event(event) => self.rank.handle_event(event),
            Notice::Stream(peer, lane, socket, stream) => {
                self.rank.handle_setup(peer, lane, Setup::Stream(socket, stream))
            }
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

    /// Ends this rank's part in its group, and gives up its control plane for the next group.
    pub(crate) fn retire(&mut self) -> Result<Option<Service>> {
        if self.is_retired {
            let reason = "it has been called on this communicator before".to_owned();
            return Err(Error::Argument { call: "shrink", reason });
        }
        self.exchange();
        self.is_retired = true;
        self.rank.abort(Abort::Shrink);
        self.send_commands();
        let start = Instant::now();
        while !self.rank.is_poisoned()
            && !self.rank.poll_drained()
            && !self.abort.is_requested()
            && start.elapsed() < DRAIN_TIME
        {
            self.nap();
            self.exchange();
        }
        self.uplinks.clear();
        self.rank.retire();
        self.repairer.detach();
        Ok(self.service.take())
    }

    /// Waits for the survivors to agree, on the control plane that `retire` gave up.
    pub(crate) fn elect(&self, service: &Service, volunteer: Volunteer) -> Result<Survivors> {
        service.command(Command::Shrink(volunteer));
        let cause = loop {
            match service.wait(ABORT_POLL) {
                Ok(Some(Notice::Event(Event::Shrunk(Ok(survivors))))) => return Ok(survivors),
                Ok(Some(Notice::Event(Event::Shrunk(Err(cause))))) | Err(cause) => break cause,
                _ if self.abort.take() => {
                    break Cause::Aborted { rank: self.rank.own().rank, how: Abort::Handle };
                }
                _ => {}
            }
        };
        Err(report::explain_shrink(cause, Some(self.rank.peer_table())))
    }
}
