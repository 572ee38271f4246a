//! Starts the back end of our own aggregation nodes: each leader joins its trees.

use std::time::{Duration, Instant};

use ringspan_proto::control::Address;
use ringspan_proto::tree::{self, Breach, Hello, Uplink};

use super::{Agreed, Backend, agree};
use crate::aggregator::framing;
use crate::schedule::Menu;
use crate::secret::Secret;
use crate::{Communicator, Error};

/// How long a node may take to start listening, or to be done with its last job.
const RETRY_TIME: Duration = Duration::from_secs(3);
const RETRY_GAP: Duration = Duration::from_millis(50);
/// Sockets would take megabytes more. Sending that far ahead only delays the acknowledgements of the
/// results, which then trail behind and leave the way up idle at the end.
const TCP_PIECES: usize = 8;
const POLL_GAP: Duration = Duration::from_millis(1);

pub(super) fn start(comm: &mut Communicator, patience: Duration) -> Agreed<Backend> {
    let nodes = comm.config.aggregation.nodes().map_err(Error::system)?;
    let trees = (1..).zip(&nodes).last().map_or(0, |(count, _)| count);
    let own_rank = comm.config.seat()?.rank;
    let followers = comm.driver.lock().rank.engine.topology().led_by(own_rank).to_vec();
    let secret = Secret::of(&comm.config)?;
    let mut own = (0..).zip(&nodes).filter(|_| !followers.is_empty());

    // A leader that cannot join must not leave the others waiting for the tree to fill.
    let joined = own.try_for_each(|(tree, node)| {
        join(comm, node, &secret, (tree, trees), &followers, patience)
    });
    if let Err(reason) = agree(comm, joined.map_err(|breach| breach.to_string()))? {
        return Ok(Err(reason));
    }
    let mut uplinks = std::mem::take(&mut comm.driver.lock().uplinks);
    let filled = uplinks.iter_mut().try_for_each(|it| wait(comm, it, Uplink::is_ready, patience));
    comm.driver.lock().rank.trees = uplinks.iter().map(|uplink| uplink.name().to_owned()).collect();
    comm.driver.lock().uplinks = uplinks;
    let mut framing = framing(trees);
    if comm.driver.lock().rank.mesh.nics().next().is_none() {
        let steps_per_piece = 1 + followers.len().next_power_of_two().ilog2() as usize;
        framing.steps_at_once = TCP_PIECES * nodes.len() * steps_per_piece;
    }
    let backend = Backend {
        name: match trees {
            1 => "a tree of aggregation nodes".to_owned(),
            _ => format!("a set of {trees} trees of aggregation nodes"),
        },
        menu: Menu::new(|_| true, |_, _| true),
        framing,
        limits: Vec::new(),
        has_our_kernels: true,
    };
    agree(comm, filled.map(|()| backend).map_err(|breach| breach.to_string()))
}

fn join(
    comm: &mut Communicator,
    node: &Address,
    secret: &Secret,
    tree: (u32, u32),
    followers: &[u32],
    patience: Duration,
) -> Result<(), Breach> {
    let driver = comm.driver.lock();
    let rank = &driver.rank;
    let card = &rank.roster.cards[comm.rank()];
    let hello = Hello {
        job: rank.roster.job,
        size: rank.seat.size,
        tree,
        name: format!("rank {} ({}, pid {})", comm.rank(), card.host, card.pid),
        rank: Some(rank.seat.rank),
        verbs: rank.mesh.nics().next().is_some(),
        tcp: comm.config.transport.tcp,
    };
    drop(driver);
    let start = Instant::now();
    loop {
        let dialled = Uplink::dial(node, secret.as_bytes(), hello.clone(), tree::peer(tree.0));
        let linked = dialled.and_then(|mut uplink| {
            uplink.report(followers);
            wait(comm, &mut uplink, Uplink::is_linked, patience).map(|()| uplink)
        });
        match linked {
            Err(breach) if breach.is_passing && start.elapsed() < RETRY_TIME => {
                std::thread::sleep(RETRY_GAP)
            }
            linked => return linked.map(|uplink| comm.driver.lock().uplinks.push(uplink)),
        }
    }
}

fn wait(
    comm: &mut Communicator,
    uplink: &mut Uplink,
    is_done: fn(&Uplink) -> bool,
    patience: Duration,
) -> Result<(), Breach> {
    let start = Instant::now();
    loop {
        uplink.poll(&mut comm.driver.lock().rank.mesh)?;
        if is_done(uplink) {
            return Ok(());
        } else if comm.driver.lock().startup_abort.as_ref().is_some_and(|it| it.is_requested()) {
            return Err(Breach::new(
                uplink.name(),
                "was not waited for, as the start-up was aborted",
            ));
        } else if start.elapsed() > patience {
            return Err(Breach::new(uplink.name(), format!("has not answered in {patience:?}")));
        }
        std::thread::sleep(POLL_GAP);
    }
}
