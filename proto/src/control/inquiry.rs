//! Finds out why a call is waiting.
//!
//! Ranks that disagree may wait on different peers and exchange no data at all. So a rank that has
//! waited a moment asks the peers that it waits for, and includes its tag. Somewhere in the chain of
//! waits two neighbours differ, and one of them sees it.
//!
//! At a deadline, the rank that expired floods the fact. Every waiting rank asks once more, and the
//! one at the end of the chain finds its peer idle or silent and names it. If none does, the ranks
//! are waiting for each other.

use std::collections::BTreeSet;
use std::time::Duration;

use super::message::Message;
use super::{Cause, ConnectionId, Control, Failure, Stall, Wait};
use crate::{Lane, Tag, precedes};

const WARN_AFTER: Duration = Duration::from_secs(10);
/// How long a peer has to answer once a deadline has passed.
const ANSWER_TIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Inquiry {
    wait: Option<Wait>,
    /// Peers that owe an answer. They are not asked again, so a stopped one's socket never fills.
    unanswered: BTreeSet<u32>,
    /// The activity count of the last call that was warned about.
    warned: Option<u64>,
    expiry: Option<Expiry>,
}

struct Expiry {
    after: Duration,
    /// When to name a silent peer.
    silence_at: Option<Duration>,
    /// When to name a tree or a GPU, since nobody has named a rank that it might be waiting for.
    tree_at: Option<Duration>,
    /// When to conclude that there is no one to name, if the deadline was this rank's.
    deadlock_at: Option<Duration>,
}

impl Inquiry {
    pub(super) fn next_timeout(&self) -> Option<Duration> {
        self.expiry
            .as_ref()
            .and_then(|expiry| expiry.silence_at.or(expiry.tree_at).or(expiry.deadlock_at))
    }
}

impl Control {
    /// The last wait that the rank reported, if it is still in that call.
    fn current_wait(&self) -> Option<&Wait> {
        self.inquiry.wait.as_ref().filter(|wait| wait.activity == self.activity.count())
    }

    fn silent_peer(&self) -> Option<u32> {
        self.current_wait()?
            .peers
            .iter()
            .copied()
            .find(|peer| self.inquiry.unanswered.contains(peer))
    }

    pub(super) fn inquire(&mut self, wait: Wait) {
        let asked_before = self.current_wait().is_some();
        self.inquiry.wait = Some(wait);
        if let Some(peer) = self.silent_peer().filter(|_| asked_before) {
            self.warn(peer, "does not answer");
        }
        self.ask();
    }

    fn ask(&mut self) {
        let Some(wait) = self.current_wait().cloned() else { return };
        let ask = Message::Ask((wait.lane == Lane::Collective).then_some(wait.tag));
        // In an all-to-all that is merely slow, dialling every peer at once would make it slower.
        let mut dials = if self.inquiry.expiry.is_some() { usize::MAX } else { 1 };
        for peer in wait.peers {
            let Some(left) = dials.checked_sub(usize::from(!self.routes.contains_key(&peer)))
            else {
                continue;
            };
            dials = left;
            if self.inquiry.unanswered.insert(peer) {
                self.tell(peer, &ask);
            }
        }
    }

    pub(super) fn handle_ask(&mut self, id: ConnectionId, peer: u32, theirs: Option<Tag>) {
        let (in_call, last_call) = (self.activity.count() % 2 == 1, self.activity.last_call());
        self.send(id, &Message::Answer { in_call, last_call });
        if let (Some(wait), Some(theirs)) = (&self.inquiry.wait, theirs)
            && wait.lane == Lane::Collective
            && wait.tag.seq == theirs.seq
            && wait.tag != theirs
        {
            self.fail_wait(Cause::Disagreement([(self.identity.rank, wait.tag), (peer, theirs)]));
        }
    }

    pub(super) fn handle_answer(&mut self, peer: u32, in_call: bool, last_call: u64) {
        self.inquiry.unanswered.remove(&peer);
        let wait = self.current_wait().filter(|wait| !in_call && wait.peers.contains(&peer));
        let Some(wait) = wait else { return };
        let has_finished = wait.lane == Lane::Collective && !precedes(last_call, wait.tag.seq);
        match (&self.inquiry.expiry, has_finished) {
            (Some(_), true) if wait.tree.is_none() => {
                let reason = "it finished the call, but its last message never arrived".to_owned();
                self.fail_wait(Cause::Link { rank: peer, peer: Some(self.identity.rank), reason });
            }
            (&Some(Expiry { after, .. }), false) => {
                self.fail_wait(Cause::Timeout { rank: peer, state: Stall::Late, after });
            }
            (_, true) => {}
            (None, false) => self.warn(peer, "has not made the call"),
        }
    }

    fn warn(&mut self, peer: u32, what: &str) {
        let Some(&Wait { waited, activity, .. }) = self.current_wait() else { return };
        if waited >= WARN_AFTER
            && self.inquiry.warned.replace(activity) != Some(activity)
            && let Some(card) = self.roster.as_ref().and_then(|it| it.cards.get(peer as usize))
        {
            let (rank, seconds, host, pid) =
                (self.identity.rank, waited.as_secs(), &card.host, card.pid);
            tracing::warn!(
                "rank {rank} has waited {seconds} s for rank {peer} ({host}, pid {pid}), which {what}"
            );
        }
    }

    pub(super) fn expire(&mut self, after: Duration, ours: bool) {
        let silence_at = self.now.saturating_add(ANSWER_TIME);
        if self.inquiry.expiry.is_none() {
            let tree_at = Some(silence_at.saturating_add(ANSWER_TIME / 2));
            self.inquiry.expiry =
                Some(Expiry { after, silence_at: Some(silence_at), tree_at, deadlock_at: None });
            self.flood(&Message::Expired(after));
        }
        if let Some(expiry) = self.inquiry.expiry.as_mut().filter(|_| ours) {
            expiry.deadlock_at = Some(silence_at.saturating_add(ANSWER_TIME));
        }
        self.ask();
    }

    pub(super) fn inquiry_time(&mut self) {
        let now = self.now;
        let Some(expiry) = &mut self.inquiry.expiry else { return };
        let after = expiry.after;
        let silence = expiry.silence_at.take_if(|at| *at <= now).is_some();
        let is_trees_turn = expiry.tree_at.take_if(|at| *at <= now).is_some();
        let deadlock = expiry.deadlock_at.take_if(|at| *at <= now).is_some();
        if let Some(rank) = self.silent_peer().filter(|_| silence || deadlock) {
            self.fail_wait(Cause::Timeout { rank, state: Stall::Silent, after });
        } else if is_trees_turn && self.current_wait().is_some_and(|wait| wait.on_gpu) {
            self.fail_wait(Cause::Timeout { rank: self.identity.rank, state: Stall::Gpu, after });
        } else if let Some(node) =
            self.current_wait().filter(|_| is_trees_turn).and_then(|it| it.tree.clone())
        {
            let reason = format!(
                "has not answered in {after:?}, though all ranks have made the call; it or another part of its tree is stuck"
            );
            self.fail_wait(Cause::Tree { node, reason });
        } else if let Some(wait) = self.inquiry.wait.as_ref().filter(|_| deadlock) {
            let rank = wait.peers.first().copied().unwrap_or(self.identity.rank);
            self.fail_wait(Cause::Timeout { rank, state: Stall::Waiting, after });
        }
    }

    fn fail_wait(&mut self, cause: Cause) {
        if let Some(wait) = &self.inquiry.wait {
            self.fail(Failure { from_seq: wait.collective_seq, call: Some(wait.tag), cause });
        }
    }
}
