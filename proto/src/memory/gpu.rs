//! GPU memory, as far as links must know it. They pass its addresses on, and never touch it.
//!
//! A neighbour must unmap GPU memory before its owner frees it, though it may be in no call by then.
//! So each mapping comes with a stream socket, the *lease*:
//!
//! 1. The owner writes the memory's handle to it.
//! 2. Before it maps the memory, the neighbour writes one byte, and checks that step 3 has not begun.
//! 3. The owner shuts its direction down, and if the byte has come it waits for step 4.
//! 4. A thread of the neighbour unmaps the memory and closes the socket. So does its death,
//!    since no forked child keeps the socket.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{self, MsgFlags};
use parking_lot::Mutex;

use crate::fork::Private;

/// How long the end of a connection waits for its mappings to go, which a busy GPU can hold up.
const UNMAP_TIME: Duration = Duration::from_secs(1);
const POLL_TIME: Duration = Duration::from_micros(200);
const HANDLE_BYTES: usize = 256;

/// A range of a GPU's memory. If this owns the range, dropping it frees it. Errors are reasons.
pub trait GpuMemory: Send + Sync {
    /// An id that distinguishes the allocation from any other that has had its address.
    fn allocation(&self) -> u64;

    /// How long dropping its region waits for neighbours to unmap it.
    fn patience(&self) -> Duration;

    /// Prepares the range for a NIC.
    ///
    /// # Errors
    ///
    /// If no NIC may have it.
    fn export(&self) -> Result<Export, String>;

    /// A handle of up to 256 bytes, for a neighbour's [`Mapper`].
    ///
    /// # Errors
    ///
    /// If no neighbour may have it.
    fn share(&self) -> Result<Vec<u8>, String>;
}

/// What a NIC is given of GPU memory, besides its address.
pub enum Export {
    /// A dma-buf, and where the range starts in it.
    DmaBuf(OwnedFd, u64),
    /// Only the address, because there is no dma-buf for this reason.
    Address(String),
}

/// Maps a neighbour's GPU memory, at the addresses that it returns, until the box is dropped.
/// That happens on a thread of its own, and may take any time.
pub type Mapper =
    Arc<dyn Fn(&[u8]) -> Result<(Range<u64>, Box<dyn Send + Sync>), String> + Send + Sync>;

/// The owner's side of some GPU memory.
pub(crate) struct Exporter {
    memory: Arc<dyn GpuMemory>,
    handle: OnceLock<Option<Vec<u8>>>,
    leases: Mutex<Vec<Private<UnixStream>>>,
}

impl Exporter {
    pub(crate) fn new(memory: Arc<dyn GpuMemory>) -> Exporter {
        Exporter { memory, handle: OnceLock::new(), leases: Mutex::default() }
    }

    pub(super) fn memory(&self) -> &dyn GpuMemory {
        &*self.memory
    }

    /// The handle for neighbours. The first request warns if there is none.
    pub(crate) fn handle(&self) -> Option<&[u8]> {
        let warn = |why: &String| tracing::warn!("GPU memory will be copied through slots: {why}");
        self.handle.get_or_init(|| self.memory.share().inspect_err(warn).ok()).as_deref()
    }

    /// The neighbour's end of a new lease.
    pub(crate) fn lease(&self) -> std::io::Result<UnixStream> {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.write_all(self.handle().ok_or(ErrorKind::Unsupported)?)?;
        let mut leases = self.leases.lock();
        leases.retain(|lease| !has_ended(lease, Some(Instant::now())));
        leases.push(Private::adopt(ours));
        Ok(theirs)
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        let mut leases = std::mem::take(self.leases.get_mut());
        leases.retain(|lease| lease.shutdown(Shutdown::Write).is_ok() && peek(lease) == Ok(1));
        let deadline = Instant::now().checked_add(self.memory.patience());
        leases.retain(|lease| !has_ended(lease, deadline));
        if leases.is_empty() {
            return;
        }
        tracing::warn!("a neighbour that does not answer still has some GPU memory mapped");
        // Nothing waits for this thread, which ends when the neighbours resume or die. If it cannot
        // start, the memory leaks.
        let memory = std::mem::ManuallyDrop::new(Arc::clone(&self.memory));
        let _ = spawn(move || {
            if leases.iter().all(|lease| has_ended(lease, None)) {
                drop(std::mem::ManuallyDrop::into_inner(memory));
            }
        });
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<std::thread::JoinHandle<()>> {
    let builder = std::thread::Builder::new().name("ringspan-lease".into()).stack_size(256 << 10);
    crate::thread::spawn_from(builder, Box::new(work))
}

fn peek(lease: &UnixStream) -> nix::Result<usize> {
    socket::recv(lease.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT)
}

/// Whether the other end is closed by the deadline.
fn has_ended(lease: &UnixStream, deadline: Option<Instant>) -> bool {
    loop {
        let left = deadline.map(|at| at.saturating_duration_since(Instant::now()).into());
        let fds = &mut [PollFd::new(lease.as_fd(), PollFlags::empty())];
        match ppoll(fds, left, None) {
            Err(nix::Error::EINTR) => {}
            outcome => return outcome == Ok(1),
        }
    }
}

/// A neighbour's GPU memory, which stays mapped while this lives.
pub(crate) struct Import {
    pub(crate) range: Range<u64>,
    /// Declared before the lease, so that it is unmapped before the owner hears.
    _mapping: Box<dyn Send + Sync>,
    lease: Hangup,
}

/// Ends a lease, even if a child that has yet to `exec` has the socket too.
struct Hangup(Private<UnixStream>);

impl Drop for Hangup {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// The neighbour's side of a lease.
pub(crate) struct Importer {
    /// The socket, until the one attempt to map.
    offered: Option<Private<UnixStream>>,
    import: Weak<Import>,
    keeper: Option<JoinHandle<()>>,
}

impl Importer {
    pub(crate) fn new(lease: OwnedFd) -> Importer {
        Importer { offered: Some(Private::adopt(lease.into())), import: Weak::new(), keeper: None }
    }

    /// The mapping, unless none has been made or its owner has recalled it.
    pub(crate) fn import(&self) -> Option<Arc<Import>> {
        self.import.upgrade()
    }

    /// Maps the memory, if this is the first request.
    pub(crate) fn map(&mut self, mapper: &Mapper) -> Result<(), String> {
        let Some(lease) = self.offered.take().map(Hangup) else { return Ok(()) };
        let (fd, mut handle) = (lease.0.as_raw_fd(), [0; HANDLE_BYTES]);
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        let bytes = socket::recv(fd, &mut handle, MsgFlags::MSG_DONTWAIT);
        let claim = socket::send(fd, &[1], flags);
        let (Ok(bytes), Ok(1), Err(nix::Error::EAGAIN)) = (bytes, claim, peek(&lease.0)) else {
            return Err("its owner has taken it back".to_owned());
        };
        let (range, _mapping) = mapper(&handle[..bytes])?;
        let import = Arc::new(Import { range, _mapping, lease });
        self.import = Arc::downgrade(&import);
        // This sleeps for as long as the mapping is wanted, and either side can wake it.
        let keep = move || {
            let _ = (&*import.lease.0).read_exact(&mut [0]);
            let mut import = import;
            // A chunk that is being read has a reference too, until its call ends.
            while let Err(shared) = Arc::try_unwrap(import) {
                import = shared;
                std::thread::sleep(POLL_TIME);
            }
        };
        let keeper = spawn(keep).map_err(|error| format!("cannot start a thread: {error}"))?;
        self.keeper = Some(keeper);
        Ok(())
    }

    /// Drops importers, and gives their mappings a moment to go, in case the process then exits.
    pub(crate) fn evict(importers: impl Iterator<Item = Importer>) {
        let keepers: Vec<_> = importers.filter_map(|mut importer| importer.keeper.take()).collect();
        let start = Instant::now();
        while !keepers.iter().all(JoinHandle::is_finished) && start.elapsed() < UNMAP_TIME {
            std::thread::sleep(POLL_TIME);
        }
    }
}

impl Drop for Importer {
    fn drop(&mut self) {
        if let Some(import) = self.import() {
            let _ = import.lease.0.shutdown(Shutdown::Read);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Sender};

    use super::*;

    struct Noted(Sender<&'static str>, &'static str);

    impl Drop for Noted {
        fn drop(&mut self) {
            self.0.send(self.1).unwrap();
        }
    }

    impl GpuMemory for Noted {
        fn allocation(&self) -> u64 {
            1
        }

        fn patience(&self) -> Duration {
            Duration::from_secs(60)
        }

        fn export(&self) -> Result<Export, String> {
            Err("it is no memory".into())
        }

        fn share(&self) -> Result<Vec<u8>, String> {
            Ok(vec![7; 3])
        }
    }

    #[test]
    fn memory_is_unmapped_before_it_is_freed_and_never_mapped_after() {
        let (log, events) = mpsc::channel();
        let owner = Exporter::new(Arc::new(Noted(log.clone(), "freed")));
        let mapper: Mapper = Arc::new(move |handle| {
            assert_eq!(handle, [7; 3]);
            Ok((0..8, Box::new(Noted(log.clone(), "unmapped"))))
        });
        let [mut prompt, mut late] = [(); 2].map(|()| Importer::new(owner.lease().unwrap().into()));
        prompt.map(&mapper).unwrap();
        assert_eq!(prompt.import().unwrap().range, 0..8);
        drop(owner);
        let next = || events.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_eq!([next(), next()], ["unmapped", "freed"]);
        assert!(prompt.import().is_none());
        assert_eq!(late.map(&mapper).unwrap_err(), "its owner has taken it back");
    }
}
