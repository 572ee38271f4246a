//! All links of one rank, behind one interface.

mod gpu;
mod relayed;
mod trees;
mod wait;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use gpu::Held;
pub(crate) use wait::sleep;

use crate::control::Command;
use crate::limits::{EAGER_BYTES, to_usize};
use crate::memory::{Memory, Region};
use crate::relay::Relays;
use crate::shm::ShmLink;
use crate::tcp::TcpLink;
use crate::verbs::VerbsLink;
use crate::{
    Arrival, Error, Lane, Mailbox, Mover, Nic, Note, Result, Roster, Sent, Stream, Switch, Transfer,
};

/// A kind of link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Shared memory.
    Shm,
    /// RDMA queue pairs.
    Verbs,
    /// TCP.
    Tcp,
    /// A [`Switch`].
    Switch,
}

/// An open connection to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Channel {
    route: Route,
    index: usize,
    peer: u32,
    may_relay: bool,
}

impl Channel {
    /// Whether [`Mesh::send_eager`] and [`Mesh::recv_eager`] can be used. TCP may cut a message
    /// anywhere.
    pub fn takes_whole_messages(self) -> bool {
        matches!(self.route, Route::Shm | Route::Verbs) && !self.may_relay
    }

    /// The kind of link that it is on.
    pub fn route(self) -> Route {
        self.route
    }

    /// Whether the receiver of a message of this length must [`Mesh::grant`] it.
    pub fn needs_grants(self, bytes: u64) -> bool {
        self.route == Route::Verbs && bytes > EAGER_BYTES
    }
}

/// The links that a job has agreed on.
pub struct Links {
    /// Present if neighbours on a node use shared memory.
    pub mailbox: Option<Mailbox>,
    /// Other peers are reached through these, or through TCP if there is none.
    pub nics: Vec<Nic>,
    /// Queue pairs that a connection has on each NIC.
    pub pairs_per_nic: usize,
}

/// A rank's connections. Each carries messages in order, in both directions, and is made when first
/// asked for. No method blocks, apart from [`Mesh::sleep`].
pub struct Mesh {
    rank: u32,
    roster: Arc<Roster>,
    channels: BTreeMap<(u32, Lane), Channel>,
    shm: Option<ShmLink>,
    verbs: Option<VerbsLink>,
    tcp: TcpLink,
    switch: Option<Box<dyn Switch>>,
    dials: Vec<(u32, Lane)>,
    relays: Relays,
}

const OPEN: &str = "a channel is made only on a link that exists";

impl Mesh {
    /// Sets up the links, but no connection.
    ///
    /// # Errors
    ///
    /// If a NIC refuses the smallest slot pool.
    pub fn new(rank: u32, roster: Arc<Roster>, links: Links) -> Result<Mesh> {
        let Links { mailbox, nics, pairs_per_nic } = links;
        Ok(Mesh {
            rank,
            channels: BTreeMap::new(),
            shm: mailbox.map(|mailbox| ShmLink::new(mailbox, Arc::clone(&roster), rank)),
            verbs: (!nics.is_empty()).then(|| VerbsLink::new(nics, pairs_per_nic)).transpose()?,
            tcp: TcpLink::default(),
            switch: None,
            dials: Vec::new(),
            relays: Relays::default(),
            roster,
        })
    }

    /// The kind of link that leads to a peer.
    pub fn route(&self, peer: u32) -> Route {
        let node = |rank: u32| self.roster.cards[rank as usize].node.map(|(node, _)| node);
        match (&self.shm, &self.verbs) {
            (Some(_), _) if node(peer) == node(self.rank) => Route::Shm,
            (_, Some(_)) => Route::Verbs,
            _ => Route::Tcp,
        }
    }

    /// The NICs in use.
    pub fn nics(&self) -> impl Iterator<Item = &Nic> {
        self.verbs.iter().flat_map(VerbsLink::nics)
    }

    /// The peers to which a connection has been asked for, in order, once for each lane.
    pub fn peers(&self) -> impl Iterator<Item = u32> {
        self.channels.keys().map(|(peer, _)| *peer)
    }

    /// The connection to a peer. The first request starts to make it, and the peer must ask too.
    ///
    /// # Errors
    ///
    /// If the device has no room for another queue pair.
    pub fn channel(&mut self, peer: u32, lane: Lane) -> Result<Channel> {
        if let Some(channel) = self.channels.get(&(peer, lane)) {
            return Ok(*channel);
        }
        let route = self.route(peer);
        self.dials.extend((route == Route::Tcp && self.rank < peer).then_some((peer, lane)));
        self.open(peer, lane, route)
    }

    fn open(&mut self, peer: u32, lane: Lane, route: Route) -> Result<Channel> {
        let index = match route {
            Route::Shm => self.shm().open(peer, lane)?,
            Route::Verbs => self.verbs().open(peer, lane)?,
            Route::Tcp => self.tcp.open(peer, lane),
            Route::Switch => 0,
        };
        Ok(*self.channels.entry((peer, lane)).or_insert(Channel {
            route,
            index,
            peer,
            may_relay: false,
        }))
    }

    #[inline]
    fn shm(&mut self) -> &mut ShmLink {
        self.shm.as_mut().expect(OPEN)
    }

    #[inline]
    fn verbs(&mut self) -> &mut VerbsLink {
        self.verbs.as_mut().expect(OPEN)
    }

    fn switch(&mut self) -> &mut dyn Switch {
        self.switch.as_deref_mut().expect(OPEN)
    }

    /// Whether some peer is reached through shared memory.
    pub fn shares_memory(&self) -> bool {
        self.shm.is_some()
    }

    /// Whether [`Mesh::poll_command`] has anything.
    #[inline]
    pub fn has_commands(&self) -> bool {
        !self.dials.is_empty()
            || self.relays.has_outgoing()
            || self.verbs.as_ref().is_some_and(|verbs| !verbs.notes.is_empty())
    }

    /// What the control plane must do for connections that are being made.
    pub fn poll_command(&mut self) -> Option<Command> {
        if let Some((peer, lane)) = self.dials.pop() {
            return Some(Command::Stream { peer, lane });
        }
        // A peer that is relayed a message then has all that it needs to connect.
        if let Some((peer, lane, note)) = self.verbs.as_mut().and_then(|it| it.notes.pop_front()) {
            return Some(Command::Note { peer, lane, note });
        }
        self.relays.poll_outgoing().map(|(peer, relay)| Command::Relay(peer, relay))
    }

    /// Takes a step in making a verbs connection.
    ///
    /// # Errors
    ///
    /// If the note is out of place, or the queue pairs cannot be connected.
    pub fn handle_note(&mut self, peer: u32, lane: Lane, note: Note) -> Result<()> {
        match &mut self.verbs {
            Some(verbs) => verbs.handle_note(peer, lane, note),
            None => Err(Error::Link("the peer offers verbs, which this job does not use".into())),
        }
    }

    /// Takes over a TCP connection from the control plane.
    pub fn handle_stream(&mut self, peer: u32, lane: Lane, stream: Stream) {
        self.tcp.adopt(peer, lane, stream);
    }

    /// Whether the connection itself will show the end of the peer, after the last of its data.
    pub fn reports_close(&self, channel: Channel) -> bool {
        let is_direct = !channel.may_relay || !self.relays.is_open(channel.peer, false);
        is_direct && channel.route == Route::Tcp && self.tcp.is_connected(channel.index)
    }

    /// Connections that have failed, whether or not a transfer has met their error. A small message
    /// is finished once it is posted, so its sender may need nothing more from the one that lost it.
    pub fn broken(&self) -> impl Iterator<Item = (u32, &Error)> {
        self.verbs.iter().flat_map(VerbsLink::broken).chain(self.relays.broken())
    }

    /// Asks each NIC whether its port is still active, which takes a system call.
    ///
    /// # Errors
    ///
    /// If one is not.
    pub fn check_ports(&self) -> Result<()> {
        self.nics().try_for_each(Nic::check)
    }

    /// Registers a region with this rank's NICs now, and not in the first call that uses it.
    pub fn pin(&self, region: &Region) {
        if let Some(verbs) = self.verbs.as_ref().filter(|_| region.bytes() as u64 > EAGER_BYTES) {
            verbs.keys(region);
        }
    }

    /// Looks a buffer up in the table of regions, and fills in `memory`, which must be clear.
    #[inline]
    pub fn resolve(&self, memory: &mut Memory, start: *const u8, bytes: u64) {
        if bytes > EAGER_BYTES
            && let Some(region) = Region::containing(start, to_usize(bytes))
        {
            memory.keys = self.verbs.as_ref().and_then(|verbs| verbs.keys(&region));
            memory.region = Some(region);
        }
    }

    /// Takes in completions, and says whether there were any.
    ///
    /// # Errors
    ///
    /// If a completion queue has failed.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        self.verbs.as_mut().map_or(Ok(false), VerbsLink::progress)
    }

    /// Sends some of the bytes from `offset` to `ready` of the channel's current message. Gives
    /// `None` if it can take none now.
    ///
    /// # Errors
    ///
    /// If the link has failed, or the peer is in another call.
    ///
    /// # Safety
    ///
    /// `offset` must be the total taken so far, and below `ready` unless the message is empty. The
    /// first `ready` bytes must be readable, and stay unchanged until they are released or
    /// [`Mesh::abort`] has returned. `transfer.memory` must have been resolved for them.
    #[inline]
    pub unsafe fn send(
        &mut self,
        channel: Channel,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
        mover: &mut impl Mover,
    ) -> Result<Option<Sent>> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match channel.may_relay {
                true => self.send_or_relay(channel, transfer, offset, ready, mover),
                false => self.send_on_link(channel, transfer, offset, ready, mover),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Mesh::send`].
    #[inline(always)]
    unsafe fn send_on_link(
        &mut self,
        channel: Channel,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
        mover: &mut impl Mover,
    ) -> Result<Option<Sent>> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match channel.route {
                Route::Shm => self.shm().send(channel.index, transfer, offset, ready, mover),
                Route::Verbs => self.verbs().send(channel.index, transfer, offset, ready, mover),
                Route::Tcp => self.tcp.connection(channel.index).send(transfer, offset, ready),
                Route::Switch => {
                    let taken = self.switch().send(transfer, offset, ready, mover)?;
                    Ok(taken.map(|bytes| Sent { bytes, position: 0 }))
                }
            }
        }
    }

    /// As [`Mesh::send`], for the whole of a message of up to [`EAGER_BYTES`] on shared memory or
    /// verbs. It is copied, and so needs no release.
    ///
    /// # Errors
    ///
    /// As there.
    ///
    /// # Safety
    ///
    /// The message must be readable host memory, and no longer than that.
    #[inline(always)]
    pub unsafe fn send_eager(
        &mut self,
        channel: Channel,
        transfer: &Transfer<'_>,
        mover: &mut impl Mover,
    ) -> Result<bool> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match channel.route {
                Route::Shm => self.shm().send_eager(channel.index, transfer, mover),
                _ => self.verbs().send_eager(channel.index, transfer, mover),
            }
        }
    }

    /// As [`Mesh::recv`], for the whole of such a message.
    ///
    /// # Errors
    ///
    /// As there.
    #[inline(always)]
    pub fn recv_eager(
        &mut self,
        channel: Channel,
        transfer: &Transfer<'_>,
    ) -> Result<Option<*const u8>> {
        match channel.route {
            Route::Shm => self.shm().recv_eager(channel.index, transfer),
            _ => self.verbs().recv_eager(channel.index, transfer),
        }
    }

    /// The position in the outgoing stream before which no source is in use. It wraps.
    ///
    /// # Errors
    ///
    /// If the link has failed with a source in use.
    #[inline]
    pub fn released(&mut self, channel: Channel) -> Result<u64> {
        match channel.route {
            _ if channel.may_relay && self.relays.is_open(channel.peer, true) => Ok(0),
            Route::Shm => Ok(self.shm().released(channel.index)),
            Route::Verbs => self.verbs().released(channel.index),
            Route::Tcp | Route::Switch => Ok(0),
        }
    }

    /// Lets the peer send more of a message that [`Channel::needs_grants`], from `offset` on, and
    /// returns how much more. Messages are granted in order, and may be while earlier ones arrive.
    ///
    /// # Errors
    ///
    /// If the link has failed.
    ///
    /// # Safety
    ///
    /// Unless the transfer is consumed, its first `writable` bytes must be writable and otherwise
    /// unused until they have arrived or [`Mesh::abort`] has returned.
    pub unsafe fn grant(
        &mut self,
        channel: Channel,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<u64> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.verbs().grant(channel.index, transfer, offset, writable) }
    }

    /// The chunk at `offset` of the channel's current message, if it has come and ends by
    /// `writable`. It must be released before the next is asked for.
    ///
    /// # Errors
    ///
    /// If the link has failed, or the peer is in another call.
    ///
    /// # Safety
    ///
    /// `offset` must be the total received so far, and not above `writable`. Unless the transfer is
    /// consumed, its first `writable` bytes must be writable.
    #[inline]
    pub unsafe fn recv(
        &mut self,
        channel: Channel,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<Option<Arrival>> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match channel.may_relay {
                true => self.recv_or_relayed(channel, transfer, offset, writable),
                false => self.recv_on_link(channel, transfer, offset, writable),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Mesh::recv`].
    #[inline(always)]
    unsafe fn recv_on_link(
        &mut self,
        channel: Channel,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<Option<Arrival>> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match channel.route {
                Route::Shm => self.shm().recv(channel.index, transfer, offset, writable),
                Route::Verbs => self.verbs().recv(channel.index, transfer, offset, writable),
                Route::Tcp => self.tcp.connection(channel.index).recv(transfer, offset, writable),
                Route::Switch => {
                    let data = self.switch().peek()?.filter(|_| writable == transfer.bytes);
                    Ok(data.map(|data| Arrival { bytes: transfer.bytes, data: Some(data) }))
                }
            }
        }
    }

    /// Finishes with a chunk.
    ///
    /// # Errors
    ///
    /// If it was read under a lease that has been revoked, and so cannot be trusted.
    #[inline(always)]
    pub fn release(&mut self, channel: Channel, transfer: &Transfer<'_>) -> Result<()> {
        match channel.route {
            _ if channel.may_relay && self.relays.release(channel.peer) => Ok(()),
            Route::Shm => self.shm().release(channel.index),
            Route::Verbs => self.verbs().release(channel.index, transfer),
            Route::Tcp => {
                self.tcp.connection(channel.index).release();
                Ok(())
            }
            Route::Switch => {
                self.switch().release();
                Ok(())
            }
        }
    }

    /// Wakes peers that wait for what has been sent or released. Must follow each round of those.
    #[inline]
    pub fn flush(&mut self) {
        if let Some(shm) = &mut self.shm {
            shm.flush();
        }
    }

    /// The peers that would lose some of what was sent to them if this process ended now, each with
    /// a measure of how much. A link that has failed does not count.
    pub fn poll_undelivered(&mut self) -> Vec<(u32, u64)> {
        let on_verbs = self.verbs.iter_mut().flat_map(VerbsLink::poll_unacknowledged);
        let all = on_verbs.chain(self.tcp.unacknowledged()).chain(self.relays.undelivered());
        all.filter(|(_, amount)| *amount > 0).collect()
    }

    /// Takes back every grant and lease. Afterwards no peer or NIC uses this rank's buffers, and the
    /// mesh carries nothing more. `in_use` is the memory of the call that is under way, if one is.
    pub fn abort(&mut self, in_use: &[&Memory]) {
        if let Some(shm) = &mut self.shm {
            shm.abort();
        }
        if let Some(verbs) = &mut self.verbs {
            verbs.abort(in_use);
        }
    }

    /// Frees all that an aborted mesh holds, and gives up its mailbox for another to use.
    pub fn close(&mut self) -> Option<Mailbox> {
        (self.channels, self.verbs, self.tcp, self.switch, self.dials) = Default::default();
        self.shm.take().map(|shm| shm.mailbox)
    }
}
