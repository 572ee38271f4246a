//! Measures how long a failure takes to reach the last rank, and checks every rank's error.
//! `cargo xtask bench failures` runs it.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use ringspan::{Communicator, Error, Op};
use ringspan_tests::{DISAGREEMENTS, Job, Rig, Start, partition, report, signal_self};

const USAGE: &str =
    "usage: failure_times [--ranks N,N] [--rounds N] [shm] [tcp] [verbs] [partition]";
/// The library's default.
const DEADLINE: Duration = Duration::from_secs(600);
/// A stopped rank is waited for, so that case needs a short one.
const SHORT_DEADLINE: Duration = Duration::from_secs(3);
/// Elements in the allreduce that a rank is lost in.
const LEN: usize = 1 << 20;

/// The host's monotonic clock, which all ranks share.
fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    Duration::new(time.tv_sec.try_into().unwrap(), time.tv_nsec.try_into().unwrap())
}

fn connect(mut start: Start<'_>) -> Communicator {
    start.config.timeout = DEADLINE;
    start.connect().unwrap()
}

fn report_time(what: &str, moment: Duration) {
    report(format_args!("{what}\t{}", moment.as_secs_f64()));
}

/// The longest time from the moment that one rank reported as `from` to those reported as `to`.
fn span(reports: &[String], from: &str, to: &str) -> f64 {
    let last = |name: &str| {
        let times = reports.iter().filter_map(|line| line.strip_prefix(name)?.strip_prefix('\t'));
        times.map(|time| time.parse().unwrap()).reduce(f64::max).expect("some rank reported it")
    };
    last(to) - last(from)
}

/// For each kind of disagreement, the time from the first rank's call to the last one's error. The
/// `first` call of a communicator also makes its connections; a later one follows one that agreed.
fn disagreements(rig: Rig, size: usize, first: bool) -> Vec<(String, f64)> {
    let odd = size - 1;
    let reports = rig.job(size).launch(|start| {
        let mut parent = connect(start);
        for (index, (difference, call, _)) in DISAGREEMENTS.iter().enumerate() {
            let mut comm = parent.split(Some(0), 0).unwrap().unwrap();
            if !first {
                call(&mut comm, false).unwrap();
            }
            parent.barrier().unwrap();
            let called = now();
            let outcome = call(&mut comm, parent.rank() == odd);
            let (failed, mut earliest) = (now(), [called.as_secs_f64()]);
            let Err(error @ Error::Disagreement { what, sides, .. }) = &outcome else {
                panic!("case {index} gave {outcome:?}");
            };
            assert!(what == difference && sides.iter().any(|it| it.0.rank == odd), "{error}");
            parent.all_reduce_in_place(&mut earliest, Op::Min).unwrap();
            report_time(&format!("called {index}"), Duration::from_secs_f64(earliest[0]));
            report_time(&format!("failed {index}"), failed);
        }
    });
    let Some(reports) = reports else { return Vec::new() };
    let time = |index| span(&reports, &format!("called {index}"), &format!("failed {index}"));
    let (cases, turn) = (DISAGREEMENTS.iter().enumerate(), if first { "first" } else { "later" });
    cases
        .map(|(index, (what, ..))| (format!("{turn} call differs in {what}"), time(index)))
        .collect()
}

/// The time from a fault, which one rank causes amid a series of allreduces, to the last error.
fn interruption(
    job: &Job,
    (culprit, fault): (usize, fn()),
    deadline: Duration,
    is_right: impl Fn(usize, &Error) -> bool,
) -> Option<f64> {
    let reports = job.launch(|start| {
        let mut comm = connect(start);
        let mut data = vec![0u32; LEN];
        (0..2).for_each(|_| comm.all_reduce_in_place(&mut data, Op::Sum).unwrap());
        comm.set_timeout(deadline);
        comm.barrier().unwrap();
        if comm.rank() == culprit {
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(50));
                report_time("fault", now());
                fault();
            });
        }
        let error = loop {
            if let Err(error) = comm.all_reduce_in_place(&mut data, Op::Sum) {
                break error;
            }
        };
        report_time("failed", now());
        assert!(is_right(comm.rank(), &error), "{error}");
    });
    Some(span(&reports?, "fault", "failed"))
}

/// Each case with its time in seconds. A rank that skips these jobs gets none.
fn on_one_host(rig: Rig, size: usize) -> Vec<(String, f64)> {
    let mut times = [true, false].map(|first| disagreements(rig, size, first)).concat();
    for victim in [0, size / 2] {
        let job = rig.job(size).victim(victim);
        let time = interruption(
            &job,
            (victim, || signal_self(libc::SIGKILL)),
            DEADLINE,
            |_, it| matches!(it, Error::Lost { rank, .. } if rank.rank == victim),
        );
        times.extend(time.map(|time| ("killed rank".to_owned(), time)));
        let stop = || signal_self(libc::SIGSTOP);
        let time = interruption(
            &job,
            (victim, stop),
            SHORT_DEADLINE,
            |_, it| matches!(it, Error::Timeout { rank, .. } if rank.rank == victim),
        );
        let late = time.map(|time| time - SHORT_DEADLINE.as_secs_f64());
        times.extend(late.map(|time| ("stopped rank, past the deadline".to_owned(), time)));
    }
    times
}

/// Four nodes, of which two lose the other two.
fn across_a_partition(size: usize) -> Vec<(String, f64)> {
    let nodes: Vec<_> = (0..size).map(|rank| rank * 4 / size).collect();
    let job = Job::placed(&nodes);
    let time = interruption(
        &job,
        (0, || partition(&[0, 1])),
        DEADLINE,
        |own, it| matches!(it, Error::Lost { rank, .. } if (nodes[rank.rank] < 2) != (nodes[own] < 2)),
    );
    time.map(|time| ("partition".to_owned(), time)).into_iter().collect()
}

fn parse() -> Option<(Vec<Rig>, Vec<usize>, usize)> {
    let (mut rigs, mut sizes, mut rounds) = (Vec::new(), vec![4, 64], 1);
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        let size = |text: &str| text.parse().ok().filter(|size| *size >= 4);
        match &*argument {
            "--ranks" => sizes = arguments.next()?.split(',').map(size).collect::<Option<_>>()?,
            "--rounds" => rounds = arguments.next()?.parse().ok().filter(|rounds| *rounds > 0)?,
            "shm" => rigs.push(Rig::Shm),
            "tcp" => rigs.push(Rig::Tcp),
            "verbs" => rigs.push(Rig::Verbs),
            "partition" => rigs.push(Rig::Namespaces),
            _ => return None,
        }
    }
    Some((if rigs.is_empty() { vec![Rig::Shm, Rig::Tcp] } else { rigs }, sizes, rounds))
}

fn main() -> ExitCode {
    let Some((rigs, sizes, rounds)) = parse() else {
        eprintln!("{USAGE}\nA job has at least 4 ranks.");
        return ExitCode::from(2);
    };
    let mut table = vec![format!("{:<8} ranks  {:<32} longest s  target s", "links", "failure")];
    let mut status = ExitCode::SUCCESS;
    for (rig, size) in rigs.iter().flat_map(|rig| sizes.iter().map(|size| (*rig, *size))) {
        let (links, target) = match rig {
            // An outage of up to 30 s must be ridden out, so no error can come sooner.
            Rig::Namespaces => ("shm,tcp".to_owned(), 35.0),
            _ => (format!("{rig:?}").to_lowercase(), 1.0),
        };
        let measure = |_| match rig {
            Rig::Namespaces => across_a_partition(size),
            _ => on_one_host(rig, size),
        };
        let mut longest = BTreeMap::new();
        for (case, time) in (0..rounds).flat_map(measure) {
            longest.entry(case).and_modify(|it: &mut f64| *it = it.max(time)).or_insert(time);
        }
        for (case, time) in longest {
            let mark = if time < target { "" } else { "  MISSED" };
            table.push(format!("{links:<8} {size:>5}  {case:<32} {time:>9.3}  {target:>8}{mark}"));
            if time >= target {
                status = ExitCode::FAILURE;
            }
        }
    }
    println!("{}", table.join("\n"));
    status
}
