//! One rank of a job, as a state machine that never blocks.
//!
//! A driver starts a call and then calls `advance` until it is done. Whenever that is idle, it hands
//! over the control plane's events, calls `advance` again, and tells `handle_idle` the time. This
//! file has the way of a call that succeeds, `probe` the calls that only look, and `trouble` the rest.

mod flush;
mod probe;
mod trouble;

use std::sync::Arc;
use std::time::Duration;

use litemap::LiteMap;
use ringspan_proto::control::{Cause, Command, Failure, Timeout};
use ringspan_proto::transport::Transports;
use ringspan_proto::tree::TreeFailure;
use ringspan_proto::{Lane, PeerTable, Signature, Tag};

use self::flush::Flush;
use self::probe::Prober;
pub use self::probe::Waiting;
pub(crate) use self::probe::{ProbeWait, Senders};
pub(crate) use self::trouble::DRAIN_TIME;
use crate::call::{Call, Purpose, RankInfo, RepeatKey, Request};
use crate::engine::{Engine, Fault, Progress, Refusal, Tags};
use crate::error::{Error, Result};
use crate::failure::{CallRecord, CurrentCall, History, Outcome, Watch};
use crate::schedule::{Algorithm, Collective, Layout, TreeModel};

/// An aggregation tree that a node's leader is linked to.
pub(crate) struct Tree {
    pub(crate) name: String,
    /// The rank will be told if the tree ends.
    pub(crate) reports_end: bool,
}

pub(crate) struct Rank {
    own: RankInfo,
    peer_table: Arc<PeerTable>,
    /// Declared before the engine, so that transfers have stopped before scratch is freed.
    transports: Transports,
    engine: Engine,
    watch: Watch,
    history: History,
    /// The control plane has linked this rank to its neighbours.
    is_linked: bool,
    /// The number of the first collective, and of the first message between two ranks.
    first_seq: u64,
    /// The numbers of the next messages to and from each peer.
    pair_seqs: LiteMap<u32, [u64; 2]>,
    /// The current or last call.
    watched: CurrentCall,
    /// Its arguments, if the engine can run it again without planning it.
    repeatable: Option<RepeatKey>,
    prober: Prober,
    trees: Vec<Tree>,
    /// The news that one of those has ended, until a call needs a tree.
    tree_failure: Option<Box<TreeFailure>>,
    /// A fault from outside a sweep, which the current or next call must report.
    fault: Option<Box<Fault>>,
    /// When the transports last looked for links that have failed.
    links_inspected: Duration,
    /// The failure that the call will end with, and the latest time at which it does.
    ending: Option<Box<(Failure, Duration)>>,
    /// The error of a call that has failed, which every later one gives too.
    poison: Option<Error>,
    flush: Option<Flush>,
}

impl Rank {
    pub(crate) fn new(
        own: RankInfo,
        peer_table: Arc<PeerTable>,
        transports: Transports,
        engine: Engine,
        watch: Watch,
        first_seq: u64,
    ) -> Rank {
        watch.activity().set_last_call(first_seq.wrapping_sub(1));
        let tag = Tag::default();
        Rank {
            own,
            peer_table,
            transports,
            engine,
            watch,
            history: History::default(),
            is_linked: false,
            first_seq,
            pair_seqs: LiteMap::new(),
            watched: CurrentCall {
                tag,
                lane: Lane::Collective,
                collective_seq: first_seq,
                recv_seq: 0,
            },
            repeatable: None,
            prober: Prober::default(),
            trees: Vec::new(),
            tree_failure: None,
            fault: None,
            links_inspected: Duration::ZERO,
            ending: None,
            poison: None,
            flush: None,
        }
    }

    pub(crate) fn own(&self) -> RankInfo {
        self.own
    }

    pub(crate) fn peer_table(&self) -> &Arc<PeerTable> {
        &self.peer_table
    }

    pub(crate) fn transports(&self) -> &Transports {
        &self.transports
    }

    /// To sleep on, and to link to trees.
    pub(crate) fn transports_mut(&mut self) -> &mut Transports {
        &mut self.transports
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    pub(crate) fn watch(&self) -> &Watch {
        &self.watch
    }

    pub(crate) fn is_linked(&self) -> bool {
        self.is_linked
    }

    pub(crate) fn is_poisoned(&self) -> bool {
        self.poison.is_some()
    }

    pub(crate) fn recent_calls(&self) -> Vec<CallRecord> {
        self.history.records()
    }

    /// The number of the last collective that this rank has completed.
    pub(crate) fn last_call(&self) -> u64 {
        self.watch.activity().last_call()
    }

    /// The number of the first collective that this rank has not finished.
    pub(crate) fn next_collective(&self) -> u64 {
        self.watched.collective_seq
    }

    pub(crate) fn set_timeout(&mut self, timeout: Timeout) {
        self.watch.set_timeout(timeout);
    }

    /// Forgets all calls so far, and gives the next this number. It must be a later one, or the first.
    pub(crate) fn renumber(&mut self, seq: u64) {
        self.watched.collective_seq = seq;
        self.watch.activity().set_last_call(seq.wrapping_sub(1));
        self.history = History::default();
        self.engine.reset();
        self.repeatable = None;
    }

    pub(crate) fn force(&mut self, algorithm: Option<Algorithm>) {
        self.engine.table_mut().force(algorithm);
        self.repeatable = None;
    }

    /// Lets the table choose a tree, or with `None` keeps all calls on the hosts.
    pub(crate) fn set_tree(&mut self, model: Option<TreeModel>) {
        self.engine.table_mut().set_tree(model);
        self.repeatable = None;
    }

    /// Names the group's trees, in order. Only those that this rank leads need a name.
    pub(crate) fn name_trees(&mut self, trees: Vec<Tree>) {
        self.trees = trees;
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
        if self.repeatable.is_some()
            && self.repeatable == request.repeat_key()
            && self.engine.can_repeat()
        {
            self.watched.tag.seq = self.watched.collective_seq;
            self.history.push(self.watched.tag);
            // SAFETY: the caller keeps the buffers, which are the last call's, borrowed.
            unsafe {
                self.engine.repeat(self.watched.tag.seq, request.buffers(), &mut self.transports)
            };
        } else {
            // SAFETY: the caller's promise is passed on.
            unsafe { self.plan(request)? };
        }
        self.watch.activity().toggle();
        self.watch.note_progress();
        match self.watch.fatal_verdict(&self.watched) {
            Some(verdict) => Err(self.fail(verdict.clone())),
            None => Ok(()),
        }
    }

    /// Checks a request, gives it its number and starts the engine on it.
    ///
    /// # Safety
    ///
    /// As for `start`.
    #[inline(never)]
    unsafe fn plan(&mut self, request: &Request<'_>) -> Result<()> {
        let (purpose, collective) = (request.purpose(), request.collective());
        let call = Call::describe(request, self.own)
            .map_err(|reason| self.reject(purpose, collective, reason))?;
        let timeout = self.watch.timeout().time;
        // SAFETY: the caller keeps the request borrowed.
        let prepared = match unsafe { self.engine.prepare(&call, timeout, &mut self.transports) } {
            Err(Refusal::Argument(reason)) => return Err(self.reject(purpose, collective, reason)),
            Err(Refusal::Fault(error)) => Err(Fault::local(error)),
            Ok(()) => Ok(()),
        };
        let tags = self.number(&call);
        self.note_start(&call, tags, purpose);
        self.repeatable = None;
        // SAFETY: the caller keeps the buffers borrowed for as long as the engine needs them.
        match prepared.and_then(|()| unsafe { self.engine.start(call, tags, &mut self.transports) })
        {
            Ok(true) => self.repeatable = request.repeat_key(),
            Ok(false) => {}
            Err(fault) => _ = self.fault.get_or_insert(fault),
        }
        Ok(())
    }

    #[inline]
    fn number(&mut self, call: &Call) -> Tags {
        let tag = Tag { seq: self.watched.collective_seq, signature: call.signature };
        let Layout::Peers { send, recv } = call.layout() else {
            return Tags { lane: Lane::Collective, send: tag, recv: tag };
        };
        let mut next = |end: Option<(u32, u64)>, direction: usize| {
            let (peer, bytes) = end?;
            let seq = &mut self.pair_seqs.entry(peer).or_insert([self.first_seq; 2])[direction];
            let signature = Signature { len: bytes, ..tag.signature };
            Some(Tag { seq: std::mem::replace(seq, seq.wrapping_add(1)), signature })
        };
        let (send, recv) = (next(send, 0), next(recv, 1));
        let either = send.or(recv).unwrap_or(tag);
        Tags { lane: Lane::Pair, send: either, recv: recv.unwrap_or(either) }
    }

    /// Makes this the call that errors name. A `send_recv` goes by its receive, unless that is empty.
    fn note_start(&mut self, call: &Call, tags: Tags, purpose: Purpose) {
        let receives = tags.lane == Lane::Pair && call.output.bytes > 0;
        self.watched.tag = if receives { tags.recv } else { tags.send };
        self.watched.tag.signature.purpose = purpose as u8;
        self.watched.lane = tags.lane;
        self.watched.recv_seq = tags.recv.seq;
        let mut recorded = self.watched.tag;
        if let Layout::Peers { send, recv } = call.layout() {
            let end = if receives { recv } else { send.or(recv) };
            recorded.signature.root = end.map_or(0, |(peer, _)| peer);
        }
        self.history.push(recorded);
    }

    /// Gives the error for a call whose arguments are wrong. A refused collective still takes its number,
    /// so that it cannot pair with the peers' next one. Peers that did enter it are told why it will not
    /// end.
    #[cold]
    pub(crate) fn reject(
        &mut self,
        purpose: Purpose,
        collective: Collective,
        reason: String,
    ) -> Error {
        if let Some(poison) = &self.poison {
            return poison.clone();
        }
        let signature = Signature {
            collective: collective as u8,
            purpose: purpose as u8,
            ..Signature::default()
        };
        let seq = if collective == Collective::SendRecv { 0 } else { self.watched.collective_seq };
        self.history.push(Tag { seq, signature });
        self.history.mark_last(Outcome::Refused);
        if collective != Collective::SendRecv {
            self.watched.collective_seq = seq.wrapping_add(1);
            let cause = Cause::Rejected { rank: self.own.rank, reason: reason.clone() };
            let failure = Failure { from_seq: seq, call: Some(Tag { seq, signature }), cause };
            self.watch.command(Command::Reject(failure));
        }
        Error::Argument { call: purpose.name(collective), reason }
    }

    /// Does all that the current call can do without waiting.
    #[inline(always)]
    pub(crate) fn advance(&mut self) -> Progress {
        if self.fault.is_none() && !self.watch.is_halted() && self.ending.is_none() {
            if self.prober.is_probing() {
                return self.advance_probe();
            }
            match self.engine.sweep(&mut self.transports) {
                Ok(Progress::Idle) => return Progress::Idle,
                Ok(Progress::Moved) => {
                    self.watch.note_progress();
                    return Progress::Moved;
                }
                Ok(Progress::Done) => {
                    if self.watched.lane == Lane::Collective {
                        self.watch.activity().set_last_call(self.watched.collective_seq);
                        self.watched.collective_seq = self.watched.collective_seq.wrapping_add(1);
                    }
                    self.watch.activity().toggle();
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
        self.watch.has_commands() || self.transports.has_commands()
    }

    pub(crate) fn poll_command(&mut self) -> Option<Command> {
        self.transports.poll_command().or_else(|| self.watch.poll_command())
    }
}
