//! How the ranks of a group agree on whether a tree has started, and on what it serves.

use std::time::Duration;

use ringspan_element::Op;
use ringspan_proto::control::Timeout;

use crate::call::Request;
use crate::driver::Driver;
use crate::error::Result;
use crate::schedule::{Capabilities, Framing};

/// The most of an objection that is passed on.
const OBJECTION_BYTES: usize = 1024;

/// What all ranks have agreed, or the objection of the first that has one.
pub(super) type Agreed<T> = Result<std::result::Result<T, Objection>>;

/// Why a tree is not used.
pub(super) struct Objection {
    pub(super) reason: String,
    /// This rank lacks the software for it, as most do whose fabric has no such tree.
    pub(super) is_not_installed: bool,
}

impl From<String> for Objection {
    fn from(reason: String) -> Objection {
        Objection { reason, is_not_installed: false }
    }
}

/// A tree, or a set of them, that has started but has not been tried.
pub(super) struct StartedTree {
    pub(super) name: String,
    pub(super) capabilities: Capabilities,
    pub(super) framing: Framing,
    /// Why it does not serve more.
    pub(super) limits: Vec<String>,
    /// Otherwise each of its types and operators must be proved.
    pub(super) has_our_kernels: bool,
}

/// Changes the timeout for a step of the start-up, and gives the one before.
pub(super) fn replace_timeout(driver: &mut Driver, time: Duration) -> Duration {
    let old = driver.rank().watch().timeout();
    driver.rank_mut().set_timeout(Timeout { time, ..old });
    old.time
}

/// What all ranks' capabilities have in common.
pub(super) fn intersect(
    driver: &mut Driver,
    mut capabilities: Capabilities,
) -> Result<Capabilities> {
    let bits = bytemuck::bytes_of_mut(&mut capabilities);
    driver.run(&Request::all_reduce_in_place(bits, Op::BitAnd))?;
    Ok(capabilities)
}

/// Gives every rank its own value if none has an objection, and otherwise the first objection.
pub(super) fn agree<T>(driver: &mut Driver, own: std::result::Result<T, Objection>) -> Agreed<T> {
    let info = driver.rank().own();
    let mut first = [if own.is_ok() { u32::MAX } else { info.rank }];
    driver.run(&Request::all_reduce_in_place(&mut first, Op::Min))?;
    let [first] = first;
    if first >= info.size {
        return Ok(own);
    }
    let objection = own.err().unwrap_or_else(|| String::new().into());
    let mut text = objection.reason.into_bytes();
    text.resize(OBJECTION_BYTES, 0);
    driver.run(&Request::broadcast(&mut text, first as usize))?;
    let text = String::from_utf8_lossy(&text);
    let reason = format!("on rank {first}, {}", text.trim_end_matches('\0'));
    Ok(Err(Objection { reason, ..objection }))
}
