//! The thread that answers for a rank's window. It also takes the notices of the window's group.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use parking_lot::{Condvar, Mutex};

use super::Exposed;
use super::session::Session;
use super::target::Targets;
use crate::control::{Command, Departure, Doorbell, Event, Notice, Service};
use crate::error::During;
use crate::{Error, Lane, Nic, Result, Stream};

/// A dial that has not been answered is repeated no sooner than this, however often the rank tries.
const REDIAL_TIME: Duration = Duration::from_secs(1);

/// A window's thread.
pub struct Server {
    switchboard: Arc<Switchboard>,
    thread: JoinHandle<Result<()>>,
}

/// Through this, the rank has the thread dial other ranks, and hears what has become of them.
pub(super) struct Switchboard {
    state: Mutex<State>,
    changed: Condvar,
    bell: Doorbell,
}

#[derive(Default)]
struct State {
    to_dial: Vec<u32>,
    /// The peers whose sockets the rank has asked for and not yet taken, and when.
    asked: Vec<(u32, Instant)>,
    dialled: Vec<(u32, Stream)>,
    departures: Vec<(u32, Departure)>,
    is_closed: bool,
}

impl State {
    fn departure(&self, peer: u32) -> Option<Departure> {
        self.departures.iter().find(|(rank, _)| *rank == peer).map(|(_, how)| how.clone())
    }
}

/// Two ranks may each dial the other. The lane tells their sockets apart.
fn lane(dialler: u32, acceptor: u32) -> Lane {
    if dialler < acceptor { Lane::Collective } else { Lane::Pair }
}

impl Server {
    /// Starts to answer for the memory of `rank`, in the group that `service` has just started.
    ///
    /// # Errors
    ///
    /// If no thread can be had.
    ///
    /// # Safety
    ///
    /// The memory must stay mapped, and no reference to it may exist, until [`Server::stop`] has succeeded.
    pub unsafe fn start(
        service: Service,
        rank: u32,
        exposed: Exposed,
        nics: Vec<Nic>,
    ) -> Result<Server> {
        let (state, changed, bell) = (Mutex::default(), Condvar::new(), service.doorbell());
        let switchboard = Arc::new(Switchboard { state, changed, bell });
        let shared = Arc::clone(&switchboard);
        let builder = std::thread::Builder::new().name("ringspan-window".into());
        let thread = builder.spawn(move || {
            let mut targets = Targets::new(nics, exposed);
            serve(&service, rank, &shared, exposed, &mut targets);
            targets.revoke()
        });
        Ok(Server { switchboard, thread: thread.during("start a window's thread")? })
    }

    pub(super) fn switchboard(&self) -> Arc<Switchboard> {
        Arc::clone(&self.switchboard)
    }

    /// Ends all access to the memory, and leaves the group.
    ///
    /// # Errors
    ///
    /// If a NIC may still reach the memory.
    pub fn stop(self) -> Result<()> {
        self.switchboard.state.lock().is_closed = true;
        self.switchboard.bell.ring();
        self.thread
            .join()
            .unwrap_or_else(|_| Err(Error::Link("the window's thread has panicked".into())))
    }
}

fn serve(
    service: &Service,
    rank: u32,
    switchboard: &Switchboard,
    exposed: Exposed,
    targets: &mut Targets,
) {
    let mut sessions = Vec::<Session>::new();
    loop {
        let notices = service.take_notices();
        let mut state = switchboard.state.lock();
        if state.is_closed {
            return;
        }
        for notice in notices {
            match notice {
                Notice::Stream(peer, its, 0, stream) if its == lane(rank, peer) => {
                    state.dialled.push((peer, stream))
                }
                // The peer has given its earlier socket up. What is still in that must not overtake its next write.
                Notice::Stream(peer, _, 0, stream) => {
                    sessions.retain(|session| session.peer != peer);
                    sessions.push(Session::new(peer, stream));
                }
                Notice::Event(Event::Gone(peer, how)) => state.departures.push((peer, how)),
                Notice::Event(Event::Back(peer)) => {
                    state.departures.retain(|(rank, _)| *rank != peer)
                }
                _ => continue,
            }
            switchboard.changed.notify_all();
        }
        for peer in state.to_dial.drain(..) {
            // A process that has left the group answers a message, but not a dial.
            service.command(Command::Handshake(peer, lane(rank, peer), Vec::new()));
            service.command(Command::Stream { peer, lane: lane(rank, peer) });
        }
        drop(state);

        let alarm = service.arm();
        let bell = alarm.fd().map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let mut fds = Vec::from_iter(sessions.iter().map(Session::interest).chain(bell));
        _ = ppoll(
            &mut fds,
            Some(alarm.limit()).filter(|it| *it < Duration::MAX).map(Into::into),
            None,
        );
        let mut events = Vec::from_iter(fds.iter().map(PollFd::revents)).into_iter();
        sessions.retain_mut(|session| {
            let peer = session.peer;
            let log = |why: &_| tracing::debug!("rank {peer} no longer uses the window: {why}");
            match events.next().flatten() {
                Some(events) if events.is_empty() => true,
                // The peer has given up, and reset the socket. What is left in that must not be stored.
                Some(events) if events.contains(PollFlags::POLLHUP) => false,
                _ => session.advance(exposed, targets).inspect_err(log).is_ok(),
            }
        });
    }
}

impl Switchboard {
    /// A new socket to a peer's thread. Otherwise, how the peer has gone, or `None` if the time is up.
    pub(super) fn dial(
        &self,
        peer: u32,
        most: Duration,
    ) -> std::result::Result<Stream, Option<Departure>> {
        let (mut state, began) = (self.state.lock(), Instant::now());
        state.asked.retain(|(_, at)| began.duration_since(*at) < REDIAL_TIME);
        if state.departure(peer).is_none() && state.asked.iter().all(|(rank, _)| *rank != peer) {
            // The owner keeps only the newest socket, so one that has come too late for an earlier attempt is of no use.
            state.dialled.retain(|(rank, _)| *rank != peer);
            state.asked.push((peer, began));
            state.to_dial.push(peer);
            self.bell.ring();
        }
        loop {
            if let Some(how) = state.departure(peer) {
                return Err(Some(how));
            } else if let Some(at) = state.dialled.iter().position(|(rank, _)| *rank == peer) {
                state.asked.retain(|(rank, _)| *rank != peer);
                return Ok(state.dialled.swap_remove(at).1);
            }
            self.changed.wait_for(&mut state, most.checked_sub(began.elapsed()).ok_or(None)?);
        }
    }

    /// How a peer has gone, if that is known within this time.
    pub(super) fn await_departure(&self, peer: u32, most: Duration) -> Option<Departure> {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| state.departure(peer).is_none(), most);
        state.departure(peer)
    }
}
