//! What happens to a queue pair's messages at its peer, one at a time and in order.

use std::ops::Range;
use std::time::Duration;

use super::connect::Reach;
use super::post::total_bytes;
use super::world::{Event, Time, World, duration, picoseconds};
use super::{Drive, Placed};
use crate::backend::Handle;
use crate::{Access, Opcode, SendFlags, Status, ffi};

const MAX_PIECES: usize = 4;
const RNR_DELAY: Duration = Duration::from_micros(640);
const ENDLESS_RNR_RETRIES: u8 = 7;

/// How far the oldest arrived message has got.
#[derive(Default)]
pub(super) struct Attempt {
    /// The byte ranges still to be placed, once it has begun.
    pieces: Option<Vec<Range<u64>>>,
    timeouts: u8,
    rnr_retries: u8,
    /// Whether a real timer is running for it.
    timed: bool,
}

/// Why a message has not been delivered in this step.
enum Halt {
    Until(Time),
    /// Until something changes at this receive queue.
    Parked(Handle),
    Failed(Status),
}

impl World {
    pub(super) fn arrive(&mut self, handle: Handle) {
        let sends = &mut self.qps[handle].sends;
        sends.arrived += 1;
        if !std::mem::replace(&mut sends.delivering, true) {
            self.deliver(handle);
        }
    }

    pub(super) fn deliver(&mut self, handle: Handle) {
        while self.qps[handle].sends.delivered < self.qps[handle].sends.arrived {
            let status = match self.try_delivery(handle) {
                Ok(()) => Status::SUCCESS,
                Err(Halt::Failed(status)) => status,
                Err(Halt::Until(time)) => return self.schedule(time, Event::Deliver, handle),
                Err(Halt::Parked(queue)) => {
                    self.parked.insert((queue, handle));
                    return;
                }
            };
            // A queue pair that is its own peer has stopped itself by refusing the message.
            if self.qps[handle].is_stopped() {
                return;
            }
            let (hop, jitter) = (self.hop(), self.jitter());
            let sends = &mut self.qps[handle].sends;
            let work = sends.work_mut(sends.delivered);
            work.status = status;
            let at = self.now + jitter + if work.is_read() { 0 } else { hop };
            sends.delivered += 1;
            sends.attempt = Attempt::default();
            sends.last_acknowledgement = sends.last_acknowledgement.max(at);
            let at = sends.last_acknowledgement;
            self.schedule(at, Event::Acknowledge, handle);
            if status != Status::SUCCESS {
                // `delivering` stays set, so that nothing behind the failure reaches the peer.
                return;
            }
        }
        self.qps[handle].sends.delivering = false;
    }

    /// Checks the message afresh and places one piece of it, as a NIC checks each packet.
    fn try_delivery(&mut self, handle: Handle) -> Result<(), Halt> {
        let qp = &self.qps[handle];
        let work = qp.sends.work(qp.sends.delivered);
        let (opcode, bytes, fault) = (work.opcode, work.bytes, work.fault);
        if bytes > self.nics[qp.nic].options.max_message_bytes.into() {
            return Err(Halt::Failed(Status::LOCAL_LENGTH));
        }
        if !work.flags.contains(SendFlags::INLINE)
            && !self.permits_all(qp.parents.pd, &work.local, work.is_read())
        {
            return Err(Halt::Failed(Status::LOCAL_PROTECTION));
        }
        if let Some((status, Placed::Nothing)) = fault {
            return Err(Halt::Failed(status));
        }
        let peer = self.find_peer(handle)?;
        self.check_request(handle, peer, opcode, bytes)?;
        let takes_receive = !matches!(opcode, Opcode::Write(_) | Opcode::Read(_));
        if takes_receive {
            self.take_receive(handle, peer)?;
        }
        if matches!(opcode, Opcode::Send | Opcode::SendWithImm(_)) {
            self.check_receive(peer, bytes)?;
        }

        if let Some((status, Placed::Half)) = fault {
            self.place(handle, peer, 0..bytes / 2);
            return Err(Halt::Failed(status));
        }
        if matches!(opcode, Opcode::Read(_)) && fault.is_none() && self.one_in(2) {
            let sends = &mut self.qps[handle].sends;
            sends.work_mut(sends.delivered).late_read = Some(peer);
            return Ok(());
        }
        let (piece, last) = self.next_piece(handle, bytes);
        self.place(handle, peer, piece);
        if !last {
            return Err(Halt::Until(self.now + self.jitter()));
        }
        if takes_receive {
            self.complete_receive(peer, opcode, bytes);
        }
        fault.map_or(Ok(()), |(status, _)| Err(Halt::Failed(status)))
    }

    /// The next range to place, and whether it is the last.
    fn next_piece(&mut self, handle: Handle, bytes: u64) -> (Range<u64>, bool) {
        if !self.options.scramble {
            return (0..bytes, true);
        }
        let rng = &mut self.rng;
        let pieces = self.qps[handle].sends.attempt.pieces.get_or_insert_with(|| {
            let mut cuts = vec![0, bytes];
            cuts.extend((0..rng.usize(..MAX_PIECES)).map(|_| rng.u64(..=bytes)));
            cuts.sort_unstable();
            let mut pieces: Vec<_> = cuts.windows(2).map(|cut| cut[0]..cut[1]).collect();
            rng.shuffle(&mut pieces);
            pieces
        });
        (pieces.pop().unwrap_or_default(), pieces.is_empty())
    }

    fn find_peer(&mut self, handle: Handle) -> Result<Handle, Halt> {
        let unconnected = match self.reach(handle) {
            Reach::Peer(peer) => return Ok(peer),
            Reach::Unconnected(peer) => Some(self.qps[peer].recv_queue),
            Reach::Nowhere => None,
        };
        if unconnected.is_some() {
            self.not_ready(handle, "was not yet connected");
        }
        let qp = &mut self.qps[handle];
        let (timeout, retries): (Time, _) = (4_096_000 << qp.path.timeout, qp.path.retries);
        let attempt = &mut qp.sends.attempt;
        if attempt.timeouts > retries {
            return Err(Halt::Failed(Status::RETRIES_SPENT));
        }
        match unconnected {
            // Virtual time would run out before the peer's thread had its chance to connect.
            Some(queue) if self.options.drive == Drive::OnCall => {
                if !std::mem::replace(&mut attempt.timed, true) {
                    self.give_up_after(duration(timeout * Time::from(retries + 1)), queue, handle);
                }
                Err(Halt::Parked(queue))
            }
            _ => {
                attempt.timeouts += 1;
                Err(Halt::Until(self.now + timeout))
            }
        }
    }

    /// Spends all of a parked sender's retries after `patience` of real time, unless its message
    /// has been delivered by then.
    fn give_up_after(&mut self, patience: Duration, queue: Handle, handle: Handle) {
        let (this, message) = (self.this.clone(), self.qps[handle].sends.delivered);
        let expire = move |world: &mut World| {
            if world.qps.get(handle).is_some_and(|qp| qp.sends.delivered == message) {
                world.qps[handle].sends.attempt.timeouts = u8::MAX;
                world.wake(queue);
            }
        };
        let timer = std::thread::Builder::new().spawn(move || {
            std::thread::sleep(patience);
            if let Some(world) = this.upgrade() {
                let mut world = world.lock();
                expire(&mut world);
                world.progress();
            }
        });
        if let Err(error) = timer {
            self.violation(
                self.qps[handle].nic,
                format_args!("cannot start a retry timer: {error}"),
            );
        }
    }

    fn not_ready(&mut self, handle: Handle, why: &str) {
        if self.options.forbid_rnr {
            let (nic, number) = (self.qps[handle].nic, self.qps[handle].number);
            self.violation(nic, format_args!("RNR: the peer of queue pair {number} {why}"));
        }
    }

    /// The peer's checks of the request itself.
    fn check_request(
        &mut self,
        handle: Handle,
        peer: Handle,
        opcode: Opcode,
        bytes: u64,
    ) -> Result<(), Halt> {
        let (ours, responder) = (&self.qps[handle].path, &self.qps[peer]);
        let theirs = &responder.path;
        let target = match opcode {
            Opcode::Write(remote) | Opcode::WriteWithImm(remote, _) => {
                Some((remote, Access::REMOTE_WRITE))
            }
            Opcode::Read(remote) => Some((remote, Access::REMOTE_READ)),
            Opcode::Send | Opcode::SendWithImm(_) => None,
        };
        if (ours.mtu_bytes != theirs.mtu_bytes && bytes > ours.mtu_bytes.min(theirs.mtu_bytes))
            || target.is_some_and(|(_, right)| theirs.access & right.bits() == 0)
            || (matches!(opcode, Opcode::Read(_)) && ours.reads_asked > theirs.reads_answered)
        {
            self.stop_with_event(peer, ffi::IBV_EVENT_QP_REQ_ERR);
            return Err(Halt::Failed(Status::REMOTE_INVALID));
        }
        let Some((remote, right)) = target.filter(|_| bytes > 0) else { return Ok(()) };
        let nic = responder.nic;
        let mut allowed = self.permits_remote(responder.parents.pd, remote, bytes, right);
        if let Some(grants) = &self.nics[nic].grants
            && allowed
            && right == Access::REMOTE_WRITE
            && !grants
                .iter()
                .any(|grant| grant.start <= remote.addr && remote.addr + bytes <= grant.end)
        {
            let writer = self.qps[handle].nic;
            self.violation(
                nic,
                format_args!("sim{writer} wrote {bytes} bytes outside every grant"),
            );
            allowed = false;
        }
        if !allowed {
            self.stop_with_event(peer, ffi::IBV_EVENT_QP_ACCESS_ERR);
            return Err(Halt::Failed(Status::REMOTE_ACCESS));
        }
        Ok(())
    }

    fn take_receive(&mut self, handle: Handle, peer: Handle) -> Result<(), Halt> {
        let responder = &mut self.qps[peer];
        let queue = responder.recv_queue;
        if responder.filling.is_none() {
            responder.filling = self.recv_queues[queue].posted.pop_front();
        }
        if responder.filling.is_some() {
            return Ok(());
        }
        self.not_ready(handle, "had no receive posted");
        let qp = &mut self.qps[handle];
        if qp.path.rnr_retries == ENDLESS_RNR_RETRIES {
            return Err(Halt::Parked(queue));
        }
        if qp.sends.attempt.rnr_retries == qp.path.rnr_retries {
            return Err(Halt::Failed(Status::RNR_RETRIES_SPENT));
        }
        qp.sends.attempt.rnr_retries += 1;
        Err(Halt::Until(self.now + picoseconds(RNR_DELAY)))
    }

    /// Whether the receive that a send has taken can hold it.
    fn check_receive(&mut self, peer: Handle, bytes: u64) -> Result<(), Halt> {
        let responder = &self.qps[peer];
        let local = responder.filling.as_ref().map_or(&[][..], |receive| &receive.local);
        let (theirs, ours) = if total_bytes(local) < bytes {
            (Status::LOCAL_LENGTH, Status::REMOTE_INVALID)
        } else if bytes > 0
            && !self.permits_all(self.recv_queues[responder.recv_queue].pd, local, true)
        {
            (Status::LOCAL_PROTECTION, Status::REMOTE_OPERATION)
        } else {
            return Ok(());
        };
        self.fail_receive(peer, theirs);
        self.stop(peer);
        Err(Halt::Failed(ours))
    }

    /// Lets the senders that wait on a receive queue try again.
    pub(super) fn wake(&mut self, queue: Handle) {
        while let Some(&entry) = self.parked.range((queue, 0)..(queue + 1, 0)).next() {
            self.parked.remove(&entry);
            let at = self.now + self.jitter();
            self.schedule(at, Event::Deliver, entry.1);
        }
    }

    pub(super) fn wake_all(&mut self) {
        while let Some(&(queue, _)) = self.parked.first() {
            self.wake(queue);
        }
    }
}
