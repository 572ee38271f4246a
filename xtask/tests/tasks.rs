//! `cargo xtask`, on the real tasks and on made-up ones.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const REAL: &str = env!("CARGO_MANIFEST_DIR");

/// The exit status, stdout and stderr, with the tasks of `root`.
fn xtask(root: impl AsRef<Path>, args: &[&str]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    let output = command.env("CARGO_MANIFEST_DIR", root.as_ref()).args(args).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

/// A folder whose only task is `test NAME`.
fn root_with(name: &str, script: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("xtask-{name}"));
    for group in ["test", "lint", "generate", "bench", "rig"] {
        fs::create_dir_all(root.join(group)).unwrap();
    }
    // A file that this process wrote could be busy, held open by a child that another test starts.
    let (draft, task) = (root.join("draft"), root.join("test").join(name));
    fs::write(&draft, script).unwrap();
    assert!(Command::new("install").args([draft, task]).status().unwrap().success());
    root
}

#[test]
fn every_task_is_listed_and_explains_itself() {
    let (status, list, errors) = xtask(REAL, &[]);
    assert_eq!((status, &*errors), (0, ""));
    assert!(list.contains("\ntest verbs ") && !list.contains(".sh"), "{list}");
    // The help of `bench compare` is Python's, which these tests do not need.
    let tasks = list.lines().filter(|it| it.ends_with(']') && !it.starts_with("bench compare"));
    for line in tasks {
        let mut words = line.split_whitespace();
        let (group, name) = (words.next().unwrap(), words.next().unwrap());
        let (status, help, errors) = xtask(REAL, &[group, name, "--help"]);
        assert!(status == 0 && help.contains("\nNeeds: "), "{group} {name}: {help}{errors}");
    }
}

#[test]
fn an_unknown_name_is_an_error_that_gives_the_known_ones() {
    for (args, wanted) in [
        (&["tests"][..], "`tests` is not a group. The groups are: test, lint,"),
        (&["verbs"], "Did you mean `cargo xtask test verbs`?"),
        (&["test", "verb"], "`verb` is not a task of `test`. Its tasks are: arm, asan,"),
        (&["test", "guest"], "Did you mean `cargo xtask rig guest`?"),
        (&["rig", "switch.sh"], "is not a task"),
    ] {
        let (status, output, errors) = xtask(REAL, args);
        assert!(status == 2 && output.is_empty() && errors.contains(wanted), "{args:?}: {errors}");
    }
}

#[test]
fn a_task_gets_its_arguments_and_gives_its_status() {
    let root =
        root_with("echo", "#!/bin/sh\n# Echoes.\n# Needs: sh.\nprintf '<%s>' \"$@\"\nexit 7\n");
    let (status, output, _) = xtask(&root, &["test", "echo", "a b", "--", "", "--help"]);
    assert_eq!((status, &*output), (7, "<a b><--><><--help>"));
    assert!(xtask(&root, &["test"]).1.ends_with(" Echoes [sh]\n"));
}

#[test]
fn a_task_must_say_what_it_needs() {
    let (status, _, errors) = xtask(root_with("terse", "#!/bin/sh\n# Does little.\ntrue\n"), &[]);
    assert!(status == 2 && errors.contains("terse needs a summary"), "{errors}");
}
