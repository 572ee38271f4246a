//! The text table. Every line but a row starts with `#`, and the first thirteen columns are those
//! of nccl-tests, so that scripts written for it can read ours.

use std::fmt::Display;

use super::{Header, Modelled, Row, Timing, Totals};
use crate::sweep::{Case, Collective, Named, op_name};

const NOT_APPLICABLE: &str = "N/A";
/// A larger job has its ranks listed only in the JSON.
const MAX_LISTED_RANKS: usize = 64;

pub(super) fn header(header: &Header) -> String {
    let Header { command, collective, ranks, transport, kernel, memory, method, average, .. } =
        header;
    let devices = if header.devices.is_empty() { "none" } else { &header.devices.join(",") };
    let order = if header.reproducible { ", reproducible" } else { "" };
    let mut lines = vec![format!(" ringspan {} {command} {collective}", env!("CARGO_PKG_VERSION"))];
    let (mut last_titles, mut last_units) = ("algorithm".to_owned(), String::new());
    if let Some(model) = &header.model {
        lines.push(format!(" MODELLED, not measured: ranks {ranks}{order}"));
        lines.extend(model.to_string().lines().map(|line| format!(" {line}")));
        last_titles =
            modelled([&last_titles, &"memory", &"register", &"bound", &"share", &"busiest"]);
        last_units = modelled([&"", &"", &"(us, once)", &"(us)", &"", &""]);
    } else {
        let checks = header.checks;
        lines.extend([
            format!(" ranks {ranks}, transport {transport}, device {devices}, CPU kernel {kernel}"),
            format!(" memory {memory}, method {method}, time {average}, checks {checks}{order}"),
            format!(
                " aggregation {}",
                header.aggregation.replace(char::is_control, " ").replace("; ", ";\n#   ")
            ),
        ]);
    }
    for (rank, (host, pid)) in header.hosts.iter().enumerate().take(MAX_LISTED_RANKS) {
        lines.push(format!("  Rank {rank:>3} Pid {pid:>7} on {}", host.escape_debug()));
    }
    if header.hosts.len() > MAX_LISTED_RANKS {
        lines.push(format!("  and {} more", header.hosts.len() - MAX_LISTED_RANKS));
    }
    lines.extend(header.notes.lines().map(|line| format!(" {line}")));

    let titles = figures([&"time", &"algbw", &"busbw", &"#wrong"]);
    let units = figures([&"(us)", &"(GB/s)", &"(GB/s)", &""]);
    let names = call([&"size", &"count", &"type", &"redop", &"root"]);
    let (left, group) = (names.len() - 1, titles.len());
    // The `#` takes the place of a row's first character.
    lines.extend([
        String::new(),
        format!("{:left$}{:^group$}{:^group$}", "", "out-of-place", "in-place"),
        format!("{}{titles}{titles}  {last_titles}", &names[1..]),
        format!(
            "{}{units}{units}  {last_units}",
            &call([&"(B)", &"(elements)", &"", &"", &""])[1..]
        ),
    ]);
    lines.iter().map(|line| format!("#{}\n", line.trim_end())).collect()
}

pub(super) fn row(row: &Row) -> String {
    let (dtype, op, root) = labels(&row.case);
    let mut algorithms: Vec<_> =
        row.timings().map(|timing| timing.algorithm.as_deref().unwrap_or("none")).collect();
    algorithms.dedup();
    let mut last = algorithms.join("/");
    if let Some(Modelled { memory, register_seconds, bound_seconds, busiest, busy_seconds }) =
        &row.modelled
    {
        let micros = |seconds: &f64| format!("{:.1}", seconds * 1e6);
        let percent = |seconds: &f64| format!("{:.0}%", 100.0 * row.share(*seconds));
        last = modelled([
            &last,
            memory,
            &micros(register_seconds),
            &micros(bound_seconds),
            &percent(bound_seconds),
            &format!("{busiest}:{}", percent(busy_seconds)),
        ]);
    }
    format!(
        "{}{}{}  {last}\n",
        call([&row.case.bytes(), &row.case.count, &dtype, &op, &root]),
        measured(row, Some(&row.out_of_place)),
        measured(row, row.in_place.as_ref()),
    )
}

pub(super) fn footer(totals: &Totals) -> String {
    let verdict = match totals.wrong {
        None => format!("{NOT_APPLICABLE} (not checked)"),
        Some(0) => "0 OK".to_owned(),
        Some(wrong) => format!("{wrong} FAILED"),
    };
    let line =
        |bandwidth: f64, note: &str| format!("# Avg bus bandwidth    : {bandwidth:.4}{note}\n");
    let averages = match &totals.by_memory[..] {
        [] => line(totals.bus_bandwidth, ""),
        kinds => {
            kinds.iter().map(|(kind, it)| line(*it, &format!(" ({kind}, modelled)"))).collect()
        }
    };
    format!("# Out of bounds values : {verdict}\n{averages}#\n")
}

/// The `type`, `redop` and `root` columns: `none` or -1 where the collective has no such thing.
pub(super) fn labels(case: &Case) -> (String, String, i64) {
    let none = || "none".to_owned();
    (
        if case.collective == Collective::Barrier {
            none()
        } else {
            case.dtype.spelling().to_owned()
        },
        if case.collective.reduces() { op_name(case.op) } else { none() },
        i64::try_from(case.root).ok().filter(|_| case.collective.is_rooted()).unwrap_or(-1),
    )
}

fn measured(row: &Row, timing: Option<&Timing>) -> String {
    let Some(timing) = timing else { return figures([&NOT_APPLICABLE; 4]) };
    let micros = timing.seconds * 1e6;
    let decimals = match micros {
        ..10.0 => 3,
        ..1000.0 => 2,
        _ => 1,
    };
    let (algorithm, bus) = row.bandwidths(timing);
    figures([
        &format!("{micros:.decimals$}"),
        &format!("{algorithm:.2}"),
        &format!("{bus:.2}"),
        &timing.wrong.map_or(NOT_APPLICABLE.to_owned(), |wrong| wrong.to_string()),
    ])
}

fn call([size, count, dtype, op, root]: [&dyn Display; 5]) -> String {
    format!("{size:>12} {count:>11} {dtype:>8} {op:>6} {root:>4}")
}

fn modelled([algorithm, memory, register, bound, share, busiest]: [&dyn Display; 6]) -> String {
    format!("{algorithm:<19} {memory:<6} {register:>10} {bound:>9} {share:>5} {busiest}")
}

fn figures([time, algorithm, bus, wrong]: [&dyn Display; 4]) -> String {
    format!(" {time:>9} {algorithm:>7} {bus:>7} {wrong:>6}")
}
