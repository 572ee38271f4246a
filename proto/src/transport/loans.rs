//! Tracks which part of an outgoing stream is still being read from its source.

use std::collections::VecDeque;

use super::message::Sent;

/// The parts of a stream that are on loan. Each ends when a wrapping counter reaches its number.
pub(crate) struct Loans {
    position: u64,
    open: VecDeque<(u64, u32)>,
}

impl Loans {
    pub(crate) fn new(capacity: usize) -> Self {
        let position = u64::MAX - (1 << 20);
        Loans { position, open: VecDeque::with_capacity(capacity) }
    }

    /// Appends `bytes` to the stream, which stay on loan if there is an `until`.
    #[inline]
    pub(crate) fn push(&mut self, bytes: u64, until: Option<u32>) {
        if let Some(until) = until {
            self.open.push_back((self.position, until));
        }
        self.position = self.position.wrapping_add(bytes);
    }

    pub(crate) fn sent(&self, bytes: u64, copied_bytes: u64) -> Sent {
        Sent { bytes, copied_bytes, position: self.position }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Ends the loans that the counter has reached, and gives the position before which there is none.
    #[inline]
    pub(crate) fn settle(&mut self, count: u32) -> u64 {
        while let Some(&(start, until)) = self.open.front() {
            if !reached(count, until) {
                return start;
            }
            self.open.pop_front();
        }
        self.position
    }
}

/// Whether a wrapping counter has reached `target`.
pub(crate) fn reached(count: u32, target: u32) -> bool {
    count.wrapping_sub(target).cast_signed() >= 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loan_holds_back_the_stream_across_the_wrap() {
        let mut loans = Loans::new(4);
        let origin = loans.settle(0);
        loans.push(1 << 19, None);
        loans.push(1 << 20, Some(u32::MAX));
        loans.push(8, Some(1));
        let mut released = |count| loans.settle(count).wrapping_sub(origin);
        assert_eq!(released(u32::MAX - 1), 1 << 19);
        assert_eq!(released(0), 3 << 19);
        assert_eq!(released(1), (3 << 19) + 8);
    }
}
