"""Where recorded states live, and when they are recomputed. Tapes know nothing of kernels.

`options` has the caller's `Tape`, and `plan` turns it into sizes and opens a `Store`. `schedule`
says which states to keep. The stores are `memory`, `offload` (over host memory or a `spill` file),
and `compressed`, which wraps either.
"""
