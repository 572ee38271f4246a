//! The messages between a child and its parent, framed as those of the control plane.

use serde::{Deserialize, Serialize};

use crate::JobId;

/// What a child says of its job and of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// The job.
    pub job: JobId,
    /// Its number of ranks.
    pub size: u32,
    /// Which of the job's trees this is, and how many there are.
    pub tree: (u32, u32),
    /// The child's name, for messages.
    pub name: String,
    /// The child's rank, unless it is an aggregation node.
    pub rank: Option<u32>,
    /// Whether it can use queue pairs.
    pub verbs: bool,
    /// Whether it may use TCP.
    pub tcp: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Intro {
    Child(Hello),
    /// The data socket of the child that was given this ticket.
    Data(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Message {
    /// The answer to `Child`. With a ticket the data goes over TCP, and otherwise over verbs.
    Welcome {
        name: String,
        ticket: Option<u64>,
    },
    Handshake(Vec<u8>),
    /// Up: these ranks are below the sender, whose data link is made.
    Ranks(Vec<u32>),
    /// Down: all ranks are in the tree.
    Ready,
    /// Both ways: the tree has failed.
    Broken(TreeFailure),
}

/// Why a tree cannot be formed, or has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{node} {reason}")]
pub struct TreeFailure {
    /// The node at fault, or the one that saw the fault.
    pub node: String,
    /// The rest of a sentence about it.
    pub reason: String,
    /// A rank that it has lost, whose own fate is the likely cause.
    pub rank: Option<u32>,
    /// The fault is transient, so another attempt may soon succeed.
    pub is_passing: bool,
}

impl TreeFailure {
    /// A lasting fault of a node.
    pub fn new(node: &str, reason: impl ToString) -> TreeFailure {
        TreeFailure {
            node: node.to_owned(),
            reason: reason.to_string(),
            rank: None,
            is_passing: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::frame;

    #[test]
    fn frames_have_fixed_bytes() {
        assert_eq!(frame(&Intro::Data(300)), [3, 0, 0, 0, 1, 0xac, 2]);
        assert_eq!(frame(&Message::Ranks(vec![5, 6])), [4, 0, 0, 0, 2, 2, 5, 6]);
        let failure = Message::Broken(TreeFailure::new("a", "b"));
        assert_eq!(frame(&failure), [7, 0, 0, 0, 4, 1, b'a', 1, b'b', 0, 0]);
    }
}
