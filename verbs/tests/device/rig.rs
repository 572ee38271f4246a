//! Two connected ends, and short ways to post and wait.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use ringspan_verbs::sim::{DeviceOptions, Drive, Fabric, FabricOptions};
use ringspan_verbs::*;

pub(crate) const PATIENCE: Duration = Duration::from_secs(20);
pub(crate) const REGION_BYTES: u32 = 256 << 10;
pub(crate) const OPEN: Access =
    Access::LOCAL_WRITE.union(Access::REMOTE_WRITE).union(Access::REMOTE_READ);

/// Runs `test` for each seed, and names the one that fails.
pub(crate) fn for_seeds(count: u64, mut test: impl FnMut(u64)) {
    for seed in 0..count {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(seed)));
        assert!(outcome.is_ok(), "failed with seed {seed}");
    }
}

pub(crate) fn stepped(seed: u64) -> FabricOptions {
    FabricOptions { seed, drive: Drive::Stepped, ..Default::default() }
}

/// Runs a stepped fabric until nothing more happens.
pub(crate) fn settle(fabric: &Fabric) {
    while let Some(next) = fabric.next_event() {
        fabric.advance(next);
    }
}

/// A device with one of everything but a queue pair.
pub(crate) struct End {
    pub(crate) device: Device,
    pub(crate) port: Port,
    pub(crate) pd: ProtectionDomain,
    pub(crate) channel: CompletionChannel,
    pub(crate) cq: CompletionQueue,
    pub(crate) region: MemoryRegion,
}

impl End {
    pub(crate) fn new(device: Device) -> End {
        let (pd, channel) = (device.alloc_pd().unwrap(), device.create_channel().unwrap());
        End {
            port: device.port(&PortOptions::default()).unwrap(),
            cq: device.create_cq(1024, Some(&channel)).unwrap(),
            region: pd.alloc(REGION_BYTES as usize, OPEN | Access::RELAXED_ORDERING).unwrap(),
            device,
            pd,
            channel,
        }
    }

    pub(crate) fn on(fabric: &Fabric) -> End {
        End::new(fabric.add_device(DeviceOptions::default()))
    }

    pub(crate) fn options(&self) -> QpOptions<'_> {
        QpOptions { max_sge: self.device.limits().max_sge.min(2), ..QpOptions::new(&self.cq) }
    }

    pub(crate) fn prepare(&self, options: QpOptions<'_>) -> PreparedQueuePair {
        self.pd.create_qp(&self.port, &options).unwrap()
    }

    pub(crate) fn sge(&self, offset: u32, bytes: u32) -> Sge {
        Sge { addr: self.region.addr() + u64::from(offset), bytes, lkey: self.region.lkey() }
    }

    pub(crate) fn remote(&self, offset: u32) -> Remote {
        Remote { addr: self.region.addr() + u64::from(offset), rkey: self.region.rkey() }
    }

    pub(crate) fn store(&self, offset: u32, bytes: &[u8]) {
        assert!(offset as usize + bytes.len() <= self.region.len());
        // SAFETY: the range is in the region, and tests store only while no device is using it.
        unsafe { self.region.as_ptr().add(offset as usize).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub(crate) fn load(&self, offset: u32, bytes: u32) -> Vec<u8> {
        assert!(offset + bytes <= REGION_BYTES);
        // SAFETY: the range is in the region, and tests load only while no device is writing it.
        unsafe {
            std::slice::from_raw_parts(self.region.as_ptr().add(offset as usize), bytes as usize)
        }
        .to_vec()
    }

    pub(crate) fn poll(&self) -> Option<Completion> {
        self.cq.poll(&mut [Completion::default()]).unwrap().first().copied()
    }

    /// Whether the channel becomes readable within `wait`.
    pub(crate) fn readable(&self, wait: Duration) -> bool {
        let fd = self.channel.fd().unwrap().as_raw_fd();
        let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: `entry` is one valid entry.
        unsafe { libc::poll(&mut entry, 1, wait.as_millis().try_into().unwrap()) == 1 }
    }

    pub(crate) fn wait(&self) -> Completion {
        eventually(|| self.poll())
    }
}

pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "nothing came within {PATIENCE:?}");
        std::thread::yield_now();
    }
}

pub(crate) fn join(a: PreparedQueuePair, b: PreparedQueuePair) -> (QueuePair, QueuePair) {
    let exchange =
        |qp: &PreparedQueuePair| QpAddress::from_bytes(&qp.address().to_bytes()).unwrap();
    let (to_a, to_b) = (exchange(&a), exchange(&b));
    (a.connect(&to_b).unwrap(), b.connect(&to_a).unwrap())
}

pub(crate) fn connect(a: &End, b: &End) -> (QueuePair, QueuePair) {
    join(a.prepare(a.options()), b.prepare(b.options()))
}

pub(crate) fn post(qp: &mut QueuePair, requests: &[SendRequest<'_>]) -> Result<()> {
    // SAFETY: tests name memory of an `End`, which outlives their queue pairs, or inline data.
    unsafe { qp.post_send(requests) }
}

/// Posts one signalled request.
pub(crate) fn send(qp: &mut QueuePair, id: u64, opcode: Opcode, local: &[Sge]) {
    post(qp, &[SendRequest { id, opcode, local, flags: SendFlags::SIGNALED }]).unwrap();
}

pub(crate) fn receive(qp: &mut QueuePair, id: u64, local: &[Sge]) {
    // SAFETY: as in `post`.
    unsafe { qp.post_recv(&[RecvRequest { id, local }]) }.unwrap();
}

/// Bytes that are never zero and do not repeat at any power of two.
pub(crate) fn pattern(bytes: u32) -> Vec<u8> {
    (1..=251).cycle().take(bytes as usize).collect()
}
