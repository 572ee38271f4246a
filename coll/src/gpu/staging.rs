//! Sends from GPU memory: in place if the link takes it, or else from copies in slots.
//!
//! A message is copied a piece at a time, a few pieces ahead of the link. The slots are on the GPU
//! if only the caller's memory is the obstacle, and otherwise on the host.

use std::collections::VecDeque;

use ringspan_gdr::Ticket;
use ringspan_proto::limits::gpu::SLOT_BYTES;
use ringspan_proto::limits::to_usize;
use ringspan_proto::memory::Memory;
use ringspan_proto::{Mesh, Result, Route, Sent, Transfer};

use super::workspace::Workspace;
use super::{Gpu, address, failed, pointer};
use crate::engine::{Cpu, Outgoing, SLOTS, Stager, Stats};

/// The most slots that one message has.
const PIECES: usize = 4;
/// A schedule needs only its oldest two steps to move, so a slot is kept for each of those.
const RESERVED: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    InPlace,
    Through(Side),
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Gpu,
    Host,
}

struct Piece {
    slot: u64,
    start: u64,
    end: u64,
    copy: Ticket,
}

#[derive(Default)]
struct Message {
    way: Option<Way>,
    /// How much has been queued for copying.
    staged: u64,
    pieces: VecDeque<Piece>,
}

pub(super) struct Staging {
    /// One for each slot of the engine's window.
    messages: [Message; SLOTS],
    /// For each [`Side`].
    free: [Vec<u64>; 2],
}

impl Staging {
    pub(super) fn new(workspace: &Workspace) -> Staging {
        let message = |_| Message { pieces: VecDeque::with_capacity(PIECES), ..Message::default() };
        Staging { messages: std::array::from_fn(message), free: workspace.outbound() }
    }

    pub(super) fn release(&mut self, slot: usize, done: u64, is_all: bool) {
        let message = &mut self.messages[slot];
        while let (Some(Way::Through(side)), Some(piece)) = (message.way, message.pieces.front())
            && piece.end <= done
        {
            self.free[side as usize].push(piece.slot);
            message.pieces.pop_front();
        }
        if is_all {
            (message.way, message.staged) = (None, 0);
        }
    }
}

impl Gpu {
    /// # Safety
    ///
    /// As for [`Mesh::send`].
    pub(super) unsafe fn send_some(
        &mut self,
        send: &Outgoing<'_>,
        mesh: &mut Mesh,
        stats: &mut Stats,
    ) -> Result<Option<Sent>> {
        let &Outgoing { slot, channel, transfer, issued, ready, .. } = send;
        let plain = Memory::default();
        // A link copies only what is on the host, and that copy has been counted.
        let mover = &mut Stager(&mut Cpu, &mut Stats::default());
        if transfer.bytes == 0 {
            // SAFETY: an empty message has no source.
            return unsafe {
                mesh.send(channel, &Transfer { memory: &plain, ..transfer }, 0, 0, mover)
            };
        }
        let side = match self.way(send, mesh)? {
            None => return Ok(None),
            Some(Way::InPlace) => {
                // SAFETY: the caller's promise is passed on, and the link takes this memory.
                return unsafe { mesh.send(channel, &transfer, issued, ready, mover) };
            }
            Some(Way::Through(side)) => side,
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.stage(send, side, stats)? };
        let piece = self.staging.messages[slot].pieces.iter().find(|piece| piece.end > issued);
        let Some(piece) = piece else { return Ok(None) };
        if !self.queue.poll(piece.copy).map_err(failed)? {
            return Ok(None);
        }
        let memory = match (side, channel.route()) {
            (Side::Gpu, _) => &self.workspace.memory,
            (Side::Host, Route::Verbs) => &self.workspace.host.memory,
            // Another process cannot be sure to read pages that the driver has mapped.
            (Side::Host, _) => &plain,
        };
        let start = pointer(piece.slot).wrapping_sub(to_usize(piece.start));
        // SAFETY: a link reads only from `issued` to the end of the piece, which lies in the slot.
        // The copy has finished, and the slot is kept until the link has released it.
        unsafe {
            mesh.send(channel, &Transfer { start, memory, ..transfer }, issued, piece.end, mover)
        }
    }

    /// `None` until the peer has answered.
    fn way(&mut self, send: &Outgoing<'_>, mesh: &mut Mesh) -> Result<Option<Way>> {
        let way = &mut self.staging.messages[send.slot].way;
        if way.is_none() {
            let own = send.transfer.memory;
            let is_exported =
                if send.channel.route() == Route::Shm { own.is_shared() } else { own.is_pinned() };
            let (memory, if_taken) = match is_exported {
                true => (own, Way::InPlace),
                false => (&self.workspace.memory, Way::Through(Side::Gpu)),
            };
            let answer = match (send.channel.route(), self.workspace.routes.why_unshared) {
                (Route::Shm, Some(_)) => Some(false),
                _ => mesh.takes_gpu(send.channel, &Transfer { memory, ..send.transfer })?,
            };
            *way = answer.map(|takes| if takes { if_taken } else { Way::Through(Side::Host) });
        }
        Ok(*way)
    }

    /// Queues copies of the whole pieces that are ready, while there are slots.
    ///
    /// # Safety
    ///
    /// As for [`Mesh::send`].
    unsafe fn stage(&mut self, send: &Outgoing<'_>, side: Side, stats: &mut Stats) -> Result<()> {
        let (message, free) =
            (&mut self.staging.messages[send.slot], &mut self.staging.free[side as usize]);
        while message.pieces.len() < PIECES {
            let (start, end) =
                (message.staged, send.transfer.bytes.min(message.staged + SLOT_BYTES));
            let has_claim =
                free.len() > RESERVED || send.age < RESERVED && message.pieces.is_empty();
            let Some(slot) = free.pop_if(|_| has_claim && start < end && end <= send.ready) else {
                break;
            };
            // SAFETY: the source is ready and stays unchanged, and the slot is free.
            let copy =
                unsafe { self.queue.copy(slot, address(send.transfer.start) + start, end - start) };
            let copy = *self.last.insert(copy.map_err(failed)?);
            message.pieces.push_back(Piece { slot, start, end, copy });
            message.staged = end;
            stats.staged_bytes += end - start;
            stats.through_host_bytes += if side == Side::Host { end - start } else { 0 };
        }
        Ok(())
    }
}
