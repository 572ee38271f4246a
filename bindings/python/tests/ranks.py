"""Runs a function on each rank of a job. The ranks are forked, so PyTorch is imported only once."""

import functools
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import traceback

import ringspan

DEADLINE = 120
os.environ["RINGSPAN_IFNAME"] = "lo"


def launch(size, body, killed=()):
    """Returns what `body(rank)` returns on each rank. Those in `killed` must die by SIGKILL."""
    context = multiprocessing.get_context("fork")

    def main(rank, pipe):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            pipe.send((True, body(rank)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))

    processes, pipes = [], {}
    for rank in range(size):
        ours, theirs = context.Pipe(duplex=False)
        processes.append(context.Process(target=main, args=(rank, theirs)))
        processes[-1].start()
        theirs.close()
        pipes[ours] = rank
    results, failures, end = [None] * size, [], time.monotonic() + DEADLINE
    try:
        while pipes:
            ready = multiprocessing.connection.wait(pipes, end - time.monotonic())
            if not ready:
                failures.append(f"ranks {sorted(pipes.values())} are stuck")
                break
            for pipe in ready:
                rank = pipes.pop(pipe)
                try:
                    passed, results[rank] = pipe.recv()
                except EOFError:
                    processes[rank].join()
                    status = processes[rank].exitcode
                    passed = rank in killed and status == -signal.SIGKILL
                    results[rank] = f"ended with status {status}"
                if not passed:
                    failures.append(f"rank {rank}: {results[rank]}")
                    end = min(end, time.monotonic() + 5)
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert not failures, "\n".join(failures)
    return results


def on_ranks(size, killed=(), **settings):
    """Makes a test of a function that takes a communicator."""

    def decorate(body):
        @functools.wraps(body)
        def test(self):
            listener = ringspan.Listener()

            def main(rank):
                own = listener if rank == 0 else None
                keywords = {"timeout": 60, "listener": own, **settings}
                with ringspan.Communicator(rank, size, listener.addr, **keywords) as comm:
                    body(self, comm)

            launch(size, main, killed)

        return test

    return decorate


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt_soon():
    """Acts as Ctrl-C does, in a moment."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
