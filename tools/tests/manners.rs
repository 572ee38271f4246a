//! How the command behaves towards terminals, pipes, signals and people who ask for help.

mod common;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};

use common::{Job, RINGSPAN, eventually};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

/// Each would take an hour.
const LONG_SWEEPS: [&str; 2] = [
    "bench allreduce --ranks 3 -b 8 -e 390K -i 4 -J out.json",
    "sim allreduce --ranks 16 -b 8 -e 4G -i 64K --memory buffer -J out.json",
];

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn rows(table: &str) -> usize {
    table.lines().filter(|line| !line.starts_with('#')).count()
}

fn wait_for_a_row(job: &Job) {
    eventually("a row", || (rows(&job.read("stdout")) > 0).then_some(()));
}

/// Asserts that the table and the JSON have the same rows and say why there are no more.
fn assert_kept(job: &Job, table: &str, signal: Signal) {
    let json: Value = serde_json::from_str(&job.read("out.json")).unwrap();
    let error = json["error"].as_str().unwrap();
    assert!(error.starts_with(&format!("stopped by {signal} after {} of", rows(table))), "{error}");
    assert!(table.ends_with(&format!("# {error}\n")), "{table}");
    assert_eq!(json["results"].as_array().unwrap().len(), rows(table));
    assert_eq!(json["out_of_bounds"]["okay"], false);
}

#[test]
fn a_terminal_shows_progress_and_ctrl_c_keeps_the_rows() {
    for sweep in LONG_SWEEPS {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut job = Job::start_with(RINGSPAN, &words(sweep), |command| {
            command.stderr(terminal.slave).env("TERM", "xterm");
            // SAFETY: these calls may be made after a fork, and this `ioctl` takes no pointer.
            unsafe {
                command.pre_exec(|| {
                    // A test runner in the background has it ignored.
                    libc::signal(libc::SIGINT, libc::SIG_DFL);
                    nix::unistd::setsid()?;
                    Ok(Errno::result(libc::ioctl(2, libc::TIOCSCTTY, 0)).map(drop)?)
                })
            };
        });
        fcntl(&terminal.master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        let (mut terminal, mut shown) = (File::from(terminal.master), String::new());
        wait_for_a_row(&job);
        eventually("progress", || {
            let _ = terminal.read_to_string(&mut shown);
            shown.contains(" rows, ").then_some(())
        });
        terminal.write_all(b"\x03").unwrap();
        let outcome = job.finish();
        let _ = terminal.read_to_string(&mut shown);
        assert_eq!(outcome.status.signal(), Some(libc::SIGINT), "{outcome:#?}");
        assert!(shown.ends_with("\r\x1b[K") && !shown.contains('\n'), "{shown:?}");
        assert_kept(&job, &outcome.stdout, Signal::SIGINT);
    }
}

#[test]
fn a_signal_keeps_the_rows_in_the_middle_of_an_endless_one() {
    let line = "bench allreduce --ranks 2 --sizes 8,64M -n 20000 -J out.json";
    let mut job = Job::start(&words(line));
    wait_for_a_row(&job);
    job.signal(Signal::SIGTERM);
    let outcome = job.finish().expect(143, "");
    assert_eq!((rows(&outcome.stdout), &*outcome.stderr), (1, ""));
    assert_kept(&job, &outcome.stdout, Signal::SIGTERM);
}

#[test]
#[ignore = "needs root, for a PID namespace; see cargo xtask test namespaces"]
fn a_signal_ends_the_first_process_of_a_container() {
    let args = [vec!["--pid", "--fork", "--kill-child", RINGSPAN], words(LONG_SWEEPS[1])].concat();
    let mut job = Job::start_with("unshare", &args, |_| {});
    wait_for_a_row(&job);
    let pid = fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.id())).unwrap();
    kill(Pid::from_raw(pid.trim().parse().unwrap()), Signal::SIGTERM).unwrap();
    let outcome = job.finish().expect(143, "");
    assert_kept(&job, &outcome.stdout, Signal::SIGTERM);
}

#[test]
fn a_closed_pipe_is_no_error() {
    let mut source = Job::start(&words("sim allreduce --ranks 2 --sizes 8"));
    source.finish().expect(0, "");
    let plot = format!("plot {} -o -", source.path("stdout").display());
    for line in ["--help", "help bench", "completions bash", "sim allreduce --ranks 2", &plot] {
        let (_, writer) = std::io::pipe().unwrap();
        let mut job = Job::start_with(RINGSPAN, &words(line), |it| _ = it.stdout(writer));
        assert_eq!(job.finish().expect(0, "").stderr, "", "{line}");
    }
}

#[test]
fn every_command_has_examples_and_they_parse() {
    let help = |line: &str| Job::start(&words(line)).finish().expect(0, "").stdout;
    let overview = help("--help");
    let listed = overview.split("Commands:\n").nth(1).unwrap().split("\n\n").next().unwrap();
    let commands = listed.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let commands = Vec::from_iter(commands.filter(|name| !["", "help"].contains(name)));
    assert!(commands.contains(&"bench"), "{overview}");
    for command in commands {
        let page = help(&format!("help {command}"));
        let examples = page.split_once("Examples:\n").unwrap_or_else(|| panic!("{page}")).1;
        for example in examples.split(" ringspan ").skip(1) {
            // The parser stops at the first flag that it does not know, before it comes to `--help`.
            let line = example.split(['\n', '|', '>', '#', '\'']).next().unwrap();
            let line = line.split(" -- ").next().unwrap().trim().trim_end_matches(" --title");
            help(&format!("{} --help", Vec::from_iter(line.split_whitespace()).join(" ")));
        }
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"source <("$0" completions bash)
        complete_line() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _ringspan ringspan "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}"; }
        complete_line ringspan ben; complete_line ringspan bench --mem
        complete_line ringspan bench --memory b"#;
    let outcome = Job::start_with("bash", &["-c", script, RINGSPAN], |_| {}).finish();
    assert_eq!(outcome.expect(0, "").stdout, "bench\n--memory\nbuffer\n");
}

#[test]
fn the_start_up_is_silent_unless_asked() {
    let args = words("bench barrier --ranks 2 -n 1 --transport shm");
    let stderr = |level| {
        let mut job = Job::start_with(RINGSPAN, &args, |it| _ = it.env("RUST_LOG", level));
        job.finish().expect(0, "");
        fs::read_to_string(job.path("stderr")).unwrap()
    };
    assert_eq!(stderr("info"), "");
    assert!(stderr("debug").contains("rank 1 of 2 meets the others at 127.0.0.1:"));
}
