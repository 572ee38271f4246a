//! Collectives that run inside the network.
//!
//! A back end is a peer of each node's leader, which takes a call's [pieces](crate::schedule::Stream)
//! and gives back results, so the engine runs its calls as it does any other. What is particular to
//! one is how it starts. All ranks then take the same steps:
//!
//! 1. The back end says what it serves, and the ranks vote.
//! 2. A call with a known answer proves each collective, and each reduction that another maker
//!    computes, under a deadline. They vote again.
//! 3. They time an allreduce through the tree and on the hosts, which tells the table when to use it.

mod nodes;
#[allow(unsafe_code)]
mod sharp;
mod trial;

use std::time::Duration;

use crate::element::{Dtype, Op};
use crate::schedule::{Collective, Framing, Menu, Offer, Stream};
use crate::{Aggregation, Communicator, Error, Result};

/// The start-up's own calls are numbered from here, so that the user's first can be number 1 and
/// still come later.
pub(crate) const FIRST_SEQ: u64 = 3 << 62;
/// The longest that a back end may take over one step of its start.
const STEP_TIME: Duration = Duration::from_secs(30);

/// What all ranks have agreed, or the reason of the first that has objected.
type Agreed<T> = Result<std::result::Result<T, String>>;

/// A back end that has started.
struct Backend {
    name: String,
    menu: Menu,
    framing: Framing,
    /// Why it does not serve more.
    limits: Vec<String>,
    /// Otherwise each of its types and operators must be proved.
    has_our_kernels: bool,
}

/// Starts the back end that the settings ask for, on a group that has made no call yet.
pub(crate) fn attach(mut comm: Communicator) -> Result<Communicator> {
    let may_offload = comm.driver.lock().rank.roster.cards.iter().all(|card| card.may_offload);
    let nodes = comm.driver.lock().rank.engine.topology().nodes();
    let unused = match comm.config.aggregation {
        Aggregation::Off => Some("RINGSPAN_AGGREGATION is off"),
        _ if nodes == 1 => Some("all ranks are on one node"),
        Aggregation::Auto if !may_offload => Some("SHARP needs InfiniBand on every rank"),
        _ => None,
    };
    if let Some(why) = unused {
        if comm.rank() == 0
            && !matches!(comm.config.aggregation, Aggregation::Auto | Aggregation::Off)
        {
            tracing::warn!("RINGSPAN_AGGREGATION has no effect, since {why}");
        }
        comm.aggregation = format!("none: {why}");
        return Ok(comm);
    }
    comm.driver.lock().rank.renumber(FIRST_SEQ);
    // The other ranks wait in a vote while a leader takes a step.
    comm.driver.lock().rank.watch.timeout = comm.config.timeout.max(2 * STEP_TIME);
    let is_optional = comm.config.aggregation == Aggregation::Auto;
    let reason = match start(&mut comm) {
        Ok(Ok(description)) => {
            comm.aggregation = description;
            return Ok(open(comm));
        }
        Ok(Err(reason)) => reason,
        // A call that is stuck in a tree has poisoned the group, which all ranks then make again.
        Err(Error::Aggregation { node, reason, .. }) if is_optional => {
            let again = comm.shrink()?;
            if again.size() < comm.size() {
                return Err(Error::Startup {
                    reason: "a rank was lost while SHARP was tried".into(),
                });
            }
            comm = again;
            comm.lineage = None;
            format!("{node} {reason}")
        }
        Err(error) => return Err(error),
    };
    if !is_optional {
        let wanted = &comm.config.aggregation;
        return Err(Error::Startup {
            reason: format!("RINGSPAN_AGGREGATION is {wanted}, but {reason}"),
        });
    }
    match comm.rank() {
        0 if comm.config.sharp_shim.is_none() && reason.contains(sharp::NO_SHIM) => {
            tracing::info!("not using SHARP: {reason}");
        }
        0 => tracing::warn!("not using SHARP: {reason}"),
        _ => {}
    }
    comm.driver.lock().rank.set_offer(None);
    comm.driver.lock().rank.mesh.set_switch(None);
    comm.aggregation = format!("none: {reason}");
    Ok(open(comm))
}

/// Hands a group over to its user, as if it had made no call.
fn open(comm: Communicator) -> Communicator {
    comm.driver.lock().rank.renumber(1);
    comm.driver.lock().rank.force(comm.config.algorithm);
    comm.driver.lock().rank.watch.timeout = comm.config.timeout;
    comm
}

/// Gives a description of what is offloaded.
fn start(comm: &mut Communicator) -> Agreed<String> {
    let patience = STEP_TIME.min(comm.config.timeout);
    let started = match comm.config.aggregation {
        Aggregation::Nodes(_) => nodes::start(comm, patience)?,
        _ => sharp::start(comm, patience)?,
    };
    let Backend { name, menu, framing, mut limits, has_our_kernels } = match started {
        Ok(backend) => backend,
        Err(reason) => return Ok(Err(reason)),
    };
    let mut menu = intersect(comm, menu)?;
    if comm.config.reproducible {
        menu =
            Menu::new(|it| menu.has(it), |dtype, op| menu.reduces(dtype, op) && !dtype.is_float());
        limits.push("floats stay on the hosts, since a tree has its own order of summation".into());
    }
    if !menu.reduces(Dtype::I32, Op::Sum) {
        return Ok(Err(format!("{name} cannot add 32-bit integers")));
    }
    // Until it has been timed, a tree counts as free.
    let mut offer = Offer { menu, framing, latency_ns: 0.0, ns_per_byte: 0.0, stages: 0.0 };
    let proven = trial::prove(comm, &offer, !has_our_kernels, patience / 3)?;
    offer.menu = intersect(comm, proven)?;
    let failed = Stream::COLLECTIVES.into_iter().filter(|it| menu.has(*it) && !offer.menu.has(*it));
    limits.extend(failed.map(|it| format!("{} gave a wrong answer", it.name())));
    let wrong = Menu::new(|_| false, |it, op| menu.reduces(it, op) && !offer.menu.reduces(it, op));
    limits.extend(reductions(&wrong).into_iter().map(|it| format!("{it} gave a wrong answer")));
    if !offer.menu.has(Collective::AllReduce) || !offer.menu.reduces(Dtype::I32, Op::Sum) {
        return Ok(Err(format!("{name} cannot be trusted: {}", limits.join("; "))));
    }
    if comm.config.algorithm != Some(crate::Algorithm::Aggregation) {
        comm.driver.lock().rank.watch.timeout = patience;
        trial::time(comm, &mut offer)?;
    }
    let description = describe(&name, &offer.menu, &limits);
    comm.driver.lock().rank.set_offer(Some(offer));
    Ok(Ok(description))
}

/// What is on the menus of all ranks.
fn intersect(comm: &mut Communicator, mut menu: Menu) -> Result<Menu> {
    comm.all_reduce_in_place(bytemuck::bytes_of_mut(&mut menu), Op::BitAnd)?;
    Ok(menu)
}

/// Gives every rank its own value if none has an objection, and otherwise the first objection.
fn agree<T>(comm: &mut Communicator, own: std::result::Result<T, String>) -> Agreed<T> {
    let mut first = [if own.is_ok() { u64::MAX } else { comm.rank() as u64 }];
    comm.all_reduce_in_place(&mut first, Op::Min)?;
    let Some(first) = usize::try_from(first[0]).ok().filter(|rank| *rank < comm.size()) else {
        return Ok(own);
    };
    let mut text = own.err().unwrap_or_default().into_bytes();
    text.resize(1024, 0);
    comm.broadcast(&mut text, first)?;
    Ok(Err(format!("on rank {first}, {}", String::from_utf8_lossy(&text).trim_end_matches('\0'))))
}

fn describe(name: &str, menu: &Menu, limits: &[String]) -> String {
    let served = Stream::COLLECTIVES.into_iter().filter(|it| menu.has(*it)).map(|it| it.name());
    let served = format!("{name} serves {}", Vec::from_iter(served).join(" "));
    [&[served], &reductions(menu)[..], limits].concat().join("; ")
}

/// Such as `Sum Min of i8 u8`, with one entry for each set of operators.
fn reductions(menu: &Menu) -> Vec<String> {
    let mut groups: Vec<(u8, Vec<&str>)> = Vec::new();
    for (dtype, ops) in Dtype::ALL.into_iter().zip(menu.ops).filter(|(_, ops)| *ops != 0) {
        match groups.iter_mut().find(|(theirs, _)| *theirs == ops) {
            Some((_, dtypes)) => dtypes.push(dtype.name()),
            None => groups.push((ops, vec![dtype.name()])),
        }
    }
    let reductions = groups.iter().map(|(ops, dtypes)| {
        let ops = Op::ALL.iter().filter(|op| ops >> **op as u8 & 1 == 1).map(Op::to_string);
        format!("{} of {}", Vec::from_iter(ops).join(" "), dtypes.join(" "))
    });
    reductions.collect()
}
