//! Model-checks the ring, by compiling it on top of loom. Every model must hold, and no longer hold
//! if any one ordering of the ring is weakened.
//!
//! ```sh
//! cargo xtask test loom
//! ```

mod races;
pub(super) mod sync;

use std::panic::catch_unwind;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use self::sync::{ORDERED, WEAKENED};

macro_rules! models {
    ($($name:ident),* $(,)?) => {
        const MODELS: &[(&str, fn())] = &[$((stringify!($name), races::$name)),*];
        $(
            #[test]
            fn $name() {
                loom::model(races::$name);
            }
        )*
    };
}

models!(
    cells_arrive_whole,
    cells_are_reused_after_they_are_read,
    a_traded_slot_has_one_owner,
    a_loan_ends_after_the_last_read,
    a_revoked_lease_is_not_trusted,
    a_receiver_is_woken,
    a_sender_is_woken,
    each_question_gets_its_own_answer,
);

#[test]
fn every_ordering_is_needed() {
    MODELS.iter().for_each(|(_, model)| loom::model(model));
    let sites = ORDERED.take();
    let source = include_str!("../ring.rs");
    let asked = source.matches("Ordering::").count() - source.matches("::Relaxed").count();
    assert_eq!(sites.len(), asked, "the models do not reach every ordering: {sites:?}");
    for (site, wanted) in sites {
        let weaker = (wanted == "SeqCst").then_some(AcqRel).into_iter().chain([Relaxed]);
        let mut failures = weaker.filter_map(|weaker| {
            WEAKENED.set(Some((site, weaker)));
            let fails = |model: &fn()| catch_unwind(|| loom::model(*model)).is_err();
            MODELS.iter().find(|(_, model)| fails(model)).map(|(name, _)| (name, weaker))
        });
        let (name, weaker) = failures.next().unwrap_or_else(|| panic!("nothing needs {site}"));
        println!("{name} fails with {weaker:?} for {wanted} at line {}", site.line());
    }
}
