//! A model of the link inside a node, for ranks that one thread runs in virtual time.
//!
//! It copies, lends and cuts messages as the real link does, with as many cells and slots, and asks the
//! same question before it lends GPU memory. But it needs no descriptor or thread, and a rank sees
//! what its neighbour has done only when a flag would have crossed between their cores.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringspan_verbs::sim::Effort;

use super::NAME;
use super::delivery::{self, Method};
use crate::limits::shm::{CELLS, WINDOW};
use crate::limits::{EAGER_BYTES, to_usize};
use crate::memory::Memory;
use crate::transport::interface::{Abilities, Delivery, Held, Outbox, PollSet, Transport, Usage};
use crate::transport::loans::Loans;
use crate::transport::message::{Arrival, Copier, Sent, Target, Transfer, check_chunk, check_tag};
use crate::{Error, Lane, Peer, PeerTable, Result, Tag};

/// The core of the rank that is running.
pub trait Core: Send {
    /// Charges it for an effort.
    fn charge(&self, effort: Effort);

    /// The time on its clock.
    fn now(&self) -> Duration;

    /// Raises a flag for the process with this rank in the job. Gives the time at which that sees it,
    /// and is woken.
    fn signal(&self, job_rank: u32) -> Duration;
}

/// The rings between the neighbours of one group. Clones share them.
#[derive(Clone, Default)]
pub struct Rings(Arc<Mutex<BTreeMap<Direction, SharedRing>>>);

/// A sender, a receiver and their lane.
type Direction = (u32, u32, Lane);

type SharedRing = Arc<Mutex<Ring>>;

#[derive(Default)]
struct Ring {
    /// The cells that the receiver has yet to move past, each with the time from which it sees it.
    cells: VecDeque<(Duration, Cell)>,
    /// When the sender sees that each of the oldest cells has been consumed.
    receipts: VecDeque<Duration>,
    /// Whether the receiver takes the loan of GPU memory that it was last asked about, and when the
    /// sender sees that.
    answer: Option<(Duration, bool)>,
    is_revoked: bool,
}

struct Cell {
    tag: Tag,
    bytes: u64,
    content: Content,
}

enum Content {
    /// The copy, which is empty if no payload moves.
    Copied(Vec<u8>),
    Lent {
        addr: usize,
        on_gpu: bool,
    },
    Question,
}

struct Connection {
    job_rank: u32,
    outbound: SharedRing,
    inbound: SharedRing,
    /// Counts the cells that have been filled. It wraps.
    turn: u32,
    /// For each of the last of those that is not known to be consumed, whether it takes a slot.
    unconsumed: VecDeque<bool>,
    loans: Loans,
    is_asking: bool,
    /// The inbound cells that have been moved past but not consumed. `true` is one that is held.
    passed: VecDeque<bool>,
}

/// One rank's end of the model.
pub struct ModelledShm {
    rings: Rings,
    core: Box<dyn Core>,
    peer_table: Arc<PeerTable>,
    rank: u32,
    moves_payloads: bool,
    connections: Vec<Connection>,
}

impl ModelledShm {
    /// The link of `rank`. Its neighbours must be given clones of the same `rings`.
    pub fn new(
        rings: Rings,
        core: Box<dyn Core>,
        peer_table: Arc<PeerTable>,
        rank: u32,
        moves_payloads: bool,
    ) -> ModelledShm {
        ModelledShm { rings, core, peer_table, rank, moves_payloads, connections: Vec::new() }
    }
}

impl Connection {
    /// Forgets the cells that the receiver is seen to have consumed.
    fn read_receipts(&mut self, core: &dyn Core) {
        if self.unconsumed.is_empty() {
            return;
        }
        let (now, receipts) = (core.now(), &mut self.outbound.lock().receipts);
        let seen = receipts.partition_point(|at| *at <= now);
        receipts.drain(..seen);
        self.unconsumed.drain(..seen);
    }

    fn has_room(&self) -> bool {
        self.unconsumed.len() < CELLS as usize
    }

    fn has_window(&self) -> bool {
        self.unconsumed.iter().filter(|has_slot| **has_slot).count() < WINDOW as usize
    }

    fn publish(&mut self, core: &dyn Core, cell: Cell) {
        core.charge(Effort::Post);
        self.turn = self.turn.wrapping_add(1);
        self.unconsumed.push_back(matches!(cell.content, Content::Copied(_)));
        let is_loan = matches!(cell.content, Content::Lent { .. });
        self.loans.push(cell.bytes, is_loan.then_some(self.turn));
        self.outbound.lock().cells.push_back((core.signal(self.job_rank), cell));
    }

    /// Moves past the oldest inbound cell, and says whether it was a loan.
    fn pass(&mut self, core: &dyn Core, is_held: bool) -> bool {
        core.charge(Effort::Poll(1));
        self.passed.push_back(is_held);
        let cell = self.inbound.lock().cells.pop_front();
        matches!(cell, Some((_, Cell { content: Content::Lent { .. }, .. })))
    }

    /// Gives back the cells that have been passed, up to the first that is held.
    fn consume(&mut self, core: &dyn Core, has_read_a_loan: bool) -> Result<()> {
        let mut ring = self.inbound.lock();
        if has_read_a_loan && ring.is_revoked {
            return Err(Error::Link("the peer failed while its memory was being read".into()));
        }
        while self.passed.front() == Some(&false) {
            self.passed.pop_front();
            ring.receipts.push_back(core.signal(self.job_rank));
        }
        Ok(())
    }
}

impl Transport for ModelledShm {
    fn name(&self) -> &'static str {
        NAME
    }

    fn abilities(&self) -> Abilities {
        super::ABILITIES
    }

    fn reaches(&self, peer: Peer) -> bool {
        super::mailbox_of(&self.peer_table, self.rank, peer).is_some()
    }

    fn open(&mut self, peer: Peer, lane: Lane, _: &mut Outbox) -> Result<usize> {
        let peer = peer.rank().expect("it reaches only ranks");
        let ring = |from, to| Arc::clone(self.rings.0.lock().entry((from, to, lane)).or_default());
        self.connections.push(Connection {
            job_rank: self.peer_table.peers[peer as usize].job_rank,
            outbound: ring(self.rank, peer),
            inbound: ring(peer, self.rank),
            turn: 0,
            unconsumed: VecDeque::new(),
            loans: Loans::new(CELLS as usize),
            is_asking: false,
            passed: VecDeque::new(),
        });
        Ok(self.connections.len() - 1)
    }

    fn delivery(&self, transfer: &Transfer<'_>, usage: Usage) -> Delivery {
        delivery::plan(transfer, |_| true, usage, 0)
    }

    unsafe fn send(
        &mut self,
        connection: usize,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
        copier: &mut dyn Copier,
    ) -> Result<Option<Sent>> {
        let (connection, core) = (&mut self.connections[connection], &*self.core);
        let method = Method::choose(transfer, |_| true, false);
        let is_copied = matches!(method, Method::Slots);
        let is_eager = is_copied && transfer.bytes <= EAGER_BYTES;
        let (first_turn, mut at) = (connection.turn, offset);
        for _ in 0..if is_eager { 1 } else { WINDOW } {
            connection.read_receipts(core);
            let next = match is_eager {
                true => (ready == transfer.bytes).then_some(ready),
                false if is_copied && !connection.has_window() => None,
                false => method.next_chunk(transfer, at..ready),
            };
            let Some(bytes) = next.filter(|_| connection.has_room()) else { break };
            let content = if is_copied {
                let mut slot = vec![0; if self.moves_payloads { to_usize(bytes) } else { 0 }];
                // SAFETY: the caller vouches for the source. A copier touches the slot only if
                // payloads move.
                unsafe {
                    copier.copy(slot.as_mut_ptr(), transfer.at(at), to_usize(bytes), Target::Local)
                };
                Content::Copied(slot)
            } else {
                let on_gpu = transfer.memory.on_gpu;
                Content::Lent { addr: transfer.at(at).expose_provenance(), on_gpu }
            };
            connection.publish(core, Cell { tag: *transfer.tag, bytes, content });
            at += bytes;
        }
        let bytes = at - offset;
        let sent = connection.loans.sent(bytes, if is_copied { bytes } else { 0 });
        Ok((connection.turn != first_turn).then_some(sent))
    }

    fn released(&mut self, connection: usize) -> Result<u64> {
        let connection = &mut self.connections[connection];
        connection.read_receipts(&*self.core);
        let unconsumed = u32::try_from(connection.unconsumed.len()).unwrap_or(CELLS);
        Ok(connection.loans.settle(connection.turn.wrapping_sub(unconsumed)))
    }

    unsafe fn recv(
        &mut self,
        connection: usize,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<Option<Arrival>> {
        let (connection, core) = (&mut self.connections[connection], &*self.core);
        let mut ring = connection.inbound.lock();
        let Some((_, cell)) = ring.cells.front().filter(|(at, _)| *at <= core.now()) else {
            core.charge(Effort::Poll(0));
            return Ok(None);
        };
        check_tag(transfer.tag, cell.tag)?;
        let data = match &cell.content {
            Content::Copied(slot) => slot.as_ptr(),
            Content::Lent { addr, .. } => std::ptr::with_exposed_provenance(*addr),
            Content::Question => {
                ring.answer = Some((core.signal(connection.job_rank), transfer.memory.on_gpu));
                drop(ring);
                connection.pass(core, false);
                return connection.consume(core, false).map(|()| None);
            }
        };
        check_chunk(transfer, offset, cell.bytes)?;
        let arrival = Arrival { bytes: cell.bytes, data: Some(data) };
        Ok((offset + cell.bytes <= writable).then_some(arrival))
    }

    fn release(&mut self, connection: usize, _: &Transfer<'_>) -> Result<()> {
        let connection = &mut self.connections[connection];
        let was_loan = connection.pass(&*self.core, false);
        connection.consume(&*self.core, was_loan)
    }

    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    fn watch<'a>(&'a self, _: &mut PollSet<'a>) -> Duration {
        Duration::MAX
    }

    /// A real reader may read memory whose loan has been revoked, and then drops what it has read.
    /// Here that memory may be gone, so the loans are taken out of the ring too.
    fn abort(&mut self, _: &[&Memory]) {
        for connection in &self.connections {
            let mut ring = connection.outbound.lock();
            ring.is_revoked = true;
            let is_loan = |(_, cell): &(_, Cell)| matches!(cell.content, Content::Lent { .. });
            let kept = ring.cells.iter().position(is_loan).unwrap_or(usize::MAX);
            ring.cells.truncate(kept);
        }
    }

    fn takes_gpu(&mut self, connection: usize, transfer: &Transfer<'_>) -> Result<Option<bool>> {
        let (connection, core) = (&mut self.connections[connection], &*self.core);
        connection.read_receipts(core);
        let answer = connection.outbound.lock().answer.filter(|(at, _)| *at <= core.now());
        if connection.is_asking {
            connection.is_asking = answer.is_none();
            return Ok(answer.map(|(_, takes)| takes));
        } else if !transfer.memory.is_shared() {
            return Ok(Some(false));
        } else if connection.has_room() {
            connection.outbound.lock().answer = None;
            let question = Cell { tag: *transfer.tag, bytes: 0, content: Content::Question };
            connection.publish(core, question);
            connection.is_asking = true;
        }
        Ok(None)
    }

    fn hold(&mut self, connection: usize, _: &Transfer<'_>) -> Option<Held> {
        let connection = &mut self.connections[connection];
        let is_on_gpu = matches!(
            connection.inbound.lock().cells.front(),
            Some((_, Cell { content: Content::Lent { on_gpu: true, .. }, .. }))
        );
        (is_on_gpu && connection.pass(&*self.core, true)).then_some(Held { slot: 0, _import: None })
    }

    fn give_back(&mut self, connection: usize, _: Held) -> Result<()> {
        let connection = &mut self.connections[connection];
        if let Some(is_held) = connection.passed.front_mut() {
            *is_held = false;
        }
        connection.consume(&*self.core, true)
    }
}
