//! Chooses a kernel of `kernels/reduce.cu`, and lays out its argument.

use ringspan_element::{Dtype, Form, Op, Reduction};

/// The kernels, as text that the driver compiles for whatever GPU it has.
pub(crate) const PTX: &str = concat!(include_str!("../kernels/reduce.ptx"), "\0");

/// Where each family of kernels starts in [`kernel_names`].
const FIRST_WIDE: usize = Dtype::ALL.len();
const FIRST_MEAN: usize = FIRST_WIDE + HALVES.len();
const HALVES: [Dtype; 2] = [Dtype::F16, Dtype::Bf16];
const FLOATS: [Dtype; 4] = [Dtype::F16, Dtype::Bf16, Dtype::F32, Dtype::F64];

/// How many kernels there are for reductions of two operands. As many for those of more follow them.
const FAMILY: usize = FIRST_MEAN + FLOATS.len();
/// The kernel that copies several ranges comes last.
pub(crate) const COPY_KERNEL: usize = 2 * FAMILY;

/// The most ranges that one kernel reads.
pub const MAX_SOURCES: usize = 16;
/// The kernels' launch bound.
pub(crate) const BLOCK_THREADS: u32 = 256;
/// Enough to fill any GPU many times. Beyond it, threads loop.
const MAX_BLOCKS: u32 = 1 << 14;

/// The argument of a kernel with one or two sources.
#[repr(C)]
pub(crate) struct Job {
    operands: [u64; 3],
    elems: u64,
    op: u32,
    /// One bit for each operand, set if its form is `Partial`.
    forms: u32,
    contributions: u32,
    /// The largest power of two that is at most `1 / contributions`.
    shrink: f32,
}

/// That of a kernel with more.
#[repr(C)]
pub(crate) struct JointJob {
    job: Job,
    sources: [u64; MAX_SOURCES],
    /// Four bits for each source, which say how many sums it completes.
    merges: u64,
    count: u64,
}

/// One of the copies of [`Queue::copy_all`](crate::Queue::copy_all).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Move {
    /// The destination.
    pub to: u64,
    /// The source.
    pub from: u64,
    /// The length.
    pub bytes: u64,
}

/// The argument of the kernel that copies.
#[repr(C)]
pub(crate) struct Moves {
    moves: [Move; MAX_SOURCES],
    count: u64,
}

/// The kernels' names, each ending in a NUL. A family has one for every type, then those that sum
/// 16-bit floats in `f32`, then those for means.
pub(crate) fn kernel_names() -> impl Iterator<Item = String> {
    let family = |family: &str| {
        let plain = Dtype::ALL.map(|dtype| format!("{family}_{}\0", dtype.name()));
        let wide = HALVES.map(|dtype| format!("{family}_wide_{}\0", dtype.name()));
        let mean = FLOATS.map(|dtype| format!("{family}_mean_{}\0", dtype.name()));
        plain.into_iter().chain(wide).chain(mean)
    };
    family("reduce").chain(family("joint")).chain(["copy_all\0".to_owned()])
}

/// The index in [`kernel_names`] of the kernel for a reduction of many sources.
pub(crate) fn joint_kernel_index(reduction: &Reduction) -> usize {
    FAMILY + kernel_index(reduction)
}

/// The index in [`kernel_names`] of the kernel for a reduction.
pub(crate) fn kernel_index(reduction: &Reduction) -> usize {
    let dtype = reduction.dtype() as usize;
    match reduction.op() {
        Op::Avg => FIRST_MEAN + dtype - Dtype::F16 as usize,
        _ if reduction.is_wide() => FIRST_WIDE + dtype - Dtype::F16 as usize,
        _ => dtype,
    }
}

/// The size of a grid with a thread for every 16 bytes of plain elements.
pub(crate) fn blocks(reduction: &Reduction, elems: u64) -> u32 {
    let blocks = elems.div_ceil(16 / reduction.dtype().bytes() * u64::from(BLOCK_THREADS));
    u32::try_from(blocks).unwrap_or(u32::MAX).clamp(1, MAX_BLOCKS)
}

impl Job {
    pub(crate) fn new(
        reduction: &Reduction,
        into: (u64, Form),
        from: (u64, Form),
        with: Option<(u64, Form)>,
        elems: u64,
    ) -> Job {
        // The numbers are those of the kernels' `enum`. Operator 7 just takes its first operand, and
        // so converts it.
        let op = match reduction.op() {
            _ if with.is_none() => 7,
            Op::Sum | Op::Avg => 0,
            Op::Prod => 1,
            Op::Min => 2,
            Op::Max => 3,
            Op::BitAnd => 4,
            Op::BitOr => 5,
            Op::BitXor => 6,
            op => unreachable!("no kernel has the operator {op}"),
        };
        let with = with.unwrap_or(from);
        let contributions = reduction.contributions();
        let headroom = u32::BITS - (contributions - 1).leading_zeros();
        Job {
            operands: [into.0, from.0, with.0],
            elems,
            op,
            forms: into.1 as u32 | (from.1 as u32) << 1 | (with.1 as u32) << 2,
            contributions,
            shrink: f32::from_bits((127 - headroom) << 23),
        }
    }
}

impl JointJob {
    /// There must be from 1 to [`MAX_SOURCES`] sources.
    pub(crate) fn new(
        reduction: &Reduction,
        into: (u64, Form),
        sources: &[u64],
        elems: u64,
    ) -> JointJob {
        let first = (sources[0], Form::Plain);
        let job = Job::new(reduction, into, first, Some(first), elems);
        let mut joint =
            JointJob { job, sources: [0; MAX_SOURCES], merges: 0, count: sources.len() as u64 };
        joint.sources[..sources.len()].copy_from_slice(sources);
        // The first sources are added in pairs, which leaves a power of two of leaves. Leaf `n` of a
        // perfect tree then completes as many subtrees as `n` has trailing ones.
        let pairs = sources.len() - (1 << sources.len().ilog2());
        for source in 0..sources.len() {
            let merges = match source < 2 * pairs {
                true if source % 2 == 0 => 0,
                true => 1 + (source / 2).trailing_ones(),
                false => (source - pairs).trailing_ones(),
            };
            joint.merges |= u64::from(merges) << (4 * source);
        }
        joint
    }
}

impl Moves {
    /// There must be from 1 to [`MAX_SOURCES`].
    pub(crate) fn new(moves: &[Move]) -> Moves {
        let mut all = Moves { moves: Default::default(), count: moves.len() as u64 };
        all.moves[..moves.len()].copy_from_slice(moves);
        all
    }

    /// The size of a grid with as many blocks for each copy, and a thread for every 16 bytes of the longest.
    pub(crate) fn blocks(&self) -> u32 {
        let longest = self.moves.iter().map(|it| it.bytes).max().unwrap_or(0);
        let each = longest.div_ceil(16 * u64::from(BLOCK_THREADS));
        let all = each.clamp(1, u64::from(MAX_BLOCKS) / self.count) * self.count;
        u32::try_from(all).unwrap_or(MAX_BLOCKS)
    }
}
