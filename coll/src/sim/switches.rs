//! A tree of simulated switches, each of which runs an aggregation node's real data path.

use std::sync::Arc;

use ringspan_proto::tree::{self, Child, Layout};
use ringspan_proto::{Channel, Links, Mesh, Nic, Roster};
use ringspan_verbs::PortOptions;
use ringspan_verbs::sim::DeviceOptions;

use super::{Cluster, Modelled};
use crate::aggregator::{Reducer, framing};
use crate::schedule::{Menu, Offer};
use crate::{Error, Result};

/// It has a port for every link, and reduces as fast as they deliver.
pub(super) struct Switch {
    /// Declared before the reducer, so that transfers have stopped before its slots are freed.
    mesh: Mesh,
    /// `None` once it has failed.
    reducer: Option<Reducer<Modelled>>,
}

impl Switch {
    /// Does all that it can, and gives the reason if it has failed.
    pub(super) fn run(&mut self) -> Option<String> {
        loop {
            match self.reducer.as_mut()?.sweep(&mut self.mesh) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(fault) => {
                    self.mesh.abort(&[]);
                    self.reducer = None;
                    return Some(fault.reason);
                }
            }
        }
    }
}

/// A switch whose parent is yet to come.
struct Draft {
    mesh: Mesh,
    children: Vec<Child>,
    parent: Option<Channel>,
}

impl Cluster {
    /// Puts `fan_in` ranks under each switch, and as many switches under each of the next level.
    pub(super) fn build_tree(&mut self, fan_in: u32) -> Result<()> {
        let (mut drafts, mut level, mut depth) = (Vec::<Draft>::new(), 0..0, 0u32);
        while depth == 0 || level.len() > 1 {
            let below = if depth == 0 { 0..self.hosts.len() } else { level };
            level = drafts.len()..drafts.len();
            for first in below.clone().step_by(fan_in as usize) {
                let mut draft = self.draft().map_err(Error::system)?;
                for (link, index) in (1..=fan_in).zip(first..below.end) {
                    let (mesh, ranks) = match (depth, &mut self.hosts[index].rank) {
                        (0, Some(rank)) => (&mut rank.mesh, vec![rank.seat.rank]),
                        (0, None) => return Err(Error::system("a rank has not started")),
                        _ => {
                            let Draft { mesh, children, .. } = &mut drafts[index];
                            (mesh, children.iter().flat_map(|it| it.ranks.clone()).collect())
                        }
                    };
                    let ends = [(mesh, tree::peer(link)), (&mut draft.mesh, tree::peer(0))];
                    let [up, channel] = Mesh::join(ends).map_err(Error::system)?;
                    draft.children.push(Child { channel, ranks, is_rank: depth == 0 });
                    drafts
                        .get_mut(index)
                        .filter(|_| depth > 0)
                        .into_iter()
                        .for_each(|it| it.parent = Some(up));
                }
                drafts.push(draft);
                level.end += 1;
            }
            depth += 1;
        }
        let size = self.hosts.iter().map(|_| 1).sum();
        for Draft { mesh, children, parent } in drafts {
            let layout = Layout { size, tree: (0, 1), parent, children };
            let executor = Modelled::new(&self.options, &self.fabric, &[]);
            let reducer = Some(Reducer::new(layout, &mesh, executor).map_err(Error::system)?);
            self.switches.push(Switch { mesh, reducer });
        }
        self.offer_tree(depth);
        Ok(())
    }

    fn draft(&self) -> ringspan_proto::Result<Draft> {
        let device =
            DeviceOptions { is_switch: true, pin_limit_bytes: None, ..self.options.device.clone() };
        let nics = Nic::adopt(&[self.fabric.add_device(device)], &PortOptions::default())?;
        let pairs_per_nic = self.options.nics * self.options.queue_pairs;
        let roster = Arc::new(Roster { job: [0; 16], cards: Vec::new() });
        let mesh = Mesh::new(0, roster, Links { mailbox: None, nics, pairs_per_nic })?;
        Ok(Draft { mesh, children: Vec::new(), parent: None })
    }

    /// Real ranks time their tree. These are told what its hops and links cost in the table's model.
    fn offer_tree(&mut self, depth: u32) {
        let is_exact =
            |dtype: crate::element::Dtype| !self.options.reproducible || !dtype.is_float();
        let menu = Menu::new(|_| true, |dtype, _| is_exact(dtype));
        for rank in self.hosts.iter_mut().flat_map(|host| &mut host.rank) {
            let (link, hops) = (rank.engine.topology().remote, f64::from(2 * depth));
            let (latency_ns, ns_per_byte) =
                (hops * (link.latency_ns + link.message_ns), 1.0 / link.bytes_per_ns);
            rank.trees = vec!["the simulated switch".to_owned()];
            rank.set_offer(Some(Offer {
                menu,
                framing: framing(1),
                latency_ns,
                ns_per_byte,
                stages: hops - 1.0,
            }));
        }
    }
}
