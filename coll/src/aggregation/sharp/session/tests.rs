//! Leaders as threads, on the real shim and the stand-in library of `xtask/rig/sharp`.

use std::ffi::{CStr, c_char};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use half::{bf16, f16};
use libloading::Library;
use ringspan_proto::Error;

use super::super::exchange::{Exchange, Features, Start};
use super::super::shared::{HEADER_BYTES, SLOTS};
use super::*;
use crate::aggregation::vote::ObjectionKind;
use ringspan_element::{Dtype, Op};

const PATIENCE: Duration = Duration::from_secs(60);

static SHIM: LazyLock<(PathBuf, Library)> = LazyLock::new(|| {
    let dir = std::env::current_exe().unwrap().with_file_name("sharp-standin");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../xtask/rig/build-sharp");
    let built = Command::new(script).arg(&dir).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let shim = dir.join("libringspan_sharp.so");
    // SAFETY: neither the shim nor the stand-in has an initialiser.
    let library = unsafe { Library::new(&shim) }.unwrap();
    (shim, library)
});

/// The options of each leader of a new job, in which the stand-in has this fault.
fn job(leaders: u32, fault: &CStr) -> impl Iterator<Item = Options> {
    static JOBS: AtomicU64 = AtomicU64::new(u64::MAX / 2);
    let job = JOBS.fetch_add(1, Ordering::Relaxed);
    // SAFETY: this is the function's signature, and it copies the text.
    unsafe {
        let tell = SHIM.1.get::<unsafe extern "C" fn(u64, *const c_char)>(b"sharp_standin_tell");
        tell.unwrap()(job, fault.as_ptr());
    }
    (0..leaders).map(move |leader| Options {
        shim: SHIM.0.clone(),
        job,
        leader,
        leaders,
        device: Some(c"mlx5_0:1".into()),
    })
}

/// Starts a job, carrying out its exchanges in lockstep.
fn start(leaders: u32, fault: &CStr) -> Vec<(Session, Features)> {
    let sessions: Vec<_> = job(leaders, fault).map(|one| Session::start(one).unwrap()).collect();
    loop {
        let (mut answer, mut ready) = (Vec::new(), Vec::new());
        for (leader, session) in (0..).zip(&sessions) {
            match session
                .poll_start(PATIENCE)
                .unwrap_or_else(|why| panic!("leader {leader}: {why:?}"))
            {
                Start::Exchange(Exchange::Gather { bytes, .. }) => answer.extend(bytes),
                Start::Exchange(Exchange::Broadcast { root, bytes }) if root == leader => {
                    answer = bytes;
                }
                Start::Exchange(_) => {}
                Start::Ready(capabilities) => ready.push(capabilities),
            }
        }
        if !ready.is_empty() {
            assert_eq!(ready.len(), sessions.len());
            return sessions.into_iter().zip(ready).collect();
        }
        sessions.iter().for_each(|session| session.answer(answer.clone()));
    }
}

/// Sleeps on the descriptor, so that a lost wake-up fails the test.
fn wait(session: &Session, count: u64) -> Result<(), Error> {
    loop {
        session.shared.arm();
        if session.shared.completed()? >= count {
            return Ok(());
        }
        let mut fd =
            libc::pollfd { fd: session.shared.fd().as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one entry.
        let ready = unsafe { libc::poll(&mut fd, 1, PATIENCE.as_millis().try_into().unwrap()) };
        assert_ne!(ready, 0, "the SHARP thread is {}", session.shared.activity());
    }
}

fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never saw {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Fills a free slot, with the tag and its complement as the header, and posts it.
fn post(session: &mut Session, number: u64, tag: Option<u8>, work: Work, input: &[u8]) {
    let (slot, header) = (session.shared.slot(number), session.shared.header(number));
    assert!(input.len() <= SLOT_BYTES);
    // SAFETY: the slot is free and large enough.
    unsafe {
        slot.input.copy_from(input.as_ptr(), input.len());
        header.input.write_bytes(tag.unwrap_or(0), HEADER_BYTES / 2);
        header.input.add(HEADER_BYTES / 2).write_bytes(!tag.unwrap_or(0), HEADER_BYTES / 2);
    }
    session.post(Operation::new(tag.is_some(), work));
}

/// Small whole numbers as elements. Negative ones wrap in an unsigned type, so that taking it for
/// a signed one gives another minimum.
fn encode(dtype: Dtype, values: impl Iterator<Item = i8>) -> Vec<u8> {
    let width = usize::try_from(dtype.bytes()).unwrap();
    let bits = values.map(|value| match dtype {
        Dtype::F16 => f16::from(value).to_bits().into(),
        Dtype::Bf16 => bf16::from(value).to_bits().into(),
        Dtype::F32 => f32::from(value).to_bits().into(),
        Dtype::F64 => f64::from(value).to_bits(),
        _ => i64::from(value).cast_unsigned(),
    });
    bits.flat_map(|bits| bits.to_le_bytes().into_iter().take(width)).collect()
}

fn combine(dtype: Dtype, op: Op, a: i8, b: i8) -> i8 {
    let is_less =
        if dtype.name().starts_with('u') { a.cast_unsigned() < b.cast_unsigned() } else { a < b };
    match op {
        Op::Sum => a + b,
        Op::Min | Op::Max if is_less == (op == Op::Min) => a,
        Op::Min | Op::Max => b,
        Op::BitAnd => a & b,
        Op::BitOr => a | b,
        Op::BitXor => a ^ b,
        _ => unreachable!("SHARP has no {op}"),
    }
}

const LEADERS: u32 = 3;
const OPS: [Op; 6] = [Op::Sum, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor];

/// Every kind of work, with this leader's input and expected output.
fn cases(me: u64) -> Vec<(Work, Vec<u8>, Vec<u8>)> {
    let leaders = u64::from(LEADERS);
    let value = |leader: u64, i: u64| i8::try_from((i + 3) * (leader * 7 + 5) % 61).unwrap() - 30;
    let mine = |dtype, elems| encode(dtype, (0..elems).map(|i| value(me, i)));
    let reduced = |dtype, op, range: std::ops::Range<u64>| {
        let all = |i| (0..leaders).map(move |leader| value(leader, i));
        encode(dtype, range.map(|i| all(i).reduce(|a, b| combine(dtype, op, a, b)).unwrap()))
    };
    let all_reduce = |dtype, op, elems| {
        (Work::AllReduce { dtype, op, elems }, mine(dtype, elems), reduced(dtype, op, 0..elems))
    };

    let mut cases = vec![(Work::Barrier, vec![], vec![]), all_reduce(Dtype::I32, Op::Sum, 0)];
    for dtype in Dtype::ALL {
        for &op in if dtype.name().contains('f') { &OPS[..3] } else { &OPS } {
            cases.push(all_reduce(dtype, op, 100));
            let work = Work::ReduceScatter { dtype, op, elems_per_leader: 33 };
            cases.push((
                work,
                mine(dtype, 33 * leaders),
                reduced(dtype, op, me * 33..me * 33 + 33),
            ));
        }
    }
    cases.extend(vec![all_reduce(Dtype::F32, Op::Sum, SLOT_BYTES as u64 / 4); SLOTS + 1]);
    let all = (0..leaders).flat_map(|leader| (0..6001).map(move |i| value(leader, i)));
    let work = Work::AllGather { bytes_per_leader: 6001 };
    cases.push((work, mine(Dtype::U8, 6001), encode(Dtype::U8, all)));
    cases
}

#[test]
fn pipelined_operations_give_the_right_answers_and_the_slots_are_freed() {
    let lead = |me, mut session: Session, capabilities| {
        let ops = OPS.iter().map(|&op| 1 << op as u8).sum();
        let (streaming, reduce_scatter, all_gather) = (true, true, true);
        let everything = Features { streaming, reduce_scatter, all_gather, dtypes: 0xfff, ops };
        assert_eq!(capabilities, everything);

        let cases = cases(me);
        let mut unposted = (0..).zip(&cases);
        for (number, (work, _, expected)) in (0..).zip(&cases) {
            for (next, (work, input, _)) in
                unposted.by_ref().take(if number == 0 { SLOTS } else { 1 })
            {
                post(
                    &mut session,
                    next,
                    (next % 3 != 0).then_some(next.to_le_bytes()[0]),
                    *work,
                    input,
                );
            }
            wait(&session, number + 1).unwrap();
            let output = session.shared.slot(number).output;
            // SAFETY: the slot's operation has completed.
            let output = unsafe { std::slice::from_raw_parts(output, expected.len()) };
            assert!(output == expected, "leader {me} got a wrong answer to {work:?}");
        }
        let shared = Arc::downgrade(&session.shared);
        drop(session);
        eventually("the slots freed", || shared.strong_count() == 0);
    };
    thread::scope(|scope| {
        for (me, (session, capabilities)) in (0..).zip(start(LEADERS, c"")) {
            scope.spawn(move || lead(me, session, capabilities));
        }
    });
}

#[test]
fn unequal_headers_are_a_mismatch_whether_the_work_hangs_or_is_refused() {
    let mut job = start(3, c"fail=do_allgather_nb");
    let sum = Work::AllReduce { dtype: Dtype::I32, op: Op::Sum, elems: 1 };
    let works = [Work::Barrier, sum, Work::AllGather { bytes_per_leader: 1 }];
    for ((tag, work), (session, _)) in (1..).zip(works).zip(&mut job) {
        post(session, 0, Some(tag), work, &[]);
    }
    for (session, _) in &job {
        assert!(matches!(wait(session, 1), Err(Error::Mismatch(_))));
    }
}

#[test]
fn errors_name_the_call_and_give_sharps_text_and_a_fix() {
    let (mut session, _) = start(1, c"quota,after=1").remove(0);
    post(&mut session, 0, Some(1), Work::Barrier, &[]);
    let Err(Error::Link(why)) = wait(&session, 1) else { panic!("the barrier was not refused") };
    for part in ["sharp_coll_do_barrier_nb", "the job is out of quota", "administrator"] {
        assert!(why.contains(part), "{why}");
    }

    let options = Options { shim: "/no/such/shim.so".into(), ..job(1, c"").next().unwrap() };
    let objection = Session::start(options).unwrap().poll_start(PATIENCE).unwrap_err();
    assert!(
        objection.kind == ObjectionKind::NotInstalled && objection.reason.contains("sharp/build"),
        "{objection:?}"
    );
}

#[test]
fn a_start_up_can_be_left_inside_sharp_or_inside_a_callback() {
    let session = Session::start(job(1, c"block=init").next().unwrap()).unwrap();
    eventually("the blocking call", || session.shared.activity() == "in sharp_coll_init");
    let objection = session.poll_start(Duration::from_millis(10)).unwrap_err();
    assert!(
        objection.kind == ObjectionKind::Fault && objection.reason.contains("coll_init"),
        "{objection:?}"
    );
    drop(session);

    let session = Session::start(job(2, c"").next().unwrap()).unwrap();
    assert!(matches!(session.poll_start(PATIENCE), Ok(Start::Exchange(_))));
    let shared = Arc::downgrade(&session.shared);
    drop(session);
    eventually("the thread end", || shared.strong_count() == 0);
}

#[test]
fn slots_are_kept_for_as_long_as_sharp_may_write_to_them() {
    // SAFETY: the symbol is an atomic counter, in a library that stays loaded.
    let writes =
        unsafe { &**SHIM.1.get::<*const AtomicU64>(b"sharp_standin_late_writes").unwrap() };
    let drop_during = |fault, activity: &str, late_writes| {
        let (mut session, _) = start(1, fault).remove(0);
        let work = Work::AllReduce { dtype: Dtype::I32, op: Op::Sum, elems: 1024 };
        post(&mut session, 0, None, work, &[]);
        eventually(activity, || session.shared.activity() == activity);
        eventually("a late write", || writes.load(Ordering::Relaxed) >= late_writes);
        Arc::downgrade(&session.shared)
    };
    assert_eq!(drop_during(c"block=post", "in sharp_coll_do_allreduce_nb", 0).strong_count(), 1);
    let outstanding = drop_during(c"late", "waiting for an allreduce to complete", 2);
    eventually("the slots freed", || outstanding.strong_count() == 0);
}

#[test]
fn a_session_that_has_failed_is_torn_down() {
    let (mut session, _) = start(1, c"fail=progress").remove(0);
    post(&mut session, 0, Some(1), Work::Barrier, &[]);
    wait(&session, 1).unwrap_err();
    let shared = Arc::downgrade(&session.shared);
    drop(session);
    eventually("the slots freed", || shared.strong_count() == 0);
}
