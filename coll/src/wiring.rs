//! Settles how a group's ranks are connected, from facts that all of them share.

use ringspan_proto::limits::EAGER_BYTES;
use ringspan_proto::{Card, Links, Mailbox, Nic, Roster};

use crate::Transport;
use crate::schedule::{LinkCost, Topology};

// The costs must be the same on every rank, so they are typical ones and not measured here.
const SHM_COST: LinkCost = LinkCost {
    latency_ns: 400.0,
    message_ns: 130.0,
    bytes_per_ns: 10.0,
    eager_bytes: u64::MAX,
    is_driven_by_cpu: true,
};
/// Where ranks outnumber cores, a message waits for its receiver's turn and finds its cache cold.
const CROWDED_SHM_COST: LinkCost = LinkCost { latency_ns: 2000.0, message_ns: 400.0, ..SHM_COST };
const TCP_COST: LinkCost = LinkCost {
    latency_ns: 20_000.0,
    message_ns: 4000.0,
    bytes_per_ns: 1.25,
    eager_bytes: u64::MAX,
    is_driven_by_cpu: true,
};

fn verbs_cost(gbps: u32) -> LinkCost {
    let bytes_per_ns = f64::from(gbps.max(1)) / 8.0;
    LinkCost {
        latency_ns: 1000.0,
        message_ns: 100.0,
        bytes_per_ns,
        eager_bytes: EAGER_BYTES,
        is_driven_by_cpu: false,
    }
}

/// How a job's ranks are connected.
pub(crate) struct Wiring {
    /// For each rank, the lowest one with which it shares memory.
    node_of: Vec<u32>,
    /// Some node has more ranks than its host has CPUs.
    is_crowded: bool,
    /// The rate of the slowest rank's NICs, if nodes are joined by verbs.
    verbs_gbps: Option<u32>,
    /// Why TCP is used though verbs was allowed.
    pub(crate) fallback: Option<String>,
}

impl Wiring {
    /// A function of the roster and an agreed setting, so every rank gets the same answer.
    pub(crate) fn choose(roster: &Roster, transport: Transport) -> Result<Wiring, String> {
        let mut leaders = std::collections::BTreeMap::new();
        let leader = |(rank, card): (u32, &Card)| {
            card.node.map_or(rank, |(node, _)| *leaders.entry(node).or_insert(rank))
        };
        let node_of: Vec<u32> = (0..).zip(&roster.cards).map(leader).collect();
        let mut ranks_on = vec![0; node_of.len()];
        node_of.iter().for_each(|leader| ranks_on[*leader as usize] += 1);
        let is_crowded = ranks_on.iter().zip(&roster.cards).any(|(ranks, card)| *ranks > card.cpus);
        let Some(stranger) = node_of.iter().position(|leader| *leader != 0) else {
            return Ok(Wiring { node_of, is_crowded, verbs_gbps: None, fallback: None });
        };
        let who = |rank: usize| format!("rank {rank} ({})", roster.cards[rank].host);
        let slowest =
            roster.cards.iter().enumerate().try_fold(u32::MAX, |slowest, (rank, card)| {
                let lacking = |why| format!("{} cannot use RDMA: {why}", who(rank));
                card.rdma_gbps.as_ref().map(|gbps| slowest.min(*gbps)).map_err(lacking)
            });
        match slowest {
            Ok(gbps) => Ok(Wiring { node_of, is_crowded, verbs_gbps: Some(gbps), fallback: None }),
            Err(why) if transport.tcp => Ok(Wiring {
                node_of,
                is_crowded,
                verbs_gbps: None,
                fallback: transport.verbs.then_some(why),
            }),
            Err(why) if transport.verbs => {
                Err(format!("the transport is `{transport}`, but {why}"))
            }
            Err(_) => Err(format!(
                "the transport is `{transport}`, but {} cannot share memory with {}; allow verbs or \
                 tcp as well",
                who(stranger),
                who(0)
            )),
        }
    }

    pub(crate) fn topology(&self) -> Topology {
        let local = if self.is_crowded { CROWDED_SHM_COST } else { SHM_COST };
        Topology::new(&self.node_of, local, self.verbs_gbps.map_or(TCP_COST, verbs_cost))
    }

    /// Of what a rank has opened, the links that it is to use.
    pub(crate) fn links(
        &self,
        rank: u32,
        mailbox: Option<Mailbox>,
        nics: Vec<Nic>,
        pairs_per_nic: usize,
    ) -> Links {
        let node = self.node_of[rank as usize];
        let has_neighbour = || self.node_of.iter().filter(|it| **it == node).nth(1).is_some();
        Links {
            mailbox: mailbox.filter(|_| has_neighbour()),
            nics: if self.verbs_gbps.is_some() { nics } else { Vec::new() },
            pairs_per_nic,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::Table;

    /// A job in which each `(ranks, cpus)` is a node.
    fn wiring(nodes: &[(usize, u32)]) -> Wiring {
        let cards = (0..).zip(nodes).flat_map(|(node, &(ranks, cpus))| {
            vec![Card { cpus, ..Card::new(Some((node, 0)), Ok(100)) }; ranks]
        });
        Wiring::choose(&Roster { job: [0; 16], cards: cards.collect() }, Transport::VERBS).unwrap()
    }

    #[test]
    fn one_node_with_more_ranks_than_cpus_crowds_the_job() {
        assert!(!wiring(&[(4, 4), (2, 2)]).is_crowded);
        assert!(wiring(&[(4, 4), (3, 2)]).is_crowded);
    }

    #[test]
    fn crowded_ranks_take_one_step_up_to_a_larger_size() {
        let table =
            |cpus| Table::new(wiring(&[(8, cpus)]).topology().into(), false, None).to_string();
        assert!(table(8).contains("reduce_scatter\n  up to 16 KiB    one_shot"), "{}", table(8));
        assert!(table(2).contains("reduce_scatter\n  up to 112 KiB   one_shot"), "{}", table(2));
    }
}
