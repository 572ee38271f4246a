//! Keeps a rank's sockets out of its forked children.
//!
//! Peers learn of a rank's death from the closing of its sockets, which a child that inherited them
//! would prevent. So a child closes them as it starts. In the child they may be dropped but must
//! never be used, and their owner checks that with [`Generation`].

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

static SOCKETS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// How many times this process has forked.
static CHILDREN: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Held across a fork, so that the child never sees the list in the middle of a change.
    static FORKING: RefCell<Option<ManuallyDrop<Sockets>>> = const { RefCell::new(None) };
}

type Sockets = MutexGuard<'static, Vec<RawFd>>;

fn sockets() -> Sockets {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch_forks() {
    extern "C" fn before() {
        CHILDREN.fetch_add(1, Ordering::Relaxed);
        FORKING.set(Some(ManuallyDrop::new(sockets())));
    }
    extern "C" fn in_parent() {
        drop(FORKING.take().map(ManuallyDrop::into_inner));
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
        if let Some(mut sockets) = FORKING.take().map(ManuallyDrop::into_inner) {
            // Freeing memory is not allowed here.
            for fd in ManuallyDrop::new(std::mem::take(&mut *sockets)).iter() {
                // SAFETY: its owner belongs to an earlier generation, and so never uses it again.
                unsafe { libc::close(*fd) };
            }
        }
    }
    static ONCE: Once = Once::new();
    // SAFETY: the child's handler neither allocates nor waits.
    ONCE.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}

/// Tells the process that made something from its forked children, more cheaply than a process id.
#[derive(Clone, Copy, Debug)]
pub struct Generation(u32);

impl Generation {
    /// This process's.
    pub fn current() -> Generation {
        watch_forks();
        Generation(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this process is a child of the one that made this value.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A number that changes whenever this process forks.
pub(crate) fn children() -> u32 {
    watch_forks();
    CHILDREN.load(Ordering::Relaxed)
}

/// A socket that forked children do not keep.
#[derive(Debug)]
pub struct Private<T: AsRawFd> {
    socket: ManuallyDrop<T>,
    generation: Generation,
}

impl<T: AsRawFd> Private<T> {
    /// Makes a socket and records it under one lock, so that no fork can come in between. `open`
    /// must not block, since forks wait for it.
    pub(crate) fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Private<T>, E> {
        let generation = Generation::current();
        let mut sockets = sockets();
        let socket = open()?;
        sockets.push(socket.as_raw_fd());
        Ok(Private { socket: ManuallyDrop::new(socket), generation })
    }

    /// Takes over a socket that is open already.
    pub(crate) fn adopt(socket: T) -> Private<T> {
        let Ok(socket) = Private::open(|| Ok::<_, std::convert::Infallible>(socket));
        socket
    }
}

impl<T: AsRawFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.socket
    }
}

impl<T: AsRawFd> DerefMut for Private<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.socket
    }
}

impl<T: AsRawFd> Drop for Private<T> {
    fn drop(&mut self) {
        // The child has closed it already, and its number may be another file's by now.
        if self.generation.is_inherited() {
            return;
        }
        let mut sockets = sockets();
        sockets.retain(|fd| *fd != self.socket.as_raw_fd());
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.socket) };
    }
}

/// A TCP connection that has passed the handshake.
pub type Stream = Private<mio::net::TcpStream>;

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    #[test]
    fn an_inherited_socket_is_not_closed_a_second_time() {
        let file = File::open("/dev/null").unwrap();
        let fd = file.as_raw_fd();
        let parents = Generation(Generation::current().0.wrapping_sub(1));
        drop(Private { socket: ManuallyDrop::new(file), generation: parents });
        let open = std::fs::read_link(format!("/proc/self/fd/{fd}")).ok();
        assert_eq!(open, Some("/dev/null".into()));
    }
}
