//! Starts the trees of our own aggregation nodes, which each leader joins.

use std::time::{Duration, Instant};

use ringspan_proto::Peer;
use ringspan_proto::control::Address;
use ringspan_proto::tree::{Hello, TreeFailure, Uplink};

use super::aggregator::framing;
use super::vote::{Agreed, StartedTree, agree};
use crate::bootstrap::{Config, Secret};
use crate::driver::Driver;
use crate::error::Error;
use crate::rank::Tree;
use crate::schedule::Capabilities;

/// How long a node may take to start listening, or to be done with its last job.
const RETRY_TIME: Duration = Duration::from_secs(3);
const RETRY_GAP: Duration = Duration::from_millis(50);
/// Sockets would take megabytes more. Sending that far ahead only delays the acknowledgements of the
/// results, which then trail behind and leave the way up idle at the end.
const TCP_PIECES: usize = 8;
const POLL_GAP: Duration = Duration::from_millis(1);

pub(super) fn start(
    driver: &mut Driver,
    config: &Config,
    patience: Duration,
) -> Agreed<StartedTree> {
    let nodes = config.aggregation.nodes().map_err(Error::system)?;
    let trees = u32::try_from(nodes.len()).map_err(Error::system)?;
    let followers = driver.rank().engine().topology().led_by(driver.rank().own().rank).to_vec();
    let secret = Secret::of(&config.secret)?;
    let objection = |failure: TreeFailure| failure.to_string().into();
    let joined = (0..).zip(&nodes).filter(|_| !followers.is_empty()).map(|(tree, node)| {
        let hello = hello(driver, config, (tree, trees));
        join(driver, node, &secret, &hello, &followers, patience)
    });
    // A leader that cannot join must not leave the others waiting for the tree to fill.
    let joined = joined.collect::<Result<Vec<_>, _>>();
    let mut uplinks = match agree(driver, joined.map_err(objection))? {
        Ok(uplinks) => uplinks,
        Err(objection) => return Ok(Err(objection)),
    };
    let filled = uplinks.iter_mut().try_for_each(|it| wait(driver, it, Uplink::is_ready, patience));
    let tree = |uplink: &Uplink| Tree { name: uplink.name().to_owned(), reports_end: true };
    driver.rank_mut().name_trees(uplinks.iter().map(tree).collect());
    driver.set_uplinks(uplinks);
    let mut framing = framing(trees);
    if driver.rank().transports().nics().next().is_none() {
        let steps_per_piece = 1 + followers.len().next_power_of_two().ilog2() as usize;
        framing.steps_at_once = TCP_PIECES * nodes.len() * steps_per_piece;
    }
    let started = StartedTree {
        name: match trees {
            1 => "a tree of aggregation nodes".to_owned(),
            _ => format!("a set of {trees} trees of aggregation nodes"),
        },
        capabilities: Capabilities::new(|_| true, |_, _| true),
        framing,
        limits: Vec::new(),
        has_our_kernels: true,
    };
    agree(driver, filled.map(|()| started).map_err(objection))
}

/// How this leader introduces itself. `tree` is which of the job's trees it joins, and their number.
fn hello(driver: &Driver, config: &Config, tree: (u32, u32)) -> Hello {
    let (own, peer_table) = (driver.rank().own(), driver.rank().peer_table());
    let info = &peer_table.peers[config.rank];
    Hello {
        job: peer_table.job,
        size: own.size,
        tree,
        name: format!("rank {} ({}, pid {})", own.rank, info.host, info.pid),
        rank: Some(own.rank),
        verbs: driver.rank().transports().nics().next().is_some(),
        tcp: config.transport.tcp,
    }
}

fn join(
    driver: &mut Driver,
    node: &Address,
    secret: &Secret,
    hello: &Hello,
    followers: &[u32],
    patience: Duration,
) -> Result<Uplink, TreeFailure> {
    let start = Instant::now();
    loop {
        let dialled =
            Uplink::dial(node, secret.as_bytes(), hello.clone(), Peer::Tree(hello.tree.0));
        let linked = dialled.and_then(|mut uplink| {
            uplink.report(followers);
            wait(driver, &mut uplink, Uplink::is_linked, patience).map(|()| uplink)
        });
        match linked {
            Err(failure) if failure.is_passing && start.elapsed() < RETRY_TIME => {
                std::thread::sleep(RETRY_GAP)
            }
            linked => return linked,
        }
    }
}

fn wait(
    driver: &mut Driver,
    uplink: &mut Uplink,
    is_done: fn(&Uplink) -> bool,
    patience: Duration,
) -> Result<(), TreeFailure> {
    let start = Instant::now();
    loop {
        uplink.poll(driver.rank_mut().transports_mut())?;
        let failure = |reason: &str| Err(TreeFailure::new(uplink.name(), reason));
        if is_done(uplink) {
            return Ok(());
        } else if driver.is_startup_aborted() {
            return failure("was not waited for, as the start-up was aborted");
        } else if start.elapsed() > patience {
            return failure(&format!("has not answered in {patience:?}"));
        }
        std::thread::sleep(POLL_GAP);
    }
}
