//! Finds the descendants of this process, whatever process group or session they have moved to.

use std::collections::HashMap;
use std::fs;

use nix::unistd::{Pid, getpid};

/// Every descendant, parents first; `None` without a `/proc` of our own pid namespace.
pub(super) fn descendants() -> Option<Vec<Pid>> {
    let me = getpid();
    if fs::read_link("/proc/self").ok()?.to_str()? != me.to_string() {
        return None;
    }
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for entry in fs::read_dir("/proc").ok()?.flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Ok(stat) = fs::read(entry.path().join("stat"))
            && let Some(parent) = parent_in(&stat)
        {
            children.entry(parent).or_default().push(Pid::from_raw(pid));
        }
    }
    let mut found = children.remove(&me).unwrap_or_default();
    let mut visited = 0;
    while let Some(&pid) = found.get(visited) {
        found.extend(children.remove(&pid).unwrap_or_default());
        visited += 1;
    }
    Some(found)
}

/// Reads `pid (name) state parent ...`, where the name can hold any byte, parentheses too.
fn parent_in(stat: &[u8]) -> Option<Pid> {
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    let parent = str::from_utf8(after_name).ok()?.split_ascii_whitespace().nth(1)?;
    parent.parse().ok().map(Pid::from_raw)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_not_mistaken_for_the_fields_after_it() {
        assert_eq!(parent_in(b"12 (sleep) S 7 12 12"), Some(Pid::from_raw(7)));
        assert_eq!(parent_in(b"12 (a) S 1 \xff) R 34 12 12"), Some(Pid::from_raw(34)));
        assert_eq!(parent_in(b""), None);
    }
}
