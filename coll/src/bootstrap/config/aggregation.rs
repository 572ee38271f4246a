//! Which aggregation trees a job may use.

use std::fmt;
use std::str::FromStr;

use ringspan_proto::control::Address;
use ringspan_proto::limits::tree::MAX_TREES;

use crate::error::Error;

/// Where collectives may run besides the hosts. A tree serves a call if it can and is faster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Aggregation {
    /// `auto`: SHARP if it works, and otherwise the hosts.
    #[default]
    Auto,
    /// `off`: only the hosts.
    Off,
    /// `sharp`: SHARP, or the start-up fails.
    Sharp,
    /// The `host:port` of this rank's [aggregation node](crate::Aggregator), or the start-up fails.
    /// With up to 8, each is in a tree of its own, and the trees share large messages.
    Nodes(Vec<String>),
}

impl Aggregation {
    pub(crate) fn nodes(&self) -> Result<Vec<Address>, String> {
        let Aggregation::Nodes(nodes) = self else { return Ok(Vec::new()) };
        if !(1..=MAX_TREES).contains(&nodes.len()) {
            return Err(format!("it must name from 1 to {MAX_TREES} nodes"));
        }
        let parse = |node: &String| {
            node.parse()
                .map_err(|why| format!("it is not auto, off or sharp, and as an address {why}"))
        };
        nodes.iter().map(parse).collect()
    }

    /// The part of this setting that must be equal on all ranks.
    pub(crate) fn kind(&self) -> String {
        match self {
            Aggregation::Nodes(nodes) => format!("a list of {} nodes", nodes.len()),
            other => other.to_string(),
        }
    }
}

impl FromStr for Aggregation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Aggregation, Error> {
        let aggregation = match text.trim().to_ascii_lowercase().as_str() {
            "" | "auto" => Aggregation::Auto,
            "off" | "none" | "0" => Aggregation::Off,
            "sharp" => Aggregation::Sharp,
            _ => {
                let nodes = text.split(',').map(str::trim).filter(|node| !node.is_empty());
                Aggregation::Nodes(nodes.map(str::to_owned).collect())
            }
        };
        aggregation.nodes().map_err(|why| Error::setting("the aggregation", text, why))?;
        Ok(aggregation)
    }
}

impl fmt::Display for Aggregation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Aggregation::Auto => f.write_str("auto"),
            Aggregation::Off => f.write_str("off"),
            Aggregation::Sharp => f.write_str("sharp"),
            Aggregation::Nodes(nodes) => f.write_str(&nodes.join(",")),
        }
    }
}
