//! The TCP transport, for nodes without RDMA.
//!
//! The control plane dials and authenticates each connection, and hands it over. A message is a
//! 32-byte header (the tag, then the length as a `u64`) and its bytes.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::poll::{PollFd, PollFlags, poll};

use super::interface::{Abilities, Outbox, PollSet, Setup, SetupRequest, Transport};
use super::message::{Arrival, Copier, Sent, Transfer, check_tag, cut};
use crate::error::{During, violation};
use crate::limits::{EAGER_BYTES, to_usize};
use crate::{Error, Lane, Peer, Result, Stream, Tag};

/// This transport's [name](Transport::name).
pub const NAME: &str = "tcp";

const HEADER_BYTES: usize = size_of::<Header>();
/// The most that one system call moves, so that sending and receiving take turns. Each write ends in
/// a short segment, which costs nearly as much as a full one.
const CALL_BYTES: u64 = 1 << 20;
/// The most that is read for the caller to work on, which should still be in the cache by then.
const CHUNK_BYTES: u64 = 256 << 10;
/// An inbox grows only if this much memory would still be left. The small allocations of a call and
/// of its error cannot fail gracefully.
const HEADROOM_BYTES: usize = 1 << 20;
const _: () = assert!(CHUNK_BYTES <= crate::limits::gpu::HOST_CHUNK_BYTES);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    tag: Tag,
    bytes: u64,
}

/// A rank's TCP connections. They reach every other rank.
pub struct Tcp {
    rank: u32,
    connections: Vec<Connection>,
    by_peer: BTreeMap<(Peer, Lane), usize>,
}

#[derive(Default)]
struct Connection {
    stream: Option<Stream>,
    /// How much of the outgoing message's header is written.
    header_sent: usize,
    /// The incoming message's header has been checked.
    in_message: bool,
    /// `inbox[head..tail]` is what has been read of the incoming message and not yet released.
    /// It is as long as the longest read asked for, so its memory does not depend on what arrives.
    inbox: Vec<u8>,
    head: usize,
    tail: usize,
    /// The chunk that the caller holds: how much of `inbox` it takes, and whether it is the last.
    held: (usize, bool),
    awaits_data: bool,
    awaits_room: bool,
}

impl Tcp {
    /// The transport of this rank.
    pub fn new(rank: u32) -> Tcp {
        Tcp { rank, connections: Vec::new(), by_peer: BTreeMap::new() }
    }

    fn find(&mut self, peer: Peer, lane: Lane) -> usize {
        *self.by_peer.entry((peer, lane)).or_insert_with(|| {
            self.connections.push(Connection::default());
            self.connections.len() - 1
        })
    }
}

impl Transport for Tcp {
    fn name(&self) -> &'static str {
        NAME
    }

    fn abilities(&self) -> Abilities {
        Abilities::default()
    }

    fn reaches(&self, peer: Peer) -> bool {
        peer.rank().is_some()
    }

    /// Of two ranks, the lower one dials.
    fn open(&mut self, peer: Peer, lane: Lane, outbox: &mut Outbox) -> Result<usize> {
        if peer.rank().is_some_and(|rank| self.rank < rank) {
            outbox.push_back((peer, lane, SetupRequest::Dial));
        }
        Ok(self.find(peer, lane))
    }

    fn handle_setup(&mut self, peer: Peer, lane: Lane, setup: Setup, _: &mut Outbox) -> Result<()> {
        let Setup::Stream(stream) = setup else {
            return Err(Error::Link("the peer offers verbs, which this job does not use".into()));
        };
        let index = self.find(peer, lane);
        self.connections[index].stream.get_or_insert(stream);
        Ok(())
    }

    unsafe fn send(
        &mut self,
        connection: usize,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
        _: &mut dyn Copier,
    ) -> Result<Option<Sent>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.connections[connection].send(transfer, offset, ready) }
    }

    unsafe fn recv(
        &mut self,
        connection: usize,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<Option<Arrival>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.connections[connection].recv(transfer, offset, writable) }
    }

    fn release(&mut self, connection: usize, _: &Transfer<'_>) -> Result<()> {
        self.connections[connection].release();
        Ok(())
    }

    fn next_tag(&mut self, connection: usize) -> Result<Option<Tag>> {
        self.connections[connection].next_tag()
    }

    fn reports_close(&self, connection: usize) -> bool {
        self.connections[connection].stream.is_some()
    }

    /// Forgets what the sockets were waited for. A step that is now held back by another would
    /// otherwise keep waking the rank for bytes that it does not read.
    fn arm(&mut self) -> Result<()> {
        for connection in &mut self.connections {
            connection.awaits_data = false;
            connection.awaits_room = false;
        }
        Ok(())
    }

    /// Adds the sockets on which the last attempt would have blocked.
    fn watch<'a>(&'a self, fds: &mut PollSet<'a>) -> Duration {
        for connection in &self.connections {
            let mut events = PollFlags::empty();
            events.set(PollFlags::POLLIN, connection.awaits_data);
            events.set(PollFlags::POLLOUT, connection.awaits_room);
            let stream = connection.stream.as_ref().filter(|_| !events.is_empty());
            fds.extend(stream.map(|stream| PollFd::new(stream.as_fd(), events)));
        }
        Duration::MAX
    }

    /// Counts the bytes that a peer's host has yet to acknowledge. They would be lost if the socket
    /// were closed with unread input, which resets it.
    fn poll_undelivered(&mut self) -> Vec<(Peer, u64)> {
        let unacknowledged = self.by_peer.iter().filter_map(|((peer, _), index)| {
            let stream = self.connections[*index].stream.as_ref()?;
            // Errors and hang-ups are reported whatever is asked for.
            let is_broken =
                poll(&mut [PollFd::new(stream.as_fd(), PollFlags::empty())], 0u8) == Ok(1);
            let mut bytes: libc::c_int = 0;
            // SAFETY: this request writes one `int`.
            unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
            (!is_broken).then_some((*peer, bytes.unsigned_abs().into()))
        });
        unacknowledged.collect()
    }
}

impl Connection {
    /// # Safety
    ///
    /// As for [`crate::transport::Transport::send`].
    unsafe fn send(
        &mut self,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
    ) -> Result<Option<Sent>> {
        let Some(stream) = &self.stream else { return Ok(None) };
        let header = Header { tag: *transfer.tag, bytes: transfer.bytes };
        let header = &bytemuck::bytes_of(&header)[self.header_sent..];
        let bytes = to_usize(CALL_BYTES.min(ready - offset));
        let mut parts = [
            libc::iovec { iov_base: header.as_ptr().cast_mut().cast(), iov_len: header.len() },
            libc::iovec { iov_base: transfer.at(offset).cast(), iov_len: bytes },
        ];
        // SAFETY: all zeros is a valid `msghdr`. The kernel only reads the two parts, and the
        // caller vouches for the second.
        let written = outcome(unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
            libc::sendmsg(stream.as_raw_fd(), &message, libc::MSG_NOSIGNAL)
        })?;
        self.awaits_room = written.is_none_or(|written| written < header.len() + bytes);
        let payload = written.and_then(|written| self.count(written, transfer.bytes - offset));
        Ok(payload.map(|bytes| Sent { bytes, copied_bytes: 0, position: 0 }))
    }

    /// Takes note of a write to a message with `rest` bytes to go, and says how many of those it took.
    /// That is `None` if it ended inside the header.
    fn count(&mut self, written: usize, rest: u64) -> Option<u64> {
        let payload = (self.header_sent + written).checked_sub(HEADER_BYTES).map(|it| it as u64);
        self.header_sent =
            if payload == Some(rest) { 0 } else { HEADER_BYTES.min(self.header_sent + written) };
        payload
    }

    /// Never reads past the end of the message, so `inbox` holds one message at a time.
    ///
    /// # Safety
    ///
    /// As for [`crate::transport::Transport::recv`].
    unsafe fn recv(
        &mut self,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<Option<Arrival>> {
        let buffered = !transfer.is_placed() || transfer.bytes <= EAGER_BYTES;
        let wanted = if buffered { to_usize(CHUNK_BYTES.min(transfer.bytes - offset)) } else { 0 };
        if !self.in_message {
            self.fill(HEADER_BYTES + wanted)?;
            if self.tail < HEADER_BYTES {
                return Ok(None);
            }
            let header: Header = bytemuck::pod_read_unaligned(&self.inbox[..HEADER_BYTES]);
            check_tag(transfer.tag, header.tag)?;
            if header.bytes != transfer.bytes {
                return Err(violation("a message has the wrong length"));
            }
            (self.in_message, self.head) = (true, HEADER_BYTES);
        } else if buffered && cut(transfer, offset, offset + self.pending(), CHUNK_BYTES) == 0 {
            self.inbox.copy_within(self.head..self.tail, 0);
            (self.head, self.tail) = (0, self.tail - self.head);
            self.fill(wanted)?;
        }
        let (bytes, data) = if buffered {
            let bytes = cut(transfer, offset, writable.min(offset + self.pending()), CHUNK_BYTES);
            (bytes, Some(self.inbox[self.head..].as_ptr()))
        } else {
            let room = to_usize(CALL_BYTES.min(writable - offset));
            // SAFETY: the caller vouches for the message's place up to `writable`.
            (unsafe { self.read(transfer.at(offset), room)? } as u64, None)
        };
        let last = offset + bytes == transfer.bytes;
        self.held = (if buffered { to_usize(bytes) } else { 0 }, last);
        Ok((bytes > 0 || last).then_some(Arrival { bytes, data }))
    }

    fn next_tag(&mut self) -> Result<Option<Tag>> {
        self.fill(HEADER_BYTES)?;
        let header = self.inbox[..self.tail].get(..HEADER_BYTES);
        Ok(header.map(|header| bytemuck::pod_read_unaligned::<Header>(header).tag))
    }

    fn release(&mut self) {
        let (bytes, last) = std::mem::take(&mut self.held);
        self.head += bytes;
        if last {
            (self.in_message, self.head, self.tail, self.awaits_data) = (false, 0, 0, false);
        }
    }

    fn pending(&self) -> u64 {
        (self.tail - self.head) as u64
    }

    /// Reads into `inbox`, up to index `end`.
    fn fill(&mut self, end: usize) -> Result<()> {
        if self.stream.is_some() && self.inbox.len() < end {
            self.grow_inbox(end)?;
        }
        if let Some(room) = self.inbox.get_mut(self.tail..end) {
            let (to, bytes) = (room.as_mut_ptr(), room.len());
            // SAFETY: the range is part of `inbox`.
            self.tail += unsafe { self.read(to, bytes)? };
        }
        Ok(())
    }

    #[cold]
    fn grow_inbox(&mut self, bytes: usize) -> Result<()> {
        if self.inbox.capacity() < bytes {
            let mut headroom = Vec::<u8>::new();
            let reserved = (headroom.try_reserve_exact(HEADROOM_BYTES))
                .and_then(|()| self.inbox.try_reserve_exact(bytes - self.inbox.len()));
            drop(std::hint::black_box(headroom));
            reserved
                .map_err(|_| nix::Error::ENOMEM)
                .during("allocate a TCP connection's buffer")?;
        }
        self.inbox.resize(bytes, 0);
        Ok(())
    }

    /// # Safety
    ///
    /// `to` must be writable for `bytes`.
    unsafe fn read(&mut self, to: *mut u8, bytes: usize) -> Result<usize> {
        self.awaits_data = false;
        let Some(stream) = self.stream.as_ref().filter(|_| bytes > 0) else { return Ok(0) };
        // SAFETY: the caller vouches for the destination.
        let read = outcome(unsafe { libc::recv(stream.as_raw_fd(), to.cast(), bytes, 0) })?;
        if read == Some(0) {
            return Err(Error::Link("the peer closed the connection".into()));
        }
        self.awaits_data = read.is_none_or(|read| read < bytes);
        Ok(read.unwrap_or(0))
    }
}

/// The result of a socket call, or `None` if it should be tried again.
fn outcome(returned: isize) -> Result<Option<usize>> {
    match usize::try_from(returned).map_err(|_| std::io::Error::last_os_error()) {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        result => result.map(Some).during("use the TCP connection"),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::memory::Memory;

    /// A link and the other end of its socket. That is a local one, which delivers at once.
    fn ends() -> (Tcp, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let (mut link, ours) = (Tcp::new(0), OwnedFd::from(ours));
        let stream = Setup::Stream(Stream::adopt(mio::net::TcpStream::from_std(ours.into())));
        link.handle_setup(Peer::Rank(1), Lane::Pair, stream, &mut Outbox::new()).unwrap();
        (link, theirs)
    }

    fn with_transfer<T>(data: &mut [u8], act: impl FnOnce(&Transfer<'_>) -> T) -> T {
        let (tag, memory, bytes) = (&Tag::default(), &Memory::default(), data.len() as u64);
        act(&Transfer { tag, bytes, start: data.as_mut_ptr(), memory, is_reduced: true })
    }

    fn header(bytes: u64) -> [u8; HEADER_BYTES] {
        bytemuck::cast(Header { tag: Tag::default(), bytes })
    }

    #[test]
    fn a_message_may_come_in_pieces_of_any_length() {
        let message = Vec::from_iter(0..=u8::MAX);
        for piece in [1, 31, 33, 100] {
            let ((mut link, mut peer), mut seen) = (ends(), Vec::new());
            let connection = &mut link.connections[0];
            for bytes in [&header(256)[..], &message].concat().chunks(piece) {
                peer.write_all(bytes).unwrap();
                // SAFETY: a reduced transfer is not written.
                let arrival = with_transfer(&mut [0; 256], |it| unsafe {
                    connection.recv(it, seen.len() as u64, it.bytes).unwrap()
                });
                let Some(Arrival { bytes, data }) = arrival else { continue };
                // SAFETY: the link holds the chunk until it is released.
                seen.extend_from_slice(unsafe {
                    std::slice::from_raw_parts(data.unwrap(), to_usize(bytes))
                });
                connection.release();
            }
            assert_eq!(seen, message, "pieces of {piece}");
        }
    }

    #[test]
    fn a_header_may_leave_in_pieces() {
        let mut connection = Connection::default();
        let writes = [(10, 8), (21, 8), (4, 8), (5, 5), (31, 0), (1, 0), (40, 8)];
        let seen =
            writes.map(|(bytes, rest)| (connection.count(bytes, rest), connection.header_sent));
        let (first, second) = (&seen[..4], &seen[4..]);
        assert_eq!(first, [(None, 10), (None, 31), (Some(3), 32), (Some(5), 0)]);
        assert_eq!(second, [(None, 31), (Some(0), 0), (Some(8), 0)]);
    }

    #[test]
    fn a_message_of_another_length_is_refused() {
        for bytes in [7, 9] {
            let (mut link, mut peer) = ends();
            peer.write_all(&header(bytes)).unwrap();
            // SAFETY: a reduced transfer is not written.
            let got =
                with_transfer(&mut [0; 8], |it| unsafe { link.connections[0].recv(it, 0, 8) });
            assert!(got.unwrap_err().to_string().contains("the wrong length"));
        }
    }

    #[test]
    fn a_sender_whose_socket_is_full_sleeps_until_there_is_room() {
        let (mut link, _peer) = ends();
        with_transfer(&mut vec![0; 64 << 20], |it| {
            let mut offset = 0;
            // SAFETY: the whole message is readable.
            let mut send = |offset| unsafe { link.connections[0].send(it, offset, it.bytes) };
            while let Some(sent) = send(offset).unwrap() {
                offset += sent.bytes;
                assert!(offset < it.bytes, "the socket took everything");
            }
        });
        let mut fds = PollSet::new();
        link.watch(&mut fds);
        assert_eq!(Vec::from_iter(fds.iter().map(PollFd::events)), [PollFlags::POLLOUT]);
    }
}
