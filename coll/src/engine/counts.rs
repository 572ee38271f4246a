//! Prepares an uneven all-to-all whose blocks are forwarded, as they are on isolated rails.
//!
//! First every pair compares its count, by way of an even all-to-all. Then the ranks of each node gather
//! each other's offsets, which they need in order to forward. A rank whose counts are wrong never joins
//! that, so no data moves on its node.

use ringspan_proto::transport::Transports;
use ringspan_proto::{Error, Peer, Tag};

use super::preamble::{self, CountsStage as Stage, describe};
use super::{Engine, Fault};
use crate::call::Request;
use crate::schedule::Layout;

fn counts(offsets: &[u64]) -> impl Iterator<Item = u64> {
    offsets.windows(2).map(|ends| ends[1] - ends[0])
}

impl Engine {
    pub(super) fn compare_counts(&mut self, transports: &mut Transports) -> Result<(), Box<Fault>> {
        let Layout::Pairs { send, .. } = self.call.layout() else { return Ok(()) };
        let size = self.table.topology().size();
        let mut both = Vec::from_iter(counts(send).chain(counts(send)));
        let (own, theirs) = both.split_at_mut(size as usize);
        let call = describe(&Request::all_to_all(own, theirs), self.rank, size);
        let schedule = self.table.schedule(self.rank, &call.signature, call.shape, call.layout());
        self.defer_to(call, preamble::Stage::Counts(Stage::Compare(both)), transports)?;
        self.run(schedule, transports)
    }

    pub(super) fn follow_counts(
        &mut self,
        stage: Stage,
        transports: &mut Transports,
    ) -> Result<(), Box<Fault>> {
        let Layout::Pairs { send, recv, .. } = self.call.layout() else { return Ok(()) };
        let claimed = match stage {
            Stage::Compare(ref both) => &both[both.len() / 2..],
            Stage::Gather(offsets) => {
                self.call.set_offsets_of_node(offsets);
                return self.run(self.schedule(), transports);
            }
        };
        let wrong =
            (0..).zip(counts(recv).zip(claimed)).find(|(_, (ours, theirs))| ours != *theirs);
        if let Some((peer, (ours, theirs))) = wrong {
            let [ours, theirs] = [ours, *theirs].map(|len| {
                let Tag { seq, mut signature } = self.tags.recv;
                signature.len = len;
                Tag { seq, signature }
            });
            return Err(Fault::new(Some(Peer::Rank(peer)), Some(ours), Error::Mismatch(theirs)));
        }
        let topology = self.table.topology();
        let mut offsets = [send, recv].concat();
        let steps = self.table.node_gather_steps(self.rank, size_of_val(&offsets[..]) as u64);
        offsets = offsets.repeat(topology.ranks_of(topology.locate(self.rank).0).len());
        let call = describe(&Request::broadcast(&mut offsets, 0), self.rank, topology.size());
        self.defer_to(call, preamble::Stage::Counts(Stage::Gather(offsets)), transports)?;
        self.feed.start_with(steps);
        self.begin_steps(transports)
    }
}
