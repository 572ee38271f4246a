//! The settings of a communicator.

mod aggregation;
pub(crate) mod env;
pub(crate) mod nccl;
mod nccl_values;
mod transport;

use std::fmt;
use std::net::TcpListener;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use aggregation::Aggregation;
use ringspan_proto::Distance;
use ringspan_proto::NameFilter;
use ringspan_proto::Shelf;
use ringspan_proto::control::{Address, Interfaces};
use ringspan_proto::limits::{MAX_QUEUE_PAIRS, MAX_RANKS, MAX_THREADS};
use ringspan_proto::memory::Keeping;
use ringspan_proto::transport::verbs;
use ringspan_verbs::PortOptions;
pub use transport::Transport;

use super::launcher::{Discovery, LaunchInfo};
use crate::backend::{GpuDirect, cpu};
use crate::call::RankInfo;
use crate::driver::AbortHandle;
use crate::error::{Error, Result};
use crate::schedule::Algorithm;

const LEVEL_RULE: &str = "it must be from 0 to 15";
const PORTS_RULE: &str = "write it as first-last, from 1 to 65535";

/// The settings of a communicator. Each field names the variable that [`Config::from_env`] reads it
/// from. `size`, `transport`, `reproducible`, `algorithm`, `sharp_in_place` and the kind of `aggregation` must be the
/// same on every rank.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// `RINGSPAN_RANK`: this process's number in the group, from 0.
    pub rank: usize,
    /// `RINGSPAN_SIZE`: how many ranks the group has, at most 1,048,576.
    pub size: usize,
    /// `RINGSPAN_ADDR`: the `host:port` at which rank 0 listens. If it is empty, the launcher that
    /// [`Config::from_env`] has found leads the ranks there. A group of one ignores it.
    pub addr: String,
    /// `RINGSPAN_SECRET`: what a process must know to join. If it is empty, the launcher carries a
    /// random one to the ranks, or they use the key in `~/.ringspan-key`, which is made on first use.
    pub secret: String,
    /// `RINGSPAN_JOB_NAME`: a name that no other job has. It keeps jobs at one address apart, and so
    /// spares the start-up half a second of waiting for ranks that come twice. It is no secret.
    pub job_name: String,
    /// Ends the start-up with [`Error::Aborted`] once it has been used. It does not touch the
    /// communicator, which has [a handle of its own](crate::Communicator::abort_handle).
    pub abort: Option<AbortHandle>,
    /// `RINGSPAN_TIMEOUT`, in seconds: how long a call or the start-up may go without progress.
    /// 600 s by default; [`Duration::MAX`] waits for live peers for ever.
    pub timeout: Duration,
    /// `RINGSPAN_LINK_TIMEOUT`, in seconds: how long two ranks wait for an RDMA link to come back when
    /// they have no other, and how long a host may be unreachable over TCP. 30 s by default.
    pub link_timeout: Duration,
    /// `RINGSPAN_TRANSPORT`: the links that may be used.
    pub transport: Transport,
    /// `RINGSPAN_DEVICE`: the RDMA devices that may be used, as `[^][=]name[:port],...`, or all if it is
    /// empty. A rank takes its share of the fastest and nearest, and keeps others as spares.
    pub device: String,
    /// `RINGSPAN_IFNAME`: interfaces for TCP, in the same syntax. If empty, the one that leads to
    /// rank 0.
    pub ifname: String,
    /// `RINGSPAN_PORTS`, as `first-last`: the TCP ports on which ranks may listen.
    pub ports: Option<RangeInclusive<u16>>,
    /// `RINGSPAN_REPRODUCIBLE`: sum in one order, whatever the length, algorithm or transport.
    pub reproducible: bool,
    /// `RINGSPAN_ALGORITHM`: use this for every call that it can serve.
    pub algorithm: Option<Algorithm>,
    /// `RINGSPAN_AGGREGATION`: the trees through which collectives may run.
    pub aggregation: Aggregation,
    /// Run on the hosts if the trees that `aggregation` names do not work, as a group from `split` does. By
    /// default the start-up fails.
    pub aggregation_is_optional: bool,
    /// `RINGSPAN_AGGREGATION_SECRET`: the secret of aggregation nodes that serve several users. It admits
    /// nobody to a job. If it is empty, nodes share `secret`.
    pub aggregation_secret: String,
    /// `RINGSPAN_SHARP_SHIM`: the path of `libringspan_sharp.so`. By default it is looked for as any
    /// library is, if every rank is on InfiniBand.
    pub sharp_shim: Option<PathBuf>,
    /// `RINGSPAN_SHARP_IN_PLACE`: let SHARP read registered memory where it is, on the host or a GPU. SHARP
    /// cannot cancel, so it may go on reading the input of a call that has failed.
    pub sharp_in_place: bool,
    /// `RINGSPAN_QUEUE_PAIRS`: queue pairs that a connection has on each NIC, from 1 to 16. More
    /// than one spreads a transfer over the routes of a fabric.
    pub queue_pairs: usize,
    /// `RINGSPAN_THREADS`: how many threads share the copies and reductions of a large call, the calling one
    /// included, from 1 to 64. By default as many as the NICs need, on cores that no other rank does.
    pub threads: Option<usize>,
    /// `RINGSPAN_KEEP_REGISTRATIONS`: whether a large plain slice stays registered for later calls. By default
    /// it does where the kernel reports every change to its pages. Linux from 6.13 does not report
    /// `MADV_GUARD_INSTALL`, so there it takes `true`, which promises that the program puts no guard region in
    /// memory that it has given to a call.
    pub keep_registrations: Option<bool>,
    /// `RINGSPAN_GID_INDEX`: the GID to use. By default RoCE v2 over IPv4 is preferred.
    pub gid_index: Option<u8>,
    /// `RINGSPAN_PKEY`: the partition key. By default the first with full membership.
    pub pkey: Option<u16>,
    /// `RINGSPAN_SERVICE_LEVEL`: from 0 to 15; on RoCE, the Ethernet priority.
    pub service_level: u8,
    /// `RINGSPAN_TRAFFIC_CLASS`: on RoCE, the DSCP and ECN byte.
    pub traffic_class: Option<u8>,
    /// `RINGSPAN_GPU`: the GPU that this rank will use, so that it gets the NICs nearest to that. By
    /// default the one whose context is current on the thread, if any. It needs the `cuda` feature.
    pub gpu: Option<usize>,
    /// `RINGSPAN_GPU_DIRECT`: let NICs and other GPUs use GPU memory where they can, as by default. Turn
    /// it off where PCIe access control makes that slow.
    pub gpu_direct: bool,
    /// `RINGSPAN_TRUST_IOMMU`: let them do so even if an IOMMU translates the GPUs' addresses. On some
    /// such hosts that corrupts data, so by default it goes through the host there.
    pub trust_iommu: bool,
    /// Protect registered memory from `fork` on kernels that need it, which are those before
    /// Linux 5.12. There it affects every user of libibverbs in the process. It is on by default.
    pub fork_safe: bool,
    /// Devices of a simulated fabric, to use in place of the host's.
    #[cfg(feature = "sim")]
    pub simulated_devices: Vec<ringspan_verbs::Device>,
    /// How many of those, the last ones, are spares.
    #[cfg(feature = "sim")]
    pub(crate) simulated_spares: usize,
    pub(super) launched: Option<LaunchInfo>,
    pub(crate) known_trees: aggregation::KnownTrees,
    pub(super) inherited: nccl::Inherited,
    /// Set in the settings of a group that has started, from which its subgroups take theirs.
    pub(crate) job_shared: Option<JobShared>,
}

/// What the groups of a job share in one process.
#[derive(Clone, Default)]
pub(crate) struct JobShared {
    pub(crate) scratch: Shelf<cpu::Block>,
    pub(crate) helpers: Shelf<cpu::Helpers>,
    pub(crate) slots: Shelf<verbs::SlotMemory>,
    /// The threads for a large call, as set or as chosen when the job started. Later groups keep the
    /// number, since they do not see all ranks of the host.
    pub(crate) threads: Option<usize>,
    /// This group comes from a split.
    pub(crate) is_subgroup: bool,
}

impl Config {
    /// The defaults, for one rank of a group whose rank 0 listens at `addr`.
    pub fn new(rank: usize, size: usize, addr: impl ToString) -> Config {
        Config {
            rank,
            size,
            addr: addr.to_string(),
            secret: String::new(),
            aggregation_is_optional: false,
            aggregation_secret: String::new(),
            job_name: String::new(),
            abort: None,
            timeout: Duration::from_secs(600),
            link_timeout: verbs::Options::default().link_timeout,
            transport: Transport::AUTO,
            device: String::new(),
            ifname: String::new(),
            ports: None,
            reproducible: false,
            algorithm: None,
            aggregation: Aggregation::Auto,
            sharp_shim: None,
            sharp_in_place: false,
            queue_pairs: 1,
            threads: None,
            keep_registrations: None,
            gid_index: None,
            pkey: None,
            service_level: 0,
            traffic_class: None,
            gpu: None,
            gpu_direct: true,
            trust_iommu: false,
            fork_safe: true,
            #[cfg(feature = "sim")]
            simulated_devices: Vec::new(),
            #[cfg(feature = "sim")]
            simulated_spares: 0,
            launched: None,
            job_shared: None,
            known_trees: Default::default(),
            inherited: nccl::Inherited::default(),
        }
    }

    /// Reads the `RINGSPAN_*` variables. The rank, the size and the way to rank 0 may come from
    /// `srun`, `mpirun`, `mpiexec` or `torchrun` instead; with none, the group is this process alone.
    /// The site's fabric settings for NCCL count where ours are unset. No other process is contacted yet.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`], for a value that cannot be used or a name that is mistyped.
    pub fn from_env() -> Result<Config> {
        env::read_own()
    }

    /// As [`Config::from_env`], for a caller that knows the rank, the size and the address itself.
    ///
    /// # Errors
    ///
    /// As for [`Config::from_env`]. The three arguments are checked when the group is joined.
    pub fn from_env_as(rank: usize, size: usize, addr: impl ToString) -> Result<Config> {
        Ok(Config { rank, size, addr: addr.to_string(), ..env::read_outside_a_group()? })
    }

    /// The secret that ranks and aggregation nodes prove to each other.
    pub(crate) fn secret_of_nodes(&self) -> &str {
        if self.aggregation_secret.is_empty() { &self.secret } else { &self.aggregation_secret }
    }

    /// The same settings for a rank of another job, which no launcher has started.
    pub(crate) fn for_new_job(
        &self,
        rank: usize,
        size: usize,
        addr: String,
        job_name: String,
        timeout: Duration,
    ) -> Config {
        let known_trees = Default::default();
        Config {
            rank,
            size,
            addr,
            job_name,
            timeout,
            launched: None,
            job_shared: None,
            known_trees,
            aggregation_is_optional: true,
            ..self.clone()
        }
    }

    /// Checks the numeric settings, and returns this rank's number and its group's size.
    pub(crate) fn rank_info(&self) -> Result<RankInfo> {
        let size = u32::try_from(self.size).ok().filter(|size| (1..=MAX_RANKS).contains(size));
        let Some(size) = size else {
            let reason = format!("a group has 1 to {MAX_RANKS} ranks");
            return Err(Error::setting("RINGSPAN_SIZE", self.size, reason));
        };
        let Some(rank) = u32::try_from(self.rank).ok().filter(|rank| *rank < size) else {
            let reason = format!("a group of {size} has ranks 0 to {}", size - 1);
            return Err(Error::setting("RINGSPAN_RANK", self.rank, reason));
        };
        if !(1..=MAX_QUEUE_PAIRS).contains(&self.queue_pairs) {
            let reason = format!("it must be from 1 to {MAX_QUEUE_PAIRS}");
            return Err(Error::setting("RINGSPAN_QUEUE_PAIRS", self.queue_pairs, reason));
        }
        if let Some(threads) = self.threads.filter(|it| !(1..=MAX_THREADS).contains(it)) {
            return Err(Error::setting(
                "RINGSPAN_THREADS",
                threads,
                format!("it must be from 1 to {MAX_THREADS}"),
            ));
        }
        if self.service_level > 15 {
            return Err(Error::setting("RINGSPAN_SERVICE_LEVEL", self.service_level, LEVEL_RULE));
        }
        if self.timeout.is_zero() {
            let reason = "it must be above 0; `inf` waits for ever";
            return Err(Error::setting("RINGSPAN_TIMEOUT", 0, reason));
        }
        let nodes = self.aggregation.nodes();
        nodes.map_err(|why| Error::setting("RINGSPAN_AGGREGATION", &self.aggregation, why))?;
        Ok(RankInfo { rank, size, reproducible: self.reproducible })
    }

    /// What the launcher has said, unless the program has since changed the rank or the size.
    fn launch(&self) -> Option<&LaunchInfo> {
        self.launched.as_ref().filter(|it| (it.rank, it.size) == (self.rank, self.size))
    }

    /// The launcher's name and its way to find rank 0, if no address has been set.
    pub(super) fn discovery(&self) -> Option<(&'static str, &Discovery)> {
        let launch = self.launch().filter(|_| self.addr.is_empty())?;
        Some((launch.launcher, launch.discovery.as_ref()?))
    }

    /// The user's name for the job, or else the launcher's. It may be empty.
    pub(crate) fn job_name(&self) -> &str {
        let launch = self.launch().filter(|_| self.job_name.is_empty());
        launch.map_or(&self.job_name, |launch| &launch.name)
    }

    /// The address at which rank 0 listens.
    pub(crate) fn root(&self, listener: Option<&TcpListener>) -> Result<Address> {
        let addr = match listener {
            Some(listener) => listener.local_addr().map_err(Error::system)?.to_string(),
            None if self.addr.is_empty() => {
                let reason = "no launcher says where rank 0 is; set it to a host:port on that \
                              rank's host, such as node-a:29400";
                return Err(Error::setting("RINGSPAN_ADDR", "", reason));
            }
            None => self.addr.clone(),
        };
        addr.parse().map_err(|reason| Error::setting("RINGSPAN_ADDR", &addr, reason))
    }

    pub(crate) fn interfaces(&self) -> Result<Interfaces> {
        if let Some(ports) = self.ports.as_ref().filter(|it| it.is_empty() || *it.start() == 0) {
            let value = format!("{}-{}", ports.start(), ports.end());
            return Err(Error::setting("RINGSPAN_PORTS", value, PORTS_RULE));
        }
        let names = name_filter("RINGSPAN_IFNAME", &self.ifname)?;
        Ok(Interfaces { names, ports: self.ports.clone() })
    }

    pub(crate) fn device_filter(&self) -> Result<NameFilter> {
        name_filter("RINGSPAN_DEVICE", &self.device)
    }

    /// How ports are addressed. It is public only for the `ringspan` command.
    #[doc(hidden)]
    pub fn port_options(&self) -> PortOptions {
        let &Config { gid_index, pkey, service_level, traffic_class, .. } = self;
        let is_nccls = gid_index == self.inherited.gid_index;
        PortOptions {
            gid_index: gid_index.filter(|_| !is_nccls),
            roce_gid_index: gid_index.filter(|_| is_nccls),
            pkey,
            pkey_index: self.inherited.pkey_index,
            service_level,
            traffic_class,
            ..PortOptions::default()
        }
    }

    /// Whether `NCCL_IB_DISABLE` keeps this rank from its NICs. It is public only for the `ringspan`
    /// command.
    #[doc(hidden)]
    pub fn is_rdma_disabled(&self) -> bool {
        self.inherited.disables_rdma && self.transport == Transport::AUTO
    }

    /// Those of NCCL's variables that count, with their values. It is public only for the `ringspan`
    /// command.
    #[doc(hidden)]
    pub fn nccl_settings(&self) -> &[(&'static str, String)] {
        &self.inherited.sources
    }

    pub(crate) fn gpu_direct_reach(&self) -> GpuDirect {
        // Many CPUs forward transfers between devices at a fraction of the link's rate.
        let usual = GpuDirect::Within(Distance::Switches);
        if self.gpu_direct { self.inherited.gpu_direct.unwrap_or(usual) } else { GpuDirect::Off }
    }

    /// As much of that reach as is safe on this host.
    pub(crate) fn gpu_direct_here(&self) -> GpuDirect {
        let reach = self.gpu_direct_reach();
        if self.trust_iommu { reach } else { reach.unless_translated("/sys".as_ref()) }
    }

    /// The settings of the verbs transport, for a rank or else an aggregation node.
    pub(crate) fn verbs_options(&self, rank: Option<u32>) -> verbs::Options {
        let defaults = verbs::Options::default();
        let JobShared { slots, is_subgroup, threads, .. } =
            self.job_shared.clone().unwrap_or_default();
        verbs::Options {
            slots,
            is_subgroup,
            peer_table: Default::default(),
            rank,
            pairs_per_nic: self.queue_pairs,
            ack_timeout: self.inherited.ack_timeout.unwrap_or(defaults.ack_timeout),
            retries: self.inherited.retries.unwrap_or(defaults.retries),
            adaptive_routing: self.inherited.adaptive_routing,
            negotiates_ece: self.inherited.negotiates_ece.unwrap_or(defaults.negotiates_ece),
            link_timeout: self.link_timeout,
            keeping: self.keeping(),
            threads: threads.or(self.threads).unwrap_or(1),
            has_neighbours: false,
        }
    }

    fn keeping(&self) -> Keeping {
        match self.keep_registrations {
            // Simulated NICs take the unmapping of registered memory for a fault.
            #[cfg(feature = "sim")]
            None if !self.simulated_devices.is_empty() => Keeping::Never,
            None => Keeping::IfReported,
            Some(true) => Keeping::IfReportedButForGuards,
            Some(false) => Keeping::Never,
        }
    }

    /// The settings that must be equal on all ranks, as names and values.
    pub(crate) fn agreed_settings(&self) -> Vec<(String, String)> {
        let settings = [
            ("RINGSPAN_TRANSPORT", self.transport.to_string()),
            ("RINGSPAN_REPRODUCIBLE", u8::from(self.reproducible).to_string()),
            ("RINGSPAN_ALGORITHM", self.algorithm.map_or("auto".into(), |it| it.to_string())),
            ("RINGSPAN_AGGREGATION", self.aggregation.kind()),
            ("RINGSPAN_SHARP_IN_PLACE", u8::from(self.sharp_in_place).to_string()),
        ];
        settings.map(|(name, value)| (name.to_owned(), value)).into()
    }
}

fn name_filter(variable: &'static str, text: &str) -> Result<NameFilter> {
    text.parse().map_err(|reason| Error::setting(variable, text, reason))
}

/// Leaves out the secret, since configurations end up in logs.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .field("addr", &self.addr)
            .field("job_name", &self.job_name)
            .field("launcher", &self.launched.as_ref().map(|launched| launched.launcher))
            .field("timeout", &self.timeout)
            .field("link_timeout", &self.link_timeout)
            .field("transport", &self.transport)
            .field("device", &self.device)
            .field("ifname", &self.ifname)
            .field("ports", &self.ports)
            .field("reproducible", &self.reproducible)
            .field("algorithm", &self.algorithm)
            .field("aggregation", &self.aggregation)
            .field("sharp_shim", &self.sharp_shim)
            .field("sharp_in_place", &self.sharp_in_place)
            .field("queue_pairs", &self.queue_pairs)
            .field("threads", &self.threads)
            .field("keep_registrations", &self.keep_registrations)
            .field("port", &self.port_options())
            .field("gpu", &self.gpu)
            .field("gpu_direct", &self.gpu_direct)
            .field("trust_iommu", &self.trust_iommu)
            .field("fork_safe", &self.fork_safe)
            .finish_non_exhaustive()
    }
}
