//! The verbs link: reliable-connected queue pairs, made on first use.
//!
//! A message up to [`EAGER_BYTES`] is one write into a slot reserved for the connection. For a
//! larger one the receiver grants a place for each chunk: its final place if that is registered and
//! the bytes need no reduction, and otherwise a pooled slot. The sender writes from registered
//! memory, or copies through a slot of its own. Neither end knows what the other chose.

mod budget;
mod choice;
mod connection;
mod nic;
mod path;
mod pool;
mod rail;
mod setup;
mod wire;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;

use connection::{Connection, Halt};
pub(crate) use nic::Domain;
pub use nic::Nic;
use path::RequestId;
use pool::Pool;
use rail::Rail;
use ringspan_verbs::Completion;
use setup::State;
pub use wire::Note;

use crate::limits::{EAGER_BYTES, MAX_NICS, MAX_PATHS};
use crate::memory::{Keys, Memory, Region};
use crate::{Arrival, Error, Lane, Mover, Result, Sent, Tag, Transfer};

pub(crate) struct VerbsLink {
    /// Declared before the pool, so that the queue pairs are gone before it is freed.
    ends: Vec<End>,
    pub(crate) pool: Pool,
    rails: Vec<Rail>,
    paths: usize,
    /// The locked memory that pinning a region leaves for connections.
    headroom_bytes: usize,
    by_peer: BTreeMap<(u32, Lane), usize>,
    /// To be sent through the control plane.
    pub(crate) notes: VecDeque<(u32, Lane, Note)>,
    completions: [Completion; 16],
}

/// This rank's end of a connection.
struct End {
    peer: u32,
    lane: Lane,
    state: State,
    /// A failure is reported only to a caller that needs something more from this peer. One that
    /// has finished and left makes our last credit fail, which harms nobody.
    fault: Option<Error>,
}

impl End {
    /// The answer when nothing can be done just now.
    #[inline]
    fn blocked<T>(&self) -> Result<Option<T>> {
        self.fault.clone().map_or(Ok(None), Err)
    }

    #[inline]
    fn sendable(&mut self) -> Option<&mut Connection> {
        match &mut self.state {
            State::Connected(connection) if connection.ready && self.fault.is_none() => {
                Some(connection)
            }
            _ => None,
        }
    }
}

impl VerbsLink {
    /// `nics` must not be empty.
    pub(crate) fn new(mut nics: Vec<Nic>, pairs_per_nic: usize) -> Result<VerbsLink> {
        nics.truncate(MAX_NICS);
        let paths = nics.len().saturating_mul(pairs_per_nic).clamp(1, MAX_PATHS);
        let headroom_bytes = budget::headroom_bytes(nics.len(), paths);
        Ok(VerbsLink {
            ends: Vec::new(),
            pool: Pool::new(&nics, headroom_bytes)?,
            paths,
            headroom_bytes,
            rails: nics.into_iter().map(Rail::new).collect::<Result<_>>()?,
            by_peer: BTreeMap::new(),
            notes: VecDeque::new(),
            completions: Default::default(),
        })
    }

    pub(crate) fn nics(&self) -> impl Iterator<Item = &Nic> {
        self.rails.iter().map(|rail| &rail.nic)
    }

    /// A region's keys on every NIC, registering it if need be.
    pub(crate) fn keys(&self, region: &Region) -> Option<[Keys; MAX_NICS]> {
        let mut all = [Keys::default(); MAX_NICS];
        for (keys, nic) in all.iter_mut().zip(self.nics()) {
            *keys = region.keys(&nic.domain, self.headroom_bytes)?;
        }
        Some(all)
    }

    /// Takes in completions, and says whether there were any.
    #[inline]
    pub(crate) fn progress(&mut self) -> Result<bool> {
        let mut any = false;
        for rail in &mut self.rails {
            for queue in 0..rail.queues.len() {
                for completion in rail.queues[queue].poll(&mut self.completions)? {
                    any = true;
                    let id = RequestId(completion.id());
                    let Some(end) = self.ends.get_mut(id.connection()) else { continue };
                    let State::Connected(connection) = &mut end.state else { continue };
                    let outcome = match completion.is_ok() {
                        true => connection.handle(id, completion.imm(), &mut self.pool),
                        false => Err(diagnose(completion, rail)),
                    };
                    // Flushed requests only follow the one that failed, though not in every queue.
                    if let Err(error) = outcome
                        && (end.fault.is_none() || !completion.is_flush())
                    {
                        end.fault = Some(error);
                    }
                }
            }
        }
        Ok(any)
    }

    /// # Safety
    ///
    /// As for [`crate::Mesh::send`].
    #[inline]
    pub(crate) unsafe fn send(
        &mut self,
        index: usize,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
        mover: &mut impl Mover,
    ) -> Result<Option<Sent>> {
        let end = &mut self.ends[index];
        let Some(connection) = end.sendable() else { return end.blocked() };
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match transfer.bytes <= EAGER_BYTES {
                true => connection.send_eager(transfer, ready, mover),
                false => connection.send_granted(transfer, offset, ready, &mut self.pool, mover),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`crate::Mesh::send_eager`].
    #[inline(always)]
    pub(crate) unsafe fn send_eager(
        &mut self,
        index: usize,
        transfer: &Transfer<'_>,
        mover: &mut impl Mover,
    ) -> Result<bool> {
        let end = &mut self.ends[index];
        let sent = match end.sendable() {
            // SAFETY: the caller's promise is passed on.
            Some(connection) => unsafe { connection.send_eager(transfer, transfer.bytes, mover) },
            None => end.blocked(),
        };
        Ok(sent?.is_some())
    }

    #[inline(always)]
    pub(crate) fn recv_eager(
        &self,
        index: usize,
        transfer: &Transfer<'_>,
    ) -> Result<Option<*const u8>> {
        let end = &self.ends[index];
        let State::Connected(connection) = &end.state else { return end.blocked() };
        connection.peek_eager(transfer)?.map_or_else(|| end.blocked(), |data| Ok(Some(data)))
    }

    #[inline]
    pub(crate) fn released(&mut self, index: usize) -> Result<u64> {
        let end = &mut self.ends[index];
        let State::Connected(connection) = &mut end.state else { return Ok(0) };
        match (connection.released(), &end.fault) {
            ((_, true), Some(fault)) => Err(fault.clone()),
            ((position, _), _) => Ok(position),
        }
    }

    /// # Safety
    ///
    /// As for [`crate::Mesh::grant`].
    pub(crate) unsafe fn grant(
        &mut self,
        index: usize,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<u64> {
        let end = &mut self.ends[index];
        match end.sendable() {
            // SAFETY: the caller's promise is passed on.
            Some(connection) => unsafe {
                connection.grant(transfer, offset, writable, &mut self.pool)
            },
            None => end.blocked().map(Option::unwrap_or_default),
        }
    }

    #[inline]
    pub(crate) fn recv(
        &mut self,
        index: usize,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<Option<Arrival>> {
        let end = &self.ends[index];
        let State::Connected(connection) = &end.state else { return end.blocked() };
        match connection.peek(transfer, &self.pool)? {
            Some(arrival) => Ok((offset + arrival.bytes <= writable).then_some(arrival)),
            None => end.blocked(),
        }
    }

    pub(crate) fn next_tag(&self, index: usize) -> Result<Option<Tag>> {
        let end = &self.ends[index];
        let State::Connected(connection) = &end.state else { return end.blocked() };
        connection.next_tag().map_or_else(|| end.blocked(), |tag| Ok(Some(tag)))
    }

    #[inline]
    pub(crate) fn release(&mut self, index: usize, transfer: &Transfer<'_>) -> Result<()> {
        match &mut self.ends[index].state {
            State::Connected(connection) => connection.release(transfer, &mut self.pool),
            _ => Ok(()),
        }
    }

    pub(crate) fn hold(&mut self, index: usize, transfer: &Transfer<'_>) -> Option<u8> {
        match &mut self.ends[index].state {
            State::Connected(connection) => connection.hold(transfer),
            _ => None,
        }
    }

    /// The connections that have failed, with their peers.
    pub(crate) fn broken(&self) -> impl Iterator<Item = (u32, &Error)> {
        self.ends.iter().filter_map(|end| Some((end.peer, end.fault.as_ref()?)))
    }

    /// Each peer whose connection works, with the number of requests that it has yet to acknowledge.
    pub(crate) fn poll_unacknowledged(&mut self) -> Vec<(u32, u64)> {
        let mut progress = Ok(true);
        while let Ok(true) = progress {
            progress = self.progress();
        }
        let count = |end: &mut End| Some((end.peer, end.sendable()?.poll_unacknowledged().ok()?));
        self.ends.iter_mut().filter(|_| progress.is_ok()).filter_map(count).collect()
    }

    pub(crate) fn arm(&mut self) -> Result<()> {
        self.rails.iter_mut().try_for_each(Rail::arm)
    }

    pub(crate) fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rails.iter().filter_map(|rail| rail.channel.fd())
    }

    /// Destroys every queue pair, so that no grant or loan can be acted on any more. If the device
    /// refuses, the regions that are `in_use` lose their keys instead.
    pub(crate) fn abort(&mut self, in_use: &[&Memory]) {
        let mut worst = Halt::Destroyed;
        for end in &mut self.ends {
            end.fault.get_or_insert_with(|| Error::Link("the link has been stopped".into()));
            if let State::Connected(connection) = std::mem::replace(&mut end.state, State::Unopened)
            {
                worst = worst.max(connection.stop());
            }
        }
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
