//! Opens the NICs of a rank.

use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringspan_verbs::{
    Access, Device, LinkLayer, MemoryRegion, Port, PortOptions, ProtectionDomain,
};

use super::{budget, choice};
use crate::limits::MAX_NICS;
use crate::{Error, Generation, NameFilter, Result};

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

    fn new(device: Device) -> Result<Arc<Domain>> {
        Ok(Arc::new(Domain { pd: device.alloc_pd()?, device, generation: Generation::current() }))
    }

    fn open(name: &str) -> Result<Arc<Domain>> {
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

    /// Takes this much locked memory until the result is dropped. Only trying tells whether there
    /// is that much, since the limit does not bind a privileged process.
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
    /// Uses those that work of some devices that are already open, such as simulated ones.
    ///
    /// # Errors
    ///
    /// If none does; the message says what was wrong with each.
    pub fn adopt(devices: &[Device], options: &PortOptions) -> Result<Vec<Nic>> {
        let adopt = |device: &Device| {
            let nic = Nic { port: device.port(options)?, domain: Domain::new(device.clone())? };
            nic.usable(devices.len().min(MAX_NICS))
        };
        let mut reasons = Vec::new();
        let mut note = |error: Error| reasons.push(error.to_string());
        let nics: Vec<_> =
            devices.iter().filter_map(|it| adopt(it).map_err(&mut note).ok()).collect();
        if nics.is_empty() { Err(Error::Unavailable(reasons.join("; "))) } else { Ok(nics) }
    }

    /// Opens the active ports that a filter admits. With an empty filter only the fastest are taken,
    /// and of those the nearest: to the GPU at this PCI address, or else to this thread.
    ///
    /// # Errors
    ///
    /// If there is none; the message says what was wrong with each candidate.
    pub fn open(filter: &NameFilter, options: &PortOptions, gpu: Option<&str>) -> Result<Vec<Nic>> {
        let (mut nics, mut reasons) = (Vec::new(), Vec::new());
        let mut names = Device::names()?;
        names.sort();
        for name in &names {
            let admitted = |port: &u8| filter.admits(name, Some(*port));
            if !(1..=u8::MAX).any(|port| admitted(&port)) {
                continue;
            }
            match Domain::open(name) {
                Err(error) => reasons.push(error.to_string()),
                Ok(domain) => {
                    for number in (1..=domain.device.limits().ports).filter(admitted) {
                        let options = PortOptions { number: Some(number), ..options.clone() };
                        match domain.device.port(&options) {
                            Ok(port) => nics.push(Nic { domain: Arc::clone(&domain), port }),
                            Err(error) => reasons.push(error.to_string()),
                        }
                    }
                }
            }
        }
        if nics.is_empty() {
            return Err(match (&names[..], &reasons[..]) {
                ([], _) => Error::Unavailable("this host has no RDMA device".to_owned()),
                (_, []) => Error::Unmatched(names.join(", ")),
                _ => Error::Unavailable(reasons.join("; ")),
            });
        }
        let chosen = choice::best(nics, gpu, filter.is_any());
        chosen.iter().map(|nic| nic.clone().usable(chosen.len())).collect()
    }

    /// One of a rank's `nics` is of no use if the smallest slot pool and a few connections cannot be
    /// pinned. Finding that out before the rendezvous lets the job agree on another link.
    fn usable(self, nics: usize) -> Result<Nic> {
        self.domain.hold(budget::least_bytes(nics))?;
        Ok(self)
    }

    /// The port, and the address chosen on it.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Whether the port is on InfiniBand, and not on Ethernet.
    pub fn is_infiniband(&self) -> bool {
        self.port.link_layer() == LinkLayer::InfiniBand
    }

    pub(crate) fn check(&self) -> Result<()> {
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
