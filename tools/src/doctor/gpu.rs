//! This host's GPUs, the NIC nearest to each, and whether that NIC can register its memory.

use ringspan::Config;
use ringspan_gdr::Device;
use ringspan_proto::Distance;
use ringspan_verbs::Locality;
use serde::{Deserialize, Serialize};

use super::finding::{Findings, Severity};
use crate::perf::{GPU_TIMEOUT, Local, Memory, Place};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct GpuFacts {
    pub(super) ordinal: u32,
    pub(super) pci_address: String,
    pub(super) numa_node: Option<u32>,
    pub(super) nearest_port: Option<String>,
    /// What lies between the two.
    pub(super) path: Option<String>,
    /// How the port registers the GPU's memory, if it can.
    pub(super) gpudirect: Option<String>,
}

fn describe(distance: Distance) -> &'static str {
    match distance {
        Distance::Switch => "one PCIe switch",
        Distance::Switches => "several PCIe switches",
        Distance::HostBridge => "a host bridge",
        Distance::NumaNodes => "two NUMA nodes",
    }
}

/// The PCI address of the GPU that `RINGSPAN_GPU` names, which decides a rank's ports.
pub(super) fn chosen(config: &Config, findings: &mut Findings) -> Option<String> {
    let ordinal = config.gpu?;
    let gpu = Device::open(u32::try_from(ordinal).unwrap_or(u32::MAX), GPU_TIMEOUT);
    let complain = |error: &ringspan_gdr::Error| {
        let what = format!("RINGSPAN_GPU is {ordinal}, but {error}");
        findings.add(Severity::Problem, "setting", what, "correct or unset it");
    };
    Some(gpu.inspect_err(complain).ok()?.pci_address().to_owned())
}

/// The GPUs, or why there are none.
pub(super) fn examine(rails: &[Local], findings: &mut Findings) -> Result<Vec<GpuFacts>, String> {
    let count = Device::count().map_err(|error| error.to_string())?;
    let mut gpus = Vec::new();
    for ordinal in 0..count {
        match Device::open(ordinal, GPU_TIMEOUT) {
            Ok(gpu) => gpus.push(examine_one(&gpu, rails, findings)),
            Err(error) => {
                let what = format!("GPU {ordinal} cannot be opened: {error}");
                findings.add(Severity::Warning, "gpu", what, "see `nvidia-smi`");
            }
        }
    }
    Ok(gpus)
}

fn examine_one(gpu: &Device, rails: &[Local], findings: &mut Findings) -> GpuFacts {
    let (ordinal, locality) = (gpu.ordinal(), Locality::of_pci_device(gpu.pci_address()));
    let distance = |rail: &Local| Distance::between(&locality, &rail.pd.device().locality());
    let nearest = rails.iter().min_by_key(|rail| (distance(rail).is_none(), distance(rail)));
    let place = Place::Gpu { gpu: gpu.clone(), only_dma_buf: false };
    let gpudirect = nearest.and_then(|rail| match Memory::new(&rail.pd, &place, 1) {
        Ok(memory) => memory.route().map(str::to_owned),
        Err(error) => {
            let why = error.root_cause();
            let what = format!("GPU {ordinal} has no GPUDirect RDMA on {}: {why}", rail.port);
            let fix = match gpu.capabilities().gpudirect_rdma {
                true => {
                    "run `modprobe nvidia-peermem`; or use NVIDIA's open kernel modules, with a \
                         NIC that takes a dma-buf"
                }
                false => "none on this model of GPU; its data has to go through the host",
            };
            findings.add(Severity::Warning, "no-gpudirect", what, fix);
            None
        }
    });
    GpuFacts {
        ordinal,
        pci_address: gpu.pci_address().to_owned(),
        numa_node: locality.numa_node,
        nearest_port: nearest.map(|rail| rail.port.to_string()),
        path: nearest.and_then(distance).map(|it| describe(it).to_owned()),
        gpudirect,
    }
}
