//! What a rank does when a call stalls or fails: it gives its `Watch` the evidence, and ends the call
//! on that one's verdict.

use std::time::Duration;

use ringspan_proto::control::{Abort, Cause, Event, Failure};
use ringspan_proto::tree::{self, Breach};
use ringspan_proto::{Digest, Mailbox, Mesh, Route, Tag};

use super::Rank;
use crate::engine::{Blocked, Engine, Executor, Fault};
use crate::request::Purpose;
use crate::watch::Awaited;
use crate::{Error, Outcome, Result, report};

/// How long a failing rank lets messages of its earlier calls leave, which peers may still need.
pub(crate) const DRAIN_TIME: Duration = Duration::from_millis(100);
/// A stalled rank names its own dead port well before its peers' retries run out and name theirs.
const PORT_CHECK_TIME: Duration = Duration::from_millis(100);

impl<E: Executor> Rank<E> {
    #[cold]
    pub(super) fn handle_fault(&mut self, fault: &Fault) {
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

    /// Fails the group for what this rank lacks in a split, which ends the next collective.
    pub(crate) fn fail_split(&mut self, reason: String) {
        let cause = Cause::Link { rank: self.seat.rank, peer: None, reason };
        let digest = Digest { purpose: Purpose::Split as u8, ..Digest::default() };
        let call = Some(Tag { seq: self.next_collective(), digest });
        self.watch.convict(Failure { call, ..self.watched.failure(cause) });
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
            Event::Relay(peer, relay) => {
                if let Err(error) = self.mesh.handle_relay(peer, relay) {
                    self.fault = Some(Fault::new(Some(peer), None, error));
                }
            }
            Event::Linked => self.watch.is_linked = true,
            Event::Suspect(suspect) => self.watch.handle_suspect(suspect),
            Event::Leaving(peer, how, last_send) => self.watch.handle_leaving(peer, how, last_send),
            Event::Back(peer) => self.watch.handle_return(peer),
            Event::Gone(peer, how) => self.watch.handle_departure(peer, how),
            Event::Rejected(failure) => {
                self.watch.handle_rejection(failure, self.watched.collective_seq)
            }
            Event::Failed(failure) => self.watch.handle_verdict(failure),
            Event::Fault(error) => self.handle_local_error(error),
            Event::Note { .. } | Event::Started { .. } | Event::Stream(..) | Event::Shrunk(_) => {}
        }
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
        let needs_tree = || self.engine.awaited().any(|it| tree::index(it.peer).is_some());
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
            |(peer, _): &(u32, _)| *peer < self.seat.size && self.watch.may_receive(*peer);
        if self.watch.is_stuck(now)
            && let Some((peer, error)) = { self.mesh.broken().find(is_live) }
        {
            let fault = Fault::new(Some(peer), None, error.clone());
            self.watch.handle_fault(&self.watched, &fault);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, mut failure: Failure) -> Error {
        if matches!(failure.cause, Cause::Aborted { .. }) {
            failure.call = Some(self.watched.tag);
        }
        let error = report::explain(failure, Some(&self.roster));
        self.abandon(error.clone());
        error
    }

    /// Ends the current call at once, takes its buffers back and poisons the rank.
    pub(crate) fn abandon(&mut self, error: Error) {
        self.engine.abort(&mut self.mesh);
        self.engine.finish();
        self.watch.activity.toggle();
        self.history.mark_last(Outcome::Failed);
        self.poison = Some(error);
    }

    /// Frees the links of a rank that is in no call, for the group that follows it.
    pub(crate) fn retire(&mut self) -> Option<Mailbox> {
        self.mesh.abort(&[]);
        self.poison.get_or_insert(Error::system("this communicator has been shrunk"));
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
    engine.awaited().map(move |Blocked { peer, channel, is_send }| match tree::index(peer) {
        None => Awaited { peer, is_send, reports_close: mesh.reports_close(channel), tree: None },
        // Each leader asks after the next, so that together they ask after all.
        Some(index) => Awaited {
            peer: engine.topology().next_leader(rank),
            is_send,
            reports_close: channel.route() != Route::Switch,
            tree: trees.get(index as usize).map(String::as_str),
        },
    })
}
