//! Takes the place of the ring's own `sync` module.
//!
//! Loom's types cannot lie in a segment. So these keep the real sizes, and pass each access on to
//! the loom object that stands for their address.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::BTreeSet;
use std::panic::Location;
use std::rc::Rc;
pub(crate) use std::sync::atomic::Ordering;

use loom::sync::atomic;

/// Where the ring's source asks for an ordering.
pub(super) type Site = &'static Location<'static>;

thread_local! {
    static ATOMICS: RefCell<Shadows<atomic::AtomicU32>> = RefCell::default();
    static PLAINS: RefCell<Shadows<loom::cell::UnsafeCell<()>>> = RefCell::default();
    /// The sites that have asked for more than `Relaxed`.
    pub(super) static ORDERED: RefCell<BTreeSet<(Site, String)>> = RefCell::default();
    /// A site that gets this ordering instead of its own.
    pub(super) static WEAKENED: Cell<Option<(Site, Ordering)>> = Cell::default();
}

#[derive(Default)]
struct Shadows<T> {
    addresses: Vec<usize>,
    objects: Vec<Rc<T>>,
}

impl<T> Shadows<T> {
    /// To loom, making an object is a write to it. So all are made before a second thread starts.
    fn new(make: impl Fn() -> T) -> Shadows<T> {
        Shadows { addresses: Vec::new(), objects: (0..64).map(|_| make().into()).collect() }
    }

    fn of<U>(&mut self, place: &U) -> Rc<T> {
        let address = std::ptr::from_ref(place).addr();
        if !self.addresses.contains(&address) {
            self.addresses.push(address);
        }
        self.objects[self.addresses.iter().position(|known| *known == address).unwrap()].clone()
    }
}

/// Starts an execution, in which all memory is zero.
pub(crate) fn reset() {
    ATOMICS.set(Shadows::new(|| atomic::AtomicU32::new(0)));
    PLAINS.set(Shadows::new(|| loom::cell::UnsafeCell::new(())));
}

#[track_caller]
fn granted(wanted: Ordering) -> Ordering {
    let site = Location::caller();
    if wanted != Ordering::Relaxed {
        ORDERED.with_borrow_mut(|sites| sites.insert((site, format!("{wanted:?}"))));
    }
    WEAKENED.get().filter(|weakened| weakened.0 == site).map_or(wanted, |weakened| weakened.1)
}

#[track_caller]
pub(crate) fn fence(order: Ordering) {
    match granted(order) {
        Ordering::Relaxed => {}
        order => atomic::fence(order),
    }
}

#[repr(transparent)]
pub(crate) struct AtomicU32(UnsafeCell<u32>);

impl AtomicU32 {
    fn shadow(&self) -> Rc<atomic::AtomicU32> {
        ATOMICS.with_borrow_mut(|shadows| shadows.of(self))
    }

    #[track_caller]
    pub(crate) fn load(&self, order: Ordering) -> u32 {
        self.shadow().load(granted(order))
    }

    #[track_caller]
    pub(crate) fn store(&self, value: u32, order: Ordering) {
        self.shadow().store(value, granted(order));
    }

    #[track_caller]
    pub(crate) fn swap(&self, value: u32, order: Ordering) -> u32 {
        self.shadow().swap(value, granted(order))
    }
}

/// Loom fails a model in which two accesses race.
#[repr(transparent)]
pub(crate) struct Plain<T>(UnsafeCell<T>);

impl<T> Plain<T> {
    pub(crate) fn for_reading(&self) -> *const T {
        PLAINS.with_borrow_mut(|shadows| shadows.of(self)).with(|_| self.0.get())
    }

    pub(crate) fn for_writing(&self) -> *mut T {
        PLAINS.with_borrow_mut(|shadows| shadows.of(self)).with_mut(|_| self.0.get())
    }
}
