//! [`Backend`] on a simulated fabric. Each call holds the fabric's one lock.

use std::os::fd::{BorrowedFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Call;
use super::gpu::Window;
use super::nic::Nic;
use super::objects::Region;
use super::pinning::PAGE_BYTES;
use super::world::World;
use crate::backend::{Backend, DmaBuf, Handle, Keys, Kind, QpParents, Sys};
use crate::{Access, AsyncEvent, ffi};

pub(super) struct SimDevice {
    pub(super) world: Arc<Mutex<World>>,
    pub(super) index: usize,
}

impl SimDevice {
    /// Runs a call that may have made work for the fabric.
    fn drive<T>(&self, call: impl FnOnce(&mut World) -> T) -> T {
        let mut world = self.world.lock();
        let result = call(&mut world);
        world.progress();
        result
    }
}

/// Posts each request of a chain in turn, up to the first that is refused.
///
/// # Safety
///
/// The chain is valid and ends in null.
unsafe fn walk<R>(
    mut request: *mut R,
    bad: &mut *mut R,
    next: fn(&R) -> *mut R,
    mut post: impl FnMut(&R) -> Sys<()>,
) -> i32 {
    // SAFETY: the caller's promise.
    while let Some(current) = unsafe { request.as_ref() } {
        if let Err(errno) = post(current) {
            *bad = request;
            return errno;
        }
        request = next(current);
    }
    0
}

impl Backend for SimDevice {
    fn query_device(&self) -> Sys<ffi::ibv_device_attr> {
        Ok(Nic::device_attr())
    }

    fn query_port(&self, _port: u8) -> Sys<ffi::ibv_port_attr> {
        let nic = &mut self.world.lock().nics[self.index];
        nic.admit(Call::QueryPort).map(|()| nic.port_attr())
    }

    fn query_gid(&self, port: u8, index: u8) -> Sys<ffi::ibv_gid_entry> {
        let (address, gid_type) =
            self.world.lock().nics[self.index].gid(index).ok_or(libc::ENODATA)?;
        let gid = ffi::ibv_gid { raw: address.octets() };
        Ok(ffi::ibv_gid_entry {
            gid,
            gid_index: index.into(),
            port_num: port.into(),
            gid_type,
            ndev_ifindex: 0,
        })
    }

    fn query_pkey(&self, _port: u8, index: u16) -> Sys<u16> {
        self.world.lock().nics[self.index]
            .pkeys()
            .get(usize::from(index))
            .copied()
            .ok_or(libc::EINVAL)
    }

    fn port_gbps(&self, _port: u8) -> Option<f64> {
        Some(self.world.lock().options.timing.link_gbps)
    }

    fn sysfs_path(&self) -> Option<PathBuf> {
        None
    }

    fn psn_seed(&self) -> u32 {
        self.world.lock().rng.u32(..)
    }

    fn take_async_event(&self) -> Sys<Option<AsyncEvent>> {
        let nic = &mut self.world.lock().nics[self.index];
        nic.admit(Call::PollEvent).map(|()| nic.events.pop_front())
    }

    fn alloc_pd(&self) -> Sys<Handle> {
        self.world.lock().alloc_pd(self.index)
    }

    fn create_channel(&self) -> Sys<(Handle, Option<RawFd>)> {
        self.world.lock().create_channel(self.index)
    }

    unsafe fn register(
        &self,
        pd: Handle,
        at: *mut u8,
        bytes: usize,
        access: u32,
    ) -> Sys<(Handle, Keys)> {
        let start = at.expose_provenance() as u64;
        let access = Access::from_bits(access).ok_or(libc::EINVAL)?;
        let mut world = self.world.lock();
        let reach =
            world.nics[self.index].options.gpu.filter(|it| it.peer_memory && (it.holds)(start));
        let gpu = reach.map(|access| Window { access, dma_buf: None });
        world.register(self.index, Region { pd, range: start..start + bytes as u64, access, gpu })
    }

    unsafe fn register_dma_buf(
        &self,
        pd: Handle,
        place: DmaBuf,
        addr: u64,
        bytes: usize,
        access: u32,
    ) -> Sys<(Handle, Keys)> {
        let mut world = self.world.lock();
        let reach =
            world.nics[self.index].options.gpu.filter(|it| it.dma_buf).ok_or(libc::EOPNOTSUPP)?;
        if place.fd < 0 {
            return Err(libc::EBADF);
        } else if !(place.offset ^ addr).is_multiple_of(PAGE_BYTES) {
            return Err(libc::EINVAL);
        }
        // SAFETY: the caller keeps the descriptor open during this call.
        let fd = unsafe { BorrowedFd::borrow_raw(place.fd) }.try_clone_to_owned();
        let dma_buf = Some((fd.map_err(|_| libc::EMFILE)?, place.offset));
        let (access, gpu) = (
            Access::from_bits(access).ok_or(libc::EINVAL)?,
            Some(Window { access: reach, dma_buf }),
        );
        world.register(self.index, Region { pd, range: addr..addr + bytes as u64, access, gpu })
    }

    unsafe fn create_cq(&self, depth: i32, channel: Option<Handle>) -> Sys<Handle> {
        self.world.lock().create_cq(self.index, depth, channel)
    }

    unsafe fn create_srq(&self, pd: Handle, attr: ffi::ibv_srq_attr) -> Sys<Handle> {
        self.world.lock().create_srq(self.index, pd, attr)
    }

    unsafe fn create_qp(
        &self,
        parents: &QpParents,
        cap: &mut ffi::ibv_qp_cap,
    ) -> Sys<(Handle, u32)> {
        self.world.lock().create_qp(self.index, *parents, cap)
    }

    unsafe fn modify_qp(&self, qp: Handle, attr: ffi::ibv_qp_attr, mask: u32) -> Sys<()> {
        self.drive(|world| world.modify_qp(qp, &attr, mask))
    }

    unsafe fn destroy(&self, kind: Kind, handle: Handle) -> Sys<()> {
        self.drive(|world| world.destroy(self.index, kind, handle))
    }

    unsafe fn post_send(
        &self,
        qp: Handle,
        first: *mut ffi::ibv_send_wr,
        bad: &mut *mut ffi::ibv_send_wr,
    ) -> i32 {
        self.drive(|world| {
            world.nics[self.index].stats.doorbells += 1;
            // SAFETY: the chain and its requests are valid.
            unsafe { walk(first, bad, |wr| wr.next, |wr| world.post_send(qp, wr)) }
        })
    }

    unsafe fn post_recv(
        &self,
        qp: Handle,
        first: *mut ffi::ibv_recv_wr,
        bad: &mut *mut ffi::ibv_recv_wr,
    ) -> i32 {
        // SAFETY: the chain and its requests are valid.
        self.drive(|world| unsafe { walk(first, bad, |wr| wr.next, |wr| world.post_recv(qp, wr)) })
    }

    unsafe fn post_srq_recv(
        &self,
        srq: Handle,
        first: *mut ffi::ibv_recv_wr,
        bad: &mut *mut ffi::ibv_recv_wr,
    ) -> i32 {
        // SAFETY: the chain and its requests are valid.
        self.drive(|world| unsafe {
            walk(first, bad, |wr| wr.next, |wr| world.enqueue_receive(self.index, srq, wr))
        })
    }

    unsafe fn poll_cq(&self, cq: Handle, into: &mut [ffi::ibv_wc]) -> i32 {
        match self.drive(|world| world.poll(cq, into)) {
            Ok(count) => i32::try_from(count).expect("a queue's depth fits"),
            Err(errno) => -errno,
        }
    }

    unsafe fn arm_cq(&self, cq: Handle) -> Sys<()> {
        self.drive(|world| world.arm(cq))
    }

    unsafe fn take_cq_event(&self, channel: Handle) -> Sys<bool> {
        Ok(self.world.lock().take_cq_event(channel))
    }
}
