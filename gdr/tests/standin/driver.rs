//! Builds and loads the stand-in, and reaches its hooks.

use std::ffi::{CStr, c_char, c_int};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::thread;

use cudarc::driver::sys::culib;
use libloading::os::unix::{Library, RTLD_NOW};

use crate::common::{as_framework, seed};

/// Has the stand-in to itself, and ends by checking that it was not misused.
pub(crate) struct Turn {
    _guard: MutexGuard<'static, ()>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        assert!(thread::panicking() || get(c"misuses") == 0, "the driver refused a call");
    }
}

/// Once a library is loaded, a search for its soname finds it.
pub(crate) fn load(path: &str) {
    // SAFETY: the library is one that the tests have built.
    unsafe { Library::open(Some(path), RTLD_NOW | libc::RTLD_NODELETE) }.unwrap();
}

pub(crate) fn set_up() -> Turn {
    static TURN: Mutex<()> = Mutex::new(());
    static LOAD: Once = Once::new();
    let guard = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    LOAD.call_once(|| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../xtask/rig/build-cuda");
        let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/cuda");
        assert!(Command::new(script).arg(folder).status().unwrap().success());
        load(&format!("{folder}/libcuda.so"));
    });
    hook::<extern "C" fn()>("standin_reset")();
    set(c"seed", seed().cast_signed());
    Turn { _guard: guard }
}

fn hook<F: Copy>(name: &str) -> F {
    // SAFETY: the callers in this file give each hook its type.
    unsafe { *culib().get::<F>(name).unwrap() }
}

pub(crate) fn set(name: &CStr, value: i64) {
    hook::<extern "C" fn(*const c_char, i64)>("standin_set")(name.as_ptr(), value);
}

pub(crate) fn get(name: &CStr) -> i64 {
    hook::<extern "C" fn(*const c_char) -> i64>("standin_get")(name.as_ptr())
}

/// Checks that the driver has just refused one call.
pub(crate) fn expect_misuse() {
    assert_eq!(get(c"misuses"), 1);
    set(c"misuses", 0);
}

pub(crate) enum Kind {
    Ordinary,
    Pool,
    Managed,
    Virtual,
}

/// Memory from another allocator.
pub(crate) fn foreign(bytes: usize, kind: Kind) -> u64 {
    let alloc = hook::<extern "C" fn(*mut u64, usize, c_int) -> c_int>("standin_alloc");
    let mut address = 0;
    assert_eq!(as_framework(0, || alloc(&mut address, bytes, kind as c_int)), 0);
    address
}

/// Writes at an offset of a dma-buf, or at an address if `fd` is -1. False if it is refused.
pub(crate) fn nic_write(fd: c_int, at: u64, bytes: &[u8]) -> bool {
    let write = hook::<extern "C" fn(c_int, u64, *const u8, usize) -> c_int>("standin_nic_write");
    write(fd, at, bytes.as_ptr(), bytes.len()) == 0
}

pub(crate) fn nic_read(fd: c_int, at: u64, length: usize) -> Vec<u8> {
    let read = hook::<extern "C" fn(c_int, u64, *mut u8, usize) -> c_int>("standin_nic_read");
    let mut bytes = vec![0; length];
    assert_eq!(read(fd, at, bytes.as_mut_ptr(), length), 0);
    bytes
}
