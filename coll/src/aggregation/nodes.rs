//! Starts trees of our own aggregators. The leader of each node joins every tree.

use std::time::{Duration, Instant};

use ringspan_proto::Peer;
use ringspan_proto::tree::{Hello, TreeFailure, Uplink};

use super::aggregator::framing;
use super::vote::{Objection, StartError, StartedTree, agree};
use crate::bootstrap::{Config, Secret};
use crate::driver::Driver;
use crate::error::Error;
use crate::rank::Tree;
use crate::schedule::Capabilities;

/// How long an aggregator may take to start listening, or to finish its previous job.
const RETRY_TIME: Duration = Duration::from_secs(3);
const RETRY_GAP: Duration = Duration::from_millis(50);
/// How many pieces a leader keeps in flight to each tree over TCP. The sockets would accept
/// megabytes more, but sending that far ahead delays the acknowledgements of the results. Those then
/// trail behind, and leave the upward direction idle at the end of the call.
const TCP_PIECES: usize = 8;
const POLL_GAP: Duration = Duration::from_millis(1);

pub(super) fn start(
    driver: &mut Driver,
    config: &Config,
    patience: Duration,
) -> Result<StartedTree, StartError> {
    let addresses = config.aggregation.nodes().map_err(Error::system)?;
    let trees = u32::try_from(addresses.len()).map_err(Error::system)?;
    let (own, peer_table) = (driver.rank().own(), driver.rank().peer_table());
    let followers = driver.rank().engine().topology().led_by(own.rank).to_vec();
    let secret = Secret::of(&config.secret)?;
    let has_nic = driver.rank().transports().nics().next().is_some();
    let info = &peer_table.peers[config.rank];
    let hello = Hello {
        job: peer_table.job,
        size: own.size,
        tree: (0, trees),
        name: format!("rank {} ({}, pid {})", own.rank, info.host, info.pid),
        rank: Some(own.rank),
        verbs: has_nic,
        tcp: config.transport.tcp,
    };
    let mut uplinks = Vec::new();
    let mut to_join = (0..).zip(&addresses).filter(|_| !followers.is_empty());
    let joined = to_join.try_for_each(|(tree, address)| {
        let hello = Hello { tree: (tree, trees), ..hello.clone() };
        let dial = || Uplink::dial(address, secret.as_bytes(), hello.clone(), Peer::Tree(tree));
        join(driver, dial, &followers, patience).map(|uplink| uplinks.push(uplink))
    });
    // Vote now, so that a leader that cannot join does not leave the others waiting for the tree to
    // fill. It stays in the trees that it has joined until then: leaving one would end that tree for
    // the other leaders, whose complaints could hide the cause.
    agree(driver, joined.map_err(Objection::new))?;
    let filled = uplinks.iter_mut().try_for_each(|it| wait(driver, it, Uplink::is_ready, patience));
    let tree = |uplink: &Uplink| Tree { name: uplink.name().to_owned(), reports_end: true };
    driver.rank_mut().name_trees(uplinks.iter().map(tree).collect());
    driver.set_uplinks(uplinks);
    agree(driver, filled.map_err(Objection::new))?;

    let mut framing = framing(trees);
    if !has_nic {
        let steps_per_piece = 1 + followers.len().next_power_of_two().ilog2() as usize;
        framing.steps_at_once = TCP_PIECES * addresses.len() * steps_per_piece;
    }
    let name = match trees {
        1 => "a tree of aggregation nodes".to_owned(),
        _ => format!("a set of {trees} trees of aggregation nodes"),
    };
    let capabilities = Capabilities::new(|_| true, |_, _| true);
    Ok(StartedTree { name, capabilities, framing, limits: Vec::new(), has_our_kernels: true })
}

/// Connects to an aggregator on behalf of `followers`, and retries after a transient failure.
fn join(
    driver: &mut Driver,
    dial: impl Fn() -> Result<Uplink, TreeFailure>,
    followers: &[u32],
    patience: Duration,
) -> Result<Uplink, TreeFailure> {
    let start = Instant::now();
    loop {
        let linked = dial().and_then(|mut uplink| {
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
