//! The names of the algorithms.

use std::fmt;
use std::str::FromStr;

/// A way to run a collective.
///
/// The library chooses one for each call. One that is forced applies to the calls that it can
/// serve, and the rest choose as usual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// Exchanges the whole vector in a logarithmic number of rounds. For small reductions.
    RecursiveDoubling,
    /// Passes pieces from neighbour to neighbour. For large vectors.
    Ring,
    /// Moves as few bytes as the ring in a logarithmic number of rounds. For medium vectors.
    Circulant,
    /// Halves the vector in each round, then doubles it again. For large reproducible reductions.
    HalvingDoubling,
    /// Pipelines half of an allreduce through each of two binary trees. For large groups.
    DoubleTree,
    /// Sends straight to every rank that needs the data. For the ranks of one node.
    OneShot,
    /// An allreduce made of a one-shot reduce-scatter and a one-shot allgather.
    TwoShot,
    /// A tree of radix 2 or 4 around the root of a broadcast, gather or scatter.
    Knomial,
    /// Broadcasts by scattering the vector and then gathering it on every rank.
    ScatterAllGather,
    /// Exchanges with one peer after another. For all-to-all, send and receive.
    Pairwise,
    /// A barrier in a logarithmic number of rounds.
    Dissemination,
    /// One rank of each node talks to the other nodes. For small calls.
    Hierarchical,
    /// Several ranks of each node each take a slice of an allreduce to the other nodes.
    HierarchicalSliced,
    /// One rank of each node talks to an [aggregation tree](crate::Aggregation).
    Aggregation,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Algorithm] = &[
        Self::RecursiveDoubling,
        Self::Ring,
        Self::Circulant,
        Self::HalvingDoubling,
        Self::DoubleTree,
        Self::OneShot,
        Self::TwoShot,
        Self::Knomial,
        Self::ScatterAllGather,
        Self::Pairwise,
        Self::Dissemination,
        Self::Hierarchical,
        Self::HierarchicalSliced,
        Self::Aggregation,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::RecursiveDoubling => "recursive_doubling",
            Self::Ring => "ring",
            Self::Circulant => "circulant",
            Self::HalvingDoubling => "halving_doubling",
            Self::DoubleTree => "double_tree",
            Self::OneShot => "one_shot",
            Self::TwoShot => "two_shot",
            Self::Knomial => "knomial",
            Self::ScatterAllGather => "scatter_all_gather",
            Self::Pairwise => "pairwise",
            Self::Dissemination => "dissemination",
            Self::Hierarchical => "hierarchical",
            Self::HierarchicalSliced => "hierarchical_sliced",
            Self::Aggregation => "aggregation",
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = String;

    /// Reads a name as `Display` writes it, whatever its case, spaces, hyphens and underscores.
    fn from_str(text: &str) -> Result<Self, String> {
        fn letters(text: &str) -> impl Iterator<Item = char> {
            let separates = |c: &char| c.is_whitespace() || matches!(c, '-' | '_');
            text.chars().filter(move |c| !separates(c)).map(|c| c.to_ascii_lowercase())
        }
        let found = Self::ALL.iter().find(|known| letters(known.name()).eq(letters(text)));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|known| known.name()).collect();
            format!("unknown algorithm {text:?}; choose one of {}", names.join(", "))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_back() {
        for &algorithm in Algorithm::ALL {
            assert_eq!(algorithm.to_string().parse(), Ok(algorithm));
        }
        assert_eq!(" Recursive Doubling\n".parse(), Ok(Algorithm::RecursiveDoubling));
        assert_eq!("K-NOMIAL".parse(), Ok(Algorithm::Knomial));
    }

    #[test]
    fn an_unknown_name_lists_the_known_ones() {
        for text in ["", "rin", "rings"] {
            let error = text.parse::<Algorithm>().unwrap_err();
            assert!(Algorithm::ALL.iter().all(|known| error.contains(known.name())), "{error}");
        }
    }
}
