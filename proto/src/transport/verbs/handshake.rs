//! What the two ends of a connection say to each other over the control plane, to make it and to make
//! it again after a link has failed. It travels in the `postcard` encoding.

use serde::{Deserialize, Serialize};

use super::pairing::PortInfo;
use super::probe::ProbeStep;
use super::wire::Grant;

/// One message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handshake {
    /// How often the sender has begun to make the connection again.
    pub epoch: u32,
    /// What it says.
    pub step: Step,
}

/// In each epoch, an end sends `Open`, then perhaps the steps of a probe, then `Offer` and `Ready`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// The sender has no queue pairs. Any from an earlier epoch have been destroyed.
    Open(Open),
    /// A step in finding the paths that work.
    Probe(ProbeStep),
    /// The sender's new queue pairs.
    Offer(Offer),
    /// The sender's queue pairs can receive. Without this the first packets would be dropped, and
    /// resent only after a timeout. It comes with the sender's unfilled grants, each with its number,
    /// as they stand for the new queue pairs.
    Ready(Vec<(u32, Grant)>),
    /// The sender has given the connection up, for this reason.
    Failed(String),
}

/// The state in which an end begins an epoch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Open {
    /// Its ports.
    pub ports: Vec<PortInfo>,
    /// How many of its attempts in a row have come to nothing. The probe is the more thorough for that.
    pub setbacks: u8,
    /// It has many connections, and only little memory for this one. That then holds for both ends.
    pub is_lean: bool,
    /// What it has received.
    pub received: Received,
}

/// How far one direction of a connection has come, as its receiver knows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Received {
    /// The count of eager messages that have arrived.
    pub eager_arrived: u8,
    /// The count of those that have been consumed.
    pub eager_consumed: u8,
    /// The count of grants that it has made, whether or not they have reached the sender.
    pub grants_sent: u32,
}

/// One end's queue pairs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The address and ECE of each, and the key to the inbox on its NIC.
    pub queue_pairs: Vec<(Vec<u8>, u32)>,
    /// The address of the inbox.
    pub inbox: u64,
}

impl Handshake {
    /// The bytes for the peer.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a vector takes any handshake")
    }

    /// The inverse of [`Handshake::encode`], or `None` for other bytes.
    pub fn decode(bytes: &[u8]) -> Option<Handshake> {
        postcard::from_bytes(bytes).ok()
    }

    /// Whether these bytes belong to the repair of a connection. The peer needs an answer to them even
    /// if this rank makes no further call.
    pub fn is_repair(bytes: &[u8]) -> bool {
        Handshake::decode(bytes).is_some_and(|handshake| handshake.epoch > 0)
    }
}
