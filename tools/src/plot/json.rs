//! Reads our JSON and that of nccl-tests, which share the keys of a result.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::series::{Call, Point, Row, Run, collective_of};
use crate::report::FORMAT_VERSION;

pub(super) fn read(text: &str, in_place: bool) -> Result<Run> {
    let document: Value = serde_json::from_str(text).context("it is not valid JSON")?;
    let results = document["results"].as_array();
    let results = results.context("it has no `results`, so it is not from bench or nccl-tests")?;
    let config = &document["config"];
    let mut run = if document["ringspan_version"].is_null() {
        Run {
            collective: collective_of(&word(&document["args"][0])),
            ranks: config["devices"].as_array().map_or(0, |devices| devices.len() as u64),
            ..Run::default()
        }
    } else {
        let version = &document["version"];
        ensure!(
            *version == FORMAT_VERSION,
            "its format has version {version}, and this release reads version {FORMAT_VERSION}"
        );
        Run {
            collective: word(&config["collective"]),
            ranks: config["ranks"].as_u64().unwrap_or(0),
            is_modelled: !config["model"].is_null(),
            rows: Vec::new(),
        }
    };
    for (index, result) in results.iter().enumerate() {
        let figures = &result[if in_place { "in_place" } else { "out_of_place" }];
        if !figures.is_null() {
            let row = row(result, figures, &config["memory"]);
            run.rows.push(row.with_context(|| {
                format!("results[{index}] lacks a number for `size`, `time` or `bus_bw`")
            })?);
        }
    }
    Ok(run)
}

fn row(result: &Value, figures: &Value, memory: &Value) -> Option<Row> {
    // nccl-tests writes "nan" for the bandwidth of a row that has no size.
    let number = |key| figures[key].as_f64().or_else(|| figures[key].as_str()?.parse().ok());
    let call = Call {
        dtype: word(&result["type"]),
        op: word(&result["redop"]),
        root: word(&result["root"]),
        memory: word(result.get("memory").unwrap_or(memory)),
    };
    let point = Point {
        bytes: result["size"].as_u64()?,
        micros: number("time").or_else(|| number("cpu_time"))?,
        bus_bandwidth: number("bus_bw")?,
    };
    Some(Row { call, point, is_wrong: number("nwrong").is_some_and(|count| count > 0.0) })
}

fn word(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.trim().to_owned(),
        other => other.to_string(),
    }
}
