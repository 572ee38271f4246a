//! What the backend needs of a GPU. `driver` has the real one, and the simulator a model.

use std::ffi::c_void;
use std::fmt::Debug;
use std::sync::Arc;

use ringspan_gdr::{Form, Move, Reduction, Result, Scope};
use ringspan_proto::memory::{Mapper, RegionGuard};
use ringspan_proto::transport::Copier;

use super::scratch::ScratchPool;
use crate::call::Span;

/// A device address, and how the elements there are stored.
pub(crate) type Operand = (u64, Form);

/// Host memory that a GPU can reach, until this is dropped.
pub(crate) trait PinnedPages: Send {
    fn start(&self) -> *mut u8;
}

/// A method that has the name of one of [`ringspan_gdr::Device`] has its meaning.
pub(crate) trait Device: Debug + Send {
    /// The number of the allocation that holds a range, which is not empty. It is an
    /// [invalid](ringspan_gdr::Error::Invalid) argument unless this GPU may use all of that.
    fn locate(&self, span: Span) -> Result<u64>;

    /// Allocates zeroed memory, and gives its allocation's number too.
    fn alloc(&self, bytes: u64) -> Result<(RegionGuard, u64)>;

    fn alloc_pinned(&self, bytes: u64) -> Result<Box<dyn PinnedPages>>;

    /// The one pool that this process has for this GPU.
    fn scratch_pool(&self) -> Arc<ScratchPool>;

    fn queue(&self) -> Result<Box<dyn Queue>>;

    fn pci_address(&self) -> &str;

    /// Whether a NIC's writes can be made visible to `scope`.
    fn can_flush(&self, scope: Scope) -> bool;

    fn flush(&self, scope: Scope) -> Result<()>;

    fn mapper(&self) -> Mapper;

    /// What copies between pinned host memory and the transports' own.
    fn host_copier(&self) -> Box<dyn Copier + Send>;
}

/// Each unsafe method has the meaning and the safety contract of that of [`ringspan_gdr::Queue`].
pub(crate) trait Queue: Send {
    unsafe fn after(&mut self, stream: *mut c_void) -> Result<()>;

    unsafe fn copy(&mut self, to: u64, from: u64, bytes: u64) -> Result<()>;

    unsafe fn reduce(
        &mut self,
        reduction: &Reduction,
        into: Operand,
        from: Operand,
        with: Option<Operand>,
        elems: u64,
    ) -> Result<()>;

    unsafe fn copy_all(&mut self, moves: &[Move]) -> Result<()>;

    unsafe fn reduce_all(
        &mut self,
        reduction: &Reduction,
        into: Operand,
        sources: &[u64],
        elems: u64,
    ) -> Result<()>;

    /// Says whether the oldest piece of work has finished, and if so forgets it. There must be one.
    fn pop_finished(&mut self) -> Result<bool>;

    unsafe fn abandon(
        &mut self,
        streams: &[*mut c_void],
        addresses: &[u64],
        kept: Box<dyn Send>,
    ) -> Result<()>;
}
