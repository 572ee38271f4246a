//! The data path of an aggregation node, as a state machine that never blocks.
//!
//! ```text
//! child ─> its ring ─┐                           ┌─> child
//! child ─> its ring ─┴─> sums ─> parent ─> results ─> child
//! ```
//!
//! At the root the sums are the results. A slot is granted as soon as it is free, so a node's memory
//! depends on its number of children alone. A piece is summed in the order of the children's lowest
//! ranks, each operand as soon as it and those before it have come.

use ringspan_element::{Form, Reduction};
use ringspan_proto::limits::to_usize;
use ringspan_proto::limits::tree::PIECE_BYTES;
use ringspan_proto::memory::{Memory, Region, RegionGuard};
use ringspan_proto::transport::{ChannelId, Transports};
use ringspan_proto::tree::{Culprit, Layout};
use ringspan_proto::{Error, Tag};

use super::ring::{Outlet, Ring, Wire};
use crate::engine::{Backend, Typed, Work};
use crate::schedule::{Framing, Piece, Stream, TreeCall};

/// Enough to keep a link of 400 Gb/s busy over a few microseconds.
const CHILD_SLOTS: usize = 4;
const SHARED_SLOTS: usize = 8;
/// A sum of 16-bit floats is kept in twice their width.
const ACCUMULATOR_SLOTS: usize = 2;
/// Bounds the time that a sweep spends passing over the pieces of other children.
const PIECES_PER_SWEEP: u64 = 1024;

/// How calls are cut for this many trees of nodes.
pub(crate) fn framing(trees: u32) -> Framing {
    let (piece_bytes, shard_piece_bytes) = (PIECE_BYTES, PIECE_BYTES);
    Framing { trees, piece_bytes, shard_piece_bytes, is_batched: false, steps_at_once: usize::MAX }
}

/// Why a job cannot go on, and whom that concerns.
pub(crate) struct Fault {
    pub(crate) culprit: Culprit,
    pub(crate) reason: String,
}

pub(crate) struct Reducer {
    /// It must do its work at once.
    backend: Box<dyn Backend>,
    size: u32,
    tree: (u32, u32),
    /// In the order of their lowest ranks.
    children: Vec<Child>,
    parent: Option<Parent>,
    /// For each rank that is below this node, its place in `children`.
    owners: Vec<Option<u16>>,
    sums: Ring,
    accumulator: *mut u8,
    call: Option<Call>,
    /// The children are in different calls, which their ranks will find out and report.
    is_stalled: bool,
    memory: Memory,
    _region: RegionGuard,
}

// SAFETY: all pointers lead into the region that the reducer owns.
unsafe impl Send for Reducer {}

/// Where the pieces of one link come in.
struct Inlet {
    channel: ChannelId,
    ring: Ring,
    /// The index of the first piece that has not been looked at, or `None` after the last.
    next: Option<u64>,
}

struct Child {
    /// Its place in the layout.
    number: usize,
    inlet: Inlet,
    outlet: Outlet,
    is_rank: bool,
    /// Whether it speaks for one rank, and so sends no partial result.
    is_single: bool,
    has_left: bool,
}

struct Parent {
    inlet: Inlet,
    outlet: Outlet,
}

struct Call {
    tag: Tag,
    stream: Stream,
    reduction: Option<Reduction>,
    /// The index of the piece that is being summed, and how many children are in that sum.
    next: Option<u64>,
    summed: usize,
}

impl Call {
    /// The form of a reduced piece on its way up.
    fn form_up(&self, is_single: bool) -> Form {
        if self.stream.shape.wide && !is_single { Form::Partial } else { Form::Plain }
    }

    /// A leader passes a shard's result on through its scratch, which holds only partial results.
    fn form_down(&self, piece: &Piece) -> Form {
        self.form_up(piece.sink.is_none())
    }

    fn bytes(&self, piece: &Piece, form: Form) -> u64 {
        (piece.elems * self.stream.shape.elem_bytes) << u32::from(form == Form::Partial)
    }
}

impl Inlet {
    /// Gives slots to the next pieces that have a length by `bytes_of`, and says whether it got on.
    fn admit(&mut self, call: &Call, tree: u32, bytes_of: impl Fn(&Piece) -> Option<u64>) -> bool {
        let first = self.next;
        while let Some(index) =
            self.next.filter(|index| first > index.checked_sub(PIECES_PER_SWEEP))
        {
            let piece = call.stream.piece(tree, index);
            if let Some((piece, bytes)) = piece.and_then(|it| Some((it, bytes_of(&it)?))) {
                if !self.ring.has_room() {
                    break;
                }
                self.ring.push(piece, bytes, false);
            }
            self.next = piece.map(|_| index + 1);
        }
        self.next != first
    }

    fn is_done(&self) -> bool {
        self.next.is_none() && self.ring.is_empty()
    }
}

impl Reducer {
    /// The transports must be aborted or dropped before the reducer is.
    pub(crate) fn new(
        layout: Layout,
        transports: &Transports,
        backend: Box<dyn Backend>,
    ) -> Result<Reducer, String> {
        let slots = layout.children.len() * CHILD_SLOTS + 2 * SHARED_SLOTS + ACCUMULATOR_SLOTS;
        let bytes = slots as u64 * PIECE_BYTES;
        let region = Region::alloc(to_usize(bytes), false).map_err(|error| error.to_string())?;
        let mut memory = Memory::default();
        transports.resolve(&mut memory, region.start(), bytes);
        let mut channels = layout.children.iter().map(|child| child.channel).chain(layout.parent);
        if !memory.is_pinned() && channels.any(|channel| channel.needs_grants(PIECE_BYTES)) {
            return Err(format!("cannot pin {bytes} bytes of slots; raise ulimit -l"));
        }
        let mut free = region.start();
        let mut take = |slots: usize| {
            let next = free.wrapping_add(slots * to_usize(PIECE_BYTES));
            std::mem::replace(&mut free, next)
        };
        let accumulator = take(ACCUMULATOR_SLOTS);
        // SAFETY: the rings take the region's slots in turn, and the region lives as long as they.
        let mut ring = |slots| unsafe { Ring::new(take(slots), slots) };
        let sums = ring(SHARED_SLOTS);
        let mut inlet = |channel, slots| Inlet { channel, ring: ring(slots), next: None };
        let parent = layout.parent.map(|channel| inlet(channel, SHARED_SLOTS));

        let mut order = Vec::from_iter(layout.children.iter().enumerate());
        order.sort_by_key(|(_, child)| child.ranks.iter().min());
        let (mut children, mut owners) = (Vec::new(), vec![None; layout.size as usize]);
        for (place, (number, child)) in (0..).zip(order) {
            child.ranks.iter().for_each(|rank| owners[*rank as usize] = Some(place));
            children.push(Child {
                number,
                inlet: inlet(child.channel, CHILD_SLOTS),
                outlet: Outlet::default(),
                is_rank: child.is_rank,
                is_single: child.ranks.len() == 1,
                has_left: false,
            });
        }
        Ok(Reducer {
            backend,
            size: layout.size,
            tree: layout.tree,
            children,
            parent: parent.map(|inlet| Parent { inlet, outlet: Outlet::default() }),
            owners,
            sums,
            accumulator,
            call: None,
            is_stalled: false,
            memory,
            _region: region,
        })
    }

    pub(crate) fn is_in_call(&self) -> bool {
        self.call.is_some() && !self.is_stalled
    }

    pub(crate) fn note_departures(&mut self, has_left: impl Fn(usize) -> bool) {
        self.children.iter_mut().for_each(|child| child.has_left = has_left(child.number));
    }

    /// Does all that can be done without waiting, and says whether that was anything.
    pub(crate) fn sweep(&mut self, transports: &mut Transports) -> Result<bool, Fault> {
        let outcome = match transports.progress() {
            Ok(moved) if self.is_stalled => Ok(moved),
            Ok(moved) => self.advance(transports).map(|more| moved || more),
            Err(error) => Err((Culprit::Node, error)),
        };
        match outcome {
            Err((_, Error::Mismatch(_))) => {
                self.is_stalled = true;
                Ok(false)
            }
            Err((culprit, error)) => Err(Fault { culprit, reason: error.to_string() }),
            Ok(moved) => Ok(moved),
        }
    }

    /// Starts the call that the first child has opened, if it has.
    fn open(&mut self, transports: &mut Transports) -> Result<Option<Call>, (Culprit, Error)> {
        // A link that has ended between calls is no failure until another child wants to go on.
        let mut children = self.children.iter().filter(|child| !child.has_left);
        let next_tag = |child: &Child| {
            Some((child.number, transports.channel(&child.inlet.channel).next_tag().ok()?))
        };
        let Some((child, Some(tag))) = children.find_map(next_tag) else { return Ok(None) };
        let Some(TreeCall { stream, reduction, .. }) =
            TreeCall::decode(tag, self.size, framing(self.tree.1))
        else {
            return Err((
                Culprit::Child(child),
                Error::Link("it has made a call that no tree serves".into()),
            ));
        };
        let inlets = self.children.iter_mut().map(|child| &mut child.inlet);
        inlets.chain(self.parent.as_mut().map(|it| &mut it.inlet)).for_each(|it| it.next = Some(0));
        Ok(Some(Call { tag, stream, reduction, next: Some(0), summed: 0 }))
    }

    fn advance(&mut self, transports: &mut Transports) -> Result<bool, (Culprit, Error)> {
        let Some(mut call) =
            self.call.take().map_or_else(|| self.open(transports), |it| Ok(Some(it)))?
        else {
            return Ok(false);
        };
        let moved = self.gather(&call, transports)?
            | self.sum(&mut call).map_err(|error| (Culprit::Node, error))?
            | self.pass_on(&call, transports)?;
        let is_done = call.next.is_none()
            && self.sums.is_empty()
            && self.children.iter().all(|child| child.inlet.is_done())
            && self.parent.as_ref().is_none_or(|parent| parent.inlet.is_done());
        self.call = Some(call).filter(|_| !is_done);
        Ok(moved || is_done)
    }

    /// Receives from the children and from the parent.
    fn gather(
        &mut self,
        call: &Call,
        transports: &mut Transports,
    ) -> Result<bool, (Culprit, Error)> {
        let copier = &mut *self.backend;
        let wire =
            &mut Wire { transports, tag: &call.tag, memory: &self.memory, copier, moved: false };
        let (owners, tree) = (&self.owners, self.tree.0);
        for (place, child) in (0..).zip(&mut self.children) {
            let Child { inlet, is_single, .. } = child;
            wire.moved |= inlet.admit(call, tree, |piece| {
                let is_source = piece.source.is_none_or(|it| owners[it as usize] == Some(place));
                is_source.then(|| call.bytes(piece, call.form_up(*is_single)))
            });
            inlet
                .ring
                .receive(&inlet.channel, wire)
                .map_err(|error| (Culprit::Child(child.number), error))?;
            // No child can finish before the last sum has been made.
            if child.has_left && call.next.is_some() {
                return Err(left(child));
            }
        }
        if let Some(Parent { inlet, .. }) = &mut self.parent {
            wire.moved |= inlet.admit(call, tree, |piece| {
                let is_sink = piece.sink.is_none_or(|it| owners[it as usize].is_some());
                is_sink.then(|| call.bytes(piece, call.form_down(piece)))
            });
            inlet.ring.receive(&inlet.channel, wire).map_err(|error| (Culprit::Parent, error))?;
        }
        Ok(wire.moved)
    }

    /// Moves pieces from the children's rings to that of the sums.
    fn sum(&mut self, call: &mut Call) -> Result<bool, Error> {
        let before = (call.next, call.summed);
        while let Some(index) =
            call.next.filter(|index| before.0 > index.checked_sub(PIECES_PER_SWEEP))
        {
            let piece = call.stream.piece(self.tree.0, index);
            let operands = match piece.map(|piece| piece.source) {
                Some(None) => 0..self.children.len(),
                Some(Some(rank)) => {
                    self.owners[rank as usize].map_or(0..0, |it| it.into()..usize::from(it) + 1)
                }
                None => 0..0,
            };
            if let Some(piece) = piece.filter(|_| !operands.is_empty())
                && !self.add(call, piece, operands)?
            {
                break;
            }
            (call.next, call.summed) = (piece.map(|_| index + 1), 0);
        }
        Ok((call.next, call.summed) != before)
    }

    /// Adds as many of these children's parts of a piece as have come, and says whether that was all.
    fn add(
        &mut self,
        call: &mut Call,
        piece: Piece,
        operands: std::ops::Range<usize>,
    ) -> Result<bool, Error> {
        let Some(slot) = self.sums.vacancy() else { return Ok(false) };
        let children = &mut self.children[operands];
        let is_relay = self.parent.is_some() && children.len() == 1;
        let form = match self.parent {
            Some(_) => call.form_up(is_relay && children[0].is_single),
            None => call.form_down(&piece),
        };
        let operand =
            |child: &Child| Some((child.inlet.ring.front()?, call.form_up(child.is_single)));
        let mut summed = call.summed;
        while summed < children.len() {
            // The first operand stays in its slot until there is a second to add it to.
            let taken = summed..children.len().min((summed + 1).max(2));
            let Some(from) = operand(&children[taken.end - 1]) else { break };
            let with: Option<Typed<*const u8>> = match taken.len() {
                2 => operand(&children[0]),
                _ => (summed > 0).then_some((self.accumulator, Form::Partial)),
            };
            if taken.len() == 2 && with.is_none() {
                break;
            }
            let is_last = taken.end == children.len();
            let into = if is_last { (slot, form) } else { (self.accumulator, Form::Partial) };
            let (elems, bytes) = (piece.elems, call.bytes(&piece, from.1));
            let reduction = call.reduction.as_ref().filter(|_| !is_relay);
            let work = Work {
                task: 0,
                bytes,
                elems,
                reduction: reduction.copied(),
                into,
                from,
                with,
                is_reused: true,
            };
            if elems > 0 {
                // SAFETY: the operands are whole, and stay in their slots until they are popped below.
                // A piece fits a slot in the form in which it travels, and the accumulator in any.
                unsafe { self.backend.run(&work)? };
            }
            summed = taken.end;
            children[taken].iter_mut().for_each(|child| child.inlet.ring.pop());
        }
        call.summed = summed;
        if summed == children.len() {
            self.sums.push(piece, call.bytes(&piece, form), true);
        }
        Ok(summed == children.len())
    }

    /// Sends the sums up and the results down.
    fn pass_on(
        &mut self,
        call: &Call,
        transports: &mut Transports,
    ) -> Result<bool, (Culprit, Error)> {
        let copier = &mut *self.backend;
        let wire =
            &mut Wire { transports, tag: &call.tag, memory: &self.memory, copier, moved: false };
        let results = match &mut self.parent {
            Some(Parent { inlet, outlet }) => {
                let unused = outlet.send(&self.sums, |_| true, &inlet.channel, wire);
                wire.moved |=
                    self.sums.free_before(unused.map_err(|error| (Culprit::Parent, error))?);
                &mut inlet.ring
            }
            None => &mut self.sums,
        };
        let mut unused = u64::MAX;
        for (place, child) in (0..).zip(&mut self.children) {
            let owns = |rank: u32| self.owners[rank as usize] == Some(place);
            let is_rank = child.is_rank;
            let wanted = |piece: &Piece| {
                piece.sink.is_none_or(owns) && !(is_rank && piece.source.is_some_and(owns))
            };
            if !child.has_left {
                let sent = child.outlet.send(results, wanted, &child.inlet.channel, wire);
                unused = unused.min(sent.map_err(|error| (Culprit::Child(child.number), error))?);
            } else if !child.outlet.skip(results, wanted) {
                return Err(left(child));
            }
        }
        Ok(results.free_before(unused) || wire.moved)
    }
}

fn left(child: &Child) -> (Culprit, Error) {
    (Culprit::Child(child.number), Error::Link("it has left the job".into()))
}
