//! Decides when a call has failed, and why.
//!
//! Nothing here runs while a call makes progress. The first sign of trouble is seldom its cause: a
//! broken link usually means that the peer has died or failed for a reason of its own. So a call
//! waits a moment for the control plane to explain, and in the end reports the failure that the
//! control plane heard of first.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ringspan_proto::Error::Mismatch;
use ringspan_proto::control::{Activity, Cause, Command, Departure, Failure, Stall, Wait};
use ringspan_proto::{Lane, Tag, precedes};

use crate::engine::Fault;

/// A call that has waited this long asks its peers why, and again at growing intervals.
const FIRST_INQUIRY: Duration = Duration::from_millis(50);
const LONGEST_INQUIRY_GAP: Duration = Duration::from_millis(500);
/// How long the last data or words of a peer that is gone may take to arrive.
const DEPARTURE_GRACE: Duration = Duration::from_millis(100);
/// The same for a peer that said that it had finished the call, and so has sent all its data.
const FINISHED_GRACE: Duration = Duration::from_secs(10);
/// How long a call may stall before it takes the failure of a later call, or a link's error, for
/// its own.
const EXPLANATION_GRACE: Duration = Duration::from_millis(400);
/// How long to wait for a control plane that has been told to fail the job.
const VERDICT_TIME: Duration = Duration::from_secs(3);
const REJECTIONS_KEPT: usize = 1024;

/// The call that is being watched.
#[derive(Clone, Copy)]
pub(crate) struct Watched {
    pub(crate) tag: Tag,
    pub(crate) lane: Lane,
    /// The number of this collective, or of the next one.
    pub(crate) collective_seq: u64,
}

impl Watched {
    pub(crate) fn failure(&self, cause: Cause) -> Failure {
        Failure { from_seq: self.collective_seq, call: Some(self.tag), cause }
    }
}

/// A peer that a call cannot go on without.
pub(crate) struct Awaited<'a> {
    pub(crate) peer: u32,
    /// Its link will itself report the peer's end, after delivering all that the peer sent.
    pub(crate) reports_close: bool,
    /// The call waits for this tree, and so for the peer only if the tree does.
    pub(crate) tree: Option<&'a str>,
}

enum Trouble {
    /// A link has failed, and this is the failure unless a better one turns up.
    Suspected(Option<u32>, Cause),
    /// The control plane has been told. If it says nothing by this time, this is the failure.
    Reported(Option<Duration>, Failure),
}

pub(crate) struct Watch {
    rank: u32,
    pub(crate) timeout: Duration,
    pub(crate) activity: Activity,
    pub(crate) commands: VecDeque<Command>,
    /// The call waits for its own GPU.
    pub(crate) is_on_gpu: bool,
    /// When the call last stopped making progress, and how long after that it next asks why.
    stall: Option<(Duration, Duration)>,
    trouble: Option<Trouble>,
    /// How each peer went, and when a waiting call first noticed.
    pub(crate) gone: BTreeMap<u32, (Departure, Option<Duration>)>,
    rejections: VecDeque<Failure>,
    /// The job's failure, according to the control plane.
    verdict: Option<Failure>,
}

impl Watch {
    pub(crate) fn new(rank: u32, timeout: Duration, activity: Activity) -> Watch {
        let (commands, is_on_gpu, stall, trouble, gone, rejections, verdict) = Default::default();
        Watch {
            rank,
            timeout,
            activity,
            commands,
            is_on_gpu,
            stall,
            trouble,
            gone,
            rejections,
            verdict,
        }
    }

    #[inline]
    pub(crate) fn note_progress(&mut self) {
        self.stall = None;
    }

    /// Whether the call must do nothing more.
    #[inline]
    pub(crate) fn is_halted(&self) -> bool {
        self.trouble.is_some()
    }

    pub(crate) fn stalled_for(&self, now: Duration) -> Duration {
        self.stall.map_or(Duration::ZERO, |(since, _)| now.saturating_sub(since))
    }

    /// Whether the call has waited so long that any broken link to a live peer is the likely cause.
    pub(crate) fn is_stuck(&self, now: Duration) -> bool {
        self.stalled_for(now) >= EXPLANATION_GRACE
    }

    pub(crate) fn handle_departure(&mut self, peer: u32, how: Departure) {
        self.gone.insert(peer, (how, None));
        if let Some((_, inquiry)) = &mut self.stall {
            *inquiry = FIRST_INQUIRY;
        }
    }

    pub(crate) fn handle_verdict(&mut self, failure: Failure) {
        self.verdict.get_or_insert(failure);
    }

    pub(crate) fn handle_rejection(&mut self, failure: Failure, collective_seq: u64) {
        self.rejections.retain(|old| !precedes(old.from_seq, collective_seq));
        if self.rejections.len() < REJECTIONS_KEPT {
            self.rejections.push_back(failure);
        }
    }

    pub(crate) fn handle_fault(&mut self, call: &Watched, fault: &Fault) {
        if self.is_halted() {
            return;
        }
        self.stall = None;
        match *fault {
            Fault { peer: Some(peer), tag: Some(ours), error: Mismatch(theirs) }
                if ours.seq == theirs.seq =>
            {
                self.report(call.failure(Cause::Disagreement([(self.rank, ours), (peer, theirs)])));
            }
            Fault { peer, ref error, .. } => {
                let cause = Cause::Link { rank: self.rank, peer, reason: error.to_string() };
                self.suspect(peer, cause);
            }
        }
    }

    /// Takes a failure that the fate of a peer may yet explain.
    pub(crate) fn suspect(&mut self, peer: Option<u32>, cause: Cause) {
        if !matches!(self.trouble, Some(Trouble::Reported(..))) {
            (self.stall, self.trouble) = (None, Some(Trouble::Suspected(peer, cause)));
        }
    }

    /// Takes a failure that needs no further explanation.
    pub(crate) fn handle_cause(&mut self, call: &Watched, cause: Cause) {
        if !matches!(self.trouble, Some(Trouble::Reported(..))) {
            self.report(call.failure(cause));
        }
    }

    /// Fails the job without waiting to hear from the control plane.
    pub(crate) fn convict(&mut self, failure: Failure) {
        self.verdict.get_or_insert(failure.clone());
        self.report(failure);
    }

    fn report(&mut self, failure: Failure) {
        self.commands.push_back(Command::Fail(failure.clone()));
        self.trouble = Some(Trouble::Reported(None, failure));
    }

    /// The job's failure, if it leaves this call no hope.
    #[inline]
    pub(crate) fn doom(&self, call: &Watched) -> Option<&Failure> {
        let verdict = self.verdict.as_ref()?;
        let is_hit = call.lane == Lane::Collective && !precedes(call.tag.seq, verdict.from_seq);
        (is_hit || self.is_halted()).then_some(verdict)
    }

    /// Considers a call that can make no progress. Gives the time by which to look again, or the
    /// failure with which the call ends.
    pub(crate) fn handle_idle<'a>(
        &mut self,
        now: Duration,
        call: &Watched,
        awaited: impl Iterator<Item = Awaited<'a>>,
    ) -> Result<Duration, Failure> {
        if let Some(verdict) = self.doom(call) {
            return Err(verdict.clone());
        }
        if let Some(Trouble::Reported(until, failure)) = &mut self.trouble {
            let until = *until.get_or_insert(now + VERDICT_TIME);
            return if now < until { Ok(until) } else { Err(failure.clone()) };
        }
        let is_ours = |it: &&Failure| call.lane == Lane::Collective && it.from_seq == call.tag.seq;
        if let Some(rejection) = self.rejections.iter().find(is_ours).cloned() {
            self.report(rejection);
            return Ok(now);
        }
        let (since, inquiry) = *self.stall.get_or_insert((now, FIRST_INQUIRY));
        let waited = now.saturating_sub(since);
        if waited >= inquiry.min(self.timeout) {
            let gap = if self.gone.is_empty() { LONGEST_INQUIRY_GAP } else { DEPARTURE_GRACE };
            self.inquire(now, waited, call, awaited.collect())?;
            self.stall = Some((since, waited + waited.min(gap)));
            return Ok(now);
        }
        Ok(since + inquiry.min(self.timeout))
    }

    fn inquire(
        &mut self,
        now: Duration,
        waited: Duration,
        call: &Watched,
        mut awaited: Vec<Awaited<'_>>,
    ) -> Result<(), Failure> {
        if let Some(verdict) = self.verdict.as_ref().filter(|_| waited >= EXPLANATION_GRACE) {
            return Err(verdict.clone());
        }
        if let Some(Trouble::Suspected(peer, _)) = self.trouble {
            awaited = peer
                .map(|peer| Awaited { peer, reports_close: false, tree: None })
                .into_iter()
                .collect();
        }
        let lost = awaited.iter().find_map(|&Awaited { peer, reports_close, tree }| {
            let (how, noticed) = self.gone.get_mut(&peer)?;
            let grace = match *how {
                Departure::Left(Some(next))
                    if call.lane == Lane::Collective && precedes(call.tag.seq, next) =>
                {
                    FINISHED_GRACE
                }
                _ if tree.is_some() => EXPLANATION_GRACE,
                _ => DEPARTURE_GRACE,
            };
            let silence = waited.min(now - *noticed.get_or_insert(now));
            let is_final = !reports_close || matches!(how, Departure::Unreachable(_));
            (is_final && silence >= grace).then(|| Cause::Lost { rank: peer, how: how.clone() })
        });
        match (lost, &self.trouble) {
            (Some(cause), _) => self.report(call.failure(cause)),
            (_, Some(Trouble::Suspected(_, cause)))
                if waited >= EXPLANATION_GRACE.min(self.timeout) =>
            {
                self.report(call.failure(cause.clone()));
            }
            _ => {
                let Watched { tag, lane, collective_seq } = *call;
                let peers: Vec<u32> = awaited.iter().map(|awaited| awaited.peer).collect();
                let rank = peers.first().copied().unwrap_or(self.rank);
                let activity = self.activity.count();
                let tree = awaited.iter().find_map(|it| it.tree).map(str::to_owned);
                let on_gpu = self.is_on_gpu;
                let wait =
                    Wait { tag, lane, collective_seq, peers, tree, on_gpu, waited, activity };
                self.commands.push_back(Command::Inquire(wait));
                if waited >= self.timeout {
                    self.commands.push_back(Command::Expire(self.timeout));
                    let state = if on_gpu { Stall::Gpu } else { Stall::Waiting };
                    let cause = Cause::Timeout { rank, state, after: self.timeout };
                    self.trouble = Some(Trouble::Reported(None, call.failure(cause)));
                }
            }
        }
        Ok(())
    }
}
