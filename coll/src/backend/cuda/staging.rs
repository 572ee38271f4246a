//! Sends from GPU memory: in place if the channel takes it, or else from copies in slots.
//!
//! A message is copied a piece at a time, a few pieces ahead of the channel. The slots are on the GPU
//! if only the caller's memory is the obstacle, and otherwise on the host.

use std::collections::VecDeque;

use ringspan_proto::Result;
use ringspan_proto::limits::gpu::{LEND_BYTES, SLOT_BYTES};
use ringspan_proto::limits::{EAGER_BYTES, to_usize};
use ringspan_proto::memory::Memory;
use ringspan_proto::transport::{Transfer, Transports};

use super::memory::{address, pointer};
use super::stream::{Stream, Ticket};
use super::workspace::Workspace;
use crate::call::Stats;
use crate::engine::{Outgoing, WINDOW_TASKS};

static PLAIN: Memory = Memory::PLAIN;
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
    /// One for each task of the engine's window.
    messages: [Message; WINDOW_TASKS],
    /// For each [`Side`].
    free: [Vec<u64>; 2],
    /// The call is on GPUs everywhere. A neighbour is then lent even a short message, and a long one in as
    /// few parts as can be, since each takes it a launch.
    pub(super) lends_whole: bool,
}

impl Staging {
    pub(super) fn new(workspace: &Workspace) -> Staging {
        let message = |_| Message { pieces: VecDeque::with_capacity(PIECES), ..Message::default() };
        Staging {
            messages: std::array::from_fn(message),
            free: workspace.outbound(),
            lends_whole: false,
        }
    }

    pub(super) fn release(&mut self, task: usize, done: u64, is_all: bool) {
        let message = &mut self.messages[task];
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

    /// What to offer the channel in place of `send`, or `None` if nothing is ready.
    ///
    /// # Safety
    ///
    /// As for [`Backend::send`](crate::engine::Backend::send).
    pub(super) unsafe fn prepare<'a>(
        &mut self,
        send: &Outgoing<'a>,
        stream: &mut Stream,
        workspace: &'a Workspace,
        transports: &mut Transports,
        stats: &mut Stats,
    ) -> Result<Option<Outgoing<'a>>> {
        let transfer = send.transfer;
        if transfer.bytes == 0 {
            return Ok(Some(Outgoing {
                transfer: Transfer { memory: &PLAIN, ..transfer },
                ..*send
            }));
        }
        let lends_whole = self.lends_whole && send.channel.reads_in_place();
        let way = &mut self.messages[send.task].way;
        if way.is_none() {
            *way = match transfer.bytes <= EAGER_BYTES && !lends_whole {
                true => Some(Way::Through(Side::Host)),
                false => choose_way(send, workspace, transports)?,
            };
        }
        let side = match *way {
            None => return Ok(None),
            Some(Way::InPlace) if lends_whole => {
                let ready = transfer.bytes.min(send.issued + LEND_BYTES);
                return Ok((ready <= send.ready).then_some(Outgoing { ready, ..*send }));
            }
            Some(Way::InPlace) => return Ok(Some(Outgoing { ..*send })),
            Some(Way::Through(side)) => side,
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.stage(send, side, stream, stats)? };
        let piece = self.messages[send.task].pieces.iter().find(|piece| piece.end > send.issued);
        let Some(piece) = piece else { return Ok(None) };
        let memory = match side {
            Side::Gpu => &workspace.memory,
            // Another process cannot be sure to read pages that the driver has mapped.
            Side::Host if send.channel.reads_in_place() => &PLAIN,
            Side::Host => &workspace.host.memory,
        };
        // A channel reads only from `issued` to `ready`, and that range lies in the piece's slot.
        let start = pointer(piece.slot).wrapping_sub(to_usize(piece.start));
        let transfer = Transfer { start, memory, ..transfer };
        Ok(stream.has_finished(piece.copy).then_some(Outgoing {
            transfer,
            ready: piece.end,
            ..*send
        }))
    }

    /// Queues copies of the whole pieces that are ready, while there are slots.
    ///
    /// # Safety
    ///
    /// As for `prepare`.
    unsafe fn stage(
        &mut self,
        send: &Outgoing<'_>,
        side: Side,
        stream: &mut Stream,
        stats: &mut Stats,
    ) -> Result<()> {
        let message = &mut self.messages[send.task];
        let free = &mut self.free[side as usize];
        while message.pieces.len() < PIECES {
            let start = message.staged;
            let end = send.transfer.bytes.min(start + SLOT_BYTES);
            let has_claim =
                free.len() > RESERVED || send.age < RESERVED && message.pieces.is_empty();
            let Some(slot) = free.pop_if(|_| has_claim && start < end && end <= send.ready) else {
                break;
            };
            // SAFETY: the source is ready and stays unchanged, and the slot is free.
            let copy =
                unsafe { stream.copy(slot, address(send.transfer.start) + start, end - start)? };
            message.pieces.push_back(Piece { slot, start, end, copy });
            message.staged = end;
            stats.staged_bytes += end - start;
            stats.through_host_bytes += if side == Side::Host { end - start } else { 0 };
        }
        Ok(())
    }
}

/// `None` until the peer has answered.
fn choose_way(
    send: &Outgoing<'_>,
    workspace: &Workspace,
    transports: &mut Transports,
) -> Result<Option<Way>> {
    let (own, to_neighbour) = (send.transfer.memory, send.channel.reads_in_place());
    if to_neighbour && workspace.routes.why_unshared.is_some() {
        return Ok(Some(Way::Through(Side::Host)));
    }
    let is_exported = if to_neighbour { own.is_shared() } else { own.is_pinned() };
    let (memory, way) = match is_exported {
        true => (own, Way::InPlace),
        false => (&workspace.memory, Way::Through(Side::Gpu)),
    };
    let answer =
        transports.channel(send.channel).takes_gpu(&Transfer { memory, ..send.transfer })?;
    Ok(answer.map(|takes| if takes { way } else { Way::Through(Side::Host) }))
}
