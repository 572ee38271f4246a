//! Runs the steps of all ranks symbolically.
//!
//! Each rank runs only its oldest few unfinished steps, and a message moves only when both ends are
//! ready for it. A step that is ready stays ready, so one run speaks for every order of events.
//! Each kind of `Fault` is a property that a run proves.

use super::call::Call;
use super::memory::{Data, Memory, Ranks, Tree, Trees};
use crate::schedule::{Collective, Loc, Place, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// A step has no elements, names no other rank, or has operands that partly overlap.
    Malformed,
    /// A range leaves its buffer or the scratch.
    OutOfBounds,
    /// A step writes the input, or the output of a broadcast's root.
    ReadOnly,
    /// A step reads what nothing has written.
    Uninitialised,
    /// The ends of a message disagree on its kind, length, claim or flags.
    Mismatch,
    /// A finished value is used as an operand, or a result is written before it is complete.
    WrongType,
    /// A sum takes a rank's contribution twice.
    Duplicate,
    /// A sum takes elements from different positions.
    Misaligned,
    Deadlock,
    /// An output ends up without the data that belongs there.
    WrongResult,
    /// Two ranks end an allreduce with different summation trees.
    DifferentBits,
    /// A sum is not the fixed tree of reproducible mode.
    WrongOrder,
    /// A rank finishes without a chain of messages from some other.
    MissingSignature,
}

/// A fault, with the rank and the step at which it showed.
pub(super) type Verdict = Result<(), (Fault, u32, Option<Step>)>;

#[derive(Clone, Copy)]
pub(super) struct Rules {
    /// How many unfinished steps a rank runs at once.
    pub(super) window: usize,
    pub(super) fixed_order: bool,
    /// Data from the first rank to the second never arrives.
    pub(super) lost: Option<(u32, u32)>,
}

pub(super) const STRICT: Rules = Rules { window: 2, fixed_order: false, lost: None };

/// Scratch follows the user's buffers in a rank's address space.
const SCRATCH_ADDRESS: u64 = 1 << 63;

struct Rank<'a> {
    rest: std::slice::Iter<'a, Step>,
    window: Vec<Step>,
    memory: Memory,
    /// The address and length of each `Place`.
    places: [(u64, u64); 3],
    /// The signatures that have arrived in signals, and in any message.
    awaited: Ranks,
    heard: Ranks,
}

/// The ranges that a step reads, and the one that it writes.
fn operands(step: Step) -> (u64, [Option<Loc>; 2], Option<Loc>) {
    match step {
        Step::Send { elems, from, .. } => (elems, [Some(from), None], None),
        Step::Recv { elems, with, into, .. } => (elems, [with, None], Some(into)),
        Step::Local { elems, from, with, into } => (elems, [Some(from), with], Some(into)),
        Step::Signal { .. } | Step::Await { .. } => (0, [None, None], None),
    }
}

/// The peer of a step, and whether the message goes to it.
pub(super) fn lane(step: Step) -> Option<(u32, bool)> {
    match step {
        Step::Send { peer, .. } | Step::Signal { peer, .. } => Some((peer.rank()?, true)),
        Step::Recv { peer, .. } | Step::Await { peer, .. } => Some((peer.rank()?, false)),
        Step::Local { .. } => None,
    }
}

/// Whether two steps are the two ends of one message.
pub(super) fn agree(sent: Step, received: Step) -> bool {
    match (sent, received) {
        (Step::Signal { claim, .. }, Step::Await { claim: wanted, .. }) => claim == wanted,
        (
            Step::Send { elems, from, reduced, .. },
            Step::Recv { elems: wanted, partial, with, .. },
        ) => (elems, from.place == Place::Scratch, reduced) == (wanted, partial, with.is_some()),
        _ => false,
    }
}

fn require(holds: bool, fault: Fault) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(fault) }
}

impl Rank<'_> {
    fn address(&self, loc: Loc) -> u64 {
        self.places[loc.place as usize].0 + loc.offset
    }

    fn overlap(&self, a: Option<Loc>, a_elems: u64, b: Option<Loc>, b_elems: u64) -> bool {
        let addresses = a.zip(b).map(|(a, b)| (self.address(a), self.address(b)));
        addresses.is_some_and(|(a, b)| a < b + b_elems && b < a + a_elems)
    }

    fn is_ready(&self, slot: usize) -> bool {
        let step = self.window[slot];
        let (elems, reads, write) = operands(step);
        !self.window[..slot].iter().any(|&older| {
            let (older_elems, older_reads, older_write) = operands(older);
            let clash = |mine, theirs| self.overlap(mine, elems, theirs, older_elems);
            lane(step).is_some() && lane(step) == lane(older)
                || matches!((older, step), (Step::Await { .. }, Step::Signal { .. }))
                || clash(write, older_write)
                || reads.iter().any(|&read| clash(read, older_write))
                || older_reads.iter().any(|&read| clash(write, read))
        })
    }

    fn retire(&mut self, slot: usize) {
        self.window.remove(slot);
        self.window.extend(self.rest.next());
    }
}

pub(super) struct Machine<'a> {
    call: &'a Call,
    rules: Rules,
    ranks: Vec<Rank<'a>>,
    trees: Trees,
}

/// Proves `programs` for `call`.
pub(super) fn check(call: &Call, programs: &[Vec<Step>], rules: Rules) -> Verdict {
    let mut machine = Machine::new(call, programs, rules);
    machine.run()?;
    if let Some((rank, stuck)) = (0..).zip(&machine.ranks).find(|(_, it)| !it.window.is_empty()) {
        return Err((Fault::Deadlock, rank, Some(stuck.window[0])));
    }
    let mut first = None;
    (0..call.size())
        .try_for_each(|rank| machine.judge(rank, &mut first).map_err(|fault| (fault, rank, None)))
}

impl<'a> Machine<'a> {
    pub(super) fn new(call: &'a Call, programs: &'a [Vec<Step>], rules: Rules) -> Self {
        let shape = call.shape;
        let scratch_elems = call.scratch_bytes / (shape.elem_bytes << u32::from(shape.wide));
        let start = |(rank, program): (u32, &'a Vec<Step>)| {
            let (input, output) = call.addresses(rank);
            let output_elems = call.expected(rank).iter().map(|range| range.elems).sum();
            let places = [
                (input, call.input_elems(rank)),
                (output, output_elems),
                (SCRATCH_ADDRESS, scratch_elems),
            ];
            let is_source = shape.collective == Collective::Broadcast && rank == shape.root;
            let (address, elems) = places[usize::from(is_source)];
            let (mut memory, signatures) = (Memory::default(), Ranks::only(rank));
            if elems > 0 {
                let data =
                    Data { elems, tree: rank as Tree, index: 0, finished: false, signatures };
                memory.write(address, data);
            }
            let mut rest = program.iter();
            let window = rest.by_ref().take(rules.window).copied().collect();
            Rank { rest, window, memory, places, awaited: signatures, heard: signatures }
        };
        let ranks = (0..).zip(programs).map(start).collect();
        Machine { call, rules, ranks, trees: Trees::new(call.size()) }
    }

    /// How many ranks have run all their steps.
    pub(super) fn finished(&self) -> usize {
        self.ranks.iter().filter(|rank| rank.window.is_empty()).count()
    }

    /// Runs until no step can.
    pub(super) fn run(&mut self) -> Verdict {
        for (me, rank) in (0..).zip(&self.ranks) {
            for &step in rank.window.iter().chain(rank.rest.clone()) {
                self.inspect(me, step).map_err(|fault| (fault, me, Some(step)))?;
            }
        }
        let mut woken: Vec<u32> = (0..self.call.size()).collect();
        while let Some(me) = woken.pop() {
            let mut slot = 0;
            while let Some(&step) = self.ranks[me as usize].window.get(slot) {
                let ran = self.try_step(me, slot).map_err(|fault| (fault, me, Some(step)))?;
                slot = if ran { 0 } else { slot + 1 };
                woken.extend(lane(step).filter(|_| ran).map(|(peer, _)| peer));
            }
        }
        Ok(())
    }

    /// Checks what can be seen in a step alone.
    fn inspect(&self, me: u32, step: Step) -> Result<(), Fault> {
        let (rank, shape) = (&self.ranks[me as usize], self.call.shape);
        let (elems, reads, write) = operands(step);
        let is_peer = |(peer, _)| peer != me && peer < self.call.size();
        require(lane(step).is_none_or(is_peer), Fault::Malformed)?;
        for loc in reads.into_iter().chain([write]).flatten() {
            require(elems > 0, Fault::Malformed)?;
            let room = rank.places[loc.place as usize].1;
            require(
                loc.offset.checked_add(elems).is_some_and(|end| end <= room),
                Fault::OutOfBounds,
            )?;
        }
        let Some(into) = write else { return Ok(()) };
        let is_source = shape.collective == Collective::Broadcast && me == shape.root;
        require(into.place != Place::Input && !is_source, Fault::ReadOnly)?;
        for read in reads.into_iter().flatten() {
            let apart = !rank.overlap(Some(read), elems, write, elems);
            require(apart || rank.address(read) == rank.address(into), Fault::Malformed)?;
            require(read.place != Place::Output, Fault::WrongType)?;
        }
        Ok(())
    }

    fn try_step(&mut self, me: u32, slot: usize) -> Result<bool, Fault> {
        let step = self.ranks[me as usize].window[slot];
        if !self.ranks[me as usize].is_ready(slot) {
            return Ok(false);
        }
        if let Step::Local { elems, from, with, into } = step {
            let data = self.read(me, from, elems)?;
            self.store(me, data, with, into)?;
        } else if let Some((peer, sends)) = lane(step) {
            let other = &self.ranks[peer as usize];
            let end = other.window.iter().position(|&step| lane(step) == Some((me, !sends)));
            let Some(end) = end.filter(|&end| other.is_ready(end)) else { return Ok(false) };
            let (mine, theirs) = ((me, step), (peer, other.window[end]));
            let (sender, receiver) = if sends { (mine, theirs) } else { (theirs, mine) };
            if self.rules.lost == Some((sender.0, receiver.0)) && operands(step).0 > 0 {
                return Ok(false);
            }
            self.deliver(sender, receiver)?;
            self.ranks[peer as usize].retire(end);
        }
        self.ranks[me as usize].retire(slot);
        Ok(true)
    }

    fn deliver(
        &mut self,
        (sender, sent): (u32, Step),
        (receiver, received): (u32, Step),
    ) -> Result<(), Fault> {
        require(agree(sent, received), Fault::Mismatch)?;
        let mut signatures = Ranks::default();
        if let (Step::Send { elems, from, .. }, Step::Recv { with, into, .. }) = (sent, received) {
            let mut data = self.read(sender, from, elems)?;
            for piece in &mut data {
                piece.signatures = piece.signatures.union(Ranks::only(sender));
                signatures = signatures.union(piece.signatures);
            }
            self.store(receiver, data, with, into)?;
        } else {
            signatures = self.ranks[sender as usize].awaited;
            let awaited = &mut self.ranks[receiver as usize].awaited;
            *awaited = awaited.union(signatures);
        }
        let heard = &mut self.ranks[receiver as usize].heard;
        *heard = heard.union(signatures);
        Ok(())
    }

    fn read(&self, me: u32, loc: Loc, elems: u64) -> Result<Vec<Data>, Fault> {
        let rank = &self.ranks[me as usize];
        let data = rank.memory.read(rank.address(loc), elems).ok_or(Fault::Uninitialised)?;
        // In place, this catches an input that a result has replaced, and the reverse.
        let finished = self.call.shape.collective.reduces() && loc.place == Place::Output;
        require(data.iter().all(|piece| piece.finished == finished), Fault::WrongType)?;
        Ok(data)
    }

    fn store(
        &mut self,
        me: u32,
        data: Vec<Data>,
        with: Option<Loc>,
        into: Loc,
    ) -> Result<(), Fault> {
        let reduces = self.call.shape.collective.reduces();
        let finished = reduces && into.place == Place::Output;
        let mut address = self.ranks[me as usize].address(into);
        for piece in match with {
            Some(with) if reduces => self.add(me, data, with)?,
            Some(_) => return Err(Fault::WrongType),
            None => data,
        } {
            let complete = self.trees.width(piece.tree) == self.call.size();
            require(if finished { complete } else { !piece.finished }, Fault::WrongType)?;
            self.ranks[me as usize].memory.write(address, Data { finished, ..piece });
            address += piece.elems;
        }
        Ok(())
    }

    fn add(&mut self, me: u32, data: Vec<Data>, mut with: Loc) -> Result<Vec<Data>, Fault> {
        let mut sums = Vec::new();
        for mut a in data {
            require(!a.finished, Fault::WrongType)?;
            for b in self.read(me, with, a.elems)? {
                require(a.index == b.index, Fault::Misaligned)?;
                let tree = self.trees.sum(a.tree, b.tree).ok_or(Fault::Duplicate)?;
                sums.push(Data { tree, signatures: a.signatures.union(b.signatures), ..b });
                a = a.skip(b.elems);
                with.offset += b.elems;
            }
        }
        Ok(sums)
    }

    /// Checks how a rank ends. `first` keeps where each tree starts in the first rank's output.
    fn judge(&mut self, me: u32, first: &mut Option<Vec<(u64, Tree)>>) -> Result<(), Fault> {
        let (rank, collective) = (&self.ranks[me as usize], self.call.shape.collective);
        let mut address = rank.places[Place::Output as usize].0;
        let mut sums = Vec::new();
        for range in self.call.expected(me) {
            let mut index = range.index;
            for piece in rank.memory.read(address, range.elems).ok_or(Fault::WrongResult)? {
                let is_right = range.rank.map_or(piece.finished, |rank| piece.tree == rank as Tree);
                require(is_right && piece.index == index, Fault::WrongResult)?;
                sums.extend(piece.finished.then_some((index, piece.tree)));
                index += piece.elems;
            }
            address += range.elems;
        }
        sums.dedup_by_key(|&mut (_, tree)| tree);
        if self.rules.fixed_order {
            let fixed = self.trees.fixed(self.call.size());
            require(sums.iter().all(|&(_, tree)| tree == fixed), Fault::WrongOrder)?;
        }
        if collective == Collective::AllReduce {
            require(*first.get_or_insert_with(|| sums.clone()) == sums, Fault::DifferentBits)?;
        }
        let heard_all = rank.heard.len() == self.call.size();
        require(heard_all || collective == Collective::SendRecv, Fault::MissingSignature)
    }
}
