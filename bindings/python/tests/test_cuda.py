"""Arrays in GPU memory, on the stand-in driver of `xtask/rig/cuda`."""

import ctypes
import os
import subprocess
import tempfile
import time
import unittest
from ctypes import byref, c_int, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal as same
from ranks import on_ranks

import ringspan

NOT_READY = 600


class Driver:
    def __init__(self, folder):
        # Ringspan then finds it by its name.
        self.library, context = ctypes.CDLL(f"{folder}/libcuda.so"), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxPushCurrent_v2", context)

    def call(self, name, *arguments):
        status = getattr(self.library, name)(*arguments)
        assert status == 0, f"{name} returned {status}"

    def make(self, name, *arguments):
        self.call(name, byref(made := c_void_p()), *arguments)
        return made

    def synchronize(self, stream):
        event, end = self.make("cuEventCreate", 2), time.monotonic() + 10
        self.call("cuEventRecord", event, stream)
        while self.library.cuEventQuery(event) == NOT_READY:
            assert time.monotonic() < end


class GpuArray:
    """Its elements are still on their way, on a stream of its own, when it is made."""

    def __init__(self, driver, values):
        self.driver, self.stream = driver, driver.make("cuStreamCreate", 1)
        self.bytes = c_size_t(values.nbytes)
        self.address = driver.make("cuMemAlloc_v2", self.bytes)
        self.pinned = driver.make("cuMemHostAlloc", self.bytes, 0)
        memory = (c_uint8 * values.nbytes).from_address(self.pinned.value)
        self.host = np.frombuffer(memory, values.dtype)
        self.host[:] = values
        driver.call("cuMemcpyAsync", self.address, self.pinned, self.bytes, self.stream)

    def get(self):
        self.driver.call("cuMemcpyAsync", self.pinned, self.address, self.bytes, self.stream)
        self.driver.synchronize(self.stream)
        return self.host


class InterfaceArray(GpuArray):
    def __init__(self, driver, values, **changes):
        super().__init__(driver, values)
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (self.address.value, False),
            "shape": values.shape,
            "typestr": values.dtype.str,
            "stream": self.stream.value,
            **changes,
        }


class ManagedTensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device", c_int * 2),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
        ("context_and_deleter", c_void_p * 2),
    ]


class DLPackArray(GpuArray):
    def capsule(self):
        shape = (c_int64 * 1)(len(self.host))
        self.tensor = ManagedTensor(self.address, (2, 0), 1, 2, 32, 1, shape)
        ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object
        return ctypes.pythonapi.PyCapsule_New(byref(self.tensor), b"dltensor", None)

    def __dlpack__(self, *, stream):
        event = self.driver.make("cuEventCreate", 2)
        self.driver.call("cuEventRecord", event, self.stream)
        self.driver.call("cuStreamWaitEvent", c_void_p(stream), event, 0)
        return self.capsule()


class Gpu(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = cls.enterClassContext(tempfile.TemporaryDirectory())
        build = os.environ.get("STANDIN_CUDA_BUILD")
        build = build or Path(__file__).resolve().parents[3] / "xtask/rig/build-cuda"
        subprocess.run([build, cls.folder], check=True)

    @on_ranks(2)
    def test_a_call_follows_the_stream_of_each_kind_of_array(self, comm):
        driver, values = Driver(self.folder), np.arange(5000, dtype="f4")
        data = InterfaceArray(driver, values + comm.rank)
        comm.all_reduce(data)
        same(data.get(), 2 * values + 1)
        data = DLPackArray(driver, values + comm.rank)
        comm.all_reduce(data, op="max")
        same(data.get(), values + 1)
        # As the PyTorch backend passes a tensor.
        data = DLPackArray(driver, values + comm.rank)
        comm.all_reduce((data.capsule(), data.stream.value), op="avg")
        same(data.get(), values + 0.5)

    @on_ranks(2)
    def test_other_calls_and_mixed_memory(self, comm):
        driver, rank = Driver(self.folder), comm.rank
        shard = InterfaceArray(driver, np.full(3, rank + 1j))
        whole = InterfaceArray(driver, np.zeros(6, complex))
        comm.all_gather(shard, whole)
        same(whole.get(), [1j] * 3 + [1 + 1j] * 3)
        comm.reduce_scatter(whole, shard)
        same(shard.get(), 2 * rank + 2j)
        comm.reduce(shard, root=1)
        same(shard.get(), 2 + 4j if rank else 2j)
        comm.gather(shard, whole if rank else None, root=1)
        same(whole.get()[::3], [2j, 2 + 4j] if rank else [1j, 1 + 1j])
        with self.assertRaisesRegex(ringspan.ArgumentError, "host memory"):
            comm.all_reduce(shard, np.zeros(3, complex))
        comm.broadcast(shard if rank else (host := np.zeros(3, complex)), root=1)
        same(shard.get() if rank else host, 2 + 4j)

    @on_ranks(2)
    def test_a_registered_array_is_used_in_place(self, comm):
        data = InterfaceArray(Driver(self.folder), np.ones(1 << 16, "f4"))
        with comm.register(data):
            comm.all_reduce(data)
        same(data.get(), 2)
        self.assertIn("neighbours through CUDA IPC", comm.summary()["gpu"])
        self.assertEqual(comm.stats()["through_host_bytes"], 0)
        self.assertLess(comm.stats()["staged_bytes"], comm.stats()["sent_bytes"])

    @on_ranks(2)
    def test_a_capturing_stream_is_refused_and_a_fault_names_its_rank(self, comm):
        driver = Driver(self.folder)
        data = InterfaceArray(driver, np.ones(4, "f4"))
        driver.call("cuStreamBeginCapture_v2", data.stream, 0)
        with self.assertRaisesRegex(ringspan.ArgumentError, "capturing a CUDA graph"):
            comm.all_reduce(data)
        driver.call("cuStreamEndCapture", data.stream, byref(c_void_p()))
        comm.all_reduce(data)
        same(data.get(), 2)
        comm.barrier()
        driver.library.standin_set(b"fault", c_int64(700 * comm.rank))
        with self.assertRaises(ringspan.GpuError) as caught:
            comm.all_reduce(data)
        self.assertEqual(caught.exception.ranks, (1,))

    @on_ranks(2)
    def test_unusable_arrays(self, comm):
        driver, values = Driver(self.folder), np.ones(4, "f4")
        cases = [
            ("not C-contiguous", {"shape": (2,), "strides": (8,)}),
            ("impossible shape", {"shape": (1 << 40, 1 << 40)}),
            ("read-only", {"data": (4096, True)}),
            ("null", {"data": (0, False)}),
            ("GPU", {"data": (values.ctypes.data, False)}),
            ("mask", {"mask": values}),
            ('without "typestr"', {"typestr": None}),
        ]
        for text, changes in cases:
            with self.assertRaisesRegex(ringspan.ArgumentError, text):
                comm.all_reduce(InterfaceArray(driver, values, **changes))
