//! What a communicator tells of itself.

use std::time::Duration;

use ringspan_proto::Nic;
use ringspan_proto::transport::Transport;
use ringspan_verbs::Health;

use super::Communicator;
use crate::backend::cpu;
use crate::call::Stats;
use crate::error::Member;
use crate::failure::CallRecord;
use crate::schedule::Algorithm;

/// What a communicator runs on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The links that lead to this rank's peers, such as `shm,verbs`.
    pub transport: String,
    /// The RDMA ports in use.
    pub devices: Vec<String>,
    /// Those ports and the spares, each with its rail and its health.
    pub ports: Vec<PortSummary>,
    /// Why nodes are joined by TCP, if they are although RDMA was allowed.
    pub why_tcp: Option<String>,
    /// Whether the NICs use large plain slices in place, and if not why, such as `registered once`.
    pub slices: Option<String>,
    /// What an aggregation tree serves and why it does not serve more, or `none` and why. Which sizes
    /// go through it is in [`Communicator::algorithms`].
    pub aggregation: String,
    /// The instruction set of the reduction kernels.
    pub kernel: &'static str,
    /// The GPU, and the way in which NICs and neighbours reach it and why, once a call has used one.
    pub gpu: Option<String>,
    /// Each rank, in order.
    pub members: Vec<Member>,
}

/// One of a rank's RDMA ports.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortSummary {
    /// Such as `mlx5_0:1`.
    pub name: String,
    /// The ports of a group that have the same number were found to reach each other at its start.
    /// The numbers need not be consecutive.
    pub rail: Option<u32>,
    /// Whether the rank uses it only for a peer that its other ports do not reach.
    pub is_spare: bool,
    /// What it has counted since the rank opened it, for all processes of its host.
    pub health: Health,
}

impl PortSummary {
    fn new(nic: &Nic) -> PortSummary {
        PortSummary {
            name: nic.to_string(),
            rail: nic.rail(),
            is_spare: nic.is_spare(),
            health: nic.health(),
        }
    }
}

impl Communicator {
    /// The number of the last collective that this rank has completed, or 0. Collectives count from
    /// 1, refused ones included; `split` and `expose` make two each, and send and receive none. `grow` makes
    /// one or more, as many on every rank.
    pub fn last_call(&self) -> u64 {
        self.driver.lock().rank().last_call()
    }

    /// This rank's last 32 calls, oldest first, for a bug report.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.driver.lock().rank().recent_calls()
    }

    /// What this communicator runs on. It reads the ports' counters, which can take milliseconds.
    pub fn summary(&self) -> Summary {
        let transport = if self.size() == 1 { "none".to_owned() } else { self.transport_names() };
        let ports = self.nics().iter().map(PortSummary::new).collect();
        let driver = self.driver.lock();
        let rank = driver.rank();
        let member = |(rank, info)| Member::new(rank, info);
        Summary {
            transport,
            devices: rank.transports().nics().map(ToString::to_string).collect(),
            ports,
            why_tcp: self.why_tcp.clone(),
            slices: rank.transports().iter().find_map(Transport::describe_slices),
            aggregation: self.aggregation.clone(),
            kernel: cpu::instruction_set(),
            gpu: rank.engine().describe_device(rank.transports()),
            members: rank.peer_table().peers.iter().enumerate().map(member).collect(),
        }
    }

    /// Copies, so that no repair of a link waits for the lock while their counters are read.
    fn nics(&self) -> Vec<Nic> {
        self.driver.lock().rank().transports().iter().flat_map(Transport::nics).cloned().collect()
    }

    /// The algorithm for each collective and range of sizes in this group, as a table for people.
    pub fn algorithms(&self) -> String {
        self.driver.lock().rank().engine().describe_algorithms()
    }

    /// The algorithm of the last call.
    pub fn last_algorithm(&self) -> Option<Algorithm> {
        self.driver.lock().rank().engine().algorithm()
    }

    /// What all calls so far have copied, and what they have not had to.
    pub fn stats(&self) -> Stats {
        self.driver.lock().rank().engine().stats()
    }

    /// For each rank, how long calls so far have waited for it, beyond their first microseconds.
    ///
    /// A wait for several peers counts for each. A rank also waits for peers that are themselves
    /// waiting, so the straggler is the one that others wait for and that waits least itself.
    pub fn waits(&self) -> Vec<Duration> {
        self.driver.lock().waits()
    }
}
