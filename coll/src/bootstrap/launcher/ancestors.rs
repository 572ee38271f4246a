//! The processes above this one, among which are its launchers.

use std::ffi::OsString;
use std::fs;
use std::iter::successors;
use std::os::unix::ffi::OsStringExt;

use crate::bootstrap::variables::Variables;

/// Bounds the walk, since process ids can be reused while it goes on.
const MAX_DEPTH: usize = 64;

/// This process, or one above it.
pub(crate) struct Ancestor {
    /// Its program, cut to 15 bytes.
    pub(super) name: String,
    /// What it was started with, unless it is another user's or has wiped that.
    pub(super) env: Option<Variables>,
}

/// The names in `/proc` of this process, its parent and so on.
fn pids() -> impl Iterator<Item = String> {
    let parent = |pid: &String| {
        let status = read(pid, "status")?;
        let status = String::from_utf8_lossy(&status);
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
    };
    successors(Some("self".to_owned()), parent).take(MAX_DEPTH)
}

fn read(pid: &str, file: &str) -> Option<Vec<u8>> {
    fs::read(format!("/proc/{pid}/{file}")).ok()
}

/// The contents of `/proc/PID/{file}` for this process, its parent and so on, as far as they can be
/// read.
pub(super) fn files(file: &str) -> impl Iterator<Item = Vec<u8>> {
    pids().map_while(move |pid| read(&pid, file))
}

/// This process, its parent and so on, as far as they can be seen.
pub(crate) fn ancestors() -> impl Iterator<Item = Ancestor> {
    let variable = |entry: &[u8]| {
        let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
        Some((OsString::from_vec(name.into()), OsString::from_vec(value[1..].into())))
    };
    pids().map_while(move |pid| {
        let name = String::from_utf8_lossy(&read(&pid, "comm")?).trim_end().to_owned();
        let env = read(&pid, "environ").filter(|all| all.contains(&b'='));
        let env = env.map(|all| all.split(|byte| *byte == 0).filter_map(variable).collect());
        Some(Ancestor { name, env })
    })
}

/// Whether this process belongs to a Slurm batch script, and to none of its steps. The environment
/// does not tell, since a script that was submitted from a step inherits that step's variables.
pub(crate) fn is_in_a_batch_script() -> bool {
    // The title is `slurmstepd: [JOB.STEP]`.
    let title = files("cmdline").find(|title| title.starts_with(b"slurmstepd: "));
    title.is_some_and(|title| String::from_utf8_lossy(&title).contains(".batch]"))
}
