//! Runs a [`Control`] on real sockets, on a thread that sleeps until there is something to do.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Interest, Token};
use socket2::SockRef;

use super::connection::is_shortage;
use super::net::{accept, prepare_control, prepare_listener, prepare_stream};
use super::{
    Action, Address, Cause, Command, ConnectionId, Control, Doorbell, Event, Failure, Interfaces,
    Notice,
};
use crate::error::During;
use crate::fork::Private;
use crate::{JobId, Result, Stream};

/// Commands and listeners share a token, since looking at them costs little.
pub(super) const OTHER: Token = Token(usize::MAX);
/// How soon to accept again after running out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// How long the last words may take to leave.
const LEAVE_TIME: Duration = Duration::from_secs(2);

pub(super) struct Driver {
    control: Control,
    poll: mio::Poll,
    root: Address,
    interfaces: Interfaces,
    /// Attempts to reach rank 0, which take its addresses in turn.
    dials: usize,
    /// Rank 0's listener at the rendezvous address.
    meeting: Option<Private<TcpListener>>,
    listener: Option<Private<TcpListener>>,
    sockets: BTreeMap<ConnectionId, Socket>,
    inbox: mpsc::Receiver<Command>,
    outbox: mpsc::Sender<Notice>,
    bell: Doorbell,
    started: bool,
    /// Connections to hand over after the events, one of which may start their group.
    streams: Vec<(Option<JobId>, Notice)>,
}

struct Socket {
    stream: Stream,
    unsent: Vec<u8>,
    /// Dialled to the rendezvous address, and not yet read from.
    to_root: bool,
}

impl Driver {
    pub(super) fn new(
        control: Control,
        poll: mio::Poll,
        root: Address,
        interfaces: Interfaces,
        inbox: mpsc::Receiver<Command>,
        outbox: mpsc::Sender<Notice>,
        bell: Doorbell,
    ) -> Driver {
        Driver {
            control,
            poll,
            root,
            interfaces,
            dials: 0,
            meeting: None,
            listener: None,
            sockets: BTreeMap::new(),
            inbox,
            outbox,
            bell,
            started: false,
            streams: Vec::new(),
        }
    }

    /// On rank 0, listens for those that join: with `listener`, or else at the rendezvous address.
    pub(super) fn hold_meeting(&mut self, listener: Option<TcpListener>) -> Result<()> {
        let action = "start the control plane";
        let meeting = Private::adopt(match listener {
            Some(listener) => prepare_listener(listener).during("use the given listener")?,
            None => self.root.listen()?,
        });
        let ip = meeting.local_addr().during(action)?.ip();
        let loopback: IpAddr =
            if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
        self.listen(ip, loopback)?;
        self.watch(&meeting).during(action)?;
        self.meeting = Some(meeting);
        Ok(())
    }

    pub(super) fn run(mut self) {
        let origin = Instant::now();
        let mut events = mio::Events::with_capacity(64);
        let (mut leave_by, mut other) = (None, true);
        loop {
            let now = origin.elapsed();
            self.control.handle_time(now);
            for event in &events {
                other |= event.token() == OTHER;
                self.serve(event.token().0);
            }
            while let Ok(command) = self.inbox.try_recv() {
                if matches!(command, Command::Leave(_)) {
                    leave_by = Some(now + LEAVE_TIME);
                }
                self.control.handle_command(command);
            }
            let accepting = other && self.control.accepts();
            if accepting {
                other =
                    self.accept().map_err(|error| self.control.handle_accept_error(error)).is_err();
            }
            self.act();
            self.deliver();
            let sent = || self.sockets.values().all(|socket| socket.unsent.is_empty());
            if leave_by.is_some_and(|by| now >= by || sent()) {
                return;
            }
            let retry = (accepting && other).then(|| now + ACCEPT_RETRY);
            let until = [self.control.poll_timeout(), leave_by, retry].into_iter().flatten().min();
            match self.poll.poll(&mut events, until.map(|at| at.saturating_sub(origin.elapsed()))) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return tracing::error!("the control thread cannot wait: {error}");
                }
                _ => {}
            }
        }
    }

    fn watch(&self, listener: &TcpListener) -> io::Result<()> {
        self.poll.registry().register(
            &mut SourceFd(&listener.as_raw_fd()),
            OTHER,
            Interest::READABLE,
        )
    }

    fn listen(&mut self, default: IpAddr, root: IpAddr) -> Result<()> {
        let listener = Private::open(|| self.interfaces.listen(default))?;
        self.watch(&listener).during("listen for peers")?;
        self.control.set_addresses(listener.local_addr().during("listen for peers")?, root);
        self.listener = Some(listener);
        Ok(())
    }

    fn accept(&mut self) -> io::Result<()> {
        for rendezvous in [true, false] {
            while let Some(listener) = if rendezvous { &self.meeting } else { &self.listener } {
                let stream = match accept(listener) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    accepted => accepted?,
                };
                let id = self.control.handle_accept();
                let outcome = self.adopt(id, stream, false).and_then(|()| self.read(id));
                self.settle(id, outcome);
                self.act();
            }
        }
        Ok(())
    }

    fn adopt(&mut self, id: ConnectionId, mut stream: Stream, to_root: bool) -> io::Result<()> {
        prepare_control(&SockRef::from(&*stream))?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut *stream, Token(id), interest)?;
        self.sockets.insert(id, Socket { stream, unsent: Vec::new(), to_root });
        Ok(())
    }

    fn dial(&mut self, id: ConnectionId, to: Option<SocketAddr>) -> io::Result<()> {
        let addr = match to {
            Some(addr) => addr,
            None => {
                let all = self.root.resolve()?;
                self.dials += 1;
                all[(self.dials - 1) % all.len()]
            }
        };
        self.adopt(id, Private::open(|| TcpStream::connect(addr))?, to.is_none())
    }

    /// Ends a connection on which something failed.
    fn settle(&mut self, id: ConnectionId, outcome: io::Result<()>) {
        if let Err(mut error) = outcome {
            if self.sockets.remove(&id).is_some_and(|socket| socket.to_root) && !is_shortage(&error)
            {
                error = io::Error::new(error.kind(), format!("{}: {error}", self.root));
            }
            let ended = error.kind() == io::ErrorKind::UnexpectedEof;
            self.control.handle_close(id, (!ended).then_some(error));
        }
    }

    /// Reads first, so that a peer's last words are heard even if it can no longer be written to.
    fn serve(&mut self, id: ConnectionId) {
        let outcome = self.read(id).and_then(|()| self.write(id));
        self.settle(id, outcome);
    }

    fn read(&mut self, id: ConnectionId) -> io::Result<()> {
        let mut buffer = [0; 8192];
        while let (Some(socket), limit @ 1..) =
            (self.sockets.get_mut(&id), self.control.read_limit(id))
        {
            let room = limit.min(buffer.len());
            let bytes = match socket.stream.read(&mut buffer[..room]) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                read => read?,
            };
            if socket.to_root {
                let (own, root) = (socket.stream.local_addr()?, socket.stream.peer_addr()?);
                // Dialling a free port of this host often enough can connect a socket to itself.
                if own == root {
                    SockRef::from(&*socket.stream).set_linger(Some(Duration::ZERO))?;
                    return Err(io::ErrorKind::ConnectionRefused.into());
                }
                socket.to_root = false;
                self.listener = None;
                if let Err(error) = self.listen(self.root.widen(own.ip()), root.ip()) {
                    let failure = Failure::at_startup(Cause::Startup(error.to_string()));
                    self.control.handle_command(Command::Fail(failure));
                }
            }
            self.control.handle_bytes(id, &buffer[..bytes]);
        }
        Ok(())
    }

    fn write(&mut self, id: ConnectionId) -> io::Result<()> {
        let Some(Socket { stream, unsent, .. }) = self.sockets.get_mut(&id) else { return Ok(()) };
        while !unsent.is_empty() {
            match stream.write(unsent) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                written => drop(unsent.drain(..written?)),
            }
        }
        Ok(())
    }

    fn act(&mut self) {
        while let Some(action) = self.control.poll_action() {
            match action {
                Action::Dial(id, to) => {
                    let outcome = self.dial(id, to);
                    self.settle(id, outcome);
                }
                Action::Write(id, bytes) => {
                    if let Some(socket) = self.sockets.get_mut(&id) {
                        socket.unsent.extend(bytes);
                    }
                    if let Err(error) = self.write(id) {
                        let _ = self.read(id);
                        self.settle(id, Err(error));
                    }
                }
                Action::Close(id) => drop(self.sockets.remove(&id)),
                Action::HandOver(id, peer, lane) => {
                    let Some(Socket { mut stream, .. }) = self.sockets.remove(&id) else {
                        continue;
                    };
                    // If either fails because the socket is broken, the link will say so.
                    let _ = self.poll.registry().deregister(&mut *stream);
                    let _ = prepare_stream(&SockRef::from(&*stream));
                    self.streams.push((self.control.job, Notice::Stream(peer, lane, stream)));
                }
                Action::EndRendezvous => self.meeting = None,
            }
        }
    }

    fn deliver(&mut self) {
        while let Some(event) = self.control.poll_event() {
            if matches!(event, Event::Shrunk(_)) {
                self.streams.retain(|(job, _)| *job == self.control.job);
            }
            self.started = true;
            self.notify(Notice::Event(event));
        }
        if self.started {
            std::mem::take(&mut self.streams).into_iter().for_each(|(_, it)| self.notify(it));
        }
    }

    fn notify(&self, notice: Notice) {
        let _ = self.outbox.send(notice);
        self.bell.ring();
    }
}
