//! The control plane's state, and the routing of commands and messages.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::Stall::{Late, Silent};
use super::connection::Connection;
use super::election::Plan;
use super::inquiry::Inquiry;
use super::message::{Message, Purpose};
use super::rendezvous::Rendezvous;
use super::session::{Key, key};
use super::shrink::Shrink;
use super::{Action, Activity, Cause, Command, ConnectionId, Departure, Event, Failure, Identity};
use crate::limits::control::{CARD_BYTES, FRAME_BYTES};
use crate::{Error, JobId, Roster, precedes};

/// One rank's control plane. Times are measured from any fixed origin.
pub struct Control {
    pub(super) identity: Identity,
    pub(super) key: Key,
    pub(super) max_frame_bytes: usize,
    entropy: [u8; 32],
    pub(super) activity: Activity,
    pub(super) now: Duration,
    pub(super) job: Option<JobId>,
    pub(super) roster: Option<Arc<Roster>>,
    /// Rank 0's address as this rank reaches it.
    pub(super) root_ip: IpAddr,
    pub(super) connections: BTreeMap<ConnectionId, Connection>,
    pub(super) next_id: ConnectionId,
    /// Accepted connections with their deadlines, oldest first.
    pub(super) strangers: VecDeque<(Duration, ConnectionId)>,
    /// The one connection on which each peer is sent its messages, so that they stay in order.
    pub(super) routes: BTreeMap<u32, ConnectionId>,
    gone: BTreeSet<u32>,
    pub(super) rendezvous: Option<Rendezvous>,
    pub(super) inquiry: Inquiry,
    pub(super) failure: Option<Failure>,
    /// The failure of a call that faster ranks have made, if it has overtaken the roster.
    pub(super) early_failure: Option<Failure>,
    last_rejected: Option<u64>,
    pub(super) shrink: Shrink,
    /// The groups that this rank has been in, each with the plan that ended it.
    pub(super) former: VecDeque<(JobId, Arc<Plan>)>,
    pub(super) actions: VecDeque<Action>,
    pub(super) events: VecDeque<Event>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Stranger,
    /// Between rank 0 and a rank that is joining, at either end.
    Joining,
    Member(u32, Purpose),
    /// To a member of a group that has since shrunk.
    Former,
}

impl Control {
    /// A control plane that starts with the rendezvous. `entropy` must be secret and fresh.
    pub fn new(identity: Identity, entropy: [u8; 32]) -> Control {
        let mut control = Control::idle(identity, entropy);
        control.begin_rendezvous();
        control
    }

    /// A control plane whose group is known already, for simulations too large to meet.
    pub fn with_roster(identity: Identity, entropy: [u8; 32], roster: Arc<Roster>) -> Control {
        let mut control = Control::idle(identity, entropy);
        control.events.push_back(Event::Started(Arc::clone(&roster)));
        (control.job, control.roster) = (Some(roster.job), Some(roster));
        control
    }

    fn idle(identity: Identity, entropy: [u8; 32]) -> Control {
        Control {
            key: key(&identity.secret),
            max_frame_bytes: FRAME_BYTES + CARD_BYTES * identity.size as usize,
            shrink: Shrink::new(identity.rank, identity.size),
            former: VecDeque::new(),
            identity,
            entropy,
            activity: Activity::default(),
            now: Duration::ZERO,
            job: None,
            roster: None,
            root_ip: Ipv4Addr::LOCALHOST.into(),
            connections: BTreeMap::new(),
            next_id: 0,
            strangers: VecDeque::new(),
            routes: BTreeMap::new(),
            gone: BTreeSet::new(),
            rendezvous: None,
            inquiry: Inquiry::default(),
            failure: None,
            early_failure: None,
            last_rejected: None,
            actions: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    /// Becomes a rank of a group that has shrunk, and forgets all about the one before.
    pub(super) fn enter(&mut self, rank: u32, roster: Arc<Roster>) {
        let size = roster.size();
        (self.identity.rank, self.identity.size) = (rank, size);
        (self.job, self.roster) = (Some(roster.job), Some(roster));
        (self.routes, self.gone, self.inquiry, self.failure, self.last_rejected) =
            Default::default();
        self.activity.set_last_call(0);
        self.shrink = Shrink::new(rank, size);
        self.shrink.election.set_time(self.now);
    }

    /// The counter that the rank must keep up to date.
    pub fn activity(&self) -> Activity {
        self.activity.clone()
    }

    /// Says where this rank listens and how it reaches rank 0. Rank 0 must be told before it accepts
    /// a connection, and any other rank before it reads from one.
    pub fn set_addresses(&mut self, own: SocketAddr, root: IpAddr) {
        (self.identity.card.addr, self.root_ip) = (own, root);
    }

    /// Whether the driver should accept connections yet. Until then they wait in the backlog.
    pub fn accepts(&self) -> bool {
        self.job.is_some()
    }

    /// The members to which this rank has a connection.
    pub fn peers(&self) -> impl Iterator<Item = u32> {
        self.routes.keys().copied()
    }

    /// The next thing for the driver to do. These come before any event is delivered.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The next event for the rank.
    pub fn poll_event(&mut self) -> Option<Event> {
        if self.rendezvous.is_some() { None } else { self.events.pop_front() }
    }

    /// When [`Control::handle_time`] is next due.
    pub fn poll_timeout(&self) -> Option<Duration> {
        let rendezvous = self.rendezvous.as_ref().map(Rendezvous::next_timeout);
        let stranger = self.strangers.front().map(|(deadline, _)| *deadline);
        [rendezvous, stranger, self.inquiry.next_timeout(), self.shrink.timeout]
            .into_iter()
            .flatten()
            .min()
    }

    /// Sets the clock, which the driver does before it hands over anything else.
    pub fn handle_time(&mut self, now: Duration) {
        self.now = now;
        self.shrink.election.set_time(now);
        self.expire_strangers();
        self.rendezvous_time();
        self.inquiry_time();
        self.run_election();
    }

    /// Takes a request from the rank.
    pub fn handle_command(&mut self, command: Command) {
        match command {
            Command::Note { peer, lane, note } => self.tell(peer, &Message::Note(lane, note)),
            Command::Stream { peer, lane } => _ = self.dial_member(peer, Purpose::Stream(lane)),
            Command::Inquire(wait) => self.inquire(wait),
            Command::Expire(after) => self.expire(after, true),
            Command::Reject(failure) => self.reject(failure),
            Command::Fail(failure) => self.fail(failure),
            Command::Shrink(volunteer) => self.volunteer(volunteer),
            Command::Leave(how) => self.flood(&Message::Bye(how)),
        }
    }

    pub(super) fn depart(&mut self, peer: u32, how: Departure) {
        let hearsay = &mut self.shrink.election.hearsay;
        match how {
            // A poll will tell whether it has died.
            Departure::Reset => {}
            Departure::Unreachable(_) => _ = hearsay.unreachable.insert(peer),
            _ => _ = hearsay.exited.insert(peer),
        }
        if self.gone.insert(peer) {
            self.events.push_back(Event::Gone(peer, how));
        }
        self.run_election();
    }

    /// Fails the start-up, or else the rank's current or next call, for a reason on this host.
    pub(super) fn fail_locally(&mut self, error: Error) {
        let Identity { rank, card, .. } = &self.identity;
        match self.rendezvous {
            Some(_) => self.fail_startup(format!("rank {rank} ({}) {error}", card.host)),
            None if self.failure.is_none() => self.events.push_back(Event::Fault(error)),
            None => {}
        }
    }

    pub(super) fn random(&mut self) -> [u8; 16] {
        let output = Sha256::new().chain_update([0]).chain_update(self.entropy).finalize();
        self.entropy = Sha256::new().chain_update([1]).chain_update(self.entropy).finalize().into();
        bytemuck::pod_read_unaligned(&output[..16])
    }

    /// The connection for a peer's messages, which is dialled if there is none.
    pub(super) fn route(&mut self, peer: u32) -> Option<ConnectionId> {
        let id = self.routes.get(&peer).copied();
        let id = id.or_else(|| self.dial_member(peer, Purpose::Control))?;
        Some(*self.routes.entry(peer).or_insert(id))
    }

    pub(super) fn tell(&mut self, peer: u32, message: &Message) {
        if let Some(id) = self.route(peer) {
            self.send(id, message);
        }
    }

    pub(super) fn connections_where(&self, test: impl Fn(Role) -> bool) -> Vec<ConnectionId> {
        self.connections.iter().filter(|(_, it)| test(it.role)).map(|(id, _)| *id).collect()
    }

    pub(super) fn flood(&mut self, message: &Message) {
        let carries = |role| match role {
            Role::Member(_, purpose) => !matches!(purpose, Purpose::Stream(_)),
            role => role == Role::Joining,
        };
        for id in self.connections_where(carries) {
            self.send(id, message);
        }
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        if self.failure.is_none() {
            self.flood(&Message::Failed(failure.clone()));
            let is_starting = matches!(self.events.front(), Some(Event::Started(_)));
            let place = usize::from(is_starting && failure.call.is_some());
            self.events.insert(place, Event::Failed(failure.clone()));
            if let Cause::Timeout { rank, state: Late | Silent, .. } = failure.cause {
                self.shrink.election.overdue = Some(rank);
            }
            self.failure = Some(failure);
            self.rendezvous_failed();
        }
    }

    /// Rejections come in order, since no rank gets past a collective that another has refused
    /// without refusing it too. So remembering the last one is enough to end the flood.
    fn reject(&mut self, failure: Failure) {
        if self.last_rejected.is_none_or(|last| precedes(last, failure.from_seq)) {
            self.last_rejected = Some(failure.from_seq);
            self.flood(&Message::Rejected(failure.clone()));
            self.events.push_back(Event::Rejected(failure));
        }
    }

    pub(super) fn handle_message(&mut self, id: ConnectionId, role: Role, message: Message) {
        match (message, role) {
            (Message::Decided(_), Role::Former) => self.close(id),
            (_, Role::Former) => {}
            (Message::Failed(failure), _) if failure.call.is_some() && self.roster.is_none() => {
                self.early_failure.get_or_insert(failure);
            }
            (Message::Failed(failure), _) => self.fail(failure),
            (Message::Rejected(failure), _) => self.reject(failure),
            (Message::Expired(after), _) => self.expire(after, false),
            (Message::Bye(how), Role::Member(peer, _)) => self.depart(peer, how),
            (Message::Note(lane, note), Role::Member(peer, _)) => {
                self.events.push_back(Event::Note { peer, lane, note });
            }
            (Message::Ask(tag), Role::Member(peer, _)) => self.handle_ask(id, peer, tag),
            (Message::Answer { in_call, last_call }, Role::Member(peer, _)) => {
                self.handle_answer(peer, in_call, last_call)
            }
            (
                message @ (Message::Ballot(_)
                | Message::Poll(..)
                | Message::Standing(_)
                | Message::Conceded(..)
                | Message::Decided(_)),
                Role::Member(..),
            ) => self.shrink_message(id, message),
            (message, _) => self.rendezvous_message(id, message),
        }
    }
}
