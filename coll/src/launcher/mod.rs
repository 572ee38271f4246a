//! Finds rank 0 with what the job's launcher offers, when the user has given no address.
//!
//! Every launcher yields two things: rank 0's host, and a name that no other job on that host has.
//! Rank 0 then listens on any free port, and a [`beacon`] tells that port to whoever knows the name.

mod ancestors;
mod beacon;
mod detect;
#[allow(unsafe_code)]
mod pmi;
#[allow(unsafe_code)]
mod pmix;

use std::net::TcpListener;
use std::os::fd::RawFd;
use std::time::Duration;

use ringspan_proto::control::Interfaces;

pub(crate) use self::ancestors::{Ancestor, ancestors, is_in_a_batch_script};
pub(crate) use self::beacon::Beacon;
use self::beacon::Search;
pub(crate) use self::detect::detect;
use crate::{Config, Error, Result};

/// Where a job meets if all its ranks are on one host.
const LOOPBACK: &str = "127.0.0.1";

/// A process's place in the job that a launcher has started.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Launched {
    pub(crate) by: &'static str,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) lead: Option<Lead>,
}

/// What leads to rank 0.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Lead {
    /// The environment has it all.
    Known {
        job: Job,
        /// A port on that host which belongs to the launcher, whether it is bound yet or not.
        reserved: Option<u16>,
    },
    /// Rank 0 passes on what it knows through the PMI server behind a descriptor.
    Pmi {
        fd: RawFd,
        /// What the others can call this host.
        own_host: String,
    },
    /// The PMIx server knows the host.
    Pmix { name: String },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Job {
    name: String,
    /// Rank 0's.
    host: String,
}

impl Lead {
    fn follow(&self, rank: usize, timeout: Duration) -> std::result::Result<Job, String> {
        match self {
            Lead::Known { job, .. } => Ok(job.clone()),
            Lead::Pmi { fd, own_host } => pmi::job(*fd, (rank == 0).then_some(own_host), timeout),
            Lead::Pmix { name } => {
                Ok(Job { name: name.clone(), host: pmix::host_of_rank_0(timeout)? })
            }
        }
    }
}

/// Fills in `config.addr`, if it is empty and the launcher leads to rank 0. That rank then gets its
/// listener, and a beacon to keep until the group has met.
pub(crate) fn find_root(config: &mut Config) -> Result<Option<(TcpListener, Beacon)>> {
    let Some((by, lead)) = config.lead() else { return Ok(None) };
    let (rank, size, timeout) = (config.seat()?.rank, config.seat()?.size, config.timeout);
    let failed = |why| Error::Startup {
        reason: format!(
            "rank {rank} cannot meet the others through {by}: {why}; RINGSPAN_ADDR names a \
             host:port to meet at instead"
        ),
    };
    let job = lead.follow(config.rank, timeout).map_err(failed)?;
    tracing::debug!("rank {rank} has it from {by} that rank 0 is on {}", job.host);
    let reserved = if let Lead::Known { reserved, .. } = lead { *reserved } else { None };
    let ports = config.interfaces()?.ports;
    let search = Search::new(&job, ports.clone(), reserved);
    let (port, root) = if rank == 0 {
        let post = search.claim().map_err(failed)?;
        let ip = post.local_addr().map_err(Error::system)?.ip();
        let listener = Interfaces { ports, ..Default::default() }.listen(ip);
        let listener = listener.map_err(Error::system)?;
        let port = listener.local_addr().map_err(Error::system)?.port();
        (port, Some((listener, search.light(post, port, size).map_err(Error::system)?)))
    } else {
        (search.find(rank, size, timeout).map_err(failed)?, None)
    };
    config.addr = search.address(port).map_err(failed)?.to_string();
    Ok(root)
}

/// A number that no other process, and no other call, is likely to get.
fn nonce() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(std::process::id())
}
