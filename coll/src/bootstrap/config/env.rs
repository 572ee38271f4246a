//! Reads the environment into a configuration. The case of keywords does not matter.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use ringspan_proto::NameFilter;
use ringspan_proto::limits::MAX_QUEUE_PAIRS;

use super::nccl::{self, Inherited, or_default};
use super::nccl_values::{at_most, integer};
use super::{Config, LEVEL_RULE, PORTS_RULE};
use crate::bootstrap::launcher::{self, Ancestor};
use crate::bootstrap::variables::{Parsed, Variables, number};
use crate::error::{Error, Result};

/// This process's environment, followed by the variables in NCCL's configuration files.
fn own_variables() -> Variables {
    let is_stale = |name: &_| name == "SLURM_STEP_ID" && launcher::is_in_a_batch_script();
    std::env::vars_os().filter(|(name, _)| !is_stale(name)).chain(nccl::from_files()).collect()
}

pub(super) fn read_own() -> Result<Config> {
    read_for_rank(&own_variables(), launcher::ancestors())
}

/// Reads these variables as if they were the environment.
#[cfg(any(test, fuzzing))]
pub(crate) fn read(
    variables: impl IntoIterator<Item = (std::ffi::OsString, std::ffi::OsString)>,
) -> Result<Config> {
    read_for_rank(&variables.into_iter().collect(), std::iter::empty())
}

fn read_for_rank(env: &Variables, ancestors: impl Iterator<Item = Ancestor>) -> Result<Config> {
    let launched = launcher::detect(env, ancestors)?;
    let mut config = settings(env, launched.rank, launched.size)?;
    config.launched = Some(launched);
    // With no address, the caller may yet supply one, or a listener.
    if config.size > 1 && !config.addr.is_empty() {
        config.root(None)?;
    }
    Ok(config)
}

/// Reads the settings of a process that is not a rank. Any launcher's variables are ignored.
pub(crate) fn read_outside_a_group() -> Result<Config> {
    settings(&own_variables(), 0, 1)
}

fn settings(env: &Variables, rank: usize, size: usize) -> Result<Config> {
    let text = |name| env.text(name).map(Option::unwrap_or_default);
    let defaults = Config::new(rank, size, text("RINGSPAN_ADDR")?);
    let algorithm =
        |text: &str| (!text.eq_ignore_ascii_case("auto")).then(|| keyword(text)).transpose();
    let mut inherited = Inherited::read(env)?;
    let link_timeout = inherited.link_timeout().unwrap_or_default().max(defaults.link_timeout);
    let nccl_pairs =
        |text: &str| Some(usize::try_from(integer(text)?).ok()?.clamp(1, MAX_QUEUE_PAIRS));
    let queue_pairs = inherited.number(env, nccl::QUEUE_PAIRS, number, nccl_pairs)?;
    let service_level = inherited.number(env, nccl::SERVICE_LEVEL, service_level, at_most(15))?;
    let config = Config {
        secret: text("RINGSPAN_SECRET")?,
        aggregation_secret: text("RINGSPAN_AGGREGATION_SECRET")?,
        job_name: text("RINGSPAN_JOB_NAME")?,
        timeout: env.get("RINGSPAN_TIMEOUT", seconds)?.unwrap_or(defaults.timeout),
        link_timeout: env.get("RINGSPAN_LINK_TIMEOUT", seconds)?.unwrap_or(link_timeout),
        transport: env.get("RINGSPAN_TRANSPORT", keyword)?.unwrap_or_default(),
        device: inherited.list(env, nccl::DEVICE, names)?,
        ifname: inherited.list(env, nccl::IFNAME, names)?,
        ports: env.get("RINGSPAN_PORTS", ports)?,
        reproducible: env.get("RINGSPAN_REPRODUCIBLE", switch)?.unwrap_or_default(),
        algorithm: env.get("RINGSPAN_ALGORITHM", algorithm)?.flatten(),
        aggregation: env.get("RINGSPAN_AGGREGATION", keyword)?.unwrap_or_default(),
        sharp_shim: env.get("RINGSPAN_SHARP_SHIM", |path| Ok(path.into()))?,
        sharp_in_place: env.get("RINGSPAN_SHARP_IN_PLACE", switch)?.unwrap_or_default(),
        queue_pairs: queue_pairs.unwrap_or(defaults.queue_pairs),
        threads: env.get("RINGSPAN_THREADS", or_default(number))?.flatten(),
        keep_registrations: env.get("RINGSPAN_KEEP_REGISTRATIONS", or_default(switch))?.flatten(),
        gid_index: inherited.read_gid_index(env)?,
        pkey: env.get("RINGSPAN_PKEY", or_default(number))?.flatten(),
        service_level: service_level.unwrap_or_default(),
        traffic_class: inherited.number(env, nccl::TRAFFIC_CLASS, number, at_most(u8::MAX))?,
        gpu: env.get("RINGSPAN_GPU", number)?,
        gpu_direct: env.get("RINGSPAN_GPU_DIRECT", switch)?.unwrap_or(true),
        trust_iommu: env.get("RINGSPAN_TRUST_IOMMU", switch)?.unwrap_or(false),
        inherited,
        ..defaults
    };
    config.rank_info()?;
    config.interfaces()?;
    Ok(config)
}

/// Parses a setting that has a type of its own. It keeps only the reason of an error, so that the
/// caller can name the variable.
fn keyword<T: FromStr<Err = Error>>(text: &str) -> Parsed<T> {
    text.parse().map_err(|error| match error {
        Error::Setting { reason, .. } => reason,
        other => other.to_string(),
    })
}

fn names(text: &str) -> Parsed<String> {
    text.parse::<NameFilter>().map(|_| text.to_owned())
}

fn service_level(text: &str) -> Parsed<u8> {
    number(text).ok().filter(|level| *level < 16).ok_or(LEVEL_RULE.to_owned())
}

fn seconds(text: &str) -> Parsed<Duration> {
    match text.trim_end_matches(['s', 'S']).trim_end().parse::<f64>() {
        Ok(time) if time > 0.0 => Ok(Duration::try_from_secs_f64(time).unwrap_or(Duration::MAX)),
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
    ends.map_err(|_| PORTS_RULE.to_owned())
}

#[cfg(test)]
mod tests {
    use ringspan_proto::Distance;

    use super::*;
    use crate::Transport;
    use crate::backend::GpuDirect;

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
    fn the_sites_nccl_settings_count_where_ours_are_unset() {
        let site = [
            ("NCCL_IB_HCA", "^mlx5_2"),
            ("NCCL_SOCKET_IFNAME", "=eth0"),
            ("NCCL_IB_GID_INDEX", "3"),
            ("NCCL_IB_TC", "0x6a"),
            ("NCCL_IB_SL", "5"),
        ];
        let with = |first: &[(&str, &str)]| {
            read(first.iter().chain(&site).map(|(key, value)| (key.into(), value.into())))
        };
        let fabric = |first: &[(&str, &str)]| {
            let Config { device, ifname, gid_index, traffic_class, service_level, .. } =
                with(first).unwrap();
            format!("{device} {ifname} {gid_index:?} {traffic_class:?} {service_level}")
        };
        assert_eq!(fabric(&[]), "^mlx5_2 =eth0 Some(3) Some(106) 5");
        let ours = [("RINGSPAN_DEVICE", "rxe"), ("RINGSPAN_IFNAME", "Auto")];
        assert_eq!(fabric(&ours), "rxe  Some(3) Some(106) 5");
        let defaults = [("NCCL_IB_GID_INDEX", "-1"), ("RINGSPAN_SERVICE_LEVEL", "0")];
        assert_eq!(fabric(&defaults), "^mlx5_2 =eth0 None Some(106) 0");
        for name in ["NCCL_IB_HCA", "NCCL_SOCKET_IFNAME"] {
            assert!(with(&[(name, "^")]).unwrap_err().to_string().starts_with(name));
        }
        let odd = [("NCCL_IB_GID_INDEX", "^"), ("NCCL_IB_TC", "'41'"), ("NCCL_IB_SL", "16")];
        assert_eq!(fabric(&odd), "^mlx5_2 =eth0 None Some(41) 0");
    }

    /// Reads assignments with spaces between them.
    fn site(text: &str) -> Config {
        let pairs = text.split(' ').filter_map(|it| it.split_once('='));
        read(pairs.map(|(name, value)| (name.into(), value.into()))).unwrap()
    }

    #[test]
    fn nccls_retries_and_queue_pairs_are_clamped() {
        let options = |text| {
            let it = site(text).verbs_options(None);
            (it.ack_timeout, it.retries, it.pairs_per_nic, it.link_timeout.as_secs())
        };
        let usual = options("");
        assert_eq!(options("NCCL_IB_TIMEOUT=22 NCCL_IB_RETRY_CNT=13"), (22, 7, 1, 120));
        assert_eq!(options("NCCL_IB_TIMEOUT=14 NCCL_IB_RETRY_CNT=0"), (14, 0, 1, usual.3));
        assert_eq!(options("NCCL_IB_TIMEOUT=22 RINGSPAN_LINK_TIMEOUT=5").3, 5);
        assert_eq!(["NCCL_IB_TIMEOUT=0", "NCCL_IB_TIMEOUT=50"].map(|it| options(it).0), [31, 31]);
        assert_eq!(options("NCCL_IB_QPS_PER_CONNECTION=128").2, 16);
        assert_eq!(options("NCCL_IB_QPS_PER_CONNECTION=4 RINGSPAN_QUEUE_PAIRS=2").2, 2);
        assert_eq!(options("NCCL_IB_QPS_PER_CONNECTION=4 RINGSPAN_QUEUE_PAIRS=auto"), usual);
        assert_eq!(options("NCCL_IB_QPS_PER_CONNECTION=0 NCCL_IB_TIMEOUT=long"), usual);
    }

    #[test]
    fn nccls_switches_are_followed() {
        let routing = |text| site(text).verbs_options(None).adaptive_routing;
        assert_eq!(routing("NCCL_IB_ADAPTIVE_ROUTING=0"), Some(false));
        assert_eq!(routing("NCCL_IB_ADAPTIVE_ROUTING=1"), Some(true));
        let ece = |text| site(text).verbs_options(None).negotiates_ece;
        assert_eq!(["NCCL_IB_ECE_ENABLE=0", "NCCL_IB_ECE_ENABLE=1"].map(ece), [false, true]);
        assert_eq!(routing("NCCL_IB_ADAPTIVE_ROUTING=-2"), None);
        let avoids = |text| site(text).inherited.avoids_crossing;
        assert_eq!(["NCCL_CROSS_NIC=0", "NCCL_CROSS_NIC=2", ""].map(avoids), [true, false, false]);

        let reach = |text| site(text).gpu_direct_reach();
        assert_eq!(reach(""), GpuDirect::Within(Distance::Switches));
        assert_eq!(reach("NCCL_NET_GDR_LEVEL=PHB"), GpuDirect::Within(Distance::HostBridge));
        assert_eq!(reach("NCCL_NET_GDR_LEVEL=LOC"), GpuDirect::Neighbours);
        assert_eq!(reach("NCCL_NET_GDR_LEVEL=LOC RINGSPAN_GPU_DIRECT=1"), reach(""));
        assert_eq!(reach("NCCL_NET_GDR_LEVEL=SYS RINGSPAN_GPU_DIRECT=0"), GpuDirect::Off);
    }

    #[test]
    fn nccl_ib_disable_is_no_disagreement_and_yields_to_ours() {
        let mut disabled = site("NCCL_IB_DISABLE=1");
        assert!(disabled.is_rdma_disabled() && !site("NCCL_IB_DISABLE=0").is_rdma_disabled());
        assert_eq!(disabled.agreed_settings(), site("").agreed_settings());
        assert!(!site("NCCL_IB_DISABLE=1 RINGSPAN_TRANSPORT=auto").is_rdma_disabled());
        disabled.transport = Transport::VERBS;
        assert!(!disabled.is_rdma_disabled());
    }

    #[test]
    fn nccls_indices_keep_their_meaning() {
        let indices = |config: &Config| {
            let it = config.port_options();
            (it.gid_index, it.roce_gid_index, it.pkey, it.pkey_index)
        };
        let mut nccls = site("NCCL_IB_GID_INDEX=0x3 NCCL_IB_PKEY=1");
        assert_eq!(indices(&nccls), (None, Some(3), None, Some(1)));
        nccls.gid_index = Some(1);
        assert_eq!(indices(&nccls).0, Some(1));
        let ours =
            site("NCCL_IB_GID_INDEX=3 RINGSPAN_GID_INDEX=3 NCCL_IB_PKEY=1 RINGSPAN_PKEY=auto");
        assert_eq!(indices(&ours), (Some(3), None, None, None));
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
            ("THREADS", "0"),
            ("THREADS", "65"),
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
        let not_utf8 = std::os::unix::ffi::OsStringExt::from_vec(b"hunter2\xff".to_vec());
        let message = read([("RINGSPAN_SECRET".into(), not_utf8)]).unwrap_err().to_string();
        assert!(
            message.starts_with("RINGSPAN_SECRET") && !message.contains("hunter2"),
            "{message}"
        );
    }
}
