//! Creates the rank processes, and collects them when they end.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, sockopt};
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid};
use ringspan::Aggregation;

use super::RunArgs;
use super::cpus::Placement;
use super::signals::Signals;

/// The processes of a job that has been started.
pub(super) struct Ranks {
    /// The rank of each process that has not been collected yet.
    pub(super) live: HashMap<Pid, usize>,
    /// Holds the errno of every rank that could not execute the command.
    start_errors: PipeReader,
    _meeting: Meeting,
}

impl Ranks {
    /// Starts every rank. If it cannot, those that it has made die with the calling process.
    pub(super) fn start(job: &RunArgs, signals: &Signals) -> Result<Self> {
        let meeting = Meeting::new().context("cannot choose an address and a secret")?;
        let placement = Placement::new(job.bind, job.ranks).context("cannot list the CPUs")?;
        let (start_errors, mut error_sink) = io::pipe()?;
        fcntl(&start_errors, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        fcntl(&error_sink, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // Ranks wait at this gate until all exist. Otherwise the first would compete with this
        // loop for the CPUs, and the time to start a job would grow with the square of its size.
        let (mut gate, mut gate_opener) = io::pipe()?;
        let keeper = getpid();
        let mut live = HashMap::new();
        for rank in 0..job.ranks {
            // SAFETY: the keeper has one thread, so the child inherits no lock that is held.
            match unsafe { fork() }.with_context(|| format!("cannot start rank {rank}"))? {
                ForkResult::Parent { child } => live.insert(child, rank),
                ForkResult::Child => {
                    drop(gate_opener);
                    let Err(error) = (|| -> io::Result<Infallible> {
                        die_with(keeper)?;
                        placement.apply(rank)?;
                        gate.read_exact(&mut [0])?;
                        signals.restore()?;
                        Err(meeting.command(job, rank).exec())
                    })();
                    let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
                    let _ = error_sink.write_all(&errno.to_ne_bytes());
                    // A shell's statuses for a command that is missing, and one that cannot run.
                    std::process::exit(if errno == libc::ENOENT { 127 } else { 126 })
                }
            };
        }
        gate_opener.write_all(&vec![0; job.ranks])?;
        Ok(Self { live, start_errors, _meeting: meeting })
    }

    /// Why a rank could not execute the command, if one could not.
    pub(super) fn start_error(&mut self) -> Option<Errno> {
        let mut errno = [0; 4];
        self.start_errors.read_exact(&mut errno).ok()?;
        Some(Errno::from_raw(i32::from_ne_bytes(errno)))
    }
}

/// Has the kernel kill this process when `parent` ends.
fn die_with(parent: Pid) -> nix::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // The request does nothing if the parent had already ended.
    if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH) }
}

/// Where the ranks find each other, and what they prove there.
struct Meeting {
    address: SocketAddrV4,
    secret: String,
    name: String,
    /// Bound and never listening. The kernel gives its port to nobody who asks for a free one, yet
    /// rank 0 can listen there, because both sockets have `SO_REUSEADDR`.
    _reservation: OwnedFd,
}

impl Meeting {
    fn new() -> io::Result<Self> {
        let reservation =
            socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
        socket::bind(reservation.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, 0))?;
        // Set only now: before `bind`, it would let the kernel pick a port that another job holds.
        socket::setsockopt(&reservation, sockopt::ReuseAddr, &true)?;
        let address = socket::getsockname::<SockaddrIn>(reservation.as_raw_fd())?.into();

        let mut random = [0; 40];
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let given = |name| std::env::var(name).ok().filter(|it| !it.trim().is_empty());
        let secret = given("RINGSPAN_SECRET").unwrap_or_else(|| {
            match given("RINGSPAN_AGGREGATION").unwrap_or_default().parse() {
                // Aggregation nodes outlive the job, so the ranks must use the key file as those do.
                Ok(Aggregation::Nodes(_)) if given("RINGSPAN_AGGREGATION_SECRET").is_none() => {
                    String::new()
                }
                _ => hex(&random[..32]),
            }
        });
        Ok(Self { address, secret, name: hex(&random[32..]), _reservation: reservation })
    }

    fn command(&self, job: &RunArgs, rank: usize) -> Command {
        let mut command = Command::new(&job.command[0]);
        command
            .args(&job.command[1..])
            .env("RINGSPAN_RANK", rank.to_string())
            .env("RINGSPAN_SIZE", job.ranks.to_string())
            .env("RINGSPAN_ADDR", self.address.to_string())
            .env("RINGSPAN_SECRET", &self.secret)
            .env("RINGSPAN_JOB_NAME", &self.name)
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command
    }
}

/// How a process ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Exited(i32),
    /// Holds a plain number, because `Signal` has no real-time signals.
    Signalled(i32),
}

impl Ending {
    /// The status that a shell would report.
    pub(super) fn status(self) -> u8 {
        let status = match self {
            Self::Exited(status) => status,
            Self::Signalled(number) => 128 + number,
        };
        u8::try_from(status).unwrap_or(u8::MAX)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(status) => write!(f, "exited with status {status}"),
            Self::Signalled(number) => match Signal::try_from(number) {
                Ok(signal) => write!(f, "was killed by {signal}"),
                Err(_) => write!(f, "was killed by signal {number}"),
            },
        }
    }
}

/// Collects `child`, or any child, if it has ended. `ECHILD` says that there is none to wait for.
pub(super) fn reap(child: Option<Pid>) -> nix::Result<Option<(Pid, Ending)>> {
    let mut status = 0;
    // SAFETY: `status` outlives the call, which writes nothing else.
    let pid = unsafe { libc::waitpid(child.map_or(-1, Pid::as_raw), &mut status, libc::WNOHANG) };
    let ending = if libc::WIFSIGNALED(status) {
        Ending::Signalled(libc::WTERMSIG(status))
    } else {
        Ending::Exited(libc::WEXITSTATUS(status))
    };
    Ok((Errno::result(pid)? != 0).then_some((Pid::from_raw(pid), ending)))
}
