//! What the launcher tests start: it joins its job twice, splits it, and checks every sum.
//!
//! ```text
//! launched SIZE TAG [before|after]
//! ```
//!
//! A rank of a job with another `TAG` would spoil the sums. The last word says when to start a preloaded
//! MPI library. If `GATE` names a folder, two jobs are made to start at once.

use std::ffi::{CStr, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::time::Duration;

use libloading::os::unix::Library;
use ringspan::{Communicator, Config, Op};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args = Vec::from_iter(std::env::args().skip(1));
    let [size, tag, mpi @ ..] = &args[..] else { return Err("give a size and a tag".into()) };
    let (size, tag): (usize, usize) = (size.parse()?, tag.parse()?);
    let start_mpi = |now: &str| match mpi {
        [when] if when == now => call_mpi(c"MPI_Init"),
        _ => {}
    };
    if let Some(gate) = std::env::var_os("GATE") {
        wait_for_the_other_job(Path::new(&gate), tag, Config::from_env()?.rank)?;
    }

    start_mpi("before");
    let mut first = Communicator::from_env()?;
    let mut second = Communicator::from_env()?;
    start_mpi("after");
    let mut reversed = first.split(Some(0), size - first.rank())?.ok_or("no group")?;
    for comm in [&mut first, &mut second, &mut reversed] {
        assert_eq!(comm.size(), size);
        let mut data = Vec::from_iter((0..10_000).map(|at| (tag * at + comm.rank()) as u64));
        comm.all_reduce_in_place(&mut data, Op::Sum)?;
        let sum = |at| (size * tag * at + size * (size - 1) / 2) as u64;
        assert!(data.into_iter().eq((0..10_000).map(sum)), "wrong sums");
    }
    if !mpi.is_empty() {
        call_mpi(c"MPI_Finalize");
    }
    if first.rank() == 0 {
        println!("{size} ranks are right over {}", first.summary().transport);
    }
    Ok(())
}

/// Holds the other ranks back until rank 0 of both jobs is waiting for them.
fn wait_for_the_other_job(gate: &Path, tag: usize, rank: usize) -> std::io::Result<()> {
    if rank == 0 {
        return std::fs::write(gate.join(tag.to_string()), "");
    }
    for _ in 0..600 {
        let is_open = gate.read_dir()?.count() == 2;
        std::thread::sleep(Duration::from_millis(100));
        if is_open {
            return Ok(());
        }
    }
    Err(std::io::Error::other("the other job never came"))
}

/// Calls `MPI_Init` or `MPI_Finalize`, of the library that has been preloaded.
fn call_mpi(name: &CStr) {
    type Function = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
    // SAFETY: one function takes two pointers that may be null, and the other takes none, and so
    // never looks at the registers that hold them.
    let status = unsafe {
        let function = Library::this().get::<Function>(name.to_bytes_with_nul());
        function.expect("LD_PRELOAD must name an MPI library")(null_mut(), null_mut())
    };
    assert_eq!(status, 0, "{name:?}");
}
