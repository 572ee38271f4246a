//! Starts the trees that the settings ask for, or says why the group runs on the hosts.

use std::time::Duration;

use ringspan_element::{Dtype, Op};

use super::vote::{
    Objection, ObjectionKind, StartError, StartedTree, intersect, reject, replace_timeout,
};
use super::{nodes, sharp, trial};
use crate::bootstrap::{self, Aggregation, Config, Group};
use crate::driver::{AbortHandle, Driver};
use crate::error::Error;
use crate::failure::report::FIRST_STARTUP_SEQ;
use crate::schedule::{Capabilities, Collective, TreeModel};

/// The longest that a tree may take over one step of its start.
const STEP_TIME: Duration = Duration::from_secs(30);

/// The same for aggregation nodes that a group can do without.
const OPTIONAL_STEP_TIME: Duration = Duration::from_secs(10);

/// Where a group comes from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    /// A start-up or a split.
    New,
    /// Such a group is returned even if it fails meanwhile, so that its members can shrink again.
    Shrink,
}

/// Starts the trees for a group that has made no call yet. Returns the group, and a description of
/// what the trees serve.
pub(crate) fn attach(
    mut group: Group,
    origin: Origin,
    abort: Option<AbortHandle>,
) -> Result<(Group, String), Error> {
    if let Some(why) = why_unused(&group) {
        let is_asked_for =
            !matches!(group.config.aggregation, Aggregation::Auto | Aggregation::Off);
        if is_asked_for && !group.config.aggregation_is_optional && group.config.rank == 0 {
            tracing::warn!("RINGSPAN_AGGREGATION has no effect, since {why}");
        }
        return Ok((group, format!("none: {why}")));
    }
    group.driver.set_startup_abort(abort);
    // The survey of the rails has had the first number.
    group.driver.rank_mut().renumber(FIRST_STARTUP_SEQ + 1);
    // While a leader takes a step, the other ranks wait in a vote, which must not time out.
    replace_timeout(&mut group.driver, group.config.timeout.max(2 * STEP_TIME));
    let description = match start_or_do_without(&mut group, origin) {
        Ok(description) => description,
        Err(error) => {
            group.driver.close();
            return Err(error);
        }
    };
    // Restart the numbering, since from its user's point of view the group has made no call.
    group.driver.set_startup_abort(None);
    group.driver.rank_mut().renumber(1);
    group.driver.rank_mut().force(group.config.algorithm);
    replace_timeout(&mut group.driver, group.config.timeout);
    Ok((group, description))
}

fn why_unused(group: &Group) -> Option<&'static str> {
    let rank = group.driver.rank();
    let may_offload = rank.peer_table().peers.iter().all(|peer| peer.may_offload);
    let is_subgroup = group.config.job_shared.as_ref().is_some_and(|it| it.is_subgroup);
    match group.config.aggregation {
        Aggregation::Off => Some("RINGSPAN_AGGREGATION is off"),
        _ if rank.engine().topology().nodes() == 1 => Some("all ranks are on one node"),
        Aggregation::Nodes(_) => None,
        // A job that names SHARP tries it on any fabric, and gets the reason if that fails.
        Aggregation::Sharp if !is_subgroup => None,
        _ => (!may_offload).then_some("SHARP needs InfiniBand on every rank"),
    }
}

fn start_or_do_without(group: &mut Group, origin: Origin) -> Result<String, Error> {
    let is_optional =
        group.config.aggregation == Aggregation::Auto || group.config.aggregation_is_optional;
    let objection = match start(&mut group.driver, &mut group.config) {
        Ok(description) => return Ok(description),
        Err(StartError::Rejected(objection)) => objection,
        Err(StartError::Failed(error))
            if origin == Origin::Shrink && group.driver.rank().is_poisoned() =>
        {
            group.config.known_trees.has_failed_test |= matches!(error, Error::Aggregation { .. });
            return Ok(format!("none: {error}"));
        }
        // A call that got stuck in the tree has poisoned the group, so all ranks form it again.
        Err(StartError::Failed(Error::Aggregation { node, reason, .. })) if is_optional => {
            let size = group.config.size;
            (*group, _) =
                bootstrap::shrink(&mut group.driver, &group.config, group.mailbox.take())?;
            if group.config.size < size {
                let reason = "a rank was lost while an aggregation tree was tried".into();
                return Err(Error::Startup { reason });
            }
            Objection::new(format!("{node} {reason}"))
        }
        Err(StartError::Failed(error)) => return Err(error),
    };
    let (config, reason) = (&group.config, objection.reason);
    if !is_optional && objection.kind != ObjectionKind::Full {
        let reason = format!("RINGSPAN_AGGREGATION is {}, but {reason}", config.aggregation);
        return Err(Error::Startup { reason });
    }
    let what = if matches!(config.aggregation, Aggregation::Nodes(_)) {
        "aggregation nodes"
    } else {
        "SHARP"
    };
    match config.rank {
        0 if objection.kind == ObjectionKind::NotInstalled && config.sharp_shim.is_none() => {
            tracing::info!("not using {what}: {reason}");
        }
        0 => tracing::warn!("not using {what}: {reason}"),
        _ => {}
    }
    group.driver.set_uplinks(Vec::new());
    group.driver.rank_mut().set_tree(None);
    group.driver.rank_mut().transports_mut().remove_last(sharp::NAME);
    Ok(format!("none: {reason}"))
}

/// Starts a tree and tests it. Returns a description of what it serves.
fn start(driver: &mut Driver, config: &mut Config) -> Result<String, StartError> {
    let has_nodes = matches!(config.aggregation, Aggregation::Nodes(_));
    let (patience, test_time) = match STEP_TIME.min(config.timeout) {
        // A timeout that suits a running job's calls is no measure of a node that is busy with other groups.
        _ if has_nodes && config.aggregation_is_optional => {
            (OPTIONAL_STEP_TIME, OPTIONAL_STEP_TIME)
        }
        patience => (patience, patience / 3),
    };
    let started = match has_nodes {
        true => nodes::start(driver, config, patience)?,
        false => sharp::start(driver, config, patience)?,
    };
    let StartedTree { name, capabilities, framing, cost, mut limits, has_our_kernels } = started;
    let mut claimed = intersect(driver, capabilities)?;
    if config.reproducible {
        let is_exact = |dtype: Dtype, op| claimed.reduces(dtype, op) && !dtype.is_float();
        claimed = Capabilities::new(|collective| claimed.has(collective), is_exact);
        limits.push("floats stay on the hosts, since a tree has its own order of summation".into());
    }
    if !claimed.reduces(Dtype::I32, Op::Sum) {
        return reject(format!("{name} cannot add 32-bit integers"));
    }
    let model = TreeModel { capabilities: claimed, framing, cost };
    let proven = trial::prove(driver, &model, !has_our_kernels, test_time)?;
    let proven = intersect(driver, proven)?;
    let wrong = claimed.without(&proven);
    let wrong = wrong.collectives().map(|it| it.name().to_owned()).chain(reductions(&wrong));
    limits.extend(wrong.map(|name| format!("{name} gave a wrong answer")));
    if !proven.has(Collective::AllReduce) || !proven.reduces(Dtype::I32, Op::Sum) {
        return reject(format!("{name} cannot be trusted: {}", limits.join("; ")));
    }
    driver.rank_mut().set_tree(Some(TreeModel { capabilities: proven, ..model }));
    let served = Vec::from_iter(proven.collectives().map(Collective::name)).join(" ");
    Ok([vec![format!("{name} serves {served}")], reductions(&proven), limits].concat().join("; "))
}

/// Describes the reductions, with one entry for each set of operators, such as `Sum Min of i8 u8`.
fn reductions(capabilities: &Capabilities) -> Vec<String> {
    let mut dtypes_by_ops: Vec<(String, Vec<&str>)> = Vec::new();
    for dtype in Dtype::ALL {
        let ops = Vec::from_iter(capabilities.ops(dtype).map(|op| op.to_string())).join(" ");
        match dtypes_by_ops.iter_mut().find(|(theirs, _)| *theirs == ops) {
            Some((_, dtypes)) => dtypes.push(dtype.name()),
            None if ops.is_empty() => {}
            None => dtypes_by_ops.push((ops, vec![dtype.name()])),
        }
    }
    dtypes_by_ops.iter().map(|(ops, dtypes)| format!("{ops} of {}", dtypes.join(" "))).collect()
}
