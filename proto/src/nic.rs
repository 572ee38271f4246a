//! A NIC, and the protection domain that all communicators of a process share on it.

use std::any::Any;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::sync::{Arc, Weak};

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;
use parking_lot::Mutex;
use ringspan_verbs::{
    Access, Counters, Device, Health, LinkLayer, Locality, MemoryRegion, Port, PortOptions,
    ProtectionDomain,
};

use crate::distance::Position;
use crate::{Error, Generation, Result};

/// A device and its one protection domain. Communicators share it, so that memory is registered
/// once for all of them.
pub(crate) struct Domain {
    pub(crate) device: Device,
    pub(crate) pd: ProtectionDomain,
    /// A forked child must open the device afresh.
    generation: Generation,
    /// The device's latest asynchronous event, which often explains a failed completion.
    last_event: Mutex<Option<String>>,
    /// It was not opened by name, so this host's kernel and limits do not concern it.
    pub(crate) is_simulated: bool,
    /// The device's, unless the process runs only on others. Its memory is then better left with its CPUs.
    numa_node: Option<u32>,
    /// All domains that are opened by name share this, since a process has one limit on locked memory.
    pub(crate) cache: CacheSlot,
}

/// Holds registrations that it can do without.
pub(crate) trait Evictable: Any + Send + Sync {
    /// Gives them up, and says whether there were any.
    fn evict_all(&self) -> bool;
}

type CacheSlot = Arc<Mutex<Option<Weak<dyn Evictable>>>>;

impl Domain {
    /// Payload may be placed in any order, since only completions are trusted.
    pub(crate) const DATA_ACCESS: Access =
        Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::RELAXED_ORDERING);

    pub(crate) fn simulated(device: Device) -> Result<Arc<Domain>> {
        Domain::new(device, None)
    }

    fn new(device: Device, process_cache: Option<CacheSlot>) -> Result<Arc<Domain>> {
        Ok(Arc::new(Domain {
            pd: device.alloc_pd()?,
            generation: Generation::current(),
            last_event: Mutex::default(),
            is_simulated: process_cache.is_none(),
            numa_node: device
                .locality()
                .numa_node
                .filter(|it| Position::read(Path::new("/"), None).is_on(*it)),
            cache: process_cache.unwrap_or_default(),
            device,
        }))
    }

    pub(crate) fn open(name: &str) -> Result<Arc<Domain>> {
        static OPEN: Mutex<Vec<Weak<Domain>>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        open.retain(|domain| domain.strong_count() > 0);
        // A buffer may keep the domain of a device that has since been reset.
        let is_ours = |it: &Arc<Domain>| {
            it.device.name() == name && !it.generation.is_inherited() && !it.device.is_removed()
        };
        if let Some(domain) = open.iter().filter_map(Weak::upgrade).find(is_ours) {
            return Ok(domain);
        }
        let sibling =
            open.iter().filter_map(Weak::upgrade).find(|it| !it.generation.is_inherited());
        let cache = sibling.map(|it| Arc::clone(&it.cache)).unwrap_or_default();
        let domain = Domain::new(Device::open(name)?, Some(cache))?;
        open.push(Arc::downgrade(&domain));
        Ok(domain)
    }

    /// Takes the device's asynchronous events, and logs them. Nothing depends on seeing one, since
    /// another communicator may have taken it: a port is asked for its state, and a queue pair that
    /// has failed flushes its requests.
    fn poll_events(&self) {
        while let Ok(Some(event)) = self.device.poll_event() {
            let text = format!("{} reported: {event}", self.device.name());
            match event.is_fatal() {
                true => tracing::warn!("{text}"),
                false => tracing::debug!("{text}"),
            }
            *self.last_event.lock() = Some(text);
        }
    }

    /// Reserves this much locked memory until the result is dropped. Trying is the only way to find
    /// out whether that much is available, since the limit does not bind a privileged process.
    pub(crate) fn hold(&self, bytes: usize) -> Result<MemoryRegion> {
        Ok(self.pd.alloc(bytes, Access::LOCAL_WRITE)?)
    }

    /// Does something that needs locked memory. If that fails, the registrations of plain slices give way.
    pub(crate) fn with_room<T, E>(
        &self,
        mut attempt: impl FnMut() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        attempt().or_else(|error| if self.evict_slices() { attempt() } else { Err(error) })
    }

    fn evict_slices(&self) -> bool {
        let cache = self.cache.lock().as_ref().and_then(Weak::upgrade);
        cache.is_some_and(|cache| cache.evict_all())
    }
}

/// An active port of an RDMA device.
#[derive(Clone)]
pub struct Nic {
    pub(crate) domain: Arc<Domain>,
    pub(crate) port: Port,
    /// What the port was chosen with, to choose its address again after it has been down.
    options: PortOptions,
    subnet: Ipv6Addr,
    /// As they were when it was opened.
    counters: Arc<Counters>,
    /// The rank uses it only for a peer that its other NICs do not reach.
    pub(crate) is_spare: bool,
    /// As in [`Nic::avoid_crossing`].
    pub(crate) avoids_crossing: bool,
    /// Once the job has found its rails, the number of this port's.
    pub(crate) rail: Option<u32>,
}

impl Nic {
    /// Chooses a port of the device, and its address.
    pub(crate) fn new(domain: &Arc<Domain>, options: &PortOptions) -> Result<Nic> {
        let port = domain.device.port(options)?;
        Ok(Nic {
            domain: Arc::clone(domain),
            options: PortOptions { number: Some(port.number()), ..options.clone() },
            subnet: subnet(&port),
            counters: Arc::new(domain.device.counters(&port)),
            port,
            is_spare: false,
            avoids_crossing: false,
            rail: None,
        })
    }

    /// Whether the rank uses it only for a peer that its other NICs do not reach.
    pub fn is_spare(&self) -> bool {
        self.is_spare
    }

    /// Has it paired with the port at its own place in a peer's list wherever that works, even if that
    /// takes a spare.
    pub fn avoid_crossing(&mut self) {
        self.avoids_crossing = true;
    }

    /// Where its device sits in the host.
    pub fn locality(&self) -> Locality {
        self.domain.device.locality()
    }

    /// The NUMA node of a rank's NICs but the spares, if they are all on one.
    pub(crate) fn common_node(nics: &[Nic]) -> Option<u32> {
        let mut nodes = nics.iter().filter(|nic| !nic.is_spare).map(|nic| nic.domain.numa_node);
        let first = nodes.next()?;
        first.filter(|_| nodes.all(|node| node == first))
    }

    /// Gives up the registrations that its process has kept of plain slices.
    pub fn evict_slices(&self) {
        self.domain.evict_slices();
    }

    /// The number of its rail, once the job has found those. Ports reach each other if they have the
    /// same.
    pub fn rail(&self) -> Option<u32> {
        self.rail
    }

    /// The network part of its GID.
    pub(crate) fn subnet(&self) -> Ipv6Addr {
        self.subnet
    }

    /// The port, and the address chosen on it.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Whether the port is on InfiniBand, and not on Ethernet.
    pub fn is_infiniband(&self) -> bool {
        self.port.link_layer() == LinkLayer::InfiniBand
    }

    /// Fails unless the port is still active. This takes system calls.
    pub(crate) fn check(&self) -> Result<()> {
        self.domain.poll_events();
        Ok(self.domain.device.check_port(&self.port)?)
    }

    /// The same, but it also reads the port's address again.
    pub(crate) fn refresh(&mut self) -> Result<()> {
        self.check()?;
        let port = self.domain.device.port(&self.options)?;
        // An Ethernet port is active before its interface has got its address back.
        let (old, new) = (self.port.gid().to_canonical(), port.gid().to_canonical());
        if !is_link_local(old) && (is_link_local(new) || old.is_ipv4() != new.is_ipv4()) {
            return Err(Error::Unavailable(format!("port {self} has lost its address {old}")));
        }
        self.port = port;
        self.subnet = subnet(&self.port);
        Ok(())
    }

    /// Whether the port has gone down, or got another address, since its address was read.
    pub(crate) fn has_changed(&self) -> bool {
        let address = |port: &Port| (port.gid(), port.gid_index(), port.lid());
        !self.domain.device.port(&self.options).is_ok_and(|it| address(&it) == address(&self.port))
    }

    pub(crate) fn last_event(&self) -> Option<String> {
        self.domain.poll_events();
        self.domain.last_event.lock().clone()
    }

    /// What the port has counted since it was opened. This can take milliseconds.
    pub fn health(&self) -> Health {
        self.counters.increase()
    }

    /// A clause to end a link's error with, if the port has lost packets or its link.
    pub(crate) fn trouble(&self) -> String {
        let health = self.health();
        if health.is_lossy() {
            format!("; the link of {self} is lossy ({health})")
        } else if health.link_downs > Some(0) {
            format!("; the link of {self} has gone down ({health})")
        } else {
            String::new()
        }
    }

    /// The port's rate in whole Gb/s.
    #[expect(clippy::cast_possible_truncation, reason = "saturates if the rate is absurd")]
    pub fn gbps(&self) -> u32 {
        (self.port.gbps().round() as u32).max(1)
    }
}

fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// A port's GID under its interface's netmask, or else under the 64 bits of an InfiniBand prefix.
pub fn subnet(port: &Port) -> Ipv6Addr {
    let as_gid = |address: Option<SockaddrStorage>| {
        let v4 = address?.as_sockaddr_in().map(|it| it.ip().to_ipv6_mapped());
        v4.or(address?.as_sockaddr_in6().map(|it| it.ip()))
    };
    let addresses = port.interface().and_then(|_| getifaddrs().ok());
    let own = addresses.into_iter().flatten().find(|it| as_gid(it.address) == Some(port.gid()));
    let netmask = own.and_then(|own| as_gid(own.netmask));
    port.gid() & netmask.unwrap_or(Ipv6Addr::from(u128::MAX << 64))
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.port.fmt(f)
    }
}
