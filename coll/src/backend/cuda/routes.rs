//! Decides whether NICs and neighbours reach a GPU's memory or go through the host, and says why.

use std::fmt::Display;

use ringspan_gdr::Scope;
use ringspan_proto::Distance;
use ringspan_proto::memory::{Memory, Region};
use ringspan_proto::transport::{Transport, Transports};
use ringspan_verbs::Locality;

use super::device::Device;
use crate::backend::GpuDirect;

/// What a trial on the workspace has shown.
pub(super) struct Routes {
    /// `None` without a NIC.
    nics: Option<Result<Direct, String>>,
    /// Why no neighbour is read in place, if that is known beforehand.
    pub(super) why_unshared: Option<&'static str>,
}

struct Direct {
    way: String,
    scope: Scope,
}

/// Who must see a NIC's writes, or why no NIC is to be tried. `None` without a NIC.
pub(super) fn flush_scope(
    device: &dyn Device,
    direct: GpuDirect,
    transports: &Transports,
) -> Option<Result<Scope, String>> {
    transports.nics().next()?;
    // A neighbour's GPU may read what a NIC has written here.
    let scope = if transports.has_neighbours() { Scope::AllDevices } else { Scope::Owner };
    let gpu = Locality::of_pci_device(device.pci_address());
    let distances = transports.nics().map(|nic| (nic, Distance::between(&gpu, &nic.locality())));
    Some(check_reach(direct, distances).and_then(|()| {
        if device.can_flush(scope) {
            Ok(scope)
        } else {
            Err("the GPU cannot flush a NIC's writes".to_owned())
        }
    }))
}

/// Says why not, unless the settings let all these NICs use the GPU's memory. One whose distance is
/// unknown is tried.
fn check_reach(
    direct: GpuDirect,
    nics: impl IntoIterator<Item = (impl Display, Option<Distance>)>,
) -> Result<(), String> {
    let GpuDirect::Within(farthest) = direct else {
        return Err(direct.why_off().unwrap_or("NCCL_NET_GDR_LEVEL allows no NIC").to_owned());
    };
    match nics.into_iter().find(|(_, distance)| *distance > Some(farthest)) {
        Some((nic, Some(distance))) => Err(format!(
            "the PCIe path from the GPU to {nic} is {distance}, beyond {farthest}; \
             RINGSPAN_GPU chooses nearer NICs, and NCCL_NET_GDR_LEVEL={distance} allows this one"
        )),
        _ => Ok(()),
    }
}

impl Routes {
    /// `memory` is what the links have made of `region`, and `scope` is from [`flush_scope`].
    pub(super) fn new(
        scope: Option<Result<Scope, String>>,
        direct: GpuDirect,
        (region, memory): (&Region, &Memory),
        transports: &Transports,
    ) -> Routes {
        let nics = scope.map(|scope| {
            let scope = scope?;
            let way = transports
                .nics()
                .next()
                .map(|nic| region.gpu_route(nic))
                .transpose()?
                .filter(|_| memory.is_pinned());
            Ok(Direct { way: way.ok_or("not every NIC can register GPU memory")?, scope })
        });
        let lacks_handles = transports.has_neighbours() && !memory.is_shared();
        let why_unshared =
            direct.why_off().or(lacks_handles.then_some("the driver has no IPC handles"));
        if let (GpuDirect::BehindIommu, Some(why)) = (direct, why_unshared)
            && (nics.is_some() || transports.has_neighbours())
        {
            tracing::warn!("GPU memory goes through the host, since {why}");
        }
        Routes { nics, why_unshared }
    }

    /// Who must see a NIC's writes, if NICs reach the GPU's memory.
    pub(super) fn scope(&self) -> Option<Scope> {
        Some(self.nics.as_ref()?.as_ref().ok()?.scope)
    }

    pub(super) fn nics_need_the_host(&self) -> bool {
        matches!(self.nics, Some(Err(_)))
    }

    /// A clause for each kind of link, each after a semicolon.
    pub(super) fn describe(&self, transports: &Transports) -> String {
        let neighbours =
            match self.why_unshared.or(transports.iter().find_map(Transport::why_unmapped)) {
                _ if !transports.has_neighbours() => String::new(),
                Some(why) => format!("; neighbours through the host ({why})"),
                None => "; neighbours through CUDA IPC".to_owned(),
            };
        match &self.nics {
            None => neighbours,
            Some(Ok(Direct { way, .. })) => format!("{neighbours}; NICs through {way}"),
            Some(Err(why)) => format!("{neighbours}; NICs through the host ({why})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nic_that_is_too_far_is_named() {
        let nics =
            [("a", None), ("b", Some(Distance::Switches)), ("c", Some(Distance::HostBridge))];
        let why = check_reach(GpuDirect::Within(Distance::Switches), nics).unwrap_err();
        assert!(why.contains("to c is PHB") && why.contains("NCCL_NET_GDR_LEVEL=PHB"), "{why}");
        assert_eq!(check_reach(GpuDirect::Within(Distance::HostBridge), nics), Ok(()));
        assert!(check_reach(GpuDirect::Neighbours, [nics[0]]).is_err());
    }
}
