//! Allocation, queries, export and IPC.

use std::os::fd::AsRawFd;
use std::{io, ptr, slice};

use ringspan_gdr::Form::Plain;
use ringspan_gdr::{Device, Dtype, Error, Export, Op, Origin, Reduction};

use super::{Peer, Rig, TIMEOUT};

const GPU_PAGE_BYTES: u64 = 64 << 10;
pub(crate) fn memory_is_zeroed_aligned_and_out_of_the_hosts_reach(rig: &mut Rig) {
    for bytes in [0, 1, 4097, 1 << 20] {
        let memory = rig.device.alloc(bytes as u64).unwrap();
        assert_eq!((memory.address() % GPU_PAGE_BYTES, memory.bytes()), (0, bytes as u64));
        assert!(rig.read(memory.address(), bytes).iter().all(|&byte| byte == 0));
        let found = rig.device.locate(memory.address()).unwrap().unwrap();
        assert_eq!((found.device, found.origin), (0, Origin::Ordinary));
        assert!(found.contains(memory.address(), memory.bytes().next_multiple_of(GPU_PAGE_BYTES)));

        let (_reader, writer) = io::pipe().unwrap();
        let at = ptr::without_provenance(usize::try_from(memory.address()).unwrap());
        // SAFETY: the kernel checks the address.
        assert_eq!(unsafe { libc::write(writer.as_raw_fd(), at, 1) }, -1);
        assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::EFAULT));

        let pinned = rig.device.alloc_pinned(bytes as u64).unwrap();
        // SAFETY: nothing else has the memory.
        assert!(unsafe { slice::from_raw_parts(pinned.as_ptr(), bytes) }.iter().all(|&b| b == 0));
        assert_eq!(rig.device.locate(pinned.address()).unwrap(), None);
    }
    assert_eq!(rig.device.locate(ptr::from_ref(rig).addr() as u64).unwrap(), None);
    let pci = rig.device.pci_address();
    assert!(pci.len() == 12 && pci == pci.to_lowercase(), "{pci}");
}

pub(crate) fn a_reused_address_has_a_new_buffer_id(rig: &mut Rig) {
    let [first, second] = [(); 2].map(|()| {
        let memory = rig.device.alloc(100).unwrap();
        rig.device.locate(memory.address()).unwrap().unwrap()
    });
    assert_ne!(first.buffer_id, second.buffer_id);
    assert_eq!(rig.device.locate(second.base).unwrap(), None);
}

pub(crate) fn bad_arguments_are_errors(rig: &mut Rig) {
    let (device, memory) = (&rig.device, rig.device.alloc(100).unwrap());
    for ordinal in [Device::count().unwrap(), u32::MAX] {
        assert!(matches!(Device::open(ordinal, TIMEOUT), Err(Error::Invalid(_))));
    }
    for bytes in [u64::MAX, u64::MAX / 2, 1 << 60] {
        assert!(device.alloc(bytes).is_err() && device.alloc_pinned(bytes).is_err());
    }
    let at = memory.address();
    for (address, bytes) in [(at, 0), (at, 1 << 30), (at, u64::MAX), (0, 1), (u64::MAX, 2)] {
        assert!(matches!(device.export(address, bytes), Err(Error::Invalid(_))));
        assert!(matches!(device.share(address, bytes), Err(Error::Invalid(_))));
    }
    let handle = device.share(at, 100).unwrap();
    for word in 1..5 {
        let mut damaged = handle;
        damaged[8 * word..][..8].fill(0xff);
        assert!(device.map(&damaged).is_err(), "word {word}");
    }
    assert!(device.map(&handle.map(|_| 0)).is_err());
    assert!(Reduction::new(Dtype::F32, Op::Avg, 0, false).is_none());
    // SAFETY: an empty copy touches nothing.
    let foreign = unsafe { device.queue().unwrap().copy(0, 0, 0).unwrap() };
    assert!(matches!(rig.queue.poll(foreign), Err(Error::Invalid(_))));
}

pub(crate) fn export_gives_a_route_or_a_reason(rig: &mut Rig) {
    let (memory, can) = (rig.device.alloc(1 << 20).unwrap(), rig.device.capabilities());
    let reachable = can.gpudirect_rdma && (can.flush || can.ordered_for.is_some());
    let best = rig.device.export(memory.address() + 77, 70_000).unwrap();
    println!("{:?}: {can:?}, {best:?}", rig.device);
    match best {
        Export::DmaBuf { offset, .. } => assert!(reachable && can.dma_buf && offset == 77),
        Export::PeerMemory { .. } => assert!(reachable),
        Export::Unavailable { .. } => assert!(!reachable),
    }
}

pub(crate) fn another_process_works_on_shared_memory(rig: &mut Rig) {
    if let Some(mut owner) = Peer::parent() {
        let mut handle = owner.receive();
        let (first, second) = (rig.device.map(&handle).unwrap(), rig.device.map(&handle).unwrap());
        assert_eq!((first.address(), first.bytes()), (second.address(), 900));
        drop(first);
        handle[32..40].fill(0x7f);
        assert!(matches!(rig.device.map(&handle), Err(Error::Invalid(_))));
        let sum = Reduction::new(Dtype::U8, Op::Sum, 2, false).unwrap();
        let all = (second.address(), Plain);
        // SAFETY: the mapping has that many bytes, and outlives the wait.
        let ticket = unsafe { rig.queue.reduce(&sum, all, all, Some(all), 900).unwrap() };
        return rig.queue.wait(ticket).unwrap();
    }
    let mut bytes = rig.random(1000);
    let memory = rig.holding(&bytes);
    let mut peer = Peer::spawn("another_process_works_on_shared_memory", &[]);
    peer.send(&rig.device.share(memory.address() + 33, 900).unwrap());
    peer.join();
    bytes[33..933].iter_mut().for_each(|byte| *byte = byte.wrapping_mul(2));
    assert_eq!(rig.read(memory.address(), 1000), bytes);
}

pub(crate) fn a_handle_works_in_its_own_process_until_it_is_freed(rig: &mut Rig) {
    let memory = rig.holding(b"ringspan");
    let handle = rig.device.share(memory.address() + 4, 4).unwrap();
    let mapping = rig.device.map(&handle).unwrap();
    assert_eq!(rig.read(mapping.address(), 4), b"span");
    drop((mapping, memory));
    let _successor = rig.device.alloc(8).unwrap();
    assert!(rig.device.map(&handle).unwrap_err().to_string().contains("freed"));
}
