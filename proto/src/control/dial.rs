//! One connection's attempts to connect: where each goes, how long it may take, and when to give up.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use super::interface::Target;
use super::net::EARLIEST_TIMEOUT;
use super::route::{DIAL_ADVICE, Route, Routes};
use super::session::Refusal;

/// An acceptor closes the connection of a member that was stopped in mid-handshake, as it would any
/// that stays pending. So a dialler takes this many such closes before it counts one as a refusal.
const MAX_RESETS: u8 = 5;
/// The kernel sends its SYNs ever more rarely, so an attempt to connect is replaced after this long.
const ATTEMPT_TIME: Duration = Duration::from_secs(5);
/// The same at an address that has never answered. It leaves time for one SYN to be lost.
const TRIAL_TIME: Duration = Duration::from_millis(1500);
/// The time of the attempt that starts when the outage has lasted as long as it may.
const LAST_ATTEMPT_TIME: Duration = Duration::from_secs(1);
/// The least outage time, which lets both of a peer's addresses be tried.
const SHORTEST_OUTAGE: Duration = Duration::from_secs(5);
/// A dial that has failed for this long is worth a warning.
const WARN_AFTER: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(1);

/// The longest pause between two attempts. It grows with the job, all of whose ranks may be dialling
/// one port.
pub(super) fn longest_pause(size: u32) -> Duration {
    Duration::from_millis(100) + Duration::from_micros(50) * size
}

/// Why an attempt to dial has failed. For a peer, the text has each address and its error.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) enum DialError {
    /// Nothing listens there, or a firewall says so.
    Refused(io::Error),
    /// What listens at the rendezvous address has failed the handshake.
    Handshake(Refusal),
    /// This host lacks descriptors or memory.
    Shortage(io::Error),
    Other(io::Error),
}

/// Whether a socket call failed for want of something on this host, whatever the peer's state.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM))
}

/// Whom a connection is dialled to. The first three variants are those of [`Target`].
#[derive(Clone, Copy)]
pub(super) enum Callee {
    Root,
    Parent(Route),
    Member(Route),
    /// A further interface of a member. What happens there says nothing of the member itself.
    Interface(SocketAddr),
}

impl Callee {
    fn route(self) -> Option<Route> {
        match self {
            Callee::Root | Callee::Interface(_) => None,
            Callee::Parent(route) | Callee::Member(route) => Some(route),
        }
    }
}

pub(super) struct Dial {
    callee: Callee,
    /// A peer's addresses. The first is being tried, and then goes to the back.
    candidates: Vec<Candidate>,
    /// The peer has been reached before.
    is_proven: bool,
    stage: Stage,
    /// When the pause or the attempt to connect ends.
    until: Duration,
    outage_time: Duration,
    /// When the callee will have been out of reach for `outage_time`.
    limit: Duration,
    is_last_attempt: bool,
    /// `None` once the warning has been given.
    warn_at: Option<Duration>,
    pause: Duration,
    resets: u8,
}

struct Candidate {
    addr: SocketAddr,
    last_error: Option<String>,
    has_refused: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Paused,
    Connecting,
    /// Its host has answered. A process that is stopped may take any time over the handshake.
    Connected,
}

impl Dial {
    /// `has_timed_out` says that it replaces a connection which the kernel has given up.
    pub(super) fn new(
        callee: Callee,
        routes: &Routes,
        now: Duration,
        outage_time: Duration,
        has_timed_out: bool,
    ) -> Dial {
        let addresses = callee.route().into_iter().flat_map(|route| routes.candidates(route));
        let untried = |addr| Candidate { addr, last_error: None, has_refused: false };
        let mut dial = Dial {
            callee,
            candidates: addresses.map(untried).collect(),
            is_proven: callee.route().is_some_and(|route| routes.is_proven(route)),
            stage: Stage::Paused,
            until: now,
            outage_time: outage_time.max(SHORTEST_OUTAGE),
            limit: Duration::MAX,
            is_last_attempt: false,
            warn_at: Some(now.saturating_add(WARN_AFTER)),
            pause: FIRST_PAUSE,
            resets: 0,
        };
        dial.begin_outage(now, has_timed_out);
        dial
    }

    /// If a connection has just timed out, the outage began earlier.
    fn begin_outage(&mut self, now: Duration, has_timed_out: bool) {
        if self.callee.route().is_some() {
            let past = if has_timed_out { EARLIEST_TIMEOUT } else { Duration::ZERO };
            self.limit = now.saturating_add(self.outage_time - past);
        }
    }

    pub(super) fn is_paused(&self) -> bool {
        self.stage == Stage::Paused
    }

    /// When the pause or the attempt to connect ends.
    pub(super) fn poll_timeout(&self) -> Option<Duration> {
        (self.stage != Stage::Connected).then_some(self.until)
    }

    /// Starts an attempt, and says where it goes.
    pub(super) fn attempt(&mut self, now: Duration) -> Target {
        let is_trial = self.callee.route().is_some() && !self.is_proven;
        let time = if is_trial { TRIAL_TIME } else { ATTEMPT_TIME };
        self.is_last_attempt = now >= self.limit;
        self.stage = Stage::Connecting;
        self.until = match self.is_last_attempt {
            true => now.saturating_add(LAST_ATTEMPT_TIME),
            false => now.saturating_add(time).min(self.limit),
        };
        match self.callee {
            Callee::Root => Target::Root,
            Callee::Interface(addr) => Target::Member(addr),
            Callee::Parent(_) => Target::Parent(self.candidates[0].addr),
            Callee::Member(_) => Target::Member(self.candidates[0].addr),
        }
    }

    pub(super) fn handle_connected(&mut self) {
        if self.stage == Stage::Connecting {
            self.stage = Stage::Connected;
        }
    }

    /// Records the address at which the callee has proved itself.
    pub(super) fn finish(self, routes: &mut Routes) {
        if let Some(route) = self.callee.route() {
            routes.prove(route, self.candidates[0].addr);
        }
    }

    /// What the end of an attempt's socket means. With no error, the other end has closed it.
    pub(super) fn classify(&mut self, error: Option<io::Error>) -> DialError {
        let hung_up = || io::Error::new(ErrorKind::ConnectionReset, "it closed the connection");
        let error = error.unwrap_or_else(hung_up);
        let is_reset = matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe);
        self.resets = self.resets.saturating_add(is_reset.into());
        match error.kind() {
            _ if is_shortage(&error) => DialError::Shortage(error),
            ErrorKind::ConnectionRefused => DialError::Refused(error),
            _ if is_reset && self.resets > MAX_RESETS => DialError::Refused(error),
            _ => DialError::Other(error),
        }
    }

    /// Ends an attempt. Gives the error to report, as `Ok` if another attempt follows.
    pub(super) fn fail(
        &mut self,
        error: DialError,
        now: Duration,
        longest_pause: Duration,
    ) -> Result<DialError, DialError> {
        let is_new_outage = self.stage == Stage::Connected
            && matches!(&error, DialError::Other(it) if it.kind() == ErrorKind::TimedOut);
        let error = self.take_turn(error);
        if is_new_outage || matches!(error, DialError::Shortage(_)) {
            self.begin_outage(now, is_new_outage);
        } else if self.is_last_attempt {
            return Err(error);
        }
        self.stage = Stage::Paused;
        self.until = now.saturating_add(self.pause).min(self.limit);
        self.pause = longest_pause.min(self.pause + self.pause / 2);
        Ok(error)
    }

    /// Whether the dial has now failed for long enough to warn of. This is true only once.
    pub(super) fn take_warning(&mut self, now: Duration) -> bool {
        self.warn_at.take_if(|at| now >= *at).is_some()
    }

    /// Goes on to a peer's next address, and gives an error that covers them all. It is a refusal
    /// only if each has refused, since one of them may never have led to the peer.
    fn take_turn(&mut self, error: DialError) -> DialError {
        let is_local = matches!(error, DialError::Shortage(_));
        let Some(tried) = self.candidates.first_mut().filter(|_| !is_local) else { return error };
        tried.has_refused = !matches!(error, DialError::Other(_));
        tried.last_error = Some(error.to_string());
        self.candidates.rotate_left(1);

        let describe = |it: &Candidate| Some(format!("{}: {}", it.addr, it.last_error.as_ref()?));
        let mut text = Vec::from_iter(self.candidates.iter().filter_map(describe)).join(", and ");
        if !self.is_proven {
            text = format!("{text}; {DIAL_ADVICE}");
        }
        match self.candidates.iter().all(|it| it.has_refused) {
            true => DialError::Refused(io::Error::other(text)),
            false => DialError::Other(io::Error::other(text)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::ZERO;

    fn refuse(dial: &mut Dial) -> DialError {
        let error = dial.classify(Some(ErrorKind::ConnectionRefused.into()));
        dial.fail(error, NOW, FIRST_PAUSE).unwrap()
    }

    #[test]
    fn a_refusal_counts_only_from_every_address_or_from_the_proven_one() {
        let [own, alias]: [SocketAddr; 2] =
            ["172.17.0.2:7", "10.0.0.2:7"].map(|text| text.parse().unwrap());
        let callee = Callee::Member(Route { rank: 1, addr: own, alias: Some(alias.ip()) });
        let mut routes = Routes::new();
        let mut dial = Dial::new(callee, &routes, NOW, SHORTEST_OUTAGE, false);
        assert_eq!(dial.attempt(NOW), Target::Member(own));
        assert!(matches!(refuse(&mut dial), DialError::Other(_)));
        assert_eq!(dial.attempt(NOW), Target::Member(alias));
        assert!(matches!(refuse(&mut dial), DialError::Refused(_)));

        dial.attempt(NOW);
        refuse(&mut dial);
        dial.attempt(NOW);
        dial.finish(&mut routes);
        let mut dial = Dial::new(callee, &routes, NOW, SHORTEST_OUTAGE, false);
        assert_eq!(dial.attempt(NOW), Target::Member(alias));
        assert!(matches!(refuse(&mut dial), DialError::Refused(_)));
    }
}
