//! The description of a node. Rates are in bytes a nanosecond, which is GB/s.

/// What work costs on each node.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Machine {
    /// The CPU time to post a request, to a NIC or to a neighbour.
    pub post_ns: f64,
    /// The CPU time to take a completion.
    pub completion_ns: f64,
    /// The CPU time of a poll that finds nothing.
    pub empty_poll_ns: f64,
    /// The time that a flag takes between two ranks of a node.
    pub flag_ns: f64,
    /// The CPU time to register memory with one NIC, apart from its bytes.
    pub register_ns: f64,
    /// How fast the bytes are registered.
    pub register_bytes_per_ns: f64,
    /// The rates of one thread, and that of all the node's memory traffic.
    pub cpu: Rates,
    /// Each rank's GPU, if it has one. That needs the `cuda` feature, but no driver.
    pub gpu: Option<GpuCosts>,
}

/// How fast a CPU thread or a GPU handles payload.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Rates {
    /// Copying.
    pub copy_bytes_per_ns: f64,
    /// Reducing two operands, counted by the output.
    pub reduce_bytes_per_ns: f64,
    /// All reads and writes of its memory together, those of NICs too.
    pub memory_bytes_per_ns: f64,
}

/// What work costs on a GPU.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GpuCosts {
    /// Those of work on its own memory.
    pub rates: Rates,
    /// The rate at which it reads all its neighbours together, and at which they read it.
    pub neighbour_bytes_per_ns: f64,
    /// The rate to host memory, and that from it.
    pub host_bytes_per_ns: f64,
    /// The CPU time to launch a kernel or a copy, or to make a stream wait for another.
    pub launch_ns: f64,
    /// The time that each of those takes on its stream before any byte moves.
    pub start_ns: f64,
    /// The time from its end until the host sees that.
    pub notice_ns: f64,
}

impl Machine {
    /// A server whose arrays do not fit in its caches.
    pub const CPU: Machine = Machine {
        post_ns: 80.0,
        completion_ns: 50.0,
        empty_poll_ns: 20.0,
        flag_ns: 300.0,
        register_ns: 16_000.0,
        register_bytes_per_ns: 1.0 / 0.06,
        cpu: Rates {
            copy_bytes_per_ns: 10.0,
            reduce_bytes_per_ns: 5.0,
            memory_bytes_per_ns: 300.0,
        },
        gpu: None,
    };

    /// The same with a GPU like the H100 for each rank, joined by NVLink.
    pub const GPU: Machine = Machine {
        gpu: Some(GpuCosts {
            rates: Rates {
                copy_bytes_per_ns: 1500.0,
                reduce_bytes_per_ns: 1000.0,
                memory_bytes_per_ns: 3000.0,
            },
            neighbour_bytes_per_ns: 370.0,
            host_bytes_per_ns: 50.0,
            launch_ns: 4000.0,
            start_ns: 2000.0,
            notice_ns: 5000.0,
        }),
        ..Machine::CPU
    };

    /// The rates of whatever works on a call's arrays: the GPU if there is one.
    pub fn rates(&self) -> Rates {
        self.gpu.map_or(self.cpu, |gpu| gpu.rates)
    }

    /// The same, to change.
    pub fn rates_mut(&mut self) -> &mut Rates {
        self.gpu.as_mut().map_or(&mut self.cpu, |gpu| &mut gpu.rates)
    }

    /// Names a value that is out of range, if there is one.
    pub(in crate::sim) fn check(&self) -> Result<(), (f64, &'static str)> {
        let of = |it: Rates| [it.copy_bytes_per_ns, it.reduce_bytes_per_ns, it.memory_bytes_per_ns];
        let mut rates =
            [&of(self.cpu)[..], &of(self.rates()), &[self.register_bytes_per_ns]].concat();
        let mut times = vec![
            self.post_ns,
            self.completion_ns,
            self.empty_poll_ns,
            self.flag_ns,
            self.register_ns,
        ];
        if let Some(gpu) = self.gpu {
            rates.extend([gpu.neighbour_bytes_per_ns, gpu.host_bytes_per_ns]);
            times.extend([gpu.launch_ns, gpu.start_ns, gpu.notice_ns]);
        }
        let rate = rates.into_iter().find(|rate| !(1e-3..=1e6).contains(rate));
        let time = times.into_iter().find(|time| !(0.0..=1e9).contains(time));
        let rate = rate.map(|rate| (rate, "a rate is from 0.001 to 1000000"));
        rate.or(time.map(|time| (time, "a time is from 0 to 1 s"))).map_or(Ok(()), Err)
    }
}
