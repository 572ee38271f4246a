//! One connected queue pair, and the accounting of its two queues.

use std::time::Duration;

use ringspan_verbs::{Opcode, RecvRequest, Remote, SendFlags, SendRequest, Sge};

use super::adapter::Share;
use crate::Result;
use crate::limits::verbs::{Depths, RECV_BATCH, SEND_BATCH};
use crate::limits::{FIRST_COUNT, MAX_QUEUE_PAIRS, MAX_RANKS};
use crate::transport::loans::reached;

/// The id of a work request, which leads from its completion back to its queue.
///
/// From the top: connection (22 bits), the low bits of its epoch (4), queue pair (5), whether it is a
/// receive (1), and for a send the number of requests that the queue pair has posted, this one
/// included (32).
#[derive(Clone, Copy)]
pub(super) struct RequestId(pub(super) u64);

const _: () = assert!(MAX_QUEUE_PAIRS < 32 && MAX_RANKS < 1 << 21);

impl RequestId {
    const RECEIVE: u64 = 1 << 32;

    pub(super) fn new(connection: usize, epoch: u32, queue_pair: usize) -> RequestId {
        let epoch = u64::from(epoch % 16);
        RequestId((connection as u64) << 42 | epoch << 38 | (queue_pair as u64) << 33)
    }

    pub(super) fn connection(self) -> usize {
        (self.0 >> 42) as usize
    }

    /// A queue pair that has been destroyed may leave completions behind.
    pub(super) fn is_of_epoch(self, epoch: u32) -> bool {
        self.0 >> 38 & 15 == u64::from(epoch % 16)
    }

    pub(super) fn queue_pair(self) -> usize {
        (self.0 >> 33 & 31) as usize
    }

    /// `None` for a receive.
    pub(super) fn send_count(self) -> Option<u32> {
        (self.0 & Self::RECEIVE == 0).then_some((self.0 & 0xffff_ffff) as u32)
    }
}

/// An RDMA write from one range.
#[derive(Clone, Copy)]
pub(super) struct Write {
    pub(super) opcode: Opcode,
    pub(super) source: Sge,
    /// The CPU cannot read the source, as it would for an inline write.
    pub(super) on_gpu: bool,
}

/// What stays the same for as long as a queue pair lives.
pub(super) struct Facts {
    pub(super) id: RequestId,
    /// Which of the rank's NICs it is on.
    pub(super) nic: usize,
    pub(super) depths: Depths,
    pub(super) max_message_bytes: u32,
    pub(super) routes_adaptively: bool,
    /// With its key on the NIC at the other end.
    pub(super) peer_inbox: Remote,
    pub(super) _share: Share,
}

/// What has become of queue pairs that were to be destroyed, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Halt {
    Destroyed,
    /// Some still exists, but takes no more packets.
    Stopped,
    Live,
}

pub(super) struct QueuePair {
    qp: ringspan_verbs::QueuePair,
    facts: Facts,
    inline_bytes: u32,
    posted: u32,
    /// `posted` as of the last signalled request.
    signalled: u32,
    /// `posted` as of the last request whose completion was polled. Only that frees its queue entry
    /// and those before it.
    completed: u32,
    /// `posted` as of a ping that is under way.
    ping: Option<u32>,
    /// `completed` when a signalled request was seen to be under way, and the time of that.
    waiting: Option<(u32, Duration)>,
    spent_receives: u32,
    /// Whether `stop` has succeeded, if it has been called.
    is_stopped: Option<bool>,
}

impl QueuePair {
    pub(super) fn new(qp: ringspan_verbs::QueuePair, facts: Facts) -> Result<QueuePair> {
        let mut queue_pair = QueuePair {
            inline_bytes: qp.inline_bytes(),
            qp,
            facts,
            posted: FIRST_COUNT,
            signalled: FIRST_COUNT,
            completed: FIRST_COUNT,
            ping: None,
            waiting: None,
            spent_receives: 0,
            is_stopped: None,
        };
        for _ in 0..queue_pair.facts.depths.recv / RECV_BATCH {
            queue_pair.post_receives()?;
        }
        Ok(queue_pair)
    }

    #[inline]
    pub(super) fn nic(&self) -> usize {
        self.facts.nic
    }

    pub(super) fn max_message_bytes(&self) -> u64 {
        self.facts.max_message_bytes.into()
    }

    pub(super) fn routes_adaptively(&self) -> bool {
        self.facts.routes_adaptively
    }

    #[inline]
    pub(super) fn peer_inbox(&self) -> Remote {
        self.facts.peer_inbox
    }

    fn post_receives(&mut self) -> Result<()> {
        if self.is_stopped.is_some() {
            return Ok(());
        }
        let request = RecvRequest { id: self.facts.id.0 | RequestId::RECEIVE, local: &[] };
        // SAFETY: the receives name no memory; each only lets one immediate in.
        unsafe { self.qp.post_recv(&[request; RECV_BATCH as usize]) }.map_err(Into::into)
    }

    #[inline]
    pub(super) fn handle_receive(&mut self) -> Result<()> {
        self.spent_receives = (self.spent_receives + 1) % RECV_BATCH;
        if self.spent_receives == 0 { self.post_receives() } else { Ok(()) }
    }

    /// Takes the completion of a send request, and says whether that was a ping.
    pub(super) fn handle_send(&mut self, count: u32) -> bool {
        self.completed = count;
        self.ping.take_if(|ping| *ping == count).is_some()
    }

    /// Free entries in the send queue for chunks. One is kept for a ping, and one so that chunks never
    /// shut out a grant.
    #[inline]
    pub(super) fn room(&self) -> usize {
        (self.facts.depths.send - 2).saturating_sub(self.posted.wrapping_sub(self.completed))
            as usize
    }

    /// Whether there is an entry for a notice.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.posted.wrapping_sub(self.completed) < self.facts.depths.send - 1
    }

    /// The value of `completed` that will show the next `requests` to be done.
    pub(super) fn count_after(&self, requests: u32) -> u32 {
        self.posted.wrapping_add(requests)
    }

    pub(super) fn has_completed(&self, count: u32) -> bool {
        reached(self.completed, count)
    }

    pub(super) fn is_all_acknowledged(&self) -> bool {
        self.completed == self.posted
    }

    /// Posts writes, for which there must be room, behind one doorbell. The last of them will raise
    /// a completion.
    ///
    /// # Safety
    ///
    /// Each source must stay valid and unchanged until the peer has received it or the queue pair
    /// is destroyed.
    #[inline]
    pub(super) unsafe fn post<'a>(&mut self, writes: &'a [Write]) -> Result<()> {
        let mut request = |write: &'a Write, is_last| self.request(write, &write.source, is_last);
        let Some(first) = writes.first() else { return Ok(()) };
        let mut batch = [request(first, writes.len() == 1); SEND_BATCH];
        for (at, write) in writes.iter().enumerate().skip(1) {
            batch[at] = request(write, at + 1 == writes.len());
        }
        // SAFETY: the caller vouches for the sources.
        unsafe { self.qp.post_send(&batch[..writes.len()]) }.map_err(Into::into)
    }

    /// The same for one write that needs no completion, which then costs no loop.
    ///
    /// # Safety
    ///
    /// As for `post`.
    #[inline(always)]
    pub(super) unsafe fn post_one(&mut self, write: &Write) -> Result<()> {
        // The request points at a copy of the source, so that the rest can stay in registers.
        let source = write.source;
        let request = self.request(write, &source, false);
        // SAFETY: the caller vouches for the source.
        unsafe { self.qp.post_send(&[request]) }.map_err(Into::into)
    }

    #[inline(always)]
    fn request<'a>(&mut self, write: &Write, source: &'a Sge, signalled: bool) -> SendRequest<'a> {
        self.posted = self.posted.wrapping_add(1);
        let mut flags = SendFlags::empty();
        if signalled || self.posted.wrapping_sub(self.signalled) >= self.facts.depths.send / 2 {
            self.signalled = self.posted;
            flags |= SendFlags::SIGNALED;
        }
        // A length of zero in an element means 2 GiB to some NICs.
        let local = if write.source.bytes == 0 { &[] } else { std::slice::from_ref(source) };
        if write.source.bytes <= self.inline_bytes && !write.on_gpu {
            flags |= SendFlags::INLINE;
        }
        let id = self.facts.id.0 | u64::from(self.posted);
        SendRequest { id, opcode: write.opcode, local, flags }
    }

    /// Posts an empty write, which the peer's NIC acknowledges whatever its process is doing. That is
    /// needless while some other completion is due.
    pub(super) fn ping(&mut self) -> Result<()> {
        if self.signalled != self.completed {
            return Ok(());
        }
        let source = Sge { addr: 0, bytes: 0, lkey: 0 };
        let write = Write { opcode: Opcode::Write(self.facts.peer_inbox), source, on_gpu: false };
        self.ping = Some(self.count_after(1));
        // SAFETY: the write has no source.
        unsafe { self.post(&[write]) }
    }

    /// How many requests other than a ping are not known to have arrived. If they would never be
    /// reported, it pings.
    pub(super) fn poll_unacknowledged(&mut self) -> Result<u32> {
        let count = self.posted.wrapping_sub(self.completed) - u32::from(self.ping.is_some());
        if count > 0 {
            self.ping()?;
        }
        Ok(count)
    }

    /// For how long, by the calls of this method, a completion has been due and none has come.
    pub(super) fn silence(&mut self, now: Duration) -> Duration {
        self.waiting = match self.waiting {
            _ if self.signalled == self.completed => None,
            Some((completed, since)) if completed == self.completed => Some((completed, since)),
            _ => Some((self.completed, now)),
        };
        self.waiting.map_or(Duration::ZERO, |(_, since)| now.saturating_sub(since))
    }

    /// Moves it to the error state, in which it neither sends nor receives.
    pub(super) fn stop(&mut self) {
        self.is_stopped.get_or_insert_with(|| self.qp.stop().is_ok());
    }

    pub(super) fn destroy(self) -> Halt {
        let Err(error) = self.qp.destroy() else { return Halt::Destroyed };
        tracing::error!("a queue pair cannot be destroyed: {error}");
        if self.is_stopped == Some(true) { Halt::Stopped } else { Halt::Live }
    }
}
