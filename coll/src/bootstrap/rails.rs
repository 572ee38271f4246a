//! Runs the survey of a group's rails, before its ranks are built.
//!
//! The survey is watched as a call is, so a rank that dies or stops during it is named in the same way.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringspan_proto::control::{Abort, Cause, Command, Event, Failure, Notice, Service};
use ringspan_proto::transport::verbs::Survey;
use ringspan_proto::{Lane, Nic, Peer, PeerTable, Tag};

use crate::driver::ABORT_POLL;
use crate::engine::Fault;
use crate::failure::report::FIRST_STARTUP_SEQ;
use crate::failure::{Awaited, CurrentCall, Watch};

/// One rank's survey, as a state machine.
pub(crate) struct RailSearch {
    rank: u32,
    peer_table: Arc<PeerTable>,
    survey: Survey,
    watch: Watch,
    call: CurrentCall,
    allows_tcp: bool,
    failure: Option<Failure>,
}

/// What a rank knows at the end of the survey.
pub(crate) struct Surveyed {
    pub(crate) watch: Watch,
    /// Both have their rails, if those were found.
    pub(crate) nics: Vec<Nic>,
    pub(crate) peer_table: Arc<PeerTable>,
    /// Why the group must use TCP.
    pub(crate) why_tcp: Option<String>,
    /// Set if the group has failed, in which case the watch fails every call.
    pub(crate) failure: Option<Failure>,
}

impl Surveyed {
    /// For a group that needs no survey.
    pub(crate) fn skipped(watch: Watch, nics: Vec<Nic>, peer_table: Arc<PeerTable>) -> Surveyed {
        Surveyed { watch, nics, peer_table, why_tcp: None, failure: None }
    }
}

impl RailSearch {
    pub(crate) fn new(
        rank: u32,
        peer_table: &Arc<PeerTable>,
        node_of: &[u32],
        nics: Vec<Nic>,
        watch: Watch,
        allows_tcp: bool,
    ) -> RailSearch {
        let tag = Tag { seq: FIRST_STARTUP_SEQ, ..Tag::default() };
        watch.activity().set_last_call(tag.seq - 1);
        watch.activity().toggle();
        RailSearch {
            rank,
            peer_table: Arc::clone(peer_table),
            survey: Survey::new(rank, Arc::clone(peer_table), node_of, nics),
            watch,
            call: CurrentCall { tag, lane: Lane::Collective, collective_seq: tag.seq, recv_seq: 0 },
            allows_tcp,
            failure: None,
        }
    }

    /// Gives back an event that must be kept for the rank. Peers that have finished the survey may
    /// already be making calls.
    pub(crate) fn handle_event(&mut self, event: Event) -> Option<Event> {
        if let Event::Leaving(rank, ..) | Event::Gone(rank, _) = event {
            self.survey.handle_departure(rank);
        }
        let Event::Survey(from, bytes) = event else {
            return self.watch.handle_event(event, self.call.collective_seq);
        };
        self.watch.note_progress();
        if let Err(error) = self.survey.handle(from, &bytes) {
            self.watch.handle_fault(&self.call, &Fault::new(Some(Peer::Rank(from)), None, error));
        }
        None
    }

    pub(crate) fn poll_command(&mut self) -> Option<Command> {
        let message = self.survey.poll_message().map(|(to, bytes)| Command::Survey(to, bytes));
        message.or_else(|| self.watch.poll_command())
    }

    /// Gives the time by which to call again, or `None` once the survey is over.
    pub(crate) fn poll(&mut self, now: Duration) -> Option<Duration> {
        let next_step = self.survey.poll(now);
        if let Some(outcome) = self.survey.outcome().filter(|_| self.failure.is_none()) {
            if let (Err(gap), false) = (outcome, self.allows_tcp) {
                let reason =
                    format!("{}; allow tcp in RINGSPAN_TRANSPORT to do without", gap.reason);
                self.fail(Cause::Link { rank: gap.ranks[0], peer: Some(gap.ranks[1]), reason });
            }
            return None;
        }
        let awaited = self.survey.awaited();
        let awaited =
            awaited.map(|peer| Awaited { peer, is_send: false, reports_close: false, tree: None });
        match self.watch.handle_idle(now, &self.call, false, awaited) {
            Ok(again) => Some(next_step.map_or(again, |next| next.min(again))),
            Err(failure) => {
                self.watch.fail_at_once(self.failure.get_or_insert(failure).clone());
                None
            }
        }
    }

    fn fail(&mut self, cause: Cause) {
        self.watch.fail_at_once(self.failure.get_or_insert(self.call.failure(cause)).clone());
    }

    pub(crate) fn finish(mut self) -> Surveyed {
        self.watch.activity().set_last_call(self.call.tag.seq);
        self.watch.activity().toggle();
        self.watch.note_progress();
        let name = |rank: u32| {
            let host = self.peer_table.peers.get(rank as usize).map_or("", |peer| &peer.host);
            format!("rank {rank} ({host})")
        };
        let gap = self.survey.outcome().and_then(|outcome| outcome.as_ref().err());
        let why_tcp = gap.filter(|_| self.failure.is_none()).map(|gap| {
            let [first, second] = gap.ranks.map(name);
            format!("RDMA does not connect {first} and {second}: {}", gap.reason)
        });
        let (nics, peer_table) = self.survey.finish();
        Surveyed { watch: self.watch, nics, peer_table, why_tcp, failure: self.failure }
    }

    /// Blocks until the survey is over, and also gives the notices that are meant for the rank. It
    /// aborts the group if `must_stop` says so.
    pub(super) fn run(
        mut self,
        service: &Service,
        origin: Instant,
        must_stop: &mut dyn FnMut() -> bool,
    ) -> (Surveyed, Vec<Notice>) {
        let mut kept = Vec::new();
        loop {
            let again = self.poll(origin.elapsed());
            std::iter::from_fn(|| self.poll_command()).for_each(|it| service.command(it));
            let Some(again) = again else { return (self.finish(), kept) };
            match service.wait(again.saturating_sub(origin.elapsed()).min(ABORT_POLL)) {
                Ok(Some(Notice::Event(event))) => {
                    kept.extend(self.handle_event(event).map(Notice::Event));
                }
                Ok(Some(notice)) => kept.push(notice),
                Ok(None) if must_stop() => {
                    self.fail(Cause::Aborted { rank: self.rank, how: Abort::Handle });
                }
                Ok(None) => {}
                Err(cause) => self.fail(cause),
            }
        }
    }
}
