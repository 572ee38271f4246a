//! Takes a rank to its job's rendezvous, with the right secret, and waits for the outcome.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use ringspan_proto::control::{
    Activity, Cause, Event, Identity, Interfaces, KeyFile, Meeting, Notice, Service,
};
use ringspan_proto::{PeerInfo, PeerTable};

use super::config::{Config, nccl};
use super::launcher::{self, Route, Seeker};
use super::secret::Secret;
use crate::driver::ABORT_POLL;
use crate::error::{Error, Result};
use crate::failure::report;

/// How long rank 0 waits for a better claimant, once all its missing ranks have been refused for
/// their keys.
const REFUSED_RANK_TIME: Duration = Duration::from_secs(3);

/// A rank's place in a group that the control plane has started.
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
    let seeker = &Seeker {
        rank: own.rank,
        size: own.size,
        job_name: &config.job_name,
        interfaces: config.interfaces()?,
        timeout: config.timeout,
        abort: abort.clone(),
    };
    check_borrowed_interfaces(config, &seeker.interfaces)?;
    let lead = config.lead().filter(|_| listener.is_none());
    let route = lead.map(|(by, lead)| launcher::follow(by, lead, seeker)).transpose();
    let route = check_abort().and(route)?;
    let attempt = Attempt { config, info, seeker, route: route.as_ref() };
    let mut secret = match route.as_ref().and_then(Route::secret) {
        Some(text) if config.secret.is_empty() => Secret::given(text),
        _ => Secret::of(&config.secret)?,
    };
    let mut outcome = attempt.meet(&secret, listener, check_abort)?;
    // All ranks get this cause, and so all ask the launcher.
    if let (Err(Cause::Secret(why)), Some(route)) = (&outcome, attempt.spare_route(&secret)) {
        let fetched = route.fetch_secret(seeker).map_err(|failure| Error::Startup {
            reason: format!("{why}, and {failure}; {}", secret.advice()),
        });
        secret = Secret::given(check_abort().and(fetched)?);
        outcome = attempt.meet(&secret, None, check_abort)?;
    }
    outcome.map_err(|cause| match cause {
        Cause::Secret(why) => Error::Startup { reason: format!("{why}; {}", secret.advice()) },
        cause => report::explain_startup(cause),
    })
}

struct Attempt<'a> {
    config: &'a Config,
    info: &'a PeerInfo,
    seeker: &'a Seeker<'a>,
    route: Option<&'a Route>,
}

impl Attempt<'_> {
    /// The launcher, if it could carry a secret to ranks whose keys turn out to differ.
    fn spare_route(&self, secret: &Secret) -> Option<&Route> {
        self.route.filter(|route| secret.is_users_key() && route.can_fetch_secret())
    }

    fn meet(
        &self,
        secret: &Secret,
        listener: Option<TcpListener>,
        check_abort: impl Fn() -> Result<()>,
    ) -> Result<std::result::Result<Membership, Cause>> {
        let Attempt { config, info, seeker, route } = *self;
        let patience =
            if self.spare_route(secret).is_some() { Duration::ZERO } else { REFUSED_RANK_TIME };
        let user = nix::unistd::geteuid().as_raw();
        // Whoever binds a listener and chooses a secret does both for this job alone.
        let is_distinct = !config.job_name.is_empty()
            || route.is_some_and(Route::is_unique)
            || listener.is_some() && !config.secret.is_empty();
        let identity = Identity {
            key_file: secret.is_users_key().then_some(KeyFile { user, patience }),
            job_name: config.job_name().to_owned(),
            settles: !is_distinct,
            is_root_up: route.is_some(),
            settings: config.agreed_settings(),
            ..Identity::new(
                seeker.rank,
                seeker.size,
                secret.as_bytes(),
                info.clone(),
                config.timeout,
            )
        };
        let meeting = match route {
            Some(route) => {
                let found = route.find_root(seeker);
                check_abort().and(found)?
            }
            None => Meeting {
                root: config.root(listener.as_ref())?,
                interfaces: seeker.interfaces.clone(),
                listener,
                conflict: None,
                guide: None,
            },
        };
        tracing::debug!(
            "rank {} of {} meets the others at {}",
            seeker.rank,
            seeker.size,
            meeting.root
        );
        Membership::await_start(
            Service::start(identity, meeting).map_err(Error::system)?,
            check_abort,
        )
    }
}

/// The control plane would find this out too, but would blame our own variable.
fn check_borrowed_interfaces(config: &Config, interfaces: &Interfaces) -> Result<()> {
    let (ours, theirs) = nccl::IFNAME;
    let named = Interfaces { names: interfaces.names.clone(), ports: None };
    if config.borrowed.has(nccl::IFNAME, &config.ifname)
        && let Err(ringspan_proto::Error::Unavailable(_)) = named.listen(Ipv4Addr::LOCALHOST.into())
    {
        let reason = format!("no interface that is up matches it; {ours}=auto overrides it");
        return Err(Error::setting(theirs, &config.ifname, reason));
    }
    Ok(())
}
