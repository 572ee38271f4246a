//! The `ringspan` command: a launcher for local ranks, measured and modelled benchmarks, and an
//! aggregation node.
//!
//! ```text
//! ringspan run --ranks 4 -- ./my-program
//! ringspan bench allreduce --ranks 4
//! ringspan sim allreduce --ranks 64
//! ```

mod aggregator;
mod bench;
mod doctor;
mod launch;
mod log;
mod out_of_memory;
mod perf;
mod plot;
mod report;
mod sim;
mod sweep;
mod timeline;
mod units;

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

#[global_allocator]
static ALLOCATOR: out_of_memory::Allocator = out_of_memory::Allocator;

/// Collective communication over RDMA and shared memory.
#[derive(Parser)]
#[command(name = "ringspan", version, max_term_width = 100)]
#[command(after_help = "\
Examples:
  ringspan bench allreduce --ranks 4          # on this machine
  srun -N 16 ringspan bench allreduce -e 1G   # on a cluster; or mpirun, mpiexec, torchrun
  ringspan run --ranks 4 -- ./my-program

`ringspan help COMMAND` has more. RUST_LOG=debug shows how the ranks start.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a job of local ranks
    Run(launch::RunArgs),
    /// Time a collective over a range of sizes, and check its results
    #[command(after_help = "\
Sizes are written as 8, 4k, 1.5G or 64MiB. Ctrl-C keeps the rows so far.

Examples:
  ringspan bench allreduce --ranks 4
  ringspan bench allgather --ranks 2 --memory buffer --sizes 8,64K,4M --json out.json
  mpirun -n 64 ringspan bench reduce_scatter -b 1M -e 1G -d bf16")]
    Bench(Box<bench::BenchArgs>),
    /// Model the time of a collective on a simulated cluster
    #[command(after_help = "\
Examples:
  ringspan sim allreduce --ranks 64 --sizes 8,1M,64M
  ringspan sim allgather --machine gpu --ranks 64 --ranks-per-node 8 --sizes 1G
  ringspan sim broadcast --ranks 200 --link-gbps 100 --hop-us 2 --memory buffer -e 4M")]
    Sim(Box<sim::SimArgs>),
    /// Draw the latency and bus bandwidth in result files, ours or those of nccl-tests
    Plot(plot::PlotArgs),
    /// Run an aggregation node, which reduces what ranks and other nodes send it
    Aggregator(aggregator::AggregatorArgs),
    /// Find what is wrong with this host, or under a launcher with the whole fabric
    Doctor(doctor::DoctorArgs),
    /// Measure the latency or bandwidth of one RDMA connection, as perftest does
    Perf(Box<perf::PerfArgs>),
    /// Print the script with which a shell completes these commands
    #[command(after_help = "\
Examples:
  ringspan completions bash > ~/.local/share/bash-completion/completions/ringspan
  ringspan completions zsh > ~/.zfunc/_ringspan     # a folder in $fpath
  ringspan completions fish > ~/.config/fish/completions/ringspan.fish")]
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: Shell,
    },
}

fn main() -> ExitCode {
    out_of_memory::prepare();
    let outcome = match Cli::parse().command {
        Command::Run(args) => launch::run(args),
        Command::Bench(args) => bench::run(&args),
        Command::Sim(args) => sim::run(&args),
        Command::Plot(args) => plot::run(&args),
        Command::Aggregator(args) => aggregator::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Perf(args) => perf::run(&args),
        Command::Completions { shell } => completions(shell),
    };
    ExitCode::from(exit_status(outcome))
}

fn completions(shell: Shell) -> anyhow::Result<u8> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "ringspan", &mut script);
    print(&script).context("cannot write the script")?;
    Ok(0)
}

/// The status to exit with, once any error has been printed.
fn exit_status(outcome: anyhow::Result<u8>) -> u8 {
    outcome.unwrap_or_else(|error| {
        complain(out_of_memory::explain(&error));
        if error.is::<UsageError>() { 2 } else { 1 }
    })
}

/// Arguments that parse, but cannot be carried out. Like those that do not parse, they give exit
/// status 2.
#[derive(Debug)]
struct UsageError(String);

impl Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// Writes to stdout, and says whether anyone still reads it. A closed pipe is no error.
fn print(bytes: &[u8]) -> io::Result<bool> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true),
    }
}

/// Prints a line on stderr. It is one write, so that the lines of several ranks do not mix, and a
/// closed stderr is no reason to panic.
fn complain(message: impl Display) {
    let _ = io::stderr().write_all(format!("ringspan: {message}\n").as_bytes());
}
