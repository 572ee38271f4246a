//! Both ends of access by RDMA, for a simulation that keeps its own time. What the socket would say is handed over at once.

use std::collections::BTreeMap;

use ringspan_verbs::{CompletionChannel, CompletionQueue};

use super::initiator::{Initiator, Stations};
use super::pause::Pause;
use super::socket::Range;
use super::target::{Gate, Targets};
use super::{Exposed, Operation};
use crate::transport::verbs::PortInfo;
use crate::{Error, Nic, Result};

/// A window's registrations, and the queue pair of each visitor, by a number of the caller's choice.
pub struct Owner {
    gates: BTreeMap<usize, Gate>,
    targets: Targets,
}

/// A rank's queue pair to each owner, by such a number.
pub struct Visitor {
    initiators: BTreeMap<usize, Initiator>,
    stations: Stations,
}

impl Owner {
    /// # Safety
    ///
    /// The memory must stay mapped until this has been dropped or revoked.
    pub unsafe fn new(nics: Vec<Nic>, exposed: Exposed) -> Owner {
        Owner { gates: BTreeMap::new(), targets: Targets::new(nics, exposed) }
    }

    /// Closes a visitor's queue pair, as that asks after a failure.
    ///
    /// # Errors
    ///
    /// If the NIC refuses.
    pub fn disconnect(&mut self, visitor: usize) -> Result<()> {
        self.gates.remove(&visitor).map_or(Ok(()), Gate::close)
    }

    /// Ends all access.
    ///
    /// # Errors
    ///
    /// If a NIC will not give the memory up.
    pub fn revoke(self) -> Result<()> {
        drop(self.gates);
        self.targets.revoke()
    }
}

impl Visitor {
    /// One that has no queue pair yet.
    pub fn new(nics: Vec<Nic>) -> Visitor {
        Visitor { initiators: BTreeMap::new(), stations: Stations::new(nics) }
    }

    /// Makes a queue pair between this visitor and an owner, which have these numbers, unless they have one.
    ///
    /// # Errors
    ///
    /// If no port leads there, or a NIC refuses.
    pub fn connect(&mut self, [own, number]: [usize; 2], owner: &mut Owner) -> Result<()> {
        if !self.initiators.contains_key(&number) {
            let (gate, target) =
                owner.targets.offer(self.stations.nics.iter_mut().map(PortInfo::now).collect())?;
            let (initiator, address) = Initiator::connect(&mut self.stations, &target)?;
            owner.gates.insert(own, gate.connect(&address.to_bytes())?);
            self.initiators.insert(number, initiator);
        }
        Ok(())
    }

    /// Copies between `local` and an owner's window. `tick` lets time pass, and says whether to go on waiting. It is told
    /// whether there has been progress since it last ran.
    ///
    /// # Errors
    ///
    /// If there is no queue pair to that owner, or it fails, or `tick` gives up. There is then none.
    pub fn access(
        &mut self,
        operation: Operation,
        (owner, offset): (usize, u64),
        local: &mut [u8],
        tick: impl FnMut(bool) -> bool,
    ) -> Result<()> {
        let initiator = self
            .initiators
            .remove(&owner)
            .ok_or_else(|| Error::Link("there is no queue pair".into()))?;
        let access = (operation, offset, Range::of_mut(local));
        // SAFETY: the slice is borrowed exclusively.
        let initiator = unsafe { initiator.access(&mut self.stations, access, &mut Ticker(tick)) }?;
        self.initiators.insert(owner, initiator);
        Ok(())
    }
}

struct Ticker<F>(F);

impl<F: FnMut(bool) -> bool> Pause for Ticker<F> {
    fn pause(
        &mut self,
        is_first: bool,
        _: &CompletionQueue,
        _: &CompletionChannel,
    ) -> Result<bool> {
        Ok(self.0(is_first))
    }
}
