//! One socket between a child and its parent. Nothing here blocks.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use socket2::SockRef;

use super::message::{Intro, Message};
use crate::control::net::{OUTAGE_TIME, prepare_control, prepare_stream, write_available};
use crate::control::{Key, Received, Refusal, Session, frame};
use crate::fork::Private;
use crate::limits::WIRE_VERSION;
use crate::limits::control::FRAME_BYTES;
use crate::transport::Transports;
use crate::{Peer, Stream};

const CLOSED: &str = "it has closed the connection";

pub(super) struct Socket {
    stream: Stream,
    session: Session,
    /// Bytes that the socket has yet to take.
    unsent: Vec<u8>,
    key: Key,
    /// A dialler's intro, until it has been sent.
    intro: Option<Intro>,
}

impl Socket {
    pub(super) fn dial(addr: SocketAddr, key: &Key, intro: Intro) -> io::Result<Socket> {
        Socket::new(Private::open(|| mio::net::TcpStream::connect(addr))?, key.clone(), Some(intro))
    }

    /// A socket with no `intro` has been accepted.
    pub(super) fn new(stream: Stream, key: Key, intro: Option<Intro>) -> io::Result<Socket> {
        prepare_control(&SockRef::from(&*stream), Some(OUTAGE_TIME))?;
        let mut nonce = [0; 16];
        getrandom::fill(&mut nonce)?;
        let mut session = Session::new(intro.is_some(), WIRE_VERSION, nonce);
        Ok(Socket { stream, unsent: session.take_output(), session, key, intro })
    }

    pub(super) fn admit(&mut self) {
        self.session.admit(&self.key);
        let _ = self.write();
    }

    /// The socket must be open. A failure to write shows in the next `poll`.
    pub(super) fn send(&mut self, message: &Message) {
        self.unsent.extend(frame(message));
        let _ = self.write();
    }

    /// Sends the steps that the transports have taken in making their connection to `peer`.
    pub(super) fn send_handshakes(&mut self, transports: &mut Transports, peer: Peer) {
        for bytes in transports.take_handshakes(peer) {
            self.send(&Message::Handshake(bytes));
        }
    }

    /// Writes as much as the socket takes. A failure shows again in the next `poll`.
    fn write(&mut self) -> io::Result<()> {
        self.unsent.extend(self.session.take_output());
        write_available(&mut self.stream, &mut self.unsent)
    }

    /// The next thing that has arrived whole, or else how the socket has ended.
    pub(super) fn poll(&mut self) -> io::Result<Option<Received<Intro, Message>>> {
        let mut buffer = [0; 4096];
        loop {
            match self.session.poll(&self.key, FRAME_BYTES) {
                Ok(Some(Received::Greeting)) => {
                    self.intro.take().iter().for_each(|it| self.session.introduce(&self.key, it));
                }
                Ok(None) => {}
                Ok(Some(Received::Unproven(_))) => return Err(self.refuse(Refusal::Secret)),
                Err(refusal) => return Err(self.refuse(refusal)),
                Ok(received) => return Ok(received),
            }
            // Read even if writing fails, so that the peer's last messages are not lost.
            let written = self.write();
            let room = self.session.read_limit().min(buffer.len());
            match self.stream.read(&mut buffer[..room]) {
                Ok(0) => return written.and(Err(io::Error::new(ErrorKind::UnexpectedEof, CLOSED))),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return written.map(|()| None);
                }
                read => self.session.handle_bytes(&buffer[..read?]),
            }
        }
    }

    /// Sends the end of the handshake, which tells the peer why it is refused.
    fn refuse(&mut self, refusal: Refusal) -> io::Error {
        let _ = self.write();
        io::Error::new(ErrorKind::InvalidData, refusal)
    }

    /// Lets the `tree` target in `fuzz/` queue any frame once the handshake is over.
    #[cfg(fuzzing)]
    pub(super) fn inject(&mut self, body: &[u8]) {
        if let (true, Ok(length)) = (self.is_open(), u32::try_from(body.len())) {
            self.unsent.extend(length.to_le_bytes().iter().chain(body));
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.session.is_open()
    }

    pub(super) fn is_greeted(&self) -> bool {
        self.session.is_greeted()
    }

    /// Whether it has unsent bytes. Room for them does not make [`Socket::fd`] readable.
    pub(super) fn has_output(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    pub(super) fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.stream.peer_addr()
    }

    /// Gives the socket up to the TCP link.
    pub(super) fn into_stream(self) -> Stream {
        // Should this fail, the link will find the socket broken and say so.
        let _ = prepare_stream(&SockRef::from(&*self.stream));
        self.stream
    }
}
