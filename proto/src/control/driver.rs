//! Runs a [`Control`] on real sockets, on a thread that sleeps until there is something to do.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use litemap::LiteMap;
use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Token};
use socket2::SockRef;

use super::bell::Doorbell;
use super::dial::is_shortage;
use super::failure::{Cause, Failure};
use super::interface::{Action, Command, ConnectionId, Event, Handle, Identity, Target};
use super::net::{
    Address, Interfaces, RootListener, Scopes, accept, listen, loopback, prepare_control,
    prepare_listener, prepare_stream, write_available,
};
use super::plane::Control;
use crate::error::During;
use crate::fork::Private;
use crate::{Error, Lane, Result, Stream};

/// Requests and listeners share a token, since looking at them costs little.
pub(super) const OTHER: Token = Token(usize::MAX);
/// How soon to accept again after running out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// How long a thread that is told to stop keeps writing its unsent messages.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// Where a job meets.
pub struct Meeting {
    /// Where rank 0 listens.
    pub root: Address,
    /// Where this rank may listen for its peers.
    pub interfaces: Interfaces,
    /// Rank 0's listener, if it has one already.
    pub listener: Option<std::net::TcpListener>,
    /// Set on a rank 0 that knows of another at `root`, with the error that it is to end with.
    pub conflict: Option<String>,
    /// Whatever advertises `root` to the other ranks, such as a beacon. It is dropped before any of
    /// them learns how the start-up ended.
    pub guide: Option<Box<dyn Send>>,
}

impl Meeting {
    /// The address that a rank prefers among those of named interfaces, given its default one.
    fn preferred_ip(&self, listening: IpAddr) -> IpAddr {
        if !listening.is_unspecified() || self.interfaces.names.is_any() {
            return listening;
        }
        let known_as = self.root.resolve().unwrap_or_default().into_iter().map(|addr| addr.ip());
        let mut outward = known_as.filter(|ip| !ip.is_loopback());
        outward.next().unwrap_or(Ipv4Addr::UNSPECIFIED.into())
    }
}

/// What the thread tells a rank.
#[derive(Debug)]
pub enum Notice {
    /// An event of the control plane.
    Event(Event),
    /// A socket for the TCP link to this peer on this lane, with its number.
    Stream(u32, Lane, u8, Stream),
}

/// Is told of the notices that a rank must act on even between its calls.
pub struct Observer {
    /// Whether a notice is one of those.
    pub wants: fn(&Notice) -> bool,
    /// Runs on the control thread once such a notice has been queued, and so must not block.
    pub wake: Box<dyn Fn() + Send>,
}

/// Where a group's notices go.
pub(super) struct Subscriber {
    pub(super) outbox: mpsc::Sender<Notice>,
    pub(super) bell: Doorbell,
    pub(super) observer: Option<Observer>,
}

/// What ranks ask of the thread.
pub(super) enum Request {
    /// Send a group's notices here.
    Subscribe(Handle, Subscriber),
    Observe(Handle, Observer),
    Command(Handle, Command),
    Stop,
}

pub(super) struct Driver {
    control: Control,
    /// When the control plane's clock was zero.
    origin: Instant,
    poll: mio::Poll,
    /// Its listener and its conflict have been taken.
    meeting: Meeting,
    /// Attempts to reach rank 0, which take its addresses in turn.
    root_dials: usize,
    /// On a rank 0 that has found the rendezvous address on none of its interfaces, where it leads.
    elsewhere: Vec<SocketAddr>,
    scopes: Scopes,
    outage_time: Duration,
    /// Rank 0's listener at the rendezvous address.
    rendezvous_listener: Option<Private<TcpListener>>,
    /// For peers, on each interface.
    listeners: Vec<Private<TcpListener>>,
    sockets: HashMap<ConnectionId, Socket>,
    subscribers: LiteMap<Handle, Subscriber>,
}

struct Socket {
    stream: Stream,
    unsent: Vec<u8>,
    is_connected: bool,
    /// Dialled to the rendezvous address, and not yet read from.
    to_root: bool,
    /// Closing it sends a reset.
    is_abortive: bool,
}

impl Driver {
    /// On rank 0, this listens for the others.
    pub(super) fn new(identity: Identity, mut meeting: Meeting, poll: mio::Poll) -> Result<Driver> {
        let action = "start the control plane";
        let mut conflict = meeting.conflict.take();
        let mut elsewhere = Vec::new();
        let listener = match meeting.listener.take() {
            Some(listener) => Some(prepare_listener(listener).during("use the given listener")?),
            None if identity.rank != 0 || conflict.is_some() => None,
            None => match meeting.root.listen() {
                Err(error) if may_be_another_root(&error) => {
                    conflict = Some(error.to_string());
                    None
                }
                outcome => {
                    let RootListener { socket, elsewhere: found } = outcome?;
                    elsewhere = found;
                    Some(socket)
                }
            },
        };
        getrandom::u64().during(action)?;
        let random = || {
            let mut bytes = [0; 16];
            getrandom::fill(&mut bytes).expect("it never fails once it has worked");
            bytes
        };
        let mut driver = Driver {
            outage_time: identity.outage_time,
            control: Control::new(identity, Box::new(random), conflict),
            origin: Instant::now(),
            poll,
            meeting,
            root_dials: 0,
            elsewhere,
            scopes: Scopes::default(),
            rendezvous_listener: None,
            listeners: Vec::new(),
            sockets: HashMap::new(),
            subscribers: LiteMap::new(),
        };
        if let Some(mut listener) = listener.map(TcpListener::from_std).map(Private::adopt) {
            let own = listener.local_addr().during(action)?;
            driver.listen(own, driver.meeting.preferred_ip(own.ip()), loopback())?;
            let registry = driver.poll.registry();
            registry.register(&mut *listener, OTHER, Interest::READABLE).during(action)?;
            driver.rendezvous_listener = Some(listener);
        }
        if !driver.elsewhere.is_empty() {
            let root = &driver.meeting.root;
            tracing::warn!(
                "{root} is not rank 0's own address, so it must be forwarded to its host"
            );
            driver.control.look_for_rival();
        }
        Ok(driver)
    }

    pub(super) fn run(mut self, requests: &parking_lot::Mutex<Vec<Request>>) {
        let origin = self.origin;
        let mut events = mio::Events::with_capacity(64);
        let (mut stop_by, mut must_accept) = (None, true);
        loop {
            let now = origin.elapsed();
            self.control.handle_time(now);
            for event in &events {
                must_accept |= event.token() == OTHER;
                self.serve(event.token().0);
            }
            let requests = std::mem::take(&mut *requests.lock());
            for request in requests {
                match request {
                    Request::Subscribe(handle, to) => drop(self.subscribers.insert(handle, to)),
                    Request::Observe(handle, observer) => {
                        self.subscribers
                            .entry(handle)
                            .and_modify(|it| it.observer = Some(observer));
                    }
                    Request::Command(handle, command) => {
                        if matches!(command, Command::Leave(_)) {
                            self.subscribers.remove(&handle);
                        }
                        self.control.handle_command(handle, command);
                    }
                    Request::Stop => stop_by = Some(now + FLUSH_TIME),
                }
            }
            // Carry out the queued dials and closes before accepting, so that if descriptors are
            // short, new connections do not take those that the dials need.
            self.act();
            let mut retry = None;
            if must_accept {
                match self.accept() {
                    Ok(is_drained) => must_accept = !is_drained,
                    Err(error) => {
                        self.control.handle_accept_error(error);
                        retry = Some(now + ACCEPT_RETRY);
                    }
                }
            }
            self.act();
            self.deliver();
            let sent = || self.sockets.values().all(|it| it.unsent.is_empty() || !it.is_connected);
            if stop_by.is_some_and(|by| now >= by || sent()) {
                return;
            }
            let until = [self.control.poll_timeout(), stop_by, retry].into_iter().flatten().min();
            match self.poll.poll(&mut events, until.map(|at| at.saturating_sub(origin.elapsed()))) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return tracing::error!("the control thread cannot wait: {error}");
                }
                _ => {}
            }
        }
    }

    fn listen(&mut self, default: SocketAddr, like: IpAddr, root: IpAddr) -> Result<()> {
        let action = "listen for peers";
        let open = || self.meeting.interfaces.listen_like(default, like).map(TcpListener::from_std);
        let first = Private::open(open)?;
        let addr = first.local_addr().during(action)?;
        let (mut further_ips, mut listeners) = (Vec::new(), vec![first]);
        for ip in self.meeting.interfaces.further_ips(addr.ip()).during(action)? {
            match Private::open(|| listen((ip, addr.port()).into()).map(TcpListener::from_std)) {
                Ok(listener) => {
                    further_ips.push(ip);
                    listeners.push(listener);
                }
                Err(error) => tracing::debug!("going on without {ip}: {error}"),
            }
        }
        for listener in &mut listeners {
            self.poll
                .registry()
                .register(&mut **listener, OTHER, Interest::READABLE)
                .during(action)?;
        }
        self.scopes.set_listener(addr);
        self.control.set_addresses(addr, further_ips, root);
        self.listeners = listeners;
        Ok(())
    }

    /// Accepts as many connections as the control plane takes, and says whether that was all of them.
    fn accept(&mut self) -> io::Result<bool> {
        for nth in 0..=self.listeners.len() {
            while let Some(listener) = match nth.checked_sub(1) {
                None => self.rendezvous_listener.as_ref(),
                Some(interface) => self.listeners.get(interface),
            } {
                if !self.control.accepts() {
                    return Ok(false);
                }
                let stream = match accept(listener) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    accepted => accepted?,
                };
                let id = self.control.handle_accept();
                if let (Ok(own), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) {
                    self.scopes.learn(peer);
                    self.control.set_ends(id, own.ip(), peer.ip());
                }
                let outcome = self.adopt(id, stream, None).and_then(|()| self.read(id));
                self.close_on_error(id, outcome);
                self.act();
            }
        }
        Ok(true)
    }

    /// `dialled` is `None` for a connection that was accepted.
    fn adopt(
        &mut self,
        id: ConnectionId,
        mut stream: Stream,
        dialled: Option<Target>,
    ) -> io::Result<()> {
        let is_replaceable = matches!(dialled, Some(Target::Member(_)));
        prepare_control(&SockRef::from(&*stream), (!is_replaceable).then_some(self.outage_time))?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut *stream, Token(id), interest)?;
        let socket = Socket {
            stream,
            unsent: Vec::new(),
            is_connected: dialled.is_none(),
            to_root: dialled == Some(Target::Root),
            is_abortive: false,
        };
        self.sockets.insert(id, socket);
        Ok(())
    }

    fn dial(&mut self, id: ConnectionId, target: Target) -> io::Result<()> {
        let addr = match target {
            Target::Parent(addr) | Target::Member(addr) => self.scopes.complete(addr),
            Target::Root => {
                // A lookup may block, which rank 0 cannot afford.
                let all = match self.elsewhere.is_empty() {
                    true => self.meeting.root.resolve(),
                    false => Ok(self.elsewhere.clone()),
                };
                self.control.handle_delay(self.origin.elapsed());
                let all = all?;
                self.root_dials += 1;
                all[(self.root_dials - 1) % all.len()]
            }
        };
        self.adopt(id, Private::open(|| TcpStream::connect(addr))?, Some(target))
    }

    /// Ends a connection on which something failed.
    fn close_on_error(&mut self, id: ConnectionId, outcome: io::Result<()>) {
        if let Err(mut error) = outcome {
            let to_root = self.sockets.remove(&id).is_some_and(|socket| socket.to_root);
            if to_root && !is_shortage(&error) {
                error = io::Error::new(error.kind(), format!("{}: {error}", self.meeting.root));
            }
            let is_in_order = error.kind() == io::ErrorKind::UnexpectedEof;
            self.control.handle_close(id, (!is_in_order).then_some(error));
        }
    }

    /// Reads first, so that a peer's last messages arrive even if writing to it now fails.
    fn serve(&mut self, id: ConnectionId) {
        let outcome = self.read(id).and_then(|()| self.write(id));
        self.close_on_error(id, outcome);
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
                self.handle_root_reached(id, own, root);
            }
            self.control.handle_bytes(id, &buffer[..bytes]);
        }
        Ok(())
    }

    /// A rank that joins learns from its connection to rank 0 where to listen for its peers.
    fn handle_root_reached(&mut self, id: ConnectionId, own: SocketAddr, root: SocketAddr) {
        if !self.elsewhere.is_empty() {
            return;
        }
        self.scopes.learn(root);
        self.control.set_ends(id, own.ip(), root.ip());
        self.listeners.clear();
        let default = self.meeting.root.listen_address(own, root.ip());
        // On rank 0's host, it is chance which of a name's addresses has answered first.
        let like = self.meeting.preferred_ip(default.ip());
        if let Err(error) = self.listen(default, like, root.ip()) {
            let failure = Failure::at_startup(Cause::Startup(error.to_string()));
            self.control.handle_command(Handle::FIRST, Command::Fail(failure));
        }
    }

    fn write(&mut self, id: ConnectionId) -> io::Result<()> {
        let Some(socket) = self.sockets.get_mut(&id) else { return Ok(()) };
        let queued = socket.unsent.len();
        let written = write_available(&mut socket.stream, &mut socket.unsent);
        if socket.unsent.len() < queued && !std::mem::replace(&mut socket.is_connected, true) {
            self.control.handle_connected(id);
        }
        written?;
        // A peer takes a graceful close as proof that it has read all that we sent. So while bytes
        // are unsent, the socket is set to send a reset if this process dies.
        let is_behind = socket.is_connected && !socket.unsent.is_empty();
        if std::mem::replace(&mut socket.is_abortive, is_behind) != is_behind {
            SockRef::from(&*socket.stream).set_linger(is_behind.then_some(Duration::ZERO))?;
        }
        Ok(())
    }

    fn act(&mut self) {
        while let Some(action) = self.control.poll_action() {
            match action {
                Action::Dial(id, target) => {
                    let outcome = self.dial(id, target);
                    self.close_on_error(id, outcome);
                }
                Action::Write(id, bytes) => {
                    if let Some(socket) = self.sockets.get_mut(&id) {
                        socket.unsent.extend(bytes);
                    }
                    if let Err(error) = self.write(id) {
                        let _ = self.read(id);
                        self.close_on_error(id, Err(error));
                    }
                }
                Action::Close(id) => drop(self.sockets.remove(&id)),
                Action::EndRendezvous => {
                    (self.meeting.guide, self.rendezvous_listener) = (None, None)
                }
            }
        }
    }

    fn deliver(&mut self) {
        while let Some((handle, event)) = self.control.poll_event() {
            let notice = match event {
                Event::Stream(peer, lane, socket, id) => {
                    let Some(Socket { mut stream, .. }) = self.sockets.remove(&id) else {
                        continue;
                    };
                    // If either fails because the socket is broken, the link will say so.
                    let _ = self.poll.registry().deregister(&mut *stream);
                    let _ = prepare_stream(&SockRef::from(&*stream));
                    Notice::Stream(peer, lane, socket, stream)
                }
                event => Notice::Event(event),
            };
            if let Some(Subscriber { outbox, bell, observer }) = self.subscribers.get(&handle) {
                let observer = observer.as_ref().filter(|observer| (observer.wants)(&notice));
                let _ = outbox.send(notice);
                bell.ring();
                observer.inspect(|observer| (observer.wake)());
            }
        }
    }
}

/// Whether rank 0 has failed to listen because the port is taken.
fn may_be_another_root(error: &Error) -> bool {
    matches!(error, Error::System { source, .. } if source.kind() == io::ErrorKind::AddrInUse)
}
