//! Puts a failure of the job into words. Its fields come from a peer, so none is trusted as an index.

use ringspan_proto::control::{Abort, Cause, Departure, Failure, Stall};
use ringspan_proto::{Digest, Roster, Tag};

use crate::element::Dtype;
use crate::schedule::Collective;
use crate::{CallId, Error, Member, Op, offload};

const START_UP: CallId = CallId { name: "start-up", number: 0 };

/// The error for a failure. There is no roster during the start-up.
pub(crate) fn explain(failure: Failure, roster: Option<&Roster>) -> Error {
    let call = failure.call.map_or(START_UP, call_id);
    explain_in(call, failure.cause, roster)
}

/// The error for a `shrink` that has failed.
pub(crate) fn explain_shrink(cause: Cause, roster: Option<&Roster>) -> Error {
    explain_in(CallId { name: "shrink", number: 0 }, cause, roster)
}

fn explain_in(call: CallId, cause: Cause, roster: Option<&Roster>) -> Error {
    let member = |rank: u32| {
        let card = roster.and_then(|roster| roster.cards.get(rank as usize));
        let (host, pid) = card.map_or(("unknown host", 0), |card| (&card.host, card.pid));
        Member { rank: rank as usize, host: host.into(), pid }
    };
    match cause {
        Cause::Startup(reason) => Error::Startup { reason },
        Cause::Missing { ranks, count } => Error::Missing {
            ranks: ranks.into_iter().map(|rank| rank as usize).collect(),
            count: count as usize,
        },
        Cause::Disagreement(mut sides) => {
            if sides[0].0 < sides[1].0 {
                sides.reverse();
            }
            let (what, describe) = difference(&sides[0].1.digest, &sides[1].1.digest);
            let call = call_id(sides[0].1);
            let sides = sides.map(|(rank, tag)| (member(rank), describe(&tag.digest)));
            Error::Disagreement { call, what, sides: Box::new(sides) }
        }
        Cause::Rejected { rank, reason } => Error::Rejected { call, rank: member(rank), reason },
        Cause::Lost { rank, how } => {
            let reason = match how {
                Departure::Left(_) => "it dropped its communicator without making the call".into(),
                Departure::Died => "its process has ended".into(),
                Departure::Reset => "its process has ended, or has lost sight of this host".into(),
                Departure::Panicked => "it has panicked".into(),
                Departure::Refused => {
                    "its process has ended, or a firewall refuses its port".into()
                }
                Departure::Unreachable(why) => format!("it cannot be reached: {why}"),
            };
            Error::Lost { call, rank: member(rank), reason }
        }
        Cause::Timeout { rank, state, after } => {
            let reason = match state {
                Stall::Late => "has not made the call; if it is only slow, raise RINGSPAN_TIMEOUT",
                Stall::Silent => "does not answer; it may be stopped or in a debugger",
                Stall::Waiting => "is waiting too; do the ranks make their calls in one order?",
                Stall::Gpu => {
                    "is waiting for its GPU; look for a stuck kernel on the call's stream"
                }
            };
            Error::Timeout { call, rank: member(rank), after, reason }
        }
        Cause::Link { rank, peer, reason } => {
            Error::Link { call, rank: member(rank), peer: peer.map(|peer| peer as usize), reason }
        }
        Cause::Aborted { rank, how } => {
            let reason = match how {
                Abort::Handle => "has aborted the communicator",
                Abort::Panic => "has panicked during a call",
                Abort::Shrink => "has called shrink",
            };
            Error::Aborted { call, rank: member(rank), reason }
        }
        Cause::Gpu { rank, reason } => Error::Gpu { call, rank: member(rank), reason },
        Cause::Tree { node, reason } => Error::Aggregation { call, node, reason },
        Cause::Excluded => Error::Excluded {},
        Cause::NoMajority { present, running } => {
            Error::NoMajority { present: present as usize, running: running as usize }
        }
    }
}

pub(crate) fn call_id(tag: Tag) -> CallId {
    if tag.seq >> 32 == offload::FIRST_SEQ >> 32 {
        return START_UP;
    }
    CallId { name: collective(&tag.digest).map_or("call", Collective::name), number: tag.seq }
}

fn collective(digest: &Digest) -> Option<Collective> {
    Collective::ALL.get(usize::from(digest.collective)).copied()
}

fn length(digest: &Digest) -> String {
    let dtype = Dtype::ALL.get(usize::from(digest.dtype));
    format!("{} {}", digest.len, dtype.map_or("bytes", |dtype| dtype.name()))
}

/// The arguments in a digest. That of a send or receive has its peer in place of a root.
pub(crate) fn arguments(digest: &Digest) -> String {
    use Collective::*;
    let op = Op::ALL.get(usize::from(digest.op)).map(|op| format!(", {op}")).unwrap_or_default();
    match collective(digest) {
        Some(Barrier | AllToAllV) => String::new(),
        Some(SendRecv) => format!("{}, peer {}", length(digest), digest.root),
        Some(Broadcast | Reduce | Gather | Scatter) => {
            format!("{}{op}, root {}", length(digest), digest.root)
        }
        _ => format!("{}{op}", length(digest)),
    }
}

/// The first thing in which two digests differ, and how to put it.
fn difference(a: &Digest, b: &Digest) -> (&'static str, fn(&Digest) -> String) {
    let uneven = [Collective::AllGatherV, Collective::ReduceScatterV].map(Some);
    if a.collective != b.collective {
        ("collective", |digest| collective(digest).map_or("another", Collective::name).into())
    } else if a.dtype != b.dtype {
        ("type", length)
    } else if a.op != b.op {
        ("operator", |digest| {
            Op::ALL.get(usize::from(digest.op)).map_or("none".into(), Op::to_string)
        })
    } else if a.len != b.len {
        ("length", length)
    } else if uneven.contains(&collective(a)) {
        ("counts", |digest| format!("counts with the checksum {:08x}", digest.root))
    } else {
        ("root", |digest| digest.root.to_string())
    }
}
