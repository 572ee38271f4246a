//! Takes a rank to its job's rendezvous, with the right secret, and waits for the outcome.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use ringspan_proto::control::{
    Activity, Cause, Event, Identity, Interfaces, KeyFile, Meeting, Notice, Service,
};
use ringspan_proto::{PeerInfo, PeerTable};

use super::config::{Config, nccl};
use super::launcher::{Joiner, Locator};
use super::secret::Secret;
use crate::driver::ABORT_POLL;
use crate::error::{Error, Result};
use crate::failure::report;

/// Once rank 0 has refused a process for each of its missing ranks because of a wrong key, it waits
/// this long for processes with the right key.
const REFUSED_RANK_TIME: Duration = Duration::from_secs(3);

/// What a rank has of a group once the control plane has started it.
pub(crate) struct Membership {
    /// A group that starts as one rank has no control plane.
    pub(crate) service: Option<Service>,
    pub(crate) peer_table: Arc<PeerTable>,
    pub(crate) activity: Activity,
}

impl Membership {
    pub(crate) fn alone(peer_table: Arc<PeerTable>) -> Membership {
        Membership { service: None, peer_table, activity: Activity::default() }
    }

    /// Waits for the start of the service's group. The outer error is that of an abort.
    pub(crate) fn await_start(
        service: Service,
        check_abort: impl Fn() -> Result<()>,
    ) -> Result<std::result::Result<Membership, Cause>> {
        loop {
            match service.wait(ABORT_POLL) {
                Ok(Some(Notice::Event(Event::Started { peer_table, activity, .. }))) => {
                    return Ok(Ok(Membership { service: Some(service), peer_table, activity }));
                }
                Ok(Some(Notice::Event(Event::Failed(failure)))) => return Ok(Err(failure.cause)),
                Err(cause) => return Ok(Err(cause)),
                _ => check_abort()?,
            }
        }
    }
}

/// Joins a job of several ranks.
pub(crate) fn join(
    config: &Config,
    info: &PeerInfo,
    listener: Option<TcpListener>,
) -> Result<Membership> {
    let abort = config.abort.clone().unwrap_or_default();
    let check_abort = || match abort.is_requested() {
        true => Err(report::aborted_start(config.rank, info)),
        false => Ok(()),
    };
    let own = config.rank_info()?;
    let joiner = Joiner {
        rank: own.rank,
        size: own.size,
        job_name: &config.job_name,
        interfaces: config.interfaces()?,
        timeout: config.timeout,
        abort: abort.clone(),
    };
    check_inherited_interfaces(config, &joiner.interfaces)?;
    let discovery = config.discovery().filter(|_| listener.is_none());
    let located = discovery.map(|(launcher, how)| joiner.locate(launcher, how)).transpose();
    let located = check_abort().and(located)?;
    let locator = located.as_ref();
    // The launcher, if it could distribute a secret to ranks whose keys turn out to differ.
    let fallback =
        |secret: &Secret| locator.filter(|it| secret.is_users_key() && it.can_fetch_secret());

    let attempt = |secret: &Secret, listener: Option<TcpListener>| {
        let patience = if fallback(secret).is_some() { Duration::ZERO } else { REFUSED_RANK_TIME };
        let user = nix::unistd::geteuid().as_raw();
        // A caller that binds a listener and chooses a secret does both for this job alone.
        let is_distinct = !config.job_name.is_empty()
            || locator.is_some_and(Locator::is_unique)
            || listener.is_some() && !config.secret.is_empty();
        let identity = Identity {
            key_file: secret.is_users_key().then_some(KeyFile { user, patience }),
            job_name: config.job_name().to_owned(),
            settles: !is_distinct,
            is_root_up: locator.is_some(),
            outage_time: config.link_timeout,
            settings: config.agreed_settings(),
            ..Identity::new(own.rank, own.size, secret.as_bytes(), info.clone(), config.timeout)
        };
        let meeting = if let Some(locator) = locator {
            // An abort ends the search with an error of its own, so check for one afterwards.
            let found = locator.find_root();
            check_abort().and(found)?
        } else {
            let root = config.root(listener.as_ref())?;
            let interfaces = joiner.interfaces.clone();
            Meeting { root, interfaces, listener, conflict: None, guide: None }
        };
        tracing::debug!("rank {} of {} meets the others at {}", own.rank, own.size, meeting.root);
        let service = Service::start(identity, meeting).map_err(Error::system)?;
        Membership::await_start(service, check_abort)
    };

    let mut secret = match locator.and_then(Locator::secret) {
        Some(text) if config.secret.is_empty() => Secret::given(text),
        _ => Secret::of(&config.secret)?,
    };
    let mut outcome = attempt(&secret, listener)?;
    // All ranks get this cause, and so all ask the launcher.
    if let (Err(Cause::Secret(why)), Some(locator)) = (&outcome, fallback(&secret)) {
        let fetched = locator.fetch_secret().map_err(|failure| Error::Startup {
            reason: format!("{why}, and {failure}; {}", secret.advice()),
        });
        secret = Secret::given(check_abort().and(fetched)?);
        outcome = attempt(&secret, None)?;
    }
    outcome.map_err(|cause| match cause {
        Cause::Secret(why) => Error::Startup { reason: format!("{why}; {}", secret.advice()) },
        cause => report::explain_startup(cause),
    })
}

/// Checks that an interface name taken from NCCL's variable matches something. The control plane
/// would notice too, but its error would name our variable instead.
fn check_inherited_interfaces(config: &Config, interfaces: &Interfaces) -> Result<()> {
    let nccl::Alias { ours, nccl: theirs } = nccl::IFNAME;
    let named = Interfaces { names: interfaces.names.clone(), ports: None };
    if config.inherited.has(nccl::IFNAME, &config.ifname)
        && let Err(ringspan_proto::Error::Unavailable(_)) = named.listen(Ipv4Addr::LOCALHOST.into())
    {
        let reason = format!("no interface that is up matches it; {ours}=auto overrides it");
        return Err(Error::setting(theirs, &config.ifname, reason));
    }
    Ok(())
}
