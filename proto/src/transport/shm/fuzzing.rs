//! Peers that break the rules of the shared-memory and TCP links, for the targets in `fuzz/`.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use super::Mailbox;
use super::mailbox::{DescriptorMessage, RING};
use super::ring::Ring;
use crate::limits::FIRST_COUNT;
use crate::memory::Mapping;
use crate::{JobId, Stream, Tag};

const REGION_BYTES: usize = 128 << 10;

/// A connection for the TCP link and its other end. Unlike TCP's, it takes no port.
pub fn stream_pair() -> (Stream, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).and(theirs.set_nonblocking(true)).unwrap();
    (Stream::adopt(mio::net::TcpStream::from_std(OwnedFd::from(ours).into())), theirs)
}

/// The descriptor in a descriptor message.
#[derive(Clone, Copy)]
pub enum Enclosure {
    /// The neighbour's ring.
    Ring,
    /// Its region.
    Region,
    /// Something that is not memory.
    Socket,
}

/// The other end of a connection through shared memory.
pub struct Neighbour {
    mailbox: Mailbox,
    to: u64,
    job: JobId,
    ring: (Ring, OwnedFd),
    turn: u32,
    region: OwnedFd,
    /// The ring of the rank under test, once that has posted it.
    back: Option<Ring>,
}

/// A word of a ring, counted from its start. The ring is longer than any such index reaches.
fn word(ring: &Ring, index: u16) -> *mut u32 {
    ring.start().cast::<u32>().wrapping_add(index.into())
}

impl Neighbour {
    /// A neighbour of the rank whose mailbox is named `to`.
    pub fn new(mailbox: Mailbox, to: u64, job: JobId) -> Neighbour {
        let ring = Ring::create(FIRST_COUNT).unwrap();
        let (_, region) = Mapping::shared(REGION_BYTES).unwrap();
        Neighbour { mailbox, to, job, ring, turn: FIRST_COUNT, region, back: None }
    }

    /// Where the ring is in this process.
    pub fn ring_address(&self) -> u64 {
        self.ring.0.start().addr() as u64
    }

    /// Posts a descriptor message with this sender, lane and kind, if there is room for it.
    pub fn post(&self, (from, lane, kind): (u32, u16, u16), arguments: [u64; 2], with: Enclosure) {
        let file = match with {
            Enclosure::Ring => self.ring.1.as_fd(),
            Enclosure::Region => self.region.as_fd(),
            Enclosure::Socket => self.mailbox.fd(),
        };
        let message = DescriptorMessage { job: self.job, from, lane, kind, arguments };
        self.mailbox.send(self.to, &message, file).unwrap();
    }

    /// Fills the next cell, whether or not it is free.
    pub fn publish(&mut self, word: u32, tag: &Tag, body: [u64; 2]) {
        let head = [self.turn, word];
        let parts = [bytemuck::bytes_of(&head), bytemuck::bytes_of(tag), bytemuck::bytes_of(&body)];
        let (cell, bytes) = (self.ring.0.body(self.turn).wrapping_sub(32), parts.concat());
        // SAFETY: these are the 64 bytes of a cell, and nothing else runs meanwhile.
        unsafe { cell.copy_from(bytes.as_ptr(), bytes.len()) };
        self.turn = self.turn.wrapping_add(1);
    }

    /// Sets a word of its own ring.
    pub fn scribble(&self, index: u16, value: u32) {
        // SAFETY: the word is inside the ring, and nothing else runs meanwhile.
        unsafe { word(&self.ring.0, index).write(value) };
    }

    /// Changes a word of the rank's ring, if that has been posted.
    pub fn scribble_back(&mut self, index: u8, change: impl FnOnce(u32) -> u32) {
        while let Some(received) = self.mailbox.collect(&self.job).unwrap() {
            if received.message.kind == RING {
                self.back = Some(Ring::attach(received.file.unwrap()).unwrap());
            }
        }
        if let Some(word) = self.back.as_ref().map(|ring| word(ring, index.into())) {
            // SAFETY: as in `scribble`.
            unsafe { word.write(change(word.read())) };
        }
    }
}
