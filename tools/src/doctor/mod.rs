//! `ringspan doctor`: finds what is wrong with a host or a fabric, and says how to fix it.

mod differences;
mod fabric;
mod finding;
mod gpu;
mod host;
mod job;
mod port;
mod probe;
mod rails;
mod rdma;
mod settings;
mod survey;
mod text;
mod verdict;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use ringspan::Config;
use serde_json::json;

use self::fabric::Rail;
use self::finding::{Findings, Severity};
use self::host::Host;
use crate::perf::{Output, parse_time};
use crate::{UsageError, log};

/// Raised when a key is removed or changes its meaning, but not when one is added.
const FORMAT_VERSION: u32 = 1;
const MAX_DURATION: Duration = Duration::from_secs(10);

/// The arguments of `ringspan doctor`.
#[derive(clap::Args)]
#[command(after_help = "\
Alone, it examines this host under the settings that a job would have. Under a launcher it examines \
every rank's, tests each pair of nodes on each rail, and makes a checked allreduce. The exit status is \
1 if there is a problem, and 0 if there are at most warnings.

Examples:
  ringspan doctor
  srun -N 16 ringspan doctor --min-gbps 350
  ringspan doctor --json | jq .findings")]
pub(crate) struct DoctorArgs {
    /// Count a link as slow below this rate, even if all are
    #[arg(long, value_name = "GBPS", value_parser = parse_rate)]
    min_gbps: Option<f64>,

    /// How long each direction of a link is timed, up to 10
    #[arg(short = 'D', long, value_name = "SECONDS", default_value = "0.2")]
    #[arg(value_parser = parse_duration)]
    duration: Duration,

    /// Test each node against only this many others [default: all]
    #[arg(long, value_name = "N")]
    rounds: Option<NonZeroUsize>,

    /// How long to wait for another rank
    #[arg(short = 'T', long, value_name = "SECONDS", default_value = "120")]
    #[arg(value_parser = parse_time)]
    timeout: Duration,

    /// Print JSON in place of the text, or also write it to FILE
    #[arg(short = 'J', long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    json: Option<PathBuf>,
}

fn parse_rate(text: &str) -> Result<f64, String> {
    let rate = text.trim().parse().ok().filter(|rate: &f64| rate.is_finite() && *rate > 0.0);
    rate.ok_or("expected a number of Gb/s above 0, such as 350".to_owned())
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    Some(parse_time(text)?).filter(|it| *it <= MAX_DURATION).ok_or("the limit is 10".to_owned())
}

/// All that has been found, and where it goes.
struct Diagnosis {
    output: Output,
    /// One for each rank.
    hosts: Vec<Host>,
    rails: Vec<Rail>,
    all_reduce: Option<job::Rehearsal>,
    findings: Findings,
}

impl Diagnosis {
    fn examine_alone(&mut self, config: &Config) -> Result<()> {
        let (host, _) = host::examine(config, true, &mut self.findings);
        self.output.text(&text::host(&host))?;
        self.hosts.push(host);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        let all_reduce = self.all_reduce.as_ref().map(text::rehearsal);
        self.output.text(&(all_reduce.unwrap_or_default() + &text::findings(&self.findings)))?;
        self.output.json(&json!({
            "version": FORMAT_VERSION,
            "okay": !self.findings.has_problem(),
            "findings": self.findings,
            "hosts": self.hosts,
            "rails": self.rails,
            "all_reduce": self.all_reduce,
        }))
    }
}

/// Makes the diagnosis, and returns the status to exit with.
pub(crate) fn run(args: &DoctorArgs) -> Result<u8> {
    // The library's warnings would only repeat the findings.
    if std::env::var_os("RUST_LOG").is_some() {
        log::to_stderr();
    }
    let mut findings = Findings::default();
    let mut config = Config::from_env().unwrap_or_else(|error| {
        let fix = settings::remedy(&error)
            + "; the rest of this report is of this host alone, with no setting in force";
        findings.add(Severity::Problem, "setting", error.to_string(), fix);
        Config::new(0, 1, "")
    });
    config.timeout = args.timeout;
    if config.rank != 0 {
        return job::follow(&config).map(u8::from);
    }
    if config.size == 1 && args.min_gbps.is_some() && !findings.has_problem() {
        let message =
            "--min-gbps needs links to test: run this under a launcher, on two nodes or more";
        bail!(UsageError(message.to_owned()));
    }
    let output = Output::new(args.json.as_deref())?;
    let mut diagnosis =
        Diagnosis { output, hosts: Vec::new(), rails: Vec::new(), all_reduce: None, findings };
    if config.size == 1 {
        diagnosis.examine_alone(&config)?;
        diagnosis.finish()?;
    } else {
        job::lead(&config, args, &mut diagnosis)?;
    }
    Ok(u8::from(diagnosis.findings.has_problem()))
}
