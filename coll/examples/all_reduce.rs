//! Sums an array over all ranks: `ringspan run --ranks 4 -- target/debug/examples/all_reduce`.

use ringspan::{Communicator, Op};

fn main() -> ringspan::Result<()> {
    let mut comm = Communicator::from_env()?;
    let mut data = comm.alloc::<f32>(1 << 20)?; // zero-copy; any slice works too
    data.fill(comm.rank() as f32);
    comm.all_reduce_in_place(&mut data, Op::Sum)?;
    println!("rank {} of {}: sum {}", comm.rank(), comm.size(), data[0]);
    Ok(())
}
