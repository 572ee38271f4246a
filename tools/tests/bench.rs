//! `ringspan bench`, on real ranks over shared memory.

mod common;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use common::{Job, Outcome, RINGSPAN, eventually};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ringspan::{Communicator, Op};
use serde_json::Value;

fn start(line: &str) -> Job {
    Job::start(&Vec::from_iter(line.split(' ')))
}

/// The words of each row of a table that ended well.
fn rows(outcome: &Outcome) -> Vec<Vec<&str>> {
    assert!(outcome.stdout.contains("# Out of bounds values : 0 OK\n"), "{outcome:#?}");
    let rows = outcome.stdout.lines().filter(|line| !line.starts_with('#'));
    rows.map(|row| row.split_whitespace().collect()).collect()
}

fn json(job: &Job) -> Value {
    serde_json::from_slice(&fs::read(job.path("out.json")).unwrap()).unwrap()
}

#[test]
fn every_collective_is_right_in_both_kinds_of_memory() {
    let with_in_place = ["all_reduce", "reduce_scatter", "allgather", "broadcast"];
    let without = ["reduce", "gather", "scatter", "alltoall", "sendrecv", "barrier"];
    for collective in with_in_place.into_iter().chain(without) {
        for memory in ["slice", "buffer"] {
            let options = "--ranks 3 --transport shm --sizes 8,5000,1.1M -n 2 -r 2";
            let line = format!("bench {collective} --memory {memory} {options}");
            let outcome = start(&line).finish().expect(0, "");
            let rows = rows(&outcome);
            assert_eq!(rows.len(), if collective == "barrier" { 1 } else { 3 }, "{outcome:#?}");
            let in_place = if with_in_place.contains(&collective) { "0" } else { "N/A" };
            for row in rows {
                assert_eq!((row.len(), row[8], row[12]), (14, "0", in_place), "{outcome:#?}");
            }
        }
    }
}

#[test]
fn every_type_and_operator_is_right() {
    for line in ["allreduce --ranks 3", "reduce_scatter --ranks 5 --reproducible"] {
        let line = format!("bench {line} -d all -o all --sizes 24,40K -n 1 -w 0");
        assert_eq!(rows(&start(&line).finish().expect(0, "")).len(), 2 * (8 * 7 + 4 * 5));
    }
}

#[test]
fn the_json_file_agrees_with_the_table() {
    let mut job =
        start("bench allgather --ranks 2 --transport shm -b 8 -e 2K -f 16 -g 1 -J out.json");
    let (outcome, document) = (job.finish().expect(0, ""), json(&job));
    assert_eq!(document["version"], 1);
    assert_eq!(document["config"]["transport"], "shm");
    assert_eq!(document["hosts"].as_array().unwrap().len(), 2);
    assert!(document["args"].as_array().unwrap().iter().all(Value::is_string));
    let kernel = document["config"]["kernel"].as_str().unwrap();
    assert!(outcome.stdout.contains(&format!("transport shm, device none, CPU kernel {kernel}")));

    let (rows, results) = (rows(&outcome), document["results"].as_array().unwrap());
    assert_eq!(Vec::from_iter(results.iter().map(|result| &result["size"])), [8, 128, 2048]);
    for (row, result) in rows.iter().zip(results) {
        let time = result["out_of_place"]["time"].as_f64().unwrap();
        assert!(time > 0.0 && (row[5].parse::<f64>().unwrap() - time).abs() < 0.06);
        assert_eq!(row[1], result["count"].to_string());
        assert!(row[13].starts_with(result["out_of_place"]["algorithm"].as_str().unwrap()));
    }
}

#[test]
fn the_trace_has_every_ranks_chunks_inside_its_calls() {
    let mut job = start("bench allgather --ranks 3 --sizes 24,3M -n 1 --trace out.json");
    job.finish().expect(0, "");
    let document = json(&job);
    for pid in 1..=3 {
        let events = document["traceEvents"].as_array().unwrap().iter();
        let events: Vec<_> = events.filter(|it| it["pid"] == pid && it["ph"] == "X").collect();
        let named = |name: &'static str| events.iter().filter(move |it| it["name"] == name);
        let bytes = |name| named(name).map(|it| it["args"]["bytes"].as_u64().unwrap()).sum::<u64>();
        assert_eq!([bytes("send"), bytes("receive")], [(2 << 20) + 16; 2]);
        let span = |it: &Value| {
            let start = it["ts"].as_f64().unwrap();
            start - 0.01..start + it["dur"].as_f64().unwrap() + 0.01
        };
        let calls = ["allgather of 24 bytes", "allgather of 3145728 bytes"]
            .map(|it| span(named(it).next().unwrap()));
        assert!(calls[0].end <= calls[1].start + 0.02);
        assert!(
            named("receive")
                .all(|it| calls.iter().any(|call| call.contains(&(span(it).end - 0.01))))
        );
    }
    start("bench barrier --ranks 2 --trace missing/out.json").finish().expect(1, "cannot create");
}

#[test]
fn gpu_memory_is_right_on_the_stand_in_and_needs_a_gpu() {
    let driver = concat!(env!("CARGO_TARGET_TMPDIR"), "/cuda");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../xtask/rig/build-cuda");
    assert!(std::process::Command::new(script).arg(driver).status().unwrap().success());
    let run = |collective, gpus| {
        let options = "--memory cuda --ranks 3 --sizes 24,100K -n 1 -w 0".split(' ');
        let args = Vec::from_iter(["bench", collective].into_iter().chain(options));
        let variables = [("LD_LIBRARY_PATH", driver), ("STANDIN_CUDA_devices", gpus)];
        Job::start_with(RINGSPAN, &args, |command| _ = command.envs(variables)).finish()
    };
    for collective in ["allreduce", "reduce_scatter", "allgather", "broadcast", "alltoall"] {
        let outcome = run(collective, "2").expect(0, "");
        assert_eq!(rows(&outcome).len(), 2);
        assert!(outcome.stdout.contains("neighbours through CUDA IPC"), "{outcome:#?}");
    }
    run("allreduce", "0").expect(1, "CUDA is not available");
}

#[test]
fn the_fresh_method_is_checked_and_out_of_place() {
    let mut job = start("bench allreduce --ranks 2 --method fresh --sizes 4K -n 3 -J out.json");
    let (outcome, document) = (job.finish().expect(0, ""), json(&job));
    assert_eq!(rows(&outcome)[0][8..13], ["0", "N/A", "N/A", "N/A", "N/A"]);
    assert_eq!(document["config"]["average"], "max");
    assert_eq!(document["results"][0]["out_of_place"]["iterations"], 3);
}

#[test]
fn it_is_one_rank_of_a_launched_job_but_not_alone() {
    let bench = [RINGSPAN, "bench", "allreduce", "--sizes", "8", "-n", "1"];
    let launch = |ranks| Job::start(&[&["run", "--ranks", ranks, "--"], &bench[..]].concat());
    assert_eq!(rows(&launch("2").finish().expect(0, "")).len(), 1);
    launch("1").finish().expect(2, "pass --ranks N");
    Job::start(&bench[1..]).finish().expect(2, "pass --ranks N");
    assert_eq!(rows(&start("bench allreduce --ranks 1 --sizes 8").finish().expect(0, "")).len(), 1);
}

/// Makes the calls of one row of `bench reduce -w 0 -n 1`, but contributes zeroes.
fn contribute_nothing() -> Result<(), ringspan::Error> {
    let mut comm = Communicator::from_env()?;
    comm.all_gather(&[0u8], &mut [0; 2])?;
    comm.barrier()?;
    comm.barrier()?;
    comm.reduce(&[0f32; 16], &mut [0f32; 0], Op::Sum, 0)?;
    comm.all_gather(&[0f64], &mut [0.0; 2])?;
    comm.reduce(&[0f32; 16], &mut [0f32; 0], Op::Sum, 0)?;
    comm.all_gather(&[0u64], &mut [0; 2])?;
    comm.barrier()
}

#[test]
fn wrong_values_fail_the_run() {
    // Rank 1 is this test again, in a process of its own.
    if std::env::var_os("RINGSPAN_RANK").is_some() {
        return contribute_nothing().unwrap();
    }
    let script = r#"[ $RINGSPAN_RANK = 0 ] || exec "$1" --exact wrong_values_fail_the_run >&2
        exec "$0" bench reduce --sizes 64 -w 0 -n 1 -J out.json"#;
    let test = std::env::current_exe().unwrap();
    let ranks = ["sh", "-c", script, RINGSPAN, test.to_str().unwrap()];
    let mut job = Job::start(&[&["run", "--ranks", "2", "--"], &ranks[..]].concat());
    let outcome = job.finish().expect(1, "16 values were wrong");
    assert!(outcome.stdout.contains("# Out of bounds values : 16 FAILED"), "{outcome:#?}");
    assert_eq!(json(&job)["out_of_bounds"]["okay"], false);
}

#[test]
fn a_lost_rank_ends_the_job() {
    let mut job = start("bench allreduce --ranks 2 --sizes 8 -n 4000000000");
    let pid = eventually("the header", || {
        let table = fs::read_to_string(job.path("stdout")).unwrap();
        table.split_once("Rank   1 Pid")?.1.split_whitespace().next()?.parse().ok()
    });
    kill(Pid::from_raw(pid), Signal::SIGKILL).unwrap();
    let outcome = job.finish();
    assert!(!outcome.status.success() && outcome.stderr.contains("rank 1"), "{outcome:#?}");
    assert!(!outcome.stdout.contains("OK"), "{outcome:#?}");
}

#[test]
fn a_closed_stdout_ends_the_sweep_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    // The whole sweep would take an hour.
    let args = ["bench", "allreduce", "--ranks", "2", "-b", "8", "-e", "390K", "-i", "4"];
    let mut job = Job::start_with(RINGSPAN, &args, |command| _ = command.stdout(writer));
    let first_line = std::thread::spawn(|| BufReader::new(reader).lines().next());
    assert_eq!(job.finish().expect(0, "").stderr, "");
    assert!(first_line.join().unwrap().unwrap().unwrap().starts_with("# ringspan"));
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let line = "bench barrier --ranks 2 -n 1";
    start(&format!("{line} -J missing/out.json")).finish().expect(1, "cannot create");
    start(&format!("{line} -J /dev/full")).finish().expect(1, "cannot write \"/dev/full\"");
    let full = File::create("/dev/full").unwrap();
    Job::start_with(RINGSPAN, &Vec::from_iter(line.split(' ')), |command| _ = command.stdout(full))
        .finish()
        .expect(1, "cannot write the table");
}

#[test]
fn bad_arguments_are_reported_once() {
    for (args, message) in [
        ("allreduces", "possible values"),
        ("allreduce -e 1000T", "MiB of memory"),
        ("allreduce -n 0", "invalid value '0'"),
        ("allreduce -T 0", "no time"),
        ("allreduce -g 8", "invalid value '8'"),
        ("allreduce --transport pigeon", "invalid value 'pigeon'"),
        ("allreduce --algorithm guess", "invalid value 'guess'"),
        ("gather -r 4", "ranks 0 to 3"),
    ] {
        let outcome = start(&format!("bench {args} --ranks 4")).finish().expect(2, message);
        assert_eq!(outcome.stderr.matches(message).count(), 1, "{outcome:#?}");
    }
}
