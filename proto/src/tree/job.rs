//! The one job of an aggregation node: its children, its parent, and how far the tree has formed.
//! In its transports the parent is link 0, and the children follow.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::Uplink;
use super::line::{Heard, Line};
use super::message::{Hello, Message, TreeFailure};
use crate::limits::tree::MAX_CHILDREN;
use crate::transport::{ChannelId, Setup, Transports, tcp, verbs};
use crate::{Lane, Peer};

/// How long the root waits for the next rank. Ranks all set out at the same moment.
const GATHER_TIME: Duration = Duration::from_secs(10);

/// A node's place in the tree of a job whose ranks have all come.
pub struct Layout {
    /// The job's number of ranks.
    pub size: u32,
    /// Which of the job's trees this is, and how many there are.
    pub tree: (u32, u32),
    /// `None` at the root.
    pub parent: Option<ChannelId>,
    /// In the order in which they came, which is how [`super::Hub::has_left`] counts.
    pub children: Vec<Child>,
}

/// What a node's failure concerns.
#[derive(Clone, Copy, Debug)]
pub enum Culprit {
    /// The node itself.
    Node,
    /// Its parent.
    Parent,
    /// This one of the layout's children.
    Child(usize),
}

/// One child of a node.
pub struct Child {
    /// The data link.
    pub channel: ChannelId,
    /// The ranks that it speaks for. There is at least one, and no other child has any of them.
    pub ranks: Vec<u32>,
    /// Whether it is a rank, and not another node.
    pub is_rank: bool,
}

pub(super) struct Job {
    /// This node's name.
    node: String,
    /// That of the first child.
    pub(super) hello: Hello,
    pub(super) transports: Transports,
    uplink: Option<Uplink>,
    pub(super) members: Vec<Member>,
    /// For each rank, whether it is below this node.
    present: Vec<bool>,
    count: u32,
    /// `None` once the tree is ready.
    gather_until: Option<Instant>,
    pub(super) first_departure: Option<Instant>,
    /// Its layout has been taken.
    pub(super) is_announced: bool,
}

pub(super) struct Member {
    hello: Hello,
    /// `None` once it has left.
    pub(super) line: Option<Line>,
    is_welcome: bool,
    ticket: Option<u64>,
    channel: ChannelId,
    ranks: Vec<u32>,
}

impl Member {
    /// A node leaves too when all its ranks have. A rank that is lost is better reported by its own
    /// job, which is given one as a hint.
    fn lost(&self, node: &str, how: impl Display) -> TreeFailure {
        let Hello { name, rank, .. } = &self.hello;
        let failure = match rank {
            None => TreeFailure::new(name, format!("is lost to {node}: {how}")),
            Some(_) => TreeFailure::new(node, format!("has lost {name}: {how}")),
        };
        TreeFailure { rank: rank.or(self.ranks.first().copied()), ..failure }
    }
}

impl Job {
    pub(super) fn new(
        node: &str,
        hello: Hello,
        transports: Transports,
        uplink: Option<Uplink>,
    ) -> Job {
        Job {
            node: node.to_owned(),
            transports,
            present: vec![false; hello.size as usize],
            hello,
            uplink,
            members: Vec::new(),
            count: 0,
            gather_until: Some(Instant::now() + GATHER_TIME),
            first_departure: None,
            is_announced: false,
        }
    }

    /// For each child, whether it has left.
    pub(super) fn departures(&self) -> impl Iterator<Item = bool> {
        self.members.iter().map(|member| member.line.is_none())
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = &Line> {
        let members = self.members.iter().filter_map(|member| member.line.as_ref());
        members.chain(self.uplink.iter().flat_map(Uplink::lines))
    }

    pub(super) fn take_layout(&mut self) -> Option<Layout> {
        if self.gather_until.is_some() || std::mem::replace(&mut self.is_announced, true) {
            return None;
        }
        let child = |member: &Member| Child {
            channel: member.channel,
            ranks: member.ranks.clone(),
            is_rank: member.hello.rank.is_some(),
        };
        let parent = self
            .uplink
            .as_ref()
            .and_then(|_| self.transports.connect(Peer::Tree(0), Lane::Collective, true).ok());
        let children = self.members.iter().map(child).collect();
        Some(Layout { size: self.hello.size, tree: self.hello.tree, parent, children })
    }

    pub(super) fn blame(&self, culprit: Culprit, reason: impl Display) -> TreeFailure {
        let node = &self.node;
        match (culprit, &self.uplink) {
            (Culprit::Child(child), _) if child < self.members.len() => {
                self.members[child].lost(node, reason)
            }
            (Culprit::Parent, Some(parent)) => {
                TreeFailure::new(parent.name(), format!("is lost to {node}: {reason}"))
            }
            _ => TreeFailure::new(node, reason),
        }
    }

    /// Tells everyone why, and then stops all transfers.
    pub(super) fn end(mut self, failure: &TreeFailure) {
        self.uplink.iter_mut().for_each(|uplink| uplink.tell(failure));
        for line in self.members.iter_mut().filter_map(|member| member.line.as_mut()) {
            line.send(&Message::Broken(failure.clone()));
        }
        self.transports.abort(&[]);
    }

    /// Takes the data socket of the child that was given this ticket.
    pub(super) fn adopt(&mut self, ticket: u64, mut line: Line) {
        let mut members = (1..).zip(&mut self.members);
        if let Some((index, member)) = members.find(|(_, it)| it.ticket == Some(ticket)) {
            member.ticket = None;
            line.admit();
            let stream = Setup::Stream(line.into_stream());
            // A child has a ticket only if its connection is on TCP, which takes any stream.
            let _ = self.transports.handle_setup(Peer::Tree(index), Lane::Collective, stream);
        }
    }

    /// Takes a child in, or tells it why the job cannot go on.
    pub(super) fn admit(
        &mut self,
        hello: Hello,
        mut line: Line,
        allows_tcp: bool,
    ) -> Result<(), TreeFailure> {
        let linked =
            self.link(&hello, allows_tcp).map_err(|reason| TreeFailure::new(&self.node, reason));
        let (channel, ticket) =
            linked.inspect_err(|failure| line.send(&Message::Broken(failure.clone())))?;
        let (line, ranks) = (Some(line), Vec::new());
        self.members.push(Member { hello, line, is_welcome: false, ticket, channel, ranks });
        self.welcome();
        Ok(())
    }

    fn link(
        &mut self,
        hello: &Hello,
        allows_tcp: bool,
    ) -> Result<(ChannelId, Option<u64>), String> {
        let Some(index) = (1..=MAX_CHILDREN).nth(self.members.len()) else {
            return Err(format!("has more than {MAX_CHILDREN} children; add a level to the tree"));
        };
        let (transport, ticket) = match self.transports.nics().next() {
            _ if self.gather_until.is_none() => {
                return Err(format!("has met {} too late", hello.name));
            }
            Some(_) if hello.verbs => (verbs::NAME, None),
            _ if hello.tcp && allows_tcp => {
                (tcp::NAME, Some(getrandom::u64().map_err(|it| it.to_string())?))
            }
            _ => {
                return Err(format!(
                    "has no allowed link in common with {}; see RINGSPAN_TRANSPORT",
                    hello.name
                ));
            }
        };
        let channel = self.transports.connect_by(Peer::Tree(index), transport);
        let channel = channel.map_err(|error| format!("cannot link {}: {error}", hello.name))?;
        Ok((channel, ticket))
    }

    /// Children wait until the nodes above have taken the job too, so that they can simply dial again
    /// if one is busy.
    fn welcome(&mut self) {
        if !self.uplink.as_ref().is_none_or(Uplink::is_linked) {
            return;
        }
        for (index, member) in (1..).zip(&mut self.members).filter(|(_, it)| !it.is_welcome) {
            member.is_welcome = true;
            if let Some(line) = &mut member.line {
                line.send(&Message::Welcome { name: self.node.clone(), ticket: member.ticket });
                line.send_handshakes(&mut self.transports, Peer::Tree(index));
            }
        }
    }

    /// Hears the children and the parent, and takes the tree as far as that allows.
    pub(super) fn poll(&mut self) -> Result<(), TreeFailure> {
        for (index, child) in (1..).zip(0..self.members.len()) {
            self.hear(child, Peer::Tree(index))?;
        }
        self.uplink.iter_mut().try_for_each(|uplink| uplink.poll(&mut self.transports))?;
        self.welcome();
        let (count, size) = (self.count, self.hello.size);
        match (self.gather_until, &self.uplink) {
            (None, _) => Ok(()),
            (_, uplink) if uplink.as_ref().map_or(count == size, Uplink::is_ready) => self.start(),
            (Some(until), Some(uplink)) if !uplink.is_linked() && Instant::now() > until => {
                Err(TreeFailure::new(
                    uplink.name(),
                    "has not taken the job; it is stopped, or the nodes form a loop",
                ))
            }
            (Some(until), None) if Instant::now() > until => Err(TreeFailure::new(
                &self.node,
                format!(
                    "is a root, but only {count} of the {size} ranks have come; all nodes but one need a --parent"
                ),
            )),
            _ => Ok(()),
        }
    }

    fn start(&mut self) -> Result<(), TreeFailure> {
        if let Some(idle) = self.members.iter().find(|member| member.ranks.is_empty()) {
            return Err(idle.lost(&self.node, "it speaks for no rank"));
        }
        self.gather_until = None;
        for line in self.members.iter_mut().filter_map(|member| member.line.as_mut()) {
            line.send(&Message::Ready);
        }
        Ok(())
    }

    fn hear(&mut self, child: usize, peer: Peer) -> Result<(), TreeFailure> {
        while let Some(line) = &mut self.members[child].line {
            match line.poll() {
                Ok(Some(Heard::Message(message))) => self.handle(child, peer, message)?,
                Ok(_) => break,
                Err(error) => {
                    self.members[child].line = None;
                    self.first_departure.get_or_insert_with(Instant::now);
                    if self.gather_until.is_some() {
                        return Err(self.members[child].lost(&self.node, error));
                    }
                }
            }
        }
        Ok(())
    }

    fn handle(&mut self, child: usize, peer: Peer, message: Message) -> Result<(), TreeFailure> {
        let (node, member) = (&self.node, &mut self.members[child]);
        match message {
            Message::Broken(failure) => return Err(failure),
            Message::Handshake(bytes) => {
                let linked =
                    self.transports.handle_setup(peer, Lane::Collective, Setup::Handshake(bytes));
                linked.map_err(|error| member.lost(node, error))?;
                member
                    .line
                    .iter_mut()
                    .for_each(|line| line.send_handshakes(&mut self.transports, peer));
            }
            Message::Ranks(ranks) if self.gather_until.is_some() => {
                for rank in &ranks {
                    let place = self.present.get_mut(*rank as usize).filter(|present| !**present);
                    let twice = || format!("has met rank {rank} twice, or out of range");
                    *place.ok_or_else(|| TreeFailure::new(node, twice()))? = true;
                    self.count += 1;
                }
                self.uplink.iter_mut().for_each(|uplink| uplink.report(&ranks));
                member.ranks.extend(ranks);
                self.gather_until = Some(Instant::now() + GATHER_TIME);
            }
            _ => return Err(member.lost(node, "it has broken the protocol")),
        }
        Ok(())
    }
}
