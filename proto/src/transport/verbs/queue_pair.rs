//! One connected queue pair, and the accounting of its two queues.

use ringspan_verbs::{Opcode, RecvRequest, SendFlags, SendRequest, Sge};

use crate::Result;
use crate::limits::FIRST_COUNT;
use crate::limits::verbs::{RECV_BATCH, RECV_DEPTH, SEND_BATCH, SEND_DEPTH, SIGNAL_EVERY};
use crate::transport::loans::reached;

/// The id of a work request, which leads from its completion back to its queue.
///
/// From the top: connection (24 bits), queue pair (7), whether it is a receive (1), and for a send the
/// number of requests that the queue pair has posted, this one included (32).
#[derive(Clone, Copy)]
pub(super) struct RequestId(pub(super) u64);

impl RequestId {
    const RECEIVE: u64 = 1 << 32;

    pub(super) fn new(connection: usize, queue_pair: usize) -> RequestId {
        RequestId((connection as u64) << 40 | (queue_pair as u64) << 33)
    }

    pub(super) fn connection(self) -> usize {
        (self.0 >> 40) as usize
    }

    pub(super) fn queue_pair(self) -> usize {
        (self.0 >> 33 & 0x7f) as usize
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

pub(super) struct QueuePair {
    pub(super) qp: ringspan_verbs::QueuePair,
    /// Which of the rank's NICs it is on.
    pub(super) nic: usize,
    pub(super) max_message_bytes: u64,
    id: RequestId,
    inline_bytes: u32,
    posted: u32,
    /// `posted` as of the last signalled request.
    signalled: u32,
    /// `posted` as of the last request whose completion was polled. Only that frees its queue entry
    /// and those before it.
    pub(super) completed: u32,
    spent_receives: usize,
    /// Grants that the receiver has not yet released, and how many of those are filled.
    pub(super) granted: u32,
    pub(super) filled: u32,
}

impl QueuePair {
    pub(super) fn new(
        qp: ringspan_verbs::QueuePair,
        id: RequestId,
        nic: usize,
        max_bytes: u32,
    ) -> Result<QueuePair> {
        let mut queue_pair = QueuePair {
            inline_bytes: qp.inline_bytes(),
            qp,
            nic,
            max_message_bytes: max_bytes.into(),
            id,
            posted: FIRST_COUNT,
            signalled: FIRST_COUNT,
            completed: FIRST_COUNT,
            spent_receives: 0,
            granted: 0,
            filled: 0,
        };
        for _ in 0..RECV_DEPTH as usize / RECV_BATCH {
            queue_pair.post_receives()?;
        }
        Ok(queue_pair)
    }

    fn post_receives(&mut self) -> Result<()> {
        let request = RecvRequest { id: self.id.0 | RequestId::RECEIVE, local: &[] };
        // SAFETY: the receives name no memory; each only lets one immediate in.
        unsafe { self.qp.post_recv(&[request; RECV_BATCH]) }.map_err(Into::into)
    }

    #[inline]
    pub(super) fn handle_receive(&mut self) -> Result<()> {
        self.spent_receives = (self.spent_receives + 1) % RECV_BATCH;
        if self.spent_receives == 0 { self.post_receives() } else { Ok(()) }
    }

    /// Free entries in the send queue.
    #[inline]
    pub(super) fn room(&self) -> usize {
        (SEND_DEPTH - self.posted.wrapping_sub(self.completed)) as usize
    }

    /// The value of `completed` that will show the next `requests` to be done.
    pub(super) fn count_after(&self, requests: u32) -> u32 {
        self.posted.wrapping_add(requests)
    }

    pub(super) fn has_completed(&self, count: u32) -> bool {
        reached(self.completed, count)
    }

    /// Posts writes, for which there must be room, behind one doorbell. With `signalled`, the last of
    /// them will raise a completion.
    ///
    /// # Safety
    ///
    /// Each source must stay valid and unchanged until the peer has received it or the queue pair
    /// is destroyed.
    #[inline]
    pub(super) unsafe fn post<'a>(&mut self, writes: &'a [Write], signalled: bool) -> Result<()> {
        let mut request =
            |write: &'a Write, last| self.request(write, &write.source, signalled && last);
        let Some(first) = writes.first() else { return Ok(()) };
        let mut batch = [request(first, writes.len() == 1); SEND_BATCH];
        for (at, write) in writes.iter().enumerate().skip(1) {
            batch[at] = request(write, at + 1 == writes.len());
        }
        // SAFETY: the caller vouches for the sources.
        unsafe { self.qp.post_send(&batch[..writes.len()]) }.map_err(Into::into)
    }

    /// The same for one write, which then costs no loop.
    ///
    /// # Safety
    ///
    /// As for `post`.
    #[inline(always)]
    pub(super) unsafe fn post_one(&mut self, write: &Write, signalled: bool) -> Result<()> {
        // The request points at a copy of the source, so that the rest can stay in registers.
        let source = write.source;
        let request = self.request(write, &source, signalled);
        // SAFETY: the caller vouches for the source.
        unsafe { self.qp.post_send(&[request]) }.map_err(Into::into)
    }

    #[inline(always)]
    fn request<'a>(&mut self, write: &Write, source: &'a Sge, signalled: bool) -> SendRequest<'a> {
        self.posted = self.posted.wrapping_add(1);
        let mut flags = SendFlags::empty();
        if signalled || self.posted.wrapping_sub(self.signalled) >= SIGNAL_EVERY {
            self.signalled = self.posted;
            flags |= SendFlags::SIGNALED;
        }
        // A length of zero in an element means 2 GiB to some NICs.
        let local = if write.source.bytes == 0 { &[] } else { std::slice::from_ref(source) };
        if write.source.bytes <= self.inline_bytes && !write.on_gpu {
            flags |= SendFlags::INLINE;
        }
        SendRequest { id: self.id.0 | u64::from(self.posted), opcode: write.opcode, local, flags }
    }

    /// Whether a request has been posted since the last signalled one.
    pub(super) fn has_unsignalled(&self) -> bool {
        self.posted != self.signalled
    }

    /// Requests that are not known to have completed.
    pub(super) fn in_flight(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }
}
