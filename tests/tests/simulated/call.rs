//! One call on all ranks, with real data, and what a sequential program says it must give.

use std::fmt::Debug;

use ringspan::sim::Request;
use ringspan::{Number, Op, Result, bf16};

use self::Kind::*;
use crate::job::Job;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    AllReduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    Barrier,
    Reduce,
    Gather,
    Scatter,
    AllToAll,
    AllGatherV,
    ReduceScatterV,
    AllToAllV,
    /// Each rank sends to the one that is `root` ahead.
    SendRecv,
}

pub(crate) const KINDS: [Kind; 13] = [
    AllReduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    Barrier,
    Reduce,
    Gather,
    Scatter,
    AllToAll,
    AllGatherV,
    ReduceScatterV,
    AllToAllV,
    SendRecv,
];

/// An element whose sums do not depend on their order.
pub(crate) trait Value: Number + PartialEq + Debug {
    /// What outputs hold before a call.
    const POISON: Self;
    fn from_hash(hash: u32) -> Self;
    fn plus(self, other: Self) -> Self;
}

impl Value for u32 {
    const POISON: u32 = 0xdead_beef;

    fn from_hash(hash: u32) -> u32 {
        hash
    }

    fn plus(self, other: u32) -> u32 {
        self.wrapping_add(other)
    }
}

/// Exact for up to 36 ranks. In reproducible mode its partial results are wider than itself.
impl Value for bf16 {
    const POISON: bf16 = bf16::NEG_ONE;

    fn from_hash(hash: u32) -> bf16 {
        bf16::from_f32((hash >> 29) as f32)
    }

    fn plus(self, other: bf16) -> bf16 {
        self + other
    }
}

#[derive(Debug)]
pub(crate) struct Call {
    pub(crate) kind: Kind,
    pub(crate) root: usize,
    /// The length of each rank's shard. Calls without shards work on their sum.
    counts: Vec<usize>,
    /// For an all-to-all, what each rank sends to each, and what it expects from each.
    pub(crate) sends: Vec<Vec<usize>>,
    pub(crate) expects: Vec<Vec<usize>>,
    salt: u32,
}

impl Call {
    /// A call on a vector of about `elems`, with a seeded root and, if it is uneven, seeded counts.
    pub(crate) fn new(job: &mut Job, kind: Kind, elems: usize) -> Call {
        let (ranks, random) = (job.size(), &mut job.random);
        let shard = elems.div_ceil(ranks);
        let mut count = |rank: usize| match kind {
            Barrier => 0,
            AllReduce | Broadcast | Reduce | SendRecv => (elems + rank) / ranks,
            AllGatherV | ReduceScatterV | AllToAllV => {
                usize::from(random.u8(..4) > 0) * random.usize(..=2 * shard)
            }
            _ => shard,
        };
        let mut row = || Vec::from_iter((0..ranks).map(&mut count));
        let counts = row();
        let sends = Vec::from_iter((0..ranks).map(|_| row()));
        let (root, salt) = (random.usize(..ranks), random.u32(..));
        Call { kind, root, counts, sends: Vec::new(), expects: Vec::new(), salt }.with_matrix(sends)
    }

    /// The same all-to-all with other counts, on which all pairs agree.
    pub(crate) fn with_matrix(self, sends: Vec<Vec<usize>>) -> Call {
        let column = |to: usize| sends.iter().map(|row| row[to]).collect();
        Call { expects: (0..sends.len()).map(column).collect(), sends, ..self }
    }

    /// Runs the call, and checks the output of every rank that succeeds.
    pub(crate) fn run<T: Value>(&self, job: &mut Job) -> Vec<Result<()>> {
        let inputs = Vec::from_iter((0..self.counts.len()).map(|rank| self.input::<T>(rank)));
        let sum = self.sum(&inputs);
        let (mut sides, mut expected) = (Vec::new(), Vec::new());
        for (rank, input) in inputs.iter().enumerate() {
            let output = self.output(rank, &inputs, &sum);
            let in_place = match self.kind {
                AllReduce | ReduceScatter | AllGather => job.random.bool(),
                kind => kind == Broadcast,
            };
            let mut before = vec![T::POISON; output.len()];
            match self.kind {
                AllGather if in_place => before[self.shard(rank)].copy_from_slice(input),
                _ if in_place => before.clone_from(input),
                AllToAllV => before.resize(self.expects[rank].iter().sum(), T::POISON),
                _ => {}
            }
            let start =
                if in_place && self.kind == ReduceScatter { self.shard(rank).start } else { 0 };
            sides.push((job.array(rank, input.clone()), job.array(rank, before), in_place));
            expected.push((start, output));
        }
        let requests = sides.iter_mut().enumerate().map(|(rank, (input, output, in_place))| {
            self.request(rank, input.values(), output.values(), *in_place)
        });
        let results = job.run(requests);
        for (rank, (input, output, _)) in sides.iter_mut().enumerate() {
            assert!(input.values() == inputs[rank], "rank {rank}'s input changed in {self:?}");
            if results[rank].is_ok() {
                let (start, expected) = &expected[rank];
                let got = &output.values()[*start..][..expected.len()];
                let wrong = got.iter().zip(expected).position(|(got, expected)| got != expected);
                assert_eq!(wrong, None, "rank {rank} has a wrong element after {self:?}");
            }
        }
        results
    }

    /// Runs a call that must succeed everywhere.
    pub(crate) fn check<T: Value>(&self, job: &mut Job) {
        for (rank, result) in self.run::<T>(job).into_iter().enumerate() {
            result.unwrap_or_else(|error| panic!("rank {rank}: {error}, in {self:?}"));
        }
    }

    fn shard(&self, rank: usize) -> std::ops::Range<usize> {
        part(&self.counts, rank)
    }

    fn input<T: Value>(&self, rank: usize) -> Vec<T> {
        let len = match self.kind {
            AllGather | AllGatherV | Gather => self.counts[rank],
            AllToAll | AllToAllV => self.sends[rank].iter().sum(),
            Scatter if rank != self.root => 0,
            _ => self.counts.iter().sum(),
        };
        let mut random = fastrand::Rng::with_seed(u64::from(self.salt) << 32 | rank as u64);
        (0..len).map(|_| T::from_hash(random.u32(..))).collect()
    }

    fn sum<T: Value>(&self, inputs: &[Vec<T>]) -> Vec<T> {
        let add = |sum: Vec<T>, input: &Vec<T>| {
            sum.iter().zip(input).map(|(sum, value)| sum.plus(*value)).collect()
        };
        inputs[1..].iter().fold(inputs[0].clone(), add)
    }

    fn output<T: Value>(&self, rank: usize, inputs: &[Vec<T>], sum: &[T]) -> Vec<T> {
        let ranks = inputs.len();
        match self.kind {
            Reduce | Gather if rank != self.root => Vec::new(),
            AllReduce | Reduce | Barrier => sum.to_vec(),
            ReduceScatter | ReduceScatterV => sum[self.shard(rank)].to_vec(),
            AllGather | AllGatherV | Gather => inputs.concat(),
            Broadcast => inputs[self.root].clone(),
            Scatter => inputs[self.root][self.shard(rank)].to_vec(),
            AllToAll | AllToAllV => {
                let parts = inputs.iter().zip(&self.sends).map(|(all, row)| &all[part(row, rank)]);
                parts.flatten().copied().collect()
            }
            SendRecv => inputs[(rank + ranks - self.root) % ranks].clone(),
        }
    }

    fn request<'a, T: Value>(
        &'a self,
        rank: usize,
        input: &'a [T],
        output: &'a mut [T],
        in_place: bool,
    ) -> Request<'a> {
        let (root, ranks) = (self.root, self.counts.len());
        match self.kind {
            AllReduce if in_place => Request::all_reduce_in_place(output, Op::Sum),
            AllReduce => Request::all_reduce(input, output, Op::Sum),
            ReduceScatter if in_place => Request::reduce_scatter_in_place(output, Op::Sum),
            ReduceScatter => Request::reduce_scatter(input, output, Op::Sum),
            AllGather if in_place => Request::all_gather_in_place(output),
            AllGather => Request::all_gather(input, output),
            Broadcast => Request::broadcast(output, root),
            Barrier => Request::barrier(),
            Reduce => Request::reduce(input, output, Op::Sum, root),
            Gather => Request::gather(input, output, root),
            Scatter => Request::scatter(input, output, root),
            AllToAll => Request::all_to_all(input, output),
            AllGatherV => Request::all_gather_v(input, output, &self.counts),
            ReduceScatterV => Request::reduce_scatter_v(input, output, &self.counts, Op::Sum),
            AllToAllV => {
                Request::all_to_all_v(input, &self.sends[rank], output, &self.expects[rank])
            }
            SendRecv => {
                let (to, from) = ((rank + root) % ranks, (rank + ranks - root) % ranks);
                Request::send_recv(input, to, output, from)
            }
        }
    }
}

/// Where part `index` lies in a packed array.
fn part(counts: &[usize], index: usize) -> std::ops::Range<usize> {
    let start = counts[..index].iter().sum();
    start..start + counts[index]
}
