//! The fabric settings that a site has made for NCCL, which count where ours are unset.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use super::nccl_values::{ack_timeout, at_most, clamped, gpu_direct_level, is_on};
use crate::backend::GpuDirect;
use crate::bootstrap::variables::{Parsed, Variables, number};
use crate::error::Result;

/// One of our variables, and NCCL's counterpart.
pub(crate) struct Alias {
    pub(crate) ours: &'static str,
    pub(crate) nccl: &'static str,
}

pub(crate) const DEVICE: Alias = Alias { ours: "RINGSPAN_DEVICE", nccl: "NCCL_IB_HCA" };
pub(crate) const IFNAME: Alias = Alias { ours: "RINGSPAN_IFNAME", nccl: "NCCL_SOCKET_IFNAME" };
const GID_INDEX: Alias = Alias { ours: "RINGSPAN_GID_INDEX", nccl: "NCCL_IB_GID_INDEX" };
pub(super) const SERVICE_LEVEL: Alias =
    Alias { ours: "RINGSPAN_SERVICE_LEVEL", nccl: "NCCL_IB_SL" };
pub(super) const TRAFFIC_CLASS: Alias =
    Alias { ours: "RINGSPAN_TRAFFIC_CLASS", nccl: "NCCL_IB_TC" };
pub(super) const QUEUE_PAIRS: Alias =
    Alias { ours: "RINGSPAN_QUEUE_PAIRS", nccl: "NCCL_IB_QPS_PER_CONNECTION" };

/// NCCL's default, which is also the most that a queue pair takes.
const MOST_RETRIES: u8 = 7;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// What has been taken from NCCL's variables.
#[derive(Clone, Debug, Default)]
pub(crate) struct Inherited {
    /// Each variable that counts and its value, so that a message can name the true source.
    pub(super) sources: Vec<(&'static str, String)>,
    pub(super) disables_rdma: bool,
    /// As long as `Config::gid_index` has this value, it applies only to RoCE.
    pub(super) gid_index: Option<u8>,
    pub(super) pkey_index: Option<u16>,
    pub(super) ack_timeout: Option<u8>,
    pub(super) retries: Option<u8>,
    pub(super) adaptive_routing: Option<bool>,
    pub(super) negotiates_ece: Option<bool>,
    pub(crate) avoids_crossing: bool,
    pub(super) gpu_direct: Option<GpuDirect>,
}

impl Inherited {
    /// Reads the variables that have no field of their own in `Config`.
    pub(super) fn read(env: &Variables) -> Result<Inherited> {
        let is_unset = |ours| env.text(ours).map(|text| text.is_none());
        let mut it = Inherited::default();
        if is_unset("RINGSPAN_TRANSPORT")? {
            it.disables_rdma = it.take(env, "NCCL_IB_DISABLE", is_on).unwrap_or(false);
        }
        if is_unset("RINGSPAN_PKEY")? {
            it.pkey_index = it.take(env, "NCCL_IB_PKEY", at_most(u16::MAX));
        }
        if is_unset("RINGSPAN_GPU_DIRECT")? {
            let level = it.take(env, "NCCL_NET_GDR_LEVEL", gpu_direct_level);
            it.gpu_direct = level.map(|it| it.map_or(GpuDirect::Neighbours, GpuDirect::Within));
        }
        it.ack_timeout = it.take(env, "NCCL_IB_TIMEOUT", ack_timeout);
        it.retries = it.take(env, "NCCL_IB_RETRY_CNT", clamped(MOST_RETRIES));
        it.adaptive_routing = it.take(env, "NCCL_IB_ADAPTIVE_ROUTING", is_on);
        it.negotiates_ece = it.take(env, "NCCL_IB_ECE_ENABLE", is_on);
        it.avoids_crossing = it.take(env, "NCCL_CROSS_NIC", is_on) == Some(false);
        Ok(it)
    }

    /// Reads one of NCCL's variables. A value that makes no sense counts as unset, with a warning.
    fn take<T>(
        &mut self,
        env: &Variables,
        name: &'static str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let text = env.raw(name)?.to_string_lossy();
        // Quotes are left over from a file of variables.
        let text = text.trim().trim_matches(['"', '\'']);
        // -1 and -2 are NCCL's own marks for "unset".
        if text.is_empty() || text == "-2" || is_default(text) {
            return None;
        }
        let value = parse(text);
        match value {
            Some(_) => self.sources.push((name, text.to_owned())),
            None => tracing::warn!("{name} is ignored, since `{text}` is not a value for it"),
        }
        value
    }

    /// Reads a list from our variable, or else from NCCL's. Either may ask for the default.
    pub(super) fn list(
        &mut self,
        env: &Variables,
        alias: Alias,
        parse: impl Fn(&str) -> Parsed<String>,
    ) -> Result<String> {
        let mut list = env.get(alias.ours, or_default(&parse))?;
        if list.is_none() {
            self.sources.extend(env.text(alias.nccl)?.map(|text| (alias.nccl, text)));
            list = env.get(alias.nccl, or_default(&parse))?;
        }
        Ok(list.flatten().unwrap_or_default())
    }

    /// The same for a number. Ours must be right, while NCCL's is read as leniently as NCCL does.
    pub(super) fn number<T>(
        &mut self,
        env: &Variables,
        alias: Alias,
        ours: impl Fn(&str) -> Parsed<T>,
        nccls: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let value = env.get(alias.ours, or_default(ours))?;
        Ok(value.unwrap_or_else(|| self.take(env, alias.nccl, nccls)))
    }

    /// Reads the GID index, and notes it if it is NCCL's.
    pub(super) fn read_gid_index(&mut self, env: &Variables) -> Result<Option<u8>> {
        let index = self.number(env, GID_INDEX, number, at_most(u8::MAX))?;
        self.gid_index = index.filter(|_| self.sources.iter().any(|it| it.0 == GID_INDEX.nccl));
        Ok(index)
    }

    /// How long NCCL would retry before it gave a link up, if the site has set that.
    pub(super) fn link_timeout(&self) -> Option<Duration> {
        let each_try = Duration::from_nanos(4096 << self.ack_timeout?);
        Some(each_try * self.retries.unwrap_or(MOST_RETRIES).into())
    }

    /// Whether a setting's value is still the one from NCCL's variable.
    pub(crate) fn has(&self, alias: Alias, value: &str) -> bool {
        self.sources.iter().any(|(name, text)| *name == alias.nccl && text == value)
    }
}

fn is_default(text: &str) -> bool {
    text == "-1" || text.eq_ignore_ascii_case("auto")
}

/// Also takes `auto` and -1, which ask for the default.
pub(super) fn or_default<T>(
    parse: impl Fn(&str) -> Parsed<T>,
) -> impl Fn(&str) -> Parsed<Option<T>> {
    move |text| (!is_default(text)).then(|| parse(text)).transpose()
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
