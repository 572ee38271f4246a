//! Network namespaces on one bridge.
//!
//! They have no names and the bridge is in one of its own, so the host's network is untouched and
//! the kernel removes everything when the test ends, however it ends.

use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

pub(super) struct Network {
    nodes: Vec<Namespace>,
    _switch: Namespace,
}

impl Network {
    /// Makes every node up to the highest in `placement`.
    pub(super) fn new(placement: &[usize]) -> Network {
        let switch = Namespace::new();
        switch.ip("link add name switch up type bridge");
        let add_node = |index| {
            let node = Namespace::new();
            let path = format!("/proc/{}/fd/{}", std::process::id(), node.0.as_raw_fd());
            switch.ip(&format!("link add name port{index} type veth peer name eth0 netns {path}"));
            switch.ip(&format!("link set dev port{index} master switch up"));
            node.ip(&format!("address add {}/24 dev eth0", address(index)));
            node.ip("link set dev eth0 up");
            node.ip("link set dev lo up");
            node
        };
        let nodes = (0..=*placement.iter().max().unwrap()).map(add_node).collect();
        Network { nodes, _switch: switch }
    }

    pub(super) fn node(&self, index: usize) -> &Namespace {
        &self.nodes[index]
    }

    /// A listener on a free port of a node.
    pub(super) fn listen(&self, index: usize) -> TcpListener {
        on_spare_thread(|| {
            enter(self.nodes[index].0.as_raw_fd()).unwrap();
            TcpListener::bind((address(index), 0)).unwrap()
        })
    }
}

fn address(node: usize) -> String {
    format!("10.77.0.{}", node + 1)
}

pub(super) struct Namespace(File);

impl Namespace {
    fn new() -> Namespace {
        on_spare_thread(|| {
            // SAFETY: this takes no pointer, and affects only the calling thread.
            let made = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
            assert!(made, "a network namespace needs root: {}", io::Error::last_os_error());
            Namespace(File::open("/proc/thread-self/ns/net").unwrap())
        })
    }

    /// Makes `command` run in this namespace, which must outlive the spawn.
    pub(super) fn host(&self, command: &mut Command) {
        let namespace = self.0.as_raw_fd();
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || enter(namespace)) };
    }

    fn ip(&self, arguments: &str) {
        let mut command = Command::new("ip");
        self.host(command.args(arguments.split(' ')));
        let output = command.output().expect("cannot run ip; install iproute2");
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "ip {arguments}: {complaint}");
    }
}

fn enter(namespace: RawFd) -> io::Result<()> {
    // SAFETY: this takes no pointer, and affects only the calling thread.
    match unsafe { libc::setns(namespace, libc::CLONE_NEWNET) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Keeps a change of namespace away from the test's own thread.
fn on_spare_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}
