//! A receive queue shared between queue pairs.

use std::fmt;
use std::sync::Arc;

use crate::backend::{Kind, Object};
use crate::request::post_chains;
use crate::{Error, ProtectionDomain, RecvRequest, Result, ffi};

/// Receives that any of several queue pairs may use up, so that their number need not grow with
/// the number of peers. Stopping a queue pair does not flush them.
pub struct SharedReceiveQueue {
    pub(crate) object: Arc<Object>,
}

impl ProtectionDomain {
    /// Makes a receive queue for several queue pairs to share.
    ///
    /// # Errors
    ///
    /// If `depth` or `max_sge` is beyond the device's limits, or locked memory has run out.
    pub fn create_srq(&self, depth: u32, max_sge: u32) -> Result<SharedReceiveQueue> {
        let backend = &self.object.backend;
        let attr = ffi::ibv_srq_attr { max_wr: depth, max_sge, srq_limit: 0 };
        // SAFETY: the protection domain is live.
        let handle = unsafe { backend.create_srq(self.object.handle, attr) }.map_err(|errno| {
            let context =
                format!("{depth} requests of {max_sge} entries on {}", self.device().name());
            Error::call("ibv_create_srq", errno, context)
        })?;
        let object = Object::new(backend, Kind::Srq, handle, vec![Arc::clone(&self.object)]);
        Ok(SharedReceiveQueue { object: Arc::new(object) })
    }
}

impl SharedReceiveQueue {
    /// Posts receives.
    ///
    /// # Safety
    ///
    /// The device may write each request's memory until its completion has been polled, or this
    /// queue and its queue pairs have been destroyed. Until then nothing else may use that memory.
    ///
    /// # Errors
    ///
    /// [`Error::Post`], if the queue is full or a request has too many entries or an empty one.
    /// The requests before that one are live.
    #[inline]
    pub unsafe fn post_recv(&self, requests: &[RecvRequest<'_>]) -> Result<()> {
        let call = "ibv_post_srq_recv";
        // mlx5 skips an empty entry on other queues. On a shared queue the entry reaches the NIC,
        // which reads a length of 0 as 2 GiB.
        let is_sound = |request: &&RecvRequest<'_>| request.local.iter().all(|it| it.bytes > 0);
        let accepted = requests.iter().take_while(is_sound).count();
        post_chains(call, &requests[..accepted], |chain| {
            // SAFETY: the handle is live, the chain is valid, and the caller answers for the memory.
            unsafe { self.object.backend.post_srq_recv(self.object.handle, chain) }
        })?;
        if accepted < requests.len() {
            return Err(Error::Post { call, errno: libc::EINVAL, accepted });
        }
        Ok(())
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue").finish_non_exhaustive()
    }
}
