//! IPC between devices, and its refusals.

use ringspan_gdr::Form::Plain;
use ringspan_gdr::{Device, Dtype, Error, IPC_HANDLE_BYTES, Op, Reduction};

use crate::common::{Peer, Rig, TIMEOUT};
use crate::driver::{expect_misuse, set, set_up};

/// Maps the eight bytes of a handle on the second device, and has a kernel there read them.
fn read_from_the_second_device(rig: &mut Rig, handle: &[u8; IPC_HANDLE_BYTES]) {
    let device = Device::open(1, TIMEOUT).unwrap();
    set(c"peer_access", 0);
    assert!(matches!(device.map(handle), Err(Error::NoPeerAccess { device: 1, .. })));
    set(c"peer_access", 1);
    let mappings = [(); 2].map(|()| device.map(handle).unwrap());
    let (mut queue, local) = (device.queue().unwrap(), device.alloc(8).unwrap());
    let (into, from) = ((local.address(), Plain), (mappings[1].address(), Plain));
    let max = Reduction::new(Dtype::U8, Op::Max, 2, false).unwrap();
    // SAFETY: both ranges have eight bytes, and outlive the wait.
    let ticket = unsafe { queue.reduce(&max, into, from, Some(into), 8).unwrap() };
    queue.wait(ticket).unwrap();
    assert_eq!(rig.read(local.address(), 8), b"ringspan");
    assert!(matches!(rig.device.share(local.address(), 8), Err(Error::Invalid(_))));
}

#[test]
fn another_device_needs_peer_access() {
    let _turn = set_up();
    let mut rig = Rig::new();
    if let Some(mut owner) = Peer::parent() {
        let handle = owner.receive();
        read_from_the_second_device(&mut rig, &handle);
        set(c"ipc", 0);
        return assert!(matches!(rig.device.map(&handle), Err(Error::NoPeerAccess { .. })));
    }
    let memory = rig.holding(b"ringspan");
    let handle = rig.device.share(memory.address(), 8).unwrap();
    read_from_the_second_device(&mut rig, &handle);
    let mut peer = Peer::spawn("peers::another_device_needs_peer_access", &[]);
    peer.send(&handle);
    peer.join();
}

#[test]
fn the_driver_refuses_to_free_what_a_peer_has_open() {
    let _turn = set_up();
    let device = Rig::new().device;
    if let Some(mut owner) = Peer::parent() {
        let _mapping = device.map(&owner.receive()).unwrap();
        owner.send(b"open");
        return assert_eq!(&owner.receive(), b"exit");
    }
    let memory = device.alloc(8).unwrap();
    let mut peer = Peer::spawn("peers::the_driver_refuses_to_free_what_a_peer_has_open", &[]);
    peer.send(&device.share(memory.address(), 8).unwrap());
    assert_eq!(&peer.receive(), b"open");
    drop(memory);
    expect_misuse();
    peer.send(b"exit");
    peer.join();
}
