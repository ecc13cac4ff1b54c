"""`python -m bench.gpu` runs the GPU tests and benchmarks. Without a GPU, it reports what compiling
the kernels shows. Further arguments go to pytest."""

import sys

import pytest
import torch

if __name__ == "__main__":
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
        options = ["-q", "-m", "gpu", "--benchmark-quiet", *sys.argv[1:]]
        sys.exit(pytest.main([*options, "tests", "bench/gpu"]))
    from bench.gpu import report

    report.main()
