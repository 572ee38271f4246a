//! Fills a rank's input, and counts the wrong elements of its output.

#[cfg(test)]
mod tests;

use super::pattern::{Element, Pattern};
use crate::sweep::{Case, Collective};

/// What one rank puts into a call, and must get out of it.
pub(super) struct Check {
    case: Case,
    rank: usize,
    pattern: Pattern,
    /// `case.count`, narrowed.
    count: usize,
}

impl Check {
    /// Calls with different salts have unrelated data.
    pub(super) fn new(case: &Case, rank: usize, salt: u32) -> anyhow::Result<Self> {
        let count = usize::try_from(case.count)?;
        Ok(Self { case: *case, rank, pattern: Pattern::new(case, salt), count })
    }

    pub(super) fn fill(&self, input: &mut [u8]) {
        let value = |position| match self.case.collective.reduces() {
            true => self.pattern.contribution(self.rank, position),
            false => self.pattern.payload(self.rank, position),
        };
        tile(input, &self.one_period(input.len(), value));
    }

    /// Makes every element of `output` wrong, so that one the call does not write is counted.
    pub(super) fn poison(&self, output: &mut [u8]) {
        for (index, shard) in output.chunks_mut(self.shard_bytes()).enumerate() {
            let inverse: Vec<_> = self.expected(index).iter().map(|byte| !byte).collect();
            tile(shard, &inverse);
        }
    }

    pub(super) fn count_wrong(&self, output: &[u8]) -> u64 {
        let width = self.case.dtype.size_of();
        let mut wrong = 0;
        for (index, shard) in output.chunks(self.shard_bytes()).enumerate() {
            let expected = self.expected(index);
            for found in shard.chunks(expected.len()).filter(|found| !expected.starts_with(found)) {
                let pairs = found.chunks(width).zip(expected.chunks(width));
                wrong += pairs.filter(|(found, expected)| found != expected).count() as u64;
            }
        }
        wrong
    }

    /// One period of the shard at `index` in the output. An output that is not made of shards is
    /// a single one.
    fn expected(&self, index: usize) -> Vec<u8> {
        let Case { collective, ranks, root, .. } = self.case;
        let my_shard = self.rank * self.count;
        let (sender, start) = match collective {
            Collective::AllReduce | Collective::Reduce | Collective::Barrier => (None, 0),
            Collective::ReduceScatter => (None, my_shard),
            Collective::AllGather | Collective::Gather => (Some(index), 0),
            Collective::AllToAll => (Some(index), my_shard),
            Collective::Broadcast => (Some(root), 0),
            Collective::Scatter => (Some(root), my_shard),
            Collective::SendRecv => (Some((self.rank + ranks - 1) % ranks), 0),
            uneven => unreachable!("{uneven:?} has no benchmark"),
        };
        self.one_period(self.shard_bytes(), |position| match sender {
            Some(sender) => self.pattern.payload(sender, start + position),
            None => self.pattern.reduced(start + position),
        })
    }

    /// The first period of an array of `bytes`, or all of it if it is shorter.
    fn one_period(&self, bytes: usize, value: impl Fn(usize) -> Element) -> Vec<u8> {
        let width = self.case.dtype.size_of();
        let mut period = vec![0; bytes.min(self.pattern.period() * width)];
        for (position, element) in period.chunks_mut(width).enumerate() {
            element.copy_from_slice(&value(position)[..width]);
        }
        period
    }

    /// Not zero even for a barrier, since it is used to cut slices.
    fn shard_bytes(&self) -> usize {
        self.count.max(1) * self.case.dtype.size_of()
    }
}

/// Fills `array` with copies of `period`.
fn tile(array: &mut [u8], period: &[u8]) {
    for part in array.chunks_mut(period.len().max(1)) {
        part.copy_from_slice(&period[..part.len()]);
    }
}
