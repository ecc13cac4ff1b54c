"""The public call that frees what revstep keeps between calls."""

from revstep.core import cache, host_memory
from revstep.tape import staging


def release_memory() -> None:
    """Free what revstep keeps between calls.

    That is at most 512 MiB of host tapes, the pinned buffers of `offload="cpu"`, and the cache of
    traces, generated code, step tables, CUDA graphs and rearranged CSR patterns on the host. The
    next call makes again what it needs, and finds compiled kernels on disk.

    A graph that awaits its backward pass is unharmed. Tapes on a GPU belong to PyTorch's allocator,
    which `torch.cuda.empty_cache()` empties.
    """
    cache.clear()
    host_memory.release()
    staging.release()
