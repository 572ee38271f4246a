//! Which ranks share a node, and what their links cost.

use std::collections::HashMap;

/// The model of one kind of link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkCost {
    /// One way.
    pub(crate) latency_ns: f64,
    /// CPU time for each message.
    pub(crate) message_ns: f64,
    /// Between nodes, the ranks of a node are taken to share this rate.
    pub(crate) bytes_per_ns: f64,
    /// A longer message pays one more latency for its grant.
    pub(crate) eager_bytes: u64,
    /// The core that reduces also moves the bytes, so the two do not overlap.
    pub(crate) is_driven_by_cpu: bool,
}

/// The placement of a group, the same on each of its ranks.
#[derive(Debug)]
pub(crate) struct Topology {
    /// The ranks node by node, with nodes in the order of their lowest ranks.
    pub(super) order: Vec<u32>,
    /// Where each node starts in `order`, and then the length of `order`.
    pub(super) starts: Vec<u32>,
    /// Where each rank is in `order`.
    positions: Vec<u32>,
    /// How many runs of consecutive ranks `order` has.
    pub(super) runs: u32,
    pub(super) smallest_node: u32,
    pub(crate) largest_node: u32,
    pub(super) local: LinkCost,
    pub(crate) remote: LinkCost,
}

impl Topology {
    /// Ranks with equal labels in `node_of` share memory. There is at least one rank.
    pub(crate) fn new(node_of: &[u32], local: LinkCost, remote: LinkCost) -> Topology {
        let mut lowest = HashMap::new();
        let mut by_node: Vec<(u32, u32)> = (0..=u32::MAX)
            .zip(node_of)
            .map(|(rank, label)| (*lowest.entry(label).or_insert(rank), rank))
            .collect();
        by_node.sort_unstable();

        let mut positions = vec![0; by_node.len()];
        let mut starts = Vec::with_capacity(lowest.len() + 1);
        let mut size = 0;
        for &(first, rank) in &by_node {
            if rank == first {
                starts.push(size);
            }
            positions[rank as usize] = size;
            size += 1;
        }
        starts.push(size);

        let order: Vec<u32> = by_node.iter().map(|&(_, rank)| rank).collect();
        let breaks: u32 = order.windows(2).map(|pair| u32::from(pair[0] + 1 != pair[1])).sum();
        let node_sizes = || starts.windows(2).map(|pair| pair[1] - pair[0]);
        Topology {
            smallest_node: node_sizes().min().unwrap_or(1),
            largest_node: node_sizes().max().unwrap_or(1),
            runs: breaks + 1,
            order,
            starts,
            positions,
            local,
            remote,
        }
    }

    pub(super) fn size(&self) -> u32 {
        self.starts[self.starts.len() - 1]
    }

    pub(crate) fn nodes(&self) -> u32 {
        index(self.starts.len() - 1)
    }

    pub(super) fn position(&self, rank: u32) -> u32 {
        self.positions[rank as usize]
    }

    /// The node of `rank`, and its index among that node's ranks.
    pub(crate) fn locate(&self, rank: u32) -> (u32, u32) {
        let position = self.position(rank);
        let node = self.starts.partition_point(|&start| start <= position) - 1;
        (index(node), position - self.starts[node])
    }

    /// The ranks of a node, if this rank is its lowest and so its leader, and otherwise none.
    pub(crate) fn led_by(&self, rank: u32) -> &[u32] {
        let (node, member) = self.locate(rank);
        if member == 0 { self.ranks_of(node) } else { &[] }
    }

    /// The leader of the next node, or after the last of the first.
    pub(crate) fn next_leader(&self, rank: u32) -> u32 {
        self.ranks_of((self.locate(rank).0 + 1) % self.nodes())[0]
    }

    pub(crate) fn ranks_of(&self, node: u32) -> &[u32] {
        let node = node as usize;
        &self.order[self.starts[node] as usize..self.starts[node + 1] as usize]
    }
}

/// Narrows a count of ranks or nodes.
pub(super) fn index(count: usize) -> u32 {
    u32::try_from(count).expect("ranks are numbered in 32 bits")
}
