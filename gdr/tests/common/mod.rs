//! The cases that run both on the stand-in driver and on a GPU, and what they share.

pub(crate) mod kernels;
pub(crate) mod memory;
pub(crate) mod ordering;
mod reference;

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, io, ptr, thread};

use cudarc::driver::sys;
use fastrand::Rng;
use ringspan_gdr::{Device, DeviceMemory, Queue};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

/// Makes a test of each shared case. The crate's `set_up` returns a guard.
macro_rules! shared_cases {
    ($(#[$attribute:meta])?) => {
        shared_cases! { [$(#[$attribute])?]
            kernels::every_type_operator_and_form_matches_the_reference,
            kernels::every_16_bit_float_matches_the_reference,
            kernels::documented_results_hold,
            kernels::one_kernel_reduces_many_sources_in_the_fixed_tree,
            kernels::one_kernel_copies_many_ranges,
            memory::memory_is_zeroed_aligned_and_out_of_the_hosts_reach,
            memory::a_reused_address_has_a_new_buffer_id,
            memory::bad_arguments_are_errors,
            memory::export_gives_a_route_or_a_reason,
            memory::another_process_works_on_shared_memory,
            memory::a_handle_works_in_its_own_process_until_it_is_freed,
            ordering::work_runs_after_the_callers_stream,
            ordering::more_work_than_the_depth_runs_in_order,
            ordering::the_callers_context_is_restored,
            ordering::a_capture_is_refused_and_left_intact,
        }
    };
    ($attributes:tt $($module:ident::$name:ident,)+) => {
        $(shared_cases! { @one $attributes $module $name })+
    };
    (@one [$($attribute:tt)*] $module:ident $name:ident) => {
        #[test]
        $($attribute)*
        fn $name() {
            let _guard = set_up();
            common::$module::$name(&mut common::Rig::new());
        }
    };
}
pub(crate) use shared_cases;

pub(crate) fn seed() -> u64 {
    env::var("RINGSPAN_TEST_SEED").map_or(1, |text| text.parse().expect("the seed is a number"))
}

/// Device 0, a queue, and a way to move bytes in and out.
pub(crate) struct Rig {
    pub(crate) device: Device,
    pub(crate) queue: Queue,
    pub(crate) rng: Rng,
}

impl Rig {
    pub(crate) fn new() -> Rig {
        println!("RINGSPAN_TEST_SEED={}", seed());
        let device = Device::open(0, TIMEOUT).unwrap_or_else(|error| panic!("{error}"));
        Rig { queue: device.queue().unwrap(), device, rng: Rng::with_seed(seed()) }
    }

    pub(crate) fn random(&mut self, bytes: usize) -> Vec<u8> {
        (0..bytes).map(|_| self.rng.u8(..)).collect()
    }

    pub(crate) fn holding(&mut self, bytes: &[u8]) -> DeviceMemory {
        let memory = self.device.alloc(bytes.len() as u64).unwrap();
        self.write(memory.address(), bytes);
        memory
    }

    pub(crate) fn write(&self, at: u64, bytes: &[u8]) {
        // SAFETY: tests pass live device memory, on which the queue has finished.
        unsafe { self.device.write(at, bytes, ptr::null_mut()).unwrap() };
    }

    pub(crate) fn read(&self, at: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        // SAFETY: as for `write`.
        unsafe { self.device.read(at, &mut bytes, ptr::null_mut()).unwrap() };
        bytes
    }
}

/// Runs `work` as a framework would: through `cudarc`, with a device's primary context current.
pub(crate) fn as_framework<T>(device: i32, work: impl FnOnce() -> T) -> T {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    unsafe {
        sys::cuDevicePrimaryCtxRetain(&mut context, device).result().unwrap();
        sys::cuCtxPushCurrent_v2(context).result().unwrap();
    }
    let result = work();
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuCtxPopCurrent_v2(&mut context).result().unwrap() };
    result
}

/// One end of a socket between a test and a second process that runs the same test.
pub(crate) struct Peer {
    socket: UnixStream,
    child: Option<Child>,
}

impl Peer {
    /// In the second process, the way to the first.
    pub(crate) fn parent() -> Option<Peer> {
        env::var_os("RINGSPAN_TEST_CHILD")?;
        Some(Peer::new(io::stdin().as_fd().try_clone_to_owned().unwrap().into(), None))
    }

    pub(crate) fn spawn(test: &str, variables: &[(&str, &str)]) -> Peer {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = Command::new(env::current_exe().unwrap())
            .args([test, "--exact", "--include-ignored", "--nocapture"])
            .env("RINGSPAN_TEST_CHILD", "1")
            .envs(variables.iter().copied())
            .stdin(OwnedFd::from(theirs))
            .stdout(std::process::Stdio::null())
            .spawn();
        Peer::new(ours, Some(child.unwrap()))
    }

    fn new(socket: UnixStream, child: Option<Child>) -> Peer {
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Peer { socket, child }
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    pub(crate) fn receive<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.socket.read_exact(&mut bytes).expect("the other process answers");
        bytes
    }

    /// Waits for the second process, which must have run the test and passed.
    pub(crate) fn join(mut self) {
        assert_eq!(&self.receive(), b"done");
        let (child, start) = (self.child.as_mut().unwrap(), Instant::now());
        while child.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < TIMEOUT, "the second process does not exit");
            thread::sleep(Duration::from_millis(1));
        }
        assert!(child.wait().unwrap().success());
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        match &mut self.child {
            Some(child) => drop(child.kill().and_then(|()| child.wait())),
            None if thread::panicking() => {}
            None => drop(self.socket.write_all(b"done")),
        }
    }
}
