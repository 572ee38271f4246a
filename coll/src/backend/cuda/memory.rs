//! Lists GPU memory as a region, which NICs and neighbours can then be given.

use std::sync::Arc;
use std::time::Duration;

use ringspan_gdr::{Device, DeviceMemory, Mapping};
use ringspan_proto::limits::to_usize;
use ringspan_proto::memory::{Export, GpuMemory, Mapper, Region, RegionGuard};

/// Memory of our own can be freed later, so its drop need not wait long for neighbours.
const OWN_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) fn address(pointer: *const u8) -> u64 {
    pointer.addr() as u64
}

pub(crate) fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(to_usize(address))
}

struct Range {
    device: Device,
    start: u64,
    bytes: u64,
    allocation: u64,
    owned: Option<DeviceMemory>,
}

impl GpuMemory for Range {
    fn allocation(&self) -> u64 {
        self.allocation
    }

    fn patience(&self) -> Duration {
        if self.owned.is_some() { OWN_PATIENCE } else { self.device.timeout() }
    }

    fn export(&self) -> Result<Export, String> {
        match self.device.export(self.start, self.bytes).map_err(|it| it.to_string())? {
            ringspan_gdr::Export::DmaBuf { fd, offset } => Ok(Export::DmaBuf(fd, offset)),
            ringspan_gdr::Export::PeerMemory { reason } => Ok(Export::Address(reason)),
            ringspan_gdr::Export::Unavailable { reason } => Err(reason),
        }
    }

    fn share(&self) -> Result<Vec<u8>, String> {
        self.device.share(self.start, self.bytes).map(Vec::from).map_err(|it| it.to_string())
    }
}

/// Allocates zeroed memory, and gives its allocation's number too.
pub(crate) fn alloc(device: &Device, bytes: u64) -> ringspan_gdr::Result<(RegionGuard, u64)> {
    let memory = device.alloc(bytes)?;
    let start = memory.address();
    // SAFETY: the region owns the memory.
    unsafe { list(device, start, bytes, Some(memory)) }
}

/// # Safety
///
/// The range must stay allocated while the region lives.
pub(crate) unsafe fn list(
    device: &Device,
    start: u64,
    bytes: u64,
    owned: Option<DeviceMemory>,
) -> ringspan_gdr::Result<(RegionGuard, u64)> {
    let found = device.locate(start)?.filter(|found| found.contains(start, bytes));
    let refusal = || format!("{bytes} bytes at {start:#x} are not in one allocation of a GPU");
    let allocation = found.ok_or_else(|| ringspan_gdr::Error::Invalid(refusal()))?.buffer_id;
    let range = Arc::new(Range { device: device.clone(), start, bytes, allocation, owned });
    // SAFETY: the caller's promise is passed on.
    Ok((unsafe { Region::on_gpu(pointer(start), to_usize(bytes), range) }, allocation))
}

/// Its owner is told that it may free the memory once this has been dropped.
struct Mapped(Option<Mapping>);

impl Drop for Mapped {
    fn drop(&mut self) {
        if let Some(mapping) = self.0.take() {
            mapping.close();
        }
    }
}

pub(super) fn mapper(device: Device) -> Mapper {
    Arc::new(move |handle| {
        let handle = handle.try_into().map_err(|_| "its handle has the wrong length".to_owned())?;
        let mapping = device.map(handle).map_err(|error| error.to_string())?;
        Ok((
            mapping.address()..mapping.address() + mapping.bytes(),
            Box::new(Mapped(Some(mapping))),
        ))
    })
}
