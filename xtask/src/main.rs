//! `cargo xtask GROUP TASK [ARGUMENT...]` runs the script `xtask/GROUP/TASK`, and `cargo xtask` lists
//! the scripts.
//!
//! Every executable file in a group's folder is a task. Its second line says what it does, and its
//! third what it needs:
//!
//! ```sh
//! #!/bin/bash
//! # Runs the tests that need gigabytes of memory.
//! # Needs: 11 GB.
//! ```

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

const GROUPS: [&str; 5] = ["test", "lint", "generate", "bench", "rig"];
const USAGE: &str = "\
usage: cargo xtask [GROUP]                    lists the tasks, with what each needs in brackets
       cargo xtask GROUP TASK [ARGUMENT...]   runs xtask/GROUP/TASK
       cargo xtask GROUP TASK --help          gives its arguments, settings and packages
";

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

struct Task {
    group: &'static str,
    name: String,
    script: PathBuf,
}

fn main() -> ExitCode {
    match run(&Vec::from_iter(env::args_os().skip(1))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error}");
            ExitCode::from(2)
        }
    }
}

fn run(args: &[OsString]) -> Result<()> {
    let tasks = find_tasks()?;
    let word = |at: usize| args.get(at).map(|arg| arg.to_string_lossy());
    let is_help = |word: &str| matches!(word, "help" | "-h" | "--help");

    let Some(group) = word(0).filter(|word| !is_help(word)) else {
        return list(tasks.iter());
    };
    if !GROUPS.contains(&&*group) {
        let problem = format!("`{group}` is not a group. The groups are: {}", GROUPS.join(", "));
        return Err(with_hint(problem, &group, &tasks).into());
    }
    let in_group = || tasks.iter().filter(|task| task.group == group);
    let Some(name) = word(1).filter(|word| !is_help(word)) else {
        return list(in_group());
    };
    let Some(task) = in_group().find(|task| task.name == name) else {
        let names = Vec::from_iter(in_group().map(|task| task.name.as_str())).join(", ");
        let problem = format!("`{name}` is not a task of `{group}`. Its tasks are: {names}");
        return Err(with_hint(problem, &name, &tasks).into());
    };

    // The script replaces this process, so that its signals and its exit status are its own.
    let error = Command::new(&task.script).args(&args[2..]).exec();
    Err(format!("cannot run {}: {error}", task.script.display()).into())
}

/// In the order of the groups, and then of their names.
fn find_tasks() -> Result<Vec<Task>> {
    // `cargo run` names the checkout that it runs in, even if another one built this program.
    let root = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    let mut tasks = Vec::new();
    for group in GROUPS {
        let folder = Path::new(&root).join(group);
        let mut scripts = fs::read_dir(&folder)
            .and_then(|entries| entries.map(|it| Ok(it?.path())).collect::<io::Result<Vec<_>>>())
            .map_err(|error| format!("cannot read {}: {error}", folder.display()))?;
        scripts.sort();
        for script in scripts.into_iter().filter(|path| is_executable(path)) {
            let name = script.file_name().unwrap_or_default().to_string_lossy().into_owned();
            tasks.push(Task { group, name, script });
        }
    }
    Ok(tasks)
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

fn list<'a>(tasks: impl Iterator<Item = &'a Task>) -> Result<()> {
    let mut text = USAGE.to_owned();
    let mut last_group = "";
    for task in tasks {
        if task.group != last_group {
            text.push('\n');
            last_group = task.group;
        }
        let command = format!("{} {}", task.group, task.name);
        text += &format!("{command:<24} {}\n", describe(&task.script)?);
    }
    match io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// What a script does and needs, from its second and third lines.
fn describe(script: &Path) -> Result<String> {
    let path = script.display();
    let text =
        fs::read_to_string(script).map_err(|error| format!("cannot read {path}: {error}"))?;
    let line = |at, prefix| Some(text.lines().nth(at)?.strip_prefix(prefix)?.trim_end_matches('.'));
    match (line(1, "# "), line(2, "# Needs: ")) {
        (Some(summary), Some(needs)) => Ok(format!("{summary} [{needs}]")),
        _ => Err(format!("{path} needs a summary on line 2, and `# Needs: ` on line 3").into()),
    }
}

/// Adds the commands of any tasks that have this name.
fn with_hint(mut problem: String, name: &str, tasks: &[Task]) -> String {
    for task in tasks.iter().filter(|task| task.name == name) {
        problem += &format!("\nDid you mean `cargo xtask {} {name}`?", task.group);
    }
    problem
}
