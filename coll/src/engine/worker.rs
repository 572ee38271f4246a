//! What a sweep asks of whoever touches a call's payload: the CPU, or a GPU.

use ringspan_proto::limits::to_usize;
use ringspan_proto::{Channel, Mesh, Result, Sent, Transfer};

use super::pairing::Pairer;
use super::{Executor, Stager, Stats, Typed};
use crate::kernel::{Access, Reduction};

/// The ready part of a send.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct Outgoing<'a> {
    /// The task's slot in the window, and how many unfinished ones are older.
    pub(crate) slot: usize,
    pub(crate) age: usize,
    pub(crate) channel: Channel,
    pub(crate) transfer: Transfer<'a>,
    pub(crate) issued: u64,
    pub(crate) ready: u64,
}

/// One chunk's copy or reduction.
pub(crate) struct Work<'a> {
    pub(crate) slot: usize,
    /// The length of the source, by which the task advances.
    pub(crate) bytes: u64,
    pub(crate) elems: u64,
    /// `None` for a copy.
    pub(crate) reduction: Option<&'a Reduction>,
    pub(crate) into: Typed<*mut u8>,
    pub(crate) from: Typed<*const u8>,
    pub(crate) with: Option<Typed<*const u8>>,
    pub(crate) access: Access,
}

/// The safety contracts are those of [`Mesh::send`] and [`Executor`], and last until the work is
/// finished.
pub(crate) trait Worker {
    /// Whether work finishes later, when [`Worker::poll_finished`] says so, and not at once.
    const QUEUES: bool = false;
    /// The most local work between two looks at the links.
    const LOCAL_BYTES: u64 = 128 << 10;

    /// Whether the sweep may touch the call's memory.
    fn begin_sweep(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Whether no more work can be taken just now.
    fn is_busy(&self) -> bool;

    unsafe fn send(
        &mut self,
        send: &Outgoing<'_>,
        mesh: &mut Mesh,
        stats: &mut Stats,
    ) -> Result<Option<Sent>>;

    /// Sends, and does `work`, which is a streamed copy, whether or not the link takes anything.
    /// The two may be done in any order, so the work must not write what is sent.
    unsafe fn send_beside(
        &mut self,
        send: &Outgoing<'_>,
        work: Work<'_>,
        mesh: &mut Mesh,
        stats: &mut Stats,
    ) -> Result<Option<Sent>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run(work).and_then(|()| self.send(send, mesh, stats)) }
    }

    /// The link is finished with the first `done` bytes of a slot's send, which may be all.
    fn handle_released(&mut self, _slot: usize, _done: u64, _is_all: bool) {}

    /// Works on the chunk that a channel has shown, and gives it back.
    unsafe fn receive(
        &mut self,
        work: Work<'_>,
        chunk: (Channel, &Transfer<'_>),
        mesh: &mut Mesh,
        stats: &mut Stats,
    ) -> Result<()>;

    /// Takes note of a chunk that the link has put in its final place.
    fn handle_placed(&mut self, _slot: usize, _bytes: u64) -> Result<()> {
        Ok(())
    }

    unsafe fn run(&mut self, work: Work<'_>) -> Result<()>;

    /// The slot of the oldest work, and its bytes, once that has finished.
    fn poll_finished(&mut self, _mesh: &mut Mesh) -> Option<(usize, Result<u64>)> {
        None
    }
}

impl<E: Executor> Worker for E {
    #[inline]
    fn is_busy(&self) -> bool {
        Executor::is_busy(self)
    }

    #[inline]
    unsafe fn send(
        &mut self,
        send: &Outgoing<'_>,
        mesh: &mut Mesh,
        stats: &mut Stats,
    ) -> Result<Option<Sent>> {
        let Outgoing { channel, transfer, issued, ready, .. } = send;
        // SAFETY: the caller's promise is passed on.
        unsafe { mesh.send(*channel, transfer, *issued, *ready, &mut Stager(self, stats)) }
    }

    unsafe fn send_beside(
        &mut self,
        send: &Outgoing<'_>,
        work: Work<'_>,
        mesh: &mut Mesh,
        stats: &mut Stats,
    ) -> Result<Option<Sent>> {
        let Outgoing { channel, transfer, issued, ready, .. } = send;
        let mut mover = Pairer { stager: Stager(self, stats), streamed: Some((&work).into()) };
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let sent = mesh.send(*channel, transfer, *issued, *ready, &mut mover)?;
            if mover.streamed.is_some() {
                self.run(work)?;
            }
            Ok(sent)
        }
    }

    #[inline]
    unsafe fn receive(
        &mut self,
        work: Work<'_>,
        (channel, transfer): (Channel, &Transfer<'_>),
        mesh: &mut Mesh,
        _: &mut Stats,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run(work)? };
        mesh.release(channel, transfer)
    }

    #[inline(always)]
    unsafe fn run(&mut self, work: Work<'_>) -> Result<()> {
        let Work { bytes, elems, into, from, with, access, .. } = work;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match work.reduction {
                Some(by) => self.reduce(by, into, from, with, to_usize(elems), access),
                None => self.copy(into.0, from.0, to_usize(bytes), access),
            }
        }
        Ok(())
    }
}
