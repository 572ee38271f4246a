//! A loop that loses a rank, shrinks, and still finishes with the right answer.
//!
//! ```text
//! cargo build --example survive
//! ringspan run --ranks 4 --keep-going -- target/debug/examples/survive
//! ```

use ringspan::{Communicator, Error, Op};

const STEPS: u64 = 100;
const ITEMS: u64 = 10_000;

fn main() -> ringspan::Result<()> {
    let mut comm = Communicator::from_env()?;
    let is_doomed = comm.rank() == 1;
    // The sum of each step so far, and how many of them earlier groups have done.
    let (mut sums, mut inherited) = (Vec::new(), 0);

    // The last call is a barrier, so that no rank leaves while another may still need it.
    loop {
        let step = sums.len() as u64;
        if is_doomed && step == STEPS / 2 {
            std::process::exit(1);
        }
        let outcome = if step < STEPS {
            let share = (comm.rank() as u64..ITEMS).step_by(comm.size());
            let mut sum = [share.map(|item| item * step).sum::<u64>()];
            comm.all_reduce_in_place(&mut sum, Op::Sum).map(|()| sums.push(sum[0]))
        } else {
            comm.barrier()
        };
        match outcome {
            Ok(()) if step == STEPS => break,
            Ok(()) => {}
            Err(error @ (Error::Lost { .. } | Error::Timeout { .. } | Error::Link { .. })) => {
                eprintln!("{error}");
                comm = comm.shrink()?;
                // Some survivors may be a step ahead. All go back to the last that all have done.
                inherited += comm.lineage().map_or(0, |lineage| lineage.last_call);
                sums.truncate(usize::try_from(inherited).unwrap_or(usize::MAX));
            }
            Err(error) => return Err(error),
        }
    }

    let total: u64 = sums.iter().sum();
    assert_eq!(total, ITEMS * (ITEMS - 1) / 2 * STEPS * (STEPS - 1) / 2);
    println!("rank {} of {}: total {total}", comm.rank(), comm.size());
    Ok(())
}
