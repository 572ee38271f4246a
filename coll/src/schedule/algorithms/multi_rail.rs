//! Large calls over all rails of every node at once.
//!
//! **Steps.** There is a *lane* for each rank of the smallest node, or for each isolated rail, and each lane
//! is a ring through one rank of every node. At each hop of a reduce-scatter, a node reduces the blocks that are meant for one
//! other node, one block on each lane. Each lane adds what the previous node has sent, and sends the sum
//! on. An allgather passes blocks round in the same way, and each node gathers them as they go by.
//! Allreduce is one and then the other. Reduce and broadcast have blocks for the root's node only.
//!
//! If every rank is on a lane, the block of a lane is a piece of its own rank's shard. Otherwise a
//! pass takes one rank of each node, and spreads its piece over all lanes.
//!
//! **Cost.** For m nodes with L lanes and n bytes, m hops and n(m - 1)/(mL) bytes on each lane in each
//! phase, beside the work inside the nodes. A lane's ranks have the same place in their nodes, so they
//! are on one rail, and each talks to only two of them.
//!
//! **Order.** The ring inside each node, or on GPUs the fixed tree. Then left to right round the ring of
//! nodes.

use super::hierarchical::Hierarchical;
use super::neighbours::{self, Phase};
use super::prelude::*;

pub(super) struct MultiRail;

impl Method for MultiRail {
    fn collectives(&self) -> &'static [Collective] {
        &[AllReduce, ReduceScatter, ReduceScatterV, AllGather, AllGatherV, Broadcast, Reduce]
    }

    fn serves(&self, case: &Case) -> bool {
        let topology = case.topology;
        topology.nodes() > 1 && (topology.lanes() > 1 || topology.has_isolated_rails())
    }

    fn keeps_to_lanes(&self) -> bool {
        true
    }

    fn piece_elems(&self, topology: &Topology, scratch_elems: u64) -> u64 {
        neighbours::block_elems(topology, scratch_elems)
    }

    fn passes(&self, plan: &Plan) -> u64 {
        let (topology, lanes) = (plan.topology, plan.topology.lanes());
        match plan.shape.collective {
            AllReduce => plan.window_passes(topology.nodes() * lanes),
            Broadcast | Reduce => plan.window_passes(lanes),
            _ if is_even(topology) => plan.shard_passes(),
            _ => plan.shard_passes().div_ceil(lanes.into()) * u64::from(topology.largest_node()),
        }
    }

    fn needs_barrier(&self, _: &Plan) -> bool {
        true
    }

    fn barrier(&self, plan: &Plan, p: &mut Program) {
        Hierarchical.barrier(plan, p);
    }

    fn steps(&self, plan: &Plan, pass: Pass, p: &mut Program) {
        let ring = Ring::new(plan, pass);
        if plan.shape.collective.reduces() {
            ring.reduce_scatter(p);
        }
        ring.spread(p);
    }

    fn cost(&self, case: &Case) -> f64 {
        let (nodes, lanes) = (case.topology.nodes(), case.topology.lanes());
        let lane = Net::across(case, nodes, lanes);
        let is_rooted = case.collective.is_rooted();
        let blocks = if is_rooted { lanes } else { nodes * lanes };
        let passes = case.passes(blocks);
        let block = case.whole() / passes / f64::from(blocks);
        let phase = |reduced: bool| {
            let inside = neighbours::cost(case, block, reduced);
            let sent = if reduced { block * lane.widening } else { block };
            // A GPU works while its NIC does. A CPU's blocks are too few and too short for that.
            let across = lane.streamed(sent, reduced);
            let pace = if case.topology.fuses() { inside.max(across) } else { inside + across };
            let hop = lane.hop(sent, reduced);
            match is_rooted {
                true => inside + (lane.ranks() - 1.0) * hop + passes * pace,
                false => passes * (inside + (lane.ranks() - 1.0) * pace.max(hop)),
            }
        };
        let phases = match case.collective {
            AllReduce => phase(true) + phase(false),
            collective => phase(collective.reduces()),
        };
        // The barrier launches nothing, so on GPUs it passes while the first kernels run.
        let barrier = Hierarchical.cost(&Case { collective: Barrier, ..*case }) / 2.0;
        if case.topology.fuses() { phases.max(barrier) } else { phases + barrier }
    }
}

/// Whether every rank is on a lane.
fn is_even(topology: &Topology) -> bool {
    topology.lanes() == topology.largest_node()
}

/// The part of a pass that belongs to one node, as a block for each member of this one.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'a> {
    pub(super) cut: Cut<'a>,
    /// Where the cut starts in the vector.
    pub(super) start: u64,
    /// The member of that node to which all the blocks belong, and where they start in its shard.
    /// Otherwise each belongs to the member on its lane.
    owner: Option<(u32, u64)>,
}

/// One pass, as a rank on `lane` sees it. A rank beyond the lanes has only empty blocks.
#[derive(Clone, Copy)]
pub(super) struct Ring<'a> {
    plan: &'a Plan<'a>,
    pass: Pass,
    lane: u32,
}

impl<'a> Ring<'a> {
    pub(super) fn new(plan: &'a Plan<'a>, pass: Pass) -> Ring<'a> {
        Ring { plan, pass, lane: plan.node().me }
    }

    pub(super) fn blocks(self, node: u32) -> Blocks<'a> {
        let Ring { plan, pass, .. } = self;
        let (topology, ranks) = (plan.topology, plan.topology.ranks_of(node));
        let spread = |span: Span, owner| {
            let cut = Cut::slices(span.elems, topology.lanes(), plan.node().size);
            Blocks { cut, start: span.start, owner }
        };
        let nothing = || spread(Span::between(0, 0), None);
        match plan.shape.collective {
            AllReduce => spread(plan.window(pass).part(topology.nodes().into(), node.into()), None),
            Broadcast | Reduce => match topology.locate(plan.shape.root) {
                (roots, _) if roots != node => nothing(),
                (_, root) => spread(plan.window(pass), Some((root, plan.window(pass).start))),
            },
            _ if is_even(topology) => {
                let cut = Cut::pieces(plan.shards(), topology.largest_node(), pass, Some(ranks));
                Blocks { cut, start: 0, owner: None }
            }
            _ => {
                let rounds = u64::from(topology.largest_node());
                let member = u32::try_from(pass.index % rounds).unwrap_or(0);
                let Some(rank) = ranks.get(member as usize) else { return nothing() };
                let shard = plan.shards().of(*rank);
                let piece = shard.part(pass.count / rounds, pass.index / rounds);
                spread(piece, Some((member, piece.start - shard.start)))
            }
        }
    }

    pub(super) fn phase(self, hop: u32) -> Phase<'a> {
        let hops =
            if self.plan.shape.collective.is_rooted() { 1 } else { self.plan.topology.nodes() };
        let turn = self.pass.index.wrapping_mul(hops.into()).wrapping_add((hop % hops).into());
        Phase { plan: self.plan, turn }
    }

    fn reduce_scatter(self, p: &mut Program) {
        let Ring { plan, lane, .. } = self;
        let (node, ring) = (plan.node(), plan.lane(lane));
        let mut previous = (0, SCRATCH);
        for hop in 0..ring.size {
            let (phase, blocks) = (self.phase(hop), self.blocks(ring.behind(hop + 1)));
            let (block, slot) = (blocks.cut.block(lane), phase.sum_slot());
            let result = if hop + 1 < ring.size { slot } else { self.total() };
            let sum = if ring.size == 1 { result } else { slot };
            phase.reduce(&mut p.among(node), blocks.cut, blocks.start, sum);
            if hop > 0 {
                let p = &mut p.among(ring);
                p.send_operand(ring.ahead(1), previous.0, previous.1, true);
                p.recv_operand(ring.behind(1), block.elems, true, Some(slot), result);
            }
            previous = (block.elems, result);
        }
    }

    /// Where the reduction must leave this rank's block of its own node.
    pub(super) fn total(self) -> Loc {
        let Ring { plan, pass, lane } = self;
        let ring = plan.lane(lane);
        let (blocks, slot) = (self.blocks(ring.me), self.phase(ring.size - 1).sum_slot());
        let start = blocks.cut.block(lane).start;
        match blocks.owner {
            Some((owner, offset)) if owner == lane => OUTPUT.plus(offset + start),
            Some(_) => slot,
            None if plan.shape.collective == Reduce => slot,
            None if plan.shape.collective != AllReduce => plan.own_output(pass),
            None => self.phase(0).home(OUTPUT.plus(blocks.start + start)),
        }
    }

    /// Takes the blocks, which are reduced by now if the call reduces, to the ranks that need them.
    pub(super) fn spread(self, p: &mut Program) {
        match self.plan.shape.collective {
            ReduceScatter | ReduceScatterV | Reduce => self.hand_to_owner(p),
            _ => self.all_gather(p),
        }
    }

    fn hand_to_owner(self, p: &mut Program) {
        let Ring { plan, lane, .. } = self;
        let (node, ring) = (plan.node(), plan.lane(lane));
        let Blocks { cut, owner: Some((owner, offset)), .. } = self.blocks(ring.me) else { return };
        let p = &mut p.among(node);
        if owner != lane {
            return p.send(owner, cut.block(lane).elems, self.total());
        }
        for member in (1..node.size).map(|distance| node.ahead(distance)) {
            let Span { start, elems } = cut.block(member);
            p.recv_operand(member, elems, true, None, OUTPUT.plus(offset + start));
        }
    }

    fn all_gather(self, p: &mut Program) {
        let Ring { plan, lane, .. } = self;
        let (node, ring) = (plan.node(), plan.lane(lane));
        let mut held = self.take_own_block(&mut p.among(node), self.blocks(ring.me));
        for hop in 0..ring.size {
            let Blocks { cut, start, owner } = self.blocks(ring.behind(hop));
            let gathered = held;
            if hop + 1 < ring.size {
                let next = self.blocks(ring.behind(hop + 1));
                let block = next.cut.block(lane);
                held = self.phase(hop + 1).home(OUTPUT.plus(next.start + block.start));
                p.among(ring).send(ring.ahead(1), cut.block(lane).elems, gathered);
                p.among(ring).recv(ring.behind(1), block.elems, held);
            }
            let complete = owner.filter(|_| hop == 0).map(|(owner, _)| owner);
            self.phase(hop).gather(&mut p.among(node), cut, gathered, OUTPUT.plus(start), complete);
        }
    }

    /// Brings this rank's block of its own node to its home, and says where that is.
    fn take_own_block(self, p: &mut Program, Blocks { cut, start, owner }: Blocks) -> Loc {
        let Ring { plan, pass, lane } = self;
        let (block, phase) = (cut.block(lane), self.phase(0));
        let place = OUTPUT.plus(start + block.start);
        let source = match (plan.shape.collective, owner) {
            (AllReduce, _) => return phase.home(place),
            _ if block.elems == 0 && owner.is_none() => return place,
            (_, None) => plan.own_input(pass).unwrap_or(place),
            (_, Some((owner, _))) if owner != lane => {
                p.recv(owner, block.elems, phase.home(place));
                return phase.home(place);
            }
            (collective, Some((_, offset))) => {
                let is_in_place = collective == Broadcast || plan.shape.in_place;
                let piece = if is_in_place { OUTPUT.plus(start) } else { INPUT.plus(offset) };
                let node = p.group;
                for member in (1..node.size).map(|distance| node.ahead(distance)) {
                    p.send(member, cut.block(member).elems, piece.plus(cut.block(member).start));
                }
                if !is_in_place {
                    p.copy(cut.elems(0, p.group.size), piece, OUTPUT.plus(start));
                }
                piece.plus(block.start)
            }
        };
        let home = phase.home(source);
        if home.place == Place::Stage {
            p.copy(block.elems, source, home);
        }
        home
    }
}
