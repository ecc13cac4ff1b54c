"""The partial executor, for a step that is fused in part: kernels and PyTorch calls take turns.

Its modules, each of which builds on those above:

    program       the step as a list of parts, over numbered values
    batching      one call for several equal FFTs
    transforms    the programs of its tangent and of a batch
    joint_graph   a PyTorch call and its backward, as operators that need no autograd
    plan          which values the reverse pass reads, and whether it tapes or recomputes each
    runners       what runs one part, forward and in reverse
    replay_check  that the user's own code does the same in both passes
    loop          the `Loop`, and its stepper, whose time loop is in Python
"""
