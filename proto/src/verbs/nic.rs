//! Chooses and opens the NICs of a rank.

use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringspan_verbs::{Access, Device, Port, PortOptions, ProtectionDomain};

use crate::limits::MAX_NICS;
use crate::{Error, NameFilter, Result};

/// A device and its one protection domain. Communicators share it, so that memory is registered
/// once for all of them.
pub(crate) struct Domain {
    pub(crate) device: Device,
    pub(crate) pd: ProtectionDomain,
}

impl Domain {
    /// Payload may be placed in any order, since only completions are trusted.
    pub(crate) const DATA_ACCESS: Access =
        Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::RELAXED_ORDERING);

    fn new(device: Device) -> Result<Arc<Domain>> {
        Ok(Arc::new(Domain { pd: device.alloc_pd()?, device }))
    }

    fn open(name: &str) -> Result<Arc<Domain>> {
        static OPEN: Mutex<Vec<Weak<Domain>>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        open.retain(|domain| domain.strong_count() > 0);
        if let Some(domain) =
            open.iter().filter_map(Weak::upgrade).find(|d| d.device.name() == name)
        {
            return Ok(domain);
        }
        let domain = Domain::new(Device::open(name)?)?;
        open.push(Arc::downgrade(&domain));
        Ok(domain)
    }
}

/// An active port of an RDMA device.
#[derive(Clone)]
pub struct Nic {
    pub(crate) domain: Arc<Domain>,
    pub(crate) port: Port,
}

impl Nic {
    /// Uses a device that is already open, such as a simulated one.
    ///
    /// # Errors
    ///
    /// If it has no such active port.
    pub fn new(device: Device, options: &PortOptions) -> Result<Nic> {
        Ok(Nic { port: device.port(options)?, domain: Domain::new(device)? })
    }

    /// Opens the active ports that a filter admits. With an empty filter only the fastest are taken,
    /// and of those the ones on this thread's NUMA node, if there are any.
    ///
    /// # Errors
    ///
    /// If there is none; the message says what was wrong with each candidate.
    pub fn open(filter: &NameFilter, options: &PortOptions) -> Result<Vec<Nic>> {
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
            return Err(Error::Unavailable(match (&names[..], &reasons[..]) {
                ([], _) => "this host has no RDMA device".to_owned(),
                (_, []) => format!("`{filter}` matches no port of {}", names.join(", ")),
                _ => reasons.join("; "),
            }));
        }
        if filter.is_any() {
            let here = current_numa_node();
            keep_best(&mut nics, Nic::gbps);
            keep_best(&mut nics, |nic| nic.domain.device.locality().numa_node == here);
        }
        nics.truncate(MAX_NICS);
        Ok(nics)
    }

    /// The port's rate in whole Gb/s.
    #[allow(clippy::cast_possible_truncation)]
    pub fn gbps(&self) -> u32 {
        (self.port.gbps().round() as u32).max(1)
    }
}

fn keep_best<T, K: Ord>(items: &mut Vec<T>, score: impl Fn(&T) -> K) {
    let best = items.iter().map(&score).max();
    items.retain(|item| Some(score(item)) == best);
}

fn current_numa_node() -> Option<u32> {
    let (mut cpu, mut node) = (0u32, 0u32);
    // SAFETY: the kernel writes one `u32` through each of the first two pointers.
    let status = unsafe { libc::syscall(libc::SYS_getcpu, &raw mut cpu, &raw mut node, 0usize) };
    (status == 0).then_some(node)
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.port.fmt(f)
    }
}
