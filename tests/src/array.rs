//! Arrays in each kind of memory that a call can take, between guard bytes.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use memmap2::{Mmap, MmapMut};
use ringspan::{
    Buffer, Communicator, DeviceBuffer, DeviceSlice, DeviceSliceMut, Input, Output, Region,
};

use crate::{Framework, gpu_of};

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
    /// A range of a [`DeviceBuffer`].
    GpuBuffer,
    /// A range of another allocator's GPU memory, registered.
    GpuRegistered,
    /// The same, not registered.
    GpuForeign,
}

impl Kind {
    /// Every kind of host memory.
    pub const HOST: [Kind; 4] = [Kind::Heap, Kind::Mapped, Kind::Buffer, Kind::Registered];
    /// Every kind of GPU memory.
    pub const GPU: [Kind; 3] = [Kind::GpuBuffer, Kind::GpuRegistered, Kind::GpuForeign];
    /// What a job with GPUs draws from: one call in four is on the host.
    pub const MIXED: [Kind; 8] = {
        use Kind::*;
        [GpuBuffer, GpuRegistered, GpuForeign, Heap, GpuBuffer, GpuRegistered, GpuForeign, Buffer]
    };

    pub(crate) fn is_on_gpu(self) -> bool {
        Kind::GPU.contains(&self)
    }
}

enum Storage {
    Heap(Vec<u64>),
    Writable(MmapMut),
    ReadOnly(Mmap),
    Buffer(Buffer<u8>),
    Gpu { address: u64, bytes: usize, framework: Framework, _buffer: Option<DeviceBuffer<u8>> },
}

impl Storage {
    fn bytes(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(match self {
            Storage::Heap(words) => bytemuck::cast_slice(words),
            Storage::Writable(mapping) => mapping,
            Storage::ReadOnly(mapping) => mapping,
            Storage::Buffer(buffer) => buffer,
            Storage::Gpu { address, bytes, framework, .. } => {
                let mut copy = vec![0; *bytes];
                // SAFETY: the memory and the stream are ours.
                let slice = unsafe { DeviceSlice::from_raw(*address, *bytes, framework.stream()) };
                slice.copy_to_host(&mut copy).unwrap();
                return Cow::Owned(copy);
            }
        })
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Storage::Heap(words) => bytemuck::cast_slice_mut(words),
            Storage::Writable(mapping) => mapping,
            Storage::Buffer(buffer) => buffer,
            Storage::ReadOnly(_) | Storage::Gpu { .. } => panic!("the host cannot write this"),
        }
    }

    /// The content is still on its way when this returns.
    fn on_gpu(comm: &Communicator, kind: Kind, content: &[u8]) -> (Storage, Option<Region>) {
        let (gpu, bytes) = (gpu_of(comm.rank()), content.len());
        let mut framework = Framework::new(gpu);
        let _buffer = (kind == Kind::GpuBuffer).then(|| comm.alloc_device(gpu, bytes).unwrap());
        let address = match &_buffer {
            Some(buffer) => buffer.address(),
            None => framework.alloc(bytes),
        };
        // SAFETY: the memory outlives the region, and is freed only once the GPU is idle.
        let region = unsafe {
            framework.write_late(address, content);
            (kind == Kind::GpuRegistered).then(|| comm.register_device(address, bytes).unwrap())
        };
        (Storage::Gpu { address, bytes, framework, _buffer }, region)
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
            Kind::Mapped | Kind::Registered => Storage::Writable(MmapMut::map_anon(bytes).unwrap()),
            Kind::Buffer => Storage::Buffer(comm.alloc(bytes).unwrap()),
            _ => Storage::Heap(vec![0; bytes.div_ceil(8)]),
        };
        storage.bytes_mut()[..range.start].fill(GUARD);
        storage.bytes_mut()[range.clone()].copy_from_slice(bytemuck::cast_slice(content));
        storage.bytes_mut()[range.end..].fill(GUARD);
        let (storage, mut region) = match storage {
            Storage::Writable(it) if input => {
                (Storage::ReadOnly(it.make_read_only().unwrap()), None)
            }
            storage if kind.is_on_gpu() => Storage::on_gpu(comm, kind, &storage.bytes()),
            storage => (storage, None),
        };
        if kind == Kind::Registered {
            // SAFETY: the mapping outlives the region, and every call on it borrows the array.
            region = Some(unsafe { comm.register(storage.bytes().as_ptr(), bytes) }.unwrap());
        }
        Array { _region: region, storage, range, elements: PhantomData }
    }

    /// The array as a call's input.
    pub fn input(&self) -> Box<dyn Input<T> + '_> {
        match self.on_gpu() {
            Some(slice) => Box::new(slice),
            None => Box::new(self),
        }
    }

    /// The array as a call's output.
    pub fn output(&mut self) -> Box<dyn Output<T> + '_> {
        match self.on_gpu() {
            Some(slice) => Box::new(slice),
            None => Box::new(self),
        }
    }

    fn on_gpu(&self) -> Option<DeviceSliceMut<'static, T>> {
        let Storage::Gpu { address, framework, .. } = &self.storage else { return None };
        let (address, len) = (address + self.range.start as u64, self.range.len() / size_of::<T>());
        // SAFETY: the memory and the stream are ours, and both callers borrow the array meanwhile.
        Some(unsafe { DeviceSliceMut::from_raw(address, len, framework.stream()) })
    }

    /// Asserts that the array holds `expected`, and that nothing was written around it.
    #[track_caller]
    pub fn check(&self, expected: &[T], what: &str) {
        crate::assert_same(&self.read(what), expected, what);
    }

    /// The elements, after asserting that nothing was written around them.
    #[track_caller]
    pub fn read(&self, what: &str) -> Vec<T> {
        let bytes = self.storage.bytes();
        let mut guards = bytes[..self.range.start].iter().chain(&bytes[self.range.end..]);
        assert!(guards.all(|byte| *byte == GUARD), "{what}: a guard was overwritten");
        let mut elements = vec![T::zeroed(); self.range.len() / size_of::<T>()];
        bytemuck::cast_slice_mut(&mut elements).copy_from_slice(&bytes[self.range.clone()]);
        elements
    }
}

impl<T: Pod> AsRef<[T]> for Array<T> {
    fn as_ref(&self) -> &[T] {
        let Cow::Borrowed(bytes) = self.storage.bytes() else {
            panic!("the host cannot read this")
        };
        bytemuck::cast_slice(&bytes[self.range.clone()])
    }
}

impl<T: Pod> AsMut<[T]> for Array<T> {
    fn as_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.storage.bytes_mut()[self.range.clone()])
    }
}
