//! Memory that other ranks read and write with no call by its owner.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use ringspan_element::Op;
use ringspan_proto::control::{Cause, Departure, Stall, Timeout};
use ringspan_proto::limits::to_usize;
use ringspan_proto::window::{Client, Exposed, Operation, Server, Setback};
use ringspan_proto::{Generation, Peer, PeerTable};

use super::{Buffer, Communicator};
use crate::bootstrap::Membership;
use crate::call::{Purpose, Request};
use crate::error::{Error, Member, Result};
use crate::failure::report;

/// What other ranks may do with a [`Window`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// They may read it.
    Read,
    /// They may write it too.
    ReadWrite,
}

/// A rank's memory that the others read and write, and its own way to theirs.
///
/// An access is over when it returns, and needs no call by the owner. Over RDMA the NICs do it. Otherwise, and if RDMA
/// fails, a thread of the owner answers over TCP. Accesses that overlap may mix their bytes, so order them with a
/// message or a collective. For that reason a window lends no slice, and its owner reads and writes it as peers do.
///
/// A window is independent of its communicator. It may be used on another thread, and goes on among the ranks that are
/// left when that has failed.
///
/// ```
/// use ringspan::{Access, Communicator, Window};
///
/// let mut comm = Communicator::from_env()?;
/// let mut window = Window::new(comm.alloc::<u64>(comm.size())?, Access::ReadWrite);
/// comm.expose(&mut window)?;
/// // Every rank signs the window of rank 0.
/// window.write(0, comm.rank(), &[7])?;
/// comm.barrier()?;
/// let buffer = window.revoke()?;
/// assert!(comm.rank() > 0 || buffer.iter().all(|signature| *signature == 7));
/// # Ok::<(), ringspan::Error>(())
/// ```
pub struct Window<T> {
    /// It is leaked if it cannot be taken back from the NICs.
    buffer: ManuallyDrop<Buffer<T>>,
    access: Access,
    group: Option<Group>,
    /// Why the memory is lost to the NICs, if it is.
    stuck: Option<Error>,
}

/// The ranks that a window is exposed to.
struct Group {
    rank: usize,
    peer_table: Arc<PeerTable>,
    /// For each rank, the size of its window, and 1 if that may be written.
    windows: Vec<[u64; 2]>,
    timeout: Timeout,
    /// A group of one needs neither.
    links: Option<(Client, Server)>,
    generation: Generation,
}

impl Communicator {
    /// Exposes every rank's window to the others. All ranks must call this, and their windows may differ in length and
    /// rights, or be empty. A window that was exposed to another group is withdrawn from that.
    ///
    /// # Errors
    ///
    /// As for a collective. [`Error::System`] on all ranks if a host refuses a thread or a descriptor, which does not harm the
    /// communicator. The window keeps its contents in any case.
    pub fn expose<T: Pod>(&mut self, window: &mut Window<T>) -> Result<()> {
        let exposed = window.exposed();
        let mut windows = vec![[0; 2]; self.size()];
        let seq = self.driver.enter()?.rank().next_collective();
        self.run(
            &Request::all_gather(&[[exposed.bytes, exposed.is_writable.into()]], &mut windows)
                .serving(Purpose::Expose),
        )?;
        // No rank of this group is still using the old windows now.
        let opened = window.withdraw().and_then(|()| self.open_group(seq, exposed, windows));
        let mut all_have = [u8::from(opened.is_ok())];
        let opened = opened.map(|group| window.group = Some(group));
        let agreed = self
            .run(&Request::all_reduce_in_place(&mut all_have, Op::Min).serving(Purpose::Expose));
        let elsewhere =
            || Error::system("expose: another rank's host has refused what its window needs");
        let outcome =
            agreed.and(opened).and_then(|()| (all_have == [1]).then_some(()).ok_or_else(elsewhere));
        if outcome.is_err() {
            window.withdraw()?;
        }
        outcome
    }

    fn open_group(&self, seq: u64, exposed: Exposed, windows: Vec<[u64; 2]>) -> Result<Group> {
        let driver = self.driver.lock();
        let (own, parent, transports) =
            (driver.rank().own(), driver.rank().peer_table(), driver.rank().transports());
        let peer_table =
            Arc::new(PeerTable { job: parent.name_subgroup(seq, 0), peers: parent.peers.clone() });
        let links = driver.service().filter(|_| own.size > 1).map(|service| {
            let service = service.open(own.rank, Arc::clone(&peer_table));
            let started =
                Membership::await_start(service, || Ok(()))?.map_err(report::explain_startup)?;
            let service =
                started.service.ok_or_else(|| Error::system("the group has no control plane"))?;
            let nics = Vec::from_iter(transports.iter().flat_map(|it| it.nics()).cloned());
            // SAFETY: the window makes no slice of its buffer, and frees that only after the server has stopped.
            let server = unsafe { Server::start(service, own.rank, exposed, nics.clone()) }
                .map_err(Error::system)?;
            let transport = |rank| transports.iter().find(|it| it.reaches(Peer::Rank(rank)));
            let uses_rdma =
                (0..own.size).map(|rank| transport(rank).is_some_and(|it| !it.nics().is_empty()));
            Ok((Client::new(&server, nics, uses_rdma), server))
        });
        let (timeout, generation) = (driver.rank().watch().timeout(), Generation::current());
        Ok(Group {
            rank: self.rank(),
            links: links.transpose()?,
            peer_table,
            windows,
            timeout,
            generation,
        })
    }
}

impl<T: Pod> Window<T> {
    /// Takes a buffer over. Nobody can reach it until it is [exposed](Communicator::expose).
    pub fn new(buffer: Buffer<T>, access: Access) -> Window<T> {
        Window { buffer: ManuallyDrop::new(buffer), access, group: None, stuck: None }
    }

    /// The length of a rank's window, if this one is exposed to such a rank.
    pub fn len_of(&self, rank: usize) -> Option<usize> {
        let [bytes, _] = self.group.as_ref()?.windows.get(rank)?;
        Some(to_usize(*bytes).checked_div(size_of::<T>()).unwrap_or(0))
    }

    /// Whether this rank's last access to a rank went by RDMA.
    pub fn uses_rdma(&self, rank: usize) -> bool {
        let links = self
            .group
            .as_ref()
            .filter(|group| rank < group.windows.len())
            .and_then(|group| group.links.as_ref());
        links
            .zip(u32::try_from(rank).ok())
            .is_some_and(|((client, _), rank)| client.uses_rdma(rank))
    }

    /// Sets how long an access may go without progress. [`Communicator::expose`] sets it to the communicator's.
    pub fn set_timeout(&mut self, time: Duration) {
        self.group
            .iter_mut()
            .for_each(|group| group.timeout = Timeout { time, is_overridden: true });
    }

    /// Fills `data` from a rank's window, from the element `offset` on. Over RDMA, a [`Buffer`] is filled in place.
    ///
    /// # Errors
    ///
    /// [`Error::Argument`] if the window is not exposed, or the rank or the range is out of bounds. [`Error::Lost`] if the
    /// owner has revoked its window or is gone, and [`Error::Timeout`] or [`Error::Link`] if it cannot be reached. `data` is then
    /// undefined. No error harms the window or its communicator.
    pub fn read(&mut self, rank: usize, offset: usize, data: &mut [T]) -> Result<()> {
        let local = std::ptr::slice_from_raw_parts_mut(data.as_mut_ptr().cast(), size_of_val(data));
        // SAFETY: the slice is borrowed exclusively, and any bytes are valid `T`s.
        unsafe { self.access(Operation::Read, rank, offset, local) }
    }

    /// Copies `data` to a rank's window, from the element `offset` on.
    ///
    /// # Errors
    ///
    /// As for [`Window::read`], and [`Error::Argument`] if another rank's window may only be read. After any other error, the
    /// range may be written in part. An owner that was held up discards what it had not begun to store.
    pub fn write(&mut self, rank: usize, offset: usize, data: &[T]) -> Result<()> {
        let local =
            std::ptr::slice_from_raw_parts_mut(data.as_ptr().cast_mut().cast(), size_of_val(data));
        // SAFETY: the slice is borrowed, and is only read.
        unsafe { self.access(Operation::Write, rank, offset, local) }
    }

    /// Ends the other ranks' access, and gives the buffer back. It needs no other rank. Accesses that are under way fail.
    /// Dropping a window ends them too.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if a NIC refuses to give the memory up. It is then leaked, since a peer could still write it.
    pub fn revoke(mut self) -> Result<Buffer<T>> {
        self.withdraw()?;
        // SAFETY: nothing else can reach the buffer any more, and the window, which now owns nothing else, is forgotten.
        let buffer = unsafe { ManuallyDrop::take(&mut self.buffer) };
        std::mem::forget(self);
        Ok(buffer)
    }

    fn exposed(&self) -> Exposed {
        let (start, bytes) = self.buffer.range();
        Exposed {
            start: start.expose_provenance(),
            bytes: bytes as u64,
            is_writable: self.access == Access::ReadWrite,
        }
    }

    /// # Safety
    ///
    /// As for [`Client::access`].
    unsafe fn access(
        &mut self,
        operation: Operation,
        rank: usize,
        offset: usize,
        local: *mut [u8],
    ) -> Result<()> {
        let call = if operation == Operation::Read { "read" } else { "write" };
        let (refuse, (start, _)) = (|reason| Error::Argument { call, reason }, self.buffer.range());
        let group =
            self.group.as_mut().ok_or_else(|| refuse("the window is not exposed".to_owned()))?;
        if group.generation.is_inherited() {
            return Err(Error::system("a forked child cannot use its parent's window"));
        }
        let (peer, first) =
            group.check(operation, rank, offset, local.len(), size_of::<T>()).map_err(refuse)?;
        match &mut group.links {
            _ if local.is_empty() => Ok(()),
            Some((client, _)) if rank != group.rank => {
                // SAFETY: the caller's promise is passed on.
                let outcome =
                    unsafe { client.access(operation, (peer, first), local, group.timeout.time) };
                outcome.map_err(|setback| group.explain(call, peer, setback))
            }
            _ => {
                let (own, other) = (start.wrapping_add(to_usize(first)), local.cast::<u8>());
                let (from, to) =
                    if operation == Operation::Read { (own, other) } else { (other, own) };
                // SAFETY: the range lies in the buffer, of which no slice exists. Only the kernel and NICs access it
                // meanwhile, which at worst mixes bytes, and any bytes are valid.
                unsafe { to.copy_from_nonoverlapping(from, local.len()) };
                Ok(())
            }
        }
    }
}

impl<T> Window<T> {
    /// Leaves its group. If this succeeds, nobody else can reach the buffer.
    fn withdraw(&mut self) -> Result<()> {
        if self.group.as_ref().is_some_and(|group| group.generation.is_inherited()) {
            // A forked child has no thread to stop, and shares the pages with its parent.
            std::mem::forget(self.group.take());
            self.stuck = Some(Error::system("a forked child cannot use its parent's window"));
        }
        if let Some((client, server)) = self.group.take().and_then(|group| group.links) {
            drop(client);
            let stuck =
                |error| Error::system(format!("a window's memory cannot be taken back: {error}"));
            self.stuck = server.stop().map_err(stuck).err();
        }
        self.stuck.clone().map_or(Ok(()), Err)
    }
}

impl Group {
    /// Gives the rank, and the offset in bytes.
    fn check(
        &self,
        operation: Operation,
        rank: usize,
        offset: usize,
        bytes: usize,
        elem_bytes: usize,
    ) -> std::result::Result<(u32, u64), String> {
        let found = u32::try_from(rank).ok().zip(self.windows.get(rank));
        let last = self.windows.len() - 1;
        let (peer, &[size, is_writable]) = found
            .ok_or_else(|| format!("the owner is {rank}, but the group has ranks 0 to {last}"))?;
        if operation == Operation::Write && is_writable == 0 && rank != self.rank {
            return Err(format!("the window of rank {rank} may only be read"));
        }
        let first = offset
            .checked_mul(elem_bytes)
            .filter(|first| first.checked_add(bytes).is_some_and(|end| end as u64 <= size));
        first.map(|first| (peer, first as u64)).ok_or_else(|| {
            let [len, room] = [bytes, to_usize(size)].map(|bytes| bytes / elem_bytes.max(1));
            format!(
                "{len} elements from {offset} on do not fit the {room} of the window of rank {rank}"
            )
        })
    }

    fn explain(&self, call: &'static str, rank: u32, setback: Setback) -> Error {
        let own = u32::try_from(self.rank).unwrap_or(u32::MAX);
        let cause = match setback {
            Setback::Gone(Departure::Left(_)) => {
                let rank = Member::new(rank as usize, &self.peer_table.peers[rank as usize]);
                return Error::Lost {
                    call: report::unnumbered(call),
                    rank,
                    reason: "it has revoked its window".into(),
                };
            }
            Setback::Gone(how) => Cause::Lost { rank, how },
            Setback::Timeout => Cause::Timeout { rank, state: Stall::Silent, after: self.timeout },
            Setback::Link(error) => {
                Cause::Link { rank: own, peer: Some(rank), reason: error.to_string() }
            }
        };
        report::explain_in(report::unnumbered(call), cause, Some(&self.peer_table))
    }
}

impl<T> Drop for Window<T> {
    fn drop(&mut self) {
        if self.withdraw().is_ok() {
            // SAFETY: nothing else can reach the buffer any more, and the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.buffer) };
        }
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({} bytes, {:?})", self.buffer.range().1, self.access)
    }
}
