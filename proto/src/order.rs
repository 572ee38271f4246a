//! Sorts the short lists of a start-up.
//!
//! The standard sort adds about 10 KiB to a program for each type and key that it is used with. These all
//! share one copy of it.

use std::cmp::Ordering;

/// A stable sort, which works out each key once.
pub fn sort_by_key<T, K: Ord>(items: &mut Vec<T>, key: impl Fn(&T) -> K) {
    let keys = Vec::from_iter(items.iter().map(key));
    let order = order(keys.len(), &|a, b| keys[a].cmp(&keys[b]));
    let mut unsorted = Vec::from_iter(items.drain(..).map(Some));
    items.extend(order.into_iter().filter_map(|index| unsorted[index].take()));
}

/// The same by the items themselves.
pub fn sort<T: Ord + Clone>(items: &mut Vec<T>) {
    sort_by_key(items, T::clone);
}

/// Collects an ordered map or set by insertion, since its own `collect` brings another sort with it.
pub fn collect<C: Default + Extend<T>, T>(items: impl IntoIterator<Item = T>) -> C {
    let mut collection = C::default();
    collection.extend(items);
    collection
}

#[inline(never)]
fn order(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut order = Vec::from_iter(0..len);
    order.sort_unstable_by(|a, b| compare(*a, *b).then(a.cmp(b)));
    order
}
