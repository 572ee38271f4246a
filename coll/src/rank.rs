//! One rank of a job, as a state machine that never blocks.
//!
//! A driver starts a call and then calls `advance` until it is done. Whenever that is idle, it hands
//! over the control plane's events, calls `advance` again, and tells `handle_idle` the time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ringspan_proto::control::{Abort, Cause, Command, Event, Failure};
use ringspan_proto::tree::{self, Breach};
use ringspan_proto::{Digest, Lane, Mailbox, Mesh, Roster, Route, Tag};

use crate::call::{Call, Seat};
use crate::engine::{Engine, Executor, Fault, Progress, Refusal, Tags};
use crate::history::History;
use crate::request::{Request, Signature};
use crate::schedule::{Collective, Layout, Offer};
use crate::watch::{Awaited, Watch, Watched};
use crate::{Algorithm, Error, Outcome, Result, report};

/// How long a failing rank lets messages of its earlier calls leave, which peers may still need.
pub(crate) const DRAIN_TIME: Duration = Duration::from_millis(100);
/// A stalled rank names its own dead port well before its peers' retries run out and name theirs.
const PORT_CHECK_TIME: Duration = Duration::from_millis(100);

pub(crate) struct Rank<E> {
    pub(crate) seat: Seat,
    pub(crate) roster: Arc<Roster>,
    /// Declared before the engine, so that transfers have stopped before scratch is freed.
    pub(crate) mesh: Mesh,
    pub(crate) engine: Engine<E>,
    pub(crate) watch: Watch,
    /// The number of the first collective, and of the first message between two ranks.
    first_seq: u64,
    pub(crate) history: History,
    /// On a leader, the names of the trees that it is linked to, and the news that one has ended.
    pub(crate) trees: Vec<String>,
    pub(crate) breach: Option<Box<Breach>>,
    /// The numbers of the next messages to and from each peer.
    pair_seqs: BTreeMap<u32, [u64; 2]>,
    /// A fault in making a connection, which the current or next call must report.
    fault: Option<Box<Fault>>,
    /// The current or last call.
    watched: Watched,
    /// When the NICs' ports were last looked at.
    ports_checked: Duration,
    /// Its arguments, if the engine can run it again without planning it.
    repeatable: Option<Signature>,
    /// The failure that it will end with, and the latest time at which it does.
    ending: Option<Box<(Failure, Duration)>>,
    pub(crate) poison: Option<Error>,
}

impl<E: Executor> Rank<E> {
    pub(crate) fn new(
        seat: Seat,
        roster: Arc<Roster>,
        mesh: Mesh,
        engine: Engine<E>,
        watch: Watch,
        first_seq: u64,
    ) -> Self {
        let (history, pair_seqs, fault, ports_checked, repeatable, ending, poison) =
            Default::default();
        watch.activity.set_last_call(first_seq.wrapping_sub(1));
        let watched =
            Watched { tag: Tag::default(), lane: Lane::Collective, collective_seq: first_seq };
        Rank {
            seat,
            roster,
            mesh,
            engine,
            watch,
            first_seq,
            history,
            trees: Vec::new(),
            breach: None,
            ports_checked,
            pair_seqs,
            fault,
            watched,
            repeatable,
            ending,
            poison,
        }
    }

    /// Forgets all calls so far, and gives the next this number. It must be a later one, or the first.
    pub(crate) fn renumber(&mut self, seq: u64) {
        (self.watched.collective_seq, self.history) = (seq, History::default());
        self.watch.activity.set_last_call(seq.wrapping_sub(1));
        self.engine.reset();
        self.repeatable = None;
    }

    pub(crate) fn force(&mut self, algorithm: Option<Algorithm>) {
        self.engine.table.force(algorithm);
        self.repeatable = None;
    }

    pub(crate) fn set_offer(&mut self, offer: Option<Offer>) {
        self.engine.table.set_offer(offer);
        self.repeatable = None;
    }

    /// # Safety
    ///
    /// The request's borrows must last until `advance` is done, `handle_idle` fails or `abandon`
    /// has been called.
    #[inline]
    pub(crate) unsafe fn start(&mut self, request: &Request<'_>) -> Result<()> {
        if let Some(poison) = &self.poison {
            return Err(poison.clone());
        }
        if self.repeatable.is_some() && self.repeatable == request.signature() {
            self.watched.tag.seq = self.watched.collective_seq;
            self.history.push(self.watched.tag);
            // SAFETY: the caller keeps the buffers, which are the last call's, borrowed.
            unsafe { self.engine.repeat(self.watched.tag.seq, &self.mesh) };
        } else {
            // SAFETY: the caller's promise is passed on.
            unsafe { self.plan(request)? };
        }
        self.watch.activity.toggle();
        self.watch.note_progress();
        match self.watch.doom(&self.watched) {
            Some(verdict) => Err(self.fail(verdict.clone())),
            None => Ok(()),
        }
    }

    /// # Safety
    ///
    /// As for `start`.
    #[inline(never)]
    unsafe fn plan(&mut self, request: &Request<'_>) -> Result<()> {
        let call = Call::describe(request, self.seat)
            .map_err(|reason| self.reject(request.collective, reason))?;
        // SAFETY: whoever made the request's GPU slices vouches for their streams.
        let prepared = match unsafe {
            self.engine.gpu.prepare(&call, self.seat, self.watch.timeout, &mut self.mesh)
        } {
            Err(Refusal::Argument(reason)) => return Err(self.reject(request.collective, reason)),
            Err(Refusal::Fault(error)) => Err(Fault::new(None, None, error)),
            Ok(()) => Ok(()),
        };
        let tags = self.number(&call);
        let receives = tags.lane == Lane::Pair && request.output.len > 0;
        (self.watched.tag, self.watched.lane) =
            (if receives { tags.recv } else { tags.send }, tags.lane);
        let mut recorded = self.watched.tag;
        if let Layout::Peers { send, recv } = call.layout() {
            recorded.digest.root = recv.filter(|_| receives).or(send).or(recv).map_or(0, |it| it.0);
        }
        self.history.push(recorded);
        // SAFETY: the caller keeps the buffers borrowed for as long as the engine needs them.
        match prepared.and_then(|()| unsafe { self.engine.start(call, tags, &mut self.mesh) }) {
            Ok(fits) => self.repeatable = request.signature().filter(|_| fits),
            Err(fault) => (self.repeatable, self.fault) = (None, Some(fault)),
        }
        Ok(())
    }

    #[inline]
    fn number(&mut self, call: &Call) -> Tags {
        let tag = Tag { seq: self.watched.collective_seq, digest: call.digest };
        let Layout::Peers { send, recv } = call.layout() else {
            return Tags { lane: Lane::Collective, send: tag, recv: tag };
        };
        let mut next = |end: Option<(u32, u64)>, direction: usize| {
            let (peer, bytes) = end?;
            let seq = &mut self.pair_seqs.entry(peer).or_insert([self.first_seq; 2])[direction];
            let digest = Digest { len: bytes / call.unit_bytes, ..tag.digest };
            Some(Tag { seq: std::mem::replace(seq, seq.wrapping_add(1)), digest })
        };
        let (send, recv) = (next(send, 0), next(recv, 1));
        let either = send.or(recv).unwrap_or(tag);
        Tags { lane: Lane::Pair, send: either, recv: recv.unwrap_or(either) }
    }

    /// A refused collective still takes its number, so that it cannot pair with the peers' next one.
    /// Peers that did enter it are told why it will not end.
    #[cold]
    pub(crate) fn reject(&mut self, collective: Collective, reason: String) -> Error {
        let digest = Digest { collective: collective as u8, ..Digest::default() };
        let seq = if collective == Collective::SendRecv { 0 } else { self.watched.collective_seq };
        self.history.push(Tag { seq, digest });
        self.history.mark_last(Outcome::Refused);
        if collective != Collective::SendRecv {
            self.watched.collective_seq = seq.wrapping_add(1);
            let cause = Cause::Rejected { rank: self.seat.rank, reason: reason.clone() };
            let failure = Failure { from_seq: seq, call: Some(Tag { seq, digest }), cause };
            self.watch.commands.push_back(Command::Reject(failure));
        }
        Error::Argument { call: collective.name(), reason }
    }

    #[inline]
    pub(crate) fn advance(&mut self) -> Progress {
        if self.fault.is_none() && !self.watch.is_halted() && self.ending.is_none() {
            match self.engine.sweep(&mut self.mesh) {
                Ok(Progress::Idle) => return Progress::Idle,
                Ok(Progress::Moved) => {
                    self.watch.note_progress();
                    return Progress::Moved;
                }
                Ok(Progress::Done) => {
                    if self.watched.lane == Lane::Collective {
                        self.watch.activity.set_last_call(self.watched.collective_seq);
                        self.watched.collective_seq = self.watched.collective_seq.wrapping_add(1);
                    }
                    self.engine.finish();
                    self.watch.activity.toggle();
                    return Progress::Done;
                }
                Err(fault) => self.fault = Some(fault),
            }
        }
        if let Some(fault) = self.fault.take() {
            self.handle_fault(&fault);
        }
        Progress::Idle
    }

    #[cold]
    fn handle_fault(&mut self, fault: &Fault) {
        match (fault.peer.and_then(|peer| self.tree_name(peer)), &fault.error) {
            (_, ringspan_proto::Error::Gpu(reason)) => {
                let cause = Cause::Gpu { rank: self.seat.rank, reason: reason.clone() };
                self.watch.handle_cause(&self.watched, cause);
            }
            (None, _) => self.watch.handle_fault(&self.watched, fault),
            // A tree does not know which ranks disagree. Their inquiries will find out.
            (Some(_), ringspan_proto::Error::Mismatch(_)) => {}
            (Some(node), error) => {
                let reason = format!("has failed rank {}: {error}", self.seat.rank);
                self.watch.suspect(None, Cause::Tree { node: node.to_owned(), reason });
            }
        }
    }

    fn tree_name(&self, peer: u32) -> Option<&str> {
        self.trees.get(tree::index(peer)? as usize).map(String::as_str)
    }

    /// Fails the job, which ends the current call or the next.
    pub(crate) fn abort(&mut self, how: Abort) {
        if self.poison.is_none() {
            self.watch.convict(self.watched.failure(Cause::Aborted { rank: self.seat.rank, how }));
        }
    }

    /// Takes note of a failure on this host that concerns no one peer.
    pub(crate) fn handle_local_error(&mut self, error: ringspan_proto::Error) {
        self.fault = Some(Fault::new(None, None, error));
    }

    pub(crate) fn handle_event(&mut self, event: Event) {
        match event {
            Event::Note { peer, lane, note } if self.poison.is_none() => {
                if let Err(error) = self.mesh.handle_note(peer, lane, note) {
                    self.fault = Some(Fault::new(Some(peer), None, error));
                }
            }
            Event::Gone(peer, how) => self.watch.handle_departure(peer, how),
            Event::Rejected(failure) => {
                self.watch.handle_rejection(failure, self.watched.collective_seq)
            }
            Event::Failed(failure) => self.watch.handle_verdict(failure),
            Event::Fault(error) => self.handle_local_error(error),
            Event::Note { .. } | Event::Started(_) | Event::Shrunk(_) => {}
        }
    }

    #[inline]
    pub(crate) fn has_commands(&self) -> bool {
        !self.watch.commands.is_empty() || self.mesh.has_commands()
    }

    pub(crate) fn poll_command(&mut self) -> Option<Command> {
        self.mesh.poll_command().or_else(|| self.watch.commands.pop_front())
    }

    /// Gives the time by which to look again, or the error with which the call has ended.
    pub(crate) fn handle_idle(&mut self, now: Duration) -> Result<Duration> {
        let (failure, by) = match self.ending.take() {
            Some(ending) => *ending,
            None => {
                self.inspect_links(now);
                let Rank { engine, mesh, trees, seat, .. } = self;
                let awaited = awaited(engine, mesh, trees, seat.rank);
                self.watch.is_on_gpu = engine.gpu.is_working();
                match self.watch.handle_idle(now, &self.watched, awaited) {
                    Ok(again) => return Ok(again),
                    Err(failure) => (failure, now + DRAIN_TIME),
                }
            }
        };
        if now >= by || self.poll_drained() {
            return Err(self.fail(failure));
        }
        self.ending = Some(Box::new((failure, by)));
        Ok(by)
    }

    /// Looks for the failures that no transfer of a stalled call will report, or not for seconds.
    fn inspect_links(&mut self, now: Duration) {
        if self.watch.stalled_for(now) >= PORT_CHECK_TIME
            && now >= self.ports_checked + PORT_CHECK_TIME
        {
            self.ports_checked = now;
            if let Err(error) = self.mesh.check_ports() {
                let (rank, reason) = (self.seat.rank, error.to_string());
                self.watch.handle_cause(&self.watched, Cause::Link { rank, peer: None, reason });
            }
        }
        let needs_tree = || self.engine.awaited().any(|(peer, _)| tree::index(peer).is_some());
        if let Some(breach) = self.breach.take_if(|_| needs_tree()) {
            let Breach { node, reason, rank, .. } = *breach;
            match (
                rank.filter(|it| *it < self.seat.size && *it != self.seat.rank),
                Cause::Tree { node, reason },
            ) {
                (None, cause) => self.watch.handle_cause(&self.watched, cause),
                (rank, cause) => self.watch.suspect(rank, cause),
            }
        }
        let is_live =
            |(peer, _): &(u32, _)| *peer < self.seat.size && !self.watch.gone.contains_key(peer);
        if self.watch.is_stuck(now)
            && let Some((peer, error)) = { self.mesh.broken().find(is_live) }
        {
            let fault = Fault::new(Some(peer), None, error.clone());
            self.watch.handle_fault(&self.watched, &fault);
        }
    }

    /// The number of the first collective that this rank has not finished.
    pub(crate) fn next_collective(&self) -> u64 {
        self.watched.collective_seq
    }

    /// Whether all that this rank has sent would survive its end.
    pub(crate) fn poll_drained(&mut self) -> bool {
        self.mesh.poll_drained(|peer| peer >= self.seat.size || self.watch.gone.contains_key(&peer))
    }

    #[cold]
    fn fail(&mut self, mut failure: Failure) -> Error {
        if matches!(failure.cause, Cause::Aborted { .. }) {
            failure.call = Some(self.watched.tag);
        }
        let error = report::explain(failure, Some(&self.roster));
        self.abandon(error.clone());
        error
    }

    /// Ends the current call at once, takes its buffers back and poisons the rank.
    pub(crate) fn abandon(&mut self, error: Error) {
        self.mesh.abort();
        self.engine.finish();
        self.watch.activity.toggle();
        self.history.mark_last(Outcome::Failed);
        self.poison = Some(error);
    }

    /// Frees the links of a rank that is in no call, for the group that follows it.
    pub(crate) fn retire(&mut self) -> Option<Mailbox> {
        self.mesh.abort();
        self.poison.get_or_insert(Error::system("this communicator has been shrunk"));
        self.watch.activity = self.watch.activity.snapshot();
        self.mesh.close()
    }
}

/// The peers without which a rank's call cannot go on.
fn awaited<'a, E: Executor>(
    engine: &'a Engine<E>,
    mesh: &'a Mesh,
    trees: &'a [String],
    rank: u32,
) -> impl Iterator<Item = Awaited<'a>> {
    engine.awaited().map(move |(peer, channel)| match tree::index(peer) {
        None => Awaited { peer, reports_close: mesh.reports_close(channel), tree: None },
        // Each leader asks after the next, so that together they ask after all.
        Some(index) => Awaited {
            peer: engine.topology().next_leader(rank),
            reports_close: channel.route() != Route::Switch,
            tree: trees.get(index as usize).map(String::as_str),
        },
    })
}
