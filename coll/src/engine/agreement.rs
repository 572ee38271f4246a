//! Lets a call take the schedules for devices, if it is on one on every rank.
//!
//! Only a rank itself knows its kind of memory. So in a group whose ranks may all have devices, each
//! call with data starts with a *vote*, which is an allreduce of one byte on the host under the call's
//! own tag. The first time that all vote yes, a *trial* shows whether each rank can read its neighbours
//! in place, and a second vote shares the outcome. If one cannot, the group never votes again.

use std::time::Duration;

use ringspan_element::Op;
use ringspan_proto::transport::Transports;

use super::backend::{Manner, Memories, Refusal};
use super::{Engine, Fault};
use crate::call::{Call, RankInfo, Request, Stats};
use crate::schedule::{Collective, STAGE_RATIO, Table};

/// The backend for host memory.
const HOST: usize = 0;

pub(super) struct Agreement {
    /// Chooses the schedule of a vote, whatever algorithm the user has forced.
    votes: Table,
    /// Made on first use, and again after the engine's own table has changed.
    on_devices: Option<Table>,
    has_passed_trial: bool,
    /// This rank's vote, and then the outcome.
    ballot: u8,
    /// The user's call while a vote runs in its place.
    deferred: Option<Deferred>,
    /// What is under way, and the counts from before the call, which leave out votes and trials.
    stage: Option<(Stage, Stats)>,
}

struct Deferred {
    call: Call,
    backend: usize,
    manner: Manner,
    memories: Memories,
}

#[derive(Clone, Copy)]
enum Stage {
    Vote,
    Trial,
    VoteOnTrial,
}

impl Agreement {
    /// It is boxed so that the ballot keeps its address.
    pub(super) fn new(table: &Table) -> Box<Agreement> {
        Box::new(Agreement {
            votes: Table::new(table.topology().clone(), false, None),
            on_devices: None,
            has_passed_trial: false,
            ballot: 0,
            deferred: None,
            stage: None,
        })
    }

    pub(super) fn forget_table(&mut self) {
        self.on_devices = None;
    }

    /// The table for calls on devices, if there has been a vote.
    pub(super) fn table(&self) -> Option<&Table> {
        self.on_devices.as_ref().filter(|_| self.has_passed_trial)
    }

    /// Whether the engine is running something other than the user's call.
    pub(super) fn is_under_way(&self) -> bool {
        self.stage.is_some()
    }

    /// Whether a call starts with a vote. All ranks of one call get the same answer.
    pub(super) fn is_needed_for(call: &Call) -> bool {
        use Collective::{AllToAllV, SendRecv};
        call.shape.elems > 0 && !matches!(call.shape.collective, SendRecv | AllToAllV)
    }
}

impl Engine {
    /// Starts the vote on the current call.
    pub(super) fn propose(&mut self, transports: &mut Transports) -> Result<(), Box<Fault>> {
        let Some(agreement) = &mut self.agreement else { return Ok(()) };
        let table = agreement.on_devices.get_or_insert_with(|| self.table.on_devices());
        let bytes = (1 + STAGE_RATIO) * table.scratch_bytes(&self.call.shape);
        let backend = &mut self.backends.open[self.backend];
        let scratch = backend.enlarge_scratch(bytes, &mut self.memories, transports);
        self.manner.scratch = scratch.unwrap_or(self.manner.scratch);
        self.vote(scratch.is_some(), (Stage::Vote, self.stats), transports)
    }

    fn vote(
        &mut self,
        is_in_favour: bool,
        stage: (Stage, Stats),
        transports: &mut Transports,
    ) -> Result<(), Box<Fault>> {
        let Some(agreement) = &mut self.agreement else { return Ok(()) };
        agreement.ballot = is_in_favour.into();
        let size = self.table.topology().size();
        let own = RankInfo { rank: self.rank, size, reproducible: false };
        let ballot = std::slice::from_mut(&mut agreement.ballot);
        let vote = Call::describe(&Request::all_reduce_in_place(ballot, Op::BitAnd), own);
        let vote = vote.expect("a vote has no arguments to refuse");
        let schedule =
            agreement.votes.schedule(self.rank, &vote.signature, vote.shape, vote.layout());
        agreement.stage = Some(stage);
        agreement.deferred = Some(Deferred {
            call: std::mem::replace(&mut self.call, vote),
            backend: std::mem::replace(&mut self.backend, HOST),
            manner: self.manner,
            memories: std::mem::take(&mut self.memories),
        });
        self.begin_on_host(transports)?;
        self.run(schedule, transports)
    }

    /// Has the host's backend begin the current call, which may have been begun before a vote.
    fn begin_on_host(&mut self, transports: &Transports) -> Result<(), Box<Fault>> {
        let Engine { backends, call, memories, .. } = self;
        memories.input.clear();
        memories.output.clear();
        // SAFETY: the call is a vote on the ballot, or the user's, which is still borrowed.
        let begun =
            unsafe { backends.open[HOST].begin_call(call, Duration::MAX, memories, transports) };
        self.manner = begun.map_err(|refusal| match refusal {
            Refusal::Argument(reason) => Fault::local(ringspan_proto::Error::Unavailable(reason)),
            Refusal::Fault(error) => Fault::local(error),
        })?;
        Ok(())
    }

    /// Makes the user's call the current one again, and gives what was running in its place.
    fn resume(&mut self) -> Option<(Stage, Stats)> {
        let agreement = self.agreement.as_mut()?;
        if let Some(Deferred { call, backend, manner, memories }) = agreement.deferred.take() {
            self.call = call;
            self.backend = backend;
            self.manner = manner;
            self.memories = memories;
        }
        agreement.stage.take()
    }

    /// Gives up any vote or trial.
    pub(super) fn withdraw(&mut self) {
        self.resume();
    }

    /// Starts what follows the vote or trial that has just ended.
    pub(super) fn proceed(&mut self, transports: &mut Transports) -> Result<(), Box<Fault>> {
        let (Some((stage, before)), Some(agreement)) = (self.resume(), &mut self.agreement) else {
            return Ok(());
        };
        let has_used_the_host = self.stats.through_host_bytes != before.through_host_bytes;
        self.stats = before;
        let is_carried = agreement.ballot == 1;
        match stage {
            Stage::Trial => {
                return self.vote(!has_used_the_host, (Stage::VoteOnTrial, before), transports);
            }
            Stage::Vote if is_carried && !agreement.has_passed_trial => {
                agreement.stage = Some((Stage::Trial, before));
                let steps = agreement.on_devices.as_ref().map(|table| table.trial_steps(self.rank));
                self.backends.open[self.backend].handle_agreement(true);
                self.feed.start_with(steps.unwrap_or_default());
                return self.begin_steps(transports);
            }
            Stage::Vote => {}
            Stage::VoteOnTrial => agreement.has_passed_trial = is_carried,
        }
        let table = agreement.table().filter(|_| is_carried);
        let table = table.unwrap_or(&self.table);
        let Call { signature, mut shape, .. } = self.call;
        shape.is_staged = self.manner.is_staged;
        let schedule = table.schedule(self.rank, &signature, shape, self.call.layout());
        self.is_on_devices = is_carried;
        if !is_carried && matches!(stage, Stage::VoteOnTrial) {
            self.agreement = None;
        }
        if self.backend == HOST {
            self.begin_on_host(transports)?;
        }
        self.backends.open[self.backend].handle_agreement(is_carried);
        self.run(schedule, transports)
    }
}
