//! One connection's sockets, and the message that is on its way in each direction.
//!
//! A message is a header of 32 bytes on socket 0, and then its bytes in [stripes](super::stripes):
//!
//! ```text
//! header   0: tag   24: length (56 bits)   31: a bit for each socket that carries stripes, but for socket 0
//! ```

use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd};

use bytemuck::{Pod, Zeroable};
use nix::poll::{PollFd, PollFlags, poll};

use super::stripes::Stripes;
use crate::error::{During, violation};
use crate::limits::{EAGER_BYTES, MAX_SOCKETS, to_usize};
use crate::transport::interface::PollSet;
use crate::transport::message::{Arrival, Sent, Transfer, check_tag, cut};
use crate::{Error, Result, Stream, Tag};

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
    bytes_and_sockets: u64,
}

impl Header {
    /// No address space holds a message with a longer length.
    const LENGTH_BITS: u32 = 56;

    fn new(transfer: &Transfer<'_>, stripes: Stripes) -> Header {
        let sockets = u64::from(stripes.further_sockets()) << Header::LENGTH_BITS;
        Header { tag: *transfer.tag, bytes_and_sockets: transfer.bytes | sockets }
    }
}

#[derive(Default)]
pub(super) struct Connection {
    /// Only socket 0 is sure to come. Any other is used for the messages that start after it has.
    sockets: [Option<Stream>; MAX_SOCKETS],
    /// A bit for each whose dialler has yet to confirm it.
    unconfirmed: u8,
    may_stripe: bool,
    outgoing: Stripes,
    /// How much of the outgoing message's header is written.
    header_sent: usize,
    /// The incoming message's header has been checked.
    in_message: bool,
    incoming: Stripes,
    /// `inbox[head..tail]` is what has been read of the incoming message and not yet released.
    /// It is as long as the longest read asked for, so its memory does not depend on what arrives.
    inbox: Vec<u8>,
    head: usize,
    tail: usize,
    /// The chunk that the caller holds: how much of `inbox` it takes, and whether it is the last.
    held: (usize, bool),
    /// The sockets on which the last attempts would have blocked.
    awaits_data: Option<usize>,
    awaits_room: Option<usize>,
}

impl Connection {
    pub(super) fn new(may_stripe: bool) -> Connection {
        Connection { may_stripe, ..Connection::default() }
    }

    /// A dialler gets its socket last, and may give a further one up before that. So it confirms such a socket
    /// with one byte, and only then does the acceptor send on it.
    pub(super) fn add_socket(
        &mut self,
        socket: u8,
        stream: Stream,
        has_dialled: bool,
    ) -> Result<()> {
        let place =
            self.sockets.get_mut(usize::from(socket)).filter(|_| socket == 0 || self.may_stripe);
        let place @ None = place.ok_or_else(|| violation("too many sockets"))? else {
            return Ok(());
        };
        if socket > 0 && !has_dialled {
            self.unconfirmed |= 1 << socket;
        }
        let is_usable = socket == 0 || !has_dialled || (&*stream).write(&[0]).is_ok();
        *place = is_usable.then_some(stream);
        Ok(())
    }

    /// Whether a socket has come, and carries nothing but messages from here on.
    fn poll_confirmed(&mut self, socket: usize) -> Result<bool> {
        let Some(stream) = &self.sockets[socket] else { return Ok(false) };
        if self.unconfirmed >> socket & 1 == 1 {
            // SAFETY: the kernel writes at most one byte.
            match outcome(unsafe {
                libc::recv(stream.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1, 0)
            })? {
                None => return Ok(false),
                Some(0) => return Err(closed()),
                Some(_) => self.unconfirmed ^= 1 << socket,
            }
        }
        Ok(true)
    }

    pub(super) fn is_connected(&self) -> bool {
        self.sockets[0].is_some()
    }

    pub(super) fn forget_waits(&mut self) {
        self.awaits_data = None;
        self.awaits_room = None;
    }

    pub(super) fn watch<'a>(&'a self, fds: &mut PollSet<'a>) {
        let waits = [(self.awaits_data, PollFlags::POLLIN), (self.awaits_room, PollFlags::POLLOUT)];
        for (socket, events) in waits {
            let stream = socket.and_then(|socket| self.sockets[socket].as_ref());
            fds.extend(stream.map(|stream| PollFd::new(stream.as_fd(), events)));
        }
    }

    /// Counts the bytes that the peer's host has yet to acknowledge, unless the connection is broken. They
    /// would be lost if a socket were closed with unread input, which resets it.
    pub(super) fn poll_unacknowledged(&self) -> Option<u64> {
        let count = |stream: &Stream| {
            // Errors and hang-ups are reported whatever is asked for.
            let is_broken =
                poll(&mut [PollFd::new(stream.as_fd(), PollFlags::empty())], 0u8) == Ok(1);
            let mut bytes: libc::c_int = 0;
            // SAFETY: this request writes one `int`.
            unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
            (!is_broken).then_some(u64::from(bytes.unsigned_abs()))
        };
        let used =
            self.sockets.iter().enumerate().filter(|(at, _)| self.unconfirmed >> at & 1 == 0);
        used.filter_map(|(_, stream)| stream.as_ref()).map(count).sum()
    }

    /// # Safety
    ///
    /// As for [`crate::transport::Transport::send`].
    pub(super) unsafe fn send(
        &mut self,
        transfer: &Transfer<'_>,
        offset: u64,
        ready: u64,
    ) -> Result<Option<Sent>> {
        if offset == 0 && self.header_sent == 0 {
            let may_split = self.may_stripe && Stripes::may_split(transfer.bytes);
            let usable = (1..MAX_SOCKETS)
                .filter(|it| may_split && self.poll_confirmed(*it).unwrap_or(false));
            let further = usable.fold(0, |bits, socket| bits | 1 << (socket - 1));
            self.outgoing = Stripes::new(transfer.bytes, further);
        }
        let (socket, stripe_end) = self.outgoing.at(offset);
        let Some(stream) = &self.sockets[socket] else { return Ok(None) };
        let header = Header::new(transfer, self.outgoing);
        let header = &bytemuck::bytes_of(&header)[self.header_sent..];
        let bytes = to_usize(CALL_BYTES.min(ready.min(stripe_end) - offset));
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
        self.awaits_room = written.is_none_or(|it| it < header.len() + bytes).then_some(socket);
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
    pub(super) unsafe fn recv(
        &mut self,
        transfer: &Transfer<'_>,
        offset: u64,
        writable: u64,
    ) -> Result<Option<Arrival>> {
        let buffered = !transfer.is_placed() || transfer.bytes <= EAGER_BYTES;
        let wanted = if buffered { to_usize(CHUNK_BYTES.min(transfer.bytes - offset)) } else { 0 };
        let has_read_on =
            !(self.in_message || self.may_stripe && Stripes::may_split(transfer.bytes));
        if !self.in_message {
            // Only the header says how much of a long message follows it on the same socket.
            self.fill(HEADER_BYTES + if has_read_on { wanted } else { 0 }, 0)?;
            if self.tail < HEADER_BYTES {
                return Ok(None);
            }
            let header: Header = bytemuck::pod_read_unaligned(&self.inbox[..HEADER_BYTES]);
            check_tag(transfer.tag, header.tag)?;
            let [.., further] = header.bytes_and_sockets.to_le_bytes();
            self.incoming = Stripes::new(transfer.bytes, if self.may_stripe { further } else { 0 });
            if header.bytes_and_sockets != Header::new(transfer, self.incoming).bytes_and_sockets {
                return Err(violation("a message has the wrong length"));
            }
            (self.in_message, self.head) = (true, HEADER_BYTES);
        }
        let next = offset + self.pending();
        let (socket, stripe_end) = self.incoming.at(next);
        if buffered && !has_read_on && cut(transfer, offset, next, CHUNK_BYTES) == 0 {
            self.inbox.copy_within(self.head..self.tail, 0);
            (self.head, self.tail) = (0, self.tail - self.head);
            self.fill(wanted.min(to_usize(stripe_end - offset)), socket)?;
        }
        let (bytes, data) = if buffered {
            let bytes = cut(transfer, offset, writable.min(offset + self.pending()), CHUNK_BYTES);
            (bytes, Some(self.inbox[self.head..].as_ptr()))
        } else {
            let room = to_usize(CALL_BYTES.min(writable.min(stripe_end) - offset));
            // SAFETY: the caller vouches for the message's place up to `writable`.
            (unsafe { self.read(socket, transfer.at(offset), room)? } as u64, None)
        };
        let last = offset + bytes == transfer.bytes;
        self.held = (if buffered { to_usize(bytes) } else { 0 }, last);
        Ok((bytes > 0 || last).then_some(Arrival { bytes, data }))
    }

    pub(super) fn next_tag(&mut self) -> Result<Option<Tag>> {
        self.fill(HEADER_BYTES, 0)?;
        let header = self.inbox[..self.tail].get(..HEADER_BYTES);
        Ok(header.map(|header| bytemuck::pod_read_unaligned::<Header>(header).tag))
    }

    pub(super) fn release(&mut self) {
        let (bytes, last) = std::mem::take(&mut self.held);
        self.head += bytes;
        if last {
            (self.in_message, self.head, self.tail, self.awaits_data) = (false, 0, 0, None);
        }
    }

    fn pending(&self) -> u64 {
        (self.tail - self.head) as u64
    }

    /// Reads into `inbox`, up to index `end`.
    fn fill(&mut self, end: usize, socket: usize) -> Result<()> {
        if self.is_connected() && self.inbox.len() < end {
            self.grow_inbox(end)?;
        }
        if let Some(room) = self.inbox.get_mut(self.tail..end) {
            let (to, bytes) = (room.as_mut_ptr(), room.len());
            // SAFETY: the range is part of `inbox`.
            self.tail += unsafe { self.read(socket, to, bytes)? };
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
    unsafe fn read(&mut self, socket: usize, to: *mut u8, bytes: usize) -> Result<usize> {
        if !self.poll_confirmed(socket)? {
            self.awaits_data = Some(socket);
            return Ok(0);
        }
        self.awaits_data = None;
        let Some(stream) = self.sockets[socket].as_ref().filter(|_| bytes > 0) else {
            return Ok(0);
        };
        // SAFETY: the caller vouches for the destination.
        let read = outcome(unsafe { libc::recv(stream.as_raw_fd(), to.cast(), bytes, 0) })?;
        if read == Some(0) {
            return Err(closed());
        }
        self.awaits_data = read.is_none_or(|read| read < bytes).then_some(socket);
        Ok(read.unwrap_or(0))
    }
}

fn closed() -> Error {
    Error::Link("the peer closed the connection".into())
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
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::memory::Memory;

    /// Two ends of a local socket, which delivers at once.
    fn pair() -> [Stream; 2] {
        <[_; 2]>::from(UnixStream::pair().unwrap()).map(|end| {
            end.set_nonblocking(true).unwrap();
            Stream::adopt(mio::net::TcpStream::from_std(OwnedFd::from(end).into()))
        })
    }

    /// A connection, and the other end of its socket.
    fn ends() -> (Connection, Stream) {
        let (mut connection, [ours, theirs]) = (Connection::new(false), pair());
        connection.add_socket(0, ours, true).unwrap();
        (connection, theirs)
    }

    fn with_transfer<T>(data: &mut [u8], act: impl FnOnce(&Transfer<'_>) -> T) -> T {
        let (tag, memory, bytes) = (&Tag::default(), &Memory::default(), data.len() as u64);
        act(&Transfer { tag, bytes, start: data.as_mut_ptr(), memory, is_reduced: true })
    }

    fn header(bytes: u64) -> [u8; HEADER_BYTES] {
        bytemuck::cast(Header { tag: Tag::default(), bytes_and_sockets: bytes })
    }

    #[test]
    fn a_message_may_come_in_pieces_of_any_length() {
        let message = Vec::from_iter(0..=u8::MAX);
        for piece in [1, 31, 33, 100] {
            let ((mut link, mut peer), mut seen) = (ends(), Vec::new());
            let connection = &mut link;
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
        for bytes in [7, 9, 8 | 1 << 56] {
            let (mut link, mut peer) = ends();
            peer.write_all(&header(bytes)).unwrap();
            // SAFETY: a reduced transfer is not written.
            let got = with_transfer(&mut [0; 8], |it| unsafe { link.recv(it, 0, 8) });
            assert!(got.unwrap_err().to_string().contains("the wrong length"));
        }
    }

    #[test]
    fn a_sender_whose_socket_is_full_sleeps_until_there_is_room() {
        let (mut link, _peer) = ends();
        with_transfer(&mut vec![0; 64 << 20], |it| {
            let mut offset = 0;
            // SAFETY: the whole message is readable.
            let mut send = |offset| unsafe { link.send(it, offset, it.bytes) };
            while let Some(sent) = send(offset).unwrap() {
                offset += sent.bytes;
                assert!(offset < it.bytes, "the socket took everything");
            }
        });
        let mut fds = PollSet::new();
        link.watch(&mut fds);
        assert_eq!(Vec::from_iter(fds.iter().map(PollFd::events)), [PollFlags::POLLOUT]);
    }

    #[test]
    fn a_socket_that_its_dialler_has_given_up_is_left_out() {
        let (mut link, [first, _kept], [second, abandoned]) =
            (Connection::new(true), pair(), pair());
        link.add_socket(0, first, false).unwrap();
        link.add_socket(1, second, false).unwrap();
        drop(abandoned);
        // SAFETY: the whole message is readable.
        with_transfer(&mut vec![0; 1 << 20], |it| unsafe { link.send(it, 0, it.bytes) }).unwrap();
        assert_eq!(link.outgoing.further_sockets(), 0);
    }

    #[test]
    fn long_messages_take_all_sockets_that_their_sender_has() {
        for seed in 0..60 {
            let mut random = fastrand::Rng::with_seed(seed);
            let [mut sender, mut receiver] = [true; 2].map(Connection::new);
            for socket in [0, random.u8(1..4), random.u8(4..8)] {
                let [ours, theirs] = pair();
                sender.add_socket(socket, ours, seed % 2 == 0).unwrap();
                receiver.add_socket(socket, theirs, seed % 2 == 1).unwrap();
                let bytes =
                    random.usize(1..[100, 70_000, 900_000][usize::try_from(seed % 3).unwrap()]);
                let mut message =
                    Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(bytes));
                let (mut got, is_reduced) = (vec![0; bytes], random.bool());
                let (mut sent, mut received, bytes) = (0, 0, bytes as u64);
                while received < bytes {
                    let ready = bytes.min(sent + random.u64(1..200_000));
                    // SAFETY: both vectors are as long as the message, and a chunk is read while it is held.
                    unsafe {
                        if sent < bytes {
                            let taken =
                                with_transfer(&mut message, |it| sender.send(it, sent, ready));
                            sent += taken.unwrap().map_or(0, |it| it.bytes);
                        }
                        let arrival = with_transfer(&mut got, |it| {
                            receiver.recv(&Transfer { is_reduced, ..*it }, received, bytes)
                        });
                        let Some(Arrival { bytes, data }) = arrival.unwrap() else { continue };
                        let place = got.as_mut_ptr().add(to_usize(received));
                        data.inspect(|data| place.copy_from(*data, to_usize(bytes)));
                        received += bytes;
                    }
                    receiver.release();
                }
                assert!(got == message, "seed {seed}");
                let further = sender.sockets.iter().flatten().count() - 1;
                let used = receiver.incoming.further_sockets().count_ones() as usize;
                assert_eq!(
                    used,
                    if Stripes::may_split(bytes) { further } else { 0 },
                    "seed {seed}"
                );
            }
        }
    }
}
