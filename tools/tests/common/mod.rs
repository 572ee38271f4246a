//! Runs the `ringspan` binary, with a deadline on every wait.

// Each test file uses a different part.
#![allow(dead_code)]

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

pub(crate) const RINGSPAN: &str = env!("CARGO_BIN_EXE_ringspan");

/// Reached only if something hangs. A rank that must be stopped sleeps for longer than this.
const DEADLINE: Duration = Duration::from_secs(120);

/// Polls until `probe` has an answer.
#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = probe() {
            return answer;
        }
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A command that runs in a folder of its own, and is killed if the test leaves it running.
pub(crate) struct Job {
    child: Child,
    folder: TempDir,
}

/// What a command left behind.
#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) status: ExitStatus,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Job {
    pub(crate) fn start(args: &[&str]) -> Self {
        Self::start_with(RINGSPAN, args, |_| {})
    }

    pub(crate) fn start_with(
        program: &str,
        args: &[&str],
        adjust: impl FnOnce(&mut Command),
    ) -> Self {
        let folder = TempDir::new().unwrap();
        let capture = |name| File::create(folder.path().join(name)).unwrap();
        let mut command = Command::new(program);
        command.args(args).current_dir(&folder);
        command.stdin(Stdio::null()).stdout(capture("stdout")).stderr(capture("stderr"));
        adjust(&mut command);
        Self { child: command.spawn().unwrap(), folder }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Waits until the file `name` ends in a whole line, and returns its text.
    #[track_caller]
    pub(crate) fn read(&self, name: &str) -> String {
        let text = || fs::read_to_string(self.path(name)).ok().filter(|text| text.ends_with('\n'));
        eventually(name, text).trim_end().to_owned()
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn finish(&mut self) -> Outcome {
        let status = eventually("the command to end", || self.child.try_wait().unwrap());
        let text = |name| fs::read_to_string(self.path(name)).unwrap();
        Outcome { status, stdout: text("stdout"), stderr: text("stderr") }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Outcome {
    /// Asserts the exit status, and that stderr holds `message`.
    #[track_caller]
    pub(crate) fn expect(self, status: i32, message: &str) -> Self {
        assert_eq!(self.status.code(), Some(status), "{self:#?}");
        assert!(self.stderr.contains(message), "no {message:?} in {self:#?}");
        self
    }

    /// Asserts success, and returns the lines of stdout in sorted order.
    #[track_caller]
    pub(crate) fn sorted_lines(self) -> Vec<String> {
        let mut lines: Vec<_> = self.expect(0, "").stdout.lines().map(String::from).collect();
        lines.sort();
        lines
    }
}
