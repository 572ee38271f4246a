//! Checks a request, and describes it in the terms that schedules and links use.
//!
//! Lengths and offsets are `u64` from here on. Each is bounded by a slice that exists, so none of
//! the arithmetic on them can overflow.

use ringspan_proto::Digest;
use ringspan_proto::limits::to_usize;

use crate::element::Dtype;
use crate::kernel::Reduction;
use crate::memory::sealed::View;
use crate::request::{Extra, Request};
use crate::schedule::{Collective, Layout, Shape};

/// A range of the caller's memory.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) start: *mut u8,
    pub(crate) bytes: u64,
}

pub(crate) struct Call {
    pub(crate) digest: Digest,
    pub(crate) shape: Shape,
    pub(crate) input: Span,
    pub(crate) output: Span,
    /// The streams of an input and an output that are on a GPU, and not empty.
    pub(crate) streams: [Option<usize>; 2],
    /// `None` if the call only moves data, in which case its schedule counts bytes.
    pub(crate) reduction: Option<Reduction>,
    /// Bytes in one of the elements that the digest counts.
    pub(crate) unit_bytes: u64,
    offsets: Offsets,
}

/// An owned [`Layout`].
enum Offsets {
    Even,
    Uneven(Vec<u64>),
    Pairs { send: Vec<u64>, recv: Vec<u64> },
    Peers { send: Option<(u32, u64)>, recv: Option<(u32, u64)> },
}

/// The facts about the group that a description depends on.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub(crate) rank: u32,
    pub(crate) size: u32,
    pub(crate) reproducible: bool,
}

type Checked<T> = Result<T, String>;

impl Call {
    /// Stands in for the current call before the first.
    pub(crate) fn none() -> Call {
        let alone = Seat { rank: 0, size: 1, reproducible: false };
        Call::describe(&Request::barrier(), alone).expect("a barrier has no arguments to refuse")
    }

    #[inline]
    pub(crate) fn is_on_gpu(&self) -> bool {
        cfg!(feature = "cuda") && self.streams != [None; 2]
    }

    pub(crate) fn layout(&self) -> Layout<'_> {
        match &self.offsets {
            Offsets::Even => Layout::Even,
            Offsets::Uneven(offsets) => Layout::Uneven(offsets),
            Offsets::Pairs { send, recv } => Layout::Pairs { send, recv },
            &Offsets::Peers { send, recv } => Layout::Peers { send, recv },
        }
    }

    /// Fails with a sentence that shows the offending values.
    #[inline]
    pub(crate) fn describe(request: &Request<'_>, seat: Seat) -> Checked<Call> {
        let &Request { collective, dtype, op, extra, .. } = request;
        let elem_bytes = request.elem_bytes as u64;
        let reduction = match op.zip(dtype) {
            Some((op, dtype)) => Some(
                Reduction::new(dtype, op, seat.size, seat.reproducible)
                    .ok_or_else(|| format!("{} has no operator {op}", dtype.name()))?,
            ),
            None => None,
        };
        // What one of the caller's elements counts for in the schedule.
        let scale = if reduction.is_some() { 1 } else { elem_bytes };
        let root = match extra {
            Extra::Root(root) => seat.check("the root", root)?,
            _ => 0,
        };
        let (input, output) = match request.input {
            Some(input) => (input, request.output),
            None => seat.split_in_place(request)?,
        };
        let streams = streams([input, output], request.elem_bytes)?;
        let len = seat.check_lengths(collective, extra, root, input.len, output.len)?;
        let offsets = seat.offsets(extra, scale, len, input.len, output.len)?;
        let len = len as u64;
        let digest = Digest {
            len: if dtype.is_some() { len } else { len * elem_bytes },
            root: if let Extra::Counts(counts) = extra { checksum(counts) } else { root },
            collective: collective as u8,
            dtype: dtype.map_or(u8::MAX, |dtype| dtype as u8),
            op: op.map_or(u8::MAX, |op| op as u8),
            // Either half of a `send_recv` pairs with a plain `send` or `recv`.
            purpose: if collective == Collective::SendRecv { 0 } else { request.purpose as u8 },
        };
        let shape = Shape {
            collective,
            elems: len * scale,
            elem_bytes: if reduction.is_some() { elem_bytes } else { 1 },
            wide: reduction.is_some_and(|reduction| reduction.is_wide()),
            root,
            in_place: request.input.is_none(),
        };
        let span = |view: View| Span { start: view.start, bytes: view.len as u64 * elem_bytes };
        let (input, output) = (span(input), span(output));
        Ok(Call {
            digest,
            shape,
            input,
            output,
            streams,
            reduction,
            unit_bytes: dtype.map_or(1, Dtype::bytes),
            offsets,
        })
    }
}

impl Seat {
    fn check(self, what: &str, rank: usize) -> Checked<u32> {
        let size = self.size;
        let valid = u32::try_from(rank).ok().filter(|rank| *rank < size);
        valid.ok_or_else(|| format!("{what} is {rank}, but the group has ranks 0 to {}", size - 1))
    }

    fn shard_of(self, len: usize) -> Checked<usize> {
        let size = self.size as usize;
        if !len.is_multiple_of(size) {
            return Err(format!("{len} elements do not divide into {size} equal shards"));
        }
        Ok(len / size)
    }

    /// The input and the output of a call that has one array for both.
    #[inline]
    fn split_in_place(self, request: &Request<'_>) -> Checked<(View, View)> {
        let data = request.output;
        let own_shard = || -> Checked<View> {
            let len = self.shard_of(data.len)?;
            let offset = (self.rank as usize * len).wrapping_mul(request.elem_bytes);
            Ok(View { start: data.start.wrapping_add(offset), len, ..data })
        };
        Ok(match request.collective {
            Collective::ReduceScatter => (data, own_shard()?),
            Collective::AllGather => (own_shard()?, data),
            _ => (data, data),
        })
    }

    /// Gives the length on which all ranks must agree.
    #[inline]
    fn check_lengths(
        self,
        collective: Collective,
        extra: Extra<'_>,
        root: u32,
        input: usize,
        output: usize,
    ) -> Checked<usize> {
        use Collective::*;
        let size = self.size as usize;
        let whole = |name: &str, whole: usize, shard: usize| {
            if shard.checked_mul(size) == Some(whole) {
                return Ok(shard);
            }
            Err(format!("the {name} has {whole} elements, but must hold {size} shards of {shard}"))
        };
        match (collective, extra) {
            (Reduce | Gather, _) if root != self.rank => Ok(input),
            (Scatter, _) if root != self.rank => Ok(output),
            (AllReduce | Reduce | AllToAll, _) if input != output => {
                Err(format!("the input has {input} elements, but the output has {output}"))
            }
            (AllToAll, _) => self.shard_of(input),
            (ReduceScatter | Scatter, _) => whole("input", input, output),
            (AllGather | Gather, _) => whole("output", output, input),
            (AllGatherV, Extra::Counts(counts)) => self.check_own(counts, input).map(|()| output),
            (ReduceScatterV, Extra::Counts(counts)) => {
                self.check_own(counts, output).map(|()| input)
            }
            (AllToAllV | SendRecv, _) => Ok(0),
            _ => Ok(input),
        }
    }

    fn check_own(self, counts: &[usize], shard: usize) -> Checked<()> {
        let rank = self.rank;
        match counts.get(rank as usize) {
            Some(count) if *count != shard => {
                Err(format!("the shard has {shard} elements, but counts[{rank}] is {count}"))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn offsets(
        self,
        extra: Extra<'_>,
        scale: u64,
        whole: usize,
        input: usize,
        output: usize,
    ) -> Checked<Offsets> {
        let rank = self.rank as usize;
        Ok(match extra {
            Extra::None | Extra::Root(_) => Offsets::Even,
            Extra::Counts(counts) => Offsets::Uneven(self.prefix("counts", counts, whole, scale)?),
            Extra::PairCounts { send, recv } => {
                let offsets = Offsets::Pairs {
                    send: self.prefix("send_counts", send, input, scale)?,
                    recv: self.prefix("recv_counts", recv, output, scale)?,
                };
                check_self_transfer(send[rank], recv[rank])?;
                offsets
            }
            Extra::Peers { to, from } => {
                if (to == Some(rank)) != (from == Some(rank)) {
                    return Err(format!(
                        "rank {rank} can be its own peer only at both ends of one send_recv"
                    ));
                }
                if to == Some(rank) {
                    check_self_transfer(input, output)?;
                }
                let end = |what, peer: Option<usize>, len: usize| {
                    peer.map(|peer| Ok::<_, String>((self.check(what, peer)?, len as u64 * scale)))
                };
                Offsets::Peers {
                    send: end("the destination", to, input).transpose()?,
                    recv: end("the source", from, output).transpose()?,
                }
            }
        })
    }

    /// Where each rank's part of a packed array of `len` elements starts, and where the last ends.
    fn prefix(self, name: &str, counts: &[usize], len: usize, scale: u64) -> Checked<Vec<u64>> {
        let size = self.size;
        if counts.len() != to_usize(size.into()) {
            return Err(format!(
                "{name} has {} entries, but the group has {size} ranks",
                counts.len()
            ));
        }
        let total: u128 = counts.iter().map(|count| *count as u128).sum();
        if total != len as u128 {
            return Err(format!("{name} add up to {total}, but their array has {len} elements"));
        }
        let ends = counts.iter().scan(0, |end, count| {
            *end += *count as u64 * scale;
            Some(*end)
        });
        Ok(std::iter::once(0).chain(ends).collect())
    }
}

/// Checks what the types cannot: GPU memory has any length that its caller likes.
#[inline]
fn streams(views: [View; 2], elem_bytes: usize) -> Checked<[Option<usize>; 2]> {
    let streams = views.map(|view| view.stream().filter(|_| view.len > 0 && elem_bytes > 0));
    if streams == [None; 2] {
        return Ok(streams);
    }
    for (view, name) in views.into_iter().zip(["input", "output"]) {
        if view.stream().is_none() && view.len > 0 {
            return Err(format!("the {name} is in host memory, but the other array is on a GPU"));
        } else if view.len > isize::MAX.unsigned_abs() / elem_bytes {
            return Err(format!(
                "the {name}'s {} elements are more than any memory holds",
                view.len
            ));
        }
    }
    Ok(streams)
}

fn check_self_transfer(sent: usize, expected: usize) -> Checked<()> {
    if sent == expected {
        return Ok(());
    }
    Err(format!("this rank sends itself {sent} elements, but expects {expected} from itself"))
}

/// Stands for the counts of an uneven call in its digest.
fn checksum(counts: &[usize]) -> u32 {
    let mix = |hash: u64, count: &usize| {
        let product = u128::from(hash ^ *count as u64) * 0x9e37_79b9_7f4a_7c15;
        (product >> 64) as u64 ^ (product & 0xffff_ffff_ffff_ffff) as u64
    };
    (counts.iter().chain([&0]).fold(0x2545_f491_4f6c_dd1d, mix) >> 32) as u32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Op;

    #[test]
    fn counts_must_fill_the_whole_array_even_if_one_shard_holds_them_all() {
        let seat = Seat { rank: 0, size: 2, reproducible: false };
        let refusal = |request: Request<'_>| Call::describe(&request, seat).err();
        let expected = Some("counts add up to 10, but their array has 5 elements".to_owned());
        assert_eq!(refusal(Request::all_gather_v(&[1u8; 10], &mut [0; 5], &[10, 0])), expected);
        assert_eq!(
            refusal(Request::reduce_scatter_v(&[1u8; 5], &mut [0; 10], &[10, 0], Op::Sum)),
            expected
        );
    }
}
