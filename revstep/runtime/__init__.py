"""What every executor shares: the `Loop` and `Stepper` interfaces, and all that is built on them.

`function` joins a loop to autograd. `taping` takes its two passes, in which `driver` leads a
stepper over a tape; `open_ended` has the forward pass of a loop of unknown length. `transforms` has
the rules for `torch.func` and for higher derivatives, and `operators` those for `torch.compile`.
"""
