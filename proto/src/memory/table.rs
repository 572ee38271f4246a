//! Finds the range that contains another, among ranges that may overlap.

use std::ops::Range;

pub(super) struct Table<T> {
    /// Sorted by start.
    entries: Vec<Entry<T>>,
}

struct Entry<T> {
    range: Range<usize>,
    /// The greatest end among this entry and those before it, which cuts a search short.
    reach: usize,
    value: T,
}

impl<T> Table<T> {
    pub(super) const fn new() -> Self {
        Table { entries: Vec::new() }
    }

    pub(super) fn insert(&mut self, range: Range<usize>, value: T) {
        let at = self.entries.partition_point(|entry| entry.range.start <= range.start);
        self.entries.insert(at, Entry { range, reach: 0, value });
        self.update_reach();
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.entries.retain(|entry| keep(&entry.value));
        self.update_reach();
    }

    fn update_reach(&mut self) {
        let mut reach = 0;
        for entry in &mut self.entries {
            reach = reach.max(entry.range.end);
            entry.reach = reach;
        }
    }

    pub(super) fn containing(&self, range: Range<usize>) -> impl Iterator<Item = &T> {
        let after = self.entries.partition_point(|entry| entry.range.start <= range.start);
        self.entries[..after]
            .iter()
            .rev()
            .take_while(move |entry| entry.reach >= range.end)
            .filter(move |entry| entry.range.end >= range.end)
            .map(|entry| &entry.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_an_outer_range_behind_inner_ones() {
        let mut table = Table::new();
        table.insert(120..130, "inner");
        table.insert(100..200, "outer");
        table.insert(200..300, "next");
        assert_eq!(table.containing(121..130).next(), Some(&"inner"));
        assert_eq!(table.containing(125..200).next(), Some(&"outer"));
        assert_eq!(table.containing(199..201).next(), None);
        assert_eq!(table.containing(99..101).next(), None);
        table.retain(|name| *name != "outer");
        assert_eq!(table.containing(125..200).next(), None);
        assert_eq!(table.containing(200..300).next(), Some(&"next"));
    }
}
