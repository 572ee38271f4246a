//! How long calls have waited for each peer.

use std::time::Duration;

pub(crate) struct Waits {
    peers: Vec<Peer>,
    /// The time up to which the current wait has been charged, in nanoseconds.
    charged: u64,
}

#[derive(Clone, Copy, Default)]
struct Peer {
    total_nanos: u64,
    /// The end of its last charge, so that two steps that wait for it count once.
    charged: u64,
}

impl Waits {
    pub(crate) fn new(ranks: usize) -> Waits {
        Waits { peers: vec![Peer::default(); ranks], charged: 0 }
    }

    pub(crate) fn begin(&mut self, now: Duration) {
        self.charged = u64::try_from(now.as_nanos()).unwrap_or(u64::MAX);
    }

    /// Adds the time since `begin` or the last charge to each of `peers`.
    pub(crate) fn charge(&mut self, now: Duration, peers: impl Iterator<Item = u32>) {
        let since = self.charged;
        self.begin(now);
        for peer in peers {
            if let Some(Peer { total_nanos, charged }) = self.peers.get_mut(peer as usize) {
                *total_nanos += self.charged - since.max(std::mem::replace(charged, self.charged));
            }
        }
    }

    pub(crate) fn totals(&self) -> Vec<Duration> {
        self.peers.iter().map(|peer| Duration::from_nanos(peer.total_nanos)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_charged_once_and_only_while_it_is_awaited() {
        let (mut waits, at) = (Waits::new(3), Duration::from_millis);
        waits.begin(at(10));
        waits.charge(at(13), [1, 1, 2, u32::MAX].into_iter());
        waits.charge(at(15), [2].into_iter());
        waits.begin(at(40));
        waits.charge(at(41), [1].into_iter());
        assert_eq!(waits.totals(), [0, 4, 5].map(at));
    }
}
