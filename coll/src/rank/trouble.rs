//! What a rank does when a call stalls or fails: it gives its `Watch` the evidence, and ends the call
//! on that one's verdict.

use std::time::Duration;

use ringspan_proto::control::{Abort, Cause, Event, Failure};
use ringspan_proto::transport::Setup;
use ringspan_proto::tree::TreeFailure;
use ringspan_proto::{Lane, Peer, Signature, Tag};

use super::Rank;
use crate::call::Purpose;
use crate::engine::{Blocked, Fault};
use crate::error::{Error, Result};
use crate::failure::{Awaited, Outcome, report};

/// How long a failing rank lets messages of its earlier calls leave, which peers may still need.
pub(crate) const DRAIN_TIME: Duration = Duration::from_millis(100);
/// A call that has stalled for this long has its links inspected, and again at this interval.
pub(super) const INSPECTION_TIME: Duration = Duration::from_millis(100);

impl Rank {
    #[cold]
    pub(super) fn handle_fault(&mut self, fault: &Fault) {
        match (fault.peer.and_then(|peer| self.tree_name(peer)), &fault.error) {
            (_, ringspan_proto::Error::Gpu(reason)) => {
                let cause = Cause::Gpu { rank: self.own.rank, reason: reason.clone() };
                self.watch.handle_cause(&self.watched, cause);
            }
            (None, _) => self.watch.handle_fault(&self.watched, fault),
            // A tree does not know which ranks disagree. Their inquiries will find out.
            (Some(_), ringspan_proto::Error::Mismatch(_)) => {}
            (Some(node), error) => {
                let reason = format!("has failed rank {}: {error}", self.own.rank);
                self.watch.suspect(None, Cause::Tree { node: node.to_owned(), reason });
            }
        }
    }

    fn tree_name(&self, peer: Peer) -> Option<&str> {
        let Peer::Tree(index) = peer else { return None };
        self.trees.get(index as usize).map(|tree| tree.name.as_str())
    }

    /// Takes the news that a tree has ended, which fails the first call that then waits for one.
    pub(crate) fn handle_tree_failure(&mut self, failure: TreeFailure) {
        self.tree_failure.get_or_insert(Box::new(failure));
    }

    /// Takes a step in making the connection to a rank.
    pub(crate) fn handle_setup(&mut self, rank: u32, lane: Lane, setup: Setup) {
        if self.poison.is_none()
            && let Err(error) = self.transports.handle_setup(Peer::Rank(rank), lane, setup)
        {
            self.fault.get_or_insert(Fault::new(Some(Peer::Rank(rank)), None, error));
        }
    }

    /// Fails the job, which ends the current call or the next.
    pub(crate) fn abort(&mut self, how: Abort) {
        if self.poison.is_none() {
            self.watch
                .fail_at_once(self.watched.failure(Cause::Aborted { rank: self.own.rank, how }));
        }
    }

    /// Fails the group for what this rank lacks in a split, which ends the next collective.
    pub(crate) fn fail_split(&mut self, reason: String) {
        let cause = Cause::Link { rank: self.own.rank, peer: None, reason };
        let signature = Signature { purpose: Purpose::Split as u8, ..Signature::default() };
        let call = Some(Tag { seq: self.next_collective(), signature });
        self.watch.fail_at_once(Failure { call, ..self.watched.failure(cause) });
    }

    /// Takes note of a failure on this host that concerns no one peer.
    pub(crate) fn handle_local_error(&mut self, error: ringspan_proto::Error) {
        self.fault.get_or_insert(Fault::local(error));
    }

    pub(crate) fn handle_event(&mut self, event: Event) {
        match self.watch.handle_event(event, self.watched.collective_seq) {
            Some(Event::Handshake(rank, lane, bytes)) => {
                self.handle_setup(rank, lane, Setup::Handshake(bytes))
            }
            Some(Event::Relay(peer, relay)) => {
                if let Err(error) = self.transports.handle_relay(peer, relay) {
                    self.fault.get_or_insert(Fault::new(Some(Peer::Rank(peer)), None, error));
                }
            }
            Some(Event::Linked) => self.is_linked = true,
            Some(Event::Fault(error)) => self.handle_local_error(error),
            _ => {}
        }
    }

    /// Takes the next steps in repairing links, and gives the time of the next if there is one.
    pub(crate) fn repair(&mut self, now: Duration) -> Option<Duration> {
        if self.poison.is_some() {
            return None;
        }
        self.transports.repair(now).map_err(|error| self.handle_local_error(error)).ok()?
    }

    /// Has the transports look for links that have failed, unless they have just done so.
    pub(super) fn inspect_transports(&mut self, now: Duration) {
        if now < self.links_inspected + INSPECTION_TIME {
            return;
        }
        self.links_inspected = now;
        let has_left = |peer| self.watch.has_left(peer, &self.watched);
        let awaited = self
            .engine
            .awaited()
            .map(|Blocked { channel, .. }| (channel, channel.peer().rank().is_some_and(has_left)));
        match self.transports.inspect(now, &Vec::from_iter(awaited)) {
            Ok(true) => self.watch.note_progress(),
            Ok(false) => {}
            Err(error) => self.handle_local_error(error),
        }
    }

    /// Gives the time by which to look again, or the error with which the call has ended.
    pub(crate) fn handle_idle(&mut self, now: Duration) -> Result<Duration> {
        if let Some(again) = self.handle_idle_probe(now) {
            return Ok(self.repair(now).map_or(again, |next| next.min(again)));
        }
        let (failure, by) = match self.ending.take() {
            Some(ending) => *ending,
            None => {
                self.inspect_links(now);
                let next_repair = self.repair(now);
                match self.consult_watch(now) {
                    Ok(again) => return Ok(next_repair.map_or(again, |next| next.min(again))),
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
        let stalled = self.watch.stalled_for(now);
        if stalled >= INSPECTION_TIME {
            self.inspect_transports(now);
        }
        // A call whose own timeout is the shorter one still names the link.
        if stalled >= self.watch.timeout().time {
            let outage = self.engine.awaited().find_map(|Blocked { channel, .. }| {
                let reason = self.transports.channel(&channel).outage()?.to_owned();
                Some(Fault::new(Some(channel.peer()), None, ringspan_proto::Error::Link(reason)))
            });
            outage.inspect(|fault| self.handle_fault(fault));
        }
        let needs_tree = || self.engine.awaited().any(|step| step.channel.peer().rank().is_none());
        if let Some(failure) = self.tree_failure.take_if(|_| needs_tree()) {
            let TreeFailure { node, reason, rank, .. } = *failure;
            let cause = Cause::Tree { node, reason };
            // If the tree has lost a rank, that rank's own fate is the better explanation.
            match rank.filter(|rank| *rank < self.own.size && *rank != self.own.rank) {
                None => self.watch.handle_cause(&self.watched, cause),
                rank => self.watch.suspect(rank, cause),
            }
        }
        let is_live = |peer: Peer| peer.rank().is_some_and(|rank| self.watch.may_receive(rank));
        if self.watch.is_stuck(now)
            && let Some((peer, error)) =
                { self.transports.broken().find(|(peer, _)| is_live(*peer)) }
        {
            self.watch.handle_fault(&self.watched, &Fault::new(Some(peer), None, error));
        }
    }

    /// Tells the watch which ranks the call cannot go on without, and gives its answer.
    fn consult_watch(&mut self, now: Duration) -> std::result::Result<Duration, Failure> {
        let awaited =
            self.engine.awaited().map(|Blocked { channel, is_send }| match channel.peer() {
                Peer::Rank(peer) => {
                    let reports_close = self.transports.channel(&channel).reports_close();
                    Awaited { peer, is_send, reports_close, tree: None }
                }
                // Each leader asks after the next, so that together they ask after all.
                Peer::Tree(index) => {
                    let tree = self.trees.get(index as usize);
                    Awaited {
                        peer: self.engine.topology().next_on_lane(self.own.rank),
                        is_send,
                        reports_close: tree.is_some_and(|tree| tree.reports_end),
                        tree: tree.map(|tree| tree.name.as_str()),
                    }
                }
            });
        let probed = self.prober.awaited().map(|peer| Awaited {
            peer,
            is_send: false,
            reports_close: false,
            tree: None,
        });
        self.watch.handle_idle(
            now,
            &self.watched,
            self.engine.awaits_backend(),
            awaited.chain(probed),
        )
    }

    #[cold]
    pub(super) fn fail(&mut self, mut failure: Failure) -> Error {
        if matches!(failure.cause, Cause::Aborted { .. }) {
            failure.call = Some(self.watched.tag);
        }
        let error = report::explain(failure, Some(&self.peer_table));
        self.abandon(error.clone());
        error
    }

    /// Ends the current call at once, takes its buffers back and poisons the rank.
    pub(crate) fn abandon(&mut self, error: Error) {
        self.abandon_probe();
        self.engine.abort(&mut self.transports);
        self.watch.activity().toggle();
        self.history.mark_last(Outcome::Failed);
        self.poison = Some(error);
    }

    /// Frees the transports of a rank that is in no call, for the group that follows it.
    pub(crate) fn retire(&mut self) {
        std::mem::take(&mut self.transports).abort(&[]);
        self.poison.get_or_insert(Error::system("this communicator has been shrunk"));
    }
}
