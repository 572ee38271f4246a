//! A model of TCP between hosts, in virtual time, with the outages that a real network has.
//!
//! It keeps what the control plane's safety rests on. Bytes arrive in order, and a close in order
//! arrives after them. A socket that is closed with unread input sends a reset instead. A firewall
//! can fake resets and refusals, but never a close in order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::ErrorKind;
use std::time::Duration;

use crate::control::net::{EARLIEST_TIMEOUT, OUTAGE_TIME, hold_time};

/// How far apart the kernel's probes of an idle connection are, at most.
const PROBE_TIME: Duration = Duration::from_secs(2);

/// What the network does to packets between some hosts and the rest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outage {
    /// Drops them.
    Drop,
    /// Drops them, and fails new connections at once, as when a link is down.
    NoRoute,
    /// Answers each with a reset.
    Reject,
}

/// One end of a connection. Its lowest bit is 0 for the dialler, and its peer has the other.
pub(super) type Socket = usize;

/// What a socket has for its process, in order.
pub(super) enum Input {
    /// A dialled connection has been answered.
    Connected,
    Bytes(Vec<u8>),
    /// With no error, the peer has closed it in order.
    End(Option<ErrorKind>),
}

/// What the model has for its caller.
pub(super) enum Report {
    /// The dialler's first packet has reached this end's host. The caller must `answer` it.
    Syn(Socket),
    /// The socket has input.
    Readable(Socket),
}

enum Packet {
    Connect,
    Input(Input),
}

enum Timer {
    /// The next packet from this socket is due at its peer.
    Arrival(Socket),
    /// The kernel looks at a socket that this outage has cut off.
    Probe(Socket, usize),
    Heal(usize),
}

#[derive(Default)]
struct State {
    host: usize,
    /// The kernel reports an outage within seconds.
    times_out_early: bool,
    /// It takes no more input: it is closed or has failed.
    is_dead: bool,
    input: VecDeque<Input>,
    in_flight: VecDeque<(Duration, Packet)>,
}

pub(super) struct Tcp {
    random: fastrand::Rng,
    max_delay_ns: u64,
    now: Duration,
    sockets: Vec<State>,
    /// By time, and then in the order in which they were set.
    timers: BTreeMap<(Duration, u64), Timer>,
    timers_set: u64,
    /// Each outage so far, with the hosts on one side of it while it lasts.
    outages: Vec<(Outage, BTreeSet<usize>)>,
}

impl Tcp {
    pub(super) fn new(seed: u64, max_delay: Duration) -> Tcp {
        Tcp {
            random: fastrand::Rng::with_seed(seed),
            max_delay_ns: u64::try_from(max_delay.as_nanos()).unwrap_or(u64::MAX),
            now: Duration::ZERO,
            sockets: Vec::new(),
            timers: BTreeMap::new(),
            timers_set: 0,
            outages: Vec::new(),
        }
    }

    pub(super) fn now(&self) -> Duration {
        self.now
    }

    /// The clock never goes back.
    pub(super) fn set_time(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    pub(super) fn delay(&mut self) -> Duration {
        Duration::from_nanos(self.random.u64(0..=self.max_delay_ns))
    }

    pub(super) fn next_event(&self) -> Option<Duration> {
        self.timers.first_key_value().map(|((at, _), _)| *at)
    }

    fn set(&mut self, at: Duration, timer: Timer) {
        self.timers_set += 1;
        self.timers.insert((at, self.timers_set), timer);
    }

    pub(super) fn dial(&mut self, from: usize, to: usize, times_out_early: bool) -> Socket {
        let socket = self.sockets.len();
        self.sockets.push(State { host: from, times_out_early, ..State::default() });
        self.sockets.push(State { host: to, ..State::default() });
        self.transmit(socket, Packet::Connect);
        socket
    }

    /// Says whether something listens where a connection has knocked.
    pub(super) fn answer(&mut self, socket: Socket, is_listening: bool) {
        self.sockets[socket].is_dead = !is_listening;
        let refusal = Input::End(Some(ErrorKind::ConnectionRefused));
        self.transmit(socket, Packet::Input(if is_listening { Input::Connected } else { refusal }));
    }

    /// The bytes arrive in two parts, cut anywhere.
    pub(super) fn write(&mut self, socket: Socket, mut bytes: Vec<u8>) {
        let tail = bytes.split_off(self.random.usize(..=bytes.len()));
        if !self.sockets[socket].is_dead {
            self.transmit(socket, Packet::Input(Input::Bytes(bytes)));
            self.transmit(socket, Packet::Input(Input::Bytes(tail)));
        }
    }

    pub(super) fn read(&mut self, socket: Socket) -> Option<Input> {
        self.sockets[socket].input.pop_front()
    }

    pub(super) fn close(&mut self, socket: Socket) {
        let state = &mut self.sockets[socket];
        let has_unread =
            std::mem::take(&mut state.input).iter().any(|it| matches!(it, Input::Bytes(_)));
        if std::mem::replace(&mut state.is_dead, true) {
            return;
        }
        if matches!(state.in_flight.front(), Some((_, Packet::Connect))) {
            state.in_flight.clear();
            self.sockets[socket ^ 1].is_dead = true;
        } else if has_unread {
            // The reset replaces whatever is still in flight.
            state.in_flight.clear();
            self.transmit(socket, Packet::Input(Input::End(Some(ErrorKind::ConnectionReset))));
        } else {
            self.transmit(socket, Packet::Input(Input::End(None)));
        }
    }

    fn transmit(&mut self, socket: Socket, packet: Packet) {
        let at = self.now + self.delay();
        self.sockets[socket].in_flight.push_back((at, packet));
        self.set(at, Timer::Arrival(socket));
    }

    /// Cuts these hosts off from the rest, until then.
    pub(super) fn cut(&mut self, outage: Outage, hosts: BTreeSet<usize>, until: Duration) {
        let number = self.outages.len();
        self.outages.push((outage, hosts));
        if until != Duration::MAX {
            self.set(until, Timer::Heal(number));
        }
        for socket in 0..self.sockets.len() {
            if !self.is_cut_by(socket, number) {
                continue;
            }
            let wait = match (outage, self.sockets[socket].times_out_early) {
                (Outage::Reject, _) => Duration::ZERO,
                (_, true) => EARLIEST_TIMEOUT,
                (_, false) => hold_time(OUTAGE_TIME) - 2 * PROBE_TIME,
            };
            let at = self.now + wait + PROBE_TIME.mul_f64(self.random.f64());
            self.set(at, Timer::Probe(socket, number));
        }
    }

    fn is_cut_by(&self, socket: Socket, outage: usize) -> bool {
        let is_inside =
            |socket: Socket| self.outages[outage].1.contains(&self.sockets[socket].host);
        is_inside(socket) != is_inside(socket ^ 1)
    }

    /// Runs the next timer, which must be due.
    pub(super) fn step(&mut self, reports: &mut Vec<Report>) {
        match self.timers.pop_first() {
            Some((_, Timer::Arrival(socket))) => self.deliver(socket, reports),
            Some((_, Timer::Probe(socket, outage))) if self.is_cut_by(socket, outage) => {
                let is_rejected = self.outages[outage].0 == Outage::Reject;
                let kind =
                    if is_rejected { ErrorKind::ConnectionReset } else { ErrorKind::TimedOut };
                self.fail(socket, kind, reports);
            }
            Some((_, Timer::Heal(outage))) => {
                self.outages[outage].1.clear();
                for socket in 0..self.sockets.len() {
                    if !self.sockets[socket].in_flight.is_empty() {
                        // The kernel takes a while to send again.
                        let at = self.now + 1000 * self.delay();
                        self.set(at, Timer::Arrival(socket));
                    }
                }
            }
            _ => {}
        }
    }

    /// The kernel gives up on a socket. Its peer gets a reset once the network lets one through.
    fn fail(&mut self, socket: Socket, kind: ErrorKind, reports: &mut Vec<Report>) {
        let (at, state) = (self.now, &mut self.sockets[socket]);
        let has_sent_syn = !matches!(state.in_flight.front(), Some((_, Packet::Connect)));
        let reset = Packet::Input(Input::End(Some(ErrorKind::ConnectionReset)));
        state.in_flight = VecDeque::from_iter(has_sent_syn.then_some((at, reset)));
        if !std::mem::replace(&mut state.is_dead, true) {
            state.input.push_back(Input::End(Some(kind)));
            reports.push(Report::Readable(socket));
        }
    }

    fn deliver(&mut self, socket: Socket, reports: &mut Vec<Report>) {
        let outage = (0..self.outages.len()).find(|outage| self.is_cut_by(socket, *outage));
        let outage = outage.map(|outage| self.outages[outage].0);
        while let Some((_, packet)) =
            self.sockets[socket].in_flight.front().filter(|it| it.0 <= self.now)
        {
            let error = match (outage, packet) {
                (None, _) => None,
                (Some(Outage::Reject), Packet::Connect) => Some(ErrorKind::ConnectionRefused),
                (Some(Outage::Reject), _) => Some(ErrorKind::ConnectionReset),
                (Some(Outage::NoRoute), Packet::Connect) => Some(ErrorKind::HostUnreachable),
                (Some(_), _) => return,
            };
            if let Some(kind) = error {
                return self.fail(socket, kind, reports);
            }
            let (packet, peer) = (self.sockets[socket].in_flight.pop_front(), socket ^ 1);
            match packet {
                Some((_, Packet::Connect)) => {
                    // What the dialler has written waits until the caller has answered.
                    reports.push(Report::Syn(peer));
                    return self.set(self.now, Timer::Arrival(socket));
                }
                Some((_, Packet::Input(input))) if !self.sockets[peer].is_dead => {
                    self.sockets[peer].is_dead = matches!(input, Input::End(Some(_)));
                    self.sockets[peer].input.push_back(input);
                    reports.push(Report::Readable(peer));
                }
                // Whatever closed the peer has sent a close or a reset of its own.
                _ => {}
            }
        }
    }
}
