//! Reads and writes one peer's window by RDMA.

use std::sync::Arc;

use ringspan_verbs::{
    Access, Completion, CompletionChannel, CompletionQueue, MemoryRegion, Opcode, QpAddress,
    QueuePair, Remote, SendFlags, SendRequest, Sge,
};

use super::Operation;
use super::pause::Pause;
use super::socket::Range;
use super::target::queue_pair_options;
use super::wire::Target;
use crate::limits::MAX_NICS;
use crate::memory::Region;
use crate::{Error, Nic, Result};

/// How many requests are posted at once, and the longest of them.
const DEPTH: u32 = 16;
const REQUEST_BYTES: u32 = 1 << 20;
/// Memory that lies in no region is copied through a buffer of this size.
const BOUNCE_BYTES: usize = 512 << 10;

/// A rank's NICs, with what all its queue pairs on each share. It has one transfer under way at a time.
pub(super) struct Stations {
    pub(super) nics: Vec<Nic>,
    opened: [Option<Station>; MAX_NICS],
}

struct Station {
    completions: CompletionQueue,
    channel: CompletionChannel,
    bounce: Option<MemoryRegion>,
    /// Takes the byte that is read back after a write.
    echo: MemoryRegion,
}

pub(super) struct Initiator {
    queue_pair: QueuePair,
    nic: usize,
    window: Remote,
}

impl Stations {
    pub(super) fn new(mut nics: Vec<Nic>) -> Stations {
        nics.truncate(MAX_NICS);
        Stations { nics, opened: Default::default() }
    }

    fn open(&mut self, index: usize) -> Result<(&Nic, &mut Station)> {
        let nic = self
            .nics
            .get(index)
            .ok_or_else(|| crate::error::violation("a port that was not offered"))?;
        let station = match &mut self.opened[index] {
            Some(station) => station,
            vacant => {
                let (device, channel) = (&nic.domain.device, nic.domain.device.create_channel()?);
                let completions =
                    nic.domain.with_room(|| device.create_cq(4 * DEPTH, Some(&channel)))?;
                let echo = nic.domain.with_room(|| nic.domain.pd.alloc(1, Access::LOCAL_WRITE))?;
                vacant.insert(Station { completions, channel, bounce: None, echo })
            }
        };
        Ok((nic, station))
    }
}

impl Initiator {
    /// Also gives the address that the owner must connect to.
    pub(super) fn connect(
        stations: &mut Stations,
        target: &Target,
    ) -> Result<(Initiator, QpAddress)> {
        let (Nic { domain, port, .. }, station) = stations.open(target.port)?;
        let prepared = domain.with_room(|| {
            domain.pd.create_qp(port, &queue_pair_options(&station.completions, DEPTH))
        })?;
        let address = prepared.address();
        let queue_pair = prepared.connect(&QpAddress::from_bytes(&target.queue_pair)?)?;
        let window = Remote { addr: target.addr, rkey: target.rkey };
        Ok((Initiator { queue_pair, nic: target.port, window }, address))
    }

    /// Carries out an access, and gives itself back if that has worked. Otherwise no NIC uses `local` any more.
    ///
    /// # Safety
    ///
    /// As for [`Client::access`](super::Client::access).
    pub(super) unsafe fn access(
        mut self,
        stations: &mut Stations,
        (operation, offset, local): (Operation, u64, Range),
        pause: &mut dyn Pause,
    ) -> Result<Initiator> {
        let (nic, station) = stations.open(self.nic)?;
        let region = Region::containing(local.start, local.bytes);
        // Read-only memory has no remote key, and cannot take a read.
        let keys = region.as_ref().and_then(|region| region.keys(&nic.domain, 0));
        let lkey = keys
            .filter(|keys| operation == Operation::Write || keys.rkey.is_some())
            .map(|keys| keys.lkey);
        if lkey.is_none() && station.bounce.is_none() {
            station.bounce = Some(
                nic.domain.with_room(|| nic.domain.pd.alloc(BOUNCE_BYTES, Access::LOCAL_WRITE))?,
            );
        }
        let most = REQUEST_BYTES.min(nic.port.max_message_bytes());
        let station = &*station;
        let mut run = |done: usize, range, lkey| {
            let transfer =
                Transfer { operation, offset: offset + done as u64, local: range, lkey, most };
            // SAFETY: the range is the caller's or the bounce buffer, and a failure ends in `close` below.
            unsafe { self.transfer(station, transfer, pause) }
        };
        let outcome = match (lkey, &station.bounce) {
            (None, Some(bounce)) => (0..local.bytes).step_by(BOUNCE_BYTES).try_for_each(|done| {
                let rest = local.after(done);
                let part = Range { start: bounce.as_ptr(), bytes: rest.bytes.min(BOUNCE_BYTES) };
                if operation == Operation::Write {
                    // SAFETY: both have that many bytes, and the NIC is done with the bounce buffer.
                    unsafe { part.start.copy_from_nonoverlapping(rest.start, part.bytes) };
                }
                run(done, part, bounce.lkey())?;
                if operation == Operation::Read {
                    // SAFETY: as above.
                    unsafe { rest.start.copy_from_nonoverlapping(part.start, part.bytes) };
                }
                Ok(())
            }),
            (lkey, _) => run(0, local, lkey.unwrap_or_default()),
        };
        match outcome {
            Ok(()) => Ok(self),
            Err(error) => {
                self.close(stations, region.filter(|_| lkey.is_some()));
                Err(error)
            }
        }
    }

    /// Keeps the NIC from the memory of a transfer that has failed.
    fn close(mut self, stations: &mut Stations, region: Option<Arc<Region>>) {
        let is_stopped = self.queue_pair.stop().is_ok();
        if self.queue_pair.destroy().is_ok() {
            return;
        }
        std::mem::forget(
            stations.opened[self.nic].as_mut().and_then(|station| station.bounce.take()),
        );
        if let (Some(Err(error)), false) = (region.map(|region| region.revoke()), is_stopped) {
            tracing::error!(
                "ending the process, as the NIC cannot be kept from its memory: {error}"
            );
            std::process::abort();
        }
    }

    /// # Safety
    ///
    /// The local range must stay as it is until this has succeeded, or the queue pair is gone.
    unsafe fn transfer(
        &mut self,
        station: &Station,
        transfer: Transfer,
        pause: &mut dyn Pause,
    ) -> Result<()> {
        let Transfer { operation, offset, local, lkey, most } = transfer;
        let window = self.window;
        let remote =
            |at: usize| Remote { addr: window.addr.wrapping_add(offset + at as u64), ..window };
        let pieces = (0..local.bytes).step_by(most as usize).map(|at| {
            let rest = local.after(at);
            let bytes = u32::try_from(rest.bytes).map_or(most, |bytes| bytes.min(most));
            let opcode = match operation {
                Operation::Read => Opcode::Read(remote(at)),
                Operation::Write => Opcode::Write(remote(at)),
            };
            (opcode, Sge { addr: rest.start.expose_provenance() as u64, bytes, lkey })
        });
        // A write completes when the owner's NIC has it, which may be before its memory does. A read cannot pass it.
        let echo = Sge { addr: station.echo.addr(), bytes: 1, lkey: station.echo.lkey() };
        let last = local.bytes.checked_sub(1).filter(|_| operation == Operation::Write);
        let mut outstanding = 0;
        for (opcode, entry) in pieces.chain(last.map(|at| (Opcode::Read(remote(at)), echo))) {
            if outstanding == DEPTH {
                self.await_completion(station, pause)?;
                outstanding -= 1;
            }
            let request =
                SendRequest { id: 0, opcode, local: &[entry], flags: SendFlags::SIGNALED };
            // SAFETY: the caller's promise. The station's byte is never read, and outlives the queue pair.
            unsafe { self.queue_pair.post_send(&[request])? };
            outstanding += 1;
        }
        (0..outstanding).try_for_each(|_| self.await_completion(station, pause))
    }

    fn await_completion(&self, station: &Station, pause: &mut dyn Pause) -> Result<()> {
        let mut is_first = true;
        loop {
            match station.completions.poll(&mut [Completion::default()])? {
                [completion] if completion.qp_number() == self.queue_pair.number() => {
                    return Ok(completion.result()?);
                }
                // That is left from a queue pair that has failed.
                [_] => {}
                _ if pause.pause(is_first, &station.completions, &station.channel)? => {
                    is_first = false
                }
                _ => return Err(Error::Link("the owner does not answer".into())),
            }
        }
    }
}

/// An access whose local range is registered.
#[derive(Clone, Copy)]
struct Transfer {
    operation: Operation,
    offset: u64,
    local: Range,
    lkey: u32,
    /// The longest request.
    most: u32,
}
