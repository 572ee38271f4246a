//! What copies and reduces a call's payload. Each kind of memory has a folder here.
//!
//! To add a backend, implement [`Backend`](crate::engine::Backend) in a new folder, and give it a line
//! in [`all`].

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;

use std::fs;
use std::path::Path;

use ringspan_proto::Distance;

use crate::engine::{Backend, Backends};

/// Who may use a GPU's memory in place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GpuDirect {
    /// Nobody.
    Off,
    /// Nobody, though the settings allow it, because an IOMMU could corrupt the transfers.
    BehindIommu,
    /// Other GPUs, but no NIC.
    Neighbours,
    /// Other GPUs, and NICs that are no farther away than this.
    Within(Distance),
}

impl GpuDirect {
    /// Why nobody may, if that is so.
    pub(crate) fn why_off(self) -> Option<&'static str> {
        match self {
            GpuDirect::Off => Some("RINGSPAN_GPU_DIRECT is 0"),
            GpuDirect::BehindIommu => Some(
                "an IOMMU translates the GPUs' addresses; boot with iommu=pt, or set \
                 RINGSPAN_TRUST_IOMMU=1 if transfers between devices are known to work here",
            ),
            GpuDirect::Neighbours | GpuDirect::Within(_) => None,
        }
    }

    /// What is left of it on the host that has this folder as its `/sys`. NVIDIA supports transfers
    /// between PCIe devices only if no IOMMU translates their addresses, and they can fail silently.
    pub(crate) fn unless_translated(self, sysfs: &Path) -> GpuDirect {
        let gpus = fs::read_dir(sysfs.join("bus/pci/drivers/nvidia")).into_iter().flatten();
        // The kernel writes `DMA` or `DMA-FQ` if it translates, and `identity` if it does not.
        let is_translated = |gpu: fs::DirEntry| {
            let kind = fs::read_to_string(gpu.path().join("iommu_group/type"));
            kind.is_ok_and(|kind| kind.starts_with("DMA"))
        };
        let must_stop = self != GpuDirect::Off && gpus.flatten().any(is_translated);
        if must_stop { GpuDirect::BehindIommu } else { self }
    }
}

/// Whether this process may come to make calls on a GPU that its neighbours can read.
pub(crate) fn may_use_gpu(direct: GpuDirect) -> bool {
    #[cfg(feature = "cuda")]
    let is_visible = ringspan_gdr::Device::may_exist();
    #[cfg(not(feature = "cuda"))]
    let is_visible = false;
    is_visible && direct.why_off().is_none()
}

/// The backends of a rank. `host` works on host memory, and the others are opened when a call needs
/// them.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) fn all(host: Box<dyn Backend>, direct: GpuDirect) -> Backends {
    Backends {
        open: vec![host],
        on_demand: vec![
            #[cfg(feature = "cuda")]
            cuda::opener(direct, cuda::driver::holding),
        ],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_iommu_that_translates_sends_gpu_memory_through_the_host() {
        let sysfs = std::env::temp_dir().join(format!("ringspan-iommu-{}", std::process::id()));
        let group = sysfs.join("bus/pci/drivers/nvidia/0000:3b:00.0/iommu_group");
        let usual = GpuDirect::Within(Distance::Switches);
        assert_eq!(usual.unless_translated(&sysfs), usual);
        fs::create_dir_all(&group).unwrap();
        let vetoed = GpuDirect::BehindIommu;
        for (kind, expected) in [("identity\n", usual), ("DMA\n", vetoed), ("DMA-FQ\n", vetoed)] {
            fs::write(group.join("type"), kind).unwrap();
            assert_eq!(usual.unless_translated(&sysfs), expected, "{kind}");
            assert_eq!(GpuDirect::Off.unless_translated(&sysfs), GpuDirect::Off);
        }
        fs::remove_dir_all(sysfs).unwrap();
    }
}
