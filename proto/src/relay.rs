//! Carries the first short messages to a peer through the control plane.
//!
//! Making a connection takes both ends, and a rank does its part only during a call. A short `send`
//! must return even if the peer makes none. So until the link to a peer has taken a message, one that
//! it cannot take at once is given to the control thread, which needs neither rank to be in a call.
//!
//! A later message may overtake a relayed one by way of the link. Its number shows that, and the
//! receiver leaves it there until its turn.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::error::violation;
use crate::limits::{EAGER_BYTES, UNRECEIVED_SENDS, to_usize};
use crate::{Arrival, Error, Mover, Result, Tag, Transfer};

/// What two ranks' relays say to each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Relay {
    /// A whole message.
    Message(Tag, Vec<u8>),
    /// One has reached the receiving process, and would survive the end of its sender.
    Delivered,
    /// One has been received by a call, so another may be sent.
    Consumed,
}

#[derive(Default)]
pub(crate) struct Relays {
    peers: BTreeMap<u32, Peer>,
    outbox: VecDeque<(u32, Relay)>,
}

#[derive(Default)]
struct Peer {
    /// The link has taken a message for the peer, so no more are relayed.
    sends_directly: bool,
    /// The link has delivered a message in its turn, so no more relayed ones will come.
    receives_directly: bool,
    /// How the link failed while a receive waited. A relayed message may yet end that wait.
    link_error: Option<Error>,
    undelivered: u8,
    unconsumed: u8,
    /// Messages with their lengths, stored in words so that they are aligned as a link's chunks are.
    inbox: VecDeque<(Tag, u64, Vec<u64>)>,
}

impl Relays {
    /// Whether a message to a peer, or else from it, may still be relayed.
    pub(crate) fn is_open(&self, peer: u32, is_send: bool) -> bool {
        let is_direct = |it: &Peer| if is_send { it.sends_directly } else { it.receives_directly };
        !self.peers.get(&peer).is_some_and(is_direct)
    }

    pub(crate) fn note_direct_send(&mut self, peer: u32) {
        self.peers.entry(peer).or_default().sends_directly = true;
    }

    pub(crate) fn note_direct_receive(&mut self, peer: u32) {
        self.peers.entry(peer).or_default().receives_directly = true;
    }

    pub(crate) fn note_broken_link(&mut self, peer: u32, error: Error) {
        self.peers.entry(peer).or_default().link_error.get_or_insert(error);
    }

    /// Each peer whose link has failed a receive that no relayed message has served since.
    pub(crate) fn broken(&self) -> impl Iterator<Item = (u32, &Error)> {
        self.peers.iter().filter_map(|(rank, peer)| Some((*rank, peer.link_error.as_ref()?)))
    }

    #[inline]
    pub(crate) fn has_outgoing(&self) -> bool {
        !self.outbox.is_empty()
    }

    pub(crate) fn poll_outgoing(&mut self) -> Option<(u32, Relay)> {
        self.outbox.pop_front()
    }

    /// Each peer with the number of messages that have yet to reach its process.
    pub(crate) fn undelivered(&self) -> impl Iterator<Item = (u32, u64)> {
        self.peers.iter().map(|(rank, peer)| (*rank, peer.undelivered.into()))
    }

    /// Takes a whole message, if it is short and the peer has room for it.
    ///
    /// # Safety
    ///
    /// The message must be readable.
    pub(crate) unsafe fn send(
        &mut self,
        rank: u32,
        transfer: &Transfer<'_>,
        mover: &mut impl Mover,
    ) -> bool {
        let peer = self.peers.entry(rank).or_default();
        // A long send starts with an empty message of the same number, and the two must keep their
        // order.
        let is_whole_send = transfer.bytes > 0 || transfer.tag.digest.len == 0;
        if !is_whole_send || transfer.bytes > EAGER_BYTES || peer.unconsumed >= UNRECEIVED_SENDS {
            return false;
        }
        let mut bytes = vec![0; to_usize(transfer.bytes)];
        // SAFETY: the caller vouches for the source, and the vector is as long.
        unsafe { mover.copy(bytes.as_mut_ptr(), transfer.start, bytes.len(), false) };
        peer.unconsumed += 1;
        peer.undelivered = peer.undelivered.saturating_add(1);
        self.outbox.push_back((rank, Relay::Message(*transfer.tag, bytes)));
        true
    }

    pub(crate) fn handle(&mut self, rank: u32, relay: Relay) -> Result<()> {
        let peer = self.peers.entry(rank).or_default();
        match relay {
            Relay::Delivered => peer.undelivered = peer.undelivered.saturating_sub(1),
            Relay::Consumed => peer.unconsumed = peer.unconsumed.saturating_sub(1),
            Relay::Message(tag, bytes) => {
                if bytes.len() as u64 > EAGER_BYTES || peer.inbox.len() >= UNRECEIVED_SENDS.into() {
                    return Err(violation("too much is relayed"));
                }
                let mut words = vec![0u64; bytes.len().div_ceil(size_of::<u64>())];
                bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(&bytes);
                peer.inbox.push_back((tag, bytes.len() as u64, words));
            }
        }
        Ok(())
    }

    /// The oldest message that a peer has relayed. It stays readable until it is released.
    pub(crate) fn peek(&self, rank: u32, transfer: &Transfer<'_>) -> Result<Option<Arrival>> {
        let Some((tag, bytes, words)) = self.peers.get(&rank).and_then(|it| it.inbox.front())
        else {
            return Ok(None);
        };
        transfer.tag.expect(*tag)?;
        if *bytes != transfer.bytes {
            return Err(violation("a message has the wrong length"));
        }
        Ok(Some(Arrival { bytes: *bytes, data: Some(words.as_ptr().cast()) }))
    }

    /// Finishes with the message that `peek` showed, and says whether there was one.
    pub(crate) fn release(&mut self, rank: u32) -> bool {
        let Some(peer) = self.peers.get_mut(&rank).filter(|peer| !peer.inbox.is_empty()) else {
            return false;
        };
        peer.inbox.pop_front();
        peer.link_error = None;
        self.outbox.push_back((rank, Relay::Consumed));
        true
    }
}
