//! The links of aggregation trees, whose peers are not ranks and are not reached through the
//! control plane.

use std::collections::VecDeque;

use super::{Channel, Mesh, Route};
use crate::{Lane, Note, Result, Switch, Tag, tree};

impl Mesh {
    /// Opens the connection to a [tree's link](crate::tree::peer), which the caller completes.
    pub(crate) fn attach(&mut self, peer: u32, route: Route) -> Result<Channel> {
        self.open(peer, Lane::Collective, route)
    }

    /// Makes a switch the [first tree](crate::tree::peer), or with `None` lets go of it.
    pub fn set_switch(&mut self, switch: Option<Box<dyn Switch>>) {
        let channel =
            Channel { route: Route::Switch, index: 0, peer: tree::peer(0), may_relay: false };
        self.channels
            .extend(switch.is_some().then_some(((tree::peer(0), Lane::Collective), channel)));
        self.switch = switch;
    }

    /// Connects two meshes on one thread by queue pairs, for a simulated tree. Each is the given peer
    /// in the other.
    ///
    /// # Errors
    ///
    /// If a device refuses the queue pairs.
    #[cfg(feature = "sim")]
    pub fn join(ends: [(&mut Mesh, u32); 2]) -> Result<[Channel; 2]> {
        let [(a, a_in_b), (b, b_in_a)] = ends;
        let channels = [a.attach(b_in_a, Route::Verbs)?, b.attach(a_in_b, Route::Verbs)?];
        for _ in 0..2 {
            let lane = Lane::Collective;
            a.take_notes(b_in_a).into_iter().try_for_each(|it| b.handle_note(a_in_b, lane, it))?;
            b.take_notes(a_in_b).into_iter().try_for_each(|it| a.handle_note(b_in_a, lane, it))?;
        }
        Ok(channels)
    }

    /// The steps of a tree's link, which do not go through the control plane.
    pub(crate) fn take_notes(&mut self, peer: u32) -> Vec<Note> {
        let Some(verbs) = &mut self.verbs else { return Vec::new() };
        let (taken, rest): (VecDeque<_>, _) = verbs.notes.drain(..).partition(|it| it.0 == peer);
        verbs.notes = rest;
        taken.into_iter().map(|(_, _, note)| note).collect()
    }

    /// The tag of the next message on a tree's link, once it has come. It must be a short one.
    ///
    /// # Errors
    ///
    /// If the link has failed.
    pub fn next_tag(&mut self, channel: Channel) -> Result<Option<Tag>> {
        match channel.route {
            Route::Verbs => self.verbs().next_tag(channel.index),
            Route::Tcp => self.tcp.connection(channel.index).next_tag(),
            Route::Shm | Route::Switch => Ok(None),
        }
    }
}
