//! Reliable-connected queue pairs: making, connecting, posting and stopping.

pub(crate) mod atomic;
pub(crate) mod datagram;
pub(crate) mod managed;

use std::fmt;
use std::sync::Arc;

use crate::backend::{Kind, Object, QpInit};
use crate::request::post_chains;
use crate::{
    CompletionQueue, Ece, Error, LinkLayer, Port, ProtectionDomain, QpAddress, RecvRequest, Result,
    SendRequest, SharedReceiveQueue, ffi,
};

/// The code for 0.64 ms between tries while the peer has no receive posted.
const MIN_RNR_TIMER: u8 = 12;
/// The inline limit of bnxt_re and erdma, and nearly that of irdma. Halving does not skip it.
const COMMON_INLINE_BYTES: u32 = 96;

/// How to make a queue pair. Start from [`QpOptions::new`].
#[derive(Clone, Copy, Debug)]
pub struct QpOptions<'a> {
    /// Where send requests complete.
    pub send_cq: &'a CompletionQueue,
    /// Where receive requests complete.
    pub recv_cq: &'a CompletionQueue,
    /// A queue to take receives from, instead of having one of its own.
    pub srq: Option<&'a SharedReceiveQueue>,
    /// Send requests that may be outstanding. By default 128.
    pub send_depth: u32,
    /// Receive requests that may be outstanding, if there is no `srq`. By default 128.
    pub recv_depth: u32,
    /// Scatter-gather entries in one request. By default 1.
    pub max_sge: u32,
    /// The inline data to ask for, which is lowered until the device accepts. By default 64.
    pub inline_bytes: u32,
    /// Each of a packet's tries waits 4.096 µs times 2 to this power, from 1 to 31. The
    /// default, 18, reports a dead peer after about 7.5 s.
    pub ack_timeout: u8,
    /// How often to try again when the peer has no receive posted. The default, 7, means for ever.
    pub rnr_retries: u8,
    /// How often to send a packet again, up to 7. The default is 6, since Soft-RoCE takes 7 to mean
    /// "for ever", and would never report a dead peer.
    pub retries: u8,
    /// How often to try to resolve the peer's address on RoCE. Each try waits about a second. By
    /// default 8.
    pub resolve_tries: u8,
}

impl QpOptions<'_> {
    /// The defaults, with sends and receives both completing in `cq`.
    pub fn new(cq: &CompletionQueue) -> QpOptions<'_> {
        QpOptions {
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            send_depth: 128,
            recv_depth: 128,
            max_sge: 1,
            inline_bytes: 64,
            ack_timeout: 18,
            rnr_retries: 7,
            retries: 6,
            resolve_tries: 8,
        }
    }

    fn check(&self, pd: &ProtectionDomain, port: &Port) -> Result<()> {
        let (backend, device) = (&pd.object.backend, pd.device().name());
        self.send_cq.object.check_device(backend, "send completion queue")?;
        self.recv_cq.object.check_device(backend, "receive completion queue")?;
        if let Some(srq) = self.srq {
            srq.object.check_device(backend, "shared receive queue")?;
        }
        if port.device() != device {
            return Err(Error::invalid(format!("{port} is not a port of {device}")));
        }
        if !(1..=31).contains(&self.ack_timeout) || self.rnr_retries.max(self.retries) > 7 {
            return Err(Error::invalid(format!(
                "ack_timeout {} must be from 1 to 31, and rnr_retries {} and retries {} at most 7",
                self.ack_timeout, self.rnr_retries, self.retries
            )));
        }
        Ok(())
    }
}

/// A queue pair that has an address and takes receives, but has no peer yet. It cannot send:
///
/// ```compile_fail,E0599
/// fn send(qp: &mut ringspan_verbs::PreparedQueuePair) {
///     unsafe { qp.post_send(&[]) };
/// }
/// ```
///
/// It connects only once:
///
/// ```compile_fail,E0382
/// fn twice(qp: ringspan_verbs::PreparedQueuePair, peer: &ringspan_verbs::QpAddress) {
///     qp.connect(peer);
///     qp.connect(peer);
/// }
/// ```
#[derive(Debug)]
pub struct PreparedQueuePair {
    pub(crate) qp: QueuePair,
    port: Port,
    address: QpAddress,
    ack_timeout: u8,
    rnr_retries: u8,
    retries: u8,
    resolve_tries: u8,
}

impl ProtectionDomain {
    /// Makes a reliable-connected queue pair on `port`, ready to have receives posted.
    ///
    /// # Errors
    ///
    /// If the port or a queue is another device's, an option is beyond the device's limits, or
    /// locked memory has run out.
    pub fn create_qp(&self, port: &Port, options: &QpOptions<'_>) -> Result<PreparedQueuePair> {
        options.check(self, port)?;
        let qp = QueuePair::create(self, options, false)?;
        let atomics = if qp.has_atomics { ffi::IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        let attr = ffi::ibv_qp_attr {
            qp_state: ffi::IBV_QPS_INIT,
            pkey_index: port.pkey_index,
            port_num: port.number(),
            // Each region's own rights decide what a peer can really do.
            qp_access_flags: ffi::IBV_ACCESS_REMOTE_WRITE | ffi::IBV_ACCESS_REMOTE_READ | atomics,
            ..Default::default()
        };
        let mask = ffi::IBV_QP_PKEY_INDEX | ffi::IBV_QP_PORT | ffi::IBV_QP_ACCESS_FLAGS;
        qp.modify(attr, mask, format_args!("to INIT on {port}"))?;
        let address = QpAddress::new(self.device(), port, qp.number);
        let &QpOptions { ack_timeout, rnr_retries, retries, resolve_tries, .. } = options;
        Ok(PreparedQueuePair {
            qp,
            port: port.clone(),
            address,
            ack_timeout,
            rnr_retries,
            retries,
            resolve_tries,
        })
    }
}

impl PreparedQueuePair {
    /// What to tell the peer.
    pub fn address(&self) -> QpAddress {
        self.address
    }

    /// The extensions of RoCE that the NIC offers, if any. Telling the peer is optional, but both
    /// ends must [use them](Self::connect_with_ece) or neither.
    pub fn ece(&self) -> Option<Ece> {
        let is_roce = self.port.link_layer() == LinkLayer::Ethernet;
        is_roce.then(|| Ece::query(&self.qp.object)).flatten()
    }

    /// Posts receives, so that they are there before the peer's first packet.
    ///
    /// # Safety
    ///
    /// As [`QueuePair::post_recv`].
    ///
    /// # Errors
    ///
    /// As [`QueuePair::post_recv`].
    pub unsafe fn post_recv(&mut self, requests: &[RecvRequest<'_>]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.qp.post_recv(requests) }
    }

    /// Connects to `remote`, at the lower of the two MTUs.
    ///
    /// The peer drops packets until it has connected too, which costs the sender an
    /// [`ack_timeout`](QpOptions::ack_timeout). So wait to hear that it has before sending.
    ///
    /// # Errors
    ///
    /// If the address is malformed, of another kind of fabric, or has no route. The queue pair is
    /// then destroyed.
    pub fn connect(self, remote: &QpAddress) -> Result<QueuePair> {
        self.connect_with_ece(remote, None)
    }

    /// As [`Self::connect`], with those of the peer's [extensions](Self::ece) that this NIC has too.
    /// It connects without any if the vendors differ, or the NIC refuses them.
    ///
    /// # Errors
    ///
    /// As [`Self::connect`].
    pub fn connect_with_ece(self, remote: &QpAddress, ece: Option<Ece>) -> Result<QueuePair> {
        let ece = ece.filter(|theirs| self.ece().is_some_and(|ours| ours.vendor == theirs.vendor));
        let PreparedQueuePair {
            mut qp,
            port,
            address,
            ack_timeout,
            rnr_retries,
            retries,
            resolve_tries,
        } = self;
        let ah_attr = remote.route_from(&port)?;
        let mtu_bytes = address.mtu_bytes.min(remote.mtu_bytes);
        // hns refuses inline data beyond one packet, whatever it has granted.
        qp.inline_bytes = qp.inline_bytes.min(mtu_bytes);
        let attr = ffi::ibv_qp_attr {
            qp_state: ffi::IBV_QPS_RTR,
            ah_attr,
            // The code for 256 bytes is 1, and each next one doubles.
            path_mtu: mtu_bytes.ilog2() - 7,
            dest_qp_num: remote.number,
            rq_psn: remote.psn,
            max_dest_rd_atomic: address.max_reads,
            min_rnr_timer: MIN_RNR_TIMER,
            ..Default::default()
        };
        let mask = ffi::IBV_QP_AV
            | ffi::IBV_QP_PATH_MTU
            | ffi::IBV_QP_DEST_QPN
            | ffi::IBV_QP_RQ_PSN
            | ffi::IBV_QP_MAX_DEST_RD_ATOMIC
            | ffi::IBV_QP_MIN_RNR_TIMER;
        let (index, from, to) = (port.gid_index(), address.gid, remote.gid);
        let what = format_args!("to RTR on {port}, from {from} at GID index {index} to {to}");
        let mut ece = ece.filter(|ece| ece.request(&qp.object));
        // On RoCE this resolves the peer's Ethernet address, which can time out on a busy fabric.
        let mut tries = 1;
        while let Err(error) = qp.modify(attr, mask, what) {
            match (error.errno(), ece) {
                (Some(libc::ETIMEDOUT), _) if tries < resolve_tries => tries += 1,
                // The firmware sees the options only now, so they may be what it has refused.
                (Some(libc::EINVAL | libc::EOPNOTSUPP), Some(refused)) => {
                    Ece { options: 0, ..refused }.request(&qp.object);
                    ece = None;
                }
                _ => return Err(error),
            }
        }

        let attr = ffi::ibv_qp_attr {
            qp_state: ffi::IBV_QPS_RTS,
            sq_psn: address.psn,
            timeout: ack_timeout,
            retry_cnt: retries,
            rnr_retry: rnr_retries,
            max_rd_atomic: address.max_reads.min(remote.max_reads),
            ..Default::default()
        };
        let mask = ffi::IBV_QP_SQ_PSN
            | ffi::IBV_QP_TIMEOUT
            | ffi::IBV_QP_RETRY_CNT
            | ffi::IBV_QP_RNR_RETRY
            | ffi::IBV_QP_MAX_QP_RD_ATOMIC;
        qp.modify(attr, mask, format_args!("to RTS on {port}"))?;
        Ok(qp)
    }
}

/// A connected queue pair. Dropping it destroys it, and discards its outstanding requests.
///
/// The borrow checker cannot see the device, so posting is `unsafe`:
///
/// ```compile_fail,E0133
/// fn send(qp: &mut ringspan_verbs::QueuePair) {
///     qp.post_send(&[]);
/// }
/// ```
pub struct QueuePair {
    pub(crate) object: Object,
    number: u32,
    inline_bytes: u32,
    max_sge: u32,
    shares_receives: bool,
    has_atomics: bool,
}

impl QueuePair {
    fn create(
        pd: &ProtectionDomain,
        options: &QpOptions<'_>,
        is_datagram: bool,
    ) -> Result<QueuePair> {
        let &QpOptions { send_cq, recv_cq, srq, send_depth, recv_depth, max_sge, .. } = options;
        let backend = &pd.object.backend;
        // No query gives the inline limit, so it is found by trial. Providers do arithmetic on the
        // value in an `int`, so the search starts no higher than this.
        let mut inline_bytes = options.inline_bytes.min(1 << 16);
        loop {
            let mut init = QpInit {
                pd: pd.object.handle,
                send_cq: send_cq.object.handle,
                recv_cq: recv_cq.object.handle,
                srq: srq.map(|srq| srq.object.handle),
                cap: ffi::ibv_qp_cap {
                    // erdma and hns refuse a 0, even for a queue that is never used.
                    max_send_wr: send_depth.max(1),
                    max_recv_wr: if srq.is_some() { 0 } else { recv_depth.max(1) },
                    max_send_sge: max_sge.max(1),
                    max_recv_sge: if srq.is_some() { 0 } else { max_sge.max(1) },
                    max_inline_data: inline_bytes,
                },
                is_datagram,
            };
            // SAFETY: the parents are live, and `QpOptions::check` found them to be this device's.
            match unsafe { backend.create_qp(&mut init) } {
                Ok((handle, number)) => {
                    let held = [&pd.object, &send_cq.object, &recv_cq.object];
                    let held = held.into_iter().chain(srq.map(|srq| &srq.object)).map(Arc::clone);
                    return Ok(QueuePair {
                        object: Object::new(backend, Kind::Qp, handle, held.collect()),
                        number,
                        inline_bytes: init.cap.max_inline_data,
                        max_sge: max_sge.max(1),
                        shares_receives: srq.is_some(),
                        has_atomics: pd.device().limits().has_atomics,
                    });
                }
                // The errno does not tell whether the inline size was the cause, since Broadcom's
                // bnxt_re sets none. Another cause fails the last try too, and is reported from there.
                Err(_) if inline_bytes > COMMON_INLINE_BYTES => {
                    inline_bytes = (inline_bytes / 2).max(COMMON_INLINE_BYTES);
                }
                Err(_) if inline_bytes > 0 => inline_bytes /= 2,
                Err(errno) => {
                    let device = pd.device().name();
                    let context = format!(
                        "{send_depth} sends and {recv_depth} receives of {max_sge} entries on {device}"
                    );
                    return Err(Error::call("ibv_create_qp", errno, context));
                }
            }
        }
    }

    fn modify(&self, attr: ffi::ibv_qp_attr, mask: u32, step: fmt::Arguments<'_>) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { self.object.backend.modify_qp(self.object.handle, attr, mask | ffi::IBV_QP_STATE) }
            .map_err(|errno| Error::call("ibv_modify_qp", errno, step.to_string()))
    }

    /// The number by which completions and the peer know it.
    #[inline]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The most that a request may carry inline, as the device granted and the MTU allows.
    #[inline]
    pub fn inline_bytes(&self) -> u32 {
        self.inline_bytes
    }

    /// Posts send requests, with one doorbell for up to [`MAX_CHAIN`](crate::MAX_CHAIN) of them.
    ///
    /// # Safety
    ///
    /// The device may read each request's local memory, or for a read write it, until its
    /// completion or a later one of this send queue has been polled, or the queue pair has been
    /// destroyed. Until then it must stay registered and unchanged, and a read's must not be
    /// referenced. Inline data need only be readable during this call.
    ///
    /// # Errors
    ///
    /// [`Error::Post`], if the queue is full or a request exceeds what was granted. The requests
    /// that it counts as accepted are live.
    #[inline(always)]
    pub unsafe fn post_send(&mut self, requests: &[SendRequest<'_>]) -> Result<()> {
        // erdma does not check the entries of a read, and ignores those that it has no room for.
        let is_too_long = |it: &SendRequest<'_>| {
            matches!(it.opcode, crate::Opcode::Read(_)) && it.local.len() > self.max_sge as usize
        };
        if requests.iter().any(is_too_long) {
            return Err(Error::Post { call: "ibv_post_send", errno: libc::EINVAL, accepted: 0 });
        }
        post_chains("ibv_post_send", requests, |chain| {
            // SAFETY: the handle is live, the chain is valid, and the caller answers for the memory.
            unsafe { self.object.backend.post_send(self.object.handle, chain) }
        })
    }

    /// Posts receive requests.
    ///
    /// # Safety
    ///
    /// The device may write each request's memory until its completion has been polled, or the
    /// queue pair has been destroyed. Until then nothing else may use that memory.
    ///
    /// # Errors
    ///
    /// [`Error::Post`], if the queue is full or shared, or a request has too many entries. The
    /// requests before that one are live.
    #[inline]
    pub unsafe fn post_recv(&mut self, requests: &[RecvRequest<'_>]) -> Result<()> {
        // Not every provider checks that there is a queue to post to.
        if self.shares_receives {
            return Err(Error::Post { call: "ibv_post_recv", errno: libc::EINVAL, accepted: 0 });
        }
        post_chains("ibv_post_recv", requests, |chain| {
            // SAFETY: the handle is live, the chain is valid, and the caller answers for the memory.
            unsafe { self.object.backend.post_recv(self.object.handle, chain) }
        })
    }

    /// Moves to the error state: the peer loses access, and every outstanding request, signalled or
    /// not, completes as flushed. The peer finds out only if it sends. Later requests are flushed
    /// too, except on erdma, which refuses to post them.
    ///
    /// # Errors
    ///
    /// If the device refuses.
    pub fn stop(&mut self) -> Result<()> {
        let attr = ffi::ibv_qp_attr { qp_state: ffi::IBV_QPS_ERR, ..Default::default() };
        self.modify(attr, 0, format_args!("queue pair {} to ERR", self.number))
    }

    /// Destroys the queue pair, after which it touches no memory. Its unpolled completions may or
    /// may not remain in their queues.
    ///
    /// # Errors
    ///
    /// If the device refuses. The caller must then leak the memory of its outstanding requests.
    pub fn destroy(mut self) -> Result<()> {
        self.object.destroy()
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueuePair").field(&self.number).finish()
    }
}
