//! Does the copies and reductions of a call, and counts them.

use ringspan_proto::Mover;

use crate::kernel::{self, Access, Form, Move, Reduction};

/// How many bytes of payload this rank has copied, and how many it was spared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Calls that were started, sends and receives included.
    pub calls: u64,
    /// Bytes sent to other ranks.
    pub sent_bytes: u64,
    /// Of those, the ones that were first copied into a slot.
    pub staged_bytes: u64,
    /// Received bytes that the NIC or the kernel put in their final place.
    pub placed_bytes: u64,
    /// Received bytes that were copied to their final place.
    pub copied_bytes: u64,
    /// Received bytes that were read by a reduction.
    pub reduced_bytes: u64,
    /// Bytes that were copied or reduced from this rank's own memory.
    pub local_bytes: u64,
    /// Bytes of calls on GPU memory that were sent or received by way of host memory.
    pub through_host_bytes: u64,
}

/// A source or destination of [`Executor::reduce`].
pub(crate) type Typed<P> = (P, Form);

/// Touches payload on the engine's behalf.
pub(crate) trait Executor {
    /// # Safety
    ///
    /// As for [`std::ptr::copy_nonoverlapping`].
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize, access: Access);

    /// # Safety
    ///
    /// As for [`kernel::copy_pair`].
    unsafe fn copy_pair(&mut self, cached: Move, streamed: Move) {
        for (Move { to, from, bytes }, access) in
            [(cached, Access::Cached), (streamed, Access::Streamed)]
        {
            // SAFETY: the caller's promise is passed on.
            unsafe { self.copy(to, from, bytes, access) }
        }
    }

    /// # Safety
    ///
    /// As for [`Reduction::apply`].
    unsafe fn reduce(
        &mut self,
        reduction: &Reduction,
        into: Typed<*mut u8>,
        from: Typed<*const u8>,
        with: Option<Typed<*const u8>>,
        elems: usize,
        access: Access,
    );

    /// Whether work is under way that must end before the engine may go on.
    fn is_busy(&self) -> bool {
        false
    }
}

/// Does the work at once, on the calling thread.
pub(crate) struct Cpu;

impl Executor for Cpu {
    #[inline]
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize, access: Access) {
        // SAFETY: the caller's promise is passed on.
        unsafe { kernel::copy(to, from, bytes, access) }
    }

    unsafe fn copy_pair(&mut self, cached: Move, streamed: Move) {
        // SAFETY: the caller's promise is passed on.
        unsafe { kernel::copy_pair(cached, streamed) }
    }

    #[inline(always)]
    unsafe fn reduce(
        &mut self,
        reduction: &Reduction,
        into: Typed<*mut u8>,
        from: Typed<*const u8>,
        with: Option<Typed<*const u8>>,
        elems: usize,
        access: Access,
    ) {
        // SAFETY: the caller's promise is passed on.
        unsafe { reduction.apply(into, from, with, elems, access) }
    }
}

/// Lets a link fill its slots through the executor.
pub(crate) struct Stager<'a, E>(pub(crate) &'a mut E, pub(crate) &'a mut Stats);

impl<E: Executor> Mover for Stager<'_, E> {
    #[inline]
    unsafe fn copy(&mut self, to: *mut u8, from: *const u8, bytes: usize, streaming: bool) {
        self.1.staged_bytes += bytes as u64;
        let access = if streaming { Access::Streamed } else { Access::Cached };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.copy(to, from, bytes, access) }
    }
}
