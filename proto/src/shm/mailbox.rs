//! A rank's datagram socket, through which neighbours pass it segments and wake it.
//!
//! Its name is in the abstract namespace, so nothing is left behind, and ranks can reach each
//! other's exactly when they share a kernel and a network namespace.
//!
//! ```text
//! letter    0: job (16)   16: sender's rank (u32)   20: lane (u16)   22: kind (u16)   24: 2 x u64
//! ```

use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt,
};
use sha2::{Digest, Sha256};

use crate::control::net::{is_bridge, own_addresses};
use crate::error::During;
use crate::{JobId, Result};

/// Carries a ring. The first argument is its address in the sender, to try a cross-process read on.
pub(super) const RING: u16 = 1;
/// Carries a region. The arguments are its id, and the id of one to unmap.
pub(super) const SHARE: u16 = 2;
/// The same for GPU memory, with its lease.
pub(super) const LEASE: u16 = 3;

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
        Ok(Mailbox { socket, node, name, disturbed: false })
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
            Err(Errno::EAGAIN | Errno::EINTR | Errno::ETOOMANYREFS) => Ok(false),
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
            let (bytes, delivery) = match self.receive() {
                Err(Errno::EAGAIN) => break,
                Err(Errno::EINTR) => continue,
                received => received.during("read from the shared-memory socket")?,
            };
            self.disturbed = true;
            if bytes == size_of::<Letter>() && delivery.letter.job == *job {
                return Ok(Some(delivery));
            }
        }
        Ok(None)
    }

    /// Takes a datagram, and gives its whole length. `nix` would hide, and so leak, the descriptors
    /// of one that carries more than there is room for, and any process on the node can send that.
    fn receive(&self) -> nix::Result<(usize, Delivery)> {
        const CONTROL_WORDS: usize = 8;
        let mut delivery = Delivery { letter: Letter::zeroed(), file: None, pid: 0 };
        let mut control = [0u64; CONTROL_WORDS];
        let mut part = libc::iovec {
            iov_base: (&raw mut delivery.letter).cast(),
            iov_len: size_of::<Letter>(),
        };
        // SAFETY: all zeros is a valid `msghdr`. The kernel writes only to the two buffers, leaves
        // whole and aligned headers in `control`, and has just made the descriptors there for us.
        unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
            message.msg_control = control.as_mut_ptr().cast();
            message.msg_controllen = (8 * CONTROL_WORDS) as _;
            let flags = libc::MSG_CMSG_CLOEXEC | libc::MSG_TRUNC;
            let bytes =
                Errno::result(libc::recvmsg(self.fd().as_raw_fd(), &raw mut message, flags))?;
            let mut header = libc::CMSG_FIRSTHDR(&raw const message);
            while let Some(&libc::cmsghdr { cmsg_len, cmsg_type, .. }) = header.as_ref() {
                let data = libc::CMSG_DATA(header);
                if cmsg_type == libc::SCM_CREDENTIALS {
                    delivery.pid = (*data.cast::<libc::ucred>()).pid;
                } else if cmsg_type == libc::SCM_RIGHTS {
                    // The field's type depends on the C library.
                    let bytes: usize = cmsg_len as _;
                    let count = (bytes - size_of::<libc::cmsghdr>()) / size_of::<RawFd>();
                    for fd in std::slice::from_raw_parts(data.cast::<RawFd>(), count) {
                        delivery.file = Some(OwnedFd::from_raw_fd(*fd));
                    }
                }
                header = libc::CMSG_NXTHDR(&raw const message, header);
            }
            Ok((bytes.unsigned_abs(), delivery))
        }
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
    // A container bridge goes up and down with its containers, perhaps between two ranks' starts.
    for (_, ip) in own_addresses()?.iter().filter(|(name, _)| !is_bridge(name)) {
        hash.update(ip.to_string());
    }
    Ok(bytemuck::pod_read_unaligned(&hash.finalize()[..8]))
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_stranger_leaves_no_descriptor_behind() {
        let (mut mailbox, stranger) = (Mailbox::open().unwrap(), Mailbox::open().unwrap());
        for copies in [1, 2, 3, 40] {
            let (mut kept, sent) = UnixStream::pair().unwrap();
            let rights = [ControlMessage::ScmRights(&vec![sent.as_raw_fd(); copies])];
            let (text, to) = ([IoSlice::new(&[0; 41])], address(mailbox.name));
            let from = stranger.fd().as_raw_fd();
            socket::sendmsg(from, &text, &rights, MsgFlags::empty(), Some(&to)).unwrap();
            drop(sent);
            assert!(mailbox.collect(&[0; 16]).unwrap().is_none());
            // The stream ends once the last copy of its other end is closed.
            kept.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
            assert_eq!(kept.read(&mut [0]).unwrap(), 0);
        }
    }
}
