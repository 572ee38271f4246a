//! The processes above this one, among which are its launchers.

use std::ffi::OsString;
use std::fs;
use std::iter::successors;
use std::os::unix::ffi::OsStringExt;

use crate::config::Variables;

/// Bounds the walk, since process ids can be reused while it goes on.
const MAX_DEPTH: usize = 64;

/// The contents of `/proc/PID/{file}` for this process, its parent and so on, as far as they can be
/// read.
pub(super) fn files(file: &str) -> impl Iterator<Item = Vec<u8>> {
    let parent = |pid: &String| {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
    };
    let pids = successors(Some("self".to_owned()), parent).take(MAX_DEPTH);
    pids.map_while(move |pid| fs::read(format!("/proc/{pid}/{file}")).ok())
}

/// The environment that this process was started with, its parent's, and so on.
pub(crate) fn environments() -> impl Iterator<Item = Variables> {
    let variable = |entry: &[u8]| {
        let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
        Some((OsString::from_vec(name.into()), OsString::from_vec(value[1..].into())))
    };
    files("environ").map(move |all| all.split(|byte| *byte == 0).filter_map(variable).collect())
}

/// Whether this process belongs to a Slurm batch script, and to none of its steps. The environment
/// does not tell, since a script that was submitted from a step inherits that step's variables.
pub(crate) fn is_in_a_batch_script() -> bool {
    // The title is `slurmstepd: [JOB.STEP]`.
    let title = files("cmdline").find(|title| title.starts_with(b"slurmstepd: "));
    title.is_some_and(|title| String::from_utf8_lossy(&title).contains(".batch]"))
}
