//! One rank of a job, as a state machine that never blocks.
//!
//! A driver starts a call and then calls `advance` until it is done. Whenever that is idle, it hands
//! over the control plane's events, calls `advance` again, and tells `handle_idle` the time. This
//! file has the way of a call that succeeds, and `trouble` the rest.

mod flush;
mod trouble;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ringspan_proto::control::{Cause, Command, Failure};
use ringspan_proto::tree::Breach;
use ringspan_proto::{Digest, Lane, Mesh, Roster, Tag};

use self::flush::Flush;
pub(crate) use self::trouble::DRAIN_TIME;
use crate::call::{Call, Seat};
use crate::engine::{Engine, Executor, Fault, Progress, Refusal, Tags};
use crate::history::History;
use crate::request::{Purpose, Request, Signature};
use crate::schedule::{Collective, Layout, Offer};
use crate::watch::{Watch, Watched};
use crate::{Algorithm, Error, Outcome, Result};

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
    flush: Option<Flush>,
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
        let watched = Watched {
            tag: Tag::default(),
            lane: Lane::Collective,
            collective_seq: first_seq,
            recv_seq: 0,
        };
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
            flush: None,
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
            unsafe { self.engine.repeat(self.watched.tag.seq, request.buffers(), &self.mesh) };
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
            .map_err(|reason| self.reject(request.collective, request.purpose, reason))?;
        // SAFETY: whoever made the request's GPU slices vouches for their streams.
        let prepared = match unsafe {
            self.engine.gpu.prepare(&call, self.seat, self.watch.timeout, &mut self.mesh)
        } {
            Err(Refusal::Argument(reason)) => {
                return Err(self.reject(request.collective, request.purpose, reason));
            }
            Err(Refusal::Fault(error)) => Err(Fault::new(None, None, error)),
            Ok(()) => Ok(()),
        };
        let tags = self.number(&call);
        let receives = tags.lane == Lane::Pair && request.output.len > 0;
        (self.watched.tag, self.watched.lane) =
            (if receives { tags.recv } else { tags.send }, tags.lane);
        self.watched.recv_seq = tags.recv.seq;
        self.watched.tag.digest.purpose = request.purpose as u8;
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
    pub(crate) fn reject(
        &mut self,
        collective: Collective,
        purpose: Purpose,
        reason: String,
    ) -> Error {
        let digest =
            Digest { collective: collective as u8, purpose: purpose as u8, ..Digest::default() };
        let seq = if collective == Collective::SendRecv { 0 } else { self.watched.collective_seq };
        self.history.push(Tag { seq, digest });
        self.history.mark_last(Outcome::Refused);
        if collective != Collective::SendRecv {
            self.watched.collective_seq = seq.wrapping_add(1);
            let cause = Cause::Rejected { rank: self.seat.rank, reason: reason.clone() };
            let failure = Failure { from_seq: seq, call: Some(Tag { seq, digest }), cause };
            self.watch.commands.push_back(Command::Reject(failure));
        }
        Error::Argument { call: Purpose::name(purpose as u8).unwrap_or(collective.name()), reason }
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

    #[inline]
    pub(crate) fn has_commands(&self) -> bool {
        !self.watch.commands.is_empty() || self.mesh.has_commands()
    }

    pub(crate) fn poll_command(&mut self) -> Option<Command> {
        self.mesh.poll_command().or_else(|| self.watch.commands.pop_front())
    }

    /// The number of the first collective that this rank has not finished.
    pub(crate) fn next_collective(&self) -> u64 {
        self.watched.collective_seq
    }
}
