//! Reads the environment. Surrounding spaces and the case of keywords do not matter, and empty means
//! unset.

use std::ffi::{OsStr, OsString};
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Config, setting};
use crate::Result;

type Parsed<T> = std::result::Result<T, String>;

/// The variables that hold a rank and a size: ours, and then those of torchrun, Open MPI, Hydra and
/// `srun`. Launchers nest, so the first that has a size counts.
const PLACES: [(&str, &str); 5] = [
    ("RINGSPAN_RANK", "RINGSPAN_SIZE"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

struct Environment(Vec<(OsString, OsString)>);

impl Environment {
    fn get<T>(&self, name: &'static str, parse: impl Fn(&str) -> Parsed<T>) -> Result<Option<T>> {
        let Some((_, value)) = self.0.iter().find(|(key, _)| key == name) else {
            return match self.0.iter().find(|(key, value)| is_mistyped(name, key, value)) {
                Some((key, _)) => {
                    Err(setting(name, "", format!("{key:?} is set; correct its name")))
                }
                None => Ok(None),
            };
        };
        let text =
            value.to_str().ok_or_else(|| setting(name, value.display(), "it is not UTF-8"))?;
        let trimmed = Some(text.trim()).filter(|text| !text.is_empty());
        trimmed.map(parse).transpose().map_err(|reason| setting(name, text, reason))
    }

    /// This process's rank, and the size of its group.
    fn place(&self) -> Result<(usize, usize)> {
        let unset = |name, reason: &str| setting(name, "", reason);
        for (index, (rank, size)) in PLACES.into_iter().enumerate() {
            match self.get(size, number)? {
                Some(1) => return Ok((self.get(rank, number)?.unwrap_or(0), 1)),
                Some(ranks) => {
                    let missing = || unset(rank, &format!("{size} needs it"));
                    return Ok((self.get(rank, number)?.ok_or_else(missing)?, ranks));
                }
                None if index == 0 && self.get(rank, number::<usize>)?.is_some() => {
                    return Err(unset(size, &format!("{rank} needs it")));
                }
                None => {}
            }
        }
        // Left alone, each process of a job would reduce nothing and succeed.
        match self.get("RINGSPAN_ADDR", |_| Ok(()))? {
            Some(()) => Err(unset("RINGSPAN_SIZE", "RINGSPAN_ADDR needs it, and RINGSPAN_RANK")),
            None => Ok((0, 1)),
        }
    }
}

/// Whether a variable is one of ours but for its case and one slip. Other unknown names may belong to
/// a script, or to a later release.
fn is_mistyped(ours: &str, key: &OsStr, value: &OsStr) -> bool {
    let (key, value) = (key.to_string_lossy(), value.to_string_lossy());
    // Kubernetes sets RINGSPAN_PORT=tcp://... wherever a service is named `ringspan`.
    ours.starts_with("RINGSPAN_")
        && !value.trim().is_empty()
        && !value.starts_with("tcp://")
        && key.trim().len().abs_diff(ours.len()) <= 1
        && strsim::osa_distance(ours, &key.trim().to_ascii_uppercase()) <= 1
}

pub(crate) fn read(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Result<Config> {
    let env = Environment(variables.into_iter().collect());
    let config = settings(&env, env.place()?)?;
    if config.size > 1 {
        config.root(None)?;
    }
    Ok(config)
}

/// The settings of a process that is no rank, whatever job its environment belongs to.
pub(crate) fn read_outside_a_group() -> Result<Config> {
    settings(&Environment(std::env::vars_os().collect()), (0, 1))
}

fn settings(env: &Environment, (rank, size): (usize, usize)) -> Result<Config> {
    let text = |name| env.get(name, |text| Ok(text.to_owned())).map(Option::unwrap_or_default);
    let defaults = Config::new(rank, size, text("RINGSPAN_ADDR")?);
    let algorithm =
        |text: &str| (!text.eq_ignore_ascii_case("auto")).then(|| text.parse()).transpose();
    let config = Config {
        secret: text("RINGSPAN_SECRET")?,
        timeout: env.get("RINGSPAN_TIMEOUT", seconds)?.unwrap_or(defaults.timeout),
        transport: env.get("RINGSPAN_TRANSPORT", str::parse)?.unwrap_or_default(),
        device: text("RINGSPAN_DEVICE")?,
        ifname: text("RINGSPAN_IFNAME")?,
        ports: env.get("RINGSPAN_PORTS", ports)?,
        reproducible: env.get("RINGSPAN_REPRODUCIBLE", switch)?.unwrap_or_default(),
        algorithm: env.get("RINGSPAN_ALGORITHM", algorithm)?.flatten(),
        aggregation: env.get("RINGSPAN_AGGREGATION", str::parse)?.unwrap_or_default(),
        sharp_shim: env.get("RINGSPAN_SHARP_SHIM", |path| Ok(path.into()))?,
        queue_pairs: env.get("RINGSPAN_QUEUE_PAIRS", number)?.unwrap_or(defaults.queue_pairs),
        gid_index: env.get("RINGSPAN_GID_INDEX", number)?,
        pkey: env.get("RINGSPAN_PKEY", number)?,
        service_level: env.get("RINGSPAN_SERVICE_LEVEL", number)?.unwrap_or_default(),
        traffic_class: env.get("RINGSPAN_TRAFFIC_CLASS", number)?,
        gpu: env.get("RINGSPAN_GPU", number)?,
        gpu_direct: env.get("RINGSPAN_GPU_DIRECT", switch)?.unwrap_or(true),
        fork_safe: true,
        ..defaults
    };
    config.seat()?;
    config.interfaces()?;
    config.device_filter()?;
    Ok(config)
}

/// A whole number, in decimal or with `0x`.
fn number<T: TryFrom<u64>>(text: &str) -> Parsed<T> {
    let value = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => text.parse(),
    };
    let most = u64::MAX >> (64 - 8 * size_of::<T>());
    let value = value.ok().and_then(|value| T::try_from(value).ok());
    value.ok_or_else(|| format!("it must be a whole number from 0 to {most}"))
}

fn seconds(text: &str) -> Parsed<Duration> {
    match text.trim_end_matches(['s', 'S']).trim_end().parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        }
        _ => Err("it must be a number of seconds above 0, or `inf`".to_owned()),
    }
}

fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("it must be 1 or 0".to_owned()),
    }
}

fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let ends = number(first.trim()).and_then(|first| Ok(first..=number(last.trim())?));
    ends.map_err(|_| "write it as first-last, from 1 to 65535".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Error, Transport};

    fn config(pairs: &[(&str, &str)]) -> Result<Config> {
        read(pairs.iter().map(|(key, value)| (format!("RINGSPAN_{key}").into(), value.into())))
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        let config = config(&[
            ("RANK", " 1\r"),
            ("SIZE", "02"),
            ("ADDR", "node-a:29400 "),
            ("TIMEOUT", "1.5 s"),
            ("TRANSPORT", "Verbs, SHM"),
            ("PORTS", "5000 - 5010"),
            ("REPRODUCIBLE", "True"),
            ("ALGORITHM", "AUTO"),
            ("AGGREGATION", " Leaf-1:7 , [::1]:8, "),
            ("PKEY", "0x8001"),
            ("GID_INDEX", ""),
        ])
        .unwrap();
        assert_eq!((config.rank, config.size, &*config.addr), (1, 2, "node-a:29400"));
        assert_eq!(config.timeout, Duration::from_millis(1500));
        assert_eq!(config.aggregation.to_string(), "Leaf-1:7,[::1]:8");
        assert_eq!(config.transport.to_string(), "shm,verbs");
        assert_eq!((config.ports, config.reproducible), (Some(5000..=5010), true));
        assert_eq!((config.algorithm, config.pkey, config.gid_index), (None, Some(0x8001), None));
    }

    #[test]
    fn nothing_set_is_a_group_of_one() {
        let config = config(&[("TIMEOUT", "1e400")]).unwrap();
        assert_eq!((config.rank, config.size, config.transport), (0, 1, Transport::AUTO));
        assert_eq!(config.timeout, Duration::MAX);
    }

    #[test]
    fn a_launched_process_is_never_quietly_alone() {
        let place = |pairs: &[(&str, &str)]| {
            let variables = pairs.iter().map(|(key, value)| (key.into(), value.into()));
            read(variables).map(|config| (config.rank, config.size)).map_err(|it| it.to_string())
        };
        let (addr, srun) = (("RINGSPAN_ADDR", "a:1"), ("SLURM_STEP_NUM_TASKS", "8"));
        let (task, inner) = (("SLURM_PROCID", "5"), [("PMI_RANK", "1"), ("PMI_SIZE", "2")]);
        assert_eq!(place(&[addr, srun, task]), Ok((5, 8)));
        assert_eq!(place(&[addr, srun, task, inner[0], inner[1]]), Ok((1, 2)));
        assert_eq!(place(&[("SLURM_PROCID", "0")]), Ok((0, 1)));
        assert!(place(&[srun, task]).unwrap_err().starts_with("RINGSPAN_ADDR"));
        assert!(place(&[addr]).unwrap_err().starts_with("RINGSPAN_SIZE"));
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        let group = [("RANK", "0"), ("SIZE", "2"), ("ADDR", "a:1")];
        let cases = [
            ("RANK", "2"),
            ("RANK", "-1"),
            ("RANK", ""),
            ("SIZE", "0"),
            ("SIZE", ""),
            ("SIZE", "2000000"),
            ("ADDR", "node-a"),
            ("ADDR", ""),
            ("TIMEOUT", "0"),
            ("TIMEOUT", "nan"),
            ("TIMEOUT", "5ms"),
            ("TRANSPORT", "rdma"),
            ("DEVICE", "mlx5_0:x"),
            ("IFNAME", "^"),
            ("PORTS", "9-1"),
            ("PORTS", "70000"),
            ("REPRODUCIBLE", "2"),
            ("ALGORITHM", "fast"),
            ("AGGREGATION", "shrap"),
            ("AGGREGATION", "a:1,b"),
            ("AGGREGATION", ","),
            ("QUEUE_PAIRS", "0"),
            ("GID_INDEX", "256"),
            ("SERVICE_LEVEL", "16"),
        ];
        for case in cases {
            match config(&[&[case][..], &group].concat()) {
                Err(Error::Setting { name, .. }) => {
                    assert_eq!(name, format!("RINGSPAN_{}", case.0))
                }
                other => panic!("{case:?} gave {other:?}"),
            }
        }
    }

    #[test]
    fn a_mistyped_name_is_named() {
        let set = |key: &str, value: &str| read([(key.into(), value.into())]);
        for key in ["RINGSPAN_TIMOUT", "ringspan_secret", "RINGPSAN_SIZE", "RINGSPAN_DEVICES"] {
            let message = set(key, "77").unwrap_err().to_string();
            assert!(message.contains(key) && !message.contains("77"), "{message}");
            assert!(set(key, " ").is_ok());
        }
        assert!(set("RINGSPAN_DIR", "/opt").is_ok() && set("RINGSPAN_PORT", "tcp://a:1").is_ok());
    }

    #[test]
    fn the_secret_stays_out_of_logs() {
        assert!(!format!("{:?}", config(&[("SECRET", "hunter2")])).contains("hunter2"));
    }
}
