//! Missing drivers, stuck devices and faults.

use std::mem::ManuallyDrop;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, ptr, thread};

use cudarc::driver::sys;
use ringspan_gdr::Form::Plain;
use ringspan_gdr::{Device, Dtype, Error, Op, Queue, Reduction};

use crate::common::{Peer, Rig, TIMEOUT, as_framework};
use crate::driver::{expect_misuse, get, load, set, set_up};

#[test]
fn an_unusable_driver_is_an_error() {
    let folder = env!("CARGO_TARGET_TMPDIR");
    if let Some(_parent) = Peer::parent() {
        for library in env::var("LIBRARY").unwrap_or_default().split_whitespace() {
            load(&format!("{folder}/{library}"));
        }
        let error = Device::open(0, TIMEOUT).unwrap_err();
        assert!(matches!(error, Error::Unavailable(_)), "{error}");
        return assert!(error.to_string().contains(&env::var("WANT").unwrap()), "{error}");
    }
    let _turn = set_up();
    for end in ["so", "so.1"] {
        let (soname, file) = (format!("-Wl,-soname,libcuda.{end}"), format!("cuda/empty.{end}"));
        let flags = ["-shared", &soname, "-xc", "/dev/null", "-o", &file];
        assert!(Command::new("cc").args(flags).current_dir(folder).status().unwrap().success());
    }
    // The toolkit's stub, which has the shorter name, must not hide the driver.
    let standin = ("LIBRARY", "cuda/empty.so cuda/libcuda.so.1");
    let cases: [&[_]; 4] = [
        // The machine's own driver: none, or one that is shown no GPU.
        &[("CUDA_VISIBLE_DEVICES", ""), ("WANT", "CUDA is not available")],
        &[("LIBRARY", "cuda/empty.so.1"), ("WANT", "lacks cuInit")],
        &[standin, ("STANDIN_CUDA_devices", "0"), ("WANT", "CUDA_ERROR_NO_DEVICE")],
        &[standin, ("STANDIN_CUDA_version", "11080"), ("WANT", "CUDA 11.8")],
    ];
    for variables in cases {
        Peer::spawn("failures::an_unusable_driver_is_an_error", variables).join();
    }
}

#[test]
fn nothing_waits_for_a_stuck_device_past_the_deadline() {
    let _turn = set_up();
    let mut rig = Rig::new();
    let device = Device::open(0, Duration::from_secs(1)).unwrap();
    let (mut queue, memory) = (device.queue().unwrap(), device.alloc(64).unwrap());
    let pinned = device.alloc_pinned(64).unwrap();
    // It is never freed, since nothing says when the export that times out has finished with it.
    let exported = ManuallyDrop::new(device.alloc(64).unwrap());
    set(c"paused", 1);
    // SAFETY: the default stream is always live.
    let mut submit = || unsafe { queue.after(ptr::null_mut()) };
    let tickets: Vec<_> = (0..Queue::DEPTH).map(|_| submit().unwrap()).collect();
    // A full queue waits for its oldest ticket.
    assert!(matches!(submit(), Err(Error::Timeout { .. })));
    assert!(!queue.poll(tickets[0]).unwrap());
    let export = device.export(exported.address(), 64);
    assert!(matches!(export, Err(Error::Timeout { .. })), "{export:?}");
    let allocations = get(c"allocations");
    drop((memory, pinned, queue));
    assert_eq!(get(c"allocations"), allocations);

    // The frees go ahead once the device moves again.
    set(c"paused", 0);
    wait_for_allocations(allocations - 2);
    let memory = rig.holding(b"alive");
    assert_eq!(rig.read(memory.address(), 5), b"alive");
}

/// Waits until memory that is freed in the background has gone.
fn wait_for_allocations(count: i64) {
    let start = Instant::now();
    while get(c"allocations") > count {
        assert!(start.elapsed() < TIMEOUT, "the memory is still there");
        thread::yield_now();
    }
}

#[test]
fn a_write_that_times_out_comes_before_the_callers_next() {
    let _turn = set_up();
    let mut rig = Rig::new();
    let hasty = Device::open(0, Duration::from_secs(1)).unwrap();
    let (memory, spare) = (rig.holding(b"old!"), rig.holding(b"spare"));
    let allocations = get(c"allocations");
    set(c"stalled", 1);
    // SAFETY: the memory is live, and so is the default stream.
    let written = unsafe { hasty.write(memory.address(), b"late", ptr::null_mut()) };
    assert!(matches!(written, Err(Error::Timeout { .. })), "{written:?}");
    // SAFETY: as above.
    as_framework(0, || unsafe { sys::cuMemsetD8Async(memory.address(), 7, 4, ptr::null_mut()) })
        .result()
        .unwrap();
    // Freeing memory makes the stand-in run all the work that it can.
    drop(spare);
    set(c"stalled", 0);
    // The pinned memory that the write went through is freed too.
    wait_for_allocations(allocations - 2);
    assert_eq!(rig.read(memory.address(), 4), [7; 4]);
}

#[test]
fn work_that_times_out_keeps_its_memory_until_it_ends() {
    let _turn = set_up();
    let mut rig = Rig::new();
    let hasty = Device::open(0, Duration::from_secs(1)).unwrap();
    let memory = rig.holding(b"data");
    let allocations = get(c"allocations");
    set(c"stalled", 1);
    // SAFETY: the memory is live, and so is the default stream.
    let read = unsafe { hasty.read(memory.address(), &mut [0; 4], ptr::null_mut()) };
    assert!(matches!(read, Err(Error::Timeout { .. })), "{read:?}");
    drop(memory);
    assert_eq!(get(c"allocations"), allocations);
    // New memory is zeroed by queued work.
    assert!(matches!(hasty.alloc(1), Err(Error::Timeout { .. })));
    assert_eq!(get(c"allocations"), allocations + 1);
    set(c"stalled", 0);
    wait_for_allocations(allocations - 2);
}

#[test]
fn a_kernels_fault_fails_every_later_call() {
    let _turn = set_up();
    let mut rig = Rig::new();
    let sum = Reduction::new(Dtype::F32, Op::Sum, 2, false).unwrap();
    // SAFETY: the stand-in checks every access, and makes none to an address that it does not know.
    let ticket = unsafe { rig.queue.reduce(&sum, (64, Plain), (128, Plain), None, 4).unwrap() };
    let error = rig.queue.wait(ticket).unwrap_err().to_string();
    assert!(error.contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{error}");
    expect_misuse();
    assert!(matches!(rig.device.alloc(1), Err(Error::Driver { code: 700, .. })));
    // A status that `cudarc` has never heard of.
    set(c"fault", 54_321);
    assert!(matches!(rig.queue.poll(ticket), Err(Error::Driver { code: 54_321, .. })));
    set(c"fault", 0);
}
