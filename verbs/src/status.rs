//! Completion statuses and their usual causes.

use std::fmt;

use crate::ffi;

/// How a work request ended: the number in `enum ibv_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u32);

impl Status {
    /// It succeeded.
    pub const SUCCESS: Status = Status(ffi::IBV_WC_SUCCESS);
    /// The message is longer than the port or the posted receive allows.
    pub const LOCAL_LENGTH: Status = Status(ffi::IBV_WC_LOC_LEN_ERR);
    /// A local key, range or right is wrong.
    pub const LOCAL_PROTECTION: Status = Status(ffi::IBV_WC_LOC_PROT_ERR);
    /// The queue pair had already stopped.
    pub const FLUSHED: Status = Status(ffi::IBV_WC_WR_FLUSH_ERR);
    /// The peer could not accept a request of this kind or length.
    pub const REMOTE_INVALID: Status = Status(ffi::IBV_WC_REM_INV_REQ_ERR);
    /// A remote key, range or right is wrong.
    pub const REMOTE_ACCESS: Status = Status(ffi::IBV_WC_REM_ACCESS_ERR);
    /// The peer's own receive request was bad.
    pub const REMOTE_OPERATION: Status = Status(ffi::IBV_WC_REM_OP_ERR);
    /// The peer never answered.
    pub const RETRIES_SPENT: Status = Status(ffi::IBV_WC_RETRY_EXC_ERR);
    /// The peer never posted a receive.
    pub const RNR_RETRIES_SPENT: Status = Status(ffi::IBV_WC_RNR_RETRY_EXC_ERR);

    fn describe(self) -> (&'static str, &'static str) {
        const DEVICE: &str = "the device or its driver is at fault: see dmesg";
        match self.0 {
            ffi::IBV_WC_SUCCESS => ("success", "nothing is wrong"),
            ffi::IBV_WC_LOC_LEN_ERR => (
                "local length error",
                "split messages at the port's max_message_bytes, and post receives as long as the sends",
            ),
            ffi::IBV_WC_LOC_QP_OP_ERR => {
                ("local operation error", "the request does not suit this queue pair")
            }
            ffi::IBV_WC_LOC_PROT_ERR => (
                "local protection error",
                "check the lkey, that the range lies in its region, and LOCAL_WRITE for a read or receive",
            ),
            ffi::IBV_WC_WR_FLUSH_ERR => (
                "flushed",
                "the queue pair had already stopped: the first other error is the cause; if there is none, check lkeys, local ranges and asynchronous events",
            ),
            ffi::IBV_WC_BAD_RESP_ERR => ("bad response", DEVICE),
            ffi::IBV_WC_LOC_ACCESS_ERR => {
                ("local access error", "the peer wrote outside what it was granted")
            }
            ffi::IBV_WC_REM_INV_REQ_ERR => (
                "remote invalid request",
                "the peer's receive is too short, its queue pair does not allow the operation, or the MTUs differ",
            ),
            ffi::IBV_WC_REM_ACCESS_ERR => (
                "remote access error",
                "check the rkey, that the range lies in its region, and the region's remote rights",
            ),
            ffi::IBV_WC_REM_OP_ERR => {
                ("remote operation error", "check the lkey and range of the peer's receive")
            }
            ffi::IBV_WC_RETRY_EXC_ERR => (
                "transport retries spent",
                "on a new connection check the GID index, routing and partition key; otherwise the peer or the link has died",
            ),
            ffi::IBV_WC_RNR_RETRY_EXC_ERR => (
                "receiver-not-ready retries spent",
                "the peer must post a receive for each send and each write with immediate",
            ),
            ffi::IBV_WC_REM_ABORT_ERR => ("remote abort", "the peer stopped its queue pair"),
            ffi::IBV_WC_FATAL_ERR => ("fatal error", DEVICE),
            ffi::IBV_WC_RESP_TIMEOUT_ERR => ("response timeout", "the peer or the link has died"),
            _ => ("device error", DEVICE),
        }
    }

    pub(crate) fn advice(self) -> &'static str {
        self.describe().1
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "status {}, {}", self.0, self.describe().0)
    }
}
