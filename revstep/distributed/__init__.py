"""Loops over one grid that is sharded across processes.

The step is traced on the global shapes. Each rank then derives a graph of its own, over its shard
and the ghost cells around it, and compiles that as any other step.

    tracing.py     traces the step on fake tensors
    placement.py   finds which axes are split, and the sums that cross ranks
    extents.py     finds the cells of each value that one rank needs
    localize.py    restricts the graph to those
    splitting.py   does all that for each block of a shard, and compiles it
    halos.py       moves ghost cells between ranks, and their cotangents back
    launches.py    fills in totals, by kernels and all-reduces
    stepper.py     puts those exchanges and sums between the steps
    boundary.py    takes the caller's tensors to a rank's arrays, and back
    fused.py       the executor of a step that fuses whole
    stepwise.py    that of a step with solves, from graphs.py and solves.py
    lockstep.py    the time loop of the latter
    agreement.py   has the ranks check that they do the same, and choose one tape
    run.py         the order of all that

Importing this package imports `torch.distributed.tensor`, so only a sharded call does.
"""
