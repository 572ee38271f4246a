//! Makes new groups out of a communicator's ranks: by choice, or of those that are left.

use std::net::SocketAddr;

use ringspan_proto::control::Survivors;

use crate::{Aggregation, Communicator, Config, Error, Result, setup};

/// Where a communicator from [`Communicator::shrink`] came from. It is the same on all its ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lineage {
    /// For each rank, its number in the group before.
    pub old_ranks: Vec<usize>,
    /// The number of the last collective of that group that all of them completed, or 0 if there is
    /// none. Some may have completed the next one too. See [`Communicator::last_call`].
    pub last_call: u64,
}

impl From<&Survivors> for Lineage {
    fn from(survivors: &Survivors) -> Lineage {
        let old_ranks = survivors.old_ranks.iter().map(|rank| *rank as usize).collect();
        Lineage { old_ranks, last_call: survivors.last_call }
    }
}

impl Communicator {
    /// Makes a group of the ranks that pass the same `color`, ordered by `key` and then by their
    /// rank here. A rank that passes `None` joins none. All ranks must call this.
    ///
    /// The new communicator has the same settings, and is independent of this one: the two may be
    /// used at once from two threads. It uses SHARP if it can, but no aggregation node.
    ///
    /// # Errors
    ///
    /// As for a collective, or for [`Communicator::new`].
    pub fn split(&mut self, color: Option<usize>, key: usize) -> Result<Option<Communicator>> {
        let mut wishes = vec![[0; 3]; self.size()];
        self.all_gather(&[[usize::from(color.is_some()), color.unwrap_or(0), key]], &mut wishes)?;
        let is_member = |rank: &usize| color.is_some_and(|color| wishes[*rank][..2] == [1, color]);
        let mut members: Vec<usize> = (0..self.size()).filter(is_member).collect();
        members.sort_by_key(|rank| wishes[*rank][2]);

        // The members meet as any group does, at a port of the first of them.
        let address_of =
            |comm: &Communicator, rank: usize| comm.driver.rank.roster.cards[rank].addr;
        let listener = (members.first() == Some(&self.rank())).then(|| {
            let ip = address_of(self, self.rank()).ip();
            let listener = self.config.interfaces()?.listen(ip).map_err(Error::system)?;
            Ok((listener.local_addr().map_err(Error::system)?.port(), listener))
        });
        let port = if let Some(Ok((port, _))) = &listener { *port } else { 0 };
        let mut ports = vec![0; self.size()];
        self.all_gather(&[port], &mut ports)?;
        let listener = listener.transpose()?.map(|(_, listener)| listener);
        let Some(rank) = members.iter().position(|rank| *rank == self.rank()) else {
            return Ok(None);
        };
        let addr = match (address_of(self, members[0]).ip(), ports[members[0]]) {
            (_, 0) => {
                let reason = format!("rank {} cannot listen for its new group", members[0]);
                return Err(Error::Startup { reason });
            }
            (ip, port) if ip.is_unspecified() => {
                let host = self.config.addr.rsplit_once(':').map_or("localhost", |(host, _)| host);
                format!("{host}:{port}")
            }
            (ip, port) => SocketAddr::new(ip, port).to_string(),
        };
        // An aggregation node serves one group at a time, and a switch may have no tree to spare.
        let aggregation = match self.config.aggregation {
            Aggregation::Auto | Aggregation::Sharp => Aggregation::Auto,
            _ => Aggregation::Off,
        };
        let config = Config { rank, size: members.len(), addr, aggregation, ..self.config.clone() };
        Communicator::connect(config, listener).map(Some)
    }

    /// Makes a communicator of the ranks that are left after a failure, in their old order. All of
    /// them must call this, and they agree on the members. [`Communicator::lineage`]
    /// says who those are and how far they had come.
    ///
    /// A rank that still runs but does not come is waited for until the timeout, unless a call has
    /// timed out on it already. A rank that dies meanwhile may be a member; the next call then
    /// fails, and the survivors shrink again. NICs and their addresses are looked up afresh, and
    /// no aggregation tree is used.
    ///
    /// Whatever the outcome, this communicator is of no further use. If it had not failed, calls on
    /// the other ranks end with [`Error::Aborted`].
    ///
    /// # Errors
    ///
    /// [`Error::Excluded`] if the others have gone on without this rank, and [`Error::NoMajority`]
    /// unless more than half of the ranks that are not known to have exited take part. Also if the
    /// links that still work cannot connect this rank.
    pub fn shrink(&mut self) -> Result<Communicator> {
        let (driver, config, lineage) = setup::shrink(&mut self.driver, &self.config)?;
        Ok(Communicator::assemble(driver, config, Some(lineage)))
    }

    /// The origin of a communicator that [`Communicator::shrink`] has made.
    pub fn lineage(&self) -> Option<&Lineage> {
        self.lineage.as_ref()
    }
}
