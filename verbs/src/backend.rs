//! The interface between the public types and a device, which is libibverbs or the simulator.
//!
//! It passes libibverbs' own structures. All code above it (address choice, attribute masks, work
//! request chains) therefore runs unchanged on the simulator, which checks it.

use std::any::Any;
use std::os::fd::RawFd;
use std::sync::Arc;

use crate::{Access, AsyncEvent, Error, Result, ffi};

/// The result of a call that fails with an errno.
pub(crate) type Sys<T> = std::result::Result<T, i32>;

/// An object's address in libibverbs, or its index in the simulator.
pub(crate) type Handle = usize;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Pd,
    Mr,
    Channel,
    Cq,
    Srq,
    Qp,
    Ah,
}

/// The arguments of `ibv_reg_mr`, or of `ibv_reg_dmabuf_mr` if `dma_buf` is set.
#[derive(Clone, Copy)]
pub(crate) struct MrInit {
    /// The address by which work requests name the first byte.
    pub(crate) addr: u64,
    pub(crate) bytes: usize,
    pub(crate) access: Access,
    pub(crate) dma_buf: Option<DmaBuf>,
}

pub(crate) struct Keys {
    pub(crate) local: u32,
    pub(crate) remote: u32,
}

/// The arguments of `ibv_create_qp`.
#[derive(Clone, Copy, Default)]
pub(crate) struct QpInit {
    pub(crate) pd: Handle,
    pub(crate) send_cq: Handle,
    pub(crate) recv_cq: Handle,
    pub(crate) srq: Option<Handle>,
    pub(crate) cap: ffi::ibv_qp_cap,
    /// Whether it is for unreliable datagrams, and not a reliable connection.
    pub(crate) is_datagram: bool,
}

/// A linked list of work requests that is being posted.
pub(crate) struct Chain<R> {
    pub(crate) first: *mut R,
    /// A post that fails points this at the first request that it refused.
    pub(crate) bad: *mut R,
}

/// Where a range lies in a dma-buf.
#[derive(Clone, Copy)]
pub(crate) struct DmaBuf {
    pub(crate) fd: RawFd,
    pub(crate) offset: u64,
}

/// One open device.
///
/// The `unsafe` methods require each handle to be a live one, of the right kind, from this device.
/// Each chain of work requests must be valid and end in null. The posts return 0 or an errno.
pub(crate) trait Backend: Any + Send + Sync {
    fn query_device(&self) -> Sys<ffi::ibv_device_attr>;
    fn query_port(&self, port: u8) -> Sys<ffi::ibv_port_attr>;
    fn query_gid(&self, port: u8, index: u8) -> Sys<ffi::ibv_gid_entry>;
    /// Returns the key in host byte order.
    fn query_pkey(&self, port: u8, index: u16) -> Sys<u16>;
    /// The port's rate, if the device knows it more exactly than `ibv_port_attr` can express.
    fn port_gbps(&self, port: u8) -> Option<f64>;
    /// Where this device's packet sequence numbers start.
    fn psn_seed(&self) -> u32;
    fn take_async_event(&self) -> Sys<Option<AsyncEvent>>;

    fn alloc_pd(&self) -> Sys<Handle>;
    fn create_channel(&self) -> Sys<(Handle, Option<RawFd>)>;
    /// A device without dma-buf support fails any dma-buf with `EOPNOTSUPP` or `EPROTONOSUPPORT`.
    /// One with that support fails a descriptor of -1 with `EBADF`.
    unsafe fn register(&self, pd: Handle, init: MrInit) -> Sys<(Handle, Keys)>;
    unsafe fn create_cq(&self, depth: i32, channel: Option<Handle>) -> Sys<Handle>;
    unsafe fn create_srq(&self, pd: Handle, attr: ffi::ibv_srq_attr) -> Sys<Handle>;
    /// Returns the queue pair's number too, and writes what was granted to `init.cap`.
    unsafe fn create_qp(&self, init: &mut QpInit) -> Sys<(Handle, u32)>;
    unsafe fn modify_qp(&self, qp: Handle, attr: ffi::ibv_qp_attr, mask: u32) -> Sys<()>;
    /// This and `set_ece` fail with `EOPNOTSUPP` if the library or the provider has no ECE.
    unsafe fn query_ece(&self, qp: Handle) -> Sys<ffi::ibv_ece>;
    unsafe fn set_ece(&self, qp: Handle, ece: ffi::ibv_ece) -> Sys<()>;
    unsafe fn destroy(&self, kind: Kind, handle: Handle) -> Sys<()>;

    unsafe fn post_send(&self, qp: Handle, chain: &mut Chain<ffi::ibv_send_wr>) -> i32;
    unsafe fn post_recv(&self, qp: Handle, chain: &mut Chain<ffi::ibv_recv_wr>) -> i32;
    unsafe fn post_srq_recv(&self, srq: Handle, chain: &mut Chain<ffi::ibv_recv_wr>) -> i32;
    /// Returns how many entries it filled, or a negative number.
    unsafe fn poll_cq(&self, cq: Handle, into: &mut [ffi::ibv_wc]) -> i32;
    unsafe fn arm_cq(&self, cq: Handle) -> Sys<()>;
    /// Takes and acknowledges one event, if there is one.
    unsafe fn take_cq_event(&self, channel: Handle) -> Sys<bool>;
}

/// Owns one handle, and keeps alive the objects that it was made from.
pub(crate) struct Object {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) handle: Handle,
    /// `None` once destruction has been tried, and for a handle that is not ours to destroy.
    kind: Option<Kind>,
    parents: Vec<Arc<Object>>,
}

impl Object {
    pub(crate) fn new(
        backend: &Arc<dyn Backend>,
        kind: Kind,
        handle: Handle,
        parents: Vec<Arc<Object>>,
    ) -> Object {
        Object { backend: Arc::clone(backend), handle, kind: Some(kind), parents }
    }

    /// Wraps a handle that the program goes on owning, and that is never destroyed here.
    pub(crate) fn borrowed(backend: &Arc<dyn Backend>, handle: Handle) -> Object {
        Object { backend: Arc::clone(backend), handle, kind: None, parents: Vec::new() }
    }

    /// Refuses an object of another device, whose handle would mean something else here.
    pub(crate) fn check_device(&self, backend: &Arc<dyn Backend>, what: &str) -> Result<()> {
        if Arc::ptr_eq(&self.backend, backend) {
            return Ok(());
        }
        Err(Error::invalid(format!("the {what} belongs to another open device")))
    }

    /// Destroys the handle, which must not be used again. If the device refuses, the object
    /// lives on there, so its parents are leaked.
    pub(crate) fn destroy(&mut self) -> Result<()> {
        let Some(kind) = self.kind.take() else { return Ok(()) };
        // SAFETY: the handle is ours, and taking `kind` means that this runs once.
        unsafe { self.backend.destroy(kind, self.handle) }.map_err(|errno| {
            std::mem::forget((std::mem::take(&mut self.parents), Arc::clone(&self.backend)));
            let call = match kind {
                Kind::Pd => "ibv_dealloc_pd",
                Kind::Mr => "ibv_dereg_mr",
                Kind::Channel => "ibv_destroy_comp_channel",
                Kind::Cq => "ibv_destroy_cq",
                Kind::Srq => "ibv_destroy_srq",
                Kind::Qp => "ibv_destroy_qp",
                Kind::Ah => "ibv_destroy_ah",
            };
            Error::call(call, errno, format!("{kind:?} leaked").to_lowercase())
        })
    }
}

/// Whether a call has failed as all do once the kernel has taken the device away.
pub(crate) fn is_removal(outcome: Sys<()>) -> bool {
    matches!(outcome, Err(libc::EIO | libc::ENODEV))
}

impl Drop for Object {
    fn drop(&mut self) {
        // A failure has already leaked what must stay alive, and there is nobody to tell.
        let _ = self.destroy();
    }
}
