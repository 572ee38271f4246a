//! Which links a job may use.

use std::fmt;
use std::str::FromStr;

use crate::error::Error;

/// The links that a job may use: `auto`, or a list such as `shm,verbs`.
///
/// Of those allowed, neighbours on a node use shared memory, and other pairs use verbs if every rank
/// has a NIC and otherwise TCP. The start-up fails if the allowed links cannot connect the job.
///
/// ```
/// let mut config = ringspan::Config::from_env()?;
/// config.transport = "shm,verbs".parse()?;
/// # Ok::<(), ringspan::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Transport {
    pub(crate) shm: bool,
    pub(crate) verbs: bool,
    pub(crate) tcp: bool,
}

impl Transport {
    /// All links.
    pub const AUTO: Transport = Transport { shm: true, verbs: true, tcp: true };
    /// Shared memory only, so one node only.
    pub const SHM: Transport = Transport { shm: true, ..Transport::NONE };
    /// RDMA only, also inside a node.
    pub const VERBS: Transport = Transport { verbs: true, ..Transport::NONE };
    /// TCP only, also inside a node.
    pub const TCP: Transport = Transport { tcp: true, ..Transport::NONE };
    pub(crate) const NONE: Transport = Transport { shm: false, verbs: false, tcp: false };
}

impl Default for Transport {
    fn default() -> Transport {
        Transport::AUTO
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Transport, Error> {
        let mut transport = Transport::NONE;
        for name in text.split([',', ' ']).map(str::trim).filter(|name| !name.is_empty()) {
            match name.to_ascii_lowercase().as_str() {
                "auto" => transport = Transport::AUTO,
                "shm" => transport.shm = true,
                "verbs" => transport.verbs = true,
                "tcp" => transport.tcp = true,
                _ => {
                    let reason =
                        format!("`{name}` is not a link; use auto, or any of shm,verbs,tcp");
                    return Err(Error::setting("the transport", text, reason));
                }
            }
        }
        Ok(if transport == Transport::NONE { Transport::AUTO } else { transport })
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let links =
            [self.shm.then_some("shm"), self.verbs.then_some("verbs"), self.tcp.then_some("tcp")];
        let list = Vec::from_iter(links.into_iter().flatten()).join(",");
        f.pad(if *self == Transport::AUTO { "auto" } else { &list })
    }
}
