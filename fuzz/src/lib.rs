//! What the targets for the links share: a rank that keeps its side of the contract, whatever its
//! peer sends, and checks what the link hands it.

#![cfg(fuzzing)]

use std::sync::Arc;

use arbitrary::Arbitrary;
use ringspan_proto::memory::{Memory, Region, RegionGuard};
use ringspan_proto::transport::{ChannelId, Copier, Target, Transfer, Transports};
use ringspan_proto::{Peer, PeerInfo, PeerTable, Result, Signature, Tag};

/// The call that every message of the rank belongs to.
pub const TAG: Tag = Tag {
    seq: 0,
    signature: Signature { len: 0, root: 0, collective: 0, dtype: 0, op: 0, purpose: 0 },
};
/// The rank under test is rank 0.
pub const PEER_RANK: u32 = 1;
pub const PEER: Peer = Peer::Rank(PEER_RANK);

/// A job whose ranks have these places in shared memory.
pub fn peer_table(nodes: [Option<(u64, u64)>; 3]) -> Arc<PeerTable> {
    Arc::new(PeerTable { job: [7; 16], peers: nodes.map(|node| PeerInfo::new(node, Ok(1))).into() })
}

/// A length. Most are on or beside a limit, so that the two ends often agree.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Length {
    Edge(u8),
    Any(u16),
}

impl Length {
    pub fn bytes(self) -> u32 {
        const EDGES: [u32; 14] =
            [0, 1, 32, 33, 64, 4096, 4097, 8192, 32768, 32832, 65536, 131072, 524288, 524352];
        match self {
            Length::Edge(index) => EDGES[usize::from(index) % EDGES.len()],
            Length::Any(bytes) => bytes.into(),
        }
    }
}

/// A message that the rank starts, unless one is under way in that direction.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Shape {
    length: Length,
    kind: Kind,
    is_reduced: bool,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Kind {
    Plain,
    Registered,
    Buffer,
}

/// What the rank does next. A length says how much more of the message is ready or writable.
#[derive(Arbitrary, Debug)]
pub enum Step {
    Send(Shape, Length),
    Receive(Shape, Length),
    Wait,
    Drain,
}

struct Message {
    memory: Memory,
    _region: Option<RegionGuard>,
    /// Exactly as long as the message, so that the sanitizer sees any access beside it.
    _heap: Vec<u8>,
    start: *mut u8,
    bytes: u64,
    is_reduced: bool,
    available: u64,
    granted: u64,
    done: u64,
    finished: bool,
}

impl Message {
    fn new(transports: &Transports, Shape { length, kind, is_reduced }: Shape) -> Message {
        let (len, bytes) = (length.bytes() as usize, length.bytes().into());
        let mut heap = vec![0; len];
        let region = match kind {
            Kind::Plain => None,
            // SAFETY: the region is dropped before the vector.
            Kind::Registered => Some(unsafe { Region::borrow(heap.as_mut_ptr(), len) }),
            Kind::Buffer => Some(Region::alloc(len, true).unwrap()),
        };
        let start = region.as_ref().map_or(heap.as_mut_ptr(), |region| region.start());
        let (mut memory, available, granted, done, finished) = Default::default();
        transports.resolve(&mut memory, start, bytes);
        let (_region, _heap) = (region, heap);
        Message {
            memory,
            _region,
            _heap,
            start,
            bytes,
            is_reduced,
            available,
            granted,
            done,
            finished,
        }
    }

    fn transfer(&self) -> Transfer<'_> {
        let Message { ref memory, start, bytes, is_reduced, .. } = *self;
        Transfer { tag: &TAG, bytes, start, memory, is_reduced }
    }

    fn advance(&mut self, bytes: u64) {
        self.done += bytes;
        assert!(self.done <= self.available, "the link went past what it was offered");
        self.finished = self.done == self.bytes;
    }
}

/// The message under way, with `more` of it available. Earlier ones are kept, as they may be on loan.
fn current<'a>(
    messages: &'a mut Vec<Message>,
    transports: &Transports,
    shape: Shape,
    more: Length,
) -> &'a mut Message {
    if messages.last().is_none_or(|message| message.finished) {
        messages.push(Message::new(transports, shape));
    }
    let message = messages.last_mut().unwrap();
    message.available = message.bytes.min(message.available + u64::from(more.bytes()));
    message
}

/// Copies as a link asks.
pub struct PlainCopier;

impl Copier for PlainCopier {
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize, _: Target) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { to.copy_from_nonoverlapping(from, bytes) };
        false
    }
}

/// The rank under test.
pub struct Rank {
    /// Declared first, so that its transfers end before their memory is freed.
    pub transports: Transports,
    channel: ChannelId,
    outgoing: Vec<Message>,
    incoming: Vec<Message>,
}

impl Rank {
    pub fn new(transports: Transports, channel: ChannelId) -> Rank {
        Rank { transports, channel, outgoing: Vec::new(), incoming: Vec::new() }
    }

    /// Takes a step, and says whether the rank may take another.
    pub fn step(&mut self, step: &Step) -> bool {
        let outcome = self.transports.progress().and_then(|_| match *step {
            Step::Send(shape, more) => self.send(shape, more),
            Step::Receive(shape, more) => self.receive(shape, more),
            Step::Wait => self.transports.arm().map(|()| self.transports.disarm()),
            Step::Drain => Ok(_ = self.transports.poll_undelivered()),
        });
        self.transports.flush();
        outcome.map_err(|error| error.to_string()).is_ok() && !matches!(step, Step::Drain)
    }

    fn send(&mut self, shape: Shape, more: Length) -> Result<()> {
        let message = current(&mut self.outgoing, &self.transports, shape, more);
        let Message { done, available, bytes, .. } = *message;
        if done < available || bytes == 0 {
            let transfer = message.transfer();
            // SAFETY: the message's memory is never changed, and outlives the transports.
            let sent = unsafe {
                self.transports.channel(&self.channel).send(
                    &transfer,
                    done,
                    available,
                    &mut PlainCopier,
                )?
            };
            sent.into_iter().for_each(|sent| message.advance(sent.bytes));
        }
        self.transports.channel(&self.channel).released().map(drop)
    }

    fn receive(&mut self, shape: Shape, more: Length) -> Result<()> {
        let message = current(&mut self.incoming, &self.transports, shape, more);
        let Message { done, available, granted, bytes, .. } = *message;
        if self.channel.needs_grants(bytes) && granted < bytes {
            // SAFETY: the message's memory has no other use, and outlives the transports.
            message.granted += unsafe {
                self.transports.channel(&self.channel).grant(
                    &message.transfer(),
                    granted,
                    available,
                )?
            };
        }
        let transfer = message.transfer();
        // SAFETY: as above.
        let arrival =
            unsafe { self.transports.channel(&self.channel).recv(&transfer, done, available)? };
        let Some(arrival) = arrival else { return Ok(()) };
        assert!(arrival.data.is_some() || !message.is_reduced, "an operand was overwritten");
        if let Some(data) = arrival.data {
            assert!(done + arrival.bytes == bytes || arrival.bytes % 64 == 0, "an element is cut");
            // SAFETY: this is the link's promise, and the sanitizer checks it.
            let chunk = unsafe { std::slice::from_raw_parts(data, arrival.bytes as usize) };
            std::hint::black_box(chunk.to_vec());
        }
        self.transports.channel(&self.channel).release(&transfer)?;
        message.advance(arrival.bytes);
        Ok(())
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.transports.abort(&[]);
    }
}
