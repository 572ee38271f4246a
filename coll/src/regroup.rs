//! Makes new groups out of a communicator's ranks: by choice, or of those that are left.

use std::sync::Arc;

use ringspan_proto::Mailbox;
use ringspan_proto::control::{Command, Survivors};

use crate::driver::Driver;
use crate::meeting::Membership;
use crate::nics::Nics;
use crate::request::{Purpose, Request};
use crate::split::{Subgroup, Wish};
use crate::{Aggregation, Communicator, Config, Error, Result, report, setup};

/// Where a communicator from [`Communicator::shrink`] came from. It is the same on all its ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lineage {
    /// For each rank, its number in the group before.
    pub old_ranks: Vec<usize>,
    /// The number of the last collective of that group that all of them completed, or 0 if there is
    /// none. Some may have completed the next one too. See [`Communicator::last_call`].
    pub last_call: u64,
}

impl From<&Survivors> for Lineage {
    fn from(survivors: &Survivors) -> Lineage {
        let old_ranks = survivors.old_ranks.iter().map(|rank| *rank as usize).collect();
        Lineage { old_ranks, last_call: survivors.last_call }
    }
}

impl Communicator {
    /// Makes a group of the ranks that pass the same `color`, ordered by `key` and then by their
    /// rank here. A rank that passes `None` joins none. All ranks must call this.
    ///
    /// The new communicator has the same settings, and shares only the control thread with this one:
    /// the two may be used at once from two threads, and fail apart. It uses SHARP if it can, but no aggregation node.
    ///
    /// # Errors
    ///
    /// As for a collective. If one rank's host refuses what the new group needs, this communicator
    /// fails on all ranks.
    pub fn split(&mut self, color: Option<usize>, key: usize) -> Result<Option<Communicator>> {
        let mut parent = self.driver.enter()?;
        let links = color.map(|_| open_links(&parent, &self.config)).transpose();
        let links = links.unwrap_or_else(|error| fail(&mut parent, &error));
        let wish =
            color.zip(links.as_ref()).map_or_else(Wish::default, |(color, (mailbox, nics))| {
                Wish::new(color, key, mailbox.as_ref().map(|it| it.identity().1), nics.gbps().ok())
            });
        let (seq, mut wishes) = (parent.rank.next_collective(), vec![Wish::default(); self.size()]);
        parent.run(&Request::all_gather(&[wish], &mut wishes).serving(Purpose::Split))?;

        let subgroup = Subgroup::of(parent.rank.seat.rank, &parent.rank.roster, seq, &wishes);
        let child = subgroup.as_ref().zip(links).map(|(subgroup, (mailbox, nics))| {
            start_subgroup(&mut parent, &self.config, subgroup, mailbox, nics)
        });
        let child = child.transpose().unwrap_or_else(|error| fail(&mut parent, &error));
        if let Err(error) = parent.run(&Request::barrier().serving(Purpose::Split)) {
            let service = child.as_ref().and_then(|(driver, _)| driver.service.as_ref());
            if let Some((service, subgroup)) = service.zip(subgroup) {
                service
                    .command(Command::Fail(subgroup.failure(parent.rank.watch.verdict(), &error)));
            }
            return Err(error);
        }
        let offload = |(driver, config)| {
            Communicator::assemble(driver, config, None).offload(Some(parent.abort.clone()))
        };
        child.map(offload).transpose()
    }

    /// Makes a communicator of the ranks that are left after a failure, in their old order. All of
    /// them must call this, and they agree on the members. [`Communicator::lineage`]
    /// says who those are and how far they had come.
    ///
    /// A rank that still runs but does not come is waited for until the timeout, unless a call has
    /// timed out on it already. A rank that dies meanwhile may be a member; the next call then
    /// fails, and the survivors shrink again. NICs and their addresses are looked up afresh, and
    /// no aggregation tree is used.
    ///
    /// Whatever the outcome, this communicator is of no further use. If it had not failed, calls on
    /// the other ranks end with [`Error::Aborted`].
    ///
    /// # Errors
    ///
    /// [`Error::Excluded`] if the others have gone on without this rank, and [`Error::NoMajority`]
    /// unless more than half of the ranks that no survivor has seen end take part. Also if the
    /// links that still work cannot connect this rank.
    pub fn shrink(&mut self) -> Result<Communicator> {
        let (driver, config, lineage) = setup::shrink(&mut *self.driver.enter()?, &self.config)?;
        Ok(Communicator::assemble(driver, config, Some(lineage)))
    }

    /// The origin of a communicator that [`Communicator::shrink`] has made.
    pub fn lineage(&self) -> Option<&Lineage> {
        self.lineage.as_ref()
    }
}

/// Fails the parent of a split, so that its next collective ends on every rank.
fn fail<T>(parent: &mut Driver, error: &Error) -> Option<T> {
    parent.rank.fail_split(format!("it cannot make its new group: {error}"));
    None
}

/// A new group has the kinds of link that its parent has.
fn open_links(parent: &Driver, config: &Config) -> Result<(Option<Mailbox>, Nics)> {
    let mailbox = parent.rank.roster.cards[config.rank].node.map(|_| Mailbox::open());
    Ok((mailbox.transpose().map_err(Error::system)?, Nics::open(config)?))
}

fn start_subgroup(
    parent: &mut Driver,
    config: &Config,
    subgroup: &Subgroup,
    mailbox: Option<Mailbox>,
    nics: Nics,
) -> Result<(Driver, Config)> {
    let roster = Arc::clone(&subgroup.roster);
    // An aggregation node serves one group at a time, and a switch may have no tree to spare.
    let aggregation = match config.aggregation {
        Aggregation::Auto | Aggregation::Sharp => Aggregation::Auto,
        _ => Aggregation::Off,
    };
    let (rank, size) = (subgroup.rank as usize, roster.cards.len());
    let config = Config { rank, size, aggregation, ..config.clone() };
    let membership = match parent.service.as_ref().filter(|_| size > 1) {
        Some(service) => {
            let service = service.open(subgroup.rank, roster).map_err(Error::system)?;
            Membership::await_start(service, || Ok(()))?.map_err(report::explain_startup)?
        }
        None => Membership::alone(roster),
    };
    let mut driver = setup::start(&config, membership, mailbox, nics)?;
    driver.rank.watch.is_timeout_overridden = parent.rank.watch.is_timeout_overridden;
    driver.await_links(|| parent.has_failed());
    Ok((driver, config))
}
