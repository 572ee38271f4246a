//! How a long message is dealt out to the sockets of its connection.
//!
//! Both ends handle the stripes in order, while the kernel's buffers keep the other sockets busy.

use crate::limits::{CUT_BYTES, MAX_SOCKETS};

/// A shorter message takes one socket.
const SPLIT_BYTES: u64 = 32 << 10;
/// The longest stripe, which fits the receive buffer that a socket starts with.
const STRIPE_BYTES: u64 = 64 << 10;

/// The stripes of one message. They are equally long but for the last, and take the sockets in turn.
#[derive(Clone, Copy, Default)]
pub(super) struct Stripes {
    /// Socket 0 always has a turn. Bit `n` says that socket `n + 1` does too.
    further_sockets: u8,
    stripe_bytes: u64,
}

impl Stripes {
    pub(super) fn may_split(message_bytes: u64) -> bool {
        message_bytes >= SPLIT_BYTES
    }

    pub(super) fn new(message_bytes: u64, further_sockets: u8) -> Stripes {
        let further_sockets = further_sockets & (u8::MAX >> (9 - MAX_SOCKETS));
        if further_sockets == 0 || !Stripes::may_split(message_bytes) {
            return Stripes::default();
        }
        let sockets = u64::from(further_sockets.count_ones()) + 1;
        let stripes = message_bytes.div_ceil(STRIPE_BYTES).next_multiple_of(sockets);
        let stripe_bytes = message_bytes.div_ceil(stripes).next_multiple_of(CUT_BYTES);
        Stripes { further_sockets, stripe_bytes }
    }

    pub(super) fn further_sockets(self) -> u8 {
        self.further_sockets
    }

    /// The socket that carries the byte at `offset`, and the offset at which another takes over.
    #[inline]
    pub(super) fn at(self, offset: u64) -> (usize, u64) {
        let Some(stripe) = offset.checked_div(self.stripe_bytes) else { return (0, u64::MAX) };
        let mut sockets = u16::from(self.further_sockets) << 1 | 1;
        for _ in 0..stripe % u64::from(sockets.count_ones()) {
            sockets &= sockets - 1;
        }
        (sockets.trailing_zeros() as usize, (stripe + 1) * self.stripe_bytes)
    }
}
