//! A range of memory with its registrations.

use std::ops::{Deref, Range};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock};

use super::pin::Pin;
use super::table::Table;
use super::{Export, Exporter, GpuMemory, Keys, Mapping, NicKeys};
use crate::error::During;
use crate::limits::shm::SHARE_BYTES;
use crate::nic::{Domain, Nic};
use crate::{Error, Result, fork};

static LIVE: RwLock<Table<Arc<Region>>> = RwLock::new(Table::new());

/// Memory that stays mapped, and so can stay registered.
pub struct Region {
    id: u64,
    start: *mut u8,
    bytes: usize,
    /// One entry for each protection domain that was tried.
    pins: Mutex<Vec<(Arc<Domain>, Result<Pin>)>>,
    owned: Option<Mapping>,
    file: Option<OwnedFd>,
    gpu: Option<Exporter>,
    creator: u32,
    /// [`fork::children`] when it was made.
    children: u32,
}

// SAFETY: the pointer is only handed out; a region never reads or writes through it.
unsafe impl Send for Region {}
// SAFETY: as above, and the rest is behind a lock.
unsafe impl Sync for Region {}

/// Keeps a [`Region`] in the table of live ones.
pub struct RegionGuard(Arc<Region>);

impl Region {
    /// Allocates zeroed, page-aligned memory, which neighbours can map if it is `shareable`.
    ///
    /// # Errors
    ///
    /// If the host has not that much memory.
    pub fn alloc(bytes: usize, shareable: bool) -> Result<RegionGuard> {
        Region::alloc_on(None, bytes, shareable)
    }

    /// The same, on this NUMA node if it has room.
    pub(crate) fn alloc_on(
        node: Option<u32>,
        bytes: usize,
        shareable: bool,
    ) -> Result<RegionGuard> {
        let action = format_args!("allocate {bytes} bytes");
        let mut shared = None;
        if shareable && bytes > SHARE_BYTES {
            // The kernel lets a `memfd` be any size, and kills the process when it is touched.
            let host = nix::sys::sysinfo::sysinfo().during(action)?;
            let capacity = host.ram_total().saturating_add(host.swap_total());
            if bytes as u64 > capacity {
                let reason = format!("cannot {action}: this host has {capacity} bytes of memory");
                return Err(Error::Unavailable(reason));
            }
            shared = Mapping::shared(bytes)
                .inspect_err(|error| tracing::debug!("{bytes} bytes stay unshared: {error}"))
                .ok()
                .filter(|(_, file)| can_spare(file));
        }
        let (mut mapping, file) = match shared {
            Some((mapping, file)) => (mapping, Some(file)),
            None => (Mapping::private(bytes).during(action)?, None),
        };
        mapping.prefer_node(node);
        if file.is_some() {
            mapping.collapse();
        }
        Ok(Region::new(mapping.start(), bytes, Some(mapping), file, None).list())
    }

    /// Adds the caller's own memory to the table of live regions.
    ///
    /// # Safety
    ///
    /// The range must not wrap, and must stay mapped to the same pages until the result is dropped
    /// and every call that uses the range has returned.
    pub unsafe fn borrow(start: *mut u8, bytes: usize) -> RegionGuard {
        Region::new(start, bytes, None, None, None).list()
    }

    /// Adds GPU memory to that table.
    ///
    /// # Safety
    ///
    /// The range must be that of `memory`, and stay allocated for as long as that lives.
    pub unsafe fn on_gpu(start: *mut u8, bytes: usize, memory: Arc<dyn GpuMemory>) -> RegionGuard {
        Region::new(start, bytes, None, None, Some(Exporter::new(memory))).list()
    }

    /// Registers a part of a plain slice with these NICs, but for the spares. It is not put in the table.
    ///
    /// # Safety
    ///
    /// The range must be mapped now, and to the same pages whenever a NIC is told to use it.
    pub(super) unsafe fn pin_now(
        range: &Range<usize>,
        is_writable: bool,
        nics: &[Nic],
    ) -> Result<Arc<Region>> {
        let (start, bytes) = (std::ptr::with_exposed_provenance_mut(range.start), range.len());
        let region = Region::new(start, bytes, None, None, None);
        for Nic { domain, .. } in nics.iter().filter(|nic| !nic.is_spare) {
            // SAFETY: the caller's promise is passed on.
            let pin = unsafe { Pin::on_host(domain, start, bytes, is_writable, 0)? };
            region.pins.lock().push((Arc::clone(domain), Ok(pin)));
        }
        Ok(region)
    }

    fn new(
        start: *mut u8,
        bytes: usize,
        owned: Option<Mapping>,
        file: Option<OwnedFd>,
        gpu: Option<Exporter>,
    ) -> Arc<Region> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let (pins, creator) = (Mutex::default(), std::process::id());
        Arc::new(Region {
            id,
            start,
            bytes,
            pins,
            owned,
            file,
            gpu,
            creator,
            children: fork::children(),
        })
    }

    fn list(self: Arc<Region>) -> RegionGuard {
        LIVE.write().insert(self.start.addr()..self.end(), Arc::clone(&self));
        RegionGuard(self)
    }

    /// A live region of host memory that holds the whole of a range.
    pub fn containing(start: *const u8, bytes: usize) -> Option<Arc<Region>> {
        let range = start.addr()..start.addr().checked_add(bytes)?;
        LIVE.read().containing(range).find(|region| region.gpu.is_none()).cloned()
    }

    /// The same in a GPU's allocation. A region whose memory has been freed under it is skipped.
    pub(crate) fn on_gpu_containing(
        start: *const u8,
        bytes: usize,
        allocation: u64,
    ) -> Option<Arc<Region>> {
        let range = start.addr()..start.addr().checked_add(bytes)?;
        let is_current = |gpu: &Exporter| gpu.memory().allocation() == allocation;
        LIVE.read().containing(range).find(|region| region.gpu().is_some_and(is_current)).cloned()
    }

    pub(crate) fn gpu(&self) -> Option<&Exporter> {
        self.gpu.as_ref()
    }

    /// What a NIC must be given of it besides its address, if it is GPU memory.
    pub fn export(&self) -> Option<std::result::Result<Export, String>> {
        self.gpu().map(|gpu| gpu.memory().export())
    }

    /// The first byte.
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// The length.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The address after the last byte.
    pub(crate) fn end(&self) -> usize {
        self.start.addr() + self.bytes
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn has_file(&self) -> bool {
        self.file.is_some()
    }

    /// The file that a neighbour maps to read the region in place.
    pub(crate) fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    /// The region's keys in a domain. Pinning it must leave `headroom_bytes` of locked memory free.
    pub(crate) fn keys(&self, domain: &Arc<Domain>, headroom_bytes: usize) -> Option<Keys> {
        self.pin(domain, headroom_bytes).as_ref().ok().map(Pin::keys)
    }

    /// The same on each of a rank's NICs but the spares.
    pub(crate) fn keys_on(&self, nics: &[Nic], headroom_bytes: usize) -> Option<NicKeys> {
        let mut all = NicKeys::default();
        for (keys, nic) in all.iter_mut().zip(nics).filter(|(_, nic)| !nic.is_spare) {
            *keys = Some(self.keys(&nic.domain, headroom_bytes)?);
        }
        Some(all)
    }

    /// Takes the region's keys away from every NIC for good, so that no queue pair can reach it.
    /// From then on it is copied through slots.
    pub(crate) fn revoke(&self) -> Result<()> {
        let mut outcome = Ok(());
        for (_, pin) in self.pins.lock().iter_mut() {
            let revoked = Err(Error::Unavailable("a NIC has failed while it used them".into()));
            if let Ok(pin) = std::mem::replace(pin, revoked) {
                outcome = outcome.and(pin.deregister());
            }
        }
        outcome
    }

    /// How a NIC reaches a region of GPU memory.
    ///
    /// # Errors
    ///
    /// With the reason, if it cannot.
    pub fn gpu_route(&self, nic: &Nic) -> std::result::Result<String, String> {
        self.pin(&nic.domain, 0).as_ref().map(Pin::route).map_err(Error::to_string)
    }

    /// The region's registration in a domain. The first request registers the region, or warns that
    /// it cannot.
    fn pin(&self, domain: &Arc<Domain>, headroom: usize) -> MappedMutexGuard<'_, Result<Pin>> {
        let mut pins = self.pins.lock();
        if let Some(at) = pins.iter().position(|(tried, _)| Arc::ptr_eq(tried, domain)) {
            return MutexGuard::map(pins, |pins| &mut pins[at].1);
        }
        // SAFETY: the memory stays in place while we live, and `drop` deregisters it first.
        let pin = unsafe {
            match &self.gpu {
                Some(gpu) => Pin::on_gpu(domain, self.start, self.bytes, gpu.memory()),
                None => domain
                    .with_room(|| Pin::on_host(domain, self.start, self.bytes, true, headroom)),
            }
        };
        if let Err(error) = &pin {
            tracing::warn!("{} bytes will be copied through slots: {error}", self.bytes);
        }
        let at = pins.len();
        pins.push((Arc::clone(domain), pin));
        MutexGuard::map(pins, |pins| &mut pins[at].1)
    }
}

/// A program with thousands of buffers must not starve its connections, or itself, of descriptors.
fn can_spare(file: &OwnedFd) -> bool {
    let number = u64::from(file.as_raw_fd().unsigned_abs());
    getrlimit(Resource::RLIMIT_NOFILE).is_ok_and(|(limit, _)| number < limit / 2)
}

impl Drop for Region {
    fn drop(&mut self) {
        let pins = std::mem::take(self.pins.get_mut());
        if self.creator != std::process::id() {
            // A forked child shares the registrations and the pages with its parent.
            return std::mem::forget((pins, self.gpu.take()));
        }
        for pin in pins.into_iter().filter_map(|(_, pin)| pin.ok()) {
            if let Err(error) = pin.deregister() {
                tracing::warn!("leaking {} bytes that a NIC may still write: {error}", self.bytes);
                std::mem::forget((self.owned.take(), self.gpu.take()));
            }
        }
        // A child that was forked meanwhile may still be reading the pages. They then go with their last mapping.
        let may_discard = self.file.is_some() && self.children == fork::children();
        if let Some(mapping) = self.owned.as_mut().filter(|_| may_discard) {
            mapping.discard();
        }
    }
}

impl Deref for RegionGuard {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.0
    }
}

impl Drop for RegionGuard {
    fn drop(&mut self) {
        LIVE.write().retain(|region| !Arc::ptr_eq(region, &self.0));
    }
}
