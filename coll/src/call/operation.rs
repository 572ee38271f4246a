//! What a call does: its collective, its operator, and its ranks or counts.

use ringspan_element::Op;

use crate::schedule::Collective;

/// What a call does, apart from its arrays and their type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation<'a> {
    /// The kind of call.
    pub collective: Collective,
    /// The operator, which a collective has exactly if it reduces with a built-in one.
    pub op: Option<Op>,
    /// What else the collective takes.
    pub arguments: Arguments<'a>,
}

/// The ranks and counts of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Arguments<'a> {
    None,
    /// For a broadcast, a reduce, a gather or a scatter.
    Root(usize),
    /// The length of each rank's shard, for an uneven allgather or reduce-scatter.
    Counts(&'a [usize]),
    /// Both, for an uneven gather or scatter.
    RootAndCounts(usize, &'a [usize]),
    /// For an uneven all-to-all.
    PairCounts {
        send: &'a [usize],
        recv: &'a [usize],
    },
    /// The same, with the element at which each shard starts. The arrays may have gaps, which the call
    /// does not touch. Shards of the output must not overlap.
    PairRanges {
        send: &'a Ranges<'a>,
        recv: &'a Ranges<'a>,
    },
    /// For a send, a receive or both.
    Peers {
        to: Option<usize>,
        from: Option<usize>,
    },
}

/// Where each rank's shard lies in an array, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranges<'a> {
    /// The length of each.
    pub counts: &'a [usize],
    /// Where each starts. That of an empty shard is ignored.
    pub starts: &'a [usize],
}

impl Ranges<'_> {
    /// The length of the shortest array that holds them all, or the largest length if none can.
    pub fn end(&self) -> usize {
        let shards = self.starts.iter().zip(self.counts).filter(|(_, count)| **count > 0);
        shards.map(|(start, count)| start.saturating_add(*count)).max().unwrap_or(0)
    }
}

impl<'a> Arguments<'a> {
    /// The root, if there is one.
    #[inline]
    pub fn root(self) -> Option<usize> {
        match self {
            Arguments::Root(root) | Arguments::RootAndCounts(root, _) => Some(root),
            _ => None,
        }
    }

    /// The lengths of the shards, if all ranks pass the same ones.
    #[inline]
    pub fn counts(self) -> Option<&'a [usize]> {
        match self {
            Arguments::Counts(counts) | Arguments::RootAndCounts(_, counts) => Some(counts),
            _ => None,
        }
    }
}

impl<'a> Operation<'a> {
    /// A collective with no operator and no further arguments.
    #[inline]
    pub fn new(collective: Collective) -> Self {
        Operation { collective, op: None, arguments: Arguments::None }
    }

    /// Adds the operator.
    #[inline]
    pub fn reducing(self, op: Op) -> Self {
        Operation { op: Some(op), ..self }
    }

    /// Adds the ranks or counts.
    #[inline]
    pub fn with(self, arguments: Arguments<'a>) -> Self {
        Operation { arguments, ..self }
    }

    /// The name of the method of [`Communicator`](crate::Communicator), without `_in_place`.
    pub fn name(&self) -> &'static str {
        self.purpose().name(self.collective)
    }

    pub(super) fn purpose(&self) -> Purpose {
        match self.arguments {
            Arguments::Peers { from: None, .. } => Purpose::Send,
            Arguments::Peers { to: None, .. } => Purpose::Recv,
            _ => Purpose::Itself,
        }
    }
}

/// The method that a user has called, where the collective does not say. Its discriminant is sent.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Itself,
    Split,
    Send,
    Recv,
    Probe,
    Check,
    Expose,
    Grow,
}

impl Purpose {
    /// Every purpose, at the index of its discriminant.
    pub(crate) const ALL: [Purpose; 8] = [
        Self::Itself,
        Self::Split,
        Self::Send,
        Self::Recv,
        Self::Probe,
        Self::Check,
        Self::Expose,
        Self::Grow,
    ];

    pub(crate) fn name(self, collective: Collective) -> &'static str {
        [collective.name(), "split", "send", "recv", "probe", "check", "expose", "grow"]
            [self as usize]
    }

    /// The inverse of [`Purpose::name`]. An unknown name counts as a barrier.
    pub(crate) fn of_method(name: &str) -> (Purpose, Collective) {
        let collective = Collective::ALL.into_iter().find(|it| it.name() == name);
        match name {
            "split" => (Purpose::Split, Collective::AllGather),
            "expose" => (Purpose::Expose, Collective::AllGather),
            "grow" => (Purpose::Grow, Collective::AllReduce),
            "send" => (Purpose::Send, Collective::SendRecv),
            "recv" => (Purpose::Recv, Collective::SendRecv),
            "probe" => (Purpose::Probe, Collective::SendRecv),
            "check" => (Purpose::Check, Collective::SendRecv),
            _ => (Purpose::Itself, collective.unwrap_or(Collective::Barrier)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_method_is_found_by_its_name() {
        for purpose in Purpose::ALL {
            for name in Collective::ALL.map(|collective| purpose.name(collective)) {
                let (purpose, collective) = Purpose::of_method(name);
                assert_eq!(purpose.name(collective), name);
            }
        }
    }
}
