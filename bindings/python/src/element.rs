//! What an array's elements are, in the three notations of Python's array protocols.

use std::fmt;

use ringspan::Op;
use ringspan::untyped::Dtype;

const OPS: [(&str, Op); 8] = [
    ("sum", Op::Sum),
    ("prod", Op::Prod),
    ("min", Op::Min),
    ("max", Op::Max),
    ("avg", Op::Avg),
    ("and", Op::BitAnd),
    ("or", Op::BitOr),
    ("xor", Op::BitXor),
];

/// The mark of this host's byte order.
const NATIVE: char = if cfg!(target_endian = "little") { '<' } else { '>' };

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Int,
    Uint,
    Float,
    Bfloat,
    Complex,
    Bool,
    /// Records, strings, numbers in another byte order, and all else that can only be moved.
    Opaque,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Element {
    pub(crate) kind: Kind,
    pub(crate) bytes: usize,
}

impl Element {
    pub(crate) const BYTE: Element = Element { kind: Kind::Uint, bytes: 1 };

    /// From a format of the buffer protocol. `None` if it holds references to Python objects.
    pub(crate) fn from_format(format: &str, bytes: usize) -> Option<Element> {
        let kind = match format.trim_start_matches(['@', '=', '^', NATIVE]) {
            "b" | "h" | "i" | "l" | "q" | "n" => Kind::Int,
            "B" | "H" | "I" | "L" | "Q" | "N" | "c" => Kind::Uint,
            "e" | "f" | "d" => Kind::Float,
            "Ze" | "Zf" | "Zd" | "F" | "D" => Kind::Complex,
            "?" => Kind::Bool,
            // A record's field names stand between colons.
            _ if format.split(':').step_by(2).any(|types| types.contains('O')) => return None,
            _ => Kind::Opaque,
        };
        Some(Element { kind, bytes })
    }

    /// From a type of the array interface, such as `<f4`.
    pub(crate) fn from_typestr(typestr: &str) -> Option<Element> {
        let mut letters = typestr.chars();
        let is_native = [NATIVE, '|', '='].contains(&letters.next()?);
        let kind = match letters.next()? {
            'O' | 'U' => return None,
            _ if !is_native => Kind::Opaque,
            'i' => Kind::Int,
            'u' => Kind::Uint,
            'f' => Kind::Float,
            'c' => Kind::Complex,
            'b' => Kind::Bool,
            _ => Kind::Opaque,
        };
        Some(Element { kind, bytes: letters.as_str().split('[').next()?.parse().ok()? })
    }

    /// From a `DLDataType`. `None` if its elements are not whole bytes.
    pub(crate) fn from_dlpack(code: u8, bits: u8, lanes: u16) -> Option<Element> {
        let kind = match (code, lanes) {
            (0, 1) => Kind::Int,
            (1, 1) => Kind::Uint,
            (2, 1) => Kind::Float,
            (4, 1) => Kind::Bfloat,
            (5, 1) => Kind::Complex,
            (6, 1) => Kind::Bool,
            _ => Kind::Opaque,
        };
        let bits = usize::from(bits) * usize::from(lanes);
        bits.is_multiple_of(8).then_some(Element { kind, bytes: bits / 8 })
    }

    /// The widest type in which the elements can be moved.
    pub(crate) fn carrier(self) -> Dtype {
        match self.bytes.trailing_zeros() {
            0 => Dtype::U8,
            1 => Dtype::U16,
            2 => Dtype::U32,
            _ => Dtype::U64,
        }
    }

    /// The type and the operator that reduce the elements as the named operator should.
    pub(crate) fn reduction(self, name: &str) -> Result<(Dtype, Op), String> {
        let known = OPS.iter().find(|(known, _)| name.trim().eq_ignore_ascii_case(known));
        let Some(&(name, op)) = known else {
            let names = OPS.map(|(name, _)| name).join(", ");
            return Err(format!("the operator is {name:?}, but must be one of {names}"));
        };
        let dtype = match (self.kind, self.bytes) {
            (Kind::Int, 1) => Dtype::I8,
            (Kind::Int, 2) => Dtype::I16,
            (Kind::Int, 4) => Dtype::I32,
            (Kind::Int, 8) => Dtype::I64,
            (Kind::Uint, 1 | 2 | 4 | 8) | (Kind::Bool, 1) => self.carrier(),
            (Kind::Bfloat, 2) => Dtype::Bf16,
            (Kind::Float, 2) | (Kind::Complex, 4) => Dtype::F16,
            (Kind::Float, 4) | (Kind::Complex, 8) => Dtype::F32,
            (Kind::Float, 8) | (Kind::Complex, 16) => Dtype::F64,
            _ => {
                return Err(format!(
                    "{self} cannot be reduced; pass numbers of up to 64 bits, in native byte order"
                ));
            }
        };
        match (self.kind, op) {
            (Kind::Bool, Op::Sum | Op::BitOr) => Ok((dtype, Op::Max)),
            (Kind::Bool, Op::Prod | Op::BitAnd) => Ok((dtype, Op::Min)),
            (Kind::Bool | Kind::Int | Kind::Uint, op) if op != Op::Avg => Ok((dtype, op)),
            (Kind::Float | Kind::Bfloat | Kind::Complex, Op::Sum | Op::Avg)
            | (Kind::Float | Kind::Bfloat, Op::Prod | Op::Min | Op::Max) => Ok((dtype, op)),
            _ => Err(format!("{self} has no operator {name}")),
        }
    }
}

/// As NumPy and PyTorch spell it.
impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.kind {
            Kind::Int => "int",
            Kind::Uint => "uint",
            Kind::Float => "float",
            Kind::Bfloat => "bfloat",
            Kind::Complex => "complex",
            Kind::Bool => return f.write_str("bool"),
            Kind::Opaque => return write!(f, "an opaque type of {} bytes", self.bytes),
        };
        write!(f, "{name}{}", self.bytes.saturating_mul(8))
    }
}
