//! Sums an array that stays on each rank's GPU.
//!
//! ```sh
//! cargo build --release --features cuda --example gpu
//! cargo run --release -- run --ranks 2 -- target/release/examples/gpu
//! ```

use ringspan::{Communicator, Config, Op};

fn main() -> ringspan::Result<()> {
    let config = Config::from_env()?;
    let gpu = config.gpu.unwrap_or(0);
    let mut comm = Communicator::new(config)?;

    let mut host = vec![comm.rank() as f32; 1 << 20];
    let mut data = comm.alloc_device::<f32>(gpu, host.len())?;
    data.as_mut_slice().copy_from_host(&host)?;
    // A program's own kernels would work at `data.address()`, on the default stream.
    comm.all_reduce_in_place(&mut data, Op::Sum)?;
    data.as_slice().copy_to_host(&mut host)?;

    let way = comm.summary().gpu.unwrap_or_default();
    println!("rank {}: the ranks add up to {}, on {way}", comm.rank(), host[0]);
    Ok(())
}
