//! Runs the control planes of a whole job on one thread, in virtual time.
//!
//! A seed chooses when each rank starts, how long each write takes and where it is cut.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::net::SILENCE;
use super::{Action, Command, ConnectionId, Control, Event};

/// One end of a connection: a rank, and its name for it.
type End = (usize, ConnectionId);

enum Packet {
    /// A connection from this end, or if it is to rank 0's rendezvous address, `true`.
    Connect(End, bool),
    /// From this end of a connection; `None` closes it.
    Bytes(End, Option<Vec<u8>>),
    Failed(ConnectionId, io::ErrorKind),
    Command(Command),
    Timer,
    Resume,
}

struct Host {
    control: Control,
    starts_at: Duration,
    alive: bool,
    stopped_until: Duration,
    /// What has arrived while it was stopped.
    held: Vec<Packet>,
    /// Hosts reach each other if this is equal.
    side: usize,
    /// While its whole host is paused, the side to which it will return.
    paused_on: Option<usize>,
    meeting: bool,
    timer: Option<Duration>,
}

struct Wire {
    to: usize,
    /// When the last packet sent from this end arrives, so that none overtakes it.
    busy_until: Duration,
}

/// A network of control planes. Rank `r` is the `r`-th one added.
pub struct Network {
    random: fastrand::Rng,
    max_delay_ns: u64,
    now: Duration,
    hosts: Vec<Host>,
    /// By time of arrival and then order of sending, with the rank that each is for.
    packets: BTreeMap<(Duration, u64), (usize, Packet)>,
    sent: u64,
    wires: BTreeMap<End, Wire>,
    /// The other end of each end whose connection has been accepted.
    pairs: BTreeMap<End, ConnectionId>,
    notified: Vec<usize>,
}

impl Network {
    /// An empty network, on which a packet takes up to `max_delay`.
    pub fn new(seed: u64, max_delay: Duration) -> Network {
        Network {
            random: fastrand::Rng::with_seed(seed),
            max_delay_ns: u64::try_from(max_delay.as_nanos()).unwrap_or(u64::MAX),
            now: Duration::ZERO,
            hosts: Vec::new(),
            packets: BTreeMap::new(),
            sent: 0,
            wires: BTreeMap::new(),
            pairs: BTreeMap::new(),
            notified: Vec::new(),
        }
    }

    /// Where a rank listens.
    pub fn address(rank: u32) -> SocketAddr {
        (Ipv4Addr::from_bits(0x0a00_0000 + rank), 1).into()
    }

    /// Adds the next rank, which starts after a random delay.
    pub fn add(&mut self, mut control: Control) {
        control.set_addresses(Network::address(control.identity.rank), Network::address(0).ip());
        let starts_at =
            if control.roster.is_some() { self.now } else { self.now + 10 * self.delay() };
        let (stopped_until, held, side, paused_on, timer) = Default::default();
        self.hosts.push(Host {
            control,
            starts_at,
            alive: true,
            stopped_until,
            held,
            side,
            paused_on,
            meeting: true,
            timer,
        });
        self.post(starts_at, self.hosts.len() - 1, Packet::Timer);
    }

    /// A rank's control plane.
    pub fn control(&self, rank: usize) -> &Control {
        &self.hosts[rank].control
    }

    /// Passes on a rank's command.
    pub fn command(&mut self, rank: usize, command: Command) {
        self.deliver(rank, Packet::Command(command));
    }

    /// A rank's next event.
    pub fn poll_event(&mut self, rank: usize) -> Option<Event> {
        self.hosts[rank].control.poll_event()
    }

    /// Ends a rank's process.
    pub fn kill(&mut self, rank: usize) {
        (self.hosts[rank].alive, self.hosts[rank].stopped_until) = (false, Duration::ZERO);
        self.post(self.now, rank, Packet::Resume);
        self.notified.push(rank);
        let ends: Vec<End> =
            self.wires.range((rank, 0)..(rank + 1, 0)).map(|(end, _)| *end).collect();
        ends.into_iter().for_each(|end| self.transmit(end, None));
    }

    /// Stops a rank's process until then.
    pub fn stop(&mut self, rank: usize, until: Duration) {
        if self.hosts[rank].alive && until > self.hosts[rank].stopped_until {
            self.hosts[rank].stopped_until = until;
            self.post(until, rank, Packet::Resume);
        }
    }

    /// Pauses a rank's whole host until then, which must be long enough for its peers to give up on
    /// it. It then finds its connections reset.
    pub fn pause(&mut self, rank: usize, until: Duration) {
        let host = &mut self.hosts[rank];
        host.paused_on.get_or_insert(host.side);
        self.stop(rank, until);
        self.isolate(&[rank]);
    }

    /// Cuts these hosts off from the rest, for good.
    pub fn isolate(&mut self, ranks: &[usize]) {
        let side = self.hosts.iter().map(|host| host.side + 1).max().unwrap_or(0);
        ranks.iter().for_each(|rank| self.hosts[*rank].side = side);
        let ends: Vec<End> = self.wires.keys().copied().collect();
        ends.into_iter().for_each(|end| self.time_out_if_cut(end));
    }

    fn time_out_if_cut(&mut self, (rank, id): End) {
        let is_cut = |wire: &Wire| self.hosts[wire.to].side != self.hosts[rank].side;
        if self.wires.get(&(rank, id)).is_some_and(is_cut) {
            self.wires.remove(&(rank, id));
            self.post(self.now + SILENCE, rank, Packet::Failed(id, io::ErrorKind::TimedOut));
        }
    }

    /// Adds the ranks that may have had an event since this was last asked.
    pub fn take_notified(&mut self, into: &mut Vec<usize>) {
        into.append(&mut self.notified);
    }

    /// The virtual time.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// When the next packet arrives.
    pub fn next_event(&self) -> Option<Duration> {
        self.packets.first_key_value().map(|((at, _), _)| *at)
    }

    /// Delivers all that is due by `to`, and sets the clock.
    pub fn advance(&mut self, to: Duration) {
        while let Some(next) = self.packets.first_entry().filter(|next| next.key().0 <= to) {
            let ((at, _), (rank, packet)) = next.remove_entry();
            self.now = at;
            self.deliver(rank, packet);
        }
        self.now = self.now.max(to);
    }

    fn delay(&mut self) -> Duration {
        Duration::from_nanos(self.random.u64(0..=self.max_delay_ns))
    }

    fn post(&mut self, at: Duration, rank: usize, packet: Packet) {
        self.sent += 1;
        self.packets.insert((at, self.sent), (rank, packet));
    }

    fn transmit(&mut self, from: End, bytes: Option<Vec<u8>>) {
        let at = self.now + self.delay();
        let Some(wire) = self.wires.get_mut(&from) else { return };
        wire.busy_until = wire.busy_until.max(at);
        let (at, to) = (wire.busy_until, wire.to);
        if bytes.is_none() {
            self.wires.remove(&from);
        }
        self.post(at, to, Packet::Bytes(from, bytes));
    }

    fn deliver(&mut self, rank: usize, packet: Packet) {
        let Host { stopped_until, side, .. } = self.hosts[rank];
        match packet {
            Packet::Connect((from, _), _) if self.hosts[from].side != side => return,
            Packet::Resume if self.now < stopped_until => return,
            Packet::Resume => {
                let host = &mut self.hosts[rank];
                let mut held = std::mem::take(&mut host.held);
                if let Some(side) = host.paused_on.take() {
                    host.side = side;
                    for packet in &mut held {
                        if let Packet::Failed(_, kind) = packet {
                            *kind = io::ErrorKind::ConnectionReset;
                        }
                    }
                }
                return held.into_iter().for_each(|packet| self.post(self.now, rank, packet));
            }
            _ if self.now < stopped_until => return self.hosts[rank].held.push(packet),
            _ => {}
        }
        let (now, host) = (self.now, &mut self.hosts[rank]);
        let up = host.alive && host.starts_at <= now;
        if up {
            host.control.handle_time(now);
        }
        match packet {
            Packet::Connect((from, id), meeting) if !up || (meeting && !host.meeting) => {
                self.wires.remove(&(from, id));
                self.post(now, from, Packet::Failed(id, io::ErrorKind::ConnectionRefused));
            }
            Packet::Connect(from, _) if !host.control.accepts() => self.backlog(rank, from),
            Packet::Connect(from, _) => {
                let id = host.control.handle_accept();
                self.wires.insert((rank, id), Wire { to: from.0, busy_until: now });
                self.pairs.extend([(from, id), ((rank, id), from.1)]);
            }
            _ if !up => {}
            Packet::Bytes(from, bytes) => match (self.pairs.get(&from), bytes) {
                (Some(&id), Some(bytes)) => host.control.handle_bytes(id, &bytes),
                (Some(&id), None) => {
                    host.control.handle_close(id, None);
                    self.wires.remove(&(rank, id));
                }
                (None, _) => {}
            },
            Packet::Failed(id, kind) => host.control.handle_close(id, Some(kind.into())),
            Packet::Command(command) => host.control.handle_command(command),
            Packet::Timer => host.timer = None,
            Packet::Resume => {}
        }
        if up {
            self.act(rank);
        }
    }

    /// Holds a connection, and all that has been sent on it, until the host accepts.
    fn backlog(&mut self, rank: usize, from: End) {
        let at = self.now + self.delay() + Duration::from_micros(1);
        self.post(at, rank, Packet::Connect(from, false));
        let is_ours = |packet: &Packet| matches!(packet, Packet::Bytes(end, _) if *end == from);
        let held: Vec<_> =
            self.packets.iter().filter(|(_, it)| is_ours(&it.1)).map(|it| *it.0).collect();
        for key in held {
            if let Some((_, packet)) = self.packets.remove(&key) {
                self.post(at, rank, packet);
            }
        }
    }

    fn act(&mut self, rank: usize) {
        while let Some(action) = self.hosts[rank].control.poll_action() {
            match action {
                Action::Dial(id, addr) => {
                    let mut ranks = 0..self.hosts.len();
                    let to = match addr {
                        Some(SocketAddr::V4(addr)) => (addr.ip().to_bits() & 0xff_ffff) as usize,
                        _ => {
                            ranks.find(|at| self.hosts[*at].control.identity.rank == 0).unwrap_or(0)
                        }
                    };
                    let busy_until = self.now + self.delay();
                    self.wires.insert((rank, id), Wire { to, busy_until });
                    self.post(busy_until, to, Packet::Connect((rank, id), addr.is_none()));
                    self.time_out_if_cut((rank, id));
                }
                Action::Write(id, mut bytes) => {
                    let tail = bytes.split_off(self.random.usize(..=bytes.len()));
                    self.transmit((rank, id), Some(bytes));
                    self.transmit((rank, id), Some(tail));
                }
                // There is no simulated TCP link to hand a connection to.
                Action::Close(id) | Action::HandOver(id, ..) => self.transmit((rank, id), None),
                Action::EndRendezvous => self.hosts[rank].meeting = false,
            }
        }
        let host = &mut self.hosts[rank];
        let due = host.control.poll_timeout().filter(|at| *at != Duration::MAX);
        if let Some(at) = due.filter(|at| host.timer.is_none_or(|timer| *at < timer)) {
            host.timer = Some(at);
            self.post(at.max(self.now), rank, Packet::Timer);
        }
        self.notified.push(rank);
    }
}
