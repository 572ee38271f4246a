//! Lets a call take the schedules for devices, if it is on one on every rank.
//!
//! Only a rank itself knows its kind of memory. So in a group whose ranks may all have devices, each
//! call with data starts with a *vote*, which is an allreduce of one byte on the host under the call's
//! own tag. The first time that all vote yes, a *trial* shows whether each rank can read its neighbours
//! in place, and a second vote shares the outcome. If one cannot, the group never votes again.

use ringspan_element::Op;
use ringspan_proto::transport::Transports;

use super::preamble::{self, AgreementStage as Stage, describe};
use super::{Engine, Fault};
use crate::call::{Call, Request};
use crate::schedule::{Collective, STAGE_RATIO, Table};

pub(super) struct Agreement {
    /// Chooses the schedule of a vote, whatever algorithm the user has forced.
    votes: Table,
    /// Made on first use, and again after the engine's own table has changed.
    on_devices: Option<Table>,
    has_passed_trial: bool,
    /// This rank's vote, and then the outcome.
    ballot: u8,
}

impl Agreement {
    /// It is boxed so that the ballot keeps its address.
    pub(super) fn new(table: &Table) -> Box<Agreement> {
        Box::new(Agreement {
            votes: Table::new(table.topology().clone(), false, None),
            on_devices: None,
            has_passed_trial: false,
            ballot: 0,
        })
    }

    pub(super) fn forget_table(&mut self) {
        self.on_devices = None;
    }

    /// The table for calls on devices, once the trial has passed.
    pub(super) fn table(&self) -> Option<&Table> {
        self.on_devices.as_ref().filter(|_| self.has_passed_trial)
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
        self.vote(scratch.is_some(), Stage::Vote, transports)
    }

    fn vote(
        &mut self,
        is_in_favour: bool,
        stage: Stage,
        transports: &mut Transports,
    ) -> Result<(), Box<Fault>> {
        let Some(agreement) = &mut self.agreement else { return Ok(()) };
        agreement.ballot = is_in_favour.into();
        let ballot = std::slice::from_mut(&mut agreement.ballot);
        let size = self.table.topology().size();
        let vote = describe(&Request::all_reduce_in_place(ballot, Op::BitAnd), self.rank, size);
        let schedule =
            agreement.votes.schedule(self.rank, &vote.signature, vote.shape, vote.layout());
        self.defer_to(vote, preamble::Stage::Agreement(stage), transports)?;
        self.run(schedule, transports)
    }

    /// Starts what follows the vote or trial that has just ended.
    pub(super) fn follow_agreement(
        &mut self,
        stage: Stage,
        has_used_the_host: bool,
        transports: &mut Transports,
    ) -> Result<(), Box<Fault>> {
        let Some(agreement) = &mut self.agreement else { return Ok(()) };
        let is_carried = agreement.ballot == 1;
        match stage {
            Stage::Trial => return self.vote(!has_used_the_host, Stage::VoteOnTrial, transports),
            Stage::Vote if is_carried && !agreement.has_passed_trial => {
                let steps = agreement.on_devices.as_ref().map(|table| table.trial_steps(self.rank));
                self.begin_preamble(preamble::Stage::Agreement(Stage::Trial));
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
        self.backends.open[self.backend].handle_agreement(is_carried);
        self.run(schedule, transports)
    }
}
