//! What a communicator tells of itself.

use std::time::Duration;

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

impl Communicator {
    /// The number of the last collective that this rank has completed, or 0. Collectives count from
    /// 1, refused ones included; `split` makes two, and send and receive none.
    pub fn last_call(&self) -> u64 {
        self.driver.lock().rank().last_call()
    }

    /// This rank's last 32 calls, oldest first, for a bug report.
    pub fn recent_calls(&self) -> Vec<CallRecord> {
        self.driver.lock().rank().recent_calls()
    }

    /// What this communicator runs on.
    pub fn summary(&self) -> Summary {
        let transport = if self.size() == 1 { "none".to_owned() } else { self.transport_names() };
        let driver = self.driver.lock();
        let rank = driver.rank();
        let member = |(rank, info)| Member::new(rank, info);
        Summary {
            transport,
            devices: rank.transports().nics().map(ToString::to_string).collect(),
            aggregation: self.aggregation.clone(),
            kernel: cpu::instruction_set(),
            gpu: rank.engine().describe_device(rank.transports()),
            members: rank.peer_table().peers.iter().enumerate().map(member).collect(),
        }
    }

    /// The algorithm for each collective and range of sizes in this group, as a table for people.
    pub fn algorithms(&self) -> String {
        self.driver.lock().rank().engine().table().to_string()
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
