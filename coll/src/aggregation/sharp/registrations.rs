//! The SHARP thread's part in registering the regions that SHARP uses in place.

use std::sync::Weak;
use std::sync::atomic::Ordering;

use ringspan_proto::memory::Region;

use super::library::Group;
use super::shared::Shared;

/// Tries to register the regions that the rank has asked for since last time, and says whether there were any.
pub(super) fn make_wanted(group: &Group<'_>, shared: &Shared) -> bool {
    if !shared.has_requests.load(Ordering::Relaxed) {
        return false;
    }
    shared.has_requests.swap(false, Ordering::Acquire);
    // The rank only appends to the list, so an index stays valid while the lock is not held.
    let untried = || shared.wanted.lock().iter().position(|it| it.outcome.is_none());
    while let Some(index) = untried() {
        let region = shared.wanted.lock()[index].region.upgrade();
        let registration = region.and_then(|region| {
            let bytes = region.bytes();
            let warn = |why: &_| tracing::warn!("{bytes} bytes will be copied for SHARP: {why}");
            group.register(&region).inspect_err(warn).ok()
        });
        shared.wanted.lock()[index].outcome = Some(registration);
    }
    true
}

/// Deregisters and forgets the regions that are `unwanted`.
///
/// # Safety
///
/// No request that uses them may be posted, tested or freed from now on.
pub(super) unsafe fn release(
    group: &Group<'_>,
    shared: &Shared,
    unwanted: fn(&Weak<Region>) -> bool,
) -> Result<(), String> {
    let next = || shared.wanted.lock().extract_if(.., |it| unwanted(&it.region)).next();
    while let Some(wanted) = next() {
        if let Some(registration) = wanted.outcome.flatten() {
            // SAFETY: the caller's promise.
            unsafe { group.deregister(registration)? };
        }
    }
    Ok(())
}
