//! `ringspan sim`: the table of `ringspan bench` for a simulated cluster, in virtual time.

mod call;
mod model;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ringspan::Algorithm;
use ringspan::sim::{Cluster, Unbacked};

pub(crate) use self::model::Model;
use crate::UsageError;
use crate::report::{Arrays, Header, Report, Row};
use crate::sweep::{Case, Collective, Named, SweepArgs, name_of};

// These bound the memory and the time of a run. The first two count NICs, on all ranks together.
const MAX_NICS: usize = 8192;
const MAX_ALL_TO_ALL_NICS: usize = 512;
/// The most that a size times the number of ranks may be.
const MAX_TOTAL_BYTES: u64 = 4 << 40;

/// The kinds of memory that the model has.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Memory {
    /// Ordinary heap memory
    Slice,
    /// Zero-copy memory from Communicator::alloc
    Buffer,
}

/// The arguments of `ringspan sim`.
#[derive(clap::Args)]
pub(crate) struct SimArgs {
    /// How many ranks, each on a node of its own
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(2..=MAX_NICS as i64))]
    ranks: u16,

    /// Show only this kind of buffers [default: both]
    #[arg(long, value_enum)]
    memory: Option<Memory>,

    /// Use this algorithm wherever it applies
    #[arg(long, value_name = "NAME")]
    algorithm: Option<Algorithm>,

    /// Reduce in one order, whatever the size, algorithm or transport
    #[arg(long)]
    reproducible: bool,

    /// Also time the in-place form of each call
    #[arg(long)]
    in_place: bool,

    /// Print the table that picks the algorithm of each call
    #[arg(long)]
    show_algorithms: bool,

    /// Also write the results to this file; - prints them in place of the table
    #[arg(short = 'J', long, value_name = "FILE")]
    json: Option<PathBuf>,

    #[command(flatten, next_help_heading = "What to call")]
    sweep: SweepArgs,

    #[command(flatten, next_help_heading = "The cluster")]
    model: Model,
}

/// Runs the model and returns the status to exit with.
pub(crate) fn run(args: &SimArgs) -> Result<u8> {
    let cases = args.sweep.cases(args.ranks.into())?;
    check_limits(args, &cases)?;
    let rows = cases.len() * if args.memory.is_some() { 1 } else { 2 };
    let mut report = Report::create(args.json.as_deref(), rows)?;
    let outcome = simulate(args, &cases, &mut report);
    let finished = report.finish(outcome.as_ref().err());
    outcome.and(finished).map(|()| 0)
}

fn check_limits(args: &SimArgs, cases: &[Case]) -> Result<(), UsageError> {
    let (ranks, nics) = (usize::from(args.ranks), usize::from(args.model.nics));
    let collective = args.sweep.collective;
    let most = if collective == Collective::AllToAll { MAX_ALL_TO_ALL_NICS } else { MAX_NICS };
    if ranks * nics > most {
        let collective = collective.spelling();
        return Err(UsageError(format!(
            "--ranks {ranks} times --nics {nics} is over {most}, the limit for {collective}"
        )));
    }
    let most = MAX_TOTAL_BYTES / u64::from(args.ranks);
    match cases.iter().map(Case::bytes).max() {
        Some(bytes) if bytes > most => Err(UsageError(format!(
            "a size of {bytes} bytes is over {most}, the limit for {ranks} ranks (4T in all)"
        ))),
        _ => Ok(()),
    }
}

fn simulate(args: &SimArgs, cases: &[Case], report: &mut Report) -> Result<()> {
    let ranks = usize::from(args.ranks);
    let mut options = args.model.options(ranks);
    (options.algorithm, options.reproducible) = (args.algorithm, args.reproducible);
    let mut cluster = Cluster::new(&options)?;
    let kinds = args.memory.map_or(vec![Memory::Buffer, Memory::Slice], |kind| vec![kind]);
    report.begin(describe(args, &cluster, &kinds))?;

    let room = 2 * ranks * cases.iter().map(call::array_bytes).max().unwrap_or(0);
    for kind in kinds {
        let mut memory = match kind {
            Memory::Buffer => Unbacked::registered(room)?,
            Memory::Slice => Unbacked::plain(room)?,
        };
        for case in cases {
            if !report.has_reader() {
                break;
            }
            let mut time = |in_place| call::time(&mut cluster, &mut memory, case, in_place);
            let out_of_place = time(false)?;
            let in_place = (args.in_place && case.has_in_place()).then(|| time(true));
            // The root has the most, where ranks differ. A call on slices registers nothing.
            let registered = match (kind, case.buffer_bytes(case.root)) {
                (Memory::Buffer, (input, output)) => input + output,
                (Memory::Slice, _) => 0,
            };
            let register_seconds = args.model.register_seconds(registered);
            let arrays = Some(Arrays { memory: name_of(&kind), register_seconds });
            report.add(Row {
                case: *case,
                out_of_place,
                in_place: in_place.transpose()?,
                arrays,
            })?;
        }
    }
    let violations = cluster.violations();
    ensure!(violations.is_empty(), "a rule of the device was broken: {}", violations.join("; "));
    // Ending thousands of ranks one object at a time takes seconds, and the process is about to go.
    std::mem::forget(cluster);
    Ok(())
}

fn describe(args: &SimArgs, cluster: &Cluster, kinds: &[Memory]) -> Header {
    Header {
        command: "sim",
        collective: args.sweep.collective.spelling().to_owned(),
        ranks: args.ranks.into(),
        transport: "verbs".to_owned(),
        kernel: "none".to_owned(),
        memory: Vec::from_iter(kinds.iter().map(name_of)).join(","),
        method: "modelled".to_owned(),
        average: "max".to_owned(),
        reproducible: args.reproducible,
        model: Some(args.model.clone()),
        notes: if args.show_algorithms { cluster.algorithms() } else { String::new() },
        ..Header::default()
    }
}
