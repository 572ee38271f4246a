//! A rank's datagram socket, through which neighbours pass it segments and wake it.
//!
//! Its name is in the abstract namespace, so nothing is left behind, and ranks can reach each
//! other's exactly when they share a kernel and a network namespace.
//!
//! ```text
//! letter    0: job (16)   16: sender's rank (u32)   20: lane (u16)   22: kind (u16)   24: 2 x u64
//! ```

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
    UnixAddr, UnixCredentials, sockopt,
};
use sha2::{Digest, Sha256};

use crate::error::During;
use crate::{JobId, Result};

/// Carries a ring. The first argument is its address in the sender, to try a cross-process read on.
pub(super) const RING: u16 = 1;
/// Carries a region. The arguments are its id, and the id of one to unmap.
pub(super) const SHARE: u16 = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Letter {
    pub(super) job: JobId,
    pub(super) from: u32,
    pub(super) lane: u16,
    pub(super) kind: u16,
    pub(super) arguments: [u64; 2],
}

/// A letter as it arrived.
pub(super) struct Delivery {
    pub(super) letter: Letter,
    /// `None` if this process had no descriptor left for it.
    pub(super) file: Option<OwnedFd>,
    /// The sender in our own namespace, or 0 if it is not visible there.
    pub(super) pid: i32,
}

/// What a rank needs before the rendezvous in order to offer shared memory.
pub struct Mailbox {
    socket: OwnedFd,
    node: u64,
    name: u64,
    /// Room for one descriptor and the sender's credentials.
    control: Vec<u8>,
    /// Set whenever a datagram is taken, since that may use up a wake-up.
    pub(super) disturbed: bool,
}

impl Mailbox {
    /// Opens a mailbox with a random name.
    ///
    /// # Errors
    ///
    /// If the socket cannot be made, or `/proc` does not say which node this is.
    pub fn open() -> Result<Mailbox> {
        let action = "open a socket for shared memory";
        let name = getrandom::u64().during(action)?;
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket =
            socket::socket(AddressFamily::Unix, SockType::Datagram, flags, None).during(action)?;
        socket::setsockopt(&socket, sockopt::PassCred, &true).during(action)?;
        socket::bind(socket.as_raw_fd(), &address(name)).during(action)?;
        let node = node().during("identify this node")?;
        let control = nix::cmsg_space!(RawFd, UnixCredentials);
        Ok(Mailbox { socket, node, name, control, disturbed: false })
    }

    /// The node and the mailbox's name, for this rank's card.
    pub fn identity(&self) -> (u64, u64) {
        (self.node, self.name)
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Returns `false` if there is no room for the letter just now.
    pub(super) fn post(&self, to: u64, letter: &Letter, file: BorrowedFd<'_>) -> Result<bool> {
        let sent = socket::sendmsg(
            self.socket.as_raw_fd(),
            &[IoSlice::new(bytemuck::bytes_of(letter))],
            &[ControlMessage::ScmRights(&[file.as_raw_fd()])],
            MsgFlags::MSG_NOSIGNAL,
            Some(&address(to)),
        );
        match sent {
            Err(Errno::EAGAIN | Errno::ETOOMANYREFS) => Ok(false),
            sent => sent.map(|_| true).during("pass shared memory to the peer"),
        }
    }

    /// A wake-up that cannot be sent is not needed, or is made up for by the sleeper's time limit.
    pub(super) fn wake(&self, to: u64) {
        let _ = socket::sendto(self.socket.as_raw_fd(), &[0], &address(to), MsgFlags::MSG_NOSIGNAL);
    }

    /// The next letter of this job. Wake-ups and strangers' datagrams are dropped, a bounded number
    /// of them at a time.
    pub(super) fn collect(&mut self, job: &JobId) -> Result<Option<Delivery>> {
        for _ in 0..1024 {
            let mut letter = Letter::zeroed();
            let mut parts = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut letter))];
            let (fd, flags) = (self.socket.as_raw_fd(), MsgFlags::MSG_CMSG_CLOEXEC);
            let message =
                match socket::recvmsg::<()>(fd, &mut parts, Some(&mut self.control), flags) {
                    Err(Errno::EAGAIN) => break,
                    received => received.during("read from the shared-memory socket")?,
                };
            self.disturbed = true;
            let (bytes, mut file, mut pid) = (message.bytes, None, 0);
            for part in message.cmsgs().into_iter().flatten() {
                match part {
                    ControlMessageOwned::ScmCredentials(sender) => pid = sender.pid(),
                    ControlMessageOwned::ScmRights(fds) => {
                        for fd in fds {
                            // SAFETY: the kernel has just made this descriptor for us.
                            file = Some(unsafe { OwnedFd::from_raw_fd(fd) });
                        }
                    }
                    _ => {}
                }
            }
            if bytes == size_of::<Letter>() && letter.job == *job {
                return Ok(Some(Delivery { letter, file, pid }));
            }
        }
        Ok(None)
    }
}

fn address(name: u64) -> UnixAddr {
    let mut path = *b"ringspan-0123456789abcdef";
    for (nibble, digit) in path[9..].iter_mut().enumerate() {
        *digit = b"0123456789abcdef"[(name >> (4 * nibble) & 15) as usize];
    }
    UnixAddr::new_abstract(&path).expect("the name fits a socket address")
}

/// Names this kernel and network namespace. Virtual machines restored from one snapshot agree on
/// both, but not on their addresses.
fn node() -> std::io::Result<u64> {
    let mut hash = Sha256::new();
    hash.update(std::fs::read("/proc/sys/kernel/random/boot_id")?);
    hash.update(std::fs::metadata("/proc/thread-self/ns/net")?.ino().to_le_bytes());
    for interface in nix::ifaddrs::getifaddrs()? {
        if let Some(addr) = interface.address.as_ref().and_then(|addr| addr.as_sockaddr_in()) {
            hash.update(addr.ip().octets());
        }
    }
    Ok(bytemuck::pod_read_unaligned(&hash.finalize()[..8]))
}
