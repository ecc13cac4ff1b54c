"""What every executor shares: the `Loop` and `Stepper` interfaces, and all that is built on them.

`function` differentiates a loop, with `driver` taking its steppers over a tape. `transforms` has
the rules for `torch.func` and for higher derivatives, and `operators` those for `torch.compile`.
"""
