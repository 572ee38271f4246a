"""A rank that ends without closing its communicator loses no send."""

import multiprocessing
import subprocess
import sys
import time
import unittest

import ringspan

# More than a new socket's receive window, and less than the two ends' buffers together.
BYTES = 1 << 20

SENDER = f"""
import ringspan
comm = ringspan.Communicator(1, 2, addr, transport="tcp", timeout=60)
comm.recv(bytearray(5000), 0)
comm.barrier()
comm.send(b"7" * {BYTES}, 0)
"""
# A thread that still runs keeps the interpreter from freeing the communicator.
HOLDER = """
import threading, time
threading.Thread(target=lambda kept: time.sleep(100), args=[comm], daemon=True).start()
"""
EXECUTOR = """
import concurrent.futures, sys
sys.executor = concurrent.futures.ThreadPoolExecutor()
sys.executor.submit(int).result()
"""


class Exit(unittest.TestCase):
    def receive_late(self, listener):
        settings = {"transport": "tcp", "timeout": 60, "listener": listener}
        with ringspan.Communicator(0, 2, listener.addr, **settings) as comm:
            # The second stays unread, so the sender's exit resets the socket.
            comm.send(bytes(5000), 1)
            comm.send(bytes(5000), 1)
            comm.barrier()
            time.sleep(0.5)
            data = bytearray(BYTES)
            comm.recv(data, 1)
            self.assertEqual(data, b"7" * BYTES)

    def test_at_the_end_of_a_script(self):
        listener = ringspan.Listener("127.0.0.1")
        script = f"addr = {listener.addr!r}" + SENDER + HOLDER
        with subprocess.Popen([sys.executable, "-c", script]) as sender:
            self.receive_late(listener)
        self.assertEqual(sender.returncode, 0)

    def test_at_the_end_of_a_forked_process(self):
        for threads in [HOLDER, HOLDER + EXECUTOR]:
            listener = ringspan.Listener("127.0.0.1")
            arguments = (SENDER + threads, {"addr": listener.addr})
            sender = multiprocessing.get_context("fork").Process(target=exec, args=arguments)
            sender.start()
            self.receive_late(listener)
            sender.join()
            self.assertEqual(sender.exitcode, 0)
