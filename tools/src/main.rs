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
mod launch;
mod log;
mod report;
mod sim;
mod sweep;
mod units;

use std::fmt::{self, Display};
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Collective communication over RDMA and shared memory.
#[derive(Parser)]
#[command(name = "ringspan", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a job of local ranks
    Run(launch::RunArgs),
    /// Time a collective over a range of sizes, and check its results
    Bench(Box<bench::BenchArgs>),
    /// Model the time of a collective on a simulated cluster
    Sim(Box<sim::SimArgs>),
    /// Run an aggregation node, which reduces what ranks and other nodes send it
    Aggregator(aggregator::AggregatorArgs),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => launch::run(args),
        Command::Bench(args) => bench::run(&args),
        Command::Sim(args) => sim::run(&args),
        Command::Aggregator(args) => aggregator::run(&args),
    };
    ExitCode::from(exit_status(outcome))
}

/// The status to exit with, once any error has been printed.
fn exit_status(outcome: anyhow::Result<u8>) -> u8 {
    outcome.unwrap_or_else(|error| {
        complain(format_args!("{error:#}"));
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

/// Prints a line on stderr. It is one write, so that the lines of several ranks do not mix, and a
/// closed stderr is no reason to panic.
fn complain(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("ringspan: {message}\n").as_bytes());
}
