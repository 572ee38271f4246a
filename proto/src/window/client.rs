//! A rank's access to the windows of the others. Every method blocks.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use socket2::SockRef;

use super::Operation;
use super::initiator::{Initiator, Stations};
use super::pause::Sleeper;
use super::server::{Server, Switchboard};
use super::socket::{self, Range};
use super::wire::{self, BODY_BYTES, HEADER_BYTES, Header};
use crate::control::Departure;
use crate::limits::to_usize;
use crate::transport::verbs::PortInfo;
use crate::{Nic, Stream};

/// How long the control plane may take to say why a socket has been closed.
const EXPLANATION_TIME: Duration = Duration::from_secs(1);
/// How long the socket stands in for RDMA that has failed, before that is tried again.
const RETRY_TIME: Duration = Duration::from_secs(30);
/// An access that has waited this long looks whether the owner is known to have gone.
const SUSPICION_TIME: Duration = Duration::from_millis(100);

/// Why an access has failed.
#[derive(Debug)]
pub enum Setback {
    /// The owner has left the window's group.
    Gone(Departure),
    /// It has not answered in time.
    Timeout,
    /// The socket has failed.
    Link(io::Error),
}

/// Connections to the other ranks' windows, each made on first use.
pub struct Client {
    /// By rank. Declared first, so that the queue pairs are gone before their bounce buffers are freed.
    peers: Vec<Peer>,
    stations: Stations,
    switchboard: Arc<Switchboard>,
}

struct Peer {
    stream: Option<Stream>,
    initiator: Option<Initiator>,
    /// When RDMA may next be tried, if ever.
    tries_rdma: Option<Instant>,
}

impl Client {
    /// `uses_rdma` says for each rank whether to try these NICs.
    pub fn new(server: &Server, nics: Vec<Nic>, uses_rdma: impl Iterator<Item = bool>) -> Client {
        let now = Instant::now();
        let peers = uses_rdma.map(|uses| Peer {
            stream: None,
            initiator: None,
            tries_rdma: uses.then_some(now),
        });
        Client {
            peers: peers.collect(),
            stations: Stations::new(nics),
            switchboard: server.switchboard(),
        }
    }

    /// Whether the last access to a rank was by RDMA.
    pub fn uses_rdma(&self, rank: u32) -> bool {
        self.peers[rank as usize].initiator.is_some()
    }

    /// Copies between `local` and the window of another rank from `offset` on. The range must lie in that.
    ///
    /// # Errors
    ///
    /// If the owner has gone, or there has been no progress for `timeout`. The range may then be copied in part.
    ///
    /// # Safety
    ///
    /// `local` must be readable for a write, and writable and otherwise unused for a read.
    pub unsafe fn access(
        &mut self,
        operation: Operation,
        (rank, offset): (u32, u64),
        local: *mut [u8],
        timeout: Duration,
    ) -> Result<(), Setback> {
        let peer = &mut self.peers[rank as usize];
        let stream = match peer.stream.take() {
            Some(stream) => stream,
            None => self
                .switchboard
                .dial(rank, timeout)
                .map_err(|how| how.map_or(Setback::Timeout, Setback::Gone))?,
        };
        let has_gone = &|| self.switchboard.await_departure(rank, Duration::ZERO).is_some();
        let (line, local) = (
            Line { stream: &stream, timeout, has_gone },
            Range { start: local.cast(), bytes: local.len() },
        );
        // SAFETY: the caller's promise is passed on.
        match unsafe { peer.access(line, &mut self.stations, (operation, offset, local)) } {
            Ok(()) => {
                peer.stream = Some(stream);
                Ok(())
            }
            Err(error) => {
                // The owner's queue pair goes with the socket. A reset also keeps the rest of a write
                // from landing later, over another rank's.
                _ = SockRef::from(&*stream).set_linger(Some(Duration::ZERO));
                drop(stream);
                peer.initiator = None;
                let has_timed_out = error.kind() == ErrorKind::TimedOut;
                let patience = if has_timed_out { Duration::ZERO } else { EXPLANATION_TIME };
                Err(match self.switchboard.await_departure(rank, patience) {
                    Some(how) => Setback::Gone(how),
                    None if has_timed_out => Setback::Timeout,
                    None => Setback::Link(error),
                })
            }
        }
    }
}

impl Peer {
    /// # Safety
    ///
    /// As for [`Client::access`].
    unsafe fn access(
        &mut self,
        line: Line<'_>,
        stations: &mut Stations,
        access @ (operation, offset, local): (Operation, u64, Range),
    ) -> io::Result<()> {
        if self.initiator.is_some() || self.tries_rdma.is_some_and(|at| Instant::now() >= at) {
            let initiator =
                self.initiator.take().map_or_else(|| line.connect(stations), |it| Ok(Ok(it)))?;
            let should_wait = |waited| line.may_wait(waited) && !line.has_news();
            let attempt = |it: Initiator| {
                // SAFETY: the caller's promise is passed on.
                unsafe { it.access(stations, access, &mut Sleeper::new(&should_wait)) }
                    .map_err(|it| it.to_string())
            };
            match initiator.and_then(attempt) {
                Ok(initiator) => {
                    self.initiator = Some(initiator);
                    return Ok(());
                }
                Err(why) => {
                    // A write that is still on its way must not land after a later one.
                    line.ask(wire::DISCONNECT, &[])?.map_err(io::Error::other)?;
                    tracing::warn!(
                        "a window is reached by TCP for now, since RDMA has failed: {why}"
                    );
                    self.tries_rdma = Some(Instant::now() + RETRY_TIME);
                }
            }
        }
        let (nothing, bytes) = (Range::of(&[]), local.bytes as u64);
        let (kind, sent, received) = match operation {
            Operation::Read => (wire::READ, nothing, local),
            Operation::Write => (wire::WRITE, local, nothing),
        };
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let answer = line.request(Header { kind, offset, bytes }, sent)?;
            if (answer.kind, answer.bytes) != (wire::DONE, received.bytes as u64) {
                return Err(broken_protocol());
            }
            line.receive(received)
        }
    }
}

fn broken_protocol() -> io::Error {
    io::Error::other("the peer broke the protocol")
}

/// The socket to an owner's thread.
#[derive(Clone, Copy)]
struct Line<'a> {
    stream: &'a Stream,
    timeout: Duration,
    has_gone: &'a dyn Fn() -> bool,
}

impl Line<'_> {
    fn may_wait(self, waited: Duration) -> bool {
        waited < self.timeout && (waited < SUSPICION_TIME || !(self.has_gone)())
    }

    /// The inner error says why there is no queue pair, and leaves the socket usable.
    fn connect(self, stations: &mut Stations) -> io::Result<Result<Initiator, String>> {
        let ports = Vec::from_iter(stations.nics.iter_mut().map(PortInfo::now));
        let target =
            match self.ask(wire::OFFER, &postcard::to_stdvec(&ports).map_err(io::Error::other)?)? {
                Ok(answer) => postcard::from_bytes(&answer).map_err(|_| broken_protocol())?,
                Err(why) => return Ok(Err(why)),
            };
        Ok(match Initiator::connect(stations, &target) {
            Ok((initiator, address)) => {
                self.ask(wire::CONNECT, &address.to_bytes())?.map(|_| initiator)
            }
            Err(error) => Err(error.to_string()),
        })
    }

    /// Makes a request about the queue pair, and gives what follows the answer, or why the owner declines.
    fn ask(self, kind: u64, body: &[u8]) -> io::Result<Result<Vec<u8>, String>> {
        // SAFETY: the range is that of a slice.
        let answer = unsafe {
            self.request(Header { kind, offset: 0, bytes: body.len() as u64 }, Range::of(body))?
        };
        if answer.bytes > BODY_BYTES {
            return Err(broken_protocol());
        }
        let mut body = vec![0; to_usize(answer.bytes)];
        // SAFETY: as above.
        unsafe { self.receive(Range::of_mut(&mut body))? };
        Ok(if answer.kind == wire::DONE {
            Ok(body)
        } else {
            Err(String::from_utf8_lossy(&body).into_owned())
        })
    }

    /// Sends a request, and gives the header of its answer.
    ///
    /// # Safety
    ///
    /// The body must be readable.
    unsafe fn request(self, header: Header, body: Range) -> io::Result<Header> {
        // SAFETY: the caller's promise.
        let send =
            |done| unsafe { socket::send(self.stream, bytemuck::bytes_of(&header), body, done) };
        self.repeat(HEADER_BYTES + body.bytes, PollFlags::POLLOUT, send)?;
        let mut answer = Header::default();
        // SAFETY: any bytes are a valid header.
        unsafe { self.receive(Range::of_mut(bytemuck::bytes_of_mut(&mut answer)))? };
        Ok(answer)
    }

    /// # Safety
    ///
    /// The range must be writable.
    unsafe fn receive(self, room: Range) -> io::Result<()> {
        // SAFETY: the caller's promise.
        self.repeat(room.bytes, PollFlags::POLLIN, |done| unsafe {
            socket::receive(self.stream, room.after(done))
        })
    }

    /// Repeats a step until it has moved this many bytes. It is told how many it has, and gives 0 if it must wait.
    fn repeat(
        self,
        bytes: usize,
        awaited: PollFlags,
        step: impl Fn(usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        let (mut done, mut progressed) = (0, Instant::now());
        while done < bytes {
            match step(done)? {
                0 if self.may_wait(progressed.elapsed()) => {
                    let most = self.timeout.min(SUSPICION_TIME);
                    _ = ppoll(
                        &mut [PollFd::new(self.stream.as_fd(), awaited)],
                        Some(most.into()),
                        None,
                    );
                }
                0 => return Err(ErrorKind::TimedOut.into()),
                moved => (done, progressed) = (done + moved, Instant::now()),
            }
        }
        Ok(())
    }

    /// Between requests the owner says nothing, so any news is the end of the socket.
    fn has_news(self) -> bool {
        ppoll(
            &mut [PollFd::new(self.stream.as_fd(), PollFlags::POLLIN)],
            Some(Duration::ZERO.into()),
            None,
        ) == Ok(1)
    }
}
