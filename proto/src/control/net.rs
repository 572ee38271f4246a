//! Addresses and sockets for the control plane.

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd};
use std::str::FromStr;
use std::time::Duration;

use nix::net::if_::InterfaceFlags;
use nix::poll::{PollFd, PollFlags, poll};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use crate::error::During;
use crate::fork::Private;
use crate::{Error, NameFilter, Result, Stream};

/// A host that has not answered for this long is lost. The kernel of a host whose rank is merely
/// stopped does answer.
pub(super) const OUTAGE_TIME: Duration = Duration::from_secs(20);
/// The kernel probes a connection to a member when it has been idle for this long.
const IDLE_TIME: Duration = Duration::from_secs(2);
/// It reports an outage of that connection no sooner than this.
pub(super) const EARLIEST_TIMEOUT: Duration = Duration::from_secs(4);
/// How long it holds on to a connection that cannot be replaced. That is well over [`OUTAGE_TIME`],
/// since
/// it waits ever longer between retransmissions: the first after 20 s comes at about 26 s.
pub(super) const HOLD_TIME: Duration = Duration::from_secs(28);
/// How long the kernel keeps a connection that has sent nothing from being accepted.
const DEFER_SECONDS: libc::c_int = 10;

/// Where rank 0 listens: `host:port`, with an IPv6 address in brackets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Address, String> {
        let form = "write it as host:port, such as node-a:29400 or [fd00::1]:29400";
        let (host, port) = text.trim().rsplit_once(':').ok_or(format!("it has no port; {form}"))?;
        let (host, port) = (host.trim(), port.trim());
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let is_name = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        if bracketed.map_or(host.is_empty() || !host.chars().all(is_name), |ip| !ip.contains(':')) {
            return Err(format!("`{host}` is not a host; {form}"));
        }
        match port.parse() {
            Ok(port @ 1..) => Ok(Address { host: bracketed.unwrap_or(host).to_owned(), port }),
            _ => Err(format!("`{port}` is not a port from 1 to 65535; {form}")),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

impl Address {
    /// At least one address.
    ///
    /// # Errors
    ///
    /// Of the kind `NotFound`, if there is none.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let unknown = |why: &dyn fmt::Display| {
            io::Error::new(io::ErrorKind::NotFound, format!("cannot resolve {self}: {why}"))
        };
        let found = (self.host.as_str(), self.port).to_socket_addrs().map_err(|e| unknown(&e))?;
        let mut found: Vec<_> = found.collect();
        // A host's own name may stand for 127.0.1.1 though the others can come only by IPv6.
        if found.iter().any(|addr| self.stands_for_host(addr.ip())) && has_only_ipv6() {
            found = vec![(Ipv6Addr::LOCALHOST, self.port).into()];
        }
        if found.is_empty() { Err(unknown(&"no address")) } else { Ok(found) }
    }

    /// Whether `ip` is a loopback address that the user did not ask for as such.
    fn stands_for_host(&self, ip: IpAddr) -> bool {
        ip.is_loopback()
            && self.host.parse::<IpAddr>().is_err()
            && !self.host.eq_ignore_ascii_case("localhost")
    }

    /// Where to listen, given an address of this host that the rendezvous uses. Many systems resolve
    /// their own name to a loopback address, though other hosts will come by another; only then
    /// does a rank listen on every interface.
    pub(super) fn widen(&self, ip: IpAddr) -> IpAddr {
        match ip {
            _ if !self.stands_for_host(ip) => ip,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    /// Rank 0's listener, at the first of the host's addresses that is ours. A container bridge's
    /// comes last.
    ///
    /// # Errors
    ///
    /// If the host is another one, or the port is taken.
    pub fn listen(&self) -> Result<TcpListener> {
        let action = format_args!("listen at {self} as rank 0");
        let mut outcome = Err(io::ErrorKind::NotFound.into());
        let mut found = self.resolve().during(action)?;
        let own = own_addresses().unwrap_or_default();
        found.sort_by_key(|addr| own.iter().any(|(name, ip)| *ip == addr.ip() && is_bridge(name)));
        for mut addr in found {
            addr.set_ip(self.widen(addr.ip()));
            outcome = listen(addr);
            if outcome.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::AddrInUse) {
                break;
            }
        }
        outcome.during(action)
    }
}

/// Where a rank may listen for its peers.
#[derive(Clone, Debug, Default)]
pub struct Interfaces {
    /// If empty, the interface through which the rank reaches rank 0.
    pub names: NameFilter,
    /// If `None`, any port.
    pub ports: Option<RangeInclusive<u16>>,
}

impl Interfaces {
    /// Listens on a named interface, or else at `default`.
    ///
    /// # Errors
    ///
    /// If no interface has such a name, or no port is free.
    pub fn listen(&self, default: IpAddr) -> Result<TcpListener> {
        let ip = if self.names.is_any() { default } else { self.choose(default)? };
        let ports = self.ports.clone().unwrap_or(0..=0);
        let mut attempts = ports.clone().map(|port| listen((ip, port).into()));
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        match attempts.find(|attempt| !attempt.as_ref().is_err_and(is_taken)) {
            Some(attempt) => attempt.during(format_args!("listen on {ip}")),
            None => Err(Error::Unavailable(format!(
                "no port from {} to {} is free on {ip}; widen RINGSPAN_PORTS",
                ports.start(),
                ports.end()
            ))),
        }
    }

    /// Takes `like` itself if the list admits it and it is not a loopback address. Otherwise
    /// loopback and
    /// container bridges come last, and then addresses of the other family.
    fn choose(&self, like: IpAddr) -> Result<IpAddr> {
        let own = own_addresses().during("list the network interfaces")?;
        let admitted = own.iter().filter(|(name, _)| self.names.admits(name, None));
        let rank = |(name, ip): &&(String, IpAddr)| {
            (ip.is_loopback(), *ip != like, is_bridge(name), ip.is_ipv4() != like.is_ipv4())
        };
        admitted.min_by_key(rank).map(|(_, ip)| *ip).ok_or_else(|| {
            let names = Vec::from_iter(BTreeSet::from_iter(own.iter().map(|(name, _)| name)));
            Error::Unavailable(format!(
                "RINGSPAN_IFNAME is `{}`, but the interfaces that are up are {names:?}",
                self.names
            ))
        })
    }
}

/// The interfaces that are up, each once for every address that is more than link-local.
pub(crate) fn own_addresses() -> io::Result<Vec<(String, IpAddr)>> {
    let all = nix::ifaddrs::getifaddrs()?;
    let usable = all.filter(|it| it.flags.contains(InterfaceFlags::IFF_UP)).filter_map(|it| {
        let addr = it.address?;
        let v6 = addr.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
        let ip = addr.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip())).or(v6.map(IpAddr::from))?;
        Some((it.interface_name, ip))
    });
    Ok(usable.collect())
}

/// Whether this interface is a bridge for containers or virtual machines. Its address is then the
/// same on
/// many hosts, and leads to none of them.
pub(crate) fn is_bridge(name: &str) -> bool {
    ["docker", "br-", "podman", "cni", "virbr", "lxcbr", "lxdbr"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

/// Whether other hosts can reach this one over IPv6, and only so.
fn has_only_ipv6() -> bool {
    let mut outward = own_addresses().unwrap_or_default();
    outward.retain(|(name, ip)| !ip.is_loopback() && !is_bridge(name));
    !outward.is_empty() && outward.iter().all(|(_, ip)| ip.is_ipv6())
}

fn listen(addr: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&addr.into())?;
    prepare_listener(socket.into())
}

/// Gives a listener the longest backlog that the system allows, since all ranks may come at once.
/// A dialler speaks first, so the kernel can hold on to connections that have said nothing, and they
/// cost no descriptor.
pub(crate) fn prepare_listener(listener: TcpListener) -> io::Result<TcpListener> {
    let (fd, seconds) = (listener.as_raw_fd(), std::ptr::from_ref(&DEFER_SECONDS).cast());
    // SAFETY: the option's value is one `int`. The listener also works if it is refused.
    unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, seconds, 4) };
    SockRef::from(&listener).listen(i32::MAX)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Takes a connection from a listener that does not block.
pub(crate) fn accept(listener: &mio::net::TcpListener) -> io::Result<Stream> {
    Private::open(|| {
        // With no descriptor to give, the kernel says so even if nobody is waiting.
        let mut waiting = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        let (stream, _) = listener.accept().map_err(|error| match poll(&mut waiting, 0u8) {
            Ok(0) => io::ErrorKind::WouldBlock.into(),
            _ => error,
        })?;
        Ok(stream)
    })
}

/// Writes as much of `unsent` as the socket takes without blocking, and removes that part.
pub(crate) fn write_available(stream: &mut Stream, unsent: &mut Vec<u8>) -> io::Result<()> {
    while !unsent.is_empty() {
        match stream.write(unsent) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            written => drop(unsent.drain(..written?)),
        }
    }
    Ok(())
}

/// Sets up a control connection. One that `is_replaceable` fails early in an outage, so that its
/// dialler can start again. Any other must outlast the outage.
pub(crate) fn prepare_control(socket: &SockRef<'_>, is_replaceable: bool) -> io::Result<()> {
    let idle = if is_replaceable { IDLE_TIME } else { OUTAGE_TIME / 4 };
    let timeout = if is_replaceable { IDLE_TIME + EARLIEST_TIMEOUT } else { HOLD_TIME };
    socket.set_tcp_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(idle).with_interval(Duration::from_secs(1));
    socket.set_tcp_keepalive(&probes)?;
    socket.set_tcp_user_timeout(Some(timeout))
}

/// A late receiver may keep a data connection full for as long as it likes, and the control plane
/// judges outages. So the probes only keep the connection known to firewalls.
///
/// One that stays on this host has no network to congest. There, a default that paces its sender,
/// such as BBR, only adds timers and stalls, so it gets Reno, which by default every user may choose.
pub(crate) fn prepare_stream(socket: &SockRef<'_>) -> io::Result<()> {
    socket.set_tcp_user_timeout(None)?;
    let probes =
        TcpKeepalive::new().with_time(OUTAGE_TIME).with_interval(OUTAGE_TIME).with_retries(30);
    socket.set_tcp_keepalive(&probes)?;
    match (socket.local_addr()?.as_socket(), socket.peer_addr()?.as_socket()) {
        (Some(own), Some(peer)) if stays_on_host(own.ip(), peer.ip()) => {
            socket.set_tcp_congestion(b"reno")
        }
        _ => Ok(()),
    }
}

fn stays_on_host(own: IpAddr, peer: IpAddr) -> bool {
    own == peer || peer.to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_type_them() {
        for (typed, clean) in [(" node-a : 29400 ", "node-a:29400"), ("[::1]:7", "[::1]:7")] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), clean);
        }
        for typed in
            ["", "node-a", ":1", "a:0", "a:65536", "a:x", "::1", "tcp://a:1", "a b:1", "[a]:1"]
        {
            assert!(typed.parse::<Address>().unwrap_err().contains("host:port"), "{typed}");
        }
    }

    #[test]
    fn only_a_data_connection_within_the_host_changes_its_congestion_control() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let stream = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = SockRef::from(&stream);
        prepare_stream(&socket).unwrap();
        assert!(socket.tcp_congestion().unwrap().starts_with(b"reno"));

        let stays =
            |own: &str, peer: &str| stays_on_host(own.parse().unwrap(), peer.parse().unwrap());
        assert!(stays("10.0.0.1", "10.0.0.1") && stays("::ffff:127.0.0.1", "::ffff:127.0.1.1"));
        assert!(!stays("10.0.0.1", "10.0.0.2") && !stays("fd00::1", "fd00::2"));
    }

    #[test]
    fn only_a_host_name_that_resolves_to_loopback_is_widened() {
        let widened = |text: &str| {
            text.parse::<Address>()
                .unwrap()
                .widen(Ipv4Addr::new(127, 0, 1, 1).into())
                .is_unspecified()
        };
        assert!(widened("node-a:1") && !widened("localhost:1") && !widened("127.0.1.1:1"));
    }
}
