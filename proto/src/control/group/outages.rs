//! Which members this rank has itself been cut off from, and what that says about others' reports.
//!
//! Each side of an outage finds the other unreachable. When the outage heals, the far side's report
//! arrives, and names a rank on this side that was never out of reach from here. Passing that on
//! would blame a healthy rank.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Failure;

/// How long after a failed dial the messages that its outage has held up may still arrive.
const HEALING_TIME: Duration = Duration::from_secs(10);
/// How long a doubtful report is held back, for the accused to show that it is within reach.
const HOLDING_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Outages {
    now: Duration,
    last_failed_dial: BTreeMap<u32, Duration>,
    /// Members that have been out of reach for the whole link timeout.
    given_up: BTreeSet<u32>,
    /// A doubtful report and its witness, with the time at which it is to be believed.
    held: Option<(Duration, u32, Failure)>,
}

impl Outages {
    pub(super) fn new(now: Duration) -> Outages {
        Outages { now, ..Outages::default() }
    }

    /// The record for the group that follows a `shrink`. A member beyond an outage may have entered that
    /// group long before this rank, and its reports are yet to come.
    pub(super) fn inherit(&self, old_ranks: &[u32], now: Duration) -> Outages {
        let mut outages = Outages::new(now);
        for (rank, _) in (0..).zip(old_ranks).filter(|(_, old)| self.was_cut_off(**old)) {
            outages.handle_failed_dial(rank);
        }
        outages
    }

    /// Gives the report that was held, with its witness, once its time has come.
    pub(super) fn handle_time(&mut self, now: Duration) -> Option<(u32, Failure)> {
        self.now = now;
        self.held.take_if(|(until, ..)| now >= *until).map(|(_, witness, it)| (witness, it))
    }

    pub(super) fn poll_timeout(&self) -> Option<Duration> {
        self.held.as_ref().map(|(until, ..)| *until)
    }

    /// Says whether this is the first report to be held. Any other is dropped.
    pub(super) fn hold(&mut self, witness: u32, failure: Failure) -> bool {
        let is_first = self.held.is_none();
        self.held.get_or_insert((self.now + HOLDING_TIME, witness, failure));
        is_first
    }

    pub(super) fn has_given_up(&self, rank: u32) -> bool {
        self.given_up.contains(&rank)
    }

    pub(super) fn handle_failed_dial(&mut self, rank: u32) {
        self.last_failed_dial.insert(rank, self.now);
    }

    pub(super) fn handle_given_up(&mut self, rank: u32) {
        self.given_up.insert(rank);
    }

    fn was_cut_off(&self, rank: u32) -> bool {
        let is_recent = |at: &Duration| self.now.saturating_sub(*at) <= HEALING_TIME;
        self.given_up.contains(&rank) || self.last_failed_dial.get(&rank).is_some_and(is_recent)
    }

    /// Whether `witness` finds `accused` unreachable only because it was itself on the far side of an
    /// outage. `is_watched` says that this rank would have noticed an outage of the accused.
    pub(super) fn discredits(&self, witness: u32, accused: u32, is_watched: bool) -> bool {
        self.was_cut_off(witness)
            && !self.was_cut_off(accused)
            && (is_watched || self.given_up.contains(&witness))
    }
}
