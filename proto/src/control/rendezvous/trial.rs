//! A dial to another rank during the rendezvous, which must succeed before the job may start.
//!
//! While it fails, the cause may be an outage, which is to be ridden out, or a firewall or a wrong
//! address, which is to be reported at once. A *witness* tells them apart: a connection of the
//! rendezvous that is open already. If pings that go by it to the callee keep coming straight back,
//! both hosts are on the network.

use std::time::Duration;

use crate::control::dial::DialError;
use crate::control::interface::ConnectionId;
use crate::control::message::Purpose;

/// A ping that takes longer than this may have waited for the end of an outage.
const PROMPT_TIME: Duration = Duration::from_secs(1);
/// How long a dial may fail on a network that works. Both of a peer's addresses are tried in that time.
const PATIENCE: Duration = Duration::from_millis(2500);

/// Who is being dialled.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Relative {
    Parent,
    Child,
    /// The rank that joined just before this one.
    Previous,
}

pub(super) struct Trial {
    pub(super) rank: u32,
    pub(super) relative: Relative,
    pub(super) witness: ConnectionId,
    last_error: Option<String>,
    /// When the ping that is on its way was sent.
    pinged_at: Option<Duration>,
    /// Since when every ping has been answered promptly.
    blocked_since: Option<Duration>,
}

impl Trial {
    pub(super) fn new(rank: u32, relative: Relative, witness: ConnectionId) -> Trial {
        Trial { rank, relative, witness, last_error: None, pinged_at: None, blocked_since: None }
    }

    /// The dial becomes an edge of the tree, unless there is that edge already.
    pub(super) fn purpose(&self) -> Purpose {
        match self.relative {
            Relative::Parent if self.rank != 0 => Purpose::Tree,
            _ => Purpose::Probe,
        }
    }

    /// Takes a failed attempt, and says whether to send a ping.
    pub(super) fn handle_error(&mut self, now: Duration, error: &DialError) -> bool {
        self.last_error = Some(error.to_string());
        let is_due = self.pinged_at.is_none();
        self.pinged_at.get_or_insert(now);
        is_due
    }

    /// Takes the answer to a ping, and says whether the dial is hopeless.
    pub(super) fn handle_pong(&mut self, now: Duration) -> bool {
        let Some(pinged_at) = self.pinged_at.take() else { return false };
        if now.saturating_sub(pinged_at) > PROMPT_TIME {
            self.blocked_since = None;
            return false;
        }
        now.saturating_sub(*self.blocked_since.get_or_insert(now)) >= PATIENCE
    }

    /// The end of a sentence about the dialler, if an attempt has failed.
    pub(super) fn complaint(&self) -> Option<String> {
        Some(format!("cannot reach rank {} at {}", self.rank, self.last_error.as_ref()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_in_which_the_witness_is_silent_does_not_count() {
        let mut trial = Trial::new(1, Relative::Child, 0);
        let mut is_hopeless = |failed_at, answered_at| {
            let error = DialError::Other(std::io::ErrorKind::TimedOut.into());
            assert!(trial.handle_error(Duration::from_secs(failed_at), &error));
            trial.handle_pong(Duration::from_secs(answered_at))
        };
        assert!(!is_hopeless(0, 0) && !is_hopeless(1, 20));
        assert!(!is_hopeless(21, 21) && !is_hopeless(23, 23));
        assert!(is_hopeless(24, 24));
    }
}
