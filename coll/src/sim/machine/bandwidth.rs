//! A rate that several transfers share, such as that of a node's memory.

/// Each transfer gets as much as it can use of what earlier reservations have left. Times are in
/// nanoseconds.
#[derive(Clone)]
pub(super) struct Bandwidth {
    capacity: f64,
    /// The rate that is taken from each of these times until the next. From the last on it is zero.
    taken: Vec<(f64, f64)>,
    /// The bytes that have been reserved since the load was last taken.
    bytes: f64,
}

impl Bandwidth {
    pub(super) fn new(bytes_per_ns: f64) -> Bandwidth {
        Bandwidth { capacity: bytes_per_ns, taken: vec![(0.0, 0.0)], bytes: 0.0 }
    }

    /// Moves `bytes` from `start` on, in no less than `length`, and gives the time at which that ends.
    /// No later reservation starts before `now`.
    pub(super) fn reserve(&mut self, now: f64, start: f64, length: f64, bytes: f64) -> f64 {
        if bytes <= 0.0 {
            return start + length;
        }
        self.bytes += bytes;
        let past = self.taken.partition_point(|(from, _)| *from <= now).saturating_sub(1);
        self.taken.drain(..past);
        let (most, mut left) = (bytes / length, bytes);
        for at in self.split(start).. {
            let (from, taken) = self.taken[at];
            let until = self.taken.get(at + 1).map_or(f64::INFINITY, |next| next.0);
            let rate = most.min(self.capacity - taken).max(0.0);
            let end = from + left / rate;
            if end < until {
                self.taken.insert(at + 1, (end, taken));
            }
            self.taken[at].1 += rate;
            left -= rate * (until - from);
            if end <= until || left <= 0.0 {
                return end.min(until);
            }
        }
        unreachable!("the last span has no end")
    }

    /// The index of a span that starts at `time`, which this makes if there is none.
    fn split(&mut self, time: f64) -> usize {
        let after = self.taken.partition_point(|(from, _)| *from <= time).max(1);
        let (from, taken) = self.taken[after - 1];
        if from >= time {
            return after - 1;
        }
        self.taken.insert(after, (time, taken));
        after
    }

    /// The time that all reservations since the last call would take at the full rate.
    pub(super) fn take_load(&mut self) -> f64 {
        std::mem::take(&mut self.bytes) / self.capacity
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transfers_slow_down_only_while_the_rate_is_used_up() {
        let mut memory = Bandwidth::new(10.0);
        assert_eq!(memory.reserve(0.0, 100.0, 50.0, 400.0), 150.0);
        // One that is reserved later, but comes earlier, is not held up.
        assert_eq!(memory.reserve(0.0, 0.0, 50.0, 400.0), 50.0);
        // This moves 200 bytes by 100, and 100 more by 150.
        assert_eq!(memory.reserve(0.0, 50.0, 100.0, 400.0), 175.0);
        assert_eq!(memory.reserve(100.0, 100.0, 1.0, 160.0), 176.0);
        assert_eq!(memory.take_load(), 136.0);
    }
}
