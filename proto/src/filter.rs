//! Device and interface lists in NCCL's syntax: `[^][=]name[:port],...`.

use std::fmt;
use std::str::FromStr;

/// Selects devices or network interfaces by name, in NCCL's syntax.
///
/// `mlx5_0,mlx5_1:2` takes names with these prefixes, the second on port 2 only. A leading `^`
/// takes all others instead, and a leading `=` (after any `^`) compares whole names. The default,
/// an empty list, takes everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NameFilter {
    exclude: bool,
    exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl NameFilter {
    /// Whether the list is empty.
    pub fn is_any(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether it names what it selects, and not what it leaves out.
    pub fn is_list(&self) -> bool {
        !self.is_any() && !self.exclude
    }

    /// Each entry, as a list that selects what the entry matches.
    pub fn entries(&self) -> impl Iterator<Item = NameFilter> {
        let alone = |entry| NameFilter { exclude: false, exact: self.exact, entries: vec![entry] };
        self.entries.iter().cloned().map(alone)
    }

    /// Whether the list selects this name, on this port if it has ports.
    pub fn admits(&self, name: &str, port: Option<u8>) -> bool {
        let listed = self.entries.iter().any(|(entry, only)| {
            (if self.exact { name == entry } else { name.starts_with(entry) })
                && (only.is_none() || *only == port)
        });
        self.is_any() || listed != self.exclude
    }
}

impl FromStr for NameFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut rest = text.trim();
        let mut flag = |mark| rest.strip_prefix(mark).map(|tail| rest = tail.trim()).is_some();
        let (exclude, exact) = (flag('^'), flag('='));
        let mut entries = Vec::new();
        for entry in rest.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            // NCCL allows a rail and a plane after the port, which mean nothing here.
            let mut parts = entry.split(':').map(str::trim);
            let name = parts.next().unwrap_or_default();
            // Quotes are left over from a file of variables, and would quietly match nothing.
            if name.is_empty() || name.contains(|c: char| c.is_whitespace() || "^=\"'".contains(c))
            {
                return Err(format!(
                    "`{entry}` is not a name; write a list as [^][=]name[:port],name[:port]"
                ));
            }
            let port = parts.next().filter(|port| !port.is_empty()).map(|port| {
                port.parse().map_err(|_| format!("`{port}` in `{entry}` is not a port number"))
            });
            entries.push((name.to_owned(), port.transpose()?));
        }
        if entries.is_empty() && (exclude || exact) {
            return Err("no name follows the `^` or `=`".to_owned());
        }
        Ok(NameFilter { exclude, exact, entries })
    }
}

impl fmt::Display for NameFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.entries.iter().map(|(name, port)| match port {
            Some(port) => format!("{name}:{port}"),
            None => name.clone(),
        });
        let exclude = if self.exclude { "^" } else { "" };
        let exact = if self.exact { "=" } else { "" };
        write!(f, "{exclude}{exact}{}", entries.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admits(list: &str, name: &str, port: u8) -> bool {
        list.parse::<NameFilter>().unwrap().admits(name, Some(port))
    }

    #[test]
    fn lists_follow_nccl() {
        assert!(admits("", "mlx5_0", 1));
        assert!(admits("mlx5_1", "mlx5_10", 1) && !admits("=mlx5_1", "mlx5_10", 1));
        assert!(admits(" mlx5_0:2:0 , rxe, ", "mlx5_0", 2) && !admits("mlx5_0:2", "mlx5_0", 1));
        assert!(admits("^=mlx5_1,rxe0", "mlx5_10", 1) && !admits("^=mlx5_1,rxe0", "rxe0", 1));
        assert_eq!("^ = a:1, b".parse::<NameFilter>().unwrap().to_string(), "^=a:1,b");
    }

    #[test]
    fn a_malformed_list_is_refused() {
        for list in ["^", "a,^b", "a b", "a:x", "a:300", ":1", "\"a\"", "'^a'"] {
            assert!(list.parse::<NameFilter>().is_err(), "{list}");
        }
    }
}
