//! Things that happen to a device outside any work request.

use std::fmt;

use crate::ffi;

/// An asynchronous event, already acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent {
    pub(crate) kind: ffi::ibv_event_type,
    /// The port or queue pair number, for the kinds that have one.
    pub(crate) subject: u32,
}

/// What an event is about, which decides the valid field of `ibv_async_event::element`.
#[derive(PartialEq)]
pub(crate) enum Subject {
    Port,
    QueuePair,
    Other,
}

impl AsyncEvent {
    /// Whether the device, or one of its queues, has stopped working for good.
    ///
    /// A port that goes down is not fatal: it may be back before any request runs out of retries.
    pub fn is_fatal(&self) -> bool {
        matches!(
            self.kind,
            ffi::IBV_EVENT_CQ_ERR
                | ffi::IBV_EVENT_QP_FATAL
                | ffi::IBV_EVENT_QP_REQ_ERR
                | ffi::IBV_EVENT_QP_ACCESS_ERR
                | ffi::IBV_EVENT_DEVICE_FATAL
                | ffi::IBV_EVENT_SRQ_ERR
                | ffi::IBV_EVENT_WQ_FATAL
        )
    }

    /// Whether this reports that a port has gone down.
    pub fn is_port_down(&self) -> bool {
        self.kind == ffi::IBV_EVENT_PORT_ERR
    }

    /// The port that this is about, if it is about one.
    pub fn port(&self) -> Option<u8> {
        u8::try_from(self.subject).ok().filter(|_| self.describe().0 == Subject::Port)
    }

    /// The queue pair that this is about, if it is about one.
    pub fn qp_number(&self) -> Option<u32> {
        (self.describe().0 == Subject::QueuePair).then_some(self.subject)
    }

    pub(crate) fn describe(&self) -> (Subject, &'static str) {
        use Subject::{Other, Port, QueuePair};
        match self.kind {
            ffi::IBV_EVENT_QP_FATAL => (QueuePair, "has failed"),
            ffi::IBV_EVENT_QP_REQ_ERR => (QueuePair, "stopped on an invalid request from its peer"),
            ffi::IBV_EVENT_QP_ACCESS_ERR => {
                (QueuePair, "stopped because its peer used a wrong key, range or right")
            }
            ffi::IBV_EVENT_COMM_EST => (QueuePair, "received its first packet"),
            ffi::IBV_EVENT_SQ_DRAINED => (QueuePair, "has drained its send queue"),
            ffi::IBV_EVENT_PATH_MIG => (QueuePair, "moved to its alternate path"),
            ffi::IBV_EVENT_PATH_MIG_ERR => (QueuePair, "could not move to its alternate path"),
            ffi::IBV_EVENT_QP_LAST_WQE_REACHED => (QueuePair, "will take no more shared receives"),
            ffi::IBV_EVENT_PORT_ACTIVE => (Port, "is active"),
            ffi::IBV_EVENT_PORT_ERR => (Port, "went down: check the cable and the switch"),
            ffi::IBV_EVENT_LID_CHANGE => (Port, "has a new LID"),
            ffi::IBV_EVENT_PKEY_CHANGE => (Port, "has a new partition key table"),
            ffi::IBV_EVENT_SM_CHANGE => (Port, "has a new subnet manager"),
            ffi::IBV_EVENT_CLIENT_REREGISTER => {
                (Port, "was asked to register again by the subnet manager")
            }
            ffi::IBV_EVENT_GID_CHANGE => (Port, "has a new GID table"),
            ffi::IBV_EVENT_CQ_ERR => {
                (Other, "a completion queue overran: size it for every outstanding request")
            }
            ffi::IBV_EVENT_DEVICE_FATAL => (Other, "the device has failed: see dmesg"),
            ffi::IBV_EVENT_SRQ_ERR => (Other, "a shared receive queue has failed"),
            ffi::IBV_EVENT_SRQ_LIMIT_REACHED => (Other, "a shared receive queue is running low"),
            ffi::IBV_EVENT_WQ_FATAL => (Other, "a work queue has failed"),
            _ => (Other, "the device reported an event that this library does not know"),
        }
    }
}

impl fmt::Display for AsyncEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            (Subject::Port, what) => write!(f, "port {} {what}", self.subject),
            (Subject::QueuePair, what) => write!(f, "queue pair {} {what}", self.subject),
            (Subject::Other, what) => write!(f, "{what} (event {})", self.kind),
        }
    }
}
