//! A cluster that checks the fabric's record when it ends, and the arrays that its ranks pass.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use ringspan::Buffer;
use ringspan::sim::{Cluster, Options};

/// Options for a scrambling fabric that moves every byte.
pub(crate) fn seeded(ranks: usize, seed: u64) -> Options {
    let mut options = Options::new(ranks);
    options.fabric.seed = seed;
    options
}

pub(crate) struct Job {
    cluster: Cluster,
    pub(crate) options: Options,
    /// For the test's own choices.
    pub(crate) random: fastrand::Rng,
}

impl Job {
    pub(crate) fn start(options: &Options) -> Job {
        let cluster = Cluster::new(options).unwrap_or_else(|error| panic!("{options:?}: {error}"));
        let random = fastrand::Rng::with_seed(options.fabric.seed);
        Job { cluster, options: options.clone(), random }
    }

    /// For each rank, what each of its NICs has sent so far.
    pub(crate) fn bytes_sent(&self) -> Vec<Vec<u64>> {
        let sent = |device| self.fabric().stats(device).bytes_sent;
        (0..self.size()).map(|rank| self.devices(rank).iter().map(sent).collect()).collect()
    }

    /// For each rank, which of its NICs have sent more than probes and grants since then.
    pub(crate) fn carriers_since(&self, before: &[Vec<u64>]) -> Vec<Vec<bool>> {
        let row = |(now, before): (Vec<u64>, &Vec<u64>)| {
            now.iter().zip(before).map(|(now, before)| now - before >= 64 << 10).collect()
        };
        self.bytes_sent().into_iter().zip(before).map(row).collect()
    }

    /// A `Buffer` or a plain slice, as the seed has it.
    pub(crate) fn array<T: Pod>(&mut self, rank: usize, values: Vec<T>) -> Array<T> {
        let buffer = self.random.bool().then(|| self.alloc(rank, values.len()));
        // A rank that never started has nothing to allocate with.
        let Some(Ok(mut buffer)) = buffer else { return Array::Slice(values) };
        buffer.copy_from_slice(&values);
        Array::Buffer(buffer)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let (seed, violations) = (self.options.fabric.seed, self.violations());
        if std::thread::panicking() {
            eprintln!("seed {seed}: {:?}\nviolations: {violations:#?}", self.options);
        } else {
            assert!(violations.is_empty(), "seed {seed}: {:?}: {violations:#?}", self.options);
        }
    }
}

impl Deref for Job {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for Job {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

pub(crate) enum Array<T> {
    Slice(Vec<T>),
    Buffer(Buffer<T>),
}

impl<T> Array<T> {
    pub(crate) fn values(&mut self) -> &mut [T] {
        match self {
            Array::Slice(values) => values,
            Array::Buffer(buffer) => buffer,
        }
    }
}
