//! Finds rank 0 with what the job's launcher offers, when the user has given no address.
//!
//! Every launcher yields two things: rank 0's host, and a name for the job. Rank 0 then listens on any
//! free port, and a [`beacon`] tells that port to whoever knows the name.
//!
//! PMI and PMIx can also distribute a secret to the ranks. Under Hydra we use PMI anyway, so it
//! always does. Other launchers are asked only if the ranks turn out to have no key file in common,
//! because an MPI library in the same task needs them too: Slurm's PMI serves only one client, and
//! our PMIx fence must not interleave with the library's own.

mod ancestors;
mod beacon;
mod deadline;
mod detect;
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
use self::deadline::Deadline;
pub(crate) use self::detect::detect;
use crate::driver::AbortHandle;
use crate::error::{Error, Result};

/// Where a job meets if all its ranks are on one host.
const LOOPBACK: &str = "127.0.0.1";

/// What a launcher has told this process.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LaunchInfo {
    /// The launcher's name, for messages.
    pub(crate) launcher: &'static str,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// The environment's name for this launch. It may be empty.
    pub(crate) name: String,
    pub(crate) discovery: Option<Discovery>,
}

/// How a rank learns where rank 0 is.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Discovery {
    /// The environment says.
    Known(RootHost),
    /// Rank 0 publishes its host through the PMI server behind `fd`. `own_host` is the name by which
    /// other hosts can reach this one.
    Pmi { fd: RawFd, own_host: String },
    /// The PMIx server knows the host.
    Pmix { name: String },
}

/// Rank 0's host, and what else is needed to find its port there.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RootHost {
    job: Job,
    /// A port on that host which belongs to the launcher, whether it is bound yet or not.
    reserved: Option<u16>,
    /// The launcher gives no other job this name.
    is_unique: bool,
    spread: Spread,
    secret_channel: Option<SecretChannel>,
}

/// What a launcher says about the hosts of a job.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Spread {
    OneHost,
    SeveralHosts,
    Unknown,
}

/// A launcher's private connection to all ranks, through which it can distribute a secret.
#[derive(Clone, Copy, Debug, PartialEq)]
enum SecretChannel {
    Pmi(RawFd),
    Pmix,
}

#[derive(Clone, Debug, PartialEq)]
struct Job {
    name: String,
    /// The host of rank 0.
    host: String,
}

/// The secret that a launcher has given to this process. All ranks have it, or none does.
static SECRET: OnceLock<String> = OnceLock::new();

/// Finds a rank's job through its launcher.
pub(crate) struct Locator<'a> {
    launcher: &'static str,
    root: RootHost,
    joiner: &'a Joiner<'a>,
}

/// A rank that is about to join its job.
pub(crate) struct Joiner<'a> {
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// The user's own name for the job. It may be empty.
    pub(crate) job_name: &'a str,
    pub(crate) interfaces: Interfaces,
    pub(crate) timeout: Duration,
    pub(crate) abort: AbortHandle,
}

impl Joiner<'_> {
    fn deadline(&self) -> Deadline {
        Deadline::new(self.timeout, &self.abort)
    }

    /// Asks the launcher of this name for rank 0's host.
    pub(crate) fn locate(&self, launcher: &'static str, how: &Discovery) -> Result<Locator<'_>> {
        let failed = |why| self.cannot_meet(launcher, why);
        let root = match how.clone() {
            Discovery::Known(root) => root,
            Discovery::Pmi { fd, own_host } => {
                let own_host = (self.rank == 0).then_some(&own_host);
                let (job, secret) = pmi::job(fd, own_host, &self.deadline()).map_err(failed)?;
                if let Some(secret) = secret {
                    SECRET.get_or_init(|| secret);
                }
                RootHost::unique(job, None)
            }
            Discovery::Pmix { name } => {
                let host = pmix::host_of_rank_0(&self.deadline()).map_err(failed)?;
                RootHost::unique(Job { name, host }, Some(SecretChannel::Pmix))
            }
        };
        let host = &root.job.host;
        tracing::debug!("rank {} has it from {launcher} that rank 0 is on {host}", self.rank);
        Ok(Locator { launcher, root, joiner: self })
    }

    fn cannot_meet(&self, launcher: &str, why: String) -> Error {
        let reason = format!(
            "rank {} cannot meet the others through {launcher}: {why}; RINGSPAN_ADDR names a \
             host:port to meet at instead",
            self.rank
        );
        Error::Startup { reason }
    }
}

impl RootHost {
    /// For a job whose name the launcher gives to no other.
    fn unique(job: Job, secret_channel: Option<SecretChannel>) -> RootHost {
        let spread = if job.host == LOOPBACK { Spread::OneHost } else { Spread::SeveralHosts };
        RootHost { job, reserved: None, is_unique: true, spread, secret_channel }
    }
}

impl Locator<'_> {
    /// Whether the launcher gives no other job this one's name.
    pub(crate) fn is_unique(&self) -> bool {
        self.root.is_unique
    }

    /// The secret that the launcher has distributed already.
    pub(crate) fn secret(&self) -> Option<String> {
        SECRET.get().cloned()
    }

    pub(crate) fn can_fetch_secret(&self) -> bool {
        self.root.secret_channel.is_some()
    }

    /// Has the launcher pass a new secret from rank 0 to the others. All ranks must call this.
    pub(crate) fn fetch_secret(&self) -> std::result::Result<String, String> {
        let deadline = self.joiner.deadline();
        let own_host = (self.joiner.rank == 0).then_some(&self.root.job.host);
        let secret = match self.root.secret_channel {
            Some(SecretChannel::Pmi(fd)) => pmi::job(fd, own_host, &deadline)?.1,
            Some(SecretChannel::Pmix) => Some(pmix::share_secret(own_host.is_some(), &deadline)?),
            None => None,
        };
        let secret = secret.ok_or_else(|| format!("{} has carried none", self.launcher))?;
        Ok(SECRET.get_or_init(|| secret).clone())
    }

    /// On rank 0, listens and starts a beacon. On other ranks, asks that beacon for the port.
    pub(crate) fn find_root(&self) -> Result<Meeting> {
        let Locator { launcher, root, joiner } = self;
        let failed = |why| joiner.cannot_meet(launcher, why);
        let ports = &joiner.interfaces.ports;
        let job = Job { name: format!("{}{}", root.job.name, joiner.job_name), ..root.job.clone() };
        let mut search = Search::new(&job, ports.clone(), root.reserved);
        // Each host may have been told another address for rank 0. Only a loopback address with no
        // sign of a second host is taken at its word.
        let is_confined = match root.spread {
            Spread::OneHost => true,
            Spread::SeveralHosts => false,
            Spread::Unknown => {
                joiner.interfaces.names.is_any() && search.address(1).map_err(failed)?.is_loopback()
            }
        };
        if !is_confined {
            search.allow_aliases();
        }
        let meeting_at = |port| {
            let root = search.address(port).map_err(failed)?;
            let interfaces = joiner.interfaces.clone();
            Ok(Meeting { root, interfaces, listener: None, conflict: None, guide: None })
        };
        if joiner.rank != 0 {
            return meeting_at(search.find(joiner.size, &joiner.deadline()).map_err(failed)?);
        }
        match search.claim().map_err(failed)? {
            Claim::Free(socket) => {
                let ip = socket.local_addr().map_err(Error::system)?.ip();
                let any_name = Interfaces { ports: ports.clone(), ..Default::default() };
                let listener = any_name.listen(ip).map_err(Error::system)?;
                let port = listener.local_addr().map_err(Error::system)?.port();
                let beacon = Box::new(search.start_beacon(socket, port).map_err(Error::system)?);
                Ok(Meeting { listener: Some(listener), guide: Some(beacon), ..meeting_at(port)? })
            }
            Claim::Taken(port) => {
                let conflict = "another job of the same name is starting at this address; make \
                                MASTER_PORT or RINGSPAN_JOB_NAME differ between them";
                Ok(Meeting { conflict: Some(conflict.to_owned()), ..meeting_at(port)? })
            }
        }
    }
}
