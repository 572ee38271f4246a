//! This rank's end of a connection, from before it is made until it has failed.
//!
//! Each end offers its queue pairs without waiting for the other. It connects them once it has the
//! other's offer, and then says that it is ready.

use ringspan_verbs::{Access, MemoryRegion, PreparedQueuePair, QpAddress, Remote};

use super::connection::{Connection, Halt};
use super::queue_pair::{QueuePair, RequestId};
use super::rail::Rail;
use super::wire::{Handshake, box_bytes};
use crate::error::violation;
use crate::limits::MAX_QUEUE_PAIRS;
use crate::limits::verbs::{EAGER_SLOTS, PAIR_EAGER_SLOTS};
use crate::transport::interface::{Outbox, SetupRequest};
use crate::{Error, Lane, Peer, Result};

pub(super) struct Endpoint {
    /// Its place in the transport's list, which each of its work requests names.
    index: usize,
    peer: Peer,
    lane: Lane,
    connection: Option<Connection>,
    /// Until the connection is made, whichever of the two offers has come first.
    own_offer: Option<(Vec<PreparedQueuePair>, MemoryRegion)>,
    peers_offer: Option<(Vec<QpAddress>, Remote)>,
    /// A failure is reported only to a caller that needs something more from this peer. One that
    /// has finished and left makes our last credit fail, which harms nobody.
    fault: Option<Error>,
}

impl Endpoint {
    pub(super) fn new(index: usize, peer: Peer, lane: Lane) -> Endpoint {
        let (own_offer, peers_offer) = (None, None);
        Endpoint { index, peer, lane, connection: None, own_offer, peers_offer, fault: None }
    }

    pub(super) fn peer(&self) -> Peer {
        self.peer
    }

    #[inline]
    pub(super) fn fault(&self) -> Option<&Error> {
        self.fault.as_ref()
    }

    pub(super) fn set_fault(&mut self, error: Error) {
        self.fault = Some(error);
    }

    /// The answer when nothing can be done just now.
    #[inline]
    pub(super) fn blocked<T>(&self) -> Result<Option<T>> {
        self.fault.clone().map_or(Ok(None), Err)
    }

    #[inline]
    pub(super) fn connection(&mut self) -> Option<&mut Connection> {
        self.connection.as_mut()
    }

    /// The connection, if the peer can receive on it.
    #[inline]
    pub(super) fn sendable(&mut self) -> Option<&mut Connection> {
        self.connection.as_mut().filter(|connection| connection.ready && self.fault.is_none())
    }

    fn eager_slots(&self) -> u8 {
        match self.lane {
            Lane::Collective => EAGER_SLOTS,
            Lane::Pair => PAIR_EAGER_SLOTS,
        }
    }

    fn say(&self, handshake: &Handshake, outbox: &mut Outbox) {
        outbox.push_back((self.peer, self.lane, SetupRequest::Handshake(handshake.encode())));
    }

    /// Makes this many queue pairs, which take the rails in turn, and offers them.
    pub(super) fn offer(
        &mut self,
        count: usize,
        rails: &mut [Rail],
        outbox: &mut Outbox,
    ) -> Result<()> {
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let boxes = rails[0].nic.domain.pd.alloc(2 * box_bytes(self.eager_slots()), access)?;
        let pairs = (0..count).map(|nth| rails[nth % rails.len()].create_qp());
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        let queue_pairs = pairs.iter().map(|pair| pair.address().to_bytes().to_vec()).collect();
        self.say(&Handshake::Offer { queue_pairs, addr: boxes.addr(), rkey: boxes.rkey() }, outbox);
        self.own_offer = Some((pairs, boxes));
        self.connect(rails, outbox)
    }

    pub(super) fn handle_handshake(
        &mut self,
        handshake: Option<Handshake>,
        rails: &[Rail],
        outbox: &mut Outbox,
    ) -> Result<()> {
        match (handshake, &mut self.connection) {
            (Some(Handshake::Ready), Some(connection)) => connection.ready = true,
            (Some(Handshake::Offer { queue_pairs, addr, rkey }), None)
                if self.peers_offer.is_none()
                    && (1..=MAX_QUEUE_PAIRS).contains(&queue_pairs.len()) =>
            {
                let addresses = queue_pairs.iter().map(|bytes| QpAddress::from_bytes(bytes));
                let addresses = addresses.collect::<std::result::Result<_, _>>()?;
                self.peers_offer = Some((addresses, Remote { addr, rkey }));
            }
            _ => return Err(violation("an unexpected step in setting up a connection")),
        }
        self.connect(rails, outbox)
    }

    /// Once there are both offers, connects as many queue pairs as both ends have.
    fn connect(&mut self, rails: &[Rail], outbox: &mut Outbox) -> Result<()> {
        let own_offer = self.own_offer.take_if(|_| self.peers_offer.is_some());
        let Some((pairs, boxes)) = own_offer else { return Ok(()) };
        let Some((addresses, inbox)) = self.peers_offer.take() else { return Ok(()) };
        let mut queue_pairs = Vec::new();
        for (nth, (pair, address)) in pairs.into_iter().zip(&addresses).enumerate() {
            let nic = nth % rails.len();
            let id = RequestId::new(self.index, nth);
            let max_bytes = rails[nic].nic.port.max_message_bytes();
            queue_pairs.push(QueuePair::new(pair.connect(address)?, id, nic, max_bytes)?);
        }
        self.connection = Some(Connection::new(queue_pairs, boxes, inbox, self.eager_slots()));
        self.say(&Handshake::Ready, outbox);
        Ok(())
    }

    /// Destroys the queue pairs, as far as the device allows.
    pub(super) fn stop(&mut self) -> Halt {
        self.fault.get_or_insert_with(|| Error::Link("the link has been stopped".into()));
        self.own_offer = None;
        self.connection.take().map_or(Halt::Destroyed, Connection::stop)
    }
}
