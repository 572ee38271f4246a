//! Sends and receives on a channel whose messages may still be [relayed](crate::relay).

use super::{Channel, Mesh, Route};
use crate::{Arrival, Error, Lane, Mover, Relay, Result, Sent, Transfer, precedes};

impl Mesh {
    /// As [`Mesh::channel`], for one `send` or else one `recv`.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn pair_channel(&mut self, peer: u32, is_send: bool) -> Result<Channel> {
        let channel = self.channel(peer, Lane::Pair)?;
        Ok(Channel { may_relay: self.relays.is_open(peer, is_send), ..channel })
    }

    /// Takes what a peer has relayed.
    ///
    /// # Errors
    ///
    /// If that is more than it may.
    pub fn handle_relay(&mut self, peer: u32, relay: Relay) -> Result<()> {
        self.relays.handle(peer, relay)
    }

    /// # Safety
    ///
    /// As for [`Mesh::send`].
    #[cold]
    pub(super) unsafe fn send_or_relay(
        &mut self,
        channel: Channel,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
        mover: &mut impl Mover,
    ) -> Result<Option<Sent>> {
        // SAFETY: the caller's promise is passed on.
        let sent = unsafe { self.send_on_link(channel, transfer, offset, ready, mover)? };
        // A socket may have taken part of the header.
        if sent.is_some() || channel.route == Route::Tcp && self.tcp.is_connected(channel.index) {
            self.relays.note_direct_send(channel.peer);
            return Ok(sent);
        }
        // SAFETY: the whole message is ready, and so readable.
        let is_relayed =
            ready == transfer.bytes && unsafe { self.relays.send(channel.peer, transfer, mover) };
        Ok(is_relayed.then_some(Sent { bytes: transfer.bytes, position: 0 }))
    }

    /// # Safety
    ///
    /// As for [`Mesh::recv`].
    #[cold]
    pub(super) unsafe fn recv_or_relayed(
        &mut self,
        channel: Channel,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<Option<Arrival>> {
        if let Some(arrival) = self.relays.peek(channel.peer, transfer)? {
            return Ok((writable == transfer.bytes).then_some(arrival));
        }
        let is_early = |seq| precedes(transfer.tag.seq, seq);
        if channel.route == Route::Tcp && self.relays.is_open(channel.peer, false) {
            // Reading by the length of the wrong message could pass the end of this one. And the
            // stream may end while a relayed message is still on its way.
            match self.tcp.connection(channel.index).next_tag() {
                Ok(Some(tag)) if !is_early(tag.seq) => {
                    self.relays.note_direct_receive(channel.peer)
                }
                Ok(_) => return Ok(None),
                Err(error) => {
                    self.relays.note_broken_link(channel.peer, error);
                    return Ok(None);
                }
            }
        }
        // SAFETY: the caller's promise is passed on.
        match unsafe { self.recv_on_link(channel, transfer, offset, writable) } {
            Err(Error::Mismatch(tag)) if is_early(tag.seq) => Ok(None),
            Ok(Some(arrival)) => {
                self.relays.note_direct_receive(channel.peer);
                Ok(Some(arrival))
            }
            outcome => outcome,
        }
    }
}
