//! The kernels of every type and operator, tabulated at compile time for each instruction set.

use std::sync::OnceLock;

use ringspan_element::{Dtype, Form, Op};

use super::copy::copy_lines;
use super::format::{Bf16, Bf16Unzipped, F16, Format, Native};
use super::fused::Fused;
use super::isa::{self, Isa, Kernel};
use super::line::CopyLines;
use super::mean::Mean;
use super::operator::{And, First, Lane, Max, Min, Operator, Or, Prod, Sum, Xor};
use super::sweep::Sweep;

/// The kernels of one type and operator.
#[derive(Debug)]
pub(super) struct Family {
    /// By the destination's form, then by the number of sources that are partial.
    binary: [[Kernel; 3]; 2],
    /// By the destination's form, then by the source's.
    unary: [[Kernel; 2]; 2],
    /// An element's size, by its form.
    bytes: [usize; 2],
    is_float: bool,
    pub(super) stream_lines: CopyLines,
    /// A [`Fused`] binary kernel, which only the sums of floats are common enough to deserve.
    pub(super) fused: Option<Kernel>,
}

impl Family {
    /// The kernel for these forms. If the sources' forms differ, it takes the plain one first.
    #[inline]
    pub(super) fn kernel(&self, into: Form, from: Form, with: Option<Form>) -> Kernel {
        match with {
            Some(with) => self.binary[into as usize][from as usize + with as usize],
            None => self.unary[into as usize][from as usize],
        }
    }

    #[inline]
    pub(super) fn bytes(&self, form: Form) -> usize {
        self.bytes[form as usize]
    }

    #[inline]
    pub(super) fn is_float(&self) -> bool {
        self.is_float
    }

    /// Operator `O` with plain format `P` and partial format `Q`, in blocks of `N` elements.
    const fn new<I, O, P, Q, const N: usize>() -> Family
    where
        I: Isa,
        O: Operator<P::Lane>,
        P: Format,
        Q: Format<Lane = P::Lane>,
    {
        macro_rules! kernels {
            ($operator:ty, $into:ty, $(($a:ty, $b:ty)),*) => {
                [$(I::kernel::<Sweep<$operator, $into, $a, $b, N>>),*]
            };
        }
        Family {
            binary: [
                kernels!(O, P, (P, P), (P, Q), (Q, Q)),
                kernels!(O, Q, (P, P), (P, Q), (Q, Q)),
            ],
            unary: [kernels!(First, P, (P, P), (Q, Q)), kernels!(First, Q, (P, P), (Q, Q))],
            bytes: [P::BYTES, Q::BYTES],
            is_float: P::Lane::IS_FLOAT,
            stream_lines: I::stream_lines,
            fused: None,
        }
    }

    /// The sum in format `F`, of which `N` elements fill a line.
    const fn fused_sum<I: Isa, F: Format, const N: usize>() -> Family
    where
        Sum: Operator<F::Lane>,
    {
        Family { fused: Some(I::kernel::<Fused<Sum, F, N>>), ..Family::new::<I, Sum, F, F, N>() }
    }
}

const fn family<I: Isa>(dtype: Dtype, op: Op, is_wide: bool) -> Option<&'static Family> {
    macro_rules! narrow {
        ($operator:ty, $format:ty, $block:literal) => {
            Some(&const { Family::new::<I, $operator, $format, $format, $block>() })
        };
    }
    macro_rules! wide {
        ($operator:ty, $format:ty, $block:literal) => {
            Some(
                &const {
                    Family::new::<I, $operator, $format, Native<<$format as Format>::Lane>, $block>(
                    )
                },
            )
        };
    }
    // Only the ordering depends on the sign, so the other kernels are shared.
    macro_rules! integer {
        ($type:ty, $unsigned:ty, $block:literal) => {
            match op {
                Op::Sum => narrow!(Sum, Native<$unsigned>, $block),
                Op::Prod => narrow!(Prod, Native<$unsigned>, $block),
                Op::Min => narrow!(Min, Native<$type>, $block),
                Op::Max => narrow!(Max, Native<$type>, $block),
                Op::BitAnd => narrow!(And, Native<$unsigned>, $block),
                Op::BitOr => narrow!(Or, Native<$unsigned>, $block),
                Op::BitXor => narrow!(Xor, Native<$unsigned>, $block),
                _ => None,
            }
        };
    }
    macro_rules! float {
        ($format:ty, $block:literal, $mean:ty, $mean_block:literal) => {
            match op {
                Op::Sum => Some(&const { Family::fused_sum::<I, $format, $block>() }),
                Op::Prod => narrow!(Prod, $format, $block),
                Op::Min => narrow!(Min, $format, $block),
                Op::Max => narrow!(Max, $format, $block),
                Op::Avg => wide!(Sum, $mean, $mean_block),
                _ => None,
            }
        };
    }
    match (dtype, op) {
        (Dtype::F16, Op::Sum) if is_wide => wide!(Sum, F16, 16),
        (Dtype::F16, Op::Prod) if is_wide => wide!(Prod, F16, 16),
        (Dtype::Bf16, Op::Sum) if is_wide => wide!(Sum, Bf16, 16),
        (Dtype::Bf16, Op::Prod) if is_wide => wide!(Prod, Bf16, 16),
        (Dtype::I8, _) => integer!(i8, u8, 64),
        (Dtype::U8, _) => integer!(u8, u8, 64),
        (Dtype::I16, _) => integer!(i16, u16, 32),
        (Dtype::U16, _) => integer!(u16, u16, 32),
        (Dtype::I32, _) => integer!(i32, u32, 16),
        (Dtype::U32, _) => integer!(u32, u32, 16),
        (Dtype::I64, _) => integer!(i64, u64, 8),
        (Dtype::U64, _) => integer!(u64, u64, 8),
        (Dtype::F16, _) => float!(F16, 32, Mean<F16>, 16),
        (Dtype::Bf16, _) => float!(Bf16Unzipped, 32, Mean<Bf16>, 16),
        (Dtype::F32, _) => float!(Native<f32>, 16, Mean<f32>, 8),
        (Dtype::F64, _) => float!(Native<f64>, 8, Mean<f64>, 4),
    }
}

/// Everything that is compiled for one instruction set.
pub(crate) struct Table {
    pub(crate) name: &'static str,
    pub(super) is_supported: fn() -> bool,
    pub(super) prefetched_lines: CopyLines,
    pub(super) vector_lines: CopyLines,
    pub(super) stream_lines: CopyLines,
    /// By type, operator and whether 16-bit floats accumulate in `f32`.
    families: [[[Option<&'static Family>; 2]; Op::ALL.len()]; Dtype::ALL.len()],
}

/// The tables for this architecture, fastest first.
pub(super) static TABLES: &[Table] = &[
    #[cfg(target_arch = "x86_64")]
    Table::new::<isa::Avx512>(),
    #[cfg(target_arch = "x86_64")]
    Table::new::<isa::Avx2>(),
    #[cfg(target_arch = "aarch64")]
    Table::new::<isa::Neon>(),
    Table::new::<isa::Portable>(),
];

impl Table {
    const fn new<I: Isa>() -> Table {
        let mut families = [[[None; 2]; Op::ALL.len()]; Dtype::ALL.len()];
        let mut cell = 0;
        while cell < Dtype::ALL.len() * Op::ALL.len() {
            let (dtype, op) = (Dtype::ALL[cell / Op::ALL.len()], Op::ALL[cell % Op::ALL.len()]);
            families[dtype as usize][op as usize] =
                [family::<I>(dtype, op, false), family::<I>(dtype, op, true)];
            cell += 1;
        }
        Table {
            name: I::NAME,
            is_supported: I::is_supported,
            prefetched_lines: copy_lines::<I, true>,
            vector_lines: copy_lines::<I, false>,
            stream_lines: I::stream_lines,
            families,
        }
    }

    /// The fastest table that this CPU can run.
    #[inline]
    pub(crate) fn best() -> &'static Table {
        static BEST: OnceLock<&Table> = OnceLock::new();
        BEST.get_or_init(|| {
            let mut supported = TABLES.iter().filter(|table| (table.is_supported)());
            supported.next().expect("the portable kernels run anywhere")
        })
    }

    #[inline]
    pub(super) fn family(&self, dtype: Dtype, op: Op, is_wide: bool) -> Option<&'static Family> {
        self.families[dtype as usize][op as usize][usize::from(is_wide)]
    }
}
