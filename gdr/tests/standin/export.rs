//! A simulated NIC on exported memory.

use std::ffi::CStr;
use std::os::fd::AsRawFd;

use cudarc::driver::sys;
use ringspan_gdr::Form::Plain;
use ringspan_gdr::{Device, Dtype, Error, Export, Op, Origin, Reduction, Scope};

use crate::common::{Rig, TIMEOUT, as_framework};
use crate::driver::{Kind, expect_misuse, foreign, get, nic_read, nic_write, set, set_up};

#[test]
fn a_nics_writes_are_reduced_after_a_flush_and_never_cross_the_host() {
    for dma_buf in [true, false] {
        let _turn = set_up();
        set(c"dma_buf", dma_buf.into());
        let mut rig = Rig::new();
        let (memory, bytes) = (rig.device.alloc(20_000).unwrap(), rig.random(9000));
        let (inbox, outbox) = ((memory.address() + 77, Plain), (memory.address() + 9077, Plain));
        let export = rig.device.export(inbox.0, 18_000).unwrap();
        let (fd, at) = match &export {
            Export::DmaBuf { fd, offset } if dma_buf => (fd.as_raw_fd(), *offset),
            Export::PeerMemory { .. } if !dma_buf => (-1, inbox.0),
            _ => panic!("{export:?}"),
        };
        assert!(nic_write(fd, at, &bytes));
        assert_eq!(nic_read(fd, at, 9000), bytes);
        let sum = Reduction::new(Dtype::U8, Op::Sum, 2, false).unwrap();
        let mut double = || {
            // SAFETY: both ranges are in the allocation, which outlives the wait.
            let ticket = unsafe { rig.queue.reduce(&sum, outbox, inbox, Some(inbox), 9000) };
            rig.queue.wait(ticket.unwrap()).unwrap();
            nic_read(fd, at + 9000, 9000)
        };
        assert_eq!(double(), [0; 9000], "the stand-in hides writes until a flush");
        rig.device.flush(Scope::Owner).unwrap();
        assert!(double().into_iter().eq(bytes.iter().map(|byte| byte.wrapping_mul(2))));
        assert_eq!((get(c"to_host_bytes"), get(c"from_host_bytes")), (0, 0));

        assert_eq!(rig.read(inbox.0, 9000), bytes);
        rig.write(inbox.0, &bytes[..10]);
        assert_eq!((get(c"to_host_bytes"), get(c"from_host_bytes")), (9000, 10));
    }
}

#[test]
fn only_a_device_that_needs_a_flush_gets_one() {
    for (ordering, want) in [(0, [1, 2]), (100, [0, 1]), (200, [0, 0])] {
        let _turn = set_up();
        set(c"ordering", ordering);
        let device = Rig::new().device;
        let flushes = [Scope::Owner, Scope::AllDevices].map(|scope| {
            device.flush(scope).unwrap();
            get(c"flushes")
        });
        assert_eq!(flushes, want);
    }
}

#[test]
fn from_hopper_on_a_nic_reaches_a_device_that_cannot_flush() {
    for (major, is_reached) in [(8, false), (9, true)] {
        let _turn = set_up();
        set(c"flush", 0);
        set(c"major", major);
        let device = Rig::new().device;
        assert_eq!(device.capabilities().ordered_for == Some(Scope::AllDevices), is_reached);
    }
}

#[test]
fn another_device_needs_the_wider_flush() {
    let _turn = set_up();
    let (owner, peer) = (Rig::new().device, Device::open(1, TIMEOUT).unwrap());
    let memory = owner.alloc(8).unwrap();
    owner.export(memory.address(), 8).unwrap();
    let mapping = peer.map(&owner.share(memory.address(), 8).unwrap()).unwrap();
    let read_after = |scope| {
        let mut bytes = [0; 8];
        assert!(nic_write(-1, memory.address(), b"ringspan"));
        owner.flush(scope).unwrap();
        // SAFETY: the mapping has eight bytes, and the default stream is always live.
        unsafe { peer.read(mapping.address(), &mut bytes, std::ptr::null_mut()) }.map(|()| bytes)
    };
    assert_eq!(&read_after(Scope::AllDevices).unwrap(), b"ringspan");
    assert!(read_after(Scope::Owner).is_err());
    expect_misuse();
    set(c"fault", 0);
}

#[test]
fn each_missing_capability_falls_back_with_its_reason() {
    let cases: [(&CStr, _, _, _); 4] = [
        (c"dma_buf", 0, "PeerMemory", "open kernel modules"),
        (c"fail_dma_buf", 1, "PeerMemory", "CUDA_ERROR_OUT_OF_MEMORY"),
        (c"gpudirect_rdma", 0, "Unavailable", "does not support GPUDirect"),
        (c"flush", 0, "Unavailable", "nor can flush"),
    ];
    for (switch, value, route, reason) in cases {
        let _turn = set_up();
        set(switch, value);
        let device = Rig::new().device;
        let memory = device.alloc(64).unwrap();
        let export = format!("{:?}", device.export(memory.address(), 64).unwrap());
        assert!(export.starts_with(route) && export.contains(reason), "{export}");
        assert_eq!(device.flush(Scope::Owner).is_err(), switch == c"flush");
    }
}

#[test]
fn only_ordinary_memory_of_another_allocator_is_given_out() {
    let _turn = set_up();
    let device = Rig::new().device;
    let kinds = [
        (Kind::Pool, Origin::Pool),
        (Kind::Managed, Origin::Managed),
        (Kind::Virtual, Origin::Other),
    ];
    for (kind, origin) in kinds {
        let at = foreign(1 << 18, kind);
        assert_eq!(device.locate(at + 5).unwrap().unwrap().origin, origin);
        assert!(matches!(device.export(at, 64), Ok(Export::Unavailable { .. })));
        assert!(matches!(device.share(at, 64), Err(Error::Invalid(_))));
        if origin == Origin::Other {
            assert_eq!(device.locate(at + (1 << 18)).unwrap(), None, "it is only reserved");
        }

        let (mut fd, page) = (-1, at.next_multiple_of(1 << 16));
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: the pointer is to a local.
        let force = || unsafe {
            sys::cuMemGetHandleForAddressRange((&raw mut fd).cast(), page, 1 << 16, kind, 0)
        };
        assert!(as_framework(0, force).result().is_err());
        expect_misuse();
    }
    let at = foreign(1 << 18, Kind::Ordinary);
    assert!(matches!(device.export(at + 70_000, 64), Ok(Export::DmaBuf { .. })));
    // The allocation starts in the middle of a page.
    assert!(matches!(device.export(at, 64), Ok(Export::DmaBuf { offset: 256, .. })));
}

#[test]
fn a_dma_buf_does_not_follow_its_address_to_the_next_allocation() {
    let _turn = set_up();
    let device = Rig::new().device;
    let first = device.alloc(64).unwrap();
    let at = first.address();
    let Ok(Export::DmaBuf { fd, offset }) = device.export(at, 64) else { panic!() };
    drop(first);
    let second = device.alloc(64).unwrap();
    assert_eq!(second.address(), at);
    assert!(!nic_write(fd.as_raw_fd(), offset, b"late"));
    expect_misuse();
}
