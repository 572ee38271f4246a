//! Turns a method's Python arguments into a call on pointers.

use pyo3::prelude::*;
use ringspan::Op;
use ringspan::untyped::{self, Dtype, Operation};
use ringspan_raw::{Custom, Elements};

use crate::argument::Deferred;
use crate::element::Element;
use crate::operator::{self, Operator};
use crate::packing;
use crate::view::{View, unusable};

pub(crate) type Array<'a, 'py> = &'a Bound<'py, PyAny>;
pub(crate) type Object<'a, 'py> = Option<Array<'a, 'py>>;
pub(crate) type Lengths = Option<Deferred<Vec<i64>>>;

/// A method's arguments, without any array that this rank does not have in the call.
#[derive(Default)]
pub(crate) struct Arguments<'a, 'py> {
    pub(crate) input: Object<'a, 'py>,
    pub(crate) output: Object<'a, 'py>,
    /// The call leaves the output as it is.
    pub(crate) is_only_read: bool,
    /// For a reduction, the argument `op`.
    pub(crate) op: Option<Object<'a, 'py>>,
    /// The root, or the peers.
    pub(crate) ranks: &'a [(&'static str, i64)],
    pub(crate) counts: [Lengths; 2],
    /// Into how many equal shards the output is cut, if no array has the length of one. The library
    /// sees only the parts of an element, and would cut between them.
    pub(crate) shards: Option<usize>,
}

pub(crate) fn apart<'a, 'py>(input: Array<'a, 'py>, output: Array<'a, 'py>) -> Arguments<'a, 'py> {
    Arguments { input: Some(input), output: Some(output), ..Arguments::default() }
}

/// A method's arguments in the library's terms. A complex number, say, counts as two of its elements.
pub(crate) struct Operands {
    op: Option<Op>,
    /// The program's own operator, and its elements.
    function: Option<(Py<PyAny>, Element)>,
    pub(crate) ranks: [usize; 2],
    pub(crate) counts: [Option<Vec<usize>>; 2],
    dtype: Dtype,
    input: Option<View>,
    output: Option<View>,
    is_one_object: bool,
    is_only_read: bool,
}

impl Arguments<'_, '_> {
    pub(crate) fn check(self, py: Python<'_>) -> PyResult<Operands> {
        let Arguments { input, output, op, is_only_read, .. } = self;
        let is_one_object = input.zip(output).is_some_and(|(input, output)| input.is(output));
        let input =
            input.filter(|_| !is_one_object).map(|it| packing::view("input", it)).transpose()?;
        let name = if is_one_object { "array" } else { "output" };
        let output = output.map(|it| packing::view(name, it)).transpose()?;
        if !is_only_read && output.as_ref().is_some_and(|output| !output.is_writable) {
            return Err(unusable(format!("the {name} is read-only")));
        }
        let element = match [&input, &output].map(|view| view.as_ref().and_then(packing::element)) {
            [Some(input), Some(output)] if input != output => {
                return Err(unusable(format!("the input is {input}, but the output is {output}")));
            }
            [input, output] => input.or(output).unwrap_or(Element::BYTE),
        };
        if let (Some(shards), Some(output)) = (self.shards, &output) {
            let len = output.bytes.checked_div(element.bytes).unwrap_or(0);
            if !len.is_multiple_of(shards) {
                return Err(unusable(format!(
                    "the {name}'s {len} elements do not divide into {shards} equal shards"
                )));
            }
        }
        let (dtype, op, function) = match op.map(Operator::of).transpose()? {
            Some(Operator::Named(name)) => element
                .reduction(name)
                .map(|(dtype, op)| (dtype, Some(op), None))
                .map_err(unusable)?,
            Some(Operator::Function(function)) => {
                (element.carrier(), None, Some((function.clone().unbind(), element)))
            }
            None => (element.carrier(), None, None),
        };
        let units = if function.is_some() { 1 } else { element.bytes / dtype.size_of() };
        let mut ranks = [0; 2];
        for (rank, (name, value)) in ranks.iter_mut().zip(self.ranks) {
            let negative = |_| unusable(format!("the {name} is {value}, but ranks count from 0"));
            *rank = usize::try_from(*value).map_err(negative)?;
        }
        let scale = |count: i64| {
            let scaled = usize::try_from(count).ok().and_then(|count| count.checked_mul(units));
            scaled.ok_or_else(|| unusable(format!("one of the counts is {count}")))
        };
        let [first, second] = self
            .counts
            .map(|counts| counts.map(|it| it.get(py, "counts")?.into_iter().map(scale).collect()));
        let counts = [first.transpose()?, second.transpose()?];
        Ok(Operands {
            op,
            function,
            ranks,
            counts,
            dtype,
            input,
            output,
            is_one_object,
            is_only_read,
        })
    }
}

impl Operands {
    pub(crate) fn run(
        &self,
        comm: &mut ringspan::Communicator,
        operation: Operation<'_>,
    ) -> ringspan_raw::Result<()> {
        let Some((function, element)) = &self.function else {
            return self.run_on(comm, Operation { op: self.op, ..operation }, self.dtype.into());
        };
        let combine =
            |lower: &[u8], higher: &mut [u8]| operator::combine(function, *element, lower, higher);
        let custom = Custom { elem_bytes: element.bytes.max(1), combine: &combine };
        self.run_on(comm, operation, Elements::Custom(&custom))
    }

    fn run_on<'a>(
        &self,
        comm: &mut ringspan::Communicator,
        operation: Operation<'a>,
        elements: Elements<'a>,
    ) -> ringspan_raw::Result<()> {
        let array = |view: &Option<View>| {
            view.as_ref().map_or(untyped::Array::NONE, |&View { start, bytes, place, .. }| {
                untyped::Array { start, len: bytes / elements.bytes(), place }
            })
        };
        let output = array(&self.output);
        let input = if self.is_one_object { output } else { array(&self.input) };
        // SAFETY: the views keep the memory in place, and an output that is written may be. As with any
        // function that releases the GIL, the program must keep its other threads away from it.
        unsafe {
            ringspan_raw::run(comm, operation, elements, input, output)?;
            self.output.iter().filter(|_| !self.is_only_read).for_each(|it| packing::unpack(it));
        }
        Ok(())
    }
}
