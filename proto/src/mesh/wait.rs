//! Sleeps on all links at once: arm, look again, sleep.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};

use super::Mesh;
use crate::Result;
use crate::error::During;
use crate::shm::ShmLink;
use crate::verbs::VerbsLink;

impl Mesh {
    /// Prepares to sleep. The caller must then try all its transfers once more, and may
    /// [`Mesh::sleep`] only if nothing moved.
    ///
    /// # Errors
    ///
    /// If a link has failed.
    pub fn arm(&mut self) -> Result<()> {
        self.tcp.arm();
        self.switch.iter().for_each(|switch| switch.arm());
        self.shm.as_mut().map_or(Ok(()), ShmLink::arm)?;
        self.verbs.as_mut().map_or(Ok(()), VerbsLink::arm)
    }

    /// Blocks until a link has news, `also` is readable, a signal comes or the time is up.
    ///
    /// # Errors
    ///
    /// If the system refuses to wait.
    pub fn sleep(&self, also: BorrowedFd<'_>, most: Duration) -> Result<()> {
        sleep(Some(self), [also].into_iter(), most)
    }

    /// Spares peers the cost of waking a rank that no longer sleeps.
    pub fn disarm(&mut self) {
        if let Some(shm) = &mut self.shm {
            shm.disarm();
        }
    }
}

/// As [`Mesh::sleep`], on any number of other descriptors.
pub(crate) fn sleep<'a>(
    mesh: Option<&'a Mesh>,
    others: impl Iterator<Item = BorrowedFd<'a>>,
    most: Duration,
) -> Result<()> {
    let shm = mesh.and_then(|mesh| mesh.shm.as_ref());
    let most = most.min(shm.map_or(most, ShmLink::sleep_limit));
    let verbs = mesh.into_iter().flat_map(|mesh| &mesh.verbs).flat_map(VerbsLink::fds);
    let switch = mesh.into_iter().flat_map(|mesh| &mesh.switch).map(|switch| switch.fd());
    let mut fds = (others.chain(shm.map(ShmLink::fd)).chain(verbs).chain(switch))
        .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
        .chain(mesh.into_iter().flat_map(|mesh| mesh.tcp.interests()));
    let Some(first) = fds.next() else {
        std::thread::sleep(most);
        return Ok(());
    };
    // Enough for all but a wide exchange over TCP, which can afford an allocation.
    let mut few: [_; 32] = std::array::from_fn(|_| first.clone());
    let count = 1 + few[1..].iter_mut().zip(&mut fds).map(|(place, fd)| *place = fd).count();
    let mut many: Vec<_> = fds.collect();
    let fds = if many.is_empty() {
        &mut few[..count]
    } else {
        many.extend(few);
        &mut many
    };
    match ppoll(fds, Some(most.into()), None) {
        Err(nix::Error::EINTR) => Ok(()),
        waited => waited.map(drop).during("wait for the links"),
    }
}
