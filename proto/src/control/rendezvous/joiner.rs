//! The side of the rendezvous that every rank but the first takes.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use super::edges::{Edges, GRACE, join, send};
use super::trial::Relative;
use super::{Outcome, Rendezvous};
use crate::control::connections::{Connections, End, Input, Update};
use crate::control::dial::DialError;
use crate::control::failure::Cause;
use crate::control::interface::{ConnectionId, Identity};
use crate::control::message::{Message, Step};
use crate::control::route::Route;
use crate::control::session::Refusal;
use crate::{Error, JobId, PeerInfo, PeerTable};

/// How long a name may fail to resolve. Some clusters publish it only once the host is up.
const RESOLVE_TIME: Duration = Duration::from_secs(30);
/// How long a second rank 0 tries to tell the first.
const CLAIM_TIME: Duration = Duration::from_secs(2);

pub(in crate::control) struct Joiner {
    identity: Identity,
    edges: Edges,
    /// Set if this is a rank 0 that cannot listen. It comes only to say that it exists.
    listen_error: Option<String>,
    deadline: Duration,
    last_error: String,
    /// Rank 0's host name has resolved before, so a failure to resolve it now is transient.
    has_resolved: bool,
    place: Option<Place>,
    /// It has sent `TimedOut` up the tree, and waits for the answer.
    has_timed_out: bool,
    peer_table: Option<Arc<PeerTable>>,
}

/// Where rank 0 has placed this rank in the tree.
#[derive(Clone, Copy)]
struct Place {
    job: JobId,
    edge: ConnectionId,
    /// How the parent is to dial this rank back, unless both are on loopback.
    dial_back: Option<Route>,
}

impl Joiner {
    /// `listen_error` is set on a rank 0 that has found its address taken.
    pub(in crate::control) fn new(
        io: &mut Connections,
        identity: Identity,
        listen_error: Option<String>,
    ) -> Joiner {
        let mut edges = Edges::new(&identity);
        edges.dial_root(io);
        Joiner {
            deadline: if listen_error.is_some() { CLAIM_TIME } else { identity.timeout },
            identity,
            edges,
            listen_error,
            last_error: "it has not answered".to_owned(),
            has_resolved: false,
            place: None,
            has_timed_out: false,
            peer_table: None,
        }
    }

    /// Fails for a reason that this rank has found itself.
    fn give_up(&mut self, io: &mut Connections, cause: Cause) {
        self.edges.fail(io, self.listen_error.clone().map_or(cause, Cause::System));
    }

    /// Fails the start-up if a failed dial to rank 0 is not worth retrying. Rank 0 may not be up yet,
    /// or may still be ending an earlier job at the same address.
    fn dial_failed(&mut self, io: &mut Connections, error: DialError) {
        let Identity { rank, is_root_up, .. } = &self.identity;
        let reason = match error {
            DialError::Shortage(error) => {
                let cause = self.edges.complain(&Error::system("connect to a peer", error));
                return self.give_up(io, cause);
            }
            DialError::Handshake(Refusal::Secret) => {
                let pair = format!("rank {rank} and the process at rank 0's address");
                return self.give_up(io, Cause::Secret(pair + " have no secret in common"));
            }
            DialError::Handshake(refusal) => {
                format!("rank {rank} refuses the process at rank 0's address: {refusal}")
            }
            DialError::Refused(error) if *is_root_up || self.listen_error.is_some() => {
                format!(
                    "rank 0 has started without this rank {rank}, or has failed, or a firewall \
                     refuses its port, which RINGSPAN_PORTS can move: {error}"
                )
            }
            DialError::Refused(error) | DialError::Other(error) => {
                self.has_resolved |= error.kind() != ErrorKind::NotFound;
                self.last_error = error.to_string();
                if self.has_resolved || io.now() <= RESOLVE_TIME {
                    return;
                }
                error.to_string()
            }
        };
        self.give_up(io, Cause::Startup(reason));
    }

    fn handle_step(&mut self, io: &mut Connections, id: ConnectionId, step: Step) {
        let Identity { rank, size, timeout, .. } = self.identity;
        match (step, self.place) {
            (Step::Admit { job, own, parent, previous }, None)
                if rank != 0 && parent.rank < size && parent.rank != rank =>
            {
                self.edges.set_job(job);
                let is_local = own.addr.ip().is_loopback() && parent.addr.ip().is_loopback();
                let needs_dial = parent.rank != 0 || !is_local;
                let dial = needs_dial.then(|| self.edges.dial(io, parent, Relative::Parent, id));
                if !is_local && previous.rank != parent.rank {
                    self.edges.dial(io, previous, Relative::Previous, id);
                }
                // With rank 0 as the parent, the connection that this rank joined on is the edge.
                let edge = dial.filter(|_| parent.rank != 0).unwrap_or(id);
                self.edges.adopt(edge, parent.rank);
                self.place = Some(Place { job, edge, dial_back: (!is_local).then_some(own) });
                self.last_error = "it admitted this rank, and then fell silent".to_owned();
                self.deadline = io.now().saturating_add(timeout);
                if is_local {
                    send(io, edge, Step::Attached(rank));
                }
            }
            (step @ (Step::Attached(_) | Step::TimedOut(_)), Some(place)) => {
                send(io, place.edge, step);
            }
            (Step::Progress(quiet), Some(place)) => {
                self.has_timed_out = false;
                self.deadline = io.now().saturating_add(timeout.saturating_sub(quiet));
                self.edges.send_down(io, &Step::Progress(quiet), Some(place.edge));
            }
            (Step::PeerTable(peer_table), Some(place))
                if (peer_table.size(), peer_table.job) == (size, place.job)
                    && (0..).zip(&peer_table.peers).all(|(rank, info)| info.job_rank == rank) =>
            {
                // It is the child that closes an edge. A parent that did so could cut off the part
                // of the peer table that it has yet to write.
                io.close(place.edge);
                let step = Step::PeerTable(Arc::clone(&peer_table));
                self.edges.send_down(io, &step, Some(place.edge));
                self.peer_table = Some(peer_table);
            }
            _ => {}
        }
    }
}

impl Rendezvous for Joiner {
    fn job(&self) -> Option<JobId> {
        self.place.map(|place| place.job)
    }

    fn own_info(&mut self) -> Option<&mut PeerInfo> {
        Some(&mut self.identity.info)
    }

    fn has_transient_connections(&self) -> bool {
        false
    }

    fn poll_timeout(&self) -> Duration {
        self.deadline
    }

    fn poll(&mut self, io: &mut Connections) -> Option<Outcome> {
        if let Some(peer_table) = self.peer_table.take() {
            return Some(Ok(peer_table));
        }
        let timeout = self.identity.timeout;
        if io.now() >= self.deadline
            && let Some(cause) = self.edges.failing_trial()
        {
            self.edges.fail(io, cause);
        }
        match self.place {
            _ if io.now() < self.deadline => {}
            Some(Place { edge, .. }) if !self.has_timed_out => {
                self.has_timed_out = true;
                self.deadline = io.now().saturating_add(GRACE);
                send(io, edge, Step::TimedOut(timeout));
            }
            _ => {
                let mut reason = format!("no word from rank 0 in {timeout:?}: {}", self.last_error);
                if self.place.is_none() {
                    reason += "; if it is running, see that it listens at that address, and that no \
                               firewall blocks the port (RINGSPAN_ADDR, RINGSPAN_PORTS)";
                }
                self.give_up(io, Cause::Startup(reason));
            }
        }
        self.edges.failure().cloned().map(Err)
    }

    fn fail(&mut self, io: &mut Connections, cause: Cause) {
        self.edges.fail(io, cause);
    }

    fn handle(&mut self, io: &mut Connections, input: Input) {
        let id = input.id;
        let Some(update) = self.edges.filter(io, input) else { return };
        let has_failed = self.edges.failure().is_some();
        let is_joining = self.place.is_none() && !has_failed;
        match (update, self.place) {
            // Only rank 0 admits new ranks.
            (Update::Intro(_), _) => io.close(id),
            (Update::Greeted, _) => join(io, id, &self.identity, None),
            (Update::Opened, Some(Place { edge, dial_back, .. }))
                if !self.edges.is_dialling_earlier_ranks() =>
            {
                // The connection to rank 0 was kept as the witness of those dials.
                self.edges.close_unplaced(io);
                dial_back.into_iter().for_each(|own| send(io, edge, Step::DialBack(own)));
            }
            // Rank 0 has closed the connection after the handshake, without admitting this rank.
            (Update::Ended(End::Closed | End::Broken(_)), _) if is_joining => {
                self.last_error = "it closed the connection".to_owned();
                self.edges.dial_root(io);
            }
            (Update::Message(Message::Rendezvous(step)), _) if !has_failed => {
                self.handle_step(io, id, step);
            }
            (Update::Retry(error) | Update::Ended(End::GivenUp(error)), _) => {
                self.dial_failed(io, error);
            }
            _ => {}
        }
    }
}
