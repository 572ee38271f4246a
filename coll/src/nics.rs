//! Opens the NICs that a configuration names.

use ringspan_proto::control::Volunteer;
use ringspan_proto::{Nic, Roster};

use crate::config::{nccl, setting};
use crate::rank::Rank;
use crate::wiring::Wiring;
use crate::{Config, Error, Result};

/// A rank's NICs, or why it has none.
pub(crate) struct Nics(std::result::Result<Vec<Nic>, String>);

impl Nics {
    pub(crate) fn open(config: &Config) -> Result<Nics> {
        let (filter, options) = (config.device_filter()?, config.port_options());
        // A card has a size limit, and a reason with many devices in it can be long.
        let reason = |error: ringspan_proto::Error| error.to_string().chars().take(200).collect();
        if !config.transport.verbs {
            return Ok(Nics(Err(String::new())));
        }
        #[cfg(feature = "sim")]
        if !config.simulated_devices.is_empty() {
            return Ok(Nics(Nic::adopt(&config.simulated_devices, &options).map_err(reason)));
        }
        if config.fork_safe
            && let Err(error) = ringspan_verbs::enable_fork_safety()
            && error.errno().is_some()
        {
            tracing::warn!("a fork may corrupt transfers that are under way: {error}");
        }
        #[cfg(feature = "cuda")]
        let gpu = crate::gpu::pci_address(config)?;
        #[cfg(not(feature = "cuda"))]
        let gpu: Option<String> = None;
        match Nic::open(&filter, &options, gpu.as_deref()) {
            // A site's list need not suit each of its nodes, and NCCL goes on without RDMA too.
            Err(error @ ringspan_proto::Error::Unmatched(_))
                if config.borrowed.has(nccl::DEVICE, &config.device) =>
            {
                let error = setting(nccl::DEVICE.1, &config.device, error).to_string();
                Ok(Nics(Err(reason(ringspan_proto::Error::Unavailable(error)))))
            }
            Err(error @ ringspan_proto::Error::Unmatched(_)) => {
                Err(setting("RINGSPAN_DEVICE", &config.device, error))
            }
            nics => Ok(Nics(nics.map_err(reason))),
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

    /// What the rank's card says of them.
    pub(crate) fn gbps(&self) -> std::result::Result<u32, String> {
        self.0.as_ref().map(|nics| nics.iter().map(Nic::gbps).sum()).map_err(String::clone)
    }

    pub(crate) fn required(self) -> std::result::Result<Vec<Nic>, String> {
        self.0
    }

    /// What a rank with these NICs brings to a group that shrinks. One that could not be connected
    /// any more must stay out, so that the others can go on.
    pub(crate) fn volunteer<E>(&self, rank: &Rank<E>, config: &Config) -> Result<Volunteer> {
        let mut roster = Roster::clone(&rank.roster);
        let old = std::mem::replace(&mut roster.cards[config.rank].rdma_gbps, self.gbps());
        Wiring::choose(&roster, config.transport).map_err(|reason| Error::Startup { reason })?;
        let rdma_gbps = Some(self.gbps()).filter(|new| *new != old);
        Ok(Volunteer {
            last_call: rank.watch.activity.last_call(),
            rdma_gbps,
            timeout: config.timeout,
        })
    }
}
