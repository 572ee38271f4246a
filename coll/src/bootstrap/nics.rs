//! Opens the NICs that a configuration names.

use ringspan_proto::Nic;
use ringspan_proto::transport::Transport;

use super::config::{Config, nccl};
use crate::error::{Error, Result};
use crate::rank::Rank;

/// A rank's NICs, or why it has none.
pub(crate) struct Nics(std::result::Result<Vec<Nic>, String>);

impl Nics {
    pub(crate) fn open(config: &Config) -> Result<Nics> {
        let (filter, options) = (config.device_filter()?, config.port_options());
        // The reason goes into the peer info, whose size is limited, and it may list many devices.
        let reason = |error: ringspan_proto::Error| error.to_string().chars().take(200).collect();
        if !config.transport.verbs {
            return Ok(Nics(Err(String::new())));
        }
        #[cfg(feature = "sim")]
        if !config.simulated_devices.is_empty() {
            let (devices, spares) = (&config.simulated_devices, config.simulated_spares);
            return Ok(Nics(Nic::adopt_with_spares(devices, spares, &options).map_err(reason)));
        }
        if config.fork_safe
            && let Err(error) = ringspan_verbs::enable_fork_safety()
            && error.errno().is_some()
        {
            tracing::warn!("a fork may corrupt transfers that are under way: {error}");
        }
        #[cfg(feature = "cuda")]
        let gpu = crate::backend::cuda::pci_address(config.gpu, config.timeout)?;
        #[cfg(not(feature = "cuda"))]
        let gpu: Option<String> = None;
        match Nic::open(&filter, &options, gpu.as_deref()) {
            Err(error @ ringspan_proto::Error::Unmatched(_)) => {
                if !config.inherited.has(nccl::DEVICE, &config.device) {
                    return Err(Error::setting(nccl::DEVICE.ours, &config.device, error));
                }
                // A site's list need not suit each of its nodes, and NCCL goes on without RDMA too.
                let error = Error::setting(nccl::DEVICE.nccl, &config.device, error).to_string();
                Ok(Nics(Err(reason(ringspan_proto::Error::Unavailable(error)))))
            }
            nics => Ok(Nics(nics.map_err(reason))),
        }
    }

    /// The NICs for a part of this rank's group. They keep their rails if it has found those.
    pub(crate) fn inherit(parent: &Rank, config: &Config) -> Result<Nics> {
        match parent.transports().iter().map(Transport::nics).find(|nics| !nics.is_empty()) {
            Some(nics) => Ok(Nics(Nic::inherit(nics).map_err(|error| error.to_string()))),
            None => Nics::open(config),
        }
    }

    pub(crate) fn none(why: &Error) -> Nics {
        Nics(Err(why.to_string()))
    }

    pub(crate) fn log(&self, rank: u32) {
        match &self.0 {
            Ok(nics) => nics.iter().for_each(|nic| tracing::debug!("rank {rank} has {nic}")),
            Err(why) if why.is_empty() => {}
            Err(why) => tracing::debug!("rank {rank} has no RDMA: {why}"),
        }
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        self.0.iter().flatten().next().is_some_and(Nic::is_infiniband)
    }

    /// Their combined rate, which the rank tells its peers.
    pub(crate) fn gbps(&self) -> std::result::Result<u32, String> {
        self.0
            .as_ref()
            .map(|nics| nics.iter().filter(|it| !it.is_spare()).map(Nic::gbps).sum())
            .map_err(String::clone)
    }

    pub(crate) fn required(self) -> std::result::Result<Vec<Nic>, String> {
        self.0
    }
}
