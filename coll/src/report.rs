//! Puts a failure of the job into words. Its fields come from a peer, so none is trusted as an index.

use ringspan_proto::control::{Abort, Cause, Departure, Failure, Stall};
use ringspan_proto::{Card, Digest, Roster, Tag};

use crate::element::Dtype;
use crate::request::Purpose;
use crate::schedule::Collective;
use crate::{CallId, Error, Member, Op, offload};

const START_UP: CallId = CallId { name: "start-up", number: 0 };

/// The error for a failure. There is no roster during the start-up.
pub(crate) fn explain(failure: Failure, roster: Option<&Roster>) -> Error {
    let call = failure.call.map_or(START_UP, call_id);
    explain_in(call, failure.cause, roster)
}

/// The error for a rendezvous that has failed.
pub(crate) fn explain_startup(cause: Cause) -> Error {
    explain_in(START_UP, cause, None)
}

/// The error of a rank that has aborted its own start-up.
pub(crate) fn aborted_start(rank: usize, card: &Card) -> Error {
    Error::Aborted { call: START_UP, rank: Member::new(rank, card), reason: "has aborted it" }
}

/// The error for a `shrink` that has failed.
pub(crate) fn explain_shrink(cause: Cause, roster: Option<&Roster>) -> Error {
    explain_in(CallId { name: "shrink", number: 0 }, cause, roster)
}

fn explain_in(call: CallId, cause: Cause, roster: Option<&Roster>) -> Error {
    let card = |rank: u32| roster.and_then(|roster| roster.cards.get(rank as usize));
    let member = |rank: u32| match card(rank) {
        Some(card) => Member::new(rank as usize, card),
        None => Member {
            rank: rank as usize,
            job_rank: rank as usize,
            host: "unknown host".into(),
            pid: 0,
        },
    };
    match cause {
        Cause::Startup(reason) | Cause::Secret(reason) => Error::Startup { reason },
        Cause::System(reason) => Error::System { reason },
        Cause::Missing { ranks, count } => Error::Missing {
            ranks: ranks.into_iter().map(|rank| rank as usize).collect(),
            count: count as usize,
        },
        Cause::Disagreement(mut sides) => {
            if sides[0].0 < sides[1].0 {
                sides.reverse();
            }
            let (what, describe) = difference(&sides[0].1.digest, &sides[1].1.digest);
            let is_pair = collective(&sides[0].1.digest) == Some(Collective::SendRecv);
            let call = if is_pair { call } else { call_id(sides[0].1) };
            let sides = sides.map(|(rank, tag)| (member(rank), describe(&tag.digest)));
            Error::Disagreement { call, what, sides: Box::new(sides) }
        }
        Cause::Rejected { rank, reason } => Error::Rejected { call, rank: member(rank), reason },
        Cause::Lost { rank, how } => {
            let reason = match how {
                Departure::Left(_) => "it dropped its communicator without making the call".into(),
                Departure::Died | Departure::Exited(_) => "its process has ended".into(),
                Departure::Panicked(_) => "it has panicked".into(),
                Departure::Refused => {
                    "its process has ended, or a firewall refuses its port".into()
                }
                Departure::Unreachable(why) => format!("it cannot be reached: {why}"),
            };
            Error::Lost { call, rank: member(rank), reason }
        }
        Cause::Timeout { rank, state, after } => {
            let reason = match state {
                Stall::Late if after.is_overridden => {
                    "has not made the call; if it is only slow, give set_timeout a longer time"
                }
                Stall::Late => {
                    "has not made the call; if it is only slow, raise RINGSPAN_TIMEOUT, or the \
                     timeout that the program starts with"
                }
                Stall::Silent => "does not answer; it may be stopped or in a debugger",
                Stall::Waiting => "is waiting too; do the ranks make their calls in one order?",
                Stall::Gpu => {
                    "is waiting for its GPU; look for a stuck kernel on the call's stream"
                }
            };
            Error::Timeout { call, rank: member(rank), after: after.time, reason }
        }
        Cause::Link { rank, peer, reason } => {
            let peer_job_rank = peer.and_then(card).map(|card| card.job_rank);
            Error::Link {
                call,
                rank: member(rank),
                peer: peer.map(|peer| peer as usize),
                peer_job_rank,
                reason,
            }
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
    CallId { name: method(&tag.digest).unwrap_or("call"), number: tag.seq }
}

/// What the user has called.
fn method(digest: &Digest) -> Option<&'static str> {
    Purpose::name(digest.purpose).or(collective(digest).map(Collective::name))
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
        _ if digest.purpose == Purpose::Split as u8 => String::new(),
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
    if (a.collective, a.purpose) != (b.collective, b.purpose) {
        ("collective", |digest| method(digest).unwrap_or("another").into())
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
