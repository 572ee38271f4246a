//! Times the sum kernels beside a device-to-device copy, on GPU 0, and checks their results.
//!
//! The one argument is the size of an array in MiB, 1024 by default.

use std::time::{Duration, Instant};

use ringspan_gdr::{Device, Dtype, Form::Plain, Op, Queue, Reduction, Result, Ticket};

const ROUNDS: usize = 7;
const LAUNCHES: u32 = 10;

/// The seconds that one of several launches in a row takes.
fn time(queue: &mut Queue, launch: &dyn Fn(&mut Queue) -> Result<Ticket>) -> Result<f64> {
    let start = Instant::now();
    let last = (1..LAUNCHES).try_fold(launch(queue)?, |_, _| launch(queue))?;
    queue.wait(last)?;
    Ok(start.elapsed().as_secs_f64() / f64::from(LAUNCHES))
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let mebibytes: u16 = std::env::args().nth(1).map_or(Ok(1024), |text| text.parse())?;
    let (bytes, length) = (u64::from(mebibytes) << 20, usize::from(mebibytes) << 20);
    let device = Device::open(0, Duration::from_secs(60))?;
    let (arrays, mut queue) =
        ([device.alloc(bytes)?, device.alloc(bytes)?, device.alloc(bytes)?], device.queue()?);
    let [into, from, with] = arrays.each_ref().map(|array| array.address());
    println!("# {device:?}, {mebibytes} MiB an array; GB/s count the bytes read and written");
    println!(
        "{:>6} {:>10} {:>10} {:>10} {:>6}",
        "type", "sum (us)", "sum GB/s", "copy GB/s", "ratio"
    );
    // One, two and three in each type.
    let cases: [(Dtype, [&[u8]; 3]); 2] = [
        (Dtype::F32, [&1f32.to_le_bytes(), &2f32.to_le_bytes(), &3f32.to_le_bytes()]),
        (Dtype::Bf16, [&[0x80, 0x3f], &[0x00, 0x40], &[0x40, 0x40]]),
    ];
    for (dtype, values) in cases {
        let sum = Reduction::new(dtype, Op::Sum, 2, false).ok_or("floats have sums")?;
        let filled = |nth: usize| values[nth].repeat(length / values[nth].len());
        let (elems, stream, mut result) =
            (bytes / sum.bytes(Plain), std::ptr::null_mut(), vec![0; length]);
        let (mut copies, mut sums) = (Vec::new(), Vec::new());
        // SAFETY: the three arrays have `bytes` each, and outlive every wait.
        unsafe {
            device.write(from, &filled(0), stream)?;
            device.write(with, &filled(1), stream)?;
            for _ in 0..ROUNDS {
                copies.push(time(&mut queue, &|queue| queue.copy(into, from, bytes))?);
                sums.push(time(&mut queue, &|queue| {
                    queue.reduce(&sum, (into, Plain), (from, Plain), Some((with, Plain)), elems)
                })?);
            }
            device.read(into, &mut result, stream)?;
        }
        if result != filled(2) {
            return Err(format!("the {dtype:?} sum is wrong").into());
        }
        let [copy, sum] = [copies, sums].map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        });
        let (sum_rate, copy_rate) = (3e-9 * bytes as f64 / sum, 2e-9 * bytes as f64 / copy);
        let (name, ratio) = (format!("{dtype:?}"), sum_rate / copy_rate);
        println!("{name:>6} {:>10.1} {sum_rate:>10.1} {copy_rate:>10.1} {ratio:>6.2}", sum * 1e6);
    }
    Ok(())
}
