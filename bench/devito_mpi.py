"""Devito's gradient of the sharded wave, for `mpiexec`. Prints its best time and its norm."""

import os
import sys

import torch
from mpi4py import MPI

from bench import measure, test_distributed, test_waves


def main(steps):
    os.environ["DEVITO_MPI"] = "1"
    speed, source, receivers, wavelet = test_distributed.wave_problem(steps)
    run = test_waves.devito_gradient(speed, wavelet, source.T, receivers.T)
    squares = MPI.COMM_WORLD.allreduce(float(run()[1].double().square().sum()))
    (seconds,) = measure.in_turns({"Devito": run}, test_distributed.ROUNDS).values()
    if not MPI.COMM_WORLD.rank:
        print(seconds, squares**0.5)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(int(sys.argv[1]))
