//! Feeds the window with the steps of a schedule, a pass at a time.

use ringspan_proto::limits::{EAGER_BYTES, to_usize};
use ringspan_proto::transport::{Delivery, Transports, Usage};

use super::backend::Memories;
use super::bind::Binder;
use super::fault::Fault;
use super::shared_copy::SharedCopy;
use super::task::{Fusion, Kind, Task};
use super::window::Window;
use crate::call::{Call, Span};
use crate::schedule::{Schedule, Step, Topology};

#[derive(Default)]
pub(super) struct Feed {
    /// That of the current or last call.
    schedule: Option<Schedule>,
    /// The pass that is being admitted, how many of its steps have been, and the number of the next.
    steps: Vec<Step>,
    admitted: usize,
    next_pass: u64,
    shared_copy: Option<SharedCopy>,
}

impl Feed {
    pub(super) fn schedule(&self) -> Option<&Schedule> {
        self.schedule.as_ref()
    }

    pub(super) fn start(&mut self, schedule: Schedule, scratch: Span) {
        self.schedule = Some(schedule);
        self.steps.clear();
        self.admitted = 0;
        self.next_pass = 0;
        self.shared_copy = SharedCopy::new(scratch);
    }

    /// Starts on steps that belong to no schedule.
    pub(super) fn start_with(&mut self, steps: Vec<Step>) {
        *self = Feed { steps, ..Feed::default() };
    }

    /// Admits steps until the window is full or they have ended, and says whether they have.
    pub(super) fn fill(
        &mut self,
        window: &mut Window,
        binder: &Binder<'_>,
        topology: &Topology,
        memories: &Memories,
        transports: &mut Transports,
    ) -> Result<bool, Box<Fault>> {
        while window.room() > 0 {
            let Some(&step) = self.steps.get(self.admitted) else {
                let schedule = self.schedule.as_ref().filter(|it| self.next_pass < it.passes());
                let Some(schedule) = schedule else { return Ok(true) };
                self.steps.clear();
                schedule.pass(topology, binder.call.layout(), self.next_pass, &mut self.steps);
                self.admitted = 0;
                self.next_pass += 1;
                continue;
            };
            if let Step::Fuse { steps, sums } = step {
                let fused = &self.steps[self.admitted + 1..][..steps as usize];
                if fused.len() > window.room() {
                    break;
                }
                admit_fused(window, fused, sums, binder, transports)?;
                self.admitted += fused.len();
            } else if let Some(mut task) = binder.bind(step, transports)? {
                task.delivery =
                    delivery(&task, step, &self.steps, binder.call, memories, transports);
                if let Some(copy) = self.shared_copy.as_mut().and_then(|it| it.divert(&mut task)) {
                    // The step is then bound again, and finds its copy made.
                    window.admit(copy, 0);
                    continue;
                }
                window.admit(task, 0);
            }
            self.admitted += 1;
        }
        Ok(false)
    }
}

/// Admits the steps of one [`Step::Fuse`].
fn admit_fused(
    window: &mut Window,
    steps: &[Step],
    sums: bool,
    binder: &Binder<'_>,
    transports: &mut Transports,
) -> Result<(), Box<Fault>> {
    let (mut fused, mut leader, mut tasks) = (0, None, 0);
    for step in steps {
        match binder.bind(*step, transports)? {
            None => {}
            Some(send @ Task { kind: Kind::Send(_), .. }) => _ = window.admit(send, 0),
            Some(task) => {
                let id = window.admit(Task { fusion: Fusion::Follows, ..task }, fused);
                fused |= 1 << id;
                tasks += 1;
                window.tasks[*leader.get_or_insert(id)].fusion = Fusion::Leads { tasks, sums };
            }
        }
    }
    Ok(())
}

/// Asks a task's channel how it wants to be given the message. The task is that of `step` in `pass`.
fn delivery(
    task: &Task,
    step: Step,
    pass: &[Step],
    call: &Call,
    memories: &Memories,
    transports: &mut Transports,
) -> Delivery {
    let (Kind::Send(channel), Some(from)) = (&task.kind, task.from) else {
        return Delivery::Direct;
    };
    if !channel.reads_in_place() || task.bytes() <= EAGER_BYTES {
        return Delivery::Direct;
    }
    let source = |step: &Step| match *step {
        Step::Send { elems, from, .. } => Some((elems, from)),
        _ => None,
    };
    let usage = Usage {
        readers: pass.iter().filter(|other| source(other) == source(&step)).count(),
        is_result: from.start.wrapping_sub(call.output.start.addr()) < to_usize(call.output.bytes),
        call_bytes: call.bytes(),
    };
    transports.channel(channel).delivery(&task.transfer(memories), usage)
}
