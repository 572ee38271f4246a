//! Starts SHARP on each node's leader. Its start-up makes exchanges among the leaders, which all
//! ranks carry out in step, so that one leader's failure reaches the others in the next round.

use std::time::Duration;

use ringspan_element::Op;

use super::exchange::{Exchange, Features, Start};
use super::link::Link;
use super::session::{Options, Session};
use super::shared::SLOT_BYTES;
use crate::aggregation::vote::{Agreed, Objection, StartedTree, agree};
use crate::bootstrap::Config;
use crate::call::Request;
use crate::driver::Driver;
use crate::error::Result;
use crate::rank::Tree;
use crate::schedule::{Capabilities, Collective, Framing};

const DEFAULT_SHIM: &str = "libringspan_sharp.so";
/// The most that one leader may bring to an exchange.
const EXCHANGE_BYTES: u64 = 1 << 20;
/// A shorter piece of each shard is not worth an operation.
const LEAST_PIECE_BYTES: u64 = 64;

pub(in crate::aggregation) fn start(
    driver: &mut Driver,
    config: &Config,
    patience: Duration,
) -> Agreed<StartedTree> {
    let rank = driver.rank();
    let (own, topology) = (rank.own(), std::sync::Arc::clone(rank.engine().topology()));
    let session = (!topology.led_by(own.rank).is_empty()).then(|| {
        Session::start(Options {
            shim: config.sharp_shim.clone().unwrap_or_else(|| DEFAULT_SHIM.into()),
            job: bytemuck::pod_read_unaligned(&rank.peer_table().job[..8]),
            leader: topology.locate(own.rank).0,
            leaders: topology.nodes(),
            device: rank.transports().nics().next().map(ToString::to_string),
        })
    });
    let leaders =
        Vec::from_iter((0..topology.nodes()).map(|node| topology.ranks_of(node)[0] as usize));
    let features = loop {
        let event = match &session {
            Some(Ok(session)) => match session.poll_start(patience) {
                Start::NoShim(reason) => Err(Objection { reason, is_not_installed: true }),
                Start::Failed(reason) => Err(reason.into()),
                event => Ok(Some(event)),
            },
            Some(Err(reason)) => Err(reason.clone().into()),
            None => Ok(None),
        };
        let event = match agree(driver, event)? {
            Ok(event) => event,
            Err(objection) => return Ok(Err(objection)),
        };
        match (exchange(driver, &leaders, event.as_ref())?, &session, event) {
            (Round::Answer(bytes), Some(Ok(session)), _) => session.answer(bytes),
            (Round::Answer(_), ..) => {}
            (Round::Ready, _, Some(Start::Ready(features))) => break Some(features),
            (Round::Ready, ..) => break None,
            (Round::Apart, ..) => {
                return Ok(Err("SHARP's start-up differs between nodes".to_owned().into()));
            }
        }
    };

    let places = u64::from(topology.nodes()) * u64::from(topology.largest_node);
    let shard_piece_bytes = SLOT_BYTES as u64 / places / LEAST_PIECE_BYTES * LEAST_PIECE_BYTES;
    let framing = Framing {
        trees: 1,
        piece_bytes: SLOT_BYTES as u64,
        shard_piece_bytes,
        is_batched: true,
        steps_at_once: usize::MAX,
    };
    let mut on_all = features.map_or([true; 2], |it| [it.streaming, it.all_gather]).map(u8::from);
    driver.run(&Request::all_reduce_in_place(&mut on_all, Op::Min))?;
    let [streams, gathers] = on_all.map(|flag| flag == 1);
    let limits = [
        (true, "SHARP has no Prod, Avg or broadcast, and its Min and Max of floats may lose a NaN"),
        (!streams, "reduce_scatter and all_gather need streaming trees, which this fabric lacks"),
        (streams && !gathers, "all_gather needs newer switches or a newer SHARP"),
        (shard_piece_bytes == 0, "the job is too large for reduce_scatter and all_gather"),
    ];
    let limits = limits.into_iter().filter(|(applies, _)| *applies).map(|(_, why)| why.to_owned());
    let capabilities = capabilities(features.as_ref(), shard_piece_bytes > 0);
    if let Some(Ok(session)) = session {
        let rank = driver.rank_mut();
        rank.transports_mut().add(Box::new(Link::new(session, topology, own, framing)));
        rank.name_trees(vec![Tree { name: "SHARP".to_owned(), reports_end: false }]);
    }
    let (name, limits) = ("SHARP".to_owned(), limits.collect());
    Ok(Ok(StartedTree { name, capabilities, framing, limits, has_our_kernels: false }))
}

/// A rank that is no leader has no `features`, and objects to nothing.
fn capabilities(features: Option<&Features>, has_room_for_shards: bool) -> Capabilities {
    let all =
        Features { streaming: true, reduce_scatter: true, all_gather: true, dtypes: !0, ops: !0 };
    let &Features { streaming, reduce_scatter, all_gather, dtypes, ops } = features.unwrap_or(&all);
    let has = |collective| match collective {
        Collective::ReduceScatter => reduce_scatter && streaming && has_room_for_shards,
        Collective::AllGather => all_gather && streaming && has_room_for_shards,
        collective => collective != Collective::Broadcast,
    };
    Capabilities::new(has, |dtype, op| {
        let is_offered = dtypes >> dtype as u8 & 1 == 1 && ops >> op as u8 & 1 == 1;
        is_offered && (op == Op::Sum || !dtype.is_float())
    })
}

enum Round {
    Answer(Vec<u8>),
    Ready,
    /// The leaders have asked for different things.
    Apart,
}

fn exchange(driver: &mut Driver, leaders: &[usize], event: Option<&Start>) -> Result<Round> {
    const READY: u64 = 0;
    const BARRIER: u64 = 1;
    const BROADCAST: u64 = 2;
    const GATHER: u64 = 3;
    let (kind, root, own): (_, _, &[u8]) = match event {
        Some(Start::Exchange(Exchange::Barrier)) => (BARRIER, 0, &[]),
        Some(Start::Exchange(Exchange::Broadcast { root, bytes })) => (BROADCAST, *root, bytes),
        Some(Start::Exchange(Exchange::Gather { root, bytes })) => (GATHER, *root, bytes),
        _ => (READY, 0, &[]),
    };
    // The largest of each value and of its complement agree only if all leaders' values do.
    let wish = [kind, root.into(), own.len() as u64];
    let mut wishes = if event.is_some() { [wish, wish.map(|it| !it)] } else { [[0; 3]; 2] };
    driver.run(&Request::all_reduce_in_place(wishes.as_flattened_mut(), Op::Max))?;
    let [[kind, root, bytes], complements] = wishes;
    let root = usize::try_from(root).ok().and_then(|root| leaders.get(root));
    let (Some(root), Ok(len)) = (root, usize::try_from(bytes.min(EXCHANGE_BYTES))) else {
        return Ok(Round::Apart);
    };
    if wishes[0] != complements.map(|it| !it) || bytes > EXCHANGE_BYTES {
        return Ok(Round::Apart);
    }
    let mut answer = own.to_vec();
    match kind {
        READY => return Ok(Round::Ready),
        BROADCAST => {
            answer.resize(len, 0);
            driver.run(&Request::broadcast(&mut answer, *root))?;
        }
        GATHER => {
            let mut counts = vec![0; driver.rank().own().size as usize];
            leaders.iter().for_each(|leader| counts[*leader] = len);
            answer = vec![0; len * leaders.len()];
            driver.run(&Request::all_gather_v(own, &mut answer, &counts))?;
        }
        _ => {}
    }
    Ok(Round::Answer(answer))
}
