//! Which ranks share a node, and what their links cost.

use std::collections::HashMap;

/// The model of one kind of link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkCost {
    /// The one-way latency.
    pub(crate) latency_ns: f64,
    /// CPU time for each message.
    pub(crate) message_ns: f64,
    /// The bandwidth. For a link between nodes, the model assumes that the ranks of a node share
    /// it.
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
    order: Vec<u32>,
    /// Where each node starts in `order`, and then the length of `order`.
    starts: Vec<u32>,
    /// Where each rank is in `order`.
    positions: Vec<u32>,
    runs: u32,
    smallest_node: u32,
    largest_node: u32,
    local: LinkCost,
    remote: LinkCost,
}

impl Topology {
    /// Ranks with equal labels in `node_of` share memory. There is at least one rank.
    pub(crate) fn new(node_of: &[u32], local: LinkCost, remote: LinkCost) -> Topology {
        // Sort the ranks by their leaders. The leader of a node is its lowest rank.
        let mut leaders = HashMap::new();
        let mut by_leader: Vec<(u32, u32)> = (0..=u32::MAX)
            .zip(node_of)
            .map(|(rank, label)| (*leaders.entry(label).or_insert(rank), rank))
            .collect();
        by_leader.sort_unstable();

        let (mut order, mut starts) = (Vec::new(), Vec::new());
        let mut positions = vec![0; node_of.len()];
        for (position, (leader, rank)) in (0..).zip(by_leader) {
            if rank == leader {
                starts.push(position);
            }
            positions[rank as usize] = position;
            order.push(rank);
        }
        starts.push(index(order.len()));

        let node_sizes = || starts.windows(2).map(|pair| pair[1] - pair[0]);
        Topology {
            smallest_node: node_sizes().min().unwrap_or(1),
            largest_node: node_sizes().max().unwrap_or(1),
            runs: index(order.chunk_by(|rank, next| rank + 1 == *next).count()),
            order,
            starts,
            positions,
            local,
            remote,
        }
    }

    pub(crate) fn size(&self) -> u32 {
        self.starts[self.starts.len() - 1]
    }

    pub(crate) fn nodes(&self) -> u32 {
        index(self.starts.len() - 1)
    }

    /// The number of ranks on the smallest node.
    pub(super) fn smallest_node(&self) -> u32 {
        self.smallest_node
    }

    /// The number of ranks on the largest node.
    pub(crate) fn largest_node(&self) -> u32 {
        self.largest_node
    }

    /// The links within a node.
    pub(super) fn local(&self) -> LinkCost {
        self.local
    }

    /// The links between nodes.
    pub(crate) fn remote(&self) -> LinkCost {
        self.remote
    }

    /// How many runs of consecutive ranks [`order`](Self::order) has. Rank order has one.
    pub(super) fn runs(&self) -> u32 {
        self.runs
    }

    /// The ranks node by node, or `None` if that is the same as rank order.
    pub(super) fn permutation(&self) -> Option<&[u32]> {
        (self.runs > 1).then_some(&self.order)
    }

    /// The ranks node by node.
    pub(super) fn order(&self) -> &[u32] {
        &self.order
    }

    /// Where each node starts in [`order`](Self::order), and then the number of ranks.
    pub(super) fn starts(&self) -> &[u32] {
        &self.starts
    }

    /// Where `rank` is when the ranks are listed node by node.
    pub(super) fn position(&self, rank: u32) -> u32 {
        self.positions[rank as usize]
    }

    /// The node of `rank`, and its index among that node's ranks.
    pub(crate) fn locate(&self, rank: u32) -> (u32, u32) {
        let position = self.position(rank);
        let node = self.starts.partition_point(|&start| start <= position) - 1;
        (index(node), position - self.starts[node])
    }

    /// The index of `other` among the ranks of the node of `rank`, if they share that node.
    pub(crate) fn local_index(&self, rank: u32, other: u32) -> Option<u32> {
        let (node, member) = self.locate(other);
        (node == self.locate(rank).0).then_some(member)
    }

    /// All ranks of the node of `rank` if it is that node's leader (its lowest rank), and otherwise
    /// none.
    pub(crate) fn led_by(&self, rank: u32) -> &[u32] {
        let (node, member) = self.locate(rank);
        if member == 0 { self.ranks_of(node) } else { &[] }
    }

    /// The leader of the node after that of `rank`. The first node follows the last.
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
