//! How the ranks of a job find each other.
//!
//! 1. Each rank dials rank 0, again and again until it is there, and sends its peer info.
//! 2. Rank 0 hangs it in a tree, in order of arrival, and the rank moves to its parent. So rank 0
//!    holds few connections however large the job, and a failure reaches all who have come.
//! 3. When every rank has reported from its place, the peer table goes down the tree, which is then
//!    taken apart.
//!
//! Two jobs at one address must not mix. Ranks whose job names differ are turned away. If a rank
//! comes twice, or a second rank 0 finds the address taken and says so, nobody can tell which ranks
//! belong together, and the start-up fails for all of them.

mod edges;
mod joiner;
mod root;

use std::net::SocketAddr;
use std::time::Duration;

use edges::Edges;
pub(super) use edges::{Io, Outcome};
use joiner::Joiner;
use root::Root;

use super::connections::{ConnectionId, End, News, Visit};
use super::failure::{Cause, Departure};
use super::interface::Identity;
use super::message::{Intro, Message, Step};
use crate::JobId;

pub(super) struct Rendezvous {
    edges: Edges,
    side: Side,
}

enum Side {
    Root(Root),
    Joiner(Joiner),
}

impl Rendezvous {
    /// `listen_error` is set on a rank 0 that has found its address taken, or on another host.
    pub(super) fn new<R: Copy>(
        io: &mut Io<'_, R>,
        identity: Identity,
        listen_error: Option<String>,
    ) -> Rendezvous {
        let mut edges = Edges::default();
        let side = match identity.rank == 0 && listen_error.is_none() {
            true => Side::Root(Root::new(identity, io.connections.random())),
            false => Side::Joiner(Joiner::new(io, &mut edges, identity, listen_error)),
        };
        Rendezvous { edges, side }
    }

    /// The job's name on the wire, which a joiner learns when it is admitted.
    pub(super) fn job(&self) -> Option<JobId> {
        match &self.side {
            Side::Root(root) => Some(root.job()),
            Side::Joiner(joiner) => joiner.job(),
        }
    }

    pub(super) fn set_own_address(&mut self, addr: SocketAddr) {
        match &mut self.side {
            Side::Root(root) => root.set_own_address(addr),
            Side::Joiner(joiner) => joiner.set_own_address(addr),
        }
    }

    /// Whether some rank is about to close its connection to this one, and move to its parent.
    pub(super) fn has_passers_by(&self) -> bool {
        matches!(self.side, Side::Root(_)) && self.edges.has_unplaced()
    }

    pub(super) fn poll_timeout(&self) -> Duration {
        match &self.side {
            Side::Root(root) => root.poll_timeout(),
            Side::Joiner(joiner) => joiner.poll_timeout(),
        }
    }

    /// Does what is due, and gives the outcome once there is one.
    pub(super) fn poll<R: Copy>(&mut self, io: &mut Io<'_, R>) -> Option<Outcome> {
        match &mut self.side {
            Side::Root(root) => root.poll(io, &mut self.edges),
            Side::Joiner(joiner) => joiner.poll(io, &mut self.edges),
        }
    }

    pub(super) fn fail<R: Copy>(&mut self, io: &mut Io<'_, R>, cause: Cause) {
        self.edges.fail(io, cause);
    }

    pub(super) fn handle_visit<R: Copy>(
        &mut self,
        io: &mut Io<'_, R>,
        id: ConnectionId,
        visit: Visit,
    ) {
        match (&mut self.side, visit) {
            (_, Visit::Intro(Intro::Member { rank, .. })) => {
                self.edges.admit(io, id, Some(rank));
            }
            (Side::Root(root), visit) => root.handle_visit(io, &mut self.edges, id, visit),
            (Side::Joiner(_), _) => io.connections.close(id),
        }
    }

    pub(super) fn handle_news<R: Copy>(
        &mut self,
        io: &mut Io<'_, R>,
        id: ConnectionId,
        news: News,
    ) {
        let edges = &mut self.edges;
        match (&mut self.side, news) {
            (_, News::Message(Message::Rendezvous(Step::Failed(cause)))) => edges.fail(io, cause),
            (side, News::Ended(end @ (End::Closed | End::Broken(_)))) => {
                match (edges.remove(id), side) {
                    (Some(rank), _) => {
                        let how = match end {
                            End::Broken(error) if error.kind() == std::io::ErrorKind::TimedOut => {
                                Departure::Unreachable(error.to_string())
                            }
                            _ => Departure::Died,
                        };
                        edges.fail(io, Cause::Lost { rank, how });
                    }
                    (None, Side::Joiner(joiner)) => joiner.handle_hang_up(io, edges),
                    (None, Side::Root(_)) => {}
                }
            }
            (Side::Root(root), News::Message(Message::Rendezvous(step))) => {
                root.handle_step(io, edges, step);
            }
            (Side::Root(_), _) => {}
            (Side::Joiner(joiner), news) => joiner.handle_news(io, edges, id, news),
        }
    }
}
