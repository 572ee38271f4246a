//! A NIC, and the protection domain that all communicators of a process share on it.

use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringspan_verbs::{Access, Device, LinkLayer, MemoryRegion, Port, ProtectionDomain};

use crate::{Generation, Result};

/// A device and its one protection domain. Communicators share it, so that memory is registered
/// once for all of them.
pub(crate) struct Domain {
    pub(crate) device: Device,
    pub(crate) pd: ProtectionDomain,
    /// A forked child must open the device afresh.
    generation: Generation,
}

impl Domain {
    /// Payload may be placed in any order, since only completions are trusted.
    pub(crate) const DATA_ACCESS: Access =
        Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::RELAXED_ORDERING);

    pub(crate) fn new(device: Device) -> Result<Arc<Domain>> {
        Ok(Arc::new(Domain { pd: device.alloc_pd()?, device, generation: Generation::current() }))
    }

    pub(crate) fn open(name: &str) -> Result<Arc<Domain>> {
        static OPEN: Mutex<Vec<Weak<Domain>>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        open.retain(|domain| domain.strong_count() > 0);
        let is_ours = |it: &Arc<Domain>| it.device.name() == name && !it.generation.is_inherited();
        if let Some(domain) = open.iter().filter_map(Weak::upgrade).find(is_ours) {
            return Ok(domain);
        }
        let domain = Domain::new(Device::open(name)?)?;
        open.push(Arc::downgrade(&domain));
        Ok(domain)
    }

    /// Reserves this much locked memory until the result is dropped. Trying is the only way to find
    /// out whether that much is available, since the limit does not bind a privileged process.
    pub(crate) fn hold(&self, bytes: usize) -> Result<MemoryRegion> {
        Ok(self.pd.alloc(bytes, Access::LOCAL_WRITE)?)
    }
}

/// An active port of an RDMA device.
#[derive(Clone)]
pub struct Nic {
    pub(crate) domain: Arc<Domain>,
    pub(crate) port: Port,
}

impl Nic {
    /// The port, and the address chosen on it.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Whether the port is on InfiniBand, and not on Ethernet.
    pub fn is_infiniband(&self) -> bool {
        self.port.link_layer() == LinkLayer::InfiniBand
    }

    /// Asks the device whether the port is still active, which takes a system call.
    ///
    /// # Errors
    ///
    /// If it is not.
    pub fn check(&self) -> Result<()> {
        Ok(self.domain.device.check_port(&self.port)?)
    }

    /// The port's rate in whole Gb/s.
    #[expect(clippy::cast_possible_truncation, reason = "saturates if the rate is absurd")]
    pub fn gbps(&self) -> u32 {
        (self.port.gbps().round() as u32).max(1)
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.port.fmt(f)
    }
}
