//! The tag that every message and grant carries.
//!
//! ```text
//! 0        8        16     20          21     22   23
//! | seq    | len    | root | collective | type | op | purpose |      little-endian
//! ```

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const _: () = assert!(cfg!(target_endian = "little"), "headers are sent as they lie in memory");

/// All that the ranks in a call must agree on. It is kept whole instead of hashed, so that whoever
/// sees a mismatch can say what differs. The meaning of the codes belongs to the caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Digest {
    /// The length in elements.
    pub len: u64,
    /// The root, or a hash of the counts of an uneven call.
    pub root: u32,
    /// Which collective.
    pub collective: u8,
    /// The element type.
    pub dtype: u8,
    /// The operator.
    pub op: u8,
    /// The method that the collective serves, or zero if it is a call of its own.
    pub purpose: u8,
}

/// A call's number and digest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Tag {
    /// The number of the collective, or of the message between two ranks. It wraps.
    pub seq: u64,
    /// What the call is.
    pub digest: Digest,
}

impl Tag {
    #[inline]
    pub(crate) fn expect(&self, theirs: Tag) -> Result<()> {
        if *self == theirs { Ok(()) } else { Err(Error::Mismatch(theirs)) }
    }
}

/// Whether sequence number `a` comes before `b`, across the wrap.
pub fn precedes(a: u64, b: u64) -> bool {
    a.wrapping_sub(b).cast_signed() < 0
}

/// Each lane is a connection of its own, so a message that nobody has asked for yet cannot stand
/// in the way of a collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    /// Calls that the whole group makes.
    #[default]
    Collective,
    /// Send and receive.
    Pair,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_has_the_documented_layout() {
        let digest =
            Digest { len: 0x1_0000_0002, root: 3, collective: 4, dtype: 5, op: 6, purpose: 0 };
        assert_eq!(
            bytemuck::bytes_of(&Tag { seq: 0x0107, digest }),
            [7, 1, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 3, 0, 0, 0, 4, 5, 6, 0]
        );
    }

    #[test]
    fn order_holds_across_the_wrap() {
        assert!(precedes(u64::MAX, 0) && precedes(1, 2));
        assert!(!precedes(0, u64::MAX) && !precedes(5, 5));
    }
}
