//! The fabric settings that a site has made for NCCL, which count where ours are unset.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use crate::bootstrap::variables::{Parsed, Variables};
use crate::error::Result;

/// One of our variables, and NCCL's counterpart.
pub(crate) struct Alias {
    pub(crate) ours: &'static str,
    pub(crate) nccl: &'static str,
}

pub(crate) const DEVICE: Alias = Alias { ours: "RINGSPAN_DEVICE", nccl: "NCCL_IB_HCA" };
pub(crate) const IFNAME: Alias = Alias { ours: "RINGSPAN_IFNAME", nccl: "NCCL_SOCKET_IFNAME" };
pub(super) const GID_INDEX: Alias = Alias { ours: "RINGSPAN_GID_INDEX", nccl: "NCCL_IB_GID_INDEX" };
pub(super) const SERVICE_LEVEL: Alias =
    Alias { ours: "RINGSPAN_SERVICE_LEVEL", nccl: "NCCL_IB_SL" };
pub(super) const TRAFFIC_CLASS: Alias =
    Alias { ours: "RINGSPAN_TRAFFIC_CLASS", nccl: "NCCL_IB_TC" };

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The values that were taken from NCCL's variables, so that a message can name the true source.
#[derive(Clone, Debug, Default)]
pub(crate) struct Inherited(Vec<(&'static str, String)>);

impl Inherited {
    /// Reads our variable, or else NCCL's. Either may ask for the default, with `auto` or -1.
    pub(super) fn get<T>(
        &mut self,
        env: &Variables,
        alias: Alias,
        parse: impl Fn(&str) -> Parsed<T>,
    ) -> Result<Option<T>> {
        let is_default = |text: &str| text == "-1" || text.eq_ignore_ascii_case("auto");
        let parse = |text: &str| (!is_default(text)).then(|| parse(text)).transpose();
        if let Some(value) = env.get(alias.ours, parse)? {
            return Ok(value);
        }
        self.0.extend(env.text(alias.nccl)?.map(|text| (alias.nccl, text)));
        Ok(env.get(alias.nccl, parse)?.flatten())
    }

    /// Whether a setting's value is still the one from NCCL's variable.
    pub(crate) fn has(&self, alias: Alias, value: &str) -> bool {
        self.0.iter().any(|(name, text)| *name == alias.nccl && text == value)
    }
}

/// The variables in NCCL's files, in its order of precedence. Like NCCL, this passes over a file that
/// it cannot read.
pub(super) fn from_files() -> impl Iterator<Item = (OsString, OsString)> {
    let named = std::env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty());
    let own = named.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".nccl.conf")));
    let paths = own.into_iter().chain(["/etc/nccl.conf".into()]);
    paths.filter(|path| path.is_file()).flat_map(|path| {
        let mut bytes = Vec::new();
        let _ = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
        assignments(&String::from_utf8_lossy(&bytes))
    })
}

fn assignments(text: &str) -> Vec<(OsString, OsString)> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let pairs = lines.filter_map(|line| line.split('#').next()?.split_once('='));
    let pairs = pairs.map(|(name, value)| (name.trim(), value.trim().trim_matches(['"', '\''])));
    let pairs = pairs.filter(|(name, _)| name.starts_with("NCCL_"));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_save_it() {
        let text = "\u{feff}NCCL_IB_HCA==mlx5_0\r\n# NCCL_IB_SL=1\n\n NCCL_IB_TC = \"106\" # DSCP 26\n\
                    RINGSPAN_SIZE=3\nnonsense";
        let expected = [("NCCL_IB_HCA", "=mlx5_0"), ("NCCL_IB_TC", "106")];
        assert_eq!(assignments(text), expected.map(|(name, value)| (name.into(), value.into())));
    }
}
