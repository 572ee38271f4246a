//! The class `Communicator`. The doc comments are its Python docstrings.

use parking_lot::MappedMutexGuard;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use ringspan::untyped::Arguments::{Counts, PairCounts, Peers, Root, RootAndCounts};
use ringspan::untyped::Collective::*;
use ringspan::untyped::Operation;
use ringspan::{AbortHandle, Config};

use crate::argument::Deferred;
use crate::call::{Arguments, Array, Lengths, Object, Operands, apart};
use crate::error::convert;
use crate::guarded::{Guarded, closed};
use crate::lobby::Lobby;
use crate::memory::{Buffer, Region};
use crate::start::{self, Listener, setting};
use crate::view::reason;
use crate::window::Window;
use crate::{operator, report, signals};

/// One rank's membership of a group, whose rank 0 listens at `addr`. Returns when all have joined.
///
/// The keywords override the `RINGSPAN_*` variables of the same names. All ranks must make the same
/// collective calls in the same order. A call blocks until this rank's part is done, without the GIL.
#[pyclass(frozen, module = "ringspan")]
pub(crate) struct Communicator {
    inner: Guarded,
    abort: AbortHandle,
    /// This rank's number, from 0.
    #[pyo3(get)]
    rank: usize,
    /// How many ranks the group has.
    #[pyo3(get)]
    size: usize,
    /// This rank's number among those on its node.
    #[pyo3(get)]
    local_rank: usize,
    /// After `shrink`: each rank's old number, and the last collective that all had completed.
    #[pyo3(get)]
    lineage: Option<(Vec<usize>, u64)>,
}

impl Communicator {
    fn wrap(py: Python<'_>, mut comm: ringspan::Communicator) -> Communicator {
        py.detach(|| signals::listen(&mut comm));
        Communicator {
            abort: comm.abort_handle(),
            rank: comm.rank(),
            size: comm.size(),
            local_rank: comm.local_rank(),
            lineage: comm.lineage().map(|it| (it.old_ranks.clone(), it.last_call)),
            inner: Guarded::new(comm),
        }
    }

    /// Joins a group, and gives its port and its rank up again if a signal handler raises.
    fn start(
        py: Python<'_>,
        mut config: Config,
        join: impl FnOnce(Config) -> ringspan::Result<ringspan::Communicator> + Send + 'static,
    ) -> PyResult<Self> {
        let abort = config.abort.insert(AbortHandle::new()).clone();
        let comm = signals::beside(py, || join(config));
        comm.inspect_err(|_| abort.abort()).map(|it| Communicator::wrap(py, it))
    }

    pub(crate) fn open(&self) -> PyResult<MappedMutexGuard<'_, ringspan::Communicator>> {
        self.inner.open()
    }

    fn refuse(&self, py: Python<'_>, name: &str, reason: String) -> PyErr {
        self.inner.briefly(py, |comm| comm.refuse(name, reason)).map_or_else(|it| it, convert)
    }

    /// Gives up a call whose arguments have raised `error`, so that the peers do not pair it with the next.
    #[cold]
    fn give_up(&self, py: Python<'_>, name: &str, error: PyErr) -> PyErr {
        let Some(reason) = reason(py, &error) else {
            self.abort.abort();
            return error;
        };
        self.refuse(py, name, reason)
    }

    /// The value of an argument of the call `name`. A wrong type gives the call up.
    fn take<T>(&self, py: Python<'_>, name: &str, what: &str, it: Deferred<T>) -> PyResult<T> {
        it.get(py, what).map_err(|error| self.give_up(py, name, error))
    }

    fn run(
        &self,
        py: Python<'_>,
        name: &str,
        arguments: Arguments<'_, '_>,
        call: fn(&Operands) -> Operation<'_>,
    ) -> PyResult<()> {
        let operands = arguments.check(py).map_err(|error| self.give_up(py, name, error))?;
        let comm = &mut *self.open()?;
        operator::catching(|| signals::during_call(py, || operands.run(comm, call(&operands))))
    }

    /// An array that only the root has.
    fn at_root<'a, 'py>(&self, root: i64, array: Object<'a, 'py>) -> Object<'a, 'py> {
        array.filter(|_| usize::try_from(root) == Ok(self.rank))
    }
}

#[pymethods]
impl Communicator {
    #[new]
    #[pyo3(signature = (
        rank, size, addr, *, secret = None, job_name = None, timeout = None, transport = None,
        reproducible = None, aggregation = None, gpu = None, listener = None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        rank: usize,
        size: usize,
        addr: &str,
        secret: Option<String>,
        job_name: Option<String>,
        timeout: Option<f64>,
        transport: Option<&str>,
        reproducible: Option<bool>,
        aggregation: Option<&str>,
        gpu: Option<usize>,
        listener: Option<&Listener>,
    ) -> PyResult<Communicator> {
        let mut config = start::config((rank, size, addr), secret, timeout)?;
        config.job_name = job_name.unwrap_or(config.job_name);
        config.transport = transport.map_or(Ok(config.transport), |it| setting("transport", it))?;
        config.reproducible = reproducible.unwrap_or(config.reproducible);
        match aggregation {
            Some("optional") => config.aggregation_is_optional = true,
            Some(text) => config.aggregation = setting("aggregation", text)?,
            None => {}
        }
        config.gpu = gpu.or(config.gpu);
        let listener = listener.map(Listener::take).transpose()?;
        Communicator::start(py, config, |config| match listener {
            Some(listener) => ringspan::Communicator::with_listener(config, listener),
            None => ringspan::Communicator::new(config),
        })
    }

    /// Joins the group that the `RINGSPAN_*` variables and the launcher describe.
    #[staticmethod]
    fn from_env(py: Python<'_>) -> PyResult<Communicator> {
        Communicator::start(py, Config::from_env().map_err(convert)?, ringspan::Communicator::new)
    }

    /// Makes all ranks of a new group, for threads of this process.
    #[staticmethod]
    fn local(py: Python<'_>, size: usize) -> PyResult<Vec<Communicator>> {
        let ranks = signals::beside(py, move || ringspan::Communicator::local(size))?;
        Ok(ranks.into_iter().map(|it| Communicator::wrap(py, it)).collect())
    }

    /// Waits in the lobby at `addr` until its group grows, and becomes the last rank.
    #[staticmethod]
    #[pyo3(signature = (addr, *, secret = None, timeout = None))]
    fn join(
        py: Python<'_>,
        addr: &str,
        secret: Option<String>,
        timeout: Option<f64>,
    ) -> PyResult<Communicator> {
        let config = start::config((0, 1, addr), secret, timeout)?;
        Communicator::start(py, config, ringspan::Communicator::join)
    }

    /// Reduces all ranks' inputs, element by element, into every rank's output or else its input. `op` is a name, by
    /// default "sum", or an associative function that combines the bytes of lower ranks with those of higher ones.
    #[pyo3(signature = (input, output = None, op = None))]
    fn all_reduce<'py>(
        &self,
        input: Array<'_, 'py>,
        output: Object<'_, 'py>,
        op: Object<'_, 'py>,
    ) -> PyResult<()> {
        let arguments = Arguments { op: Some(op), ..apart(input, output.unwrap_or(input)) };
        self.run(input.py(), "all_reduce", arguments, |_| Operation::new(AllReduce))
    }

    /// Reduces all ranks' inputs, and gives rank `r` the `r`-th shard of the result. Shards are
    /// equal, or have `counts[r]` elements.
    #[pyo3(signature = (input, shard, op = None, counts = None))]
    fn reduce_scatter<'py>(
        &self,
        input: Array<'_, 'py>,
        shard: Array<'_, 'py>,
        op: Object<'_, 'py>,
        counts: Lengths,
    ) -> PyResult<()> {
        let arguments = Arguments { op: Some(op), counts: [counts, None], ..apart(input, shard) };
        self.run(input.py(), "reduce_scatter", arguments, |it| match &it.counts[0] {
            Some(counts) => Operation::new(ReduceScatterV).with(Counts(counts)),
            None => Operation::new(ReduceScatter),
        })
    }

    /// Gives every rank all ranks' shards, in rank order. They are equal, or have `counts[r]`
    /// elements.
    #[pyo3(signature = (shard, output, counts = None))]
    fn all_gather<'py>(
        &self,
        shard: Array<'_, 'py>,
        output: Array<'_, 'py>,
        counts: Lengths,
    ) -> PyResult<()> {
        let arguments = Arguments { counts: [counts, None], ..apart(shard, output) };
        self.run(shard.py(), "all_gather", arguments, |it| match &it.counts[0] {
            Some(counts) => Operation::new(AllGatherV).with(Counts(counts)),
            None => Operation::new(AllGather),
        })
    }

    /// Copies the root's `data` to every other rank's.
    #[pyo3(signature = (data, root = Deferred::of(0)))]
    #[pyo3(text_signature = "($self, data, root=0)")]
    fn broadcast(&self, data: Array<'_, '_>, root: Deferred<i64>) -> PyResult<()> {
        let root = self.take(data.py(), "broadcast", "root", root)?;
        let is_only_read = self.at_root(root, Some(data)).is_some();
        let arguments = Arguments { ranks: &[("root", root)], is_only_read, ..apart(data, data) };
        self.run(data.py(), "broadcast", arguments, |it| {
            Operation::new(Broadcast).with(Root(it.ranks[0]))
        })
    }

    /// Reduces all ranks' inputs into the root's output, or else its input. Other ranks' outputs are
    /// ignored.
    #[pyo3(signature = (input, output = None, op = None, root = Deferred::of(0)))]
    #[pyo3(text_signature = "($self, input, output=None, op=None, root=0)")]
    fn reduce<'py>(
        &self,
        input: Array<'_, 'py>,
        output: Object<'_, 'py>,
        op: Object<'_, 'py>,
        root: Deferred<i64>,
    ) -> PyResult<()> {
        let root = self.take(input.py(), "reduce", "root", root)?;
        let (output, ranks) = (self.at_root(root, output.or(Some(input))), &[("root", root)]);
        let arguments = Arguments { output, op: Some(op), ranks, ..apart(input, input) };
        self.run(input.py(), "reduce", arguments, |it| {
            Operation::new(Reduce).with(Root(it.ranks[0]))
        })
    }

    /// Gives the root all ranks' shards, in rank order. They are equal, or have `counts[r]` elements.
    /// Other ranks' outputs are ignored.
    #[pyo3(signature = (shard, output, root = Deferred::of(0), counts = None))]
    #[pyo3(text_signature = "($self, shard, output, root=0, counts=None)")]
    fn gather<'py>(
        &self,
        shard: Array<'_, 'py>,
        output: Object<'_, 'py>,
        root: Deferred<i64>,
        counts: Lengths,
    ) -> PyResult<()> {
        let root = self.take(shard.py(), "gather", "root", root)?;
        let (output, ranks) = (self.at_root(root, output), &[("root", root)]);
        let arguments = Arguments { output, ranks, counts: [counts, None], ..apart(shard, shard) };
        self.run(shard.py(), "gather", arguments, |it| match &it.counts[0] {
            Some(counts) => Operation::new(GatherV).with(RootAndCounts(it.ranks[0], counts)),
            None => Operation::new(Gather).with(Root(it.ranks[0])),
        })
    }

    /// Gives rank `r` the `r`-th shard of the root's input. Shards are equal, or have `counts[r]`
    /// elements. Other ranks' inputs are ignored.
    #[pyo3(signature = (input, shard, root = Deferred::of(0), counts = None))]
    #[pyo3(text_signature = "($self, input, shard, root=0, counts=None)")]
    fn scatter<'py>(
        &self,
        input: Object<'_, 'py>,
        shard: Array<'_, 'py>,
        root: Deferred<i64>,
        counts: Lengths,
    ) -> PyResult<()> {
        let root = self.take(shard.py(), "scatter", "root", root)?;
        let (input, ranks) = (self.at_root(root, input), &[("root", root)]);
        let arguments = Arguments { input, ranks, counts: [counts, None], ..apart(shard, shard) };
        self.run(shard.py(), "scatter", arguments, |it| match &it.counts[0] {
            Some(counts) => Operation::new(ScatterV).with(RootAndCounts(it.ranks[0], counts)),
            None => Operation::new(Scatter).with(Root(it.ranks[0])),
        })
    }

    /// Sends the `r`-th shard of the input to rank `r`, and puts what that sends in the `r`-th shard
    /// of the output. Shards are equal, or have `send_counts[r]` and `recv_counts[r]` elements.
    #[pyo3(signature = (input, output, send_counts = None, recv_counts = None))]
    fn all_to_all<'py>(
        &self,
        input: Array<'_, 'py>,
        output: Array<'_, 'py>,
        send_counts: Lengths,
        recv_counts: Lengths,
    ) -> PyResult<()> {
        if send_counts.is_some() != recv_counts.is_some() {
            let reason = "pass both send_counts and recv_counts, or neither";
            return Err(self.refuse(input.py(), "all_to_all", reason.to_owned()));
        }
        let shards = send_counts.is_none().then_some(self.size);
        let counts = [send_counts, recv_counts];
        let arguments = Arguments { counts, shards, ..apart(input, output) };
        self.run(input.py(), "all_to_all", arguments, |it| match &it.counts {
            [Some(send_counts), Some(recv_counts)] => {
                Operation::new(AllToAllV).with(PairCounts { send: send_counts, recv: recv_counts })
            }
            _ => Operation::new(AllToAll),
        })
    }

    /// Sends to one rank, which must receive as many bytes. It may wait until that does, so ranks
    /// that exchange data should use `send_recv`.
    fn send(&self, data: Array<'_, '_>, dst: Deferred<i64>) -> PyResult<()> {
        let dst = self.take(data.py(), "send", "destination", dst)?;
        let arguments =
            Arguments { output: None, ranks: &[("destination", dst)], ..apart(data, data) };
        self.run(data.py(), "send", arguments, |it| {
            Operation::new(SendRecv).with(Peers { to: Some(it.ranks[0]), from: None })
        })
    }

    /// Receives the next message of one rank.
    fn recv(&self, data: Array<'_, '_>, src: Deferred<i64>) -> PyResult<()> {
        let src = self.take(data.py(), "recv", "source", src)?;
        let arguments = Arguments { input: None, ranks: &[("source", src)], ..apart(data, data) };
        self.run(data.py(), "recv", arguments, |it| {
            Operation::new(SendRecv).with(Peers { to: None, from: Some(it.ranks[0]) })
        })
    }

    /// Sends to one rank while receiving from another, or the same.
    fn send_recv<'py>(
        &self,
        input: Array<'_, 'py>,
        dst: Deferred<i64>,
        output: Array<'_, 'py>,
        src: Deferred<i64>,
    ) -> PyResult<()> {
        let dst = self.take(input.py(), "send_recv", "destination", dst)?;
        let src = self.take(input.py(), "send_recv", "source", src)?;
        let ranks = &[("destination", dst), ("source", src)];
        self.run(input.py(), "send_recv", Arguments { ranks, ..apart(input, output) }, |it| {
            Operation::new(SendRecv).with(Peers { to: Some(it.ranks[0]), from: Some(it.ranks[1]) })
        })
    }

    /// Waits up to `wait` seconds for a message from `src`, or from any rank. Gives its sender and its
    /// bytes, and leaves it to `recv`. Gives `None` if none has come, which harms nothing.
    #[pyo3(signature = (src = None, wait = 0.0))]
    fn probe(
        &self,
        py: Python<'_>,
        src: Option<usize>,
        wait: f64,
    ) -> PyResult<Option<(usize, usize)>> {
        let wait = if wait == 0.0 { Default::default() } else { start::timeout(wait)? };
        let comm = &mut *self.open()?;
        Ok(signals::during_call(py, || comm.probe(src, wait))?.map(|it| (it.rank, it.bytes)))
    }

    /// Raises if this rank has heard that a call has failed or a member has died. It does not wait.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        let comm = &mut *self.open()?;
        signals::during_call(py, || comm.check())
    }

    /// Exposes every rank's window to the others. All ranks must call this.
    fn expose(&self, py: Python<'_>, window: Deferred<PyRef<'_, Window>>) -> PyResult<()> {
        let window = self.take(py, "expose", "window", window)?;
        let mut window =
            window.open().map_err(|error| self.refuse(py, "expose", error.to_string()))?;
        let (comm, window) = (&mut *self.open()?, &mut *window);
        signals::during_call(py, || comm.expose(window))
    }

    /// Makes a group of these ranks and a process that waits in a lobby. All ranks must call this. All
    /// get `None` if nobody waits, or if the newcomer dies. This communicator goes on working.
    #[pyo3(signature = (lobby = None))]
    fn grow(
        &self,
        py: Python<'_>,
        lobby: Option<Deferred<PyRef<'_, Lobby>>>,
    ) -> PyResult<Option<Communicator>> {
        let lobby = lobby.map(|it| self.take(py, "grow", "lobby", it)).transpose()?;
        let mut lobby = lobby.as_deref().and_then(Lobby::open);
        let (comm, lobby) = (&mut *self.open()?, lobby.as_deref_mut());
        Ok(signals::during_call(py, || comm.grow(lobby))?.map(|it| Communicator::wrap(py, it)))
    }

    /// Returns once every rank has made the call, which shows that no earlier call failed on any.
    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        let comm = &mut *self.open()?;
        signals::during_call(py, || comm.barrier())
    }

    /// Makes a group of the ranks that pass the same `color`, ordered by `key` and then by their rank
    /// here. A rank that passes `None` joins none. All ranks must call this.
    #[pyo3(signature = (color, key = Deferred::of(0)))]
    #[pyo3(text_signature = "($self, color, key=0)")]
    fn split(
        &self,
        py: Python<'_>,
        color: Option<Deferred<i64>>,
        key: Deferred<i64>,
    ) -> PyResult<Option<Communicator>> {
        let color = color.map(|it| self.take(py, "split", "color", it)).transpose()?;
        let key = self.take(py, "split", "key", key)?;
        // The library takes unsigned numbers. Adding 2^63 to each leaves negative keys before the others.
        let unsigned = |number: i64| usize::try_from(number.abs_diff(i64::MIN));
        let (color, key) = (color.map(unsigned).transpose()?, unsigned(key)?);
        let comm = &mut *self.open()?;
        Ok(signals::during_call(py, || comm.split(color, key))?
            .map(|it| Communicator::wrap(py, it)))
    }

    /// Closes this communicator, and makes one of the ranks that are left after a failure. All of
    /// them must call this.
    fn shrink(&self, py: Python<'_>) -> PyResult<Communicator> {
        let mut comm = self.inner.lock()?.take().ok_or_else(closed)?;
        let survivors = signals::beside(py, move || comm.shrink());
        survivors.inspect_err(|_| self.abort.abort()).map(|it| Communicator::wrap(py, it))
    }

    /// Ends the call that is under way, or else the next, on every rank. Any thread may call this.
    fn abort(&self) {
        self.abort.abort();
    }

    /// Waits until what this rank has sent has arrived, and leaves the group.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(comm) = self.inner.lock()?.take() else { return Ok(()) };
        let leave = || {
            drop(comm);
            Ok(())
        };
        signals::beside(py, leave).inspect_err(|_| self.abort.abort())
    }

    /// Allocates zeroed bytes that calls use without copying. No peer is involved.
    fn alloc(&self, py: Python<'_>, nbytes: usize) -> PyResult<Buffer> {
        let comm = &mut *self.open()?;
        py.detach(move || comm.alloc(nbytes)).map(Buffer::new).map_err(convert)
    }

    /// Lets NICs use an array in place, for as long as the region is kept. If it is on a GPU, so do
    /// neighbouring ranks.
    fn register(&self, array: Array<'_, '_>) -> PyResult<Region> {
        Region::new(&mut *self.open()?, array)
    }

    /// Sets the seconds that a call may go without progress. `math.inf` waits for live peers for ever.
    fn set_timeout(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let timeout = start::timeout(seconds)?;
        self.inner.briefly(py, |comm| comm.set_timeout(timeout))
    }

    /// The number of the last collective that this rank has completed, or 0.
    fn last_call(&self, py: Python<'_>) -> PyResult<u64> {
        self.inner.briefly(py, |comm| comm.last_call())
    }

    /// This rank's last 32 calls, oldest first, for a bug report.
    fn recent_calls(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.inner.briefly(py, |comm| comm.recent_calls().iter().map(ToString::to_string).collect())
    }

    /// What this communicator runs on.
    fn summary<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        report::summary(py, self.inner.briefly(py, |comm| comm.summary())?)
    }

    /// How many bytes all calls so far have sent, how many of those were first copied, and how many
    /// of GPU arrays they have sent or received by way of the host.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        report::stats(py, self.inner.briefly(py, |comm| comm.stats())?)
    }

    /// Stands in for a call whose arguments Python code has found wrong.
    fn _refuse(&self, py: Python<'_>, call: &str, reason: String) -> PyResult<()> {
        Err(self.refuse(py, call, reason))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(exception.py())
    }

    fn __repr__(&self) -> String {
        format!("<ringspan.Communicator, rank {} of {}>", self.rank, self.size)
    }
}
