//! One end's queue pairs, and the accounting of their queues.
//!
//! Every run of messages ends with a *marker* on each queue pair: an empty send with an immediate.
//! It tells the peer that nothing more comes, and its completion there covers all earlier writes.

use anyhow::{Result, ensure};
use ringspan_verbs::{
    Completion, CompletionKind, CompletionQueue, Opcode, Port, PreparedQueuePair, ProtectionDomain,
    QpAddress, QpOptions, QueuePair, RecvRequest, Remote, SendFlags, SendRequest, Sge,
};
use serde::{Deserialize, Serialize};

use super::memory::{Memory, Place};
use super::plan::{Plan, Verb};

/// A request's id is its queue pair's index from this bit up. Below, a send has the number of
/// requests posted so far, and a receive has 0.
const LANE_SHIFT: u32 = 53;
const RECEIVE_BATCH: usize = 16;

/// The choices of one end.
#[derive(Clone)]
pub(crate) struct Local {
    pub(crate) pd: ProtectionDomain,
    pub(crate) port: Port,
    pub(crate) place: Place,
    pub(crate) ack_timeout: u8,
    pub(crate) mtu_bytes: Option<u32>,
    pub(crate) max_reads: Option<u8>,
}

/// What a peer needs in order to connect.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Offer {
    qps: Vec<[u8; QpAddress::BYTES]>,
    source: u64,
    sink: u64,
    rkey: u32,
}

/// An end that has no peer yet.
pub(crate) struct Unconnected {
    qps: Vec<PreparedQueuePair>,
    cq: CompletionQueue,
    memory: Memory,
    plan: Plan,
    addresses: Vec<QpAddress>,
}

impl Unconnected {
    pub(crate) fn new(local: &Local, plan: &Plan) -> Result<Unconnected> {
        let Local { pd, port, .. } = local;
        let (longest, most) = (plan.sizes.iter().copied().max(), port.max_message_bytes());
        let longest = longest.unwrap_or(1);
        ensure!(longest <= most, "a message on {port} holds at most {most} bytes, not {longest}");
        let place = match &local.place {
            // The last byte must be the last to land.
            Place::Host { .. } if plan.polls_memory() => Place::Host { relaxed_ordering: false },
            place => place.clone(),
        };
        let memory = Memory::new(pd, &place, longest)?;
        ensure!(memory.is_on_host() || !plan.polls_memory(), "the CPU cannot poll a GPU's memory");
        let (send_depth, recv_depth) = (plan.tx_depth, receives(plan));
        let cq = pd.device().create_cq(plan.qps * (send_depth + recv_depth), None)?;
        let options = QpOptions {
            send_depth,
            recv_depth,
            inline_bytes: plan.inline_bytes,
            ack_timeout: local.ack_timeout,
            ..QpOptions::new(&cq)
        };
        let qps = (0..plan.qps).map(|_| pd.create_qp(port, &options));
        let qps = qps.collect::<Result<Vec<_>, _>>()?;
        let limited = |own: QpAddress| QpAddress {
            mtu_bytes: local.mtu_bytes.map_or(own.mtu_bytes, |most| most.min(own.mtu_bytes)),
            max_reads: local.max_reads.map_or(own.max_reads, |most| most.min(own.max_reads)),
            ..own
        };
        let addresses = qps.iter().map(|qp| limited(qp.address())).collect();
        Ok(Unconnected { qps, cq, memory, plan: plan.clone(), addresses })
    }

    pub(crate) fn offer(&self) -> Offer {
        let (region, half) = (self.memory.region(), self.memory.half() as u64);
        let qps = self.addresses.iter().map(QpAddress::to_bytes).collect();
        Offer { qps, source: region.addr(), sink: region.addr() + half, rkey: region.rkey() }
    }

    /// Nothing may be sent until the peer has connected too.
    pub(crate) fn connect(self, peer: &Offer) -> Result<Endpoint> {
        ensure!(peer.qps.len() == self.qps.len(), "the peer has another number of queue pairs");
        let Unconnected { cq, memory, plan, addresses, qps } = self;
        let mut end = Endpoint {
            lanes: Vec::new(),
            cq,
            memory,
            inline_bytes: plan.inline_bytes,
            plan,
            peer: peer.clone(),
            mtu_bytes: 0,
            max_reads: 0,
            completions: Default::default(),
            counts: Counts::default(),
        };
        for ((qp, ours), theirs) in qps.into_iter().zip(addresses).zip(&peer.qps) {
            let mut theirs = QpAddress::from_bytes(theirs)?;
            theirs.mtu_bytes = theirs.mtu_bytes.min(ours.mtu_bytes);
            theirs.max_reads = theirs.max_reads.min(ours.max_reads);
            (end.mtu_bytes, end.max_reads) = (theirs.mtu_bytes, theirs.max_reads);
            let (qp, spent) = (qp.connect(&theirs)?, receives(&end.plan) as usize);
            let granted = if end.memory.is_on_host() { qp.inline_bytes() } else { 0 };
            end.inline_bytes = end.inline_bytes.min(granted);
            end.lanes.push(Lane { qp, posted: 0, signalled: 0, completed: 0, spent });
        }
        end.replenish()?;
        Ok(end)
    }
}

/// A one-sided test needs a receive only for its marker.
fn receives(plan: &Plan) -> u32 {
    if plan.is_two_sided() { plan.rx_depth } else { 1 }
}

struct Lane {
    qp: QueuePair,
    posted: u64,
    /// `posted` as of the last signalled request, and as of the last that has completed.
    signalled: u64,
    completed: u64,
    /// Receives to be posted again.
    spent: usize,
}

/// What has happened since the last reset.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) posted: u64,
    pub(super) completed: u64,
    pub(super) received: u64,
    pub(super) received_bytes: u64,
    pub(super) markers: u32,
}

/// The requests of one size, ready to be posted.
pub(super) struct Messages {
    places: Vec<(Opcode, [Sge; 1])>,
    flags: SendFlags,
    signal_every: u64,
}

pub(crate) struct Endpoint {
    /// Declared first, so that the queue pairs are gone before the memory is.
    lanes: Vec<Lane>,
    cq: CompletionQueue,
    pub(super) memory: Memory,
    pub(super) plan: Plan,
    peer: Offer,
    pub(super) inline_bytes: u32,
    pub(super) mtu_bytes: u32,
    pub(super) max_reads: u8,
    completions: [Completion; 16],
    pub(super) counts: Counts,
}

impl Endpoint {
    /// Gets ready for messages of `size`. The peer must not send until it has heard so.
    pub(crate) fn reset(&mut self, size: u32) -> Result<()> {
        self.counts = Counts::default();
        self.memory.reset(size.max(4096) as usize)
    }

    /// Counts the wrong bytes that `messages` of `size` have left in the sink.
    pub(crate) fn wrong_bytes(&mut self, size: u32, messages: u64) -> Result<u64> {
        // A polled byte holds a sequence number, which has been seen to be right.
        let checked = size as usize - usize::from(self.plan.polls_memory());
        let offsets = self.plan.offsets(size).into_iter().zip(0..messages);
        offsets.map(|(at, _)| self.memory.wrong_bytes(at as usize..at as usize + checked)).sum()
    }

    pub(super) fn messages(&self, size: u32) -> Messages {
        let (region, Offer { source, sink, rkey, .. }) = (self.memory.region(), &self.peer);
        let place = |offset: u32| {
            let offset = u64::from(offset);
            let remote = |start: &u64| Remote { addr: start.wrapping_add(offset), rkey: *rkey };
            let (opcode, start) = match self.plan.test.verb {
                Verb::Write if self.plan.immediate => (Opcode::WriteWithImm(remote(sink), 0), 0),
                Verb::Write => (Opcode::Write(remote(sink)), 0),
                Verb::Send => (Opcode::Send, 0),
                Verb::Read => (Opcode::Read(remote(source)), self.memory.half() as u64),
            };
            let addr = region.addr() + start + offset;
            (opcode, [Sge { addr, bytes: size, lkey: region.lkey() }])
        };
        Messages {
            places: self.plan.offsets(size).into_iter().map(place).collect(),
            flags: if size <= self.inline_bytes { SendFlags::INLINE } else { SendFlags::empty() },
            signal_every: self.plan.signal_every(size).into(),
        }
    }

    /// Free entries in a send queue.
    #[inline]
    pub(super) fn room(&self, lane: usize) -> u64 {
        let lane = &self.lanes[lane];
        u64::from(self.plan.tx_depth) - (lane.posted - lane.completed)
    }

    /// Whether a signalled request of this lane is outstanding.
    #[inline]
    pub(super) fn expects_completion(&self, lane: usize) -> bool {
        self.lanes[lane].completed < self.lanes[lane].signalled
    }

    /// Posts `count` messages, for which there must be room. With `watched`, the last of them
    /// raises a completion. `list` is only space.
    #[inline]
    pub(super) fn post<'a>(
        &mut self,
        index: usize,
        (messages, list): (&'a Messages, &mut Vec<SendRequest<'a>>),
        count: u64,
        watched: bool,
    ) -> Result<()> {
        let lane = &mut self.lanes[index];
        #[expect(clippy::cast_possible_truncation, reason = "the remainder is an index")]
        let mut place = (self.counts.posted % messages.places.len() as u64) as usize;
        list.clear();
        for left in (0..count).rev() {
            let (opcode, local) = &messages.places[place];
            place = if place + 1 == messages.places.len() { 0 } else { place + 1 };
            lane.posted += 1;
            let mut flags = messages.flags;
            if (watched && left == 0) || lane.posted - lane.signalled >= messages.signal_every {
                lane.signalled = lane.posted;
                flags |= SendFlags::SIGNALED;
            }
            let id = (index as u64) << LANE_SHIFT | lane.posted;
            list.push(SendRequest { id, opcode: *opcode, local, flags });
        }
        self.counts.posted += count;
        // SAFETY: the memory outlives the queue pair, and is touched only between runs, but for a
        // polled byte whose message has been answered.
        Ok(unsafe { lane.qp.post_send(list) }?)
    }

    /// There must be room for it.
    pub(super) fn post_marker(&mut self, index: usize) -> Result<()> {
        let lane = &mut self.lanes[index];
        lane.posted += 1;
        lane.signalled = lane.posted;
        self.counts.posted += 1;
        let (id, flags) = ((index as u64) << LANE_SHIFT | lane.posted, SendFlags::SIGNALED);
        let marker = SendRequest { id, opcode: Opcode::SendWithImm(0), local: &[], flags };
        // SAFETY: the request names no memory.
        Ok(unsafe { lane.qp.post_send(&[marker]) }?)
    }

    /// Takes in completions, and says whether there were any.
    #[inline]
    pub(super) fn poll(&mut self) -> Result<bool> {
        let completions = self.cq.poll(&mut self.completions)?;
        for completion in completions {
            if !completion.is_ok() {
                // Flushed receives may come before the request that failed.
                let cause = completions.iter().find(|it| !it.is_ok() && !it.is_flush());
                cause.unwrap_or(completion).result()?;
            }
            let lane = &mut self.lanes[(completion.id() >> LANE_SHIFT) as usize];
            let sends = completion.id() & ((1 << LANE_SHIFT) - 1);
            if sends > 0 {
                self.counts.completed += sends - std::mem::replace(&mut lane.completed, sends);
                continue;
            }
            lane.spent += 1;
            if completion.kind() == Some(CompletionKind::Recv) && completion.imm().is_some() {
                self.counts.markers += 1;
            } else {
                self.counts.received += 1;
                self.counts.received_bytes += u64::from(completion.bytes());
            }
        }
        Ok(!completions.is_empty())
    }

    /// Replaces the receives that have been used up.
    #[inline]
    pub(super) fn replenish(&mut self) -> Result<()> {
        for (index, lane) in (0u64..).zip(&mut self.lanes).filter(|(_, lane)| lane.spent > 0) {
            let (region, half) = (self.memory.region(), self.memory.half());
            let (addr, lkey) = (region.addr() + half as u64, region.lkey());
            let sink = [Sge { addr, bytes: u32::try_from(half)?, lkey }];
            let local = if self.plan.test.verb == Verb::Send { &sink[..] } else { &[] };
            let batch = [RecvRequest { id: index << LANE_SHIFT, local }; RECEIVE_BATCH];
            while lane.spent > 0 {
                let count = lane.spent.min(RECEIVE_BATCH);
                // SAFETY: the sink outlives the queue pair, and is touched only while the peer has
                // agreed to send nothing.
                unsafe { lane.qp.post_recv(&batch[..count]) }?;
                lane.spent -= count;
            }
        }
        Ok(())
    }
}
