//! The verbs transport: reliable-connected queue pairs, made on first use.
//!
//! A message up to [`EAGER_BYTES`] is one write into a slot reserved for the connection. For a
//! larger one the receiver grants a place for each chunk: its final place if that is registered and
//! the bytes need no reduction, and otherwise a pooled slot. The sender writes from registered
//! memory, or copies through a slot of its own. Neither end knows what the other chose.

mod budget;
mod connection;
mod endpoint;
mod pool;
mod queue_pair;
mod rail;
mod selection;
mod wire;

use std::collections::BTreeMap;
use std::time::Duration;

use connection::Halt;
use endpoint::Endpoint;
use nix::poll::{PollFd, PollFlags};
use pool::Pool;
use queue_pair::RequestId;
use rail::Rail;
use ringspan_verbs::Completion;
pub use wire::Handshake;

use super::interface::{Abilities, GpuAccess, Held, Outbox, PollSet, Setup, Transport};
use super::message::{Arrival, Copier, Sent, Transfer};
use crate::limits::{EAGER_BYTES, MAX_NICS, MAX_QUEUE_PAIRS};
use crate::memory::{Keys, Memory, Region};
use crate::{Error, Lane, Nic, Peer, Result, Tag};

/// This transport's [name](Transport::name).
pub const NAME: &str = "verbs";

/// A rank's connections over its NICs. They reach every other rank.
pub struct Verbs {
    /// Declared before the pool, so that the queue pairs are gone before it is freed.
    endpoints: Vec<Endpoint>,
    pool: Pool,
    rails: Vec<Rail>,
    nics: Vec<Nic>,
    /// How many each connection has, on all NICs together.
    queue_pairs: usize,
    /// The locked memory that pinning a region leaves for connections.
    headroom_bytes: usize,
    by_peer: BTreeMap<(Peer, Lane), usize>,
    completions: [Completion; 16],
}

impl Verbs {
    /// A transport whose connections have this many queue pairs on each NIC.
    ///
    /// # Errors
    ///
    /// If there is no NIC, or one refuses the smallest slot pool.
    pub fn new(mut nics: Vec<Nic>, pairs_per_nic: usize) -> Result<Verbs> {
        if nics.is_empty() {
            return Err(Error::Unavailable("there is no NIC".to_owned()));
        }
        nics.truncate(MAX_NICS);
        let queue_pairs = nics.len().saturating_mul(pairs_per_nic).clamp(1, MAX_QUEUE_PAIRS);
        let headroom_bytes = budget::headroom_bytes(nics.len(), queue_pairs);
        Ok(Verbs {
            endpoints: Vec::new(),
            pool: Pool::new(&nics, headroom_bytes)?,
            rails: nics.iter().cloned().map(Rail::new).collect::<Result<_>>()?,
            nics,
            queue_pairs,
            headroom_bytes,
            by_peer: BTreeMap::new(),
            completions: Default::default(),
        })
    }

    fn find(&mut self, peer: Peer, lane: Lane) -> usize {
        *self.by_peer.entry((peer, lane)).or_insert_with(|| {
            self.endpoints.push(Endpoint::new(self.endpoints.len(), peer, lane));
            self.endpoints.len() - 1
        })
    }

    /// A region's keys on every NIC, registering it if need be.
    fn keys(&self, region: &Region) -> Option<[Keys; MAX_NICS]> {
        let mut all = [Keys::default(); MAX_NICS];
        for (keys, nic) in all.iter_mut().zip(&self.nics) {
            *keys = region.keys(&nic.domain, self.headroom_bytes)?;
        }
        Some(all)
    }
}

impl Transport for Verbs {
    fn name(&self) -> &'static str {
        NAME
    }

    fn abilities(&self) -> Abilities {
        Abilities { needs_grants: true, reads_in_place: false, delivers_whole: true }
    }

    fn reaches(&self, peer: Peer) -> bool {
        peer.rank().is_some()
    }

    fn open(&mut self, peer: Peer, lane: Lane, outbox: &mut Outbox) -> Result<usize> {
        let index = self.find(peer, lane);
        self.endpoints[index].offer(self.queue_pairs, &mut self.rails, outbox)?;
        Ok(index)
    }

    fn handle_setup(
        &mut self,
        peer: Peer,
        lane: Lane,
        setup: Setup,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let handshake = match setup {
            Setup::Handshake(bytes) => Handshake::decode(&bytes),
            Setup::Stream(_) => None,
        };
        let index = self.find(peer, lane);
        self.endpoints[index].handle_handshake(handshake, &self.rails, outbox)
    }

    fn nics(&self) -> &[Nic] {
        &self.nics
    }

    fn register(&self, region: &Region, memory: &mut Memory) {
        memory.keys = self.keys(region);
    }

    #[inline(always)]
    unsafe fn send(
        &mut self,
        connection: usize,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
        copier: &mut dyn Copier,
    ) -> Result<Option<Sent>> {
        let endpoint = &mut self.endpoints[connection];
        let Some(connection) = endpoint.sendable() else { return endpoint.blocked() };
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match transfer.bytes <= EAGER_BYTES {
                true => connection.send_eager(transfer, ready, copier),
                false => connection.send_granted(transfer, offset, ready, &mut self.pool, copier),
            }
        }
    }

    fn released(&mut self, connection: usize) -> Result<u64> {
        let endpoint = &mut self.endpoints[connection];
        let Some(connection) = endpoint.connection() else { return Ok(0) };
        let (position, has_loans) = connection.released();
        endpoint.fault().filter(|_| has_loans).map_or(Ok(position), |fault| Err(fault.clone()))
    }

    unsafe fn grant(
        &mut self,
        connection: usize,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<u64> {
        let endpoint = &mut self.endpoints[connection];
        let Some(connection) = endpoint.sendable() else {
            return endpoint.blocked().map(Option::unwrap_or_default);
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { connection.grant(transfer, offset, writable, &mut self.pool) }
    }

    #[inline(always)]
    unsafe fn recv(
        &mut self,
        connection: usize,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<Option<Arrival>> {
        let endpoint = &mut self.endpoints[connection];
        let Some(connection) = endpoint.connection() else { return endpoint.blocked() };
        match connection.peek(transfer, &self.pool)? {
            Some(arrival) => Ok((offset + arrival.bytes <= writable).then_some(arrival)),
            None => endpoint.blocked(),
        }
    }

    #[inline(always)]
    fn release(&mut self, connection: usize, transfer: &Transfer<'_>) -> Result<()> {
        let Some(connection) = self.endpoints[connection].connection() else { return Ok(()) };
        connection.release(transfer, &mut self.pool)
    }

    fn next_tag(&mut self, connection: usize) -> Result<Option<Tag>> {
        let endpoint = &mut self.endpoints[connection];
        match endpoint.connection().and_then(|connection| connection.next_tag()) {
            None => endpoint.blocked(),
            tag => Ok(tag),
        }
    }

    fn progress(&mut self) -> Result<bool> {
        let mut has_moved = false;
        for rail in &mut self.rails {
            for queue in 0..rail.queues.len() {
                for completion in rail.queues[queue].poll(&mut self.completions)? {
                    has_moved = true;
                    let id = RequestId(completion.id());
                    let Some(endpoint) = self.endpoints.get_mut(id.connection()) else { continue };
                    let Some(connection) = endpoint.connection() else { continue };
                    let outcome = match completion.is_ok() {
                        true => connection.handle(id, completion.imm(), &mut self.pool),
                        false => Err(diagnose(completion, rail)),
                    };
                    // A flushed request only follows the one that failed. That one may be in another
                    // completion queue, and so be polled later.
                    if let Err(error) = outcome
                        && (endpoint.fault().is_none() || !completion.is_flush())
                    {
                        endpoint.set_fault(error);
                    }
                }
            }
        }
        Ok(has_moved)
    }

    fn arm(&mut self) -> Result<()> {
        self.rails.iter_mut().try_for_each(Rail::arm)
    }

    fn watch<'a>(&'a self, fds: &mut PollSet<'a>) -> Duration {
        let channels = self.rails.iter().filter_map(|rail| rail.channel.fd());
        fds.extend(channels.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        Duration::MAX
    }

    /// Counts the work requests that each peer has yet to acknowledge.
    fn poll_undelivered(&mut self) -> Vec<(Peer, u64)> {
        loop {
            match self.progress() {
                Ok(true) => {}
                Ok(false) => break,
                Err(_) => return Vec::new(),
            }
        }
        let count = |endpoint: &mut Endpoint| {
            Some((endpoint.peer(), endpoint.sendable()?.poll_unacknowledged().ok()?))
        };
        self.endpoints.iter_mut().filter_map(count).collect()
    }

    fn broken(&self) -> Vec<(Peer, Error)> {
        let fault = |endpoint: &Endpoint| Some((endpoint.peer(), endpoint.fault()?.clone()));
        self.endpoints.iter().filter_map(fault).collect()
    }

    unsafe fn attach_gpu(&mut self, gpu: &GpuAccess<'_>) {
        self.pool.set_landing(gpu.landing_memory, gpu.landing);
    }

    fn takes_gpu(&mut self, _: usize, transfer: &Transfer<'_>) -> Result<Option<bool>> {
        Ok(Some(transfer.memory.is_pinned()))
    }

    fn hold(&mut self, connection: usize, transfer: &Transfer<'_>) -> Option<Held> {
        let slot = self.endpoints[connection].connection()?.hold(transfer)?;
        Some(Held { slot, _import: None })
    }

    fn give_back(&mut self, _: usize, held: Held) -> Result<()> {
        self.pool.free(held.slot);
        Ok(())
    }

    /// Destroys every queue pair. If the device refuses, the regions in use lose their keys instead.
    fn abort(&mut self, in_use: &[&Memory]) {
        let worst = self.endpoints.iter_mut().map(Endpoint::stop).max().unwrap_or(Halt::Destroyed);
        if worst == Halt::Destroyed {
            return;
        }
        for region in in_use.iter().filter_map(|memory| memory.region.as_deref()) {
            if let (Err(error), Halt::Live) = (region.revoke(), worst) {
                // Returning would let a peer write to memory that the program takes for its own.
                tracing::error!(
                    "ending the process, as the NIC cannot be kept from its memory: {error}"
                );
                std::process::abort();
            }
        }
    }
}

#[cold]
fn diagnose(completion: &Completion, rail: &mut Rail) -> Error {
    let status = completion.result().err().map(|error| error.to_string()).unwrap_or_default();
    let _ = rail.poll_events();
    let event = rail.event.as_ref().map(|event| format!(" ({event})")).unwrap_or_default();
    Error::Link(format!("{}: {status}{event}", rail.nic))
}
