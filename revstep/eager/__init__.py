"""The eager executor: any differentiable PyTorch step, reversed one state of the tape at a time.

`loop` is its `Loop`, with a stepper for each pass in `recording` and `replay`. `transformed` is the
way in under `torch.func`, and `plain` has the loop that keeps no tape.
"""
