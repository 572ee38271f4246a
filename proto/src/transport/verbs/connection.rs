//! A verbs connection whose queue pairs are connected: eager messages, grants and credits.
//!
//! Eager messages, grants and credits travel on queue pair 0, so they keep their order. Granted chunks
//! take the queue pairs in turn. A grant's place in the inbox is free again once its chunk has arrived,
//! so only eager slots need credits, and these ride on whatever else is sent.

use std::collections::VecDeque;

use ringspan_verbs::{MemoryRegion, Opcode, Remote, Sge};

use super::pool::Pool;
use super::queue_pair::{QueuePair, RequestId, Write};
use super::wire::{EAGER_HEADER_BYTES, Grant, Notice, box_bytes, eager_offset, grant_offset};
use crate::error::violation;
use crate::limits::verbs::{CHUNK_BYTES, GRANTS, PAIR_EAGER_SLOTS, SEND_BATCH, SEND_DEPTH};
use crate::limits::{EAGER_BYTES, FIRST_COUNT, to_usize};
use crate::transport::loans::Loans;
use crate::transport::message::{
    Arrival, Copier, Sent, Target, Transfer, check_chunk, check_tag, cut,
};
use crate::{Result, Tag};

pub(super) struct Connection {
    /// Declared first, so that the queue pairs are gone before the boxes are freed.
    queue_pairs: Vec<QueuePair>,
    /// The inbox, then the outbox.
    boxes: MemoryRegion,
    outbox_offset: usize,
    /// In each direction. It is a power of two.
    eager_slots: u8,
    peer_inbox: Remote,
    /// The peer's queue pairs are known to be able to receive.
    pub(super) ready: bool,
    outgoing: Outgoing,
    incoming: Incoming,
}

struct Outgoing {
    eager_sent: u8,
    /// How many of those the peer is known to have consumed.
    eager_freed: u8,
    grants_received: u32,
    grants_filled: u32,
    /// How much of the oldest unfilled grant is written.
    grant_offset: u64,
    /// Each ends when a queue pair has completed a count of requests.
    loans: Loans<(usize, u32)>,
    /// Pool slots in flight, with what frees each.
    staged: VecDeque<(usize, u32, u8)>,
}

struct Incoming {
    eager_arrived: u8,
    eager_consumed: u8,
    /// `eager_consumed` as the peer last heard it.
    eager_reported: u8,
    eager_bytes: [u32; PAIR_EAGER_SLOTS as usize],
    grants_sent: u32,
    next_queue_pair: usize,
    granted: VecDeque<Granted>,
}

#[derive(Clone, Copy)]
struct Granted {
    bytes: u64,
    queue_pair: usize,
    /// `None` if the chunk goes to its final place.
    slot: Option<u8>,
}

/// The one place where a length is narrowed for a work request or a grant.
fn narrow(bytes: u64) -> u32 {
    u32::try_from(bytes).expect("a chunk is no longer than a grant, whose length has 32 bits")
}

impl Connection {
    pub(super) fn new(
        queue_pairs: Vec<QueuePair>,
        boxes: MemoryRegion,
        peer_inbox: Remote,
        eager_slots: u8,
    ) -> Connection {
        let outgoing = Outgoing {
            eager_sent: 0,
            eager_freed: 0,
            grants_received: FIRST_COUNT,
            grants_filled: FIRST_COUNT,
            grant_offset: 0,
            loans: Loans::new(SEND_DEPTH as usize * queue_pairs.len()),
            staged: VecDeque::with_capacity(SEND_DEPTH as usize),
        };
        let incoming = Incoming {
            eager_arrived: 0,
            eager_consumed: 0,
            eager_reported: 0,
            eager_bytes: [0; PAIR_EAGER_SLOTS as usize],
            grants_sent: FIRST_COUNT,
            next_queue_pair: 0,
            granted: VecDeque::with_capacity(GRANTS as usize),
        };
        let outbox_offset = box_bytes(eager_slots);
        Connection {
            queue_pairs,
            boxes,
            outbox_offset,
            eager_slots,
            peer_inbox,
            ready: false,
            outgoing,
            incoming,
        }
    }

    /// The slot of the eager message with this number.
    #[inline(always)]
    fn eager_slot(&self, count: u8) -> usize {
        usize::from(count & self.eager_slots.wrapping_sub(1) & (PAIR_EAGER_SLOTS - 1))
    }

    fn inbox(&self, offset: usize) -> *const u8 {
        self.boxes.as_ptr().wrapping_add(offset)
    }

    fn outbox(&self, offset: usize) -> *mut u8 {
        self.boxes.as_ptr().wrapping_add(self.outbox_offset + offset)
    }

    /// Writes part of the outbox to the same place in the peer's inbox.
    #[inline(always)]
    fn announce(&mut self, notice: Notice, offset: usize, bytes: usize) -> Result<()> {
        self.incoming.eager_reported = self.incoming.eager_consumed;
        let addr = self.peer_inbox.addr.wrapping_add(offset as u64);
        let imm = notice.encode(self.incoming.eager_consumed);
        let source = self.outbox(offset).expose_provenance() as u64;
        let write = Write {
            opcode: Opcode::WriteWithImm(Remote { addr, ..self.peer_inbox }, imm),
            source: Sge { addr: source, bytes: narrow(bytes as u64), lkey: self.boxes.lkey() },
            on_gpu: false,
        };
        // SAFETY: this part of the outbox is rewritten only after a credit or a filled grant has
        // shown that the peer received it.
        unsafe { self.queue_pairs[0].post_one(&write, false) }
    }

    /// Takes in a successful completion.
    #[inline]
    pub(super) fn handle(
        &mut self,
        id: RequestId,
        imm: Option<u32>,
        pool: &mut Pool,
    ) -> Result<()> {
        let queue_pair = &mut self.queue_pairs[id.queue_pair()];
        if let Some(count) = id.send_count() {
            queue_pair.completed = count;
            while let Some(&(queue_pair, count, slot)) = self.outgoing.staged.front()
                && self.queue_pairs[queue_pair].has_completed(count)
            {
                self.outgoing.staged.pop_front();
                pool.outbound.push(slot);
            }
            return self.return_credit();
        }
        queue_pair.handle_receive()?;
        self.ready = true;
        let (notice, consumed) = Notice::decode(imm.ok_or_else(|| violation("no immediate"))?);
        let slot = self.eager_slot(self.incoming.eager_arrived);
        let (outgoing, incoming) = (&mut self.outgoing, &mut self.incoming);
        match notice {
            Notice::Filled => {
                let queue_pair = &mut self.queue_pairs[id.queue_pair()];
                queue_pair.filled += 1;
                return if queue_pair.filled <= queue_pair.granted {
                    Ok(())
                } else {
                    Err(violation("no grant"))
                };
            }
            Notice::Eager(bytes) => {
                if incoming.eager_arrived.wrapping_sub(incoming.eager_consumed) >= self.eager_slots
                {
                    return Err(violation("an eager message without a credit"));
                }
                incoming.eager_bytes[slot] = bytes;
                incoming.eager_arrived = incoming.eager_arrived.wrapping_add(1);
            }
            Notice::Grants(count) => {
                outgoing.grants_received = outgoing.grants_received.wrapping_add(count);
                if outgoing.grants_received.wrapping_sub(outgoing.grants_filled) > GRANTS {
                    return Err(violation("too many grants"));
                }
            }
            Notice::Credit => {}
        }
        if outgoing.eager_sent.wrapping_sub(consumed) > self.eager_slots {
            return Err(violation("a credit for a slot that was not used"));
        }
        outgoing.eager_freed = consumed;
        Ok(())
    }

    /// Tells the peer of consumed slots if nothing else has for a while. This needs no credit, only
    /// room in the send queue, and is tried again whenever that frees up.
    #[inline]
    fn return_credit(&mut self) -> Result<()> {
        let unreported = self.incoming.eager_consumed.wrapping_sub(self.incoming.eager_reported);
        if unreported >= self.eager_slots / 2 && self.queue_pairs[0].room() > 0 {
            self.send_credit()?;
        }
        Ok(())
    }

    #[inline(never)]
    fn send_credit(&mut self) -> Result<()> {
        self.announce(Notice::Credit, 0, 0)
    }

    /// # Safety
    ///
    /// As for [`crate::transport::Transport::send`].
    #[inline(always)]
    pub(super) unsafe fn send_eager(
        &mut self,
        transfer: &Transfer<'_>,
        ready: u64,
        copier: &mut dyn Copier,
    ) -> Result<Option<Sent>> {
        let in_flight = self.outgoing.eager_sent.wrapping_sub(self.outgoing.eager_freed);
        if ready < transfer.bytes
            || in_flight >= self.eager_slots
            || self.queue_pairs[0].room() == 0
        {
            return Ok(None);
        }
        let (offset, bytes) =
            (eager_offset(self.eager_slot(self.outgoing.eager_sent)), to_usize(transfer.bytes));
        let slot = self.outbox(offset);
        // SAFETY: the slot is aligned, has room for an eager message, and its credit has returned.
        unsafe {
            slot.cast::<Tag>().write(*transfer.tag);
            copier.copy(slot.add(EAGER_HEADER_BYTES), transfer.start, bytes, Target::Local);
        }
        self.announce(Notice::Eager(narrow(transfer.bytes)), offset, EAGER_HEADER_BYTES + bytes)?;
        self.outgoing.eager_sent = self.outgoing.eager_sent.wrapping_add(1);
        self.outgoing.loans.push(transfer.bytes, None);
        Ok(Some(self.outgoing.loans.sent(transfer.bytes, transfer.bytes)))
    }

    /// Fills the peer's grants with what is ready, in as many writes each as the port's message
    /// limit or the pool's slots require. Only the last write of a grant is announced.
    ///
    /// # Safety
    ///
    /// As for [`crate::transport::Transport::send`].
    pub(super) unsafe fn send_granted(
        &mut self,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
        pool: &mut Pool,
        copier: &mut dyn Copier,
    ) -> Result<Option<Sent>> {
        let nothing = Sge { addr: 0, bytes: 0, lkey: 0 };
        let mut batch =
            [Write { opcode: Opcode::Send, source: nothing, on_gpu: false }; SEND_BATCH];
        let (mut at, mut queued, mut queued_on) = (offset, 0u8, 0);
        while at < transfer.bytes && self.outgoing.grants_filled != self.outgoing.grants_received {
            let grant = self.inbox(grant_offset(self.outgoing.grants_filled)).cast::<Grant>();
            // SAFETY: its write has completed, and the peer leaves it alone until it is filled.
            let grant = unsafe { grant.read_volatile() };
            check_tag(transfer.tag, grant.tag)?;
            let (index, written) = (grant.queue_pair as usize, self.outgoing.grant_offset);
            let queue_pair =
                self.queue_pairs.get(index).ok_or_else(|| violation("a grant on no path"))?;
            check_chunk(transfer, at - written, grant.bytes.into())?;

            let keys = transfer.memory.keys.as_ref();
            let rest = u64::from(grant.bytes).saturating_sub(written);
            let most = if keys.is_some() { u64::MAX } else { pool.slot_bytes };
            let bytes = rest.min(most).min(queue_pair.max_message_bytes);
            let fits = usize::from(queued) < SEND_BATCH.min(queue_pair.room());
            if at + bytes > ready || !fits || (queued > 0 && index != queued_on) {
                break;
            }
            let count = queue_pair.count_after(u32::from(queued) + 1);
            let (source, lkey) = if let Some(keys) = keys {
                (transfer.at(at), keys[queue_pair.nic].lkey)
            } else {
                // One staged chunk at a time, so that it travels while the next is copied.
                let Some(slot) = pool.outbound.pop_if(|_| queued == 0) else { break };
                // SAFETY: the caller vouches for the source, and the slot's last write completed.
                unsafe {
                    copier.copy(pool.slot(slot), transfer.at(at), to_usize(bytes), Target::Local)
                };
                self.outgoing.staged.push_back((index, count, slot));
                (pool.slot(slot), pool.registrations[queue_pair.nic].lkey())
            };
            // A staged chunk counts as lent too, so that a call's large messages have all arrived
            // when it returns, even if the process then exits without dropping anything.
            self.outgoing.loans.push(bytes, Some((index, count)));

            let remote = Remote { addr: grant.addr.wrapping_add(written), rkey: grant.rkey };
            let opcode = if bytes == rest {
                self.outgoing.grants_filled = self.outgoing.grants_filled.wrapping_add(1);
                self.outgoing.grant_offset = 0;
                Opcode::WriteWithImm(remote, Notice::Filled.encode(0))
            } else {
                self.outgoing.grant_offset += bytes;
                Opcode::Write(remote)
            };
            let source =
                Sge { addr: source.expose_provenance() as u64, bytes: narrow(bytes), lkey };
            batch[usize::from(queued)] = Write { opcode, source, on_gpu: transfer.memory.on_gpu };
            (at, queued, queued_on) = (at + bytes, queued + 1, index);
        }
        // SAFETY: a source is on loan, or in a slot that is held, until its completion is polled.
        unsafe { self.queue_pairs[queued_on].post(&batch[..usize::from(queued)], true)? };
        let copied_bytes = if transfer.memory.is_pinned() { 0 } else { at - offset };
        Ok((queued > 0).then(|| self.outgoing.loans.sent(at - offset, copied_bytes)))
    }

    /// The released position, and whether anything is still on loan.
    #[inline]
    pub(super) fn released(&mut self) -> (u64, bool) {
        let loans = &mut self.outgoing.loans;
        (
            loans.settle(|(queue_pair, count)| self.queue_pairs[queue_pair].has_completed(count)),
            !loans.is_empty(),
        )
    }

    /// Grants what it can of a large message from `offset` on, in one write.
    ///
    /// # Safety
    ///
    /// As for [`crate::transport::Transport::grant`].
    pub(super) unsafe fn grant(
        &mut self,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
        pool: &mut Pool,
    ) -> Result<u64> {
        let (first, mut at) = (self.incoming.grants_sent, offset);
        while at < transfer.bytes
            && self.incoming.granted.len() < GRANTS as usize
            && self.queue_pairs[0].room() > 0
        {
            let queue_pair = self.incoming.next_queue_pair;
            let nic = self.queue_pairs[queue_pair].nic;
            let keys = transfer.memory.keys.as_ref().filter(|_| !transfer.is_reduced);
            let (place, rkey, bytes, slot) = match keys.and_then(|keys| keys[nic].rkey) {
                Some(rkey) => {
                    let bytes = cut(transfer, at, transfer.bytes, CHUNK_BYTES);
                    if at + bytes > writable {
                        break;
                    }
                    (transfer.at(at), rkey, bytes, None)
                }
                None => {
                    let Some((slot, most, rkey)) = pool.take(transfer.memory.on_gpu, nic) else {
                        break;
                    };
                    (pool.slot(slot), rkey, cut(transfer, at, transfer.bytes, most), Some(slot))
                }
            };
            let grant = Grant {
                tag: *transfer.tag,
                addr: place.expose_provenance() as u64,
                rkey,
                bytes: narrow(bytes),
                queue_pair: narrow(queue_pair as u64),
                reserved: 0,
            };
            let entry = self.outbox(grant_offset(self.incoming.grants_sent)).cast::<Grant>();
            // SAFETY: aligned, and the grant that stood there has been filled.
            unsafe { entry.write(grant) };
            self.incoming.granted.push_back(Granted { bytes, queue_pair, slot });
            self.queue_pairs[queue_pair].granted += 1;
            self.incoming.grants_sent = self.incoming.grants_sent.wrapping_add(1);
            self.incoming.next_queue_pair = (queue_pair + 1) % self.queue_pairs.len();
            at += bytes;
            if grant_offset(self.incoming.grants_sent) == 0 {
                break;
            }
        }
        let count = self.incoming.grants_sent.wrapping_sub(first);
        if count > 0 {
            let bytes = count as usize * size_of::<Grant>();
            self.announce(Notice::Grants(count), grant_offset(first), bytes)?;
        }
        Ok(at - offset)
    }

    /// The next chunk of a message, whether or not the caller has room for it.
    #[inline(always)]
    pub(super) fn peek(&self, transfer: &Transfer<'_>, pool: &Pool) -> Result<Option<Arrival>> {
        let incoming = &self.incoming;
        if transfer.bytes > EAGER_BYTES {
            let granted = incoming
                .granted
                .front()
                .filter(|next| self.queue_pairs[next.queue_pair].filled > 0);
            return Ok(granted.map(|&Granted { bytes, slot, .. }| Arrival {
                bytes,
                data: slot.map(|slot| pool.slot(slot).cast_const()),
            }));
        }
        Ok(self
            .peek_eager(transfer)?
            .map(|data| Arrival { bytes: transfer.bytes, data: Some(data) }))
    }

    #[inline(always)]
    fn peek_eager(&self, transfer: &Transfer<'_>) -> Result<Option<*const u8>> {
        let incoming = &self.incoming;
        let Some(tag) = self.next_tag() else { return Ok(None) };
        check_tag(transfer.tag, tag)?;
        let slot = self.inbox(eager_offset(self.eager_slot(incoming.eager_consumed)));
        let bytes = incoming.eager_bytes[self.eager_slot(incoming.eager_consumed)];
        if u64::from(bytes) != transfer.bytes {
            return Err(violation("a message has the wrong length"));
        }
        Ok(Some(slot.wrapping_add(EAGER_HEADER_BYTES)))
    }

    /// The tag of the oldest eager message that has not been consumed.
    #[inline]
    pub(super) fn next_tag(&self) -> Option<Tag> {
        let Incoming { eager_arrived, eager_consumed, .. } = self.incoming;
        let slot = self.inbox(eager_offset(self.eager_slot(eager_consumed))).cast::<Tag>();
        // SAFETY: the slot's write has completed, and the peer has no credit to write it again.
        (eager_arrived != eager_consumed).then(|| unsafe { slot.read() })
    }

    /// Gives back the chunk that `peek` showed.
    #[inline(always)]
    pub(super) fn release(&mut self, transfer: &Transfer<'_>, pool: &mut Pool) -> Result<()> {
        if transfer.bytes <= EAGER_BYTES {
            self.incoming.eager_consumed = self.incoming.eager_consumed.wrapping_add(1);
            return self.return_credit();
        }
        if let Some(slot) = self.pass_granted() {
            pool.free(slot);
        }
        Ok(())
    }

    /// Moves past that chunk and gives up its slot, if that is one for a GPU.
    pub(super) fn hold(&mut self, transfer: &Transfer<'_>) -> Option<u8> {
        let slot = self.incoming.granted.front()?.slot?;
        (transfer.bytes > EAGER_BYTES && Pool::is_landing(slot)).then(|| self.pass_granted())?
    }

    fn pass_granted(&mut self) -> Option<u8> {
        let Granted { queue_pair, slot, .. } = self.incoming.granted.pop_front()?;
        self.queue_pairs[queue_pair].granted -= 1;
        self.queue_pairs[queue_pair].filled -= 1;
        slot
    }

    /// How many requests the peer has yet to acknowledge. An empty write follows unsignalled ones,
    /// which would otherwise never be reported.
    pub(super) fn poll_unacknowledged(&mut self) -> Result<u64> {
        let marker = Write {
            opcode: Opcode::Write(self.peer_inbox),
            source: Sge { addr: 0, bytes: 0, lkey: 0 },
            on_gpu: false,
        };
        for queue_pair in self
            .queue_pairs
            .iter_mut()
            .filter(|queue_pair| queue_pair.has_unsignalled() && queue_pair.room() > 0)
        {
            // SAFETY: the write has no source.
            unsafe { queue_pair.post_one(&marker, true)? };
        }
        Ok(self.queue_pairs.iter().map(|queue_pair| u64::from(queue_pair.in_flight())).sum())
    }

    /// Ends all DMA, as far as the device allows. Unless that is wholly, the boxes are leaked.
    pub(super) fn stop(self) -> Halt {
        let mut worst = Halt::Destroyed;
        for QueuePair { mut qp, .. } in self.queue_pairs {
            let is_stopped = qp.stop().is_ok();
            if let Err(error) = qp.destroy() {
                tracing::error!("a queue pair cannot be destroyed: {error}");
                // With these the kernel says that it has taken the device away.
                let is_dead = matches!(error.errno(), Some(libc::EIO | libc::ENODEV));
                worst = worst.max(if is_stopped || is_dead { Halt::Stopped } else { Halt::Live });
            }
        }
        if worst != Halt::Destroyed {
            std::mem::forget(self.boxes);
        }
        worst
    }
}

/// What has become of queue pairs that were to be destroyed, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Halt {
    Destroyed,
    /// Some still exists, but takes no more packets.
    Stopped,
    Live,
}
