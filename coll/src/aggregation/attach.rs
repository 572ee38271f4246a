//! Starts the trees that the settings ask for, or says why the group runs on the hosts.

use std::time::Duration;

use ringspan_element::{Dtype, Op};

use super::vote::{Agreed, StartedTree, intersect, replace_timeout};
use super::{nodes, sharp, trial};
use crate::bootstrap::{self, Aggregation, Config, Group};
use crate::driver::{AbortHandle, Driver};
use crate::error::{Error, Result};
use crate::failure::report::FIRST_STARTUP_SEQ;
use crate::schedule::{Algorithm, Capabilities, Collective, Stream, TreeModel};

/// The longest that a tree may take over one step of its start.
const STEP_TIME: Duration = Duration::from_secs(30);

/// Takes a group that has made no call yet, and gives it back with what a tree serves, in words.
pub(crate) fn attach(mut group: Group, abort: Option<AbortHandle>) -> Result<(Group, String)> {
    if let Some(why) = why_unused(&group) {
        let is_asked_for =
            !matches!(group.config.aggregation, Aggregation::Auto | Aggregation::Off);
        if is_asked_for && group.config.rank == 0 {
            tracing::warn!("RINGSPAN_AGGREGATION has no effect, since {why}");
        }
        return Ok((group, format!("none: {why}")));
    }
    group.driver.set_startup_abort(abort);
    group.driver.rank_mut().renumber(FIRST_STARTUP_SEQ);
    // The other ranks wait in a vote while a leader takes a step.
    replace_timeout(&mut group.driver, group.config.timeout.max(2 * STEP_TIME));
    let description = match start_or_do_without(&mut group) {
        Ok(description) => description,
        Err(error) => {
            group.driver.close();
            return Err(error);
        }
    };
    // To its user, the group has made no call.
    group.driver.set_startup_abort(None);
    group.driver.rank_mut().renumber(1);
    group.driver.rank_mut().force(group.config.algorithm);
    replace_timeout(&mut group.driver, group.config.timeout);
    Ok((group, description))
}

fn why_unused(group: &Group) -> Option<&'static str> {
    let rank = group.driver.rank();
    let may_offload = rank.peer_table().peers.iter().all(|peer| peer.may_offload);
    match group.config.aggregation {
        Aggregation::Off => Some("RINGSPAN_AGGREGATION is off"),
        _ if rank.engine().topology().nodes() == 1 => Some("all ranks are on one node"),
        Aggregation::Auto if !may_offload => Some("SHARP needs InfiniBand on every rank"),
        _ => None,
    }
}

fn start_or_do_without(group: &mut Group) -> Result<String> {
    let is_optional = group.config.aggregation == Aggregation::Auto;
    let objection = match start(&mut group.driver, &group.config) {
        Ok(Ok(description)) => return Ok(description),
        Ok(Err(objection)) => objection,
        // A call that is stuck in a tree has poisoned the group, which all ranks then make again.
        Err(Error::Aggregation { node, reason, .. }) if is_optional => {
            let size = group.config.size;
            (*group, _) =
                bootstrap::shrink(&mut group.driver, &group.config, group.mailbox.take())?;
            if group.config.size < size {
                let reason = "a rank was lost while SHARP was tried".into();
                return Err(Error::Startup { reason });
            }
            format!("{node} {reason}").into()
        }
        Err(error) => return Err(error),
    };
    let (config, reason) = (&group.config, objection.reason);
    if !is_optional {
        let reason = format!("RINGSPAN_AGGREGATION is {}, but {reason}", config.aggregation);
        return Err(Error::Startup { reason });
    }
    match config.rank {
        0 if objection.is_not_installed && config.sharp_shim.is_none() => {
            tracing::info!("not using SHARP: {reason}");
        }
        0 => tracing::warn!("not using SHARP: {reason}"),
        _ => {}
    }
    group.driver.rank_mut().set_tree(None);
    group.driver.rank_mut().transports_mut().remove_last(sharp::NAME);
    Ok(format!("none: {reason}"))
}

/// Starts a tree, proves it and times it. Gives a description of what it serves.
fn start(driver: &mut Driver, config: &Config) -> Agreed<String> {
    let patience = STEP_TIME.min(config.timeout);
    let started = match config.aggregation {
        Aggregation::Nodes(_) => nodes::start(driver, config, patience)?,
        _ => sharp::start(driver, config, patience)?,
    };
    let StartedTree { name, capabilities, framing, mut limits, has_our_kernels } = match started {
        Ok(tree) => tree,
        Err(objection) => return Ok(Err(objection)),
    };
    let mut claimed = intersect(driver, capabilities)?;
    if config.reproducible {
        let is_exact = |dtype: Dtype, op| claimed.reduces(dtype, op) && !dtype.is_float();
        claimed = Capabilities::new(|collective| claimed.has(collective), is_exact);
        limits.push("floats stay on the hosts, since a tree has its own order of summation".into());
    }
    if !claimed.reduces(Dtype::I32, Op::Sum) {
        return Ok(Err(format!("{name} cannot add 32-bit integers").into()));
    }
    // Until it has been timed, a tree counts as free.
    let mut model = TreeModel {
        capabilities: claimed,
        framing,
        latency_ns: 0.0,
        ns_per_byte: 0.0,
        stages: 0.0,
    };
    let proven = trial::prove(driver, &model, !has_our_kernels, patience / 3)?;
    let proven = intersect(driver, proven)?;
    model.capabilities = proven;
    limits.extend(wrong_answers(&claimed, &proven));
    if !proven.has(Collective::AllReduce) || !proven.reduces(Dtype::I32, Op::Sum) {
        return Ok(Err(format!("{name} cannot be trusted: {}", limits.join("; ")).into()));
    }
    if config.algorithm != Some(Algorithm::Aggregation) {
        replace_timeout(driver, patience);
        trial::time(driver, &mut model)?;
    }
    driver.rank_mut().set_tree(Some(model));
    Ok(Ok(describe(&name, &proven, &limits)))
}

fn wrong_answers(claimed: &Capabilities, proven: &Capabilities) -> impl Iterator<Item = String> {
    let is_wrong = |dtype, op| claimed.reduces(dtype, op) && !proven.reduces(dtype, op);
    let collectives =
        Stream::COLLECTIVES.into_iter().filter(|it| claimed.has(*it) && !proven.has(*it));
    let names = collectives.map(|collective| collective.name().to_owned());
    let reductions = reductions(&Capabilities::new(|_| false, is_wrong));
    names.chain(reductions).map(|name| format!("{name} gave a wrong answer"))
}

fn describe(name: &str, capabilities: &Capabilities, limits: &[String]) -> String {
    let served = capabilities.collectives().map(Collective::name);
    let served = format!("{name} serves {}", Vec::from_iter(served).join(" "));
    [&[served], &reductions(capabilities)[..], limits].concat().join("; ")
}

/// Such as `Sum Min of i8 u8`, with one entry for each set of operators.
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
