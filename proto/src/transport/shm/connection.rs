//! The two rings between a rank and one neighbour. Each exists once its sender has first used it.

use super::inbound::Inbound;
use super::mailbox::{Destination, Mailbox};
use super::outbound::Outbound;
use super::ring::{End, Ring};
use crate::Result;

pub(super) struct Connection {
    index: usize,
    destination: Destination,
    outbound: Option<Outbound>,
    inbound: Option<Inbound>,
    /// A ring has moved since the peer was last looked at for waking.
    has_moved: bool,
}

impl Connection {
    pub(super) fn new(index: usize, destination: Destination) -> Connection {
        Connection { index, destination, outbound: None, inbound: None, has_moved: false }
    }

    /// The sending end, once the peer has been posted its ring, and the peer's own ring if it has one.
    #[inline(always)]
    pub(super) fn writer(
        &mut self,
        mailbox: &mut Mailbox,
    ) -> Result<Option<(&mut Outbound, Option<&Ring>)>> {
        let outbound = match &mut self.outbound {
            Some(outbound) => outbound,
            outbound @ None => outbound.insert(Outbound::new(self.index, self.destination)?),
        };
        let peers_ring = self.inbound.as_ref().map(Inbound::ring);
        Ok(outbound.post_ring(mailbox)?.then_some((outbound, peers_ring)))
    }

    pub(super) fn attach(&mut self, inbound: Inbound) {
        self.inbound = Some(inbound);
    }

    #[inline]
    pub(super) fn inbound(&mut self) -> Option<&mut Inbound> {
        self.inbound.as_mut()
    }

    /// The receiving end, from which a cell must have been read.
    pub(super) fn reader(&mut self) -> &mut Inbound {
        self.inbound.as_mut().expect("a cell has been read from it")
    }

    /// Where the bytes of the current cell are in this process, if they are anywhere.
    #[inline(always)]
    pub(super) fn locate(&self) -> Result<Option<*const u8>> {
        let own_ring = self.outbound.as_ref().map(Outbound::ring);
        self.inbound.as_ref().map_or(Ok(None), |inbound| inbound.locate(own_ring))
    }

    #[inline]
    pub(super) fn release(&mut self) -> Result<()> {
        self.inbound.as_mut().map_or(Ok(()), |inbound| inbound.release(self.outbound.as_mut()))
    }

    pub(super) fn released(&mut self) -> u64 {
        self.outbound.as_mut().map_or(0, Outbound::released)
    }

    /// Says whether this is the first move since the peer was last woken.
    #[inline]
    pub(super) fn mark_moved(&mut self) -> bool {
        !std::mem::replace(&mut self.has_moved, true)
    }

    /// Wakes the peer if it sleeps on either ring.
    #[inline]
    pub(super) fn wake_peer(&mut self, mailbox: &Mailbox) {
        self.has_moved = false;
        let awaits_data =
            self.outbound.as_ref().is_some_and(|end| end.ring().take_sleeper(End::Receiver));
        let awaits_room =
            self.inbound.as_ref().is_some_and(|end| end.ring().take_sleeper(End::Sender));
        if awaits_data || awaits_room {
            mailbox.wake(self.destination.mailbox);
        }
    }

    /// Sets or clears this rank's flag in each ring that it may be waiting on.
    pub(super) fn set_sleeping(&self, sleeps: bool) {
        if let Some(outbound) = self.outbound.as_ref().filter(|end| end.may_wait()) {
            outbound.ring().set_sleeping(End::Sender, sleeps);
        }
        if let Some(inbound) = self.inbound.as_ref().filter(|end| end.may_wait()) {
            inbound.ring().set_sleeping(End::Receiver, sleeps);
        }
    }

    pub(super) fn revoke_loans(&self) {
        self.outbound.iter().for_each(|outbound| outbound.ring().revoke());
    }

    pub(super) fn peer_cannot_map_gpu(&self) -> bool {
        self.outbound.as_ref().is_some_and(Outbound::peer_cannot_map_gpu)
    }
}
