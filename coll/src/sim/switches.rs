//! A tree of simulated switches, each of which runs an aggregation node's real data path.

use ringspan_element::Dtype;
use ringspan_proto::transport::{ChannelId, Setup, Transports, verbs};
use ringspan_proto::tree::{Child, Layout};
use ringspan_proto::{Lane, Nic, Peer};
use ringspan_verbs::PortOptions;
use ringspan_verbs::sim::DeviceOptions;

use super::Cluster;
use super::backend::{Cost, Modelled};
use crate::aggregation::{Reducer, framing};
use crate::backend::cpu::{Cpu, CpuProfile};
use crate::bootstrap::open_transports;
use crate::error::{Error, Result};
use crate::rank::Tree;
use crate::schedule::{Capabilities, TreeModel};

/// It has a port for every link, and reduces as fast as they deliver.
pub(super) struct Switch {
    /// Declared before the reducer, so that transfers have stopped before its slots are freed.
    transports: Transports,
    /// `None` once it has failed.
    reducer: Option<Reducer>,
}

impl Switch {
    /// Does all that it can, and gives the reason if it has failed.
    pub(super) fn run(&mut self) -> Option<String> {
        loop {
            match self.reducer.as_mut()?.sweep(&mut self.transports) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(fault) => {
                    self.transports.abort(&[]);
                    self.reducer = None;
                    return Some(fault.error.to_string());
                }
            }
        }
    }
}

/// Connects two ends by queue pairs. Each is the given peer to the other.
fn join(ends: [(&mut Transports, Peer); 2]) -> ringspan_proto::Result<[ChannelId; 2]> {
    let [(a, a_in_b), (b, b_in_a)] = ends;
    let channels = [a.connect_by(b_in_a, verbs::NAME)?, b.connect_by(a_in_b, verbs::NAME)?];
    // First the offers cross, and then the word that each end is ready.
    for _ in 0..2 {
        for bytes in a.take_handshakes(b_in_a) {
            b.handle_setup(a_in_b, Lane::Collective, Setup::Handshake(bytes))?;
        }
        for bytes in b.take_handshakes(a_in_b) {
            a.handle_setup(b_in_a, Lane::Collective, Setup::Handshake(bytes))?;
        }
    }
    Ok(channels)
}

/// A switch whose parent is yet to come.
struct Draft {
    transports: Transports,
    children: Vec<Child>,
    parent: Option<ChannelId>,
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
                    let (transports, ranks) = match (depth, &mut self.hosts[index].rank) {
                        (0, Some(rank)) => {
                            let ranks = vec![rank.own().rank];
                            (rank.transports_mut(), ranks)
                        }
                        (0, None) => return Err(Error::system("a rank has not started")),
                        _ => {
                            let Draft { transports, children, .. } = &mut drafts[index];
                            (transports, children.iter().flat_map(|it| it.ranks.clone()).collect())
                        }
                    };
                    let ends =
                        [(transports, Peer::Tree(link)), (&mut draft.transports, Peer::Tree(0))];
                    let [up, channel] = join(ends).map_err(Error::system)?;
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
        for Draft { transports, children, parent } in drafts {
            let layout = Layout { size, tree: (0, 1), parent, children };
            let cpu = Cpu::new(CpuProfile::of_host(1, 1));
            let backend = Modelled::new(cpu, &self.options, Cost::default(), &self.fabric, &[]);
            let reducer =
                Some(Reducer::new(layout, &transports, Box::new(backend)).map_err(Error::system)?);
            self.switches.push(Switch { transports, reducer });
        }
        self.offer_tree(depth);
        Ok(())
    }

    fn draft(&self) -> ringspan_proto::Result<Draft> {
        let device =
            DeviceOptions { is_switch: true, pin_limit_bytes: None, ..self.options.device.clone() };
        let nics = Nic::adopt(&[self.fabric.add_device(device)], &PortOptions::default())?;
        let pairs_per_nic = self.options.nics * self.options.queue_pairs;
        let transports = open_transports(None, nics, pairs_per_nic, None)?;
        Ok(Draft { transports, children: Vec::new(), parent: None })
    }

    /// Real ranks time their tree. These are told what its hops and links cost in the table's model.
    fn offer_tree(&mut self, depth: u32) {
        let is_exact = |dtype: Dtype| !self.options.reproducible || !dtype.is_float();
        let capabilities = Capabilities::new(|_| true, |dtype, _| is_exact(dtype));
        for rank in self.hosts.iter_mut().flat_map(|host| &mut host.rank) {
            let (link, hops) = (rank.engine().topology().remote(), f64::from(2 * depth));
            let (latency_ns, ns_per_byte) =
                (hops * (link.latency_ns + link.message_ns), 1.0 / link.bytes_per_ns);
            rank.name_trees(vec![Tree {
                name: "the simulated switch".to_owned(),
                reports_end: true,
            }]);
            rank.set_tree(Some(TreeModel {
                capabilities,
                framing: framing(1),
                latency_ns,
                ns_per_byte,
                stages: hops - 1.0,
            }));
        }
    }
}
