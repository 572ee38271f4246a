//! One socket between a child and its parent. Nothing here blocks.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use socket2::SockRef;

use super::message::{Intro, Message};
use crate::control::{Key, Received, Refusal, Session, frame, prepare_control, prepare_stream};
use crate::fork::Private;
use crate::limits::WIRE_VERSION;
use crate::limits::control::FRAME_BYTES;
use crate::transport::Transports;
use crate::{Peer, Stream};

pub(super) struct Line {
    stream: Stream,
    pub(super) session: Session,
    key: Key,
    /// What a dialler has yet to say.
    intro: Option<Intro>,
}

pub(super) enum Heard {
    /// The acceptor may now `admit` the dialler.
    Intro(Intro),
    /// The dialler has been admitted.
    Admitted,
    Message(Message),
}

impl Line {
    pub(super) fn dial(addr: SocketAddr, key: &Key, intro: Intro) -> io::Result<Line> {
        Line::new(Private::open(|| mio::net::TcpStream::connect(addr))?, key, Some(intro))
    }

    /// A line with no `intro` has been accepted.
    pub(super) fn new(stream: Stream, key: &Key, intro: Option<Intro>) -> io::Result<Line> {
        prepare_control(&SockRef::from(&*stream))?;
        let mut nonce = [0; 16];
        getrandom::fill(&mut nonce)?;
        let session = Session::new(intro.is_some(), WIRE_VERSION, nonce);
        Ok(Line { stream, session, key: key.clone(), intro })
    }

    pub(super) fn admit(&mut self) {
        self.session.admit(&self.key);
        self.flush();
    }

    /// The line must be open. A failure to write shows in the next `poll`.
    pub(super) fn send(&mut self, message: &Message) {
        self.session.output.extend(frame(message));
        self.flush();
    }

    /// Sends the steps that the transports have taken in making their connection to `peer`.
    pub(super) fn send_handshakes(&mut self, transports: &mut Transports, peer: Peer) {
        for bytes in transports.take_handshakes(peer) {
            self.send(&Message::Handshake(bytes));
        }
    }

    fn flush(&mut self) {
        let _ = self.write();
    }

    fn write(&mut self) -> io::Result<()> {
        while !self.session.output.is_empty() {
            match self.stream.write(&self.session.output) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                written => drop(self.session.output.drain(..written?)),
            }
        }
        Ok(())
    }

    /// The next thing that has arrived whole, or else how the line has ended.
    pub(super) fn poll(&mut self) -> io::Result<Option<Heard>> {
        let mut buffer = [0; 4096];
        loop {
            match self.session.poll(&self.key, FRAME_BYTES) {
                Ok(Some(Received::Intro(intro))) => return Ok(Some(Heard::Intro(intro))),
                Ok(Some(Received::Unproven(_))) => {
                    self.flush();
                    return Err(io::Error::new(io::ErrorKind::InvalidData, Refusal::Secret));
                }
                Ok(Some(Received::Admitted)) => return Ok(Some(Heard::Admitted)),
                Ok(Some(Received::Message(message))) => return Ok(Some(Heard::Message(message))),
                Ok(Some(Received::Greeting)) => {
                    self.intro.take().iter().for_each(|it| self.session.introduce(&self.key, it));
                }
                Ok(None) => {}
                Err(refusal) => {
                    self.flush();
                    return Err(io::Error::new(io::ErrorKind::InvalidData, refusal));
                }
            }
            // A peer's last words are heard even if it can no longer be written to.
            let written = self.write();
            let room = self.session.read_limit().min(buffer.len());
            match self.stream.read(&mut buffer[..room]) {
                Ok(0) => {
                    written?;
                    return Err(io::Error::new(
                        io::ErrorKind::UnexpectedEof,
                        "it has closed the connection",
                    ));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    return written.map(|()| None);
                }
                read => self.session.handle_bytes(&buffer[..read?]),
            }
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.session.is_open()
    }

    pub(super) fn is_greeted(&self) -> bool {
        self.session.is_greeted()
    }

    /// Whether it waits for something that does not make [`Line::fd`] readable.
    pub(super) fn has_output(&self) -> bool {
        !self.session.output.is_empty()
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
