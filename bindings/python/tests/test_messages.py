"""Sends and receives under `torch.distributed`."""

import atexit
import os
import random
import threading
import time
import unittest
import weakref
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from groups import LARGE, in_group, pattern, same, strided, wait_until
from ranks import interrupt_soon
from torch.distributed import monitored_barrier

import ringspan

# Elements on both sides of the most that a note holds.
LENGTHS = [0, 1, 1012, 1013, 100_000]
BRIEF = timedelta(seconds=0.2)


class Messages(unittest.TestCase):
    @in_group(3)
    def test_no_order_of_posting_deadlocks(self, rank):
        after, before = (rank + 1) % 3, (rank - 1) % 3
        own, data = torch.full((LARGE,), rank), torch.empty(2, LARGE, dtype=torch.int64)
        works = [dist.irecv(data[0], before), dist.irecv(data[1], after)]
        dist.barrier()
        works += [dist.isend(own, before), dist.isend(own, after)]
        for work in works:
            work.wait()
        same(data, [[before], [after]])
        ops = [dist.P2POp(dist.isend, own, after), dist.P2POp(dist.irecv, data[1], before)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        same(data, before)
        dist.barrier()

    @in_group(2)
    def test_tags_layouts_and_objects(self, rank):
        if rank == 0:
            works = [dist.isend(strided(pattern(tag, 2, 3)), 1, tag=tag % 2) for tag in range(4)]
            dist.send_object_list(["done"], 1)
            self.assertTrue(all(work.is_success() for work in works))
        else:
            for index in [1, 3, 0, 2]:
                data = strided(torch.empty(2, 3))
                self.assertEqual(dist.recv(data, 0, tag=index % 2), 0)
                same(data, pattern(index, 2, 3))
            dist.recv_object_list(objects := [None], 0)
            self.assertEqual(objects, ["done"])
        work = dist.isend(torch.tensor([rank]), rank)
        dist.recv(data := torch.tensor([-1]), rank)
        work.wait()
        same(data, rank)
        # Never matched, and so given up with the group.
        dist.irecv(data, 1 - rank, tag=9)
        dist.barrier()

    def exchange_at_random(self, rank):
        """All ranks draw the same messages, and each posts its ends in an order of its own."""
        draw, size = random.Random(1), dist.get_world_size()
        ends = [(*draw.sample(range(size), 2), draw.choice(LENGTHS)) for _ in range(300)]
        own = [(tag, *end) for tag, end in enumerate(ends) if rank in end[:2]]
        random.Random(rank).shuffle(own)
        works = []
        for tag, src, dst, length in own:
            data = torch.full((length,), tag if rank == src else -1.0, dtype=torch.float)
            call, peer = (dist.isend, dst) if rank == src else (dist.irecv, src)
            works.append((call(data, peer, tag=tag), data, tag))
        for work, data, tag in reversed(works):
            work.wait()
            same(data, tag)
        # The main thread, one that polls, and two that carry.
        self.assertLessEqual(threading.active_count(), 4)

    test_all_pairs_share_three_threads = in_group(5)(exchange_at_random)
    test_all_pairs_over_tcp = mock.patch.dict(os.environ, RINGSPAN_TRANSPORT="tcp")(
        in_group(4)(exchange_at_random)
    )

    @in_group(3)
    def test_a_receive_from_any_rank(self, rank):
        group = dist.new_group([1, 2])
        for length in [2, LARGE]:
            if rank == 0:
                # This one is first in line, but takes only its own rank's message.
                named = dist.irecv(first := torch.empty(length), 2)
                dist.barrier()
                sources = []
                for _ in range(3):
                    sources.append(dist.recv(data := torch.empty(length)))
                    same(data, 10 * sources[-1] + sources.count(sources[-1]) - (sources[-1] == 1))
                named.wait()
                same(first, 20)
                self.assertEqual(sorted(sources), [1, 1, 2])
            else:
                dist.barrier()
                for index in range(2):
                    dist.send(torch.full((length,), 10.0 * rank + index), 0)
        if rank == 1:
            self.assertEqual(dist.recv(torch.empty(1), group=group, tag=4), 2)
        elif rank == 2:
            dist.send(torch.ones(1), 1, group, tag=4)

    @in_group(2)
    def test_a_receive_may_be_longer_or_of_another_type(self, rank):
        for length in LENGTHS:
            for form in [torch.clone, strided]:
                data = form(torch.full((length + 3,), -1, dtype=torch.int32))
                if rank == 0:
                    dist.send(torch.ones(length), 1)
                else:
                    dist.recv(data, 0)
                    same(data[:length].view(torch.float), 1)
                    same(data[length:], -1)

    @in_group(2)
    def test_too_short_a_receive_fails_alone(self, rank):
        if rank == 0:
            self.assertRaisesRegex(
                ringspan.RejectedError, "rank 1", dist.send, torch.ones(LARGE), 1
            )
            dist.send(torch.ones(1), 1)
        else:
            self.assertRaises(ringspan.DisagreementError, dist.recv, data := torch.zeros(1), 0)
            dist.recv(data, 0)
            same(data, 1)

    @in_group(2)
    def test_messages_move_while_nobody_waits_for_them(self, rank):
        for length in [1, LARGE]:
            data = torch.full((20, length // 20 + 1), rank + 1.0)
            works = [(dist.irecv if rank else dist.isend)(row, 1 - rank) for row in data]
            while works:
                wait_until(works.pop().is_success)
            same(data, 1)
        alive = weakref.ref(data)
        del data
        wait_until(lambda: alive() is None)

    @in_group(2)
    def test_threads_and_callbacks_may_send_while_others_wait(self, rank):
        def echo(tag):
            for length in LENGTHS:
                data = torch.full((length,), float(rank))
                for call in [dist.send, dist.recv][:: 1 if rank else -1]:
                    call(data, 1 - rank, tag=tag)
                same(data, 1)
            return tag

        threads = [threading.Thread(target=lambda t=t: done.append(echo(t))) for t in range(3)]
        done = []
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self.assertEqual(sorted(done), [0, 1, 2])
        first = (dist.irecv if rank else dist.isend)(torch.ones(LARGE), 1 - rank)
        self.assertEqual(first.get_future().then(lambda _: echo(7)).wait(), 7)

    @in_group(2)
    def test_a_callback_may_wait_for_a_message_that_came_with_its_own(self, rank):
        data = torch.full((2, 1), float(rank))
        # Rank 0 looks for messages only when both are there.
        with dist.group.WORLD._backend._messages._turn:
            if rank == 1:
                dist.barrier()
            works = [(dist.isend if rank else dist.irecv)(row, 1 - rank) for row in data]
            future = works[0].get_future().then(lambda _: works[1].wait(timedelta(seconds=5)))
            if rank == 0:
                dist.barrier()
            dist.barrier()
        future.wait()
        same(data, 1)

    @in_group(2)
    def test_a_grant_that_is_queued_late_still_goes(self, rank):
        messages, data = dist.group.WORLD._backend._messages, torch.full((2000,), float(rank))
        send = messages._notes.send

        def send_late(*arguments):
            for carrier in messages._carriers:
                carrier.ring()
            time.sleep(0.1)
            send(*arguments)

        if rank == 0:
            # These leave no room for the grant.
            for _ in range(6):
                dist.send(torch.ones(1), 1)
            messages._notes.send = send_late
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=5))
        if rank == 0:
            dist.recv(data, 1)
        else:
            # Rank 0 is waiting when the offer comes, and has stopped looking when it gets room.
            time.sleep(0.02)
            with messages._turn:
                work = dist.isend(data, 0)
                time.sleep(0.2)
            work.wait()
        same(data, 1)

    @in_group(2)
    def test_a_sender_cannot_fill_the_memory_of_a_rank_that_waits_for_another_tag(self, rank):
        if rank == 0:
            works = [dist.isend(torch.tensor([index]), 1) for index in range(200)]
            dist.send(torch.ones(1), 1, tag=1)
            works += [dist.isend(torch.tensor([index]), 1) for index in range(200, 210)]
            self.assertFalse(works[-1].is_completed())
            dist.send(torch.ones(1), 1, tag=1)
        else:
            for _ in range(2):
                dist.recv(torch.ones(1), 0, tag=1)
            for index in range(210):
                dist.recv(data := torch.tensor([-1]), 0)
                same(data, index)


class Endings(unittest.TestCase):
    def leave_early(self, rank):
        if rank == 2:
            for index in range(5):
                dist.send(torch.tensor([index]), 0)
            return
        with self.assertRaisesRegex(ringspan.LostError, "recv: rank 2 .* is lost"):
            dist.recv(torch.ones(1), 2, tag=1)
        for index in range(5 * (rank == 0)):
            self.assertEqual(dist.recv(data := torch.tensor([-1])), 2)
            same(data, index)
        self.assertRaisesRegex(ringspan.LostError, "send: rank 2", dist.send, torch.ones(1), 2)
        for length in LENGTHS:
            (dist.send if rank == 0 else dist.recv)(torch.ones(length), 1 - rank)
        if rank == 0:
            self.assertRaises(ringspan.LostError, dist.recv, torch.ones(1))

    test_a_rank_that_has_left_fails_only_what_waits_for_it = in_group(3)(leave_early)
    test_the_same_over_tcp = mock.patch.dict(os.environ, RINGSPAN_TRANSPORT="tcp")(
        in_group(3)(leave_early)
    )

    def exit_with_a_send_pending(self, rank):
        side, data = dist.new_group(backend="gloo"), torch.full((LARGE,), 7.0 * rank)
        if rank == 1:
            pending = dist.isend(data, 0, tag=1)
            dist.send(data[:1], 0, tag=2)
        dist.barrier(side)
        if rank == 1:
            # This ends the groups, as the exit does.
            atexit._run_exitfuncs()
            self.assertIsInstance(pending.exception(), ringspan.AbortedError)
        dist.barrier(side)
        if rank >= 2:
            (dist.send if rank == 2 else dist.recv)(data, 5 - rank)
            same(data, 14)
        dist.barrier(side)
        if rank == 0:
            self.assertRaisesRegex(ringspan.LostError, "rank 1", dist.recv, data, 1, tag=1)
            dist.recv(data[:1], 1, tag=2)
            same(data[:1], 7)

    test_an_exit_gives_up_only_the_pending_sends = in_group(4)(exit_with_a_send_pending)
    test_an_exit_over_tcp = mock.patch.dict(os.environ, RINGSPAN_TRANSPORT="tcp")(
        in_group(4)(exit_with_a_send_pending)
    )

    @in_group(2)
    def test_a_receive_notices_a_sender_that_exits_before_it_sees_the_grant(self, rank):
        side, messages = dist.new_group(backend="gloo"), dist.group.WORLD._backend._messages
        if rank == 1:
            messages._matcher.handle = lambda note: None
        work = (dist.isend if rank else dist.irecv)(torch.ones(LARGE), 1 - rank)
        wait_until(lambda: rank or work.carrier)
        dist.barrier(side)
        if rank == 1:
            atexit._run_exitfuncs()
        else:
            self.assertRaisesRegex(ringspan.LostError, "recv: rank 1", work.wait)

    @in_group(2)
    def test_sends_that_are_never_received_do_not_hold_up_the_end(self, rank):
        work = dist.isend(torch.ones(LARGE), 1 - rank)
        dist.barrier()
        dist.destroy_process_group()
        self.assertIsInstance(work.exception(), (ringspan.RejectedError, ringspan.LostError))
        self.assertEqual(threading.active_count(), 1)

    @in_group(2)
    def test_the_time_of_a_message_runs_only_while_it_is_waited_for(self, rank):
        group, data = dist.new_group(), torch.zeros(1)
        if rank == 0:
            group.set_timeout(BRIEF)
            patient = dist.irecv(data, 1, group, tag=1)
            self.assertRaises(ringspan.DeadlineError, patient.wait, timedelta(milliseconds=1))
            self.assertRaisesRegex(ringspan.DeadlineError, "no rank", dist.recv, data, None, group)
            with self.assertRaisesRegex(RuntimeError, "rank 1 has made no send with tag 0"):
                dist.irecv(data, 1, group).get_future().wait()
        dist.barrier()
        if rank == 0:
            patient.wait(timedelta(seconds=30))
            same(data, 1)
            with self.assertRaisesRegex(ringspan.DeadlineError, "rank 1 has made no recv"):
                dist.send(torch.ones(LARGE), 1, group)
        else:
            dist.send(torch.ones(1), 0, group, tag=1)
            self.assertRaisesRegex(ringspan.AbortedError, "rank 0", dist.recv, data, 0, group, 5)
        dist.barrier()

    @in_group(2)
    def test_ctrl_c_ends_a_receive_on_both_ranks(self, rank):
        if rank == 0:
            interrupt_soon()
        error = ringspan.AbortedError if rank else KeyboardInterrupt
        self.assertRaises(error, dist.recv, torch.ones(1), 1 - rank)
        dist.barrier()


class MonitoredBarrier(unittest.TestCase):
    @in_group(4)
    def test_rank_0_names_those_who_are_missing(self, rank):
        groups = [dist.new_group([1, 2, 3]) for _ in range(2)]
        monitored_barrier()
        monitored_barrier(dist.new_group(backend="gloo"))
        if rank == 1:
            with self.assertRaisesRegex(ringspan.DeadlineError, "^Ranks 2, 3 failed") as caught:
                monitored_barrier(groups[0], BRIEF, wait_all_ranks=True)
            self.assertEqual(caught.exception.ranks, (2, 3))
        if rank in (1, 3):
            text = "^Rank 2 failed" if rank == 1 else "^Rank 3 successfully .* rank 2 has not come"
            self.assertRaisesRegex(RuntimeError, text, monitored_barrier, groups[1], BRIEF)
        dist.group.WORLD.monitored_barrier(timedelta(seconds=30), wait_all_ranks=True)
