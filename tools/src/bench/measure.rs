//! Times and checks one row. Every rank runs this, and arrives at the same figures.

use std::time::{Duration, Instant};

use anyhow::Result;
use ringspan::{Communicator, Number, bf16, f16};

use super::call::Call;
use super::memory::{Array, Memory};
use super::trace;
use crate::report::{Row, Timing};
use crate::sweep::{Case, Dtype};
use crate::timeline::Timeline;

/// The calls whose time decides how many make a batch.
const PROBE_CALLS: u32 = 2;
/// The most calls in a batch, unless `-n` asks for more.
const MAX_CALLS: f64 = 1e6;

/// How calls are timed.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Method {
    /// One batch of calls back to back, as nccl-tests makes them
    Nccl,
    /// Rewrite the input before each call, untimed; the median of 7 batches, out of place
    Fresh,
}

impl Method {
    /// How many batches are timed, and about how many seconds each takes.
    fn batches(self) -> (usize, f64) {
        match self {
            Self::Nccl => (1, 0.02),
            Self::Fresh => (7, 0.04),
        }
    }
}

/// How the ranks' times become one. The numbers are those of nccl-tests.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Average {
    #[value(alias = "0")]
    Rank0,
    #[value(alias = "1")]
    Mean,
    #[value(alias = "2")]
    Min,
    #[value(alias = "3")]
    Max,
}

impl Average {
    fn of(self, times: &[f64]) -> f64 {
        match self {
            Self::Rank0 => times[0],
            Self::Mean => times.iter().sum::<f64>() / times.len() as f64,
            Self::Min => times.iter().copied().fold(f64::INFINITY, f64::min),
            Self::Max => times.iter().copied().fold(0.0, f64::max),
        }
    }
}

/// How to measure.
#[derive(clap::Args)]
pub(super) struct MeasureArgs {
    /// The kind of buffers
    #[arg(long, value_enum, default_value_t = Memory::Slice)]
    pub(super) memory: Memory,

    /// How calls are timed
    #[arg(long, value_enum, default_value_t = Method::Nccl)]
    pub(super) method: Method,

    /// Timed calls in a batch [default: as many as take 0.02 s; 0.04 s with --method fresh]
    #[arg(short = 'n', long = "iters", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    iterations: Option<u32>,

    /// Untimed calls before those
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value_t = 2)]
    warmups: u32,

    /// Further calls, each with new data, whose results are checked
    #[arg(short = 'c', long = "check", value_name = "N", default_value_t = 1)]
    pub(super) checks: u32,

    /// Whose time to show, by name or as 0 to 3 [default: mean; max with --method fresh]
    #[arg(short = 'a', long, value_name = "WHICH")]
    average: Option<Average>,
}

impl MeasureArgs {
    pub(super) fn average(&self) -> Average {
        self.average.unwrap_or(match self.method {
            Method::Nccl => Average::Mean,
            Method::Fresh => Average::Max,
        })
    }
}

/// Measures rows, one after another.
pub(super) struct Meter<'a> {
    comm: &'a mut Communicator,
    args: &'a MeasureArgs,
    /// The GPU that holds the buffers, if one does.
    gpu: Option<usize>,
    pub(super) trace: Option<Timeline>,
    /// Changes with every fill, so that no call's data is like an earlier one's.
    salt: u32,
}

impl<'a> Meter<'a> {
    pub(super) fn new(
        comm: &'a mut Communicator,
        args: &'a MeasureArgs,
        gpu: Option<usize>,
    ) -> Self {
        Self { comm, args, gpu, trace: None, salt: 0 }
    }

    pub(super) fn measure(&mut self, case: &Case) -> Result<Row> {
        match case.dtype {
            Dtype::I8 => self.measure_as::<i8>(case),
            Dtype::U8 => self.measure_as::<u8>(case),
            Dtype::I16 => self.measure_as::<i16>(case),
            Dtype::U16 => self.measure_as::<u16>(case),
            Dtype::I32 => self.measure_as::<i32>(case),
            Dtype::U32 => self.measure_as::<u32>(case),
            Dtype::I64 => self.measure_as::<i64>(case),
            Dtype::U64 => self.measure_as::<u64>(case),
            Dtype::F16 => self.measure_as::<f16>(case),
            Dtype::Bf16 => self.measure_as::<bf16>(case),
            Dtype::F32 => self.measure_as::<f32>(case),
            Dtype::F64 => self.measure_as::<f64>(case),
        }
    }

    /// The `value` of every rank.
    pub(super) fn collect<T: Number>(&mut self, value: T) -> Result<Vec<T>> {
        let mut values = vec![value; self.comm.size()];
        self.comm.all_gather(&[value], &mut values)?;
        Ok(values)
    }

    fn measure_as<T: Number>(&mut self, case: &Case) -> Result<Row> {
        let rank = self.comm.rank();
        let (input_bytes, output_bytes) = case.buffer_bytes(rank);
        let mut input = Array::<T>::new(self.comm, self.args.memory, input_bytes)?;
        let mut output = Array::<T>::new(self.comm, self.args.memory, output_bytes)?;
        let (input, output) = (input.as_mut_slice(), output.as_mut_slice());
        let on_gpu = |gpu| {
            anyhow::Ok([
                self.comm.alloc_device(gpu, input.len())?,
                self.comm.alloc_device(gpu, output.len())?,
            ])
        };
        let gpu = self.gpu.map(on_gpu).transpose()?;
        let mut call = Call::new(case, rank, input, output, gpu);
        let out_of_place = self.time_and_check(&mut call)?;
        if let Some(timeline) = &mut self.trace {
            timeline.add(case, &trace::record(self.comm, |comm| call.make(comm))?);
        }
        let in_place = call.into_in_place().filter(|_| self.args.method == Method::Nccl);
        let in_place = in_place.map(|mut call| self.time_and_check(&mut call)).transpose()?;
        Ok(Row { case: *case, out_of_place, in_place, modelled: None })
    }

    fn time_and_check<T: Number>(&mut self, call: &mut Call<T>) -> Result<Timing> {
        let check = call.prepare(self.next_salt())?;
        let mut timing = self.time(call)?;
        if self.args.checks == 0 {
            return Ok(timing);
        }
        // Some faults show only when calls follow each other closely, as the timed ones did.
        let repeatable = call.keeps_its_input() && self.args.method == Method::Nccl;
        let mut wrong = if repeatable { call.count_wrong(&check)? } else { 0 };
        for _ in 0..self.args.checks {
            let check = call.prepare(self.next_salt())?;
            call.make(self.comm)?;
            wrong = wrong.max(call.count_wrong(&check)?);
        }
        // The library under test carries the counts, so it gets no chance to lose this rank's.
        let total = self.collect(wrong)?.into_iter().fold(0, u64::saturating_add);
        timing.wrong = Some(total.max(wrong));
        Ok(timing)
    }

    fn time<T: Number>(&mut self, call: &mut Call<T>) -> Result<Timing> {
        let (batches, batch_seconds) = self.args.method.batches();
        self.batch(call, self.args.warmups)?;
        let iterations = match self.args.iterations {
            Some(iterations) => iterations,
            None => {
                let seconds = self.batch(call, PROBE_CALLS)?;
                let slowest = Average::Max.of(&self.collect(seconds)?);
                #[expect(clippy::cast_possible_truncation, reason = "it is at most MAX_CALLS")]
                let calls = (1.0 + batch_seconds / slowest).min(MAX_CALLS) as u32;
                calls
            }
        };
        let (mut times, mut algorithm) = (Vec::new(), None);
        for _ in 0..batches {
            let seconds = self.batch(call, iterations)?;
            algorithm = self.comm.last_algorithm();
            times.push(self.args.average().of(&self.collect(seconds)?));
        }
        times.sort_by(f64::total_cmp);
        let algorithm = algorithm.map(|algorithm| algorithm.to_string());
        Ok(Timing { seconds: times[batches / 2], iterations, wrong: None, algorithm })
    }

    /// Makes `calls` calls after a barrier, and returns this rank's mean time in seconds.
    fn batch<T: Number>(&mut self, call: &mut Call<T>, calls: u32) -> Result<f64> {
        self.comm.barrier()?;
        let mut total = Duration::ZERO;
        match self.args.method {
            Method::Nccl => {
                let start = Instant::now();
                for _ in 0..calls {
                    call.make(self.comm)?;
                }
                total = start.elapsed();
            }
            Method::Fresh => {
                for _ in 0..calls {
                    call.dirty_input();
                    let start = Instant::now();
                    call.make(self.comm)?;
                    total += start.elapsed();
                }
            }
        }
        Ok(total.as_secs_f64() / f64::from(calls.max(1)))
    }

    fn next_salt(&mut self) -> u32 {
        self.salt = self.salt.wrapping_add(1);
        self.salt
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn averages_are_numbered_as_in_nccl_tests() {
        let average = |number| Average::from_str(number, false).unwrap().of(&[2.0, 9.0, 1.0]);
        assert_eq!(["0", "1", "2", "3"].map(average), [2.0, 4.0, 1.0, 9.0]);
    }
}
