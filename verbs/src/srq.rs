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

impl SharedReceiveQueue {
    pub(crate) fn new(
        pd: &ProtectionDomain,
        depth: u32,
        max_sge: u32,
    ) -> Result<SharedReceiveQueue> {
        let backend = &pd.object.backend;
        let attr = ffi::ibv_srq_attr { max_wr: depth, max_sge, srq_limit: 0 };
        // SAFETY: the protection domain is live.
        let handle = unsafe { backend.create_srq(pd.object.handle, attr) }.map_err(|errno| {
            let context =
                format!("{depth} requests of {max_sge} entries on {}", pd.device().name());
            Error::call("ibv_create_srq", errno, context)
        })?;
        let object = Object::new(backend, Kind::Srq, handle, vec![Arc::clone(&pd.object)]);
        Ok(SharedReceiveQueue { object: Arc::new(object) })
    }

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
        // mlx5 skips an empty entry on other queues. Here it reaches the NIC, which takes 0 for 2 GiB.
        let is_sound = |request: &&RecvRequest<'_>| request.local.iter().all(|it| it.bytes > 0);
        let accepted = requests.iter().take_while(is_sound).count();
        post_chains(call, &requests[..accepted], |first, bad| {
            // SAFETY: the handle is live, the chain is valid, and the caller answers for the memory.
            unsafe { self.object.backend.post_srq_recv(self.object.handle, first, bad) }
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
