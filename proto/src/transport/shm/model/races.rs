//! What the two ends of a ring do to each other, in the order in which the link calls the ring.
//! No end loops: loom tries every value that each look at the ring may return.

use std::rc::Rc;

use loom::sync::atomic::{AtomicU32, Ordering};

use super::sync::{self, Plain};
use crate::Tag;
use crate::limits::shm::{CELLS, SLOT_BYTES};
use crate::transport::shm::ring::{Answer, Content, End, Ring, Slot};

/// The turns wrap at the third cell. No model looks for that one before it is filled, since a new
/// cell's turn is 0 too.
const FIRST: u32 = u32::MAX - 1;

fn turn(nth: u32) -> u32 {
    FIRST.wrapping_add(nth)
}

fn tag(nth: u32) -> Tag {
    bytemuck::cast([u64::from(nth); 3])
}

fn ring() -> Rc<Ring> {
    sync::reset();
    Ring::create(FIRST).unwrap().0.into()
}

/// Runs two ends at once, and returns what each has found.
fn race<A: 'static, B>(
    ring: &Rc<Ring>,
    one: impl FnOnce(&Ring) -> A + 'static,
    other: impl FnOnce(&Ring) -> B,
) -> (A, B) {
    let shared = ring.clone();
    let one = loom::thread::spawn(move || one(&shared));
    let other = other(ring);
    (one.join().unwrap(), other)
}

fn write(payload: *mut u8, value: u32) {
    // SAFETY: a payload is aligned and inside the segment, and loom fails the model before a write
    // that races.
    unsafe { (*payload.cast::<Plain<u32>>()).for_writing().write(value) }
}

fn read(payload: *const u8) -> u32 {
    // SAFETY: as in `write`.
    unsafe { (*payload.cast::<Plain<u32>>()).for_reading().read() }
}

/// Payloads in the body and in a slot take turns.
fn length(nth: u32) -> u64 {
    if nth.is_multiple_of(2) { 8 } else { SLOT_BYTES }
}

fn send(ring: &Ring, nth: u32) {
    let slot = Slot::new(nth % CELLS);
    let (payload, content) = match length(nth) {
        SLOT_BYTES => (ring.slot(slot), Content::Copied(slot)),
        _ => (ring.body(turn(nth)), Content::Inline),
    };
    write(payload, nth);
    ring.publish(turn(nth), &tag(nth), length(nth), content);
}

fn has_room(ring: &Ring, nth: u32) -> bool {
    turn(nth).wrapping_sub(ring.consumed()) < CELLS
}

fn receive(ring: &Ring, nth: u32) -> bool {
    let Some((bytes, content)) = ring.peek(turn(nth), &tag(nth)).unwrap() else { return false };
    let payload = match content {
        Content::Copied(slot) => ring.slot(slot),
        _ => ring.body(turn(nth)),
    };
    assert_eq!((read(payload), bytes), (nth, length(nth)));
    ring.consume_until(turn(nth + 1));
    true
}

fn full_ring() -> Rc<Ring> {
    let ring = ring();
    (0..CELLS).for_each(|nth| send(&ring, nth));
    ring
}

/// A cell is whole when its turn is seen.
pub(super) fn cells_arrive_whole() {
    race(
        &ring(),
        |ring| (0..2).for_each(|nth| send(ring, nth)),
        |ring| (0..2).all(|nth| receive(ring, nth)),
    );
}

/// A cell is filled again only after it has been read, and its old turn is not taken for the new.
pub(super) fn cells_are_reused_after_they_are_read() {
    let ring = full_ring();
    race(
        &ring,
        |ring| {
            (CELLS..CELLS + 2)
                .take_while(|nth| has_room(ring, *nth))
                .for_each(|nth| send(ring, nth))
        },
        |ring| receive(ring, 0) && receive(ring, 1) && receive(ring, CELLS),
    );
}

/// The receiver keeps the slot that it has read and writes to it, and the sender fills the one that it
/// gets instead, which the receiver has used before.
pub(super) fn a_traded_slot_has_one_owner() {
    let (sent, given) = (Slot::new(0), Slot::new(1));
    let sender = move |ring: &Ring| {
        write(ring.slot(sent), 1);
        ring.publish(FIRST, &tag(0), SLOT_BYTES, Content::Copied(sent));
        if ring.consumed() == turn(1) {
            assert_eq!(ring.given_slot(FIRST), given);
            write(ring.slot(given), 2);
        }
    };
    race(&ring(), sender, |ring| {
        write(ring.slot(given), 3);
        if let Some((_, Content::Copied(slot))) = ring.peek(FIRST, &tag(0)).unwrap() {
            assert_eq!(read(ring.slot(slot)), 1);
            ring.give_slot(FIRST, given);
            ring.consume_until(turn(1));
            write(ring.slot(slot), 4);
        }
    });
}

const LEASE: Content = Content::Shared { region: 3, offset: 5 };

fn is_lent(ring: &Ring) -> bool {
    let cell = ring.peek(FIRST, &tag(0)).unwrap();
    assert!(matches!(cell, None | Some((8, Content::Shared { region: 3, offset: 5 }))));
    cell.is_some()
}

/// Lent memory is written before the reader gets it, and again only after it has given it back.
pub(super) fn a_loan_ends_after_the_last_read() {
    let ring = ring();
    let lent = Rc::new(loom::cell::Cell::new(0));
    let owned = lent.clone();
    let owner = move |ring: &Ring| {
        owned.set(1);
        ring.publish(FIRST, &tag(0), 8, LEASE);
        if ring.consumed() == turn(1) {
            owned.set(2);
        }
    };
    race(&ring, owner, |ring| {
        if is_lent(ring) {
            assert_eq!(lent.get(), 1);
            ring.consume_until(turn(1));
        }
    });
}

/// A reader never trusts what a failed owner has written since. Those two accesses do race, so a
/// relaxed atomic stands for the memory.
pub(super) fn a_revoked_lease_is_not_trusted() {
    let ring = ring();
    let lent = Rc::new(AtomicU32::new(0));
    let owned = lent.clone();
    let owner = move |ring: &Ring| {
        owned.store(1, Ordering::Relaxed);
        ring.publish(FIRST, &tag(0), 8, LEASE);
        ring.revoke();
        owned.store(2, Ordering::Relaxed);
    };
    race(&ring, owner, |ring| {
        if is_lent(ring) {
            let read = lent.load(Ordering::Relaxed);
            assert!(ring.is_revoked() || read == 1, "trusted {read}");
        }
    });
}

/// One end arms, looks again and would sleep, while the other moves the ring and looks for a sleeper.
fn is_woken(ring: &Rc<Ring>, end: End, sees: fn(&Ring) -> bool, moves: fn(&Ring)) {
    let sleeper = move |ring: &Ring| {
        ring.set_sleeping(end, true);
        Ring::before_sleeping();
        !sees(ring)
    };
    let (sleeps, wakes) = race(ring, sleeper, |ring| {
        moves(ring);
        Ring::before_waking();
        ring.take_sleeper(end)
    });
    assert!(wakes || !sleeps, "a wake-up is lost");
}

/// A receiver does not sleep through a cell.
pub(super) fn a_receiver_is_woken() {
    is_woken(&ring(), End::Receiver, |ring| receive(ring, 0), |ring| send(ring, 0));
}

/// A sender does not sleep through the return of a cell.
pub(super) fn a_sender_is_woken() {
    let consume = |ring: &Ring| assert!(receive(ring, 0));
    is_woken(&full_ring(), End::Sender, |ring| has_room(ring, CELLS), consume);
}

/// The answer to one question about GPU memory is not taken for that to the next.
pub(super) fn each_question_gets_its_own_answer() {
    const ANSWERS: [(u32, Answer); 2] = [(0, Answer::Yes), (1, Answer::No)];
    let ring = ring();
    let sender = |ring: &Ring| {
        for (nth, expected) in ANSWERS {
            ring.ask(turn(nth), &tag(nth), 3);
            let Some(answer) = ring.answer() else { return };
            assert_eq!(answer, expected);
        }
    };
    let (_, last) = race(&ring, sender, |ring| {
        let is_asked =
            |(nth, _): &(u32, Answer)| ring.peek(turn(*nth), &tag(*nth)).unwrap().is_some();
        ANSWERS.into_iter().take_while(is_asked).inspect(|(_, it)| ring.reply(*it)).count()
    });
    assert!(last < 2 || ring.answer() == Some(Answer::No), "an answer is lost");
}
