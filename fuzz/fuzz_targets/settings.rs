//! Any environment gives settings that are in range, or an error that names a variable.

#![no_main]

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use ringspan::{Error, Transport};
use ringspan_proto::NameFilter;
use ringspan_proto::control::Address;

const OURS: &str = "RANK SIZE ADDR SECRET JOB_NAME TIMEOUT TRANSPORT DEVICE IFNAME PORTS REPRODUCIBLE \
    ALGORITHM THREADS QUEUE_PAIRS GID_INDEX PKEY SERVICE_LEVEL TRAFFIC_CLASS";
const LAUNCHERS: &str = "RANK WORLD_SIZE OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE PMI_RANK \
    PMI_SIZE SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_STEP_ID SLURM_STEP_NODELIST MASTER_ADDR \
    PMIX_NAMESPACE PMI_FD NCCL_IB_HCA NCCL_IB_SL";

/// A variable is a byte that picks its name and then its value, or else `name=value`.
fn variable(names: &[String], bytes: &[u8]) -> Option<(OsString, OsString)> {
    let (pick, rest) = bytes.split_first()?;
    let (name, value) = match names.get(usize::from(pick % 32)) {
        Some(name) => (name.as_bytes(), rest),
        None => rest.split_at(rest.iter().position(|byte| *byte == b'=')?),
    };
    Some((OsString::from_vec(name.into()), OsString::from_vec(value.into())))
}

/// What is printed, as for the comparison between ranks, must read back as the same.
fn assert_round_trip<T>(text: &str)
where
    T: std::str::FromStr + std::fmt::Display + std::fmt::Debug + PartialEq,
    T::Err: std::fmt::Debug + PartialEq,
{
    let value: T = text.parse().unwrap();
    assert_eq!(value.to_string().parse(), Ok(value));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let ours = OURS.split(' ').map(|name| format!("RINGSPAN_{name}"));
    let names: Vec<_> = ours.chain(LAUNCHERS.split(' ').map(str::to_owned)).collect();
    let variables = input.split(|byte| *byte == 0).filter_map(|bytes| variable(&names, bytes));
    match ringspan::fuzzing::read_settings(variables.collect()) {
        Ok(config) => {
            assert!(config.rank < config.size && config.size <= 1 << 20);
            assert!(!config.timeout.is_zero() && (1..=16).contains(&config.queue_pairs));
            assert_round_trip::<Transport>(&config.transport.to_string());
            assert_round_trip::<NameFilter>(&config.device);
            assert_round_trip::<NameFilter>(&config.ifname);
            if config.size > 1 && !config.addr.is_empty() {
                assert_round_trip::<Address>(&config.addr);
            }
        }
        Err(error @ Error::Setting { name, .. }) => assert!(error.to_string().starts_with(name)),
        Err(error) => panic!("{error}"),
    }
});
