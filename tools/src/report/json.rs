//! The JSON file, which `docs/commands.md` describes. Its keys follow nccl-tests.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::table::labels;
use super::{Header, Row, Timing, Totals};

/// Raised when a key is removed or changes its meaning, but not when one is added.
pub(crate) const FORMAT_VERSION: u32 = 1;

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
    let document = json!({
        "version": FORMAT_VERSION,
        "ringspan_version": env!("CARGO_PKG_VERSION"),
        "args": Vec::from_iter(args),
        "config": header,
        "devices": header.devices,
        "hosts": Vec::from_iter(hosts),
        "results": Vec::from_iter(rows.iter().map(result)),
        "out_of_bounds": {
            "count": totals.wrong,
            "okay": error.is_none() && totals.wrong.unwrap_or(0) == 0,
        },
        "average_bus_bandwidth": averages,
        "error": error,
    });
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
    if let Some(arrays) = &row.arrays {
        result["memory"] = json!(arrays.memory);
        result["register_time"] = json!(arrays.register_seconds * 1e6);
    }
    result
}
