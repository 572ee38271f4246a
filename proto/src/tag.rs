//! The tag that every message and grant carries.
//!
//! ```text
//! 0        8        16     20          21     22   23
//! | seq    | len    | root | collective | type | op | purpose |      little-endian
//! ```

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

const _: () = assert!(cfg!(target_endian = "little"), "headers are sent as they lie in memory");

/// All that the ranks in a call must agree on. It is kept whole instead of hashed, so that whoever
/// sees a mismatch can say what differs. The meaning of the codes belongs to the caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Signature {
    /// The length: in elements for a reduction, and otherwise in bytes.
    pub len: u64,
    /// The root, or a hash of the counts of an uneven call.
    pub root: u32,
    /// Which collective.
    pub collective: u8,
    /// The element type, or [`Signature::UNTYPED`].
    pub dtype: u8,
    /// The operator.
    pub op: u8,
    /// The method that the collective serves, or zero if it is a call of its own.
    pub purpose: u8,
}

impl Signature {
    /// The `dtype` of a rank that moves plain bytes. It agrees with any type that its peers name.
    pub const UNTYPED: u8 = u8::MAX;
}

/// A call's number and signature.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Tag {
    /// The number of the collective, or of the message between two ranks. It wraps.
    pub seq: u64,
    /// What the call is.
    pub signature: Signature,
}

impl Tag {
    /// Whether two ranks with these tags are in the same call.
    #[inline]
    pub fn agrees_with(&self, other: &Tag) -> bool {
        // As words, they take a third of the instructions that their fields do.
        let [a, b, c]: [u64; 3] = bytemuck::cast(*self);
        let [x, y, z]: [u64; 3] = bytemuck::cast(*other);
        a == x && b == y && (c == z || self.agrees_untyped(other))
    }

    #[cold]
    fn agrees_untyped(&self, other: &Tag) -> bool {
        let dtypes = [self.signature.dtype, other.signature.dtype];
        dtypes.contains(&Signature::UNTYPED) && self.untyped() == other.untyped()
    }

    /// The same tag without its element type.
    pub fn untyped(&self) -> Tag {
        Tag { signature: Signature { dtype: Signature::UNTYPED, ..self.signature }, ..*self }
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
        let signature =
            Signature { len: 0x1_0000_0002, root: 3, collective: 4, dtype: 5, op: 6, purpose: 0 };
        assert_eq!(
            bytemuck::bytes_of(&Tag { seq: 0x0107, signature }),
            [7, 1, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 3, 0, 0, 0, 4, 5, 6, 0]
        );
    }

    #[test]
    fn order_holds_across_the_wrap() {
        assert!(precedes(u64::MAX, 0) && precedes(1, 2));
        assert!(!precedes(0, u64::MAX) && !precedes(5, 5));
    }
}
