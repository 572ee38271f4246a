//! The side of the rendezvous that every rank but the first takes.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::edges::{Edges, GRACE, Io, Outcome, hash_name};
use crate::control::connections::{ConnectionId, End, News, Setback, Target};
use crate::control::failure::Cause;
use crate::control::interface::Identity;
use crate::control::message::{Intro, Join, Message, Purpose, Step};
use crate::control::net::reachable;
use crate::control::session::Refusal;
use crate::{Error, JobId, PeerTable};

/// How long a name may fail to resolve. Some clusters publish it only once the host is up.
const RESOLVE_TIME: Duration = Duration::from_secs(30);
/// How long a second rank 0 tries to tell the first.
const CLAIM_TIME: Duration = Duration::from_secs(2);

pub(super) struct Joiner {
    identity: Identity,
    /// Set if this is a rank 0 that cannot listen. It comes only to say that it exists.
    listen_error: Option<String>,
    deadline: Duration,
    last_error: String,
    /// Rank 0's name has had an address, so a failure to find one is a passing one.
    has_resolved: bool,
    place: Option<Place>,
    is_impatient: bool,
    peer_table: Option<Arc<PeerTable>>,
}

/// Where rank 0 has hung this rank in the tree.
#[derive(Clone, Copy)]
struct Place {
    job: JobId,
    edge: ConnectionId,
    /// `None` for rank 0.
    parent: Option<(u32, SocketAddr)>,
}

impl Joiner {
    pub(super) fn new<R: Copy>(
        io: &mut Io<'_, R>,
        edges: &mut Edges,
        identity: Identity,
        listen_error: Option<String>,
    ) -> Joiner {
        edges.dial(io, Target::Root, None);
        Joiner {
            deadline: if listen_error.is_some() { CLAIM_TIME } else { identity.timeout },
            identity,
            listen_error,
            last_error: "it has not answered".to_owned(),
            has_resolved: false,
            place: None,
            is_impatient: false,
            peer_table: None,
        }
    }

    pub(super) fn job(&self) -> Option<JobId> {
        self.place.map(|place| place.job)
    }

    pub(super) fn set_own_address(&mut self, addr: SocketAddr) {
        self.identity.info.addr = addr;
    }

    pub(super) fn poll_timeout(&self) -> Duration {
        self.deadline
    }

    pub(super) fn poll<R: Copy>(
        &mut self,
        io: &mut Io<'_, R>,
        edges: &mut Edges,
    ) -> Option<Outcome> {
        if let Some(peer_table) = self.peer_table.take() {
            return Some(Ok(peer_table));
        }
        let timeout = self.identity.timeout;
        match self.place {
            _ if io.now < self.deadline => {}
            Some(Place { edge, .. }) if !self.is_impatient => {
                self.is_impatient = true;
                self.deadline = io.now.saturating_add(GRACE);
                io.send(edge, Step::Impatient(timeout));
            }
            _ => {
                let reason = format!("no word from rank 0 in {timeout:?}: {}", self.last_error);
                self.fail(io, edges, Cause::Startup(reason));
            }
        }
        edges.failure().cloned().map(Err)
    }

    /// Fails for a reason that this rank has found itself.
    fn fail<R: Copy>(&self, io: &mut Io<'_, R>, edges: &mut Edges, cause: Cause) {
        edges.fail(io, self.listen_error.clone().map_or(cause, Cause::System));
    }

    /// Rank 0 has closed the connection after the handshake, without admitting this rank.
    pub(super) fn handle_hang_up<R: Copy>(&mut self, io: &mut Io<'_, R>, edges: &mut Edges) {
        if self.place.is_none() && edges.failure().is_none() {
            self.last_error = "it closed the connection".to_owned();
            edges.dial(io, Target::Root, None);
        }
    }

    pub(super) fn handle_news<R: Copy>(
        &mut self,
        io: &mut Io<'_, R>,
        edges: &mut Edges,
        id: ConnectionId,
        news: News,
    ) {
        let place = self.place.filter(|place| place.edge == id);
        match (news, place) {
            (News::Greeted, _) => io.connections.introduce(id, &self.intro(place)),
            // The line to rank 0 was kept in case the parent never answered.
            (News::Opened, Some(_)) => edges.close_unplaced(io),
            (News::Message(Message::Rendezvous(step)), _) if edges.failure().is_none() => {
                self.handle_step(io, edges, id, step);
            }
            (News::Setback(Setback::Other(_)), Some(_)) => {}
            (News::Setback(setback) | News::Ended(End::GivenUp(setback)), _) => {
                if let Some(cause) = self.judge(io.now, setback, place.and_then(|it| it.parent)) {
                    self.fail(io, edges, cause);
                }
            }
            _ => {}
        }
    }

    fn intro(&self, place: Option<Place>) -> Intro {
        let Identity { rank, size, info, settings, job_name, key_file, .. } = &self.identity;
        match place {
            Some(Place { job, .. }) => Intro::Member { job, rank: *rank, purpose: Purpose::Tree },
            None => Intro::Join(Box::new(Join {
                rank: *rank,
                size: *size,
                name: hash_name(job_name),
                key_user: key_file.map(|key_file| key_file.user),
                info: info.clone(),
                settings: settings.clone(),
            })),
        }
    }

    /// The failure that a failed dial to the parent, or else to rank 0, amounts to. Rank 0 may not
    /// be up yet, or may still be ending an earlier job at the same address.
    fn judge(
        &mut self,
        now: Duration,
        setback: Setback,
        parent: Option<(u32, SocketAddr)>,
    ) -> Option<Cause> {
        let Identity { rank, info, is_root_up, .. } = &self.identity;
        let reason = match (setback, parent) {
            (Setback::Shortage(error), _) => {
                format!("rank {rank} ({}) {}", info.host, Error::system("connect to a peer", error))
            }
            (setback, Some((parent, addr))) => format!(
                "rank {rank} cannot reach rank {parent} at {addr}: {setback}; if that rank is \
                 running, check RINGSPAN_IFNAME and RINGSPAN_PORTS"
            ),
            (Setback::Handshake(Refusal::Secret), _) => {
                return Some(Cause::Secret(format!(
                    "rank {rank} and the process at rank 0's address have no secret in common"
                )));
            }
            (Setback::Handshake(refusal), _) => {
                format!("rank {rank} refuses the process at rank 0's address: {refusal}")
            }
            (Setback::Refused(error), _) if *is_root_up || self.listen_error.is_some() => format!(
                "rank 0 has started without this rank {rank}, or has failed, or a firewall \
                 refuses its port: {error}"
            ),
            (Setback::Refused(error) | Setback::Other(error), _) => {
                self.has_resolved |= error.kind() != ErrorKind::NotFound;
                self.last_error = error.to_string();
                if self.has_resolved || now <= RESOLVE_TIME {
                    return None;
                }
                error.to_string()
            }
        };
        Some(Cause::Startup(reason))
    }

    fn handle_step<R: Copy>(
        &mut self,
        io: &mut Io<'_, R>,
        edges: &mut Edges,
        id: ConnectionId,
        step: Step,
    ) {
        let Identity { rank, size, timeout, .. } = self.identity;
        match (step, self.place) {
            (Step::Admit { job, parent }, None)
                if rank != 0 && parent.is_none_or(|(it, _)| it < size && it != rank) =>
            {
                let edge = match parent {
                    Some((parent, addr)) => {
                        edges.dial(io, Target::Parent(reachable(addr, io.root_ip)), Some(parent))
                    }
                    None => {
                        edges.adopt(id, 0);
                        id
                    }
                };
                self.place = Some(Place { job, edge, parent });
                self.last_error = "it admitted this rank, and then fell silent".to_owned();
                self.deadline = io.now.saturating_add(timeout);
                io.send(edge, Step::Attached(rank));
            }
            (step @ (Step::Attached(_) | Step::Impatient(_)), Some(place)) => {
                io.send(place.edge, step);
            }
            (Step::Gathering(quiet), Some(place)) => {
                self.is_impatient = false;
                self.deadline = io.now.saturating_add(timeout.saturating_sub(quiet));
                edges.send_down(io, &Step::Gathering(quiet), Some(place.edge));
            }
            (Step::PeerTable(peer_table), Some(place))
                if (peer_table.size(), peer_table.job) == (size, place.job)
                    && (0..).zip(&peer_table.peers).all(|(rank, info)| info.job_rank == rank) =>
            {
                // The child closes an edge, since the parent may not have written all of the peer table.
                io.connections.close(place.edge);
                edges.send_down(io, &Step::PeerTable(Arc::clone(&peer_table)), Some(place.edge));
                self.peer_table = Some(peer_table);
            }
            _ => {}
        }
    }
}
