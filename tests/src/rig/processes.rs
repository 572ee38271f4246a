//! Ranks as processes. Each is the test binary, told to run one test and to be one rank of one of
//! its jobs.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use ringspan::Communicator;

use super::namespaces::Network;
use super::{JOB_TIME, Job, Rig};

/// Holds the job's number within its test, the rank, and the address of rank 0.
const ROLE: &str = "RINGSPAN_TEST_ROLE";
/// The status of a rank that has passed. A binary that found no such test or job exits with 0.
const PASSED: i32 = 42;
/// How long the other ranks get to say what they saw, once one has failed.
const REPORT_TIME: Duration = Duration::from_secs(3);

thread_local! {
    static JOBS_SO_FAR: Cell<usize> = const { Cell::new(0) };
}

/// Ends this rank's process as one that has passed, without running any destructor.
pub fn exit_rank() -> ! {
    assert!(std::env::var_os(ROLE).is_some(), "this rank is not a process");
    std::process::exit(PASSED)
}

pub(super) fn run(job: &Job, body: &dyn Fn(Communicator)) {
    let number = JOBS_SO_FAR.replace(JOBS_SO_FAR.get() + 1);
    let Ok(role) = std::env::var(ROLE) else { return launch(job, number) };
    let [wanted, rank, addr] = role.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{ROLE} is {role:?}");
    };
    if wanted.parse() != Ok(number) {
        return;
    }
    let config = job.config(rank.parse().unwrap(), addr);
    let comm = if config.rank == 0 {
        let listener = io::stdin().as_fd().try_clone_to_owned().unwrap();
        // SAFETY: nothing reads the standard input. Left open, it would keep the port listening.
        unsafe { libc::close(libc::STDIN_FILENO) };
        Communicator::with_listener(config, listener.into())
    } else {
        Communicator::new(config)
    };
    let comm = comm.unwrap();
    job.check_links(&comm);
    body(comm);
    exit_rank();
}

fn launch(job: &Job, number: usize) {
    job.announce();
    let network = (job.rig == Rig::Namespaces).then(|| Network::new(&job.nodes));
    let listener = match &network {
        Some(network) => network.listen(job.nodes[0]),
        None => TcpListener::bind("127.0.0.1:0").unwrap(),
    };
    let addr = listener.local_addr().unwrap();
    let mut listener = Some(OwnedFd::from(listener));

    thread::scope(|scope| {
        let mut ranks = Ranks(Vec::new());
        for rank in 0..job.size {
            let mut command = this_test();
            command.env(ROLE, format!("{number} {rank} {addr}"));
            command.stdin(listener.take().map_or(Stdio::null(), Stdio::from));
            if let Some(network) = &network {
                network.node(job.nodes[rank]).host(&mut command);
            }
            let mut child = command.spawn().unwrap();
            let lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
            scope.spawn(move || lines.for_each(|line| println!("[rank {rank}] {line}")));
            ranks.0.push(child);
        }
        let failures = ranks.wait(job.victim);
        drop(ranks);
        assert!(failures.is_empty(), "{}", failures.join("; "));
    });
}

fn this_test() -> Command {
    let thread = thread::current();
    let test = thread.name().expect("the harness names a test's thread after it");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--include-ignored", "--nocapture"]);
    command.stdout(Stdio::null()).stderr(Stdio::piped());
    let die_with_parent = || {
        // SAFETY: this request takes a signal number and no pointer.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        Ok(())
    };
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(die_with_parent) };
    command
}

/// Kills those that are left when it is dropped.
struct Ranks(Vec<Child>);

impl Ranks {
    /// Waits for all but the victim, and describes each that did not end as it should.
    fn wait(&mut self, victim: Option<usize>) -> Vec<String> {
        let mut deadline = Instant::now() + JOB_TIME;
        let mut running: Vec<usize> = (0..self.0.len()).collect();
        let mut failures = Vec::new();
        while running.iter().any(|rank| Some(*rank) != victim) {
            if Instant::now() > deadline {
                failures.push(format!("ranks {running:?} did not finish"));
                break;
            }
            thread::sleep(Duration::from_millis(10));
            running.retain(|&rank| {
                let Some(status) = self.0[rank].try_wait().unwrap() else { return true };
                let as_planned = match victim == Some(rank) {
                    true => status.signal() == Some(libc::SIGKILL),
                    false => status.code() == Some(PASSED),
                };
                if !as_planned {
                    failures.push(format!("rank {rank} ended with {status}"));
                    deadline = deadline.min(Instant::now() + REPORT_TIME);
                }
                false
            });
        }
        failures
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
