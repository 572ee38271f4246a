//! Opens the NICs that a configuration names.

use ringspan_proto::transport::Transport;
use ringspan_proto::transport::verbs::HostNics;
use ringspan_proto::{NearestNics, Nic, PeerInfo};

use super::config::{Config, nccl};
use crate::error::{Error, Result};
use crate::rank::Rank;

/// A rank's NICs, or why it has none.
pub(crate) struct Nics {
    opened: std::result::Result<Opened, String>,
    avoids_crossing: bool,
}

enum Opened {
    /// Those of the host, which have yet to be shared out.
    Host(HostNics),
    /// A share that has been inherited, or simulated NICs.
    Settled(Vec<Nic>),
}

impl Nics {
    fn new(opened: std::result::Result<Opened, String>, config: &Config) -> Nics {
        Nics { opened, avoids_crossing: config.inherited.avoids_crossing }
    }

    pub(crate) fn open(config: &Config) -> Result<Nics> {
        let (filter, options) = (config.device_filter()?, config.port_options());
        // The reason goes into the peer info, whose size is limited, and it may list many devices.
        let reason = |error: ringspan_proto::Error| error.to_string().chars().take(200).collect();
        if !config.transport.verbs {
            return Ok(Nics::none(""));
        }
        // The transport stays as it is, since that must be the same on hosts without this setting.
        if config.is_rdma_disabled() {
            return Ok(Nics::none("NCCL_IB_DISABLE is set, and RINGSPAN_TRANSPORT is not"));
        }
        #[cfg(feature = "sim")]
        if !config.simulated_devices.is_empty() {
            let (devices, spares) = (&config.simulated_devices, config.simulated_spares);
            let nics = Nic::adopt_with_spares(devices, spares, &options);
            return Ok(Nics::new(nics.map(Opened::Settled).map_err(reason), config));
        }
        if config.fork_safe
            && let Err(error) = ringspan_verbs::enable_fork_safety()
            && error.errno().is_some()
        {
            let why = format!("a fork could corrupt its transfers: {error}");
            return Ok(Nics::none(reason(ringspan_proto::Error::Unavailable(why))));
        }
        #[cfg(feature = "cuda")]
        let gpu = crate::backend::cuda::driver::pci_address(config.gpu, config.timeout)?;
        #[cfg(not(feature = "cuda"))]
        let gpu: Option<String> = None;
        match HostNics::open(&filter, &options, gpu.as_deref()) {
            Err(error @ ringspan_proto::Error::Unmatched(_)) => {
                if !config.inherited.has(nccl::DEVICE, &config.device) {
                    return Err(Error::setting(nccl::DEVICE.ours, &config.device, error));
                }
                // A site's list need not suit each of its nodes, and NCCL goes on without RDMA too.
                let error = Error::setting(nccl::DEVICE.nccl, &config.device, error).to_string();
                Ok(Nics::none(reason(ringspan_proto::Error::Unavailable(error))))
            }
            nics => Ok(Nics::new(nics.map(Opened::Host).map_err(reason), config)),
        }
    }

    /// The simulated devices of the configuration, as the NICs of a host that has several ranks.
    #[cfg(feature = "sim")]
    pub(crate) fn of_simulated_node(config: &Config) -> Nics {
        let host = HostNics::adopt(&config.simulated_devices, &config.port_options());
        Nics::new(host.map(Opened::Host).map_err(|error| error.to_string()), config)
    }

    /// The NICs for a part of this rank's group. They keep their rails if it has found those.
    pub(crate) fn inherit(parent: &Rank, config: &Config) -> Result<Nics> {
        match parent.transports().iter().map(Transport::nics).find(|nics| !nics.is_empty()) {
            Some(nics) => {
                let nics = Nic::inherit(nics).map_err(|error| error.to_string());
                Ok(Nics::new(nics.map(Opened::Settled), config))
            }
            None => Nics::open(config),
        }
    }

    pub(crate) fn none(why: impl ToString) -> Nics {
        Nics { opened: Err(why.to_string()), avoids_crossing: false }
    }

    /// Those that the rank uses if no neighbour takes any.
    fn best(&self) -> std::result::Result<Vec<&Nic>, String> {
        Ok(match self.opened.as_ref()? {
            Opened::Host(host) => host.nearest().collect(),
            Opened::Settled(nics) => nics.iter().filter(|nic| !nic.is_spare()).collect(),
        })
    }

    pub(crate) fn log(&self, rank: u32) {
        match self.best() {
            Ok(nics) => nics.iter().for_each(|nic| tracing::debug!("rank {rank} has {nic}")),
            Err(why) if why.is_empty() => {}
            Err(why) => tracing::debug!("rank {rank} has no RDMA: {why}"),
        }
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        self.best().is_ok_and(|nics| nics.iter().any(|nic| nic.is_infiniband()))
    }

    /// Their combined rate, which the rank tells its peers.
    pub(crate) fn gbps(&self) -> std::result::Result<u32, String> {
        Ok(self.best()?.into_iter().map(Nic::gbps).sum())
    }

    /// Those that the rank may have to divide with its neighbours.
    pub(crate) fn nearest(&self) -> Option<NearestNics> {
        match &self.opened {
            Ok(Opened::Host(host)) => Some(host.nearest_nics()),
            _ => None,
        }
    }

    /// The rank's share of its node's NICs, and its spares.
    pub(crate) fn share_out(
        self,
        peers: &[PeerInfo],
        rank: usize,
    ) -> std::result::Result<Vec<Nic>, String> {
        let mut nics = match self.opened? {
            Opened::Host(host) => host.share_out(peers, rank),
            Opened::Settled(nics) => nics,
        };
        if self.avoids_crossing {
            nics.iter_mut().for_each(Nic::avoid_crossing);
        }
        Ok(nics)
    }

    /// The same for a process that has no neighbours.
    pub(crate) fn required(self) -> std::result::Result<Vec<Nic>, String> {
        self.share_out(&[], 0)
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use ringspan_verbs::LinkLayer;
    use ringspan_verbs::sim::{DeviceOptions, Fabric};

    use super::*;
    use crate::bootstrap::config::env;

    /// Opens a simulated NIC with one variable set.
    fn open(link_layer: LinkLayer, name: &str, value: &str) -> std::result::Result<Nic, String> {
        let mut config = env::read([(name.into(), value.into())]).unwrap();
        let device = DeviceOptions { link_layer, ..Default::default() };
        config.simulated_devices.push(Fabric::new(Default::default()).add_device(device));
        Ok(Nics::open(&config).unwrap().required()?.remove(0))
    }

    #[test]
    fn nccls_settings_reach_the_ports() {
        use LinkLayer::{Ethernet, InfiniBand};
        let why = |link_layer, name, value| open(link_layer, name, value).err().unwrap();
        assert!(why(InfiniBand, "NCCL_IB_DISABLE", "1").starts_with("NCCL_IB_DISABLE is set"));

        assert_eq!(open(InfiniBand, "NCCL_IB_GID_INDEX", "3").unwrap().port().gid_index(), 0);
        assert!(why(InfiniBand, "RINGSPAN_GID_INDEX", "3").contains("no GID at index 3"));
        assert!(why(Ethernet, "NCCL_IB_GID_INDEX", "99").contains("no GID at index 99"));

        assert!(why(InfiniBand, "NCCL_IB_PKEY", "99").contains("no partition key at index 99"));
        assert!(open(Ethernet, "NCCL_IB_PKEY", "99").is_ok());
    }
}
