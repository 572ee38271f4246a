//! Makes a new group out of a running one: by `split`, or by `shrink`.

use std::sync::Arc;

use ringspan_proto::PeerTable;
use ringspan_proto::control::{Cause, Command, Failure, Service, Survivors, Volunteer};
use ringspan_proto::transport::shm::Mailbox;

use super::config::{Aggregation, Config};
use super::nics::Nics;
use super::rendezvous::Membership;
use super::split::{SplitInfo, Subgroup};
use super::start::{Group, start};
use super::transport_plan::TransportPlan;
use crate::call::Request;
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::failure::report;
use crate::rank::Rank;

/// Where a communicator from [`shrink`](crate::Communicator::shrink) came from. It is the same on all its ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lineage {
    /// For each rank, its number in the group before.
    pub old_ranks: Vec<usize>,
    /// The number of the last collective of that group that all of them completed, or 0 if there is
    /// none. Some may have completed the next one too. See [`last_call`](crate::Communicator::last_call).
    pub last_call: u64,
}

impl From<&Survivors> for Lineage {
    fn from(survivors: &Survivors) -> Lineage {
        let old_ranks = survivors.old_ranks.iter().map(|rank| *rank as usize).collect();
        Lineage { old_ranks, last_call: survivors.last_call }
    }
}

/// Leaves a group, and joins that of its survivors.
pub(crate) fn shrink(
    old: &mut Driver,
    config: &Config,
    mailbox: Option<Mailbox>,
) -> Result<(Group, Lineage)> {
    let service = old.retire()?;
    // Idle slots would keep their memory locked on NICs that the new group may not use.
    config.job_shared.iter().for_each(|job_shared| job_shared.slots.clear());
    let nics = Nics::open(config).unwrap_or_else(Nics::none);
    let (membership, lineage) = match service {
        Some(service) => {
            let survivors = old.elect(&service, volunteer(old.rank(), &nics, config)?)?;
            let started = Membership::await_start(service, || Ok(()))?;
            (started.map_err(report::explain_startup)?, Lineage::from(&survivors))
        }
        None => {
            let lineage = Lineage { old_ranks: vec![0], last_call: old.rank().last_call() };
            (Membership::alone(Arc::clone(old.rank().peer_table())), lineage)
        }
    };
    let rank = lineage.old_ranks.partition_point(|old| *old < config.rank);
    let size = lineage.old_ranks.len();
    let mut config = Config { rank, size, aggregation_is_optional: true, ..config.clone() };
    // If the old group failed as it joined its trees, its ranks may differ on which of those work.
    config.known_trees.faulty.clear();
    // A node that has failed is found out as it is joined, but SHARP might fail again only later.
    config.known_trees.has_failed_test |= !matches!(config.aggregation, Aggregation::Nodes(_))
        && matches!(old.rank().watch().verdict(), Some(Failure { cause: Cause::Tree { .. }, .. }));
    let (timeout, abort) = (old.rank().watch().timeout(), old.abort_handle());
    // A group that fails now is still returned, so that its members can shrink again.
    let group = start(config, timeout, membership, (mailbox, nics), &mut || abort.is_requested())?;
    Ok((group, lineage))
}

/// Builds this rank's request to join the shrunk group. It fails if the rank could no longer be
/// connected with these NICs. The rank must then stay out, so that the others can go on.
pub(crate) fn volunteer(rank: &Rank, nics: &Nics, config: &Config) -> Result<Volunteer> {
    let mut peer_table = PeerTable::clone(rank.peer_table());
    let old_gbps = std::mem::replace(&mut peer_table.peers[config.rank].rdma_gbps, nics.gbps());
    TransportPlan::choose(&peer_table.into(), config.transport)
        .map_err(|reason| Error::Startup { reason })?;
    let rdma_gbps = Some(nics.gbps()).filter(|new| *new != old_gbps);
    Ok(Volunteer { last_call: rank.last_call(), rdma_gbps, timeout: config.timeout })
}

/// Makes the group of the ranks that pass this `color`.
pub(crate) fn split(
    parent: &mut Driver,
    config: &Config,
    color: Option<usize>,
    key: usize,
) -> Result<Option<Group>> {
    let opened = color.map(|_| open_like(parent.rank(), config)).transpose();
    let opened = opened.unwrap_or_else(|error| fail(parent, &error));
    let mut own = SplitInfo::default();
    if let (Some(color), Some((mailbox, nics))) = (color, &opened) {
        let mailbox_name = mailbox.as_ref().map(|it| it.identity().1);
        own = SplitInfo::new(color, key, mailbox_name, nics.gbps().ok());
    }
    let seq = parent.rank().next_collective();
    let mut gathered = vec![SplitInfo::default(); config.size];
    parent.run(&Request::all_gather(&[own], &mut gathered).for_split())?;

    let subgroup = Subgroup::of(parent.rank(), seq, &gathered);
    let child =
        subgroup.as_ref().zip(opened).map(|(it, parts)| Child::open(parent, config, it, parts));
    let child = child.transpose().unwrap_or_else(|error| fail(parent, &error));
    if let Err(error) = parent.run(&Request::barrier().for_split()) {
        if let Some((service, subgroup)) = child.as_ref().and_then(Child::service).zip(subgroup) {
            let failure = subgroup.failure(parent.rank().watch().verdict(), &error);
            service.command(Command::Fail(failure));
        }
        return Err(error);
    }
    child.map(|child| child.start(parent)).transpose()
}

/// Fails the parent of a split, so that its next collective ends on every rank.
fn fail<T>(parent: &mut Driver, error: &Error) -> Option<T> {
    parent.rank_mut().fail_split(format!("it cannot make its new group: {error}"));
    None
}

/// Opens a mailbox and NICs for a new group, which uses the same kinds of transport as its parent.
fn open_like(parent: &Rank, config: &Config) -> Result<(Option<Mailbox>, Nics)> {
    let mailbox =
        parent.peer_table().peers[config.rank].node.map(|(node, _)| Mailbox::open_on(node));
    Ok((mailbox.transpose().map_err(Error::system)?, Nics::inherit(parent, config)?))
}

/// The new group of a split, at the parent's barrier.
enum Child {
    Started(Box<Group>),
    /// It must first find its rails, as its parent does not use verbs. Its members cannot talk before
    /// the barrier, so a failure from here on is theirs alone.
    Waiting(Box<Config>, Membership, (Option<Mailbox>, Nics)),
}

impl Child {
    fn open(
        parent: &mut Driver,
        config: &Config,
        subgroup: &Subgroup,
        parts: (Option<Mailbox>, Nics),
    ) -> Result<Child> {
        let peer_table = Arc::clone(&subgroup.peer_table);
        let (rank, size) = (subgroup.rank as usize, peer_table.peers.len());
        let mut config = Config { rank, size, aggregation_is_optional: true, ..config.clone() };
        config.job_shared.get_or_insert_default().is_subgroup = true;
        let needs_survey = parent.rank().transports().nics().next().is_none()
            && TransportPlan::choose(&peer_table, config.transport)
                .is_ok_and(|plan| plan.verbs_nodes().is_some());
        let membership = match parent.service().filter(|_| size > 1) {
            Some(service) => {
                let service = service.open(subgroup.rank, peer_table);
                Membership::await_start(service, || Ok(()))?.map_err(report::explain_startup)?
            }
            None => Membership::alone(peer_table),
        };
        let child = Child::Waiting(Box::new(config), membership, parts);
        if needs_survey { Ok(child) } else { Ok(Child::Started(Box::new(child.start(parent)?))) }
    }

    fn service(&self) -> Option<&Service> {
        match self {
            Child::Started(group) => group.driver.service(),
            Child::Waiting(_, membership, _) => membership.service.as_ref(),
        }
    }

    fn start(self, parent: &mut Driver) -> Result<Group> {
        match self {
            Child::Started(group) => Ok(*group),
            Child::Waiting(config, membership, parts) => {
                let timeout = parent.rank().watch().timeout();
                let must_stop = &mut || parent.has_failed();
                start(*config, timeout, membership, parts, must_stop)?.unless_failed()
            }
        }
    }
}
