//! The conversation beside a measurement: JSON values, each behind its length.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ringspan::Communicator;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAX_VALUE_BYTES: u32 = 4 << 20;
const STRANGER: &str = "the peer is not this version of ringspan, or runs another command";

/// Carries values to one peer and back.
pub(crate) trait Pipe {
    fn put(&mut self, bytes: &[u8]) -> Result<()>;
    fn get(&mut self, bytes: &mut [u8]) -> Result<()>;

    fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let bytes = serde_json::to_vec(value)?;
        self.put(&u32::try_from(bytes.len())?.to_le_bytes())?;
        self.put(&bytes)
    }

    fn recv<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut length = [0; 4];
        self.get(&mut length)?;
        let length = u32::from_le_bytes(length);
        ensure!(length <= MAX_VALUE_BYTES, STRANGER);
        let mut bytes = vec![0; length as usize];
        self.get(&mut bytes)?;
        serde_json::from_slice(&bytes).context(STRANGER)
    }
}

impl Pipe for TcpStream {
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.write_all(bytes).map_err(explain)
    }

    fn get(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.read_exact(bytes).map_err(explain)
    }
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::WouldBlock => anyhow!("the peer is silent; if it is only slow, raise --timeout"),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            anyhow!("the peer has left")
        }
        _ => anyhow!("the connection to the peer has failed: {error}"),
    }
}

/// Another rank of the job.
pub(crate) struct Rank<'a>(pub(crate) &'a mut Communicator, pub(crate) usize);

impl Pipe for Rank<'_> {
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.send(bytes, self.1)?)
    }

    fn get(&mut self, bytes: &mut [u8]) -> Result<()> {
        Ok(self.0.recv(bytes, self.1)?)
    }
}

/// Listens at `ip`, or on every interface.
pub(super) fn listen(ip: Option<IpAddr>, port: u16) -> Result<TcpListener> {
    let any = vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let ips = ip.map_or(any, |ip| vec![ip]);
    let addrs = Vec::from_iter(ips.into_iter().map(|ip| SocketAddr::new(ip, port)));
    TcpListener::bind(&addrs[..])
        .with_context(|| format!("cannot listen on port {port}; check --port and --source_ip"))
}

/// Takes the next connection, if one comes within `patience`.
pub(super) fn accept(listener: &TcpListener, patience: Duration) -> Result<Option<TcpStream>> {
    let mut ready = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
    let patience = PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX);
    Ok(if poll(&mut ready, patience)? == 0 { None } else { Some(listener.accept()?.0) })
}

/// Connects to a server, which may start later than its client.
pub(super) fn dial(host: &str, port: u16, timeout: Duration) -> Result<TcpStream> {
    let name = host.trim().trim_start_matches('[').trim_end_matches(']');
    let addrs = (name, port).to_socket_addrs().with_context(|| {
        format!("cannot resolve {host:?}, which must be a host's name or address, without a port")
    })?;
    let (addrs, start) = (Vec::from_iter(addrs), Instant::now());
    loop {
        let mut failure = io::Error::from(ErrorKind::NotFound);
        for addr in &addrs {
            match TcpStream::connect_timeout(addr, timeout) {
                Ok(socket) => return Ok(socket),
                Err(error) => failure = error,
            }
        }
        if start.elapsed() >= timeout {
            bail!("cannot reach {name} on port {port}: {failure}; start `ringspan perf` there");
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Gives a socket's every read and write a deadline.
pub(super) fn prepare(socket: TcpStream, timeout: Duration) -> io::Result<TcpStream> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    Ok(socket)
}

#[derive(Serialize, Deserialize)]
enum Frame<T> {
    Value(T),
    /// The peer is still measuring.
    Alive,
    Failed(String),
}

/// The line between a client and its server.
pub(crate) struct Line<P> {
    pub(crate) pipe: P,
    pub(crate) is_client: bool,
}

impl<P: Pipe> Line<P> {
    /// Trades values. It returns only once both ends have made the call.
    pub(crate) fn swap<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        if self.is_client {
            self.pipe.send(&Frame::Value(ours))?;
        }
        let theirs = loop {
            match self.pipe.recv()? {
                Frame::Value(theirs) => break theirs,
                Frame::Alive => {}
                Frame::Failed(why) => {
                    let peer = if self.is_client { "server" } else { "client" };
                    bail!("the {peer} has failed: {}", why.replace(char::is_control, " "))
                }
            }
        };
        if !self.is_client {
            self.pipe.send(&Frame::Value(ours))?;
        }
        Ok(theirs)
    }

    /// Keeps a waiting peer from giving up, and finds out if it has left.
    pub(crate) fn beat(&mut self) -> Result<()> {
        self.pipe.send(&Frame::<()>::Alive)
    }

    /// Tells the peer, if it can still be told.
    pub(super) fn fail(&mut self, error: &anyhow::Error) {
        let _ = self.pipe.send(&Frame::<()>::Failed(format!("{error:#}")));
    }
}
