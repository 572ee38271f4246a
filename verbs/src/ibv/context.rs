//! [`Backend`] on libibverbs. A handle is the address of the library's object.

mod extras;

use std::ffi::{CStr, OsStr, c_char};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io, process, ptr};

use super::library::Library;
use crate::backend::{Backend, Chain, DmaBuf, Handle, Keys, Kind, MrInit, QpInit, Sys, is_removal};
use crate::event::Subject;
use crate::{AsyncEvent, Error, Result, ffi};

/// Calls `visit` with the names and the addresses of this host's devices, in the same order. The
/// addresses are valid only during that call, but a device that it opens stays valid.
fn with_devices<T>(
    visit: impl FnOnce(Vec<String>, &[*mut ffi::ibv_device]) -> Result<T>,
) -> Result<T> {
    let library = Library::get()?;
    let mut len = 0;
    // SAFETY: `len` is a valid place for the count.
    let list = match created(|| unsafe { (library.ibv_get_device_list)(&mut len) }) {
        Ok(list) => list,
        // The kernel has no RDMA support.
        Err(libc::ENOSYS) => return visit(Vec::new(), &[]),
        Err(errno) => return Err(Error::call("ibv_get_device_list", errno, "all devices")),
    };
    // SAFETY: the list is ours, and holds `len` devices until it is freed at the end.
    unsafe {
        let devices = std::slice::from_raw_parts(list, usize::try_from(len).unwrap_or(0));
        let names = devices.iter().map(|&it| text(&(*it).name).to_string_lossy().into_owned());
        let result = visit(names.collect(), devices);
        (library.ibv_free_device_list)(list);
        result
    }
}

pub(crate) fn device_names() -> Result<Vec<String>> {
    with_devices(|names, _| Ok(names))
}

/// An open `ibv_context`.
pub(crate) struct Context {
    library: &'static Library,
    pub(crate) raw: *mut ffi::ibv_context,
    /// Whether the program opened it, and so closes it and reads its events.
    is_borrowed: bool,
    /// The provider's data path, which the C header reaches through inline functions.
    ops: DataPath,
    sysfs: PathBuf,
    /// The id of the process that made this. A forked child shares our kernel objects, so it must
    /// not destroy them.
    owner: u32,
}

type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> i32;

struct DataPath {
    post_send: Post<ffi::ibv_qp, ffi::ibv_send_wr>,
    post_recv: Post<ffi::ibv_qp, ffi::ibv_recv_wr>,
    post_srq_recv: Post<ffi::ibv_srq, ffi::ibv_recv_wr>,
    poll_cq: unsafe extern "C" fn(*mut ffi::ibv_cq, i32, *mut ffi::ibv_wc) -> i32,
    req_notify_cq: unsafe extern "C" fn(*mut ffi::ibv_cq, i32) -> i32,
}

impl DataPath {
    fn new(ops: &ffi::ibv_context_ops) -> Option<DataPath> {
        Some(DataPath {
            post_send: ops.post_send?,
            post_recv: ops.post_recv?,
            post_srq_recv: ops.post_srq_recv?,
            poll_cq: ops.poll_cq?,
            req_notify_cq: ops.req_notify_cq?,
        })
    }
}

// SAFETY: libibverbs objects may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: libibverbs and its providers lock internally.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn open(name: &str) -> Result<Context> {
        let library = Library::get()?;
        let fail = |errno| Error::call("ibv_open_device", errno, name);
        let raw = with_devices(|present, devices| {
            let Some(index) = present.iter().position(|other| other == name) else {
                return Err(Error::NoDevice { name: name.into(), present });
            };
            // SAFETY: the list keeps the device alive during this call.
            created(|| unsafe { (library.ibv_open_device)(devices[index]) }).map_err(fail)
        })?;
        // SAFETY: `raw` is open. It is closed here on failure, or else when `context` is dropped.
        unsafe {
            let (_, mut context) = Context::borrow(raw).inspect_err(|_| {
                (library.ibv_close_device)(raw);
            })?;
            context.is_borrowed = false;
            set_nonblocking((*raw).async_fd).map_err(fail)?;
            Ok(context)
        }
    }

    /// Wraps an open context without changing anything in it, and returns its device's name too.
    ///
    /// # Safety
    ///
    /// `raw` is open, and stays so for as long as the result lives.
    pub(crate) unsafe fn borrow(raw: *mut ffi::ibv_context) -> Result<(String, Context)> {
        let library = Library::get()?;
        // SAFETY: an open context keeps its device alive, and these fields never change.
        let (device, ops) = unsafe { (&*(*raw).device, DataPath::new(&(*raw).ops)) };
        let name = text(&device.name).to_string_lossy().into_owned();
        check_transport(&name, device.transport_type)?;
        let ops = ops.ok_or_else(|| Error::call("ibv_open_device", libc::EOPNOTSUPP, &name))?;
        let (sysfs, owner) = (text(&device.ibdev_path).into(), process::id());
        Ok((name, Context { library, raw, is_borrowed: true, ops, sysfs, owner }))
    }

    /// The device's folder under `/sys/class/infiniband`.
    pub(crate) fn sysfs(&self) -> &Path {
        &self.sysfs
    }

    /// The traffic class that the administrator has set for all of a port's connections. Only
    /// NVIDIA's own driver has this file. Its further lines are rules for particular addresses, which
    /// the driver applies by itself.
    pub(crate) fn traffic_class(&self, port: u8) -> Option<u8> {
        let rules = fs::read_to_string(self.sysfs.join(format!("tc/{port}/traffic_class"))).ok()?;
        rules.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok())
    }
}

/// Refuses devices that are neither InfiniBand nor RoCE. They have active ports too, so without
/// this check they would fail only at the first connection.
fn check_transport(name: &str, transport: ffi::ibv_transport_type) -> Result<()> {
    let kind = match transport {
        ffi::IBV_TRANSPORT_IB => return Ok(()),
        ffi::IBV_TRANSPORT_IWARP => {
            "an iWARP device, which connects only through rdma_cm (an Intel E810 can be switched to RoCE)"
        }
        _ => "a device without reliable-connected queue pairs, such as EFA or usNIC",
    };
    let reason = format!("it is {kind}; only InfiniBand and RoCE are supported");
    Err(Error::NoPort { device: name.into(), reason })
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.is_borrowed && self.owner == process::id() {
            // SAFETY: every object of this context holds it alive, so none is left.
            unsafe { (self.library.ibv_close_device)(self.raw) };
        }
    }
}

impl Backend for Context {
    fn query_device(&self) -> Sys<ffi::ibv_device_attr> {
        // SAFETY: the context is open and `attr` is writable.
        queried(|attr| unsafe { (self.library.ibv_query_device)(self.raw, attr) })
    }

    fn query_port(&self, port: u8) -> Sys<ffi::ibv_port_attr> {
        let query = self.library.ibv_query_port;
        // SAFETY: the exported function fills a prefix of the structure, up to `flags`.
        queried(|attr: *mut ffi::ibv_port_attr| unsafe { query(self.raw, port, attr.cast()) })
    }

    fn query_gid(&self, port: u8, index: u8) -> Sys<ffi::ibv_gid_entry> {
        let (query, size) = (self.library._ibv_query_gid_ex, size_of::<ffi::ibv_gid_entry>());
        // SAFETY: the context is open and `entry` is `size` writable bytes.
        queried(|entry| unsafe { query(self.raw, port.into(), index.into(), entry, 0, size) })
    }

    fn query_pkey(&self, port: u8, index: u16) -> Sys<u16> {
        let query = self.library.ibv_query_pkey;
        // SAFETY: the context is open and `pkey` is writable.
        queried(|pkey| unsafe { query(self.raw, port, index.into(), pkey) }).map(u16::from_be)
    }

    fn port_gbps(&self, port: u8) -> Option<f64> {
        // Such as "400 Gb/sec (4X NDR)".
        let rate = fs::read_to_string(self.sysfs.join(format!("ports/{port}/rate"))).ok()?;
        rate.split_whitespace().next()?.parse().ok()
    }

    fn psn_seed(&self) -> u32 {
        self.owner ^ SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |t| t.subsec_nanos())
    }

    fn take_async_event(&self) -> Sys<Option<AsyncEvent>> {
        if self.is_borrowed {
            return Ok(None);
        }
        let mut raw = ffi::ibv_async_event::default();
        // SAFETY: the context is open and `raw` is writable.
        if !taken(|| unsafe { (self.library.ibv_get_async_event)(self.raw, &mut raw) })? {
            return Ok(None);
        }
        let mut event = AsyncEvent { kind: raw.event_type, subject: 0 };
        // SAFETY: the kind selects the union's field, and destroying a queue pair blocks until its
        // events have been acknowledged.
        unsafe {
            event.subject = match event.describe().0 {
                Subject::Port => raw.element.port_num.cast_unsigned(),
                Subject::QueuePair => (*raw.element.qp).qp_num,
                Subject::Other => 0,
            };
            (self.library.ibv_ack_async_event)(&mut raw);
        }
        Ok(Some(event))
    }

    fn alloc_pd(&self) -> Sys<Handle> {
        // SAFETY: the context is open.
        Ok(created(|| unsafe { (self.library.ibv_alloc_pd)(self.raw) })? as Handle)
    }

    fn create_channel(&self) -> Sys<(Handle, Option<RawFd>)> {
        // SAFETY: the context is open, and the channel is used only if it was made.
        unsafe {
            let channel = created(|| (self.library.ibv_create_comp_channel)(self.raw))?;
            if let Err(errno) = set_nonblocking((*channel).fd) {
                (self.library.ibv_destroy_comp_channel)(channel);
                return Err(errno);
            }
            Ok((channel as Handle, Some((*channel).fd)))
        }
    }

    unsafe fn register(&self, pd: Handle, init: MrInit) -> Sys<(Handle, Keys)> {
        let MrInit { addr, bytes, access, dma_buf } = init;
        // SAFETY: `pd` is live, and the kernel checks the range and the descriptor.
        unsafe {
            let mr = if let Some(DmaBuf { fd, offset }) = dma_buf {
                let register = self.library.reg_dmabuf_mr.ok_or(libc::EOPNOTSUPP)?;
                created(|| register(pd as _, offset, bytes, addr, fd, access.bits().cast_signed()))?
            } else {
                // Only this entry point drops optional flags, such as relaxed ordering, on old
                // kernels.
                let register = self.library.ibv_reg_mr_iova2;
                created(|| register(pd as _, addr as _, bytes, addr, access.bits()))?
            };
            Ok((mr as Handle, Keys { local: (*mr).lkey, remote: (*mr).rkey }))
        }
    }

    unsafe fn create_cq(&self, depth: i32, channel: Option<Handle>) -> Sys<Handle> {
        let (create, channel) = (self.library.ibv_create_cq, channel.unwrap_or(0));
        // SAFETY: the channel is live or null.
        Ok(created(|| unsafe { create(self.raw, depth, ptr::null_mut(), channel as _, 0) })?
            as Handle)
    }

    unsafe fn create_srq(&self, pd: Handle, attr: ffi::ibv_srq_attr) -> Sys<Handle> {
        let mut init = ffi::ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: `pd` is live.
        Ok(created(|| unsafe { (self.library.ibv_create_srq)(pd as _, &mut init) })? as Handle)
    }

    unsafe fn create_qp(&self, init: &mut QpInit) -> Sys<(Handle, u32)> {
        let mut attr = ffi::ibv_qp_init_attr {
            send_cq: init.send_cq as _,
            recv_cq: init.recv_cq as _,
            srq: init.srq.unwrap_or(0) as _,
            cap: init.cap,
            qp_type: if init.is_datagram { ffi::IBV_QPT_UD } else { ffi::IBV_QPT_RC },
            ..Default::default()
        };
        // SAFETY: the parents are live, and the queue pair is read only if it was made.
        unsafe {
            let qp = created(|| (self.library.ibv_create_qp)(init.pd as _, &mut attr))?;
            init.cap = attr.cap;
            Ok((qp as Handle, (*qp).qp_num))
        }
    }

    unsafe fn modify_qp(&self, qp: Handle, mut attr: ffi::ibv_qp_attr, mask: u32) -> Sys<()> {
        if self.owner != process::id() {
            return Err(libc::ECHILD);
        }
        // SAFETY: `qp` is live.
        checked(|| unsafe { (self.library.ibv_modify_qp)(qp as _, &mut attr, mask.cast_signed()) })
    }

    unsafe fn query_ece(&self, qp: Handle) -> Sys<ffi::ibv_ece> {
        let query = self.library.query_ece.ok_or(libc::EOPNOTSUPP)?;
        // SAFETY: `qp` is live and `ece` is writable.
        queried(|ece| unsafe { query(qp as _, ece) })
    }

    unsafe fn set_ece(&self, qp: Handle, mut ece: ffi::ibv_ece) -> Sys<()> {
        let set = self.library.set_ece.ok_or(libc::EOPNOTSUPP)?;
        // SAFETY: `qp` is live and `ece` is writable.
        checked(|| unsafe { set(qp as _, &mut ece) })
    }

    unsafe fn destroy(&self, kind: Kind, handle: Handle) -> Sys<()> {
        if self.owner != process::id() {
            return Err(libc::ECHILD);
        }
        // SAFETY: the handle is a live one of this kind.
        let outcome = checked(|| unsafe {
            match kind {
                Kind::Pd => (self.library.ibv_dealloc_pd)(handle as _),
                Kind::Mr => (self.library.ibv_dereg_mr)(handle as _),
                Kind::Channel => (self.library.ibv_destroy_comp_channel)(handle as _),
                Kind::Cq => (self.library.ibv_destroy_cq)(handle as _),
                Kind::Srq => (self.library.ibv_destroy_srq)(handle as _),
                Kind::Qp => (self.library.ibv_destroy_qp)(handle as _),
                Kind::Ah => (self.library.ibv_destroy_ah)(handle as _),
            }
        });
        // When the kernel takes a device away it releases all its objects, and then refuses every call.
        if is_removal(outcome) && is_removal(self.query_device().map(drop)) {
            Ok(())
        } else {
            outcome
        }
    }

    unsafe fn post_send(&self, qp: Handle, chain: &mut Chain<ffi::ibv_send_wr>) -> i32 {
        // SAFETY: `qp` is live and the chain is valid.
        unsafe { (self.ops.post_send)(qp as _, chain.first, &mut chain.bad) }
    }

    unsafe fn post_recv(&self, qp: Handle, chain: &mut Chain<ffi::ibv_recv_wr>) -> i32 {
        // SAFETY: `qp` is live and the chain is valid.
        unsafe { (self.ops.post_recv)(qp as _, chain.first, &mut chain.bad) }
    }

    unsafe fn post_srq_recv(&self, srq: Handle, chain: &mut Chain<ffi::ibv_recv_wr>) -> i32 {
        // SAFETY: `srq` is live and the chain is valid.
        unsafe { (self.ops.post_srq_recv)(srq as _, chain.first, &mut chain.bad) }
    }

    unsafe fn poll_cq(&self, cq: Handle, into: &mut [ffi::ibv_wc]) -> i32 {
        let room = i32::try_from(into.len()).unwrap_or(i32::MAX);
        // SAFETY: `cq` is live and `into` has room for `room` entries.
        unsafe { (self.ops.poll_cq)(cq as _, room, into.as_mut_ptr()) }
    }

    unsafe fn arm_cq(&self, cq: Handle) -> Sys<()> {
        // SAFETY: `cq` is live.
        checked(|| unsafe { (self.ops.req_notify_cq)(cq as _, 0) })
    }

    unsafe fn take_cq_event(&self, channel: Handle) -> Sys<bool> {
        let (mut cq, mut user) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and destroying the queue that an event names blocks until
        // the event has been acknowledged.
        unsafe {
            let found =
                taken(|| (self.library.ibv_get_cq_event)(channel as _, &mut cq, &mut user))?;
            if found {
                (self.library.ibv_ack_cq_events)(cq, 1);
            }
            Ok(found)
        }
    }
}

/// The text of a fixed-size C string field, up to its first NUL if it has one.
pub(crate) fn text(field: &[c_char]) -> &OsStr {
    // SAFETY: `c_char` is one byte, whatever its sign.
    let bytes = unsafe { std::slice::from_raw_parts(field.as_ptr().cast::<u8>(), field.len()) };
    OsStr::from_bytes(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes))
}

/// Makes a call, and gives its result and the errno that it set, if it set one.
///
/// Some providers fail without setting errno, so it is cleared first. Otherwise the failure would be
/// put down to whatever this thread did before. AMD's ionic sets a negative one in places.
fn with_errno<T>(call: impl FnOnce() -> T) -> (T, Option<i32>) {
    // SAFETY: the address is that of this thread's errno.
    unsafe { *libc::__errno_location() = 0 };
    let result = call();
    let errno = io::Error::last_os_error().raw_os_error().filter(|&errno| errno != 0);
    (result, errno.map(i32::saturating_abs))
}

/// Makes a call that returns null if it fails.
pub(crate) fn created<T>(call: impl FnOnce() -> *mut T) -> Sys<*mut T> {
    let (object, errno) = with_errno(call);
    // With no errno, no system call has failed: the provider itself has refused the arguments.
    if object.is_null() { Err(errno.unwrap_or(libc::EINVAL)) } else { Ok(object) }
}

/// Makes a call that returns 0 if it succeeds. Functions and providers disagree on whether a
/// failure is the errno, its negation, or -1.
pub(crate) fn checked(call: impl FnOnce() -> i32) -> Sys<()> {
    match with_errno(call) {
        (0, _) => Ok(()),
        (-1, errno) => Err(errno.unwrap_or(libc::EIO)),
        (code, _) => Err(code.saturating_abs()),
    }
}

/// Makes a call that fills in a value, and returns 0 if it succeeds.
fn queried<T: Default>(query: impl FnOnce(*mut T) -> i32) -> Sys<T> {
    let mut value = T::default();
    checked(|| query(&raw mut value)).map(|()| value)
}

/// Reads a non-blocking event descriptor, and says whether it had an event.
pub(crate) fn taken(read: impl FnOnce() -> i32) -> Sys<bool> {
    match checked(read) {
        Ok(()) => Ok(true),
        Err(libc::EAGAIN) => Ok(false),
        Err(errno) => Err(errno),
    }
}

pub(crate) fn set_nonblocking(fd: RawFd) -> Sys<()> {
    // SAFETY: these calls touch no memory.
    checked(|| unsafe {
        libc::fcntl(fd, libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL) | libc::O_NONBLOCK)
    })
}

#[cfg(test)]
mod provider_tests;
#[cfg(test)]
mod tests;
