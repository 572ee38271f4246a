//! Rank 0's side of the rendezvous: admits the ranks, and decides whether the job starts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::edges::{Edges, GRACE, Io, Outcome, hash_name};
use crate::control::connections::{ConnectionId, Visit, longest_pause};
use crate::control::failure::Cause;
use crate::control::interface::Identity;
use crate::control::message::{Intro, Join, Step};
use crate::control::session::{Refusal, frame};
use crate::limits::control::PEER_INFO_BYTES;
use crate::{JobId, PeerInfo, PeerTable};

const FAN_OUT: usize = 4;
const MISSING_LISTED: usize = 64;
/// How long a start-up settles, beyond the pause of a rank that is dialling already.
const SETTLE_TIME: Duration = Duration::from_millis(400);

pub(super) struct Root {
    identity: Identity,
    job: JobId,
    peers: Vec<Option<PeerInfo>>,
    /// Ranks in order of arrival.
    order: Vec<u32>,
    attached: BTreeSet<u32>,
    /// Missing ranks for which a process of this user has come with another key, and that process.
    refused: BTreeMap<u32, String>,
    has_warned: bool,
    /// When the last rank came or attached. Refused ones count only for `last_refusal`.
    last_progress: Duration,
    last_refusal: Duration,
    /// How many processes have come, and how many would have if all that may come had.
    joins: u32,
    expected_joins: u32,
    /// When the start-up was first seen to have failed.
    failed_at: Option<Duration>,
}

fn describe(info: &PeerInfo) -> String {
    format!("{:.64}, pid {}", info.host.escape_debug().to_string(), info.pid)
}

impl Root {
    pub(super) fn new(identity: Identity, job: JobId) -> Root {
        let mut peers = vec![None; identity.size as usize];
        peers[0] = Some(identity.info.clone());
        Root {
            expected_joins: identity.size - 1,
            identity,
            job,
            peers,
            order: vec![0],
            attached: BTreeSet::from([0]),
            refused: BTreeMap::new(),
            has_warned: false,
            last_progress: Duration::ZERO,
            last_refusal: Duration::ZERO,
            joins: 0,
            failed_at: None,
        }
    }

    pub(super) fn job(&self) -> JobId {
        self.job
    }

    pub(super) fn set_own_address(&mut self, addr: SocketAddr) {
        self.peers[0].iter_mut().for_each(|info| info.addr = addr);
    }

    fn is_complete(&self) -> bool {
        self.attached.len() == self.peers.len()
    }

    /// Whether the only ranks that are missing have come, but with another key.
    fn lacks_only_refused(&self) -> bool {
        !self.refused.is_empty() && self.attached.len() + self.refused.len() == self.peers.len()
    }

    /// When the start-up ends, one way or another, unless something happens first.
    pub(super) fn poll_timeout(&self) -> Duration {
        let Identity { settles, size, timeout, key_file, .. } = self.identity;
        let (since, wait) = match (self.failed_at, key_file) {
            (Some(at), _) if self.joins < self.expected_joins => {
                (at.max(self.last_progress), GRACE)
            }
            (Some(at), _) => (at, Duration::ZERO),
            _ if self.is_complete() && settles => {
                (self.last_progress, SETTLE_TIME + longest_pause(size))
            }
            _ if self.is_complete() => (self.last_progress, Duration::ZERO),
            (_, Some(key_file)) if self.lacks_only_refused() => {
                (self.last_refusal, key_file.patience.min(timeout))
            }
            _ => (self.last_progress, timeout),
        };
        since.saturating_add(wait)
    }

    pub(super) fn poll<R: Copy>(
        &mut self,
        io: &mut Io<'_, R>,
        edges: &mut Edges,
    ) -> Option<Outcome> {
        if edges.failure().is_some() {
            self.failed_at.get_or_insert(io.now);
        }
        if io.now < self.poll_timeout() {
            return None;
        }
        // This comes first, so that no rank can be at its next start-up while this one listens.
        io.connections.end_rendezvous();
        if !self.is_complete() {
            edges.fail(io, self.explain_absence());
        }
        if let Some(cause) = edges.failure() {
            return Some(Err(cause.clone()));
        }
        let peers = (0..).zip(self.peers.drain(..).flatten());
        let peers = peers.map(|(job_rank, info)| PeerInfo { job_rank, ..info }).collect();
        let peer_table = Arc::new(PeerTable { job: self.job, peers });
        edges.send_down(io, &Step::PeerTable(Arc::clone(&peer_table)), None);
        Some(Ok(peer_table))
    }

    fn explain_absence(&self) -> Cause {
        if let Some((rank, process)) = self.refused.first_key_value() {
            let own = describe(&self.identity.info);
            return Cause::Secret(format!(
                "rank {rank} ({process}) and rank 0 ({own}) have no secret in common"
            ));
        }
        let missing = || (1..self.identity.size).filter(|rank| !self.attached.contains(rank));
        let count = missing().fold(0, |count, _| count + 1);
        Cause::Missing { ranks: missing().take(MISSING_LISTED).collect(), count }
    }

    pub(super) fn handle_visit<R: Copy>(
        &mut self,
        io: &mut Io<'_, R>,
        edges: &mut Edges,
        id: ConnectionId,
        visit: Visit,
    ) {
        match visit {
            Visit::Intro(Intro::Join(join)) if self.is_of_another_job(&join) => {
                io.connections.admit(id, io.role);
                let own = describe(&self.identity.info);
                let reason = format!(
                    "a job of another name ({own}) is starting at this address; if that is this \
                     job, give all its ranks one RINGSPAN_JOB_NAME"
                );
                io.send(id, Step::Failed(Cause::Startup(reason)));
                io.connections.close(id);
            }
            Visit::Intro(Intro::Join(join)) => self.handle_join(io, edges, id, *join),
            Visit::Unproven(Intro::Join(join)) => self.handle_unproven(io.now, &join),
            Visit::Refused(refusal @ Refusal::Version { is_member: true, .. }) => {
                edges.fail(io, Cause::Startup(format!("rank 0 refuses a joining rank: {refusal}")));
            }
            Visit::Refused(refusal @ Refusal::Version { .. }) => self.warn("a process", &refusal),
            _ => {}
        }
    }

    fn is_of_another_job(&self, join: &Join) -> bool {
        hash_name(&self.identity.job_name) != join.name
    }

    fn warn(&mut self, who: &str, refusal: &Refusal) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("rank 0 refuses {who}: {refusal}");
        }
    }

    /// Nothing that such a process says can be trusted. If it is honest, though, it is one of this
    /// job's ranks on a host with another key file, and no better one will come.
    fn handle_unproven(&mut self, now: Duration, join: &Join) {
        self.warn(&format!("rank {} ({})", join.rank, describe(&join.info)), &Refusal::Secret);
        let user = self.identity.key_file.map(|key_file| key_file.user);
        if user.is_some()
            && (join.key_user, join.size) == (user, self.identity.size)
            && !self.is_of_another_job(join)
            && self.peers.get(join.rank as usize).is_some_and(Option::is_none)
            && self.refused.insert(join.rank, describe(&join.info)).is_none()
        {
            self.last_refusal = now;
        }
    }

    fn handle_join<R: Copy>(
        &mut self,
        io: &mut Io<'_, R>,
        edges: &mut Edges,
        id: ConnectionId,
        join: Join,
    ) {
        edges.admit(io, id, None);
        self.joins = self.joins.saturating_add(1);
        self.last_progress = io.now;
        let first = self.peers.get(join.rank as usize).and_then(Option::as_ref);
        if first.is_some() || join.size != self.identity.size {
            // There may be a whole second job to tell.
            let second_job = join.size.min(crate::limits::MAX_RANKS);
            self.expected_joins = self.expected_joins.max(self.identity.size - 1 + second_job);
        }
        if let Some(reason) = self.objection(&join) {
            edges.fail(io, Cause::Startup(reason));
        }
        if edges.failure().is_some() {
            return;
        }
        let parent = self.order[(self.order.len() - 1) / FAN_OUT];
        let parent_info = self.peers[parent as usize].as_ref().filter(|_| parent != 0);
        let parent = parent_info.map(|info| (parent, info.addr));
        if parent.is_none() {
            edges.adopt(id, join.rank);
        }
        self.peers[join.rank as usize] = Some(join.info);
        self.order.push(join.rank);
        self.refused.remove(&join.rank);
        io.send(id, Step::Admit { job: self.job, parent });
    }

    fn objection(&self, join: &Join) -> Option<String> {
        let (own, Join { rank, size, info, settings, .. }) = (&self.identity, join);
        let differ = |what: &str, theirs: &dyn Display, ours: &dyn Display| {
            let (them, us) = (describe(info), describe(&own.info));
            format!(
                "ranks disagree on {what}: rank {rank} ({them}) has {theirs}, rank 0 ({us}) has {ours}"
            )
        };
        let setting = own.settings.iter().zip(settings).find(|(ours, theirs)| ours != theirs);
        Some(match (self.peers.get(*rank as usize), setting) {
            (Some(Some(first)), _) => format!(
                "two processes claim to be rank {rank}: ({}) and ({}); if two jobs are starting, \
                 give each its own address or RINGSPAN_JOB_NAME",
                describe(first),
                describe(info)
            ),
            _ if *size != own.size => differ("the size of the group", size, &own.size),
            _ if settings.len() != own.settings.len() || frame(info).len() > PEER_INFO_BYTES => {
                format!("rank {rank} has described itself in a way that is not valid")
            }
            (None, _) => format!("rank {rank} is out of range in a group of {size}"),
            (_, Some(((name, ours), (_, theirs)))) => differ(name, theirs, ours),
            _ => return None,
        })
    }

    pub(super) fn handle_step<R: Copy>(
        &mut self,
        io: &mut Io<'_, R>,
        edges: &mut Edges,
        step: Step,
    ) {
        match step {
            Step::Attached(rank) => {
                let has_joined = self.peers.get(rank as usize).is_some_and(Option::is_some);
                if has_joined && self.attached.insert(rank) {
                    self.last_progress = io.now;
                }
            }
            Step::Impatient(timeout) => match io.now.saturating_sub(self.last_progress) {
                _ if self.is_complete() => {
                    edges.send_down(io, &Step::Gathering(Duration::ZERO), None)
                }
                quiet if quiet < timeout => edges.send_down(io, &Step::Gathering(quiet), None),
                _ => {
                    self.expected_joins = 0;
                    edges.fail(io, self.explain_absence());
                }
            },
            _ => {}
        }
    }
}
