//! `ringspan aggregator` as a service. Ranks are threads of the test, on loopback TCP.

mod common;

use std::net::TcpListener;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use common::{Job, RINGSPAN, eventually};
use nix::sys::signal::Signal;
use ringspan::{Aggregation, Algorithm, Communicator, Config, Error, Op, Result, Transport};

const SECRET: &str = "of the job and its nodes";

struct Node {
    process: Job,
    addr: String,
}

fn node_at(listen: &str, parent: Option<&str>) -> Node {
    let mut args = vec!["aggregator", "--listen", listen];
    args.extend(parent.into_iter().flat_map(|parent| ["--parent", parent]));
    let process = Job::start_with(RINGSPAN, &args, |it| _ = it.env("RINGSPAN_SECRET", SECRET));
    let addr = process.read("stderr").split_once("aggregating at ").unwrap().1.to_owned();
    Node { process, addr }
}

fn node(parent: Option<&Node>) -> Node {
    node_at("127.0.0.1:0", parent.map(|parent| &*parent.addr))
}

/// Runs a job with a rank under each of these addresses.
fn job<T: Send>(leaves: &[&str], body: impl Fn(Result<Communicator>) -> T + Sync) -> Vec<T> {
    job_with(SECRET, leaves, body)
}

fn job_with<T: Send>(
    secret: &str,
    leaves: &[&str],
    body: impl Fn(Result<Communicator>) -> T + Sync,
) -> Vec<T> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (addr, mut listener) = (listener.local_addr().unwrap(), Some(listener));
    thread::scope(|scope| {
        let start = |(rank, leaf): (usize, &&str)| {
            let mut config = Config::new(rank, leaves.len(), addr);
            config.aggregation = Aggregation::Nodes(leaf.split(',').map(str::to_owned).collect());
            (config.transport, config.secret) = (Transport::TCP, secret.to_owned());
            (config.algorithm, config.timeout) =
                (Some(Algorithm::Aggregation), Duration::from_secs(60));
            let (listener, body) = (listener.take(), &body);
            scope.spawn(move || match listener {
                Some(listener) => body(Communicator::with_listener(config, listener)),
                None => body(Communicator::new(config)),
            })
        };
        let ranks = Vec::from_iter(leaves.iter().enumerate().map(start));
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn sum(comm: &mut Communicator, len: usize) -> Result<()> {
    let mut data = vec![1u64 << comm.rank(); len];
    comm.all_reduce_in_place(&mut data, Op::Sum)?;
    assert!(data.iter().all(|sum| *sum == (1 << comm.size()) - 1));
    Ok(())
}

fn assert_serves(leaves: &[&str], len: usize) {
    job(leaves, |comm| sum(&mut comm.unwrap(), len).unwrap());
}

#[track_caller]
fn assert_refused(secret: &str, leaves: &[&str], shown: &[&str]) {
    for error in job_with(secret, leaves, |comm| comm.unwrap_err()) {
        let is_shown = shown.iter().all(|part| error.to_string().contains(part));
        assert!(matches!(error, Error::Startup { .. }) && is_shown, "{error}");
    }
}

#[test]
fn a_node_serves_one_job_after_another_in_the_same_memory_and_stops_cleanly() {
    let mut node = node(None);
    let peak_kib = |len| {
        assert_serves(&[&node.addr, &node.addr], len);
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", node.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    let (after_4_mib, after_128_mib) = (peak_kib(1 << 19), peak_kib(1 << 24));
    assert!(after_128_mib < after_4_mib + 2048, "{after_4_mib} KiB, then {after_128_mib}");
    node.process.signal(Signal::SIGTERM);
    assert_eq!(node.process.finish().status.code(), Some(0));
}

#[test]
fn the_next_job_is_served_after_one_is_killed_in_mid_call() {
    let root = node(None);
    let leaf = node(Some(&root));
    for _ in 0..2 {
        let args = "bench allreduce --ranks 3 --transport tcp --sizes 32M -n 100000";
        let mut doomed = Job::start_with(RINGSPAN, &Vec::from_iter(args.split(' ')), |command| {
            command.env("RINGSPAN_AGGREGATION", &leaf.addr).env("RINGSPAN_SECRET", SECRET);
            command.env("RINGSPAN_ALGORITHM", "aggregation");
        });
        eventually("the header", || {
            doomed.read("stdout").contains("aggregation a tree").then_some(())
        });
        thread::sleep(Duration::from_millis(500));
        doomed.signal(Signal::SIGKILL);
        doomed.finish();
        assert_serves(&[&leaf.addr, &root.addr, &leaf.addr], 300_000);
    }
}

#[test]
fn a_node_that_ends_is_named_by_every_rank_and_the_job_goes_on() {
    let endings = [Signal::SIGKILL, Signal::SIGTERM];
    for (victim, signal) in (0..3).flat_map(|victim| endings.map(|signal| (victim, signal))) {
        let top = node(None);
        let middle = node(Some(&top));
        let nodes = [node(Some(&middle)), middle, top];
        let running = Barrier::new(4);
        job(&[0, 0, 1, 2].map(|at| &*nodes[at].addr), |comm| {
            let mut comm = comm.unwrap();
            sum(&mut comm, 10).unwrap();
            if running.wait().is_leader() {
                nodes[victim].process.signal(signal);
            }
            let error = std::iter::repeat_with(|| sum(&mut comm, 200_000)).find_map(Result::err);
            let Some(Error::Aggregation { node, .. }) = &error else { panic!("{error:?}") };
            assert_eq!(*node, format!("aggregation node {}", nodes[victim].addr), "{error:?}");
            let mut comm = comm.shrink().unwrap();
            sum(&mut comm, 200_000).unwrap();
            assert_eq!(comm.size(), 4);
        });
    }
}

#[test]
fn a_stopped_node_is_named_at_the_deadline() {
    let node = node(None);
    let running = Barrier::new(2);
    job(&[&node.addr, &node.addr], |comm| {
        let mut comm = comm.unwrap();
        if running.wait().is_leader() {
            node.process.signal(Signal::SIGSTOP);
        }
        comm.set_timeout(Duration::from_secs(1));
        let error = std::iter::repeat_with(|| sum(&mut comm, 1)).find_map(Result::err).unwrap();
        assert!(error.to_string().contains(&format!("{} has not answered", node.addr)), "{error}");
    });
}

#[test]
fn a_busy_node_refuses_another_job_and_serves_its_own() {
    let root = node(None);
    let [own, other] = [node(Some(&root)), node(Some(&root))];
    job(&[&own.addr, &own.addr], |comm| {
        let mut comm = comm.unwrap();
        let leaf = [&own, &other][comm.rank()];
        let busy = format!("{} is busy", [&own, &root][comm.rank()].addr);
        assert_refused(SECRET, &[&leaf.addr, &leaf.addr], &[&busy, "2 ranks"]);
        sum(&mut comm, 1000).unwrap();
    });
    assert_serves(&[&other.addr, &own.addr], 1000);
}

#[test]
fn a_rank_that_hangs_does_not_keep_a_node_from_the_next_job() {
    let node = node(None);
    let (leaves, replaced) = ([&*node.addr, &*node.addr], Barrier::new(2));
    job(&leaves, |comm| {
        let mut comm = comm.unwrap();
        if comm.rank() == 0 {
            comm.set_timeout(Duration::from_millis(200));
            assert!(matches!(sum(&mut comm, 1), Err(Error::Timeout { .. })));
            let served = std::panic::catch_unwind(|| assert_serves(&leaves, 1000));
            replaced.wait();
            served.unwrap();
        } else {
            replaced.wait();
        }
    });
}

#[test]
fn a_mistake_in_the_set_up_is_named_and_does_the_nodes_no_harm() {
    let (root, other) = (node(None), node(None));
    let leaves = [&*root.addr, &*root.addr];
    assert_refused("another", &leaves, &[&root.addr, "RINGSPAN_SECRET"]);
    assert_refused(SECRET, &[&root.addr, &other.addr], &["1 of the 2 ranks", "--parent"]);
    let twice = format!("{0},{0}", root.addr);
    assert_refused(SECRET, &[&twice, &twice], &["two of the job's trees"]);

    let mut gone = node(None);
    gone.process.signal(Signal::SIGTERM);
    gone.process.finish();
    let orphan = node(Some(&gone));
    assert_refused(SECRET, &[&root.addr, &orphan.addr], &[&gone.addr, "cannot be reached"]);
    let looped = node_at(&gone.addr, Some(&orphan.addr));
    assert_refused(SECRET, &[&looped.addr, &orphan.addr], &["loop"]);
    assert_serves(&leaves, 1000);
}

#[test]
fn bad_addresses_are_named() {
    Job::start(&["aggregator", "--listen", "29500"]).finish().expect(1, "must be host:port");
    let args = ["aggregator", "--listen", "127.0.0.1:0", "--parent", "spine"];
    Job::start(&args).finish().expect(1, "it has no port");
}
