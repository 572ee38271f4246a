//! The JSON file, which `docs/commands.md` describes. Its keys follow nccl-tests.

use std::io::{self, Write};

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::table::labels;
use super::{Header, Row, Timing, Totals};

/// Raised when a key is removed or changes its meaning, but not when one is added.
pub(crate) const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
struct Document<'a, Hosts, Results> {
    args: Vec<String>,
    average_bus_bandwidth: Value,
    config: Value,
    devices: &'a [String],
    error: Option<String>,
    hosts: Hosts,
    out_of_bounds: Value,
    results: Results,
    ringspan_version: &'static str,
    version: u32,
}

/// An array whose items are made one at a time, so that a process that has run out of memory can
/// still write a long one.
struct Streamed<I>(I);

impl<I: Iterator<Item = Value> + Clone> Serialize for Streamed<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

pub(super) fn write(
    mut to: impl Write,
    header: &Header,
    rows: &[Row],
    error: Option<String>,
) -> io::Result<()> {
    let totals = Totals::of(rows);
    let hosts = header.hosts.iter().enumerate();
    let hosts = hosts.map(|(rank, (host, pid))| json!({"rank": rank, "host": host, "pid": pid}));
    let args = std::env::args_os().map(|arg| arg.to_string_lossy().into_owned());
    let mut averages = json!({"bandwidth": totals.bus_bandwidth});
    for (memory, bandwidth) in &totals.by_memory {
        averages[memory] = json!(bandwidth);
    }
    let document = Document {
        args: Vec::from_iter(args),
        average_bus_bandwidth: averages,
        config: json!(header),
        devices: &header.devices,
        hosts: Streamed(hosts),
        out_of_bounds: json!({
            "count": totals.wrong,
            "okay": error.is_none() && totals.wrong.unwrap_or(0) == 0,
        }),
        error,
        results: Streamed(rows.iter().map(result)),
        ringspan_version: env!("CARGO_PKG_VERSION"),
        version: FORMAT_VERSION,
    };
    serde_json::to_writer_pretty(&mut to, &document)?;
    writeln!(to)?;
    to.flush()
}

fn result(row: &Row) -> Value {
    let figures = |timing: &Timing| {
        let (algorithm, bus) = row.bandwidths(timing);
        json!({
            "time": timing.seconds * 1e6,
            "alg_bw": algorithm,
            "bus_bw": bus,
            "nwrong": timing.wrong,
            "iterations": timing.iterations,
            "algorithm": timing.algorithm,
        })
    };
    let (dtype, op, root) = labels(&row.case);
    let mut result = json!({
        "size": row.case.bytes(),
        "count": row.case.count,
        "type": dtype,
        "redop": op,
        "root": root,
        "out_of_place": figures(&row.out_of_place),
        "in_place": row.in_place.as_ref().map(figures),
    });
    if let Some(modelled) = &row.modelled {
        result["memory"] = json!(modelled.memory);
        result["register_time"] = json!(modelled.register_seconds * 1e6);
        result["bound_time"] = json!(modelled.bound_seconds * 1e6);
        result["share"] = json!(row.share(modelled.bound_seconds));
        result["busiest"] = json!(modelled.busiest);
        result["busy"] = json!(row.share(modelled.busy_seconds));
    }
    result
}
