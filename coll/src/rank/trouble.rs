//! What a rank does when a call stalls or fails: it gives its `Watch` the evidence, and ends the call
//! on that one's verdict.

use std::time::Duration;

use ringspan_proto::control::{Abort, Cause, Event, Failure};
use ringspan_proto::tree::{self, Breach};
use ringspan_proto::{Mailbox, Mesh, Route};

use super::Rank;
use crate::engine::{Engine, Executor, Fault};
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

    /// Whether all that this rank has sent would survive its end.
    pub(crate) fn poll_drained(&mut self) -> bool {
        self.mesh.poll_drained(|peer| peer >= self.seat.size || self.watch.gone.contains_key(&peer))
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
