//! This host's network interfaces, and the choice of one to listen on.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;

use nix::net::if_::InterfaceFlags;

use super::listen;
use crate::error::During;
use crate::limits::MAX_SOCKETS;
use crate::order;
use crate::{Error, NameFilter, Result};

/// Where a rank may listen for its peers.
#[derive(Clone, Debug, Default)]
pub struct Interfaces {
    /// If empty, the interface through which the rank reaches rank 0.
    pub names: NameFilter,
    /// If `None`, any port.
    pub ports: Option<RangeInclusive<u16>>,
}

impl Interfaces {
    /// Listens on a named interface, or else at `default`.
    ///
    /// # Errors
    ///
    /// If no interface has such a name, or no port is free.
    pub fn listen(&self, default: IpAddr) -> Result<TcpListener> {
        self.listen_like((default, 0).into(), default)
    }

    /// As [`Interfaces::listen`], where `default` may have a scope, and its port is ignored. Among
    /// named interfaces, the one with the address `like` is preferred.
    pub(in crate::control) fn listen_like(
        &self,
        default: SocketAddr,
        like: IpAddr,
    ) -> Result<TcpListener> {
        let mut addr = if self.names.is_any() { default } else { self.choose(like)? };
        let (ip, ports) = (addr.ip(), self.ports.clone().unwrap_or(0..=0));
        let mut attempts = ports.clone().map(|port| {
            addr.set_port(port);
            listen(addr)
        });
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        match attempts.find(|attempt| !attempt.as_ref().is_err_and(is_taken)) {
            Some(attempt) => attempt.during(format_args!("listen on {ip}")),
            None => Err(Error::Unavailable(format!(
                "no port from {} to {} is free on {ip}; widen RINGSPAN_PORTS",
                ports.start(),
                ports.end()
            ))),
        }
    }

    /// An address on each other interface that the list names, and that can share the load with the one
    /// which has `first`. A slower one would hold the rest back.
    pub(in crate::control) fn further_ips(&self, first: IpAddr) -> io::Result<Vec<IpAddr>> {
        if !self.names.is_list() || first.is_loopback() {
            return Ok(Vec::new());
        }
        let mut own = interface_addresses()?;
        let Some(name) = own.iter().find(|it| it.addr.ip() == first).map(|it| it.name.clone())
        else {
            return Ok(Vec::new());
        };
        let mbps = |name: &str| {
            let text = std::fs::read_to_string(format!("/sys/class/net/{name}/speed"));
            text.ok().and_then(|text| text.trim().parse::<u32>().ok())
        };
        let mut taken = vec![name.clone()];
        own.retain(|it| {
            let ip = it.addr.ip();
            let leads_out =
                it.has_carrier && !ip.is_loopback() && !is_link_local(ip) && !is_bridge(&it.name);
            let is_like = ip.is_ipv4() == first.is_ipv4() && mbps(&it.name) >= mbps(&name);
            let is_used = self.names.admits(&it.name, None)
                && leads_out
                && is_like
                && !taken.contains(&it.name);
            taken.extend(is_used.then(|| it.name.clone()));
            is_used
        });
        Ok(own.iter().map(|it| it.addr.ip()).take(MAX_SOCKETS - 1).collect())
    }

    /// The best address that the list admits, which is `like` if that leads to other hosts. An
    /// interface without carrier is a last resort, since it still serves a job on one host.
    fn choose(&self, like: IpAddr) -> Result<SocketAddr> {
        let own = interface_addresses().during("list the network interfaces")?;
        let admitted = own.iter().filter(|it| self.names.admits(&it.name, None));
        let drawbacks_worst_first = |it: &&InterfaceAddress| {
            let ip = it.addr.ip();
            [
                ip.is_loopback(),
                !it.has_carrier,
                ip != like,
                is_link_local(ip),
                is_bridge(&it.name),
                ip.is_ipv4() != like.is_ipv4(),
            ]
        };
        admitted.min_by_key(drawbacks_worst_first).map(|it| it.addr).ok_or_else(|| {
            let mut names = Vec::from_iter(own.iter().map(|it| it.name.clone()));
            order::sort(&mut names);
            names.dedup();
            Error::Unavailable(format!(
                "RINGSPAN_IFNAME is `{}`, but the interfaces that are up are {names:?}",
                self.names
            ))
        })
    }
}

/// One address of an interface that is up.
pub(super) struct InterfaceAddress {
    pub(super) name: String,
    /// It has no port. If it is link-local, it has the interface's scope.
    pub(super) addr: SocketAddr,
    pub(super) has_carrier: bool,
}

pub(super) fn interface_addresses() -> io::Result<Vec<InterfaceAddress>> {
    let all = nix::ifaddrs::getifaddrs()?;
    let usable = all.filter(|it| it.flags.contains(InterfaceFlags::IFF_UP)).filter_map(|it| {
        let address = it.address?;
        let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::V4((*v4).into()));
        let addr = v4.or(address.as_sockaddr_in6().map(|v6| SocketAddr::V6((*v6).into())))?;
        // `IFF_RUNNING` follows the carrier too, but up to a second later.
        let has_carrier = it.flags.contains(InterfaceFlags::IFF_LOWER_UP);
        let is_usable = has_carrier || !is_link_local(addr.ip());
        is_usable.then_some(InterfaceAddress { name: it.interface_name, addr, has_carrier })
    });
    Ok(usable.collect())
}

/// The interfaces that are up, each once for every address that is more than link-local.
pub(crate) fn own_addresses() -> io::Result<Vec<(String, IpAddr)>> {
    let all = interface_addresses()?.into_iter().map(|it| (it.name, it.addr.ip()));
    Ok(all.filter(|(_, ip)| !is_link_local(*ip)).collect())
}

/// The address by which this host reaches its own listeners on every interface.
pub(in crate::control) fn loopback() -> IpAddr {
    let is_ipv4_loopback = |(_, ip): &(String, IpAddr)| ip.is_loopback() && ip.is_ipv4();
    match own_addresses() {
        Ok(own) if !own.iter().any(is_ipv4_loopback) => Ipv6Addr::LOCALHOST.into(),
        _ => Ipv4Addr::LOCALHOST.into(),
    }
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Whether this interface is a bridge for containers or virtual machines. Its address is then the
/// same on many hosts, and leads to none of them.
pub(crate) fn is_bridge(name: &str) -> bool {
    ["docker", "br-", "podman", "cni", "virbr", "lxcbr", "lxdbr"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}
