//! Measures how an allreduce's time and memory grow from 100 MiB to 1 GiB, and how much of a core a
//! rank uses while it waits for a late peer. It needs 5 GB, and fails if a target is missed.
//!
//! ```sh
//! cargo xtask bench scaling
//! ```

use std::process::ExitCode;
use std::time::{Duration, Instant};

use ringspan::{Communicator, Op};
use ringspan_tests::{Rig, report};

const LENGTHS: [usize; 2] = [100 << 18, 1 << 28];
const ROUNDS: usize = 9;
const LATENESS: Duration = Duration::from_secs(3);

fn resident_kibibytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = status.lines().find(|line| line.starts_with("Rss:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// Of all threads of this process.
fn cpu_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The growth of the time as a factor and of the memory in KiB, and the share of a core.
fn measure(comm: &mut Communicator) -> [f64; 3] {
    let (input, mut output) = (vec![1.5f32; LENGTHS[1]], vec![1.0; LENGTHS[1]]);
    let mut time = |len: usize| {
        output[..len].iter_mut().step_by(1024).for_each(|sum| *sum = 0.0);
        comm.barrier().unwrap();
        let start = Instant::now();
        comm.all_reduce(&input[..len], &mut output[..len], Op::Sum).unwrap();
        let seconds = start.elapsed().as_secs_f64();
        assert!(output[..len].iter().all(|sum| *sum == 3.0));
        seconds
    };
    // The shorter call runs until every slot, and the code that sleeps, has been used.
    (0..ROUNDS).for_each(|_| _ = time(LENGTHS[0]));
    let before = resident_kibibytes();
    let mut growths = [(); ROUNDS].map(|()| time(LENGTHS[1]) / time(LENGTHS[0]));
    let memory = resident_kibibytes() - before;
    growths.sort_by(f64::total_cmp);

    let (start, used) = (Instant::now(), cpu_seconds());
    if comm.rank() == 1 {
        std::thread::sleep(LATENESS);
    }
    comm.barrier().unwrap();
    [growths[ROUNDS / 2], memory, (cpu_seconds() - used) / start.elapsed().as_secs_f64()]
}

fn main() -> ExitCode {
    let mut holds = true;
    for rig in [Rig::Shm, Rig::Tcp] {
        let reports = rig.job(2).launch(|start| {
            let mut comm = start.connect().unwrap();
            let figures = measure(&mut comm);
            figures.iter().filter(|_| comm.rank() == 0).for_each(report);
        });
        let figures = Vec::from_iter(reports.iter().flatten().map(|it| it.parse::<f64>().unwrap()));
        if let [time, memory, share] = figures[..] {
            let percent = 100.0 * share;
            println!(
                "{rig:?}: time x {time:.2}, memory {memory:+} KiB; waiting takes {percent:.2}% of a core"
            );
            holds &= time <= 11.0 && memory <= 0.0 && share < 0.02;
        }
    }
    ExitCode::from(u8::from(!holds))
}
