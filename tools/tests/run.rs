//! `ringspan run`, with shell scripts for ranks.

mod common;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::net::{SocketAddrV4, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};

use common::{Job, RINGSPAN, eventually};
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn};
use nix::unistd::Pid;

/// Starts ranks that run `script`, in which `$R` is the rank and `await F` waits for a file.
fn start(options: &str, script: &str) -> Job {
    start_with(options, script, |_| {})
}

fn start_with(options: &str, script: &str, adjust: impl FnOnce(&mut std::process::Command)) -> Job {
    let script =
        format!("R=$RINGSPAN_RANK; await() {{ until [ -s $1 ]; do sleep 0.02; done; }}\n{script}");
    let mut args = vec!["run"];
    args.extend(options.split(' ').chain(["--", "sh", "-c", &script]));
    Job::start_with(RINGSPAN, &args, |command| {
        // The test runner may have been started with these ignored, as a background job is.
        set_action(command, Signal::SIGINT, SigHandler::SigDfl);
        set_action(command, Signal::SIGHUP, SigHandler::SigDfl);
        adjust(command);
    })
}

fn set_action(command: &mut std::process::Command, which: Signal, action: SigHandler) {
    // SAFETY: `signal` may be called after a fork, and the actions used here run no handler.
    unsafe { command.pre_exec(move || Ok(signal(which, action).map(drop)?)) };
}

/// Whether the process whose id is in the file `name` still runs.
fn is_running(job: &Job, name: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", job.read(name)))
        .is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn the_example_loses_a_rank_and_finishes_with_the_right_answer() {
    // Cargo builds the examples for a test of the whole workspace.
    let example = std::path::Path::new(common::RINGSPAN).with_file_name("examples/survive");
    assert!(example.exists(), "run `cargo build --example survive` first");
    let args = ["run", "--ranks", "4", "--keep-going", "--", example.to_str().unwrap()];
    let outcome = Job::start(&args).finish();
    let mut lines = Vec::from_iter(outcome.stdout.lines());
    lines.sort_unstable();
    assert_eq!(lines, [0, 1, 2].map(|rank| format!("rank {rank} of 3: total 247475250000")));
    assert!(outcome.stderr.contains("is lost") && outcome.status.code() == Some(1), "{outcome:?}");
}

#[test]
fn ranks_share_an_address_and_a_secret_that_are_new_for_each_job() {
    let secret_of_a_job = || {
        let script = "echo $R $RINGSPAN_SIZE $RINGSPAN_ADDR $RINGSPAN_SECRET";
        let unset = |it: &mut std::process::Command| _ = it.env_remove("RINGSPAN_SECRET");
        let lines = start_with("--ranks 3", script, unset).finish().sorted_lines();
        let shared = lines[0].strip_prefix("0 3 127.0.0.1:").unwrap();
        assert_eq!(lines, [0, 1, 2].map(|rank| format!("{rank} 3 127.0.0.1:{shared}")));
        shared.split_once(' ').unwrap().1.to_owned()
    };
    let secret = secret_of_a_job();
    assert_eq!(secret.len(), 64);
    assert_ne!(secret, secret_of_a_job());

    let given = |it: &mut std::process::Command| _ = it.env("RINGSPAN_SECRET", "mine");
    let lines = start_with("--ranks 1", "echo $RINGSPAN_SECRET", given).finish().sorted_lines();
    assert_eq!(lines, ["mine"]);
}

#[test]
fn the_port_is_held_but_rank_0_can_listen_on_it() {
    let job = start("--ranks 1", "echo $RINGSPAN_ADDR >address; sleep 300");
    let address: SocketAddrV4 = job.read("address").parse().unwrap();
    let plain = socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None);
    let plain = plain.unwrap();
    assert_eq!(socket::bind(plain.as_raw_fd(), &SockaddrIn::from(address)), Err(Errno::EADDRINUSE));
    TcpListener::bind(address).unwrap();
}

#[test]
fn starts_256_ranks_with_few_descriptors() {
    let script = r#"ulimit -n 32; exec "$0" run --ranks 256 -- printenv RINGSPAN_RANK"#;
    let lines = Job::start_with("sh", &["-c", script, RINGSPAN], |_| {}).finish().sorted_lines();
    let mut ranks: Vec<usize> = lines.iter().map(|line| line.parse().unwrap()).collect();
    ranks.sort_unstable();
    assert_eq!(ranks, Vec::from_iter(0..256));
}

#[test]
fn arguments_reach_the_ranks_unchanged() {
    let mut job = Job::start(&["run", "-n", "1", "printf", "[%s]", "--ranks", "a b", "", "$R"]);
    assert_eq!(job.finish().sorted_lines(), ["[--ranks][a b][][$R]"]);
}

#[test]
fn only_rank_0_reads_stdin() {
    let (input, mut feed) = io::pipe().unwrap();
    feed.write_all(b"hello\n").unwrap();
    drop(feed);
    let script = "[ $R = 1 ] || await done; echo $R:$(cat); echo >done";
    let mut job = start_with("--ranks 2", script, |command| _ = command.stdin(input));
    assert_eq!(job.finish().sorted_lines(), ["0:hello", "1:"]);
}

#[test]
fn a_failure_stops_every_rank_and_descendant() {
    let script = "case $R in
        0) trap '' TERM; setsid sleep 300 & echo $! >stubborn; wait;;
        1) (sleep 300 & echo $! >orphan); echo $$ >stopped; kill -STOP $$;;
        2) await stubborn; await stopped; exit 7;;
    esac";
    let mut job = start("--ranks 3 --grace 0.2", script);
    let outcome = job.finish().expect(7, "exited with status 7");
    assert!(outcome.stderr.starts_with("ringspan: rank 2 (pid "), "{outcome:?}");
    for name in ["stubborn", "orphan", "stopped"] {
        assert!(!is_running(&job, name), "{name} survived");
    }
}

#[test]
fn survivors_are_asked_to_stop_before_they_are_killed() {
    let script = "[ $R = 0 ] || { await ready; exit 3; }
        trap 'echo saved; exit 9' TERM; sleep 300 & echo >ready; wait";
    let outcome = start("--ranks 2 --grace 300", script).finish().expect(3, "rank 1");
    assert_eq!(outcome.stdout, "saved\n");
}

#[test]
fn the_first_failure_decides_the_status() {
    let script = "[ $R = 0 ] || kill -KILL $$; await stderr; exit 1";
    let outcome = start("--ranks 2", script).finish().expect(137, "was killed by SIGKILL");
    assert!(outcome.stderr.starts_with("ringspan: rank 1 "), "{outcome:?}");
    start("--ranks 1", "kill -40 $$").finish().expect(168, "was killed by signal 40");
}

#[test]
fn a_rank_that_succeeds_early_does_not_end_the_job() {
    let mut job = start("--ranks 2 --grace 0", "[ $R = 0 ] || sleep 1.5; echo $R");
    assert_eq!(job.finish().sorted_lines(), ["0", "1"]);
}

#[test]
fn a_successful_job_leaves_nothing_running() {
    let mut job = start("--ranks 1", "sleep 300 & echo $! >daemon");
    job.finish().expect(0, "");
    assert!(!is_running(&job, "daemon"));
}

#[test]
fn signals_are_forwarded() {
    let script = "trap 'echo >usr1.$R' USR1; trap 'echo term $R; exit 0' TERM
        echo >ready.$R; while :; do sleep 0.02; done";
    let mut job = start("--ranks 2 --grace 300", script);
    for (file, signal) in [("ready", Signal::SIGUSR1), ("usr1", Signal::SIGTERM)] {
        job.read(&format!("{file}.0"));
        job.read(&format!("{file}.1"));
        job.signal(signal);
    }
    assert_eq!(job.finish().sorted_lines(), ["term 0", "term 1"]);
}

#[test]
fn ranks_that_ignore_a_request_to_stop_are_killed() {
    let mut job = start("--ranks 1 --grace 0.1", "trap '' TERM; echo >ready; sleep 300");
    job.read("ready");
    job.signal(Signal::SIGTERM);
    job.finish().expect(137, "killing");
}

#[test]
fn signals_that_the_caller_ignores_do_no_harm() {
    let script = "echo >ready; await go; sleep 0.3; exit 5";
    let mut job = start_with("--ranks 1 --grace 0", script, |command| {
        set_action(command, Signal::SIGHUP, SigHandler::SigIgn);
        set_action(command, Signal::SIGCHLD, SigHandler::SigIgn);
    });
    job.read("ready");
    job.signal(Signal::SIGHUP);
    fs::write(job.path("go"), "\n").unwrap();
    job.finish().expect(5, "exited with status 5");
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    let script = "trap '' TERM; setsid sleep 300 & echo $! >child; echo $$ >rank; wait";
    let mut job = start("--ranks 1 --grace 300", script);
    assert!(is_running(&job, "rank") && is_running(&job, "child"));
    job.signal(Signal::SIGKILL);
    job.finish();
    for name in ["rank", "child"] {
        eventually(name, || (!is_running(&job, name)).then_some(()));
    }
}

#[test]
fn no_rank_outlives_a_killed_keeper() {
    let mut job = start("--ranks 1", "echo $$ >rank; echo $PPID >keeper; exec sleep 300");
    kill(Pid::from_raw(job.read("keeper").parse().unwrap()), Signal::SIGKILL).unwrap();
    job.finish().expect(137, "supervises the ranks was killed by SIGKILL");
    eventually("the rank to die", || (!is_running(&job, "rank")).then_some(()));
}

#[test]
fn a_terminal_feeds_rank_0_and_interrupts_the_job() {
    let terminal = nix::pty::openpty(None, None).unwrap();
    let script = "if [ $R = 0 ]; then read line; echo $line >typed; fi; exec sleep 300";
    let mut job = start_with("--ranks 2 --grace 300", script, |command| {
        command.stdin(terminal.slave);
        // SAFETY: both calls may be made after a fork, and this `ioctl` takes no pointer.
        unsafe {
            command.pre_exec(|| {
                nix::unistd::setsid()?;
                Ok(Errno::result(libc::ioctl(0, libc::TIOCSCTTY, 0)).map(drop)?)
            })
        };
    });
    let mut keyboard = File::from(terminal.master);
    keyboard.write_all(b"hello\n").unwrap();
    assert_eq!(job.read("typed"), "hello");
    keyboard.write_all(b"\x03").unwrap();
    let outcome = job.finish();
    assert_eq!((outcome.status.signal(), &*outcome.stderr), (Some(libc::SIGINT), ""));
}

#[test]
fn binding_stays_within_the_inherited_mask() {
    let inherited = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let allowed = (0..CpuSet::count()).rev().filter(|&cpu| inherited.is_set(cpu).unwrap());
    let cpus: Vec<_> = allowed.take(2).collect();
    let masks = |cpus: &[usize], options: &str| {
        let mut mask = CpuSet::new();
        cpus.iter().for_each(|&cpu| mask.set(cpu).unwrap());
        let script = r"sed -n 's/^Cpus_allowed_list:\s*//p' /proc/self/status";
        let mut job = start_with(options, script, |command| {
            // SAFETY: the closure makes one system call, and does not allocate.
            unsafe { command.pre_exec(move || Ok(sched_setaffinity(Pid::from_raw(0), &mask)?)) };
        });
        job.finish().sorted_lines()
    };
    let mut one_each: Vec<_> = cpus.iter().map(usize::to_string).collect();
    assert_eq!(masks(&cpus[..1], "--ranks 2 --bind core"), [&*one_each[0]; 2]);
    one_each.sort();
    for bind in ["core", "auto"] {
        assert_eq!(masks(&cpus, &format!("--ranks {} --bind {bind}", cpus.len())), one_each);
    }
    let unbound = masks(&cpus, "--ranks 3");
    assert_eq!(masks(&cpus, "--ranks 3 --bind auto"), unbound);
    assert_eq!(unbound[0].contains([',', '-']), cpus.len() > 1);
}

#[test]
fn a_command_that_cannot_run_is_reported_once() {
    let outcome = Job::start(&["run", "--ranks", "8", "--", "./missing"]).finish().expect(127, "");
    assert_eq!(outcome.stderr, "ringspan: cannot run \"./missing\": No such file or directory\n");
    Job::start(&["run", "--ranks", "2", "--", "./stdout"]).finish().expect(126, "denied");
}

#[test]
fn a_closed_stderr_does_not_change_the_status() {
    let (reader, mut writer) = io::pipe().unwrap();
    drop(reader);
    // A process that another test is forking may hold the reading end for a moment.
    eventually("the pipe to close", || {
        writer.write(b"x").err().filter(|error| error.kind() == ErrorKind::BrokenPipe)
    });
    start_with("--ranks 1", "exit 4", |command| _ = command.stderr(writer)).finish().expect(4, "");
}

#[test]
fn bad_arguments_are_explained() {
    for (args, message) in [
        ("run -- true", "--ranks"),
        ("run --ranks 2", "<CMD>"),
        ("run --ranks 0 -- true", "1..=4096"),
        ("run --ranks 1000000 -- true", "1..=4096"),
        ("run --ranks two -- true", "invalid value 'two'"),
        ("run --ranks 2 --bind socket -- true", "core, auto, none"),
        ("run --ranks 2 --grace inf -- true", "number of seconds"),
    ] {
        Job::start(&Vec::from_iter(args.split(' '))).finish().expect(2, message);
    }
}
