//! `ringspan bench`: times a collective on real ranks, and checks its results.

mod call;
mod check;
mod measure;
mod memory;
mod pattern;
mod trace;

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ringspan::{Algorithm, Communicator, Config, Transport};

use self::measure::{MeasureArgs, Meter};
use self::memory::{Memory, ensure_room};
use crate::launch::{self, Bind, RunArgs};
use crate::report::{Header, Report, outlive_the_report};
use crate::sweep::{Case, Named, SweepArgs, name_of};
use crate::units::parse_seconds;
use crate::{UsageError, complain, log};

/// Time for rank 0 to save the rows when the benchmark is stopped.
const GRACE: Duration = Duration::from_secs(3);

/// The arguments of `ringspan bench`.
#[derive(clap::Args)]
pub(crate) struct BenchArgs {
    /// Start this many local ranks; without it, be one rank of a job that a launcher started
    #[arg(long, value_name = "N", value_parser = launch::rank_count())]
    ranks: Option<usize>,

    /// Which CPUs each of the --ranks may run on
    #[arg(long, value_enum, default_value_t = Bind::Auto, requires = "ranks")]
    bind: Bind,

    /// The links that may be used: auto, or a list such as shm,verbs [default: RINGSPAN_TRANSPORT]
    #[arg(long, value_name = "LINKS")]
    transport: Option<Transport>,

    /// Use this algorithm wherever it applies
    #[arg(long, value_name = "NAME")]
    algorithm: Option<Algorithm>,

    /// Reduce in one order, whatever the size, algorithm or transport
    #[arg(long)]
    reproducible: bool,

    /// Print the table that picks the algorithm of each call
    #[arg(long)]
    show_algorithms: bool,

    /// How long a call may go without progress [default: RINGSPAN_TIMEOUT]
    #[arg(short = 'T', long, value_name = "SECONDS", value_parser = parse_timeout)]
    timeout: Option<Duration>,

    /// Also write the results to this file; - prints them in place of the table
    #[arg(short = 'J', long, alias = "output_file", value_name = "FILE")]
    json: Option<PathBuf>,

    /// Make one more call of each size, and write all ranks' chunks to this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    #[command(flatten, next_help_heading = "What to call")]
    sweep: SweepArgs,

    #[command(flatten, next_help_heading = "How to measure")]
    measure: MeasureArgs,

    /// Nearly every nccl-tests command line has `-g 1`.
    #[arg(short = 'g', long = "ngpus", hide = true, value_parser = ["1"])]
    _devices_per_rank: Option<String>,

    /// Marks a process that `--ranks` has started.
    #[arg(long, hide = true)]
    launched: bool,
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    match parse_seconds(text)? {
        Duration::ZERO => Err("no call can finish in no time".to_owned()),
        timeout => Ok(timeout),
    }
}

/// Runs the benchmark and returns the status to exit with.
pub(crate) fn run(args: &BenchArgs) -> Result<u8> {
    match args.ranks {
        Some(ranks) if !args.launched => start_ranks(args, ranks),
        _ => be_a_rank(args),
    }
}

/// Runs this same command line on `ranks` local ranks.
fn start_ranks(args: &BenchArgs, ranks: usize) -> Result<u8> {
    // Mistakes are reported here once, not by every rank.
    ensure_room(&args.sweep.cases(ranks)?, &Vec::from_iter(0..ranks))?;
    let program = std::env::current_exe().context("cannot find this program's own file")?;
    let mut command: Vec<OsString> = vec![program.into(), "bench".into(), "--launched".into()];
    command.extend(std::env::args_os().skip(2));
    launch::run(RunArgs { ranks, bind: args.bind, grace: GRACE, keep_going: false, command })
}

fn be_a_rank(args: &BenchArgs) -> Result<u8> {
    log::to_stderr();
    let config = configure(args)?;
    let cases = args.sweep.cases(config.size)?;
    let report = (config.rank == 0).then(|| Report::create(args.json.as_deref(), cases.len()));
    let mut report = report.transpose()?;
    if report.is_none() {
        outlive_the_report().context("cannot take over signals")?;
    }

    let outcome = join_and_measure(args, config, &cases, report.as_mut());
    let finished = report.map_or(Ok(()), |report| report.finish(outcome.as_ref().err()));
    let (mut comm, wrong) = outcome?;
    finished?;
    if wrong > 0 && comm.rank() == 0 {
        complain(format_args!("{wrong} values were wrong"));
    }
    // The launcher stops the job when a rank fails, so none may leave before the report is out.
    comm.barrier()?;
    Ok(u8::from(wrong > 0))
}

fn configure(args: &BenchArgs) -> Result<Config> {
    let mut config = Config::from_env()?;
    if config.size == 1 && !args.launched {
        let advice = "pass --ranks N to start local ranks, or run this under a launcher";
        bail!(UsageError(format!("this process is a job's only rank: {advice}")));
    }
    config.transport = args.transport.unwrap_or(config.transport);
    config.algorithm = args.algorithm.or(config.algorithm);
    config.timeout = args.timeout.unwrap_or(config.timeout);
    config.reproducible |= args.reproducible;
    if matches!(args.measure.memory, Memory::Cuda) && config.gpu.is_none() {
        config.gpu = Some(config.rank % ringspan_gdr::Device::count()?.max(1) as usize);
    }
    Ok(config)
}

/// Measures `cases`, and returns the number of wrong values. Only rank 0 has a `report`.
fn join_and_measure(
    args: &BenchArgs,
    config: Config,
    cases: &[Case],
    mut report: Option<&mut Report>,
) -> Result<(Communicator, u64)> {
    let reproducible = config.reproducible;
    let gpu = config.gpu.filter(|_| matches!(args.measure.memory, Memory::Cuda));
    let create = |path| File::create(path).with_context(|| format!("cannot create {path:?}"));
    let trace_file = args.trace.as_ref().filter(|_| config.rank == 0).map(create).transpose()?;
    let mut comm = Communicator::new(config)?;
    if let Some(gpu) = gpu {
        // A first call settles how the links reach the GPU, which the header says.
        let mut data = comm.alloc_device::<u8>(gpu, comm.size() << 16)?;
        comm.all_gather_in_place(&mut data)?;
    }
    let header = describe(args, &comm, reproducible);
    let on_this_host = |&rank: &usize| header.hosts[rank].0 == header.hosts[comm.rank()].0;
    ensure_room(cases, &Vec::from_iter((0..comm.size()).filter(on_this_host)))?;
    if let Some(report) = &mut report {
        report.begin(header)?;
    }

    let mut meter = Meter::new(&mut comm, &args.measure, gpu);
    meter.trace = args.trace.as_ref().map(|_| Default::default());
    let mut wrong = 0;
    for case in cases {
        let has_reader = report.as_ref().is_some_and(|report| report.has_reader());
        if meter.collect(u8::from(has_reader))?[0] == 0 {
            break;
        }
        let row = meter.measure(case)?;
        wrong += row.wrong();
        if let Some(report) = &mut report {
            report.add(row)?;
        }
    }
    if let Some((trace, file)) = meter.trace.zip(trace_file) {
        trace.write(file).context("cannot write the trace")?;
    }
    Ok((comm, wrong))
}

fn describe(args: &BenchArgs, comm: &Communicator, reproducible: bool) -> Header {
    let summary = comm.summary();
    Header {
        command: "bench",
        collective: args.sweep.collective.spelling().to_owned(),
        ranks: comm.size(),
        transport: summary.transport,
        kernel: summary.kernel.to_owned(),
        memory: name_of(&args.measure.memory),
        method: name_of(&args.measure.method),
        average: name_of(&args.measure.average()),
        reproducible,
        checks: args.measure.checks,
        model: None,
        aggregation: summary.aggregation,
        devices: summary.devices.into_iter().chain(summary.gpu).collect(),
        hosts: summary.members.into_iter().map(|it| (it.host.into(), it.pid)).collect(),
        notes: if args.show_algorithms { comm.algorithms() } else { String::new() },
    }
}
