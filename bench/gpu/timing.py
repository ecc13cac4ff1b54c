"""Calls that return only when the GPU has finished."""

import torch

DEVICE = "cuda"


def finished(work):
    def run():
        result = work()
        torch.cuda.synchronize()
        return result

    return run


def graphed(work):
    """Capture `work` in a CUDA graph, which takes the launches' cost on the host away."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        result = work()
    return finished(lambda: graph.replay() or result)


def added_mib(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
