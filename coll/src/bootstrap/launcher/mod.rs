//! Finds rank 0 with what the job's launcher offers, when the user has given no address.
//!
//! Every launcher yields two things: rank 0's host, and a name for the job. Rank 0 then listens on any
//! free port, and a [`beacon`] tells that port to whoever knows the name.
//!
//! PMI and PMIx can also carry a secret to the ranks. Hydra's PMI is used anyway, and so always does.
//! The others are asked only if the ranks turn out to have no key file in common, because an MPI
//! library in the same task needs them too: Slurm's PMI serves one client, and a fence of PMIx must
//! not fall among the library's own.

mod ancestors;
mod beacon;
mod detect;
mod patience;
#[allow(unsafe_code)]
mod pmi;
#[allow(unsafe_code)]
mod pmix;

use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::time::Duration;

use ringspan_proto::control::{Interfaces, Meeting};

pub(crate) use self::ancestors::{Ancestor, ancestors, is_in_a_batch_script};
use self::beacon::{Claim, Search};
pub(crate) use self::detect::detect;
use self::patience::Patience;
use crate::driver::AbortHandle;
use crate::error::{Error, Result};

/// Where a job meets if all its ranks are on one host.
const LOOPBACK: &str = "127.0.0.1";

/// A process's place in the job that a launcher has started.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Launched {
    pub(crate) by: &'static str,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// What the environment calls this launch, or nothing.
    pub(crate) name: String,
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
        /// The launcher gives no other job this name.
        is_unique: bool,
        spare: Option<Channel>,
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

/// A launcher's private way to all ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Channel {
    Pmi(RawFd),
    Pmix,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Job {
    name: String,
    /// Rank 0's.
    host: String,
}

/// The secret that a launcher has carried to this process. All ranks have it, or none does.
static SECRET: OnceLock<String> = OnceLock::new();

/// A rank that is looking for its job.
pub(crate) struct Seeker<'a> {
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// The user's own name for the job, or nothing.
    pub(crate) job_name: &'a str,
    pub(crate) interfaces: Interfaces,
    pub(crate) timeout: Duration,
    pub(crate) abort: AbortHandle,
}

impl Seeker<'_> {
    fn patience(&self) -> Patience {
        Patience::new(self.timeout, &self.abort)
    }
}

/// A launcher's way to rank 0.
pub(crate) struct Route {
    by: &'static str,
    job: Job,
    reserved: Option<u16>,
    is_unique: bool,
    spare: Option<Channel>,
}

/// Asks the launcher of this name for rank 0's host.
pub(crate) fn follow(by: &'static str, lead: &Lead, seeker: &Seeker<'_>) -> Result<Route> {
    let patience = seeker.patience();
    let failed = |why| cannot_meet(seeker, by, why);
    let route = match lead.clone() {
        Lead::Known { job, reserved, is_unique, spare } => {
            Route { by, job, reserved, is_unique, spare }
        }
        Lead::Pmi { fd, own_host } => {
            let (job, secret) =
                pmi::job(fd, (seeker.rank == 0).then_some(&own_host), &patience).map_err(failed)?;
            secret.into_iter().for_each(|secret| _ = SECRET.set(secret));
            Route { by, job, reserved: None, is_unique: true, spare: None }
        }
        Lead::Pmix { name } => {
            let job = Job { name, host: pmix::host_of_rank_0(&patience).map_err(failed)? };
            Route { by, job, reserved: None, is_unique: true, spare: Some(Channel::Pmix) }
        }
    };
    tracing::debug!("rank {} has it from {by} that rank 0 is on {}", seeker.rank, route.job.host);
    Ok(route)
}

fn cannot_meet(seeker: &Seeker<'_>, by: &str, why: String) -> Error {
    let reason = format!(
        "rank {} cannot meet the others through {by}: {why}; RINGSPAN_ADDR names a host:port to \
         meet at instead",
        seeker.rank
    );
    Error::Startup { reason }
}

impl Route {
    pub(crate) fn is_unique(&self) -> bool {
        self.is_unique
    }

    /// The secret that the launcher has carried already.
    pub(crate) fn secret(&self) -> Option<String> {
        SECRET.get().cloned()
    }

    pub(crate) fn can_fetch_secret(&self) -> bool {
        self.spare.is_some()
    }

    /// Has the launcher carry a new secret from rank 0 to the others. All ranks must call this.
    pub(crate) fn fetch_secret(&self, seeker: &Seeker<'_>) -> std::result::Result<String, String> {
        let (patience, is_root) = (seeker.patience(), seeker.rank == 0);
        let secret = match self.spare {
            Some(Channel::Pmi(fd)) => pmi::job(fd, is_root.then_some(&self.job.host), &patience)?.1,
            Some(Channel::Pmix) => Some(pmix::share_secret(is_root, &patience)?),
            None => None,
        };
        let secret = secret.ok_or_else(|| format!("{} has carried none", self.by))?;
        Ok(SECRET.get_or_init(|| secret).clone())
    }

    /// Listens as rank 0 with a beacon, or asks that beacon for the port.
    pub(crate) fn find_root(&self, seeker: &Seeker<'_>) -> Result<Meeting> {
        let failed = |why| cannot_meet(seeker, self.by, why);
        let interfaces = &seeker.interfaces;
        let name = format!("{}{}", self.job.name, seeker.job_name);
        let job = Job { name, host: self.job.host.clone() };
        let search = Search::new(&job, interfaces.ports.clone(), self.reserved);
        let meeting_at = |port| {
            let (root, interfaces) = (search.address(port).map_err(failed)?, interfaces.clone());
            Ok(Meeting { root, interfaces, listener: None, conflict: None, guide: None })
        };
        if seeker.rank != 0 {
            let patience = seeker.patience();
            return meeting_at(search.find(seeker.size, &patience).map_err(failed)?);
        }
        match search.claim().map_err(failed)? {
            Claim::Free(post) => {
                let ip = post.local_addr().map_err(Error::system)?.ip();
                let any_name = Interfaces { ports: interfaces.ports.clone(), ..Default::default() };
                let listener = any_name.listen(ip).map_err(Error::system)?;
                let port = listener.local_addr().map_err(Error::system)?.port();
                let beacon = search.light(post, port).map_err(Error::system)?;
                Ok(Meeting {
                    listener: Some(listener),
                    guide: Some(Box::new(beacon)),
                    ..meeting_at(port)?
                })
            }
            Claim::Taken(port) => {
                let conflict = "another job of the same name is starting on this host; make \
                                MASTER_PORT or RINGSPAN_JOB_NAME differ between them";
                Ok(Meeting { conflict: Some(conflict.to_owned()), ..meeting_at(port)? })
            }
        }
    }
}
