//! Addresses and sockets for the control plane.

mod address;
mod interfaces;
mod scopes;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

pub use self::address::{Address, RootListener};
pub use self::interfaces::Interfaces;
pub(super) use self::interfaces::loopback;
pub(crate) use self::interfaces::{is_bridge, own_addresses};
pub(super) use self::scopes::Scopes;
use crate::Stream;
use crate::fork::Private;

/// By default, a host that has not answered for this long is lost. The kernel of a host whose rank is
/// merely stopped does answer.
pub(crate) const OUTAGE_TIME: Duration = Duration::from_secs(30);
/// The kernel probes a connection to a member when it has been idle for this long.
const IDLE_TIME: Duration = Duration::from_secs(2);
/// It reports an outage of that connection no sooner than this.
pub(super) const EARLIEST_TIMEOUT: Duration = Duration::from_secs(4);
/// It probes a connection that cannot be replaced when that has been idle for this long.
const HELD_IDLE_TIME: Duration = Duration::from_secs(5);
/// The same for a data connection.
const STREAM_IDLE_TIME: Duration = Duration::from_secs(20);
/// The longest `TCP_USER_TIMEOUT`, which is an `int` of milliseconds.
const LONGEST_HOLD: Duration = Duration::from_millis(i32::MAX as u64);
/// How long the kernel keeps a connection that has sent nothing from being accepted.
const DEFER_SECONDS: libc::c_int = 10;

const EVERY_INTERFACE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// How long the kernel must hold on to a connection for it to survive an outage of this length. The
/// pause between retransmissions doubles, so the first one after the outage may take as long again.
pub(super) fn hold_time(outage_time: Duration) -> Duration {
    outage_time.saturating_add(Duration::from_secs(1)).saturating_mul(2).min(LONGEST_HOLD)
}

/// A wildcard address of either family stands for both, if the host has both.
pub(super) fn listen(mut addr: SocketAddr) -> io::Result<TcpListener> {
    let open = |domain| Socket::new(domain, Type::STREAM, None);
    let socket = if !addr.ip().is_unspecified() {
        open(Domain::for_address(addr))?
    } else if let Ok(both) = open(Domain::IPV6).and_then(|it| it.set_only_v6(false).map(|()| it)) {
        addr.set_ip(Ipv6Addr::UNSPECIFIED.into());
        both
    } else {
        addr.set_ip(Ipv4Addr::UNSPECIFIED.into());
        open(Domain::IPV4)?
    };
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

/// Sets up a control connection that must outlast an outage of the given length. With `None` it fails
/// early in an outage instead, so that its dialler can start again.
pub(crate) fn prepare_control(socket: &SockRef<'_>, outlasts: Option<Duration>) -> io::Result<()> {
    let idle = if outlasts.is_some() { HELD_IDLE_TIME } else { IDLE_TIME };
    let timeout = outlasts.map_or(IDLE_TIME + EARLIEST_TIMEOUT, hold_time);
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
    let probes = TcpKeepalive::new()
        .with_time(STREAM_IDLE_TIME)
        .with_interval(STREAM_IDLE_TIME)
        .with_retries(30);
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
    fn the_kernel_takes_any_outage_time() {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        prepare_control(&SockRef::from(&socket), Some(Duration::MAX)).unwrap();
        assert_eq!(socket.tcp_user_timeout().unwrap(), Some(LONGEST_HOLD));
    }
}
