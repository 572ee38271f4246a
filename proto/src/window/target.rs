//! The owner's side of access by RDMA: the window's registrations, and a passive queue pair for each peer.

use ringspan_verbs::{
    Access, CompletionQueue, MemoryRegion, PreparedQueuePair, QpAddress, QpOptions, QueuePair,
};

use super::{Exposed, wire};
use crate::error::violation;
use crate::limits::{MAX_NICS, to_usize};
use crate::transport::verbs::{PortInfo, best_path};
use crate::{Error, Nic, Result};

/// The window as the owner's NICs know it. Each registers it, with just its rights, when a peer first needs that.
pub(super) struct Targets {
    nics: Vec<Nic>,
    exposed: Exposed,
    registered: [Option<(MemoryRegion, CompletionQueue)>; MAX_NICS],
}

/// A peer's way in.
pub(super) enum Gate {
    Offered(PreparedQueuePair),
    Open(QueuePair),
}

impl Gate {
    pub(super) fn connect(self, peer: &[u8]) -> Result<Gate> {
        let Gate::Offered(queue_pair) = self else { return Err(violation("it connects twice")) };
        Ok(Gate::Open(queue_pair.connect(&QpAddress::from_bytes(peer)?)?))
    }

    /// If this succeeds, nothing more comes through it.
    pub(super) fn close(self) -> Result<()> {
        match self {
            Gate::Offered(_) => Ok(()),
            Gate::Open(queue_pair) => Ok(queue_pair.destroy()?),
        }
    }
}

/// Those of both ends. Connecting blocks while the kernel resolves an address, so it tries only twice.
pub(super) fn queue_pair_options(completions: &CompletionQueue, send_depth: u32) -> QpOptions<'_> {
    QpOptions {
        send_depth,
        recv_depth: 2,
        inline_bytes: 0,
        resolve_tries: 2,
        ..QpOptions::new(completions)
    }
}

impl Targets {
    pub(super) fn new(mut nics: Vec<Nic>, exposed: Exposed) -> Targets {
        nics.truncate(MAX_NICS);
        Targets { nics, exposed, registered: Default::default() }
    }

    /// Makes a queue pair for a peer that has these ports.
    pub(super) fn offer(&mut self, ports: Vec<PortInfo>) -> Result<(Gate, wire::Target)> {
        let path = best_path(&mut self.nics, ports);
        let (own, port) =
            path.ok_or_else(|| Error::Link("no port of the owner's leads to this rank".into()))?;
        let (Nic { domain, port: own_port, .. }, exposed) = (&self.nics[own], self.exposed);
        let (region, completions) = match &mut self.registered[own] {
            Some(registered) => registered,
            vacant => {
                let writes = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
                let access = Access::REMOTE_READ
                    | if exposed.is_writable { writes } else { Access::empty() };
                let start = std::ptr::with_exposed_provenance_mut(exposed.start);
                // SAFETY: the window stays mapped until `revoke` has succeeded, and nobody makes a slice of it.
                let register =
                    || unsafe { domain.pd.register(start, to_usize(exposed.bytes), access) };
                vacant.insert((
                    domain.with_room(register)?,
                    domain.with_room(|| domain.device.create_cq(4, None))?,
                ))
            }
        };
        let queue_pair = domain
            .with_room(|| domain.pd.create_qp(own_port, &queue_pair_options(completions, 2)))?;
        let address = queue_pair.address().to_bytes().to_vec();
        let target =
            wire::Target { port, queue_pair: address, addr: region.addr(), rkey: region.rkey() };
        Ok((Gate::Offered(queue_pair), target))
    }

    /// If this succeeds, no NIC can reach the window, even by a queue pair that could not be destroyed.
    pub(super) fn revoke(self) -> Result<()> {
        let outcomes = self.registered.into_iter().flatten().map(|(region, _)| region.deregister());
        Ok(outcomes.fold(Ok(()), std::result::Result::and)?)
    }
}
