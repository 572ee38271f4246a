//! How ranks find each other.
//!
//! 1. Each rank dials rank 0, again and again until it is there, and sends its card.
//! 2. Rank 0 hangs it in a tree, in order of arrival, and the rank moves to its parent. So rank 0
//!    holds few connections however large the job, and a failure reaches all who have come.
//! 3. When every rank has reported from its place, the roster goes down the tree.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::message::{Message, Purpose, frame};
use super::plane::Role;
use super::session::Refusal;
use super::{Action, Cause, ConnectionId, Control, Departure, Event, Failure, Identity};
use crate::limits::control::CARD_BYTES;
use crate::{Card, Roster};

pub(super) const FAN_OUT: u32 = 4;
const FIRST_RETRY: Duration = Duration::from_millis(1);
const LAST_RETRY: Duration = Duration::from_millis(250);
/// How long a name may fail to resolve. Some clusters publish it only once the host is up.
const RESOLVE_TIME: Duration = Duration::from_secs(30);
/// How long a rank waits for rank 0's list of the missing, and how long rank 0 stays to tell
/// latecomers of a failure.
const GRACE: Duration = Duration::from_secs(1);
const MISSING_LISTED: usize = 64;

pub(super) struct Rendezvous {
    deadline: Duration,
    side: Side,
}

enum Side {
    Root {
        cards: Vec<Option<Card>>,
        /// Ranks in order of arrival.
        order: Vec<u32>,
        attached: BTreeSet<u32>,
        /// Every `Join`, the refused ones too.
        joins: u32,
        last_join: Duration,
    },
    Joiner {
        retry_at: Option<Duration>,
        backoff: Duration,
        last_error: String,
        /// Rank 0's name has had an address, so a failure to find one is a passing one.
        has_resolved: bool,
        parent: Option<ConnectionId>,
        impatient: bool,
    },
}

impl Rendezvous {
    pub(super) fn next_timeout(&self) -> Duration {
        match self.side {
            Side::Joiner { retry_at: Some(at), .. } => at.min(self.deadline),
            _ => self.deadline,
        }
    }
}

fn describe(card: &Card) -> String {
    format!("{}, pid {}", card.host, card.pid)
}

impl Control {
    fn side(&mut self) -> Option<&mut Side> {
        self.rendezvous.as_mut().map(|rendezvous| &mut rendezvous.side)
    }

    fn extend_deadline(&mut self, by: Duration) {
        if let Some(rendezvous) = &mut self.rendezvous {
            rendezvous.deadline = self.now.saturating_add(by);
        }
    }

    pub(super) fn fail_startup(&mut self, reason: String) {
        self.fail(Failure::at_startup(Cause::Startup(reason)));
    }

    pub(super) fn is_gathering(&mut self) -> bool {
        matches!(self.side(), Some(Side::Root { .. }))
    }

    pub(super) fn begin_rendezvous(&mut self) {
        let side = if self.identity.rank == 0 {
            self.job = Some(self.random());
            let cards = vec![None; self.identity.size as usize];
            Side::Root {
                cards,
                order: vec![0],
                attached: BTreeSet::new(),
                joins: 0,
                last_join: Duration::ZERO,
            }
        } else {
            Side::Joiner {
                retry_at: Some(Duration::ZERO),
                backoff: FIRST_RETRY,
                last_error: "it has not answered".to_owned(),
                has_resolved: false,
                parent: None,
                impatient: false,
            }
        };
        self.rendezvous = Some(Rendezvous { deadline: self.identity.timeout, side });
        if self.identity.size == 1 {
            let cards = vec![self.identity.card.clone()];
            self.start(Arc::new(Roster { job: self.job.unwrap_or_default(), cards }), None);
        }
    }

    pub(super) fn rendezvous_time(&mut self) {
        let Some(Rendezvous { deadline, side }) = &mut self.rendezvous else { return };
        let (now, timeout) = (self.now, self.identity.timeout);
        match side {
            Side::Joiner { retry_at, .. } if now < *deadline => {
                if retry_at.take_if(|at| *at <= now).is_some() {
                    self.add(Role::Joining, None);
                }
            }
            _ if now < *deadline => {}
            Side::Root { .. } if self.failure.is_some() => self.end_rendezvous(),
            Side::Root { .. } => self.give_up(),
            Side::Joiner { parent: Some(parent), impatient: impatient @ false, .. } => {
                let parent = *parent;
                *impatient = true;
                self.send(parent, &Message::Impatient(timeout));
                self.extend_deadline(GRACE);
            }
            Side::Joiner { last_error, .. } => {
                let reason = format!("no word from rank 0 in {timeout:?}: {last_error}");
                self.fail_startup(reason);
            }
        }
    }

    fn give_up(&mut self) {
        let size = self.identity.size;
        let Some(Side::Root { attached, .. }) = self.side() else { return };
        let missing = || (1..size).filter(|rank| !attached.contains(rank));
        let count = missing().fold(0, |count, _| count + 1);
        let ranks = missing().take(MISSING_LISTED).collect();
        self.fail(Failure::at_startup(Cause::Missing { ranks, count }));
        self.end_rendezvous();
    }

    fn end_rendezvous(&mut self) {
        if self.rendezvous.take().is_some() && self.identity.rank == 0 {
            self.actions.push_front(Action::EndRendezvous);
        }
    }

    pub(super) fn rendezvous_failed(&mut self) {
        let size = self.identity.size;
        match self.side() {
            Some(Side::Root { joins, .. }) if *joins < size - 1 => self.extend_deadline(GRACE),
            _ => self.end_rendezvous(),
        }
    }

    pub(super) fn handle_join(
        &mut self,
        id: ConnectionId,
        rank: u32,
        size: u32,
        card: Card,
        settings: &[(String, String)],
    ) {
        let Some(Rendezvous { side: Side::Root { cards, order, joins, last_join, .. }, .. }) =
            &mut self.rendezvous
        else {
            return;
        };
        (*joins, *last_join) = (joins.saturating_add(1), self.now);
        if self.failure.is_some() {
            return self.rendezvous_failed();
        }
        let own = &self.identity;
        cards[0].get_or_insert_with(|| own.card.clone());
        let differ = |what: &str, theirs: &dyn std::fmt::Display, ours: &dyn std::fmt::Display| {
            let (them, us) = (describe(&card), describe(&own.card));
            format!(
                "ranks disagree on {what}: rank {rank} ({them}) has {theirs}, rank 0 ({us}) has {ours}"
            )
        };
        let setting = own.settings.iter().zip(settings).find(|(ours, theirs)| ours != theirs);
        let objection = match (cards.get(rank as usize), setting) {
            _ if size != own.size => Some(differ("the size of the group", &size, &own.size)),
            _ if settings.len() != own.settings.len() || frame(&card).len() > CARD_BYTES => {
                Some(format!("rank {rank} has described itself in a way that is not valid"))
            }
            (None, _) => Some(format!("rank {rank} is out of range in a group of {size}")),
            (Some(Some(first)), _) => Some(format!(
                "two processes claim to be rank {rank}: ({}) and ({})",
                describe(first),
                describe(&card)
            )),
            (_, Some(((name, ours), (_, theirs)))) => Some(differ(name, theirs, ours)),
            _ => None,
        };
        if let Some(reason) = objection {
            return self.fail_startup(reason);
        }
        let parent = order[(order.len() - 1) / FAN_OUT as usize];
        let parent =
            cards[parent as usize].as_ref().filter(|_| parent != 0).map(|it| (parent, it.addr));
        cards[rank as usize] = Some(card);
        order.push(rank);
        if parent.is_none() {
            self.adopt(id, rank);
        }
        if let Some(job) = self.job {
            self.send(id, &Message::Admit { job, parent });
        }
        self.extend_deadline(self.identity.timeout);
    }

    /// Makes the connection that a rank joined on an edge of the tree.
    fn adopt(&mut self, id: ConnectionId, peer: u32) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.role = Role::Member(peer, Purpose::Tree);
            self.routes.insert(peer, id);
        }
    }

    /// A rank keeps its line to rank 0 until its parent has answered, in case that never happens.
    pub(super) fn tree_joined(&mut self, id: ConnectionId) {
        if matches!(self.side(), Some(Side::Joiner { parent, .. }) if *parent == Some(id)) {
            for id in self.connections_where(|role| role == Role::Joining) {
                self.close(id);
            }
        }
    }

    pub(super) fn rendezvous_message(&mut self, id: ConnectionId, message: Message) {
        let Identity { rank, size, .. } = self.identity;
        let (job, failed, now) = (self.job, self.failure.is_some(), self.now);
        match (message, self.side().filter(|_| !failed)) {
            (Message::Admit { job, parent }, Some(Side::Joiner { parent: None, .. }))
                if parent.is_none_or(|(parent, _)| parent < size && parent != rank) =>
            {
                self.job = Some(job);
                let edge = match parent {
                    Some((parent, addr)) => self.dial(parent, addr, Purpose::Tree),
                    None => {
                        self.adopt(id, 0);
                        id
                    }
                };
                if let Some(Side::Joiner { parent, last_error, .. }) = self.side() {
                    *parent = Some(edge);
                    *last_error = "it admitted this rank, and then fell silent".to_owned();
                }
                self.send(edge, &Message::Attached(self.identity.rank));
                self.extend_deadline(self.identity.timeout);
            }
            (
                message @ (Message::Attached(_) | Message::Impatient(_)),
                Some(&mut Side::Joiner { parent: Some(parent), .. }),
            ) => self.send(parent, &message),
            (Message::Impatient(timeout), Some(Side::Root { last_join, .. })) => {
                match now.saturating_sub(*last_join) {
                    quiet if quiet >= timeout => self.give_up(),
                    quiet => self.send_down(&Message::Gathering(quiet), None),
                }
            }
            (Message::Gathering(quiet), Some(Side::Joiner { impatient, .. })) => {
                *impatient = false;
                self.extend_deadline(self.identity.timeout.saturating_sub(quiet));
                self.send_down(&Message::Gathering(quiet), Some(id));
            }
            (Message::Attached(rank), Some(Side::Root { cards, attached, .. }))
                if rank != 0 && cards.get(rank as usize).is_some_and(Option::is_some) =>
            {
                attached.insert(rank);
                if attached.len() + 1 == cards.len() {
                    let cards = cards.drain(..).flatten().collect();
                    self.start(Arc::new(Roster { job: self.job.unwrap_or_default(), cards }), None);
                }
            }
            (Message::Roster(roster), Some(Side::Joiner { .. }))
                if roster.size() == size && Some(roster.job) == job =>
            {
                self.start(roster, Some(id));
            }
            _ => {}
        }
    }

    fn send_down(&mut self, message: &Message, parent: Option<ConnectionId>) {
        for id in self.connections_where(|role| matches!(role, Role::Member(_, Purpose::Tree))) {
            if Some(id) != parent {
                self.send(id, message);
            }
        }
    }

    fn start(&mut self, roster: Arc<Roster>, parent: Option<ConnectionId>) {
        self.end_rendezvous();
        self.send_down(&Message::Roster(Arc::clone(&roster)), parent);
        self.events.push_front(Event::Started(Arc::clone(&roster)));
        self.roster = Some(roster);
        if let Some(failure) = self.early_failure.take() {
            self.fail(failure);
        }
    }

    /// Rank 0 may not be up yet, or may still be ending an earlier group at the same address.
    pub(super) fn joining_closed(&mut self, error: Option<&io::Error>) {
        let now = self.now;
        let Some(Side::Joiner {
            retry_at, backoff, last_error, has_resolved, parent: None, ..
        }) = self.side()
        else {
            return;
        };
        *last_error = error.map_or("it closed the connection".to_owned(), io::Error::to_string);
        *retry_at = Some(now + *backoff);
        *backoff = LAST_RETRY.min(*backoff + *backoff / 2);
        *has_resolved |= error.is_none_or(|error| error.kind() != io::ErrorKind::NotFound);
        if !*has_resolved && now > RESOLVE_TIME {
            let reason = std::mem::take(last_error);
            self.fail_startup(reason);
        }
    }

    pub(super) fn tree_broke(&mut self, peer: u32, dialled: Option<SocketAddr>, how: &Departure) {
        let rank = self.identity.rank;
        let cannot_reach = |addr, why: &str| {
            format!(
                "rank {rank} cannot reach rank {peer} at {addr}: {why}; if that rank is running, \
                 check RINGSPAN_IFNAME and RINGSPAN_PORTS"
            )
        };
        match (dialled, how) {
            (Some(addr), Departure::Refused) => {
                self.fail_startup(cannot_reach(addr, "connection refused"));
            }
            (Some(addr), Departure::Unreachable(why)) => self.fail_startup(cannot_reach(addr, why)),
            _ => self.fail(Failure::at_startup(Cause::Lost { rank: peer, how: how.clone() })),
        }
    }

    pub(super) fn rendezvous_refused(&mut self, role: Role, refusal: &Refusal) {
        let (rank, version) = (self.identity.rank, self.identity.version);
        let who = match role {
            // It knows the secret, so it is one of ours.
            Role::Stranger if matches!(refusal, Refusal::Version(_)) && self.is_gathering() => {
                "a joining rank".to_owned()
            }
            Role::Joining if rank != 0 => "the process at rank 0's address".to_owned(),
            Role::Member(peer, _) => format!("the process at rank {peer}'s address"),
            _ => return,
        };
        let mut reason = format!("rank {rank} refuses {who}: {refusal}");
        if let Refusal::Version(_) = refusal {
            reason += &format!(
                ", and rank {rank} speaks version {version}; run one release on all ranks"
            );
        }
        self.fail_startup(reason);
    }
}
