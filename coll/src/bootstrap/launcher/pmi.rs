//! A client of PMI-1, whose messages are lines such as `cmd=get kvsname=kvs_1 key=a`.
//!
//! A process has one connection to its launcher, which closes it at `finalize`, and takes an exit
//! without that for a crash. So `finalize` is left until the process exits, and an MPI library can
//! use the connection before or after. A process that fails does not send it, so that the launcher
//! stops the other ranks.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_LAZY};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, send};

use super::Job;
use super::deadline::Deadline;
use crate::bootstrap::secret;
use crate::driver::AbortHandle;

const JOB_KEY: &str = "ringspan-job";
const SECRET_KEY: &str = "ringspan-secret";
const MAX_LINE_BYTES: usize = 4096;
const FINALIZE_TIME: Duration = Duration::from_secs(5);

/// The connection, and the id of the process that must finalize it. A forked child must not.
static OPEN: OnceLock<(UnixStream, u32)> = OnceLock::new();

/// A job, and its secret unless rank 0 is of a release that shares none.
type Shared = Result<(Job, Option<String>), String>;

/// Shares the job's name, its secret and rank 0's host, once for each process. Only rank 0 has an
/// `own_host`.
pub(super) fn job(fd: RawFd, own_host: Option<&String>, deadline: &Deadline) -> Shared {
    static JOB: OnceLock<Shared> = OnceLock::new();
    let first_time = || {
        let socket = adopt(fd).ok_or(format!(
            "PMI_FD is {fd}, which is not the launcher's socket, so MPI_Finalize or a program in \
             between may have closed it"
        ))?;
        let job = exchange(&socket, own_host, deadline)?;
        OPEN.get_or_init(|| (socket, std::process::id()));
        finalize_at_exit();
        Ok(job)
    };
    JOB.get_or_init(first_time).clone()
}

/// A descriptor of our own, which stays valid if an MPI library closes the original.
fn adopt(fd: RawFd) -> Option<UnixStream> {
    // SAFETY: the call takes no pointer, and fails if `fd` is not open.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    let socket = (copy >= 0).then(|| unsafe { UnixStream::from_raw_fd(copy) })?;
    socket.peer_addr().is_ok().then_some(socket)
}

/// Uses glibc's `on_exit`, because `atexit` does not tell a handler the exit status.
fn finalize_at_exit() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        finalize(status);
    }
    // SAFETY: all zeroes is a valid `Dl_info`, and `dladdr` fills in a name that lasts. `handler` may
    // run at any time, and does not unwind. Unlike an `atexit` handler it stays registered after a
    // `dlclose`, so the library that holds it is first marked as never to be unloaded.
    unsafe {
        let mut own: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(handler as *const c_void, &mut own) != 0 && !own.dli_fname.is_null() {
            let file = OsStr::from_bytes(CStr::from_ptr(own.dli_fname).to_bytes());
            // This fails, harmlessly, if the handler is in the program itself.
            _ = Library::open(Some(file), RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
        on_exit(handler, std::ptr::null_mut());
    }
}

fn finalize(status: i32) {
    // The launcher sees only the low byte.
    let is_due = |pid| pid == std::process::id() && status & 0xff == 0;
    if let Some((socket, _)) = OPEN.get().filter(|(_, pid)| is_due(*pid)) {
        let _ = request(socket, "finalize", &Deadline::new(FINALIZE_TIME, &AbortHandle::new()));
    }
}

fn exchange(socket: &UnixStream, host: Option<&String>, deadline: &Deadline) -> Shared {
    let request = |command: &str| request(socket, command, deadline);
    let value = |line: &str, key| {
        field(line, key).map(str::to_owned).ok_or_else(|| format!("PMI has answered {line:?}"))
    };
    request("init pmi_version=1 pmi_subversion=1")?;
    let space = value(&request("get_my_kvsname")?, "kvsname")?;
    if let Some(host) = host {
        let random_text = || secret::random_text().map_err(|error| error.to_string());
        request(&format!("put kvsname={space} key={JOB_KEY} value={:.16}@{host}", random_text()?))?;
        request(&format!("put kvsname={space} key={SECRET_KEY} value={}", random_text()?))?;
    }
    request("barrier_in")?;
    let get = |key| value(&request(&format!("get kvsname={space} key={key}"))?, "value");
    let name = get(JOB_KEY)?;
    let host = name.split_once('@').map_or("", |(_, host)| host).to_owned();
    Ok((Job { name, host }, get(SECRET_KEY).ok()))
}

fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split(' ').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
}

/// Sends a command, and gives the line that answers it.
fn request(socket: &UnixStream, command: &str, deadline: &Deadline) -> Result<String, String> {
    let name = command.split(' ').next().unwrap_or_default();
    let closed = || {
        format!(
            "the launcher has closed its PMI connection at `{name}`, as it does when a rank has \
             failed, or an earlier program has used the connection"
        )
    };
    // The socket's mode and timeouts are shared with whoever else uses it, so they stay as they are.
    let line = format!("cmd={command}\n");
    let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
    if send(socket.as_raw_fd(), line.as_bytes(), flags) != Ok(line.len()) {
        return Err(closed());
    }
    let mut answer = Vec::new();
    while answer.last() != Some(&b'\n') && answer.len() < MAX_LINE_BYTES {
        let Some(left) = deadline.slice() else {
            let why = if name == "barrier_in" { ", so some rank has not come" } else { "" };
            let waited = deadline.elapsed();
            return Err(format!("PMI has not answered `{name}` in {waited:.0?}{why}"));
        };
        let left = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
        let mut fds = [PollFd::new(socket.as_fd(), PollFlags::POLLIN)];
        if let Ok(0) | Err(Errno::EINTR) = poll(&mut fds, left) {
            continue;
        }
        let mut bytes = [0; 256];
        match Read::read(&mut &*socket, &mut bytes) {
            Ok(count @ 1..) => answer.extend(&bytes[..count]),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            _ => return Err(closed()),
        }
    }
    let answer = String::from_utf8_lossy(&answer).trim_end().to_owned();
    if field(&answer, "cmd").is_none() || field(&answer, "rc").is_some_and(|code| code != "0") {
        return Err(format!("PMI has answered `{name}` with {answer:.200}"));
    }
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use super::*;

    /// Runs a rank other than 0 against a server that gives these answers, and then falls silent.
    fn against(answers: &[&str], timeout: Duration) -> Shared {
        let (client, server) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for (answer, _) in answers.iter().zip(BufReader::new(&server).lines()) {
                    writeln!(&server, "{answer}").unwrap();
                }
            });
            exchange(&client, None, &Deadline::new(timeout, &AbortHandle::new()))
        })
    }

    #[test]
    fn every_answer_ends_in_a_job_or_a_reason() {
        let start = ["cmd=response_to_init rc=0", "cmd=my_kvsname kvsname=k", "cmd=barrier_out"];
        let ending = |last| against(&[&start[..], &[last]].concat(), Duration::from_secs(60));
        let values = ["cmd=get_result rc=0 value=1f@node-a", "cmd=get_result rc=0 value=abc"];
        let (job, secret) =
            against(&[&start[..], &values].concat(), Duration::from_secs(60)).unwrap();
        assert_eq!((&*job.host, secret.as_deref()), ("node-a", Some("abc")));
        assert!(ending("cmd=get_result rc=-1 msg=not_found").unwrap_err().contains("not_found"));
        assert!(ending("HTTP/1.1 400").unwrap_err().contains("`get`"));
        let late = against(&start[..2], Duration::from_secs(2)).unwrap_err();
        assert!(late.contains("some rank has not come"), "{late}");
    }

    #[test]
    fn only_a_process_that_succeeds_finalizes() {
        let (client, server) = UnixStream::pair().unwrap();
        OPEN.set((client, std::process::id())).unwrap();
        server.set_nonblocking(true).unwrap();
        writeln!(&server, "cmd=finalize_ack").unwrap();
        for (status, expected) in [(1, ""), (101, ""), (0, "cmd=finalize\n")] {
            finalize(status);
            let mut sent = String::new();
            let _ = BufReader::new(&server).read_line(&mut sent);
            assert_eq!(sent, expected, "status {status}");
        }
    }

    #[test]
    fn a_descriptor_that_is_no_launchers_is_left_alone() {
        let file = std::fs::File::open("/dev/null").unwrap();
        assert!(adopt(file.as_raw_fd()).is_none() && adopt(RawFd::MAX).is_none());
        let (client, _) = UnixStream::pair().unwrap();
        let deadline = Deadline::new(FINALIZE_TIME, &AbortHandle::new());
        assert!(exchange(&client, None, &deadline).unwrap_err().contains("has closed"));
    }
}
