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

/// Tells a rank the path of the bridge's namespace.
const SWITCH: &str = "RINGSPAN_TEST_SWITCH";

const CONTAINER_ADDRESS: &str = "172.17.0.2";

/// What the nodes are like.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Plan {
    pub(super) ipv6_only: bool,
    pub(super) preparation: &'static [&'static str],
    pub(super) script: &'static str,
    /// Set if the nodes are containers.
    pub(super) published_ports: Option<&'static str>,
}

impl Plan {
    fn address(&self, node: usize) -> String {
        format!("{}{}", if self.ipv6_only { "fd77::" } else { "10.77.0." }, node + 1)
    }
}

pub(super) struct Network {
    nodes: Vec<Namespace>,
    /// The hosts of nodes that are containers.
    _hosts: Vec<Namespace>,
    switch: Namespace,
    plan: Plan,
}

impl Network {
    /// Makes every node up to the highest in `placement`.
    pub(super) fn new(placement: &[usize], plan: Plan) -> Network {
        let switch = Namespace::new();
        switch.ip("link add name switch up type bridge mcast_snooping 0");
        let add_node = |index: usize| {
            let node = Namespace::new();
            node.ip("link set dev lo up");
            plan.preparation.iter().for_each(|command| node.ip(command));
            let path = node.path();
            // As on real hosts, an interface's index on one node means nothing on another.
            let (port, eth0) = (200 + index, 100 + index);
            switch.ip(&format!(
                "link add name port{index} index {port} type veth \
                 peer name eth0 index {eth0} netns {path}"
            ));
            switch.ip(&format!("link set dev port{index} master switch up"));
            if plan.ipv6_only {
                node.ip("address delete 127.0.0.1/8 dev lo");
            }
            let subnet = if plan.ipv6_only { "64 nodad" } else { "24" };
            node.ip(&format!("address add {}/{subnet} dev eth0", plan.address(index)));
            node.ip("link set dev eth0 up");
            if !plan.script.is_empty() {
                let mut shell = Command::new("sh");
                node.run(
                    shell.args(["-ec", plan.script]).env("NODE", index.to_string()),
                    "a shell",
                );
            }
            node
        };
        let hosts = Vec::from_iter((0..=*placement.iter().max().unwrap()).map(add_node));
        let Some(ports) = plan.published_ports else {
            return Network { nodes: hosts, _hosts: Vec::new(), switch, plan };
        };
        let contain =
            |(index, host): (_, &Namespace)| host.add_container(&plan.address(index), ports);
        let nodes = hosts.iter().enumerate().map(contain).collect();
        Network { nodes, _hosts: hosts, switch, plan }
    }

    /// Makes `command` run on a node.
    pub(super) fn host(&self, index: usize, command: &mut Command) {
        self.nodes[index].host(command.env(SWITCH, self.switch.path()));
    }

    /// A listener on a free port of a node.
    pub(super) fn listen(&self, index: usize) -> TcpListener {
        on_spare_thread(self.settle(index))
    }

    /// A function that moves its thread to a node, and listens there. It must not outlive the network.
    pub(super) fn settle(&self, index: usize) -> impl Fn() -> TcpListener + Clone + Send + use<> {
        let namespace = self.nodes[index].0.as_raw_fd();
        let address = match self.plan.published_ports {
            Some(_) => CONTAINER_ADDRESS.to_owned(),
            None => self.plan.address(index),
        };
        move || {
            enter(namespace).unwrap();
            TcpListener::bind((&*address, 0)).unwrap()
        }
    }
}

/// Makes the bridge of the calling rank's job drop, without a word, all that passes between these
/// nodes and the others.
pub fn partition(nodes: &[usize]) {
    let ports: Vec<_> = nodes.iter().map(|node| format!("port{node}")).collect();
    let side = format!("{{ {} }}", ports.join(", "));
    let rules = format!(
        "add table bridge cut; \
         add chain bridge cut between {{ type filter hook forward priority 0; }}; \
         add rule bridge cut between iifname {side} oifname != {side} drop; \
         add rule bridge cut between iifname != {side} oifname {side} drop"
    );
    filter_bridge(&rules);
}

/// Ends a [`partition`].
pub fn heal() {
    filter_bridge("delete table bridge cut");
}

fn filter_bridge(rules: &str) {
    let path = std::env::var(SWITCH).expect("only a rank in namespaces can partition its job");
    Namespace(File::open(path).unwrap()).run(Command::new("nft").arg(rules), "nftables");
}

struct Namespace(File);

impl Namespace {
    fn new() -> Namespace {
        on_spare_thread(|| {
            // SAFETY: this takes no pointer, and affects only the calling thread.
            let made = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
            assert!(made, "a network namespace needs root: {}", io::Error::last_os_error());
            Namespace(File::open("/proc/thread-self/ns/net").unwrap())
        })
    }

    /// A namespace that reaches the network through this one, which forwards `ports` of its `address`.
    fn add_container(&self, address: &str, ports: &str) -> Namespace {
        let container = Namespace::new();
        let path = container.path();
        self.ip(&format!("link add name docker0 up type veth peer name eth0 netns {path}"));
        self.ip("address add 172.17.0.1/16 dev docker0");
        container.ip("link set dev lo up");
        container.ip(&format!("address add {CONTAINER_ADDRESS}/16 dev eth0"));
        container.ip("link set dev eth0 up");
        container.ip("route add default via 172.17.0.1");
        let forward = "echo 1 >/proc/sys/net/ipv4/ip_forward";
        self.run(Command::new("sh").args(["-c", forward]), "a shell");
        let rules = format!(
            "add table ip nat; \
             add chain ip nat in {{ type nat hook prerouting priority -100; }}; \
             add chain ip nat out {{ type nat hook postrouting priority 100; }}; \
             add rule ip nat in ip daddr {address} tcp dport {ports} dnat to {CONTAINER_ADDRESS}; \
             add rule ip nat out ip saddr {CONTAINER_ADDRESS} masquerade"
        );
        self.run(Command::new("nft").arg(rules), "nftables");
        container
    }

    /// Makes `command` run in this namespace, which must outlive the spawn.
    fn host(&self, command: &mut Command) {
        let namespace = self.0.as_raw_fd();
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || enter(namespace)) };
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    fn ip(&self, arguments: &str) {
        self.run(Command::new("ip").args(arguments.split(' ')), "iproute2");
    }

    fn run(&self, command: &mut Command, package: &str) {
        self.host(command);
        let output = command.output();
        let output =
            output.unwrap_or_else(|error| panic!("{command:?}: {error}; install {package}"));
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{command:?}: {complaint}");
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
