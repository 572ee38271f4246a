"""Averages an array over all ranks: `ringspan run --ranks 4 -- python mean.py`."""

import numpy as np

import ringspan

with ringspan.Communicator.from_env() as comm:
    data = np.full(1000, comm.rank, dtype=np.float32)
    comm.all_reduce(data, op="avg")
    assert (data == (comm.size - 1) / 2).all()
    print(f"rank {comm.rank} of {comm.size}: {data[0]}")
