//! Measures on GPU 0 the costs that the simulator's `gpu` machine assumes.
//!
//! The one argument is the size of an array in MiB, 256 by default.

use std::time::{Duration, Instant};

use ringspan_gdr::{Device, Dtype, Form::Plain, Move, Op, Queue, Reduction, Result, Ticket};

const ROUNDS: usize = 31;
/// Few enough that none waits for room in the queue.
const BATCH: u32 = 16;
const TIMEOUT: Duration = Duration::from_secs(60);

type Launch<'a> = &'a dyn Fn(&mut Queue) -> Result<Ticket>;

/// The median microseconds that some launches in a row take to be queued, and to be seen to end.
fn time(queue: &mut Queue, launches: u32, launch: Launch<'_>) -> Result<[f64; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        let start = Instant::now();
        let last = (1..launches).try_fold(launch(queue)?, |_, _| launch(queue))?;
        times[0].push(start.elapsed());
        while !queue.poll(last)? && start.elapsed() < TIMEOUT {}
        queue.wait(last)?;
        times[1].push(start.elapsed());
    }
    Ok(times.map(|mut times| times.select_nth_unstable(ROUNDS / 2).1.as_secs_f64() * 1e6))
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let mebibytes: u16 = std::env::args().nth(1).map_or(Ok(256), |text| text.parse())?;
    let bytes = u64::from(mebibytes) << 20;
    let device = Device::open(0, TIMEOUT)?;
    let (arrays, pinned) =
        ([device.alloc(bytes)?, device.alloc(bytes)?], device.alloc_pinned(bytes)?);
    let ([to, from], queue) = (arrays.each_ref().map(|it| it.address()), &mut device.queue()?);
    let sum = Reduction::new(Dtype::F32, Op::Sum, 2, false).ok_or("floats have sums")?;
    // SAFETY: every address below starts an array of `bytes`, which outlives the waits.
    let copy = |queue: &mut Queue, to, from| unsafe { queue.copy_all(&[Move { to, from, bytes }]) };
    // SAFETY: as above.
    let transfer = |queue: &mut Queue, to, from| unsafe { queue.copy(to, from, bytes) };
    // SAFETY: as above.
    let reduce = |queue: &mut Queue, elems| unsafe {
        queue.reduce_all(&sum, (to, Plain), &[to, from], elems)
    };

    println!("# {device:?}");
    let [queued, alone] = time(queue, 1, &|queue| reduce(queue, 1))?;
    let [_, batch] = time(queue, BATCH, &|queue| reduce(queue, 1))?;
    println!("{queued:10.1} us of the CPU for a launch");
    println!("{:10.1} us for each further one in a row", (batch - alone) / f64::from(BATCH - 1));
    println!("{:10.1} us more until the host sees that it has ended", alone - queued);

    let mut rate = |what: &str, launch: Launch<'_>| {
        time(queue, 1, launch)
            .map(|[_, us]| println!("{:10.1} GB/s {what}", bytes as f64 / us / 1e3))
    };
    rate("copied", &|queue| copy(queue, to, from))?;
    rate("reduced from two operands", &|queue| reduce(queue, bytes / 4))?;
    rate("to the host", &|queue| transfer(queue, pinned.address(), from))?;
    rate("from the host", &|queue| transfer(queue, to, pinned.address()))?;
    if Device::count()? < 2 {
        println!("skipped: the link to a neighbour, as there is one GPU");
        return Ok(());
    }
    let neighbour = Device::open(1, TIMEOUT)?;
    let theirs = neighbour.alloc(bytes)?;
    let mapping = device.map(&neighbour.share(theirs.address(), bytes)?)?;
    Ok(rate("read from a neighbour", &|queue| copy(queue, to, mapping.address()))?)
}
