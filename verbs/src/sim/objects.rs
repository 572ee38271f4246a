//! The objects of a fabric, and the rules for making and destroying them.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::{Index, IndexMut, Range};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use super::connect::Path;
use super::gpu::Window;
use super::nic::{FIRST_QP_NUMBER, MAX_SGE, MAX_WR};
use super::pinning::{cq_bytes, qp_bytes, region_bytes, send_queue_blocks, srq_bytes};
use super::place::{self, HeldBytes};
use super::post::SendQueue;
use super::world::World;
use super::{Call, Drive};
use crate::backend::{Handle, Keys, Kind, QpParents, Sys};
use crate::{Access, Sge, ffi};

/// Objects by handle. A handle is never used again, so dead keys stay dead.
pub(super) struct Table<T>(Vec<Option<Box<T>>>);

impl<T> Table<T> {
    pub(super) fn new() -> Table<T> {
        // No object has handle 0, so no region has key 0.
        Table(vec![None])
    }

    fn next_handle(&self) -> Handle {
        self.0.len()
    }

    fn insert(&mut self, object: T) -> Handle {
        self.0.push(Some(Box::new(object)));
        self.0.len() - 1
    }

    fn remove(&mut self, handle: Handle) -> T {
        *self.0[handle].take().expect("a live handle")
    }

    pub(super) fn get(&self, handle: Handle) -> Option<&T> {
        self.0.get(handle)?.as_deref()
    }
}

impl<T> Index<Handle> for Table<T> {
    type Output = T;

    fn index(&self, handle: Handle) -> &T {
        self.get(handle).expect("a live handle")
    }
}

impl<T> IndexMut<Handle> for Table<T> {
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        self.0[handle].as_deref_mut().expect("a live handle")
    }
}

/// Its local key is twice its handle and its remote key one more, so neither passes for the other.
pub(super) struct Region {
    pub(super) pd: Handle,
    pub(super) range: Range<u64>,
    pub(super) access: Access,
    pub(super) gpu: Option<Window>,
}

pub(super) struct Channel {
    /// An eventfd that is readable while there are `events`.
    pub(super) bell: Option<File>,
    /// The queues that have fired.
    pub(super) events: VecDeque<Handle>,
    users: usize,
}

pub(super) struct Cq {
    pub(super) nic: usize,
    pub(super) depth: usize,
    pub(super) channel: Option<Handle>,
    pub(super) entries: VecDeque<Entry>,
    pub(super) armed: bool,
    pub(super) overrun: bool,
    users: usize,
}

pub(super) struct Entry {
    pub(super) wc: ffi::ibv_wc,
    pub(super) qp: Handle,
    pub(super) frees: Slots,
}

/// The queue slots that polling a completion frees.
#[derive(Clone, Copy)]
pub(super) enum Slots {
    /// Those of the first so many send requests ever posted.
    Sends(u64),
    OneReceive,
}

/// A queue pair's own receive queue, or a shared one.
pub(super) struct RecvQueue {
    pub(super) pd: Handle,
    pub(super) depth: u32,
    pub(super) max_sge: u32,
    pub(super) posted: VecDeque<Receive>,
    /// Requests that are posted, or used up but not yet polled.
    pub(super) occupied: u32,
    users: usize,
}

pub(super) struct Receive {
    pub(super) id: u64,
    pub(super) local: Vec<Sge>,
}

pub(super) struct Qp {
    pub(super) nic: usize,
    pub(super) number: u32,
    pub(super) parents: QpParents,
    pub(super) cap: ffi::ibv_qp_cap,
    pinned_bytes: u64,
    pub(super) state: ffi::ibv_qp_state,
    pub(super) path: Path,
    pub(super) sends: SendQueue,
    pub(super) recv_queue: Handle,
    /// The receive that the message now arriving has taken.
    pub(super) filling: Option<Receive>,
    pub(super) held: Vec<HeldBytes>,
}

impl Qp {
    pub(super) fn is_stopped(&self) -> bool {
        self.state == ffi::IBV_QPS_ERR
    }
}

impl World {
    pub(super) fn alloc_pd(&mut self, nic: usize) -> Sys<Handle> {
        self.nics[nic].admit(Call::AllocPd)?;
        Ok(self.pds.insert(0))
    }

    pub(super) fn register(&mut self, nic: usize, region: Region) -> Sys<(Handle, Keys)> {
        let device = &mut self.nics[nic];
        device.admit(Call::Register)?;
        let writable = region.access.contains(Access::LOCAL_WRITE);
        if region.access.contains(Access::REMOTE_WRITE) && !writable {
            return Err(libc::EINVAL);
        }
        if self.options.move_payloads
            && region.gpu.is_none()
            && !place::can_pin(&region.range, writable)
        {
            return Err(libc::EFAULT);
        }
        let local = u32::try_from(self.regions.next_handle() * 2).map_err(|_| libc::ENOMEM)?;
        device.pin(region_bytes(&region.range))?;
        let stats = &mut device.stats;
        stats.registrations += 1;
        stats.registered_bytes =
            stats.registered_bytes.saturating_add(region.range.end - region.range.start);
        self.pds[region.pd] += 1;
        self.gpu_regions.extend(region.gpu.is_some().then(|| self.regions.next_handle()));
        Ok((self.regions.insert(region), Keys { local, remote: local + 1 }))
    }

    pub(super) fn create_channel(&mut self, nic: usize) -> Sys<(Handle, Option<RawFd>)> {
        self.nics[nic].admit(Call::CreateChannel)?;
        let mut bell = None;
        if self.options.drive == Drive::OnCall {
            // SAFETY: the call touches no memory.
            let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
            if fd < 0 {
                return Err(std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO));
            }
            // SAFETY: the descriptor is new, so nothing else owns it.
            bell = Some(unsafe { File::from_raw_fd(fd) });
        }
        let fd = bell.as_ref().map(File::as_raw_fd);
        Ok((self.channels.insert(Channel { bell, events: VecDeque::new(), users: 0 }), fd))
    }

    pub(super) fn create_cq(
        &mut self,
        nic: usize,
        depth: i32,
        channel: Option<Handle>,
    ) -> Sys<Handle> {
        self.nics[nic].admit(Call::CreateCq)?;
        let depth = usize::try_from(depth).map_err(|_| libc::EINVAL)?;
        self.nics[nic].pin(cq_bytes(depth))?;
        if let Some(channel) = channel {
            self.channels[channel].users += 1;
        }
        let entries = VecDeque::new();
        Ok(self.cqs.insert(Cq {
            nic,
            depth,
            channel,
            entries,
            armed: false,
            overrun: false,
            users: 0,
        }))
    }

    pub(super) fn create_srq(
        &mut self,
        nic: usize,
        pd: Handle,
        attr: ffi::ibv_srq_attr,
    ) -> Sys<Handle> {
        self.nics[nic].admit(Call::CreateSrq)?;
        if attr.max_wr == 0 || attr.max_wr > MAX_WR.into() || attr.max_sge > MAX_SGE.into() {
            return Err(libc::EINVAL);
        }
        self.nics[nic].pin(srq_bytes(attr.max_wr, attr.max_sge))?;
        self.pds[pd] += 1;
        Ok(self.create_recv_queue(pd, attr.max_wr, attr.max_sge))
    }

    fn create_recv_queue(&mut self, pd: Handle, depth: u32, max_sge: u32) -> Handle {
        let posted = VecDeque::new();
        self.recv_queues.insert(RecvQueue { pd, depth, max_sge, posted, occupied: 0, users: 0 })
    }

    pub(super) fn create_qp(
        &mut self,
        nic: usize,
        parents: QpParents,
        cap: &mut ffi::ibv_qp_cap,
    ) -> Sys<(Handle, u32)> {
        let max_inline = self.nics[nic].options.max_inline_bytes;
        if cap.max_inline_data > max_inline {
            return Err(self.nics[nic].options.inline_errno);
        }
        if cap.max_send_wr.max(cap.max_recv_wr) > MAX_WR.into()
            || cap.max_send_sge.max(cap.max_recv_sge) > MAX_SGE.into()
            || send_queue_blocks(cap) > MAX_WR.into()
        {
            return Err(libc::EINVAL);
        }
        self.nics[nic].admit_qp(cap.max_inline_data)?;
        let number = u32::try_from(self.nics[nic].qps.len() + FIRST_QP_NUMBER as usize);
        let number = number.ok().filter(|number| number >> 24 == 0).ok_or(libc::ENOMEM)?;
        let pinned_bytes = qp_bytes(cap);
        self.nics[nic].pin(pinned_bytes)?;
        // Depths stay exact, since extra room would only hide an overflow.
        if self.one_in(2) {
            cap.max_inline_data = self.rng.u32(cap.max_inline_data..=max_inline);
        }
        let recv_queue = match parents.srq {
            Some(srq) => srq,
            None => self.create_recv_queue(parents.pd, cap.max_recv_wr, cap.max_recv_sge),
        };
        self.pds[parents.pd] += 1;
        self.cqs[parents.send_cq].users += 1;
        self.cqs[parents.recv_cq].users += 1;
        self.recv_queues[recv_queue].users += 1;
        let handle = self.qps.insert(Qp {
            nic,
            number,
            parents,
            cap: *cap,
            pinned_bytes,
            state: ffi::IBV_QPS_RESET,
            path: Path::default(),
            sends: SendQueue::default(),
            recv_queue,
            filling: None,
            held: Vec::new(),
        });
        self.nics[nic].qps.push(handle);
        self.nics[nic].stats.queue_pairs += 1;
        Ok((handle, number))
    }

    pub(super) fn destroy(&mut self, nic: usize, kind: Kind, handle: Handle) -> Sys<()> {
        let users = match kind {
            Kind::Pd => self.pds[handle],
            Kind::Channel => self.channels[handle].users,
            Kind::Cq => self.cqs[handle].users,
            Kind::Srq => self.recv_queues[handle].users,
            Kind::Mr => self.nics[nic].admit(Call::Deregister).map(|()| 0)?,
            Kind::Qp => self.nics[nic].admit(Call::DestroyQp).map(|()| 0)?,
        };
        if users > 0 {
            self.violation(nic, format_args!("a {kind:?} was destroyed while in use"));
            return Err(libc::EBUSY);
        }
        match kind {
            Kind::Pd => drop(self.pds.remove(handle)),
            Kind::Channel => drop(self.channels.remove(handle)),
            Kind::Srq => {
                let srq = self.recv_queues.remove(handle);
                self.pds[srq.pd] -= 1;
                self.nics[nic].unpin(srq_bytes(srq.depth, srq.max_sge));
            }
            Kind::Cq => {
                let cq = self.cqs.remove(handle);
                self.nics[nic].unpin(cq_bytes(cq.depth));
                self.armed_cqs -= usize::from(cq.armed);
                if let Some(channel) = cq.channel {
                    self.channels[channel].users -= 1;
                }
            }
            Kind::Mr => self.deregister(nic, handle),
            Kind::Qp => self.destroy_qp(handle),
        }
        Ok(())
    }

    fn deregister(&mut self, nic: usize, handle: Handle) {
        let region = self.regions.remove(handle);
        self.pds[region.pd] -= 1;
        self.gpu_regions.retain(|it| *it != handle);
        self.nics[nic].unpin(region_bytes(&region.range));
        if self.options.move_payloads && !place::is_mapped(&region.range) {
            self.violation(nic, format_args!("memory was unmapped before it was deregistered"));
        }
    }

    fn destroy_qp(&mut self, handle: Handle) {
        self.land(handle);
        let qp = self.qps.remove(handle);
        self.wake(qp.recv_queue);
        self.pds[qp.parents.pd] -= 1;
        self.nics[qp.nic].stats.queue_pairs -= 1;
        self.nics[qp.nic].unpin(qp.pinned_bytes);

        // Like mlx5, discard its unpolled completions, and give their shared slots back.
        let queue = &mut self.recv_queues[qp.recv_queue];
        queue.users -= 1;
        queue.occupied -= u32::from(qp.filling.is_some());
        for cq in [qp.parents.send_cq, qp.parents.recv_cq] {
            self.cqs[cq].users -= 1;
            self.cqs[cq].entries.retain(|entry| {
                let ours = entry.qp == handle;
                queue.occupied -= u32::from(ours && matches!(entry.frees, Slots::OneReceive));
                !ours
            });
        }
        if qp.parents.srq.is_none() {
            self.recv_queues.remove(qp.recv_queue);
        }
    }
}
