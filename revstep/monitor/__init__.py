"""Seeing inside a run, on any executor.

`options` has the user's `Monitor`, and `watcher` applies one to a call. If a value is not finite,
`search` finds the step by running the loop again, and `origins` the line by repeating that step in
PyTorch.
"""
