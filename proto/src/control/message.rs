//! The messages of the control plane.
//!
//! Each is a frame: its length as a little-endian `u32`, then its value in the `postcard` encoding
//! (the variant's index and the fields in order, with integers as varints). Reordering or changing
//! a variant changes the wire format.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::election::{Ballot, Plan, Standing};
use super::{Cause, Departure, Failure};
use crate::{Card, JobId, Lane, Note, Roster, Tag};

/// The dialler's first frame, which says what the connection is for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Intro {
    /// To rank 0, from a rank that wants to join.
    Join { rank: u32, size: u32, card: Card, settings: Vec<(String, String)> },
    /// From a rank that has joined.
    Member { job: JobId, rank: u32, purpose: Purpose },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Purpose {
    /// An edge of the start-up tree, dialled by the child.
    Tree,
    /// Control messages between two ranks that exchange data.
    Control,
    /// A connection for the TCP link.
    Stream(Lane),
    /// One question of an election, and its answer.
    Poll,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Message {
    /// Rank 0's answer to `Join`. With no `parent`, this connection is the tree's edge.
    Admit { job: JobId, parent: Option<(u32, SocketAddr)> },
    /// Up the tree: this rank is in it.
    Attached(u32),
    /// Up the tree: some rank has seen no progress for as long as its timeout.
    Impatient(Duration),
    /// Down the tree: everyone is here.
    Roster(Arc<Roster>),
    /// A step in making a verbs connection.
    Note(Lane, Note),
    /// "I am waiting for you", in this collective or else in a send or receive.
    Ask(Option<Tag>),
    /// The answer: whether the rank is in any call, and the last collective that it completed.
    Answer { in_call: bool, last_call: u64 },
    /// Flooded: this deadline has passed, so whoever waits for an idle rank should name it.
    Expired(Duration),
    /// Flooded: one collective cannot succeed, though later ones can if nobody entered it.
    Rejected(Failure),
    /// Flooded: the job has failed.
    Failed(Failure),
    /// The sender is dropping its communicator.
    Bye(Departure),
    /// Down the tree, in answer to `Impatient`: the last rank came only this long ago.
    Gathering(Duration),
    /// Flooded: a rank leads the election of the survivors.
    Ballot(Ballot),
    /// Follow this ballot unless there is a higher one, and accept its plan if it has one.
    Poll(Ballot, Option<Arc<Plan>>),
    /// The answer.
    Standing(Box<Standing>),
    /// Flooded: this ballot has found no majority.
    Conceded(Ballot, Cause),
    /// Flooded: this group goes on.
    Decided(Arc<Plan>),
}

pub(crate) fn frame(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(value, vec![0; 4]).expect("a vector takes any message");
    let length = u32::try_from(bytes.len() - 4).expect("the largest roster is far below 4 GiB");
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_have_fixed_bytes() {
        assert_eq!(frame(&Message::Attached(300)), [3, 0, 0, 0, 1, 0xac, 2]);
        assert_eq!(frame(&Message::Note(Lane::Pair, Note::Ready)), [3, 0, 0, 0, 4, 1, 1]);
        assert_eq!(frame(&Message::Bye(Departure::Left(Some(7)))), [4, 0, 0, 0, 10, 0, 1, 7]);
        let failure = Failure::at_startup(Cause::Startup("x".into()));
        assert_eq!(frame(&Message::Failed(failure)), [6, 0, 0, 0, 9, 0, 0, 0, 1, b'x']);
        let intro = Intro::Member { job: [7; 16], rank: 2, purpose: Purpose::Stream(Lane::Pair) };
        assert_eq!(frame(&intro), [&[20, 0, 0, 0, 1][..], &[7; 16], &[2, 2, 1]].concat());
    }

    #[test]
    fn every_truncation_is_refused() {
        let cards = vec![Card::new(Some((1, 2)), Err("none".into())); 2];
        let message = Message::Roster(Arc::new(Roster { job: [1; 16], cards }));
        let body = &frame(&message)[4..];
        assert_eq!(postcard::from_bytes::<Message>(body), Ok(message));
        for end in 0..body.len() {
            assert!(postcard::from_bytes::<Message>(&body[..end]).is_err(), "{end}");
        }
    }
}
