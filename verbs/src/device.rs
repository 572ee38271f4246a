//! Opens a device and describes it. The methods that make ports, queues and protection domains are
//! in the modules of those types.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fmt, fs};

use crate::backend::{Backend, is_removal};
use crate::{AsyncEvent, Error, Result, ffi, ibv};

/// What a device can do, as it reports.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The number of ports, which are numbered from 1.
    pub ports: u8,
    /// Queue pairs.
    pub max_qp: u32,
    /// Requests in one send or receive queue. mlx5 counts a send queue in blocks, of which a
    /// request takes four or more.
    pub max_qp_wr: u32,
    /// Entries in one completion queue.
    pub max_cqe: u32,
    /// Scatter-gather entries in one request.
    pub max_sge: u32,
    /// Requests in one shared receive queue.
    pub max_srq_wr: u32,
    /// Bytes in one memory region.
    pub max_region_bytes: u64,
    /// Reads and atomics in flight on one queue pair: the lower of the limits for asking and for
    /// answering.
    pub max_reads: u8,
    /// Whether it makes and answers [atomic requests](crate::QueuePair::post_atomic).
    pub has_atomics: bool,
}

/// Where a device is attached in its host. Both fields are `None` for simulated and software
/// devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Locality {
    /// The nearest NUMA node.
    pub numa_node: Option<u32>,
    /// The device's folder under `/sys/devices`. Near devices share a long prefix.
    pub pci_path: Option<PathBuf>,
}

impl Locality {
    /// Where any other PCI device sits, such as the GPU at `0000:3b:00.0`.
    pub fn of_pci_device(address: &str) -> Locality {
        Locality::at(&Path::new("/sys/bus/pci/devices").join(address))
    }

    fn read(sysfs: &Path) -> Locality {
        Locality::at(&sysfs.join("device"))
    }

    /// Where the device with this folder in sysfs sits. The path may be a link to it.
    pub fn at(device: &Path) -> Locality {
        let pci_path = fs::canonicalize(device).ok();
        // The kernel writes -1 when it does not know.
        let node = fs::read_to_string(device.join("numa_node")).unwrap_or_default();
        Locality { numa_node: node.trim().parse().ok(), pci_path }
    }
}

/// An open RDMA device. Clones share it, and it closes once they and all its objects are gone.
#[derive(Clone)]
pub struct Device {
    pub(crate) backend: Arc<dyn Backend>,
    info: Arc<DeviceInfo>,
}

struct DeviceInfo {
    name: String,
    firmware: String,
    limits: Limits,
    psn: AtomicU32,
}

impl Device {
    /// The names of this host's devices, which may be none.
    ///
    /// # Errors
    ///
    /// If libibverbs is missing or too old, or may not list the devices.
    pub fn names() -> Result<Vec<String>> {
        ibv::device_names()
    }

    /// Opens the device with this name, such as `mlx5_0`.
    ///
    /// # Errors
    ///
    /// As [`Device::names`], or if there is no such device or this process may not use it.
    pub fn open(name: &str) -> Result<Device> {
        Device::new(name.into(), Arc::new(ibv::Context::open(name)?))
    }

    pub(crate) fn new(name: String, backend: Arc<dyn Backend>) -> Result<Device> {
        let attr = backend
            .query_device()
            .map_err(|errno| Error::call("ibv_query_device", errno, &name))?;
        let count = |value: i32| u32::try_from(value).unwrap_or(0);
        let reads = count(attr.max_qp_rd_atom.min(attr.max_qp_init_rd_atom));
        let limits = Limits {
            ports: attr.phys_port_cnt,
            max_qp: count(attr.max_qp),
            max_qp_wr: count(attr.max_qp_wr),
            max_cqe: count(attr.max_cqe),
            max_sge: count(attr.max_sge),
            max_srq_wr: count(attr.max_srq_wr),
            max_region_bytes: attr.max_mr_size,
            max_reads: u8::try_from(reads).unwrap_or(u8::MAX),
            has_atomics: attr.atomic_cap != ffi::IBV_ATOMIC_NONE,
        };
        let psn = AtomicU32::new(backend.psn_seed());
        let firmware = ibv::text(&attr.fw_ver).to_string_lossy().into_owned();
        Ok(Device { backend, info: Arc::new(DeviceInfo { name, firmware, limits, psn }) })
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        &self.info.name
    }

    /// The version of the device's firmware, which may be empty.
    pub fn firmware(&self) -> &str {
        &self.info.firmware
    }

    /// The device's limits.
    pub fn limits(&self) -> &Limits {
        &self.info.limits
    }

    /// Where the device sits, read from sysfs.
    pub fn locality(&self) -> Locality {
        self.context().map(|context| Locality::read(context.sysfs())).unwrap_or_default()
    }

    /// Whether the kernel has taken the device away, as when its driver is reloaded. Its objects can
    /// then only be dropped. A device that comes back under the same name must be opened again.
    pub fn is_removed(&self) -> bool {
        is_removal(self.backend.query_device().map(drop))
    }

    /// The libibverbs context, or `None` for a simulated device.
    pub(crate) fn context(&self) -> Option<&ibv::Context> {
        (&*self.backend as &dyn Any).downcast_ref()
    }

    /// Takes the next asynchronous event, without blocking. On a real device this is a system call.
    /// A device [from a raw context](Device::from_raw) leaves all events to that context's owner.
    ///
    /// # Errors
    ///
    /// If the device has been removed.
    pub fn poll_event(&self) -> Result<Option<AsyncEvent>> {
        self.backend.take_async_event().map_err(self.failed("ibv_get_async_event"))
    }

    /// Turns the errno of a call on this device into an error.
    pub(crate) fn failed(&self, call: &'static str) -> impl Fn(i32) -> Error {
        move |errno| Error::call(call, errno, self.name())
    }

    /// Picks the first packet sequence number (PSN) of a new queue pair. It is far from the
    /// previous one, because a new queue pair may reuse the number of a destroyed one and must not
    /// accept that one's late packets.
    pub(crate) fn next_psn(&self) -> u32 {
        self.info.psn.fetch_add(0x9e_3779, Ordering::Relaxed) & 0xff_ffff
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locality_follows_the_sysfs_link() {
        let root = std::env::temp_dir().join(format!("ringspan-sysfs-{}", std::process::id()));
        let pci = root.join("pci0000:00/0000:00:01.0");
        fs::create_dir_all(&pci).unwrap();
        assert_eq!(Locality::read(&root), Locality::default());
        std::os::unix::fs::symlink(&pci, root.join("device")).unwrap();
        for (text, numa_node) in [("1\n", Some(1)), ("-1\n", None)] {
            fs::write(pci.join("numa_node"), text).unwrap();
            assert_eq!(
                Locality::read(&root),
                Locality { numa_node, pci_path: pci.canonicalize().ok() }
            );
        }
        fs::remove_dir_all(root).unwrap();
    }
}
