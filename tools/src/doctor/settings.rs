//! The settings of a job, as a diagnosis speaks of them.

use std::collections::BTreeMap;

use ringspan::{Aggregation, Config, Error};

/// Our variables, each with the one of NCCL's that counts where ours is unset.
const BORROWED: [(&str, &str); 6] = [
    ("RINGSPAN_DEVICE", "NCCL_IB_HCA"),
    ("RINGSPAN_IFNAME", "NCCL_SOCKET_IFNAME"),
    ("RINGSPAN_GID_INDEX", "NCCL_IB_GID_INDEX"),
    ("RINGSPAN_SERVICE_LEVEL", "NCCL_IB_SL"),
    ("RINGSPAN_TRAFFIC_CLASS", "NCCL_IB_TC"),
    ("RINGSPAN_QUEUE_PAIRS", "NCCL_IB_QPS_PER_CONNECTION"),
];

fn is_set(name: &str) -> bool {
    std::env::var(name).is_ok_and(|value| !value.trim().is_empty())
}

fn counterpart(ours: &str) -> Option<&'static str> {
    BORROWED.iter().find(|(name, _)| *name == ours).map(|(_, theirs)| *theirs)
}

/// Whether a setting that is not at its default has its value from NCCL's.
pub(super) fn is_borrowed(ours: &str) -> bool {
    counterpart(ours).is_some() && !is_set(ours)
}

/// Where a setting that is not at its default has its value from.
pub(super) fn source(ours: &str) -> String {
    match counterpart(ours).filter(|_| is_borrowed(ours)) {
        Some(theirs) if is_set(theirs) => theirs.to_owned(),
        Some(theirs) => format!("nccl.conf's {theirs}"),
        None => ours.to_owned(),
    }
}

/// Every name that a setting may have on another rank.
pub(super) fn names(ours: &str) -> String {
    counterpart(ours).map_or(ours.to_owned(), |theirs| format!("{ours} or {theirs}"))
}

/// How to get a setting's default. To unset ours would bring NCCL's into force, and to unset that one
/// a file's.
pub(super) fn reset(ours: &str) -> String {
    counterpart(ours).map_or(format!("unset {ours}"), |_| format!("set {ours}=auto"))
}

/// What to do about a value that the library has refused with this error.
pub(super) fn remedy(error: &Error) -> String {
    let is_named = |it: &str| matches!(error, Error::Setting { name, .. } if *name == it);
    match BORROWED.iter().find(|(ours, theirs)| is_named(ours) || is_named(theirs)) {
        Some((ours, theirs)) if is_named(theirs) => {
            format!("correct {}, or {}", source(ours), reset(ours))
        }
        Some((ours, _)) => format!("correct it, or {}", reset(ours)),
        None => "correct or unset it".to_owned(),
    }
}

/// Whether the job may use this link.
pub(super) fn allows(config: &Config, link: &str) -> bool {
    let is_listed = config.transport.to_string().split(',').any(|it| it == link || it == "auto");
    is_listed && !(link == "verbs" && config.is_rdma_disabled())
}

/// The settings that bear on the fabric and are not at their defaults. Those of NCCL's that have no
/// counterpart with the same meaning keep their names.
pub(super) fn changed(config: &Config) -> BTreeMap<String, String> {
    let defaults = values(&Config::new(0, 1, ""));
    let changed = values(config).into_iter().zip(defaults).filter(|(ours, usual)| ours != usual);
    let nccls = config.nccl_settings().iter().cloned();
    let nccls = nccls.filter(|(name, _)| BORROWED.iter().all(|(_, theirs)| theirs != name));
    changed.map(|(ours, _)| ours).chain(nccls).map(|(name, it)| (name.to_owned(), it)).collect()
}

/// Those that must agree come first.
fn values(config: &Config) -> [(&'static str, String); 16] {
    fn text(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }
    // Each rank may have nodes of its own.
    let aggregation = match &config.aggregation {
        Aggregation::Nodes(nodes) => format!("a list of {} nodes", nodes.len()),
        other => other.to_string(),
    };
    [
        ("RINGSPAN_TRANSPORT", config.transport.to_string()),
        ("RINGSPAN_REPRODUCIBLE", u8::from(config.reproducible).to_string()),
        ("RINGSPAN_ALGORITHM", text(config.algorithm)),
        ("RINGSPAN_AGGREGATION", aggregation),
        ("RINGSPAN_DEVICE", config.device.clone()),
        ("RINGSPAN_IFNAME", config.ifname.clone()),
        ("RINGSPAN_GPU_DIRECT", u8::from(config.gpu_direct).to_string()),
        ("RINGSPAN_TRUST_IOMMU", u8::from(config.trust_iommu).to_string()),
        ("RINGSPAN_QUEUE_PAIRS", config.queue_pairs.to_string()),
        ("RINGSPAN_SHARP_IN_PLACE", u8::from(config.sharp_in_place).to_string()),
        ("RINGSPAN_THREADS", text(config.threads)),
        ("RINGSPAN_KEEP_REGISTRATIONS", text(config.keep_registrations.map(u8::from))),
        ("RINGSPAN_GID_INDEX", text(config.gid_index)),
        ("RINGSPAN_PKEY", text(config.pkey.map(|pkey| format!("{pkey:#06x}")))),
        ("RINGSPAN_SERVICE_LEVEL", config.service_level.to_string()),
        ("RINGSPAN_TRAFFIC_CLASS", text(config.traffic_class)),
    ]
}

/// Whether the start-up fails if ranks differ in this setting.
pub(super) fn must_agree(name: &str) -> bool {
    values(&Config::new(0, 1, ""))[..4].iter().any(|(agreed, _)| *agreed == name)
}
