//! Arrays in each kind of memory that a call can take, between guard bytes.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use memmap2::{Mmap, MmapMut};
use ringspan::{Buffer, Communicator, Region};

const GUARD: u8 = 0xa5;
const GUARD_BYTES: usize = 128;

/// Where an array lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A plain slice of the heap.
    Heap,
    /// A plain slice of a mapping of its own, which is read-only for an input.
    Mapped,
    /// A range of a [`Buffer`].
    Buffer,
    /// A range of a registered mapping, which is read-only for an input.
    Registered,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Kind; 4] = [Kind::Heap, Kind::Mapped, Kind::Buffer, Kind::Registered];
}

enum Storage {
    Heap(Vec<u64>),
    Writable(MmapMut),
    ReadOnly(Mmap),
    Buffer(Buffer<u8>),
}

impl Storage {
    fn bytes(&self) -> &[u8] {
        match self {
            Storage::Heap(words) => bytemuck::cast_slice(words),
            Storage::Writable(mapping) => mapping,
            Storage::ReadOnly(mapping) => mapping,
            Storage::Buffer(buffer) => buffer,
        }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Storage::Heap(words) => bytemuck::cast_slice_mut(words),
            Storage::Writable(mapping) => mapping,
            Storage::ReadOnly(_) => panic!("an input cannot be written"),
            Storage::Buffer(buffer) => buffer,
        }
    }
}

/// Elements at a chosen misalignment, between guard bytes.
pub struct Array<T> {
    /// Declared first, so that it is dropped before its memory is unmapped.
    _region: Option<Region>,
    storage: Storage,
    range: Range<usize>,
    elements: PhantomData<T>,
}

impl<T: Pod> Array<T> {
    /// A copy of `content` that starts `skew` steps of the type's alignment past the first guard.
    pub fn new(comm: &Communicator, kind: Kind, skew: usize, content: &[T], input: bool) -> Self {
        let start = GUARD_BYTES + skew * align_of::<T>();
        let range = start..start + size_of_val(content);
        let bytes = range.end + GUARD_BYTES;
        let mut storage = match kind {
            Kind::Heap => Storage::Heap(vec![0; bytes.div_ceil(8)]),
            Kind::Mapped | Kind::Registered => Storage::Writable(MmapMut::map_anon(bytes).unwrap()),
            Kind::Buffer => Storage::Buffer(comm.alloc(bytes).unwrap()),
        };
        storage.bytes_mut()[..range.start].fill(GUARD);
        storage.bytes_mut()[range.clone()].copy_from_slice(bytemuck::cast_slice(content));
        storage.bytes_mut()[range.end..].fill(GUARD);
        let storage = match storage {
            Storage::Writable(it) if input => Storage::ReadOnly(it.make_read_only().unwrap()),
            storage => storage,
        };
        let region = (kind == Kind::Registered).then(|| {
            // SAFETY: the mapping outlives the region, and every call on it borrows the array.
            unsafe { comm.register(storage.bytes().as_ptr(), bytes) }.unwrap()
        });
        Array { _region: region, storage, range, elements: PhantomData }
    }

    /// Asserts that the array holds `expected`, and that nothing was written around it.
    #[track_caller]
    pub fn check(&self, expected: &[T], what: &str) {
        crate::assert_same(self.as_ref(), expected, what);
        let bytes = self.storage.bytes();
        let mut guards = bytes[..self.range.start].iter().chain(&bytes[self.range.end..]);
        assert!(guards.all(|byte| *byte == GUARD), "{what}: a guard was overwritten");
    }
}

impl<T: Pod> AsRef<[T]> for Array<T> {
    fn as_ref(&self) -> &[T] {
        bytemuck::cast_slice(&self.storage.bytes()[self.range.clone()])
    }
}

impl<T: Pod> AsMut<[T]> for Array<T> {
    fn as_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.storage.bytes_mut()[self.range.clone()])
    }
}
